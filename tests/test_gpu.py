import long_run
import numpy as np
import pytest
import torch
from fastai.torch_core import defaults
from helpers import (
    VOCAB,
    OwnLoss,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    weights,
)
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MaskTokensCallback,
    PackCallback,
    check,
    launch,
    load_pretrained,
    masked_learner,
    set_seed,
)

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
needs_mps = pytest.mark.skipif(not torch.backends.mps.is_available(), reason="needs an Apple GPU")


@pytest.fixture(
    params=[pytest.param("cuda", marks=needs_cuda), pytest.param("mps", marks=needs_mps)]
)
def device(request):
    return request.param


def hide_odd(rows):
    labels = rows.masked_fill(rows % 2 == 0, -100)
    return rows.masked_fill(labels != -100, 1), labels


@pytest.fixture(autouse=True)
def use_the_gpu(monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)


@needs_cuda
def test_validation_masks_are_made_on_the_gpu_and_equal_the_cpus():
    masker, rows = MaskTokensCallback(VOCAB), counting_rows()
    (on_cpu,), (on_gpu,) = (masker.mask(rows, Tiny().to(device))[1] for device in ("cpu", "cuda"))
    assert on_gpu.is_cuda and torch.equal(on_gpu.cpu(), on_cpu)


@needs_cuda
def test_lr_find_leaves_no_trace():
    learn = masked_learner(loaders(), OwnLoss(dropout=0.2), mask_fn=own_mask)
    learn.fit(1)
    before, state = weights(learn.model), torch.cuda.get_rng_state()
    learn.lr_find()
    assert not changed(learn.model, before) and torch.equal(state, torch.cuda.get_rng_state())


@needs_cuda
def test_from_events_to_answers(shoppers):
    learn = masked_learner(shopper_loaders(shoppers, bs=8), seed=0)
    learn.fit_one_cycle(5, learn.lr_find().valley)
    assert next(learn.model.parameters()).is_cuda and learn.plot_loss().lines
    assert learn.fill_mask(["pasta", None, "basil"])["token"][0] == "tomatoes"
    loaded = load_pretrained(learn.save_pretrained("saved"))
    np.testing.assert_allclose(loaded.embed(shoppers), learn.embed(shoppers), atol=1e-4)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_accumulation_and_clipping_give_the_cpus_update(precision, device):
    def trained(device, bs, **options):
        defaults.use_cuda = None if device != "cpu" else False
        set_seed(0)
        rows = counting_rows(32)
        dls = DataLoaders(DataLoader(rows, bs), DataLoader(rows, bs))
        learn = masked_learner(dls, Tiny(), mask_fn=hide_odd, opt_func=SGD, clip=0.5, **options)
        learn.fit(2, 0.1)
        assert next(learn.model.parameters()).device.type == device
        return learn.history[["loss", "grad_norm"]], weights(learn.model.cpu())

    found = trained(device, 8, accumulate=4, precision=precision, checkpointing=True)
    expected, tolerance = (
        trained("cpu", 32, precision="fp32"),
        1e-4 if precision == "fp32" else 0.03,
    )
    np.testing.assert_allclose(found[0], expected[0], rtol=tolerance)
    torch.testing.assert_close(found[1], expected[1], atol=tolerance / 10, rtol=0)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_resumed_run_has_the_unbroken_runs_dropout_and_weights(precision, device):
    def crash(cb):
        assert cb.train_iter != 9, "crash"

    expected = long_run.train(long_run.learner(precision=precision))
    crashing = long_run.learner("run", precision=precision, cbs=Callback(after_loss=crash))
    with pytest.raises(AssertionError, match="crash"):
        long_run.train(crashing)
    found = long_run.train(long_run.learner("run", precision=precision))
    assert next(found.parameters()).device.type == device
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


@needs_cuda
@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize("distance_bias", [False, True])
def test_packed_rows_give_the_plain_losses(distance_bias, compile):
    """Without the distance bias, a recent card takes the variable-length kernel."""
    rows, losses = torch.nn.functional.pad(counting_rows(), (0, 24)), []
    dls, config = DataLoaders(list(rows.split(32)), []), {"distance_bias": distance_bias}
    fast, plain = (
        masked_learner(dls, None, VOCAB, config=config, seed=0, compile=c) for c in (compile, False)
    )
    for learn in (fast, plain.remove_cb(PackCallback)):
        learn.fit(3)
        losses.append(learn.history["loss"].tolist())
    assert fast.pack.packer.works and losses[0] == pytest.approx(losses[1], rel=0.02)
    assert not compile or not fast.compile.failed


def test_profile_runs_on_the_device_and_changes_nothing(device):
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    before = weights(learn.model)
    assert "sync" not in [finding.kind for finding in learn.profile().findings]
    assert not changed(learn.model, before) and next(iter(before.values())).device.type == device


def test_a_check_names_a_bad_id_and_leaves_the_gpu_usable(device):
    rows = counting_rows()
    model, dls = Tiny().to(device), DataLoaders([(rows + 30, rows)], [])
    report = check(Learner(dls, model, CrossEntropyLossFlat()))
    assert report.findings[0].kind == "token"
    assert model(rows.to(device)).isfinite().all()
