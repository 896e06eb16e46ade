"""Warm-up, step limits, evaluating during an epoch, early stopping, and logs."""

import json
import math

import pandas as pd
import pytest
import torch
import transformers
from fastai.callback.tensorboard import TensorBoardCallback
from helpers import VOCAB, Probe, Spy, Tiny, changed, loaders, shopper_loaders, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from mltrain.all import (
    CrossEntropyLossFlat,
    CSVLogger,
    DataLoaders,
    EvaluateCallback,
    HistoryCallback,
    Learner,
    MaskTokensCallback,
    MaxStepsCallback,
    Metric,
    MLTrainError,
    MLTrainWarning,
    SaveModelCallback,
    StopEarlyCallback,
    WarmupCallback,
    masked_learner,
    set_seed,
)


def transformers_rates(decay, n_warm, total, lr):
    opt = torch.optim.SGD([torch.zeros(1)], lr)
    name = "constant_with_warmup" if decay == "constant" else decay
    schedule, rates = transformers.get_scheduler(name, opt, n_warm, total), []
    for _ in range(total):
        rates += schedule.get_last_lr()
        opt.step(), schedule.step()
    return rates


@pytest.mark.slow
@pytest.mark.parametrize("decay", ["linear", "cosine", "constant"])
@pytest.mark.parametrize(("warmup", "n_warm"), [(0, 0), (0.25, 3), (4, 4), (20, 20)])
def test_fit_warmup_equals_transformers_step_for_step(decay, warmup, n_warm):
    learn = masked_learner(loaders(), Tiny(), VOCAB, accumulate=5)
    learn.fit_warmup(3, 0.01, decay, warmup)
    assert learn.history["lr"].tolist() == pytest.approx(
        transformers_rates(decay, n_warm, 9, 0.01), 1e-12
    )


@pytest.mark.parametrize(("n_epoch", "max_steps"), [(100, 5), (1, 30), (1, 24)])
def test_max_steps_sets_the_length_and_the_schedule(n_epoch, max_steps):
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    learn.fit_warmup(n_epoch, 0.01, warmup=2, max_steps=max_steps)
    assert learn.history["lr"].tolist() == pytest.approx(
        transformers_rates("linear", 2, max_steps, 0.01)
    )
    assert len(learn.recorder.values) == math.ceil(max_steps / 12)
    learn.fit(1)
    assert len(learn.recorder.lrs) == 12


def test_warmup_on_a_stock_learner_with_a_rate_for_each_group():
    rates = []
    watch = Probe(before_step=lambda cb: rates.append([h["lr"] for h in cb.opt.hypers]))
    splitter = lambda model: [[*model.tokens.parameters()], [*model.out.parameters()]]  # noqa: E731
    cbs = [MaskTokensCallback(VOCAB), MaxStepsCallback(7), watch]
    learn = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), splitter=splitter, cbs=cbs)
    learn.fit(1, slice(1e-4, 1e-2), cbs=WarmupCallback("cosine", 2))
    for found, peak in zip(zip(*rates, strict=True), (1e-4, 1e-2), strict=True):
        assert found == pytest.approx(transformers_rates("cosine", 2, 7, peak))


@pytest.mark.parametrize("factory", [False, True])
def test_evaluating_in_mid_epoch_gives_validates_numbers_and_changes_no_bit(factory, capsys):
    def fit(*cbs):
        set_seed(0)
        if factory:
            learn = masked_learner(loaders(), Tiny(dropout=0.2), VOCAB)
        else:
            own = [MaskTokensCallback(VOCAB), HistoryCallback()]
            learn = Learner(loaders(), Tiny(dropout=0.2), CrossEntropyLossFlat(), cbs=own)
        learn.fit(2, cbs=list(cbs))
        return learn

    learn = fit(EvaluateCallback(5))
    assert "step 15" in capsys.readouterr().out
    found = learn.history.set_index("update")["valid_loss"].dropna()
    assert found.index.tolist() == [5, 10, 12, 15, 20, 24] and len(learn.recorder.values) == 2
    assert found[15] == fit(MaxStepsCallback(15)).validate()[0]
    assert not changed(learn.model, weights(fit().model))


class Scripted(Metric):
    """Gives the next of `scores` at each validation, and keeps the weights that it saw."""

    name = "score"

    def __init__(self, scores):
        self.scores, self.seen = scores, []

    def accumulate(self, learn):
        if learn.iter == 0:
            self.seen.append(weights(learn.model))

    @property
    def value(self):
        return self.scores[len(self.seen) - 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scores", "options", "n_updates", "best"),
    [
        ([1, 3, 2, 3, 9], dict(patience=2), 48, 1),
        ([1, 3, 2, 2, 2], dict(patience=9), 60, 1),
        ([math.nan, 1, 0, 0, 9], dict(patience=2), 48, 1),
        ([1, 3, 2, 2], dict(patience=1, eval_every=3), 9, 1),
    ],
)
def test_early_stopping_ends_with_the_best_weights(scores, options, n_updates, best):
    metric = Scripted(scores)
    learn = masked_learner(loaders(), Tiny(), VOCAB, metrics=metric, monitor="score", **options)
    learn.fit(5)
    assert len(learn.history) == n_updates and not changed(learn.model, metric.seen[best])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(patience=2, monitor="masked_acuracy"), "Did you mean 'masked_accuracy'"),
        (dict(max_steps=0), "max_steps=0"),
        (dict(checkpointing="folder"), "checkpoint_dir"),
        (dict(checkpoint_every=5), "checkpoint_dir"),
        (dict(log_file="/dev/null/log.jsonl"), "another log_file"),
        (dict(clip=-1), "above 0"),
    ],
)
def test_wrong_settings_stop_before_the_first_step(options, message):
    spy = Spy()
    with pytest.raises(MLTrainError, match=message):
        masked_learner(loaders(), Tiny(), VOCAB, cbs=spy, **options).fit(1)
    assert not spy.seen


def test_watching_needs_a_validation_set():
    learn = masked_learner(DataLoaders(loaders().train), Tiny(), VOCAB)
    for cb in (EvaluateCallback(2), StopEarlyCallback()):
        with pytest.raises(MLTrainError, match="needs a validation set"):
            learn.fit(1, cbs=cb)


def test_the_history_spans_fits_and_equals_its_file(shoppers, monkeypatch):
    dls, spy, norms = shopper_loaders(shoppers[:3000], bs=16), Spy(), []
    measure = Probe(
        before_step=lambda cb: norms.append(
            math.hypot(*(p.grad.norm() for p in cb.model.parameters()))
        )
    )
    learn = masked_learner(
        dls, accumulate=2, clip=0.01, log_file="logs/run.jsonl", cbs=[spy, measure]
    )
    learn.fit_one_cycle(2)
    learn.lr_find(num_it=5, end_lr=1e-4, show_plot=False)
    del norms[-5:]
    clock = iter(range(10**6))
    monkeypatch.setattr("time.perf_counter", lambda: next(clock))  # An update takes one second.
    learn.fit(1)
    history = learn.history
    assert history["update"].tolist() == list(range(1, len(norms) + 1)) and set(history["fit"]) == {
        0,
        1,
    }
    assert history["grad_norm"].tolist() == pytest.approx(norms, 1e-4)
    assert history.query("fit == 1")["tokens_per_second"].sum() == dls.train_ds.n_events
    assert (history["token_loss"] + history["value_loss"]).tolist() == pytest.approx(
        history["loss"]
    )
    with open("logs/run.jsonl") as lines:
        pd.testing.assert_frame_equal(
            pd.DataFrame(map(json.loads, lines)).drop(columns="run"), history
        )
    assert history["valid_token_loss"].count() == 3


def test_fastais_loggers_and_save_model_keep_working(tmp_path):
    cbs = [CSVLogger(), SaveModelCallback(), TensorBoardCallback(tmp_path / "board")]
    learn = masked_learner(loaders(), Tiny(), VOCAB, accumulate=4, eval_every=2, cbs=cbs)
    learn.validate()
    with pytest.warns(MLTrainWarning, match="TensorBoard gets the numbers"):
        learn.fit_one_cycle(2)
    table, history = learn.csv_logger.read_log(), learn.history
    assert table["epoch"].tolist() == ["step 2", "0", "step 4", "1"]
    assert table["valid_loss"].tolist() == pytest.approx(history["valid_loss"].dropna().tolist())
    assert learn.validate()[0] == pytest.approx(min(row[1] for row in learn.recorder.values))
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    assert {event.step for event in board.Scalars("train_loss")} == {1, 2, 3, 4, 5, 6}
    assert [event.step for event in board.Scalars("valid_loss")] == [3, 6]
    assert learn.plot_loss().lines[1].get_xdata().tolist() == [2, 3, 4, 6]
