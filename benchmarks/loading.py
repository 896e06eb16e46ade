"""What the data costs: reading a large table, and loading and masking a batch."""

import sys
import tempfile
import time
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import psutil
from common import read_retail, retail_loaders
from race import apart, now, peak_resident

from mltrain.all import SequenceDataLoaders, Vocab, masked_learner


def write_events(path: Path, n_events: int, local: bool = False) -> None:
    """Shuffled purchases: 50 for each customer, of 20,000 products, over two years."""
    rng = np.random.default_rng(0)
    seconds = pd.to_timedelta(rng.integers(2 * 365 * 86_400, size=n_events), "s")
    columns = {
        "customer": rng.integers(n_events // 50, size=n_events),
        "product": pd.Index([f"P{i}" for i in range(20_000)])[rng.integers(20_000, size=n_events)],
        "time": pd.Timestamp("2024-01-01") + seconds,
        "amount": rng.lognormal(2, 1, n_events).round(2),
    }
    german = dict(sep=";", decimal=",", date_format="%d.%m.%Y %H:%M", encoding="utf-16")
    pd.DataFrame(columns).to_csv(path, index=False, **german if local else {})


def write_texts(path: Path, n_words: int) -> None:
    """Lines of 50 words, of 20,000."""
    rows = np.random.default_rng(0).integers(20_000, size=(n_words // 50, 50))
    np.savetxt(path, rows, "w%d")


def write_genome(path: Path, n_letters: int) -> None:
    """One record, on one line."""
    letters = np.random.default_rng(0).choice(np.frombuffer(b"ACGT", np.uint8), n_letters)
    path.write_bytes(b">one\n" + letters.tobytes())


def from_events(src: Any) -> SequenceDataLoaders:
    return SequenceDataLoaders.from_events(src, "customer", "product", "time", "amount")


SOURCES = {  # The file's name, what writes it, and what reads it
    "events, CSV": ("a.csv", write_events, from_events),
    "events, DataFrame": ("a.csv", write_events, from_events),
    "events, German CSV": ("b.csv", partial(write_events, local=True), from_events),
    "words, text": ("a.txt", write_texts, SequenceDataLoaders.from_texts),
    "letters, FASTA": ("a.fa", write_genome, SequenceDataLoaders.from_texts),
}


def read(kind: str, path: Path) -> dict[str, float]:
    """What building the loaders and drawing one epoch of batches take.

    "peak GB" is the most resident memory that this whole process has had, with `mltrain.all`, torch
    and any DataFrame. "before GB" is what it held when the clock started. A GB is 10**9 bytes.
    """
    src = pd.read_csv(path, parse_dates=["time"]) if "DataFrame" in kind else path
    before, start = psutil.Process().memory_info().rss, now()
    cpu_start = time.process_time()
    dls, built, cpu = SOURCES[kind][2](src), now(), time.process_time() - cpu_start
    for _ in dls.train:
        pass
    seconds = {"seconds": built - start, "CPU seconds": cpu, "epoch, s": now() - built}
    return seconds | {"before GB": before / 1e9, "peak GB": peak_resident() / 1e9}


def reading(kinds: Iterable[str] = SOURCES) -> pd.DataFrame:
    rows = {}
    for size in (1_000_000, 10_000_000):
        with tempfile.TemporaryDirectory() as folder:
            for kind in kinds:
                name, write, _ = SOURCES[kind]
                if not (path := Path(folder) / name).exists():
                    apart(write, path, size)
                rows[kind, size] = apart(read, kind, path)
                print(f"{kind}, {size:,}: {rows[kind, size]['seconds']:.1f} s", flush=True)
    return pd.DataFrame(rows).T.sort_index().round(2)


def input_share(data: Path, work: str) -> float:
    """The part of a step that loading and masking take."""
    from contenders import BS, new_model, token_rows  # transformers would count in `read`'s peak.

    if work == "retail":
        learn = masked_learner(retail_loaders(read_retail(data, "events")))
    else:
        tokenizer, rows = token_rows(data, work)
        dls = SequenceDataLoaders.from_tensors(rows, vocab=Vocab.from_tokenizer(tokenizer), bs=BS)
        learn = masked_learner(dls, new_model("bert"))
    seconds = learn.profile(100).seconds
    return float(seconds[["loading", "masking"]].sum() / seconds.sum())


if __name__ == "__main__":
    print((figures := reading(sys.argv[1:] or SOURCES)).to_string())
    if (largest := ("events, CSV", 10_000_000)) in figures.index:
        seconds, peak = figures.loc[largest, ["seconds", "peak GB"]]
        if seconds >= 30 or peak > 2:
            sys.exit(f"Ten million events took {seconds} s and {peak} GB: over 30 s or 2 GB.")
