"""The intervals and the verdict of `compare`, against scipy, scikit-learn and simulation."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn import metrics

from mltrain.core.errors import MLTrainError
from mltrain.data import comparison
from mltrain.data.comparison import Resamples, compare
from mltrain.data.figures import auc_of, average_precision_of, error_of, f1_of, mean_of


def duel(model, other, ids=None):
    ids = np.arange(len(model.support)) if ids is None else ids
    return compare({"model": {"m": model}, "other": {"m": other}}, ids)


def ends(table):
    return table.loc["model", ["m low", "m high"]].tolist()


@pytest.fixture
def fewer_resamples(monkeypatch):
    monkeypatch.setattr(comparison, "_RESAMPLES", 300)


@pytest.mark.parametrize("n, within", [(300, 1e-12), (20_000, 1e-4)])
def test_a_resample_has_the_figure_that_scikit_learn_gives_it(n, within):
    rng = np.random.default_rng(0)
    truth, ids = rng.random(n) < 0.3, rng.integers(n // 4, size=n)
    scores = np.where(rng.random(n) < 0.2, 0.5, truth + rng.normal(size=n))
    classes, guesses = rng.integers(4, size=(2, n))
    true, guessed = np.eye(4)[classes], np.eye(4)[guesses]
    cases = [
        (auc_of(truth, scores), metrics.roc_auc_score, (truth, scores), {}),
        (average_precision_of(truth, scores), metrics.average_precision_score, (truth, scores), {}),
        (
            f1_of(true * guessed, guessed, true),
            metrics.f1_score,
            (classes, guesses),
            {"average": "macro"},
        ),
        (error_of(abs(truth - scores)), metrics.mean_absolute_error, (truth, scores), {}),
    ]
    draws = Resamples(ids)
    weights = draws.times[:3] @ draws.members
    assert pd.Series(weights[0]).groupby(ids).nunique().max() == 1
    for figure, theirs, args, options in cases:
        assert figure.value == pytest.approx(theirs(*args, **options), abs=1e-12)
        expected = [theirs(*args, sample_weight=x, **options) for x in weights]
        assert figure.value + draws.shifts(figure)[:3] == pytest.approx(expected, abs=within)


@pytest.mark.parametrize("n, within", [(12, 0.15), (200, 0.07), (5000, 0.07)])
def test_the_intervals_of_means_are_near_those_of_the_t_test(n, within):
    a, b = np.random.default_rng(n).normal(10, 1, (2, n)) + np.arange(n) / n * 5
    table = duel(error_of(a), error_of(b))
    paired = [table.attrs["low"], table.attrs["high"]]
    for ours, test in [(ends(table), stats.ttest_1samp(a, 0)), (paired, stats.ttest_rel(a, b))]:
        low, high = test.confidence_interval()
        assert ours == pytest.approx([low, high], abs=within * (high - low))
        assert ours[1] - ours[0] > 0.93 * (high - low)


def test_copies_of_an_ids_targets_add_no_certainty():
    a, b = np.random.default_rng(0).normal(10, 1, (2, 40))
    once = duel(error_of(a), error_of(b))
    copied = duel(error_of(a.repeat(50)), error_of(b.repeat(50)), np.arange(40).repeat(50))
    pd.testing.assert_frame_equal(once, copied)


@pytest.mark.slow
@pytest.mark.parametrize("n_ids", [8, 60])
@pytest.mark.parametrize("measure", ["accuracy", "AUC"])
def test_intervals_cover_the_truth_and_equals_tie(measure, n_ids, fewer_resamples):
    rng, covered, results = np.random.default_rng(0), [], []
    for _ in range(150):
        ids = np.arange(n_ids).repeat(rng.geometric(0.15, n_ids))
        truth = rng.random(len(ids)) < 0.4
        noise = (rng.normal(size=(2, n_ids))[:, ids] + rng.normal(size=(2, len(ids)))) / 2**0.5
        if measure == "AUC":
            table = duel(*(auc_of(truth, truth + x) for x in noise), ids)
        else:
            table = duel(*(mean_of(x < 0.5**0.5) for x in noise), ids)
        low, high = ends(table)
        covered.append(not (low > stats.norm.cdf(0.5**0.5) or high < stats.norm.cdf(0.5**0.5)))
        results.append(table.result)
    assert np.mean(covered) > 0.91 and results.count("ties") / 150 > 0.91
    assert n_ids < 60 or np.mean(covered) < 1


def test_a_real_difference_is_found_whichever_way_is_better():
    rng = np.random.default_rng(0)
    a = rng.uniform(0.2, 0.8, 300)
    b = a + rng.normal(0.03, 0.03, 300)
    assert duel(error_of(a), error_of(b)).result == duel(mean_of(b), mean_of(a)).result == "wins"
    assert duel(error_of(b), error_of(a)).result == duel(mean_of(a), mean_of(b)).result == "loses"
    assert duel(error_of(a), error_of(a)).result == "ties"


def test_tiny_validation_sets_prove_little():
    ten = duel(mean_of([1] * 10), mean_of([1] * 7 + [0] * 3))
    assert ends(ten) == pytest.approx(list(stats.binomtest(10, 10).proportion_ci()))
    assert ten.result == "ties"
    few = duel(mean_of([1] * 900), mean_of([0] * 900), np.arange(900) % 3)
    assert few.result == "ties" and "only 3" in few.verdict and np.isnan(ends(few)).all()
    truth = np.arange(500) < 2
    assert "only 2" in duel(auc_of(truth, truth), auc_of(truth, 0 * truth)).verdict
    with pytest.raises(MLTrainError, match="valid_pct"):
        duel(mean_of([]), mean_of([]))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_model_that_gives_no_numbers_loses(bad):
    table = duel(error_of([0] * 49 + [bad]), error_of([1] * 50))
    assert table.result == "loses" and "not finite" in str(table)


def test_the_table_is_plain_numbers_and_shows_its_verdict():
    right = np.random.default_rng(0).random((3, 200)) < [[0.9], [0.3], [0.6]]
    names = ["model", "a", "<b>"]
    results = {
        k: {"top-1": mean_of(x), "error": error_of(1 - x)}
        for k, x in zip(names, right, strict=True)
    }
    del results["a"]["error"]
    table = compare(results, [f"id {i}" for i in range(200)])
    assert list(table.index) == names and list(table)[:4] == [
        "top-1",
        "error",
        "top-1 low",
        "top-1 high",
    ]
    assert table.idxmax()["top-1"] == "model" and (table.dtypes == "float64").all()
    assert table.loc["model"]["top-1"] == right[0].mean()
    assert table.verdict.startswith("The model wins against the best baseline, <b>: top-1 0.")
    for same in (table, table.round(2), pickle.loads(pickle.dumps(table))):
        assert table.verdict in " ".join(str(same).split()) and same.result == "wins"
        assert "baseline, &lt;b&gt;" in same._repr_html_() and "<b>" not in same._repr_html_()
    assert "wins" not in str(table.drop("model")) + str(table.T)
    pd.testing.assert_frame_equal(table, compare(results, np.arange(200)))
