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

events = "before_plan before_epoch record_update after_update after_evaluation"
for name in ["__init__", "show", "finish", *events.split()]:
    setattr(Timed, name, timed(getattr(Dashboard, name)))

events = simulate_shoppers(600)
dls = SequenceDataLoaders.from_events(events, "customer_id", "token", "time", "amount", bs=8)
learn, seconds = masked_learner(dls, seed=0), {False: [], True: []}
with learn.no_bar(), learn.no_logging():
    learn.fit(1)
    for shown in [False, True, True, False] * 10:
        started = time.perf_counter()
        learn.fit(2, cbs=Timed() if shown else None)
        seconds[shown].append(time.perf_counter() - started)
plain, shown = (np.array(times) for times in seconds.values())
more = (shown - plain) / plain.mean()  # Of each fit, against the one beside it
print(f"{1000 * np.median(plain) / 2 / len(dls.train):.0f} ms a step. "
      f"Inside the dashboard: {Timed.spent / shown.sum():.1%}. "
      f"Whole fits: {more.mean():+.1%}, standard error {more.std() / len(more) ** 0.5:.1%}.")
"""

if __name__ == "__main__":
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CODE)])
    print(NotebookClient(notebook, timeout=None).execute().cells[0].outputs[-1]["text"])
