"""A small job for each factory and each kind of data."""

import numpy as np
from helpers import shopper_loaders
from hub import pairs, review_loaders, reviews, sentences, squad, tiny, word_pieces

from mltrain.all import (
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
    qa_learner,
    seq2seq_learner,
    simulate_shoppers,
    tagger_learner,
    to_long,
    to_seq2seq,
)


def events(**options):
    table = simulate_shoppers(40).assign(number=lambda rows: rows["customer_id"] / 7)
    more = dict(cat_cols="anomaly_kind", static_cols="segment", time_features=True, bs=8)
    return shopper_loaders(table, **more, **options), table[:60]


def series():
    waves = np.sin(np.arange(40)[:, None, None] + np.arange(12)[:, None] * [0.3, 0.7])
    return SequenceDataLoaders.from_tensors(None, values=waves, bs=8), waves[:4]


def texts(label_col="label"):
    table = reviews(48).assign(size=lambda rows: rows["text"].str.len() / 7)
    table["both"] = list(zip(table["label"], table["thing"], strict=True))
    return review_loaders(table, label_col), table["text"][:5].tolist()


def read(constructor, rows, src, **options):
    return constructor(rows, tokenizer=word_pieces(), valid_pct=0.25, bs=8, **options), src


def long_writer():
    return to_seq2seq(
        to_long(tiny(), 64, window=8, tokenizer=word_pieces()), tokenizer=word_pieces()
    )


S = SequenceDataLoaders
QUESTION = [{"question": "who?", "context": "so very flew to Oslos . good"}]
# The factory, its loaders and new data, its model, its options, and the method that answers
FACTORIES = {
    "masked events": (masked_learner, events, None, {}, "score"),
    "masked series": (masked_learner, series, None, {}, "score"),
    "masked texts": (masked_learner, lambda: texts(None), tiny, {}, "embed"),
    "classes of events": (
        classifier_learner,
        lambda: events(label_col="label"),
        None,
        {},
        "predict",
    ),
    "numbers of events": (
        classifier_learner,
        lambda: events(label_col="number"),
        None,
        {},
        "predict",
    ),
    "classes of texts": (classifier_learner, texts, tiny, {"pool": "gem"}, "predict"),
    "several classes": (classifier_learner, lambda: texts("both"), tiny, {}, "predict"),
    "adapters": (
        classifier_learner,
        lambda: texts("size"),
        lambda: tiny(initializer_range=0.2),
        {"lora": 2},
        "predict",
    ),
    "tags": (
        tagger_learner,
        lambda: read(S.from_conll, sentences(32), "Ada flew to Oslos"),
        tiny,
        {},
        "predict",
    ),
    "answers": (
        qa_learner,
        lambda: read(S.from_squad, squad(24), QUESTION, max_len=32),
        tiny,
        {},
        "predict",
    ),
    "long pairs": (
        seq2seq_learner,
        lambda: read(S.from_pairs, pairs(24), ["the cast was bad"], max_target_len=6),
        long_writer,
        {},
        "generate",
    ),
}
