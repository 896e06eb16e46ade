import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    VOCAB,
    OwnLoss,
    Tiny,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    tiny_bert,
)
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from test_masking import train_tokenizer
from torch import nn

from mltrain.all import (
    DataLoaders,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    simulate_shoppers,
)


@pytest.fixture(scope="module")
def unseen():
    return simulate_shoppers(200, anomaly_rate=0.02, seed=1)


def test_fill_mask_recovers_habits_and_amounts(trained):
    table = trained.fill_mask(["pasta", None, "basil", None], [1.6, None, 1.0, None], k=3)
    assert list(table.columns) == ["position", "rank", "token", "prob", "amount"]
    assert table[["position", "rank"]].to_numpy().tolist() == [
        [p, r] for p in (1, 3) for r in (1, 2, 3)
    ]
    best = table[table["rank"] == 1]
    assert best["token"].tolist() == ["tomatoes", "parmesan"]
    assert 1.8 < best["amount"].iloc[0] < 4.5 < best["amount"].iloc[1] < 12


def test_lists_texts_and_tables_agree_and_a_blanks_amount_is_not_read(trained):
    tokens = ["pasta", None, "basil"]
    pd.testing.assert_frame_equal(
        trained.fill_mask("pasta [MASK] basil"), trained.fill_mask(tokens)
    )
    events = pd.DataFrame(dict(customer_id=7, time=[1, 2, 3], token=tokens, amount=[1.6, 999, 1]))
    expected = trained.fill_mask(tokens, [1.6, None, 1])
    pd.testing.assert_frame_equal(trained.fill_mask(events[::-1]), expected)


def test_predict_next_is_fill_mask_on_one_more_event(trained, unseen):
    table = trained.predict_next(unseen, k=2)
    assert table["customer_id"].tolist() == np.repeat(np.arange(200), 2).tolist()
    one = unseen[unseen["customer_id"] == 3]
    expected = trained.fill_mask([*one["token"], None], [*one["amount"], None], k=2)
    own = table[table["customer_id"] == 3].drop(columns="customer_id").reset_index(drop=True)
    pd.testing.assert_frame_equal(own, expected, atol=1e-4)
    assert trained.predict_next(["salmon", "lemons"])["token"][0] == "dill"


def test_score_finds_the_planted_anomalies(trained, unseen):
    surprise = trained.score(unseen)["surprise"]
    for kind in ("product", "amount"):
        rows = unseen["anomaly_kind"].isin([kind, "none"])
        assert roc_auc_score(unseen["anomaly"][rows], surprise[rows]) > 0.95


def test_score_is_in_input_order_with_each_event_hidden_alone(trained, unseen):
    events = unseen[:60].assign(time=np.arange(60)).set_axis([f"row {i // 2}" for i in range(60)])
    scores, order = trained.score(events), np.random.default_rng(0).permutation(60)
    assert scores.index.equals(events.index) and scores["token"].equals(events["token"])
    pd.testing.assert_frame_equal(trained.score(events.iloc[order]), scores.iloc[order], atol=1e-4)
    guesses = trained.fill_mask(events.assign(token=events["token"].mask(np.arange(60) == 4)), k=99)
    own = guesses[guesses["token"] == events["token"].iloc[4]].iloc[0]
    found = scores.iloc[4][["token_surprise", "rank", "expected_amount"]].tolist()
    assert found == pytest.approx([-np.log(own["prob"]), own["rank"], own["amount"]], abs=1e-4)


def test_unknown_tokens_are_reported_and_surprising_and_rows_without_an_id_keep_their_place(
    trained,
):
    events = pd.DataFrame(dict(customer_id=[1, None, 1, 1], time=0, amount=2.0))
    with pytest.warns(MLTrainWarning, match="no id.*'caviar'"):
        scores = trained.score(events.assign(token=["pasta", "x", "caviar", "basil"]))
    assert scores["surprise"].isna().tolist() == [False, True, False, False]
    assert scores["surprise"].idxmax() == 2


def test_embeddings_tell_the_label_and_ignore_the_rest_of_the_batch(trained, unseen):
    vectors, labels = trained.embed(unseen), unseen.groupby("customer_id")["label"].first()
    assert vectors.index.equals(labels.index) and vectors.index.name == "customer_id"
    probe = LogisticRegression(max_iter=1000).fit(vectors[:100], labels[:100])
    assert probe.score(vectors[100:], labels[100:]) > 0.9
    alone = trained.embed(unseen[unseen["customer_id"] == 5])
    np.testing.assert_allclose(alone.loc[5], vectors.loc[5], atol=1e-5)


def test_an_embedding_covers_every_window_of_a_long_history():
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    ids = torch.randint(2, 30, (1, 24))
    expected = learn.model.eval().hidden(ids.view(3, 8)).mean((0, 1)).detach()
    np.testing.assert_allclose(learn.embed(ids).iloc[0], expected, atol=1e-5)


class LengthFirst(Tiny):
    def forward(self, ids):
        return self.out(self.hidden(ids).transpose(0, 1)).transpose(0, 1)


@pytest.mark.parametrize("build", [Tiny, LengthFirst, OwnLoss, tiny_bert])
def test_answers_of_a_users_model_equal_calling_it_by_hand(build):
    model, rows = build(), counting_rows(8)
    learn = masked_learner(loaders(), model, VOCAB, mask_fn=own_mask if build is OwnLoss else None)
    table, vectors = learn.fill_mask([5, None, 7], k=28), learn.embed(rows)
    assert model.training

    model.eval()
    output = model(torch.tensor([[5, 1, 7]]))
    probs = (output if isinstance(output, torch.Tensor) else output[0])[0, 1].softmax(0).detach()
    np.testing.assert_allclose(table["prob"], probs[table["token"].tolist()], atol=1e-6)
    assert sorted(table["token"]) == list(range(2, 30)) and table["prob"].is_monotonic_decreasing
    hidden = model.bert(rows, rows > 0)[0] if build is tiny_bert else model.hidden(rows)
    means = torch.stack([states[row > 0].mean(0) for states, row in zip(hidden, rows, strict=True)])
    np.testing.assert_allclose(vectors, means.detach(), atol=1e-5)


def test_a_text_is_split_by_the_models_own_tokenizer_also_after_loading():
    tokenizer = train_tokenizer("wordpiece")
    model = tiny_bert(len(tokenizer))
    dls = SequenceDataLoaders.from_tensors([list(range(3, 30))] * 4, tokenizer=tokenizer)
    masked_learner(dls, model).save_pretrained("saved")
    table = load_pretrained("saved", model).fill_mask("uncommon <mask> split")
    ids = tokenizer("uncommon <mask> split", return_tensors="pt")["input_ids"]
    probs = model(ids).logits[ids == tokenizer.mask_token_id][0].softmax(0).detach()
    expected = probs[tokenizer.convert_tokens_to_ids(table["token"].tolist())]
    np.testing.assert_allclose(table["prob"], expected, atol=1e-6)


def test_get_preds_has_one_row_for_each_target_and_agrees_with_validate(trained):
    history = list(trained.recorder.losses)
    probs, labels, best, losses = trained.get_preds(with_decoded=True, with_loss=True)
    record = dict(zip(trained.recorder.metric_names[2:], trained.validate(), strict=False))
    assert probs.shape == (len(labels), len(trained.tokenizer)) and labels.min() >= 3
    assert losses.mean().item() == pytest.approx(record["token_loss"], rel=1e-5)
    assert losses.mean().exp().item() == pytest.approx(record["perplexity"], rel=1e-5)
    assert (best == labels).float().mean().item() == pytest.approx(record["masked_accuracy"])
    torch.testing.assert_close(nn.functional.nll_loss(probs.log(), labels), losses.mean())
    assert trained.get_preds(0, act=lambda logits: logits.topk(3).indices)[0].shape[1] == 3
    assert trained.recorder.losses == history


def test_the_model_beats_the_baselines(trained):
    table = trained.compare_baselines()
    assert table["amount error"].idxmin() == "model"
    assert table["cross-entropy"]["model"] < 0.2 * table["cross-entropy"]["most frequent"]


@pytest.mark.slow
def test_series_without_tokens():
    steps = np.arange(20)[:, None] * 0.4 + np.random.default_rng(0).uniform(0, 7, (300, 1, 1))
    waves = np.concatenate([100 + 10 * np.sin(steps), np.cos(steps)], 2)
    learn = masked_learner(
        SequenceDataLoaders.from_tensors(None, waves, bs=8), seed=0, precision="fp32"
    )
    learn.fit_one_cycle(8)
    series = [None if i == 9 else list(step) for i, step in enumerate(waves[0])]
    filled = learn.fill_mask(None, series)
    assert list(filled.columns) == ["position", "value_0", "value_1"]
    assert filled.iloc[0, 1:].tolist() == pytest.approx(waves[0, 9], rel=0.02, abs=0.15)
    assert learn.predict_next(waves[0, :-1])["value_0"][0] == pytest.approx(waves[0, -1, 0], abs=3)
    waves[1, 7, 0] += 40
    assert learn.score(waves[:3])["surprise"].idxmax() == 27
    assert learn.embed(waves[:3]).shape == (3, 64)
    preds, truth = learn.get_preds()
    assert (preds - truth)[:, 0].abs().mean().item() == pytest.approx(learn.validate()[1], rel=1e-4)


def test_columns_named_like_the_answers_and_all_the_extras(shoppers):
    events = shoppers[:600].rename(columns={"amount": "rank", "customer_id": "position"})
    options = dict(cat_cols="anomaly_kind", static_cols="segment", time_features=True)
    dls = SequenceDataLoaders.from_events(events, "position", "token", "time", "rank", **options)
    learn = masked_learner(dls)
    columns = ["position_", "position", "rank", "token", "prob", "rank_", "anomaly_kind"]
    assert list(learn.predict_next(events).columns) == columns
    assert learn.score(events)["rank_"].tolist() == events["rank"].tolist()
    assert learn.fill_mask(["pasta", None])["prob"].between(0, 1).all()


def test_whole_number_tokens_are_tokens_and_not_ids(shoppers):
    events = shoppers.assign(token=shoppers["token"].factorize()[0] + 22_000)
    learn = masked_learner(shopper_loaders(events))
    assert learn.fill_mask([22_001, None]).equals(learn.fill_mask(["22001", None]))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda learn: learn.fill_mask(["pasta", "basil"]), "no blank"),
        (lambda learn: learn.fill_mask([]), "empty"),
        (lambda learn: learn.fill_mask(["pasta", None], [1.0]), "has 2 events"),
        (lambda learn: learn.fill_mask(["pasta", None], [[1, 2], [3, 4]]), "comes with 2 values"),
        (lambda learn: learn.fill_mask([None], k=0), "k=0"),
        (lambda learn: learn.embed("missing.csv"), "no file"),
        (lambda learn: learn.score(pd.DataFrame({"customer_id": [1]})), "no column 'token'"),
        (lambda _: masked_learner(loaders(), OwnLoss(), mask_fn=own_mask).embed([5]), "vocab="),
    ],
)
def test_refusals(trained, ask, message):
    with pytest.raises(MLTrainError, match=message):
        ask(trained)


class Priced(nn.Module):
    """Mixes all positions, padding too, and has its own names for two kinds of amount."""

    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(30, 3), nn.Linear(3, 30)

    def forward(self, ids, prices=None, sizes=None):
        x = self.table(ids) + torch.cat([prices[..., None], sizes], 2)
        return self.out(x + x.mean(1, keepdim=True))


def test_a_users_amounts_reach_their_parameters_and_no_row_is_padded():
    batches = [(torch.full((4, n), 5), torch.rand(4, n), torch.rand(4, n, 2)) for n in (3, 6)]
    model = Priced()
    learn = masked_learner(DataLoaders(batches), model, VOCAB)
    values = torch.rand(1, 2, 3)
    rows = pd.Series([[5, 6], [7] * 5], index=["short", "long"])
    vectors = learn.embed(rows, values=[values[0], torch.rand(5, 3)])
    expected = 2 * (model.table(torch.tensor([5, 6])) + values[0]).mean(0)
    np.testing.assert_allclose(vectors.loc["short"], expected.detach(), atol=1e-5)
