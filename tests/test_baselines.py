"""`compare_baselines` for classifiers, taggers, answerers, writers and own objectives."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from fastai.data.core import DataLoaders
from helpers import OwnLoss, changed, weights
from hub import pairs, sentences, squad
from sklearn import metrics
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from mltrain.all import (
    MLTrainError,
    Objective,
    Outcome,
    SequenceDataLoaders,
    Vocab,
    classifier_learner,
    load_pretrained,
    objective_learner,
    qa_learner,
    seq2seq_learner,
    simulate_shoppers,
    tagger_learner,
)
from mltrain.data.label_baselines import label_guesses
from mltrain.data.simple_models import Labels, boosted_guesses
from mltrain.objectives.text_baselines import tag_table, writing_table

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SMALL = dict(config=dict(width=16, n_layers=1), seed=0, precision="fp32")
WORDS = np.array([f"{a}{b}{c}" for a in "bdkm" for b in "aeiou" for c in "lnrst"])


def fitted(learn, epochs=1):
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs)
    return learn


def random_words(n=300, length=6, seed=0):
    return np.random.default_rng(seed).choice(WORDS, (n, length))


def text_loaders(words, labels, **options):
    table = pd.DataFrame({"text": list(map(" ".join, words)), "label": list(labels)})
    return SequenceDataLoaders.from_texts(table, "text", "label", valid_pct=0.3, **options)


@pytest.mark.parametrize("kind", ["two", "three", "several", "number"])
def test_the_models_figures_are_scikit_learns_and_tf_idf_finds_the_words(kind):
    words = random_words(400)
    has = np.array([np.isin(words, WORDS[i : i + 6]).any(1) for i in (0, 50)])
    labels = {
        "two": np.where(has[0], "fraud", "ok"),
        "three": np.where(has[0], "a", np.where(has[1], "b", "c")),
        "several": [["x"] * int(a) + ["y"] * int(b) + ["all"] for a, b in has.T],
        "number": 10.5 * has[0] + 3 * has[1],
    }[kind]
    learn = classifier_learner(text_loaders(words, labels), **SMALL)
    before, table = weights(learn.model), learn.compare_baselines()
    preds, y = (x.numpy() for x in learn.get_preds())
    if kind == "two":
        expected = [metrics.roc_auc_score(y, preds[:, 1]), np.mean(preds.argmax(1) == y)]
        expected.append(metrics.average_precision_score(y == 0, preds[:, 0]))
    elif kind == "three":
        expected = [metrics.f1_score(y, preds.argmax(1), average=x) for x in ("micro", "macro")]
    elif kind == "several":
        expected = [metrics.average_precision_score(y, preds, average="micro")]
        expected += [metrics.f1_score(y, preds > 0.5, average="micro"), learn.validate()[1]]
    else:
        expected = [metrics.mean_absolute_error(y, preds)]
    assert table.loc["model"].iloc[: len(expected)].tolist() == pytest.approx(expected, abs=1e-5)
    assert (table.result, table.attrs["baseline"]) == ("loses", "TF-IDF")
    found = table.loc["TF-IDF"].iloc[0]
    assert found < 0.6 * table.loc["median"].iloc[0] if kind == "number" else found > 0.85
    assert not changed(learn.model, before)


def test_of_pairs_of_texts_the_baseline_sees_what_they_share():
    first, second, same = random_words(), random_words(seed=1), np.arange(300) % 2 == 0
    second[same, :3] = first[same, 3:]
    table = pd.DataFrame({"a": map(" ".join, first), "b": map(" ".join, second), "label": same})
    dls = SequenceDataLoaders.from_texts(table, ["a", "b"], "label", valid_pct=0.3)
    assert classifier_learner(dls, **SMALL).compare_baselines().at["TF-IDF", "AUC"] > 0.95


def test_dna_has_baselines_for_a_motif_and_for_a_position():
    letters = np.random.default_rng(0).choice(list("ACGT"), (300, 16))
    texts = list(map("".join, letters))
    for name, labels in [
        ("token counts", ["GAT" in text for text in texts]),
        ("tokens by position", letters[:, 5] == "C"),
    ]:
        table = pd.DataFrame({"text": texts, "label": labels})
        dls = SequenceDataLoaders.from_texts(table, "text", "label", valid_pct=0.3)
        found = classifier_learner(dls, **SMALL).compare_baselines()
        assert found.attrs["baseline"] == name and found.at[name, "AUC"] > 0.95


@pytest.fixture(scope="module")
def events():
    return simulate_shoppers(150)


def loaders_of(form, events, labels):
    if form == "texts":
        return text_loaders(random_words(150), labels)
    if form == "tokens":
        return SequenceDataLoaders.from_tensors(
            random_words(150).tolist(), labels=labels, valid_pct=0.3
        )
    if form == "series":
        series = np.random.default_rng(0).normal(size=(150, 10, 2))
        return SequenceDataLoaders.from_tensors(None, series, labels=labels, valid_pct=0.3)
    columns = "customer_id", "token", "time", "amount"
    return SequenceDataLoaders.from_events(
        events, *columns, labels=pd.Series(labels), valid_pct=0.3
    )


@pytest.mark.slow
@pytest.mark.parametrize("form", ["texts", "tokens", "series", "events"])
@pytest.mark.parametrize("kind", ["class", "number"])
def test_random_labels_give_no_win(form, kind, events):
    rng = np.random.default_rng(1)
    labels = rng.random(150) < 0.4 if kind == "class" else rng.lognormal(size=150)
    table = fitted(
        classifier_learner(loaders_of(form, events, labels), **SMALL)
    ).compare_baselines()
    assert table.result != "wins" and len(table) > 2
    assert kind == "number" or table["AUC"].between(0.25, 0.75).all()


def test_a_model_that_sees_more_than_counts_wins():
    words = np.random.default_rng(0).choice(list("abcd"), (600, 14))
    rows = [list(row[: 8 + i % 7]) for i, row in enumerate(words)]
    labels = [row[0] == "a" for row in rows]
    dls = SequenceDataLoaders.from_tensors(rows, labels=labels, valid_pct=0.2)
    learn = fitted(classifier_learner(dls, pool="first", **SMALL), 8)
    assert (table := learn.compare_baselines()).result == "wins", str(table)
    assert "accuracy" in learn.compare_baselines(by="accuracy").verdict
    with pytest.raises(MLTrainError, match="Did you mean 'AUC'"):
        learn.compare_baselines(by="auc")


@pytest.mark.parametrize("form", ["texts", "events"])
def test_a_baselines_guess_depends_on_no_other_validation_row_or_label(form, events):
    dls = loaders_of(form, events, np.arange(150) % 3 == 0)
    train, valid = dls.train_ds, dls.valid_ds
    labels = Labels(train.labels.numpy(), 2, train.ids)
    whole = label_guesses(train, valid, dls.tokenizer, labels)
    some = label_guesses(
        train, replace(valid.take(np.arange(5)), labels=None), dls.tokenizer, labels
    )
    for name, guesses in whole.items():
        np.testing.assert_allclose(some[name], guesses[:5], atol=1e-3)


def test_boosting_learns_amounts_that_are_mostly_zero():
    rng = np.random.default_rng(0)
    x = rng.random((900, 3))
    y = (x[:, 0] > 0.7) * rng.lognormal(5, 0.3, 900)
    guesses = boosted_guesses(x, Labels(y[:600], None, np.arange(600)))
    assert np.abs(guesses - y[600:]).mean() < 0.4 * y[600:].mean() and guesses.min() >= 0


@pytest.mark.parametrize("form", ["tokens", "input_fn", "series"])
def test_own_loaders_are_read_even_if_they_shuffle(form):
    ids = torch.randint(3, 12, (300, 6))
    ids[::2, 4:] = 0
    x, y = ids, (ids == 5).any(1).long()
    options = {"vocab": Vocab(12, 0, 1)}
    if form == "input_fn":
        options = {
            "model": OwnLoss(),
            "input_fn": lambda x: dict(input_data=x.float(), attention_mask=x > 0),
        }
    elif form == "series":
        x, options = 100 + (ids == 5)[..., None].float(), {}
    parts = (TensorDataset(x[rows], y[rows]) for rows in (slice(200), slice(200, None)))
    dls = DataLoaders(*(DataLoader(part, 32, shuffle=True) for part in parts))
    learn = classifier_learner(dls, **options)
    table = learn.compare_baselines()
    assert table.at["boosting on aggregates", "AUC"] == 1
    preds, truth = learn.get_preds()
    assert table.at["model", "AUC"] == pytest.approx(
        metrics.roc_auc_score(truth, preds[:, 1]), abs=0.01
    )


def test_a_test_set_is_scored_and_what_is_missing_is_named():
    words = random_words(60)
    dls = text_loaders(words, np.arange(60) % 2)
    learn, new = classifier_learner(dls, **SMALL), pd.DataFrame({"text": WORDS[:9], "label": 1})
    table = learn.compare_baselines(dl=dls.test_dl(new, with_labels=True))
    assert (table.attrs["targets"], table.attrs["measure"]) == (
        9,
        "accuracy",
    )  # One class has no AUC.
    with pytest.raises(MLTrainError, match="with_labels=True"):
        learn.compare_baselines(dl=dls.test_dl(new))
    with pytest.raises(MLTrainError, match="must be a loader"):
        learn.compare_baselines(dl=new)
    with pytest.raises(MLTrainError, match="load_pretrained"):
        load_pretrained(learn.save_pretrained("model")).compare_baselines()
    whole = SequenceDataLoaders.from_tensors(words.tolist(), labels=np.arange(60) % 2, valid_pct=0)
    with pytest.raises(MLTrainError, match="valid_pct"):
        classifier_learner(whole, **SMALL).compare_baselines()


def test_a_taggers_figures_are_those_of_validation():
    dls = SequenceDataLoaders.from_conll(sentences(60), valid_pct=0.4, max_len=8)
    learn = fitted(tagger_learner(dls, **SMALL))
    table = learn.compare_baselines()
    assert table.loc["model", ["precision", "recall", "F1"]].tolist() == pytest.approx(
        learn.validate()[1:]
    )
    assert table.at["each word's commonest tag", "F1"] > 0.9 and table.attrs["measure"] == "F1"


@pytest.mark.parametrize("tags", [["O", "O", "O", "B-x", "I-x"], ["NOUN", "NOUN", "VERB", None]])
def test_guessing_tags_at_random_is_no_win(tags):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(
        {"words": random_words(600).tolist(), "tags": rng.choice(tags, (600, 6)).tolist()}
    )
    guessed = rng.choice([tag for tag in tags if tag not in ("O", None)], (300, 6)).tolist()
    found = tag_table(table[:300], table[300:], guessed)
    assert found.result != "wins" and ("F1" in found) == ("O" in tags)


def test_an_answerers_figures_are_those_of_validation():
    learn = fitted(qa_learner(SequenceDataLoaders.from_squad(squad(40), valid_pct=0.5), **SMALL))
    table = learn.compare_baselines()
    assert table.loc["model", ["exact match", "F1"]].tolist() == pytest.approx(learn.validate()[1:])
    assert table.at["word overlap", "F1"] > 0


def test_a_writer_is_compared_with_the_start_of_the_source():
    table = pairs(40).assign(target=lambda t: t["source"].str.split().str[:3].str.join(" "))
    learn = seq2seq_learner(SequenceDataLoaders.from_pairs(table, valid_pct=0.4, max_target_len=6))
    found = learn.compare_baselines()
    assert found.loc["model"].iloc[:3].tolist() == pytest.approx(learn.rouge().tolist())
    assert found.at["start of the source", "rougeL"] == 1 and found.result == "loses"
    assert learn.compare_baselines(max_texts=3, max_new_tokens=1).attrs["targets"] == 3
    unrelated = table.assign(target=[f"it is {word}" for word in WORDS[:40]])
    found = writing_table(unrelated[:20], unrelated[20:], ["it is so"] * 20, learn.tokenizer)
    assert (found.result, found.attrs["baseline"]) == ("ties", "typical target")


class Copies(Objective):
    """Tell each token, which is in sight, and the row's length."""

    def build(self, encoder):
        return nn.ModuleDict(dict(encoder=encoder, head=nn.Linear(encoder.config.width, 12)))

    def prepare(self, batch, model):
        ids = batch["input_ids"] if isinstance(batch, dict) else batch[0]
        return dict(ids=ids), dict(tokens=ids[ids > 0], length=(ids > 0).sum(1))

    def forward(self, model, inputs):
        out = model.head(model.encoder(inputs["ids"], inputs["ids"] > 0, return_hidden=True))
        return out[inputs["ids"] > 0], out[:, 0, 0]

    def losses(self, pred, tokens, length):
        token = F.cross_entropy(pred[0], tokens, reduction="none")
        return dict(token=token, length=(pred[1] - length).abs() / 100)

    def metrics(self):
        def right(pred, tokens, length):
            return pred[0].argmax(1) == tokens

        return [right]


class CopiesWithBaselines(Copies):
    def baselines(self, train):
        shares = torch.cat([targets["tokens"] for _, targets in train]).bincount(minlength=12)
        return {"shares": lambda x: ((shares + 1).log().expand((x["ids"] > 0).sum(), -1), 5)}


@pytest.mark.parametrize("ours", [True, False])
def test_an_objective_of_the_users_own(ours):
    ids = torch.randint(3, 12, (200, 6))
    ids[::3, 3:] = 0
    dls = SequenceDataLoaders.from_tensors(ids, vocab=Vocab(12, 0, 1), valid_pct=0.3)
    if not ours:
        dls = DataLoaders(*(DataLoader(TensorDataset(x), 8) for x in (ids[:140], ids[140:])))
        dls.tokenizer = Vocab(12, 0, 1)
    with pytest.raises(MLTrainError, match=r"Copies has no method baselines\(self, train\)"):
        objective_learner(dls, Copies()).compare_baselines()
    learn = fitted(objective_learner(dls, CopiesWithBaselines(), precision="fp32"), 2)
    table = learn.compare_baselines()
    assert table.loc["model"].iloc[:4].tolist() == pytest.approx(list(learn.validate()), abs=1e-4)
    assert table.result == "wins" and table.at["shares", "token"] == pytest.approx(
        np.log(9), abs=0.1
    )
    assert learn.compare_baselines(by="length").result == "loses"
    assert learn.compare_baselines(by="right", higher_is_better=True).result == "wins"
    with pytest.raises(MLTrainError, match="higher_is_better"):
        learn.compare_baselines(by="right")


def test_outcomes_are_compared_with_the_last_window_and_resampled_by_id(events):
    columns, spend = ("customer_id", "token", "time", "amount"), Outcome("20D", "sum", "amount")
    dls = SequenceDataLoaders.from_events(
        events, *columns, target=spend, cutoffs="20D", valid_pct=0.3
    )
    table, valid = classifier_learner(dls, **SMALL).compare_baselines(), dls.valid_ds
    error = (valid.last_window - valid.labels).abs().mean()
    assert table.at["last window", "mean absolute error"] == pytest.approx(error.item(), rel=1e-5)
    assert table.attrs["ids"] == valid.ids.nunique() < table.attrs["targets"] == len(valid)
    assert "recency, frequency, sums" in table.index
