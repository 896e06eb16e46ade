"""Deaths in intensive care (PhysioNet 2012), with and without a scale for each kind of measurement.

Both classifiers have the same settings, chosen on the validation part. The baseline is boosting on
aggregates of each kind, fitted here on the same training part.
"""

from pathlib import Path

import pandas as pd
from common import fit_quietly, own_split, parser
from sequences import SEEDS, Scores, by_part, report
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from mltrain.all import SequenceDataLoaders, classifier_learner

CONFIG = {"width": 32, "n_layers": 1, "n_heads": 2, "dropout": 0.0, "neighbour_mixing": False}
EPOCHS, LR = 5, 1e-2


def boosting(events: pd.DataFrame, truth: pd.DataFrame) -> Scores:
    values = events.sort_values("minute", kind="stable").groupby(["stay", "token"])["value"]
    features = values.agg(["first", "last", "min", "max", "mean", "count"]).unstack()
    features, train = features.reindex(truth.index).to_numpy(), truth["split"] == "train"
    model = HistGradientBoostingClassifier(random_state=0)
    found = model.fit(features[train], truth["label"][train]).predict_proba(features)[:, 1]
    return by_part(roc_auc_score, pd.Series(found, truth.index), truth)


def physionet(data: Path) -> bool:
    """Whether scaling by token gives the higher AUC on the validation part."""
    events = pd.read_csv(data / "physionet2012/events.csv.gz")
    truth = pd.read_csv(data / "physionet2012/labels.csv", index_col="stay")
    known = own_split(events.join(truth, on="stay"))
    asked = events[events["stay"].map(truth["split"]) != "train"]
    runs = {"boosting": [boosting(events, truth)], "by token": [], "by column": []}
    for seed in SEEDS:
        for name, choice in {"by token": None, "by column": False}.items():
            dls = SequenceDataLoaders.from_events(
                known,
                "stay",
                "token",
                "minute",
                "value",
                "label",
                valid_col="valid",
                bs=16,
                max_len=32,
                scale_by_token=choice,
            )
            learn = classifier_learner(dls, seed=seed, precision="fp32", pool="mean", config=CONFIG)
            found = fit_quietly(learn, EPOCHS, LR).predict(asked)["prob_1"]
            runs[name].append(by_part(roc_auc_score, found, truth))
            print(f"seed {seed}, {dls.tokenizer.scaling()}: {runs[name][-1]}", flush=True)
    means = report(runs, learn)["valid"]
    return bool(means["by token"] > means["by column"])


if __name__ == "__main__":
    physionet(parser(__doc__).parse_args().data)
