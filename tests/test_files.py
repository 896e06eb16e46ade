"""Files as people save them give what a clean one gives, or a message that settles the doubt."""

import bz2
import csv
import gzip
import io
import lzma
import unicodedata
import warnings
import zipfile
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path

import hub
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import assert_same_data, tokens_by_id
from hypothesis import given
from hypothesis import strategies as st

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    read_table,
)
from mltrain.data import labels, vocab
from mltrain.read import files
from mltrain.read.columns import as_numbers
from mltrain.read.times import read_times

from_events, from_texts = SequenceDataLoaders.from_events, SequenceDataLoaders.from_texts
pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")

EVENTS = pd.DataFrame(
    {
        "customer_id": ["007", "7", "NA", "12"] * 6,
        "time": pd.date_range("2024-03-01 09:00", periods=24, freq="1897min"),
        "token": ["café", "007", "7", "NA", "null", "1e5", "[MASK]", "a, b; c"] * 3,
        "amount": [1234.5, -2.25, 12.0, 987654.75, 0.5, -3000.0] * 4,
    }
)


def load(src, **options):
    columns = "customer_id", "token", "time", "amount"
    return from_events(src, *columns, **{"time_features": True, "valid_pct": 0.25} | options)


def text(sep=",", **changes):
    return EVENTS.assign(**changes).to_csv(index=False, sep=sep)


def dates(spelling):
    return text(time=EVENTS["time"].dt.strftime(spelling))


def amounts(spell, sep=","):
    return text(sep, amount=EVENTS["amount"].map(spell))


def german(number):
    return f"{number:,.2f}".translate(str.maketrans(",.", ".,"))


HEADER, *ROWS = text().splitlines(keepends=True)
BODY = "".join(ROWS)
SPELLINGS = {
    "bom": text().encode("utf-8-sig"),
    "utf-16": text("\t").encode("utf-16"),
    "windows-1252": amounts(lambda x: f"{german(x)} €", ";").encode("cp1252"),
    "crlf": text().replace("\n", "\r\n"),
    "cr": text().replace("\n", "\r"),
    "accents apart": unicodedata.normalize("NFD", text()),
    "bars": text("|"),
    "all quoted": EVENTS.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "spaces": text(token=" " + EVENTS["token"] + " ").replace("\n7,", "\n 7 , "),
    "space before a quote": text().replace(',"', ', "').replace(",café", ', "café"'),
    "nul": text().replace("café", "café\0"),
    "title": "Sales, all shops\n\n,,,\n" + text(),
    "groups": "Who,When,What,How much\n" + text(),
    "sep line": "sep=;\n" + text(";"),
    "fence": f"```csv\n{text()}```\n",
    "empty rows": HEADER + "\n" + ",,,\n".join(ROWS) + "  \n\n",
    "header again": text().replace(ROWS[9], HEADER + ROWS[9]),
    "units and totals": HEADER + ",UTC,,$\n" + BODY + "Total,,,99\n",
    "names": " Customer ID ,TIME,Token ,AMOUNT\n" + BODY,
    "separator at the end": HEADER + BODY.replace("\n", ",\n"),
    "shuffled": HEADER + "".join(ROWS[1::2] + ROWS[::2][::-1]),
    "decimal comma": amounts(lambda x: str(x).replace(".", ","), ";"),
    "dollars": amounts(lambda x: f"${x:,.2f}" if x > 0 else f"(${-x:,.2f})"),
    "thin spaces": amounts(lambda x: german(x).replace(".", "\u202f").replace("-", "\u2212")),
    "francs": amounts(lambda x: f"CHF {x:,.2f}".replace(",", "'")),
    "minus last": amounts(lambda x: f"{abs(x):e}" + "-" * (x < 0)),
    "day first": dates("%d/%m/%Y %H:%M"),
    "month first": dates("%m/%d/%y %I:%M %p"),
    "dots": dates("%d.%m.%Y, %H:%M:%S"),
    "month names": dates("%d %B %Y %H:%M"),
    "weekdays": dates("%a, %b %d, %Y %I:%M %p"),
    "web log": dates("%d/%b/%Y:%H:%M:%S +0530"),
    "zulu": dates("%Y-%m-%dT%H:%M:%S.000Z"),
    "weekday first": dates("%a %d/%m/%Y %I:%M %p").replace("M,", ".m.,"),
    "time first": dates("%H:%M %d.%m.%Y"),
    "figures": dates("%Y%m%d%H%M"),
    "utf-16 with no mark": text().encode("utf-16-be"),
    "two spellings": text().replace("2024-03-01 09:00:00", "1 Mar 2024 9:00"),
}


@pytest.fixture(scope="module")
def clean():
    dls = load(EVENTS)
    expected = EVENTS.groupby("customer_id")["token"].agg(list).to_dict()
    whole = load(EVENTS, valid_pct=0)
    assert tokens_by_id(whole, whole.train_ds) == expected
    assert whole.train_ds.fields["input_ids"].min() > 2
    return dls


@pytest.mark.parametrize("name", SPELLINGS)
def test_any_spelling_gives_the_clean_sequences(clean, name):
    data = SPELLINGS[name]
    Path("a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    assert_same_data(load("a.csv"), clean)


def workbook(path):
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Sales"]}).to_excel(book, sheet_name="Cover")
        EVENTS.to_excel(book, sheet_name="Sales", startrow=3, startcol=1, index=False)


def zipped(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("__MACOSX/._a.jsonl", "")
        archive.writestr("a.jsonl", records(lines=True))


def records(**options):
    return EVENTS.to_json(orient="records", date_format="iso", **options)


FORMATS = {
    "a.xlsx": workbook,
    "a.zip": zipped,
    "a.PARQUET": lambda path: EVENTS.set_index("customer_id").to_parquet(path),
    "a.json": lambda path: path.write_text(records(indent=1)),
    "lines.json": lambda path: path.write_text(records(lines=True)),
    "a.jsonl.xz": lambda path: path.write_bytes(lzma.compress(records(lines=True).encode())),
    "a.tsv.bz2": lambda path: path.write_bytes(bz2.compress(text("\t").encode("utf-16"))),
    "a.csv.zst": lambda path: path.write_bytes(pa.compress(text().encode(), "zstd", True)),
    "my sales.txt": lambda path: path.write_bytes(text("\t").encode("utf-16")),
}


@pytest.mark.parametrize("name", FORMATS)
def test_any_format_gives_the_clean_sequences_and_half_of_it_is_refused(clean, name):
    FORMATS[name](path := Path(name))
    assert_same_data(load(name), clean)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 4 * 2 + 1])
    with pytest.raises(MLTrainError, match=name):
        load(name)


@pytest.mark.parametrize("how", [{}, {"na_values": [""]}])
def test_a_path_and_its_text_in_a_dataframe_agree(how):
    Path("a.csv").write_text(text(token=[" x", "", "007", "12.0"] * 6), "utf-8")
    table = pd.read_csv("a.csv", dtype=str, keep_default_na=False, **how)
    assert_same_data(load(table), dls := load("a.csv"))
    assert sorted(load(table, valid_pct=0).vocab.tokens[3:]) == ["007", "12.0", "x"]
    assert dls.notes == load(table).notes


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx", "a.jsonl"])
def test_whole_numbers_with_a_gap_stay_whole(name):
    table = pd.DataFrame({"id": [1, 1, 1, None], "code": [12, None, 7, 7]})
    table.to_csv("a.csv"), table.to_parquet("a.parquet"), table.to_excel("a.xlsx")
    table.to_json("a.jsonl", orient="records", lines=True)
    dls = from_events(name, "id", "code", valid_pct=0)
    assert list(tokens_by_id(dls, dls.train_ds).values()) == [["12", "[UNK]", "7"]]
    assert list(map(float, dls.train_ds.ids)) == [1]


def test_a_version_alone_in_new_data_is_still_its_token():
    dls = from_events(pd.DataFrame({"id": 1, "v": ["1.0", "1.5"]}), "id", "v", valid_pct=0)
    found = dls.test_dl(pd.DataFrame({"id": [1], "v": ["1.0"]})).dataset
    assert tokens_by_id(dls, found) == {1: ["1.0"]}


def test_summer_time_keeps_true_gaps_and_local_hours():
    times = pd.date_range("2024-03-20", periods=24, freq="1897min", tz="Europe/Oslo")
    Path("a.csv").write_text(text(time=times), "utf-8")
    assert "+01:00" in text(time=times) and "+02:00" in text(time=times)
    assert_same_data(load("a.csv"), load(EVENTS.assign(time=times)))


@pytest.mark.parametrize(
    ("cells", "message", "word", "meant"),
    [
        ({"time": "03/04/2024"}, "dayfirst=True", {"dayfirst": True}, "2024-04-03"),
        ({"time": "03/04/2024"}, "dayfirst=False", {"dayfirst": False}, "2024-03-04"),
        ({"amount": "1,234"}, "decimal=','", {"decimal": ","}, 1.234),
        ({"amount": "1,234"}, r"decimal='\.'", {"decimal": "."}, 1234),
        ({"amount": "1.234"}, "decimal=','", {"decimal": ","}, 1234),
    ],
)
def test_a_doubt_names_the_argument_that_settles_it(cells, message, word, meant):
    Path("a.csv").write_text(text(";", **cells), "utf-8")
    with pytest.raises(MLTrainError, match=message):
        load("a.csv")
    dls, expected = load("a.csv", **word), load(EVENTS.assign(**dict.fromkeys(cells, meant)))
    assert dls.tokenizer == expected.tokenizer == load(read_table("a.csv", **word)).tokenizer
    found = dls.test_dl("a.csv").dataset.fields
    torch.testing.assert_close(
        found, expected.test_dl(EVENTS.assign(**dict.fromkeys(cells, meant))).dataset.fields
    )


def test_what_training_settled_holds_for_smaller_files():
    Path("a.csv").write_text(text("\t", time="25/04/2024", amount="1.234,5"), "utf-8")
    Path("b.csv").write_text(text("\t", time="03/04/2024", amount="4.188"), "utf-8")
    dls, meant = load("a.csv", until="01/05/2024"), EVENTS.assign(time="2024-04-03", amount=4188)
    torch.testing.assert_close(*(dls.test_dl(src).dataset.fields for src in ("b.csv", meant)))
    assert_same_data(*(load(src, tokenizer=dls.tokenizer) for src in ("b.csv", meant)))
    with pytest.raises(MLTrainError, match=r"trained with dates.*Unix seconds"):
        load(EVENTS).test_dl(EVENTS.assign(time=1.7e9))


@pytest.mark.parametrize(
    ("cells", "days"),
    [
        (["12.2023", "01.2024"], ["2023-12-01", "2024-01-01"]),
        (["31122023", "01022024"], ["2023-12-31", "2024-02-01"]),
        (["2024-01-05 00:00:00 +0000 UTC", "0000-00-00"], ["2024-01-05"]),
    ],
)
def test_rarer_dates(cells, days):
    assert read_times(pd.Series(cells))[0].dropna().dt.strftime("%F").tolist() == days


def test_a_cell_of_the_data_is_not_taken_for_the_header():
    Path("a.csv").write_text("id,type,body\n1,text,hi\n2,image,,\n")
    with pytest.raises(MLTrainError, match="no column 'text'"):
        from_texts("a.csv")
    assert list(read_table("a.csv")) == ["id", "type", "body"]


def test_quotes_between_tabs_are_tokens_unless_they_hold_a_line_break():
    Path("a.tsv").write_text('id\tt\n1\t"\n1\tgo\n1\t"\n')
    assert read_table("a.tsv")["t"].tolist() == ['"', "go", '"']
    Path("a.tsv").write_text('id\tt\n1\t"a\nb"\n')
    assert read_table("a.tsv")["t"].tolist() == ["a\nb"]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("0 1 NA", [0, 1]),
        ("0,5 1,5€ #N/A", [0.5, 1.5]),
        ("NA EU", ["NA", "EU"]),
        ("10.03.2024 11.03.2024", ["10.03.2024", "11.03.2024"]),
    ],
)
def test_labels_in_a_file(cells, expected):
    Path("a.tsv").write_text("text\tlabel\n" + "".join(f"a\t{x}\n" for x in cells.split()), "utf-8")
    dls = from_texts("a.tsv", "text", "label", valid_pct=0)
    assert [dls.vocab[x] if dls.vocab else x for x in dls.train_ds.labels.tolist()] == expected


def test_labels_are_typed_alike_in_all_files():
    Path("a.csv").write_text("text,label,,\na,true,1,2\nb,unsure,1,2\n")
    Path("b.tsv").write_text("text\tlabel\na\ttrue\n")
    dls = from_texts("a.csv", "text", "label", valid="b.tsv")
    assert dls.vocab == ["true", "unsure"]
    assert dls.test_dl("b.tsv", with_labels=True).dataset.labels.tolist() == [0]
    Path("a.csv").write_text("text,label\na,1.5\n"), Path("b.tsv").write_text("text\tlabel\na\t2")
    assert from_texts(["a.csv", "b.tsv"], "text", "label", valid_pct=0).vocab is None


def test_a_folder_of_parquet_and_a_conll_file_with_a_header(clean):
    EVENTS.assign(part=[0, 1] * 12).to_parquet("a.parquet", partition_cols="part")
    assert_same_data(load("a.parquet"), clean)
    Path("a.conll").write_text("word\ttag\n# a comment here\n#\tO\nAda\tB-PER\n")
    assert SequenceDataLoaders.from_conll("a.conll", valid_pct=0).vocab == ["O", "B-PER"]


def test_a_saved_model_reads_files_as_its_training_did():
    Path("a.csv").write_text(text(time="03/04/2024"), "utf-8")
    learn = load_pretrained(masked_learner(load("a.csv", dayfirst=True)).save_pretrained("m"))
    Path("b.csv").write_text("Title\n" + text(time="03/04/2024", shop=1, token="new"), "utf-8")
    with pytest.warns(MLTrainWarning, match=r"not used: \['shop'\].*'new'.*unknown: 24") as said:
        assert len(learn.score("b.csv")) == 24
    assert len(said) == 1


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("", "is empty"),
        (HEADER, "table is empty"),
        (HEADER + "1,2024-01-01,tea,1,5\n", "Row 2 .* more cells"),
        (text() * 5 + "1,2024-01-01,tea,1,234,5\n", "Row 126 .* more cells"),
        (text() + '1,2024-01-01,tea,"1\n', "'a.csv'.* opens a quote"),
        (HEADER + '1,2024-01-01,"tea,1\n' * 2, "the line '1,2024.* opens a quote"),
        (text(token="、日本語").encode("shift_jis"), "throughout.*encoding='cp1251'"),
        (text().encode("utf-32"), "not text.*encoding="),
        (bytes(range(256)), "not text"),
        (text(amount=["1.5", "1,5"] * 12), "numbers, but data row 2 has '1,5'"),
        (text(amount="about 3"), "numbers, but data row 1"),
        (text(time=["13/01/2024", "01/13/2024"] * 12), "times, but data row 2"),
        (text(time=["24-03-01", "24-03-28"] * 12), "year first or last"),
        (text(time=["2024-01-01 10:00Z", "2024-01-01 10:00"] * 12), "every row or in none"),
        (text(time="2024-13-01"), "must hold times"),
        ("id," * 10_001, "10,000 columns"),
    ],
    ids=lambda value: (
        value if isinstance(value, str) and "\n" not in value[:99] and len(value) < 40 else ""
    ),
)
def test_a_broken_file_is_refused(data, message):
    Path("a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(MLTrainError, match=message):
        load("a.csv")


def warnings_of(read):
    with warnings.catch_warnings(record=True, action="always") as said:
        result = read()
    return result, [str(warning.message) for warning in said]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.csv", "a.txt", "a.jsonl"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_an_accent_in_the_last_row_of_a_large_file(name, encoding):
    words = ["green tea"] * 120_000 + ["thé vert"]
    lines = [f'{{"text": "{word}"}}' for word in words]
    if name != "a.jsonl":
        lines = ["text\tn", *(f"{word}\t1" for word in words)]
    Path(name).write_bytes("\n".join(lines).encode(encoding))
    table, said = warnings_of(lambda: read_table(name, "text"))
    assert table["text"].tolist() == words and len(said) == (encoding == "cp1252")
    assert all(
        name in x and "Windows-1252" in x and "read_table(path, encoding=" in x for x in said
    )


@pytest.mark.parametrize("header", ["BMI", "ID3", "MZ", "a\x1b[0m" + "a" * 200])
def test_ascii_gets_no_warning_and_is_not_taken_for_a_binary_format(header):
    Path("a.csv").write_text(f"{header},token\n1,tea\n")
    table, said = warnings_of(lambda: read_table("a.csv"))
    assert list(table) == [header, "token"] and not said


CONLL = "молоко\tB-FOOD\nи\tO\n"
SQUAD = """{"data": [{"paragraphs": [{"context": "молоко и хлеб", "qas": [
{"question": "что", "answers": [{"text": "хлеб", "answer_start": 9}]}]}]}]}"""


@pytest.mark.parametrize(
    ("kind", "name", "content"),
    [
        ("conll", "a.conll", CONLL),
        ("conll", "a.jsonl", '{"tokens": ["молоко", "и"], "tags": ["B-FOOD", "O"]}'),
        ("squad", "a.json", SQUAD),
        ("squad", "a.csv", "question,context,answer\n" + "что,молоко и хлеб,хлеб"),
    ],
    ids=["conll", "conll-jsonl", "squad", "squad-csv"],
)
def test_the_advice_on_encodings_holds_for_tags_and_questions(kind, name, content):
    Path(name).write_bytes(content.encode("cp1251"))
    make = partial(getattr(SequenceDataLoaders, f"from_{kind}"), name, name, "words")
    dls, said = warnings_of(partial(make, encoding="cp1251"))
    assert "молоко" in dls.tokenizer.vocab.tokens and not said
    dls, said = warnings_of(make)
    assert "ìîëîêî" in dls.tokenizer.vocab.tokens
    assert len(said) == 2 and all("encoding=" in message for message in said)  # src and valid


def test_each_file_is_read_once():
    Path("a.csv").write_bytes("text,label\nun thé,1\nun café,x\n".encode("cp1252"))
    Path("b.csv").write_bytes("text,label\nun thé,1\n".encode("cp1252"))
    dls, said = warnings_of(lambda: from_texts("a.csv", label_col="label", valid="b.csv"))
    assert dls.vocab == ["1", "x"] and [message[:7] for message in said] == ["'a.csv'", "'b.csv'"]
    tagged = SequenceDataLoaders.from_conll([{"tokens": ["thé"], "tags": ["O"]}], valid_pct=0)
    for content in ("thé\n", "thé O\n"):  # Sentences, and CoNLL
        Path("a.txt").write_bytes(content.encode("cp1252"))
        loader, said = warnings_of(lambda: tagged.test_dl("a.txt"))
        assert loader.dataset.table["words"].tolist() == [["thé"]] and len(said) == 1


def test_other_alphabets_and_sheets_are_named():
    Path("a.csv").write_bytes(text(token="молоко").encode("cp1251"))
    with pytest.warns(MLTrainWarning, match="Windows-1252.*encoding='cp1251'"):
        load("a.csv")
    assert load(read_table("a.csv", encoding="cp1251")).vocab.tokens[3:] == ["молоко"]
    with pd.ExcelWriter("a.xlsx") as book:
        for name in ("May", "June"):
            EVENTS.assign(token=name, amount=[1.234, "n/a"] * 12).to_excel(book, sheet_name=name)
    with pytest.raises(MLTrainError, match="sheet='May'"):
        load("a.xlsx")
    dls = load(read_table("a.xlsx", sheet="June", decimal=","))
    assert dls.vocab.tokens[3:] == ["June"] and dls.tokenizer.scaler.centre == [1.234]


def test_numbers_that_may_be_dates():
    serial = (EVENTS["time"] - pd.Timestamp("1899-12-30")) / pd.Timedelta(days=1)
    assert "origin='1899-12-30'" in " ".join(load(EVENTS.assign(time=serial)).notes)
    days = EVENTS["time"].dt.normalize()
    compact = days.dt.strftime("%Y%m%d").astype(int)
    assert_same_data(load(EVENTS.assign(time=compact)), load(EVENTS.assign(time=days)))


TEXTS = ['"Good" café, très bon', "NA", "12", "a;b|c", 'say "no']


def decoded(dls):
    return ["".join(dls.tokenizer.decode(row["input_ids"])) for row in dls.train_ds]


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", " \r\n\r\n".join(TEXTS).encode("cp1252")),
        ("a.TXT", unicodedata.normalize("NFD", "\r".join(TEXTS)).replace(" ", "\xa0").encode()),
        ("a.txt.gz", gzip.compress("\n".join(TEXTS).encode("utf-16"))),
        ("one column.csv", "\n".join(["Text", *TEXTS]).encode()),
        ("from excel.txt", pd.DataFrame({"Text": TEXTS}).to_csv(sep="\t").encode("utf-16")),
        ("unquoted.tsv", "\n".join(f"{x}\t1" for x in ["text", *TEXTS]).encode()),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_text_files(name, data):
    Path(name).write_bytes(data)
    assert decoded(from_texts(name, tokenizer="chars", valid_pct=0)) == TEXTS


def test_fasta_and_a_single_genome():
    Path("a.fa").write_text(";old\n>one a gene\nACGT\nac\n\n>two\r\nGG\n")
    assert decoded(from_texts("a.fa", valid_pct=0)) == ["ACGTAC", "GG"]
    Path("b.fna").write_text(">one\n" + "AC" * 90 + "\n" + "CA" * 10)
    dls = from_texts("b.fna")
    assert decoded(dls) == ["AC" * 90] and dls.valid_ds.n_events == 20
    assert "last 10%" in dls.notes[0]


def test_labels_with_decimal_commas_and_columns_in_another_case():
    Path("a.csv").write_text("TEXT;Score;Is Valid\na b;1,5;no\nb a;-2;no\na a;0,25;yes\n")
    dls = from_texts("a.csv", "text", "score", valid_col="is_valid")
    assert dls.vocab is None and dls.train_ds.labels.tolist() == [1.5, -2]


def test_names_that_look_alike_are_kept_apart_and_pointed_out():
    table = EVENTS.assign(token=["Tea", "tea"] * 12, label=["yes", "no", "Yes.", "no "] * 6)
    dls = load(table, label_col="label")
    assert dls.vocab == ["Yes.", "no", "yes"]
    assert "'Tea' and 'tea'" in dls.notes[0] and "'Yes.' and 'yes'" in dls.notes[-1]


@pytest.mark.parametrize("kind", ["pieces", "bpe", "unigram"])
def test_a_text_that_spells_the_mask_or_pad_token_is_data(kind):
    tokenizer = hub.word_pieces() if kind == "pieces" else hub.trained_tokenizer(kind)
    texts = [f"so {tokenizer.mask_token} good", f"{tokenizer.pad_token} bad", "so good"]
    dls = from_texts(texts, tokenizer=tokenizer, valid_pct=0)
    ids = dls.train_ds.fields["input_ids"].tolist()
    assert tokenizer.mask_token_id not in ids and tokenizer.pad_token_id not in ids
    assert dls.train_ds[2]["input_ids"].tolist() == tokenizer("so good")["input_ids"]


def test_everything_odd_is_in_one_message_and_trains_to_finite_weights():
    table = EVENTS.assign(shop="Ely", fee=2.0, step=np.arange(24.0), nothing=np.nan)
    table.loc[:2, "customer_id"] = [" ", "alone", "7"]
    table.loc[2:6, "amount"] = [np.inf, np.nan, 1.7e308, -1.7e308, 5e-324]
    table.loc[7, "token"], table.loc[8:9, "step"] = "", [np.nan, np.inf]
    roles = dict(value_cols=["amount", "fee", "nothing"], cat_cols="shop", time_features=True)
    with pytest.warns(MLTrainWarning) as said:
        dls = from_events(table, "customer_id", "token", "step", **roles)
    parts = ["1 of 24 events that have no id", "before them: 2", "1 in 'token', 2 in 'amount'"]
    parts += ["23 in 'nothing'", "['fee', 'shop']", "learn from: 1 of 5"]
    assert len(said) == 1 and [x for x in parts if x not in str(said[0].message)] == []
    (learn := masked_learner(dls)).fit(2)
    assert learn.history["loss"].map(np.isfinite).all()
    assert all(param.isfinite().all() for param in learn.model.parameters())


@pytest.mark.parametrize("ids", [[1] * 24, range(24)], ids=["one sequence", "one event each"])
def test_the_smallest_shapes_train(ids):
    dls = load(EVENTS.assign(customer_id=ids))
    assert len(dls.valid_ds.own_events()) == 6 and dls.train_ds.n_events == 18
    (learn := masked_learner(dls)).fit(1)
    assert np.isfinite(learn.final_record[:2]).all()


def test_limits(monkeypatch):
    unique = pd.DataFrame({"id": np.arange(12_000) // 10, "row": np.arange(12_000)})
    with pytest.raises(MLTrainError, match=r"'row' has 10,800 different values .* like an id"):
        from_events(unique, "id", "row")
    for module, name in ((files, "MAX_LINE"), (vocab, "MAX_TOKENS"), (labels, "MAX_CLASSES")):
        monkeypatch.setattr(module, name, 5)
    Path("a.txt").write_text("a\nabcde\r\nab")
    assert len(read_table("a.txt", "text")) == 3
    Path("a.txt").write_text("a\nabcdef\nab")
    for refused, message in [
        (lambda: from_texts("a.txt"), "line of over 5 bytes"),
        (lambda: load(EVENTS), "6 different 'token' values.* limit is 5.* min_freq"),
        (lambda: from_texts(EVENTS, "token", "token"), "8 classes"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            refused()


NAMES = st.text("ab07 ,;|\t\"'\né€.e#-", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(
    rows=st.lists(st.tuples(NAMES, NAMES), min_size=1, max_size=6),
    sep=st.sampled_from(",;\t|"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    end=st.sampled_from(["\n", "\r\n"]),
    title=st.sampled_from(["", "Report\n\n", "a,b;c\n"]),
)
def test_what_csv_writes_is_read_back(tmp_path_factory, rows, sep, encoding, end, title):
    csv.writer(out := io.StringIO(), delimiter=sep, lineterminator=end).writerows(
        [("id", "token"), *rows]
    )
    (path := tmp_path_factory.getbasetemp() / "a.csv").write_bytes(
        (title + out.getvalue()).encode(encoding)
    )
    assert list(read_table(path, ["id", "token"]).itertuples(False, None)) == rows


@given(
    cents=st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=5),
    marks=st.sampled_from([",.", ".,", " ,", "'."]),
    form=st.sampled_from(["{}", "${}", "{} €", "EUR {}"]),
)
def test_written_amounts_are_read_back(cents, marks, form):
    cells = [form.format(f"{x / 100:,.2f}".translate(str.maketrans(",.", marks))) for x in cents]
    assert as_numbers(pd.Series(cells)).tolist() == [x / 100 for x in cents]


@given(
    minutes=st.lists(st.integers(0, 10**7), min_size=1, max_size=4),
    day=st.sampled_from(["%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%Y/%m/%d", "%d %b %Y", "%B %d, %Y"]),
    clock=st.sampled_from([" %H:%M", " %H:%M:%S", " %I:%M %p"]),
)
def test_written_times_are_read_back(minutes, day, clock):
    times = [datetime(2010, 1, 1) + timedelta(minutes=n) for n in minutes]
    cells = pd.Series([time.strftime(day + clock) for time in times])
    cells.attrs["dayfirst"] = day.startswith("%d")
    assert read_times(cells)[0].tolist() == times


def test_a_short_log_with_colour_codes_is_text():
    Path("log.csv").write_bytes("id,line\n1,\x1b[31mé\x1b[0m\n".encode())
    assert read_table("log.csv")["line"].tolist() == ["\x1b[31mé\x1b[0m"]
