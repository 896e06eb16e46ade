"""Nothing fetches or runs code from the hub unless the user asks."""

import os
import socket

import pytest
import torch
import transformers
from helpers import VOCAB, Tiny, loaders
from hub import review_loaders, saved, tiny, word_pieces
from transformers.integrations import hub_kernels
from transformers.models.yoso import modeling_yoso

from mltrain.all import (
    MLTrainError,
    classifier_learner,
    load_pretrained,
    masked_learner,
    to_long,
    to_seq2seq,
)
from mltrain.core.modes import evaluating

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")


def tuned(**options):
    return classifier_learner(review_loaders(), saved(), **options)


ROUTES = {
    "a folder": tuned,
    "a model": lambda: classifier_learner(review_loaders(), tiny()),
    "saved": lambda: load_pretrained(tuned().save_pretrained("own")),
    "an adapter": lambda: load_pretrained(tuned(lora=2).save_pretrained("own")),
    "check": lambda: tuned().check(),
    "long": lambda: to_seq2seq(to_long(tiny(), 64, window=8), tokenizer=word_pieces()),
}


@pytest.mark.parametrize("route", ROUTES)
def test_no_way_of_loading_asks_for_kernels_a_conversion_or_the_network(route, monkeypatch):
    def note(model, use_kernels, *args, **kwargs):
        asked.append((use_kernels, os.environ.get("DISABLE_SAFETENSORS_CONVERSION")))

    def no_network(*args, **kwargs):
        asked.append(args)
        raise OSError

    asked = []
    monkeypatch.setattr(transformers.PreTrainedModel, "set_use_kernels", note)
    monkeypatch.setattr(socket, "getaddrinfo", no_network)
    monkeypatch.setattr(socket.socket, "connect", no_network)
    ROUTES[route]()
    assert set(asked) == {(False, "1")} and "DISABLE_SAFETENSORS_CONVERSION" not in os.environ


def test_an_architecture_that_fetches_its_own_kernel_is_refused(monkeypatch):
    folder, fetched = saved(model=tiny("Yoso")), []
    classifier_learner(review_loaders(), folder, pool="mean").save_pretrained("own")
    for name in ("torch_cuda", "ninja", "kernels"):
        monkeypatch.setattr(modeling_yoso, f"is_{name}_available", lambda: True)
    monkeypatch.setattr(hub_kernels, "get_kernel", lambda name, **_: fetched.append(name))
    for load in (
        lambda: classifier_learner(review_loaders(), folder),
        lambda: load_pretrained("own"),
    ):
        with pytest.raises(MLTrainError, match=r"fetches the code 'kernels-community/yoso'"):
            load()
    assert fetched == []
    tiny("Yoso")  # The user's own call is not stopped.
    assert fetched


class Switching(Tiny):
    """Has a `train` of its own, as do models that swap kernels or merge adapters."""

    kernels = "training"

    def train(self, mode=True):
        self.kernels = "training" if mode else "inference"
        return super().train(mode)


@pytest.mark.parametrize("training", [True, False])
def test_a_models_own_train_is_told_when_its_mode_is_put_back(training):
    model = torch.nn.Sequential(Switching().train(training), torch.nn.Identity().eval())
    model[0].norm.train(not training)
    before = [module.training for module in model.modules()]
    with evaluating(model):
        assert model[0].kernels == "inference"
    masked_learner(loaders(), model, VOCAB).lr_find(num_it=8, show_plot=False, suggest_funcs=None)
    assert [module.training for module in model.modules()] == before
    assert model[0].kernels == ("training" if training else "inference")
