"""Encoders from other libraries, as they come: no wrapper and no spec."""

import copy
from collections.abc import Callable
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from mltrain.all import DataLoaders, Vocab, classifier_learner, masked_learner

SIZE, PAD, MASK, LENGTH, WIDTH = 33, 1, 32, 10, 16  # The ids are those of ESM's alphabet.


@dataclass
class Case:
    model: nn.Module
    logits: Callable  # Of a model and ids, called as the library's manual says
    states: Callable  # The input of the output layer
    blocks: list[str]  # The prefixes of each block's weights
    head: str


def x_transformers():
    library = pytest.importorskip("x_transformers")
    layers = library.Encoder(dim=WIDTH, depth=2, heads=2, attn_dim_head=8)
    return Case(
        library.TransformerWrapper(num_tokens=SIZE, max_seq_len=LENGTH, attn_layers=layers),
        lambda model, ids: model(ids, mask=ids != PAD),
        lambda model, ids: model(ids, mask=ids != PAD, return_embeddings=True),
        [f"attn_layers.layers.{i}. attn_layers.layers.{i + 1}." for i in (0, 2)],
        "attn_layers.final_norm to_logits",
    )


def fair_esm():
    def states(model, ids):
        last = model(ids, repr_layers=[2])["representations"][2]
        return model.lm_head.layer_norm(F.gelu(model.lm_head.dense(last)))

    return Case(
        pytest.importorskip("esm").ESM2(num_layers=2, embed_dim=WIDTH, attention_heads=2),
        lambda model, ids: model(ids)["logits"],
        states,
        ["layers.0", "layers.1"],
        "emb_layer_norm_after lm_head contact_head",
    )


def g_mlp():
    library = pytest.importorskip("g_mlp_pytorch")
    return Case(
        library.gMLP(num_tokens=SIZE, dim=WIDTH, depth=2, seq_len=LENGTH),
        lambda model, ids: model(ids),
        lambda model, ids: nn.Sequential(model.to_embed, *model.layers, model.to_logits[0])(ids),
        ["layers.0", "layers.1"],
        "to_logits",
    )


def linformer():
    def states(model, ids):
        return model.linformer(model.token_emb(ids) + model.pos_emb.weight)

    return Case(
        pytest.importorskip("linformer").LinformerLM(SIZE, WIDTH, LENGTH, depth=2, k=4, heads=2),
        lambda model, ids: model(ids),
        states,
        ["linformer.net.layers.0", "linformer.net.layers.1"],
        "to_logits",
    )


def padded_rows(n_rows):
    """Rows of 4 to 10 events that count upwards, among low ids or high ones."""
    high = torch.arange(n_rows) % 2
    ids = 4 + 12 * high[:, None] + (torch.randint(8, (n_rows, 1)) + torch.arange(LENGTH)) % 8
    lengths = 4 + torch.arange(n_rows) % 7
    return ids.masked_fill(torch.arange(LENGTH) >= lengths[:, None], PAD), high


def loaders(data):
    return DataLoaders(DataLoader(data, 12), DataLoader(data, 12))


def is_hidden(ids):
    return (ids % 4 == 0) & (ids != PAD)


@torch.no_grad()
def own_loss(case, ids):
    logits = case.logits(case.model.eval(), ids.masked_fill(is_hidden(ids), MASK))
    return F.cross_entropy(logits[is_hidden(ids)], ids[is_hidden(ids)]).item()


def training(model):
    return {name for name, param in model.named_parameters() if param.requires_grad}


def starting(model, prefixes):
    return {
        name for name, _ in model.named_parameters() if name.startswith(tuple(prefixes.split()))
    }


@pytest.mark.slow
@pytest.mark.parametrize("build", [x_transformers, fair_esm, g_mlp, linformer])
def test_an_encoder_pre_trains_and_fine_tunes_as_it_comes(build):
    case, (ids, classes) = build(), padded_rows(24)
    model, real, before = case.model, ids != PAD, own_loss(case, ids)
    masking = dict(strategy=is_hidden, split=(1.0, 0.0, 0.0))
    learn = masked_learner(loaders(ids), model, Vocab(SIZE, PAD, MASK), precision="fp32", **masking)
    learn.fit(3, 1e-2)
    assert learn.validate()[0] == pytest.approx(own_loss(case, ids), abs=1e-4)
    assert own_loss(case, ids) < 0.9 * before

    means = (case.states(model.eval(), ids) * real[..., None]).sum(1) / real.sum(1, keepdim=True)
    vectors = learn.embed([row[row != PAD].tolist() for row in ids])
    assert_close(torch.tensor(vectors.to_numpy()), means, atol=1e-4, rtol=0)

    for n_blocks in range(3):
        learn.freeze_to(-1 - n_blocks)
        prefixes = " ".join([case.head, *case.blocks[2 - n_blocks :]])
        assert training(model) == starting(model, prefixes)
    learn.unfreeze()

    tuned = classifier_learner(loaders(TensorDataset(ids, classes)), learn, precision="fp32")
    body, head = tuned.model.body, tuned.model.head
    assert_close(body.state_dict(), model.state_dict())
    tuned.freeze()
    assert training(body) <= starting(body, case.head)
    tuned.freeze_to(-2)
    assert training(body) - starting(body, case.head) == starting(body, case.blocks[-1])
    tuned.unfreeze()
    start = copy.deepcopy(body.state_dict())
    tuned.fit(5, 1e-2)
    assert any(not x.equal(start[name]) for name, x in body.state_dict().items())
    probs = tuned.get_preds()[0]
    tuned.model.eval()
    assert_close(probs, head(case.states(body, ids), real).softmax(1), atol=1e-4, rtol=0)
    assert (probs.argmax(1) == classes).float().mean() > 0.9


def test_pooling_two_layers_reads_the_states_between_blocks_and_not_a_branch():
    model, (ids, classes) = x_transformers().model, padded_rows(12)
    dls, vocab = loaders(TensorDataset(ids, classes)), Vocab(SIZE, PAD, MASK)
    tuned = classifier_learner(dls, model, vocab=vocab, pool_layers=2, precision="fp32")
    last, inner = model.eval()(
        ids, mask=ids != PAD, return_embeddings=True, return_intermediates=True
    )
    states = tuned.model.eval().states({"input_ids": ids, "attention_mask": ids != PAD}, 2)
    assert_close(states, torch.cat([inner.hiddens[1], last], 2), atol=1e-4, rtol=0)
