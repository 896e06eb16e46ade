import copy
import gzip
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch
from hub import review_loaders, reviews, saved, tiny, trained_tokenizer, word_pieces
from packaging.version import Version

from mltrain.all import MLTrainError, MLTrainWarning, SequenceDataLoaders

from_texts = SequenceDataLoaders.from_texts


def rows_of(data, name="input_ids"):
    return [data[i][name].tolist() for i in range(len(data))]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
@pytest.mark.parametrize("names", [["text"], ["text", "other"]])
@pytest.mark.parametrize("max_len", [9, 10, 200])
@pytest.mark.filterwarnings("ignore:Cut")
def test_rows_equal_those_of_transformers(kind, names, max_len):
    odd_room = len(names) == 2 and max_len == 9 and kind != "wordpiece"
    if odd_room and Version(version("tokenizers")) < Version("0.23.3"):
        pytest.skip("the reference gives the odd token of a cut pair to the other text")
    tokenizer = word_pieces() if kind == "wordpiece" else trained_tokenizer(kind)
    table = reviews(30).assign(other=reviews(30, seed=1)["text"])
    dls = from_texts(table, names, "label", tokenizer, max_len=max_len, valid_pct=0)
    expected = tokenizer(
        *(list(table[name]) for name in names), truncation=True, max_length=max_len
    )
    for name in set(expected) - {"attention_mask"}:
        assert rows_of(dls.train_ds, name) == expected[name]


def test_every_source_gives_the_same_rows():
    table = reviews(20)
    table.to_csv("a.csv", index=False, sep=";", encoding="utf-8-sig"), table.to_parquet("a.parquet")
    dataset = datasets.Dataset.from_pandas(table).class_encode_column("label")
    expected = review_loaders(table)
    for src in ("a.csv", Path("a.parquet"), dataset, table.to_dict("records")):
        found = review_loaders(src)
        assert rows_of(found.valid_ds) == rows_of(expected.valid_ds) and found.vocab == [
            "no",
            "yes",
        ]
        assert found.valid_ds.labels.equal(expected.valid_ds.labels)
    lines = "\r\n\r\n".join(table["text"])
    (
        Path("a.txt").write_bytes(lines.encode("utf-16")),
        Path("a.txt.gz").write_bytes(gzip.compress(lines.encode())),
    )
    for src in ("a.txt", "a.txt.gz", list(table["text"]), table["text"]):
        assert rows_of(review_loaders(src, None).train_ds) == rows_of(
            review_loaders(table, None).train_ds
        )


def test_batches_are_padded_to_their_longest_and_the_split_is_stratified():
    table = reviews(200).assign(label=["rare"] * 10 + ["only"] + ["usual"] * 189)
    for seed in range(5):
        dls = review_loaders(table, valid_pct=0.1, seed=seed)
        assert dls.valid_ds.labels.bincount().tolist() == [0, 1, 19]
    masks = [batch["attention_mask"] for batch in dls.train]
    assert (
        all(mask[:, -1].any() for mask in masks)
        and torch.cat([m.flatten() for m in masks]).float().mean() > 0.97
    )


def test_long_texts_are_cut_for_labels_and_windows_without():
    table = pd.DataFrame({"text": ["so " * 20 + "good", "bad"] * 2, "label": [0, 1] * 2})
    with pytest.warns(MLTrainWarning, match="Cut 2 of 4 texts to max_len=8"):
        review_loaders(table, max_len=8)
    dls = review_loaders(table, None, max_len=8, valid_pct=0.25)
    rows = rows_of(dls.train_ds) + rows_of(dls.valid_ds)
    assert all(row[0] == 2 and row[-1] == 3 and len(row) <= 8 for row in rows)
    assert sum(len(row) - 2 for row in rows) == 44 and set(dls.train_ds.ids).isdisjoint(
        dls.valid_ds.ids
    )


@pytest.mark.parametrize(
    ("split", "text", "pieces"),
    [
        (None, "ACGTA", list("ACGTA")),
        ("2-mers", "ACGTA", ["AC", "GT", "A"]),
        (None, "NA null [MASK] 007 größe", ["NA", "null", "[", "MASK", "]", "007", "größe"]),
    ],
)
def test_vocabularies_of_characters_kmers_and_words(split, text, pieces):
    dls = from_texts([text] * 2, tokenizer=split, valid_pct=0)
    assert dls.tokenizer.decode(dls.train_ds[0]["input_ids"]) == pieces


def test_added_tokens_stay_whole_and_the_callers_tokenizer_is_not_changed():
    tokenizer = word_pieces()
    before = copy.deepcopy(tokenizer)
    for given in (tokenizer, "words"):
        dls = from_texts(["so <url> good"], tokenizer=given, added_tokens=["<url>"], valid_pct=0)
        assert len(dls.tokenizer) - 1 in rows_of(dls.train_ds)[0]
    assert tokenizer.backend_tokenizer.to_str() == before.backend_tokenizer.to_str()
    assert review_loaders().tokenizer("so good") == tokenizer("so good")


def test_empty_texts_and_missing_labels_are_left_out_and_counted():
    table = pd.DataFrame(
        {"text": ["good", " ", None, "bad", "so"], "label": ["a", "a", "b", "b", None]}
    )
    with pytest.warns(
        MLTrainWarning, match="2 of 5 texts that are empty.*row 1.*1 of 3 texts with no label"
    ):
        assert len(review_loaders(table, valid_pct=0).train_ds) == 2


def test_three_forms_of_several_labels_agree():
    table = pd.DataFrame({"text": ["good", "bad", "so"], "list": [["b", "a"], ["b"], []]})
    table = table.assign(cell=["b; a", "b", None], a=[1, 0, 0], b=["yes", "yes", "no"])
    for label_col, delim in [("list", None), ("cell", ";"), (["a", "b"], None)]:
        dls = review_loaders(table, label_col, label_delim=delim, valid_pct=0)
        assert (dls.vocab, dls.train_ds.labels.tolist()) == (["a", "b"], [[1, 1], [0, 1], [0, 0]])


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: from_texts(reviews(), "txt"), "Did you mean 'text'"),
        (lambda: from_texts("absent.txt"), "no file"),
        (lambda: from_texts("absent"), "no file"),
        (lambda: from_texts(["", " "]), "Every text"),
        (lambda: from_texts({"train": reviews()}), "one part"),
        (lambda: review_loaders(tokenizer="./absent"), "no folder here"),
        (
            lambda: review_loaders(tokenizer=tiny().save_pretrained("bare") or "bare"),
            "has no tokenizer",
        ),
        (lambda: review_loaders(tokenizer=3), "cannot split texts"),
        (lambda: review_loaders(tokenizer=saved(), max_len=2), "no room"),
        (lambda: review_loaders(reviews().assign(label=[[0.5, 2.0]] * 96)), "one model for each"),
    ],
)
def test_bad_input_is_refused_by_name(attempt, message):
    with pytest.raises(MLTrainError, match=message):
        attempt()


@pytest.mark.slow
def test_texts_of_ones_own_vocabulary_need_no_transformers():
    code = """
import sys; sys.modules.update(dict.fromkeys(["transformers", "tokenizers", "peft", "onnxscript"]))
import pandas as pd, pytest
from mltrain.all import *
genes = pd.DataFrame({"text": ["ACGT", "TTGA"] * 5, "label": [0, 1] * 5})
encoder = masked_learner(dls := SequenceDataLoaders.from_texts(genes, label_col="label"))
encoder.fit(1), encoder.fill_mask("AC[MASK]T")
learn = classifier_learner(dls, encoder)
learn.fine_tune(1), load_pretrained(learn.save_pretrained("saved")).predict("ACGT")
for attempt in (lambda: classifier_learner(dls, "a/b"), lambda: learn.export_onnx("a.onnx")):
    with pytest.raises(MLTrainError, match="pip install"): attempt()
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_labels_keep_their_type_and_a_file_gives_the_same_classes():
    table = reviews(48)
    assert review_loaders(table.assign(label=["250.1", "250.10"] * 24)).vocab == ["250.1", "250.10"]
    for labels in ([0, 1], [False, True]):
        table.assign(label=labels * 24).to_csv("a.csv")
        for train in ("a.csv", table.assign(label=labels * 24)):
            assert repr(review_loaders(train, valid="a.csv").vocab) == repr(labels)
    table.assign(label=[*(i + 0.5 for i in range(47)), "?"]).to_csv("a.csv")
    with pytest.raises(MLTrainError, match=r"row 48 has '\?'"):
        review_loaders("a.csv")


def test_several_files_and_half_an_emoji():
    Path("a.txt").write_text("so good\nso bad"), Path("b.txt").write_text("dull")
    assert len(from_texts(["a.txt", Path("b.txt")], valid_pct=0).train_ds) == 3
    assert from_texts(["good \ud83d"], valid_pct=0).train_ds.lengths.tolist() == [2]
