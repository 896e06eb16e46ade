"""Precision, clipping, gradient checkpointing, and losses that are not numbers."""

import math

import pytest
import torch
from helpers import VOCAB, Probe, Tiny, changed, loaders, shopper_loaders, tiny_bert, weights
from torch import nn

from mltrain.all import (
    SGD,
    AccumulateCallback,
    Adam,
    ClipCallback,
    CrossEntropyLossFlat,
    DataLoaders,
    FusedAdamW,
    GradientCheckpointingCallback,
    HistoryCallback,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    MLTrainWarning,
    PrecisionCallback,
    SkipNonFiniteCallback,
    masked_learner,
    set_seed,
)


def three_four(n_batches, *cbs):
    """A learner whose gradient is always (3, 4), and whose loss starts at 7."""
    model = nn.Linear(2, 1, bias=False)
    nn.init.ones_(model.weight)
    dls = DataLoaders([(torch.tensor([[3.0, 4.0]]), torch.zeros(1))] * n_batches, [])
    return Learner(dls, model, lambda out, _: out.mean(), SGD, cbs=[*cbs, HistoryCallback()])


@pytest.mark.parametrize("accumulate", [1, 2])
def test_fp16_is_unscaled_before_clipping_and_logging(accumulate):
    cbs = (
        PrecisionCallback("fp16", init_scale=1024),
        ClipCallback(1),
        AccumulateCallback(accumulate),
    )
    learn = three_four(accumulate, *cbs)
    learn.fit(1, 1.0)
    assert (1 - learn.model.weight[0]).tolist() == pytest.approx([0.6, 0.8], abs=1e-5)
    assert learn.history.loc[0, ["loss", "grad_norm"]].tolist() == pytest.approx([7, 5])
    assert float(learn.recorder.losses[0]) == pytest.approx(7)


def test_an_overflow_halves_the_scale_and_is_no_reason_to_stop():
    learn = three_four(4, PrecisionCallback("fp16"), SkipNonFiniteCallback(max_skips=1))
    learn.fit(1, 1.0)
    # 4 * 2**14 is still above the largest fp16 number.
    assert learn.history["skipped"].tolist() == [True, True, True, False]
    assert learn.model.weight.tolist() == [[-2, -3]] and learn.autocast.scaler.get_scale() == 2**13


def test_the_loss_scale_saves_gradients_that_fp16_would_lose():
    def step(scale):
        learn = three_four(1, PrecisionCallback("fp16", init_scale=scale))
        learn.loss_func = lambda out, _: out.mean() * 1e-8
        learn.fit(1)
        return learn.history["grad_norm"][0]

    assert step(1.0) == 0 and step(2.0**16) == pytest.approx(5e-8, rel=1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [("fp32", torch.float32), ("bf16", torch.bfloat16), ("fp16", torch.float16)],
)
@pytest.mark.parametrize("factory", [False, True])
def test_each_precision_is_used_and_learns(precision, dtype, factory):
    model, seen = Tiny(), set()
    if factory:
        learn = masked_learner(loaders(), model, VOCAB, precision=precision)
    else:
        cbs = [MaskTokensCallback(VOCAB), PrecisionCallback(precision)]
        learn = Learner(loaders(), model, CrossEntropyLossFlat(), cbs=cbs)
    learn.create_opt()
    model.out.register_forward_hook(lambda _, __, out: seen.add(out.dtype))
    before = learn.validate()[0]
    learn.fit(4, 1e-2)
    assert seen == {dtype} and learn.validate()[0] < before - 0.2
    assert {param.dtype for param in model.parameters()} == {torch.float32}


def test_the_built_in_encoder_trains_in_fp16(shoppers):
    learn = masked_learner(shopper_loaders(shoppers[:3000], bs=8), precision="fp16")
    before = learn.validate()[0]
    learn.fit_one_cycle(3)
    assert learn.validate()[0] < before


def test_ctrl_c_leaves_autocast_off():
    def interrupt(cb):
        raise KeyboardInterrupt

    learn = three_four(1, PrecisionCallback("bf16"), Probe(after_pred=interrupt))
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1)
    assert not torch.is_autocast_enabled("cpu")


def test_fp16_weights_are_refused_by_name():
    learn = three_four(1, PrecisionCallback("fp16"))
    learn.model.half()
    with pytest.raises(MLTrainError, match=r"model\.float\(\)"):
        learn.fit(1)


class WithNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.out = nn.Embedding(30, 8), nn.Linear(8, 30)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(32, 8))
            for _ in range(2)
        )

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.out(x)


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("kind", ["built-in", "custom", "bert", "batch norm"])
def test_gradient_checkpointing_keeps_less_and_gives_the_same_weights(kind, frozen):
    def fit(checkpointing):
        set_seed(0)
        models = {"custom": lambda: Tiny(dropout=0.2), "bert": tiny_bert, "batch norm": WithNorm}
        model = models.get(kind, lambda: None)()
        learn = masked_learner(
            loaders(48), model, VOCAB, checkpointing=checkpointing, precision="fp32"
        )
        learn.freeze_to(int(frozen))
        before, kept = weights(learn.model), []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: kept.append(x.numel()) or x, lambda x: x
        ):
            learn.fit(1)
        assert len(changed(learn.model, before)) > 8
        assert not any("forward" in vars(module) for module in learn.model.modules())
        assert not any(getattr(m, "gradient_checkpointing", 0) for m in learn.model.modules())
        return weights(learn.model), sum(kept)

    (plain, kept_plain), (again, kept_again) = fit(False), fit(True)
    torch.testing.assert_close(again, plain, atol=1e-6, rtol=0)
    assert kept_again < 0.6 * kept_plain


def test_gradient_checkpointing_with_no_blocks_is_refused():
    with pytest.raises(MLTrainError, match=r"nn\.ModuleList"):
        three_four(1, GradientCheckpointingCallback()).fit(1)


def poisoned(bad, opt_func, *cbs):
    """A batch-norm model on 30 batches, of which those numbered in `bad` hold a NaN."""
    set_seed(0)
    x, y = torch.randn(30, 4, 3), torch.randn(30, 4, 1)
    x[list(bad), 0, 0] = math.nan
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    dls = DataLoaders(list(zip(x, y, strict=True)), [])
    return Learner(dls, model, nn.MSELoss(), opt_func, cbs=list(cbs))


@pytest.mark.parametrize("opt_func", [Adam, FusedAdamW])
def test_a_nan_update_is_skipped_as_if_its_batch_were_not_there(opt_func):
    bad = [0, 7, 8, 29]
    learn, clean = (
        poisoned(bad, opt_func, SkipNonFiniteCallback(3), HistoryCallback()),
        poisoned([], opt_func),
    )
    clean.dls.loaders[0] = [batch for i, batch in enumerate(clean.dls.train) if i not in bad]
    with pytest.warns(MLTrainWarning, match="Skipped 4 of 30 updates"):
        learn.fit(1)
    clean.fit(1)
    assert not changed(learn.model, weights(clean.model))
    assert learn.history.query("skipped").index.tolist() == bad
    assert math.isfinite(learn.recorder.values[0][0])


@pytest.mark.parametrize("opt_func", [Adam, FusedAdamW])
def test_a_run_of_nans_stops_the_fit_with_the_last_good_weights(opt_func):
    learn, clean = (
        poisoned(range(13, 30), opt_func, SkipNonFiniteCallback()),
        poisoned([], opt_func),
    )
    clean.dls.loaders[0] = clean.dls.train[:13]
    with pytest.raises(
        MLTrainError, match=r"10 updates in a row.* update 23\..*lower learning rate"
    ):
        learn.fit(1)
    clean.fit(1)
    assert not changed(learn.model, weights(clean.model))


def test_weights_that_one_step_wrecked_are_rolled_back_and_train_on():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    learn.fit(1)
    before = weights(learn.model)
    with pytest.raises(MLTrainError, match="last good weights, from before update 1"):
        learn.fit(1, 1e30)
    assert not changed(learn.model, before)
    learn.fit(1)
    assert math.isfinite(learn.validate()[0]) and changed(learn.model, before)
