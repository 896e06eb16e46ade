"""The widgets without a browser. `test_browser.py` has them in one."""

import math
import multiprocessing
import os
import signal
import threading
import warnings
from html import escape

import numpy as np
import pytest
import torch
from helpers import VOCAB, OwnLoss, Probe, Tiny, changed, loaders, own_mask, weights
from test_show import series_loaders

from mltrain.all import (
    CrossEntropyLossFlat,
    Dashboard,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    Spans,
    blank_explorer,
    classifier_learner,
    in_background,
    load_pretrained,
    mask_explorer,
    masked_learner,
    rate_picker,
    set_seed,
)
from mltrain.callbacks.divergence import divergence
from mltrain.widgets.background import BackgroundFit


def learner(**options):
    set_seed(0)
    return masked_learner(loaders(), Tiny(), VOCAB, seed=0, **options)


def test_the_mask_explorer_is_show_masks(trained):
    explorer = mask_explorer(trained)
    explorer.rate.value, explorer.strategy.value = 0.5, "Spans(length=3)"
    expected = trained.show_masks(p=0.5, strategy=Spans(3))
    assert repr(explorer).startswith(f"{expected}\ntrained.mask_tokens.p = 0.5; ")
    assert sorted(bundle := explorer._repr_mimebundle_()) == ["text/html", "text/plain"]
    assert expected._repr_html_() in bundle["text/html"]
    assert "<img" in mask_explorer(masked_learner(series_loaders())).view.value
    assert "mask_fn" in repr(mask_explorer(masked_learner(loaders(), OwnLoss(), mask_fn=own_mask)))


def test_the_mask_explorers_line_runs_in_the_users_namespace_and_changes_the_next_fit():
    class CountTargets(Probe):
        def after_pred(self):
            if self.training:
                shares.append(float((self.yb[0] >= 0).sum() / (self.xb[0] != 0).sum()))

    stock = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    for held, code in [(learner(), "mine"), ({"b": stock}, "mine['b']")]:
        notebook = {"mine": held, "learn": learner(), "explore": mask_explorer}
        explorer, shares = eval(f"explore({code})", notebook), []
        explorer.rate.value, explorer.strategy.value = 0.8, "Spans(length=6)"
        exec(repr(explorer).splitlines()[-1], notebook)
        (changed_one := eval(code, notebook)).fit(1, cbs=CountTargets())
        assert (
            changed_one.mask_tokens.strategy == Spans(6) and notebook["learn"].mask_tokens.p < 0.5
        )
        assert np.mean(shares) == pytest.approx(0.8, abs=0.05)
    assert "No variable holds this learner" in mask_explorer(learner()).view.value


def test_a_typed_number_is_taken_as_meant_or_refused_in_words():
    masks, rates = mask_explorer(learn := learner()), rate_picker(learn, num_it=5)
    shares = {
        "50%": 0.5,
        "7": 0.07,
        "0.25": 0.25,
        "0,4": 0.4,
        " 12.5 % ": 0.125,
        "100": 1,
        "1": 0.01,
    }
    boxes = [(masks.typed_rate, shares, ["150", "0", "-5%", "half", "nan", ""])]
    boxes += [(rates.typed_rate, {"0.002": 2e-3, "1.25e-4": 1.25e-4}, ["5", "0", "fast"])]
    boxes += [(rates.typed_epochs, {"1e2": 100, "1,000": 1000, "7": 7}, ["2.5", "0", "inf"])]
    for typed, good, bad in boxes:
        for text, value in good.items():
            typed.box.value = text
            assert (typed.control.value, typed.refusal.value) == (value, ""), text
        shown = typed.box.value
        for text in bad:
            typed.box.value = text
            assert (typed.control.value, typed.box.value) == (value, shown), text
            assert "was not used. Type a" in typed.refusal.value
    assert "p = 0.01;" in repr(masks) and repr(rates).endswith("fit_one_cycle(7, 1.25e-04)")


def test_the_rate_pickers_line_runs_and_does_what_was_chosen():
    (other_name := learner(lr=1e-9)).fit(1)
    before, picker = weights(other_name.model), rate_picker(other_name, num_it=11)
    learn = other_name
    assert len(learn.plot_loss().lines[0].get_xdata()) == 12
    picker.rate.index, picker.frozen.label, picker.epochs.value = 7, "up to block 1", 1
    assert not changed(learn.model, before)
    exec(repr(picker), {"other_name": learn})
    assert learn.show_groups()["frozen"].tolist() == [True, True, False, False]
    assert learn.history["lr"].max() == pytest.approx(picker.rate.value, rel=0.05)


def test_the_blank_explorer_is_fill_mask(trained):
    explorer = blank_explorer(loaded := load_pretrained(trained.save_pretrained("saved")), k=1)
    assert "Pass a sequence" in repr(explorer)
    explorer.typed.value = "pasta, tea, basil, no such thing"
    for button, hidden in zip(explorer.tokens.children, [False, True, False, False], strict=True):
        button.value = hidden
    best = loaded.fill_mask(["pasta", None, "basil", "no such thing"]).iloc[0]
    assert repr(explorer).split()[-3:] == [
        best.token.split()[-1],
        f"{best.prob:.1%}",
        f"{best.amount:.4g}",
    ]
    assert "count as unknown" in explorer.view.value
    series = blank_explorer(masked_learner(series_loaders()))
    series.typed.value = "1 2, x"
    assert "Type numbers" in repr(series)
    series.choice.value = 1
    assert len(series.tokens.children) == 20 and "expected" in repr(series)


def test_the_blank_explorer_reaches_any_id_and_any_event_and_says_what_it_leaves_out(
    trained, shoppers
):
    explorer = blank_explorer(trained, shoppers, k=1, max_events=5)
    assert explorer.picker.note.value.startswith("The list has ids 1 to 200 of 600.")
    own = shoppers[shoppers["customer_id"] == (id := explorer.data.ids[-2])]
    explorer.picker.typed.box.value = f" {id}"
    explorer.window.typed.box.value = "3"
    assert f"customer_id {id} (599 of 600)" in repr(explorer) and explorer.choice.label == str(id)
    assert f"3 earlier and {len(own) - 8} later ones are left out" in repr(explorer)
    shown = own.sort_values("time", kind="stable")[3:8].reset_index(drop=True)
    assert [x.description.split(" (")[0] for x in explorer.tokens.children] == list(shown["token"])
    row = repr(explorer).splitlines()[-1].split()
    assert row[0] == "5" and shown["token"][2] in " ".join(row)
    explorer.picker.typed.box.value = "nobody"
    assert "no such id" in explorer.picker.typed.refusal.value and "599 of" in repr(explorer)
    for _ in range(2):
        explorer.picker.forth.click()
    assert "(600 of 600)" in repr(explorer) and explorer.window.start.value == 0


def test_stop_ends_the_fit_after_the_whole_update_and_keeps_the_weights():
    class Click(Probe):
        def after_backward(self):
            if self.iter == 6:  # The first batch of the third update
                dashboard.button.click()

    stopped, plain, dashboard = (
        learner(accumulate=3),
        learner(accumulate=3, max_steps=3),
        Dashboard(),
    )
    stopped.fit(5, cbs=[dashboard, Click()]), plain.fit(5)
    assert not changed(stopped.model, weights(plain.model)) and dashboard.status == "Stopped"
    assert dashboard.meter.figures()["valid_loss"] == f"{plain.validate()[0]:.4g}"
    assert dashboard.meter.losses == pytest.approx(plain.history["loss"].tolist())
    stopped.fit(1, cbs=dashboard)
    assert len(stopped.history) == 3 + 4 and dashboard.status == "Finished"


def small_classifier():
    rows = [[f"t{(i + j) % 7}" for j in range(4)] for i in range(40)]
    dls = SequenceDataLoaders.from_tensors(rows, labels=[i % 2 for i in range(40)], bs=4)
    return classifier_learner(dls, config=dict(width=8, n_layers=1), precision="fp32")


@pytest.mark.parametrize("make", [learner, small_classifier])
def test_stop_in_the_frozen_phase_ends_the_whole_fine_tune_and_keeps_the_curve(make):
    class Click(Probe):
        def before_step(self):
            if self.train_iter == 4:
                dashboard.button.click()

    learn, dashboard = make(), Dashboard()
    learn.fine_tune(2, freeze_epochs=1, cbs=[dashboard, Click()])
    assert len(learn.history) == len(learn.recorder.losses) == 5
    assert dashboard.meter.losses == pytest.approx(learn.history["loss"].tolist())
    assert all(x in dashboard.view.value for x in ("<b>Stopped</b>", "<img", "5 of"))
    assert "time left" not in dashboard.view.value + repr(dashboard)
    learn.fine_tune(1, freeze_epochs=1, cbs=dashboard)  # A new call is not stopped: one curve
    assert dashboard.meter.losses == pytest.approx(learn.history["loss"][5:].tolist())
    assert dashboard.status == "Finished" and dashboard.meter.total == 2 * len(learn.dls.train)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ZeroDivisionError])
def test_a_fit_that_is_cut_short_keeps_its_curve_and_shows_no_time_left(kind):
    class Fail(Probe):
        def before_step(self):
            if self.train_iter == 4:
                assert "time left" in repr(dashboard)
                raise kind("<why>")

    with pytest.raises(kind):
        learner(max_steps=10).fit(1, cbs=[dashboard := Dashboard(), Fail()])
    said = "Interrupted" if kind is KeyboardInterrupt else escape("<why>")
    assert said in dashboard.view.value and "<img" in dashboard.view.value
    assert "time left" not in dashboard.view.value + repr(dashboard)


def test_a_fit_that_diverges_says_so_with_or_without_a_dashboard(capsys):
    with pytest.warns(MLTrainWarning, match=r"diverged: the loss rose from 3\.\d+ to .*lr_find"):
        (learn := learner()).fit(1, 30.0, wd=0)
    assert learn.history["loss"].iloc[-1] > 10 * math.log(len(VOCAB))
    (learn := learner(max_steps=4)).model.out.bias.data += torch.nan
    with pytest.warns(MLTrainWarning) as caught:
        learn.fit(1, cbs=(dashboard := Dashboard()))
    assert "every update was skipped" in " ".join(str(x.message) for x in caught)
    assert dashboard.status == "Diverged" and "every update was skipped" in dashboard.view.value
    (learn := learner(max_skips=2)).model.out.bias.data += torch.nan
    with pytest.raises(MLTrainError, match="in a row"):
        learn.fit(1, cbs=dashboard)
    assert dashboard.status == "Diverged" and "lower learning rate" in dashboard.view.value
    stock = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    stock.fit(1, 1e30, cbs=dashboard)
    assert dashboard.status == "Diverged" and "has become NaN" in capsys.readouterr().out
    with warnings.catch_warnings():
        warnings.simplefilter("error", MLTrainWarning)
        learner().fit(1, 3e-2, cbs=dashboard)
    assert dashboard.status == "Finished" and "⚠" not in dashboard.view.value


def test_noisy_negative_and_spiky_losses_are_no_divergence():
    rng = np.random.default_rng(0)
    for n in [1, 2, 3, 5, 8, 12, 40, 300] * 25:
        flat = 1e4 * rng.chisquare(8, n)  # Squared errors in batches of 8, and nothing is learned
        spiky = np.linspace(5, 0.01, n) + 500 * (np.arange(n) % 7 == 6)
        for losses in (flat, spiky, np.linspace(0.1, -9, n), np.zeros(n), rng.exponential(0.2, n)):
            assert divergence(losses, [False] * n, 1.0) is None, losses
    assert divergence([2, 1, math.nan], [False, False, True]) is None  # One bad batch
    assert "validation loss is NaN" in divergence([2, 1], [False] * 2, math.nan)
    assert "from 0.5 to 9" in divergence([4] + [0.5] * 60 + [9] * 20, [False] * 81)


def test_a_dashboard_that_stays_on_a_learner_forgets_a_stop():
    learn = learner(cbs=(dashboard := Dashboard()))
    dashboard.stop()
    learn.fit(1)
    assert len(learn.history) == 12 and dashboard.status == "Finished"


def test_in_a_script_progress_is_a_few_plain_lines(capsys):
    learner().fit(2, cbs=Dashboard())
    lines = capsys.readouterr().out.split("\n")
    assert 4 < len(lines) < 11 and all(line.isprintable() for line in lines)
    assert sum("tokens a second" in line and "time left" in line for line in lines) == 4


def test_a_background_fit_is_the_same_fit_and_keeps_others_off_its_model():
    class Wait(Probe):
        def before_step(self):
            started.set(), go.wait(60)

    started, go, learn, plain = threading.Event(), threading.Event(), learner(), learner()
    plain.fit_one_cycle(2, 1e-2)
    run = in_background(learn.fit_one_cycle, 2, 1e-2, cbs=Wait())
    started.wait(60)
    for use in (
        learn.validate,
        lambda: learn.fit(1),
        lambda: learn.fill_mask([5, None]),
        learn.check,
        learn.freeze,
        lambda: learn.save_pretrained("saved"),
    ):
        with pytest.raises(MLTrainError, match="in the background"):
            use()
    go.set(), run.wait()
    assert not changed(learn.model, weights(plain.model)) and learn.validate() == plain.validate()
    assert not learn._grab_cbs(Dashboard)


def test_an_interrupt_ends_the_wait_and_not_the_background_fit(capsys):
    class Interrupt(Probe):
        def before_step(self):
            if self.train_iter == 2:
                waiting.wait(60)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
                interrupted.wait(60)

    waiting, interrupted, learn = threading.Event(), threading.Event(), learner()
    run = in_background(learn.fit, 1, cbs=Interrupt())
    run.dashboard._hear = lambda: threading.current_thread() is not run._thread and waiting.set()
    with pytest.raises(KeyboardInterrupt):
        run.wait()
    assert run.running and "the fit goes on" in capsys.readouterr().out
    assert repr(run).startswith("BackgroundFit(Training, update 2 of 12")
    with pytest.raises(MLTrainError, match="in the background"):
        learn.validate()
    interrupted.set(), run.wait()
    assert len(learn.history) == 12 and "Finished, update 12 of 12" in repr(run)


def test_a_background_fits_loader_workers_outlive_an_interrupt():
    class InterruptWorkers(Probe):  # Jupyter sends its interrupt to the kernel's children too.
        def before_step(self):
            for worker in set(multiprocessing.active_children()) - others:
                os.kill(worker.pid, signal.SIGINT), hit.add(worker.pid)

    others, hit = set(multiprocessing.active_children()), set()
    learn = masked_learner(loaders(num_workers=1), Tiny(), VOCAB)
    in_background(learn.fit, 1, cbs=InterruptWorkers()).wait()
    assert hit and len(learn.history) == 12


def test_an_error_in_the_background_is_shown_and_raised_by_wait():
    run = in_background(learner().fit, -1)
    with pytest.raises(MLTrainError, match="n_epoch=-1"):
        run.wait()
    assert "n_epoch=-1" in run.dashboard.view.value
    with pytest.raises(MLTrainError, match="without calling it"):
        in_background(None)


def test_a_background_fit_stopped_before_it_begins_says_stopped():
    learn, asked = learner(), threading.Event()
    before = weights(learn.model)
    run = BackgroundFit(learn, lambda: asked.wait() and learn.fit(1))
    run.dashboard.stop()
    asked.set()
    run.wait()
    assert run.dashboard.status == "Stopped" and not changed(learn.model, before)
    (run := in_background(learn.validate)).wait()
    assert run.dashboard.status == "Finished"
