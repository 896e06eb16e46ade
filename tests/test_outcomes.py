"""Outcomes after cut-offs, against labels and histories that plain pandas makes."""

import json
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import roc_auc_score

from mltrain.all import (
    CrossEntropyLossFlat,
    MLTrainError,
    MLTrainWarning,
    MSELossFlat,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    load_predictor,
    load_pretrained,
    masked_learner,
    next_event_learner,
    rmse,
)
from mltrain.data.aggregates import Aggregates
from mltrain.data.batching import RowLoader
from mltrain.data.sequences import Sequences

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
START, DAY = pd.Timestamp("2024-01-01"), pd.Timedelta(days=1)
TINY = dict(config=dict(width=16, n_layers=1, n_heads=2), precision="fp32", seed=0)


def shop(n_ids=60, seed=0, days=100):
    """Each customer buys at a rate and a price of their own."""
    rng = np.random.default_rng(seed)
    rate, price = rng.lognormal(-2.8, 1, n_ids).clip(max=0.5), rng.lognormal(3, 1, n_ids)
    ids = np.repeat(np.arange(n_ids), 1 + rng.poisson(rate * days))
    times = START + pd.to_timedelta(rng.integers(0, days * 24, len(ids)), "h")
    amounts = (price[ids] * rng.lognormal(0, 0.3, len(ids))).round(2)
    tokens = rng.choice(["tea", "jam", "egg", "view"], len(ids))
    return pd.DataFrame({"id": ids, "token": tokens, "time": times, "amount": amounts})


EVENTS = shop()
COLUMNS = "id", "token", "time", "amount"


def loaders(target=None, events=EVENTS, **options):
    options = {"cutoffs": "15D", "keep_types": True, "bs": 64} | options
    return SequenceDataLoaders.from_events(
        events, *COLUMNS, target=target or Outcome("20D"), **options
    )


def rows_of(data, events=EVENTS):
    cutoffs = (events["time"].min() + pd.to_timedelta(data.cutoffs, "D")).round("s")
    found = {
        "id": data.ids,
        "cutoff": cutoffs,
        "length": data.lengths,
        "label": data.labels.numpy(),
    }
    return pd.DataFrame(found).assign(last=data.last_window.numpy())


def quietly(learn, epochs=1, **options):
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(epochs, **options)
    return learn


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        (Outcome("20D"), lambda x: min(len(x), 1)),
        (Outcome(20 * DAY, "count"), len),
        (Outcome("20 days", "sum", "amount"), lambda x: x["amount"].sum()),
        (
            Outcome("20D", "count", where="token != 'view' and amount > 15"),
            lambda x: ((x["token"] != "view") & (x["amount"] > 15)).sum(),
        ),
    ],
)
@pytest.mark.parametrize("from_file", [False, True])
def test_labels_come_from_after_each_cutoff_and_inputs_from_before(target, expected, from_file):
    EVENTS.to_csv("events.csv", index=False)
    dls = loaders(target, "events.csv" if from_file else EVENTS)
    rows = pd.concat([rows_of(dls.train_ds), rows_of(dls.valid_ds)])
    assert not set(dls.train_ds.ids) & set(dls.valid_ds.ids)
    assert rows["cutoff"].max() + 20 * DAY <= EVENTS["time"].max()
    firsts = EVENTS.groupby("id")["time"].min()
    assert len(rows) == sum((firsts < cutoff).sum() for cutoff in rows["cutoff"].unique())
    by_id = dict(list(EVENTS.groupby("id")))
    for row in rows.iloc[::3].itertuples():
        ahead = (own := by_id[row.id])["time"] - row.cutoff
        assert row.length == (ahead < 0 * DAY).sum()
        assert row.label == pytest.approx(expected(own[ahead.between(0 * DAY, 20 * DAY, "left")]))
        assert row.last == pytest.approx(expected(own[ahead.between(-20 * DAY, 0 * DAY, "left")]))


def test_more_cutoffs_store_no_more_events():
    few, many = loaders().train_ds, loaders(cutoffs="1D").train_ds
    assert len(many) > 10 * len(few)
    assert len(many.fields["input_ids"]) == len(few.fields["input_ids"]) == len(EVENTS)


def test_no_training_label_reaches_into_validation():
    dls = loaders(valid_after="2024-03-01")
    train, valid = rows_of(dls.train_ds)["cutoff"], rows_of(dls.valid_ds)["cutoff"]
    assert train.max() + 20 * DAY == valid.min() == pd.Timestamp("2024-03-01")
    later = EVENTS["time"] >= "2024-03-01"
    changed = EVENTS.assign(
        token=EVENTS["token"].mask(later, "new"), amount=EVENTS["amount"] + later
    )
    other = loaders(Outcome("20D"), changed, valid_after="2024-03-01")
    assert other.tokenizer == dls.tokenizer
    for ours, theirs in zip(RowLoader.like(dls.train), RowLoader.like(other.train), strict=True):
        torch.testing.assert_close(ours, theirs)


def test_a_window_that_the_data_does_not_cover_is_never_labelled():
    with pytest.warns(MLTrainWarning, match="Left out 2 cut-offs"):
        dls = loaders(cutoffs=["2023-01-01", "2024-02-01", "2024-03-25"])
    assert dls.cutoffs.train == [pd.Timestamp("2024-02-01")]
    with pytest.warns(MLTrainWarning, match="nothing after that is labelled"):
        assert loaders(until="2025-01-01").cutoffs.train[-1] + 20 * DAY <= EVENTS["time"].max()
    assert loaders(until="2024-03-01").cutoffs.train[-1] == pd.Timestamp("2024-03-01") - 20 * DAY


def test_a_cutoff_inside_a_basket_keeps_its_later_events_out():
    dls = loaders(basket_every="1M", cutoffs=["2024-02-10"], valid_pct=0)
    known = EVENTS[EVENTS["time"] < "2024-02-10"].groupby("id")["amount"].sum()
    for batch in RowLoader.like(dls.train):
        amounts = dls.tokenizer.unscale(batch["values"]).view(batch["values"].shape)
        found = (amounts * batch["attention_mask"]).sum(1)
        np.testing.assert_allclose(found, known[dls.train_ds.ids[batch["row"].numpy()]], 1e-4)


def test_times_may_be_numbers_zoned_or_whole_days_and_a_window_months():
    plain = rows_of(loaders(cutoffs=["2024-02-01"]).train_ds)
    hours = EVENTS.assign(time=(EVENTS["time"] - START) // pd.Timedelta(hours=1))
    zoned = EVENTS.assign(time=EVENTS["time"].dt.tz_localize("Asia/Tokyo"))
    days = EVENTS.assign(time=EVENTS["time"].dt.normalize())
    for events, within, cutoff in [
        (hours, 480, 744),
        (zoned, "20D", "2024-02-01"),
        (days, "20D", "2024-02-01"),
    ]:
        data = loaders(Outcome(within), events, cutoffs=[cutoff]).train_ds
        assert data.labels.tolist() == plain["label"].tolist()
        assert data.lengths.tolist() == plain["length"].tolist()
    months, leap = (loaders(Outcome(x, "count"), cutoffs="2024-02-01") for x in ("1M", "29D"))
    assert months.train_ds.labels.equal(leap.train_ds.labels)
    assert loaders(events=days).cutoffs.train[-1] + 20 * DAY == days["time"].max() + DAY


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Outcome("soon"), "no length of time"),
        (lambda: Outcome("9D", "total"), "no outcome"),
        (lambda: Outcome("9D", "sum"), "pass both"),
        (lambda: loaders(Outcome(20)), "'20D'"),
        (lambda: loaders(Outcome("1Y")), "no cut-off for training"),
        (lambda: loaders(valid_after="2024-04-01"), "no cut-off for validation"),
        (lambda: loaders(cutoffs="1s"), "Space them wider"),
        (lambda: loaders("90D"), "must be an Outcome"),
        (lambda: loaders(valid_last=1), "valid_last cannot"),
        (lambda: loaders(Outcome("9D", "sum", "amont")), "amount"),
        (lambda: loaders(Outcome("9D", where="kind == 1")), "The columns are"),
        (lambda: loaders(Outcome("9D", where="token == 'Tea'")), "No event meets"),
        (lambda: loaders(Outcome("9D", where="amount + 1")), "true or false"),
        (lambda: loaders(events=EVENTS.assign(id=1)), "only one id"),
        (lambda: loaders(events=EVENTS.assign(id=EVENTS["id"] % 2)), "nothing to learn"),
        (lambda: SequenceDataLoaders.from_events(EVENTS, *COLUMNS, cutoffs="1D"), "needs a target"),
        (
            lambda: SequenceDataLoaders.from_events(EVENTS, "id", "token", target=Outcome(1)),
            "time_col",
        ),
    ],
)
def test_what_cannot_be_labelled_is_refused(make, message):
    with pytest.raises(MLTrainError, match=message):
        make()


def test_the_aggregates_are_those_of_pandas_whatever_the_order_in_a_basket():
    dls, cutoff = loaders(cutoffs=["2024-03-01"], basket_every="1W"), pd.Timestamp("2024-03-01")
    aggregates = Aggregates.fit(data := dls.test_dl(EVENTS, until=cutoff).dataset, dls.tokenizer)
    found = pd.DataFrame(aggregates.of(data), data.ids, aggregates.names).sort_index()
    past, spread = EVENTS[EVENTS["time"] < cutoff], dls.tokenizer.scaler.spread[0]
    by_id = past.groupby("id")
    np.testing.assert_allclose(np.exp(found["events"]), by_id.size(), 1e-5)
    np.testing.assert_allclose(
        np.sinh(found["sum of amount"]) * spread, by_id["amount"].sum(), 1e-4
    )
    teas = (past["token"] == "tea").groupby(past["id"]).sum()
    np.testing.assert_allclose(np.expm1(found["count of tea"]), teas, 1e-5)
    mixed = Sequences.shuffled_baskets(data, np.random.default_rng(0))
    assert not mixed.fields["values"].equal(data.fields["values"])
    torch.testing.assert_close(aggregates.of(mixed), aggregates.of(data), equal_nan=True)


@pytest.fixture(scope="module")
def big():
    return shop(400, seed=1, days=120)


@pytest.fixture(scope="module", params=["any", "count", "sum"])
def trained(request, big):
    target = Outcome("20D", request.param, "amount" if request.param == "sum" else None)
    with warnings.catch_warnings(action="ignore", category=MLTrainWarning):
        dls = loaders(target, big, until="2024-04-01", max_len=8, cutoffs="20D", valid_pct=0.2)
        return quietly(classifier_learner(dls, **TINY))


@pytest.mark.slow
def test_each_head_beats_the_last_window_on_the_next_one(trained, big):
    found, what = trained.predict(big, until="2024-04-01").dropna(), trained.dls.target.what

    def totals(start):
        inside = big[big["time"].between(start, start + 20 * DAY, "left")].groupby("id")["amount"]
        return (inside.sum() if what == "sum" else inside.size()).reindex(found.index, fill_value=0)

    truth, last = totals(pd.Timestamp("2024-04-01")), totals(pd.Timestamp("2024-03-12"))
    assert found.index.name == "id"
    if what == "any":
        assert roc_auc_score(truth > 0, found["prob_True"]) > roc_auc_score(truth > 0, last) > 0.6
        return
    assert found["label"].min() >= 0
    assert (found["label"] - truth).abs().mean() < (last - truth).abs().mean()
    assert found.get("mean", found["label"]).mean() == pytest.approx(truth.mean(), 0.3)
    assert found["prob_any"].mean() == pytest.approx((truth > 0).mean(), abs=0.07)


def test_predict_gives_what_validation_scored_and_so_does_the_saved_model(trained, big):
    data, cutoff = trained.dls.valid_ds, trained.dls.cutoffs.valid[-1]
    preds, labels = trained.get_preds()
    latest = data.cutoffs == data.cutoffs.max()
    found = trained.predict(big, until=cutoff)
    column = found["prob_True" if preds.ndim > 1 else "label"][data.ids[latest]].astype(float)
    np.testing.assert_allclose(column, preds.reshape(len(data), -1)[latest, -1], 1e-3, 1e-4)
    if preds.ndim == 1:
        assert trained.validate()[1] == pytest.approx(float((preds - labels).abs().mean()), 1e-4)
    for load in (load_pretrained, load_predictor):
        again = load(trained.save_pretrained("model")).predict(big, until=cutoff)
        pd.testing.assert_frame_equal(again, found, atol=1e-4, rtol=1e-4)
    labelled = trained.dls.test_dl(big[big["id"].isin(data.ids)], with_labels=True, until=cutoff)
    assert labelled.dataset.labels.equal(labels[latest])


def test_an_answer_depends_on_the_time_since_the_last_event_and_on_nothing_later(trained, big):
    known, name = big[big["time"] < "2024-03-01"], -1 if trained.task.classes else 0
    soon, late = (
        trained.predict(known, until=x).iloc[:, name] for x in ("2024-03-01", "2024-04-15")
    )
    assert not np.allclose(soon, late)
    whole = trained.predict(big, until="2024-03-01").iloc[:, name][soon.index]
    np.testing.assert_allclose(whole.astype(float), soon, 1e-4, 1e-5)
    with pytest.raises(MLTrainError, match="table of events with their times"):
        trained.predict([["tea", "jam"]])


def test_with_no_until_it_predicts_where_the_events_end_and_says_so():
    learn = classifier_learner(loaders(), **TINY)
    with pytest.warns(MLTrainWarning, match="Predicting at 2024-04-09"):
        found = learn.predict(EVENTS)
    pd.testing.assert_frame_equal(
        found, learn.predict(EVENTS, until=EVENTS["time"].max() + DAY / 86400), atol=1e-2
    )


@pytest.mark.slow
def test_an_amount_exports_to_onnx_with_its_answers():
    runtime = pytest.importorskip("onnxruntime")
    learn = classifier_learner(loaders(Outcome("20D", "sum", "amount"), max_len=8), **TINY)
    session = runtime.InferenceSession(learn.export_onnx("spend.onnx"))
    batch = learn.dls.test_dl(EVENTS).one_batch()
    batch["attention_mask"] = batch["attention_mask"].long()
    found = session.run(
        ["label", "mean"], {x.name: batch[x.name].numpy() for x in session.get_inputs()}
    )
    expected = learn.predict(EVENTS).iloc[batch["row"].numpy()][["label", "mean"]]
    np.testing.assert_allclose(np.transpose(found), expected, 1e-3, 1e-3)


@pytest.mark.slow
def test_outcomes_that_are_drawn_at_random_stay_at_chance():
    """A new coin is tossed for each id and window, and shows only inside that window."""
    rng, events = np.random.default_rng(0), shop(900, seed=2, days=60)
    coins = pd.DataFrame({"id": np.arange(900).repeat(3), "token": "coin", "amount": 1.0})
    coins["time"] = START + np.tile([10, 30, 50], 900) * DAY
    events = pd.concat([events, coins[rng.random(2700) < 0.5]], ignore_index=True)
    target, cutoffs = Outcome("19D", where="token == 'coin'"), [START + 20 * DAY, START + 40 * DAY]
    dls = loaders(target, events, cutoffs=cutoffs, valid_pct=0.5, max_len=8)
    learn = quietly(classifier_learner(dls, **TINY), 2)
    preds, labels = learn.get_preds()
    assert abs(roc_auc_score(labels, preds[:, 1]) - 0.5) < 0.08
    assert learn.compare_baselines().result != "wins"


def test_the_encoder_learns_an_order_that_the_aggregates_cannot_see():
    rng, rows = np.random.default_rng(0), []
    for number in range(500):
        tokens = list(rng.permutation(["tea", "jam"]))
        rows += [(number, token, START + DAY, 1.0) for token in ["egg", *tokens, "egg"]]
        rows += [(number, "view", START + 4 * DAY, 1.0)] * (tokens[0] == "tea")
    events = pd.DataFrame([*rows, (500, "egg", START + 9 * DAY, 1.0)], columns=COLUMNS)
    dls = loaders(Outcome("5D"), events, cutoffs=[START + 2 * DAY], bs=16, valid_pct=0.2)
    learn = classifier_learner(dls, **TINY)
    assert learn.validate()[0] > 0.6
    assert quietly(learn, 3).validate()[0] < 0.1


def test_an_encoder_that_harms_the_validation_loss_is_left_out(capsys):
    learn = classifier_learner(loaders(valid_pct=0.3), **TINY)
    learn.model.head.out.bias.data += 9
    learn.fit(1, 0.0)
    assert "none of the encoder's output" in capsys.readouterr().out
    before = learn.validate()
    learn.model.head.out.bias.data += 9
    assert learn.validate() == before


@pytest.mark.parametrize("factory", [masked_learner, next_event_learner])
def test_pretraining_on_the_same_loaders_sees_each_earlier_event_once(factory):
    dls = loaders(valid_after="2024-03-01")
    encoder = factory(dls, **TINY)
    assert encoder.dls.train_ds.n_events == (EVENTS["time"] < dls.cutoffs.train[-1]).sum()
    later = EVENTS["time"].between(dls.cutoffs.train[-1], dls.cutoffs.valid[-1], "left")
    assert len(encoder.dls.valid_ds.own_events()) == later.sum()
    encoder.fit(1)
    assert np.isfinite(quietly(classifier_learner(dls, encoder)).validate()).all()


def test_metrics_get_numbers_and_an_own_loss_needs_the_plain_head():
    dls = loaders(Outcome("20D", "sum", "amount"))
    learn = classifier_learner(dls, metrics=rmse, **TINY)
    preds, labels = learn.get_preds()
    assert learn.validate()[1] == pytest.approx(
        float((preds - labels).square().mean().sqrt()), 1e-4
    )
    with pytest.raises(MLTrainError, match="task='regression'"):
        classifier_learner(dls, loss_func=MSELossFlat(), **TINY)
    plain = quietly(classifier_learner(dls, loss_func=MSELossFlat(), task="regression", **TINY))
    assert plain.predict(EVENTS)["label"].min() >= 0
    quietly(classifier_learner(loaders(), loss_func=CrossEntropyLossFlat(), **TINY))


def test_sums_below_zero_are_told_of_and_many_get_the_plain_head():
    sign = np.where(np.random.default_rng(0).random(len(EVENTS)) < 0.5, -1, 1)
    target, refunds = Outcome("20D", "sum", "amount"), np.where(EVENTS.index % 25, 1, -9)
    some, half = (
        loaders(target, EVENTS.assign(amount=EVENTS["amount"] * x)) for x in (refunds, sign)
    )
    with pytest.warns(MLTrainWarning, match="learned as 0"):
        assert classifier_learner(some, **TINY).task.kind == "amount"
    assert classifier_learner(half, **TINY).predict(EVENTS)["label"].min() < 0


def test_labels_of_your_own_can_have_these_heads():
    spend = EVENTS.groupby("id")["amount"].sum().where(lambda x: x > x.median(), 0)
    dls = SequenceDataLoaders.from_events(EVENTS, *COLUMNS, labels=spend)
    with pytest.warns(MLTrainWarning, match="task='amount'"):
        assert classifier_learner(dls, **TINY).predict(EVENTS)["label"].min() == 0
    assert list(classifier_learner(dls, task="amount", **TINY).predict(EVENTS)) == [
        "label",
        "mean",
        "prob_any",
    ]
    with pytest.raises(MLTrainError, match="whole numbers"):
        classifier_learner(dls, task="count", **TINY)


def test_weights_and_checkpoints_without_aggregates_turn_them_off():
    dls = SequenceDataLoaders.from_events(EVENTS, *COLUMNS, labels={i: i % 2 for i in range(60)})
    old = quietly(classifier_learner(dls, aggregates=False, checkpoint_dir="run", **TINY))
    old.save("old")
    resumed = quietly(classifier_learner(dls, checkpoint_dir="run", **TINY))
    for new in (resumed, classifier_learner(dls, **TINY).load("old")):
        for learn in (new, load_pretrained(new.save_pretrained("again"))):
            pd.testing.assert_frame_equal(learn.predict(EVENTS), old.predict(EVENTS))


def test_an_adapter_keeps_the_aggregates():
    dls = loaders()
    encoder = masked_learner(dls, **TINY)
    learn = quietly(classifier_learner(dls, encoder, lora=2))
    saved = learn.save_pretrained("adapter", merge=False)
    for again in (
        load_pretrained(saved, encoder),
        load_pretrained(learn.save_pretrained("merged")),
    ):
        pd.testing.assert_frame_equal(again.predict(EVENTS), learn.predict(EVENTS), atol=1e-4)


def test_a_saved_query_is_never_run():
    folder = classifier_learner(loaders(), **TINY).save_pretrained("model")
    manifest = json.loads((folder / "mltrain.json").read_text())
    manifest["tokenizer"]["outcome"]["where"] = "amount.to_csv('ran.csv')"
    (folder / "mltrain.json").write_text(json.dumps(manifest))
    with pytest.raises(MLTrainError, match="makes no labels"):
        load_pretrained(folder).dls.test_dl(EVENTS, with_labels=True)


@pytest.mark.slow
@pytest.mark.parametrize("zone", ["Europe/Berlin", "America/Havana"])  # Havana skips a midnight.
@pytest.mark.parametrize("options", [{}, {"valid_after": "2024-03-15"}, {"until": "2024-04-05"}])
def test_a_window_has_its_days_when_the_clocks_change(zone, options):
    plain = EVENTS.assign(time=EVENTS["time"].dt.normalize())
    if zone == "America/Havana":
        plain["time"] += pd.Timedelta(hours=12)
    zoned = plain.assign(time=plain["time"].dt.tz_localize(zone))
    ours, theirs = (
        loaders(Outcome("20D", "count"), x, cutoffs="1D", **options) for x in (zoned, plain)
    )
    for part in ("train_ds", "valid_ds"):
        found, expected = getattr(ours, part), getattr(theirs, part)
        assert found.lengths.tolist() == expected.lengths.tolist()
        assert found.labels.equal(expected.labels)
        assert found.last_window.equal(expected.last_window)


@pytest.mark.parametrize(("period", "last"), [("M", "2024-04-01"), ("W", "2024-04-08")])
def test_rows_for_whole_months_or_weeks_are_cut_at_their_starts(period, last):
    events = EVENTS.assign(time=EVENTS["time"].dt.to_period(period).dt.start_time)
    cutoffs = loaders(Outcome(f"1{period}"), events, cutoffs=None).cutoffs.train
    assert cutoffs == sorted(set(events["time"]))[1:]
    assert cutoffs[-1] == pd.Timestamp(last)


def test_a_late_line_of_a_basket_neither_hides_later_baskets_nor_shows_early():
    """A third of the orders get a refund under their own number, a month on."""
    orders = EVENTS.assign(order=EVENTS.index)
    refunds = orders[::3].assign(token="refund", time=lambda x: x["time"] + 30 * DAY)
    events, cutoff = pd.concat([orders, refunds], ignore_index=True), pd.Timestamp("2024-03-01")
    with pytest.warns(MLTrainWarning, match="start anew"):
        dls = loaders(events=events, basket_col="order", cutoffs=[cutoff], valid_pct=0)
    known = events[events["time"] < cutoff].sort_values("id", key=lambda x: x.astype(str))
    data = dls.train_ds
    assert data.lengths.tolist() == known.groupby("id").size()[data.ids].tolist()
    new = dls.test_dl(known, until=cutoff).dataset
    aggregates = Aggregates.fit(data, dls.tokenizer)
    found = aggregates.of(new)[new.ids.get_indexer(data.ids)]
    torch.testing.assert_close(found, aggregates.of(data), equal_nan=True)


@pytest.mark.parametrize("options", [{}, {"basket_col": "time"}])
def test_events_with_no_time_are_in_no_history_and_no_label(options):
    blank = EVENTS.assign(time=EVENTS["time"].mask((EVENTS.index % 7 == 3) | (EVENTS["id"] == 5)))
    with pytest.warns(MLTrainWarning, match="events that have no time"):
        dls = loaders(Outcome("20D", "count"), blank, valid_pct=0, **options)
    expected = loaders(Outcome("20D", "count"), blank.dropna(), valid_pct=0, **options)
    pd.testing.assert_frame_equal(rows_of(dls.train_ds), rows_of(expected.train_ds))
    assert dls.test_dl(blank).dataset.n_events == blank["time"].count()


def test_where_and_col_may_be_lists_in_cells():
    events = EVENTS.assign(kind=np.where(EVENTS.index % 3, "sale", "gift"), net=EVENTS["amount"])
    lists = events.groupby("id").agg(list).reset_index()
    target = Outcome("20D", "sum", "net", where="kind != 'gift'")
    ours, theirs = loaders(target, lists), loaders(target, events)
    assert ours.train_ds.labels.equal(theirs.train_ds.labels)
    found, expected = (ours.test_dl(x, with_labels=True).dataset for x in (lists, events))
    assert found.labels.equal(expected.labels)


def stray(time):
    return EVENTS.assign(time=EVENTS["time"].mask(EVENTS.index == 3, pd.Timestamp(time)))


def with_status():
    return EVENTS.assign(status=pd.Series("left", EVENTS.index)[EVENTS["time"] > "2024-04-01"])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: loaders(Outcome("9D", where="token != 'View' and amount > 9")), "text 'View'"),
        (lambda: loaders(Outcome("9D", where="token not in ['View']")), "Every event meets"),
        (lambda: loaders(events=stray("2024-12-01")), "No id has an event in the windows"),
        (lambda: loaders(events=with_status(), static_cols="status"), "gives the future away"),
    ],
)
def test_labels_that_may_be_wrong_are_told_of(make, message):
    with pytest.warns(MLTrainWarning, match=message):
        make()
    assert not loaders(Outcome("9D", where="token != 'view'")).notes[1:]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Outcome("9D", "sum", ["amount"]), "one column"),
        (lambda: loaders(Outcome("9D", "sum", "time")), "holds times"),
        (lambda: loaders(events=EVENTS.assign(time=pd.NaT)), "No event has a time"),
        (lambda: loaders(events=stray("2099-01-01"), cutoffs=None), "to 2099-01-01"),
        (lambda: loaders(cutoffs="monthly"), "a spacing such as"),
        (lambda: loaders().test_dl(EVENTS, with_labels=True, until="2024-04-05"), "another until"),
        (
            lambda: loaders(
                Outcome("9D", where="tags != 'a'"), EVENTS.assign(tags=[["a"]] * len(EVENTS))
            ),
            "holds lists",
        ),
        (
            lambda: loaders(
                events=EVENTS.assign(late=EVENTS["time"] > "2024-04-01").assign(
                    id=lambda x: x["id"] + 100 * x["late"]
                ),
                valid_col="late",
            ),
            "No validation id",
        ),
    ],
)
def test_odd_tables_and_arguments_get_a_fix(make, message):
    with pytest.raises(MLTrainError, match=message):
        make()


def test_pictures_show_the_events_that_the_encoder_reads():
    learn = classifier_learner(loaders(max_len=4), **TINY)
    own = EVENTS[EVENTS["id"] == EVENTS["id"].mode()[0]].sort_values("time")
    shown = [x.get_text() for x in learn.plot_attention(own).get_xticklabels()]
    assert shown == own["token"].tolist()[-4:]
    learn.plot_attention()
    for src in (EVENTS, learn.dls.valid):
        learn.plot_embeddings(src, method="pca")


def test_going_on_from_a_classifier_keeps_its_aggregates_only_if_they_suit_the_labels():
    big = EVENTS.groupby("id")["amount"].mean() > 20

    def labelled(labels, **options):
        return SequenceDataLoaders.from_events(
            EVENTS, *COLUMNS, labels=labels, keep_types=True, valid_pct=0.3, **options
        )

    first = classifier_learner(labelled(big), **TINY)
    same, opposite = (
        classifier_learner(labelled(x, tokenizer=first.dls.tokenizer), first) for x in (big, ~big)
    )
    pd.testing.assert_frame_equal(same.predict(EVENTS), first.predict(EVENTS))
    assert opposite.validate()[1] > 0.8


def test_check_takes_the_same_history_at_a_later_cut_off_for_no_duplicate():
    quiet = EVENTS[(EVENTS["id"] % 2 == 0) | (EVENTS["time"] < "2024-02-15")]
    dls = loaders(events=quiet, valid_after="2024-03-15")
    assert "overlap" not in [x.kind for x in classifier_learner(dls, **TINY).check().findings]
