"""What one environment saves, another opens. `make test-oldest` names the other's Python."""

import os
import subprocess
import sys
from pathlib import Path

import long_run
import pandas as pd
import pytest
import torch
from factories import FACTORIES
from helpers import VOCAB, Probe, Tiny, loaders, weights

from mltrain.all import (
    load_pretrained,
    load_search,
    loguniform,
    masked_learner,
    search,
)

OTHER = os.environ.get("MLTRAIN_OTHER_PYTHON")


def searched(n_trials):
    def make(params):
        return masked_learner(loaders(48), Tiny(), VOCAB, **params)

    return search(make, {"lr": loguniform(1e-3, 0.1)}, n_trials=n_trials, n_epoch=1, dir="search")


def save():
    for name, (factory, data, model, options, method) in FACTORIES.items():
        dls, src = data()
        learn = factory(dls, model and model(), precision="fp32", **options)
        learn.fit(1, 3e-3)
        folder = learn.save_pretrained(name)
        pd.DataFrame(getattr(learn, method)(src)).to_csv(folder / "answers.csv")
    searched(2).trials.to_csv("trials.csv")
    torch.save(weights(long_run.train(long_run.learner())), "unbroken.pt")
    with pytest.raises(ZeroDivisionError):
        crash = Probe(after_loss=lambda cb: 1 / (cb.train_iter - 9))
        long_run.train(long_run.learner("run", cbs=crash))


def load():
    for name, (_, data, _, _, method) in FACTORIES.items():
        learn = load_pretrained(name, precision="fp32")
        pd.DataFrame(getattr(learn, method)(data()[1])).to_csv("again.csv")
        found, expected = map(pd.read_csv, ("again.csv", Path(name, "answers.csv")))
        pd.testing.assert_frame_equal(found, expected, rtol=1e-4, atol=1e-5, obj=name)
    rates = pd.read_csv("trials.csv")["lr"].tolist()
    assert load_search("search").trials["lr"].tolist() == pytest.approx(rates)
    assert searched(3).trials["lr"].tolist()[:2] == pytest.approx(rates)
    seen = Probe(after_step=lambda _: steps.append(1))
    steps, resumed = [], long_run.learner("run", cbs=seen)
    found = weights(long_run.train(resumed))
    assert len(steps) == 21 - 8
    torch.testing.assert_close(found, torch.load("unbroken.pt"), atol=0.02, rtol=0)


@pytest.mark.skipif(OTHER is None, reason="needs a second environment: make test-oldest")
@pytest.mark.parametrize(
    "pythons", [(sys.executable, OTHER), (OTHER, sys.executable)], ids=["to", "from"]
)
def test_models_checkpoints_and_searches_open_with_the_same_answers(pythons):
    for python, job in zip(pythons, ("save", "load"), strict=True):
        done = subprocess.run([python, __file__, job], capture_output=True, text=True)
        assert done.returncode == 0, done.stderr


if __name__ == "__main__":
    {"save": save, "load": load}[sys.argv[1]]()
