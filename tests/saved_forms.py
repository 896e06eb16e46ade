"""The folders in `saved/`: what opens each, and how to spoil a copy of one."""

import json
import shutil
from pathlib import Path

import pandas as pd
import torch
from helpers import Tiny

from mltrain.all import load_pretrained
from mltrain.trainer import Trainer, TrainingArguments

SAVED = Path(__file__).parent / "saved"
TEXTS = ["the plot was dull", "ada flew to new york"]
EVENTS = SAVED / "v1/scores.csv"


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.rnn = torch.nn.Embedding(9, 4), torch.nn.GRU(4, 9, batch_first=True)

    def forward(self, ids):
        return self.rnn(self.table(ids))[0]


def fill(learn):
    return learn.fill_mask("the [MASK] was dull", k=2)


# For each folder: the `model` that it needs, and a question that it answers with a table
FORMS = {
    "v1": (lambda: None, lambda learn: learn.score(EVENTS)),
    "v2": (lambda: None, lambda learn: learn.score(SAVED / "v2/scores.csv")),
    "models-v2/next": (
        lambda: None,
        lambda learn: learn.predict_next(EVENTS, k=3).astype({"customer_id": int, "wait": str}),
    ),
    "models-v2/next-token": (Recurrent, lambda learn: learn.recommend([[5, 6], [7]], k=2)),
    "models-v2/anomalies": (
        lambda: None,
        lambda learn: learn.anomalies(
            [["connect", "login"], ["login", "panic", "disconnect"]], rate=0.1
        ).reset_index(drop=True),
    ),
    "models-v2/event-tagger": (lambda: None, lambda learn: learn.predict(EVENTS)),
    "models-v2/outcome": (
        lambda: None,
        lambda learn: learn.predict(EVENTS, until="2024-03-01").reset_index(drop=True),
    ),
    "classifiers-v1/events": (lambda: None, lambda learn: learn.predict(EVENTS)),
    "classifiers-v1/hf": (lambda: None, lambda learn: learn.predict(TEXTS)),
    "classifiers-v1/adapter": (
        lambda: SAVED / "classifiers-v1/hf",
        lambda learn: learn.predict(TEXTS),
    ),
    "seq2seq-v1/model": (lambda: None, lambda learn: pd.DataFrame(learn.generate(TEXTS))),
    "models-v1/own": (Tiny, lambda learn: learn.fill_mask([5, None, 7], k=2)),
    "models-v1/words": (lambda: None, fill),
    "models-v1/masked": (lambda: None, fill),
    "models-v1/tagger": (lambda: None, lambda learn: learn.predict(TEXTS)),
    "models-v1/qa": (lambda: None, lambda learn: learn.predict(["who?"] * 2, TEXTS)),
    "models-v1/number-adapter": (
        lambda: SAVED / "models-v1/masked",
        lambda learn: learn.predict(TEXTS),
    ),
}


def opened(form, folder=None):
    return load_pretrained(folder or SAVED / form, FORMS[form][0]())


def answers(form, folder=None):
    return FORMS[form][1](opened(form, folder))


def copy_of(form, to="copy"):
    shutil.rmtree(to, ignore_errors=True)
    return Path(shutil.copytree(SAVED / form, to))


def edit(file, path, value):
    """Set an entry of a JSON file. `path` has dots between its keys."""
    part = data = json.loads(Path(file).read_text())
    *parents, last = path.split(".")
    for key in parents:
        part = part[int(key) if isinstance(part, list) else key]
    part[int(last) if isinstance(part, list) else last] = value
    Path(file).write_text(json.dumps(data))


class Line(torch.nn.Linear):
    def forward(self, x, labels):
        return ((super().forward(x)[:, 0] - labels) ** 2).mean()


def line_trainer(folder="out", **options):
    """The run in `saved/trainer-v1`."""
    torch.manual_seed(0)
    rows = [{"x": [x / 8], "label": x / 4 + 1} for x in range(-8, 8)]
    steps = dict(max_steps=6, save_steps=3, eval_steps=3, eval_strategy="steps")
    settings = dict(learning_rate=0.1, per_device_train_batch_size=4, disable_tqdm=True)
    args = TrainingArguments(folder, **steps | settings | options, load_best_model_at_end=True)
    return Trainer(Line(1, 1), args, None, rows, rows)
