"""Every step at which a save touches the disk: the disk is full from there on, or it is killed."""

import errno
import os
import shutil
from contextlib import contextmanager
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch
import torch
from safetensors.torch import load_file
from saved_forms import SAVED, copy_of, line_trainer, opened
from test_search import line, quietly

from mltrain.all import MLTrainError, load_search
from mltrain.inference.onnx import write_program
from mltrain.storage.checkpoints import Shelf
from mltrain.storage.folders import is_saved, read_weights
from mltrain.storage.hub import local_folder
from mltrain.tuning.records import Ledger

STEPS = [(os, name) for name in ("fsync", "rename", "replace", "mkdir")]
STEPS += [(Path, "write_text"), (safetensors.torch, "serialize_file")]


@contextmanager
def before_each_step(act, steps=STEPS):
    def watched(step):
        return lambda *args, **kwargs: (act(), step(*args, **kwargs))[1]

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in steps:
            patch.setattr(owner, name, watched(getattr(owner, name)))
        yield


def full_from(first):
    calls = count()

    def act():
        if next(calls) >= first:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    return before_each_step(act)


def files(folder):
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}


def visible(folder):
    """What a load finds."""
    return {k: x for k, x in files(local_folder(folder)).items() if not k.startswith(".")}


def model(form):
    learn = opened(form)
    return copy_of("classifiers-v1/hf", "saved"), lambda: learn.save_pretrained("saved"), visible


def trainers_model():
    trainer = line_trainer(seed=1)
    return copy_of("trainer-v1/end", "saved"), lambda: trainer.save_model("saved"), visible


def checkpoint():
    def fill(draft):
        shutil.copy(SAVED / "v1/scores.csv", draft)

    def read(folder):
        Shelf(folder).prepare()
        return files(next(Shelf(folder).intact()))

    return copy_of("trainer-v1/out", "saved"), lambda: Shelf("saved").write(3, fill), read


def search_file():
    ledger = Ledger.load(folder := copy_of("search-v1", "saved"))
    ledger.trials.pop()
    return folder, ledger.save, visible


class Program:
    """Saves as torch's exporter does a model of over 2 GB: a graph that names its weights."""

    def __init__(self, weights):
        self.weights = weights

    def save(self, file):
        file.write_text(f"{file.name}.data")
        Path(f"{file}.data").write_text(self.weights)


def onnx():
    def save(weights):
        write_program(Program(weights), Path("saved/m.onnx"), lambda file: None)

    save("old")
    return (
        Path("saved"),
        lambda: save("new"),
        lambda x: (x / (x / "m.onnx").read_text()).read_text(),
    )


SAVES = {
    "built-in": lambda: model("v1"),
    "hugging face": lambda: model("models-v1/tagger"),
    "trainer": trainers_model,
    "checkpoint": checkpoint,
    "search": search_file,
    "onnx": onnx,
}


@pytest.mark.parametrize("name", SAVES)
def test_a_kill_or_a_full_disk_at_any_step_leaves_the_old_save_or_the_new(name):
    folder, save, read = SAVES[name]()
    (folder / "notes.txt").write_text("mine")
    old, moments = read(shutil.copytree(folder, Path("before"))), []
    with before_each_step(lambda: moments.append(files(folder)), [*STEPS, (os, "unlink")]):
        save()
    assert (new := read(folder)) != old and len(moments) > 3
    for i, moment in enumerate(moments):
        for name, content in moment.items():
            (file := Path(f"killed-{i}", name)).parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
        assert read(Path(f"killed-{i}")) in (old, new) and moment["notes.txt"] == b"mine"

    for first in count():
        shutil.rmtree(folder), shutil.copytree("before", folder)
        try:
            with full_from(first):
                save()
            break
        except MLTrainError as error:
            assert "the disk is full" in str(error) and not list(folder.glob(".*draft*"))
        assert read(folder) in ((old, new) if first > 3 else (old,))
    assert first > 3 and read(folder) == new


def test_the_next_save_deletes_the_draft_of_one_that_was_killed():
    (copy_of("v1") / ".mltrain-draft-0/files").mkdir(parents=True)
    opened("v1").save_pretrained("copy")
    assert not list(Path("copy").glob(".*"))


def test_a_trainers_save_does_not_leave_an_earlier_model_to_be_loaded():
    (trainer := line_trainer()).save_model(copy_of("v1"))
    assert not is_saved("copy")
    torch.testing.assert_close(
        load_file("copy/model.safetensors"), dict(trainer.model.state_dict())
    )


def test_a_full_disk_stops_a_search_and_fails_no_trial(monkeypatch):
    def full(*args, **kwargs):
        raise safetensors.SafetensorError("I/O error: No space left on device (os error 28)")

    quietly(n_trials=1, n_epoch=1)
    with monkeypatch.context() as patch, pytest.raises(MLTrainError, match="the disk is full"):
        patch.setattr(safetensors.torch, "serialize_file", full)
        quietly(n_trials=2, n_epoch=1)
    assert list(load_search("search", line).trials["state"]) == ["complete", "waiting"]
    assert read_weights(quietly(n_trials=2, n_epoch=1).ledger.dir / "trial-1")
