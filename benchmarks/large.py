"""Tables beyond memory: what `cache_dir` takes to prepare and train on 30 and 100 million events.

    python benchmarks/large.py          # about ten minutes on one core, and 15 GB of disk
    python benchmarks/large.py 3 10     # other sizes, in millions

The files go to the system's temporary folder (set TMPDIR if that is in memory). Needs Linux.
"""

import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from race import apart, peak_resident

from mltrain.all import (
    Callback,
    CancelFitException,
    SequenceDataLoaders,
    masked_learner,
    next_event_learner,
)

N_PRODUCTS, N_STEPS = 2_000, 30
MODEL = dict(config=dict(width=64, n_layers=2), seed=0)  # Small, so that loading counts for much


def write_events(path: Path, n_events: int) -> None:
    """Purchases in no order: about 50 for each customer, over two years."""
    rng, products = np.random.default_rng(0), pa.array([f"P{i}" for i in range(N_PRODUCTS)])

    def some(n: int) -> pa.Table:
        seconds = 1_704_067_200 + rng.integers(2 * 365 * 86_400, size=n)
        columns = {
            "customer": rng.integers(n_events // 50, size=n),
            "product": products.take(rng.integers(N_PRODUCTS, size=n)),
            "time": seconds.astype("datetime64[s]"),
            "amount": rng.lognormal(2, 1, n).round(2),
        }
        return pa.table(columns)

    with pq.ParquetWriter(path, some(0).schema) as file:
        for first in range(0, n_events, 1_000_000):
            file.write_table(some(min(1_000_000, n_events - first)))


def loaders(path: Path, cached: bool = True) -> SequenceDataLoaders:
    torch.set_num_threads(1)
    folder = path.with_name("cache") if cached else None
    roles = "customer", "product", "time", "amount"
    return SequenceDataLoaders.from_events(path, *roles, cache_dir=folder)


def status(key: str) -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split(f"{key}:")[1].split()[0])


@contextmanager
def watching_memory(found: dict[str, float], name: str, start: int) -> Iterator[None]:
    """Put in `found` the most memory above `start` that is no mapped file, looking every 10 ms."""
    done, peak = threading.Event(), [status("RssAnon")]

    def watch() -> None:
        while not done.wait(0.01):
            peak[0] = max(peak[0], status("RssAnon"))

    (watcher := threading.Thread(target=watch)).start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        found[name] = (peak[0] - start) / 1e9


def prepare(path: Path) -> dict[str, float]:
    """Building the cache. Its memory is the kernel's own record of the peak, with mapped files."""
    before, start = status("VmRSS"), time.process_time()
    loaders(path)
    found = {
        "prepare, s": time.process_time() - start,
        "prepare, GB": (peak_resident() - before) / 1e9,
    }
    files = path.with_name("cache").rglob("mltrain-*.*")
    return found | {"cache, GB": sum(file.stat().st_size for file in files) / 1e9}


def sort_alone(path: Path) -> dict[str, float]:
    """DuckDB sorting the same file by id and time, with the thread and memory that mltrain uses."""
    import duckdb

    config = {"threads": 1, "memory_limit": "256MB", "temp_directory": str(path.with_name("sort"))}
    config |= {"autoinstall_known_extensions": False, "autoload_known_extensions": False}
    start = time.process_time()
    with duckdb.connect(config=config) as db:
        db.execute("SET enable_progress_bar = false")
        for _ in db.read_parquet(str(path)).order("customer, time").to_arrow_reader(100_000):
            pass
    return {"sort alone, s": time.process_time() - start}


class Steps(Callback):
    """Ends a fit after `N_STEPS` steps and a few to warm up, and keeps the speed of those."""

    order = -100  # Before the batch is rewritten

    def before_fit(self) -> None:
        self.marks, self.n_seen = list[tuple[float, int]](), 0

    def before_batch(self) -> None:
        if (batch := getattr(self.xb[0], "batch", None)) is not None:  # Only under masking
            self.n_seen += int(batch["attention_mask"].sum())

    def after_batch(self) -> None:
        self.marks.append((time.thread_time(), self.n_seen))
        if len(self.marks) > N_STEPS + 3:
            (start, first), (end, last) = self.marks[3], self.marks[-1]
            self.speed = (last - first) / (end - start)
            raise CancelFitException


def speed(learn: Any) -> float:
    """Train for a few steps. Gives a masked learner's events for each CPU second, with loading."""
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=(steps := Steps()))
    return steps.speed


def train(path: Path) -> dict[str, float]:
    """In a second process: opening the cache, an epoch of batches, and training with its checks."""
    found, before, start = dict[str, float](), status("RssAnon"), time.process_time()
    with watching_memory(found, "masked, GB", before):
        dls = loaders(path)
        found["open, s"] = time.process_time() - start
        repr(dls)
        for loader in dls.loaders:
            for _ in loader:
                pass
        found["events a second"] = speed(masked_learner(dls, **MODEL))
    with watching_memory(found, "next event, GB", before):
        speed(next_event_learner(dls, **MODEL))
    return found


def throughput(path: Path, n_turns: int = 7) -> dict[str, float]:
    """Training from the cache and from memory, on the same batches, in turns."""
    learners = [masked_learner(loaders(path, cached), **MODEL) for cached in (True, False)]
    turns = np.array([[speed(learn) for learn in learners] for _ in range(n_turns)])
    ratios = turns[:, 0] / turns[:, 1]
    found = dict(zip(("cache", "memory"), np.median(turns, 0), strict=True))
    return found | {"ratio": statistics.median(ratios), "least": min(ratios), "most": max(ratios)}


def measured(n_events: int, *steps: Any) -> dict[str, float]:
    """What each of `steps` finds, in a process of its own, for a new file of `n_events`."""
    found = dict[str, float]()
    with tempfile.TemporaryDirectory() as folder:
        apart(write_events, path := Path(folder, "events.parquet"), n_events)
        for step in steps:
            found |= (own := apart(step, path))
            print(
                f"{n_events:,}: { {name: round(float(x), 2) for name, x in own.items()} }",
                flush=True,
            )
    return found


if __name__ == "__main__":
    sizes = [int(float(x) * 1e6) for x in sys.argv[1:] or (30, 100)]
    figures = pd.DataFrame({size: measured(size, prepare, train, sort_alone) for size in sizes})
    print(figures.round(2).to_string())
    ratio = measured(min(5_000_000, *sizes), throughput)["ratio"]
    if (most := figures.filter(regex="(prepare|masked|event), GB", axis=0).max(axis=None)) > 2:
        sys.exit(f"It took {most:.2f} GB, which is over 2.")
    if ratio < 0.9:
        sys.exit(f"Training from the cache has {ratio:.0%} of the speed from memory: under 90%.")
