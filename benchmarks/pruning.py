"""ASHA against the same trials unpruned, on DNA splice sites with the built-in encoder.

Both searches are run. Then the unpruned trials' curves are shown to the pruner in other orders,
since ASHA's result depends on which trials come first.
"""

import tempfile
import time

import numpy as np
import optuna
import pandas as pd
from common import hardware, own_split, parser

from mltrain.all import (
    SequenceDataLoaders,
    choice,
    classifier_learner,
    loguniform,
    search,
    uniform,
)
from mltrain.tuning.study import Pruning, new_study

SPACE = dict(
    lr=loguniform(1e-4, 3e-2),
    wd=uniform(0, 0.3),
    accumulate=choice([1, 2, 4]),
    label_smoothing=uniform(0, 0.2),
    hidden_dropout=uniform(0, 0.3),
)


def in_order(curves: list[pd.DataFrame]) -> tuple[float, int]:
    """The best accuracy and the updates, if the default ASHA had seen `curves` in this order."""
    study = new_study("max", Pruning.of("asha", 1, 3, "accuracy", "max").pruner)
    best, updates = 0.0, 0
    for curve in curves:
        trial = study.ask()
        for step, row in enumerate(curve.itertuples(), 1):
            trial.report(row.accuracy, step)
            best = max(best, row.accuracy)
            if trial.should_prune():
                break
        updates += row.updates
        study.tell(trial, state=optuna.trial.TrialState.PRUNED)
    return best, updates


def main() -> None:
    options = parser(__doc__)
    options.add_argument("--trials", type=int, default=20)
    options.add_argument("--epochs", type=int, default=6)
    args = options.parse_args()
    table = pd.read_csv(args.data / "splice_dna" / "sequences.csv")
    test = table[table["split"] == "test"]
    dls = SequenceDataLoaders.from_texts(
        own_split(table), "sequence", "label", "chars", valid_col="valid"
    )
    results = {}
    for scheduler in ("asha", None):
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            found = results[scheduler] = search(
                lambda params: classifier_learner(dls, **params),
                SPACE,
                args.trials,
                args.epochs,
                "accuracy",
                dir=folder,
                fit="fine_tune",
                scheduler=scheduler,
                sampler=optuna.samplers.RandomSampler(0),  # TPE's draws would follow the pruning.
            )
            seconds, learn = time.perf_counter() - started, found.best_learner()
        right = learn.predict(test)["label"] == test["label"]
        print(
            f"scheduler={scheduler}: valid {found.best_value:.4f}, test {right.mean():.4f}, "
            f"{found.trials['updates'].sum():,} updates, {seconds:.0f} s\n"
        )
    whole = results[None]
    assert whole.trials[list(SPACE)].equals(results["asha"].trials[list(SPACE)])
    curves, rng = [curve for _, curve in whole.curves.groupby("trial")], np.random.default_rng(0)
    runs = np.array(
        [in_order([curves[i] for i in rng.permutation(len(curves))]) for _ in range(200)]
    )
    lost, share = 100 * (whole.best_value - runs[:, 0]), runs[:, 1] / whole.trials["updates"].sum()
    print(
        f"In 200 other orders: median {np.median(lost):.2f} points lost (worst {lost.max():.2f}), "
        f"in {np.median(share):.0%} of the updates (most {share.max():.0%}); within one point in "
        f"half the updates in {np.mean((lost <= 1) & (share <= 0.5)):.0%} of them."
    )
    print(hardware(learn))


if __name__ == "__main__":
    main()
