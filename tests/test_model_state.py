"""Trials, sweeps and checks leave a model's own state as it was."""

import copy
import random
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import pytest
import torch
from helpers import VOCAB, Tiny, changed, loaders, weights
from torch import nn

from mltrain.all import masked_learner
from mltrain.core.model_state import keep_state, nonzero_weights


@dataclass(slots=True)
class Diary:
    n_pages: int = 0
    sizes: Counter = field(default_factory=Counter)


class Busy(Tiny):
    def __init__(self):
        super().__init__()
        self.tokens.max_norm, self.fresh = 1.0, True
        self.book, self.tally = {"diary": Diary()}, np.zeros(3)
        self.dice = torch.Generator().manual_seed(1), np.random.default_rng(1), random.Random(1)
        self.codebook = nn.Parameter(torch.zeros(16), requires_grad=False)
        self.register_buffer("recent", torch.zeros(0), persistent=False)

    def forward(self, ids):
        states = self.hidden(ids)
        vars(self).pop("fresh", None)
        self.latest, self.recent = len(ids), torch.cat([self.recent, torch.ones(1)])
        self.book["diary"].n_pages += 1
        self.book["diary"].sizes[len(ids)] += 1
        self.tally += [
            torch.rand(1, generator=self.dice[0]).item(),
            *(d.random() for d in self.dice[1:]),
        ]
        self.codebook.data.lerp_(states.detach().float().mean((0, 1)), 0.1)
        return self.out(states)

    def summary(self):
        dice = copy.deepcopy(self.dice)
        throws = [torch.rand(1, generator=dice[0]).item(), dice[1].random(), dice[2].random()]
        return set(vars(self)), repr(self.book), self.tally.tolist(), len(self.recent), throws


@pytest.mark.slow
@pytest.mark.parametrize("look", ["create", "lr_find", "check", "profile", "freeze"])
def test_a_look_at_a_model_leaves_all_of_its_state(look):
    model = Busy()
    summary, before = model.summary(), weights(model)
    learn = masked_learner(loaders(16), model, VOCAB, precision="fp32")
    if look == "lr_find":
        learn.lr_find(num_it=3, show_plot=False, suggest_funcs=None)
    elif look != "create":
        getattr(learn, look)(*[1] * (look == "profile"))
    assert model.summary() == summary and not changed(model, before)
    learn.validate()
    assert all(now != then for now, then in zip(model.summary(), summary, strict=True))


def test_weights_that_a_first_call_makes_stay_and_an_error_restores_the_rest():
    class Builds(nn.Module):
        head = None

        def forward(self, x):
            if "head" not in self._modules:
                self._modules["head"] = nn.Linear(x.shape[1], 2)
            return self._modules["head"](x)

    model = nn.Sequential(nn.LazyLinear(3), nn.BatchNorm1d(3), Builds())
    with pytest.raises(KeyError), keep_state(model):
        model(torch.randn(4, 5))
        made = list(model.parameters())
        raise KeyError
    assert model[1].num_batches_tracked == 0
    model(torch.randn(4, 5))
    assert len(made) == 6 and list(map(id, model.parameters())) == list(map(id, made))


def test_constant_weights_vary_for_the_block_only_and_no_random_number_is_drawn():
    model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
    before, state = weights(model), torch.get_rng_state()
    with nonzero_weights(model):
        assert changed(model, before) == {"1.weight", "1.bias"}
    assert not changed(model, before) and torch.get_rng_state().equal(state)
