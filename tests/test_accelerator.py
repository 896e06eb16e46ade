"""The path for accelerators, on a pretended card: its waits, shapes and calls, and its results."""

import copy
from collections import Counter

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from accelerator import CUDA, card, varlen_reference
from factories import FACTORIES, events
from helpers import VOCAB, FirstStep, Probe, Tiny, changed, lively, loaders, padded, ragged, weights
from hub import tiny

from mltrain.all import (
    DataLoaders,
    MLTrainError,
    MLTrainWarning,
    PackCallback,
    SequenceDataLoaders,
    Vocab,
    masked_learner,
    next_event_learner,
    set_seed,
)
from mltrain.core.swaps import Swaps
from mltrain.core.transfer import send
from mltrain.loop import batch_size
from mltrain.masking import mask, strategies
from mltrain.models import flash
from mltrain.models.attention import distance_bias, fading_flash
from mltrain.models.packing import plan_packing
from mltrain.speed import packing, targets_only

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SMALL = {"config": {"width": 16, "n_layers": 1}}
JOBS = {
    "masked events": (masked_learner, events, None, SMALL | {"accumulate": 2}),
    "masked texts": FACTORIES["masked texts"][:4],
    "numbers of events": FACTORIES["numbers of events"][:4],
    "next baskets": (
        next_event_learner,
        lambda: events(basket_every="7D"),
        None,
        SMALL | {"negatives": 16},
    ),
    "own model": (masked_learner, lambda: [loaders()], Tiny, {"vocab": VOCAB}),
}


def test_the_pretended_card_notes_each_kind_of_wait(monkeypatch):
    with card(monkeypatch) as gpu:
        x = send(torch.arange(4), CUDA)
        assert x.is_cuda and (x + 1).is_cuda and not gpu.waits
        x.sum().item(), x[x > 1], x.nonzero(), torch.ones(2).to(CUDA, non_blocking=True)
    assert [how.split()[0] for how in gpu.waits] == ["item", "indexing", "nonzero", "copy"]


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_a_step_neither_waits_nor_enters_a_function_mode_and_gives_the_cpus_loss(name, monkeypatch):
    def fit(*cbs):
        set_seed(0)
        options = dict(precision="fp32", seed=0, max_steps=3, cbs=cbs) | settings
        learn = factory(copy.deepcopy(dls), model and model(), **options)
        lively(learn.model)
        learn.fit(1, 1e-4)
        return [*learn.history["loss"], learn.final_record[1]], learn.history["grad_norm"]

    def after_batch(cb):
        if cb.training:
            seen.append(gpu.waits + modes)

    factory, data, model, settings = JOBS[name]
    dls, seen, modes, enter = data()[0], [], Counter(), Swaps.__enter__
    # Masks that do not depend on the width of a batch
    monkeypatch.setattr(mask, "fresh_noise", lambda ids, _: strategies.fixed_noise(ids, ids != 0))
    expected = fit()
    monkeypatch.setattr(Swaps, "__enter__", lambda mode: modes.update(["mode"]) or enter(mode))
    with card(monkeypatch) as gpu:
        dls._device = CUDA
        found = fit(Probe(after_batch=after_batch))
    later = seen[-1] - seen[settings.get("accumulate", 1) - 1]  # The first update has the proofs.
    assert gpu.waits and not [how for how in later if "history" not in how]  # That goes by a clock.
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-3)


def test_many_logits_of_an_own_model_are_still_deferred(monkeypatch):
    def first_step():
        learn = masked_learner(loaders(), lively(Tiny()), VOCAB, **options, cbs=FirstStep())
        learn.fit(1)
        return learn.first_step.n_labels

    options = dict(precision="fp32", seed=0, max_steps=1)
    with card(monkeypatch):
        whole = first_step()
        monkeypatch.setattr(targets_only, "MANY_LOGITS", 100)
        assert first_step() < whole / 3


def test_fp16_reads_its_loss_scale_only_when_that_could_have_fallen_to_one(monkeypatch):
    reads, read, scaled = [], torch.amp.GradScaler.get_scale, []
    monkeypatch.setattr(torch.amp.GradScaler, "get_scale", lambda s: reads.append(1) or read(s))
    note = Probe(
        before_backward=lambda cb: scaled.append((cb.updates.update, read(cb.autocast.scaler)))
    )
    learn = masked_learner(loaders(), Tiny(), VOCAB, precision="fp16", max_steps=8, cbs=note)
    learn.autocast.init_scale = 16.0
    learn.fit(1)
    assert len(reads) == 2
    scaled.clear()
    next(learn.model.parameters()).register_hook(lambda grad: grad * torch.inf)
    learn.fit(1)
    assert [scale for _, scale in scaled] == [16 / 2**i for i in range(8)]
    assert all(update.scaled == (scale > 1) for update, scale in scaled)


def test_240_batches_of_any_lengths_have_few_shapes():
    def shapes(device):
        found = {"batches": set(), "blocks": set(), "targets": set()}
        for batch in loader.new(few_shapes=device.type != "cpu"):
            real = batch["attention_mask"]
            plan = plan_packing(send(real, device), 128)
            index = (real & (torch.rand(real.shape) < 0.15)).flatten().nonzero()[:, 0]
            index = index if device.type == "cpu" else targets_only.with_spare_places(index, real)
            found["batches"].add(real.shape)
            found["blocks"].add(real.shape if plan is None else plan.source.shape)
            found["targets"].add(len(index))
        return {name: len(kinds) for name, kinds in found.items()}

    lengths = np.random.default_rng(0).lognormal(3.5, 0.7, 240 * 32).clip(2, 256).astype(int)
    rows = [np.full(n, 7) for n in lengths]
    loader = SequenceDataLoaders.from_tensors(rows, vocab=VOCAB, valid_pct=0).train
    few, many = shapes(torch.device("meta")), shapes(torch.device("cpu"))
    assert max(few.values()) <= 20 and min(many["batches"], many["targets"]) > 90


def test_a_fit_on_a_card_rounds_its_shapes_and_leaves_the_loaders_as_they_were(monkeypatch):
    rows, shapes = [[7] * n for n in [*range(3, 40), 64]], set()
    note = Probe(after_pred=lambda cb: shapes.add((cb.xb[0].shape[1], len(cb.yb[0]))))
    with card(monkeypatch):
        dls = SequenceDataLoaders.from_tensors(rows, vocab=VOCAB, valid_pct=0, bs=8)
        masked_learner(dls, precision="fp32", cbs=note, **SMALL).fit(1)
    assert {width for width, _ in shapes} == {16, 32, 64}
    assert {n_targets for _, n_targets in shapes} <= {64, 128} and not dls.train.few_shapes


@pytest.fixture
def kernel(monkeypatch):
    """Plain attention in place of the flash kernel. It keeps the options of each call."""

    def attend(*args, **options):
        calls.append(options)
        return varlen_reference(*args, **options)

    calls = []
    monkeypatch.setattr(packing, "has_flash", lambda *_: True)
    monkeypatch.setattr(flash, "varlen_attention", attend)
    packing.flash_works.cache_clear()
    yield calls
    packing.flash_works.cache_clear()


def gradients_both_ways(monkeypatch, dls, model, **options):
    def first_step(*without):
        given = dict(precision="fp32", seed=0, max_steps=1, clip=None, cbs=FirstStep()) | options
        learn = masked_learner(dls, copy.deepcopy(model), vocab, **given).remove_cbs(without)
        learn.fit(1)
        assert without or learn.pack.packer.works
        return torch.cat([x.flatten() for x in learn.first_step.found.values()])

    vocab = Vocab(30, 0, 4, [1, 2, 3])
    if isinstance(model, dict):
        model = masked_learner(
            dls, None, vocab, config=SMALL["config"] | {"n_heads": 2} | model
        ).model
    lively(model)
    expected, dls = first_step(PackCallback), DataLoaders(dls.train, [], device=CUDA)
    with card(monkeypatch):
        return first_step(), expected


def long_rows(**fields):
    real = torch.arange(260) < torch.tensor([260, 150, 90, 3])[:, None]
    return padded(torch.randint(5, 30, real.shape) * real, **fields)


FLASHES = {
    "distance bias": lambda: (long_rows(), {"window": None}),
    "baskets": lambda: (
        long_rows(steps=torch.rand(4, 260).round().long().cumsum(1)),
        {"window": None},
    ),
    "no bias": lambda: (padded(ragged()), {"distance_bias": False}),
    "BERT": lambda: (padded(ragged()), tiny(hidden_size=16, size=30)),
}


@pytest.mark.parametrize("name", FLASHES)
def test_flash_attention_gives_the_gradients_of_a_dense_bias(name, kernel, monkeypatch):
    found, expected = gradients_both_ways(monkeypatch, *FLASHES[name](), checkpointing=True)
    assert len(kernel) >= 4  # Two proofs, the forward pass, and that again for the backward pass
    assert (found - expected).norm() < 1e-3 * expected.norm()


def test_a_kernel_that_aligns_its_window_otherwise_is_not_used(kernel, monkeypatch):
    def from_the_start(*args, window_size, scale):
        kernel.append(1)
        return varlen_reference(*args, scale=scale, window_size=(-1, -1))

    monkeypatch.setattr(flash, "varlen_attention", from_the_start)
    found, expected = gradients_both_ways(monkeypatch, *FLASHES["distance bias"]())
    assert len(kernel) == 1 and (found - expected).norm() < 1e-3 * expected.norm()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_holds_distances_in_long_rows_of_many_sequences(dtype, kernel):
    segment = torch.arange(1024).clamp(min=600)[None] // 5
    query, key, value = torch.randn(3, 1, 2, 1024, 8).to(dtype).float()
    bias = distance_bias(1024, 2, "cpu").masked_fill(segment != segment.T, -torch.inf)
    found = fading_flash(segment, 2, 8, dtype)(query, key, value)
    expected = F.scaled_dot_product_attention(query, key, value, bias)
    torch.testing.assert_close(found.float(), expected, atol=0.02, rtol=0)


def many_rows(n_tokens=30, **options):
    rows = np.random.default_rng(0).integers(5, 30, (400, 4))
    vocab = Vocab(n_tokens, 0, 4, [1, 2, 3])
    return SequenceDataLoaders.from_tensors(rows, vocab=vocab, valid_pct=0.02, **options)


@pytest.fixture
def on_device(monkeypatch):
    """A function that gives the device so much memory. Four updates are enough for an epoch."""
    monkeypatch.setattr(batch_size, "LEAST_UPDATES", 4)
    return lambda memory: monkeypatch.setattr(batch_size, "memory_of", lambda _: memory)


def test_batches_grow_only_on_a_card_with_room_and_if_the_user_chose_nothing(
    on_device, monkeypatch
):
    def bs(dls, model=None, **options):
        return masked_learner(dls, model, precision="fp32", **options).bs

    dls = many_rows()
    assert bs(dls, **SMALL) == 32
    with card(monkeypatch):
        grown = masked_learner(many_rows(), precision="fp32", **SMALL)
    assert grown.bs == grown.dls.valid.bs == 128  # 256 would leave two updates.
    on_device(2**30)
    assert bs(dls, **SMALL) == 128 and dls.train.bs == 32
    assert bs(many_rows(100_000), **SMALL) == 64
    assert bs(many_rows(bs=32), **SMALL) == bs(dls, accumulate=2, **SMALL) == 32
    assert bs(dls, Tiny()) == bs(masked_learner(dls, **SMALL).dls, Tiny()) == 32


@pytest.mark.parametrize("memories", [(None, 2**30), (2**30, None)], ids=["grown", "shrunk"])
def test_a_run_is_resumed_with_the_batch_size_that_it_began_with(memories, on_device):
    def learner(memory, bs=None, **options):
        on_device(memory)
        return masked_learner(many_rows(bs=bs), precision="fp32", seed=0, **SMALL, **options)

    def crash(cb):
        assert cb.train_iter != 3, "crash"

    (whole := learner(memories[0])).fit(1)
    saving = dict(checkpoint_dir="run", checkpoint_every=2)
    with pytest.raises(AssertionError, match="crash"):
        learner(memories[0], cbs=Probe(after_loss=crash), **saving).fit(1)
    with pytest.raises(MLTrainError, match="number of batches"):
        learner(memories[1], bs=64, **saving).fit(1)
    resumed = learner(memories[1], **saving)
    assert resumed.bs != whole.bs
    with pytest.warns(MLTrainWarning, match=f"batch size of the run in .*which is {whole.bs}"):
        resumed.fit(1)
    assert resumed.bs == whole.bs and not changed(resumed.model, weights(whole.model))
