"""What must hold on a GPU. Each test takes the best device here, so it runs on a CPU too."""

import copy
import time

import long_run
import numpy as np
import pandas as pd
import pytest
import torch
from factories import FACTORIES
from fastai.torch_core import defaults
from helpers import (
    VOCAB,
    FirstStep,
    OwnLoss,
    Probe,
    Tiny,
    changed,
    counting_rows,
    lively,
    loaders,
    own_mask,
    padded,
    ragged,
    shopper_loaders,
    weights,
)
from hub import reviews, tiny, word_pieces
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    CrossEntropyLossFlat,
    DataCollatorWithPadding,
    DataLoaders,
    FastKernelsCallback,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    PackCallback,
    SequenceDataLoaders,
    Trainer,
    TrainingArguments,
    Vocab,
    check,
    launch,
    load_pretrained,
    masked_learner,
    set_seed,
)
from mltrain.core import devices
from mltrain.core.batches import device_of
from mltrain.core.versions import HAS_VARLEN_ATTENTION
from mltrain.models import flash

DEVICE = "cuda" if torch.cuda.is_available() else "mps" if torch.mps.is_available() else "cpu"
needs_cuda = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA GPU")
pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")


def hide_odd(rows):
    labels = rows.masked_fill(rows % 2 == 0, -100)
    return rows.masked_fill(labels != -100, 1), labels


@pytest.fixture(autouse=True)
def use_the_gpu(monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)


def test_validation_masks_are_made_on_the_device_and_equal_the_cpus():
    masker, rows = MaskTokensCallback(VOCAB), counting_rows()
    (on_cpu,), (on_gpu,) = (masker.mask(rows, Tiny().to(device))[1] for device in ("cpu", DEVICE))
    assert on_gpu.device.type == DEVICE and torch.equal(on_gpu.cpu(), on_cpu)


def test_lr_find_leaves_no_trace():
    learn = masked_learner(loaders(), OwnLoss(dropout=0.2), mask_fn=own_mask)
    learn.fit(1)
    source = torch if DEVICE == "cpu" else getattr(torch, DEVICE)
    before, state = weights(learn.model), source.get_rng_state()
    learn.lr_find(num_it=30)
    assert not changed(learn.model, before) and torch.equal(state, source.get_rng_state())


@pytest.mark.slow
def test_from_events_to_answers_and_pictures(shoppers):
    precision = "fp32" if DEVICE == "cpu" else "auto"  # For so small a model, a CPU's bf16 is slow.
    learn = masked_learner(shopper_loaders(shoppers, bs=8), seed=0, precision=precision)
    learn.fit_one_cycle(5, learn.lr_find().valley)
    assert device_of(learn.model).type == DEVICE and learn.plot_loss().lines
    assert learn.fill_mask(["pasta", None, "basil"])["token"][0] == "tomatoes"
    assert learn.plot_embeddings().collections and len(learn.show_results())
    assert "■" in str(learn.show_masks()) and learn.plot_attention() is not None


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
@pytest.mark.parametrize("precision", ["auto"] if DEVICE == "cpu" else ["bf16", "fp16"])
def test_each_factory_learns_and_its_saved_model_answers_alike_on_a_cpu(name, precision):
    factory, data, model, options, method = FACTORIES[name]
    if "lora" in options:
        pytest.importorskip("peft")
    (dls, src), model = data(), model and model()
    learn = factory(dls, model, precision=precision, seed=0, **options)
    assert device_of(learn.model).type == DEVICE and precision in ("auto", learn.precision)
    seen = dls.train.new(shuffle=False)
    before = learn.validate(dl=seen)[0]
    learn.unfreeze()
    learn.fit_one_cycle(4, 3e-3)
    assert learn.validate(dl=seen)[0] < 0.98 * before
    learn.precision = "fp32"
    found = getattr(learn, method)(src)
    for defaults.use_cuda in (None, False):
        loaded = load_pretrained(learn.save_pretrained("saved"), precision="fp32")
        assert device_of(loaded.model).type == (DEVICE if defaults.use_cuda is None else "cpu")
        again = getattr(loaded, method)(src)
        pd.testing.assert_frame_equal(
            pd.DataFrame(again), pd.DataFrame(found), rtol=2e-3, atol=2e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("own", [False, True], ids=["built-in", "own model, loss and masks"])
def test_half_precision_ends_at_the_loss_of_fp32(precision, own):
    def final_loss(precision):
        set_seed(0)
        given = dict(model=OwnLoss(), mask_fn=own_mask) if own else dict(config={"width": 32})
        learn = masked_learner(loaders(), vocab=VOCAB, precision=precision, seed=0, **given)
        start = learn.validate()[0]
        learn.fit_one_cycle(3, 3e-3)
        assert learn.precision == precision and learn.history["skipped"].sum() < 5
        assert learn.validate()[0] < 0.95 * start
        return learn.validate()[0]

    assert final_loss(precision) == pytest.approx(final_loss("fp32"), rel=0.05)


def test_an_overflowing_fp16_step_changes_no_weight():
    learn = masked_learner(loaders(), Tiny(), VOCAB, precision="fp16", max_steps=2)
    before, learn.autocast.init_scale = weights(learn.model), 2.0**60
    learn.fit(1)
    assert learn.history["skipped"].all() and not changed(learn.model, before)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_the_trainer_learns_and_predicts(precision):
    table, tokenizer = reviews(64), word_pieces()
    rows = [tokenizer(text).data | {"label": int(y == "yes")} for text, y in table.values[:, :2]]
    half = {} if precision == "fp32" else {precision: True}
    args = TrainingArguments(learning_rate=5e-3, num_train_epochs=10, disable_tqdm=True, **half)
    model = tiny(head="ForSequenceClassification", initializer_range=0.1)
    trainer = Trainer(model, args, DataCollatorWithPadding(tokenizer), rows)
    trainer.train()
    found = trainer.predict(rows)
    assert device_of(model).type == DEVICE
    assert (found.predictions.argmax(1) == found.label_ids).mean() > 0.9


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_accumulation_and_clipping_give_the_cpus_update(precision):
    def trained(device, bs, **options):
        defaults.use_cuda = None if device != "cpu" else False
        set_seed(0)
        rows = counting_rows(32)
        dls = DataLoaders(DataLoader(rows, bs), DataLoader(rows, bs))
        learn = masked_learner(dls, Tiny(), mask_fn=hide_odd, opt_func=SGD, clip=0.5, **options)
        learn.fit(2, 0.1)
        assert next(learn.model.parameters()).device.type == device
        return learn.history[["loss", "grad_norm"]], weights(learn.model.cpu())

    found = trained(DEVICE, 8, accumulate=4, precision=precision, checkpointing=True)
    expected, tolerance = (
        trained("cpu", 32, precision="fp32"),
        1e-4 if precision == "fp32" else 0.03,
    )
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance)
    torch.testing.assert_close(found[1], expected[1], atol=tolerance / 10, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_has_the_unbroken_runs_dropout_and_weights(precision):
    def crash(cb):
        assert cb.train_iter != 9, "crash"

    expected = long_run.train(long_run.learner(precision=precision))
    crashing = long_run.learner("run", precision=precision, cbs=Probe(after_loss=crash))
    with pytest.raises(AssertionError, match="crash"):
        long_run.train(crashing)
    found = long_run.train(long_run.learner("run", precision=precision))
    assert next(found.parameters()).device.type == DEVICE
    torch.testing.assert_close(weights(found), weights(expected), atol=1e-3, rtol=0)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA GPUs")
def test_two_gpus_equal_one():
    def train(accumulate):
        defaults.use_cuda = None
        options = dict(opt_func=SGD, precision="fp32", seed=0, accumulate=accumulate)
        set_seed(0)
        learn = masked_learner(loaders(7), Tiny(), VOCAB, **options)
        learn.fit(2, 0.1)
        return learn.final_record[1], weights(learn.model.cpu())

    torch.testing.assert_close(launch(train, 2, 2), train(4), atol=1e-4, rtol=1e-4)


@pytest.mark.skipif(torch.cuda.device_count() != 1, reason="needs exactly one CUDA GPU")
def test_more_processes_than_gpus_are_refused():
    with pytest.raises(MLTrainError, match="Start one for each GPU"):
        launch(print, 2)


ENCODERS = {
    "built-in": {"width": 32},
    "built-in, no distance bias": {"width": 32, "distance_bias": False},
    "built-in, long rows": {"width": 32, "window": None},
    "BERT": None,
}


@pytest.mark.parametrize("precision", ["fp32"] if DEVICE == "cpu" else ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("name", ENCODERS)
def test_packing_gives_the_loss_and_gradients_of_padding(name, precision, monkeypatch):
    rows = ragged(12, 400, 400) if "long" in name else ragged(64)
    dls, vocab, used = padded(rows), Vocab(30, 0, 4, [1, 2, 3]), []
    model = tiny(hidden_size=32, attention_probs_dropout_prob=0.0) if name == "BERT" else None
    model = lively(masked_learner(dls, model, vocab, config=ENCODERS[name]).model)
    attend = flash.varlen_attention
    monkeypatch.setattr(
        flash, "varlen_attention", lambda *a, **k: used.append(1) or attend(*a, **k)
    )

    def first_step(precision, without=()):
        options = dict(precision=precision, seed=0, max_steps=1, clip=None, cbs=FirstStep())
        learn = masked_learner(dls, copy.deepcopy(model), vocab, **options).remove_cbs(without)
        learn.autocast.init_scale = 64.0
        learn.fit(1)
        assert without or (learn.pack.packer.works and learn.pack.packer.saved)
        return torch.cat([x.flatten() for x in learn.first_step.found.values()])

    found, expected = first_step(precision), first_step("fp32", (PackCallback, FastKernelsCallback))
    limit = {"fp32": 1e-4, "fp16": 0.01, "bf16": 0.05}[precision]
    assert (found - expected).norm() < limit * expected.norm()
    able = DEVICE == "cuda" and torch.cuda.get_device_capability()[0] >= 8 and HAS_VARLEN_ATTENTION
    assert (len(used) > 1) == bool(
        able and precision != "fp32" and name != "built-in"
    )  # One is its proof.


@needs_cuda
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    "name", [name for name in FACTORIES if name not in ("adapters", "long pairs")]
)
def test_no_step_waits_for_the_gpu(name, precision):
    def before_batch(cb):
        cb.historian._written_at = time.monotonic()  # It reads the losses every few seconds.
        torch.cuda.set_sync_debug_mode("error" if cb.training and cb.train_iter > 1 else "default")

    factory, data, model, options, _ = FACTORIES[name]
    watch = Probe(before_batch=before_batch, after_step=lambda _: torch.cuda.set_sync_debug_mode(0))
    watch.order = -1000
    learn = factory(data()[0], model and model(), precision=precision, max_steps=6, **options)
    try:
        with learn.no_bar():
            learn.fit(1, cbs=watch)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(learn.history) == 6


@needs_cuda
def test_large_data_gets_larger_batches_which_fit_in_memory():
    rows = np.random.default_rng(0).integers(5, 4000, (300_000, 8))
    learn = masked_learner(SequenceDataLoaders.from_tensors(rows), max_steps=5)
    learn.fit(1)
    assert learn.bs == 256 and learn.history["loss"].notna().all()


@needs_cuda
@pytest.mark.parametrize("distance_bias", [False, True])
def test_compiled_blocks_give_the_plain_losses(distance_bias):
    rows, losses = torch.nn.functional.pad(counting_rows(), (0, 24)), []
    dls, config = DataLoaders(list(rows.split(32)), []), {"distance_bias": distance_bias}
    fast, plain = (
        masked_learner(dls, None, VOCAB, config=config, seed=0, compile=c) for c in (True, False)
    )
    for learn in (fast, plain.remove_cb(PackCallback)):
        learn.fit(3)
        losses.append(learn.history["loss"].tolist())
    assert fast.pack.packer.works and losses[0] == pytest.approx(losses[1], rel=0.02)
    assert not fast.compile.failed


class NoFloat64(TorchDispatchMode):
    """Makes a CUDA GPU refuse what Apple's lacks."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        for x in tree_leaves(result):
            assert not (torch.is_tensor(x) and x.is_cuda and x.dtype == torch.float64), func
        return result


@needs_cuda
@pytest.mark.parametrize("name", [name for name in FACTORIES if name != "adapters"])
def test_no_factory_needs_float64_on_the_device(name, monkeypatch):
    monkeypatch.setattr(devices, "NO_FLOAT64", ("cuda",))
    factory, data, model, options, method = FACTORIES[name]
    dls, src = data()
    with NoFloat64():
        learn = factory(dls, model and model(), **options)
        learn.fit(1)
        assert len(getattr(learn, method)(src))


def test_profile_runs_on_the_device_and_changes_nothing():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    before = weights(learn.model)
    assert "sync" not in [finding.kind for finding in learn.profile().findings]
    assert not changed(learn.model, before) and next(iter(before.values())).device.type == DEVICE


def test_a_check_names_a_bad_id_and_leaves_the_gpu_usable():
    rows = counting_rows()
    model, dls = Tiny().to(DEVICE), DataLoaders([(rows + 30, rows)], [])
    report = check(Learner(dls, model, CrossEntropyLossFlat()))
    assert report.findings[0].kind == "token"
    assert model(rows.to(DEVICE)).isfinite().all()
