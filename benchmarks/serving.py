"""One warm prediction for 50 events, and the time to import and load, beside the first release.

The release is taken from git, saves the models, and answers with `load_pretrained`; this tree
answers from the same folders with `load_predictor`. Both are compiled to bytecode first, as pip
does. Each has a process with one thread, they take turns, and their answers must agree.
"""

import compileall
import os
import pickle
import shutil
import statistics
import subprocess
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd
import torch

ROOT = Path(__file__).resolve().parents[1]
N_EVENTS, N_TURNS, N_CALLS, N_LOADS = 50, 7, 10, 3
LOADERS = {
    "release": ("mltrain.all", "load_pretrained"),
    "now": ("mltrain.inference", "load_predictor"),
}
Ask = Callable[[Any, pd.DataFrame], pd.DataFrame]
# For each request: the model, the form of its input, and the call
REQUESTS: dict[str, tuple[str, str, Ask]] = {
    "predict": ("classifier", "table", lambda model, x: model.predict(x)),
    "predict, a list": ("classifier", "list", lambda model, x: model.predict(*x)),
    "predict, an unknown token": ("classifier", "unknown", lambda model, x: model.predict(x)),
    "embed": ("masked", "table", lambda model, x: model.embed(x)),
    "predict_next, tokens only": ("tokens", "bare", lambda model, x: model.predict_next(x)),
    "predict_next, with amounts": ("masked", "table", lambda model, x: model.predict_next(x)),
}


def save_models(events: pd.DataFrame) -> None:
    """In the release: train three models of the default size for a moment, and save them."""
    api = import_module("mltrain.all")
    build, roles = api.SequenceDataLoaders.from_events, ("customer_id", "token", "time")
    labelled = events.assign(big=events.groupby("customer_id")["amount"].transform("sum") > 500)
    dls = build(labelled, *roles, "amount", label_col="big", bs=4)
    learners = {
        "classifier": api.classifier_learner(dls, max_steps=3, precision="fp32"),
        "masked": api.masked_learner(dls, max_steps=3, precision="fp32"),
        "tokens": api.masked_learner(build(events, *roles, bs=4), max_steps=3, precision="fp32"),
    }
    for name, learn in learners.items():
        learn.dls.loaders[1] = learn.dls.valid.new(dataset=learn.dls.valid_ds.take([0]))
        with learn.no_bar(), learn.no_logging():
            learn.fit(1)
        learn.save_pretrained(name)


def inputs_of(events: pd.DataFrame) -> dict[str, Any]:
    """The first 50 events of a customer who has many, in each form."""
    sizes = events["customer_id"].value_counts()
    table = events[events["customer_id"] == sizes.index[100]][:N_EVENTS].reset_index(drop=True)
    return {
        "table": table,
        "bare": table.drop(columns="amount"),
        "list": (table["token"].tolist(), table["amount"].tolist()),
        "unknown": table.assign(token=table["token"].mask(table.index == 7, "never seen")),
    }


def loader_of(side: str) -> Callable[[str], Any]:
    module, name = LOADERS[side]
    load: Callable[[str], Any] = getattr(import_module(module), name)
    return load


def answer_requests(side: str) -> None:
    """Read names of requests, and for each write the CPU seconds of some calls and the answer."""
    events = pd.read_pickle("events.pkl")
    if side == "release":
        save_models(events)
    load, inputs = loader_of(side), inputs_of(events)
    models = {name: load(name) for name in ("classifier", "masked", "tokens")}
    for line in sys.stdin:
        (model, form, ask), seconds = REQUESTS[line.strip()], []
        for _ in range(N_CALLS + 1):
            start = time.process_time()
            answer = ask(models[model], inputs[form])
            seconds.append(time.process_time() - start)
        pickle.dump((seconds[1:], answer.to_dict("list")), sys.stdout.buffer)
        sys.stdout.flush()


def time_loading(side: str) -> None:
    """Print the CPU seconds and megabytes that importing and loading add to torch and pandas."""

    def megabytes() -> float:
        return (
            int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / 1e6
        )

    start, before = time.process_time(), megabytes()
    loader_of(side)("classifier")
    print(time.process_time() - start, megabytes() - before)


def unpack(folder: Path) -> None:
    """Put the release and this tree's package in `folder`, each with its bytecode."""
    from convergence import unpack_release  # It imports mltrain, as the timed processes must not.

    (folder / "release").mkdir()
    unpack_release(folder / "release")
    shutil.copytree(ROOT / "mltrain", folder / "now" / "mltrain")
    compileall.compile_dir(folder, quiet=1)


def start(job: str, side: str, folder: Path) -> Any:
    env = {"PYTHONPATH": str(folder / side), "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    pipes: dict[str, Any] = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    command = [sys.executable, Path(__file__).resolve(), job, side]
    return subprocess.Popen(command, cwd=folder, env=os.environ | env, **pipes)


def compare_requests(folder: Path) -> None:
    workers = dict[str, Any]()

    def turn(side: str, request: str) -> tuple[list[float], pd.DataFrame]:
        if side not in workers:  # The release comes first, and saves the models.
            workers[side] = start("answer", side, folder)
        workers[side].stdin.write(f"{request}\n".encode())
        workers[side].stdin.flush()
        seconds, answer = pickle.load(workers[side].stdout)
        return seconds, pd.DataFrame(answer)

    print(f"{'CPU ms for one call':<28}{'release':>8}{'now':>8}{'faster':>8}  range over turns")
    for request in REQUESTS:
        turns = [[turn(side, request) for side in LOADERS] for _ in range(N_TURNS)]
        # Each guess now has an amount of its own, where the release gave all the same.
        old, new = (answer.drop(columns="amount", errors="ignore") for _, answer in turns[0])
        pd.testing.assert_frame_equal(new, old, atol=1e-5)
        medians = pd.DataFrame([[statistics.median(x) * 1e3 for x, _ in both] for both in turns])
        (before, now), ratios = medians.median(), medians[0] / medians[1]
        spread = f"{ratios.min():.1f} to {ratios.max():.1f}"
        print(f"{request:<28}{before:>8.1f}{now:>8.1f}{before / now:>7.1f}x  {spread}", flush=True)
    for worker in workers.values():
        worker.communicate()


def compare_loading(folder: Path) -> None:
    for side in LOADERS:
        runs = [start("load", side, folder).communicate()[0].split() for _ in range(N_LOADS)]
        seconds, megabytes = pd.DataFrame(runs).astype(float).median()
        print(f"import and load, {side:<11}{seconds:>8.2f} CPU s {megabytes:>5.0f} MB", flush=True)


def main() -> None:
    from common import parser, read_retail  # They import all of this tree's mltrain.
    from race import device_name

    events = read_retail(parser(__doc__).parse_args().data, "events")
    events = events[["customer_id", "token", "time", "amount"]].astype({"time": "datetime64[us]"})
    with TemporaryDirectory() as name:
        unpack(folder := Path(name))
        events.to_pickle(folder / "events.pkl")
        compare_requests(folder)
        compare_loading(folder)
    print(f"{device_name()}, torch {torch.__version__}, pandas {pd.__version__}")


if __name__ == "__main__":
    if sys.argv[1:2] in (["answer"], ["load"]):
        warnings.simplefilter("ignore")
        (answer_requests if sys.argv[1] == "answer" else time_loading)(sys.argv[2])
    else:
        main()
