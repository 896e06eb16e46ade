"""`mltrain predict` and the pandas function, against one call of the predictor on the whole."""

import csv
import os
import re
import signal
import subprocess
import sys
import warnings
from functools import cache
from inspect import getfullargspec
from pathlib import Path

import cloudpickle
import numpy as np
import pandas as pd
import pytest
from helpers import lively
from saved_forms import EVENTS, SAVED, TEXTS

from mltrain.all import (
    MLTrainError,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    next_event_learner,
    simulate_shoppers,
)
from mltrain.cli import _is_predict, main
from mltrain.inference import Predictor, load_predictor, pandas_function, predict_file

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
NEXT, OUTCOME = SAVED / "models-v2/next", SAVED / "models-v2/outcome"
TAGGER = SAVED / "models-v2/event-tagger"
ROLES = ["customer_id", "token", "time", "amount"]
SHOP = simulate_shoppers(24)[ROLES].groupby("customer_id").head(10)
SHOP = SHOP.sample(frac=1, random_state=0).reset_index(drop=True)  # In no order at all
MIDDLE = str(SHOP["time"].median().normalize().date())
SOON = str(SHOP.groupby("customer_id")["time"].min().quantile(0.8))  # Some ids begin later.


@cache
def model(kind, **options):
    """Untrained, with answers that depend on every input."""
    roles = [None if kind == "log" else "customer_id", *ROLES[1:]]
    options |= dict(target=Outcome("7D")) if kind == "outcome" else dict(time_features=True)
    events = SHOP.assign(half=SHOP.index % 2)
    roles[0] = ["customer_id", "half"] if kind == "pairs" else roles[0]
    dls = SequenceDataLoaders.from_events(events, *roles, valid_pct=0.3, **options)
    learn = (classifier_learner if kind == "outcome" else next_event_learner)(dls, seed=0)
    lively(learn.model)
    return learn.predictor


def flat(table):
    named = [name for name in table.index.names if name is not None]
    return pd.DataFrame(table).reset_index(drop=not named).rename(columns=str)


def assert_same(found, expected):
    """Every column of `expected` is in `found`, with the same cells in the same order."""
    found = found.rename(columns=lambda name: name.removeprefix("vector_"))
    expected = flat(expected)
    assert len(found) == len(expected) > 0
    for name, column in expected.items():
        if column.dtype.kind == "f":
            np.testing.assert_allclose(found[name].astype(float), column, rtol=1e-3, atol=2e-5)
        elif column.dtype.kind != "m":
            cells = [
                [x if x is not pd.NA and x == x else None for x in c] for c in (found[name], column)
            ]
            assert cells[0] == cells[1], name


def written(predictor, src, answer=None, part_rows=120, **options):
    n_rows = predict_file(
        predictor, src, "out.parquet", answer, part_rows=part_rows, progress=False, **options
    )
    found = pd.read_parquet("out.parquet")
    assert len(found) == n_rows
    assert not list(Path().glob(".*"))
    return found


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "settings", "answer", "method", "options"),
    [
        ("next", {}, None, "recommend", dict(k=3, exclude_seen=True, until=MIDDLE)),
        ("next", {}, "prediction", "predict_next", dict(k=2)),
        ("next", {}, "surprises", "score", {}),
        ("pairs", dict(basket_every="1D"), "vectors", "embed", {}),
        ("next", dict(window="14D"), "anomalies", "anomalies", dict(rate=0.3)),
        ("log", dict(window=20), "vectors", "embed", {}),
        ("outcome", {}, None, "predict", {}),
        ("outcome", {}, None, "predict", dict(until=SOON)),
    ],
)
def test_the_answers_are_those_of_one_call(kind, settings, answer, method, options):
    table = SHOP.assign(half=SHOP.index % 2, customer_id=SHOP["customer_id"].mask(SHOP.index == 9))
    table.to_csv("a.csv", index=False)
    expected = getattr(predictor := model(kind, **settings), method)("a.csv", **options)
    assert expected.select_dtypes("floating").iloc[:, -1].nunique() > 3
    assert_same(written(predictor, "a.csv", answer, **options), expected)


def with_cell(column, cell):
    return column.where(column.index != 200, cell)


# In each, one row settles how all the others are read.
EARLY = SHOP["time"].dt.strftime("0%w/0%w/2024 %H:%M").str.replace("00/00", "02/09")
TURNING = {
    "one id with zeros": dict(customer_id=with_cell(SHOP["customer_id"].astype(str), "007")),
    "one id with no .0": dict(customer_id=with_cell(SHOP["customer_id"].astype(str) + ".0", "99")),
    "one day over 12": dict(time=with_cell(EARLY, "25/03/2024 10:00")),
    "one month first": dict(time=with_cell(EARLY, "03/25/2024 10:00")),
    "one decimal comma": dict(
        amount=with_cell((1000 + SHOP.index.to_series()).map("{:,}".format), "2,5")
    ),
    "one time of day": dict(time=with_cell(SHOP["time"].dt.normalize(), SHOP["time"][200])),
    "whole weeks": dict(time=SHOP["time"].dt.to_period("W").dt.start_time),
    "no year": dict(time=SHOP["time"].dt.strftime("%b %d %H:%M:%S")),
    "summer time": dict(
        time=SHOP["time"].astype(str) + np.where(SHOP.index % 3, "+01:00", "+02:00")
    ),
}


@pytest.mark.parametrize("name", TURNING)
def test_what_only_the_whole_table_shows_holds_for_every_part(name):
    SHOP.assign(**TURNING[name]).to_csv("a.csv", index=False)
    if "id" in name.split():
        assert_same(written(model("next"), "a.csv", k=1), model("next").recommend("a.csv", k=1))
    else:
        assert_same(written(model("outcome"), "a.csv"), model("outcome").predict("a.csv"))


def test_a_partitioned_folder_of_lists():
    lists = SHOP.sort_values("time").groupby("customer_id", as_index=False).agg(list)
    lists.assign(shop=lists.index % 3).to_parquet("all", partition_cols=["shop"])
    assert_same(
        written(model("next"), "all", "surprises", part_rows=10), model("next").score("all")
    )


def test_notices_are_given_once_with_the_counts_of_the_whole():
    odd = SHOP.assign(token=SHOP["token"].mask(SHOP.index % 7 == 0, "new" + SHOP.index.astype(str)))
    odd = odd.assign(amount=odd["amount"].mask(odd.index % 9 == 0), colour="red")
    odd.to_csv("a.csv", index=False)
    predictor = model("outcome")
    with warnings.catch_warnings(record=True, action="always") as caught:
        written(predictor, "a.csv", until=MIDDLE)
    (said,), early = (
        [str(x.message) for x in caught if x.filename == "mltrain"],
        odd[odd["time"] < MIDDLE],
    )
    assert f"Left out {len(odd) - len(early)} events that are not before" in said
    unknown = ~early["token"].isin(predictor.tokenizer.vocab.tokens)
    assert re.findall(r"unknown: (\d+)", said) == [str(unknown.sum())]
    assert re.findall(r"(\d+) in 'amount'", said) == [str(early["amount"].isna().sum())]
    assert said.count("not used: ['colour']") == 1


@pytest.mark.parametrize("column", ["amount", "time"])
def test_a_bad_cell_is_named_by_its_row_in_the_file_and_the_old_answers_stay(column):
    SHOP.assign(**{column: with_cell(SHOP[column].astype(str), "soon")}).to_csv(
        "a.csv", index=False
    )
    Path("out.parquet").write_text("last night's")
    with pytest.raises(MLTrainError, match="data row 201 has 'soon'"):
        written(model("next"), "a.csv")
    assert Path("out.parquet").read_text() == "last night's" and len(os.listdir()) == 2


def test_no_call_gets_much_more_than_a_part(monkeypatch):
    sizes, embed = [], Predictor.embed
    monkeypatch.setattr(Predictor, "embed", lambda p, x: sizes.append(len(x)) or embed(p, x))
    many = SHOP.sample(3000, replace=True, random_state=0).assign(customer_id=np.arange(3000) % 300)
    many.to_parquet("a.parquet")
    assert len(written(model("next"), "a.parquet", "vectors", part_rows=1000)) == 300
    assert max(sizes) < 1050


def test_a_label_for_each_event_stands_beside_its_row():
    table = SHOP.assign(label="mine", line=SHOP.index + 1000)
    table.to_parquet("a.parquet")
    found = written(TAGGER, "a.parquet")
    assert_same(found, load_predictor(TAGGER).predict(table))
    assert_same(found, table.rename(columns={"label": "label_"}))
    kept = written(TAGGER, "a.parquet", keep="line", until=MIDDLE)
    assert kept["line"].tolist() == table["line"][table["time"] < MIDDLE].tolist()
    assert "token" not in kept


@pytest.mark.parametrize(
    ("form", "method"),
    [
        ("classifiers-v1/hf", "predict"),
        ("models-v1/words", "embed"),
        ("models-v1/tagger", "predict"),
        ("models-v1/qa", "predict"),
        ("seq2seq-v1/model", "predict"),
    ],
)
def test_texts_in_parts_of_which_one_is_blank(form, method):
    predictor, texts = load_predictor(SAVED / form), [*TEXTS, "", "", *TEXTS[::-1]]
    name = (
        "context" if "qa" in form else "text" if "tag" in form else predictor.tokenizer.text_cols[0]
    )
    table = pd.DataFrame({"id": list("abcdef"), name: texts, "question": "who?"})
    table.to_csv("a.csv", index=False)
    found, expected = written(predictor, "a.csv", part_rows=2), getattr(predictor, method)("a.csv")
    rows = expected.get("sentence", expected.index)
    assert found["id"].tolist() == table["id"][rows].tolist()
    assert_same(found, expected.reset_index(drop=True))


@pytest.mark.slow
def test_the_command_imports_no_fastai_and_shows_its_progress():
    SHOP.to_csv("a.csv", index=False)
    code = "import sys; from mltrain.cli import main; assert not main()\n"
    code += "assert not {'fastai', 'matplotlib', 'IPython'} & set(sys.modules)"
    flags = [
        "predict",
        NEXT,
        "a.csv",
        *["--out", "b.csv", "--k", "2", "--exclude-seen", "--part-rows", "70"],
    ]
    done = subprocess.run([sys.executable, "-c", code, *flags], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "Wrote 48 rows to b.csv.\n"), done.stderr
    assert f"Answered {len(SHOP)} of {len(SHOP)} rows (100%)" in done.stderr
    assert_same(pd.read_csv("b.csv"), load_predictor(NEXT).recommend(SHOP, 2, exclude_seen=True))


def test_a_spreadsheet_runs_no_text_as_a_formula(capsys):
    warnings.simplefilter("default")
    ids = ["=1+1", "+cmd|' /C calc'!A0", "-2+3", "@SUM(A1)", "-5", "007", 'a,"b"\nc', "é"]
    table = SHOP[:8].assign(customer_id=ids, amount=-1.5, **{"=note": [" =1", "\t1"] * 4})
    table.to_parquet("a.parquet")
    assert main(["predict", str(TAGGER), "a.parquet", "--out", "b.csv"]) == 0
    assert "apostrophe before them: 13." in capsys.readouterr().err
    with open("b.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["customer_id"] for row in rows] == [f"'{x}" for x in ids[:4]] + ids[4:]
    assert (rows[0]["amount"], rows[0]["'=note"], rows[1]["'=note"]) == ("-1.5", "' =1", "'\t1")
    assert written(TAGGER, "a.parquet")["customer_id"].tolist() == ids


def test_a_terminated_run_leaves_nothing_and_a_killed_ones_files_go_with_the_next(monkeypatch):
    Path(".b.csv.mltrain-killed").mkdir()
    monkeypatch.setattr(Predictor, "predict", lambda *_: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        main(["predict", str(OUTCOME), str(EVENTS), "--out", "b.csv"])
    assert os.listdir() == [] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("NEXT a.csv --out b.xlsx", "ends in .csv or .parquet"),
        ("NEXT *.csv --out a.csv", "the answers would replace it"),
        ("a.csv NEXT --out b.csv", "Put the model's folder first"),
        ("NEXT none.csv --out b.csv", "no file 'none.csv'"),
        (
            "NEXT a.csv --out b.csv --answer vectors --k 3",
            "no --k. Leave it out, or pass --answer 'rec",
        ),
        ("NEXT a.csv --out b.csv --k 0", "--k 0 must be"),
        ("NEXT a.csv --out b.csv --keep time", "Leave out --keep."),
        ("NEXT a.csv --out b.csv --among caviar", "knows none of --among ['caviar']"),
        ("NEXT a.csv --out b.csv --device gpu", "--device gpu cannot be used"),
        ("NEXT head.csv --out b.csv", "The table is empty"),
        ("OUTCOME a.csv --out b.csv --answer anomalies", "Choose from: 'prediction', 'vectors'"),
        (
            "OUTCOME a.csv --out b.csv --until 1999-01-01 --part-rows 70",
            "another time, pass --until.",
        ),
    ],
)
def test_mistakes_get_a_message_and_no_file(capsys, arguments, message):
    SHOP.to_csv("a.csv", index=False)
    SHOP[:0].to_csv("head.csv", index=False)
    words = [str({"NEXT": NEXT, "OUTCOME": OUTCOME}.get(x, x)) for x in arguments.split()]
    assert main(["predict", *words]) == 2
    assert message in capsys.readouterr().err and sorted(os.listdir()) == ["a.csv", "head.csv"]


def test_a_data_file_named_predict_is_still_trained_on(capsys):
    SHOP.to_csv("predict", index=False)
    assert main(["predict", "--out", str(NEXT)]) == 2
    assert "'predict' has: customer_id" in capsys.readouterr().err
    assert not _is_predict(
        ["predict", "more.csv", "--id-col", "customer_id", "--token-col", "token"]
    )
    assert _is_predict(["predict", "--k", "3", "misspelt", "a.csv", "--out", "b.csv"])
    assert main(["predict", str(NEXT), "predict", "--out", "b.csv", "--among", "predict"]) == 0
    assert pd.read_csv("b.csv")["customer_id"].nunique() == 24


def by_id(answers):
    return pd.concat(answers).sort_values("customer_id", kind="stable").reset_index(drop=True)


def test_the_pandas_function_for_groups_and_for_a_partition_in_batches():
    predictor, until = model("outcome"), SOON
    expected = predictor.predict(SHOP, until=until).sort_index()
    assert 0 < expected["label"].isna().sum() < 20  # Some ids have nothing before then.
    function = pandas_function(predictor, until=until, order_col="line", part_rows=120)
    function = cloudpickle.loads(cloudpickle.dumps(function))
    assert len(getfullargspec(function).args) == 1  # Or Spark would pass a key too.
    table = SHOP.assign(line=SHOP.index)[::-1]
    alone = table["customer_id"].isin(expected.index[expected["label"].isna()][:1])
    groups = [function(rows) for _, rows in table.groupby([alone, table["customer_id"] % 2])]
    assert {(x["label"].dtype.kind, x["prob"].dtype.name) for x in groups} == {("b", "float32")}
    assert_same(by_id(groups), expected)
    assert_same(by_id(function(table[at : at + 25] for at in range(0, len(SHOP), 25))), expected)


def test_the_pandas_function_gives_rows_with_no_id_a_blank_label():
    found = pandas_function(TAGGER)(SHOP[:3].assign(customer_id=None))
    assert found["token"].tolist() == SHOP["token"][:3].tolist() and found["label"].isna().all()


def test_the_pandas_function_asks_for_what_a_share_cannot_tell():
    with pytest.raises(MLTrainError, match="Pass that time as until="):
        pandas_function(model("outcome"))
    tied = SHOP.assign(time=SHOP["time"].dt.to_period("M").dt.start_time, line=SHOP.index)
    with pytest.raises(MLTrainError, match=r"the same time.*order_col"):
        pandas_function(model("next"))(tied)
    found = pandas_function(model("next"), "vectors", order_col="line")(tied[::-1])
    assert_same(found, model("next").embed(tied))
    for name in ("one decimal comma", "no year"):
        with pytest.raises(MLTrainError, match="Convert the column"):
            pandas_function(model("next"), order_col=False)(SHOP.assign(**TURNING[name]))
