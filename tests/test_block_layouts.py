"""Layer groups of generated layouts, against the place that each part was built for."""

import os
import random
from collections import OrderedDict

import pytest
import torch
from torch import nn

from mltrain.all import Adam, MLTrainError, layer_groups
from mltrain.core.spec import ModelSpec, set_spec
from mltrain.models.groups import block_names, groups_by_structure, regrouped
from mltrain.models.headed import HeadConfig, HeadedModel

V, W = 11, 8
IDS = torch.arange(15).view(3, 5) % V


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.maps = nn.ModuleList(nn.Linear(W, W) for _ in range(4))

    def forward(self, x):
        q, k, v = (layer(x) for layer in self.maps[:3])
        return self.maps[3]((q @ k.mT).softmax(-1) @ v)


def mlp(size=16):
    return nn.Sequential(nn.Linear(W, size), nn.GELU(), nn.Linear(size, W))


class Residual(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.norm = inner, nn.LayerNorm(W)

    def forward(self, x):
        return x + self.inner(self.norm(x))


class PreNorm(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.feed, self.attend = Residual(mlp(size)), Residual(Attention())

    def forward(self, x):
        return self.feed(self.attend(x))


class Convolution(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.conv, self.back = nn.Conv1d(W, size, 3, padding=1), nn.Linear(size, W)

    def forward(self, x):
        return self.back(self.conv(x.mT).mT.relu())


class Recurrent(nn.GRU):
    def __init__(self, size=16):
        super().__init__(W, W, batch_first=True)

    def forward(self, x):
        return super().forward(x)[0]


class Fourier(nn.Module):
    def __init__(self, size=16):
        super().__init__()
        self.filter = nn.Parameter(torch.randn(W, dtype=torch.cfloat))
        self.feed = Residual(mlp(size))

    def forward(self, x):
        return self.feed(x + torch.fft.ifft(torch.fft.fft(x, dim=1) * self.filter, dim=1).real)


def torch_layer(size=16):
    return nn.TransformerEncoderLayer(W, 2, size, batch_first=True)


KINDS = [PreNorm, torch_layer, Convolution, Recurrent, Fourier]
IN_PIECES = ["parallel", "alternating", "nested", "post_norm"]
CHOICES = dict(
    kept=["list", "sequential", "dict", "attributes", "shared", *IN_PIECES],
    blocks=["alike", "sizes", "kinds", "no mixing"],
    depth=[1, 2, 3],
    norm=["none", "with blocks", "encoder", "root", "head"],
    encoder=["none", "blocks", "blocks and embeddings"],
    head=["linear", "dense", "list", "sequential", "residual", "tied"],
    auxiliary=["none", "early", "late", "unused"],
    fine_tuned=[False, True],
)


class Holder(nn.Module):
    """Declares its `parts` in a random order, and leaves running them to `run`."""

    def __init__(self, rng, parts, run):
        super().__init__()
        for i, part in enumerate(rng.sample(parts, len(parts))):
            self.add_module(f"part{i}", part)
        self.run = run

    def forward(self, x):
        return self.run(x)


def chain(steps):
    def run(x):
        for step in steps:
            x = step(x)
        return x

    return run


def body(rng, kept, blocks, depth, norm):
    """The modules to declare, the steps to run, and each block's modules."""
    norms = [norm] if norm else []
    if kept in IN_PIECES:
        sizes = [16 + 8 * i * (blocks == "sizes") for i in range(depth)]
        rows = [[nn.LayerNorm(W), Attention(), nn.LayerNorm(W), mlp(size)] for size in sizes]
        pairs = [row[i : i + 2] for row in rows for i in (0, 2)]
        steps = [lambda x, n=n, f=f: x + f(n(x)) for n, f in pairs]
        if kept == "post_norm":
            steps = [lambda x, n=n, f=f: n(x + f(x)) for n, f in pairs]
        if kept in ("alternating", "nested"):
            entries = pairs if kept == "alternating" else rows
            return [nn.ModuleList([*map(nn.ModuleList, entries), *norms])], steps + norms, rows
        lists = [nn.ModuleList(column) for column in zip(*rows, strict=True)]
        lists[0].extend(norms)
        return lists, steps + norms, rows
    kinds = rng.sample(KINDS, depth) if blocks == "kinds" else [rng.choice(KINDS)] * depth
    kinds = [lambda size: Residual(mlp(size))] * depth if blocks == "no mixing" else kinds
    made = [kind(16 + 8 * i * (blocks == "sizes")) for i, kind in enumerate(kinds)]
    steps = (made[:1] * depth if kept == "shared" else made) + norms
    rows = [[block] for block in (made[:1] if kept == "shared" else made)]
    if kept == "sequential":
        return [whole := nn.Sequential(*steps)], [whole], rows
    if kept == "dict":
        shuffled = rng.sample(steps, len(steps))
        return [nn.ModuleDict({f"k{i}": m for i, m in enumerate(shuffled)})], steps, rows
    return list(steps) if kept == "attributes" else [nn.ModuleList(steps)], steps, rows


def head_of(rng, kind, table, norm):
    """The modules to declare, and the steps to run."""
    out = nn.Linear(W, V)
    if kind == "tied":
        out.weight = table.weight
    first = {
        "dense": [nn.Linear(W, W), nn.LayerNorm(W)],
        "list": [mlp(64), mlp(64)],
        "sequential": [mlp(64), mlp(64)],
        "residual": [Residual(mlp(64)), Residual(mlp(64))],
    }.get(kind, [])
    steps = [*([norm] if norm else []), *first, out]
    if kind in ("sequential", "residual") or (norm and rng.random() < 0.5):
        return [whole := nn.Sequential(*steps)], [whole]
    if kind == "list":
        return [nn.ModuleList(first), *(s for s in steps if s not in first)], steps
    return steps, steps


def layout(seed):
    """A model, its choices, and the weights of its embeddings and of each block."""
    rng = random.Random(seed)
    c = {name: rng.choice(options) for name, options in CHOICES.items()}
    table, first_norm, norm = nn.Embedding(V, W), nn.LayerNorm(W), nn.LayerNorm(W)
    at = {c["norm"]: norm}
    parts, steps, rows = body(rng, c["kept"], c["blocks"], c["depth"], at.get("with blocks"))
    front, tagger, extra = [table, first_norm], nn.Sequential(mlp(64), nn.Linear(W, 3)), []

    def tag(x):
        extra[:] = [tagger(x)]
        return x

    if c["auxiliary"] in ("early", "late"):
        steps.insert(1 if c["auxiliary"] == "early" else len(steps), tag)
    if "encoder" in at:
        parts, steps = [*parts, norm], [*steps, norm]
    if c["encoder"] == "blocks":
        parts = steps = [Holder(rng, parts, chain(steps))]
    parts, steps = front + parts, front + steps
    if c["encoder"] == "blocks and embeddings":
        parts = steps = [Holder(rng, parts, chain(steps))]
    middle = [norm] if "root" in at else []
    ends, last = head_of(rng, c["head"], table, at.get("head"))
    run = chain(steps + middle + last)
    parts = parts + middle + ends + [tagger] * (c["auxiliary"] != "none")
    model = Holder(rng, parts, lambda ids: (run(ids), *extra))
    if c["fine_tuned"]:
        hidden, new = chain(steps + middle + last), nn.Linear(W, 2)
        out = next(m for m in model.modules() if getattr(m, "out_features", 0) == V)
        out.register_forward_pre_hook(lambda module, args: extra.append(args[0]))
        model = Holder(rng, [inner := model, new], lambda ids: new(states(ids).mean(1)))

        def states(ids):
            inner.run = hidden
            return inner(ids) is None or extra[-1]

    weights = [{p for m in group for p in m.parameters()} for group in [front, *rows]]
    return model, c, weights


def names_of(model, groups):
    names = {p: name for name, p in model.named_parameters()}
    return [sorted(names[p] for p in group) for group in groups]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("MLTRAIN_N_LAYOUTS", 60))))
def test_each_weight_is_in_the_group_that_it_was_built_for(seed):
    model, chosen, expected = layout(seed)
    expected.append(set(model.parameters()).difference(*expected))
    found = layer_groups(model, lambda: model(IDS))
    assert names_of(model, found) == names_of(model, expected), chosen

    set_spec(model, ModelSpec(blocks=block_names(model, lambda: model(IDS))))
    assert names_of(model, layer_groups(model, lambda: model(IDS))) == names_of(model, expected)


def stack(*blocks):
    body = nn.Sequential(*blocks, nn.LayerNorm(W))
    return nn.Sequential(nn.Embedding(V, W), body, nn.Sequential(mlp(64), nn.Linear(W, V)))


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("kind", [torch_layer, Convolution])
def test_a_scripted_model_has_the_groups_of_its_source(kind):
    model = stack(kind(16), kind(24))
    scripted = torch.jit.script(model)
    found = layer_groups(scripted, lambda: scripted(IDS))
    parts = [[model[0]], [model[1][0]], [model[1][1]], [model[1][2], model[2]]]
    expected = [[p for m in part for p in m.parameters()] for part in parts]
    assert names_of(scripted, found) == names_of(model, expected)


def test_a_block_after_the_final_norm_is_the_heads_and_one_before_it_is_not():
    table, first, second, out = nn.Embedding(V, W), PreNorm(), PreNorm(), nn.Linear(W, V)
    after = nn.Sequential(table, first, nn.LayerNorm(W), nn.Sequential(second, out))
    before = nn.Sequential(table, first, nn.Sequential(second, nn.LayerNorm(W), out))
    assert (block_names(after), block_names(before)) == (["1"], ["1", "2.0"])


@pytest.mark.parametrize(
    ("blocks", "expected"),
    [
        ("1", ["1.0", "1.1", "1.2"]),
        (["1.2", "1.0"], ["1.0", "1.2"]),
        ([["1.0", "1.1"], "1.2"], [["1.0", "1.1"], "1.2"]),
    ],
)
def test_a_spec_names_the_blocks_even_under_a_new_head(blocks, expected):
    model = stack(PreNorm(), PreNorm(), PreNorm())
    set_spec(model, ModelSpec(blocks=blocks))
    assert block_names(model) == expected
    headed = HeadedModel(model, HeadConfig(W, 2, "attention"), None)
    groups = layer_groups(headed, lambda: headed(input=IDS))
    assert len(groups) == len(expected) + 2
    assert set(groups[-2]) == set(model[1][2].parameters())


def test_a_wrong_name_is_refused_with_the_choices():
    model = nn.Sequential(OrderedDict(table=nn.Embedding(V, W), layers=nn.Sequential(PreNorm())))
    set_spec(model, ModelSpec(blocks="layer"))
    with pytest.raises(MLTrainError, match="Did you mean 'layers'"):
        layer_groups(model)


def test_an_optimizer_state_saved_with_the_earlier_groups_reaches_the_right_weights():
    model = stack(PreNorm(16), PreNorm(24))
    earlier, groups = groups_by_structure(model), layer_groups(model)
    assert names_of(model, earlier) != names_of(model, groups)
    old, new = Adam(earlier, 0.1), Adam(groups, 0.1)
    model(IDS).square().sum().backward()
    old.step()
    new.load_state_dict(regrouped(old.state_dict(), earlier, groups))
    for param in model.parameters():
        torch.testing.assert_close(new.state[param]["grad_avg"], 0.1 * param.grad)


class Wired(nn.Module):
    """A table `e`, an output layer `o`, a norm `n` and other `parts`, which `wiring` runs."""

    def __init__(self, wiring, **parts):
        super().__init__()
        self.o, self.n, self.wiring = nn.Linear(W, V), nn.LayerNorm(W), wiring
        for name, part in parts.items():
            self.add_module(name, part)
        self.e = nn.Embedding(V, W)

    def forward(self, ids):
        return self.wiring(self, self.e(ids))


def two(build=PreNorm):
    return nn.ModuleList([build(), build()])


def encoder(depth):
    return nn.TransformerEncoder(torch_layer(), depth, nn.LayerNorm(W))


def then(*names):
    return lambda m, x: m.o(chain([m.get_submodule(name) for name in names])(x))


def pooled(m, x):
    x = chain(m.a)(x)
    return m.o(m.n(m.b(x[:, :1], x, x)[0]))


WIRINGS = {  # The blocks, the wiring, and the parts
    "neither mixing nor residual": (
        "a.0 a.1",
        then("a.0", "a.1", "n", "b.0", "b.1"),
        lambda: dict(a=two(mlp), b=two(lambda: mlp(64))),
    ),
    "two encoders": (
        "a.layers.0 a.layers.1 b.layers.0",
        then("a", "b"),
        lambda: dict(a=encoder(2), b=encoder(1)),
    ),
    "a last block that does not mix": (
        "a.0 a.1 b",
        then("a.0", "a.1", "b", "n"),
        lambda: dict(a=two(), b=Residual(mlp())),
    ),
    "blocks that run twice": ("a.0 a.1", then(*["a.0", "a.1"] * 2, "n"), lambda: dict(a=two())),
    "a skip over all blocks": (
        "a.0 a.1",
        lambda m, x: m.o(m.n(x + chain(m.a)(x))),
        lambda: dict(a=two()),
    ),
    "an auxiliary decoder": (
        "a.0 a.1",
        lambda m, x: (m.o(x := m.n(chain(m.a)(x))), chain(m.b)(x)),
        lambda: dict(a=two(), b=two(lambda: PreNorm(64))),
    ),
    "an early head seen only in the loss": (
        "a.0 a.1",
        lambda m, x: m.b(x := m.a[0](x)).sum() + m.o(m.n(m.a[1](x))).sum(),
        lambda: dict(a=two(), b=mlp()),
    ),
    "pooling by attention": (
        "a.0 a.1",
        pooled,
        lambda: dict(a=two(), b=nn.MultiheadAttention(W, 2, batch_first=True)),
    ),
}


@pytest.mark.parametrize("case", WIRINGS)
def test_unusual_wiring(case):
    blocks, wiring, parts = WIRINGS[case]
    model = Wired(wiring, **parts())
    groups = layer_groups(model)
    assert set(groups[0]) == {model.e.weight}
    assert set(groups[-2]) == set(model.get_submodule(blocks.split()[-1]).parameters())
    assert len(groups) == len(blocks.split()) + 2
