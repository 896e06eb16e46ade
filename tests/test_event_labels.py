"""A label on each event: what is read, what an answer may depend on, and what is learned."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from fastai.callback.core import Callback
from fastai.learner import load_learner
from hub import sentences, tiny
from sklearn.metrics import average_precision_score, roc_auc_score
from torch import nn

from mltrain.all import (
    MLTrainError,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    next_event_learner,
    simulate_cards,
    tagger_learner,
)
from mltrain.data.habits import habits
from mltrain.inference import load_predictor

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
SMALL = dict(width=16, n_layers=1, n_heads=2)
CARDS = simulate_cards(12, fraud_rate=0.05)
NEW = simulate_cards(4, fraud_rate=0.05, seed=1).drop_duplicates("time", ignore_index=True)


def loaders(table=CARDS, **options):
    usual = dict(cat_cols="country", event_label_col="is_fraud", max_len=8, valid_pct=0.3)
    return SequenceDataLoaders.from_events(
        table, "card", "shop", "time", "amount", **usual | options
    )


def shaken(dls, model=None, **options):
    """A learner whose weights are all random, so that anything that it sees moves its answers."""
    config = {"config": SMALL | {"n_layers": 2}} if model is None else {}
    learn = tagger_learner(dls, model, seed=0, **config | options)
    for param in learn.model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    return learn


def odds(learn, table, **options):
    probs = learn.predict(table, **options)
    return np.log(probs["prob_True"] / probs["prob_False"])


def quietly(learn, epochs):
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(epochs)
    return learn


class Recurrent(nn.Module):
    def __init__(self, size, both_ways=False, counts=False):
        super().__init__()
        self.table, self.counts = nn.Embedding(size, 8), counts
        self.rnn = nn.GRU(8, 8, batch_first=True, bidirectional=both_ways)

    def forward(self, input_ids, attention_mask):
        x = self.table(input_ids)
        return self.rnn(x / attention_mask.sum(1)[:, None, None] if self.counts else x)[0]


@pytest.fixture(scope="module")
def payments():
    return simulate_cards(150, fraud_rate=0.02, seed=2)


@pytest.fixture(scope="module")
def fitted(payments):
    """Tests must leave it as it is."""
    return quietly(tagger_learner(loaders(payments, max_len=32), config=SMALL, seed=0), 3)


# Reading


@pytest.mark.parametrize(
    ("spell", "classes"),
    [
        (lambda x: x, [False, True]),
        (lambda x: x.astype("boolean"), [False, True]),
        (lambda x: x.astype(float), [0, 1]),
        (lambda x: x.map({True: "yes", False: "no"}), ["no", "yes"]),
        (lambda x: x.map({True: "bad", False: "good"}).astype("category"), ["bad", "good"]),
    ],
)
@pytest.mark.parametrize("form", ["frame", "file", "lists"])
def test_labels_stay_with_their_events(spell, classes, form):
    table = CARDS.sample(frac=1, random_state=0).sort_values("card", kind="stable")
    table = table.assign(is_fraud=spell(table["is_fraud"]).where(table.index % 7 > 0))
    table.to_csv("cards.csv", index=False)
    lists = table.astype({"is_fraud": object}).groupby("card").agg(list).reset_index()
    src = {"frame": table, "file": "cards.csv", "lists": lists}[form]
    dls = loaders(src, valid_pct=0)
    assert dls.vocab == classes
    codes = table["is_fraud"].astype(object).map({x: i for i, x in enumerate(classes)}).fillna(-100)
    in_order = codes[table.sort_values(["card", "time"], kind="stable").index]
    ids = dls.train_ds.ids.astype(int).repeat(dls.train_ds.lengths)
    assert dls.train_ds.fields["labels"][ids.argsort(kind="stable")].tolist() == in_order.tolist()
    test = dls.test_dl(src, with_labels=True).dataset.fields
    assert test["labels"][test["table_row"].argsort()].tolist() == codes.tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(cat_cols="is_fraud"), "both event_label_col and cat_cols"),
        (dict(static_cols="is_fraud"), "both event_label_col and static_cols"),
        (dict(valid_col="is_fraud"), "both event_label_col and valid_col"),
        (dict(event_label_col="shop"), "both event_label_col and token_col"),
        (dict(label_col="country"), "Pass one of them"),
        (dict(event_label_col="fraud"), "is_fraud"),
        (dict(event_label_col=["is_fraud"]), "one column"),
        (dict(event_label_col="share"), "one class for each event"),
        (dict(event_label_col="blank"), "No event has a label"),
    ],
)
def test_wrong_label_columns_are_refused(options, message):
    with pytest.raises(MLTrainError, match=message):
        loaders(CARDS.assign(share=CARDS["amount"] / 7, blank=None), **options)


def test_wrong_learners_are_refused():
    dls = loaders()
    words = SequenceDataLoaders.from_conll(sentences(8))
    late = CARDS.assign(is_fraud=CARDS["time"] > "2024-04-20")
    for make, message in [
        (lambda: tagger_learner(words, past_only=True), "a row for each word"),
        (lambda: tagger_learner(loaders(event_label_col=None)), "event_label_col"),
        (lambda: tagger_learner(dls, past_only="yes"), "True or False"),
        (lambda: tagger_learner(dls, label_smoothing=0.1), "label_smoothing is not for"),
        (lambda: tagger_learner(dls, class_weights=[0, 1]), "above 0"),
        (lambda: tagger_learner(loaders(late, valid_after="2024-04-01")), "only the label False"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            make()


@pytest.mark.parametrize("seed", range(4))
def test_two_ids_with_a_positive_go_to_both_sides(seed):
    table = pd.DataFrame({"id": np.arange(600) // 2, "token": ["a", "b"] * 300})
    table["y"] = table.index.isin([17, 400])
    dls = SequenceDataLoaders.from_events(table, "id", "token", event_label_col="y", seed=seed)
    assert [int(x.fields["labels"].sum()) for x in (dls.train_ds, dls.valid_ds)] == [1, 1]
    assert len(dls.valid_ds) == 31
    assert any("too few events labelled True" in note for note in dls.notes)


SPLITS = {
    "valid_col": (dict(valid_col="held"), CARDS["card"] < 4),
    "valid_after": (dict(valid_after="2024-03-20"), CARDS["time"] >= "2024-03-20"),
    "valid_last": (dict(valid_last=25), CARDS.groupby("card").cumcount(ascending=False) < 25),
}


@pytest.mark.parametrize("split", SPLITS)
def test_validation_scores_what_predict_gives_for_its_events(split):
    options, held = SPLITS[split]
    dls = loaders(CARDS.assign(held=held), **options)
    learn = shaken(dls)
    probs, truth = learn.predict(CARDS)["prob_True"][held], CARDS["is_fraud"][held]
    for dl in (None, dls.valid):
        found, targets = learn.get_preds(dl=dl)
        np.testing.assert_allclose(found[:, 1].sort().values, np.sort(probs), atol=1e-5)
        assert targets.sum() == truth.sum()
    assert len(learn.get_preds(0)[0]) == (~held).sum()
    loss = -np.log(probs.where(truth, 1 - probs)).mean()
    expected = [loss, average_precision_score(truth, probs), roc_auc_score(truth, probs)]
    np.testing.assert_allclose(learn.validate(), expected, rtol=1e-4)


def test_until_cuts_training_and_not_later_answers():
    learn = shaken(loaders(until="2024-03-01", valid_pct=0))
    early = CARDS["time"] < "2024-03-01"
    assert len(learn.get_preds(0)[0]) == early.sum()
    whole, cut = odds(learn, CARDS), odds(learn, CARDS, until="2024-03-01")
    assert whole.notna().all()
    pd.testing.assert_series_equal(cut, whole[early], atol=1e-4)


# What an answer depends on


def test_habits_match_a_loop_over_the_past():
    dls = loaders(valid_pct=0, basket_every="1D")
    data = dls.train_ds
    found, row = habits(data, dls.tokenizer), {k: x.numpy() for k, x in data[1].items()}
    for i in range(data.lengths[1]):
        past, at = row["steps"] < row["steps"][i], data.starts[1] + i
        n_same = (row["input_ids"][past] == row["input_ids"][i]).sum()
        assert found["shop: log share"][at] == pytest.approx(
            np.log((n_same + 0.5) / (past.sum() + 1))
        )
        if past.any():
            x = row["values"][past].astype(float)
            score = (row["values"][i] - x.mean()) / np.sqrt(x.var() + 1 / (len(x) + 1))
            assert found["amount: from the mean"][at] == pytest.approx(np.arcsinh(score), abs=1e-5)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, dict(time_features=True, max_len=7), dict(basket_every="3D", time_features=True)],
)
def test_later_events_and_labels_change_no_answer(options, own):
    dls = loaders(**options)
    learn = shaken(dls, Recurrent(len(dls.tokenizer)) if own else None)
    whole = odds(learn, NEW)
    assert whole.std() > 0.1
    for n in (1, 30, 101, 222):  # The table is in the order of time.
        np.testing.assert_allclose(odds(learn, NEW[:n]), whole[:n], atol=1e-4)
    other = NEW.assign(is_fraud=~NEW["is_fraud"])
    other.loc[150:, ["shop", "country", "amount"]] = "shop 1", "DE", 999.0
    changed = odds(learn, other)
    np.testing.assert_allclose(changed[:150], whole[:150], atol=1e-4)
    assert (changed - whole)[150:].abs().min() > 0
    for table in (NEW, other[:150]):
        probs = learn.get_preds(dl=dls.test_dl(table, with_labels=True))[0][:150]
        np.testing.assert_allclose(probs.log().diff()[:, 0], whole[:150], atol=1e-4)


@pytest.mark.parametrize("past_only", [True, False])
def test_the_encoder_reads_enough_round_each_event(past_only):
    learn = shaken(loaders(), past_only=past_only)
    learn.model.head.spread.fill_(torch.inf)  # Without the habits, which see all the past
    one = NEW[NEW["card"] == 0][:20].reset_index(drop=True)
    copies = [one.assign(card=i, amount=one["amount"].mask(one.index == i, 999)) for i in range(21)]
    found = odds(learn, pd.concat(copies)).to_numpy().reshape(21, 20)
    moved = np.abs(found[:20] - found[20]) > 1e-5  # (changed event, answer)
    ahead = np.subtract.outer(np.arange(20), np.arange(20))
    if past_only:
        assert moved[(ahead <= 0) & (ahead >= -4)].all() and not moved[ahead > 0].any()
    else:
        assert moved[np.abs(ahead) <= 2].all()


def test_models_that_see_the_future_are_refused():
    dls = loaders()
    size = len(dls.tokenizer)
    masked = masked_learner(dls, config=SMALL)
    for model in (masked, Recurrent(size, True), Recurrent(size, counts=True), tiny(size=size)):
        with pytest.raises(MLTrainError, match=r"sees the future.*next_event_learner"):
            tagger_learner(dls, model)
        assert odds(tagger_learner(dls, model, past_only=False), NEW).notna().all()


def test_a_causal_hub_model_is_accepted():
    dls = loaders()
    sizes = dict(vocab_size=len(dls.tokenizer), n_positions=6, n_embd=8, n_layer=1, n_head=2)
    learn = shaken(dls, transformers.GPT2Model(transformers.GPT2Config(**sizes)))
    np.testing.assert_allclose(odds(learn, NEW[:99]), odds(learn, NEW)[:99], atol=1e-4)
    assert load_predictor(learn.save_pretrained("gpt")).predict(NEW).equals(learn.predict(NEW))


def test_training_starts_from_a_next_event_model_and_goes_on_from_a_tagger():
    dls = loaders()
    before = next_event_learner(dls, config=SMALL)
    for model in (before, before.save_pretrained("next")):
        learn = tagger_learner(dls, model)
        assert learn.model.body.embedding.tokens.weight.equal(before.model.embedding.tokens.weight)
    quietly(learn, 1)
    assert tagger_learner(dls, learn).predict(NEW).equals(learn.predict(NEW))
    adapted = quietly(tagger_learner(dls, "next", lora=2), 1)
    loaded = load_predictor(adapted.save_pretrained("lora"))
    np.testing.assert_allclose(odds(loaded, NEW), odds(adapted, NEW), atol=1e-4)


def test_pre_training_never_reads_the_labels():
    flipped = CARDS.assign(is_fraud=~CARDS["is_fraud"])
    for factory in (masked_learner, next_event_learner):
        first, second = (
            factory(loaders(table, valid_last=5), config=SMALL, seed=0).validate()
            for table in (CARDS, flipped)
        )
        assert first == second


# Learning


def test_fraud_is_found_from_the_past_with_true_probabilities(fitted):
    test = simulate_cards(100, fraud_rate=0.02, seed=3)
    truth, probs = test["is_fraud"], fitted.predict(test)["prob_True"]
    assert average_precision_score(truth, probs) > 0.5
    assert probs.mean() == pytest.approx(truth.mean(), rel=0.3)
    alone = fitted.predict(test.assign(card=test.index)[:3000])["prob_True"]
    assert average_precision_score(truth[:3000], alone) < 0.06


def test_random_labels_stay_at_chance_and_weights_keep_the_rate(payments):
    table = payments.assign(is_fraud=np.random.default_rng(0).random(len(payments)) < 0.05)
    dls = loaders(table, max_len=32, valid_after="2024-03-10")
    learn = quietly(tagger_learner(dls, config=SMALL, class_weights="balanced", seed=0), 3)
    _, precision, auc = learn.validate()
    assert precision < 0.065 and abs(auc - 0.5) < 0.06
    assert learn.get_preds()[0][:, 1].mean() == pytest.approx(0.05, abs=0.015)


def test_a_new_model_starts_at_the_base_rate():
    table = CARDS.assign(is_fraud=CARDS.index == 500)
    probs = tagger_learner(loaders(table, valid_pct=0), seed=0).predict(table)["prob_True"]
    assert probs.mean() == pytest.approx(1 / len(table), rel=0.05)


@pytest.mark.slow
def test_the_encoder_learns_an_order_that_no_habit_shows():
    tokens = pd.Series(np.random.default_rng(0).choice(list("abcdef"), 8000))
    table = pd.DataFrame({"id": tokens.index // 40, "token": tokens})
    before = table.groupby("id")["token"].shift()
    table["kind"] = np.select([before + tokens == "ab", before + tokens == "cb"], ["x", "y"], "ok")
    dls = SequenceDataLoaders.from_events(table, "id", "token", event_label_col="kind", bs=4)
    learn = quietly(tagger_learner(dls, seed=0), 4)
    probs, targets = learn.get_preds()
    expected = average_precision_score(np.eye(3)[targets], probs)
    assert learn.validate()[1] == pytest.approx(expected) and expected > 0.95
    assert set(learn.show_results(max_n=5)["true"]) <= {"x", "y"}
    assert learn.predict([list("fab"), list("cb")])["label"].tolist() == [
        "ok",
        "ok",
        "x",
        "ok",
        "y",
    ]


# Answers


def test_predict_follows_the_input_and_survives_saving(fitted):
    table = NEW.drop(columns="is_fraud").sample(frac=1, random_state=0).rename(index="r{}".format)
    found = fitted.predict(table)
    assert list(found) == ["label", "prob", "prob_False", "prob_True"]
    assert found.index.equals(table.index) and found["label"].dtype == bool
    in_order = fitted.predict(NEW).rename(index="r{}".format)
    pd.testing.assert_frame_equal(found.loc[in_order.index], in_order, atol=1e-5)
    probs, targets = fitted.get_preds(dl=fitted.dls.test_dl(table))
    np.testing.assert_allclose(probs[:, 1], found["prob_True"], atol=1e-5)
    assert targets is None
    folder = fitted.save_pretrained("saved")
    fitted.export(Path("export.pkl").absolute())
    assert Path("export.pkl").stat().st_size < 300_000
    for loaded in (load_pretrained(folder), load_predictor(folder), load_learner("export.pkl")):
        pd.testing.assert_frame_equal(loaded.predict(table), found, atol=1e-6)
    loaded = load_pretrained(folder)
    scores = (x.validate(dl=x.dls.test_dl(NEW, with_labels=True)) for x in (fitted, loaded))
    np.testing.assert_allclose(*scores, rtol=1e-5)
    no_id = fitted.predict(table.assign(card=table["card"].mask(table.index == "r5")))
    assert no_id.index[no_id["label"].isna()].tolist() == ["r5"]


@pytest.mark.parametrize("change", [{"positive": 2}, {"past_only": "no"}, {"past_only": True}])
def test_a_damaged_manifest_is_refused(change):
    file = tagger_learner(loaders(), past_only=False).save_pretrained("saved") / "mltrain.json"
    manifest = json.loads(file.read_text())
    manifest["event_labels"] |= change
    file.write_text(json.dumps(manifest))
    with pytest.raises(MLTrainError, match=r"mltrain\.json"):
        load_predictor("saved")


def test_a_threshold_is_followed_and_saved(fitted, payments):
    learn = load_pretrained(fitted.save_pretrained("saved"))
    dl = learn.dls.test_dl(table := payments[payments["card"] < 40], with_labels=True)
    learn.calibrate(dl=dl)
    reached = learn.set_threshold(recall=0.9, dl=dl).iloc[0]
    flagged = load_predictor(learn.save_pretrained("decided")).predict(table)["label"]
    assert flagged[table["is_fraud"]].mean() == pytest.approx(reached["recall"])
    assert reached["recall"] >= 0.9 and flagged.sum() == reached["flagged"]
    assert learn.get_preds(dl=dl, with_decoded=True)[2].tolist() == flagged.tolist()


def test_the_comparison_is_on_the_same_events(fitted):
    table = fitted.compare_baselines()
    np.testing.assert_allclose(
        table.loc["model", ["average precision", "AUC"]], fitted.validate()[1:]
    )
    precision = table["average precision"]
    assert precision["base rate"] == pytest.approx(fitted.get_preds()[1].double().mean())
    assert precision["boosting on event and past"] > 0.5
    assert table.attrs["measure"] == "average precision"
    assert table.attrs["ids"] == len(fitted.dls.valid_ds.ids.unique())


def test_baselines_stay_at_chance_on_random_labels_of_several_classes(monkeypatch):
    monkeypatch.setattr("mltrain.data.event_baselines._MOST_OF_A_CLASS", 300)
    rng = np.random.default_rng(0)
    table = CARDS.assign(is_fraud=rng.choice(list("abc"), len(CARDS), p=[0.8, 0.1, 0.1]))
    learn = tagger_learner(dls := loaders(table, valid_pct=0), config=SMALL, seed=0)
    test = simulate_cards(30, seed=4)
    test["is_fraud"] = rng.choice(list("abc"), len(test), p=[0.8, 0.1, 0.1])
    found = learn.compare_baselines(dl=(dl := dls.test_dl(test, with_labels=True)), by="AUC")
    np.testing.assert_allclose(found["AUC"], 0.5, atol=0.04)
    assert found.loc["model", "average precision"] == pytest.approx(learn.validate(dl=dl)[1])
    with pytest.raises(MLTrainError, match="nothing can be ranked"):
        learn.compare_baselines(dl=dls.test_dl(test.assign(is_fraud="a"), with_labels=True))


def test_explain_finds_the_payments_that_make_one_odd(fitted):
    days = pd.date_range("2024-02-01 12:00", periods=9)
    table = pd.DataFrame(
        {"card": 1, "time": days, "shop": "shop 1", "country": "DE", "amount": 9.0}
    )
    table.loc[8, ["shop", "country", "amount"]] = "shop 2", "FR", 150.0
    odd = fitted.explain(table, position=-1, log_odds=True)
    assert odd["answer"][0] == pytest.approx(odds(fitted, table)[8], abs=1e-4)
    table.loc[3, ["shop", "country", "amount"]] = "shop 2", "FR", 150.0
    effects = fitted.explain(table, position=-1, log_odds=True).set_index("position")["effect"]
    assert effects.idxmin() == 3  # The same payment, made before, speaks for this one.


def test_tables_show_the_labels(fitted):
    dls = loaders(valid_after="2024-03-20")
    n_early = CARDS["is_fraud"][CARDS["time"] < "2024-03-20"].sum()
    for own in (dls, tagger_learner(dls).dls):
        table = own.summary().table
        assert table.loc["label True", "training"].startswith(f"{n_early} (")
        assert table.loc["sequences", "training"] == "12"
        assert f"the rarest, True, is on {n_early} events" in repr(own)
        assert own.show_batch()[7].str.contains(r"\): (?:True|False)$").all()
    shown = fitted.show_results(max_n=5)
    assert list(shown) == ["position", "event", "true", "label", "prob_True"]
    assert shown["prob_True"].tolist() == fitted.get_preds()[0][:, 1].topk(5).values.tolist()


@pytest.mark.parametrize("options", [dict(valid_last=20), dict(basket_every="1D")])
def test_check_and_lr_find_work(options):
    learn = tagger_learner(loaders(**options), config=SMALL)
    assert not learn.check().findings
    assert learn.lr_find(num_it=8, show_plot=False).valley > 0
    assert len(learn.embed(NEW)) == 4 and "Total params" in learn.summary()
    learn.plot_embeddings(learn.dls.valid)
    if "basket_every" not in options:  # A causal encoder attends to baskets, and not to tokens.
        learn.plot_attention()


def test_a_fit_resumes_from_its_checkpoint():
    class Stop(Callback):
        def before_epoch(self):
            if self.epoch == 1:
                raise KeyboardInterrupt

    def make(**options):
        return tagger_learner(loaders(), config=SMALL, seed=0, **options)

    with pytest.raises(KeyboardInterrupt):
        quietly(make(checkpoint_dir="run", cbs=Stop()), 2)
    resumed = quietly(make(checkpoint_dir="run"), 2)
    assert resumed.predict(NEW).equals(quietly(make(), 2).predict(NEW))


def test_series_without_tokens_and_one_long_log():
    table = pd.DataFrame({"id": 1, "x": np.random.default_rng(0).normal(size=400)})
    table["odd"] = table["x"] > 1.5
    dls = SequenceDataLoaders.from_events(table, "id", None, None, "x", event_label_col="odd")
    learn = quietly(tagger_learner(dls, config=SMALL), 1)
    assert len(learn.get_preds()[0]) == 40 and len(learn.show_results()) == 9
    assert len(dls.show_batch(max_n=2)) == 2
