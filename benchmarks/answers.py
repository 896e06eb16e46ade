"""Peak memory and time of each answer for 1,000 ids, with a vocabulary of 200,000 tokens.

Each runs in a process of its own. The memory is the rise of its peak, as Linux records it.
"""

import re
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

METHODS = ("predict_next", "fill_mask", "score", "embed")
N_TOKENS, N_IDS, LENGTH = 200_000, 1000, 2


def table(n_ids: int, length: int) -> pd.DataFrame:
    rows = np.arange(n_ids * length)
    return pd.DataFrame({"user": rows // length, "item": rows % N_TOKENS})


def megabytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def measure(method: str) -> None:
    from mltrain.all import SequenceDataLoaders, masked_learner

    warnings.simplefilter("ignore")
    dls = SequenceDataLoaders.from_events(table(100_000, 8), "user", "item", bs=4)
    learn = masked_learner(dls, precision="fp32", config={"width": 32, "n_layers": 1})
    new = table(N_IDS, LENGTH)
    if method == "fill_mask":
        new["item"] = new["item"].mask(new.index % LENGTH == 0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts this process's peak anew
    before, start = megabytes("VmRSS"), time.process_time()
    getattr(learn, method)(new)
    rise, seconds = megabytes("VmHWM") - before, time.process_time() - start
    print(f"{method:<14}{rise:>6,} MB {seconds:>6.1f} CPU s", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(sys.argv[1])
    else:
        for name in METHODS:
            subprocess.run([sys.executable, __file__, name], check=True)
