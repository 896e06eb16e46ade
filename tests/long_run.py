"""A user's training script, for tests that kill it or start it under a launcher.

python long_run.py FOLDER [SIGNAL WHERE]: WHERE is a batch number, or a moment of a save.
"""

import atexit
import os
import signal
import sys
from pathlib import Path

import torch
from fastai.torch_core import defaults
from helpers import SIZE, VOCAB, Probe, Tiny, loaders

from mltrain.all import masked_learner, set_seed

torch.set_num_threads(1)
defaults.use_cuda = False


class Saves(Tiny):
    def __init__(self, size=SIZE, dropout=0.0):
        super().__init__(size, dropout, n_layers=1)

    def save_pretrained(self, folder):
        torch.save(self.state_dict(), Path(folder, "own.pt"))


def learner(folder=None, model=None, **options):
    set_seed(0)
    options = dict(accumulate=2, checkpoint_dir=folder, precision="fp32") | options
    if folder is not None:
        options = dict(checkpoint_every=2, checkpoint_keep=2) | options
    return masked_learner(loaders(7), model or Saves(dropout=0.2), VOCAB, **options)


def train(learn):
    learn.fit_one_cycle(3, 0.01)  # 14 batches and 7 updates in an epoch
    return learn.model


def sabotage(learn, number, where):
    def strike():
        os.kill(os.getpid(), number)

    def at_second_call(owner, name, first=lambda *_: None, when=lambda *_: True):
        calls, original = [], getattr(owner, name)

        def wrapper(*args):
            calls.extend([1] * when(*args))
            if len(calls) == 2:
                first(*args)
                strike()
            return original(*args)

        setattr(owner, name, wrapper)

    if where == "writing":
        at_second_call(
            learn.model, "save_pretrained", lambda f: Path(f, "own.pt").write_text("cut")
        )
    elif where == "renaming":
        at_second_call(Path, "rename", when=lambda path, _: "draft" in path.name)
    elif where == "deleting":
        at_second_call(Path, "rename", when=lambda _, to: "gone" in to.name)
    elif where == "validating":
        learn.add_cb(Probe(after_loss=lambda cb: cb.training or strike()))
    else:
        batches = iter(range(1, 100))
        learn.add_cb(Probe(after_backward=lambda _: next(batches) == int(where) and strike()))


def main(folder, *fault):
    learn = learner(folder, log_file=Path(folder, "log.jsonl"))
    if fault and os.environ.get("RANK", "1") == "1":
        sabotage(learn, getattr(signal, fault[0]), fault[1])
    train(learn)
    learn.save_pretrained(Path(folder, "final"))
    assert Path(folder, "final", "mltrain.json").exists()


def report_threads():
    names = [file.read_text() for file in Path("/proc/self/task").glob("*/comm")]
    print(f"gloo threads left: {sum('gloo' in name for name in names)}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        atexit.register(report_threads)  # The first to be registered runs last.
    main(*sys.argv[1:])
