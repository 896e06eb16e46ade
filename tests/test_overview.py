"""What a learner, and whatever else a user holds, shows when it is printed."""

import html
import re
from functools import partial

import pandas as pd
import pytest
import torch
from factories import FACTORIES
from helpers import VOCAB, OwnLoss, Tiny, changed, loaders, own_mask, shopper_loaders, weights
from hub import tiny
from test_objective import Odd

from mltrain.all import (
    MaskedLearner,
    SequenceDataLoaders,
    Trainer,
    TrainingArguments,
    classifier_learner,
    load_predictor,
    load_pretrained,
    masked_learner,
    next_event_learner,
    objective_learner,
    simulate_shoppers,
    tagger_learner,
)
from mltrain.learner.overview import joined

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SMALL, EVENTS = dict(width=16, n_layers=3), simulate_shoppers(16)
NOT_YET = "found at the first fit, or by show_groups()"
ROWS = torch.tensor([[2, 3, 4, 5]])


def on_events(**options):
    return shopper_loaders(EVENTS, valid_pct=0.3, **options), EVENTS[:30]


def causal():
    return tiny("Bert", "LMHeadModel", size=60, is_decoder=True, max_position_embeddings=64)


ALIKE = ("numbers of events", "several classes", "classes of texts")
JOBS = {name: job[:4] for name, job in FACTORIES.items() if name not in ALIKE} | {
    "next event": (next_event_learner, on_events, None, {}),
    "next token": (next_event_learner, on_events, causal, {}),
    "event labels": (tagger_learner, partial(on_events, event_label_col="anomaly"), None, {}),
    "own objective": (lambda dls, _, **x: objective_learner(dls, Odd(), **x), on_events, None, {}),
    "own model": (masked_learner, lambda: (loaders(), ROWS), Tiny, {"vocab": VOCAB}),
    "own masking": (masked_learner, lambda: (loaders(), None), OwnLoss, {"mask_fn": own_mask}),
}
JOBS["classes of events"] = (*JOBS["classes of events"][:3], {"aggregates": False})


def row(learn, label):
    return re.search(rf"^  {label} +(.*)", repr(learn), re.M)[1]


def suggested(learn):
    return re.findall(r"(learn\.\w+\(.*?\)) +#", repr(learn))


def run_suggested(learn, new_data, skipped=()):
    """With fewer steps, which changes nothing about whether a call works."""
    for call in (calls := suggested(learn)):
        call = call.replace("lr_find()", "lr_find(num_it=12)").replace("(3)", "(1)")
        if not call.startswith(skipped):
            eval(call, {"learn": learn, "new_data": new_data})
    return calls


@pytest.mark.slow
@pytest.mark.parametrize("name", JOBS)
def test_the_overview_is_true_and_its_calls_run(name):
    factory, data, model, options = JOBS[name]
    dls, new_data = data()
    if name != "own objective" and model is None:
        options = options | {"config": SMALL}
    learn = factory(dls, model and model(), precision="fp32", **options)
    groups = row(learn, "groups")
    assert row(learn, "training") == "no fit yet" and "last scores" not in repr(learn)
    assert row(learn, "size").startswith(f"{sum(p.numel() for p in learn.model.parameters()):,} ")
    assert row(learn, "model") and row(learn, "objective")
    real = joined(list(learn.show_groups().index))
    must_run = name in ("own model", "own masking", "long pairs")
    assert groups == (NOT_YET if must_run else f"{real}; frozen: none")

    common = () if name in ("masked events", "own masking") else ("learn.check", "learn.lr_find")
    assert len(run_suggested(learn, new_data, common)) == 3  # All kinds share those two methods.
    assert row(learn, "groups") == f"{real}; frozen: none"
    loss = learn.recorder.values[-1][1]
    assert row(learn, "last scores").startswith(f"valid_loss {loss:.4g}")
    assert len(run_suggested(learn, new_data)) >= 3
    text = html.unescape(re.sub("<.*?>", "", learn._repr_html_()))
    assert all(part in text for part in (row(learn, "size"), *suggested(learn)))

    own = {"objective": Odd()} if name == "own objective" else {}
    loaded = load_pretrained("my-model", model() if model in (Tiny, OwnLoss) else None, **own)
    assert row(loaded, "training") == "loaded, without data"
    assert len(run_suggested(loaded, new_data)) == (name != "own masking")


def test_frozen_groups_are_named_and_counted():
    learn = masked_learner(on_events()[0], config=SMALL)
    learn.freeze_to(3)
    table = learn.show_groups()
    assert row(learn, "groups") == "embeddings, blocks 1-3, head; frozen: embeddings, blocks 1-2"
    assert row(learn, "size").endswith(f", {table.weights[table.frozen].sum():,} of them frozen")


def test_printing_runs_nothing_and_changes_nothing():
    learn, calls = masked_learner(on_events()[0], config=SMALL), []
    learn.model.register_forward_pre_hook(lambda *_: calls.append(1))
    before = weights(learn.model), torch.get_rng_state(), learn.dls.train.epoch, set(vars(learn))
    assert str(learn) == repr(learn) and learn._repr_html_()
    assert not calls and learn.opt is None and not changed(learn.model, before[0])
    assert torch.get_rng_state().equal(before[1])
    assert (learn.dls.train.epoch, set(vars(learn))) == before[2:]


def test_a_broken_learner_still_prints():
    assert repr(MaskedLearner.__new__(MaskedLearner)) == "MaskedLearner"
    learn = masked_learner(on_events()[0], config=SMALL)
    learn.model = None
    assert "size" not in repr(learn) and "fill in hidden events" in learn._repr_html_()


def test_the_users_text_stays_text_and_no_colour_is_set():
    table = pd.DataFrame({"<i>": ["a b", "c d"] * 10, "y": ["<script>", "$x$ & y"] * 10})
    learn = classifier_learner(SequenceDataLoaders.from_texts(table, "<i>", "y"), config=SMALL)
    page = learn._repr_html_()
    assert "&lt;script&gt;" in page and "<script>" not in page and "mathjax_ignore" in page
    assert "color" not in page and "background" not in page


def test_nothing_that_a_user_holds_prints_as_an_address():
    dls, _ = on_events()
    learn = masked_learner(dls, config=SMALL)
    learn.fit(1)
    trainer = Trainer(torch.nn.Linear(2, 1), TrainingArguments("out"))
    held = [dls, dls.train, dls.train_ds, dls.tokenizer, dls.vocab, dls.summary(), learn.spec]
    held += [learn, learn.objective, learn.loss_func, learn.metrics, learn.opt, learn.cbs]
    held += [load_predictor(learn.save_pretrained("model")), learn.check()]
    held += [trainer, trainer.learn, trainer.args, trainer.state]
    assert [type(x).__name__ for x in held if " at 0x" in repr(x) + str(x)] == []
    assert "Linear" in repr(trainer) and "Linear" in repr(trainer.learn)
