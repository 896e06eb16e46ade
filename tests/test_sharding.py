"""A model in shares in two real processes on gloo over loopback, against a whole one in one."""

import copy
import ctypes
import gc
import pickle
import shutil
import signal
import sys
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.training import GradientClip
from helpers import (
    VOCAB,
    OwnLoss,
    Probe,
    Tiny,
    counting_rows,
    from_every_process,
    own_mask,
    shopper_loaders,
    tiny_bert,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    AccumulateCallback,
    CrossEntropyLossFlat,
    DataLoaders,
    Lamb,
    Learner,
    MaxStepsCallback,
    MLTrainError,
    Muon,
    Objective,
    OptimWrapper,
    PrecisionCallback,
    SaveModelCallback,
    ShardCallback,
    SkipNonFiniteCallback,
    Trainer,
    TrainingArguments,
    accuracy,
    launch,
    load_pretrained,
    masked_learner,
    next_event_learner,
    objective_learner,
    ranger,
    set_seed,
    simulate_shoppers,
)
from mltrain.core.processes import gather, world
from mltrain.loop.state import fit_state
from mltrain.speed.optimizer import FusedAdamW
from mltrain.storage.checkpoints import Shelf
from mltrain.storage.folders import read_weights
from mltrain.storage.states import load_state

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")]
ADAMW = partial(FusedAdamW, eps=1e-3)  # A smaller eps would magnify rounding noise.


def same(n_batches, **options):
    """Settings for updates of `n_batches` in all, sharded if there are several processes."""
    shared = dict(accumulate=n_batches // world().size, shard=world().size > 1)
    return dict(opt_func=ADAMW, precision="fp32", seed=0) | shared | options


def uneven(n_rows=67, n_valid=19):
    """9 training batches and 3 validation batches, of which the last are short."""
    train = DataLoader(counting_rows(n_rows), 8, shuffle=True)
    return DataLoaders(train, DataLoader(counting_rows(n_valid, seed=1), 8))


def outcome(learn):
    found = {"weights": weights(learn.model), "rows": [list(row) for row in learn.recorder.values]}
    if hasattr(learn, "history"):
        history = learn.history.drop(columns="tokens_per_second").astype(float)
        found["history"] = torch.tensor(history.to_numpy(), dtype=torch.float32)
    return found


def steady_bert():
    model = tiny_bert(31)  # An odd number of rows
    for module in model.modules():
        module.p = module.dropout_prob = 0.0
    return model


def events():
    dls = shopper_loaders(table := simulate_shoppers(30), bs=5)
    learn = masked_learner(dls, config={"width": 32}, **same(6, eval_every=1, clip=0.1))
    learn.fit_one_cycle(2, 0.01)
    return outcome(learn) | {"vectors": torch.tensor(learn.embed(table).to_numpy())}


def next_event():
    dls = shopper_loaders(simulate_shoppers(20), bs=40, valid_last=2)
    learn = next_event_learner(dls, negatives=16, hidden_dropout=0.0, **same(6))
    learn.fit(1, 0.01)
    return outcome(learn)


def no_batch_left():
    learn = masked_learner(uneven(7, 5), OwnLoss(), mask_fn=own_mask, **same(6))
    learn.fit(2, 0.01)
    return outcome(learn)


def fine_tune_tied_and_checkpointed():
    learn = masked_learner(uneven(), Tiny(tied=True), VOCAB, **same(6, checkpointing=True))
    suggested = learn.lr_find(1e-4, 0.1, num_it=4, show_plot=False).valley
    curve = learn.recorder.losses
    learn.fine_tune(1, 0.01)
    return outcome(learn) | {"lr": suggested, "curve": curve}


def bert():
    learn = masked_learner(uneven(), steady_bert(), VOCAB, **same(6, checkpointing=True))
    learn.freeze_to(2)
    learn.fit(1, 0.01)
    return outcome(learn)


def early_stop():
    learn = masked_learner(uneven(), Tiny(), VOCAB, **same(6, patience=1, eval_every=1))
    worse = Probe(before_step=lambda cb: cb.train_iter > 1 and cb.opt.set_hyper("lr", 1.0))
    learn.fit(5, 0.01, cbs=worse)
    assert learn.stop_early.best_update < learn.updates.at.n_done < 10
    return outcome(learn)


def whole_matrices():
    learn = masked_learner(uneven(), Tiny(), VOCAB, **same(6, opt_func=partial(Lamb, eps=1e-3)))
    learn.fit(1, 0.01)
    learn.fit(1, 0.01)
    return outcome(learn)


def muon(**options):
    options = same(6, opt_func=partial(Muon, eps=1e-3), **options)
    learn = masked_learner(uneven(), Tiny(), VOCAB, **options)
    learn.fit(1, 0.001)
    learn.fit(1, 0.001)
    return outcome(learn)


def muon_on_whole_copies():
    return muon(shard=False)


class Odd(nn.Module):
    """Has a scalar, weights that few rows use or none, a tie between blocks, and a head of 2."""

    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(4, 1, 7, 0.0, batch_first=True) for _ in range(4))
        self.layers, self.out = nn.ModuleList(layers), nn.Linear(4, 2)
        self.layers[2].linear1.weight = self.layers[1].linear1.weight
        self.scale, self.rare = nn.Parameter(torch.tensor(1.0)), nn.Parameter(torch.ones(1))
        self.layers[0].unused = nn.Parameter(torch.ones(3))

    def forward(self, x):
        rare = len(x) < 5
        for layer in self.layers:
            x = layer(x)
        return self.out(x.mean(1) * self.rare if rare else x.mean(1)) * self.scale


def odd_loaders(poison=False):
    x, y = torch.randn(43, 3, 4), torch.randint(2, (43,))
    if poison:
        x[35] = torch.nan  # In the batch that the second process runs again as a filler
    rows = list(zip(x, y, strict=True))
    return DataLoaders(DataLoader(rows, 5), DataLoader(rows[:13], 5))


def stock(model, *cbs, n_batches=6, poison=False, **options):
    cbs = [ShardCallback(), AccumulateCallback(n_batches // world().size), *cbs]
    options = dict(opt_func=partial(SGD, mom=0.9), metrics=accuracy, wd=0.1) | options
    return Learner(odd_loaders(poison), model, CrossEntropyLossFlat(), cbs=cbs, **options)


def stock_learner():
    learn = stock(Odd())
    learn.recorder.train_metrics = True
    learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None)
    learn.fit(2, 0.1, cbs=SaveModelCallback(fname=f"best-of-{world().size}"))
    return outcome(learn) | {"preds": learn.get_preds(dl=learn.dls.valid)[0]}


def fastai_clip_and_adafactor():
    del (model := Odd()).layers[0].unused, model.scale
    model.scale = 1.0
    opt_func = partial(OptimWrapper, opt=torch.optim.Adafactor, eps=(1e-3, 1e-3))
    learn = stock(model, GradientClip(0.05), opt_func=opt_func)
    learn.fit(1, 0.01)
    learn.fit(1, 0.01)
    return outcome(learn)


def skipped_update():
    learn = stock(Odd(), SkipNonFiniteCallback(), n_batches=2, poison=True)
    learn.fit(1, 0.1)
    assert learn.skip_non_finite.n_skipped == 1
    return {"weights": weights(learn.model)}


def callback_runs_and_freezes():
    seen, x = [], torch.ones(2, 3, 4)

    def after_step(cb):
        seen.append(cb.model(x).detach())
        cb.model.layers[3].requires_grad_(False)

    learn = stock(Odd(), Probe(after_step=after_step), opt_func=ADAMW)
    learn.fit(2, 0.01)
    return outcome(learn) | {"seen": seen, "trains": [p.requires_grad for p in learn.parameters()]}


class TwoTerms(Objective):
    terms = ("small", "large")

    def prepare(self, batch, model):
        return {"x": batch[0]}, {"y": batch[1]}

    def losses(self, pred, y):
        each = F.cross_entropy(pred, y, reduction="none")
        return {"small": each[y == 0], "large": 2 * each}


def two_terms():
    learn = objective_learner(odd_loaders(), TwoTerms(), Odd(), **same(6))
    learn.fit(1, 0.01)
    return outcome(learn)


def trainer():
    rows = [{"input_ids": x, "labels": x.masked_fill(x == 0, -100)} for x in counting_rows(21)]
    options = dict(per_device_train_batch_size=4, per_device_eval_batch_size=8, adam_epsilon=1e-3)
    options |= dict(eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)
    options |= dict(gradient_accumulation_steps=6 // world().size, learning_rate=0.01)
    args = TrainingArguments(f"trainer-{world().size}", fsdp="full_shard auto_wrap", **options)
    trainer = Trainer(model := steady_bert(), args, train_dataset=rows, eval_dataset=rows)
    in_shares = set()
    trainer.add_callback(
        Probe(after_pred=lambda cb: in_shares.add(bool(fit_state(cb.learn).shards)))
    )
    loss = trainer.train().training_loss
    trainer.save_model()
    found = trainer.predict(rows)
    assert in_shares == {world().size > 1} == {trainer.is_fsdp_enabled}
    saved = type(model).from_pretrained(args.output_dir)
    return {"weights": weights(model), "saved": weights(saved), "loss": loss, "found": found[:2]}


EQUAL = [
    events,
    next_event,
    no_batch_left,
    fine_tune_tied_and_checkpointed,
    bert,
    early_stop,
    whole_matrices,
    muon,
    muon_on_whole_copies,
    stock_learner,
    fastai_clip_and_adafactor,
    skipped_update,
    callback_runs_and_freezes,
    two_terms,
    trainer,
]


def half_precision():
    """Against DDP, whose processes round as these do."""
    found = {}
    for precision, shard in [(p, shard) for p in ("bf16", "fp16") for shard in (False, True)]:
        set_seed(0)
        options = same(2, precision=precision, shard=shard, opt_func=SGD)
        learn = masked_learner(uneven(), Tiny(), VOCAB, **options)
        learn.remove_cbs([cb for cb in learn.cbs if not getattr(type(cb), "when_sharded", True)])
        learn.model.encoder.layers[1].linear1.requires_grad_(False)
        learn.autocast.init_scale = 2.0**19
        learn.fit(1, 0.1)
        scale = learn.autocast.scaler and learn.autocast.scaler.get_scale()
        found[precision, shard] = weights(learn.model), scale or 0
    return found


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        layers = (nn.TransformerEncoderLayer(256, 2, 1024, batch_first=True) for _ in range(12))
        self.first, self.layers = nn.Linear(4, 256), nn.ModuleList(layers)
        self.out = nn.Linear(256, 2)

    def forward(self, x):
        hidden = self.first(x[:1, :1])  # One token, so that the activations weigh nothing
        for layer in self.layers:
            hidden = layer(hidden)
        return self.out(hidden[:, 0]).expand(len(x), -1)


class Heap(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in (*"abcd", "mapped", *"ef", "in_use", *"gh")]


MALLINFO = getattr(ctypes.CDLL(None), "mallinfo2", None) if sys.platform == "linux" else None


def bytes_in_use():
    MALLINFO.restype = Heap
    return (heap := MALLINFO()).mapped + heap.in_use


def held_in_training(shard, precision):
    """By malloc's own count, in model sizes: the most at any block, and what is held at a step."""
    set_seed(0)
    gc.collect()
    start, model, held = bytes_in_use(), Deep(), []
    size = sum(p.nbytes for p in model.parameters())

    def note(*_):
        held.append((bytes_in_use() - start) / size)

    def note_both_ways(layer, args, output):
        note()
        output.register_hook(note)

    for layer in model.layers:
        layer.linear1.register_forward_hook(note_both_ways)
    cbs = MaxStepsCallback(2), PrecisionCallback(precision), Probe(after_step=note)
    learn = stock(model, *cbs, n_batches=2, opt_func=ADAMW)
    learn.dls.loaders[1] = []
    learn.remove_cbs([] if shard else [ShardCallback]).fit(1)
    n_first = 2 * len(model.layers) + 1  # Of the first update, which makes the optimizer's state
    return {"forward": held[n_first + len(model.layers) - 1], "step": held[-1], "most": max(held)}


def memory():
    return MALLINFO and (held_in_training(True, "bf16"), held_in_training(False, "fp32"))


def given_back():
    model = steady_bert()
    learn = masked_learner(uneven(), model, VOCAB, shard=True, max_steps=1)  # All else by default

    def looks():
        hooks = [
            len(x)
            for m in model.modules()
            for k, x in vars(m).items()
            if "_hooks" in k and isinstance(x, dict)
        ]
        layers = [(type(m), sorted(vars(m))) for m in model.modules()]
        return (
            layers,
            hooks,
            list(model.state_dict()),
            [(id(p), p.shape) for p in model.parameters()],
        )

    before, old = looks(), weights(model)
    learn.fit(1, 0.01)
    assert looks() == before and all(
        type(p) is nn.Parameter and p.is_cpu for p in learn.parameters()
    )
    with pytest.raises(ZeroDivisionError):
        learn.fit(1, 0.01, cbs=Probe(after_loss=lambda _: 1 / 0))
    assert looks() == before
    learn.fit(1, 0.01)
    assert not torch.equal(old["cls.predictions.bias"], model.cls.predictions.bias)
    assert model.cls.predictions.decoder.weight is model.bert.embeddings.word_embeddings.weight
    learn.save_pretrained("given-back")
    valid = None if world().rank else learn.validate()[0]  # In one process alone
    return weights(pickle.loads(pickle.dumps(copy.deepcopy(model)))), valid


def unseeded():
    set_seed(world().rank)
    model = Odd()
    first = gather(weights(model))[0]
    set_seed(0)
    stock(model).fit(1, 0.0)
    return first, weights(model)


def run(folder, stop_at=None, dropout=0.0, **options):
    """Six updates with checkpoints and best weights, or as many as `stop_at`."""
    set_seed(0)
    options = same(6, checkpoint_dir=folder, patience=9, eval_every=1, **options)
    learn = masked_learner(uneven(), Tiny(dropout=dropout, tied=True), VOCAB, **options)
    stop = Probe(
        after_step=lambda cb: cb.train_iter == stop_at and signal.raise_signal(signal.SIGINT)
    )
    try:
        learn.fit_one_cycle(3, 0.01, cbs=stop)
    except KeyboardInterrupt:
        assert stop_at
    return weights(learn.model)


def resumed():
    run("own", 2, 0.2)
    run("for one", 2)
    if world().rank == 0:
        shutil.copytree("for one", "for DDP")
    found = {"own": (run("own", None, 0.2), run(None, None, 0.2)), "from one": run("from one")}
    return found | {"DDP": run("for DDP", shard=False)}


class Skips(Odd):
    def forward(self, x):
        return self.out(self.layers[3 * world().rank % 6](x).mean(1))


class Bypasses(Odd):
    def forward(self, x):
        return self.out(self.layers[0].forward(x).mean(1))


def refusals():
    mixed = Odd()
    mixed.out.double()
    cases = {
        "Lookahead is not known to work": stock(Odd(), opt_func=ranger),
        "several types": stock(mixed),
        "did not run the same blocks": stock(Skips()),
        "whole only inside a call": stock(Bypasses()),
    }
    found = {}
    for words, learn in cases.items():
        before = gather(weights(learn.model))[0]
        with pytest.raises(MLTrainError) as refusal:
            learn.fit(1)
        found[words] = str(refusal.value), before, weights(learn.model)
    return found


OTHERS = [half_precision, memory, given_back, unseeded, resumed, refusals]


def everything():
    return from_every_process([*EQUAL, *OTHERS])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("sharded")


@pytest.fixture(scope="module")
def two(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        run("from one", 2)
        return launch(everything, 2)


def assert_same(found, expected, tolerance=0.0):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, equal_nan=True)


@pytest.mark.parametrize("scenario", EQUAL)
def test_a_sharded_fit_equals_one_process_on_the_same_batches(scenario, two):
    first, second = two[scenario.__name__]
    assert_same(first["weights"], second["weights"])
    set_seed(0)
    expected = scenario()
    for found in (first, second):
        assert_same(found, expected, 1e-5)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_equals_whole_copies_and_skips_the_same_overflows(precision, two):
    for found in two["half_precision"]:
        assert_same(found[precision, True], found[precision, False], 1e-5)
        assert found[precision, True][1] < 2.0**19


@pytest.mark.skipif(MALLINFO is None, reason="needs glibc's count of the memory in use")
def test_each_process_holds_half_of_the_weights_gradients_and_optimizer_state(two):
    for sharded, whole in two["memory"]:
        assert whole["step"] >= 4  # Weights, gradients and AdamW's two moments
        assert 2 <= sharded["step"] < 2.3 and sharded["most"] < 2.6  # A block is a twelfth.
        assert sharded["forward"] < 1.9  # No gradients yet, and no 16-bit copy of the model


def test_the_model_comes_back_whole_and_its_folder_opens_in_one_process(two, folder):
    (first, loss), (second, _) = two["given_back"]
    assert_same(first, second)
    assert_same(weights(load_pretrained(folder / "given-back").model), first)
    assert 0 < loss < 10


def test_processes_start_from_the_weights_of_the_first(two):
    for expected, found in two["unseeded"]:
        assert_same(found, expected)


def test_a_sharded_run_resumes_to_the_same_bits(two):
    for found in two["resumed"]:
        assert_same(*found["own"])


def test_checkpoints_pass_between_shares_whole_copies_and_one_process(two, folder):
    expected, found = run(None), two["resumed"][0]
    assert Shelf(folder / "for one").numbers() == [3, 2]
    for resumed in (run(folder / "for one"), found["from one"], found["DDP"]):
        assert_same(resumed, expected, 1e-5)
    ours, theirs = (folder / name / "checkpoint-2" for name in ("for one", "from one"))
    assert_same(read_weights(ours), read_weights(theirs), 1e-5)
    states = [load_state(x / "training-state")["optimizer"]["state"] for x in (ours, theirs)]
    assert_same(*states, 1e-5)


def test_what_cannot_work_is_refused_and_leaves_the_model_whole(two):
    for words, (message, before, after) in two["refusals"][0].items():
        assert words in message
        assert_same(after, before)


def test_shard_is_true_or_false():
    with pytest.raises(MLTrainError, match="must be True or False"):
        masked_learner(uneven(), Tiny(), VOCAB, shard=2)


@pytest.mark.parametrize(
    "options",
    [
        {"fsdp": "hybrid_shard"},
        {"fsdp": "full_shard offload"},
        {"fsdp": True, "fsdp_config": {"cpu_offload": True}},
        {"fsdp": True, "fsdp_config": '{"state_dict_type": "SHARDED_STATE_DICT"}'},
    ],
)
def test_other_kinds_of_fsdp_are_refused(options):
    with pytest.raises(MLTrainError, match="fsdp"):
        TrainingArguments("run", **options)


def test_fsdp_config_can_turn_on_gradient_checkpointing():
    config = {"activation_checkpointing": True, "version": 2}
    assert TrainingArguments("run", fsdp=True, fsdp_config=config).gradient_checkpointing
    assert not TrainingArguments("run", fsdp_config=config).gradient_checkpointing
