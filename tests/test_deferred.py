"""Whatever a model, a loss or a hook does with deferred logits, it gets torch's own results."""

import copy
import pickle
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from helpers import VOCAB, FirstStep, Tiny, lively, loaders, padded
from hub import tiny
from torch import nn
from torch.utils.checkpoint import checkpoint

from mltrain.all import (
    Callback,
    FastKernelsCallback,
    PackCallback,
    TargetsOnlyCallback,
    Vocab,
    masked_learner,
)
from mltrain.core.outputs import read_output
from mltrain.core.swaps import Swaps
from mltrain.models.deferred import Deferring
from mltrain.models.projections import matrix_key
from mltrain.speed import kernels

SHORTCUTS = (PackCallback, TargetsOnlyCallback, FastKernelsCallback)
LABELS = torch.tensor([[-100, 2, -100, 3], [4, -100, -100, -100], [-100, -100, 5, 2]])
HIT = LABELS != -100


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, slope):
        return -slope


def loss_of(x):
    return F.cross_entropy(x.flatten(0, 1), LABELS.flatten())


def bans(x, bias):
    x += bias
    x[..., :2] = -torch.inf
    return loss_of(x)


def through_a_view(x, bias):
    doubled = x * 2
    x.view(12, 7).mul_(bias)
    return loss_of(x) + loss_of(doubled)


def changes_an_operand(x, bias):
    scale = torch.ones(7)
    y = x + scale
    scale += torch.arange(7)
    return loss_of(y + y.roll(1, 1))


def without_gradient(x, bias):
    with torch.no_grad():
        y = x * bias
    return loss_of(x + y)


def fills_by_position(x, bias):
    x[..., 0] = torch.arange(4.0)
    return loss_of(x)


def traced(x, bias):
    return loss_of(torch.jit.trace(lambda y: y.cumsum(1), torch.ones(3, 4, 7))(x))


AT_TARGETS = {
    "capped": lambda x, b: loss_of(3 * torch.tanh((x + b) / 3).float()),
    "turned": lambda x, b: F.nll_loss(x.log_softmax(-1).permute(0, 2, 1), LABELS),
    "length first": lambda x, b: F.cross_entropy(
        x.transpose(0, 1).reshape(-1, 7), LABELS.T.flatten()
    ),
    "picked": lambda x, b: F.cross_entropy(x[HIT], LABELS[HIT]),
    "trimmed": lambda x, b: loss_of(x[..., :6] - x.detach()[:, :, 1:]),
    "as a type": lambda x, b: loss_of(x + b.double().type_as(x)),
    "in place": bans,
}
WHOLE = {
    "over positions": lambda x, b: loss_of(x.softmax(1)),
    "shifted": lambda x, b: F.cross_entropy(x[:, 1:].mT, LABELS[:, :-1]),
    "other labels": lambda x, b: F.cross_entropy(x.mT, LABELS.clamp(min=0)),
    "other places": lambda x, b: x[~HIT].square().mean(),
    "by position": lambda x, b: loss_of(x * torch.arange(4.0)[:, None]),
    "scrambled": lambda x, b: F.cross_entropy(x.view(3, 7, 4), LABELS),
    "custom function": lambda x, b: loss_of(Reversed.apply(x + b)),
    "checkpoint": lambda x, b: loss_of(checkpoint(torch.tanh, x, use_reentrant=False)),
    "reentrant": lambda x, b: loss_of(checkpoint(torch.tanh, x, use_reentrant=True)),
    "filled": fills_by_position,
    "view": through_a_view,
    "operand": changes_an_operand,
    "no_grad": without_gradient,
    "traced": traced,
    "copied": lambda x, b: loss_of(x * pickle.loads(pickle.dumps(x.detach()))),
}


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("name", AT_TARGETS | WHOLE)
def test_deferred_logits_give_torchs_loss_and_gradients(name):
    table, bias, found = nn.Embedding(7, 5), nn.Parameter(torch.randn(7)), []
    ids, index = torch.randint(7, (3, 4)), HIT.flatten().nonzero()[:, 0]
    deferring = Deferring([matrix_key(table.weight)], index, LABELS.shape)
    for block in (deferring, Swaps({})):
        table.weight.grad, bias.grad = None, torch.zeros(7)
        with block:
            loss = (AT_TARGETS | WHOLE)[name](table(ids) @ table.weight.T, bias)
        loss.backward()
        found.append((loss, table.weight.grad, bias.grad))
    torch.testing.assert_close(*found)
    assert (deferring.tape.whole is None) == (name in AT_TARGETS)


def twins(model, dls=None, vocab=VOCAB, **options):
    dls, options = dls or loaders(32, shuffle=False), dict(precision="fp32", seed=0) | options
    fast, plain = (masked_learner(dls, copy.deepcopy(model), vocab, **options) for _ in range(2))
    return fast.add_cb(FirstStep()), plain.remove_cbs(SHORTCUTS).add_cb(FirstStep())


@dataclass
class Answer:
    logits: torch.Tensor


class Later(Tiny):
    """From its third call on, it does something that no trial has seen."""

    def __init__(self, habit):
        super().__init__()
        self.habit, self.calls, self.kept = habit, [], None

    def forward(self, ids):
        logits = super().forward(ids)
        self.calls.append(len(ids))
        if len(self.calls) > 2:
            self.kept = logits.detach()
            logits = logits.cumsum(1) if self.habit == "mixes" else logits
        return Answer(logits)


@pytest.mark.parametrize("habit", ["mixes", "keeps"])
def test_a_model_that_changes_its_ways_in_a_fit_trains_as_on_the_plain_path(habit):
    fast, plain = twins(Later(habit))
    fast.fit(1, 1e-3), plain.fit(1, 1e-3)
    assert fast.first_step.n_labels < plain.first_step.n_labels
    assert fast.model.calls == plain.model.calls and len(fast.model.calls) > 3
    torch.testing.assert_close(fast.model.kept + 0, plain.model.kept, atol=1e-3, rtol=0)
    assert list(fast.recorder.values[0]) == pytest.approx(list(plain.recorder.values[0]), 1e-3)


def known(kind):
    vocab = Vocab(30, 0, 4, [1, 2, 3])
    own = masked_learner(padded(), vocab=vocab, config={"width": 16}).model
    return lively(tiny() if kind == "hub" else own), padded(), vocab


@pytest.mark.parametrize("looker", ["callback", "hook", "loss"])
@pytest.mark.parametrize("kind", ["hub", "built-in"])
def test_a_users_code_sees_the_plain_logits_of_a_known_model_padding_included(kind, looker):
    def note(pred, labels=None):
        seen.append(logits := read_output(pred).logits + 0)
        return logits.square().mean()

    options, found = {"loss_func": note} if looker == "loss" else {}, []
    seen = []
    for learn in twins(*known(kind), **options):
        if looker == "hook":
            learn.model.register_forward_hook(lambda m, args, out: (note(out), None)[1])
        seen.clear()
        learn.validate(
            cbs=Callback(after_pred=lambda cb: note(cb.pred)) if looker == "callback" else []
        )
        found.append(seen[-1])
    assert found[0].shape == (16, 36, 30)
    torch.testing.assert_close(*found)


def test_a_loss_written_for_the_targets_shapes_still_gets_them():
    def flat(pred, labels):
        return F.cross_entropy(pred["logits"], labels)

    model, dls, vocab = known("built-in")
    fast, plain = twins(model, dls, vocab, loss_func=flat)[0], twins(model, dls, vocab)[1]
    assert fast.validate()[0] == pytest.approx(plain.validate()[0], 1e-5)


def test_a_model_that_misuses_target_index_takes_another_path():
    class Pools(Tiny):
        def forward(self, ids, target_index=None):
            states = self.hidden(ids)
            if target_index is not None:
                states = states.flatten(0, 1)[target_index]
            return self.out(states - states.flatten(0, -2).mean(0))

    fast, plain = twins(Pools())
    assert fast.validate()[0] == pytest.approx(plain.validate()[0], 1e-5)


def test_what_goes_into_and_out_of_a_kernel_may_be_changed_in_place():
    start, labels, found = torch.randn(4, 2, 80, 80), torch.randint(80, (640,)), []
    for table in (kernels.KERNELS, {}):
        x = start.clone().requires_grad_()
        key, mask = x * 1, torch.zeros(80, 80)
        with Swaps(table):
            logits = F.scaled_dot_product_attention(x, key, x, mask, 1e-12)
            logits += key.mul_(0.5) + mask.add_(1)
            loss = F.cross_entropy(logits.flatten(0, 2), labels)
            logits.zero_()
        found.append(torch.autograd.grad(loss, x))
    torch.testing.assert_close(*found)


def test_a_kernel_with_a_wrong_gradient_is_not_used():
    def wrong(logits, labels):
        return F.cross_entropy(2 * logits - logits.detach(), labels)

    logits, labels = torch.randn(64, 600), torch.randint(600, (64,))
    assert kernels.proved(F.cross_entropy, wrong, {})(logits, labels) is None
    assert kernels.proved(F.cross_entropy, kernels.cross_entropy, {})(logits, labels)
    attend = kernels.proved(F.scaled_dot_product_attention, kernels.attention, {})
    assert attend(*torch.randn(3, 4, 2, 80, 8), None, 0.3) is not None
