"""What the loaders say they understood, and what they doubt."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import DataLoader

from mltrain.all import DataLoaders, SequenceDataLoaders, Vocab, load_pretrained, masked_learner
from mltrain.data.doubts import Doubt

TINY = dict(config={"width": 16, "n_layers": 1}, precision="fp32")


def doubts(make, *args, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return " ".join(x for x in make(*args, **options).notes if isinstance(x, Doubt))


def purchases(n_people, n_goods, n_visits=4, n_lines=3):
    """The names of the columns say nothing: who `a` bought which `b`, at `c`, for `d`."""
    rng, n = np.random.default_rng(0), n_people * n_visits
    seconds = np.sort(rng.integers(10**7, size=(n_people, n_visits))).repeat(n_lines)
    goods = rng.integers(n_goods, size=n * n_lines)
    return pd.DataFrame(
        {
            "a": np.arange(n_people).repeat(n_visits * n_lines),
            "b": goods,
            "c": pd.Timestamp("2025-01-01") + pd.to_timedelta(seconds, "s"),
            "d": rng.uniform(1, 30, n_goods).round(2)[goods],
        }
    )


@pytest.mark.parametrize(
    ("n_people", "n_goods", "names", "reason"),
    [
        (200, 8, "a b", "only 8 ids"),
        (200, 200, "a b", "at one time"),
        (10, 10, "CustomerID StockCode", "names"),
        (10, 10, "case:concept:name activity", "names"),
    ],
)
def test_swapped_id_and_token(n_people, n_goods, names, reason):
    who, what = names.split()
    table = purchases(n_people, n_goods).rename(columns={"a": who, "b": what})
    assert doubts(SequenceDataLoaders.from_events, table, who, what, "c") == ""
    assert reason in doubts(SequenceDataLoaders.from_events, table, what, who, "c")


def test_a_few_long_sequences_are_not_doubted():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"a": np.arange(4000) % 4, "b": rng.zipf(1.3, 4000)})
    assert doubts(SequenceDataLoaders.from_events, table, "a", "b") == ""
    table = pd.DataFrame({"machine": table["a"], "b": rng.integers(300, size=4000)})
    assert doubts(SequenceDataLoaders.from_events, table, "machine", "b") == ""


@pytest.mark.parametrize(
    ("names", "shuffled", "reason"),
    [
        ({"d": "UnitPrice"}, True, "named like one"),
        ({"c": "order_date"}, True, "'order_date' is not used"),
        ({}, False, "rise and fall"),
        ({}, True, "as with a price"),
    ],
)
def test_an_amount_as_the_time(names, shuffled, reason):
    table = purchases(30, 10).rename(columns=names)
    table = table.sample(frac=1, random_state=0) if shuffled else table
    assert reason in doubts(SequenceDataLoaders.from_events, table, "a", "b", names.get("d", "d"))


@pytest.mark.parametrize("start", [0, 1.7e9])
@pytest.mark.parametrize("shuffled", [False, True])
def test_seconds_with_fractions_are_times(start, shuffled):
    table = purchases(30, 10)
    table["c"] = start + np.random.default_rng(0).exponential(5, len(table)).cumsum().round(2)
    table = table.sample(frac=1, random_state=0) if shuffled else table
    assert doubts(SequenceDataLoaders.from_events, table, "a", "b", "c") == ""


def kmers(k, stride, join=""):
    letters = np.random.default_rng(0).choice(list("ACGT"), (80, 60))
    return [[join.join(row[i : i + k]) for i in range(0, 61 - k, stride)] for row in letters]


def numbered(rows):
    return 2 + np.unique(rows, return_inverse=True)[1].reshape(len(rows), -1)


@pytest.mark.parametrize(("k", "stride", "join"), [(3, 1, ""), (3, 2, ""), (6, 1, ""), (2, 1, " ")])
def test_overlapping_tokens(k, stride, join):
    assert "overlap" in doubts(SequenceDataLoaders.from_tensors, kmers(k, stride, join))
    assert doubts(SequenceDataLoaders.from_tensors, kmers(k, k, join)) == ""


def test_overlap_in_texts_and_in_bare_ids():
    texts = [" ".join(row) for row in kmers(3, 1)]
    assert "overlap" in doubts(SequenceDataLoaders.from_texts, texts)
    assert "overlap" in doubts(SequenceDataLoaders.from_tensors, numbered(kmers(3, 1)))
    assert doubts(SequenceDataLoaders.from_tensors, numbered(kmers(3, 3))) == ""
    counting = (np.arange(80)[:, None] + np.arange(30)) % 20
    assert doubts(SequenceDataLoaders.from_tensors, counting) == ""


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
def test_check_reports_doubts_also_of_a_torch_loader():
    def doubted(dls, **options):
        report = masked_learner(dls, **TINY, **options).check()
        return "doubt" in [finding.kind for finding in report.findings]

    assert doubted(SequenceDataLoaders.from_events(purchases(200, 8), "b", "a", "c"))
    assert not doubted(SequenceDataLoaders.from_events(purchases(200, 8), "a", "b", "c"))
    for stride in (1, 3):
        ids = torch.tensor(numbered(kmers(3, stride)))
        dls = DataLoaders(DataLoader(ids[:70], 8), DataLoader(ids[70:], 8))
        assert doubted(dls, vocab=Vocab(66, 0, 1)) == (stride == 1)


def test_printing_names_each_role_with_counts_and_an_example():
    table = pd.DataFrame(
        {
            "who": ["ann"] * 3 + ["bo"] * 3,
            "what": ["tea", "jam", "tea"] * 2,
            "day": [1, 2, 3] * 2,
            "paid": [2.0, 5.0, 2.0] * 2,
            "shop": ["web", "web", "town"] * 2,
            "held": [False] * 3 + [True] * 3,
        }
    )
    dls = SequenceDataLoaders.from_events(
        table, "who", "what", "day", "paid", cat_cols="shop", valid_col="held"
    )
    assert [" ".join(line.split()) for line in repr(dls).splitlines()[1:]] == [
        "id_col 'who' 1 sequences of median length 3 (3 to 3)",
        "token_col 'what' 2 different",
        "time_col 'day' numbers from 1 to 3",
        "value_cols 'paid' median about 2 (2 to 5), scaled by column",
        "cat_cols 'shop' 2 different",
        "example ann: tea (2), jam (5), tea (2)",
    ]


def test_a_label_that_is_also_an_input():
    table, load = purchases(20, 8).assign(e=lambda x: x["a"] % 2), SequenceDataLoaders.from_events
    assert "shown the answer" in doubts(load, table, "a", "b", label_col="e", static_cols="e")
    assert not doubts(load, table, "a", "b", label_col="e")


def test_loaders_with_no_data_are_printed():
    dls = SequenceDataLoaders.from_events(purchases(20, 8), "a", "b", "c", "d", basket_col="c")
    masked_learner(dls, config={"width": 8, "n_layers": 1}).save_pretrained("model")
    assert "value_cols   'd'" in repr(load_pretrained("model").dls)
    assert "range(0, 4)" in repr(SequenceDataLoaders(DataLoader(range(4)), DataLoader(range(4))))


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
def test_labels_of_windows():
    n, load = np.arange(32), SequenceDataLoaders.from_events
    table = pd.DataFrame({"a": n // 8, "b": n % 3, "c": n % 8, "e": n // 8 % 2})
    roles, options = ("a", "b", "c", (), "e"), dict(window=2, valid_pct=0)
    assert "knowing them again" in doubts(load, table, *roles, window=2, valid_after=4)
    later = table.assign(e=table["e"].where(table["c"] > 5))
    assert load(later, *roles, until=4, **options).train_ds.labels.tolist() == [0, 0, 1, 1] * 2
    flagged = load(table.assign(e=np.where(n == 3, "yes", "no")), *roles, **options)
    assert flagged.train_ds.labels.nonzero().tolist() == [[1]]
