"""Seeded fits give the losses and answers that the first release gave, and its imports work.

`tests/saved/recorded-v1` was written by running this file with commit 3f9c207 on the path. It is
never written again: when a default changes, the job here pins the old setting.
"""

import json
import pickle
from importlib import import_module
from io import StringIO
from pathlib import Path

import pandas as pd
import public_api
import pytest
import torch
from factories import FACTORIES
from helpers import VOCAB, OwnLoss, Tiny, counting_rows, loaders, own_mask
from hub import tiny

import mltrain.all as ml
import mltrain.trainer

FOLDER = Path(__file__).parent / "saved/recorded-v1"
pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")


def own(model, **options):
    return ml.masked_learner, lambda: (loaders(48), [[5, 6, 7, 8]]), model, options, "score"


JOBS = FACTORIES | {
    "own model": own(lambda: Tiny(dropout=0.1), vocab=VOCAB, accumulate=2),
    "own loss and masks": own(OwnLoss, vocab=VOCAB, mask_fn=own_mask),
}


def outcome(name):
    factory, data, model, options, method = JOBS[name]
    if factory is ml.classifier_learner:
        options = options | {"aggregates": False}
    ml.set_seed(0)
    dls, src = data()
    learn = factory(dls, model and model(), precision="fp32", seed=0, **options)
    learn.fit_one_cycle(2, 3e-3)
    return {
        "losses": learn.history["loss"].tolist(),
        "columns": list(learn.recorder.metric_names),
        "scores": list(learn.validate()),
        "answers": pd.DataFrame(getattr(learn, method)(src)).to_csv(),
    }


def draws():
    """Other builds of torch, such as those without MKL, draw other numbers from one seed."""
    ml.set_seed(0)
    first = sum(p.detach().abs().sum() for p in tiny().parameters())
    return [float(first), int(torch.dropout(torch.arange(999.0), 0.5, True).sum())]


def stock_learner():
    ml.set_seed(0)
    cbs = [ml.MaskTokensCallback(VOCAB, 0.3, ml.Spans(2)), ml.AccumulateCallback(2)]
    cbs += [ml.TargetsOnlyCallback(), ml.ClipCallback(), ml.PrecisionCallback("fp32")]
    model = ml.SequenceEncoder(ml.EncoderConfig(len(VOCAB), width=8, n_layers=1))
    options = dict(metrics=ml.MaskedAccuracy(), splitter=ml.layer_groups, cbs=cbs)
    return ml.Learner(loaders(48), model, ml.TokenValueLoss(), **options)


def public_things():
    things = [getattr(m, name) for m in (ml, mltrain.trainer) for name in m.__all__]
    return filter(public_api.is_ours, things + public_api.RETURNED)


def record():
    FOLDER.mkdir()
    (learn := stock_learner()).fit(1)
    recorded = {
        "draws": draws(),
        "fits": {name: outcome(name) for name in JOBS},
        "paths": sorted({f"{x.__module__}.{x.__name__}" for x in public_things()}),
        "exported": list(learn.validate(dl=[counting_rows(8)])),
    }
    (FOLDER / "recorded.json").write_text(json.dumps(recorded, indent=1))
    learn.dls = ml.DataLoaders([], [])
    (FOLDER / "learner.pkl").write_bytes(pickle.dumps(learn))


@pytest.fixture(scope="module")
def recorded():
    return json.loads((FOLDER / "recorded.json").read_text())


@pytest.mark.parametrize("name", JOBS)
def test_a_seeded_fit_gives_the_recorded_losses_and_answers(name, recorded):
    if draws() != pytest.approx(recorded["draws"], rel=1e-5):
        pytest.skip("these libraries draw other random numbers")
    found, expected = outcome(name), recorded["fits"][name]
    assert found["columns"] == expected["columns"]
    for part in ("losses", "scores"):
        assert found[part] == pytest.approx(expected[part], rel=2e-4), part
    now, then = (pd.read_csv(StringIO(x["answers"])) for x in (found, expected))
    now = now.drop(columns="cat_surprise", errors="ignore")  # The first release had none.
    pd.testing.assert_frame_equal(now, then, rtol=2e-3, atol=2e-4)


def test_each_public_name_is_imported_from_where_it_was_defined(recorded):
    now = {x.__name__: x for x in public_things()}
    for path in recorded["paths"]:
        module, name = path.rsplit(".", 1)
        assert getattr(import_module(module), name) is now[name], path
        assert name in import_module(module).__all__, path


def test_a_pickled_stock_learner_validates_as_it_did_and_trains_on(recorded):
    learn = pickle.loads((FOLDER / "learner.pkl").read_bytes())
    learn.dls = loaders(48)
    assert list(learn.validate(dl=[counting_rows(8)])) == pytest.approx(recorded["exported"], 1e-4)
    before = learn.validate()[0]
    learn.fit(2, 1e-2)
    assert learn.validate()[0] < before


if __name__ == "__main__":
    torch.set_num_threads(1)
    record()
