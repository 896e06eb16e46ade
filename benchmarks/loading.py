"""What the data costs: reading a large table, and loading and masking a batch."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
from common import read_retail, retail_loaders
from contenders import BS, new_model, token_rows
from race import apart, now, peak_resident

from mltrain.all import SequenceDataLoaders, Vocab, masked_learner


def write_events(path: Path, n_events: int) -> None:
    """Shuffled purchases: 50 for each customer, of 20,000 products, over two years."""
    rng = np.random.default_rng(0)
    seconds = pd.to_timedelta(rng.integers(2 * 365 * 86_400, size=n_events), "s")
    columns = {
        "customer": rng.integers(n_events // 50, size=n_events),
        "product": pd.Index([f"P{i}" for i in range(20_000)])[rng.integers(20_000, size=n_events)],
        "time": pd.Timestamp("2024-01-01") + seconds,
        "amount": rng.lognormal(2, 1, n_events).round(2),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def read_events(path: Path, as_frame: bool) -> tuple[float, int]:
    """The seconds that `from_events` takes, and its peak memory above what was held before."""
    src = pd.read_csv(path, parse_dates=["time"]) if as_frame else path
    before, start = psutil.Process().memory_info().rss, now()
    SequenceDataLoaders.from_events(src, "customer", "product", "time", "amount")
    return now() - start, peak_resident() - before


def reading() -> pd.DataFrame:
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for n_events in (1_000_000, 10_000_000):
            apart(write_events, path := Path(folder) / "events.csv", n_events)
            for kind in ("CSV file", "DataFrame"):
                seconds, memory = apart(read_events, path, kind == "DataFrame")
                rows[f"{n_events:,} events, {kind}"] = {"seconds": seconds, "GB": memory / 1e9}
    return pd.DataFrame(rows).T.round(2)


def input_share(data: Path, work: str) -> float:
    """The part of a step that loading and masking take."""
    if work == "retail":
        learn = masked_learner(retail_loaders(read_retail(data, "events")))
    else:
        tokenizer, rows = token_rows(data, work)
        dls = SequenceDataLoaders.from_tensors(rows, vocab=Vocab.from_tokenizer(tokenizer), bs=BS)
        learn = masked_learner(dls, new_model("bert"))
    seconds = learn.profile(100).seconds
    return float(seconds[["loading", "masking"]].sum() / seconds.sum())
