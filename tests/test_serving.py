"""A predictor in production: old folders, pickles, threads and what it imports."""

import inspect
import pickle
import random
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cloudpickle
import pandas as pd
import pytest
import torch
from hub import review_loaders, tiny
from saved_forms import EVENTS, FORMS, SAVED, TEXTS, answers
from torch.backends import mha

from mltrain.all import MLTrainWarning, classifier_learner
from mltrain.core.modes import unfused_layers
from mltrain.inference import Predictor, load_predictor
from mltrain.learner.objective import ObjectiveLearner
from mltrain.read import times

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")


def served(form):
    return load_predictor(SAVED / form, FORMS[form][0](), device="cpu")


def at_once(calls):
    """The results of `calls`, each from a thread of its own, with many switches between them."""
    start, usual = threading.Barrier(len(calls)), sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(calls)) as pool:
            return list(pool.map(lambda call: (start.wait(), call())[1], calls))
    finally:
        sys.setswitchinterval(usual)


@pytest.mark.slow
@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_learners_answers_after_pickling_and_from_threads(form):
    ask, expected = FORMS[form][1], answers(form)
    first = served(form)
    pd.testing.assert_frame_equal(ask(first), expected, atol=1e-6)
    second = pickle.loads(pickle.dumps(first))
    for found in at_once([lambda: ask(first), lambda: ask(second), lambda: ask(second)]):
        pd.testing.assert_frame_equal(found, expected, atol=1e-6)


def test_a_pickled_predictor_still_spells_out_special_tokens():
    first, text = served("classifiers-v1/hf"), ["the [PAD] was dull"]
    expected = first.tokenizer.pieces(text)[0].ids.tolist()
    assert pickle.loads(pickle.dumps(first)).tokenizer.pieces(text)[0].ids.tolist() == expected


def test_different_answers_of_a_model_in_training_mode_do_not_disturb_each_other():
    learn = classifier_learner(review_loaders(), tiny(), pool="mean", pool_layers=2, dropout=0.5)
    predictor = learn.predictor
    learn.model.train()
    calls = [lambda: predictor.predict(TEXTS), lambda: predictor.embed(TEXTS * 4)] * 8
    expected = [call() for call in calls[:2]] * 8
    assert all(map(pd.DataFrame.equals, at_once(calls), expected))
    assert all(part.training for part in learn.model.modules())


def test_overlapping_blocks_keep_torchs_layers_unfused_until_the_last_ends():
    first, second = unfused_layers(), unfused_layers()
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)
    assert not mha.get_fastpath_enabled()
    second.__exit__(None, None, None)
    assert mha.get_fastpath_enabled()


def in_another_thread(call):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(call).result()


def test_numbers_that_another_thread_draws_during_an_answer_are_not_drawn_again():
    predictor, drawn = served("v2"), []

    def draw():
        drawn.append((random.random(), float(torch.rand(()))))

    predictor.model.register_forward_hook(lambda *_: in_another_thread(draw))
    predictor.embed([["milk", "bread"]])
    draw()
    assert len(drawn) == 2 and not set(drawn[0]) & set(drawn[1])


def test_a_notice_is_heard_while_another_thread_reads_times(monkeypatch):
    first, second, parse = served("classifiers-v1/events"), served("v2"), times._as_it_looks

    def parse_beside_an_answer(*args):
        in_another_thread(lambda: second.embed([["milk", "a new thing"]]))
        return parse(*args)

    monkeypatch.setattr(times, "_as_it_looks", parse_beside_an_answer)
    with pytest.warns(MLTrainWarning, match="a new thing"):
        before = list(warnings.filters)
        first.predict(EVENTS)
        assert warnings.filters == before


CHILD = """
import io, pickle, sys
from mltrain.inference import load_predictor

class Terminal(io.StringIO):
    def isatty(self):
        return True

sys.stdout = Terminal()
for folder, model, ask in pickle.loads(open("calls", "rb").read()):
    assert len(ask(load_predictor(folder, model)))
drew = "|---" in sys.stdout.getvalue()
print(drew, *{"fastai", "matplotlib", "IPython"} & set(sys.modules), file=sys.__stdout__)
"""


@pytest.mark.slow
def test_no_answer_imports_fastai_matplotlib_or_ipython_even_in_a_terminal():
    rows, events, texts = [["milk", "bread", "milk"]], pd.read_csv(EVENTS), TEXTS
    calls = [
        ("v2", lambda x: x.fill_mask(["milk", None])),
        ("v2", lambda x: x.embed(rows)),
        ("v1", lambda x: x.score(events)),
        ("models-v2/next", lambda x: x.predict_next(events)),
        ("models-v2/next", lambda x: x.recommend(events)),
        ("models-v2/next", lambda x: x.similar(x.token_vectors().index[0])),
        ("models-v2/next", lambda x: x.explain(events, budget=64, max_ids=1)),
        ("models-v2/anomalies", lambda x: x.anomalies([["connect", "login"]], rate=0.1)),
        ("models-v2/event-tagger", lambda x: x.predict(events)),
        ("models-v2/outcome", lambda x: x.explain(events, budget=64, max_ids=1)),
        ("classifiers-v1/events", lambda x: x.predict(rows * 700)),  # Enough for a bar
        ("classifiers-v1/hf", lambda x: x.predict(texts)),
        ("models-v1/tagger", lambda x: [x.entities(texts)]),
        ("models-v1/qa", lambda x: x.predict(["who?"] * 2, texts)),
        ("seq2seq-v1/model", lambda x: x.generate(texts)),
    ]
    Path("calls").write_bytes(cloudpickle.dumps([(SAVED / form, None, ask) for form, ask in calls]))
    done = subprocess.run([sys.executable, "-c", CHILD], capture_output=True, text=True)
    assert done.stdout == "True\n", done.stdout + done.stderr


def test_a_predictor_has_every_method_of_the_learners_that_takes_new_data():
    def below(kind):
        return [kind, *(x for child in kind.__subclasses__() for x in below(child))]

    for kind in (x for x in below(ObjectiveLearner) if x.__module__.startswith("mltrain.")):
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            takes = list(inspect.signature(method).parameters)[1:2]
            if takes in (["src"], ["tokens"], ["texts"], ["token"]):
                assert hasattr(Predictor, name) or name.startswith(("plot_", "show_", "explore_"))
