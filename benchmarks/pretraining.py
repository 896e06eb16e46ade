"""Pre-training on real purchases, with default settings, against counting baselines.

Every validation event is hidden alone and guessed. A token that training never saw counts as a
miss, and the model's probability of "unknown" is shared among all such tokens in the file.

In the file's order, the task is mostly to guess a line of an invoice from the lines beside it.
By baskets, an invoice has no order.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from common import RETAIL_FILES, hardware, read_retail, retail_loaders

from mltrain.all import MaskedLearner, Vocab, masked_learner
from mltrain.cli import default_epochs
from mltrain.data.baselines import baseline_scores, summarise


def baselines(events: pd.DataFrame, **options: Any) -> dict[str, dict[str, float]]:
    """The baselines know the names of all tokens in the file, but count only the training part."""
    dls = retail_loaders(events, Vocab.from_tokens(events["token"]), **options)
    every = np.arange(dls.valid_ds.n_events)
    scores = baseline_scores(dls.train_ds, dls.valid_ds, dls.tokenizer, every)
    return {name: summarise(frame, ["amount"]) for name, frame in scores.items()}


def model_figures(learn: MaskedLearner, events: pd.DataFrame) -> dict[str, float]:
    seen = set(events["token"][events["split"] == "train"])
    scores = learn.score(events[events["split"] == "valid"])
    unseen = ~scores["token"].isin(seen)
    scores["rank"] = np.where(unseen, np.inf, scores["rank"])
    scores.loc[unseen, "token_surprise"] += np.log(max(1, events["token"].nunique() - len(seen)))
    scores["error0"] = (scores["amount"] - scores["expected_amount"]).abs()
    return summarise(scores, ["amount"])


def run(events: pd.DataFrame, seed: int, **options: Any) -> bool:
    """Print the figures for one file, and say whether the model wins on all of them."""
    start = time.perf_counter()
    learn = masked_learner(retail_loaders(events, **options), seed=seed)
    epochs, lr = default_epochs(len(learn.dls.train)), learn.lr_find(show_plot=False).valley
    learn.fit_one_cycle(epochs, lr)
    trained = time.perf_counter() - start
    model = pd.Series(model_figures(learn, events))
    total = time.perf_counter() - start
    table = pd.DataFrame({"mltrain": model, **baselines(events, **options)}).T
    print(table.to_string(float_format="{:.4f}".format))
    print(f"{epochs} epochs at {lr:.1e}: {trained:.0f} s to train, {total:.0f} s with scoring")
    print(hardware(learn), end="\n\n")
    gains = (model - table.iloc[1:]) * np.where(model.index.str.startswith("top"), 1, -1)
    return bool((gains.min() > 0).all())


def retail(data: Path) -> bool:
    """Whether the model beats every baseline on every figure of both files, in their order."""
    wins = [run(read_retail(data, name), seed=0) for name in RETAIL_FILES]
    return all(wins)


def retail_baskets(data: Path) -> bool:
    """The same on the whole file, with each invoice as a basket."""
    return run(read_retail(data, "events"), seed=0, basket_col="invoice")
