"""Who buys within 90 days, and for how much (Online Retail, without cancellations).

At each of two dates, a model is trained on the events before it, and scores every customer seen
by then. The truth and the baselines are computed here with pandas and scikit-learn.
"""

import time
from pathlib import Path

import numpy as np
import pandas as pd
from common import fine_tune_quietly, hardware, parser, read_retail
from sequences import SEEDS
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from mltrain.all import Outcome, SequenceDataLoaders, classifier_learner

DATES, WINDOW = pd.to_datetime(["2011-06-11", "2011-09-10"]), pd.Timedelta(days=90)


def purchases(data: Path) -> pd.DataFrame:
    events = read_retail(data, "events").astype({"time": "datetime64[s]"})
    return events[~events["invoice"].str.startswith("C")]


def customers_at(events: pd.DataFrame, date: pd.Timestamp) -> pd.DataFrame:
    """Recency, frequency and money at `date`; the last window's spend; and what follows."""

    def spend(start: pd.Timestamp) -> pd.Series:
        inside = events[events["time"].between(start, start + WINDOW, inclusive="left")]
        return inside.groupby("customer_id")["amount"].sum()

    past = events[events["time"] < date].groupby("customer_id")
    table = pd.DataFrame({"recency": (date - past["time"].max()) / pd.Timedelta(days=1)})
    table = table.assign(frequency=past["invoice"].nunique(), money=past["amount"].sum())
    table = table.assign(last=spend(date - WINDOW), spend=spend(date))
    return table.assign(buys=table["spend"].notna()).fillna(0)


def regression_auc(events: pd.DataFrame, date: pd.Timestamp) -> float:
    earlier, now = customers_at(events, date - WINDOW), customers_at(events, date)
    model, names = make_pipeline(StandardScaler(), LogisticRegression()), list(now)[:3]
    model.fit(np.log1p(earlier[names]), earlier["buys"])
    return float(roc_auc_score(now["buys"], model.predict_proba(np.log1p(now[names]))[:, 1]))


def run(events: pd.DataFrame, date: pd.Timestamp, target: Outcome, seed: int) -> float:
    """The AUC, or for a sum the mean absolute error, of a model that is trained at `date`."""
    known, truth, start = (
        events[events["time"] < date],
        customers_at(events, date),
        time.process_time(),
    )
    columns = known, "customer_id", "token", "time", "amount"
    dls = SequenceDataLoaders.from_events(
        *columns,
        basket_col="invoice",
        target=target,
        cutoffs="14D",
        until=date,
        seed=seed,
        keep_types=True,
    )
    learn = fine_tune_quietly(classifier_learner(dls, seed=seed), 3)
    found = learn.predict(known, until=date).loc[truth.index]
    if target.what == "any":
        score = roc_auc_score(truth["buys"], found["prob_True"])
    else:
        assert found["label"].min() >= 0
        score = (found["label"] - truth["spend"]).abs().mean()
    weight = float(learn.model.head.aggregates.encoder_weight)
    seconds = f"{time.process_time() - start:.0f} CPU s on {hardware(learn)}"
    print(
        f"{date:%F}, {target.what}, seed {seed}: {score:.4f}; encoder x {weight}; {seconds}",
        flush=True,
    )
    return float(score)


def outcomes(data: Path) -> bool:
    """Whether the model is at least as good as both baselines, on the mean of the two dates."""
    events, rows = purchases(data), {}
    for date in DATES:
        truth = customers_at(events, date)
        row = {"regression's AUC": regression_auc(events, date)}
        row["last window's error"] = (truth["last"] - truth["spend"]).abs().mean()
        for name, target in {
            "AUC": Outcome("90D"),
            "error": Outcome("90D", "sum", "amount"),
        }.items():
            row[name] = np.mean([run(events, date, target, seed) for seed in SEEDS])
        rows[f"{date:%F}"] = row
    table = pd.DataFrame(rows)
    print(table.assign(mean=(mean := table.mean(axis=1))).round(4))
    return bool(
        mean["AUC"] >= mean["regression's AUC"] and mean["error"] <= mean["last window's error"]
    )


if __name__ == "__main__":
    outcomes(parser(__doc__).parse_args().data)
