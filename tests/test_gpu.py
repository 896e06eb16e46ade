import numpy as np
import pytest
import torch
from fastai.torch_core import defaults
from helpers import (
    VOCAB,
    OwnLoss,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    weights,
)

from mltrain.all import MaskTokensCallback, load_pretrained, masked_learner

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.fixture(autouse=True)
def use_the_gpu(monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)


def test_validation_masks_are_made_on_the_gpu_and_equal_the_cpus():
    masker, rows = MaskTokensCallback(VOCAB), counting_rows()
    (on_cpu,), (on_gpu,) = (masker.mask(rows, Tiny().to(device))[1] for device in ("cpu", "cuda"))
    assert on_gpu.is_cuda and torch.equal(on_gpu.cpu(), on_cpu)


def test_lr_find_leaves_no_trace():
    learn = masked_learner(loaders(), OwnLoss(dropout=0.2), mask_fn=own_mask)
    learn.fit(1)
    before, state = weights(learn.model), torch.cuda.get_rng_state()
    learn.lr_find()
    assert not changed(learn.model, before) and torch.equal(state, torch.cuda.get_rng_state())


def test_from_events_to_answers(shoppers):
    learn = masked_learner(shopper_loaders(shoppers, bs=8), seed=0)
    learn.fit_one_cycle(5, learn.lr_find().valley)
    assert next(learn.model.parameters()).is_cuda and learn.plot_loss().lines
    assert learn.fill_mask(["pasta", None, "basil"])["token"][0] == "tomatoes"
    loaded = load_pretrained(learn.save_pretrained("saved"))
    np.testing.assert_allclose(loaded.embed(shoppers), learn.embed(shoppers), atol=1e-4)
