"""Nothing after `until` reaches a tokenizer, a batch or an answer."""

import numpy as np
import pandas as pd
import pytest
import torch

from mltrain.all import MLTrainError, SequenceDataLoaders, classifier_learner, masked_learner

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
CUT = "2024-05-06"
SMALL = dict(seed=0, precision="fp32", config={"width": 16, "n_layers": 1})


def past():
    "Visits of 24 patients in the five days before CUT, with some blank cells."
    rng, who = np.random.default_rng(0), np.repeat(np.arange(24), 6)
    minutes = pd.to_timedelta(rng.integers(5 * 1440, size=len(who)), "min")
    table = pd.DataFrame(
        {
            "who": who,
            "code": rng.integers(100, 106, len(who)).astype(float),
            "when": pd.Timestamp("2024-05-01") + minutes,
            "dose": rng.integers(1, 90, len(who)) / 4,
            "ward": rng.choice(["a", "b"], len(who)),
            "plan": np.where(who < 8, "basic", None),
            "age": who + 20.5,
            "visit": np.arange(len(who)) // 2,
            "held": who % 6 == 0,
            "ill": who % 2 == 0,
        }
    )
    table.loc[[3, 40], "dose"] = None
    return table.sample(frac=1, random_state=0, ignore_index=True)


def with_future(table, seed):
    "`table` with rows of every wrong kind, from CUT on or with no time, among its own."
    rng = np.random.default_rng(seed)
    n = rng.integers(1, 400)
    later = table.sample(n, replace=True, random_state=seed, ignore_index=True)
    later["when"] = pd.Timestamp(CUT) + pd.to_timedelta(rng.integers(40, size=n), "D")
    junk = {
        "who": ["new", "007", -1],
        "code": [401.9, "free text", None],
        "when": [pd.NaT],
        "dose": [1e9, "1.234,5", "refused"],
        "ward": ["c", None],
        "plan": ["gold", "closed"],
        "age": [99, "unknown"],
        "visit": ["x", 0],
        "held": [True, "maybe"],
    }
    for name, cells in junk.items():
        picks = pd.Series(cells, dtype=later[name].dtype if name == "when" else object)
        picks = picks.sample(n, replace=True, random_state=rng, ignore_index=True)
        own = later[name] if name == "when" else later[name].astype(object)
        later[name] = own.mask(rng.random(n) < 0.3, picks)
    places = np.r_[np.arange(len(table)), rng.uniform(-5, len(table) + 5, n)]
    return pd.concat([table, later], ignore_index=True).iloc[np.argsort(places)]


def load(src, **options):
    roles = dict(cat_cols="ward", static_cols=["plan", "age"], time_features=True, until=CUT)
    return SequenceDataLoaders.from_events(src, "who", "code", "when", "dose", **roles | options)


def assert_same_rows(got, want):
    torch.testing.assert_close(
        (got.fields, got.timing, got.labels),
        (want.fields, want.timing, want.labels),
        equal_nan=True,
        rtol=0,
        atol=0,
    )
    assert got.ids.tolist() == want.ids.tolist() and list(got.lengths) == list(want.lengths)


@pytest.mark.parametrize(
    ("seed", "options"),
    list(
        enumerate(
            [
                {},
                {"valid_col": "held"},
                {"valid_after": "2024-05-04"},
                {"label_col": "ill", "valid_pct": 0.3},
                {"basket_col": "visit", "scale_by_token": True},
                {"basket_every": "1D", "keep_types": True},
                {"window": 4},
                {"window": "2D", "min_freq": 20},
            ]
        )
    ),
)
def test_rows_after_the_cut_change_no_tokenizer_and_no_batch(seed, options):
    form = "frame" if seed % 3 == 1 else "file"

    def given(table):
        if form == "frame":
            return table
        table.to_csv("a.csv", index=False)
        return "a.csv"

    want, got = (load(given(x), **options) for x in (past(), with_future(past(), seed)))
    saved = [dls.tokenizer.to_json() for dls in (got, want)]
    for entry in saved if form == "frame" else ():  # Its types are the frame's own.
        entry["spelling"] = {k: x for k, x in entry["spelling"].items() if "type" not in k}
    assert saved[0] == saved[1] and got.vocab == want.vocab
    assert_same_rows(got.train_ds, want.train_ds)
    assert_same_rows(got.valid_ds, want.valid_ds)
    tables = with_future(past(), seed + 100), past()
    got, want = (want.test_dl(given(x), until="2024-05-04 12:00").dataset for x in tables)
    got.ids, want.ids = got.ids.map(str), want.ids.map(str)
    if "window" in options:
        got.ids = want.ids
    assert_same_rows(got, want)


def test_rows_after_the_cut_change_no_answer():
    table, changed = past(), with_future(past(), 0)
    learn = masked_learner(load(table), **SMALL)
    for ask in (learn.embed, learn.predict_next, learn.score):
        got, want = (x.select_dtypes(float) for x in (ask(changed, until=CUT), ask(table)))
        np.testing.assert_array_equal(got.dropna(how="all"), want.dropna(how="all"))
    learn = classifier_learner(load(table, label_col="ill"), **SMALL)
    got, want = learn.predict(changed), learn.predict(table)
    assert got.index.tolist() == changed["who"].unique().tolist()
    np.testing.assert_allclose(got["prob_True"][want.index], want["prob_True"], atol=1e-6)
    assert got.drop(want.index)["prob_True"].isna().all()


def test_only_a_classifier_cuts_new_data_by_itself():
    table = past()
    early = table[table["when"] < "2024-05-03"]
    dls = load(table, until="2024-05-03")
    assert dls.test_dl(table).dataset.n_events == len(early)
    assert dls.test_dl(table, until=CUT).dataset.n_events == len(table)
    assert masked_learner(dls, **SMALL).score(table)["surprise"].notna().all()
    with pytest.raises(MLTrainError, match="pass until="):
        dls.test_dl(table.drop(early.index))
    with pytest.raises(MLTrainError, match="until needs a table"):
        dls.test_dl([100, 101], until=CUT)


def test_a_label_may_be_known_only_later():
    table = past().assign(ill=None)
    outcomes = pd.DataFrame({"who": range(24), "when": pd.Timestamp("2024-09-01")})
    outcomes["ill"] = outcomes["who"] % 2 == 0
    strangers = pd.DataFrame({"who": 99, "when": pd.Timestamp("2024-09-01"), "ill": ["a", "b"]})
    table = pd.concat([table, outcomes, strangers])
    dls = load(table, label_col="ill")
    assert dls.vocab == [False, True]
    for data in (dls.train_ds, dls.test_dl(table, with_labels=True, until="2024-05-03").dataset):
        assert data.labels.tolist() == [who % 2 == 0 for who in data.ids]


@pytest.mark.parametrize(
    ("later", "cell"), [("2024-05-09 10:00+09:00", "1,5"), ("2024-05-09 10:00-08:00", "1.5")]
)
def test_later_rows_settle_neither_the_zone_nor_the_decimal_mark(later, cell):
    times = ["2024-05-05 10:00+02:00", "2024-05-05 23:30+02:00", "2024-05-06 00:30+02:00"]
    table = pd.DataFrame({"when": [*times, *[later] * 9], "dose": ["1,234"] * 3 + [cell] * 9})
    arguments = table.assign(who=1), "who", None, "when", "dose"
    with pytest.raises(MLTrainError, match="decimal="):
        SequenceDataLoaders.from_events(*arguments, until=CUT, valid_pct=0)
    dls = SequenceDataLoaders.from_events(*arguments, until=CUT, valid_pct=0, decimal=",")
    assert dls.train_ds.n_events == 2 and dls.tokenizer.spelling["zone"] == "UTC+02:00"


@pytest.mark.parametrize(
    ("zone", "start", "until", "n_before"),
    [
        ("America/Sao_Paulo", "2018-11-03 22:00", "2018-11-04", 4),  # No midnight
        ("Europe/Oslo", "2024-03-31 00:00", "2024-03-31 02:30", 4),  # Skipped
        ("Europe/Oslo", "2024-10-27 00:00", "2024-10-27 02:30", 5),  # Twice
        ("Europe/Dublin", "2024-10-27 00:00", "2024-10-27 01:30", 3),  # Its winter is the odd one
        ("Asia/Tokyo", "2024-10-27 08:00", "2024-10-27 00:00Z", 2),
    ],
)
def test_a_cut_at_an_hour_that_the_clock_skips_or_repeats(zone, start, until, n_before):
    times = pd.date_range(pd.Timestamp(start, tz=zone), periods=12, freq="30min")
    table = pd.DataFrame({"who": 1, "what": "a", "when": times})
    for options in ({"until": until, "valid_pct": 0}, {"valid_after": until}):
        dls = SequenceDataLoaders.from_events(table, "who", "what", "when", **options)
        assert dls.train_ds.n_events == n_before


def test_a_later_date_that_overrules_dayfirst_is_told():
    table = pd.DataFrame({"who": 1, "what": "a", "when": ["03/04/2024", "12/25/2024"]})
    options = dict(until=CUT, dayfirst=True, valid_pct=0)
    dls = SequenceDataLoaders.from_events(table, "who", "what", "when", **options)
    assert "fit only dayfirst=False" in " ".join(dls.notes)


@pytest.mark.parametrize(("until", "n_events"), [("23:30", 2), ("00:30", 3)])
def test_a_cut_says_once_that_the_times_were_taken_past_midnight(until, n_events):
    table = pd.DataFrame({"who": 1, "what": "a", "when": ["22:00", "23:00", "00:00", "01:00"]})
    dls = SequenceDataLoaders.from_events(table, "who", "what", "when", until=until, valid_pct=0)
    assert dls.train_ds.n_events == n_events
    assert " ".join(dls.notes).count("past midnight") == 1
