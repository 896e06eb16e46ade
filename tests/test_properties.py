"""What must hold for any data, tried on cases that Hypothesis makes up. See conftest.py."""

import math
from collections import Counter
from functools import cache
from itertools import pairwise
from tempfile import TemporaryDirectory

import hub
import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close

from mltrain.all import (
    Callback,
    EncoderConfig,
    LastToken,
    MaskTokensCallback,
    RandomTokens,
    SequenceDataLoaders,
    SequenceEncoder,
    Spans,
    Vocab,
    WholeWords,
    load_pretrained,
    masked_learner,
)
from mltrain.data.sequences import Sequences
from mltrain.models.packing import Packing
from mltrain.speed.packing import Packer, packable_body

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
fewer = settings(max_examples=settings.default.max_examples // 4)  # For the slower tests
seeds, shares = st.integers(0, 2**31 - 1), st.floats(0.01, 1)
lengths = st.lists(st.integers(1, 14), min_size=2, max_size=7)


def everything(ids):
    return torch.ones_like(ids, dtype=torch.bool)


BUILT_IN = [RandomTokens(), Spans(2), Spans(5), WholeWords(), LastToken()]
each_strategy = pytest.mark.parametrize(
    "strategy", [*BUILT_IN, everything], ids=lambda how: getattr(how, "__name__", repr(how))
)


class TakesAll(nn.Linear):
    """Asks for every field that masking can give a model."""

    def forward(self, input_ids, attention_mask, values, cats, value_mask, all_values): ...


def mask(batch, vocab, training, **options):
    masker = MaskTokensCallback(vocab, **options)
    return masker.mask(batch, TakesAll(1, 1), training=training)


@st.composite
def batches(draw):
    """A vocabulary with special ids anywhere, and a batch padded at either end that uses them."""
    size = draw(st.integers(6, 12))
    ids = st.integers(0, size - 1)
    pad_id, mask_id, *others = draw(st.lists(ids, min_size=2, max_size=4, unique=True))
    rows = draw(st.lists(st.lists(ids, min_size=1, max_size=12), min_size=1, max_size=4))
    side, rng = draw(st.sampled_from(["right", "left"])), np.random.default_rng(draw(seeds))
    tokens = pad_sequence(list(map(torch.tensor, rows)), True, pad_id, side)
    values = np.where(rng.random((*tokens.shape, 2)) < 0.1, np.nan, rng.random((*tokens.shape, 2)))
    fields = {
        "values": values.astype(np.float32) + 1,
        "cats": rng.integers(2, 7, (*tokens.shape, 2)),
        "word_ids": rng.integers(2, size=tokens.shape).cumsum(1),
        "special_tokens_mask": rng.random(tokens.shape) < 0.1,
    }
    batch = {"input_ids": tokens} | {name: torch.from_numpy(x) for name, x in fields.items()}
    return Vocab(size, pad_id, mask_id, others), [pad_id, mask_id, *others], batch


@each_strategy
@given(batches(), shares, seeds, st.booleans())
def test_only_ordinary_tokens_are_targets_and_no_others_change(strategy, case, p, seed, training):
    vocab, specials, batch = case
    ids = batch["input_ids"].clone()
    seen, (labels, values, cats) = mask(batch, vocab, training, p=p, seed=seed, strategy=strategy)
    chosen, special = labels != -100, torch.isin(ids, torch.tensor(specials))
    allowed = ~special & ~batch["special_tokens_mask"]
    assert not (chosen & ~allowed).any() and chosen.any(1).equal(allowed.any(1))
    assert labels[chosen].equal(ids[chosen]) and seen["input_ids"][~chosen].equal(ids[~chosen])
    assert set(seen["input_ids"][chosen].tolist()) & set(specials) <= {vocab.mask_id}
    assert values[~chosen].isnan().all() and (cats[~chosen] == -100).all()
    assert_close(values[chosen], batch["values"][chosen], equal_nan=True, rtol=0, atol=0)
    assert batch["input_ids"].equal(ids)
    for hidden, free, words in zip(chosen, allowed, batch["word_ids"], strict=True):
        n_hidden, n_free = int(hidden.sum()), int(free.sum())
        if isinstance(strategy, RandomTokens | Spans):
            assert abs(n_hidden - p * n_free) < 1.001
        if isinstance(strategy, Spans):  # Runs wrap round, and only two may be short.
            runs = int((hidden[free] & ~hidden[free].roll(1)).sum())
            assert runs <= math.ceil(n_hidden / strategy.length) + 1
        if isinstance(strategy, LastToken):
            assert hidden.nonzero().equal(free.nonzero()[-1:])
        if isinstance(strategy, WholeWords):
            joined = free[1:] & free[:-1] & (words[1:] == words[:-1])
            assert hidden[1:][joined].equal(hidden[:-1][joined])


@each_strategy
@given(batches(), shares, seeds, st.booleans())
def test_what_the_model_sees_does_not_depend_on_what_is_hidden(strategy, case, p, seed, training):
    vocab, specials, batch = case
    options = dict(p=p, seed=seed, strategy=strategy, split=(0.5, 0.5, 0))
    seen, (labels, *_) = mask(batch, vocab, training, **options)
    hidden, other = labels != -100, {name: field.clone() for name, field in batch.items()}
    other["values"][hidden] = torch.where(batch["values"][hidden] > 1.5, torch.nan, 9)
    other["cats"][hidden] += 1
    if training:  # Validation's masks are drawn from the ids, so other ids would get other masks.
        other["input_ids"][hidden] = min(set(range(len(vocab))) - set(specials))
    assert_close(mask(other, vocab, training, **options)[0], seen, rtol=0, atol=0)


@each_strategy
@given(batches(), shares)
def test_a_row_gets_the_same_validation_masks_alone_and_unpadded(strategy, case, p):
    vocab, _, batch = case
    seen, (labels, *_) = mask(batch, vocab, False, p=p, seed=1, strategy=strategy)
    places = (batch["input_ids"][-1] != vocab.pad_id).nonzero()[:, 0]
    assume(len(places))
    real = slice(places[0], places[-1] + 1)
    row = {name: field[-1:, real] for name, field in batch.items()}
    alone, (own_labels, *_) = mask(row, vocab, False, p=p, seed=2, strategy=strategy)
    assert own_labels.equal(labels[-1:, real])
    assert alone["input_ids"].equal(seen["input_ids"][-1:, real])


@st.composite
def tables(draw):
    """Events in any order. Each has a token of its own, so that it can be followed."""
    rng = np.random.default_rng(draw(seeds))
    rows = [
        (f"c{who}", step, f"{who}:{step}", rng.normal(), rng.choice(list("xyz")), f"town {who % 3}")
        for who, length in enumerate(draw(lengths))
        for step in range(length)
    ]
    table = pd.DataFrame(rows, columns=["id", "time", "token", "amount", "shop", "town"])
    return table.sample(frac=1, random_state=rng, ignore_index=True)


@st.composite
def split_tables(draw):
    """A table, and keywords of `from_events` that split it in one of the three ways."""
    table = draw(tables())
    options = dict(bs=draw(st.integers(1, 5)), max_len=draw(st.integers(2, 9)), seed=draw(seeds))
    ways = [{"valid_pct": draw(st.floats(0.01, 0.99))}, {"valid_col": "held"}]
    if last := int(table["time"].max()):
        ways.append({"valid_after": draw(st.integers(1, last))})
    return table.assign(held=table["id"] == "c0"), options | draw(st.sampled_from(ways))


def windows_of(dls, loader):
    """One pass: each window's tokens, and those of them that may be targets."""
    batches = list(loader)
    assert len(batches) == len(loader)
    for batch in batches:
        ids, real = batch["input_ids"], batch["attention_mask"]
        assert len(ids) <= loader.bs and ids.shape[1] <= loader.max_len
        assert real.any(1).all() and real.equal(ids != dls.tokenizer.vocab.pad_id)
        own = real & ~batch.get("special_tokens_mask", ~real)
        for row in zip(ids, real, own, strict=True):
            yield [dls.tokenizer.decode(row[0][keep]) for keep in row[1:]]


@given(split_tables())
def test_an_epoch_has_each_event_once_in_a_window_of_its_own_sequence(case):
    table, options = case
    vocab = Vocab.from_tokens(table["token"])
    dls = SequenceDataLoaders.from_events(table, "id", "token", "time", tokenizer=vocab, **options)
    for _ in range(2):
        train, valid = (list(windows_of(dls, loader)) for loader in dls.loaders)
        assert sorted(token for _, own in train + valid for token in own) == sorted(table["token"])
        for window, _ in train + valid:
            events = [tuple(map(int, token.split(":"))) for token in window]
            assert all(second == (who, step + 1) for (who, step), second in pairwise(events))
        trained = table["token"].isin([token for window, _ in train for token in window])
        if "valid_after" in options:
            assert trained.equals(table["time"] < options["valid_after"])
        else:
            assert set(table["id"][trained]).isdisjoint(table["id"][~trained])
            assert trained.any() and not trained.all()
            assert "valid_col" not in options or trained.equals(~table["held"])


@fewer
@given(split_tables())
def test_training_does_not_depend_on_the_validation_events(case):
    table, options = case
    options |= dict(cat_cols="shop", time_features=True)
    dls = SequenceDataLoaders.from_events(table, "id", "token", "time", "amount", **options)
    held = ~table["token"].isin(dls.tokenizer.decode(dls.train_ds.fields["input_ids"]))
    assert held.any()
    table.loc[held, ["token", "amount", "shop"]] = ["secret", 1e6, "elsewhere"]
    table.loc[held, "time"] *= 100
    other = SequenceDataLoaders.from_events(table, "id", "token", "time", "amount", **options)
    assert other.tokenizer.to_json() == dls.tokenizer.to_json()
    assert_close(list(other.train), list(dls.train), rtol=0, atol=0)


@given(lengths, st.integers(2, 9), st.none() | seeds)
def test_windows_are_the_fewest_that_tile_each_sequence(sizes, max_len, seed):
    data = Sequences({}, np.array(sizes), pd.RangeIndex(len(sizes)))
    owners = [who for who, size in enumerate(sizes) for _ in range(size)]
    windows = data.windows(max_len, None if seed is None else np.random.default_rng(seed))
    covered = [(i, who) for who, start, n in np.transpose(windows) for i in range(start, start + n)]
    assert covered == list(enumerate(owners)) and windows.length.max() <= max_len
    assert len(windows.start) == sum(math.ceil(size / max_len) for size in sizes)
    around = data.windows_around(np.arange(len(owners)), max_len)
    for event, (who, start, n) in enumerate(np.transpose(around)):
        assert start <= event < start + n and who == owners[event]
        assert owners[start : start + n] == [who] * min(max_len, sizes[who])


word_pieces = cache(hub.word_pieces)


@given(
    st.lists(st.lists(st.sampled_from(hub.WORDS), min_size=1, max_size=14), min_size=2, max_size=6),
    st.integers(4, 9),
    st.integers(1, 4),
)
def test_an_epoch_of_texts_can_hide_each_word_once_and_nothing_else(texts, max_len, bs):
    table, options = pd.DataFrame({"text": map(" ".join, texts)}), dict(max_len=max_len, bs=bs)
    dls = SequenceDataLoaders.from_texts(table, tokenizer=word_pieces(), **options)
    masker, model, hidden = MaskTokensCallback(dls.tokenizer, p=1), nn.Embedding(1, 1), []
    for batch in [*dls.train, *dls.valid]:
        labels = masker.mask(batch, model, training=True)[1][0]
        assert labels.shape[1] <= max_len
        hidden += word_pieces().convert_ids_to_tokens(labels[labels != -100].tolist())
    assert Counter(hidden) == Counter(word for text in texts for word in text)


@given(lengths, st.integers(0, 20))
def test_packing_gives_each_token_one_slot_beside_its_own(sizes, spare):
    real = torch.arange(max(sizes)) < torch.tensor(sizes)[:, None]
    plan = Packing.of(real, sizes, max(sizes) + spare)
    tokens = torch.arange(1, real.numel() + 1).view(*real.shape, 1) * real[..., None]
    packed, used = plan.pack(tokens)[..., 0], plan.segment >= 0
    assert packed[used].sort().values.equal(tokens[real][:, 0])
    assert plan.unpack(plan.pack(tokens)).equal(tokens)
    owner = torch.where(used, (packed - 1) // max(sizes), -1)
    assert (plan.mask(torch.float32)[:, 0] == 0).equal(owner[:, None] == owner[..., None])


@cache
def encoder(kind):
    if kind in hub.ARCHITECTURES:
        return hub.tiny(kind, initializer_range=0.5).eval()
    window = 4 if kind == "local" else None
    return SequenceEncoder(EncoderConfig(20, width=16, n_heads=2, window=window)).eval()


@pytest.mark.parametrize("kind", ["built-in", "local", "Bert", "Roberta", "ModernBert"])
@given(st.lists(st.lists(st.integers(5, 19), min_size=1, max_size=12), min_size=2, max_size=4))
@torch.no_grad()
def test_a_packed_sequence_gets_the_outputs_that_it_gets_alone(kind, rows):
    model, ids = encoder(kind), pad_sequence(list(map(torch.tensor, rows)), True)
    packer = Packer(packable_body(model))
    packer.works = True  # Or it would check itself, and fall back on the plain run.
    with packer.packing(always=True):
        packed = model(input_ids=ids, attention_mask=ids != 0)["logits"]
    for row, found in zip(rows, packed, strict=True):
        alone = model(input_ids=torch.tensor([row]))["logits"][0]
        assert_close(found[: len(row)], alone, rtol=1e-3, atol=1e-3)


class Targets(Callback):
    def before_fit(self):
        self.seen = []

    def after_loss(self):
        if self.learn.training:
            self.seen += [label for label in self.learn.yb[0].flatten().tolist() if label != -100]


@fewer
@given(split_tables(), st.integers(1, 4))
def test_a_fit_that_hides_everything_has_each_event_as_a_target_once_an_epoch(case, accumulate):
    table, options = case
    dls = SequenceDataLoaders.from_events(table, "id", "token", "time", **options)
    learn = masked_learner(dls, p=1, accumulate=accumulate, config={"width": 8, "n_layers": 1})
    learn.fit(2, cbs=(targets := Targets()))
    assert Counter(targets.seen) == dict.fromkeys(range(3, len(dls.tokenizer)), 2)


names = st.sampled_from(["[MASK]", "[PAD]", "007", "7", "NA", "1e5"]) | st.text(min_size=1)
ROLES = dict(value_cols="amount", cat_cols="shop", static_cols="town", time_features=True)


@pytest.mark.slow
@fewer
@given(
    tables(),
    st.lists(names.filter(str.strip), min_size=1, max_size=5),
    st.sets(st.sampled_from(list(ROLES))),
    st.sampled_from(BUILT_IN),
    shares,
)
def test_loading_undoes_saving(table, tokens, roles, strategy, p):
    table["token"], options = np.resize(np.array(tokens, object), len(table)), {"max_len": 5}
    options |= {role: ROLES[role] for role in roles}
    dls = SequenceDataLoaders.from_events(table, "id", "token", "time", **options)
    learn = masked_learner(dls, p=p, strategy=strategy, config={"width": 8, "n_layers": 1})
    with TemporaryDirectory() as folder:
        loaded = load_pretrained(learn.save_pretrained(folder))
    assert_close(loaded.model.state_dict(), learn.model.state_dict(), rtol=0, atol=0)
    assert (loaded.mask_tokens.p, loaded.mask_tokens.strategy) == (p, strategy)
    assert loaded.tokenizer == learn.tokenizer
    pd.testing.assert_frame_equal(loaded.score(table), learn.score(table), check_exact=True)
