"""Exported models of the next event and of labels on events, against the predictor."""

import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn

from mltrain.all import (
    Objective,
    SequenceDataLoaders,
    load_predictor,
    next_event_learner,
    objective_learner,
    simulate_cards,
    tagger_learner,
)

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
CARDS, SMALL = simulate_cards(12, fraud_rate=0.05), dict(width=8, n_layers=1, n_heads=2)
NEW = simulate_cards(3, seed=1).drop(columns="is_fraud").groupby("card").head(30)[:65]
REQUESTS = [NEW.sample(frac=1, random_state=0), NEW[:5], NEW[:1]]


def exported(factory, **options):
    """A predictor with random weights, and a function that runs its ONNX file."""
    roles = "card", "shop", "time", "amount"
    dls = SequenceDataLoaders.from_events(
        CARDS, *roles, cat_cols="country", basket_every="1D", max_len=8, valid_pct=0.3, **options
    )
    learn = factory(dls, config=SMALL, seed=0)
    for param in learn.model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    if factory is tagger_learner:
        learn.set_threshold(prob=0.05)
    predictor = load_predictor(learn.save_pretrained("model"), device="cpu")
    session = onnxruntime.InferenceSession(predictor.export_onnx("model.onnx"))
    return predictor, lambda x: session.run(None, {y.name: x[y.name] for y in session.get_inputs()})


@pytest.mark.slow
def test_the_next_step_is_that_of_the_predictor_at_any_size():
    predictor, run = exported(next_event_learner)
    for table in REQUESTS:
        batch, ids = predictor.onnx_inputs(table)
        (logits, waits), expected = run(batch), predictor.predict_next(table, k=3)
        best = torch.from_numpy(logits).softmax(1).topk(3)
        assert predictor.tokenizer.decode(best.indices.flatten()) == expected["token"].tolist()
        np.testing.assert_allclose(best.values.flatten(), expected["prob"], 1e-3)
        np.testing.assert_allclose(waits.repeat(3), expected["wait"].dt.total_seconds(), 1e-3)
        assert ids.repeat(3).tolist() == expected["card"].tolist()


@pytest.mark.slow
def test_labels_on_events_are_those_of_the_predictor_at_any_size():
    predictor, run = exported(tagger_learner, event_label_col="is_fraud")
    for table in REQUESTS:
        batch, _ = predictor.onnx_inputs(table)
        (logits, decided), own = run(batch), batch["event"] >= 0
        rows = batch["event"][own]
        assert sorted(rows) == list(range(len(table)))
        expected = predictor.predict(table).iloc[rows]
        probs = torch.from_numpy(logits[own]).softmax(1)[:, 1]
        np.testing.assert_allclose(probs, expected["prob_True"], 1e-3)
        assert decided[own].tolist() == expected["label"].tolist()


def rows_of_tokens():
    return SequenceDataLoaders.from_events(CARDS, "card", "shop", "time", max_len=8, valid_pct=0.3)


def run_file(learn, table):
    session = onnxruntime.InferenceSession(learn.export_onnx("model.onnx"))
    batch, ids = learn.predictor.onnx_inputs(table)
    return session.run(None, {x.name: batch[x.name] for x in session.get_inputs()}), batch, ids


def test_a_causal_model_of_your_own_gives_the_next_token_at_each_rows_end():
    class Summed(nn.Module):
        def __init__(self, n_tokens):
            super().__init__()
            self.table, self.out = nn.Embedding(n_tokens, 8), nn.Linear(8, n_tokens)

        def forward(self, ids):
            return self.out(self.table(ids).cumsum(1))

    dls = rows_of_tokens()
    learn = next_event_learner(dls, Summed(dls.tokenizer.vocab.size), precision="fp32")
    (logits,), batch, _ = run_file(learn, NEW)
    last = logits[np.arange(len(logits)), batch["attention_mask"].sum(1) - 1]
    last[:, ~dls.tokenizer.vocab.tables(torch.device("cpu"))[0].numpy()] = -np.inf
    expected = learn.predict_next(NEW, k=1)["token"].tolist()
    assert dls.tokenizer.decode(last.argmax(1)) == expected


@pytest.mark.slow
def test_an_objective_of_your_own_gives_its_answers():
    class First(Objective):
        def prepare(self, batch, model):
            return {"input_ids": batch["input_ids"]}, {"ids": batch["input_ids"]}

        def losses(self, pred, ids):
            return pred["logits"].square().flatten()

        def answers(self, model, batch):
            logits = model(batch["input_ids"], batch["attention_mask"])["logits"]
            return {"first": logits[:, 0, 3]}

    learn, short = objective_learner(rows_of_tokens(), First(), precision="fp32"), NEW[::5]
    (found,), _, ids = run_file(learn, short)
    np.testing.assert_allclose(found, learn.predict(short)["first"][ids], atol=1e-4)
