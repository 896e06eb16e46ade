"""When does pre-training help a classifier? Four starts, three numbers of labels, two data sets.

Each encoder is pre-trained once, on the training part, for about three passes over its events.
The labels are drawn from that part, and a tenth of them validates. The AUC is that of the data
set's validation and test parts together, on which nothing is chosen.
"""

import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from common import fine_tune_quietly, fit_quietly, parser
from outcomes import DATES, customers_at, purchases
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn

from mltrain.all import (
    MLTrainWarning,
    Objective,
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
    next_event_learner,
    objective_learner,
)

CONFIG, PASSES = {"width": 64}, 3
SIZES = {100: (10, 3), 1000: (3, 1), None: (3, 1)}  # Labels: epochs, and draws of them


class Contrastive(Objective):
    """Two random slices of one history must find each other in their batch, as in CoLES."""

    whole_rows = True

    def build(self, encoder: Any) -> nn.Module:
        return nn.ModuleDict(dict(encoder=encoder, project=nn.Linear(encoder.config.width, 64)))

    def prepare(self, batch: Any, model: nn.Module) -> Any:
        lengths = batch["attention_mask"].sum(1).repeat(2)[:, None]
        most = ((lengths + 1) // 2).clamp(max=64)
        sizes = (most * (0.5 + torch.rand(most.shape) / 2)).ceil().long()
        first = (torch.rand(most.shape) * (lengths - sizes + 1)).long()
        real = (steps := torch.arange(int(sizes.max()))) < sizes
        n_rows = len(lengths) // 2
        index = torch.arange(n_rows).repeat(2)[:, None], (first + steps) * real
        inputs = {
            name: batch[name][index] for name in ("input_ids", "values", "steps") if name in batch
        }
        return inputs | {"attention_mask": real}, {"other": torch.arange(2 * n_rows).roll(n_rows)}

    def forward(self, model: Any, inputs: Any) -> Tensor:
        real = inputs["attention_mask"][..., None]
        pooled = (model.encoder(**inputs, return_hidden=True) * real).sum(1) / real.sum(1)
        vectors = F.normalize(model.project(pooled).float())
        return (vectors @ vectors.T / 0.1).masked_fill(torch.eye(len(vectors)).bool(), -1e4)

    def losses(self, pred: Tensor, other: Tensor) -> dict[str, Tensor]:
        return {"match": F.cross_entropy(pred, other, reduction="none")}


def retail(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    """Events, the label and split of each id, and the arguments of `from_events`."""
    events, date = purchases(data), DATES[-1]
    truth = customers_at(events, date)[["buys"]].set_axis(["label"], axis=1).astype(int)
    truth["split"] = events.groupby("customer_id")["split"].first()
    roles = dict(id_col="customer_id", token_col="token", time_col="time", value_cols="amount")
    return events[events["time"] < date], truth, roles | dict(basket_col="invoice", until=date)


def physionet(data: Path) -> tuple[pd.DataFrame, pd.DataFrame, dict[str, Any]]:
    events = pd.read_csv(data / "physionet2012/events.csv.gz")
    truth = pd.read_csv(data / "physionet2012/labels.csv", index_col="stay")
    roles = dict(id_col="stay", token_col="token", time_col="minute", value_cols="value")
    return events, truth, roles | dict(basket_col=False)


def encoders(dls: Any) -> Iterator[tuple[str, Any]]:
    yield "from scratch", None
    yield "masked", fit_quietly(masked_learner(dls, config=CONFIG, seed=0), PASSES)
    yield "next event", fit_quietly(next_event_learner(dls, config=CONFIG, seed=0), PASSES)
    new = masked_learner(dls, config=CONFIG, seed=0).model
    learn = objective_learner(dls, Contrastive(), new, seed=0, lr=new.config.lr)
    sliced = 1.5 * ((dls.train_ds.lengths + 1) // 2).clip(max=64).sum()  # Events in an epoch
    yield "contrastive", fit_quietly(learn, round(PASSES * dls.train_ds.n_events / sliced))


def study(events: pd.DataFrame, truth: pd.DataFrame, roles: dict[str, Any]) -> pd.DataFrame:
    train, held_out = (
        truth["label"][x] for x in (truth["split"] == "train", truth["split"] != "train")
    )
    ids, rows, roles = events[roles["id_col"]], [], roles | {"keep_types": True}
    unlabelled = SequenceDataLoaders.from_events(events[ids.isin(train.index)], **roles)
    asked = events[ids.isin(held_out.index)]
    for start, encoder in encoders(unlabelled):
        for size, (epochs, n_draws) in SIZES.items():
            for seed in range(n_draws):
                labels = train.sample(size or len(train), random_state=seed)
                dls = SequenceDataLoaders.from_events(
                    events[ids.isin(labels.index)],
                    **roles,
                    labels=labels,
                    tokenizer=unlabelled.tokenizer,
                )
                for aggregates in (False, True):
                    config = None if encoder else CONFIG
                    learn = classifier_learner(
                        dls, encoder, aggregates=aggregates, config=config, seed=seed
                    )
                    found = fine_tune_quietly(learn, epochs).predict(asked)["prob_1"]
                    auc = roc_auc_score(held_out, found[held_out.index])
                    rows.append(
                        dict(aggregates=aggregates, start=start, labels=len(labels), auc=auc)
                    )
                    print(rows[-1], f"{time.process_time():.0f} CPU s", flush=True)
    return pd.DataFrame(rows).pivot_table("auc", ["aggregates", "start"], "labels", sort=False)


if __name__ == "__main__":
    options, sets = parser(__doc__), {"retail": retail, "physionet": physionet}
    options.add_argument("--only", nargs="+", default=list(sets), choices=list(sets))
    args = options.parse_args()
    warnings.simplefilter("ignore", MLTrainWarning)
    for name in args.only:
        print(
            name,
            study(*sets[name](args.data)).sort_index(level=0, sort_remaining=False).round(3),
            sep="\n",
        )
