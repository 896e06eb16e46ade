import gc
import os
import shutil
import warnings
import weakref
from pathlib import Path

import optuna
import pytest
import torch
import torch.nn.functional as F
import user4
from helpers import VOCAB, Tiny, changed, loaders, shopper_loaders, weights
from hub import review_loaders, saved, tiny, with_emoticons
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mltrain.all import (
    SGD,
    Callback,
    DataLoaders,
    Learner,
    MLTrainError,
    MLTrainWarning,
    choice,
    classifier_learner,
    load_pretrained,
    load_search,
    loguniform,
    masked_learner,
    search,
    uniform,
)
from mltrain.data.text_tokenizer import TextTokenizer
from mltrain.objectives.losses import SHUT, LabelLoss

pytestmark = pytest.mark.filterwarnings("error::mltrain.core.errors.MLTrainWarning")
SAVED = Path(__file__).parent / "saved" / "search-v1"
RATES = {"lr": loguniform(1e-3, 0.5)}


def line(params=None, *cbs):
    """A stock learner for y = 2x + 1, with four batches in an epoch."""
    x = torch.linspace(-1, 1, 16)[:, None]
    rows = TensorDataset(x, 2 * x + 1)
    dls = DataLoaders(DataLoader(rows, 4, shuffle=True), DataLoader(rows, 16))
    return Learner(dls, nn.Linear(1, 1), nn.MSELoss(), opt_func=SGD, cbs=list(cbs))


def quietly(make=line, space=RATES, n_trials=4, **options):
    return search(make, space, n_trials, **dict(fit="fit", verbose=False) | options)


class On(Callback):
    def __init__(self, **events):
        vars(self).update({name: lambda act=act: act(self.learn) for name, act in events.items()})


def raising(error):
    def act(*_):
        raise error

    return act


@pytest.mark.slow
def test_user_4s_search():
    found = search(user4.learner_maker(), user4.SPACE, **user4.OPTIONS)
    trials, best = found.trials, found.best_learner()
    assert set(trials["state"]) == {"complete", "pruned"} and "stopped early" in set(
        trials["reason"]
    )
    assert best.validate()[1] == found.best_value == trials["f1_score"].max() == 1
    assert trials["f1_score"].min() < 0.9 and found.study.best_params == found.best_params
    params, config = found.best_params, best.model.config
    assert config.hidden_dropout_prob == params["hidden_dropout"]
    assert config.attention_probs_dropout_prob == params["attention_dropout"]
    assert best.loss_func.label_smoothing == params["label_smoothing"]
    assert list(trials["updates"]) == list(trials["epoch"] * 6 / trials["accumulate"])
    files = sorted(file.parent.name for file in Path("search").rglob("*.safetensors"))
    assert files == [f"trial-{n}" for n in range(6)]

    # Only the added tokens tell the classes apart, so their rows must have been kept.
    best.save_pretrained("best")
    for learn in (best, load_pretrained("best"), load_search("search").best_learner()):
        assert list(learn.predict(["the film <smile>", "the film <frown>"])["label"]) == [
            "yes",
            "no",
        ]
    before = weights(best.model)
    best.fit(1)
    assert changed(best.model, before)

    curves, *parts = found.plot()
    crosses = [drawn for drawn in curves.lines if drawn.get_marker() == "x"]
    assert len(crosses) == (trials["state"] == "pruned").sum()
    assert [ax.get_xlabel() for ax in parts] == list(user4.SPACE)
    assert sorted(x for drawn in parts[0].lines for x in drawn.get_xdata()) == sorted(trials["lr"])


def test_the_best_is_neither_the_last_trial_nor_its_last_epoch():
    def spoil(learn):
        if learn.epoch == 2:
            learn.opt.set_hyper("lr", 1.3)

    space = {"lr": choice([0.001, 0.3, 0.01])}
    found = quietly(lambda p: line(p, On(before_train=spoil)), space, 3, scheduler=None)
    curve = found.curves.query("trial == 1")["valid_loss"]
    assert (found.best_trial, found.best_params, curve.argmin()) == (1, {"lr": 0.3}, 1)
    model = found.best_learner().model
    x = torch.linspace(-1, 1, 16)[:, None]
    assert F.mse_loss(model(x), 2 * x + 1).item() == pytest.approx(found.best_value)
    assert found.best_value == curve.min() < curve.iloc[-1] / 2


@pytest.mark.parametrize("shared", [False, True])
def test_trials_start_alike_use_their_parameters_and_are_freed(shared):
    dls, model, seen, alive = loaders(bs=32), Tiny(dropout=0.1), [], []
    start, state = weights(model), torch.get_rng_state()

    def note(learn):
        hyper, first = learn.opt.hypers[0], learn.model.out.weight.sum().item()
        seen.append((hyper["lr"], hyper["wd"], first, *learn.xb[0].flatten().tolist()))

    def make(params):
        assert [ref() for ref in alive] == [None] * len(alive)
        spy = On(
            before_batch=lambda learn: learn.training and learn.train_iter == 0 and note(learn)
        )
        spy.order = 60
        learn = masked_learner(
            dls, model if shared else Tiny(dropout=0.1), VOCAB, cbs=spy, precision="fp32"
        )
        alive.append(weakref.ref(learn))
        return learn

    gc.disable()
    try:
        with pytest.warns(MLTrainWarning, match="Later trials repeat"):
            space = {"lr": choice([0.01]), "wd": choice([0.0, 0.5])}
            found = quietly(make, space, 3, n_epoch=1, scheduler=None)
    finally:
        gc.enable()
    assert [row[:2] for row in seen[:2]] == [(0.01, 0), (0.01, 0.5)]
    assert len({row[2:] for row in seen}) == 1 and len(seen) == 3
    assert found.trials["valid_loss"].nunique() == 2  # The third repeats one, to the bit.
    assert not changed(model, start) and torch.equal(state, torch.get_rng_state())
    alive.clear()
    assert found.best_learner().validate()[0] == found.best_value


def test_texts_are_split_once_even_if_each_trial_builds_loaders(monkeypatch):
    calls, split, name = [], TextTokenizer._split, saved()
    monkeypatch.setattr(TextTokenizer, "_split", lambda *a: calls.append(1) or split(*a))

    def make(params):
        dls = review_loaders(with_emoticons(24), added_tokens=user4.ADDED, bs=params["bs"])
        return classifier_learner(dls, name, lora=2, precision="fp32")

    found = quietly(make, {"bs": choice(9, 18)}, 2, n_epoch=1, scheduler=None)
    assert len(calls) == 1 and list(found.trials["updates"]) == [2, 1]
    assert found.best_learner().validate()[0] == found.best_value


def test_one_epoch_is_pruned_as_optuna_itself_would():
    options = dict(n_trials=8, n_epoch=1, eval_every=1, reduction_factor=2)
    whole = quietly(**options, scheduler=None, dir="whole").curves
    found = quietly(**options).trials

    def objective(trial):
        for step, loss in enumerate(whole[whole["trial"] == trial.number]["valid_loss"], 1):
            trial.report(loss, step)
            if trial.should_prune() and step < 4:
                raise optuna.TrialPruned
        return loss

    study = optuna.create_study(pruner=optuna.pruners.SuccessiveHalvingPruner(1, 2))
    study.optimize(objective, 8)
    assert list(found["updates"]) == [trial.last_step for trial in study.trials]
    assert list(found["state"]) == [trial.state.name.lower() for trial in study.trials]
    assert set(found["state"]) == {"complete", "pruned"}


def test_fits_by_name_and_by_function():
    def rates_of(fit, space, **options):
        learners = []

        def make(params):
            learners.append(masked_learner(loaders(bs=24), Tiny(), VOCAB, precision="fp32"))
            return learners[0]

        found = quietly(make, space, 1, n_epoch=1, fit=fit, dir=f"{len(os.listdir())}", **options)
        return list(learners[0].history["lr"]), list(found.curves["epoch"])

    space = {"lr": choice([0.04]), "warmup": 2, "decay": "constant"}
    assert rates_of("fit_warmup", space) == ([0, 0.02, 0.04, 0.04], [1])
    assert rates_of("fine_tune", {"lr": choice([0.04])}, metric="train_loss")[1] == [1, 2]

    def own(learn, n_epoch, params):
        learn.fit_warmup(n_epoch, warmup=params["ramp"], decay="constant")

    assert rates_of(own, {"lr": choice([0.04]), "ramp": 1})[0] == [0, 0.04, 0.04, 0.04]


def test_a_trial_that_diverges_raises_or_runs_out_of_memory_is_recorded():
    errors = {"raise": ZeroDivisionError("<b>"), "full": torch.OutOfMemoryError("CUDA")}

    def make(params):
        kind = params["kind"]
        if kind == "inf":
            return line(params, On(before_fit=lambda learn: learn.opt.set_hyper("lr", 1e9)))
        if kind == "nan":  # mltrain's own learners stop by themselves.
            learn = masked_learner(loaders(), Tiny(), VOCAB, max_skips=2, precision="fp32")
            learn.model.out.bias.data += torch.nan
            return learn
        late = On(after_step=lambda learn: learn.epoch and raising(errors[kind])())
        return line(params, *[late] * (kind in errors))

    found = quietly(
        make, {"kind": choice("raise", "inf", "full", "nan", "fine")}, 5, scheduler=None
    )
    trials = found.trials
    assert list(trials["state"]) == ["failed", "diverged", "failed", "diverged", "complete"]
    starts = ["ZeroDivisionError", "valid_loss was", "Out of memory", "The loss or its", ""]
    assert all(map(str.startswith, trials["reason"], starts))
    assert "in act" in found.traceback(0) and found.best_trial == 4
    assert [path.name for path in Path("search").glob("trial-*")] == ["trial-4"]
    assert [trial.state.name for trial in found.study.trials] == ["FAIL"] * 4 + ["COMPLETE"]
    assert len(found.plot()) == 2
    with pytest.raises(MLTrainError, match="Trial 0 is failed"):
        found.learner(0)


def test_when_the_first_few_fail_alike_the_error_is_shown_and_a_mended_call_starts_anew():
    calls = []
    with pytest.raises(MLTrainError, match=r"first 3 .*KeyError: 'width'") as stop:
        quietly(lambda params: calls.append(1) or params["width"], n_trials=20)
    assert len(calls) == 3 and isinstance(stop.value.__cause__, KeyError)
    assert "failed" not in set(quietly().trials["state"])


def killing(number, calls, act):
    def make(params):
        calls.append(params["lr"])
        return line(params, *[On(after_epoch=act)] * (len(calls) - 1 == number))

    return make


def test_after_ctrl_c_the_same_call_ends_as_an_unbroken_one():
    whole, calls = quietly(n_trials=13, dir="whole").trials, []  # TPE takes over after ten.
    make = killing(6, calls, raising(KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        quietly(make, n_trials=13)
    assert list(load_search("search").trials["state"])[5:] == [whole["state"][5], "waiting"]
    found = quietly(make, n_trials=13).trials
    assert found.drop(columns="seconds").equals(whole.drop(columns="seconds"))
    assert calls == [*whole["lr"][:7], *whole["lr"][6:]]
    assert quietly(make, n_trials=13).trials.equals(found) and len(calls) == 14


def test_a_trial_that_is_killed_runs_again_but_not_for_ever():
    def killed_in(number):
        if not (child := os.fork()):
            try:
                quietly(killing(number, [], lambda learn: os._exit(9)), scheduler=None)
            finally:
                os._exit(0)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 9

    killed_in(2), killed_in(0)  # The third trial, both times
    found = quietly(killing(None, calls := [], None), scheduler=None).trials
    assert list(found["state"]) == ["complete", "complete", "failed", "complete"]
    assert "killed twice" in found["reason"][2] and calls == [found["lr"][3]]
    assert not Path("search/trial-2").exists()


@pytest.mark.parametrize(
    "options, message",
    [
        (dict(metric="valid_los"), "Did you mean 'valid_loss'"),
        (dict(space={}), "Nothing varies"),
        (dict(space={"lr": [0.1, 0.2]}), r"write choice\(\[0.1, 0.2\]\)"),
        (dict(columns=["lr", "acc"]), "no column 'acc'"),
        (dict(mode="maximize"), "'min' or 'max'"),
        (dict(backend="rey"), "Did you mean 'ray'"),
        (dict(fit="finetune"), "Did you mean 'fine_tune'"),
        (dict(n_trials=0), "n_trials=0"),
        (dict(make=line()), "must be a function"),
        (dict(make=lambda params: nn.Linear(1, 1)), "returned Linear"),
        (dict(n_epoch=1), "never prune: .* only once"),
        (dict(grace=3), "never prune: .* 3 times"),
        (dict(scheduler=optuna.pruners.MedianPruner()), "never prune"),
        (dict(space=RATES | {"label_smoothing": uniform(0, 1)}), "changes the loss itself"),
        (dict(parallel=2), "Only backend='ray' uses parallel"),
    ],
)
def test_mistakes_are_reported_before_any_training(options, message):
    untouched = On(before_fit=lambda learn: pytest.fail("A trial began"))
    with pytest.raises((MLTrainError, MLTrainWarning), match=message):
        quietly(**{"make": lambda params: line(params, untouched)} | options)


def test_a_parameter_that_nothing_read_is_reported_once():
    with pytest.warns(MLTrainWarning, match="'learning_rate' in trial 0.* reads 'lr'") as said:
        space = {"learning_rate": uniform(0, 1), "read": uniform(0, 1), "wd": 0.1}
        quietly(lambda params: line(params["read"]), space)
    assert len(said) == 1 and "'read'" not in str(said[0].message)


def test_another_search_in_the_folder_is_refused_or_moved_aside():
    first = quietly(n_trials=2, keep=1)
    assert [path.name for path in Path("search").glob("trial-*")] == [first.best_dir.name]
    for options, name in [
        (dict(n_epoch=2), "n_epoch"),
        (dict(space={"lr": uniform(0, 1)}), "space"),
    ]:
        with pytest.raises(MLTrainError, match=f"differs in its {name}"):
            quietly(**options)
    with pytest.raises(MLTrainError, match="Another search is running"):
        quietly(lambda params: quietly(dir="busy"), n_trials=1, dir="busy")
    with pytest.warns(MLTrainWarning, match="earlier-search-1"):
        quietly(n_epoch=2, n_trials=2, resume=False)
    old = load_search("search/earlier-search-1", line)
    assert old.best_learner().validate()[0] == first.best_value


def test_other_data_or_code_under_the_same_folder_is_pointed_out():
    def other(params):
        learn = line()
        learn.dls.train.dataset.tensors[1].add_(1)
        return learn

    quietly(n_trials=2, scheduler=None)
    with pytest.warns(MLTrainWarning) as said:
        quietly(other, n_trials=3, scheduler=None).learner(0)
    starts = ["The function that makes", "The data has changed", "Trial 0 ran on other data"]
    assert [str(w.message)[: len(s)] for w, s in zip(said, starts, strict=True)] == starts


def test_choices_may_be_objects_and_samplers_optunas():
    space = {
        "loss": choice(F.l1_loss, F.mse_loss),
        "lr": optuna.distributions.FloatDistribution(0.1, 0.2),
    }
    grid = optuna.samplers.GridSampler({"loss": ["l1_loss", "mse_loss"], "lr": [0.1]})

    def make(params):
        learn = line()
        learn.loss_func = params["loss"]
        return learn

    found = quietly(make, space, 9, sampler=grid)
    assert sorted(found.trials["loss"]) == ["l1_loss", "mse_loss"]
    assert found.best_params == {"loss": F.mse_loss, "lr": 0.1}


def test_the_table_in_a_log_a_terminal_and_a_notebook(capsys, monkeypatch):
    space = RATES | {"<b>$x$": choice("<i>", "$a_b$")}
    options = dict(space=space, n_trials=2, verbose=True, columns=["<b>$x$", "train_loss"])

    def make(params):
        return line(params["<b>$x$"])

    quietly(make, **options, dir="log").plot()[0].figure.canvas.draw()
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and lines[0].startswith("trial 0 complete, best: <b>$x$ ")

    monkeypatch.setattr("mltrain.tuning.table.interactive", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1"), monkeypatch.setenv("TERM", "xterm")
    quietly(make, **options, dir="terminal")
    out = capsys.readouterr().out
    assert "running" in out and "\x1b[1A" in out and "train_loss" in out and " lr " not in out

    shown = []
    handle = type("Handle", (), {"update": lambda self, data, raw: shown.append(data["text/html"])})
    monkeypatch.setattr("mltrain.tuning.table.IN_NOTEBOOK", True)
    monkeypatch.setattr("IPython.display.display", lambda *args, **kwargs: handle())
    quietly(make, **options, dir="notebook")
    assert "running" in shown[0] and "running" not in shown[-1]
    assert "&lt;b&gt;$x$" in shown[-1] and "<b>" not in shown[-1] and "mathjax_ignore" in shown[-1]


def test_a_search_of_format_1_opens_and_continues():
    shutil.copytree(SAVED, "search")
    found = load_search("search", line)
    assert found.best_learner().validate()[0] == pytest.approx(found.best_value)
    assert list(found.trials["state"])[-1] == "waiting" and len(found.study.trials) == 4
    with warnings.catch_warnings(action="ignore"):
        more = quietly(n_trials=5).trials
    assert more[:3].equals(found.trials[:3]) and "waiting" not in set(more["state"])

    file = Path("search/search.json")
    for text, message in [('{"format_version": 2}', "Upgrade"), (file.read_text()[:99], "damaged")]:
        file.write_text(text)
        with pytest.raises(MLTrainError, match=message):
            load_search("search")


def test_the_trainer_searches_with_optunas_trial_and_keeps_the_best_model():
    trainer = user4.trainer()

    def hp_space(trial):
        return {
            "learning_rate": trial.suggest_float("learning_rate", 1e-5, 3e-2, log=True),
            "gradient_accumulation_steps": trial.suggest_categorical(
                "gradient_accumulation_steps", [1, 2]
            ),
            "dropout": trial.suggest_float("dropout", 0, 0.2),
        }

    best = trainer.hyperparameter_search(hp_space, n_trials=4, direction="maximize")
    trials = best.run_summary.trials
    assert best.objective == trainer.evaluate()["eval_f1"] == trials["eval_f1"].max()
    assert trainer.model.config.hidden_dropout_prob == best.hyperparameters["dropout"]
    assert list(trials["updates"]) == list(
        trials["epoch"] * 6 / trials["gradient_accumulation_steps"]
    )
    assert "pruned" in set(trials["state"]) and trainer.args.learning_rate == 5e-5
    assert len(list(Path("out").rglob("*.safetensors"))) == 4

    # The usual next step trains the same model again.
    again = user4.trainer(**{k: v for k, v in best.hyperparameters.items() if k != "dropout"})
    again.model_init = lambda init=again.model_init: init(best.hyperparameters)
    again.train()
    assert not changed(again.model, weights(trainer.model))


def test_the_trainer_without_evaluations_and_with_draws_in_model_init():
    trainer = user4.trainer(eval_strategy="no", load_best_model_at_end=False, max_steps=2)
    trainer.callbacks, init = [], trainer.model_init
    trainer.model_init = lambda trial: init(trial and {"dropout": trial.suggest_float("p", 0, 0.5)})
    space, objective = {"learning_rate": loguniform(1e-4, 1e-2)}, lambda found: found["eval_loss"]
    best = trainer.hyperparameter_search(space, objective, n_trials=2)
    assert (
        best.objective
        == trainer.evaluate()["eval_loss"]
        == best.run_summary.trials["objective"].min()
    )
    assert trainer.model.config.hidden_dropout_prob == best.hyperparameters["p"]
    for options, message in [
        (
            dict(compute_objective=lambda found: found["f1"]),
            "reads 'f1', .*'eval_f1'",
        ),
        (dict(search_alg="x"), "does not support 'search_alg'"),
        ({}, "direction='maximize'"),
    ]:
        with pytest.raises((MLTrainError, MLTrainWarning), match=message):
            trainer.hyperparameter_search(space, dir="other", **options)


@pytest.mark.parametrize("architecture", ["Roberta", "DistilBert", "ModernBert"])
def test_dropouts_reach_the_layers_of_any_architecture(architecture):
    model, rates = tiny(architecture), dict(hidden_dropout=0.25, attention_dropout=0.35)
    name, before = saved("base", model), model.config.to_dict()
    for learn in (
        classifier_learner(review_loaders(), model, pool="mean", **rates),
        masked_learner(review_loaders(label_col=None), name, **rates),
    ):
        parts = list(learn.model.modules())
        found = {getattr(part, "p", None) or vars(part).get("attention_dropout") for part in parts}
        assert {0.25, 0.35} <= found
    assert model.config.to_dict() == before
    with pytest.raises(MLTrainError, match="no setting 'atention_dropout'"):
        classifier_learner(review_loaders(), model, config={"atention_dropout": 0.1})
    with pytest.raises(MLTrainError, match="in memory"):
        masked_learner(review_loaders(label_col=None), model, **rates)


def test_a_saved_built_in_encoder_takes_a_new_dropout_and_label_smoothing(shoppers):
    dls = shopper_loaders(shoppers[:300], valid_pct=0)
    (old := masked_learner(dls)).save_pretrained("encoder")
    learn = masked_learner(dls, "encoder", hidden_dropout=0.3, label_smoothing=0.2)
    assert learn.model.blocks[0].dropout.p == 0.3 and not changed(learn.model, weights(old.model))
    logits, labels = torch.randn(2, 3, 5), torch.tensor([[1, -100, 2], [0, 4, -100]])
    expected = F.cross_entropy(logits.mT, labels, label_smoothing=0.2)
    assert learn.loss_func({"logits": logits}, labels) == pytest.approx(expected.item())
    with pytest.raises(MLTrainError, match="width cannot change"):
        masked_learner(dls, "encoder", config={"width": 8})


def test_smoothing_an_answers_position_gives_none_to_padding():
    logits, labels = torch.randn(1, 2, 4), torch.tensor([[1, 3]])
    padded = F.pad(logits, (0, 3), value=SHUT)
    expected = F.cross_entropy(logits[0], labels[0], label_smoothing=0.1)
    assert LabelLoss("class", 0.1, padded=True)(padded, labels) == pytest.approx(expected.item())
