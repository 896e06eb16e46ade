"""What the dashboard costs in a real kernel, on very short steps."""

import nbformat
from nbclient import NotebookClient

CODE = """
import time
import numpy as np
from mltrain.all import *

class Timed(Dashboard):
    spent = 0.0

def timed(method):
    def run(self, *args):
        started = time.perf_counter()
        method(self, *args)
        Timed.spent += time.perf_counter() - started
    return run

for name in ["show", "finish", "before_epoch", "record_update", "after_update", "after_evaluation"]:
    setattr(Timed, name, timed(getattr(Dashboard, name)))

events = simulate_shoppers(600)
dls = SequenceDataLoaders.from_events(events, "customer_id", "token", "time", "amount", bs=8)
learn, seconds = masked_learner(dls, seed=0), {False: [], True: []}
with learn.no_bar(), learn.no_logging():
    learn.fit(1)
    for shown in [False, True, True, False] * 4:
        started = time.perf_counter()
        learn.fit(4, cbs=Timed() if shown else None)
        seconds[shown].append(time.perf_counter() - started)
plain, shown = (np.median(times) for times in seconds.values())
print(f"{1000 * plain / 4 / len(dls.train):.0f} ms a step. Inside the dashboard: "
      f"{Timed.spent / sum(seconds[True]):.1%}. "
      f"Median fit {plain:.2f} s without, {shown:.2f} s with.")
"""

if __name__ == "__main__":
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CODE)])
    print(NotebookClient(notebook, timeout=None).execute().cells[0].outputs[-1]["text"])
