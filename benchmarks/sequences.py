"""Classifiers on the built-in encoder: purchases, DNA and sensors, over three seeds.

Each baseline is a logistic regression, fitted here on the same training part.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import fine_tune_quietly, fit_quietly, hardware, own_split
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mltrain.all import SequenceDataLoaders, classifier_learner, masked_learner

SEEDS, PARTS, CUT_OFF = (0, 1, 2), ("valid", "test"), "2011-09-10"
Scores = dict[str, float]


def baseline(
    features: pd.DataFrame, truth: pd.DataFrame, auc: bool = False, scale: bool = True
) -> Scores:
    """`truth` has the label and split of each row of `features`."""
    model = make_pipeline(*[StandardScaler()] * scale, LogisticRegression(max_iter=1000))
    features, train = features.loc[truth.index], truth["split"] == "train"
    model.fit(features[train], truth["label"][train])
    found = model.predict_proba(features)[:, 1] if auc else model.predict(features)
    return by_part(roc_auc_score if auc else accuracy_score, pd.Series(found, truth.index), truth)


def by_part(score: Callable[..., Any], found: pd.Series, truth: pd.DataFrame) -> Scores:
    parts = {part: truth[truth["split"] == part]["label"] for part in PARTS}
    return {part: float(score(labels, found[labels.index])) for part, labels in parts.items()}


def report(runs: dict[str, list[Scores]], learn: Any) -> pd.DataFrame:
    """Print each seed's scores, and give their means."""
    means = pd.DataFrame({name: pd.DataFrame(scores).mean() for name, scores in runs.items()}).T
    for name, scores in runs.items():
        cells = (
            f"{part} {means[part][name]:.3f} {[round(s[part], 3) for s in scores]}"
            for part in PARTS
        )
        print(f"{name:<14}", "   ".join(cells))
    print(hardware(learn), end="\n\n")
    return means


def repurchase(data: Path) -> bool:
    """Who buys again after the cut-off? Pre-training sees the training customers, before it."""
    folder = data / "online_retail"
    events = pd.read_csv(
        folder / "repurchase_events.csv.gz",
        dtype={"token": str, "invoice": str},
        parse_dates=["time"],
    )
    truth = pd.read_csv(folder / "repurchase_labels.csv", index_col="customer_id")
    by_id = events.groupby("customer_id")
    recency = (pd.Timestamp(CUT_OFF) - by_id["time"].max()) / pd.Timedelta(days=1)
    rfm = pd.concat(
        [recency, by_id["invoice"].nunique(), by_id["amount"].sum().clip(lower=0)], axis=1
    )
    runs = {
        "RFM": [baseline(np.log1p(rfm), truth, auc=True)],
        "from scratch": [],
        "pre-trained": [],
    }
    columns = own_split(events), "customer_id", "token", "time", "amount"
    for seed in SEEDS:
        options: dict[str, Any] = dict(
            until=CUT_OFF, valid_col="valid", time_features=True, seed=seed, basket_col=False
        )
        encoder = masked_learner(SequenceDataLoaders.from_events(*columns, **options), seed=seed)
        dls = SequenceDataLoaders.from_events(*columns, labels=truth["label"], **options)
        for name, model in {"from scratch": None, "pre-trained": fit_quietly(encoder, 5)}.items():
            learn = fine_tune_quietly(classifier_learner(dls, model, seed=seed), 3)
            runs[name].append(by_part(roc_auc_score, learn.predict(events)["prob_1"], truth))
    means = report(runs, learn).mean(axis=1)
    return bool(means.idxmax() == "pre-trained")


def accuracies(
    dls: Any, src: pd.DataFrame, truth: pd.DataFrame, epochs: int, reference: Scores
) -> bool:
    runs = {"baseline": [reference], "mltrain": []}
    for seed in SEEDS:
        learn = fine_tune_quietly(classifier_learner(dls, seed=seed), epochs)
        runs["mltrain"].append(by_part(accuracy_score, learn.predict(src)["label"], truth))
    means = report(runs, learn)
    return bool((means.loc["mltrain"] >= means.loc["baseline"]).all())


def dna(data: Path) -> bool:
    """Is there a splice junction in the middle of 60 letters?"""
    genes = pd.read_csv(data / "splice_dna" / "sequences.csv", index_col="id")
    letters = pd.get_dummies(pd.DataFrame(map(list, genes["sequence"]), genes.index))
    dls = SequenceDataLoaders.from_texts(own_split(genes), "sequence", "label", valid_col="valid")
    return accuracies(dls, genes, genes, 5, baseline(letters, genes, scale=False))


def vowels(data: Path) -> bool:
    """Which of nine speakers is it? Twelve channels, and no tokens."""
    series = pd.read_csv(data / "japanese_vowels" / "series.csv.gz")
    channels, truth = (
        [f"c{i}" for i in range(1, 13)],
        series.groupby("id")[["label", "split"]].first(),
    )
    moments = series.groupby("id")[channels].agg(["mean", "std"]).set_axis(range(24), axis=1)
    dls = SequenceDataLoaders.from_events(
        own_split(series), "id", None, "step", channels, "label", valid_col="valid"
    )
    return accuracies(dls, series, truth, 20, baseline(moments, truth))
