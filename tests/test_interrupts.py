"""Ctrl-C or an error at any event leaves nothing behind, and a cell can be run twice."""

import copy
import os
import pickle
import signal
import sys
from functools import partial
from itertools import cycle
from multiprocessing import active_children

import pytest
import torch
from fastai.callback.hook import ActivationStats
from helpers import VOCAB, OwnLoss, Probe, Tiny, changed, counting_rows, own_mask, weights
from torch.utils.data import DataLoader

from mltrain.all import (
    AccumulateCallback,
    Callback,
    ClipCallback,
    CrossEntropyLossFlat,
    CSVLogger,
    Dashboard,
    DataLoaders,
    FastKernelsCallback,
    GradientCheckpointingCallback,
    HistoryCallback,
    Learner,
    MaskTokensCallback,
    ModelLoss,
    PrecisionCallback,
    SaveModelCallback,
    SequenceDataLoaders,
    TargetsOnlyCallback,
    check,
    classifier_learner,
    masked_learner,
    profile,
    set_seed,
)

IN_A_BATCH = "before_batch after_pred after_loss before_backward after_backward before_step"
IN_A_BATCH = [*IN_A_BATCH.split(), "after_step", "after_cancel_batch", "after_batch"]
OURS = ["before_plan", "record_update", "after_update", "after_evaluation", "after_pass"]
OURS += ["before_finish"]
STAGES = ("fit", "epoch", "train", "validate")
EVENTS = [f"{when}_{stage}" for stage in STAGES for when in ("before", "after")] + IN_A_BATCH + OURS
SMALL = {"width": 16, "n_layers": 2}


def small_loaders(rows=None, **options):
    rows = counting_rows(12) if rows is None else rows
    return DataLoaders(DataLoader(rows, 4, **options), DataLoader(rows, 6, **options))


def sequences(**options):
    return SequenceDataLoaders.from_tensors(
        counting_rows(16), vocab=VOCAB, bs=4, valid_pct=0.25, **options
    )


def stock(*cbs, dls=None):
    cbs = [MaskTokensCallback(mask_fn=keywords_only), *(cb() for cb in cbs)]
    return Learner(dls or small_loaders(), OwnLoss(dropout=0.1), ModelLoss(), cbs=cbs)


def keywords_only(batch):
    return own_mask(batch) | {"input_data": batch.float()}  # It skips `attention`, so needs a hook.


LEARNERS = {
    "built in": lambda: masked_learner(
        sequences(), config=SMALL, precision="bf16", accumulate=2, checkpointing=True, eval_every=1
    ),
    "own model": lambda: masked_learner(
        small_loaders(), OwnLoss(dropout=0.1), mask_fn=own_mask, precision="fp16", patience=2
    ),
    "classifier": lambda: classifier_learner(
        sequences(labels=[0, 1] * 8), config=SMALL, precision="fp32", accumulate=2
    ),
    "stock": stock,
    "stock with controls": lambda: stock(
        partial(AccumulateCallback, 2),
        partial(PrecisionCallback, "bf16"),
        GradientCheckpointingCallback,
        FastKernelsCallback,
        TargetsOnlyCallback,
    ),
}
RUNS = {
    "fit": lambda learn: learn.fit_one_cycle(1, cbs=ClipCallback(0.5)),
    "lr_find": lambda learn: learn.lr_find(num_it=6, show_plot=False, suggest_funcs=None),
    "validate": lambda learn: learn.validate(),
    "profile": lambda learn: profile(learn, 1),
    "check": check,
}


def striker(event, error, order, n_spared=0):
    """A callback that raises `error` at `event`, once `n_spared` of them have passed."""
    calls = iter(range(n_spared))

    def strike(self, *args):
        if next(calls, None) is None:
            raise error("struck")

    # With an event of the step, it is not set aside in a sweep or a validation.
    return type("Strike", (Probe,), {"after_pred": lambda _: None, event: strike, "order": order})()


def surroundings(learn):
    """All that must be the same after a failure as before it."""
    torch.autocast_increment_nesting()
    return {
        "modules": [
            (m.training, list(vars(m)), [len(x) for k, x in vars(m).items() if "_hooks" in k and x])
            for m in learn.model.modules()
        ],
        "weights": [
            (p.requires_grad, len(p._backward_hooks or ())) for p in learn.model.parameters()
        ],
        "autocast": (torch.is_autocast_enabled("cpu"), torch.autocast_decrement_nesting()),
        "torch": (torch.is_grad_enabled(), torch.overrides._get_current_function_mode_stack()),
        "fused layers": torch.backends.mha.get_fastpath_enabled(),
        "process": (sys.getprofile(), signal.getsignal(signal.SIGINT), set(active_children())),
        "callbacks": [(cb, cb.run, cb.learn is learn, hasattr(learn, cb.name)) for cb in learn.cbs],
        "learner": (learn.logger, learn.create_mbar, learn.lock.locked(), list(learn.dls.loaders)),
        "passing": {"fitting", "lr_finder", "batch_offset", "keyword_hook"} & set(vars(learn)),
    }


def assert_fits_like(learn, fresh):
    """`fresh` is given what a fit goes on from: weights, the optimizer's state and the masks."""
    fresh.model.load_state_dict(learn.model.state_dict())
    fresh.create_opt()
    if learn.opt is not None:
        fresh.opt.load_state_dict(copy.deepcopy(learn.opt.state_dict()))
    if hasattr(learn, "mask_tokens"):
        fresh.mask_tokens.load_state_dict(learn.mask_tokens.state_dict())
    start = weights(learn.model)
    for one in (learn, fresh):
        set_seed(1)
        getattr(one.dls.train, "set_epoch", id)(0)
        one.fit(1)
    assert changed(learn.model, start) and not changed(learn.model, weights(fresh.model))
    assert learn.recorder.values == fresh.recorder.values


def survives(learn, run, strike):
    """Whether `strike` hit the `run`; which must then have left nothing behind."""
    learn.model.zero_grad()
    with learn.added_cbs(strike):
        before, start = surroundings(learn), weights(learn.model)
        try:
            RUNS[run](learn)
        except (KeyboardInterrupt, ZeroDivisionError):  # The traceback is held meanwhile.
            assert surroundings(learn) == before
            assert all(param.grad is None for param in learn.model.parameters())
            assert run == "fit" or not changed(learn.model, start)
            return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("kind", LEARNERS)
def test_a_failure_at_each_event_of_a_fit(kind):
    """One learner meets them all, and each of the others a third."""
    learn, fresh = LEARNERS[kind](), LEARNERS[kind]()
    ways = cycle([(KeyboardInterrupt, 999), (ZeroDivisionError, -99)])
    events = EVENTS if kind == "own model" else EVENTS[list(LEARNERS).index(kind) % 3 :: 3]
    missed = [event for event in events if not survives(learn, "fit", striker(event, *next(ways)))]
    assert set(missed) <= {"after_cancel_batch", *(OURS if kind == "stock" else ())}
    assert survives(learn, "fit", striker("after_backward", KeyboardInterrupt, 999, n_spared=2))
    assert_fits_like(learn, fresh)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["own model", "stock with controls"])
def test_a_failure_in_what_is_no_fit(kind):
    learn, fresh = LEARNERS[kind](), LEARNERS[kind]()
    events = {
        "lr_find": ["before_fit", "after_pred", "after_backward", "after_step"],
        "validate": ["before_fit", "before_epoch", "before_batch", "after_loss", "after_fit"],
        "profile": ["before_batch", "after_backward"],
        "check": ["before_batch", "after_pred"],
    }
    for run in events:
        for event in events[run]:
            assert survives(learn, run, striker(event, KeyboardInterrupt, 999)), (run, event)
    watched = 2 * (1 + (kind != "own model"))  # profile's last step runs under a function mode.
    assert survives(learn, "profile", striker("after_pred", KeyboardInterrupt, 999, watched))
    assert_fits_like(learn, fresh)


def test_what_fastais_callbacks_and_the_users_would_leave():
    learn = stock(CSVLogger, SaveModelCallback)
    cast = torch.autocast("cpu", torch.bfloat16)  # As fastai's MixedPrecision does on a GPU
    learn.add_cb(
        Callback(before_batch=lambda _: cast.__enter__() and torch.set_grad_enabled(False))
    )
    learn.add_cb(ActivationStats(modules=[learn.model.out]))
    for run in ("fit", "lr_find", "validate"):
        assert survives(learn, run, striker("after_pred", KeyboardInterrupt, 999))
    assert learn.csv_logger.file.closed


class Rows(list):
    """Once armed, a worker that reads it presses Ctrl-C for the process that waits."""

    armed = False

    def __getitem__(self, i):
        if self.armed and i == 0 and torch.utils.data.get_worker_info():
            os.kill(os.getppid(), signal.SIGINT)
        return super().__getitem__(i)


@pytest.mark.slow
@pytest.mark.parametrize("persistent", [False, True])
def test_no_worker_outlives_a_failure(persistent):
    rows = Rows(counting_rows(12))
    dls = small_loaders(rows, num_workers=1, persistent_workers=persistent)
    learn = masked_learner(dls, Tiny(), VOCAB, precision="fp32")
    for run in ("fit", "lr_find", "validate"):
        assert survives(learn, run, striker("after_loss", ZeroDivisionError, 0))
    rows.armed = True
    assert survives(learn, "fit", []) and survives(learn, "validate", [])


@pytest.mark.parametrize("factory", [True, False])
def test_a_cell_that_is_run_twice_adds_no_second_copy(factory):
    cell = """
class Count(Callback):
    def __init__(self, step): self.step, self.total = step, 0
    def after_epoch(self): self.total += self.step
def note(cb): seen.append("named")
seen = []
learn.add_cb(Count(1)).add_cb(Count(10)).add_cb(Dashboard()).add_cb(MaskTokensCallback(VOCAB))
learn.add_cbs([ClipCallback(0.5), SaveModelCallback(), Callback(after_epoch=note)])
learn.add_cb(Callback(after_epoch=lambda cb: seen.append("first")))
learn.add_cb(Callback(after_epoch=lambda cb: seen.append("second")))
"""
    make = partial(masked_learner, vocab=VOCAB) if factory else Learner
    learn = make(small_loaders(), Tiny(), loss_func=CrossEntropyLossFlat(), cbs=ClipCallback())
    exec(cell, names := globals() | {"learn": learn})
    kinds = sorted(map(repr, learn.cbs))
    learn.fit(1)
    exec(cell.replace("self.total += self.step", "self.total += 2 * self.step"), names)
    assert sorted(map(repr, learn.cbs)) == kinds and kinds.count("ClipCallback") == 1
    learn.fit(1, reset_opt=True)
    assert names["seen"] == ["named", "first", "second"]
    assert [cb.total for cb in learn._grab_cbs(names["Count"])] == [2, 20]
    assert len(learn._grab_cbs(Dashboard)) == 1


def test_callbacks_that_were_given_different_things_both_stay():
    class Log(Callback):
        def __init__(self, lines):
            self.lines = lines

        def after_fit(self):
            self.lines.append("end")

    learn, logs = masked_learner(small_loaders(), Tiny(), VOCAB), [[], [], [], []]
    for lines in logs[:2]:
        learn.add_cb(Log(lines))
    for lines in logs[2:]:
        learn.add_cb(Callback(after_fit=lambda _, lines=lines: lines.append("end")))
    learn.fit(1)
    assert logs == [["end"]] * 4


@pytest.mark.parametrize("make", [masked_learner, Learner])
def test_callbacks_given_to_a_fit_or_to_a_second_learner(make):
    def learner():
        more = {"vocab": VOCAB} if make is masked_learner else {"cbs": [*cbs, masker]}
        return make(dls, model, loss_func=CrossEntropyLossFlat(), **{"cbs": cbs} | more)

    seen, dls, model, masker = [], small_loaders(), Tiny(), MaskTokensCallback(VOCAB)
    cbs = [Callback(after_fit=lambda cb: seen.append(cb.learn)), history := HistoryCallback()]
    first, second = learner(), learner()
    assert len(second.cbs) == len(first.cbs) and len(cbs) == 2
    first.add_cb(history).fit(1, cbs=cbs)
    own = list(first.cbs)
    first.fit(1, cbs=(passing := HistoryCallback()))
    second.fit(1)
    assert seen == [first, first, second] and list(first.cbs) == own
    assert len(own) == len(second.cbs) and first.historian is history
    assert (len(history.rows), len(passing.rows)) == (6, 3)


def test_a_copy_of_a_stock_learner_recovers_by_itself():
    original = stock(partial(PrecisionCallback, "bf16"))
    original.fit(1)
    learn, start = pickle.loads(pickle.dumps(original)), weights(original.model)
    assert survives(learn, "fit", striker("after_step", KeyboardInterrupt, 0))
    assert changed(learn.model, start) and not changed(original.model, start)
