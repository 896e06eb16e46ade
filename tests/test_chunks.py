"""A table that is read in chunks has the cells and the refusals of one that is read whole."""

import gzip
import warnings
from pathlib import Path

import pandas as pd
import pytest
from test_files import EVENTS, FORMATS, HEADER, SPELLINGS, text

from mltrain.all import MLTrainError, read_table
from mltrain.read.tables import read_chunks

NAMES = list(EVENTS)


def assert_same(src, names=NAMES, n_rows=3, **options):
    with warnings.catch_warnings(record=True, action="always") as said:
        whole, n_said = read_table(src, names, **options), len(said)
        chunks = list(read_chunks(src, names, n_rows, Path(), **options))
    assert [str(x.message) for x in said[n_said:]] == [str(x.message) for x in said[:n_said]]
    assert len(chunks) > 1 and max(map(len, chunks)) <= 1.5 * n_rows
    assert all(chunk.attrs == whole.attrs for chunk in chunks)
    pd.testing.assert_frame_equal(pd.concat(chunks), whole)


# One parser reads a NUL as a space at once, and the other leaves that to `as_names`.
@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in SPELLINGS if name != "nul"])
def test_any_spelling(name):
    data = SPELLINGS[name]
    Path("a.csv").write_bytes(data.encode() if isinstance(data, str) else data)
    assert_same("a.csv")


@pytest.mark.parametrize("name", FORMATS)
def test_any_format(name):
    FORMATS[name](Path(name))
    assert_same(name)


def test_positions_a_long_separator_lines_and_a_counting_index():
    Path("a.dat.gz").write_bytes(gzip.compress(b'7::"a::b"::1\n8::tea::2\n' * 5))
    assert_same("a.dat.gz", [0, 1], dayfirst=True)
    Path("a.txt").write_text('one, two\n\n"three\n' * 5)
    assert_same("a.txt", ["text"])
    EVENTS.rename_axis("line").to_parquet("a.parquet")
    assert_same("a.parquet")


def test_a_partitioned_folder_with_an_empty_file_and_a_missing_column():
    for day, rows in {"2": EVENTS[:7], "10": EVENTS[7:].drop(columns="amount")}.items():
        Path(f"all/day={day}/shop=00{day}").mkdir(parents=True)
        rows.to_csv(f"all/day={day}/shop=00{day}/a.csv", index=False)
    Path("all/day=2/shop=002/b.csv").touch()
    assert_same("all")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "cp1252"])
def test_an_accent_after_the_first_megabyte(encoding):
    words = ["green tea " * 100] * 1100 + ["thé€" * 250] * 1700
    Path("a.txt").write_bytes("\n".join(words).encode(encoding))
    assert_same("a.txt", ["text"], 1000)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a.csv": ""}, "is empty"),
        ({"a.csv": text() * 5 + "1,2024-01-01,tea,1,234,5\n"}, "Row 126 .* more cells"),
        ({"a.csv": text() + '1,2024-01-01,tea,"1\n'}, "'a.csv'.* opens a quote"),
        ({"a.jsonl": '{"token": 1}\n' * 7 + "{"}, "Line 8 of 'a.jsonl'"),
        ({"a.csv": text(), "b.csv": text().replace("token", "item")}, "different columns"),
        ({"a.parquet": HEADER}, "Could not read 'a.parquet'"),
    ],
)
def test_a_broken_file_is_refused_with_the_true_place(files, message):
    for name, content in files.items():
        Path(name).write_text(content, "utf-8")
    with pytest.raises(MLTrainError, match=message):
        list(read_chunks(list(files), NAMES, 3, Path()))
