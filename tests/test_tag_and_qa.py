import json
import os
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from hub import sentences, squad, tiny, trained_tokenizer, word_pieces

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    load_pretrained,
    qa_learner,
    tagger_learner,
)
from mltrain.data.tagged import read_conll
from mltrain.objectives.answer import answer_scores
from mltrain.objectives.tag import entities, entity_scores

from_conll, from_squad = SequenceDataLoaders.from_conll, SequenceDataLoaders.from_squad
TOKENIZERS = {
    "wordpiece": word_pieces,
    "bpe": lambda: trained_tokenizer("bpe"),
    "unigram": lambda: trained_tokenizer("unigram"),
}


@pytest.mark.parametrize("kind", TOKENIZERS)
@pytest.mark.parametrize("max_len", [9, 99])
def test_each_word_has_its_tag_on_its_first_piece_once(kind, max_len):
    tokenizer, rows = TOKENIZERS[kind](), sentences(6)
    dls = from_conll(rows, tokenizer=tokenizer, max_len=max_len, valid_pct=0)
    fields = dls.train_ds.fields
    marked = fields["labels"] != -100
    assert [dls.vocab[i] for i in fields["labels"][marked]] == [
        tag for row in rows for tag in row["tags"]
    ]
    words = [" " * bool(i) + word for row in rows for i, word in enumerate(row["tokens"])]
    pieces = [tokenizer(word, add_special_tokens=False)["input_ids"] for word in words]
    firsts = [next(i for i in ids if tokenizer.convert_ids_to_tokens(i) != "Ġ") for ids in pieces]
    assert dls.train_ds.lengths.max() <= max_len
    assert [tokenizer.decode(i).strip() for i in fields["input_ids"][marked]] == [
        tokenizer.decode(i).strip() for i in firsts
    ]


def test_conll_files_and_data_sets_give_the_same_rows():
    rows = sentences(8)
    lines = ["\r\n".join(f"{w} NN {t}" for w, t in zip(*row.values(), strict=True)) for row in rows]
    Path("a.txt").write_bytes(
        ("-DOCSTART- -X- O\r\n\r\n" + "\r\n \t\r\n".join(lines)).encode("utf-8-sig")
    )
    names = datasets.ClassLabel(names=["I-city", "O", "B-who", "B-city"])
    features = datasets.Features(
        tokens=datasets.List(datasets.Value("string")), tags=datasets.List(names)
    )
    expected = from_conll(rows, tokenizer=word_pieces())
    for src in ("a.txt", datasets.Dataset.from_list(rows, features)):
        torch.testing.assert_close(
            from_conll(src, tokenizer=word_pieces()).train_ds.fields, expected.train_ds.fields
        )
    Path("b.conll").write_text("Ada\tO\nflew\n")
    with pytest.raises(MLTrainError, match="Line 2"):
        from_conll("b.conll")
    with pytest.warns(MLTrainWarning, match="B-new.*not in the training"):
        from_conll(rows, [{"tokens": ["so"], "tags": ["B-new"]}], word_pieces())


def test_every_tagging_scheme_gives_the_same_entities():
    schemes = ["B-a I-a B-a O B-b", "I-a I-a B-a O I-b", "B-a E-a S-a O S-b", "B-a L-a U-a O U-b"]
    assert all(
        entities(tags.split()) == [("a", 0, 1), ("a", 2, 2), ("b", 4, 4)] for tags in schemes
    )
    found = entity_scores([["B-a", "O", "B-a", "O", "O"]], [schemes[0].split()])
    assert found == pytest.approx({"precision": 1 / 2, "recall": 1 / 3, "f1": 0.4})


@pytest.mark.skipif(not os.environ.get("MLTRAIN_DATA"), reason="set MLTRAIN_DATA to the data sets")
def test_wnut_has_its_published_counts():
    table = read_conll(Path(os.environ["MLTRAIN_DATA"], "wnut17/train.conll"))
    assert (
        len(table),
        table["words"].map(len).sum(),
        table["tags"].map(entities).map(len).sum(),
    ) == (3394, 62730, 1975)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 8])
def test_a_tagger_learns_and_transformers_finds_the_same_entities(lora):
    dls = from_conll(sentences(), tokenizer=word_pieces(), bs=8, max_len=9)
    learn = tagger_learner(dls, tiny(initializer_range=0.1), lora=lora, seed=0, precision="fp32")
    assert learn.validate()[-1] < 0.5
    learn.fine_tune(8, 5e-3)
    assert learn.validate()[1:] == [1, 1, 1] and (shown := learn.show_results())["true"].equals(
        shown["predicted"]
    )
    text, loaded = "Maxly flew to  New York", load_pretrained(learn.save_pretrained("saved"))
    theirs = transformers.pipeline("token-classification", "saved", aggregation_strategy="first")(
        text
    )
    found = loaded.entities([text])
    assert found[["type", "start", "end"]].to_numpy().tolist() == [
        [e["entity_group"], e["start"], e["end"]] for e in theirs
    ]
    assert list(found["text"]) == ["Maxly", "New York"]
    words = loaded.predict([["Ada", "\u200b", *["very"] * 12, "to", "Oslos"], text.split()])
    assert list(words["sentence"]) == [0] * 16 + [1] * 5 and words["tag"][1] == "O"
    np.testing.assert_allclose(words["prob"][16:], learn.predict(text)["prob"], atol=1e-5)


@pytest.mark.parametrize("kind", TOKENIZERS)
def test_every_answer_is_whole_in_some_window(kind):
    Path("a.json").write_text(json.dumps(squad(30)))
    tokenizer = TOKENIZERS[kind]()
    data = from_squad("a.json", tokenizer=tokenizer, max_len=32, valid_pct=0).train_ds
    found = {i: set() for i in range(30)}
    for row, (start, end) in enumerate(data.labels.tolist()):
        found[data.ids[row]] |= (
            {tokenizer.decode(data[row]["input_ids"][start : end + 1]).strip().lower()}
            if start
            else set()
        )
    assert list(found.values()) == [
        set(map(str.lower, answers)) for answers in data.table["answers"]
    ]
    assert len(data) > 30 and data.lengths.max() == 32


def test_answers_that_are_misplaced_or_absent_and_files_that_are_not_squad():
    rows = [
        {
            "question": "who?",
            "context": "ada and max and ada",
            "answers": {"text": [a], "answer_start": [14]},
        }
        for a in ("ada", "oslo")
    ]
    with pytest.warns(MLTrainWarning, match="1 of 2 questions whose answer is not in"):
        assert from_squad(
            datasets.Dataset.from_list(rows), tokenizer=word_pieces(), valid_pct=0
        ).train_ds.labels.tolist() == [[8, 8]]
    Path("a.json").write_text("[1]")
    with pytest.raises(MLTrainError, match="SQuAD's format"):
        from_squad("a.json")
    with pytest.raises(MLTrainError, match="from_squad"):
        qa_learner(from_conll(sentences()))


@pytest.mark.parametrize(
    ("guess", "answers", "exact", "f1"),
    [
        ("The Cat!", ["dog", "a cat"], 1, 1),
        ("cat cat sat", ["cat sat down"], 0, 2 / 3),
        ("dog, a cat", ["the cat", "cat sat down"], 0, 2 / 3),
        ("", ["cat"], 0, 0),
        ("cat", [], 0, 0),
        ("", [], 1, 1),
    ],
)
def test_answer_scores_equal_arithmetic_by_hand(guess, answers, exact, f1):
    assert answer_scores(guess, answers) == pytest.approx({"exact_match": exact, "f1": f1})


@pytest.mark.slow
def test_an_answerer_learns_across_windows_abstains_and_leaves_for_transformers():
    dls = from_squad(squad(), tokenizer=word_pieces(), max_len=16, valid_pct=0.2)
    learn = qa_learner(dls, tiny(), seed=0, precision="fp32")
    assert learn.validate()[-1] < 0.7
    learn.fine_tune(6, 5e-3)
    assert learn.validate()[1:] == [1, 1] and len(learn.show_results(max_n=4)) == 4
    assert learn.validate(dl=dls.valid.new(bs=1))[0] == pytest.approx(learn.validate()[0], 1e-4)
    contexts = [
        "so very " * 20 + "flew to New  York .",
        "so very flew to . good",
        "flew to Oslos .",
    ]
    found = load_pretrained(learn.save_pretrained("saved")).predict(["who?"] * 3, contexts)
    assert list(found["answer"]) == ["New  York", "", "Oslos"] and found["start"][0] == 168
    batch = transformers.AutoTokenizer.from_pretrained("saved")(
        "who?", contexts[2], return_tensors="pt"
    )
    theirs = transformers.AutoModelForQuestionAnswering.from_pretrained("saved")(**batch)
    prob = theirs.start_logits.softmax(1).max() * theirs.end_logits.softmax(1).max()
    assert found["prob"][2] == pytest.approx(prob.item(), 1e-4)


@pytest.mark.parametrize("line", ["{i}\t{w}\t{t}", "{t} {w}", "{i}\t{w}\t_\t{t}" + "\t_" * 6])
def test_other_layouts_of_conll_files(line):
    (row,) = sentences(1)
    pairs = enumerate(zip(*row.values(), strict=True), 1)
    Path("a.txt").write_text(
        "# text = x\n" + "\n".join(line.format(i=i, w=w, t=t) for i, (w, t) in pairs)
    )
    assert read_conll("a.txt").iloc[0].tolist() == list(row.values())
    learn = tagger_learner(from_conll("a.txt", "a.txt"))
    for src in ("a.txt", row["tokens"]):
        assert list(learn.predict(src).query("sentence == 0")["word"]) == row["tokens"]
    assert learn.validate(dl=learn.dls.test_dl("a.txt", with_labels=True)) == learn.validate()


def test_a_stray_tag_is_named_and_other_tags_are_scored_by_word():
    with pytest.warns(MLTrainWarning, match=r"\['0'\]"):
        learn = tagger_learner(
            from_conll([{"tokens": ["so"], "tags": ["0"]}, *sentences()], valid_pct=0)
        )
    assert learn.metrics[-1].name == "f1"
    learn = tagger_learner(from_conll([{"tokens": ["ada", "flew"], "tags": ["NOUN", "VERB"]}] * 9))
    learn.fine_tune(8)
    assert (learn.metrics[0].name, learn.validate()[1]) == ("accuracy", 1)
    with pytest.raises(MLTrainError, match="mark no entities"):
        learn.entities("ada flew")


def test_flat_tables_of_questions():
    table = pd.DataFrame(
        {
            "question": "who?",
            "context": "Canada met ada and ada",
            "answer": "ada",
            "answer_start": [None, 19],
        }
    )
    dls = from_squad(table, valid_pct=0)
    assert list(dls.train_ds.table["span"]) == [(11, 14), (19, 22)]
    Path("a.txt").write_text("ada")
    assert (
        list(qa_learner(dls).predict(table[["question"]], Path("a.txt"))["answer"]) == ["ada"] * 2
    )
    with pytest.raises(MLTrainError, match="No answer is in its context"):
        from_squad(table.assign(answer="['ada']"))
