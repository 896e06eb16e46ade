"""Every tutorial runs as written, with smaller sizes, and `check` finds nothing in what it trains.

As in papermill, the sizes are set after the cell tagged `parameters`. A cell tagged `full-size`
makes a claim that needs all the data or the real model, and only `tools/run_notebooks.py` runs it.
"""

import json
from functools import partial, partialmethod
from pathlib import Path

import pytest
import transformers
from hub import tiny

from mltrain.all import Learner, check, simulate_shoppers
from mltrain.learner.base import BaseLearner

ROOT = Path(__file__).parents[1]
TUTORIALS = sorted(ROOT.glob("nbs/tutorials/*.ipynb"))
STAND_IN = "tiny-bert"  # For a model from the hub
SMALLER = {
    "01": dict(n_households=14, n_train=10),
    "02": dict(n_households=30, n_compared=200),
    "03": dict(n_customers=60, n_epoch=2, save_every=2, stop_after=5, max_steps=20, n_processes=1),
    "05": dict(name=STAND_IN),
    "06": dict(n_households=40, spacing="56D"),
    "08": dict(n_reviews=200, n_trials=3),
    "09": dict(name=STAND_IN, n_logs=12),
    "11": dict(n_customers=60, n_series=16),
    "12": dict(n_shoppers=60, n_epoch=1),
    "13": dict(n_households=30, n_epoch=1),
    "14": dict(n_sessions=200, n_epoch=1),
    "15": dict(n_customers=40, n_epoch=1),
}


@pytest.fixture(autouse=True)
def short_lr_find(monkeypatch):
    monkeypatch.setattr(BaseLearner, "lr_find", partialmethod(BaseLearner.lr_find, num_it=20))


def save_stand_in(text):
    tokenizer = transformers.BertTokenizer().train_new_from_iterator(
        [text], 2000, show_progress=False
    )
    tiny(head="Model", size=len(tokenizer), max_position_embeddings=512).save_pretrained(STAND_IN)
    tokenizer.save_pretrained(STAND_IN)


def run_tutorial(path, sizes):
    """Run the cells, with `sizes` in place of the parameters, and return the variables."""
    cells = [
        ("".join(cell["source"]), cell["metadata"].get("tags", []))
        for cell in json.loads(path.read_text("utf-8"))["cells"]
        if cell["cell_type"] == "code"
    ]
    assert sum("parameters" in tags for _, tags in cells) == 1 or not sizes
    if STAND_IN in sizes.values():
        save_stand_in("\n".join(code for code, _ in cells))
    space = {"__name__": "__main__"}
    for number, (code, tags) in enumerate(cells, 1):
        known = set(space)
        if not (sizes and "full-size" in tags):
            exec(compile(code, f"{path.name}, code cell {number}", "exec"), space)
        if "parameters" in tags:
            assert set(sizes) <= set(space) - known, "The tutorial has no such parameter."
            space |= sizes
    return space


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs_and_its_set_ups_are_healthy(path, monkeypatch):
    fit, trained, findings = Learner.fit, [], []

    def check_and_fit(learn, *args, **kwargs):
        rehearsed = "lr_finder" in repr(getattr(kwargs.get("cbs"), "name", "")) or not len(
            learn.dls.valid
        )
        if not rehearsed and not any(learn is other for other in trained) and len(trained) < 3:
            trained.append(learn)
            findings.extend(check(learn).findings)
        fit(learn, *args, **kwargs)

    monkeypatch.setattr(Learner, "fit", check_and_fit)
    space = run_tutorial(path, SMALLER.get(path.name[:2], {}))
    if not trained:
        assert isinstance(space["learn"], BaseLearner)
        findings += space["learn"].check().findings
    assert findings == []


def test_the_readmes_first_example_runs(monkeypatch):
    code = (ROOT / "README.md").read_text("utf-8").split("```python\n")[1].split("```")[0]
    monkeypatch.setattr("mltrain.all.simulate_shoppers", partial(simulate_shoppers, 12))
    exec(code, space := {})
    assert len(space["learn"].history) == 5 and len(code.splitlines()) == 5
