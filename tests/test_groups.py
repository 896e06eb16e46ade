import shutil
from pathlib import Path

import odd_layout
import pytest
import torch
import transformers
from helpers import SIZE, VOCAB, Probe, Tiny, changed, loaders, shopper_loaders, tiny_bert, weights
from torch import nn

from mltrain.all import (
    SGD,
    CrossEntropyLossFlat,
    EncoderConfig,
    Learner,
    MaskTokensCallback,
    SequenceEncoder,
    layer_groups,
    masked_learner,
)
from mltrain.core.spec import ModelSpec, set_spec
from mltrain.models.groups import block_names, find_blocks


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList(nn.Linear(8, 8) for _ in range(2))
        self.norm = nn.BatchNorm1d(8)

    def forward(self, x):
        return self.norm((x + sum(head(x) for head in self.heads)).mT).mT


class Misleading(nn.Module):
    """Each name says the opposite of the truth, and the blocks run backwards."""

    def __init__(self):
        super().__init__()
        self.embeddings, self.input_norm = nn.Linear(8, SIZE), nn.LayerNorm(8)
        self.classifier = nn.ModuleList(Mixer() for _ in range(3))
        self.head, self.lm_bias = nn.Embedding(SIZE, 8), nn.Parameter(torch.zeros(8))
        self.final_norm = nn.LayerNorm(8)

    def forward(self, ids):
        x = self.final_norm(self.head(ids.to(self.embeddings.weight.device)) + self.lm_bias)
        for block in reversed(self.classifier):
            x = block(x)
        return self.embeddings(self.input_norm(x))


class Wired(nn.Module):
    """Runs its parts in the order of `route`."""

    def __init__(self, route, **parts):
        super().__init__()
        self.route = route.split()
        for name, part in sorted(parts.items(), reverse=True):
            self.add_module(name, part)

    def forward(self, x):
        for name in self.route:
            x = self.get_submodule(name)(x)
            x = x[0] if isinstance(x, tuple) else x
        return x


def ends():
    return dict(a=nn.Embedding(SIZE, 8), z=nn.Linear(8, SIZE))


def two(build):
    return nn.ModuleList([build(), build()])


def check(groups, model, expected):
    """`expected` has, for each group, the prefixes of its weights' names."""
    names = {param: name for name, param in model.named_parameters()}
    assert sorted(names[p] for group in groups for p in group) == sorted(names.values())
    assert len(groups) == len(expected)
    for group, prefixes in zip(groups, expected, strict=True):
        assert all(names[p].startswith(tuple(prefixes.split())) for p in group), prefixes


MISLEADING = ["head lm_bias final_norm", *(f"classifier.{i}" for i in (2, 1, 0)), "embed input"]
CASES = {
    "torch": (Tiny, ["tokens positions", "encoder.layers.0", "encoder.layers.1", "norm out"]),
    "misleading": (Misleading, MISLEADING),
    "attributes": (lambda: Wired("a b c z", b=Mixer(), c=Mixer(), **ends()), list("abcz")),
    "one block": (lambda: Wired("a b z", b=Mixer(), **ends()), list("abz")),
    "lstm": (lambda: Wired("a b z", b=nn.LSTM(8, 8, 2), **ends()), list("abz")),
    "no body": (lambda: Wired("a z", **ends()), list("az")),
    "sequential": (
        lambda: nn.Sequential(nn.Embedding(SIZE, 8), Mixer(), Mixer(), nn.Linear(8, SIZE)),
        list("0123"),
    ),
    "parallel lists": (
        lambda: Wired(
            "a m.0 n.0 m.1 n.1 z", m=two(Mixer), n=two(lambda: nn.LayerNorm(8)), **ends()
        ),
        ["a", "m.0 n.0", "m.1 n.1", "z"],
    ),
    "two stages": (
        lambda: Wired("a m.0 m.1 n.0 n.1 z", m=two(Mixer), n=two(Mixer), **ends()),
        ["a", "m.0", "m.1", "n.0", "n.1", "z"],
    ),
    "series": (
        lambda: Wired("a m.0 m.1 z", a=nn.Linear(3, 8), m=two(Mixer), z=nn.Linear(8, 3)),
        ["a", "m.0", "m.1", "z"],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_groups_follow_structure_and_running_order(case):
    build, expected = CASES[case]
    model = build().requires_grad_(False)
    before, state = weights(model), torch.get_rng_state()
    check(layer_groups(model), model, expected)
    assert model.training and not changed(model, before)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kind", "blocks"),
    [
        ("bert", "bert.encoder.layer"),
        ("roberta", "roberta.encoder.layer"),
        ("distilbert", "distilbert.transformer.layer"),
        ("modernbert", "model.layers"),
    ],
)
def test_hugging_face_models(kind, blocks):
    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    ids = dict(pad_token_id=0, bos_token_id=2, eos_token_id=3, cls_token_id=2, sep_token_id=3)
    config = transformers.AutoConfig.for_model(kind, vocab_size=SIZE, **sizes, **ids)
    model = transformers.AutoModelForMaskedLM.from_config(config)
    body, head = blocks.split(".")[0], "cls lm_head vocab_ head decoder model.final_norm"
    check(layer_groups(model), model, [f"{body}.embeddings", f"{blocks}.0", f"{blocks}.1", head])


def test_a_model_that_takes_only_real_batches_is_traced_on_a_stock_learner():
    class Picky(Misleading):
        def forward(self, ids):
            assert ids.shape[1] == 8
            return super().forward(ids)

    model, masker = Picky(), MaskTokensCallback(VOCAB)
    learn = Learner(loaders(), model, CrossEntropyLossFlat(), splitter=layer_groups, cbs=masker)
    learn.freeze()
    check(learn.opt.param_lists, model, MISLEADING)
    alone = layer_groups(model)  # Without a batch, only the structure can speak.
    assert model.head.weight in set(alone[0]) and model.embeddings.weight in set(alone[-1])


def test_groups_print(shoppers):
    assert "encoder.layers.1" in str(layer_groups(Tiny()))
    learn = masked_learner(shopper_loaders(shoppers))
    learn.freeze_to(2)
    table = learn.show_groups()
    assert table["modules"].tolist() == ["embedding", "blocks.0", "blocks.1", "norm, head"]
    assert table["frozen"].tolist() == [True, True, False, False]
    assert table["weights"].sum() == sum(p.numel() for p in learn.model.parameters())


@pytest.mark.parametrize("fit", ["fit", "fit_one_cycle", "fit_flat_cos"])
def test_frozen_means_not_one_bit_changes(fit):
    model = Misleading()
    learn = masked_learner(loaders(), model, VOCAB, wd=0.1)
    learn.fit(1)
    for n, trains in [(-1, "embeddings input_norm"), (-2, "embeddings input_norm classifier.0")]:
        learn.freeze_to(n)
        before = weights(model)
        getattr(learn, fit)(1)
        assert changed(model, before) == {k for k in before if k.startswith(tuple(trains.split()))}
    learn.unfreeze()
    before = weights(model)
    getattr(learn, fit)(1)
    assert changed(model, before) == set(before)


def test_frozen_weights_do_not_drift_on_a_stock_learner():
    model, masker = Tiny(), MaskTokensCallback(VOCAB)
    learn = Learner(loaders(), model, CrossEntropyLossFlat(), splitter=layer_groups, cbs=masker)
    learn.fit(1)
    learn.freeze()
    before = weights(model)
    learn.fit(1, wd=0.1)
    assert {name for name in changed(model, before) if "norm" not in name} == {
        "out.weight",
        "out.bias",
    }


def test_a_tied_table_is_frozen_with_the_embeddings_and_stepped_once():
    model = Tiny(tied=True)
    learn = masked_learner(loaders(bs=96), model, VOCAB, opt_func=SGD, clip=None)
    learn.freeze()
    before = weights(model)
    learn.fit(1, 0.1)
    assert changed(model, before) == {"out.bias", "norm.weight", "norm.bias"}

    learn.unfreeze()
    grads = []
    model.tokens.weight.register_hook(grads.append)
    learn.fit(1, 0.1)
    torch.testing.assert_close(model.tokens.weight, before["tokens.weight"] - 0.1 * grads[0])


def test_a_slice_gives_each_group_its_rate():
    model = Tiny()
    learn, before = masked_learner(loaders(bs=96), model, VOCAB, wd=0), weights(model)
    learn.fit(1, slice(1e-4, 1e-1))
    # Adam's first step moves each weight by the rate.
    names = ["positions", "encoder.layers.0.linear1.bias", "encoder.layers.1.linear1.bias"]
    moves = [(model.state_dict()[n] - before[n]).abs().max().item() for n in [*names, "out.bias"]]
    assert moves == pytest.approx([1e-4, 1e-3, 1e-2, 1e-1], rel=0.01)


def test_fine_tune_trains_the_head_first():
    model = tiny_bert()
    learn, before = masked_learner(loaders(), model, VOCAB), weights(model)
    learn.fine_tune(0)
    assert {name.split(".")[0] for name in changed(model, before)} == {"cls"}
    learn.fine_tune(1)
    assert {name.split(".")[0] for name in changed(model, before)} == {"cls", "bert"}


@pytest.mark.parametrize("n_layers", [1, 3])
@pytest.mark.parametrize("inputs", [dict(n_tokens=SIZE), dict(n_values=2)])
def test_the_built_in_encoder_keeps_the_groups_of_its_saved_optimizers(inputs, n_layers):
    model = SequenceEncoder(EncoderConfig(**inputs, width=8, n_heads=2, n_layers=n_layers))
    blocks = [f"blocks.{i}" for i in range(n_layers)]
    check(layer_groups(model), model, ["embedding", *blocks, "norm head"])


def test_a_released_checkpoint_with_other_groups_resumes_on_the_right_ones(tmp_path):
    class Count(Probe):
        def after_step(self):
            frozen.append(not self.learn.model.last.linear1.weight.requires_grad)

    frozen, saved = [], Path(__file__).parent / "saved/regrouped-v1"
    learn = odd_layout.fine_tune(shutil.copytree(saved, tmp_path / "run"), Count())
    assert frozen == [True] * 3 + [False] * 6
    assert len(learn.opt.param_lists) == 5


def test_named_blocks_may_mix_single_modules_and_lists():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, batch_first=True), 3)
    model = nn.Sequential(nn.Embedding(50, 8), encoder, nn.Linear(8, 50))
    assert block_names(model) == ["1.layers.0", "1.layers.1", "1.layers.2"]
    set_spec(model, ModelSpec(blocks=[["1.layers.0", "1.layers.1"], "1.layers.2"]))
    assert [len(block) for block in find_blocks(model, {})] == [2, 1]
