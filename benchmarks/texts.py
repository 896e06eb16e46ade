"""Hub models on texts: sentiment, named entities and questions. One seed each."""

import re
import tempfile
import time
from pathlib import Path
from typing import Any

import pandas as pd
import transformers
from common import fine_tune_quietly, hardware
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from mltrain.all import SequenceDataLoaders, classifier_learner, qa_learner, tagger_learner
from mltrain.data.tagged import read_conll
from mltrain.objectives.answer import answer_scores, answer_words
from mltrain.objectives.tag import entity_scores

ROBERTA, MINILM = "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"
PARTS = ("valid", "test")


def show(name: str, scores: dict[str, float], started: float | None = None) -> dict[str, float]:
    seconds = "" if started is None else f"   {time.perf_counter() - started:.0f} s"
    print(
        f"{name:<28}", "   ".join(f"{k} {v:.3f}" for k, v in scores.items()) + seconds, flush=True
    )
    return scores


def read_tweets(data: Path) -> dict[str, pd.DataFrame]:
    return {
        part: pd.read_csv(data / "tweet_sentiment" / f"{part}.csv") for part in ("train", *PARTS)
    }


def accuracies(tweets: dict[str, pd.DataFrame], predict: Any) -> dict[str, float]:
    return {part: (predict(tweets[part]["text"]) == tweets[part]["label"]).mean() for part in PARTS}


def classify(
    tweets: dict[str, pd.DataFrame], model: str, epochs: int, **head: Any
) -> dict[str, float]:
    started = time.perf_counter()
    dls = SequenceDataLoaders.from_texts(
        tweets["train"], "text", "label", model, valid=tweets["valid"]
    )
    learn = fine_tune_quietly(classifier_learner(dls, model, seed=0, **head), epochs)
    print(hardware(learn))
    return show("mltrain", accuracies(tweets, lambda texts: learn.predict(texts)["label"]), started)


def tweets_gem(data: Path) -> bool:
    """roberta-base with the GeM head, for one epoch, must beat TF-IDF by three points."""
    tweets = read_tweets(data)
    counts = make_pipeline(
        TfidfVectorizer(ngram_range=(1, 2), sublinear_tf=True), LogisticRegression(C=10)
    )
    counts.fit(tweets["train"]["text"], tweets["train"]["label"])
    tf_idf, ours = (
        show("TF-IDF", accuracies(tweets, counts.predict)),
        classify(tweets, ROBERTA, 1, pool="gem"),
    )
    return all(ours[part] > tf_idf[part] + 0.03 for part in PARTS)


def peer(tweets: dict[str, pd.DataFrame], epochs: int, **settings: Any) -> dict[str, float]:
    started, names = time.perf_counter(), pd.Index(["negative", "positive"])
    transformers.set_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(MINILM)
    pairs = zip(tweets["train"]["text"], names.get_indexer(tweets["train"]["label"]), strict=True)
    rows = [{**tokenizer(text), "label": label} for text, label in pairs]
    with tempfile.TemporaryDirectory() as folder:
        quiet = dict(save_strategy="no", logging_strategy="no", disable_tqdm=True)
        args = transformers.TrainingArguments(folder, num_train_epochs=epochs, **quiet, **settings)
        trainer = transformers.Trainer(model, args, train_dataset=rows, processing_class=tokenizer)
        trainer.train()
        scores = accuracies(
            tweets,
            lambda texts: names[trainer.predict(list(map(tokenizer, texts))).predictions.argmax(1)],
        )
    return show(f"Trainer, {'our batch and rate' if settings else 'defaults'}", scores, started)


def tweets_peer(data: Path) -> bool:
    """all-MiniLM-L6-v2 with its standard head must be within a point of transformers' best."""
    tweets, epochs = read_tweets(data), 2
    ours = classify(tweets, MINILM, epochs)
    like_ours = dict(per_device_train_batch_size=32, learning_rate=1.1e-4, warmup_steps=0.1)
    peers = [peer(tweets, epochs), peer(tweets, epochs, **like_ours)]
    return all(ours[part] >= theirs[part] - 0.01 for part in PARTS for theirs in peers)


def entities(data: Path) -> bool:
    """The baseline gives each word its most frequent tag in training."""
    files = {part: data / "wnut17" / f"{part}.conll" for part in ("train", *PARTS)}
    tables = {part: read_conll(file) for part, file in files.items()}
    usual = (
        tables["train"]
        .explode(["words", "tags"])
        .value_counts()
        .reset_index()
        .groupby("words")["tags"]
        .first()
    )

    def f1(tag: Any) -> dict[str, float]:
        return {
            part: entity_scores(tag(tables[part]["words"]), tables[part]["tags"])["f1"]
            for part in PARTS
        }

    look_up = show(
        "look-up", f1(lambda rows: [[usual.get(word, "O") for word in row] for row in rows])
    )
    started, dls = (
        time.perf_counter(),
        SequenceDataLoaders.from_conll(files["train"], files["valid"], MINILM),
    )
    learn = fine_tune_quietly(tagger_learner(dls, MINILM, seed=0), 3)
    print(hardware(learn))
    ours = show(
        "mltrain",
        f1(lambda rows: learn.predict(rows).groupby("sentence")["tag"].agg(list)),
        started,
    )
    return all(ours[part] > 2 * look_up[part] for part in PARTS)


def overlap_answer(question: str, context: str) -> str:
    """The sentence that shares most words with the question, without those words."""
    asked = set(answer_words(question))
    sentences = map(answer_words, re.split(r"(?<=[.!?])\s+", context))
    best = max(sentences, key=lambda words: len(asked.intersection(words)))
    return " ".join(word for word in best if word not in asked)


def questions(data: Path) -> bool:
    """862 training questions are few: the usual SQuAD run has a hundred times as many."""
    started, folder = time.perf_counter(), data / "xquad_en"
    dls = SequenceDataLoaders.from_squad(folder / "train.json", folder / "valid.json", MINILM)
    table = dls.valid_ds.table

    def scores(answers: Any) -> dict[str, float]:
        return dict(pd.DataFrame(map(answer_scores, answers, table["answers"])).mean())

    overlap = show("word overlap", scores(map(overlap_answer, table["question"], table["context"])))
    learn = fine_tune_quietly(qa_learner(dls, MINILM, seed=0), 3)
    print(hardware(learn))
    return (
        show("mltrain", scores(learn.predict(table)["answer"]), started)["f1"] > 1.5 * overlap["f1"]
    )
