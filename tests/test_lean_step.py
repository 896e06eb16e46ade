"""The fused loss, kept casts, sparse rows and clipping in the kernel, against plain torch."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from helpers import weights
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import BertConfig, BertForMaskedLM

from mltrain.all import (
    Callback,
    ClipCallback,
    DataLoaders,
    FastKernelsCallback,
    FusedAdamW,
    Learner,
    Muon,
    PrecisionCallback,
    SequenceDataLoaders,
    Vocab,
    masked_learner,
)
from mltrain.speed import kernels, output_loss
from mltrain.speed.output_loss import PendingLogits

N_TOKENS = 2100


class Calls(TorchDispatchMode):
    """Each operation of torch, with the shape of its first argument and its result."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor):
            self.seen.append((func.__name__, tuple(result.shape), result.dtype))
        return result


def layer(n_rows=600, scale=1.0):
    torch.manual_seed(0)
    parts = [torch.randn(shape) * scale for shape in [(n_rows, 8), (N_TOKENS, 8), N_TOKENS]]
    return [x.requires_grad_() for x in parts], torch.randint(N_TOKENS, (n_rows,))


@pytest.mark.parametrize("scale", [1, 8])  # At 8, the right token's probability underflows.
@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_the_fused_loss_is_torchs_and_never_holds_all_logits(monkeypatch, reduction, scale):
    monkeypatch.setattr(output_loss, "_CHUNK", 1)
    parts, labels = layer(scale=scale)
    labels[::7] = -100
    with Calls() as calls:
        pending = PendingLogits.of(parts[0].view(20, 30, 8), *parts[1:], output_loss.output_loss)
        ours = F.cross_entropy(pending.float().flatten(0, 1), labels, reduction=reduction)
        found = torch.autograd.grad(ours * 3, parts)
    theirs = F.cross_entropy(F.linear(*parts), labels, reduction=reduction)
    expected = torch.autograd.grad(theirs * 3, parts)
    torch.testing.assert_close((ours, found), (theirs, expected), rtol=1e-3, atol=1e-3 * scale)
    made = [shape[0] for name, shape, _ in calls.seen if "mm" in name and shape[1] == N_TOKENS]
    assert max(made) == 256


@pytest.mark.parametrize(
    "read",
    [
        lambda x, y: F.cross_entropy(x, y, label_smoothing=0.1),
        lambda x, y: F.cross_entropy(x, y, torch.arange(N_TOKENS) / 9.0),
        lambda x, y: F.cross_entropy(x, y, reduction="none")[3],
        lambda x, y: F.cross_entropy(x, y * 0 - 100, reduction="sum"),
        lambda x, y: (x.view(2, -1, N_TOKENS).mul_(2), F.cross_entropy(x, y))[1],
        lambda x, y: torch.cat([x, x]).view(-1).square().mean(),
    ],
)
def test_pending_logits_are_the_real_ones_to_anything_else(read):
    parts, labels = layer(10)
    both = PendingLogits.of(*parts, output_loss.output_loss), F.linear(*parts)
    losses = [read(logits, labels) for logits in both]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, parts)) for loss in losses])


def test_pending_logits_are_those_of_the_weights_before_the_update():
    parts, _ = layer(10)
    pending, expected = PendingLogits.of(*parts, output_loss.output_loss), F.linear(*parts)
    for x in parts:
        x.data.zero_()
    torch.testing.assert_close(pickle.loads(pickle.dumps(pending)), expected)


def test_the_cross_entropy_can_be_differentiated_again():
    (x, weight, _), labels = layer(20)
    logits = (x @ weight.T).detach().requires_grad_()
    ours, theirs = kernels.cross_entropy(logits, labels), F.cross_entropy(logits, labels)
    for _ in range(2):
        found = [torch.autograd.grad(loss, logits, retain_graph=True) for loss in (ours, theirs)]
        torch.testing.assert_close(*found)


def bert_learner(n_tokens=N_TOKENS, width=16, tied=True, **options):
    torch.manual_seed(0)
    sizes = dict(hidden_size=width, num_hidden_layers=1, num_attention_heads=2)
    still = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0, tie_word_embeddings=tied)
    model = BertForMaskedLM(BertConfig(vocab_size=n_tokens, intermediate_size=24, **sizes, **still))
    rows, vocab = torch.randint(5, n_tokens, (40, 12)), Vocab(n_tokens, 0, 4, [1, 2, 3])
    dls = SequenceDataLoaders.from_tensors(rows, vocab=vocab, bs=8, valid_pct=0.2)
    return masked_learner(dls, model, seed=0, **{"precision": "fp32"} | options)


@pytest.mark.slow
@pytest.mark.parametrize("tied", [True, False])
def test_a_bert_with_a_large_table_trains_to_the_plain_weights(monkeypatch, tied):
    used = []
    for module, name in [(kernels, "output_loss"), (FusedAdamW, "_update_rows")]:
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *x, f=real, n=name: used.append(n) or f(*x))
    fast, plain = (bert_learner(2**16, 32, tied, accumulate=2, clip=0.1) for _ in range(2))
    plain.remove_cb(FastKernelsCallback).add_cb(Callback(before_step=lambda _: None))
    plain.fit(1, 1e-3)
    assert not used
    fast.fit(1, 1e-3)
    assert set(used) == {"output_loss"} | (set() if tied else {"_update_rows"})
    torch.testing.assert_close(weights(fast.model), weights(plain.model), atol=1e-4, rtol=0)


def test_a_callback_that_reads_no_shapes_still_finds_dense_clipped_gradients_and_real_logits():
    seen = []

    def look(cb):
        grads = [x.grad for x in cb.model.parameters() if x.grad is not None]
        loss = F.cross_entropy(cb.pred["logits"].flatten(0, 1) + 0, cb.yb[0].flatten())
        seen.append(float(torch.cat([x.flatten() for x in grads]).norm()))
        torch.testing.assert_close(loss, cb.loss)

    spy = Callback(after_step=look)
    spy.needs_whole_batches = False
    bert_learner(2**16, 32, tied=False, clip=0.1, cbs=spy, max_steps=2).fit(1, 0.1)
    assert seen == pytest.approx([0.1, 0.1], rel=1e-2)


@pytest.mark.parametrize("dense_at", [None, 2])
def test_sparse_rows_and_clipping_in_the_kernel_give_torchs_adamw(dense_at):
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Embedding(200, 4, padding_idx=0), nn.Linear(4, 1, bias=False))
    theirs, batches = copy.deepcopy(ours), [torch.randint(n, (8,)) for n in [20] * 4 + [200] * 9]
    sparse = Callback(before_batch=lambda cb: setattr(ours[0], "sparse", cb.iter != dense_at))
    dls, cbs = DataLoaders([(x, x) for x in batches], []), [ClipCallback(0.5), sparse]
    Learner(dls, ours, lambda x, _: x.square().sum(), FusedAdamW, cbs=cbs).fit(1, 0.05, wd=0.3)
    opt = torch.optim.AdamW(theirs.parameters(), 0.05, (0.9, 0.99), weight_decay=0.3)
    for x in batches:
        theirs(x).square().sum().backward()
        assert nn.utils.clip_grad_norm_(theirs.parameters(), 0.5) > 0.5
        opt.step(), opt.zero_grad()
    torch.testing.assert_close(weights(ours), weights(theirs))


def test_bf16_casts_a_weight_once_an_update_and_the_input_of_attention_once():
    counts, results = [], []
    for off in ([], [FastKernelsCallback]):
        learn = bert_learner(50, precision="bf16", accumulate=2, opt_func=FusedAdamW)
        learn.remove_cbs(off).fit(1, 1e-3)  # The proofs run now.
        learn.dls.loaders[1] = []
        with Calls() as calls:
            learn.fit(1, 1e-3)
        casts = [x[1] for x in calls.seen if "_to_copy" in x[0] and x[2] == torch.bfloat16]
        counts.append([casts.count((24, 16)), casts.count((8, 12, 16))])
        results.append([float(x) for x in learn.recorder.losses])
    assert (counts[0][0], counts[1][0]) == (2, 4)  # Two updates of two batches
    assert counts[1][1] - counts[0][1] >= 2 * 4
    assert results[0] == pytest.approx(results[1], rel=5e-3)


def test_weights_that_a_callback_changes_between_batches_are_cast_again():
    model, seen = nn.Linear(2, 1, bias=False), []
    change = Callback(
        before_batch=lambda cb: model.weight.data.fill_(cb.iter),
        after_pred=lambda cb: seen.append(cb.pred.item()),
    )
    batches, cbs = [(torch.ones(1, 2), torch.ones(1, 1))] * 3, [FastKernelsCallback(), change]
    learn = Learner(DataLoaders([], batches), model, F.mse_loss, cbs=cbs)
    learn.add_cb(PrecisionCallback("bf16")).validate()
    assert seen == [0, 2, 4]


@pytest.mark.parametrize("opt_func", [FusedAdamW, Muon])
def test_a_callback_that_watches_the_step_changes_no_bit(opt_func):
    look = Callback(after_step=lambda _: None)
    look.needs_whole_batches = False
    both = [bert_learner(50, clip=0.1, opt_func=opt_func, cbs=cbs) for cbs in ([], [look])]
    for learn in both:
        learn.fit(1, 1e-2)
    torch.testing.assert_close(*(weights(learn.model) for learn in both), atol=0, rtol=0)
