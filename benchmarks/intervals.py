"""How often the intervals of `compare_baselines` hold the truth, and how often equals do not tie.

Two equal guessers are simulated. An id has about 7 targets, and half of the noise is the id's.
"""

import argparse
import time

import numpy as np
import pandas as pd

from mltrain.data.comparison import compare
from mltrain.data.figures import auc_of, average_precision_of, error_of, f1_of, mean_of

MEASURES = {
    "accuracy": lambda truth, noise: mean_of(noise < 1),
    "AUC": lambda truth, noise: auc_of(truth, truth + noise),
    "average precision": lambda truth, noise: average_precision_of(truth, 2 * truth + noise),
    "F1": lambda truth, noise: f1_of(truth & (noise > -0.5), 2 * truth + noise > 1.5, truth),
    "heavy-tailed error": lambda truth, noise: error_of(np.exp(1.5 * noise)),
}


def sample(n_ids: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    ids = np.arange(n_ids).repeat(rng.geometric(0.15, n_ids))
    noise = (rng.normal(size=(2, n_ids))[:, ids] + rng.normal(size=(2, len(ids)))) / 2**0.5
    return ids, rng.random(len(ids)) < 0.2, noise


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("--runs", type=int, default=400)
    runs, rng, rows = options.parse_args().runs, np.random.default_rng(0), []
    all_ids, all_truth, all_noise = sample(150_000, rng)
    for name, measure in MEASURES.items():
        true = measure(all_truth, all_noise[0]).value
        for n_ids in np.repeat([10, 30, 100], runs):
            ids, truth, (a, b) = sample(n_ids, rng)
            if truth.any():
                table = compare(
                    {"model": {"m": measure(truth, a)}, "b": {"m": measure(truth, b)}}, ids
                )
                low, high = table.loc["model", ["m low", "m high"]]
                covered = np.nan if np.isnan(low) else float(low <= true <= high)
                rows.append((name, n_ids, covered, table.result == "wins", table.result != "ties"))
    found = pd.DataFrame(rows, columns=["measure", "ids", "covered", "wins", "no tie"])
    print(found.groupby(["measure", "ids"]).mean().unstack().round(3).to_string())
    started = time.process_time()
    compare(
        {
            k: {"AUC": MEASURES["AUC"](all_truth, x)}
            for k, x in zip(["model", "b"], all_noise, strict=True)
        },
        all_ids,
    )
    print(f"Two AUCs on {len(all_ids):,} targets: {time.process_time() - started:.1f} CPU s")
