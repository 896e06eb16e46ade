"""Running out of memory gives advice, frees the step, and leaves a learner that works."""

import gc
import weakref
from functools import partial

import pytest
import torch
from fastai.torch_core import defaults
from helpers import VOCAB, Probe, Tiny, changed, counting_rows, loaders, weights
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    Callback,
    DataLoaders,
    MLTrainError,
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
)


def raising(kind, *args):
    def fail():
        raise kind(*args)

    return fail


FAILURES = {
    "cuda": raising(torch.OutOfMemoryError, "CUDA out of memory. Tried to allocate 2.00 GiB"),
    "mps": raising(RuntimeError, "MPS backend out of memory (MPS allocated: 8.00 GB)"),
    "cpu": partial(torch.empty, 2**60, dtype=torch.uint8),
    "python": raising(MemoryError),
}


class Hungry(Tiny):
    """Has room for so many rows. It notes the tensors of the step that did not fit."""

    def __init__(self, fail=FAILURES["cuda"], room=99, backward=False):
        super().__init__()
        self.fail, self.room, self.backward, step = fail, room, backward, []
        self.step = lambda: step  # Out of reach, since `lr_find` puts a model's own lists back

    def forward(self, ids):
        hidden = self.hidden(ids).exp()  # The graph keeps it.
        if len(ids) > self.room:
            self.step().append(weakref.ref(hidden.untyped_storage()))
            early = self.tokens(ids).sum()
            if not self.backward:
                self.fail()
            elif early.requires_grad:
                early.register_hook(lambda _: self.fail())
            return self.out(hidden) + early.sin()
        return self.out(hidden)


def advice_from(run):
    with pytest.raises(torch.OutOfMemoryError) as caught:
        run()
    assert isinstance(caught.value, MLTrainError)
    assert all(word in str(caught.value) for word in ("bs", "accumulate", "checkpointing"))
    return caught


RUNS = {
    "fit": lambda learn: learn.fit(1),
    "lr_find": lambda learn: learn.lr_find(num_it=4, show_plot=False),
    "validate": lambda learn: learn.validate(),
    "get_preds": lambda learn: learn.get_preds(),
    "profile": lambda learn: learn.profile(1),
    "score": lambda learn: learn.score([[5, 6, 7, 8, 9, 10]]),
}


@pytest.mark.slow
@pytest.mark.parametrize("run, kind", list(zip(RUNS, [*FAILURES] * 2, strict=False)))
def test_the_step_is_freed_while_the_traceback_is_held(run, kind):
    learn = masked_learner(loaders(), model := Hungry(FAILURES[kind]), VOCAB, precision="fp32")
    before, model.room = weights(model), 4
    caught = advice_from(lambda: RUNS[run](learn))
    assert model.step() and not any(tensor() for tensor in model.step())
    assert not changed(model, before) and "in forward" in caught.value.__cause__.__notes__[0]
    assert run == "score" or "learn.bs = 4" in str(caught.value)


def test_following_the_advice_gives_the_updates_of_the_large_batch():
    def learner(model):
        dls = loaders(shuffle=False)
        hide = partial(torch.where, other=1)
        masks = lambda ids: (hide(ids % 3 > 0, ids), ids.where(ids % 3 == 0, -100))  # noqa: E731
        return masked_learner(dls, model, mask_fn=masks, precision="fp32", opt_func=SGD, lr=0.1)

    learn, roomy = learner(model := Hungry(backward=True)), learner(Hungry())
    roomy.model.load_state_dict(model.state_dict())
    dls, model.room = learn.dls, 4
    caught = advice_from(lambda: learn.fit(1))
    assert "learn.bs = 4 and, to keep the same updates, learn.accumulate = 2" in str(caught.value)
    assert not any(tensor() for tensor in model.step())
    assert all(param.grad is None for param in model.parameters())
    learn.bs, learn.accumulate, learn.checkpointing = 4, 2, True
    learn.fit(1), roomy.fit(1)
    torch.testing.assert_close(model.state_dict(), roomy.model.state_dict())
    assert (learn.bs, learn.accumulate, learn.checkpointing) == (4, 2, True)
    assert dls.train.batch_size == 8
    with pytest.raises(MLTrainError, match="bs=0"):
        learn.bs = 0


@pytest.mark.slow
def test_the_trial_batch_gives_advice_and_does_not_fall_back(monkeypatch):
    edits = Callback(before_batch=lambda _: None)  # Other failures are put down to such a one.
    advice_from(lambda: masked_learner(loaders(), Hungry(room=0), VOCAB, cbs=edits))
    monkeypatch.setattr("mltrain.callbacks.precision.native_bf16", lambda _: True)
    in_bf16 = Hungry(lambda: torch.is_autocast_enabled("cpu") and FAILURES["mps"](), room=0)
    advice_from(lambda: masked_learner(loaders(), in_bf16, VOCAB))
    dls = SequenceDataLoaders.from_tensors(counting_rows(), labels=[0, 1] * 48, vocab=VOCAB)
    advice_from(lambda: classifier_learner(dls, Hungry(room=0)))


def test_a_classifier_predicts_again_with_a_smaller_bs():
    def limit(module, args):
        if len(args[0]) > 16:
            FAILURES["python"]()

    dls = SequenceDataLoaders.from_tensors(counting_rows(), labels=[0, 1] * 48, vocab=VOCAB)
    learn = classifier_learner(dls, Tiny())
    expected = learn.get_preds(0)[0]
    learn.model.body.tokens.register_forward_pre_hook(limit)
    advice_from(lambda: learn.predict(counting_rows()))
    learn.bs = 16
    torch.testing.assert_close(learn.get_preds(0)[0], expected)


def test_check_reports_it():
    learn = masked_learner(loaders(), model := Hungry(backward=True), VOCAB, precision="fp32")
    model.room = 4
    assert any("smaller bs" in finding.message for finding in learn.check().findings)


def test_a_callback_that_runs_out_with_no_message():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    advice_from(lambda: learn.fit(1, cbs=Probe(after_loss=lambda _: FAILURES["python"]())))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_a_real_lack_of_memory_on_cuda(monkeypatch):
    """With 2,048 rows, each layer's output takes 1 GiB of the 1.5 that are allowed."""
    monkeypatch.setattr(defaults, "use_cuda", None)
    wide = [nn.Linear(16, 1024), nn.GELU(), nn.Linear(1024, 1024), nn.GELU()]
    model = nn.Sequential(nn.Embedding(len(VOCAB), 16), *wide, nn.Linear(1024, len(VOCAB)))
    rows = torch.randint(2, len(VOCAB), (2048, 128))
    dls = DataLoaders(DataLoader(rows, 32), DataLoader(rows, 32))
    learn = masked_learner(dls, model, VOCAB, precision="fp32")
    learn.fit(1)  # The optimizer's state and cuBLAS's workspace are there from now on.
    learn.bs = 2048
    gc.collect(), torch.cuda.empty_cache()
    before, held = torch.cuda.memory_allocated(), []
    allowed = torch.cuda.memory_reserved() + 1.5 * 2**30
    torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
    try:
        for run in ("fit", "lr_find", "validate", "get_preds", "profile"):
            torch.cuda.reset_peak_memory_stats()
            held.append(advice_from(partial(RUNS[run], learn)))
            assert "CUDA out of memory" in str(held[-1].value)
            assert torch.cuda.max_memory_allocated() > before + 2**29, run
            assert torch.cuda.memory_allocated() < before + 2**26, run
        learn.bs, learn.accumulate, start = 32, 64, weights(model)
        learn.fit(1)
        assert changed(model, start) and torch.tensor(learn.validate()[0]).isfinite()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
