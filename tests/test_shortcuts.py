"""Packing, kernels, compiling and a user's own output layer, each against the plain computation."""

import copy
import math
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from fastai.callback.hook import ActivationStats
from fastai.callback.training import GradientClip
from helpers import (
    SIZE,
    VOCAB,
    FirstStep,
    OwnLoss,
    Probe,
    Tiny,
    changed,
    lively,
    loaders,
    own_mask,
    padded,
    ragged,
    weights,
)
from hub import ARCHITECTURES, review_loaders, reviews, tiny
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from mltrain.all import (
    SGD,
    Callback,
    CompileCallback,
    CrossEntropyLossFlat,
    DataLoaders,
    FastKernelsCallback,
    KeepHeapCallback,
    MLTrainWarning,
    ModelLoss,
    PackCallback,
    SequenceDataLoaders,
    TargetsOnlyCallback,
    Vocab,
    classifier_learner,
    masked_learner,
    set_seed,
)
from mltrain.callbacks.precision import native_bf16
from mltrain.core.outputs import read_output
from mltrain.core.swaps import Swaps
from mltrain.models.packing import Packing, plan_packing
from mltrain.speed import heap, kernels
from mltrain.speed.packing import packs_alike
from mltrain.speed.targets_only import find_cut

SHORTCUTS = (PackCallback, TargetsOnlyCallback, FastKernelsCallback, KeepHeapCallback)
HUB_VOCAB = Vocab(30, 0, 4, [1, 2, 3])


def both_ways(make, off=SHORTCUTS):
    """Two learners after one update, with and without the shortcuts, checked to agree."""
    fast, plain = (make(precision="fp32", seed=0, max_steps=1, cbs=FirstStep()) for _ in range(2))
    plain.remove_cbs(off)
    assert list(fast.validate()) == pytest.approx(list(plain.validate()), rel=1e-4)
    fast.fit(1), plain.fit(1)
    torch.testing.assert_close(fast.first_step.found, plain.first_step.found, atol=2e-6, rtol=1e-3)
    return fast, plain


def hub_model(architecture="Bert", *args, **changes):
    if architecture == "ModernBert":
        changes["local_attention"] = 4
    return lively(tiny(architecture, *args, **changes))


def built_in(**config):
    return lively(masked_learner(padded(), vocab=HUB_VOCAB, config={"width": 32} | config).model)


def masked(model, dls=None, **options):
    dls = dls or padded()
    return lambda **more: masked_learner(dls, copy.deepcopy(model), HUB_VOCAB, **options, **more)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "attention"),
    [(name, "sdpa") for name in [*ARCHITECTURES, "Camembert", None]]
    + [("Roberta", "eager"), ("ModernBert", "eager")],
)
def test_packed_pretraining_gives_the_plain_loss_and_gradients(architecture, attention):
    model = hub_model(architecture, attn_implementation=attention) if architecture else built_in()
    types = {"token_type_ids": ragged() % 2} if architecture == "Bert" else {}
    fast, _ = both_ways(masked(model, padded(**types), p=0.3))
    assert fast.pack.packer.works and fast.pack.packer.saved > 16 * 36 / 2
    assert not any("forward" in vars(module) for module in fast.model.modules())


@pytest.mark.parametrize("pool", [None, "gem"])
def test_a_packed_classifier_gives_the_plain_loss_gradients_and_answers(pool):
    table = reviews(32)
    table.loc[::4, "text"] += " so" * 25
    dls, body = review_loaders(table, bs=32), hub_model("Bert", "Model")

    def make(**options):
        learn = classifier_learner(dls, body, pool=pool, **options)
        lively(learn.model)
        return learn

    fast, plain = both_ways(make)
    assert fast.pack.packer.works
    plain.model.load_state_dict(fast.model.state_dict())
    torch.testing.assert_close(fast.get_preds()[0], plain.get_preds()[0], atol=1e-4, rtol=0)


def test_left_padding_and_targets_on_padding_are_not_packed():
    fast, _ = both_ways(masked(hub_model(), padded(ragged().flip(1))))
    assert fast.pack.packer.works is None

    def every_place(batch):
        return batch | {"labels": batch["input_ids"].clone()}

    fast, _ = both_ways(masked(hub_model(), mask_fn=every_place))
    assert fast.pack.packer is None


def test_packing_stands_down_for_a_model_that_mixes_tokens_elsewhere():
    model = hub_model()
    model.bert.embeddings.register_forward_hook(lambda _, args, x: x + x.roll(1, 1))
    fast, _ = both_ways(masked(model))
    assert fast.pack.packer is None and not packs_alike(model.bert)


@pytest.mark.parametrize("fault", ["states", "gradients"])
def test_the_proof_of_packing_sees_past_blocks_that_start_as_the_identity(monkeypatch, fault):
    model = masked_learner(padded(), vocab=HUB_VOCAB, config={"width": 32}).model
    assert packs_alike(model)
    if fault == "states":
        monkeypatch.setattr(Packing, "together", lambda plan: torch.ones(1, 1, 1, 1).bool())
    else:
        unpack = Packing.unpack
        monkeypatch.setattr(Packing, "unpack", lambda plan, x: unpack(plan, 2 * x - x.detach()))
    assert not packs_alike(model)


def test_packings_hold_each_token_once_in_a_few_widths():
    widths = set()
    for seed in range(40):
        real = ragged(32, 128, longest=20 + seed, seed=seed) != 0
        plan, places = plan_packing(real, 256), torch.arange(real.numel()).view_as(real)
        assert plan.source[plan.segment >= 0].sort().values.equal(places[real])
        assert plan.unpack(plan.pack(places[..., None]))[..., 0].equal(places * real)
        assert (plan.segment >= 0).float().mean() > 0.85
        widths.add(plan.source.shape[1])
    assert widths <= {24, 32, 48, 64, 96, 128}


def attend(func, mask, dtype, p=0.0):
    torch.manual_seed(0)
    qkv, slope = torch.randn(3, 4, 2, 80, 8, requires_grad=True), torch.randn(4, 2, 80, 8)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == "bf16"):
        result = func(*qkv, mask, p, scale=0.3).float()
    return result, torch.autograd.grad(result, qkv, slope)[0]


@pytest.mark.parametrize("dtype", ["fp32", "bf16"])
@pytest.mark.parametrize("kind", ["none", "bool", "added", "lowest"])
def test_attention_with_dropout_equals_the_formula(monkeypatch, dtype, kind):
    real = (torch.arange(80) < torch.tensor([80, 30, 1, 7])[:, None])[:, None, None] | (
        kind == "none"
    )
    lowest = torch.where(real, 0, torch.finfo(torch.float32).min)
    added = torch.randn(4, 2, 80, 80).masked_fill(~real, -math.inf)
    mask = {"none": None, "bool": real, "added": added, "lowest": lowest}[kind]
    keep = torch.rand(4, 2, 80, 80) > 0.25
    monkeypatch.setattr(kernels, "_kept", lambda like, p: (keep.to(like.dtype), 1 / (1 - p)))

    def formula(q, k, v, mask, p, scale):
        scores = q @ k.mT * scale + (added if kind == "added" else lowest)
        return (scores.softmax(-1) * keep / (1 - p)) @ v

    found, expected = (
        attend(kernels.attention, mask, dtype, 0.25),
        attend(formula, mask, "fp32", 0.25),
    )
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours - theirs).norm() < (0.015 if dtype == "bf16" else 1e-5) * theirs.norm()


def test_bf16_attention_is_as_close_to_fp32_as_rounding_allows(monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_AMX", False)
    real = (torch.arange(80) < torch.tensor([80, 30, 0, 7])[:, None])[:, None, None]
    expected = attend(F.scaled_dot_product_attention, real, "fp32")
    for ours, theirs in zip(attend(kernels.attention, real, "bf16"), expected, strict=True):
        assert (ours - theirs).norm() < 0.015 * theirs.norm()


def test_dropout_has_the_rate_is_independent_and_follows_the_seed():
    x = torch.ones(1001, 999, requires_grad=True)
    with Swaps(kernels.KERNELS):
        set_seed(1)
        first, second = F.dropout(x, 0.3), nn.Dropout(0.3)(x)
        set_seed(1)
        assert F.dropout(x, 0.3).equal(first) and F.dropout(x, 0.3, training=False).equal(x)
    set_seed(1)
    assert not F.dropout(x, 0.3).equal(first)
    gone = first == 0
    for pair in (gone & (second == 0), gone[1:] & gone[:-1], gone[:, 1:] & gone[:, :-1]):
        assert pair.float().mean() == pytest.approx(0.09, abs=0.002)
    assert first.mean().item() == pytest.approx(1, abs=0.003)
    assert torch.autograd.grad(first.sum(), x)[0].equal(first)


@pytest.mark.parametrize("halved", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, dict(reduction="sum", ignore_index=3), dict(reduction="none"), dict(label_smoothing=0.1)],
)
def test_cross_entropy_equals_torchs(halved, options):
    logits = (4 * torch.randn(70, 20_000)).to(torch.bfloat16 if halved else torch.float32)
    labels = torch.randint(20_000, (70,))
    labels[::4], results = options.get("ignore_index", -100), []
    for table in (kernels.KERNELS, {}):
        with Swaps(table), torch.autocast("cpu", enabled=halved):
            loss = F.cross_entropy(logits.requires_grad_(), labels, **options)
        slope = torch.linspace(1, 2, loss.numel()).view_as(loss)
        results.append((loss, torch.autograd.grad(loss, logits, slope)[0]))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("hub", [True, False])
def test_checkpointing_repeats_the_fast_dropout(hub):
    class Long(Tiny):
        def __init__(self):
            super().__init__(dropout=0.2)
            self.positions = nn.Parameter(torch.randn(36, 16))

    model, dls, found = tiny() if hub else Long(), padded(ragged(64, longest=36)), []
    for checkpointing in (False, True):
        options = dict(precision="fp32", seed=0, checkpointing=checkpointing, cbs=FirstStep())
        learn = masked(model, dls)(**options)
        learn.fit(1)
        found.append(learn.first_step.found)
    torch.testing.assert_close(*found)


@pytest.mark.parametrize("hub", [True, False])
def test_all_shortcuts_in_bf16_stay_as_close_to_fp32_as_plain_bf16(hub):
    model = hub_model(size=2000) if hub else built_in()
    dls, found = padded(ragged(64, longest=30)), []
    for precision, off in (("fp32", SHORTCUTS), ("bf16", SHORTCUTS), ("bf16", ())):
        learn = masked(model, dls)(precision=precision, seed=0, cbs=FirstStep())
        learn.remove_cbs(off)
        learn.fit(1)
        found.append(
            torch.cat([x.flatten() for k, x in learn.first_step.found.items() if k != "loss"])
        )
    exact, plain, fast = found
    assert (fast - exact).norm() < 2 * (plain - exact).norm() < 0.1 * exact.norm()


class ByTable(Tiny):
    def forward(self, ids):
        return {"logits": self.hidden(ids) @ self.tokens.weight.T + self.out.bias}


class LengthFirst(Tiny):
    def forward(self, ids):
        return F.linear(self.hidden(ids).transpose(0, 1), self.out.weight).transpose(0, 1)


class FlatLoss(Tiny):
    def forward(self, ids, labels):
        logits = self.out(self.hidden(ids).flatten(0, 1)).log_softmax(-1)
        return F.nll_loss(logits, labels.view(-1))


class Smoothed(Tiny):
    """Mixes positions after its output layer, by a weight that starts at 0."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, ids):
        logits = super().forward(ids)
        return logits + self.gate * logits.roll(1, 1)


class Penalised(Tiny):
    def forward(self, ids, labels):
        logits = super().forward(ids)
        return F.cross_entropy(logits.mT, labels) + 0.01 * logits.square().mean(), logits


class MeanByRow(Tiny):
    def forward(self, ids, labels):
        losses = F.cross_entropy(super().forward(ids).mT, labels, reduction="none")
        return (losses.sum(1) / (labels != -100).sum(1).clamp(min=1)).mean()


class BansItsInput(Tiny):
    def forward(self, ids):
        return super().forward(ids) - 5 * F.one_hot(ids, SIZE)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "options", "is_cut"),
    [
        (lambda: Tiny(dropout=0.2, tied=True), {}, True),
        (Tiny, dict(loss_func=CrossEntropyLossFlat()), True),
        (Tiny, dict(checkpointing=True), True),
        (OwnLoss, dict(mask_fn=own_mask), True),
        *((model, {}, True) for model in (ByTable, LengthFirst, FlatLoss)),
        *((model, {}, False) for model in (Smoothed, Penalised, MeanByRow, BansItsInput)),
    ],
)
def test_a_users_output_layer_skips_non_targets_only_where_that_changes_nothing(
    model, options, is_cut
):
    model, dls = model(), loaders(shuffle=False)
    fast, plain = both_ways(
        lambda **more: masked_learner(dls, copy.deepcopy(model), VOCAB, **options, **more)
    )
    assert (fast.first_step.n_labels < plain.first_step.n_labels) == is_cut


@pytest.mark.slow
def test_a_users_model_does_a_fraction_of_the_work_and_keeps_its_buffers():
    class Normed(Tiny):
        def __init__(self):
            super().__init__(5000)
            self.batch_norm = nn.BatchNorm1d(16)

        def forward(self, ids):
            return self.out(self.batch_norm(self.hidden(ids).mT).mT)

    model, work, means = Normed(), [], []
    for off in ((), SHORTCUTS):
        learn = masked_learner(loaders(32), copy.deepcopy(model), Vocab(5000, 0, 1), seed=0)
        learn.remove_cbs(off).precision = "fp32"
        with FlopCounterMode(display=False) as counter:
            learn.fit(3)
        work.append(counter.get_total_flops())
        means.append(learn.model.batch_norm.state_dict())
    assert work[0] < work[1] / 3
    torch.testing.assert_close(*means, atol=1e-3, rtol=1e-3)


def test_a_mean_by_row_is_not_cut_even_if_the_first_rows_have_equal_targets():
    ids = torch.randint(2, SIZE, (8, 8))
    labels = ids.masked_fill(torch.arange(8) > 2, -100)
    for model, is_cut in ((MeanByRow(), False), (FlatLoss(), True)):
        assert (
            bool(find_cut(model, ModelLoss(), {"ids": ids, "labels": labels}, (labels,))) == is_cut
        )


def test_a_loss_term_that_is_switched_on_later_counts():
    class Ramped(Tiny):
        def forward(self, ids, labels):
            logits = super().forward(ids)
            return F.cross_entropy(logits.mT, labels) + self.weight * logits.square().mean()

    def make(**options):
        (twin := copy.deepcopy(model)).weight = 0.0
        learn = masked_learner(loaders(shuffle=False), twin, VOCAB, **options)
        twin.weight = 0.5
        return learn

    model = Ramped()
    both_ways(make)


@pytest.mark.parametrize("hub", [True, False])
def test_a_callback_may_run_the_model_again(hub):
    class Again(Callback):
        def after_pred(self):
            self.found = [read_output(self.model(ids)).logits]

        def after_backward(self):
            self.found.append(read_output(self.model(ids)).logits)
            assert hub or self.pred.shape[:2] == self.yb[0].shape == ids.shape

    model, ids = hub_model() if hub else Tiny(), ragged(width=8, longest=4)
    expected = read_output(model(ids)).logits
    learn = masked(model, DataLoaders(padded(ids).train, []))(precision="fp32", cbs=Again())
    learn.fit(1)
    torch.testing.assert_close(learn.again.found, [expected] * 2)


def shapes_seen(learn):
    return read_output(learn.pred).logits.shape[:-1], learn.yb[0].shape


@pytest.mark.parametrize("model", [built_in, hub_model])
def test_a_known_model_keeps_the_shortcut_only_for_a_callback_that_allows_it(model):
    ids, seen = ragged(width=8, longest=8), []
    learn = masked(model(), DataLoaders(padded(ids).train, []))(precision="fp32")
    learn.fit(1, cbs=(cb := Probe(after_pred=lambda cb: seen.extend(shapes_seen(cb)))))
    cb.needs_whole_batches = None
    learn.fit(1, cbs=cb)
    assert seen[1].numel() < ids.numel() / 2 and seen[2:] == [ids.shape] * 2


def test_with_ones_own_model_a_callback_sees_whole_batches_in_every_event_of_a_step():
    ids = ragged(width=8, longest=8)
    learn = masked(Tiny(), DataLoaders(padded(ids).train, []))(precision="fp32")
    steps = "after_pred after_loss before_backward after_backward before_step after_step"
    for event in [*steps.split(), "after_batch"]:
        seen = []
        look = {event: lambda cb, seen=seen: seen.extend(shapes_seen(cb))}
        learn.fit(1, cbs=Callback(**look))
        assert seen == [ids.shape] * 2, event
    learn.fit(1, cbs=Probe(**look))
    assert seen[2] == seen[3] and seen[3].numel() < ids.numel() / 2


def test_which_callbacks_turn_the_targets_only_shortcut_off():
    class EveryEvent(Callback):
        def __call__(self, event):
            pass

    class OwnClip(GradientClip):
        pass

    def with_attributes(cb, **attributes):
        vars(cb).update(attributes)
        return cb

    def is_cut(cb):
        """In training, and in validation."""
        found = []
        learn.fit(1, cbs=[cb, Probe(after_pred=lambda cb: found.append(cb.yb[0].shape[1] == 1))])
        return found

    def nothing(*_):
        pass

    learn = masked(Tiny(), padded(ragged(width=8, longest=8)))(precision="fp32")
    for cb in (GradientClip(), Callback(before_batch=nothing, before_epoch=nothing)):
        assert is_cut(cb) == [True, True], cb
    assert is_cut(Callback(after_epoch=nothing)) == [True, False]  # It can read the last batch.
    for cb in (OwnClip(), with_attributes(GradientClip(), after_step=nothing)):
        assert is_cut(cb) == [False, True], cb
    late = with_attributes(Callback(before_batch=nothing), order=TargetsOnlyCallback.order)
    asks = with_attributes(Callback(), needs_whole_batches=True)
    for cb in (late, asks, EveryEvent(), ActivationStats()):
        assert is_cut(cb) == [False, False], cb


def test_second_derivatives_equal_torchs():
    def penalised(attention, cross_entropy):
        x = start.clone().requires_grad_()
        logits = attention(x, x, x, None, 1e-12).flatten(0, 2) @ table
        (slope,) = torch.autograd.grad(cross_entropy(logits, labels), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    start, table, labels = torch.randn(4, 2, 80, 8), torch.randn(8, 99), torch.randint(99, (640,))
    found = penalised(kernels.attention, kernels.cross_entropy)
    expected = penalised(F.scaled_dot_product_attention, F.cross_entropy)
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.slow
def test_a_users_model_compiles_whole_and_can_be_copied_meanwhile():
    def backend(graph, inputs):
        sizes.append(len(graph.graph.nodes))
        return graph.forward

    torch.compiler.reset()
    sizes, copies = [], []
    keep = Probe(after_step=lambda cb: copies.append(copy.deepcopy(cb.model)))
    learn = masked_learner(loaders(40), Tiny(), VOCAB, precision="fp32")
    learn.fit(1, cbs=[CompileCallback(backend), keep])
    ids = ragged(width=8, longest=8)
    assert (
        1 <= len(sizes) <= 2 and min(sizes) > 20 and copies[-1](ids).equal(learn.model.train()(ids))
    )


def test_a_users_metric_sees_whole_batches():
    def shape_is_whole(logits, labels):
        return float(logits.shape[:2] == labels.shape and labels.shape[1] == 8)

    learn = masked_learner(
        loaders(),
        Tiny(),
        VOCAB,
        loss_func=lambda x, y: F.cross_entropy(x.mT, y),
        metrics=shape_is_whole,
    )
    assert learn.validate()[1] == 1


@pytest.mark.slow
@pytest.mark.parametrize("hub", [True, False])
def test_compiling_changes_no_result_and_happens_once(hub):
    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    torch.compiler.reset()
    rows = [row[row > 0] for row in ragged(57, longest=36)]  # The last batch has one row.
    dls = SequenceDataLoaders.from_tensors(rows, vocab=HUB_VOCAB, bs=8, valid_pct=0)
    model, graphs, counts = hub_model() if hub else built_in(), [], []
    fast, plain = (masked(model, dls)(precision="fp32", seed=0, opt_func=SGD) for _ in range(2))
    count = Probe(after_step=lambda _: counts.append(len(graphs)))
    fast.fit(2, 0.1, cbs=[CompileCallback(backend), count]), plain.fit(2, 0.1)
    assert len(set(counts) - {0}) == 1 and len(graphs) <= 2
    torch.testing.assert_close(weights(fast.model), weights(plain.model), atol=1e-4, rtol=1e-3)
    assert not any("forward" in vars(module) for module in fast.model.modules())


def test_compile_on_a_cpu_says_once_that_it_does_not_pay(monkeypatch):
    monkeypatch.setattr(torch, "compile", lambda func, **_: func)
    learn = masked_learner(loaders(48), Tiny(), VOCAB, compile=True)
    with pytest.warns(MLTrainWarning, match="compile=True is meant for GPUs") as said:
        learn.fit(1), learn.fit(1)
    assert sum(w.category is MLTrainWarning for w in said) == 1


@pytest.mark.slow
def test_compile_says_so_and_trains_on_without_a_compiler(monkeypatch, tmp_path):
    from torch._inductor import config

    torch.compiler.reset()
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    learn = masked_learner(loaders(48), Tiny(), VOCAB, compile=True)
    before = weights(learn.model)
    no_compiler = config.patch({"cpp.cxx": ("no-such-compiler",)})
    with (
        no_compiler,
        pytest.warns(MLTrainWarning, match=r"compile=True has no effect.*g\+\+") as said,
    ):
        learn.fit(1)
    assert sum(w.category is MLTrainWarning for w in said) == 1 and changed(learn.model, before)


@pytest.mark.skipif(not heap.heap_is_tunable(), reason="needs glibc's own allocator")
def test_the_heap_is_kept_during_a_fit_only_and_never_against_the_users_settings(monkeypatch):
    def stop(_):
        assert settings[heap._TRIM_THRESHOLD] == -1
        raise KeyboardInterrupt

    settings, trims = {}, []
    libc = SimpleNamespace(mallopt=settings.__setitem__, malloc_trim=trims.append)
    monkeypatch.setattr(heap, "ctypes", SimpleNamespace(CDLL=lambda _: libc))
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(after_step=stop))
    assert settings[heap._TRIM_THRESHOLD] > 0 and len(trims) == 1
    monkeypatch.setenv("MALLOC_TRIM_THRESHOLD_", "1000000")
    learn.fit(1)
    assert len(trims) == 1


def test_the_kernel_caches_variables_are_set_during_a_fit_only(monkeypatch):
    def stop(_):
        assert [os.environ[name] for name in heap._CAPACITIES] == ["64", "500"]
        raise KeyboardInterrupt

    def found():
        return [os.environ.get(name) for name in heap._CAPACITIES]

    monkeypatch.delenv(heap._CAPACITIES[0], raising=False)
    monkeypatch.setenv(heap._CAPACITIES[1], "500")
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    assert found() == [None, "500"]
    learn.fit(1)
    assert found() == [None, "500"]
    with pytest.raises(KeyboardInterrupt):
        learn.fit(1, cbs=Callback(after_step=stop))
    assert found() == [None, "500"]


@pytest.mark.skipif(not native_bf16(torch.device("cpu")), reason="needs a CPU with bf16")
def test_the_limit_on_kernels_outlasts_its_variables():
    script = """
import torch
from mltrain.speed.heap import KeepHeapCallback
KeepHeapCallback()
for n in [*range(100, 200), 100]:
    torch.ones(n, 64).bfloat16() @ torch.ones(64, 64).bfloat16()
"""
    env = {name: value for name, value in os.environ.items() if name not in heap._CAPACITIES}
    env["ONEDNN_VERBOSE"] = "profile_create"
    said = subprocess.check_output([sys.executable, "-c", script], env=env, text=True)
    built = [line for line in said.splitlines() if "cache_miss" in line and "100x64:" in line]
    if not built:
        pytest.skip("this torch does not multiply with oneDNN")
    assert len(built) == 2  # The first kernel was dropped, and built again.


def test_an_error_in_a_step_leaves_no_shortcut_behind():
    def stop(_):
        raise KeyboardInterrupt

    for model in (hub_model(), Tiny()):
        dls = padded(ragged(width=8, longest=4))
        learn, before = (
            masked_learner(dls, model, HUB_VOCAB),
            [set(vars(m)) for m in model.modules()],
        )
        for event in ("after_pred", "after_loss"):
            with pytest.raises(KeyboardInterrupt):
                learn.fit(1, cbs=Probe(**{event: stop}))
            assert torch.overrides._get_current_function_mode() is None
            assert [set(vars(m)) for m in model.modules()] == before
