"""The next-event objective with the built-in encoder, and recommendations."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from helpers import Probe
from sklearn.metrics import ndcg_score
from torch.testing import assert_close

from mltrain.all import (
    HitRateAtK,
    MLTrainError,
    MRRAtK,
    NDCGAtK,
    RecallAtK,
    SequenceDataLoaders,
    accuracy,
    choice,
    classifier_learner,
    load_pretrained,
    masked_learner,
    next_event_learner,
    search,
)
from mltrain.inference import load_predictor
from mltrain.models.next_head import NextHead
from mltrain.objectives.base import Step

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SMALL = dict(config={"width": 32, "n_layers": 1, "dropout": 0.0}, seed=0)
COLUMNS = "user", "item", "time", "amount"


def rounds(n_users=60, n_events=12, n_items=40):
    """Each user walks round the items. An even one costs 2, and is followed by an hour's wait."""
    rng = np.random.default_rng(0)
    items = (rng.integers(n_items, size=(n_users, 1)) + np.arange(n_events)) % n_items
    hours = np.where(items % 2, 24, 1)
    table = {"user": np.arange(n_users).repeat(n_events), "item": 100 + items.ravel()}
    table["time"] = pd.Timestamp("2025-01-01") + pd.to_timedelta(
        (hours.cumsum(1) - hours).ravel(), "h"
    )
    table["amount"] = np.where(items % 2, 50.0, 2.0).ravel()
    return pd.DataFrame(table).assign(shop=lambda x: np.where(x["item"] % 3, "web", "town"))


def baskets(n_users=40, n_days=6, n_items=60):
    """Each day a user buys three of their own five favourites."""
    rng = np.random.default_rng(0)
    liked = [rng.choice(n_items, 5, replace=False) for _ in range(n_users)]
    rows = [
        (user, item, pd.Timestamp("2025-01-01") + pd.Timedelta(days=day, minutes=i), 1.0 + item)
        for user in range(n_users)
        for day in range(n_days)
        for i, item in enumerate(rng.choice(liked[user], 3, replace=False))
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def fitted(learn, n_epoch=3, lr=1e-2):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(n_epoch, lr)
    return learn


def scrambled(learn):
    """With no weight at zero, so that every path through the model counts."""
    torch.manual_seed(0)
    for param in learn.model.parameters():
        param.data.add_(0.1 * torch.randn_like(param))
    return learn


@pytest.fixture(scope="module")
def walker():
    dls = SequenceDataLoaders.from_events(rounds(), *COLUMNS, cat_cols="shop", valid_last=2)
    return fitted(next_event_learner(dls, **SMALL), 8)


@pytest.mark.slow
def test_it_learns_the_token_its_amount_its_category_and_the_wait(walker):
    table = rounds()
    last = table.groupby("user").tail(1).reset_index(drop=True)
    found = walker.predict_next(table.drop(table.groupby("user").tail(1).index), k=40)
    best = found.query("rank == 1").reset_index(drop=True)
    assert best["token"].tolist() == last["item"].astype(str).tolist()
    assert best["shop"].tolist() == last["shop"].tolist()
    assert best["wait"].tolist() == [pd.Timedelta(hours=1 if x % 2 else 24) for x in last["item"]]
    assert np.allclose(found["amount"], np.where(found["token"].astype(int) % 2, 50, 2), rtol=0.1)


def test_valid_last_holds_out_the_last_steps_and_never_the_first():
    table = pd.DataFrame(
        {"user": list("aaaabbc"), "item": list("pqrspqp"), "day": [1, 2, 3, 3, 1, 2, 1]}
    )

    def held(**options):
        dls = SequenceDataLoaders.from_events(table, "user", "item", "day", valid_last=2, **options)
        return dls.train_ds.lengths.tolist(), len(dls.valid_ds.own_events())

    assert held() == ([2, 1, 1], 3)
    assert held(basket_col="day") == ([1, 1, 1], 4)
    with pytest.raises(MLTrainError, match="valid_after and valid_last"):
        held(valid_after=2)


@pytest.mark.parametrize("by_basket", [False, True])
def test_later_events_change_no_earlier_output(by_basket):
    table, options = baskets(n_days=14), dict(basket_every="1D") if by_basket else {}
    dls = SequenceDataLoaders.from_events(table, *COLUMNS, time_features=True, max_len=6, **options)
    learn = scrambled(next_event_learner(dls, **SMALL))
    early = table["time"] < "2025-01-10"
    later = table[~early].sample(frac=0.7, random_state=0)
    later = later.assign(item=later["item"][::-1].to_numpy(), amount=9.0)
    later["time"] += pd.Timedelta(hours=29)
    before, after = learn.score(table), learn.score(pd.concat([table[early], later]))
    pd.testing.assert_frame_equal(before[early], after[: early.sum()], atol=1e-4)
    # Nor is the first changed step's own time or content an input to the guess for it.
    first = [
        x.loc[x.index.isin(table.index[~early])].sort_values("position").groupby("user").head(1)
        for x in (before, after)
    ]
    guesses = [
        x.set_index("user").filter(regex="expected_(token|wait)").sort_index() for x in first
    ]
    pd.testing.assert_frame_equal(*guesses)


@pytest.mark.slow
@pytest.mark.parametrize("negatives", [0, 8])
def test_random_tokens_stay_at_chance(negatives):
    rng, n = np.random.default_rng(0), 6000
    table = pd.DataFrame({"user": np.arange(n) // 20, "item": rng.integers(10, size=n)})
    table["time"] = np.arange(n) * 20 + table["item"]  # The wait before an event gives it away.
    dls = SequenceDataLoaders.from_events(
        table, "user", "item", "time", time_features=True, valid_pct=0.3
    )
    learn = fitted(next_event_learner(dls, negatives=negatives, **SMALL), 1)
    assert learn.validate()[1] == pytest.approx(0.1, abs=0.025)


def test_metrics_recommendations_and_baselines_agree_with_scikit_learn():
    table = baskets()
    dls = SequenceDataLoaders.from_events(table, *COLUMNS[:3], basket_every="1D", valid_last=1)
    metrics = [kind(4) for kind in (HitRateAtK, RecallAtK, NDCGAtK, MRRAtK)]
    learn = scrambled(next_event_learner(dls, metrics=metrics, **SMALL))
    last = table["time"] >= "2025-01-06"
    probs = learn.recommend(table[~last], k=100).pivot(index="user", columns="token", values="prob")
    assert np.allclose(probs.sum(axis=1), 1, atol=1e-4)
    truth = pd.crosstab(table["user"][last], table["item"][last])
    truth, probs = (x.to_numpy() for x in truth.align(probs, fill_value=0))
    hits = np.take_along_axis(truth, (-probs).argsort(1)[:, :4], 1)
    expected = [hits.max(1).mean(), hits.sum(1).mean() / 3, ndcg_score(truth, probs, k=4)]
    expected.append((hits / np.arange(1, 5)).max(1).mean())
    assert list(learn.validate()[1:]) == pytest.approx(expected, abs=1e-5)
    scores = learn.compare_baselines(k=4)
    assert scores.loc["model"].iloc[1:5].tolist() == pytest.approx(expected, abs=1e-5)
    assert learn.compare_baselines(k=5).at["own commonest", "recall@5"] > 0.9
    learn.bs = 1
    assert list(learn.validate()[1:]) == pytest.approx(expected, abs=1e-5)


def test_it_learns_to_repeat_whatever_the_order_of_the_rows():
    def trained(table):
        dls = SequenceDataLoaders.from_events(table, *COLUMNS, basket_every="1D", valid_last=1)
        return fitted(next_event_learner(dls, **SMALL), 6)

    table, shuffled = baskets(), baskets().sample(frac=1, random_state=0)
    learn = trained(table)
    pd.testing.assert_frame_equal(learn.recommend(table), trained(shuffled).recommend(shuffled))
    strangers = baskets(n_users=80).query("user >= 40")
    own = learn.recommend(strangers, k=4).merge(
        strangers.rename(columns={"item": "token"})[["user", "token"]].drop_duplicates()
    )
    assert len(own) > 0.8 * 4 * 40


def test_a_sample_of_every_token_gives_the_full_loss_and_gradient():
    table = pd.DataFrame(
        {"user": np.arange(120) // 6, "item": np.random.default_rng(0).permutation(120) % 30}
    )
    dls = SequenceDataLoaders.from_events(table, "user", "item", valid_pct=0)
    learn, found = scrambled(next_event_learner(dls, **SMALL)), []
    learn.model.train().head.draw_negatives = lambda n: torch.arange(3, 33)  # All are as common.
    for learn.objective.negatives in (0, 30):
        inputs, yb, _ = learn.objective.prepared(learn.dls.train.one_batch(), learn.model, Step())
        loss = learn.loss_func(learn.model(**inputs), *yb)
        found.append((loss, torch.autograd.grad(loss, list(learn.model.parameters()))))
    assert_close(*found, atol=1e-5, rtol=1e-4)


def test_valid_loss_is_the_cross_entropy_of_each_event_given_its_whole_past():
    table = rounds(n_users=8, n_events=50, n_items=7)
    dls = SequenceDataLoaders.from_events(table, "user", "item", valid_last=3)
    learn = scrambled(next_event_learner(dls, metrics=accuracy, **SMALL))
    ids = torch.tensor(dls.tokenizer.encode(table["item"])).view(8, 50)
    logits = learn.model.eval()(ids)["logits"][:, -4:-1].flatten(0, 1)
    assert learn.validate()[0] == pytest.approx(
        F.cross_entropy(logits, ids[:, -3:].flatten()).item()
    )
    assert learn.validate()[1] == pytest.approx(accuracy(logits, ids[:, -3:].flatten()).item())
    probs, labels = learn.get_preds()
    assert_close((probs, labels), (logits.softmax(1), ids[:, -3:].flatten()))


@pytest.mark.parametrize("factory", [next_event_learner, masked_learner])
def test_recommend_similar_and_vectors(factory, tmp_path):
    table = rounds(n_users=12)
    table.to_csv(path := tmp_path / "events.csv", index=False)
    learn = scrambled(
        factory(SequenceDataLoaders.from_events(path, *COLUMNS), precision="fp32", **SMALL)
    )
    every, seen = (
        learn.recommend(path, k=99),
        table[["user", "item"]].set_axis(["user", "token"], axis=1),
    )
    assert list(every) == ["user", "rank", "token", "prob"]
    assert every["token"].astype(str).tolist() == learn.predict_next(table, k=99)["token"].tolist()
    unseen = every.merge(seen, how="left", indicator=True).query("_merge == 'left_only'")
    chosen = unseen[unseen["token"] < 120].groupby("user").head(3)
    found = learn.recommend(table, k=3, exclude_seen=True, among=range(100, 120))
    assert found[["user", "token"]].values.tolist() == chosen[["user", "token"]].values.tolist()
    assert found["rank"].tolist() == (found.groupby("user").cumcount() + 1).tolist()
    early = table[table["time"] < "2025-01-03"]
    pd.testing.assert_frame_equal(
        learn.recommend(table, until="2025-01-03"), learn.recommend(early)
    )
    vectors = learn.token_vectors()
    unit = vectors.div(np.linalg.norm(vectors, axis=1), axis=0)
    nearest = (unit @ unit.loc[105]).drop(105).nlargest(4)
    assert learn.similar(105, 4)["similarity"].to_dict() == pytest.approx(
        nearest.to_dict(), abs=1e-5
    )
    for call, message in (
        (lambda: learn.similar("tee"), "not a token"),
        (lambda: learn.recommend(table, among=["tee"]), "none of among"),
    ):
        with pytest.raises(MLTrainError, match=message):
            call()


def genres():
    """Users keep to one of four genres, each of 15 items. The last 3 of each are never bought."""
    rng, genre = np.random.default_rng(0), np.arange(60) // 15
    users = np.arange(800) // 8
    table = pd.DataFrame({"user": users, "item": users % 4 * 15 + rng.integers(12, size=800)})
    forms = {
        "category": np.array(list("wxyz"))[genre],
        "text": [f"all|genre{g}|decade{i % 5}" for i, g in enumerate(genre)],
        "list": [[g, 10 + i % 5] for i, g in enumerate(genre)],
        "vector": list(np.eye(4)[genre] + rng.normal(0, 0.1, (60, 4))),
    }
    return table, pd.DataFrame({"item": range(60), **forms})


@pytest.mark.slow
@pytest.mark.parametrize("form", ["category", "text", "list", "vector"])
def test_items_that_training_never_saw_are_recommended_by_their_attributes(form, tmp_path):
    table, items = genres()
    items, new = items[["item", form]], [i for i in range(60) if i % 15 >= 12]
    dls = SequenceDataLoaders.from_events(
        table, "user", "item", items=items[items["item"] % 15 < 13]
    )
    fitted(next_event_learner(dls, **SMALL)).save_pretrained(tmp_path)
    items.to_parquet(path := tmp_path / "items.parquet")
    found = load_predictor(tmp_path).recommend(table, k=3, among=new, items=path)
    assert (found["token"] // 15 == found["user"] % 4).mean() > 0.95
    assert found["token"].nunique() == 12


def test_items_in_masked_training_and_their_faults():
    table, items = genres()
    items = items.assign(price=np.where(items["item"] < 30, 1.5, 99.5))[["item", "price"]]
    dls = SequenceDataLoaders.from_events(table, "user", "item", items=items)
    assert "items 'price' a number" in " ".join(repr(dls).split())
    vectors = masked_learner(dls, **SMALL).token_vectors()
    assert vectors.loc[12].equals(vectors.loc[28]) and not vectors.loc[12].equals(vectors.loc[43])
    faults = {
        "several rows for '0'": pd.concat([items, items[:1]]),
        "no column 'item'": items.rename(columns={"item": "sku"}),
        "Spell them alike": items.assign(item=[f"p{i}" for i in range(60)]),
        "differ in length": items.assign(price=[[0.5] * (1 + i % 2) for i in range(60)]),
    }
    for message, wrong in faults.items():
        with pytest.raises(MLTrainError, match=message):
            SequenceDataLoaders.from_events(table, "user", "item", items=wrong)
    other = items.assign(price=items["price"][::-1].to_numpy())
    other = SequenceDataLoaders.from_events(table, "user", "item", items=other)
    with pytest.warns(UserWarning, match="items is not used"):
        masked_learner(other, masked_learner(dls, **SMALL))
    with pytest.raises(MLTrainError, match="items=catalogue"):
        next_event_learner(SequenceDataLoaders.from_events(table, "user", "item")).recommend(
            table, items=items
        )


def test_saving_further_training_and_fine_tuning(walker, tmp_path):
    table = rounds().assign(label=lambda x: x.groupby("user")["item"].transform("first") % 2)
    loaded = load_pretrained(walker.save_pretrained(tmp_path))
    for method in ("recommend", "predict_next", "score", "embed"):
        pd.testing.assert_frame_equal(
            getattr(loaded, method)(table), getattr(walker, method)(table)
        )
    options = dict(cat_cols="shop", tokenizer=tmp_path)
    dls = SequenceDataLoaders.from_events(table, *COLUMNS, valid_last=2, **options)
    assert list(next_event_learner(dls, tmp_path).validate()) == pytest.approx(walker.validate())
    with pytest.raises(MLTrainError, match="next_event_learner"):
        masked_learner(dls, walker)
    with pytest.raises(MLTrainError, match="sees the future"):
        next_event_learner(dls, masked_learner(dls, **SMALL))
    dls = SequenceDataLoaders.from_events(table, *COLUMNS, "label", bs=4, **options)
    tuned = classifier_learner(dls, walker, precision="fp32")
    assert_close(tuned.model.body.blocks.state_dict(), walker.model.blocks.state_dict())
    before = fitted(tuned, 1).predict(table)
    pd.testing.assert_frame_equal(
        load_pretrained(tuned.save_pretrained(tmp_path / "x")).predict(table), before
    )


def test_freezing_lr_find_check_and_pictures(walker):
    learn = next_event_learner(walker.dls, **SMALL)
    before = {name: x.clone() for name, x in learn.model.state_dict().items()}
    assert 0 < learn.lr_find(num_it=12, show_plot=False).valley < 1
    learn.freeze()
    after = fitted(learn, 1).model.state_dict()
    assert {name.split(".")[0] for name, x in before.items() if not x.equal(after[name])} == {
        "norm",
        "head",
    }
    assert walker.check().findings == []
    shown = walker.show_results()
    assert shown["guess 1"].str.split().str[0].equals(shown["true"].str.split().str[0])
    assert (shown["right"] == "✓").all() and shown["wait"].equals(shown["expected wait"])
    scores = walker.compare_baselines()
    assert scores.at["commonest successor", "top-1"] == 1
    assert scores["wait error (days)"].dropna().tolist() == pytest.approx([0, 23 / 48, 0], abs=0.05)


@pytest.mark.slow
def test_a_stopped_run_resumes_to_the_same_weights(tmp_path):

    class Stop(Probe):
        def before_batch(self):
            if self.epoch == 1 and self.iter == 3:
                raise KeyboardInterrupt

    def run(folder, *cbs):
        dls = SequenceDataLoaders.from_events(rounds(30), *COLUMNS, valid_last=1)
        options = dict(checkpoint_dir=tmp_path / folder, checkpoint_every=2, accumulate=2, cbs=cbs)
        return fitted(next_event_learner(dls, negatives=8, seed=0, **options), 2).model.state_dict()

    with pytest.raises(KeyboardInterrupt):
        run("stopped", Stop())
    assert_close(run("stopped"), run("whole"), atol=0, rtol=0)


@pytest.mark.slow
def test_a_series_without_tokens():
    waves = np.sin(np.random.default_rng(0).uniform(0, 6, (40, 1)) + np.arange(30) * 0.9)

    learn = fitted(next_event_learner(SequenceDataLoaders.from_tensors(None, waves), **SMALL), 8)
    errors = learn.compare_baselines()["value error"]
    assert errors["model"] < errors["last value"] / 2
    expected = math.sin(9.0)
    assert learn.predict_next(np.sin(np.arange(10) * 0.9))["value"][0] == pytest.approx(
        expected, abs=0.3
    )


def test_a_search_maximises_a_ranking_metric(walker, tmp_path):
    def make(params):
        return next_event_learner(walker.dls, **SMALL, **params)

    space = {"lr": choice([1e-6, 1e-2])}
    found = search(make, space, n_trials=4, n_epoch=1, metric="ndcg_at_10", dir=tmp_path, seed=0)
    assert found.best_params == {"lr": 1e-2}
    assert len(found.best_learner().recommend(rounds(), k=2)) == 120


def test_lists_of_items_are_the_same_from_a_csv(tmp_path):
    table, items = genres()
    items = items[["item"]].assign(
        tags=[[f"men's {i % 3}", 'a, "b"'] if i % 7 else [] for i in range(60)],
        words=[np.array([f"x {i % 2}", "y"]) for i in range(60)],
        paths=[[["all", f"p{i % 2}"], ["all"]] for i in range(60)],
        vector=[np.arange(30) / 4 + i % 5 if i % 9 else [] for i in range(60)],
    )
    items.to_csv(path := tmp_path / "items.csv", index=False)
    direct, saved = (
        SequenceDataLoaders.from_events(table, "user", "item", items=x).tokenizer
        for x in (items, path)
    )
    assert [len(x.categories or x.centre) for x in saved.items] == [4, 3, 3, 30]
    assert saved.items == direct.items
    assert_close(saved.attributes, direct.attributes)
    with pytest.raises(MLTrainError, match="cut short"):
        cut = items.assign(vector=str(np.arange(2000) / 3))
        SequenceDataLoaders.from_events(table, "user", "item", items=cut)


def test_new_items_may_have_another_separator_and_bare_ones_are_named():
    table, items = genres()
    dls = SequenceDataLoaders.from_events(table, "user", "item", items=items[["item", "text"]])
    learn, new = next_event_learner(dls, **SMALL), items[::20].assign(item=[70, 71, 72])
    found = [
        learn.recommend(table, among=new["item"], items=x)
        for x in (new, new.assign(text=new["text"].str.replace("|", ", ")))
    ]
    pd.testing.assert_frame_equal(*found)
    with pytest.warns(UserWarning, match="no attribute that training had, such as '70'.*: 3"):
        learn.recommend(table, items=new.assign(text="other"))


def test_the_few_waits_of_a_small_table_are_all_known():
    table = pd.DataFrame({"user": 0, "item": list("ababa"), "time": [0, 1, 3, 13, 113]})
    dls = SequenceDataLoaders.from_events(table, "user", "item", "time", valid_pct=0)
    assert next_event_learner(dls, **SMALL).model.head.wait_points.tolist() == [1, 2, 10, 100]


def test_no_batch_scores_a_large_catalogue_for_all_its_targets(monkeypatch):
    monkeypatch.setattr("mltrain.objectives.next_event.MOST_LOGITS", 4000)
    table, sizes, forward = rounds(n_users=400, n_events=5, n_items=400), [], NextHead.forward

    def spy(*args):
        sizes.append((output := forward(*args))["logits"].numel())
        return output

    monkeypatch.setattr(NextHead, "forward", spy)
    dls = SequenceDataLoaders.from_events(table, *COLUMNS[:3])
    learn = next_event_learner(dls, negatives=8, **SMALL)
    learn.check(), learn.summary()
    on_training, whole = learn.validate(0), learn.validate(dl=learn.dls.test_dl(table))
    assert max(sizes) < 6000  # 32 targets would have 13,000.
    assert whole[1] == pytest.approx(0.9 * on_training[1] + 0.1 * learn.validate()[1])
