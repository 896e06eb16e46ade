"""`explain`: against brute force through `predict`, and on causes that were planted."""

import math
import warnings
from itertools import combinations, permutations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
    masked_learner,
    next_event_learner,
    tagger_learner,
)
from mltrain.inference import load_predictor
from mltrain.objectives.shapley import shapley_effects

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
SMALL = {"config": {"width": 32, "n_layers": 1}, "seed": 0}


def by_orders(value, n):
    "Shapley values by their definition. `value` takes a sorted tuple of parts."
    effects = np.zeros(n)
    for order in permutations(range(n)):
        values = [value(tuple(sorted(order[:size]))) for size in range(n + 1)]
        effects[list(order)] += np.diff(values) / math.factorial(n)
    return effects


def effects_of(game, n, budget):
    calls = []

    def value(_, kept):
        calls.extend(kept)
        return np.array([game(marks) for marks in kept])

    ends = [game(np.zeros(n, bool))], [game(np.ones(n, bool))]
    found = shapley_effects(value, [n], *ends, budget)[0]
    assert len(calls) <= budget
    return found


def test_few_parts_are_exact():
    values = np.random.default_rng(0).normal(size=32)
    effects, errors = effects_of(lambda marks: values[marks @ 2 ** np.arange(5)], 5, 64)
    assert effects == pytest.approx(by_orders(lambda s: values[sum(2**i for i in s)], 5))
    assert not errors.any()


def test_sampled_effects_are_within_their_errors():
    weights = np.random.default_rng(0).normal(size=13)
    exact, sampled = (effects_of(lambda x: np.tanh(x @ weights), 13, n) for n in (2**13, 512))
    assert sampled[0].sum() == pytest.approx(exact[0].sum())
    assert 0.3 < np.std((sampled[0] - exact[0]) / sampled[1]) < 2


@pytest.mark.parametrize("n", [10, 34, 300, 5000])
def test_copies_pairs_and_opposites_are_found_among_many(n):
    def game(x):
        return float(x[1] or x[n - 2]) + 0.6 * (x[3] and x[5]) - 0.8 * x[7]

    effects, true = effects_of(game, n, 512)[0], np.zeros(n)
    true[[1, n - 2, 3, 5, 7]] = 0.5, 0.5, 0.3, 0.3, -0.8
    assert effects.sum() == pytest.approx(true.sum())
    assert set(np.argsort(-abs(effects))[:5]) == set(np.flatnonzero(true))
    np.testing.assert_allclose(effects, true, atol=0.25 if n > 34 else 0.05)


def test_no_part_is_singled_out_for_coming_first():
    effects = effects_of(lambda x: 1 - 0.5 ** x.sum(), 500, 512)[0]
    np.testing.assert_allclose(effects, 1 / 500, atol=1e-6)


def history(n_ids, length, seed=0):
    rng, n = np.random.default_rng(seed), n_ids * length
    hours = rng.integers(1, 20, (n_ids, length)).cumsum(1).ravel()
    return pd.DataFrame(
        {
            "user": np.arange(n) // length,
            "item": rng.choice(list("abcdefgh"), n),
            "when": pd.Timestamp("2024-01-01") + pd.to_timedelta(hours, "h"),
            "amount": rng.lognormal(2, 0.3, n).round(2),
        }
    )


def planted(cause, n_ids=400, length=14, seed=0):
    "Events with a label `y`, and `cause` marking those that it is due to."
    events, rng = history(n_ids, length, seed), np.random.default_rng(seed + 1)
    yes = np.arange(n_ids) % 2 == 0
    spots = (
        np.sort(rng.random((n_ids, length)).argsort(1)[:, :2]) + np.arange(n_ids)[:, None] * length
    )
    marked = spots[yes, 0]
    if cause == "token":
        events.loc[marked, "item"] = "x"
    elif cause == "amount":
        events.loc[marked, "amount"] *= 8
    elif cause == "order":  # Everyone has both, side by side.
        spots[:, 1] = spots[:, 0] + 1
        events.loc[spots[:, 0], "item"] = np.where(yes, "x", "z")
        events.loc[spots[:, 1], "item"] = np.where(yes, "z", "x")
        marked = spots[yes].ravel()
    return events.assign(y=yes.repeat(length), cause=events.index.isin(marked))


def fitted(learn, epochs=6):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, 1e-2)
    return learn


def classifier(events, epochs=6, **options):
    roles = "user", "item", "when", "amount"
    dls = SequenceDataLoaders.from_events(events, *roles, label_col="y", **options)
    return fitted(classifier_learner(dls, **SMALL), epochs)


@pytest.fixture(scope="module")
def on_token():
    return classifier(planted("token"))


def share_found(learn, events):
    "How often an id's biggest effect is that of a planted cause, and raises the answer."
    top = learn.explain(events[events.y], budget=256).groupby("user").head(1)
    top = top.merge(events, left_on=["user", "time"], right_on=["user", "when"])
    return (top.cause & (top.effect > 0)).mean()


@pytest.mark.slow
@pytest.mark.parametrize("cause", ["token", "amount", "order"])
def test_a_planted_cause_is_found(cause, on_token):
    learn = on_token if cause == "token" else classifier(planted(cause), 10)
    assert share_found(learn, planted(cause, 24, seed=5)) >= 0.9


def test_random_labels_point_nowhere():
    events = planted("token")
    shuffled = np.random.default_rng(0).permutation(400).repeat(14) < 200
    learn, new = classifier(events.assign(y=shuffled), 3), planted("token", 60, seed=5)
    assert share_found(learn, new) < 0.25
    assert learn.explain(new[:140]).effect.abs().max() < 0.2


def test_two_copies_share_what_neither_changes_alone(on_token):
    events = history(1, 14, seed=7)
    events.loc[[3, 9], "item"] = "x"
    assert on_token.predict(events.drop(3)).prob_True.item() > 0.9
    why = on_token.explain(events)
    assert set(why.position[:2]) == {3, 9} and (why.effect[:2] > 0.35).all()
    grouped = on_token.explain(events, by="token").iloc[0]
    assert (grouped.token, grouped.events) == ("x", 2) and grouped.effect > 0.8


def test_one_event_is_compared_with_an_ordinary_one(on_token):
    why = on_token.explain(history(2, 1).assign(item=["x", "a"]))
    assert why.effect[0] > 0.8 and abs(why.effect[1]) < 0.1


def check_brute_force(why, n, answer):
    "`answer` takes the subsets of `n` parts, and gives each one's number by the public path."
    subsets = [s for size in range(1, n + 1) for s in combinations(range(n), size)]
    values = dict(zip(subsets, answer(subsets), strict=True)) | {(): why.baseline.iloc[0]}
    assert why.answer.iloc[0] == pytest.approx(values[subsets[-1]], abs=2e-5)
    np.testing.assert_allclose(why.effect, by_orders(values.get, n), atol=2e-5)
    assert why.effect.abs().max() > 1e-3


def stacked(events, subsets):
    return pd.concat([events.iloc[list(s)].assign(user=i) for i, s in enumerate(subsets)])


def shaken(learn):
    "`learn` with random weights, so that every input counts."
    for weight in learn.model.parameters():
        weight.data += torch.randn(weight.shape, generator=torch.manual_seed(0)) * 0.1
    return learn


@pytest.mark.parametrize(
    ("labels", "options"),
    [
        ("two", {"max_len": 3}),
        ("many", {"basket_every": "1D"}),
        ("multi", {"basket_col": "invoice", "cat_cols": "shop"}),
        ("number", {"static_cols": "town"}),
    ],
)
def test_events_equal_brute_force(labels, options):
    events = history(40, 6)
    events = events.assign(invoice=events.index // 2, shop=events.index % 3, town=events.user % 2)
    kinds = {"two": [False, True], "many": list("pqr"), "multi": [["p"], ["p", "q"], ["r"]]}
    names = kinds.get(labels, np.linspace(0, 5, 40))
    events["y"] = [names[user % len(names)] for user in events.user]
    learn = shaken(classifier(events, 0, until="2024-01-03 12:00", time_features=True, **options))
    own = events[:6]
    until = own.when[5]
    why = learn.explain(own, until=until).sort_values("time")
    label = why.label.iloc[0] if labels in kinds else None
    column = "label" if label is None else f"prob_{label}"
    check_brute_force(why, 5, lambda x: learn.predict(stacked(own, x), until=until)[column])
    assert (
        why[["token", "amount"]].to_numpy().tolist()
        == own[:5][["item", "amount"]].to_numpy().tolist()
    )
    assert learn.explain(own, label=label).answer[0] == pytest.approx(
        learn.predict(own)[column].item(), abs=1e-5
    )


@pytest.mark.parametrize(
    ("what", "column"), [(["any"], "prob_True"), (["count"], "label"), (["sum", "amount"], "mean")]
)
def test_outcomes_equal_brute_force_at_the_end_of_the_events(what, column):
    events = history(40, 12)
    options = {"target": Outcome("12h", *what), "cutoffs": "1D", "basket_every": "1D"}
    dls = SequenceDataLoaders.from_events(events, "user", "item", "when", "amount", **options)
    learn, own = shaken(classifier_learner(dls, **SMALL)), events[:5]
    # `stacked` ends where `own` does, so both are predicted at the same time.
    why = learn.explain(own).sort_values("time")
    check_brute_force(why, 5, lambda x: learn.predict(stacked(own, x))[column])


@pytest.mark.parametrize("past_only", [True, False])
def test_the_label_of_an_event_equals_brute_force(past_only):
    events = history(40, 6).assign(fraud=lambda x: x.amount > 10)
    roles = "user", "item", "when", "amount"
    dls = SequenceDataLoaders.from_events(events, *roles, event_label_col="fraud")
    learn, own = shaken(tagger_learner(dls, past_only=past_only, **SMALL)), events[:5]
    why = learn.explain(events[:12], ids=[1, 0], position=3, until=own.when[4] + pd.Timedelta("1s"))
    assert why.user.unique().tolist() == [1, 0]
    why, others = why[why.user == 0].sort_values("position"), [0, 1, 2, 4][: 4 - past_only]
    assert why.position[~why.explained].tolist() == others
    alone = learn.predict(own[3:4]).prob_True.item()
    assert why.effect[why.explained].item() == pytest.approx(alone - why.baseline.iloc[0], abs=1e-5)

    def answers(subsets):
        rows = stacked(own, [sorted([3, *(others[i] for i in s)]) for s in subsets])
        return learn.predict(rows).prob_True[3]

    check_brute_force(why[~why.explained].assign(baseline=alone), len(others), answers)
    likeliest = learn.predict(events[:30]).prob_True.groupby(events.user).max()
    why = learn.explain(events[:30])
    np.testing.assert_allclose(why.answer[why.explained], likeliest, atol=1e-5)
    assert learn.explain(own, position=0).explained.sum() == 1
    with pytest.raises(MLTrainError, match="no position 9"):
        learn.explain(own, position=9)


@pytest.mark.parametrize("make", [next_event_learner, masked_learner])
@pytest.mark.parametrize("options", [{}, {"basket_every": "1D"}])
def test_recommendations_equal_brute_force(make, options):
    events = history(30, 5)
    dls = SequenceDataLoaders.from_events(events, "user", "item", "when", "amount", **options)
    learn, own = shaken(make(dls, **SMALL)), events[:5]
    why = learn.explain(own, exclude_seen=True).sort_values("time")
    token = why.label.iloc[0]
    assert token == learn.recommend(own, 1, exclude_seen=True).token.item()
    check_brute_force(why, 5, lambda x: learn.recommend(stacked(own, x), among=[token]).prob)
    pd.testing.assert_frame_equal(learn.explain(own, label=token).sort_values("time"), why)


@pytest.mark.slow
def test_a_recommendation_is_traced_to_the_event_that_calls_for_it():
    events = history(150, 12)
    events["item"] = events.item.map(ord)
    events.loc[events.groupby("user").item.shift() == ord("a"), "item"] = 7
    dls = SequenceDataLoaders.from_events(events, "user", "item", max_len=8)
    learn = fitted(next_event_learner(dls, **SMALL), 4)
    new = pd.DataFrame({"user": 5, "item": [98, 99, 100, 101] * 3 + [97]})
    with pytest.warns(MLTrainWarning, match="5 earlier events"):
        top = learn.explain(new).iloc[0]
    assert (top.user, top.position, top.token, top.label) == (5, 12, 97, 7)
    assert top.answer == pytest.approx(learn.recommend(new, 1).prob.item(), abs=1e-5)


def test_lists_and_series_equal_brute_force():
    rng, labels = np.random.default_rng(0), np.arange(40) % 2
    ids = rng.integers(1, 9, (40, 4))
    learn = shaken(
        classifier_learner(SequenceDataLoaders.from_tensors(ids, labels=labels), **SMALL)
    )
    why = learn.explain(ids[:1]).sort_values("position")
    assert why.token.tolist() == ids[0].tolist()
    check_brute_force(why, 4, lambda x: learn.predict([ids[0, list(s)] for s in x]).prob_1)
    values = rng.normal(5, 1, (40, 4, 2))
    dls = SequenceDataLoaders.from_tensors(None, values, labels=labels)
    learn = shaken(classifier_learner(dls, **SMALL))
    usual = learn.tokenizer.unscale(torch.zeros(2)).numpy()

    def flattened(subsets):
        rows = [np.where(np.isin(range(4), s)[:, None], values[0], usual) for s in subsets]
        return learn.predict(np.stack(rows)).prob_1

    check_brute_force(why := learn.explain(values[:1]).sort_values("position"), 4, flattened)
    assert why.baseline.iloc[0] == pytest.approx(flattened([()]).item(), abs=1e-5)


def test_words_equal_brute_force():
    texts = pd.DataFrame(
        {"text": ["a fine film", "a dull $ plot"] * 10, "label": ["up", "down"] * 10}
    )
    learn = shaken(
        classifier_learner(SequenceDataLoaders.from_texts(texts, label_col="label"), **SMALL)
    )
    words = np.array(["a", "dull", "new", "film"])
    why = learn.explain(pd.Series(["", " ".join(words)], ["u", "v"]), label="up").sort_values(
        "start"
    )
    assert why.token.tolist() == words.tolist() and set(why.id) == {"v"}
    check_brute_force(
        why, 4, lambda x: learn.predict([" ".join(words[list(s)]) for s in x]).prob_up
    )
    assert sorted(learn.explain("a a film", by="token").token) == ["a", "film"]


def test_sub_words_go_together_under_a_hugging_face_head(tmp_path):
    hf = pytest.importorskip("transformers")
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "##ing", "is", "fun", "!"]
    hf.BertTokenizer({piece: i for i, piece in enumerate(pieces)}).save_pretrained(tmp_path)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    hf.BertModel(hf.BertConfig(vocab_size=10, initializer_range=0.5, **sizes)).save_pretrained(
        tmp_path
    )
    texts = pd.DataFrame({"text": ["playing is fun", "is play"] * 10, "label": [1, 0] * 10})
    dls = SequenceDataLoaders.from_texts(texts, label_col="label", tokenizer=str(tmp_path))
    learn, words = (
        classifier_learner(dls, str(tmp_path), seed=0),
        np.array(["Playing", "is", "fun", "!"]),
    )
    why = learn.explain("Playing is fun!").sort_values("position")
    assert why.token.tolist() == words.tolist()
    check_brute_force(why, 4, lambda x: learn.predict([" ".join(words[list(s)]) for s in x]).prob_1)


def test_a_saved_model_explains_alike_and_follows_its_calibration(on_token, tmp_path):
    events = planted("token", 4, seed=5)
    on_token.calibrate()
    why = on_token.explain(events)
    answers = why.groupby("user").answer.first()
    np.testing.assert_allclose(answers, on_token.predict(events).prob_True, atol=1e-5)
    sums = why.groupby("user").effect.sum() + why.groupby("user").baseline.first()
    np.testing.assert_allclose(sums, answers)
    folder = on_token.save_pretrained(tmp_path)
    for other in load_predictor(folder), load_pretrained(folder):
        pd.testing.assert_frame_equal(other.explain(events), why)
    alone = on_token.explain(events, ids=2).set_index("position").effect
    np.testing.assert_allclose(
        alone, why[why.user == 2].set_index("position").effect[alone.index], atol=1e-5
    )
    odds = on_token.explain(events, log_odds=True).groupby("user").answer.first()
    np.testing.assert_allclose(1 / (1 + np.exp(-odds)), answers, atol=1e-6)
    on_token.reset_decisions()


def test_a_ranking_that_is_noise_is_said_to_be(on_token):
    events = history(1, 200)
    events.loc[::2, "item"] = "x"
    with pytest.warns(MLTrainWarning, match="within its sampling error"):
        on_token.explain(events, budget=64)
    with warnings.catch_warnings(action="error"):
        assert on_token.explain(events, by="token").token[0] == "x"


def test_limits_and_bad_requests(on_token):
    events = history(3, 4)
    with pytest.warns(MLTrainWarning, match="first 2 of 3 ids"):
        assert on_token.explain(events, max_ids=2).user.unique().tolist() == [0, 1]
    for options, message in [
        ({"ids": [9]}, "no events of the id 9"),
        ({"label": "maybe"}, "is no class"),
        ({"by": "basket"}, "'event', 'token'"),
        ({"budget": 3}, "64 or more"),
        ({"exclude_seen": True}, "recommends"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            on_token.explain(events, **options)


def test_the_picture_says_what_it_leaves_out(on_token):
    events = history(2, 40)
    events.loc[45, "item"] = r"$\frac{ and $ " + "long " * 30
    why = on_token.explain(events, budget=64)
    for ax in (
        on_token.plot_explanation(why, id=1, max_n=39),
        on_token.plot_explanation(events, id=1, max_n=39, budget=64),
    ):
        with warnings.catch_warnings(action="error"):
            ax.figure.canvas.draw()
        assert ax.get_yticklabels()[-1].get_text() == "the other 1 together"
        total = sum(bar.get_width() for bar in ax.patches)
        assert total == pytest.approx(why.effect[why.user == 1].sum(), abs=1e-5)
    plt.close("all")
