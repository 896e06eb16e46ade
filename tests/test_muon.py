import copy
from functools import partial

import pytest
import torch
from factories import FACTORIES
from helpers import VOCAB, Probe, Tiny, changed, loaders, shopper_loaders, weights
from torch import nn

import mltrain.speed.muon
from mltrain.all import (
    CrossEntropyLossFlat,
    FusedAdamW,
    Learner,
    MLTrainError,
    Muon,
    layer_groups,
    masked_learner,
    next_event_learner,
    set_seed,
)
from mltrain.speed.muon import orthogonalized

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
PARTS = (
    "self_attn.in_proj_weight",
    "self_attn.out_proj.weight",
    "linear1.weight",
    "linear2.weight",
)
MATRICES = {f"encoder.layers.{i}.{part}" for i in range(2) for part in PARTS}


def learner(dls=None, **options):
    set_seed(0)
    options = dict(opt_func=Muon, precision="fp32", seed=0) | options
    return masked_learner(dls or loaders(16), Tiny(), VOCAB, **options)


def under_muon(learn):
    return {n for n, p in learn.model.named_parameters() if "momentum" in learn.opt.state[p]}


def test_the_iteration_is_a_polynomial_of_the_singular_values():
    for shape in [(3, 6, 10), (2, 10, 6)]:
        x = torch.randn(shape, dtype=torch.float64)
        u, s, v = torch.linalg.svd(x, full_matrices=False)
        s = s / s.norm(dim=1, keepdim=True)
        for _ in range(5):
            s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
        torch.testing.assert_close(orthogonalized(x, x.dtype), u * s[:, None] @ v)
    assert not orthogonalized(torch.zeros(1, 4, 4)).any()


@pytest.mark.parametrize("in_bf16", [False, True])
def test_steps_are_those_of_torchs_muon_and_adamw(in_bf16, monkeypatch):
    monkeypatch.setattr(mltrain.speed.muon, "_bf16_pays", lambda _: in_bf16)
    monkeypatch.setattr(mltrain.speed.muon, "_AT_ONCE", 16 * 32)
    ours = Tiny()
    theirs, start = copy.deepcopy(ours), weights(ours)
    opt = Muon(layer_groups(ours), 0.01, wd=2.0)
    opt._may_halve = True
    named = list(theirs.named_parameters())
    matrices = [p for name, p in named if name in MATRICES]
    rest = [dict(params=p, weight_decay=2.0 * (p.ndim > 1)) for n, p in named if n not in MATRICES]
    pair = (
        torch.optim.Muon(matrices, 5 * 0.01, 2.0 / 5, 0.9, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(rest, 0.01, (0.9, 0.99)),
    )
    for _ in range(6):
        for mine, torchs in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = (grad := torch.randn_like(mine)).clone()
            torchs.grad = grad
        for one in (opt, *pair):
            one.step()
    for name, expected in theirs.state_dict().items():
        error, moved = (ours.state_dict()[name] - expected).norm(), (expected - start[name]).norm()
        assert error < moved * (0.03 if name in MATRICES else 1e-4), name


@pytest.mark.parametrize(
    ("precision", "native", "one_dnn", "expected"),
    [
        ("bf16", True, True, torch.bfloat16),
        ("bf16", True, False, torch.float32),
        ("bf16", False, True, torch.float32),
        ("fp32", True, True, torch.float32),
    ],
)
@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_products_are_in_bf16_only_where_that_pays(
    precision, native, one_dnn, expected, monkeypatch
):
    seen, module = set(), mltrain.speed.muon
    monkeypatch.setattr(module, "native_bf16", lambda _: native)
    monkeypatch.setattr(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: one_dnn)
    monkeypatch.setattr(module, "orthogonalized", lambda x, dtype: seen.add(dtype) or x)
    learn = learner(max_steps=1)
    learn.dls.loaders[1] = []
    learn.create_opt()
    learn.precision = precision
    learn.fit(1)
    assert seen == {expected}


def stepped(grads, **attributes):
    set_seed(0)
    opt = Muon((model := nn.Linear(4, 3)).parameters(), 0.1, blocks=model)
    for i, grad in enumerate(grads):
        model.weight.grad = grad.clone()
        vars(opt).update({name: torch.tensor(x[i]) for name, x in attributes.items()})
        opt.step()
    return model.weight


def test_a_skipped_step_leaves_no_trace_and_a_scale_divides_the_gradient():
    first, second = torch.randn(2, 3, 4)
    expected = stepped([first, second])
    assert torch.equal(stepped([first, first / 0, second], found_inf=[0.0, 1.0, 0.0]), expected)
    assert torch.equal(stepped([first, second * 4], grad_scale=[1.0, 4.0]), expected)
    assert not torch.allclose(stepped([first, second * 4]), expected)


def test_only_the_blocks_matrices_are_under_muon_and_the_summary_says_so():
    (learn := learner()).fit_one_cycle(1)
    assert under_muon(learn) == MATRICES and "Optimizer used: Muon" in learn.summary()


@pytest.mark.parametrize("name", ["masked series", "classes of events", "adapters", "next event"])
def test_each_kind_of_learner_finds_its_blocks(name, shoppers):
    if name == "next event":
        learn = next_event_learner(shopper_loaders(shoppers[:300]), opt_func=Muon, max_steps=2)
    else:
        factory, data, model, options, _ = FACTORIES[name]
        learn = factory(data()[0], model and model(), opt_func=Muon, max_steps=2, **options)
    learn.fit(1)
    found = under_muon(learn)
    assert found and all("blocks." in name or ".layer." in name for name in found)


def test_freezing_and_each_groups_rate_and_schedule_hold():
    def moves(lr, freeze_to=0, **options):
        learn = learner(max_steps=1, wd=0.0)
        learn.freeze_to(freeze_to)
        before = weights(learn.model)
        learn.fit_one_cycle(1, lr, **options)
        after = weights(learn.model)
        names = (f"encoder.layers.{i}.linear1.weight" for i in range(2))
        return [float((after[name] - before[name]).norm()) for name in names]

    first, second = moves(1.0, div=100)
    assert moves(1.0, 2, div=100) == [0, pytest.approx(second, rel=1e-3)]
    assert moves(slice(1e-3, 1.0), div=10) == pytest.approx([first / 10, second], rel=1e-3)


def test_accumulated_batches_give_the_update_of_one():
    def mask(ids):  # The same for a row, in whichever batch
        hidden = (ids % 3 == 0) & (ids > 0)
        return dict(ids=ids.masked_fill(hidden, 1), labels=ids.masked_fill(~hidden, -100))

    found = []
    for bs, accumulate in [(48, 1), (16, 3)]:
        options = dict(mask_fn=mask, accumulate=accumulate, opt_func=partial(Muon, eps=1e-3))
        (learn := learner(dls=loaders(bs, shuffle=False), **options)).fit(1, 0.01)
        found.append(weights(learn.model))
    torch.testing.assert_close(*found, atol=1e-4, rtol=0)


def test_lr_find_leaves_the_momentum_and_a_saved_state_goes_on():
    def train(between):
        (learn := learner()).fit(1, 0.01)
        (learn := between(learn)).fit(1, 0.01)
        return learn.model

    def through_a_file(learn, **options):
        learn.save("muon")
        (new := learner()).fit(1, 0.5)  # Its masks and shuffling depend on the updates so far.
        return new.load("muon", **options)

    expected = weights(train(lambda learn: learn))
    sweep = dict(num_it=8, show_plot=False, suggest_funcs=None)
    assert not changed(train(lambda learn: learn.lr_find(**sweep) or learn), expected)
    assert not changed(train(through_a_file), expected)
    assert changed(train(partial(through_a_file, with_opt=False)), expected)


def test_a_state_of_either_optimizer_loads_into_the_other():
    (adamw := learner(opt_func=FusedAdamW)).fit(1, 0.01)
    adamw.save("adamw")
    muon = learner(max_steps=1).load("adamw")
    muon.opt.set_hyper("mom", 1 - 1e-9)  # So that a step keeps the momentum
    muon.fit(1)
    ours, theirs = (x.model.encoder.layers[0].linear1.weight for x in (muon, adamw))
    torch.testing.assert_close(
        muon.opt.state[ours]["momentum"], adamw.opt.state[theirs]["grad_avg"]
    )
    assert "sqr_avg" not in muon.opt.state[ours]
    muon.save("muon")
    adamw.load("muon").fit(1, 0.01)
    assert adamw.opt.state[theirs]["step"] == 6 and theirs.isfinite().all()


def test_a_checkpoint_resumes_bit_for_bit_and_only_with_its_optimizer():
    def script(*cbs, **options):
        (learn := learner(accumulate=2, **options)).fit_one_cycle(2, 0.01, cbs=list(cbs))
        return learn.model

    saving = dict(checkpoint_dir="run", checkpoint_every=2)
    with pytest.raises(ZeroDivisionError):
        script(Probe(after_loss=lambda cb: 1 / (cb.train_iter != 4)), **saving)
    with pytest.raises(MLTrainError, match=r"optimizer .*Muon.* there"):
        script(opt_func=FusedAdamW, **saving)
    assert not changed(script(**saving), weights(script()))


@pytest.mark.parametrize(
    ("opt_func", "message"),
    [
        (Muon, "splitter=layer_groups"),
        (partial(Muon, blocks="encoder"), "must be a module"),
        (partial(Muon, blocks=nn.Linear(4, 4)), "no matrices"),
    ],
)
def test_unknown_blocks_are_refused_with_the_fix(opt_func, message):
    with pytest.raises(MLTrainError, match=message):
        Learner(loaders(), Tiny(), CrossEntropyLossFlat(), opt_func=opt_func).create_opt()
