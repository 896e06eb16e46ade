"""Peak memory and time of each answer for 1,000 ids, with a vocabulary of 200,000 tokens.

The memory is the peak during the call, as Linux records it, above that before the first call.
"""

import re
import time
from pathlib import Path

import numpy as np
import pandas as pd

from mltrain.all import SequenceDataLoaders, masked_learner

METHODS = ("embed", "predict_next", "fill_mask", "score")
N_TOKENS, N_IDS, LENGTH = 200_000, 1000, 2


def table(n_ids: int, length: int) -> pd.DataFrame:
    rows = np.arange(n_ids * length)
    return pd.DataFrame({"user": rows // length, "item": rows % N_TOKENS})


def megabytes(name: str) -> int:
    return int(re.findall(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


if __name__ == "__main__":
    dls = SequenceDataLoaders.from_events(table(100_000, 8), "user", "item", bs=4)
    learn = masked_learner(dls, precision="fp32", config={"width": 32, "n_layers": 1})
    new, before = table(N_IDS, LENGTH), megabytes("VmRSS")
    blanks = new.assign(item=new["item"].mask(new.index % LENGTH == 0))
    for method in METHODS:
        Path("/proc/self/clear_refs").write_text("5")  # Starts this process's peak anew
        start = time.process_time()
        getattr(learn, method)(blanks if method == "fill_mask" else new)
        rise, seconds = megabytes("VmHWM") - before, time.process_time() - start
        print(f"{method:<14}{rise:>6,} MB {seconds:>6.1f} CPU s", flush=True)
