"""A user's script on a system with no fork, /proc, glibc or POSIX-only signals.

Linux's torch needs some of those while it is imported, so they are taken away after that, and
before mltrain is imported. Loader workers and launched processes import this file too.
"""

# ruff: noqa: E402
import ctypes
import multiprocessing
import os
import pickle
import platform
import signal
import sys
import threading
import time
import warnings
from importlib import import_module
from pathlib import Path

WINDOWS_SIGNALS = ("SIGINT", "SIGTERM", "SIGABRT", "SIGFPE", "SIGILL", "SIGSEGV")


def refuse_what_is_absent(event, arguments):
    proc = event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith("/proc")
    if proc or (event == "ctypes.dlopen" and "libc" in str(arguments[0] or "libc")):
        raise FileNotFoundError(arguments[0])


def take_away():
    for name in ("torch.utils.data", "fastai.learner", "ipywidgets", "subprocess", "asyncio"):
        import_module(name)
    signals = [name for name in signal.Signals.__members__ if name not in WINDOWS_SIGNALS]
    for name in [*signals, "pthread_kill", "alarm", "setitimer"]:
        if name not in ("SIGCHLD", "SIGKILL", "SIGPIPE"):  # Linux's torch and subprocess use them.
            delattr(signal, name)
    for name in ("fork", "forkpty", "killpg", "setsid", "sched_getaffinity"):
        delattr(os, name)
    platform.libc_ver = lambda *args, **kwargs: ("", "")
    sys.addaudithook(refuse_what_is_absent)
    multiprocessing.set_start_method("spawn", force=True)
    warnings.filterwarnings("error", category=EncodingWarning, module="mltrain")


take_away()

import long_run
import pytest
from helpers import Numbers, Probe, Seen, Tiny, changed, counting_rows, regression, weights
from torch.utils.data import DataLoader

from mltrain import cli
from mltrain.all import MaxStepsCallback, Trainer, launch, load_pretrained


def run_the_command():
    rows = [f"{n // 10},{'茶éa'[n % 3]}" for n in range(200)]
    Path("events.csv").write_text("\n".join(["id,token", *rows]), "utf-8")
    cli.main(["events.csv", "--id-col", "id", "--token-col", "token", "--epochs", "1"])
    assert "茶" in load_pretrained("mltrain-model").tokenizer.vocab.tokens


def interrupt_and_resume():
    def press(cb):
        return cb.train_iter == 9 and signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        long_run.train(long_run.learner("run", cbs=Probe(after_loss=press)))
    assert Path("run/checkpoint-10").is_dir()
    resumed = long_run.train(long_run.learner("run"))
    assert not changed(resumed, weights(long_run.train(long_run.learner())))


def read_with_workers():
    stream = DataLoader(Numbers(24), 4, num_workers=2)
    regression(stream, [], MaxStepsCallback(6), seen := Seen()).fit(1)
    assert sorted(seen.train) == list(range(24))
    trainer = Trainer(Tiny(), train_dataset=[{"ids": row} for row in counting_rows(9)])
    sent = pickle.loads(pickle.dumps(trainer.get_train_dataloader()))  # As to a spawned worker
    assert [len(batch["ids"]) for batch in sent] == [8, 1]


def train_until_interrupted():
    import_module("like_windows")
    print("茶")
    started = Probe(after_step=lambda _: Path("started").touch())
    long_run.learner("together", checkpoint_every=10**6, cbs=started).fit(10**4)


def interrupt_a_launch():
    def press():
        while not Path("started").exists():
            time.sleep(0.1)
        signal.raise_signal(signal.SIGINT)

    threading.Thread(target=press, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        launch(train_until_interrupted, 2)
    assert len(list(Path("together").glob("checkpoint-*"))) == 1


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for absent in (lambda: os.fork(), lambda: ctypes.CDLL(None), Path("/proc/stat").read_bytes):
        with pytest.raises((AttributeError, OSError)):
            absent()
    for job in (run_the_command, interrupt_and_resume, read_with_workers, interrupt_a_launch):
        job()
    print("All done.")
