"""`anomalies` with default settings, beside simple baselines: on HDFS logs, and on planted faults.

Nothing is trained on labels. The seed chooses the validation sequences and the first weights.
"""

import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import fit_quietly, hardware, parser
from sklearn.metrics import f1_score, precision_recall_curve
from sklearn.neighbors import NearestNeighbors

from mltrain.all import (
    MLTrainWarning,
    SequenceDataLoaders,
    masked_learner,
    next_event_learner,
    simulate_logs,
)

SEEDS, EPOCHS, RATE = (0, 1, 2), 4, 0.002


def as_events(blocks: pd.DataFrame) -> pd.DataFrame:
    events = blocks.assign(event=blocks["events"].str.split()).explode("event")
    return events[["sequence_id", "event"]].reset_index(drop=True)


def baselines(train: pd.DataFrame, new: pd.DataFrame, id_col: str) -> dict[str, pd.Series]:
    """Scores by id: a rule for unseen events and short sequences; and that with nearest counts."""
    known, counts = (pd.crosstab(events[id_col], events["event"]) for events in (train, new))
    unseen = counts.drop(columns=known.columns, errors="ignore").sum(axis=1) > 0
    rule = unseen | (counts.sum(axis=1) < known.sum(axis=1).min())
    search = NearestNeighbors(n_neighbors=1, metric="manhattan")
    search.fit(np.log1p(known.drop_duplicates().to_numpy()))
    counts = counts.reindex(columns=known.columns, fill_value=0).to_numpy()
    far = search.kneighbors(np.log1p(counts))[0][:, 0]
    return {"unseen or short": rule.astype(float), "that, or far by counts": 1000 * rule + far}


def judged(
    learn: Any, events: pd.DataFrame, new: pd.DataFrame, id_col: str, rate: float
) -> dict[str, pd.DataFrame]:
    """`score` and `flagged` from each baseline, with its threshold from the learner's own split."""
    held_out = events[id_col].isin(learn.dls.valid_ds.ids)
    normal, found = (baselines(events[~held_out], x, id_col) for x in (events[held_out], new))
    limits = {name: np.quantile(x, 1 - rate, method="weibull") for name, x in normal.items()}
    limits["unseen or short"] = 0
    return {name: x.to_frame("score").assign(flagged=x > limits[name]) for name, x in found.items()}


def f1_scores(found: pd.DataFrame, truth: pd.DataFrame) -> dict[str, float]:
    found, labels, weights = found.loc[truth.index], truth["label"], truth["count"]
    precision, recall, _ = precision_recall_curve(labels, found["score"], sample_weight=weights)
    return {
        "best threshold": np.max(2 * precision * recall / (precision + recall).clip(1e-9)),
        f"rate={RATE}": f1_score(labels, found["flagged"], sample_weight=weights),
    }


def hdfs(data: Path) -> bool:
    """Whether the mean F1 is .976 at the best threshold, and .93 at `RATE`."""
    train = as_events(pd.read_csv(data / "hdfs_logs/train.csv.gz"))
    test = pd.read_csv(data / "hdfs_logs/test.csv.gz")
    new, truth, rows = as_events(test), test.set_index("sequence_id"), {}
    for seed in SEEDS:
        dls = SequenceDataLoaders.from_events(train, "sequence_id", "event", seed=seed)
        start = time.process_time()
        learn = fit_quietly(next_event_learner(dls, seed=seed), EPOCHS)
        trained = time.process_time()
        found = {"mltrain": learn.anomalies(new, rate=RATE)}
        seconds = f"{trained - start:.0f} CPU s to train, {time.process_time() - trained:.1f}"
        print(f"seed {seed}: {seconds} to judge {len(new):,} events", flush=True)
        for name, x in (found | judged(learn, train, new, "sequence_id", RATE)).items():
            rows[name, seed] = f1_scores(x, truth)
    table = pd.DataFrame(rows).T
    means = table.groupby(level=0).mean()
    print(table.sort_index().round(3), means.round(3), hardware(learn), sep="\n")
    return bool((means.loc["mltrain"] >= [0.976, 0.93]).all())


def planted(data: Path | None = None) -> bool:
    """Whether nine in ten of each kind of simulated fault are found, at rate=0.01."""
    rows = {}
    for seed in SEEDS:
        log = simulate_logs(2000, fault_rate=0, seed=seed)
        new = simulate_logs(2000, fault_rate=0.4, seed=100 + seed)
        faults = new.groupby("session")["fault"].first()
        dls = SequenceDataLoaders.from_events(
            log, "session", "event", "time", "size", cat_cols="server", valid_pct=0.2, seed=seed
        )
        found = {}
        for name, factory in {"next event": next_event_learner, "masked": masked_learner}.items():
            learn = fit_quietly(factory(dls, seed=seed, precision="fp32"), EPOCHS)
            found[name] = learn.anomalies(new)
            found[f"{name}, finished=False"] = learn.anomalies(new, finished=False)
        for name, x in (found | judged(learn, log, new, "session", 0.01)).items():
            rows[name, seed] = x["flagged"].groupby(faults).mean()
    means = pd.DataFrame(rows).T.groupby(level=0).mean()
    print("The share that is flagged:", means.round(3).to_string(), hardware(learn), sep="\n")
    return bool(means.loc["next event"].drop("none").min() >= 0.9)


if __name__ == "__main__":
    warnings.simplefilter("ignore", MLTrainWarning)
    runs, options = {"hdfs": hdfs, "planted": planted}, parser(__doc__)
    options.add_argument("--only", nargs="+", default=list(runs), choices=list(runs))
    args = options.parse_args()
    for name in args.only:
        runs[name](args.data)
