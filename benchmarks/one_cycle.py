"""One fit of the built-in encoder for `convergence.py`, by whichever mltrain is on the path.

    python one_cycle.py DATA WORK EPOCHS [OPTIMIZER]

It uses only what every release has, and prints its result as JSON.
"""

import gzip
import json
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F

import mltrain.all as ml


def events(data: Path) -> Any:
    table = pd.read_csv(data / "online_retail" / "events_top200.csv.gz", dtype={"token": str})
    table = table[table["split"] != "test"].assign(valid=lambda rows: rows["split"] == "valid")
    table = table[["customer_id", "token", "time", "valid"]]
    return ml.SequenceDataLoaders.from_events(table, *table.columns[:3], valid_col="valid")


def text(data: Path) -> Any:
    with gzip.open(data / "wikitext2" / "valid.txt.gz", "rt", encoding="utf-8") as file:
        lines = [line.strip() for line in file if line.strip()]
    return ml.SequenceDataLoaders.from_texts(lines, tokenizer="words", min_freq=10, max_len=64)


@torch.no_grad()
def validation_loss(model: Any, loader: Any, vocab: Any) -> float:
    """The cross-entropy of a seventh of the tokens at a time, until each has been hidden once."""
    device, losses = next(model.eval().parameters()).device, []
    for batch in loader:
        ids, real = batch["input_ids"].long().to(device), batch["attention_mask"].to(device)
        turn = torch.arange(ids.shape[1], device=device) % 7
        for number in range(7):
            hidden = real & vocab.tables(device)[0][ids] & (turn == number)
            logits = model(ids.masked_fill(hidden, vocab.mask_id), real)["logits"][hidden]
            losses.append(F.cross_entropy(logits.float(), ids[hidden], reduction="none"))
    return float(torch.cat(losses).mean())


def fit(data: str, work: str, epochs: str, optimizer: str | None = None) -> dict[str, Any]:
    dls = {"events": events, "text": text}[work](Path(data))
    valid, dls.loaders[1] = dls.valid, []
    options = {} if optimizer is None else {"opt_func": getattr(ml, optimizer)}
    # On one thread of a CPU, its own seconds leave out what other programs take.
    alone = torch.get_num_threads() == 1 and not torch.accelerator.is_available()
    start = (clock := time.process_time if alone else time.perf_counter)()
    n_updates = round(float(epochs) * len(dls.train))
    learn = ml.masked_learner(dls, seed=0, max_steps=n_updates, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(1)
    seconds, loss = clock() - start, validation_loss(learn.model, valid, dls.tokenizer.vocab)
    return dict(seconds=seconds, loss=loss, updates=len(learn.history), package=ml.__file__)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    print(json.dumps(fit(*sys.argv[1:])))
