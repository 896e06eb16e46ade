"""Every tutorial runs, cut down where it is slow, and `check` finds nothing in what it trains."""

import ast
import json
from pathlib import Path

import pytest
import transformers
from hub import tiny

from mltrain.all import Learner, check
from mltrain.learner.base import BaseLearner

TUTORIALS = sorted(Path(__file__).parents[1].glob("nbs/tutorials/*.ipynb"))
SMALLER = {
    "01": {"<= 250": "<= 40", "rows[:225]": "rows[:30]", "rows[225:]": "rows[30:]"},
    "02": {
        "<= 300": "<= 30",
        "max_events=2000": "max_events=200",
        "lr_find()": "lr_find(num_it=20)",
    },
    "03": {
        "(400)": "(250)",
        "fit_warmup(4,": "fit_warmup(2,",
        "max_steps=1000": "max_steps=20",
        "launch(train_together, n_processes)": "launch(train_together, n_processes := 1)",
    },
    "04": {"lr_find()": "lr_find(num_it=20)"},
    "06": {"<= 700": "<= 100"},
    "08": {"n_trials=10": "n_trials=3"},
    "09": {"k=160": "k=12"},
    "11": {
        "(600)": "(60)",
        "(200, 1, 1)": "(16, 1, 1)",
        "picker(learn)": "picker(learn, num_it=9)",
    },
}
# On so little data, or with a tiny model in place of the hub's, these claims need not hold.
UNTRAINED = {
    "02": ("idxmin", "nlargest"),
    "05": ("positive",),
    "06": ("validate",),
    "09": ("replace the belt",),
}


def stand_in_for_the_hub(text):
    """A folder of the model's name is found before the hub."""
    if (name := "sentence-transformers/all-MiniLM-L6-v2") in text:
        tokenizer = transformers.BertTokenizer().train_new_from_iterator(
            [text], 2000, show_progress=False
        )
        tiny(head="Model", size=len(tokenizer), max_position_embeddings=512).save_pretrained(name)
        tokenizer.save_pretrained(name)


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
@pytest.mark.parametrize("path", TUTORIALS, ids=lambda path: path.stem)
def test_a_tutorial_runs_and_its_set_ups_are_healthy(path, monkeypatch):
    cells = json.loads(path.read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    for old, new in SMALLER.get(number := path.name[:2], {}).items():
        assert old in code
        code = code.replace(old, new)
    stand_in_for_the_hub(code)
    tree, fit, trained, findings = ast.parse(code), Learner.fit, [], []
    tree.body = [
        line
        for line in tree.body
        if not isinstance(line, ast.Assert)
        or not any(word in ast.unparse(line) for word in UNTRAINED.get(number, ()))
    ]

    def check_and_fit(learn, *args, **kwargs):
        rehearsed = "lr_finder" in repr(getattr(kwargs.get("cbs"), "name", "")) or not len(
            learn.dls.valid
        )
        if not rehearsed and not any(learn is other for other in trained) and len(trained) < 3:
            trained.append(learn)
            findings.extend(check(learn).findings)
        fit(learn, *args, **kwargs)

    monkeypatch.setattr(Learner, "fit", check_and_fit)
    exec(compile(tree, path.name, "exec"), space := {"__name__": "__main__"})
    if not trained:
        assert isinstance(space["learn"], BaseLearner)
        findings += space["learn"].check().findings
    assert findings == []


def test_the_readmes_first_example_runs():
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    code = readme.split("```python\n")[1].split("```")[0]
    exec(code.replace("simulate_shoppers()", "simulate_shoppers(12)"), space := {})
    assert len(space["learn"].history) == 5 and len(code.splitlines()) == 5
