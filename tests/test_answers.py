"""What the answers hold: each candidate's amount, categories, types, and nothing after `until`."""

import inspect

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.axes import Axes
from torch import nn

import mltrain.all as ml
from mltrain.all import MLTrainError, SequenceDataLoaders, load_predictor, masked_learner
from mltrain.inference import Predictor
from mltrain.learner.factories import LEARNERS
from mltrain.learner.objective import ObjectiveLearner

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
PRICES, CUT = {501: 2.0, 502: 9.0, 503: 100.0}, "2024-01-05"


def orders(n_users=12):
    rng, n = np.random.default_rng(0), np.arange(n_users * 6)
    item = rng.choice(list(PRICES), len(n), p=[0.7, 0.2, 0.1])
    table = pd.DataFrame({"user": 7 + n // 6, "item": item, "aisle": item % 10, "left": n // 6 % 2})
    times = pd.Timestamp("2024-01-01") + pd.to_timedelta(n % 6, "D")
    return table.assign(time=times, paid=table["item"].map(PRICES))


def load(src, **options):
    return SequenceDataLoaders.from_events(src, "user", "item", "time", "paid", **options)


def learner(dls, factory=masked_learner, **options):
    return factory(dls, seed=0, precision="fp32", config={"width": 16, "n_layers": 1}, **options)


class Till(nn.Module):
    """Gives the id that it sees as the amount, less whatever amount it sees."""

    def __init__(self):
        super().__init__()
        self.odds = nn.Parameter(-torch.arange(6.0))

    def forward(self, input_ids, values):
        return self.odds.expand(*input_ids.shape, -1), input_ids - values + 0 * self.odds[0]


def test_each_candidate_is_shown_to_the_model_without_its_amount():
    table = orders().assign(paid=np.linspace(0, 10, 72))
    learn = masked_learner(load(table), Till(), precision="fp32")
    learn.tokenizer.ranges = None  # As in a model from the first release
    (centre,), (spread,) = learn.tokenizer.scaler.centre, learn.tokenizer.scaler.spread
    blanks = table.assign(item=table["item"].mask(table.index % 3 == 1))
    for found in (learn.predict_next(table, k=3), learn.fill_mask(blanks, k=3)):
        ids = learn.tokenizer.encode(found["token"])
        assert set(ids) == {3, 4, 5} and np.allclose(found["paid"], np.sinh(ids) * spread + centre)
    blind = masked_learner(load(table), Till(), precision="fp32", split=(1, 0, 0))
    blind.tokenizer.ranges = None  # It never saw a target's token, so it is not shown one.
    assert np.allclose(blind.predict_next(table, k=3)["paid"], np.sinh(1) * spread + centre)


def test_rare_candidates_get_their_own_price_also_after_saving():
    learn = learner(load(table := orders(40)))
    found = learn.predict_next(table, k=3)
    assert found["paid"].tolist() == found["token"].astype(int).map(PRICES).tolist()
    again = load_predictor(learn.save_pretrained("model")).predict_next(table, k=3)
    pd.testing.assert_frame_equal(again, found)


@pytest.mark.slow
def test_a_candidates_amount_is_better_than_its_median(trained, shoppers):
    held = shoppers[shoppers["customer_id"].isin(trained.dls.valid_ds.ids)]
    third = held.groupby("customer_id").cumcount() == 3
    found = trained.fill_mask(held.assign(token=held["token"].mask(third)), k=10)
    both = held[third].merge(found, on=["customer_id", "token"], suffixes=("", "_guess"))
    medians = both["token"].map(shoppers.drop(held.index).groupby("token")["amount"].median())
    ours, plain = (np.log(x / both["amount"]).abs().mean() for x in (both["amount_guess"], medians))
    assert len(both) > 30 and ours < 0.7 * plain


def test_cat_surprise_is_the_cross_entropy_of_the_other_categories():
    table = orders()[:6]
    learn = learner(load(orders(), cat_cols=["aisle", "left"]))
    batch, expected = learn.dls.test_dl(table).one_batch(), []
    for i in range(6):
        ids, values, cats = (batch[name].clone() for name in ("input_ids", "values", "cats"))
        ids[0, i], values[0, i], cats[0, i] = 1, torch.nan, 1
        logits = learn.model.eval()(ids, values=values, cats=cats)["cats"]
        pairs = zip(logits, batch["cats"][0, i], strict=True)
        expected.append([-x[0, i].log_softmax(0)[true].item() for x, true in pairs])
    scores = learn.score(table)
    assert np.allclose(scores["cat_surprise"], np.sum(expected, 1), atol=1e-5)
    assert np.allclose(scores["surprise"], scores["token_surprise"] + scores["value_surprise"])
    missing = learn.score(table.assign(aisle=table["aisle"].mask(table.index == 2)))
    assert missing["cat_surprise"][2] == pytest.approx(expected[2][1], abs=1e-5)
    assert "cat_surprise" not in learner(load(orders())).score(table)


@pytest.mark.parametrize("method", ["predict_next", "score", "fill_mask", "embed"])
def test_the_logits_in_a_batch_do_not_grow_with_the_ids(method):
    size, largest = 100_000, []
    ids = np.arange(2, 402).reshape(200, 2)
    dls = SequenceDataLoaders.from_tensors(ids, vocab=ml.Vocab(size, 0, 1), bs=2)
    learn = masked_learner(dls, precision="fp32", config={"width": 8, "n_layers": 1})
    learn.model.head.register_forward_hook(lambda *x: largest.append(x[2]["logits"].numel()))
    getattr(learn, method)([[row[0], 1] for row in ids])
    assert max(largest, default=0) <= 100 * size


class Counting(ml.Objective):
    def prepare(self, batch, model):
        return {"input_ids": batch["input_ids"]}, {"ids": batch["input_ids"]}

    def losses(self, pred, ids):
        return pred["logits"].square().flatten()

    def answers(self, model, batch):
        return {"first": model(batch["input_ids"])["logits"][..., 3]}


def comparable(answer):
    if isinstance(answer, Axes):
        drawn = [x.get_offsets() for x in answer.collections] + [
            x.get_array() for x in answer.images
        ]
        drawn += [x.get_bbox().extents for x in answer.patches] + [
            x.get_data() for x in answer.lines
        ]
        return repr([np.round(x, 5).tolist() for x in drawn])
    if hasattr(answer, "one_batch") or hasattr(answer, "data"):
        data = answer.dataset if hasattr(answer, "one_batch") else answer.data
        return repr({name: field.tolist() for name, field in data.fields.items()})
    return answer.to_csv()


def takers(owner):
    """The methods of `owner` that take new data."""
    members = inspect.getmembers(owner, inspect.isfunction)
    ours = [
        (name, f) for name, f in members if f.__module__.startswith("mltrain") and name[0] != "_"
    ]
    return [name for name, f in ours if {"src", "tokens"} & set(inspect.signature(f).parameters)]


def test_every_method_that_takes_events_has_until():
    for_texts = {"TaggerLearner.predict", "QALearner.predict", "Seq2SeqLearner.predict"}
    for owner in (*LEARNERS.values(), ObjectiveLearner, Predictor):
        for name in set(takers(owner)) - {"entities"}:
            has = "until" in inspect.signature(getattr(owner, name)).parameters
            assert has or f"{owner.__name__}.{name}" in for_texts, (owner, name)
    assert {"fill_mask", "plot_surprise", "plot_attention"} < set(takers(ml.MaskedLearner))


def test_until_gives_the_answer_for_the_table_cut_there():
    table = orders().sample(frac=1, random_state=0).rename(index=str)
    table["item"] = table["item"].mask(table["time"] == "2024-01-04")
    past = table[table["time"] < CUT]
    dls = load(orders(), label_col="left", time_features=True)
    masked, classifier = learner(dls), learner(dls, ml.classifier_learner)
    own = ml.objective_learner(load(orders()), Counting(), precision="fp32")
    calls = [getattr(masked, name) for name in takers(type(masked))]
    calls += [getattr(masked.predictor, name) for name in ("fill_mask", "predict_next", "score")]
    calls += [classifier.embed, own.predict, own.predictor.predict, dls.test_dl]
    calls += [lambda src, **cut: ml.blank_explorer(masked, src, **cut)]
    calls += [lambda src, **cut: classifier.predict(src, until=CUT).sort_index()]
    for call in calls:
        options = {"method": "pca"} if call == masked.plot_embeddings else {}
        options |= {"finished": False} if call == masked.anomalies else {}  # As `until` implies
        answers = [(table, {"until": CUT}), (past, {}), (table, {})]
        cut, short, whole = (comparable(call(src, **how | options)) for src, how in answers)
        assert cut == short and (cut != whole or call is calls[-1]), call
    for call in (masked.plot_embeddings, masked.plot_attention):
        with pytest.raises(MLTrainError, match="until needs a table"):
            call(masked.dls.valid, until=CUT)


@pytest.mark.parametrize("form", ["frame", "csv"])
def test_ids_tokens_and_categories_come_back_in_their_own_type(form):
    (table := orders()).to_csv("orders.csv", index=False)
    src = table if form == "frame" else "orders.csv"
    learn = learner(load(src, cat_cols="aisle", keep_types=True))
    for model in (learn, load_predictor(learn.save_pretrained("model"))):
        guesses, scores = model.predict_next(src), model.score(src)
        filled = model.fill_mask([501, None])
        columns = [guesses["user"], guesses["token"], guesses["aisle"], model.embed(src).index]
        columns += [scores["user"], scores["expected_token"], filled["token"], filled["aisle"]]
        assert all(column.dtype == np.int64 for column in columns)
        assert scores["token"].equals(table["item"]) and set(guesses["token"]) == set(PRICES)
    assert set(learner(load(src)).predict_next(src)["token"]) == set(map(str, PRICES))


def test_columns_may_be_numbered_and_ids_may_have_parts():
    table = orders()[["user", "item", "time", "paid", "left"]].set_axis(range(5), axis=1)
    learn = learner(SequenceDataLoaders.from_events(table, 0, 1, 2, 3))
    model = load_predictor(learn.save_pretrained("model"))
    assert list(model.predict_next(table)) == [0, "position", "rank", "token", "prob", 3]
    assert model.score(table)[3].equals(table[3])
    learn = learner(SequenceDataLoaders.from_events(table := orders(), ["left", "user"], "item"))
    assert learn.score(table)[["left", "user"]].equals(table[["left", "user"]])
    assert learn.embed(table).index.names == ["left", "user"]
    one = table[:3].assign(item=[501, None, 502])
    assert list(learn.fill_mask(one)) == ["position", "rank", "token", "prob"]
