"""Peak memory and CPU time of `predict_file` on shuffled CSV files, against one call on the whole.

Each run is a process of its own. The memory is its peak above that with the model loaded.
"""

import argparse
import re
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

EVENTS_PER_ID = 50


def events(n_events: int) -> pd.DataFrame:
    random = np.random.default_rng(0)
    columns = {
        "user": random.integers(n_events // EVENTS_PER_ID, size=n_events),
        "item": random.integers(500, size=n_events),
        "time": np.datetime64("2024-01-01T00:00:00") + random.integers(10**7, size=n_events),
        "amount": random.gamma(2, 10, n_events).round(2),
    }
    return pd.DataFrame(columns)


def megabytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure(way: str, folder: Path) -> None:
    from mltrain.inference import load_predictor, predict_file

    predictor, src, out = load_predictor(folder / "model"), folder / "a.csv", folder / "b.parquet"
    before, start = megabytes("VmRSS"), time.process_time()
    if way == "predict_file":
        predict_file(predictor, src, out, progress=False)
    else:
        predictor.recommend(src).to_parquet(out)
    rise, seconds = megabytes("VmHWM") - before, time.process_time() - start
    print(f"  {way:<14}{rise:>6,} MB {seconds:>6.1f} CPU s", flush=True)


def compare(sizes: list[int], folder: Path) -> None:
    from mltrain.all import SequenceDataLoaders, next_event_learner

    dls = SequenceDataLoaders.from_events(events(20_000), "user", "item", "time", "amount")
    learn = next_event_learner(dls, precision="fp32", config={"width": 32, "n_layers": 1})
    learn.save_pretrained(folder / "model", anomalies=False)
    for size in sizes:
        pa.csv.write_csv(pa.table(events(size)), folder / "a.csv")
        print(f"{size:,} events", flush=True)
        answers = []
        for way in ("predict_file", "one call"):
            subprocess.run([sys.executable, __file__, "--measure", way, folder], check=True)
            answers.append(pd.read_parquet(folder / "b.parquet"))
        same = (answers[0]["token"] == answers[1]["token"]).mean()
        gap = (answers[0]["prob"] - answers[1]["prob"]).abs().max()
        print(f"  the same token in {same:.4%} of rows; probabilities within {gap:.0e}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", type=int, default=[1_000_000, 4_000_000])
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.measure:
        measure(args.measure[0], Path(args.measure[1]))
    else:
        with TemporaryDirectory() as name:
            compare(args.sizes, Path(name))
