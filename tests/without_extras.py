"""tools/clean_install.py runs this where only mltrain's plain requirements are installed.

What needs no extra must work, and all else must say how to install what it lacks.
"""

import pkgutil
import shlex
import sys
from importlib import import_module, resources, util
from pathlib import Path

import pandas as pd

import mltrain
from mltrain.all import (
    MLTrainError,
    Rouge,
    SequenceDataLoaders,
    Trainer,
    TrainingArguments,
    classifier_learner,
    load_pretrained,
    masked_learner,
    search,
    to_long,
    to_seq2seq,
    uniform,
)

assert Path(mltrain.__file__).is_relative_to(sys.prefix), "This is not the installed copy."
assert not any(map(util.find_spec, ["ray", "transformers"])), "Extras are installed."
assert resources.files("mltrain").joinpath("py.typed").is_file()
for module in pkgutil.walk_packages(mltrain.__path__, "mltrain."):
    if not module.name.endswith((".on_ray", ".ray_trials")):  # `search` asks for Ray first.
        import_module(module.name)

assert len(load_pretrained("mltrain-model").embed("events.csv")) == 30  # From readme_examples.py
pd.read_csv("events.csv").to_parquet("events.parquet")
SequenceDataLoaders.from_events("events.parquet", "customer", "product")
genes = pd.DataFrame({"text": ["ACGT", "TTGA"] * 5, "label": [0, 1] * 5})
dls = SequenceDataLoaders.from_texts(genes, label_col="label")
encoder = masked_learner(dls)
learn = classifier_learner(dls, encoder)
learn.fine_tune(1)
rows = [{"input_ids": [3, 4, 5], "labels": 1}] * 4


def tune(backend):
    search(lambda params: masked_learner(dls), {"wd": uniform(0, 1)}, 1, 1, backend=backend)


def report():
    args = TrainingArguments("run", report_to="tensorboard")
    Trainer(learn.model, args, train_dataset=rows).train()


for package, attempt in [
    ("transformers", lambda: SequenceDataLoaders.from_texts(genes, tokenizer="some/model")),
    ("transformers", lambda: masked_learner(dls, "some/model")),
    ("transformers", lambda: classifier_learner(dls, "some/model")),
    ("transformers", lambda: to_long("some/model")),
    ("transformers", lambda: to_seq2seq("some/model")),
    ("peft", lambda: classifier_learner(dls, encoder, lora=2)),
    ("rouge-score", Rouge),
    ("onnxruntime", lambda: learn.export_onnx("model.onnx")),
    ("optuna", lambda: tune("optuna")),
    ("ray[tune]", lambda: tune("ray")),
    ("tensorboard", report),
]:
    try:
        attempt()
    except MLTrainError as error:
        python, *command = shlex.split(str(error).splitlines()[-1])
        assert (python, command[:3]) == (sys.executable, ["-m", "pip", "install"]), error
        assert package in [word.split(">=")[0] for word in command[3:]], error
        assert not any("mltrain" in word for word in command), error
    else:
        sys.exit(f"{package} was not asked for.")
