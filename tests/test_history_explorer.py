"""`history_explorer` runs the model on one id, and must say what the learner says of the whole."""

import numpy as np
import pandas as pd
import pytest

from mltrain.all import (
    MLTrainError,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    history_explorer,
    load_predictor,
    masked_learner,
    next_event_learner,
    tagger_learner,
)

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
SMALL = dict(config=dict(width=8, n_layers=1), precision="fp32", seed=0)
ROLES = "user", "item", "time", "amount"


@pytest.fixture(scope="module")
def orders():
    """Forty users, shuffled, with labels for an index. Each one's events end on another day."""
    rng, user = np.random.default_rng(0), np.arange(40).repeat(6)
    days = pd.to_timedelta(np.tile(np.arange(6) * 9, 40) + user, "D")
    table = pd.DataFrame({"user": user + 100, "time": pd.Timestamp("2024-01-01") + days})
    table["item"] = rng.choice(["tea", "<b>jam</b>", "$5 off $6", "soap", "rice"], 240)
    table = table.assign(amount=rng.integers(1, 50, 240) / 2, kind=rng.choice(list("abc"), 240))
    table = table.assign(fraud=rng.random(240) < 0.2, group=user % 3, shop=user % 2)
    return table.sample(frac=1, random_state=0).rename(index=lambda i: f"row {i}")


def fitted(factory, table, *roles, **options):
    learn = factory(SequenceDataLoaders.from_events(table, *roles or ROLES, **options), **SMALL)
    learn.fit(1, 3e-2)
    return learn


def words(explorer):
    assert "Left out:" not in repr(explorer) and "⚠" not in repr(explorer).replace("⚠ Flagged", "")
    return " ".join(repr(explorer).split())


@pytest.mark.parametrize("factory", [next_event_learner, masked_learner])
def test_recommendations_anomalies_and_their_explanation(orders, factory):
    learn, odd = fitted(factory, orders), orders.copy()
    odd.loc[odd.index[odd["user"] == 131][0], ["item", "amount"]] = "never sold", 1e6
    explorer = history_explorer(learn, odd, k=2, max_events=4)
    explorer.picker.typed.box.value = "131"
    shown, own = words(explorer), odd[odd["user"] == 131].sort_values("time")
    for best in learn.recommend(odd, 2).query("user == 131").itertuples():
        assert f"{best.rank} {best.token} {best.prob:.1%}" in shown
    found, why = learn.anomalies(odd).loc[131], learn.explain(odd, ids=131)
    assert found["flagged"] and f"Flagged: {found['reason']} (score {found['score']:.3g})" in shown
    assert f"{why['position'][0]} {why['token'][0]} {why['effect'][0]:+.1%}" in shown
    assert f"The other 4 together: {why['effect'][2:].sum():+.1%}" in shown
    assert "2 earlier and 0 later ones are left out" in shown
    assert list(explorer.answers.events["item"]) == list(own["item"])
    surprise = learn.score(odd).loc[own.index, "surprise"]
    np.testing.assert_allclose(explorer.answers.events["surprise"], surprise, rtol=1e-4)
    assert "<b>jam" not in explorer.view.value
    explorer.exclude_seen.value = True
    new = learn.recommend(odd, 1, exclude_seen=True).query("user == 131").iloc[0]
    assert f"The probability of {new['token']} is {new['prob']:.1%}" in words(explorer)


def test_only_the_id_shown_reaches_the_model_and_paging_runs_nothing(orders):
    learn, seen = fitted(classifier_learner, orders, label_col="group"), []
    learn.model.register_forward_pre_hook(lambda *args: seen.append(1))
    asked, predict = [], learn.predict
    learn.predict = lambda src, **cut: asked.append(set(src["user"])) or predict(src, **cut)
    explorer = history_explorer(learn, orders, k=2, max_events=2, id=107, until="2024-02-01")
    expected = predict(orders, until="2024-02-01").loc[107].filter(like="prob_").astype(float)
    assert asked == [{107}] and len(explorer.answers.events) == 3
    assert f"{expected.idxmax()[5:]} {expected.max():.1%}" in words(explorer)
    n_calls, explorer.window.start.value = len(seen), 0
    assert len(seen) == n_calls and "0 earlier and 1 later" in words(explorer)


@pytest.mark.parametrize("what", ["any", "count"])
def test_an_outcome_is_predicted_at_the_end_of_the_whole_table_and_not_of_the_id(orders, what):
    options = dict(target=Outcome("7D", what), cutoffs="7D", valid_after="2024-02-26")
    learn = fitted(classifier_learner, orders, **options)
    served = load_predictor(learn.save_pretrained("model"))
    # All of this user's dates would do as month first too.
    orders.assign(time=orders["time"].dt.strftime("%d/%m/%Y"))[
        orders["time"].dt.day.lt(13) | (orders["user"] != 101)
    ].to_csv("orders.csv", index=False)
    explorer = history_explorer(served, "orders.csv", id=101)
    whole = learn.explain("orders.csv", ids=101).iloc[0]
    alone = learn.explain(orders[orders["user"] == 101]).iloc[0]
    form = "{:.1%}" if what == "any" else "{:.4g}"
    assert form.format(whole["answer"]) != form.format(alone["answer"])
    assert f"is {form.format(whole['answer'])}, from a baseline" in words(explorer)


@pytest.mark.parametrize("column", ["fraud", "kind"])
def test_labels_stand_beside_their_events(orders, column):
    learn = fitted(tagger_learner, orders, event_label_col=column)
    explorer = history_explorer(learn, orders, id=120)
    own = orders[orders["user"] == 120].sort_values("time")
    expected, events = learn.predict(orders).loc[own.index], explorer.answers.events
    assert list(events[column]) == list(own[column])
    assert list(events["predicted"]) == list(expected["label"])
    prob = expected["prob_True" if column == "fraud" else "prob"].to_numpy()
    np.testing.assert_allclose(events.iloc[:, -1], prob, atol=1e-5)
    at = prob.argmax() if column == "fraud" else 5
    assert f"at position {at} is {prob[at]:.1%}" in words(explorer)


def test_ids_of_several_columns_windows_and_lists(orders):
    learn = fitted(next_event_learner, orders, "shop", "item", "time", window="7D")
    explorer, whole = history_explorer(learn, orders), learn.anomalies(orders)
    for id in (whole.index[0], whole.index[3]):  # The table cuts the first short.
        explorer.picker.typed.box.value = f"{id[0]},{id[1]}"
        assert f"(score {whole['score'][id]:.3g})" in words(explorer)
    lists = orders.groupby("user")["item"].agg(list).tolist()
    learn = masked_learner(SequenceDataLoaders.from_tensors(lists), **SMALL)
    explorer = history_explorer(learn, lists, id=12)
    best = learn.recommend(lists[12], 1).iloc[0]
    assert list(explorer.answers.events["token"]) == lists[12]
    assert f"1 {best['token']} {best['prob']:.1%}" in words(explorer)


def test_what_cannot_be_answered_is_named_and_the_rest_is_shown(orders):
    learn = next_event_learner(
        SequenceDataLoaders.from_events(orders, *ROLES, valid_pct=0), **SMALL
    )
    shown = repr(history_explorer(learn, orders))
    assert "Left out: anomalies() sets its threshold" in shown and "from a baseline" in shown
    with pytest.raises(MLTrainError, match=r"history_explorer\(learn, events\)"):
        history_explorer(learn)
    with pytest.raises(MLTrainError, match=r"id=1399 is not in the events.*Did you mean '139'"):
        history_explorer(learn, orders, id=1399)
    with pytest.raises(MLTrainError, match="needs a learner on events"):
        history_explorer(orders, learn)
    series = np.sin(np.arange(8)[:, None] / [3, 5] + np.arange(30)[:, None, None])
    learn = masked_learner(SequenceDataLoaders.from_tensors(None, series), **SMALL)
    shown = repr(history_explorer(learn, series, id=3))
    assert "Left out: explain() needs tokens" in shown and f"{series[3, 7, 1]:.4g}" in shown
