"""Exported models of the next event and of labels on events, against the predictor."""

import numpy as np
import onnxruntime
import pytest
import torch

from mltrain.all import (
    SequenceDataLoaders,
    load_predictor,
    next_event_learner,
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
