"""Calibration and thresholds: against scikit-learn, through a learner, and after saving."""

import copy
import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from scipy.stats import binomtest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss as sk_log_loss
from sklearn.metrics import precision_recall_curve, precision_score, recall_score

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
)
from mltrain.inference import load_predictor
from mltrain.objectives.calibration import (
    calibrated,
    calibration_error,
    fit_calibration,
    log_loss,
    reliability,
    share_interval,
)
from mltrain.objectives.decisions import Decisions, find_threshold, threshold_scores


def drawn(kind, n, seed=0):
    "True logits, and labels drawn from them."
    rng = torch.Generator().manual_seed(seed)
    true = torch.randn(n, 2 if kind == "two" else 4, generator=rng) * 1.5
    if kind == "multi":
        return true, torch.bernoulli(true.sigmoid(), generator=rng)
    return true, torch.multinomial(true.softmax(1), 1, generator=rng)[:, 0]


def test_two_classes_match_a_logistic_regression():
    true, labels = drawn("two", 5000)
    logits = true * 3 + torch.tensor([0, 2.0])
    odds = (logits[:, 1:] - logits[:, :1]).numpy()
    theirs = LogisticRegression(C=1e6).fit(odds, labels).predict_proba(odds)
    ours = fit_calibration(logits, labels)(logits).softmax(1)
    np.testing.assert_allclose(ours, theirs, atol=2e-3)
    assert log_loss(logits, labels) == pytest.approx(
        sk_log_loss(labels, logits.double().softmax(1))
    )


@pytest.mark.parametrize("kind", ["two", "many", "multi"])
@pytest.mark.parametrize("fault", ["too sure", "class weights", "smoothing"])
def test_a_known_distortion_is_undone_on_new_rows(kind, fault):
    def distorted(true):
        if fault == "too sure":
            return true * 4
        if fault == "class weights":
            return true + torch.arange(true.shape[1]) * 1.5
        if kind == "multi":
            return (true.sigmoid() * 0.7 + 0.15).logit()
        return (true.softmax(1) * 0.7 + 0.3 / true.shape[1]).log()

    (true, labels), (new, new_labels) = drawn(kind, 2000), drawn(kind, 20000, seed=1)
    found, scores = calibrated(distorted(true), labels)
    assert log_loss(found(distorted(new)), new_labels) < log_loss(new, new_labels) + 0.012
    # Smoothing is no straight line in the logits, so a little of it is left.
    limit = 0.04 if fault == "smoothing" else 0.03
    assert calibration_error(found(distorted(new)), new_labels) < limit
    assert scores.calibration_error["after"] < scores.calibration_error["before"]


def test_the_score_is_out_of_fold_and_a_calibration_that_does_harm_is_not_kept():
    logits, labels = torch.zeros(100, 25), torch.randint(25, (100,), generator=torch.manual_seed(3))
    assert log_loss(fit_calibration(logits, labels)(logits), labels) < np.log(25) - 0.05
    assert calibrated(logits, labels)[1].log_loss["after"] > np.log(25) - 0.02
    true, labels = drawn("two", 60)
    assert calibrated(fit_calibration(true, labels)(true), labels)[0] is None


def test_random_labels_get_the_base_rate_and_the_order_is_kept():
    logits, labels = drawn("two", 3000)[0] * 5, drawn("two", 3000, seed=1)[1]
    found, scores = calibrated(logits, labels)
    assert scores.log_loss["after"] == pytest.approx(np.log(2), abs=0.003) and found.scale[0] > 0


def test_the_error_and_the_bins_by_hand():
    probs = torch.tensor([0.15] * 10 + [0.95] * 10)
    logits, labels = torch.stack([probs * 0, probs.logit()], 1), torch.tensor([0] * 7 + [1] * 13)
    assert calibration_error(logits, labels) == pytest.approx((0.15 + 0.05) / 2, abs=1e-6)
    assert reliability(logits, labels).share.tolist() == [0.3, 1]
    assert share_interval(3, 10) == pytest.approx(binomtest(3, 10).proportion_ci(method="wilson"))


@pytest.mark.parametrize("wanted", [0.6, 0.8, 0.95])
def test_a_threshold_is_the_best_point_of_the_curve(wanted):
    logits, labels = drawn("two", 1000)
    logits = (logits * 4).round() * 8  # Ties, and probabilities that are 1 in fp32
    precision, recall, _ = precision_recall_curve(labels, logits[:, 1] - logits[:, 0])
    for goal in "precision", "recall":
        found = find_threshold(logits, labels, 1, goal, wanted, "yes")
        flags = Decisions(thresholds=[found]).decide(logits, False)
        reached = precision_score(labels, flags), recall_score(labels, flags)
        told = threshold_scores(logits, labels, [found], ["no", "yes"]).iloc[0]
        assert (told.precision, told.recall) == pytest.approx(reached) and told[goal] >= wanted
        best = recall[precision >= wanted].max() if goal == "precision" else None
        assert told.recall == pytest.approx(best or recall[recall >= wanted].min())


def test_an_unreachable_precision_names_one_that_can_be_had():
    logits, labels = drawn("two", 500)[0], drawn("two", 500, seed=1)[1]
    with pytest.raises(MLTrainError, match="The best is") as error:
        find_threshold(logits, labels, 1, "precision", 0.99, "yes")
    best = float(str(error.value).split("The best is ")[1].split(",")[0])
    find_threshold(logits, labels, 1, "precision", best, "yes")


VALUES = torch.randn(600, 3, generator=torch.Generator().manual_seed(0))
NOISY = VALUES.sum(1) + torch.randn(600, generator=torch.Generator().manual_seed(1)) * 0.7
LABELS = {
    "two": (NOISY > 1.8).tolist(),
    "many": np.select([NOISY > 1.8, NOISY < -0.5], ["high", "low"], "mid").tolist(),
    "multi": torch.stack([NOISY > 1.8, NOISY < 0], 1).long(),
    "number": NOISY,
}
FLAGGED = {"two": None, "many": "high", "multi": 0}


def trained(kind, **options):
    dls = SequenceDataLoaders.from_tensors(None, VALUES, labels=LABELS[kind], valid_pct=0.5, bs=64)
    learn = classifier_learner(dls, config=dict(width=16, n_layers=1), seed=0, **options)
    with learn.no_bar(), learn.no_logging():
        learn.fit(5, 1e-2)
    return learn


@pytest.fixture(scope="module")
def learners():
    return {kind: trained(kind, class_weights="balanced", label_smoothing=0.1) for kind in FLAGGED}


@pytest.fixture
def learn(learners, kind):
    learners[kind].reset_decisions()
    return learners[kind]


def flags_of(learn, kind):
    _, true, guessed = learn.get_preds(with_decoded=True)
    column = 1 if kind == "two" else learn.task.classes.index(FLAGGED[kind])
    return [y[:, column] > 0 if kind == "multi" else y == column for y in (true, guessed)]


@pytest.mark.slow
@pytest.mark.parametrize("kind", FLAGGED)
def test_every_answer_follows_and_is_saved(learn, kind, tmp_path, capsys):
    own = learn.predict(VALUES)
    scores = learn.calibrate()
    assert scores.log_loss["after"] < scores.log_loss["before"]
    assert "out of fold" in capsys.readouterr().out
    probs, true = learn.get_preds()
    shares = true.mean(0) if kind == "multi" else true.bincount() / len(true)
    np.testing.assert_allclose(probs.mean(0), shares, atol=0.02)
    told = learn.set_threshold(recall=0.97, label=FLAGGED[kind]).iloc[0]
    true, flags = flags_of(learn, kind)
    assert (told.precision, told.recall) == (
        precision_score(true, flags),
        recall_score(true, flags),
    )
    table, name = learn.predict(VALUES), True if kind == "two" else FLAGGED[kind]
    chosen = [name in x if kind == "multi" else x == name for x in table.label]
    assert chosen == (table[f"prob_{name}"] >= told.threshold).tolist()
    if kind != "multi":
        assert table.prob.tolist() == [row[f"prob_{row.label}"] for _, row in table.iterrows()]
    shown = learn.show_results(max_n=300).label
    assert shown.tolist() == learn.objective.labels(learn.get_preds(with_decoded=True)[2])
    learn.save_pretrained(tmp_path / "m")
    learn.export(tmp_path / "m.pkl")
    with warnings.catch_warnings(action="ignore"):
        pickled = load_learner(tmp_path / "m.pkl")
    for other in load_pretrained(tmp_path / "m"), load_predictor(tmp_path / "m"), pickled:
        pd.testing.assert_frame_equal(other.predict(VALUES), table, atol=1e-5)
    assert len(learn.plot_calibration().containers) == 2
    learn.reset_decisions()
    pd.testing.assert_frame_equal(learn.predict(VALUES), own)


@pytest.mark.parametrize("kind", FLAGGED)
@pytest.mark.parametrize("goal", [{"precision": 0.75}, {"recall": 0.9}, {"prob": 0.3}])
def test_the_order_of_calls_does_not_matter(learn, kind, goal):
    learn.calibrate()
    learn.set_threshold(**goal, label=FLAGGED[kind])
    first = flags_of(learn, kind)[1]
    learn.reset_decisions()
    learn.set_threshold(**goal, label=FLAGGED[kind])
    learn.calibrate()
    learn.calibrate()
    assert flags_of(learn, kind)[1].equal(first)


def test_new_weights_drop_them_and_lr_find_does_not(tmp_path):
    learn = trained("two")
    learn.path = tmp_path
    learn.save("early")
    for change in (lambda: learn.fit(1)), (lambda: learn.load("early")):
        learn.set_threshold(recall=0.9)
        learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
        assert learn.decisions
        change()
        with pytest.warns(MLTrainWarning, match=r"after set_threshold\(\)"):
            learn.save_pretrained(tmp_path / "m")
        assert not (learn.decisions or load_pretrained(tmp_path / "m").decisions)
    learn.set_threshold(prob=0.01)
    predictor = learn.predictor
    assert not classifier_learner(learn.dls, learn).decisions
    learn.fit(1)
    with pytest.warns(MLTrainWarning, match="dropped"):
        assert (predictor.predict(VALUES).prob >= 0.5).all()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["many"])
def test_onnx_gives_the_same_probabilities_and_labels(learn, kind, tmp_path):
    runtime = pytest.importorskip("onnxruntime")
    learn.calibrate()
    learn.set_threshold(recall=0.97, label="high")
    session = runtime.InferenceSession(learn.export_onnx(tmp_path / "m.onnx"))
    batch = learn.loader().one_batch()
    batch["attention_mask"] = batch["attention_mask"].long()
    logits, decided = session.run(
        None, {x.name: batch[x.name].numpy() for x in session.get_inputs()}
    )
    probs, _, guessed = (x[batch["row"]] for x in learn.get_preds(with_decoded=True))
    np.testing.assert_allclose(torch.tensor(logits).softmax(1), probs, atol=1e-4)
    assert decided.tolist() == guessed.tolist() != probs.argmax(1).tolist()


@pytest.mark.parametrize("kind", ["two"])
def test_a_loaded_model_and_a_damaged_one(learn, kind, tmp_path):
    learn.calibrate()
    loaded = load_pretrained(learn.save_pretrained(tmp_path))
    with pytest.raises(MLTrainError, match="no validation set"):
        loaded.calibrate()
    loaded.set_threshold(prob=0.1)
    table = loaded.predict(VALUES)
    assert table.label.equals(table.prob_True >= 0.1)
    saved = json.loads((loaded.save_pretrained(tmp_path) / "mltrain.json").read_text())
    for damage in {"column": 2}, {"cut": "x"}, {"goal": "f1"}:
        manifest = copy.deepcopy(saved)
        manifest["decisions"]["thresholds"][0] |= damage
        (tmp_path / "mltrain.json").write_text(json.dumps(manifest))
        with pytest.raises(MLTrainError, match=r"mltrain\.json"):
            load_predictor(tmp_path)


@pytest.mark.parametrize("kind", ["many"])
def test_bad_requests_say_what_to_do(learn, kind):
    for options, message in [
        ({}, "one of precision"),
        ({"precision": 0.9, "recall": 0.9}, "one of precision"),
        ({"precision": 90}, "between 0 and 1"),
        ({"recall": 0.9}, "Say which class"),
        ({"recall": 0.9, "label": "hihg"}, "Did you mean 'high'"),
        ({"recall": 0.9, "label": "high", "dl": learn.dls.test_dl(VALUES)}, "no labels"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            learn.set_threshold(**options)
    with pytest.raises(MLTrainError, match="predicts a number"):
        trained("number").calibrate()
