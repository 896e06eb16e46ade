"""Each shortcut against the plain computation."""

import copy

import pytest
import torch
from helpers import VOCAB, Probe, Tiny, changed, loaders, shopper_loaders, tiny_bert, weights

from mltrain.all import (
    Callback,
    FusedAdamW,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    TargetsOnlyCallback,
    Vocab,
    masked_learner,
)
from mltrain.callbacks.precision import resolve_precision


class Gradients(Probe):
    def before_step(self):
        self.found = {name: p.grad.clone() for name, p in self.model.named_parameters()}
        self.found["loss"], self.shape_seen = self.loss.detach(), self.pred["values"].shape


@pytest.mark.parametrize("token_col", ["token", None])
def test_targets_only_gives_the_plain_loss_and_gradients(shoppers, token_col):
    events = shoppers[:900].assign(aisle=shoppers["token"].str[0], half=shoppers["amount"][::2])
    options = dict(cat_cols="aisle", static_cols="segment", time_features=True, bs=1000)
    dls = SequenceDataLoaders.from_events(
        events, "customer_id", token_col, "time", ["amount", "half"], **options
    )
    model = masked_learner(dls).model
    for param in model.parameters():
        param.data += 0.05 * torch.randn_like(param)
    fast, plain = (
        masked_learner(dls, copy.deepcopy(model), seed=0, precision="fp32", cbs=Gradients())
        for _ in range(2)
    )
    plain.remove_cb(TargetsOnlyCallback)
    fast.fit(1), plain.fit(1)
    assert len(fast.gradients.shape_seen) == 2 and len(plain.gradients.shape_seen) == 3
    assert all(grad.any() for grad in fast.gradients.found.values())
    torch.testing.assert_close(fast.gradients.found, plain.gradients.found, atol=1e-6, rtol=1e-4)
    assert list(fast.final_record) == pytest.approx(list(plain.final_record), rel=1e-3)


def test_bf16_is_close_to_fp32_and_keeps_fp32_weights(shoppers):
    dls, losses, types = shopper_loaders(shoppers[:2000]), [], []
    for precision in ("fp32", "bf16"):
        spy = Probe(after_pred=lambda cb: types.append(cb.pred["logits"].dtype))
        learn = masked_learner(dls, precision=precision, seed=0, cbs=spy)
        learn.fit_one_cycle(3)
        losses.append(learn.final_record[1])
    assert (types[0], types[-1]) == (torch.float32, torch.bfloat16)
    assert losses[1] == pytest.approx(losses[0], rel=0.02)
    assert {param.dtype for param in learn.model.parameters()} == {torch.float32}


@pytest.mark.parametrize(
    ("cpu", "expected"),
    [({"avx512_f": True}, "fp32"), ({"avx512_bf16": True}, "bf16"), ({"amx_bf16": True}, "bf16")],
)
def test_auto_precision_asks_the_hardware(monkeypatch, cpu, expected):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu, raising=False)
    assert resolve_precision("auto", torch.device("cpu")) == expected


def test_torchs_own_transformer_validates_in_bf16():
    model = Tiny()
    losses = [
        masked_learner(loaders(), model, VOCAB, precision=p).validate()[0] for p in ("fp32", "bf16")
    ]
    assert losses[1] == pytest.approx(losses[0], rel=0.01) and losses[1] != losses[0]
    assert torch.backends.mha.get_fastpath_enabled()


def test_auto_falls_back_for_a_model_that_cannot_run_in_bf16(monkeypatch):
    class Mixes(Tiny):
        def forward(self, ids):
            logits = torch.zeros(*ids.shape, 30)
            logits[ids > 0] = super().forward(ids)[ids > 0]
            return logits

    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)
    assert masked_learner(loaders(), Tiny(), VOCAB).precision == "bf16"
    with pytest.warns(MLTrainWarning, match="trains in fp32"):
        learn = masked_learner(loaders(), Mixes(), VOCAB)
    learn.fit(1)


def test_an_interrupted_fit_leaves_no_autocast_or_gradients():
    def stop(_):
        raise KeyboardInterrupt

    learn = masked_learner(loaders(), Tiny(), VOCAB, precision="bf16")
    for event in ("after_pred", "before_step"):
        with pytest.raises(KeyboardInterrupt):
            learn.fit(1, cbs=Callback(**{event: stop}))
        assert not torch.is_autocast_enabled("cpu") and learn.logger is print
        assert all(param.grad is None for param in learn.model.parameters())


@pytest.mark.parametrize("wd_bn_bias", [False, True])
def test_weight_decay_spares_biases_and_norms(wd_bn_bias):
    model = Tiny()
    for param in model.parameters():
        param.data += 0.1
    no_gradient = Callback(before_step=lambda cb: cb.model.zero_grad(set_to_none=False))
    learn = masked_learner(loaders(), model, VOCAB, wd=0.1, wd_bn_bias=wd_bn_bias, cbs=no_gradient)
    before = weights(model)
    learn.fit(1)
    assert changed(model, before) == {n for n, p in before.items() if p.ndim > 1 or wd_bn_bias}


def test_resizing_the_embeddings_after_a_fit_is_safe():
    model = tiny_bert()
    learn = masked_learner(loaders(), model, VOCAB)
    learn.fit(1)
    model.resize_token_embeddings(400, mean_resizing=False)
    before = model.cls.predictions.bias.clone()
    learn.fit(1)
    assert (model.cls.predictions.bias != before).all()


def test_fastais_save_and_load_keep_the_optimizer():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    learn.fit_one_cycle(1)
    learn.save("stage")
    state = copy.deepcopy(learn.opt.state_dict()["state"])
    learn.fit(1)
    learn.load("stage")
    torch.testing.assert_close(learn.opt.state_dict()["state"], state)
    learn.fit(1)


def test_validation_keeps_no_logits():
    """With 30,000 tokens, what is alive at each batch must not grow with the batches before."""
    outputs = []

    def track(cb):
        outputs.append(torch.multiprocessing.reductions.StorageWeakRef(cb.pred.untyped_storage()))
        assert sum(not ref.expired() for ref in outputs) <= 2

    learn = masked_learner(loaders(bs=4), Tiny(30_000), Vocab(30_000, 0, 1))
    learn.validate(cbs=Probe(after_pred=track))
    assert len(outputs) == 10


def test_a_seed_makes_a_run_repeatable(shoppers):
    dls = shopper_loaders(shoppers[:2000], bs=8)
    learners = [masked_learner(dls, seed=seed, config={"dropout": 0.2}) for seed in (1, 1, 2)]
    for learn in learners:
        learn.fit(2)
    first = weights(learners[0].model)
    assert not changed(learners[1].model, first) and changed(learners[2].model, first)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (dict(precision="half"), "'bf16'"),
        (dict(spliter=None), "Did you mean 'splitter'"),
        (dict(opt_func=torch.optim.AdamW), "fastai optimizer"),
        (dict(lr=-1), "lr=-1"),
    ],
)
def test_wrong_settings_are_refused(setting, message):
    with pytest.raises(MLTrainError, match=message):
        masked_learner(loaders(), Tiny(), VOCAB, **setting).fit(1)


@pytest.mark.parametrize("kind", ["every other", "complex", "turned gradient", "widened"])
def test_adamw_takes_torchs_step_for_any_layout_and_type(kind):
    table = torch.randn(10, 6, dtype=torch.cfloat if kind == "complex" else torch.float32)
    before, ours = table.clone(), torch.nn.Parameter(table[::2] if kind == "every other" else table)
    theirs = torch.nn.Parameter(ours.detach().clone())
    opt = FusedAdamW([ours], 0.1)
    plain = torch.optim.AdamW([theirs], 0.1, (0.9, 0.99), foreach=False)
    for step in range(3):
        theirs.grad = grad = torch.randn_like(theirs)
        if kind == "widened" and step == 1:
            ours.grad, ours.data = None, ours.data.double()
        ours.grad = grad.T.contiguous().T if kind == "turned gradient" else grad.to(ours.dtype)
        opt.step(), plain.step()
    opt.found_inf = torch.ones(())
    opt.step()
    torch.testing.assert_close(ours, theirs, check_dtype=False, atol=1e-5, rtol=0)
    assert kind != "every other" or table[1::2].equal(before[1::2])
