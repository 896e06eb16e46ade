"""Models composed from seeded choices, against a hand-written loop.

Each is read rightly, or is refused before training with a `spec=` line that makes it pass.
Set MLTRAIN_N_MODELS to try more of them.
"""

import copy
import inspect
import os
import random
import re
from dataclasses import dataclass
from functools import cache
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import SGD, DataLoaders, MLTrainError, ModelSpec, Vocab, masked_learner

N_MODELS = int(os.environ.get("MLTRAIN_N_MODELS", 60))
PAD, MASK, RATE = 0, 1, 0.3


@dataclass
class Result:
    features: torch.Tensor
    prediction: torch.Tensor


# Each form makes the output from the logits, the hidden states and a scalar that is not the loss.
FORMS = {
    "tensor": lambda z, h, s: z,
    "logits first": lambda z, h, s: (z, h),
    "logits last": lambda z, h, s: (h, z),
    "usual keys": lambda z, h, s: {"logits": z, "hidden_states": h},
    "other keys": lambda z, h, s: {"sequence": h, "mlm": z},
    "dataclass": lambda z, h, s: Result(h, z),
    "nested": lambda z, h, s: {"encoder": [h], "heads": {"tokens": (z,)}},
    "flattened": lambda z, h, s: z.flatten(0, 1),
    "channels first": lambda z, h, s: z.transpose(1, 2),
    "scalar first": lambda z, h, s: (s, z),
    "scalar last": lambda z, h, s: {"logits": z, "balance": s},
}
LOSS_FORMS = {
    "loss alone": lambda z, h, loss: loss,
    "loss first": lambda z, h, loss: (loss, z),
    "loss last": lambda z, h, loss: (z, h, loss),
    "loss by key": lambda z, h, loss: {"loss": loss, "logits": z},
    "loss by other key": lambda z, h, loss: {"scores": z, "objective": loss},
}
SIGNATURES = {  # The parameter that tells of padding
    "ids": None,
    "kwargs": None,
    "attention_mask": "attention_mask",
    "mask of events": "mask",
    "mask of padding": "mask",
    "lengths": "lengths",
    "one dict": "attention_mask",
}
CHOICES = {
    "axes": ["batch first", "length first inside", "returns length first", "length first"],
    "padding": ["none", "right", "left"],
    "signature": list(SIGNATURES),
    "optional": [False, True],  # Whether the parameters after the first have defaults
    "form": [*FORMS, *LOSS_FORMS],
    "head": ["untied", "tied module", "F.linear", "matmul", "einsum"],
    "auxiliary": [False, True],
    "ignore": [-100, -1, 0],
    "same": ["", "", "BL", "BW", "BV", "LW", "LV", "WV", "BL WV", "BW LV", "BV LW", "BLWV"],
    "state": [False, True],
    "zero": ["none", "gates", "head"],
    "masking": ["vocab", "mask_fn", "both"],
}


def choose(seed, **fixed):
    rng = random.Random(seed)
    c = SimpleNamespace(**{name: rng.choice(options) for name, options in CHOICES.items()} | fixed)
    sizes = {"B": 5, "L": 7, "W": 12, "V": 17}
    for letters, size in zip(c.same.split(), (8, 10), strict=False):
        sizes |= dict.fromkeys(letters, size)
    vars(c).update(sizes)
    return c


class Block(nn.Module):
    def __init__(self, c):
        super().__init__()
        self.attend = nn.MultiheadAttention(c.W, 2, batch_first=c.axes == "batch first")
        self.feed = nn.Sequential(nn.Linear(c.W, 20), nn.GELU(), nn.Linear(20, c.W))
        self.gate = nn.Parameter(torch.tensor(0.0 if c.zero == "gates" else 1.0))

    def forward(self, x, real):
        x = x + self.gate * self.attend(x, x, x, key_padding_mask=~real, need_weights=False)[0]
        return x + self.gate * self.feed(x)


class Composed(nn.Module):
    """`compute` is the truth, with rows first. `build` adds a `forward` of the chosen kind."""

    def __init__(self, c):
        super().__init__()
        self.c, self.n_steps = c, 0
        self.norm, self.tagger = nn.LayerNorm(c.W), nn.Linear(c.W, 3) if c.auxiliary else None
        self.out = nn.Linear(c.W, c.V) if c.head in ("untied", "tied module") else None
        self.layers = nn.ModuleList(Block(c) for _ in range(2))
        self.tokens, self.places = nn.Embedding(c.V, c.W), nn.Embedding(c.L, c.W)
        nn.init.normal_(self.tokens.weight, std=0.4)
        if c.head == "tied module":
            self.out.weight = self.tokens.weight
        if c.head == "untied" and c.zero == "head":
            nn.init.zeros_(self.out.weight), nn.init.zeros_(self.out.bias)
        self.register_buffer("centre", torch.zeros(c.W))

    def compute(self, ids, real):
        c, table = self.c, self.tokens.weight
        x = self.tokens(ids) + self.places.weight[: ids.shape[1]] - self.centre.clone()
        if c.state and self.training:
            self.n_steps += 1
            self.centre += 0.1 * x.detach().mean((0, 1))
        turn = (lambda x: x) if c.axes == "batch first" else (lambda x: x.transpose(0, 1))
        x = turn(x)
        for layer in self.layers:
            x = layer(x, real)
        h = self.norm(x)
        if self.out is not None:
            z = self.out(h)
        elif c.head == "einsum":
            z = torch.einsum("abw,vw->abv", h, table)
        else:
            z = F.linear(h, table) if c.head == "F.linear" else h @ table.T
        return turn(z), turn(h), None if self.tagger is None else turn(self.tagger(h))

    def loss(self, z, tags, labels):
        loss = F.cross_entropy(z.flatten(0, 1), labels.flatten(), ignore_index=self.c.ignore)
        own = tags is not None and self.c.form in LOSS_FORMS
        return loss + 0.1 * tags.square().mean() if own else loss

    def answer(self, given):
        c = self.c
        taken = (lambda x: x.T) if c.axes == "length first" else (lambda x: x)
        ids = taken(given["input_ids" if c.signature == "one dict" else "x"])
        told = given.get(SIGNATURES[c.signature])
        if SIGNATURES[c.signature] is None:
            real = ids != PAD
        elif told is None:
            real = torch.ones_like(ids, dtype=torch.bool)
        elif c.signature == "lengths":
            real = torch.arange(ids.shape[1]) < told[:, None]
            real = real.flip(1) if c.padding == "left" else real
        else:
            real = taken(told).bool() ^ (c.signature == "mask of padding")
        z, h, tags = self.compute(ids, real)
        form, scalar = FORMS.get(c.form, FORMS["tensor"]), h.square().mean()
        if c.form in LOSS_FORMS and given.get("labels") is not None:
            form, scalar = LOSS_FORMS[c.form], self.loss(z, tags, taken(given["labels"]))
        if c.axes in ("returns length first", "length first"):
            z, h = z.transpose(0, 1), h.transpose(0, 1)
        output = form(z, h, scalar)
        if tags is not None and isinstance(output, tuple | dict):
            return (*output, tags) if isinstance(output, tuple) else output | {"tags": tags}
        return output


def build(c):
    P = inspect.Parameter
    names = ["labels"] * (c.form in LOSS_FORMS) + [SIGNATURES[c.signature]]
    default = None if c.optional else P.empty
    params = [P(name, P.POSITIONAL_OR_KEYWORD, default=default) for name in names if name]
    params = [P("x", P.POSITIONAL_OR_KEYWORD), *params]
    params += [P("kwargs", P.VAR_KEYWORD)] * (c.signature == "kwargs")
    params = [P("batch", P.POSITIONAL_OR_KEYWORD)] if c.signature == "one dict" else params
    signature = inspect.Signature([P("self", P.POSITIONAL_OR_KEYWORD), *params])

    def forward(self, *args, **kwargs):
        given = signature.bind(self, *args, **kwargs).arguments
        return self.answer(given.get("batch", given))

    forward.__signature__ = signature
    return type("Model", (Composed,), {"forward": forward})(c)


def draw_rows(c, n_rows, padded=True):
    """Each row has an odd id, which is what is hidden, and the first is of full length."""
    ids = torch.randint(2, c.V, (n_rows, c.L))
    ids[:, 1] = 3 + 2 * torch.randint(3, (n_rows,))
    lengths = torch.randint(3, c.L + 1, (n_rows,)).index_fill(0, torch.tensor(0), c.L)
    if c.padding == "none" or not padded:
        return ids
    ids = ids.masked_fill(torch.arange(c.L) >= lengths[:, None], PAD)
    return ids.flip(1) if c.padding == "left" else ids


def is_hidden(ids):
    return ids % 2 == 1


def hide(c, ids):
    return ids.masked_fill(is_hidden(ids), MASK), ids.masked_fill(~is_hidden(ids), c.ignore)


def mask_fn_for(c):
    """What the model's author would write: all that `forward` needs, laid out as it needs it."""

    def mask_fn(ids):
        turn = (lambda x: x.T) if c.axes == "length first" else (lambda x: x)
        real, (inputs, labels) = ids != PAD, map(turn, hide(c, ids))
        told = turn(real ^ (c.signature == "mask of padding"))
        given = {"input_ids" if c.signature == "one dict" else "x": inputs}
        if name := SIGNATURES[c.signature]:
            given[name] = real.sum(1) if name == "lengths" else told
        if c.form in LOSS_FORMS:
            given["labels"] = labels
        given = {"batch": given} if c.signature == "one dict" else given
        if c.form in LOSS_FORMS:
            return given
        return (inputs if list(given) == ["x"] else given), labels

    return mask_fn


def train_by_hand(model, ids):
    opt = torch.optim.SGD(model.train().parameters(), RATE)
    for batch in ids.split(model.c.B):
        inputs, labels = hide(model.c, batch)
        z, _, tags = model.compute(inputs, batch != PAD)
        model.loss(z, tags, labels).backward()
        opt.step()
        opt.zero_grad()


def check_embed(learn, model):
    ids = draw_rows(model.c, 4, padded=model.c.masking != "mask_fn")
    found = learn.embed([row[row != PAD].tolist() for row in ids])
    real = (ids != PAD)[..., None]
    with torch.no_grad():
        expected = (model.eval().compute(ids, ids != PAD)[1] * real).sum(1) / real.sum(1)
    found = torch.tensor(found.to_numpy())
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=0, msg=lambda m: f"embed: {m}")


def check_freeze(learn, model):
    before = copy.deepcopy(dict(model.named_parameters()))
    learn.freeze()
    learn.fit(1, RATE)
    moved = {n for n, p in model.named_parameters() if not p.equal(before[n])}
    head = {"norm.weight", "norm.bias"} | ({"out.bias"} if model.out is not None else set())
    head |= {"out.weight"} if model.c.head == "untied" else set()
    assert {name for name in moved if not name.startswith("tagger")} == head, "freeze"


def try_model(c):
    """Check one model. Return the spec that it had to be given, if any."""
    torch.manual_seed(0)
    model, ids, spec = build(c), draw_rows(c, 3 * c.B), None
    twin = copy.deepcopy(model)
    options = dict(opt_func=SGD, wd=0.0, clip=None, precision="fp32")
    if c.masking != "mask_fn":
        options["vocab"] = Vocab(c.V, PAD, MASK)
    if c.masking == "vocab":
        options |= dict(strategy=is_hidden, split=(1.0, 0.0, 0.0))
    else:
        options["mask_fn"] = mask_fn_for(c)
    dls = DataLoaders(DataLoader(ids, c.B), DataLoader(ids[: c.B], c.B))
    try:
        learn = masked_learner(dls, model, **options)
        learn.fit(1, RATE)
    except MLTrainError as error:
        if not (line := re.search(r"spec=(ModelSpec\(.*\))", str(error))):
            raise
        torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
        spec = eval(line[1], {"ModelSpec": ModelSpec})
        learn = masked_learner(dls, model, spec=spec, **options)
        learn.fit(1, RATE)
    train_by_hand(twin, ids)
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), atol=1e-4, rtol=0, msg=lambda m: f"updates: {m}"
    )
    assert model.n_steps == twin.n_steps, "own state"
    check_embed(learn, model)
    check_freeze(learn, model)
    return spec


@cache
def spec_needed(seed):
    return try_model(choose(seed))


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(N_MODELS))
def test_a_composed_model_is_read_rightly_or_is_told_its_spec(seed):
    print(choose(seed))
    spec_needed(seed)


@pytest.mark.parametrize("seed", [207, 384])
def test_both_heads_of_a_model_that_returns_only_its_loss_are_in_the_head_group(seed):
    c = choose(seed)
    assert c.auxiliary and c.form == "loss alone"
    spec_needed(seed)


def test_at_most_one_model_in_ten_is_refused():
    refused = [seed for seed in range(N_MODELS) if spec_needed(seed) is not None]
    print(f"Refused: {len(refused)} of {N_MODELS}")
    assert len(refused) <= N_MODELS / 10, refused
