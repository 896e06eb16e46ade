"""Causal models of the user's own: their labels, and the proof that they see only the past."""

import copy

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MLTrainError,
    ModelLoss,
    NextTokenCallback,
    SequenceDataLoaders,
    Vocab,
    load_pretrained,
    next_event_learner,
)

VOCAB, WIDTH = Vocab(13, 0, 1), 8
IDS = torch.randint(2, 13, (12, 9), generator=torch.Generator().manual_seed(0))
IDS = IDS.masked_fill(torch.arange(9) >= 4 + torch.arange(12)[:, None] % 6, 0)


def loaders(ids=IDS):
    return DataLoaders(DataLoader(ids, 4), DataLoader(ids, 4))


class GPT(nn.Module):
    def __init__(self, extra=None, causal=True):
        super().__init__()
        self.table, self.out = nn.Embedding(13, WIDTH), nn.Linear(WIDTH, 13)
        self.layer = nn.TransformerEncoderLayer(WIDTH, 2, 16, 0.0, batch_first=True)
        self.extra, self.causal = extra or nn.Identity(), causal

    def forward(self, idx):
        later = torch.ones(idx.shape[1], idx.shape[1]).triu(1).bool() if self.causal else None
        return self.out(self.extra(self.layer(self.table(idx), later).mT).mT)


class WithTargets(GPT):
    def forward(self, idx, targets=None):
        logits = super().forward(idx)
        if targets is None:
            return logits, None
        return logits, F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)


class LengthFirst(GPT):
    def forward(self, src):
        return super().forward(src.T).transpose(0, 1)


class OptionalMask(GPT):
    def forward(self, idx, mask=None):
        if mask is None:
            return super().forward(idx)
        return self.out(self.layer(self.table(idx), src_key_padding_mask=mask))


class ShiftsItself(GPT):
    def forward(self, idx, labels):
        logits = super().forward(idx)
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten()), logits


class Gated(nn.Module):
    """A mean over the whole row, behind a gate that starts shut."""

    def __init__(self):
        super().__init__()
        self.gate = nn.Parameter(torch.zeros(()))

    def forward(self, x):
        return x + self.gate * x.mean(2, keepdim=True)


def by_hand(model, logits_of):
    opt = torch.optim.SGD(model.parameters(), 0.3)
    for ids in IDS.split(4):
        F.cross_entropy(
            logits_of(model, ids)[:, :-1].flatten(0, 1), ids[:, 1:].flatten(), ignore_index=0
        ).backward()
        opt.step()
        opt.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.parametrize("kind", [GPT, WithTargets, LengthFirst, OptionalMask])
def test_three_updates_equal_a_hand_written_loop(kind, stock):
    model, options = kind(), dict(opt_func=SGD, wd=0.0)
    expected = by_hand(copy.deepcopy(model), GPT.forward)
    if stock:
        loss = ModelLoss() if kind is WithTargets else CrossEntropyLossFlat()
        learn = Learner(loaders(), model, loss, cbs=NextTokenCallback(VOCAB), **options)
    else:
        learn = next_event_learner(
            loaders(), model, vocab=VOCAB, clip=None, precision="fp32", **options
        )
    learn.fit(1, 0.3)
    assert_close(model.state_dict(), expected, atol=1e-5, rtol=0)
    assert "moved no earlier prediction" in repr(learn.spec)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (GPT(causal=False), "causal mask"),
        (LengthFirst(causal=False), "causal mask"),
        (WithTargets(causal=False), "causal mask"),
        (GPT(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)), "convolution"),
        (GPT(Gated()), "sees the future"),
        (GPT(nn.BatchNorm1d(WIDTH)), "only in training mode"),
    ],
)
def test_a_model_that_sees_the_future_is_refused_before_training(model, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(MLTrainError, match=message):
        next_event_learner(loaders(), model, vocab=VOCAB)
    with pytest.raises(MLTrainError, match=message):
        Learner(loaders(), model, CrossEntropyLossFlat(), cbs=NextTokenCallback(VOCAB)).fit(1)
    assert_close(model.state_dict(), before, atol=0, rtol=0)


def test_labels_are_never_shifted_twice():
    with pytest.raises(MLTrainError, match="shifts its labels itself"):
        next_event_learner(loaders(), ShiftsItself(), vocab=VOCAB)
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=13, n_positions=16, n_embd=8, n_layer=1, n_head=2)
    model = transformers.GPT2LMHeadModel(config).eval()
    expected = model(IDS, labels=IDS.masked_fill(IDS == 0, -100)).loss.item()
    learn = next_event_learner(loaders(), model, vocab=VOCAB, precision="fp32")
    assert learn.validate()[0] == pytest.approx(expected, abs=1e-5)
    with pytest.raises(MLTrainError, match="shifts its labels itself"):
        Learner(loaders(), model, ModelLoss(), cbs=NextTokenCallback(VOCAB)).fit(1)


@pytest.mark.parametrize("kind", [GPT, LengthFirst])
def test_answers_are_the_models_own_logits(kind, tmp_path):
    rows, model = [row[row > 0].tolist() for row in IDS], kind()
    dls = SequenceDataLoaders.from_tensors(rows, vocab=VOCAB, valid_pct=0.3)
    learn = next_event_learner(dls, model, precision="fp32")
    log_probs = GPT.forward(model.eval(), IDS).log_softmax(2).detach()
    at_end = log_probs[range(12), (IDS > 0).sum(1) - 1]
    found = learn.recommend(rows, k=1)
    assert found["token"].tolist() == (2 + at_end[:, 2:].argmax(1)).tolist()
    surprise = -log_probs[:, :-1].gather(2, IDS[:, 1:, None])[..., 0][IDS[:, 1:] > 0]
    assert learn.score(rows).query("position > 0")["surprise"].tolist() == pytest.approx(
        surprise.tolist(), abs=1e-4
    )
    assert learn.compare_baselines().at["model", "top-1"] == pytest.approx(
        learn.validate()[1], abs=0.1
    )
    loaded = load_pretrained(learn.save_pretrained(tmp_path), kind())
    pd.testing.assert_frame_equal(loaded.recommend(rows, k=1), found)


def test_on_baskets_each_label_is_of_the_next_basket():
    days = torch.arange(40) % 10 // 3
    table = pd.DataFrame(
        {"user": torch.arange(40) // 10, "day": days, "item": days * 2 + torch.arange(40) % 2}
    )
    dls = SequenceDataLoaders.from_events(
        table, "user", "item", "day", basket_col="day", valid_pct=0
    )
    batch = dls.train.one_batch()
    _, (labels,) = NextTokenCallback(dls.vocab).mask(batch, GPT())
    assert (labels >= 0).equal(batch["steps"] < 3)
    days_of_labels = [int(token) // 2 for token in dls.tokenizer.decode(labels[labels >= 0])]
    assert days_of_labels == (batch["steps"][labels >= 0] + 1).tolist()
    assert len(next_event_learner(dls, GPT(), precision="fp32").recommend(table, k=2)) == 8


class NeverPadding(GPT):
    def forward(self, idx):
        return super().forward(idx).masked_fill(torch.arange(13) == 0, -1e9)


def test_no_huge_logit_short_row_or_large_basket_hides_a_leak():
    short = IDS.clone()
    short[:3, 1:] = 0
    table = pd.DataFrame({"user": 0, "item": torch.arange(40) % 10, "day": torch.arange(40) // 20})
    large = SequenceDataLoaders.from_events(
        table, "user", "item", "day", basket_col="day", max_len=8, valid_pct=0
    )
    for dls, kind in ((loaders(), NeverPadding), (loaders(short), GPT), (large, GPT)):
        options = {} if dls is large else {"vocab": VOCAB}
        next_event_learner(dls, kind(), **options)
        with pytest.raises(MLTrainError, match="sees the future"):
            next_event_learner(dls, kind(causal=False), **options)


class WithValues(GPT):
    def forward(self, input_ids, values):
        return {"logits": (logits := super().forward(input_ids)), "values": logits[..., 0] + values}


@pytest.mark.parametrize("by_token", [False, True])
def test_a_first_value_is_expected_to_be_the_usual_one(by_token):
    table = pd.DataFrame({"user": torch.arange(120) // 10, "item": torch.arange(120) % 10})
    table["amount"] = 100.0 + table["user"]
    dls = SequenceDataLoaders.from_events(
        table, "user", "item", None, "amount", scale_by_token=by_token, valid_last=1
    )
    first = next_event_learner(dls, WithValues()).score(table).query("position == 0")
    assert first["expected_amount"].tolist() == pytest.approx([105.5] * 12, abs=1)
