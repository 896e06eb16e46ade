import json
import pickle
import random
import shutil
import signal
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from fastai.data.load import DataLoader as FastaiLoader
from helpers import (
    VOCAB,
    OwnLoss,
    Probe,
    Spy,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    regression,
    shopper_loaders,
    tiny_bert,
    weights,
)
from long_run import Saves, learner, train
from torch.utils.data import DataLoader, IterableDataset

from mltrain.all import (
    AccumulateCallback,
    Callback,
    CancelFitException,
    CheckpointCallback,
    CrossEntropyLossFlat,
    CSVLogger,
    DataLoaders,
    EarlyStoppingCallback,
    Learner,
    MaskTokensCallback,
    MaxStepsCallback,
    MLTrainError,
    MLTrainWarning,
    OptimWrapper,
    SaveModelCallback,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    ranger,
    set_seed,
)
from mltrain.storage.checkpoints import Shelf
from mltrain.storage.folders import read_weights


class Crash(Probe):
    """Raises `error` once, in the training batch that is this callback's `at`-th."""

    def __init__(self, at, error=RuntimeError):
        self.left, self.error = at, error

    def after_loss(self):
        self.left -= self.training and not hasattr(self.learn, "lr_finder")
        if self.left == 0:
            self.left = -1
            raise self.error("crash")


class ShuffleBuffer(IterableDataset):
    """Draws from the generator that dropout uses, all through the pass."""

    def __iter__(self):
        rows = list(counting_rows(50))
        while rows:
            yield rows.pop(torch.randint(len(rows), ()))


def jitter(rows):
    return torch.stack(random.sample(rows, len(rows))).roll(int(torch.randint(2, ())), 0)


def stock(**options):
    cbs = [MaskTokensCallback(VOCAB), AccumulateCallback(2)]
    return Learner(
        loaders(), Tiny(dropout=0.2, n_layers=1), CrossEntropyLossFlat(), cbs=cbs, **options
    )


def with_loader(loader, **options):
    dls = DataLoaders(loader, loaders().valid)
    return masked_learner(dls, Tiny(dropout=0.2, n_layers=1), VOCAB, accumulate=2, **options)


KEPT = []


def keeping_workers():
    KEPT.append(loaders(num_workers=1, persistent_workers=True).train)
    return KEPT[-1]


@pytest.fixture(autouse=True)
def end_kept_workers():
    """Left to the garbage collector, torch waits five seconds for each."""
    yield
    while KEPT:
        if (workers := KEPT.pop()._iterator) is not None:  # A failed fit has ended its own.
            workers._shutdown_workers()


SET_UPS = {
    "stock": lambda _: stock(),
    "lookahead": lambda _: stock(opt_func=ranger),
    "torch optimizer": lambda _: stock(
        opt_func=lambda p, lr: OptimWrapper(p, torch.optim.AdamW, lr=lr)
    ),
    "events": lambda events: masked_learner(
        shopper_loaders(events[:1500], bs=4),
        accumulate=3,
        config={"dropout": 0.1, "width": 32, "n_layers": 1},
        eval_every=2,
    ),
    "mask_fn": lambda _: masked_learner(loaders(), OwnLoss(dropout=0.2), mask_fn=own_mask, seed=3),
    "fp16": lambda _: masked_learner(loaders(), tiny_bert(), VOCAB, precision="fp16"),
    "fastai loader": lambda _: with_loader(FastaiLoader(counting_rows(), 8, shuffle=True)),
    "generator": lambda _: with_loader(loaders(generator=torch.Generator().manual_seed(1)).train),
    "random collate": lambda _: with_loader(loaders(collate=jitter).train),
    "workers": lambda _: with_loader(loaders(collate=jitter, num_workers=2).train),
    "kept workers": lambda _: with_loader(keeping_workers()),
    "stream": lambda _: with_loader(DataLoader(ShuffleBuffer(), 8), max_steps=15),
    "early stop": lambda _: with_loader(loaders().train, eval_every=1, patience=3, lr=0.1),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SET_UPS)
def test_a_resumed_fit_ends_with_the_bits_of_one_without_checkpoints(name, shoppers):
    def script(*cbs):
        set_seed(0)
        learn = SET_UPS[name](shoppers)
        learn.fit_one_cycle(3, cbs=list(cbs))
        return learn

    unbroken = script(spy := Spy())
    n_batches = len(spy.seen)
    for at in (n_batches // 3, n_batches // 3):
        with pytest.raises(RuntimeError, match="crash"):
            script(CheckpointCallback("run", every=1 + (n_batches > 20)), Crash(at))
    resumed = script(CheckpointCallback("run"), spy := Spy())
    assert len(spy.seen) < n_batches * 0.75 and not changed(resumed.model, weights(unbroken.model))
    assert resumed.recorder.values == unbroken.recorder.values
    assert resumed.recorder.losses == unbroken.recorder.losses
    again = script(CheckpointCallback("run"), spy := Spy())
    assert not spy.seen and not changed(again.model, weights(unbroken.model))


@pytest.fixture(scope="module")
def unbroken():
    return weights(train(learner()))


def stopped_run(folder="run", at=12, **options):
    with pytest.raises(RuntimeError, match="crash"):
        train(learner(folder, cbs=Crash(at), **options))
    return Shelf(folder)


@pytest.mark.slow
@pytest.mark.parametrize("at", [1, 7, 8, 15])
@pytest.mark.parametrize("how", ["signal", "exception", "cancel"])
def test_an_interrupted_notebook_goes_on_when_the_cell_is_run_again(at, how, unbroken):
    class Interrupt(Crash):
        def after_loss(self):
            try:
                super().after_loss()
            except RuntimeError:
                signal.raise_signal(signal.SIGINT)

    handlers = signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM)
    error = {"exception": KeyboardInterrupt, "cancel": CancelFitException}.get(how)
    learn = learner("run", checkpoint_every=100, cbs=Crash(at, error) if error else Interrupt(at))
    with learn.no_logging() if how == "cancel" else pytest.raises(KeyboardInterrupt):
        train(learn)
    n_done = (at - 1) // 2 + (how == "signal")  # A signal waits for the update under way.
    assert max(Shelf("run").numbers(), default=0) == n_done
    assert handlers == (signal.getsignal(signal.SIGINT), signal.getsignal(signal.SIGTERM))
    assert not changed(train(learn), unbroken)


def test_the_last_few_and_the_best_are_kept():
    class Wreck(Probe):
        def after_step(self):
            self.model.out.weight.data *= 3 if self.train_iter >= 7 else 1

    learn = learner("run", cbs=Wreck())
    train(learn)
    assert sorted(path.name for path in Path("run").iterdir()) == [
        f"checkpoint-{n}" for n in (20, 21, 7)
    ]
    best = load_pretrained(learn.checkpoint.best_dir, Saves())
    own = torch.load("run/checkpoint-7/own.pt")
    assert not changed(best.model, own)
    learn.model.load_state_dict(own)
    assert learn.validate()[0] == learn.recorder.values[0][1]


def test_by_default_each_epoch_is_saved_and_transformers_can_load_it():
    learn = masked_learner(loaders(), tiny_bert(), VOCAB, checkpoint_dir="run")
    learn.fit(2)
    assert Shelf("run").numbers() == [24, 12]
    loaded = transformers.AutoModelForMaskedLM.from_pretrained("run/checkpoint-24")
    assert not changed(loaded, weights(learn.model))


@pytest.mark.slow
@pytest.mark.parametrize("harm", ["cut", "flip", "delete"])
def test_any_damage_to_the_newest_falls_back_with_a_warning(harm):
    def one_epoch(folder=None, **options):
        (learn := learner(folder, **options)).fit_one_cycle(1, 0.01)
        return learn.model

    unbroken = weights(one_epoch())
    with pytest.raises(RuntimeError, match="crash"):
        one_epoch("clean", cbs=Crash(12))
    for file in Shelf("clean")[4].iterdir():
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("clean", "run")
        data, file = file.read_bytes(), Path("run/checkpoint-4", file.name)
        at = len(data) * 2 // 3
        file.write_bytes(
            data[:at] + (b"" if harm == "cut" else bytes([data[at] ^ 1]) + data[at + 1 :])
        )
        if harm == "delete":
            file.unlink()
        with pytest.warns(MLTrainWarning, match=r"checkpoint-4' is damaged.*went back to 2"):
            model = one_epoch("run", checkpoint_every=100)
        assert not changed(model, unbroken) and Path("run/damaged-1/checkpoint-4").is_dir()


def test_folders_that_cannot_be_used_are_refused_and_left_alone():
    shelf = stopped_run()
    index = json.loads((shelf[4] / "checkpoint.json").read_text())
    (shelf[4] / "checkpoint.json").write_text(json.dumps(index | {"format_version": 99}))
    with pytest.raises(MLTrainError, match=r"checkpoint.json' has format version 99.*Upgrade"):
        train(learner("run"))
    for number in (2, 4):
        (shelf[number] / "checkpoint.json").unlink()
    with pytest.raises(MLTrainError, match="no earlier checkpoint"):
        train(learner("run"))
    assert shelf.numbers() == [4, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: train(learner("run", Tiny())), "model"),
        (lambda: train(learner("run", Saves(40, 0.2))), "layers"),
        (lambda: train(learner("run", accumulate=3)), "batches in an update"),
        (lambda: train(learner("run", p=0.5)), "masking"),
        (lambda: train(learner("run", seed=1)), "seed"),
        (lambda: learner("run").fit_one_cycle(4, 0.01), r"epochs \(3 there, 4 here\)"),
        (lambda: learner("run").fit_one_cycle(3, 0.02), "learning rate"),
        (lambda: learner("run").fit_warmup(3, 0.01), "schedule"),
        (lambda: train(other_data(learner("run"))), "training data"),
    ],
)
def test_a_checkpoint_of_another_model_or_run_is_refused(change, named):
    shelf = stopped_run()
    with pytest.raises(MLTrainError, match=f"another model or run.*{named}.*resume=False"):
        change()
    assert shelf.numbers() == [4, 2]


def other_data(learn):
    learn.dls.loaders[0] = DataLoader(counting_rows(seed=5), 7, shuffle=True)
    return learn


def test_resume_false_starts_again_and_loses_nothing(unbroken):
    stopped_run(p=0.5)
    with pytest.warns(MLTrainWarning, match="earlier-run-1"):
        assert not changed(train(learner("run", resume=False)), unbroken)
    assert Shelf("run/earlier-run-1").numbers() == [4, 2]


def test_resuming_unpickles_nothing(monkeypatch, unbroken):
    stopped_run()
    for owner, name in [
        (pickle, "load"),
        (pickle, "loads"),
        (pickle, "Unpickler"),
        (torch, "load"),
    ]:
        monkeypatch.setattr(owner, name, None)
    assert not changed(train(learner("run")), unbroken)


def test_a_full_disk_keeps_the_earlier_checkpoints(unbroken):
    class Full(Saves):
        def save_pretrained(self, folder):
            if Shelf("run").numbers():
                raise OSError("No space left on device")

    Full.__name__ = "Saves"
    set_seed(0)
    with pytest.raises(MLTrainError, match=r"No space left.*unharmed"):
        train(learner("run", Full(dropout=0.2)))
    assert [path.name for path in Path("run").iterdir()] == ["checkpoint-2"]


def several_fits(learn):
    learn.fine_tune(2, 0.01)
    learn.fit(1, 0.001)
    return learn


@pytest.fixture(scope="module")
def expected():
    return several_fits(learner())


@pytest.mark.slow
@pytest.mark.parametrize("keep", [None, 1])
@pytest.mark.parametrize("at", [9, 25])
@pytest.mark.parametrize("same_learner", [False, True])
def test_a_script_with_several_fits_resumes_in_the_right_one(at, keep, same_learner, expected):
    learn = learner("run", cbs=Crash(at), checkpoint_keep=keep)
    with pytest.raises(RuntimeError, match="crash"):
        several_fits(learn)
    learn = several_fits(learn if same_learner else learner("run", checkpoint_keep=keep))
    assert not changed(learn.model, weights(expected.model)) and Shelf("run").numbers()[0] == 28
    assert learn.history["loss"].tolist() == expected.history["loss"].tolist()


def test_after_ctrl_c_the_same_learner_may_change_its_mind():
    learn = learner("run", cbs=Crash(8, KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        train(learn)
    learn.fit(1, 1e-4)
    assert Shelf("run").numbers()[0] == 3 + 7


def test_an_unseeded_script_with_lr_find_resumes_at_the_checkpoints_rate():
    def script(seed, suggestion, *cbs):
        set_seed(seed)
        learn = masked_learner(loaders(), Tiny(dropout=0.2), VOCAB, cbs=list(cbs))
        learn.lr_find(num_it=5, show_plot=False)
        learn.fit_one_cycle(2, suggestion)
        return learn

    with pytest.raises(RuntimeError, match="crash"):
        script(1, 0.01, CheckpointCallback("run", 5), Crash(8))
    with pytest.warns(MLTrainWarning, match="Kept the rate of the checkpoint"):
        resumed = script(2, 0.02, CheckpointCallback("run", 5))
    assert not changed(resumed.model, weights(script(1, 0.01).model))


def test_fastais_trackers_and_csv_logger_carry_on():
    class Wreck(Probe):
        def after_step(self):
            self.model.out.weight.data *= 3 if self.epoch else 1

    def script(*cbs):
        learn = learner(
            "run",
            cbs=[
                Wreck(),
                SaveModelCallback(),
                CSVLogger(),
                EarlyStoppingCallback(patience=3),
                *cbs,
            ],
        )
        learn.fit(9)
        return learn

    with pytest.raises(RuntimeError, match="crash"):
        script(Crash(35))
    for _ in range(2):
        learn = script()
        table = learn.csv_logger.read_log()
        assert table["epoch"].tolist() == [0, 1, 2, 3]
        assert learn.validate()[0] == pytest.approx(table["valid_loss"][0])


def test_a_callback_of_the_users_keeps_its_state():
    class Epochs(Callback):
        n_begun = 0

        def before_epoch(self):
            self.n_begun += 1

        def state_dict(self):
            return {"n": self.n_begun}

        def load_state_dict(self, state):
            self.n_begun = state["n"]

    with pytest.raises(RuntimeError, match="crash"):
        train(learner("run", cbs=[Epochs(), Crash(22)]))
    train(learner("run", cbs=(epochs := Epochs())))
    assert epochs.n_begun == 3


def released_run(*cbs):
    set_seed(0)
    options = dict(accumulate=2, precision="fp32", checkpoint_dir="run", checkpoint_every=5)
    sizes = dict(width=8, n_layers=1, dropout=0.1)
    dls = SequenceDataLoaders.from_tensors(counting_rows(120), vocab=VOCAB, bs=8)
    learn = masked_learner(dls, config=sizes, patience=5, **options)
    learn.fit_warmup(2, 0.01, cbs=list(cbs))
    return learn


def test_a_checkpoint_of_format_1_resumes_to_the_same_weights():
    saved = Path(__file__).parent / "saved/checkpoint-v1"
    shutil.copytree(saved / "run", "run")
    learn = released_run(spy := Spy())
    assert len(spy.seen) == 8
    # Processors round differently, and a wrong mask, order or optimizer state gives 1e-2.
    torch.testing.assert_close(weights(learn.model), read_weights(saved / "end"), atol=1e-3, rtol=0)


def test_a_resumed_run_leaves_the_log_lines_of_other_runs():
    stopped_run(log_file="log.jsonl")
    learner(log_file="log.jsonl").fit(1)
    train(learner("run", log_file="log.jsonl"))
    log = pd.read_json("log.jsonl", lines=True, dtype={"run": str})
    assert sorted(log.groupby("run")["update"].agg(list)) == [list(range(1, n)) for n in (8, 22)]


def test_a_run_that_diverges_keeps_its_good_checkpoints():
    def wreck(cb):
        cb.model.out.bias.data += torch.nan if cb.train_iter == 4 else 0

    with pytest.raises(MLTrainError, match="in a row"):
        train(learner("run", checkpoint_keep=1, cbs=Probe(after_backward=wreck)))
    assert read_weights("run/checkpoint-4")["out.bias"].isfinite().all()


@pytest.mark.parametrize(
    ("options", "name", "named"),
    [
        ({}, "other", "pre-trained model"),
        ({"clip": None}, "first", "clip"),
        ({"loss_func": CrossEntropyLossFlat(label_smoothing=0.1)}, "first", "loss"),
    ],
)
def test_another_body_loss_or_no_clipping_is_refused(options, name, named):
    def run(name, **options):
        (model := Tiny()).name_or_path = name
        learner("run", model, **{"loss_func": CrossEntropyLossFlat()} | options).fit(1)

    run("first")
    with pytest.raises(MLTrainError, match=f"differs in the {named}"):
        run(name, **options)


def test_a_stock_learner_can_be_exported_after_a_fit_with_controls():
    dl = FastaiLoader([(torch.ones(1), torch.ones(1))] * 8, 2)
    learn = regression(dl, [], MaxStepsCallback(3))
    learn.fit(1)
    assert "it" not in vars(dl)  # For fastai's data sets it is a generator.
    learn.dls = None
    assert not changed(pickle.loads(pickle.dumps(learn)).model, weights(learn.model))
