"""Every form in which a table comes gives what the plain DataFrame gives, or names the trouble."""

import gzip
import json
import warnings
from pathlib import Path
from xml.sax.saxutils import quoteattr

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch
from helpers import assert_same_data

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    read_table,
    tagger_learner,
)
from mltrain.cli import main
from mltrain.read import files
from mltrain.read.files import is_table

Loaders = SequenceDataLoaders
pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")

NAMES = ["who", "what", "when", "paid"]
EVENTS = pd.DataFrame(
    {
        "who": np.arange(24) % 6 + 8,
        "what": ["tea", "jam, red", "007", "café", "it's"] * 4 + ["tea"] * 4,
        "when": pd.date_range("2024-03-13 09:00", periods=24, freq="1897min"),
        "paid": np.arange(24) / 4 - 1,
    }
)
WIDE = EVENTS.groupby("who", as_index=False).agg(list)


def load(src, *names, **options):
    options = {"time_features": True, "valid_pct": 0.3} | options
    return Loaders.from_events(src, *(names or NAMES), **options)


def assert_same_rows(found, expected):
    assert list(map(str, found.ids)) == list(map(str, expected.ids))
    torch.testing.assert_close(found.fields, expected.fields)


def assert_reads_like(src, clean, *names):
    "In training, and as new data."
    dls = load(src, *names)
    assert dls.vocab.tokens == clean.vocab.tokens
    assert_same_rows(dls.train_ds, clean.train_ds)
    assert_same_rows(dls.test_dl(src).dataset, clean.test_dl(EVENTS).dataset)


def heard(run):
    with warnings.catch_warnings(record=True, action="always") as said:
        result = run()
    return result, " ".join(str(x.message) for x in said if x.category is MLTrainWarning)


@pytest.fixture(scope="module")
def clean():
    return load(EVENTS)


def saved(name, write):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    write(name)
    return name


def parts(pattern, write=lambda part, name: part.to_csv(name, index=False)):
    return [
        saved(pattern.format(i), lambda name, i=i: write(EVENTS[2 * i : 2 * i + 2], name))
        for i in range(12)
    ]


def spark():
    parts("out/part-{}.snappy.parquet", pd.DataFrame.to_parquet)
    for litter in ("_SUCCESS", ".part-0.snappy.parquet.crc", "_temporary/0/x.parquet"):
        saved(f"out/{litter}", lambda name: Path(name).write_text("x"))
    return "out"


def as_json(orient):
    return lambda: saved("a.json", lambda x: EVENTS.to_json(x, orient=orient, date_format="iso"))


FORMS = {
    "polars": lambda: pl.from_pandas(EVENTS),
    "lazy": lambda: pl.from_pandas(EVENTS).lazy().with_columns(pl.col("what").cast(pl.Categorical)),
    "arrow": lambda: pa.table(EVENTS),
    "arrow batch": lambda: pa.RecordBatch.from_pandas(EVENTS),
    "arrow data set": lambda: pa.dataset.dataset(saved("a.parquet", EVENTS.to_parquet)),
    "records": lambda: EVENTS.to_dict("records"),
    "numpy records": lambda: EVENTS.to_records(index=False),
    "lists": lambda: EVENTS.to_dict("list"),
    "dicts": EVENTS.to_dict,
    "frames": lambda: [EVENTS[:5], pl.from_pandas(EVENTS[5:])],
    "files": lambda: parts("day-{}.csv"),
    "paths": lambda: tuple(map(Path, parts("day-{}.csv.gz"))),
    "pattern": lambda: parts("day-{}.csv") and "day-*.csv",
    "deep pattern": lambda: parts("my [1]/{}/a.csv") and Path("my [1]/**/*.csv"),
    "folder": lambda: parts("days/{}.csv") and "days",
    "spark": spark,
    "hive": lambda: parts("hive/00000{}_0", pd.DataFrame.to_parquet) and "hive/",
    "partitions": lambda: saved("by", lambda x: EVENTS.to_parquet(x, partition_cols="who")),
    "brackets": lambda: saved("a1.csv", EVENTS[:3].to_csv) and saved("a[1].csv", EVENTS.to_csv),
    "wide": lambda: WIDE,
    "wide tuples": lambda: EVENTS.groupby("who", as_index=False).agg(tuple),
    "wide arrays": lambda: WIDE.assign(**{x: WIDE[x].map(np.array) for x in NAMES[1:]}),
    "wide polars": lambda: pl.from_pandas(EVENTS).group_by("who", maintain_order=True).all(),
    "wide parquet": lambda: saved("a.parquet", WIDE.to_parquet),
    "wide json": lambda: saved("a.json", lambda x: WIDE.to_json(x, date_format="iso")),
    "wide csv": lambda: saved("a.csv", WIDE.to_csv),
} | {orient: as_json(orient) for orient in ("columns", "index", "split", "table")}


@pytest.mark.parametrize("form", FORMS)
def test_any_source_gives_the_sequences_of_the_dataframe(clean, form):
    assert_reads_like(FORMS[form](), clean)


def test_parts_are_in_natural_order_and_partitions_keep_their_spelling():
    parts("day-{}.csv")
    assert read_table("day-*.csv")["paid"].astype(float).tolist() == EVENTS["paid"].tolist()
    table = pd.DataFrame({"shop": ["007", "a/b", None], "year": [2024, 2025, 2025], "n": [1, 2, 3]})
    table.to_parquet("by", partition_cols=["shop", "year"])
    for src in ("by", "by/*/*/*.parquet"):
        found = read_table(src).sort_values("n")[list(table)]
        assert found.fillna("-").to_numpy().tolist() == table.fillna("-").to_numpy().tolist()


def test_parts_that_differ_are_named():
    parts("days/{}.csv")
    Path("days/README.md").write_text("Sales")
    EVENTS[:2].drop(columns="paid").to_csv("days/3.csv", index=False)
    table, said = heard(lambda: read_table("days", NAMES))
    assert len(table) == 24 and "3.csv' lacks ['paid']" in said and "'README.md'" in said
    EVENTS[:2].rename(columns={"paid": "price"}).to_csv("days/3.csv", index=False)
    with pytest.raises(MLTrainError, match=r"different columns: .*3\.csv' has .*'price'"):
        load("days")
    with pytest.raises(MLTrainError, match="none matches"):
        load("days/*.tsv")
    with pytest.raises(MLTrainError, match=r"no file 'days/x\.csv'"):
        Loaders.from_texts(["days/1.csv", "days/x.csv"], "what")


def test_tokens_and_texts_are_not_taken_for_sources():
    parts("data/{}.csv"), Path("M").touch(), Path("Whys").touch()
    others = ["Why?", "[MASK]", "*", ".", "/", ["data", "data"], ["a.csv", "b.csv"], [], [["a"]]]
    others += [pa.array(["a"]), pl.Series(["a"]), {"input_ids": torch.ones(2, 2)}, {7: "yes"}]
    assert [src for src in others if is_table(src)] == []
    dls = Loaders.from_texts(["data", "Why?"], tokenizer="chars", valid_pct=0)
    assert dls.test_dl("data").dataset.lengths.tolist() == [4]


def test_labels_texts_tags_and_questions_take_the_same_sources():
    labels = pd.DataFrame({"who": range(8, 14), "left": ["yes", "no"] * 3})
    for src in (pl.from_pandas(labels), labels.to_dict("list"), labels.to_dict("records")):
        assert_same_data(load(EVENTS, labels=src), load(EVENTS, labels=labels))
    rows = [{"tokens": ["in", x], "tags": ["O", f"B-{x}"], "text": x} for x in "abc"]
    rows = [x | {"question": "who", "context": f"it is {x['text']}"} for x in rows]
    table = pd.DataFrame(rows).assign(answer=list("abc"))
    for i in range(3):
        saved(f"rows/{i}.parquet", table[i : i + 1].to_parquet)
    table.to_json("a.json")
    for make in (Loaders.from_texts, Loaders.from_conll, Loaders.from_squad):
        for src in (pl.from_pandas(table), table.to_dict("list"), "rows", "rows/*", "a.json"):
            assert_same_data(make(src, valid_pct=0), make(table, valid_pct=0))
    for x in "abc":
        saved(f"tags/{x}.conll", lambda name, x=x: Path(name).write_text(f"in O\n{x} B-{x}"))
    dls = Loaders.from_conll("tags", valid_pct=0)
    assert_same_data(dls, Loaders.from_conll(table, valid_pct=0))
    assert dls.test_dl("tags/*.conll").dataset.lengths.tolist() == [2, 2, 2]


def test_a_column_of_another_library_is_a_list():
    rows, texts = [["a", "b"], ["c"]], ["a b", None, "c"]
    for column in (pl.Series, pa.array):
        assert_same_data(Loaders.from_tensors(column(rows)), Loaders.from_tensors(rows))
        assert_same_data(Loaders.from_texts(column(texts)), Loaders.from_texts(texts))


def test_a_large_file_is_parsed_from_disk(clean, monkeypatch):
    monkeypatch.setattr(files, "_MAX_KEPT", 0)
    for encoding in ("utf-8-sig", "utf-16"):
        EVENTS.to_csv("a.csv", index=False, encoding=encoding)
        assert files.read_text_file("a.csv").data == Path("a.csv")
        assert_reads_like("a.csv", clean)


def bare(sep, header=False, **options):
    return EVENTS.to_csv(sep=sep, header=header, index=False, **options)


BY_POSITION = {
    "commas": bare(","),
    "tabs": bare("\t"),
    "semicolons": bare(";", decimal=","),
    "bars": bare("|"),
    "colons": bare("\t").replace("\t", "::"),
    "spaces": bare(" "),
    "comment": "# Sales, all shops\n\n" + bare(","),
    "title": "Sales,,,\n,,,\n" + bare(","),
    "sep line": "sep=;\n" + bare(";"),
    "header": bare(",", True),
    "title and header": "Sales,,,\n" + bare(",", True),
    "pandas' numbers": EVENTS.set_axis(range(4), axis=1).to_csv(),
}


@pytest.mark.parametrize("name", BY_POSITION)
def test_columns_by_position(clean, name):
    Path("a.dat").write_text(BY_POSITION[name], "utf-8")
    assert_reads_like("a.dat", clean, 0, 1, 2, 3)
    said = heard(lambda: read_table("a.dat", range(4)))[1]
    assert ("header=False" in said) == ("header" in name or "numbers" in name)


def test_positions_in_other_sources(clean):
    numbered = EVENTS.set_axis(range(4), axis=1)
    EVENTS.to_excel("a.xlsx", header=False, index=False)
    EVENTS.to_json("a.json", orient="values", date_format="iso")
    for src in (numbered, numbered[[3, 1, 0, 2]], pl.from_pandas(EVENTS), "a.xlsx", "a.json"):
        assert_reads_like(src, clean, 0, 1, 2, 3)
    with pytest.raises(MLTrainError, match=r"no column 4 .*count from 0"):
        load("a.xlsx", 1, 2, 3, 4)


def test_the_first_row_is_data_like_any_other():
    Path("a.csv").write_text("ann,tea,,\nann,jam,1,2\nann,tea,,\nbob,jam,1,2\n")
    assert read_table("a.csv", [0, 1])[0].tolist() == ["ann", "ann", "ann", "bob"]
    Path("a.csv").write_text("who~what\nann~tea\n")
    assert len(read_table("a.csv", [0, 1], sep="~")) == 2
    assert read_table("a.csv", [0, 1], sep="~", header=True)[1].tolist() == ["tea"]
    Path("a.csv").write_text("7,tea\n8,jam\n9,jam, red\n")
    with pytest.raises(MLTrainError, match=r"Row 3 .* more cells than the other rows"):
        read_table("a.csv", [0, 1])
    Path("a.csv").write_text("7,tea\n8,jam\n")
    with pytest.raises(MLTrainError, match="by position"):
        load("a.csv")


def test_double_colons_and_spaces_divide_only_where_they_make_the_table():
    Path("a.dat").write_text('id::title\n1::"Big" Al, Jr: II\n2::\n')
    assert read_table("a.dat", ["id"])["title"].fillna("").tolist() == ['"Big" Al, Jr: II', ""]
    Path("a.csv").write_text("1,std::map a,5\n2,std::set b,6\n")
    assert read_table("a.csv", [0, 1])[1].tolist() == ["std::map a", "std::set b"]
    Path("a.txt").write_text("user  item\n1     23\n")
    assert read_table("a.txt", ["user", "item"]).to_numpy().tolist() == [["1", "23"]]


@pytest.mark.slow
def test_the_command_takes_parts_with_no_header_and_its_model_reads_them():
    names = parts("day-{}.csv", lambda part, name: part.to_csv(name, header=False, index=False))
    flags = "--id-col 0 --token-col 1 --time-col 2 --value-cols 3 --epochs 1 --lr 0.001"
    assert main([*names, *flags.split()]) == 0
    learn = load_pretrained("mltrain-model")
    assert list(map(int, learn.embed("day-*.csv").index)) == list(range(8, 14))
    assert len(learn.score(names)) == 24 and len(learn.predict_next(names, k=2)) == 12


def test_rows_of_lists():
    wide = WIDE.assign(town="Ely", kinds=[["a"], ["a", "b"]] * 3, when=pd.Timestamp("2024-01-01"))
    long = wide.explode(["what", "paid"])
    options = dict(static_cols="town", label_col="kinds")
    assert_same_data(load(wide, **options), load(long, **options))
    blank = pd.DataFrame({"who": [1, 2], "what": [[], None], "when": [[], None], "paid": [[], []]})
    assert "2 of 8 rows whose lists are empty" in " ".join(load(pd.concat([WIDE, blank])).notes)
    zoned = EVENTS.assign(when=EVENTS["when"].dt.tz_localize("Asia/Tokyo"))
    zoned.groupby("who").agg(list).to_parquet("a.parquet")
    assert_same_data(load("a.parquet"), load(zoned))
    learn = masked_learner(load(WIDE))
    assert learn.score(WIDE).index.tolist() == np.repeat(range(6), 4).tolist()
    assert len(learn.embed(WIDE.drop(columns="who"))) == 6


@pytest.mark.parametrize("first", [0, 1])  # Equal lengths, and unequal ones
def test_labels_flags_and_static_columns_may_be_lists_too(first):
    who = EVENTS["who"]
    long = EVENTS.assign(left=who % 2, held=who > 11, town=np.where(who > 9, "Ely", "Rye"))[first:]
    (wide := long.groupby("who", as_index=False).agg(list)).to_csv("a.csv", index=False)
    options = dict(label_col="left", valid_col="held", static_cols="town")
    for src in (wide, "a.csv"):
        assert_same_data(dls := load(src, **options), load(long, **options))
        assert dls.test_dl(src, with_labels=True).dataset.labels.tolist() == [0, 1] * 3


def test_labels_that_differ_between_the_events_of_a_row():
    long = EVENTS.assign(kind=list("ab") * 6 + list("cd") * 6)
    dls = load(long.groupby("who", as_index=False).agg(list), label_col="kind")
    assert dls.train_ds.labels.ndim == 2 and "as many items" in " ".join(dls.notes)
    with pytest.raises(MLTrainError, match="constant within an id"):
        load(long[1:].groupby("who", as_index=False).agg(list), label_col="kind")


def test_row_numbers_of_labels_are_not_taken_for_ids():
    wide = WIDE.assign(who=[5, 4, 3, 2, 1, 0], left=[0, 0, 0, 1, 1, 1])
    with pytest.raises(MLTrainError, match="label_col='left'"):
        load(wide, labels=wide["left"])
    with pytest.raises(MLTrainError, match="does not say whose"):
        load(wide, labels=pl.Series(wide["left"]))
    by_id = wide.set_index("who")["left"].sort_index()
    assert_same_data(load(wide, labels=by_id), load(wide, label_col="left"))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"paid": WIDE["paid"].str[1:]}, "row 1, who 8 has 4 in 'what' and 3 in 'paid'"),
        ({"what": [[["a"]] * 4] * 6}, "'what' holds lists of lists"),
        ({"what": "['a' 'b' 'c' 'd']", "paid": 1, "when": 1}, "'what' holds lists written as text"),
        ({"what": [[]] * 6, "paid": 1, "when": 1}, "Every list"),
    ],
)
def test_lists_that_do_not_fit_are_refused(changes, message):
    with pytest.raises(MLTrainError, match=message):
        load(WIDE.assign(**changes))


@pytest.mark.parametrize("tokens", [[(1, 2), (3, 4)], ["[1, 2]", "[3, 4]"], ["[INFO]", "[a b]"]])
def test_tokens_that_look_like_lists_stay_tokens(tokens):
    dls = load(EVENTS.assign(what=tokens * 12), valid_pct=0)
    assert sorted(dls.vocab.tokens[3:]) == list(map(str, tokens))


def xes(body, start=""):
    return f'<?xml version="1.0"?>{start}<log xmlns="http://www.xes-standard.org/">{body}</log>'


def test_xes(clean):
    body = '<global scope="event"><string key="concept:name" value="none"/></global><trace/>'
    for who, events in EVENTS.groupby("who"):
        body += f'<trace><string key="concept:name" value="{who}"/>'
        for _, what, when, paid in events.itertuples(index=False):
            body += f"""<event><string key="concept:name" value={quoteattr(what)}>
                <string key="concept:name" value="a note on it"/></string>
                <date key="time:timestamp" value="{when.isoformat()}"/>
                <float key="paid" value="{paid}"/><boolean key="new" value="false"/></event>"""
        body += f'<int key="age" value="{2**60 + who}"/></trace>'
    Path("a.xes.gz").write_bytes(gzip.compress(xes(body).encode()))
    names = "case:concept:name", "concept:name", "time:timestamp", "paid"
    assert_reads_like("a.xes.gz", clean, *names)
    table, said = heard(lambda: read_table("a.xes.gz"))
    first = ["tea", EVENTS["when"][0], -1.0, False, "8", 2**60 + 8]
    assert table.iloc[0].tolist() == first and "1 of 7 traces" in said


def test_xes_with_entities_or_cut_short_is_refused():
    Path("secret.txt").write_text("secret")
    for entity in ('"text"', 'SYSTEM "secret.txt"'):
        Path("a.xes").write_text(xes("&e;", f"<!DOCTYPE log [<!ENTITY e {entity}>]>"))
        with pytest.raises(MLTrainError, match="XML entities"):
            read_table("a.xes")
    Path("a.xes").write_text(xes("<trace>"))
    with pytest.raises(MLTrainError, match="not valid XML"):
        read_table("a.xes")


def test_json_whose_columns_are_in_doubt_is_refused():
    Path("a.json").write_text(json.dumps({"ann": {"age": 1}, "bob": {"age": 2}}))
    with pytest.raises(MLTrainError, match="orient='records'"):
        read_table("a.json")
    assert read_table("a.json", "age")["age"].tolist() == [1, 2]


RANDOM = np.random.default_rng(0)
WALKS = RANDOM.normal(size=(10, 40, 3)).cumsum(1)  # (samples, steps, channels)


def test_channels_first_is_the_transposed_array_also_after_loading():
    ragged = [walk[: 10 + i] for i, walk in enumerate(WALKS)]
    for last in (WALKS[..., :1], ragged, WALKS):
        first = [walk.T for walk in last]
        dls = Loaders.from_tensors(None, first, channels_first=True)
        expected = Loaders.from_tensors(None, last)
        assert_same_rows(dls.train_ds, expected.train_ds)
        assert_same_rows(dls.test_dl(first[0]).dataset, expected.test_dl(last[0]).dataset)
    learn = load_pretrained(masked_learner(dls).save_pretrained("model"))
    assert len(learn.score(torch.tensor(np.array(first)))) == 400
    with pytest.raises(MLTrainError, match="channels_first"):
        Loaders.from_tensors(None, [walk.T for walk in ragged])


@pytest.mark.parametrize(
    ("values", "flag", "doubted"),
    [
        (WALKS, False, False),
        (RANDOM.normal(size=(10, 6, 12)), False, False),
        (RANDOM.normal(size=(10, 4, 64)) + RANDOM.normal(size=64), False, False),  # Embeddings
        (WALKS.mT, True, False),
        (WALKS.mT, False, True),
        (RANDOM.normal(size=(10, 24, 50)).cumsum(2), False, True),
        (RANDOM.normal(size=(10, 3, 100)), False, True),
        (WALKS, True, True),
    ],
)
def test_axes_that_look_swapped_are_pointed_out(values, flag, doubted):
    notes = Loaders.from_tensors(None, values, channels_first=flag).notes
    assert ("channels_first" in " ".join(notes)) == doubted


COMMENTS = ["# id 7\tsplit=a", "# Sentence 1", "#begin document (a); part 0", "#", "# 12", "#id\t7"]


@pytest.mark.parametrize("between", ["\t", " ", " NN "])
@pytest.mark.parametrize("tags", [["B-tag", "O", "O", "B-LOC"], ["HT", "IN", "SYM", "NNP"]])
def test_comments_are_told_from_words_that_start_with_a_hash(between, tags):
    words = ["#rain", "in", "#", "Oslo"]
    sentence = "".join(f"{word}{between}{tag}\n" for word, tag in zip(words, tags, strict=True))
    Path("a.conll").write_text("".join(f"{x}\n{sentence}#end document\n\n" for x in COMMENTS))
    table = Loaders.from_conll("a.conll", valid_pct=0).train_ds.table
    assert table[["words", "tags"]].to_numpy().tolist() == [[words, tags]] * len(COMMENTS)


@pytest.mark.parametrize("blank", [-1, -100, None])
def test_a_word_with_no_tag_is_no_target(blank):
    table = pd.DataFrame({"tokens": [list("abcd")] * 2, "tags": [[0, blank, 2, 1]] * 2})
    Path("a.conll").write_text(f"a 0\nb {blank or -1}\nc 2\nd 1\n\n" * 2)
    table.to_parquet("a.parquet")
    for src in (table, "a.conll", "a.parquet"):
        dls = Loaders.from_conll(src, src)
        assert list(map(str, dls.vocab)) == list("012") and "never targets: 4" in dls.notes[0]
        for data in (dls.valid_ds, dls.test_dl(src, with_labels=True).dataset):
            assert data[0]["labels"].tolist() == [0, -100, 2, 1]
    learn = tagger_learner(dls)
    right = learn.predict([list("abcd")])["tag"] == [0, None, 2, 1]
    assert learn.validate()[1] == pytest.approx(right.sum() / 3)


def test_minus_one_among_the_classes_of_texts():
    names = datasets.ClassLabel(names=["bad", "good"])
    for kind, labels in ((names, [0, 1, -1]), (datasets.List(names), [[0, -1], [1], [-1]])):
        rows = datasets.Dataset.from_dict({"text": list("abc"), "label": labels})
        dls = Loaders.from_texts(rows.cast_column("label", kind), label_col="label", valid_pct=0)
        assert dls.vocab == ["bad", "good"] and "1 of 3 texts with no label" in dls.notes[0]
    table = pd.DataFrame({"text": list("abcd"), "label": [0, 1, 2, -1]})
    assert "-1 is taken for a class" in Loaders.from_texts(table, "text", "label").notes[0]
    polar = Loaders.from_conll([{"tokens": list("abc"), "tags": [-1, 0, 1]}], valid_pct=0)
    assert polar.vocab == [-1, 0, 1] and "-1 is taken for a class" in polar.notes[0]
