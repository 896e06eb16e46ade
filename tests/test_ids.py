"""Ids in several columns, windows of logs, and the types and spellings of names."""

from datetime import date

import numpy as np
import pandas as pd
import pytest
import torch

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
    masked_learner,
)
from mltrain.read.names import in_own_type

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
from_events = SequenceDataLoaders.from_events
SMALL = dict(seed=0, precision="fp32", config={"width": 16, "n_layers": 1})
N = np.arange(120)
LOG = pd.DataFrame(
    {
        "host": N % 3 + 9,
        "disk": np.where(N % 2, "a", "b"),
        "event": [f"e{n % 7}" for n in N],
        "at": pd.Timestamp("2024-03-10 09:02") + pd.to_timedelta(N * 20, "s"),
        "alarm": N % 50 == 7,
    }
).sample(frac=1, random_state=0)


def by_id(dls):
    parts = dls.train_ds, dls.valid_ds
    return {x: dls.tokenizer.decode(p[i]["input_ids"]) for p in parts for i, x in enumerate(p.ids)}


def grouped(*keys):
    return LOG.sort_values("at").groupby(list(keys))["event"].agg(list).to_dict()


def test_answers_for_an_id_in_several_columns_merge_on_them():
    LOG.to_csv("log.csv", index=False)
    dls = from_events("log.csv", ["host", "disk"], "event", "at", keep_types=True)
    assert by_id(dls) == grouped("host", "disk")
    masked_learner(dls, **SMALL).save_pretrained("saved")
    learn, theirs = load_pretrained("saved"), LOG[["host", "disk"]].drop_duplicates()
    for ask, n_rows in ((learn.embed, 6), (learn.predict_next, 30), (learn.score, 120)):
        assert len(ask("log.csv").reset_index().merge(theirs, on=["host", "disk"])) == n_rows
    with pytest.raises(MLTrainError, match="no column 'disk'"):
        learn.embed(LOG.drop(columns="disk"))


def test_parts_of_an_id_do_not_run_together():
    table = pd.DataFrame({"a": ["x, y", "x", "x", None], "b": ["z", "y, z", None, "z"], "t": 1})
    with pytest.warns(MLTrainWarning, match="2 of 4 events that have no id"):
        assert len(from_events(table, ["a", "b"], "t", valid_pct=0).train_ds) == 2


@pytest.mark.parametrize("form", ["column", "table", "series", "dict"])
def test_labels_for_an_id_in_several_columns(form):
    table = LOG.assign(bad=(LOG["host"] == 9) & (LOG["disk"] == "a"))
    labels = table.groupby(["host", "disk"])["bad"].first()
    given = dict(table=labels.reset_index(), series=labels.swaplevel(), dict=labels.to_dict())
    options = {"label_col": "bad"} if form == "column" else {"labels": given[form]}
    dls = from_events(table, ["host", "disk"], "event", "at", until="2024-03-10 09:30", **options)
    assert dls.train_ds.labels.tolist() == labels[dls.train_ds.ids].tolist()
    if form == "column":
        asked = classifier_learner(dls, **SMALL).predict(table).index
        assert asked.equals(pd.MultiIndex.from_frame(table[["host", "disk"]].drop_duplicates()))


def test_columns_named_by_numbers():
    table = LOG.assign(alarm=LOG["host"] == 9).set_axis(range(5), axis=1)
    dls = from_events(table, np.int64(0), 2, 3, label_col=4, cat_cols=1)
    assert by_id(dls) == grouped("host")
    classifier_learner(dls, **SMALL).save_pretrained("saved")
    found = load_pretrained("saved").predict(table)
    assert found.index.name == 0 and sorted(found.index) == [9, 10, 11]


RANK = LOG["at"].rank().astype(int) - 1
WINDOWS = [
    (None, 25, [RANK // 25]),
    (None, "5min", [LOG["at"].dt.floor("5min")]),
    ("host", 7, ["host", RANK // 3 // 7]),
    (["host", "disk"], pd.Timedelta("10min"), ["host", "disk", LOG["at"].dt.floor("10min")]),
]


@pytest.mark.parametrize(("ids", "window", "keys"), WINDOWS)
def test_a_log_in_windows(ids, window, keys):
    dls = from_events(LOG, ids, "event", "at", window=window, time_features=True, valid_pct=0.3)
    assert by_id(dls) == grouped(*keys)
    assert not dls.train_ds.fields["context"][dls.train_ds.starts, :3].any()  # No gap
    if ids == "host":
        assert {x for x, _ in dls.train_ds.ids}.isdisjoint(x for x, _ in dls.valid_ds.ids)
    masked_learner(dls, **SMALL).save_pretrained("saved")
    found = load_pretrained("saved").embed(LOG).index
    assert found.tolist() == list(grouped(*keys)) and found.names[-1] == "window"


def test_a_window_is_labelled_by_any_of_its_events():
    dls = from_events(
        LOG, None, "event", "at", label_col="alarm", window=20, valid_after="2024-03-10 09:30"
    )
    assert dls.train_ds.labels.tolist() == [1, 0, 1, 0] and dls.valid_ds.labels.tolist() == [0, 1]


def test_windows_of_unix_times_and_of_baskets():
    seconds = (LOG["at"] - pd.Timestamp(0)) // pd.Timedelta("1s")
    dls = from_events(LOG.assign(at=seconds), None, "event", "at", window="5min")
    assert by_id(dls) == grouped(seconds // 300 * 300)
    data = from_events(
        LOG, None, "event", "at", window=4, basket_every="1min", valid_pct=0
    ).train_ds
    assert data.fields["steps"].tolist() == (N // 3 % 4).tolist() and set(data.lengths) == {12}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "window=100"),
        ({"window": 1}, "2 or more"),
        ({"window": "100"}, "length of time"),
        ({"window": "-5min"}, "length of time"),
        ({"window": "5min"}, "needs times"),
        ({"window": "5min", "time_col": "host"}, "plain numbers"),
    ],
)
def test_bad_windows_are_refused(options, message):
    with pytest.raises(MLTrainError, match=message):
        from_events(LOG, None, "event", **options)


@pytest.mark.parametrize(
    "cells",
    [
        pd.Series([-5, 2**62 + 1]),
        pd.Series([5, 7], dtype="uint8"),
        pd.Series([5, 7], dtype="Int32"),
        pd.Series([5, 7], dtype="int64[pyarrow]"),
        pd.Series([250, 401.9]),
        pd.Series([250, 401.9], dtype="float32"),
        pd.Series([True, False]),
        pd.Series(["007", "12"]),
        pd.Series(["7", "12"]),
        pd.Series(pd.to_datetime(["2024-01-01 00:00", "2024-01-02 10:00"], utc=True)),
        pd.Series([date(2024, 1, 1), date(2024, 1, 2)]),
    ],
    ids=lambda cells: str(cells.dtype),
)
def test_names_come_back_in_the_type_of_their_frame(cells):
    dls = from_events(
        pd.DataFrame({"id": cells, "t": cells}), "id", "t", keep_types=True, valid_pct=0
    )
    tokens = in_own_type(dls.tokenizer.decode([3, 4]), "token", dls.tokenizer.spelling)
    for found in (tokens, dls.train_ds.ids):
        assert found.dtype == cells.dtype and set(found) == set(cells)


@pytest.mark.parametrize(
    ("cells", "want"),
    [
        (["12", "-3"], [12, -3]),
        (["12.0", "3.0"], [12, 3]),
        (["250.0", "401.9"], [250.0, 401.9]),
        (["TRUE", "FALSE"], [True, False]),
        (["12", "007"], ["12", "007"]),
        (["1.10", "1.2"], ["1.10", "1.2"]),
        (["1" * 25, "1"], ["1" * 25, "1"]),
    ],
)
def test_names_in_a_file_come_back_as_what_they_spell(cells, want):
    pd.DataFrame({"id": cells, "t": cells}).to_csv("a.csv", index=False)
    dls = from_events("a.csv", "id", "t", keep_types=True, valid_pct=0)
    tokens = in_own_type(dls.tokenizer.decode([3, 4]), "token", dls.tokenizer.spelling)
    for found in (tokens, dls.train_ds.ids, dls.test_dl("a.csv").dataset.ids):
        assert set(map(repr, found.tolist())) == set(map(repr, want))
    assert from_events("a.csv", "id", "t", valid_pct=0).train_ds.ids.inferred_type == "string"


def test_a_file_of_new_ids_keeps_the_type_of_training():
    pd.DataFrame({"id": ["007", "12"], "t": "a"}).to_csv("old.csv", index=False)
    pd.DataFrame({"id": ["12"], "t": "a"}).to_csv("new.csv", index=False)
    dls = from_events("old.csv", "id", "t", keep_types=True, valid_pct=0)
    assert dls.test_dl("new.csv").dataset.ids.tolist() == ["12"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ([250, 401.9], ["250.0", "401.9"]),
        (["250.0", "x"], ["250.00", "x"]),
        (np.array([250, 401.9], "float32"), [250, 401.9]),
        ([10**16, 5], ["1e+16", "5.0"]),
        ([True, False], ["TRUE", "false"]),
        (pd.to_datetime(["2024-01-01", "2024-01-02"]), ["2024-01-01", "2024-01-02"]),
        (["007", "012"], [7, 12]),
        ([2.5, 3.25], ["2.50", "3.25"]),
    ],
)
def test_a_name_is_known_in_another_spelling(old, new):
    old, new = (pd.DataFrame({"id": 1, "t": cells, "c": cells}) for cells in (old, new))
    dls = from_events(old, "id", "t", cat_cols="c", valid_pct=0)
    torch.testing.assert_close(dls.test_dl(new).dataset.fields, dls.train_ds.fields)


def test_texts_that_differ_in_zeros_stay_apart():
    dls = from_events(pd.DataFrame({"id": 1, "t": ["1.1", "7"]}), "id", "t", valid_pct=0)
    new = dls.test_dl(pd.DataFrame({"id": 1, "t": ["1.10", "007"]})).dataset
    assert dls.tokenizer.decode(new[0]["input_ids"]) == ["[UNK]"] * 2


def test_labels_find_their_ids_in_another_spelling():
    table = pd.DataFrame({"id": ["1.0", "2.0", "2.5"], "t": "a"})
    dls = from_events(table, "id", "t", labels={1: "x", 2: "y", 2.5: "x"}, valid_pct=0)
    assert dls.train_ds.labels.tolist() == [0, 1, 0]
