import copy
import random
from functools import cache
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from fastai.data.load import DataLoader as FastaiLoader
from helpers import (
    VOCAB,
    OwnLoss,
    Probe,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    tiny_bert,
    weights,
)

from mltrain.all import (
    CSVLogger,
    DataLoaders,
    MLTrainError,
    SaveModelCallback,
    masked_learner,
    minimum,
    set_seed,
    simulate_shoppers,
    slide,
    steep,
    valley,
)
from mltrain.callbacks.lr_find import suggest

SMALL = {"width": 32, "n_layers": 1}
LEARNERS = {
    "torch loader": lambda: masked_learner(loaders(), Tiny(dropout=0.2), VOCAB),
    "own generator": lambda: masked_learner(loaders(generator=torch.Generator()), Tiny(), VOCAB),
    "mask_fn": lambda: masked_learner(loaders(), OwnLoss(dropout=0.2), mask_fn=own_mask),
    "fastai loader": lambda: masked_learner(
        DataLoaders(FastaiLoader(counting_rows(), bs=8, shuffle=True)), Tiny(), VOCAB
    ),
    "events": lambda: masked_learner(shopper_loaders(simulate_shoppers(30), bs=4), config=SMALL),
    "seeded": lambda: masked_learner(
        shopper_loaders(simulate_shoppers(30), bs=4), config=SMALL, seed=1
    ),
}


class Interrupt(Probe):
    def __init__(self, event, after):
        self.calls = iter(range(after))
        setattr(self, event, self.count)

    def count(self):
        if next(self.calls, None) is None:
            raise KeyboardInterrupt


def interrupted(event):
    def find(learn):
        with learn.added_cbs(Interrupt(event, 12)), pytest.raises(KeyboardInterrupt):
            learn.lr_find(num_it=40)

    return find


@cache
def two_fits(kind, between=lambda learn: None):
    set_seed(0)
    learn = LEARNERS[kind]()
    learn.fit(1)
    between(learn)
    learn.fit(1)
    return learn.model, (torch.rand(1), random.random(), np.random.rand())


@pytest.mark.slow
@pytest.mark.parametrize("kind", LEARNERS)
@pytest.mark.parametrize(
    "between",
    [
        lambda learn: learn.lr_find(num_it=15, show_plot=False),
        *map(interrupted, ["after_pred", "before_step"]),
    ],
)
def test_a_fit_after_lr_find_equals_the_fit_alone(kind, between):
    (alone, draws), (after, draws_after) = two_fits(kind), two_fits(kind, between)
    assert not changed(after, weights(alone)) and draws == draws_after


def test_optimizer_freezing_and_callbacks_are_left_alone():
    learn = masked_learner(loaders(), Tiny(), VOCAB, cbs=[CSVLogger(), SaveModelCallback()])
    learn.freeze_to(2)
    learn.fit(1)
    files = {file: file.read_bytes() for file in Path().rglob("*.*")}
    state, cbs = copy.deepcopy(learn.opt.state_dict()), list(learn.cbs)
    learn.lr_find(num_it=20)
    learn.validate()
    learn.get_preds()
    assert len(files) == 2 and files == {file: file.read_bytes() for file in Path().rglob("*.*")}
    torch.testing.assert_close(learn.opt.state_dict()["state"], state["state"], atol=0, rtol=0)
    assert learn.opt.hypers == state["hypers"] and list(learn.cbs) == cbs
    assert learn.show_groups()["frozen"].tolist() == [True, True, False, False]
    assert all(param.grad is None for param in learn.model.parameters())


@pytest.mark.slow
def test_it_plots_and_takes_fastais_suggestions():
    learn = masked_learner(loaders(), Tiny(), VOCAB, precision="fp32")
    found = learn.lr_find(num_it=50, suggest_funcs=(valley, steep, minimum, slide))
    assert found._fields == ("valley", "steep", "minimum", "slide")
    assert found.valley == learn.lr_find(num_it=50, show_plot=False).valley
    assert len(plt.get_fignums()) == 1
    curve, *marks = plt.gca().lines
    assert [mark.get_xdata()[0] for mark in marks] == list(found)
    assert list(curve.get_xdata()) == learn.recorder.lrs


def test_a_loss_that_diverges_at_once_is_explained():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    before = weights(learn.model)
    with pytest.raises(MLTrainError, match="lower start_lr"):
        learn.lr_find(start_lr=1e20, end_lr=1e30)
    assert not changed(learn.model, before)


@pytest.mark.slow
def test_a_loss_that_cannot_fall_further_still_gets_a_safe_rate():
    ids = torch.randint(2, 30, (200, 8))
    learn = masked_learner(DataLoaders(list(ids[:160].split(16)), [ids[160:]]), Tiny(), VOCAB)
    learn.fit_one_cycle(5, 1e-2)
    before = learn.final_record[1]
    learn.fit_one_cycle(1, learn.lr_find().valley)
    assert learn.final_record[1] < 1.05 * before


@pytest.mark.slow
@pytest.mark.parametrize("pretrained", [False, True])
def test_the_suggestion_trains_about_as_well_as_the_best_of_a_grid(pretrained):
    def data(seed):
        return shopper_loaders(simulate_shoppers(300, seed=seed), max_len=16, tokenizer=tokenizer)

    tokenizer = None
    dls = data(0)
    start = tiny_bert(len(dls.vocab)) if pretrained else masked_learner(dls).model
    if pretrained:
        masked_learner(dls, start, seed=0, precision="fp32").fit_one_cycle(12, 1e-2)
        tokenizer = dls.tokenizer
        dls = data(1)

    def learner():
        return masked_learner(dls, copy.deepcopy(start), seed=0, precision="fp32")

    def final_loss(lr):
        learn = learner()
        learn.fit_one_cycle(6, lr)
        return learn.final_record[1]

    best = min(map(final_loss, [1e-3, 3e-3, 1e-2, 3e-2]))
    assert final_loss(learner().lr_find().valley) < 1.1 * best


def test_suggestions_on_a_curve_with_a_known_shape():
    lrs = np.geomspace(1e-6, 1, 100)
    losses = 4 - 2 * lrs / (lrs + 1e-3) + 3 * lrs
    found = suggest(lrs, losses, [valley, steep], 100)
    assert np.log10(found.steep) == pytest.approx(-3, abs=0.1)
    # A quarter of the fall of 1.85 is lost again at about 0.2.
    assert found.valley == pytest.approx(0.02, abs=0.004)
    with pytest.raises(MLTrainError, match="lower start_lr"):
        suggest(lrs[:1], losses[:1], [valley], 100)
