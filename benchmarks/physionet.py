"""Deaths in intensive care (PhysioNet 2012), with default settings.

The baseline is boosting on aggregates of each kind of measurement, fitted here on the same
training part.
"""

import time
from pathlib import Path

import pandas as pd
from common import fine_tune_quietly, own_split, parser
from sequences import SEEDS, Scores, by_part, report
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from mltrain.all import SequenceDataLoaders, classifier_learner


def boosting(events: pd.DataFrame, truth: pd.DataFrame) -> Scores:
    values = events.sort_values("minute", kind="stable").groupby(["stay", "token"])["value"]
    features = values.agg(["first", "last", "min", "max", "mean", "count"]).unstack()
    features, train = features.reindex(truth.index).to_numpy(), truth["split"] == "train"
    model = HistGradientBoostingClassifier(random_state=0)
    found = model.fit(features[train], truth["label"][train]).predict_proba(features)[:, 1]
    return by_part(roc_auc_score, pd.Series(found, truth.index), truth)


def physionet(data: Path) -> bool:
    """Whether the classifier is at least as good as boosting, on the mean of both parts."""
    events = pd.read_csv(data / "physionet2012/events.csv.gz")
    truth = pd.read_csv(data / "physionet2012/labels.csv", index_col="stay")
    known = own_split(events.join(truth, on="stay"))
    asked = events[events["stay"].map(truth["split"]) != "train"]
    runs = {"boosting": [boosting(events, truth)], "mltrain": []}
    for seed in SEEDS:
        start, columns = time.process_time(), (known, "stay", "token", "minute", "value", "label")
        dls = SequenceDataLoaders.from_events(*columns, valid_col="valid", keep_types=True)
        learn = fine_tune_quietly(classifier_learner(dls, seed=seed), 3)
        runs["mltrain"].append(by_part(roc_auc_score, learn.predict(asked)["prob_1"], truth))
        weight = float(learn.model.head.aggregates.encoder_weight)
        seconds = f"{time.process_time() - start:.0f} CPU s"
        print(f"seed {seed}: {runs['mltrain'][-1]}; encoder x {weight}; {seconds}", flush=True)
    means = report(runs, learn).mean(axis=1)
    return bool(means["mltrain"] >= means["boosting"])


if __name__ == "__main__":
    physionet(parser(__doc__).parse_args().data)
