"""`show_batch` and `show_results` on every kind of learner."""

import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from factories import FACTORIES
from helpers import VOCAB, Tiny, loaders
from torch import nn

from mltrain.all import (
    ClassificationInterpretation,
    CrossEntropyLossFlat,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    Objective,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
    next_event_learner,
    objective_learner,
    tagger_learner,
)

SMALL = dict(config=dict(width=16, n_layers=1), seed=0)
# Twelve shoppers, with five baskets of two each. Every amount is different, so it names its event.
N = np.arange(120)
EVENTS = pd.DataFrame({"id": N // 10, "item": [f"t{i}" for i in N * 5 % 7], "paid": N + 1.0})
EVENTS["time"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(N % 10 // 2 * (3 + N // 10), "D")
EVENTS["odd"] = N % 3 == 0
COLUMNS = "id", "item", "time", "paid"


def event_loaders(src=EVENTS, columns=COLUMNS, **options):
    with warnings.catch_warnings(action="ignore"):
        return SequenceDataLoaders.from_events(src, *columns, **{"basket_col": False} | options)


def listed(events):
    return [f"{row.item} ({row.paid:g})" for row in events.itertuples()]


def note(table):
    return " ".join(repr(table).split())


class Recurrent(nn.Module):
    def __init__(self, n):
        super().__init__()
        self.table, self.rnn, self.out = (
            nn.Embedding(n, 8),
            nn.GRU(8, 8, batch_first=True),
            nn.Linear(8, n),
        )

    def forward(self, input_ids):
        return self.out(self.rnn(self.table(input_ids))[0])


class Paid(Objective):
    def build(self, encoder):
        return nn.ModuleDict(dict(body=encoder, out=nn.Linear(encoder.config.width, 1)))

    def prepare(self, batch, model):
        return batch, dict(paid=batch["values"][:, 0])

    def forward(self, model, inputs):
        return model.out(model.body(**inputs, return_hidden=True))[:, 0, 0]

    def losses(self, pred, paid):
        return (pred - paid) ** 2


class ForEachRow(Paid):
    def answers(self, model, batch):
        return dict(guess=self.forward(model, batch))


class ForEachEvent(Paid):
    def answers(self, model, batch):
        return dict(guess=model.out(model.body(**batch, return_hidden=True))[..., 0])


def from_factory(name):
    factory, data, model, options, _ = FACTORIES[name]
    return factory(data()[0], model and model(), **options)


LEARNERS = {
    name: lambda name=name: from_factory(name)
    for name in ("masked events", "classes of texts", "tags", "answers", "long pairs")
} | {
    "next event": lambda: next_event_learner(event_loaders(valid_last=1), **SMALL),
    "own causal": lambda: next_event_learner(event_loaders(columns=COLUMNS[:3]), Recurrent(10)),
    "own loaders": lambda: masked_learner(loaders(), Tiny(), VOCAB),
    "event labels": lambda: tagger_learner(event_loaders(event_label_col="odd"), **SMALL),
    "own objective": lambda: objective_learner(event_loaders(), ForEachEvent()),
}


@pytest.mark.parametrize("name", LEARNERS)
def test_a_first_argument_from_two_up_counts_rows(name):
    learn = LEARNERS[name]()
    shown = learn.show_results(2)
    assert len(shown) == 2 and shown.equals(learn.show_results(1, None, 2))
    assert "Shown: 2 of" in note(shown) and "Shown: 2 of" in shown._repr_html_()
    assert not learn.show_results(0, max_n=2).equals(shown)
    assert len(learn.show_batch(1)) == 1 and "Shown: 1 of" in note(learn.show_batch(1))


def test_other_first_arguments_say_what_to_type():
    learn = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    assert len(learn.show_results(2)) == 2 and learn.show_results(1).equals(learn.show_results())
    for args, options in [([EVENTS], {}), ([], {"ds_idx": 5}), ([5], {"max_n": 3})]:
        with pytest.raises(MLTrainError, match=r"type learn.show_results\(5\)"):
            learn.show_results(*args, **options)


@pytest.mark.parametrize("kind", ["events", "baskets", "cached", "own model"])
def test_next_steps_stand_beside_their_past_and_what_predict_next_gives(kind, tmp_path):
    options, src = {"basket_col": kind != "events" and "time", "valid_last": 1}, EVENTS
    if kind == "cached":
        EVENTS.to_parquet(src := tmp_path / "events.parquet")
        options["cache_dir"] = tmp_path / "cache"
    if kind == "baskets":
        options["items"] = pd.DataFrame({"item": EVENTS["item"].unique(), "size": np.arange(7.0)})
    if own := kind == "own model":
        options["basket_col"] = False
    dls = event_loaders(src, COLUMNS[: 4 - own], **options)
    learn = next_event_learner(dls, Recurrent(10)) if own else next_event_learner(dls, **SMALL)
    shown, size = learn.show_results(3, k=2), 2 if options["basket_col"] else 1
    assert "3 of 12 steps" in note(shown)
    for id, row in shown.iterrows():
        events = EVENTS[EVENTS["id"] == int(id)]
        names, guesses = (
            events["item"].tolist() if own else listed(events),
            learn.predict_next(events[:-size], 2),
        )
        assert sorted(row["true"].split(", ")) == sorted(names[-size:])
        count, before = row["before"].split(") ", 1)
        assert count == f"({6 - size} earlier" and before.count("|") == size - 1
        assert sorted(before.replace(" |", ",").split(", ")) == sorted(names[-size - 4 : -size])
        assert row["wait"] == (f"{3 + int(id)} days" if size == 2 else "0 s")
        for i, guess in enumerate(guesses.itertuples(), 1):
            amount = "" if own else f" ({guess.paid:.4g})"
            assert row[f"guess {i}"] == f"{guess.token} {guess.prob:.0%}{amount}"
        assert (row["right"] == "✓") == (guesses["token"][0] in set(events["item"][-size:]))
    assert f"of {12 * (10 // size - 2)} steps" in note(learn.show_batch())


def test_baskets_are_the_columns_of_a_batch_and_the_ticks_of_causal_attention():
    learn = next_event_learner(dls := event_loaders(basket_col="time"), **SMALL)
    baskets = {frozenset(listed(part)) for _, part in EVENTS.groupby(["id", "time"])}
    cells = dls.show_batch(3).to_numpy()
    assert cells.shape == (3, 5) and {frozenset(x.split(", ")) for x in cells.ravel()} < baskets
    ax = learn.plot_attention(EVENTS, id=4)
    grid = ax.images[0].get_array()
    assert grid.shape == (5, 5) and not np.triu(grid, 1).any() and ax.get_ylabel() == "basket"
    np.testing.assert_allclose(grid.sum(1), 1, atol=1e-5)


def test_a_causal_model_on_own_loaders_is_shown_no_future():
    learn = next_event_learner(loaders(shuffle=False), Recurrent(len(VOCAB)), vocab=VOCAB)
    first = [str(x) for x in next(iter(learn.dls.valid))[0].tolist()]
    shown = learn.show_results(max_n=1000)
    assert shown["context"][1] == f"{first[0]}, {first[1]}, [?]" and shown["true"][1] == first[2]
    ids = next(iter(learn.dls.train))[0].tolist()
    assert f"▸ {ids[0]} → {ids[1]}" in repr(learn.show_masks())
    assert learn.show_batch(1, 2).iloc[0, 0] == f"{ids[0]}, {ids[1]} (and {len(ids) - 2} more)"


@pytest.mark.parametrize("cached", [False, True])
def test_an_outcome_is_shown_with_the_history_up_to_its_cutoff(cached, tmp_path):
    EVENTS.to_parquet(file := tmp_path / "events.parquet")
    cutoffs = pd.to_datetime(["2023-12-01", "2024-01-10", "2024-01-20", "2024-01-30"]).tolist()
    options = dict(target=Outcome("5D"), cutoffs=cutoffs, valid_pct=0.3)
    dls = event_loaders(file, cache_dir=tmp_path / "cache" if cached else None, **options)
    learn = classifier_learner(dls, **SMALL)
    results = learn.show_results(99)
    for shown, column in ((dls.show_batch(99, 6), "label"), (results, "true")):
        assert shown["cut-off"].nunique() == 3 and "any event within 5D" in note(shown)
        for id, row in shown.iterrows():
            events = EVENTS[EVENTS["id"] == int(id)]
            days = (events["time"] - row["cut-off"]).dt.days
            past = listed(events[days < 0])
            assert row["history"] == f"({len(past) - 6} earlier) " * (len(past) > 6) + ", ".join(
                past[-6:]
            )
            assert row["days since last"] == -days[days < 0].max()
            assert str(row[column]) == str(days.between(0, 4).any())
    answers = learn.predict(EVENTS, until=cutoffs[1])
    early = results[results["cut-off"] == cutoffs[1]]["prob_True"]
    assert early.tolist() == pytest.approx(answers["prob_True"][early.index].tolist(), abs=1e-5)
    ClassificationInterpretation.from_learner(learn).plot_top_losses(2)


def test_an_own_objective_shows_its_answers_or_else_its_targets_and_losses():
    dls = event_loaders(EVENTS.assign(valid=EVENTS["id"] > 8), valid_col="valid")
    new = EVENTS[EVENTS["id"] > 8]
    for objective in (ForEachRow(), ForEachEvent()):
        shown = (learn := objective_learner(dls, objective)).show_results(12)
        expected = learn.predict(new)["guess"][:12].tolist()
        assert shown["guess"].tolist() == pytest.approx(expected, abs=1e-5)
    assert shown["event"].tolist() == listed(new[:12]) and "12 of 30 events" in note(shown)
    paid, output, loss = objective_learner(dls, Paid()).show_results().to_numpy(float).T
    assert paid == pytest.approx(dls.valid.one_batch()["values"][:, 0].numpy(), abs=1e-3)
    assert loss == pytest.approx((paid - output) ** 2, abs=0.02)


@pytest.mark.parametrize("name", ["next event", "own causal", "own objective"])
def test_a_picture_for_other_learners_says_what_to_use(name):
    learn = LEARNERS[name]()
    with pytest.raises(MLTrainError, match="Interpretation"):
        ClassificationInterpretation.from_learner(learn)


@pytest.mark.parametrize("cached", [False, True])
def test_sequences_of_one_event_are_remarked_on_only_without_labels(cached, tmp_path):
    table = EVENTS[(N >= 10) | (N == 0)].assign(kind=lambda t: t["id"] % 2)
    table.to_parquet(file := tmp_path / "events.parquet")
    labels = [{}, {"label_col": "kind"}, {"event_label_col": "odd"}]
    for options in [*labels, {"target": Outcome("5D"), "cutoffs": "9D"}]:
        dls = event_loaders(file, cache_dir=tmp_path / "cache" if cached else None, **options)
        assert ("no neighbours" in " ".join(dls.notes)) == (not options)
    rows = [[5], [5, 6, 7], [6, 7]]
    assert not SequenceDataLoaders.from_tensors(
        rows, labels=torch.tensor([0, 1, 1]), valid_pct=0
    ).notes
