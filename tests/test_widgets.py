"""The widgets without a browser. `test_browser.py` has them in one."""

import threading

import pytest
from helpers import VOCAB, OwnLoss, Probe, Tiny, changed, loaders, own_mask, weights
from test_show import series_loaders

from mltrain.all import (
    Dashboard,
    MLTrainError,
    Spans,
    blank_explorer,
    in_background,
    load_pretrained,
    mask_explorer,
    masked_learner,
    rate_picker,
    set_seed,
)
from mltrain.widgets.background import BackgroundFit


def learner(**options):
    set_seed(0)
    return masked_learner(loaders(), Tiny(), VOCAB, seed=0, **options)


def test_the_mask_explorer_is_show_masks(trained, monkeypatch):
    explorer = mask_explorer(trained)
    explorer.rate.value, explorer.strategy.value = 0.5, "Spans(length=3)"
    expected = trained.show_masks(p=0.5, strategy=Spans(3))
    assert repr(explorer) == f"{expected}\nmasked_learner(..., p=0.5, strategy=Spans(length=3))"
    assert len(explorer._repr_mimebundle_()) == 3
    monkeypatch.setenv("MLTRAIN_STATIC", "1")
    assert sorted(bundle := explorer._repr_mimebundle_()) == ["text/html", "text/plain"]
    assert expected._repr_html_() in bundle["text/html"]
    assert "<img" in mask_explorer(masked_learner(series_loaders())).view.value
    assert "mask_fn" in repr(mask_explorer(masked_learner(loaders(), OwnLoss(), mask_fn=own_mask)))


def test_the_rate_pickers_line_runs_and_does_what_was_chosen():
    (learn := learner(lr=1e-9)).fit(1)
    before, picker = weights(learn.model), rate_picker(learn, num_it=11)
    assert len(learn.plot_loss().lines[0].get_xdata()) == 12
    picker.rate.index, picker.frozen.label, picker.epochs.value = 7, "up to block 1", 1
    assert not changed(learn.model, before)
    exec(repr(picker), {"learn": learn})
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
