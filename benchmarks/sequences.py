"""Classifiers on the built-in encoder: DNA and sensors, over three seeds.

Each baseline is a logistic regression, fitted here on the same training part.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd
from common import fine_tune_quietly, hardware, own_split
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mltrain.all import SequenceDataLoaders, classifier_learner

SEEDS, PARTS = (0, 1, 2), ("valid", "test")
Scores = dict[str, float]


def baseline(features: pd.DataFrame, truth: pd.DataFrame, scale: bool = True) -> Scores:
    """`truth` has the label and split of each row of `features`."""
    model = make_pipeline(*[StandardScaler()] * scale, LogisticRegression(max_iter=1000))
    features, train = features.loc[truth.index], truth["split"] == "train"
    model.fit(features[train], truth["label"][train])
    return by_part(accuracy_score, pd.Series(model.predict(features), truth.index), truth)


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
