"""Fraud on simulated cards at 1 in 1,000: `tagger_learner` beside `compare_baselines`' models."""

import argparse
import time

import pandas as pd
from common import fine_tune_quietly, hardware
from sklearn.metrics import average_precision_score

from mltrain.all import SequenceDataLoaders, simulate_cards, tagger_learner


def one_run(seed: int, n_cards: int, epochs: int) -> tuple[pd.DataFrame, str]:
    """Train with defaults on one simulation, and score on another of the same size."""
    train, test = (simulate_cards(n_cards, seed=100 + 2 * seed + part) for part in range(2))
    roles = dict(cat_cols="country", event_label_col="is_fraud", time_features=True)
    dls = SequenceDataLoaders.from_events(train, "card", "shop", "time", "amount", **roles)
    start = time.process_time()
    learn = fine_tune_quietly(tagger_learner(dls, seed=seed), epochs)
    trained = time.process_time()
    probs = learn.predict(test)["prob_True"]
    predicted = time.process_time()
    table = learn.compare_baselines(dl=dls.test_dl(test, with_labels=True))
    print(
        f"Seed {seed}: {len(train):,} payments, {train['is_fraud'].sum()} frauds. {table.verdict}"
    )
    found = pd.DataFrame(table[["average precision", "AUC"]])
    found.loc["model", "average precision"] = average_precision_score(test["is_fraud"], probs)
    found.loc["model", "predicted / true frauds"] = probs.sum() / test["is_fraud"].sum()
    found.loc["model", "CPU s to train"] = trained - start
    found.loc["model", "CPU s to predict"] = predicted - trained
    return found, hardware(learn)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cards", type=int, default=2000)
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    tables, machines = zip(
        *(one_run(seed, args.cards, args.epochs) for seed in range(args.seeds)), strict=True
    )
    by_name = pd.concat(tables).groupby(level=0, sort=False)
    print(by_name.agg(["mean", "min", "max"]).T.round(3).to_string())
    print(machines[0])
