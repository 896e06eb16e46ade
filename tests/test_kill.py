"""Real training processes, ended by real signals."""

import multiprocessing
import signal
import subprocess
import sys

import long_run
import pandas as pd
import pytest
from helpers import changed, weights

from mltrain.storage.checkpoints import Shelf, damage
from mltrain.storage.folders import read_weights

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals"),
]


def run_script(folder, *fault):
    command = [sys.executable, long_run.__file__, str(folder), *fault]
    return subprocess.run(command, capture_output=True, text=True, timeout=200)


def run_forked(folder, *fault):
    """The script's exit code, in a copy of a process that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mltrain.all", "torch._dynamo"])
    (process := context.Process(target=long_run.main, args=(folder, *fault))).start()
    process.join(200)
    return process.exitcode


@pytest.fixture(scope="module")
def unbroken():
    learn = long_run.learner()
    return long_run.train(learn), learn.history


@pytest.mark.parametrize("where", ["7", "20", "writing", "renaming", "deleting"])
def test_sigkill_at_any_point_loses_no_bit(where, unbroken, tmp_path):
    assert run_forked(tmp_path, "SIGKILL", where) == -signal.SIGKILL
    shelf = Shelf(tmp_path)
    assert shelf.numbers() and not any(damage(shelf[number]) for number in shelf.numbers())
    newest, trained = shelf.numbers()[0], []
    learn = long_run.learner(tmp_path, log_file=tmp_path / "log.jsonl")
    learn.model.register_forward_hook(lambda model, *_: trained.append(model.training))
    assert not changed(long_run.train(learn), weights(unbroken[0]))
    assert sum(trained) == 2 * (21 - newest) and not list(tmp_path.glob(".*"))
    log = pd.read_json(tmp_path / "log.jsonl", lines=True, precise_float=True)
    for column in ("update", "loss", "valid_loss"):
        pd.testing.assert_series_equal(log[column], unbroken[1][column])


def test_sigterm_and_ctrl_c_save_first_and_the_same_script_goes_on(unbroken, tmp_path):
    for fault, newest in [(("SIGTERM", "5"), 3), (("SIGINT", "validating"), 7)]:
        done = run_script(tmp_path, *fault)
        assert done.returncode == -getattr(signal, fault[0]), done.stderr
        assert Shelf(tmp_path).numbers()[0] == newest and f"checkpoint-{newest}'" in done.stdout
    assert run_forked(tmp_path) == 0
    assert not changed(unbroken[0], read_weights(tmp_path / "final"))
