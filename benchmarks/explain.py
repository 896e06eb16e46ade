"""Does `explain` find a planted cause, and at what cost? Do thresholds hold on new rows?"""

import argparse
import time
import warnings
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import fine_tune_quietly

from mltrain.all import MLTrainError, MLTrainWarning, SequenceDataLoaders, classifier_learner
from mltrain.objectives.decisions import find_threshold, threshold_scores


def planted(n_ids: int, length: int, copies: Any, seed: int) -> pd.DataFrame:
    """Histories of 50 ordinary tokens, each with so many `copies` of the cause."""
    rng = np.random.default_rng(seed)
    is_cause = rng.random((n_ids, length)).argsort(1) < np.reshape(copies, (-1, 1))
    items = np.where(is_cause, "cause", rng.integers(50, size=(n_ids, length)).astype(str))
    events = pd.DataFrame({"id": np.arange(n_ids).repeat(length), "item": items.ravel()})
    return events.assign(label=is_cause.any(1).repeat(length))


def causes(n_ids: int) -> pd.DataFrame:
    parts = [planted(300, n, np.arange(300) % 2, seed=n) for n in (5, 20, 60)]
    events = pd.concat([part.assign(id=part["id"] + 300 * i) for i, part in enumerate(parts)])
    dls = SequenceDataLoaders.from_events(events, "id", "item", label_col="label")
    learn = classifier_learner(dls, config={"width": 64, "n_layers": 2}, seed=0)
    fine_tune_quietly(learn, 5)
    rows = {}
    for length, n in (8, n_ids), (50, n_ids), (300, n_ids // 2), (3000, n_ids // 10):
        new, start = planted(n, length, 2, seed=1), time.process_time()
        why = learn.explain(new)
        seconds = (time.process_time() - start) / n
        found = (why.groupby("id").head(2)["token"] == "cause").groupby(why["id"]).all()
        one_left = learn.predict(new.drop(new[new["item"] == "cause"].groupby("id").head(1).index))
        rows[length] = {
            "ids": n,
            "answer": why["answer"].mean(),
            "both copies first": found.mean(),
            "effect of a copy": why["effect"][why["token"] == "cause"].mean(),
            "leaving it out alone": why["answer"].mean() - one_left["prob_True"].mean(),
            "CPU s for an id": seconds,
        }
    return pd.DataFrame(rows).T


def thresholds(n_trials: int = 1000) -> pd.DataFrame:
    """Set a threshold on a few rows, and measure it on 100,000 others. About 10% are positive."""

    def drawn(n: int) -> tuple[torch.Tensor, torch.Tensor]:
        odds = torch.randn(n) * 3 - 4.5
        return torch.stack([odds * 0, odds], 1), torch.bernoulli(odds.sigmoid()).long()

    torch.manual_seed(0)
    new, rows = drawn(100_000), []
    for n, goal in [(n, goal) for n in (500, 5000) for goal in ("precision", "recall")]:
        for _ in range(n_trials):
            try:
                found = [find_threshold(*(own := drawn(n)), 1, goal, 0.8, "yes")]
            except MLTrainError:
                continue
            told, true = (threshold_scores(*x, found, ["no", "yes"]).iloc[0] for x in (own, new))
            inside = told[f"{goal}_low"] <= true[goal] <= told[f"{goal}_high"]
            rows.append({"rows": n, "goal": goal, "reached": true[goal], "in the interval": inside})
    return pd.DataFrame(rows).groupby(["rows", "goal"]).agg(["mean", "std", "count"])


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--ids", type=int, default=20)
    warnings.simplefilter("ignore", MLTrainWarning)
    torch.set_num_threads(1)
    print(causes(options.parse_args().ids).round(3).to_string())
    print(thresholds().round(3).to_string())
