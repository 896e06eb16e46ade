"""Events of one basket have no order: not in batches, not in the encoder, and not in answers."""

import warnings
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.ensemble import ExtraTreesClassifier
from torch import nn

from mltrain.all import (
    EncoderConfig,
    LastToken,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    SequenceEncoder,
    classifier_learner,
    load_pretrained,
    masked_learner,
    simulate_shoppers,
)
from mltrain.data.baselines import baseline_scores
from mltrain.models.headed import POOLS, HeadConfig, HeadedModel
from mltrain.speed.packing import Packer

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SMALL = {"config": {"width": 16, "n_layers": 1}, "seed": 0, "precision": "fp32"}
START = pd.Timestamp("2024-03-04")  # A Monday


def invoices(n_users=10, sizes=(1, 3, 4, 11), n_items=6, seed=0):
    """A basket a day, of random items. Lines differ in time, and some are equal."""
    rng = np.random.default_rng(seed)
    size = np.concatenate([rng.permutation(sizes) for _ in range(n_users)])
    invoice = np.repeat(np.arange(len(size)), size)
    minutes = invoice % len(sizes) * 1440 + rng.integers(600, size=len(invoice))
    return pd.DataFrame(
        {
            "user": invoice // len(sizes),
            "invoice": invoice,
            "time": START + pd.to_timedelta(minutes, "min"),
            "item": rng.choice([f"item{i}" for i in range(n_items)], len(invoice)),
            "paid": rng.choice([1.0, 2.5], len(invoice)),
            "till": rng.choice(["a", "b"], len(invoice)),
        }
    )


def load(table, time="time", **options):
    if "basket_every" not in options:
        options.setdefault("basket_col", "invoice")
    return SequenceDataLoaders.from_events(table, "user", "item", time, **options)


def shuffled(table):
    return table.sample(frac=1, random_state=1)


def fitted(learn, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit(epochs, 1e-2)
    return learn


def baskets_of(times, names=None, **options):
    """The baskets of one user whose events are a, b, c, ..., as such as 'ab|c'; and the notes."""
    n = len(times if names is None else names)
    table = pd.DataFrame({"user": 1, "item": list("abcdefgh"[:n]), "time": times, "invoice": names})
    dls = load(table, None if times is None else "time", valid_pct=0, **options)
    row = dls.train_ds[0]
    tokens = pd.Series(dls.tokenizer.decode(row["input_ids"])).groupby(row["steps"].numpy())
    assert list(tokens.groups) == list(range(tokens.ngroups))
    return "|".join(tokens.agg(lambda x: "".join(sorted(x)))), " ".join(dls.notes)


# What a basket is


@pytest.mark.parametrize(
    ("times", "names", "expected", "note"),
    [
        ([1, 2, 3, 4], ["x", "w", "x", "w"], "ac|bd", ""),
        ([5, 5, 5, 1], [10, 9, 10, 11], "d|b|ac", ""),
        ([1, 1, 1, 2], ["x", None, " ", None], "a|bc|d", "no 'invoice'"),
        ([2, None, 1, None], ["x", "x", "y", "z"], "d|c|ab", "no time"),
        (None, ["y", "y", None, None, "x"], "ab|c|d|e", "no 'invoice'"),
        (None, ["y", "x", "y"], "ac|b", "first rows"),
        ([2**62 + 1, 2**62, 2**62], ["x", "y", "y"], "bc|a", ""),
    ],
)
def test_baskets_by_a_column(times, names, expected, note):
    found, notes = baskets_of(times, names)
    assert found == expected
    assert note in notes if note else not notes


def dates(*texts):
    return pd.to_datetime(list(texts), format="ISO8601")


@pytest.mark.parametrize(
    ("times", "every", "expected"),
    [
        (dates("2024-03-04 00:00", "2024-03-04 23:59", "2024-03-05 00:00"), "1D", "ab|c"),
        (dates("2024-03-03", "2024-03-04", "2024-03-10"), "1W", "a|bc"),
        (dates("2024-01-31", "2024-02-01", "2024-02-29"), "1M", "a|bc"),
        (dates("2024-01-01", "2024-03-31", "2024-04-01"), "3M", "ab|c"),
        (dates("2024-01-01 09:29", "2024-01-01 09:31"), pd.Timedelta(minutes=30), "a|b"),
        # A day of 25 hours, whose ends are on other days in UTC
        (
            dates("2024-11-03 00:10", "2024-11-03 23:50", "2024-11-04 00:10").tz_localize(
                "America/New_York"
            ),
            "1D",
            "ab|c",
        ),
        (
            ["2024-03-04T01:00+09:00", "2024-03-04T23:00+08:00", "2024-03-05T01:00+08:00"],
            "D",
            "ab|c",
        ),
        ([-1, 0, 6, 7], np.int64(7), "a|bc|d"),
        ([0.2, 0.3, 0.35], 0.1, "a|bc"),
        ([1, None, 2, 9], 5, "b|ac|d"),
    ],
)
def test_baskets_by_a_period(times, every, expected):
    assert baskets_of(times, basket_every=every)[0] == expected


def test_a_basket_may_be_a_time_or_a_whole_sequence():
    assert baskets_of([2, 1, 2], basket_col="time")[0] == "b|ac"
    assert baskets_of([2, 1, 2], basket_col="user")[0] == "abc"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"basket_every": x}, "no period") for x in ("soon", "", "0D", "0M", "7", -1, True)),
        ({"basket_every": 7}, "such as '1D'"),
        ({"basket_every": "1D", "time": "paid"}, "plain numbers"),
        ({"basket_every": "1D", "time": None}, "needs times"),
        ({"basket_every": "1D", "basket_col": "invoice"}, "Pass one"),
        ({"basket_col": "item"}, "one role"),
        ({"basket_col": "invoce"}, "'invoice'"),
    ],
)
def test_wrong_baskets_are_refused(options, cause):
    with pytest.raises(MLTrainError, match=cause):
        load(invoices(), **options)


def test_cuts_in_time_do_not_split_a_basket_silently():
    table = invoices(sizes=(6, 6))
    cut = START + pd.Timedelta("1D 5h")
    early = (table.time < cut).groupby(table.invoice)
    dls = load(table, valid_after=cut)
    assert dls.train_ds.n_events == 6 * early.all().sum() < (table.time < cut).sum()
    assert "keep a basket whole" in " ".join(dls.notes)
    n_cut = (early.any() & ~early.all()).sum()
    for options in ({}, {"basket_every": "1D"}):
        assert f"are used: {n_cut}." in " ".join(load(table, until=cut, **options).notes)
    alone = load(invoices(1, sizes=(7,) * 4))
    assert (alone.train_ds.n_events, len(alone.valid_ds.own_events())) == (21, 7)


def test_ties_get_one_warning_and_keep_the_order_of_the_file():
    table = invoices(sizes=(4, 4)).assign(time=lambda rows: rows.invoice)
    with pytest.warns(MLTrainWarning, match="75% .* basket_col .* basket_every") as said:
        dls = load(table, basket_col=None, valid_pct=0)
    assert len(said) == 1
    assert dls.tokenizer.decode(dls.train_ds.fields["input_ids"]) == table.item.tolist()
    with warnings.catch_warnings(action="error", category=MLTrainWarning):
        dls.test_dl(table)
        load(table)
        assert "steps" not in load(table, basket_col=False).one_batch()
        SequenceDataLoaders.from_events(simulate_shoppers(300), "customer_id", "token", "time")


# The order of the rows

RICH = {"value_cols": "paid", "cat_cols": "till", "time_features": True, "max_len": 8, "bs": 4}


@pytest.mark.parametrize("options", [{}, {"basket_every": "1D"}])
def test_batches_do_not_depend_on_the_order_of_rows_or_times_in_a_basket(options):
    table = invoices()
    table.loc[::9, "paid"], table.loc[::13, "item"] = np.nan, None
    other = table.assign(time=table.groupby("invoice").time.transform(lambda x: x.to_numpy()[::-1]))
    pair = [load(rows, **RICH, **options) for rows in (table, shuffled(other))]
    ours, theirs = ([*dls.train, *dls.train, *dls.valid] for dls in pair)
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)


def test_an_epoch_has_each_event_once_in_its_basket_and_in_a_new_order():
    dls = load(invoices(1, sizes=(9, 9, 9)), valid_pct=0)
    stored, epochs = dls.train_ds.fields, [next(iter(dls.train)) for _ in range(2)]
    pairs = [sorted((x["steps"] * 100 + x["input_ids"]).flatten()) for x in (stored, *epochs)]
    assert pairs[0] == pairs[1] == pairs[2]
    assert not epochs[0]["input_ids"].equal(epochs[1]["input_ids"])


def test_the_stored_order_tells_nothing_of_a_token():
    """Trees guess each place of random baskets from the others, as any model of the user's may."""
    table = invoices(1000, sizes=(4, 4), n_items=4).sort_values(["invoice", "item"])

    def accuracy(**options):
        ids = load(table, None, valid_pct=0, **options).train_ds.fields["input_ids"]
        x, y = ids.view(-1, 4)[:, [0, 2, 3]].numpy(), ids.view(-1, 4)[:, 1].numpy()
        trees = ExtraTreesClassifier(5, random_state=0).fit(x[:1000], y[:1000])
        return trees.score(x[1000:], y[1000:])

    assert accuracy(basket_col=None) > 0.5
    assert accuracy() < 0.25 + 3 * 0.014


@pytest.mark.parametrize("max_len", [2, 5, 8])
def test_a_hidden_event_is_shown_with_all_of_its_basket_that_fits(max_len):
    data = load(invoices(sizes=(1, 2, 5, 7, 8, 11))).train_ds
    basket = np.repeat(np.arange(len(data)), data.lengths) * 100 + data.fields["steps"].numpy()
    windows = data.windows_around(np.arange(data.n_events), max_len)
    for event, (start, length) in enumerate(zip(windows.start, windows.length, strict=True)):
        own = basket == basket[event]
        assert start <= event < start + length
        assert own[start : start + length].sum() == min(own.sum(), max_len)


class ByPlace(nn.Module):
    """A model of the user's own that knows nothing of baskets, and reads positions."""

    def __init__(self):
        super().__init__()
        self.table, self.mix = nn.Embedding(9, 8), nn.Conv1d(8, 8, 3, padding=1)
        self.out = nn.Linear(8, 9)

    def forward(self, ids):
        return self.out(self.mix(self.table(ids).mT).mT)


@pytest.fixture(scope="module")
def learn():
    return fitted(masked_learner(load(invoices(), **RICH), **SMALL))


@pytest.mark.parametrize("own", [False, True])
def test_answers_do_not_depend_on_the_order_of_rows(learn, own):
    learn = masked_learner(load(invoices(), max_len=8), ByPlace(), seed=0) if own else learn
    table = invoices(3, seed=1)
    blanks = table.assign(item=table.item.mask(table.index % 5 == 0))
    for answer, rows in [
        (lambda x: learn.embed(x).sort_index(), table),
        (lambda x: learn.score(x).sort_index(), table),
        (learn.predict_next, table),
        (learn.fill_mask, blanks),
    ]:
        pd.testing.assert_frame_equal(answer(shuffled(rows)), answer(rows), atol=1e-5)


def test_predict_next_is_a_blank_in_a_basket_of_its_own():
    learn = fitted(masked_learner(load(table := invoices()), **SMALL))
    past = table[table.user == 0]
    blank = past.iloc[-3:].assign(item=None, invoice=99, time=START + pd.Timedelta("9D"))
    guesses = learn.predict_next(past)
    np.testing.assert_allclose(
        guesses.prob, learn.fill_mask(pd.concat([past, blank])).prob[:5], 1e-5
    )
    assert set(guesses.position) == {4}
    one = past[past.invoice == past.invoice.mode()[0]]  # A list of tokens is one basket.
    np.testing.assert_allclose(
        learn.predict_next(one.item.tolist()).prob, learn.predict_next(one).prob, 1e-4
    )


# The built-in encoder

STEPS = torch.tensor([[3, 3, 3, 4, 5, 5, 6, 6, 6, 6, 6, 6, 7, 7], [0, 0, 1, 1, 1] + [0] * 9])
REAL = torch.arange(14) < torch.tensor([[14], [5]])
INSIDE = [[2, 0, 1, 3, 5, 4, 11, 7, 6, 10, 9, 8, 13, 12], [1, 0, 4, 2, 3, *range(5, 14)]]


def permuted(x):
    return x[torch.arange(2)[:, None], torch.tensor(INSIDE)]


def disturbed(model):
    for param in model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    return model.eval()


@pytest.mark.parametrize("settings", [{}, {"window": 10}, {"baskets": False}])
def test_the_encoder_is_equivariant_packed_or_not(settings):
    torch.manual_seed(0)
    config = EncoderConfig(9, 1, width=16, **{"baskets": True} | settings)
    model = disturbed(SequenceEncoder(config))
    ids, values = torch.randint(1, 9, (2, 14)), torch.randn(2, 14)
    plain = model(ids, REAL, values, steps=STEPS)
    with (packer := Packer(model)).packing(always=True):
        packed = model(permuted(ids), REAL, permuted(values), steps=STEPS)
    assert packer.works
    alone = model(ids[1:, :5], values=values[1:, :5], steps=STEPS[1:, :5])
    for name, part in plain.items():
        torch.testing.assert_close(packed[name][REAL], permuted(part)[REAL], atol=1e-4, rtol=1e-4)
        torch.testing.assert_close(alone[name][0], part[1, :5], atol=1e-4, rtol=1e-4)
    backwards = model(ids.flip(1)[:1], values=values.flip(1)[:1], steps=9 - STEPS.flip(1)[:1])
    assert not backwards["logits"].flip(1).allclose(plain["logits"][:1], atol=0.01)


@pytest.mark.parametrize("pool", POOLS)
def test_every_pooling_is_invariant(pool):
    torch.manual_seed(0)
    body = SequenceEncoder(EncoderConfig(9, width=16, baskets=True))
    model = disturbed(HeadedModel(body, HeadConfig(16, 2, pool), load(invoices()).tokenizer))
    ids = torch.randint(3, 9, (2, 14)) * REAL
    torch.testing.assert_close(
        model(permuted(ids), REAL, steps=STEPS), model(ids, REAL, steps=STEPS), atol=1e-4, rtol=1e-4
    )


def test_last_token_hides_the_whole_last_basket():
    chosen = LastToken()(STEPS, REAL, {"steps": STEPS})
    assert chosen.nonzero().tolist() == [[0, 12], [0, 13], [1, 2], [1, 3], [1, 4]]


def test_saving_and_fine_tuning_keep_the_baskets(learn, tmp_path):
    table = invoices().assign(odd=lambda rows: rows.user % 2)
    learn.save_pretrained(tmp_path)
    loaded = load_pretrained(tmp_path)
    pd.testing.assert_frame_equal(loaded.embed(shuffled(table)), learn.embed(table))
    dls = load(table, basket_col=None, label_col="odd", tokenizer=tmp_path)
    tuned = fitted(classifier_learner(dls, tmp_path, seed=0))
    assert "steps" in dls.one_batch()
    pd.testing.assert_frame_equal(tuned.predict(shuffled(table)).sort_index(), tuned.predict(table))


@pytest.mark.slow
def test_onnx_takes_the_steps(tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    learn = masked_learner(load(invoices()), **SMALL)
    model, ids = disturbed(learn.model), torch.randint(3, 9, (2, 14)) * REAL
    session = runtime.InferenceSession(learn.export_onnx(tmp_path / "baskets.onnx"))
    inputs = {"input_ids": permuted(ids), "attention_mask": REAL.long(), "steps": STEPS}
    (logits,) = session.run(None, {name: x.numpy() for name, x in inputs.items()})
    expected = permuted(model(ids, REAL, steps=STEPS)["logits"]).detach()
    np.testing.assert_allclose(logits[REAL], expected[REAL], atol=1e-3)


# Baselines


def test_counting_baselines_against_plain_loops():
    table = invoices(12, sizes=(1, 2, 4), n_items=5).assign(held=lambda rows: rows.user == 0)
    dls = load(table, valid_col="held", value_cols="paid")
    train, (valid,) = (
        [
            [list(basket) for _, basket in rows.groupby("invoice").item]
            for _, rows in part.groupby("user")
        ]
        for _, part in table.groupby("held")
    )
    items, counts = sorted(set(table.item)), table.item[~table.held].value_counts() + 1
    prior = (counts / counts.sum())[items]

    def around(row, b, i):
        return row[b][:i] + row[b][i + 1 :], row[b - 1] if b else [], [*row, []][b + 1]

    pairs, repeats, by_chance = Counter(), 1, 1
    for row in train:
        for b, i in ((b, i) for b, basket in enumerate(row) for i in range(len(basket))):
            parts = around(row, b, i)
            repeats += row[b][i] in parts[0]
            by_chance += sum(prior[x] for x in set(parts[0]))
            for side, other in ((side, x) for side, part in enumerate(parts) for x in part):
                pairs[side, other, row[b][i]] += 1 / len(parts[side])

    def conditional(side, other):
        found = pd.Series({item: pairs[side, other, item] for item in items})
        return (found + 100 * prior) / (found.sum() + 100)

    expected = {"neighbours": [], "own history": []}
    for b, i in ((b, i) for b, basket in enumerate(valid) for i in range(len(basket))):
        parts, near = around(valid, b, i), prior
        for side, part in enumerate(parts):
            near = near * (sum(conditional(side, x) for x in part) / prior if part else 1)
        history = Counter(x for other in valid[:b] + valid[b + 1 :] for x in other)
        own = 100 * prior + [history[item] for item in items]
        for name, odds in zip(expected, (near, own), strict=True):
            odds = odds * np.where(prior.index.isin(parts[0]), min(1, repeats / by_chance), 1)
            expected[name].append(-np.log(odds[valid[b][i]] / odds.sum()))
    scores = baseline_scores(dls.train_ds, dls.valid_ds, dls.tokenizer, np.arange(7))
    for name, surprises in expected.items():
        np.testing.assert_allclose(sorted(scores[name].token_surprise), sorted(surprises))


def test_values_that_are_scaled_by_token_are_guessed_from_the_same_token():
    row = [(1, "pulse", 60), (1, "ph", 7.0), (2, "pulse", 80), (3, "pulse", 90)]
    table = pd.DataFrame(
        [(user, *event) for user in range(3) for event in row],
        columns=["user", "time", "item", "level"],
    ).assign(held=lambda rows: rows.user == 0)
    for baskets in (False, "time"):
        options = {"value_cols": "level", "valid_col": "held", "scale_by_token": True}
        dls = load(table, basket_col=baskets, **options)
        scores = baseline_scores(dls.train_ds, dls.valid_ds, dls.tokenizer, np.arange(4))
        np.testing.assert_allclose(sorted(scores["neighbours"].error0), [0, 5, 10, 20], atol=1e-3)
        np.testing.assert_allclose(
            sorted(scores["most frequent"].error0), [0, 0, 10, 20], atol=1e-3
        )
