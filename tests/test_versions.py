"""`core.versions` with each newer feature taken away. `make test-oldest` has old libraries."""

import re
import runpy
import sys
import warnings
from configparser import ConfigParser
from datetime import datetime
from importlib import import_module
from importlib.util import find_spec
from inspect import signature
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from helpers import VOCAB, Tiny, changed, counting_rows, loaders, weights
from hub import tiny
from packaging.requirements import Requirement
from torch.nn.parallel import DistributedDataParallel

from mltrain.all import MLTrainError, MLTrainWarning, SequenceDataLoaders, masked_learner, set_seed
from mltrain.core import versions
from mltrain.models.attention_maps import attention_maps
from mltrain.read.times import read_times

ROOT = Path(__file__).parents[1]


def test_without_redispatch_function_a_fit_and_attention_maps_have_the_same_bits(monkeypatch):
    def results():
        set_seed(0)
        model = Tiny(dropout=0.2)  # Its checkpointed blocks draw their dropout twice.
        rows = counting_rows(512)  # So many that mltrain's kernels are used
        dls = loaders(collate=lambda _: rows)
        masked_learner(dls, model, VOCAB, checkpointing=True, max_steps=2, seed=0).fit(1)
        return model, attention_maps(model, lambda: model(rows[:1]), 8, 8)

    expected, maps = results()
    monkeypatch.delattr(torch.overrides, "redispatch_function", raising=False)
    found, same_maps = results()
    assert not changed(found, weights(expected)) and len(maps) == 2
    torch.testing.assert_close(same_maps, maps, atol=0, rtol=0)


def test_both_ways_of_asking_the_cpu_give_its_features(monkeypatch):
    monkeypatch.delattr(torch.cpu, "get_capabilities", raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_amx_tile_supported", lambda: False, raising=False)
    assert versions.cpu_features() == {"avx512_bf16": True, "amx_bf16": False}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"amx_bf16": True}, raising=False)
    assert versions.cpu_features() == {"amx_bf16": True}


def test_ddp_gets_the_keyword_that_it_has(monkeypatch):
    (name,) = versions.ddp_without_buffer_sync()
    assert name in DistributedDataParallel.__init__.__code__.co_varnames
    monkeypatch.setattr(versions, "DistributedDataParallel", lambda broadcast_buffers: None)
    assert versions.ddp_without_buffer_sync() == {"broadcast_buffers": False}


def test_variable_length_attention_is_used_only_if_torch_has_one_with_a_scale():
    name = "torch.nn.attention.varlen"
    has_scale = find_spec(name) and "scale" in signature(import_module(name).varlen_attn).parameters
    assert bool(has_scale) == versions.HAS_VARLEN_ATTENTION


@pytest.mark.skipif(not versions.HAS_VARLEN_ATTENTION, reason="needs torch 2.11")
def test_variable_length_attention_compiles_into_one_graph(monkeypatch):
    monkeypatch.setattr("torch.nn.attention.varlen.varlen_attn", lambda x, scale: x * scale)
    attend = torch.compile(versions.varlen_attention, backend="eager", fullgraph=True)
    assert attend(torch.ones(1), scale=3.0).item() == 3


def test_checkpointing_is_switched_under_either_name_with_no_warning():
    model = tiny()
    with warnings.catch_warnings(action="error", category=FutureWarning):
        (switch := versions.checkpointing_switch(model)).enable({"use_reentrant": False})
        assert not switch.is_on and versions.checkpointing_switch(model).is_on
        switch.disable()
    assert not versions.checkpointing_switch(model).is_on
    names = ["is_gradient_checkpointing", "gradient_checkpointing_enable"]
    old = SimpleNamespace(**{name: name for name in names}, gradient_checkpointing_disable="off")
    assert versions.checkpointing_switch(old) == (*names, "off")


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
@pytest.mark.parametrize("blank", [None, np.nan, pd.NA, pd.NaT, " "], ids=repr)
@pytest.mark.parametrize("dtype", [object, "string", "category", versions.TEXT], ids=repr)
def test_a_missing_cell_never_becomes_text(blank, dtype):
    words = pd.Series(["tea", blank, "jam", "tea"] * 4, dtype=object).astype(dtype)
    table = pd.DataFrame({"id": np.arange(16) // 4, "token": words, "shop": words})
    with pytest.warns(MLTrainWarning, match="4 in 'token'"):
        dls = SequenceDataLoaders.from_events(table, "id", "token", cat_cols="shop", valid_pct=0)
    for vocab in (dls.tokenizer.vocab, *dls.tokenizer.cats):
        assert list(vocab.tokens[3:]) == ["tea", "jam"]
    scored = masked_learner(dls).score(table)["token"]
    assert scored.isna().tolist() == [False, True, False, False] * 4
    assert scored.dtype == pd.Series(["tea"]).dtype
    texts = table.assign(text="a b")
    for options, classes in [({}, ["jam", "tea"]), ({"label_delim": ";"}, ["jam", "tea"])]:
        dls = SequenceDataLoaders.from_texts(texts, "text", "token", valid_pct=0, **options)
        assert dls.vocab == classes
    dls = SequenceDataLoaders.from_texts(table, "token", tokenizer="words", valid_pct=0)
    assert len(dls.train_ds) == 12


def test_a_far_date_is_read_or_else_the_refusal_names_the_years():
    cells = pd.Series(["13.01.2024", "31.12.9999"], name="time")
    if pd.__version__.startswith("2."):
        with pytest.raises(MLTrainError, match="from 1678 to 2261"):
            read_times(cells)
    else:
        assert read_times(cells)[0].dt.year.tolist() == [2024, 9999]
        assert versions.limit_on_years() == ""


@pytest.mark.parametrize("zone", [None, "Europe/Oslo"])
def test_arrow_timestamps_keep_a_far_date_and_their_zone(zone):
    cells = pa.array([datetime(9999, 1, 31), None], pa.timestamp("us", zone))
    times = read_times(pd.Series(pd.arrays.ArrowExtensionArray(cells), [7, 8]))[0]
    assert (times[7].year, str(times.dt.tz)) == (9999, str(zone)) and times[8] is pd.NaT


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
@pytest.mark.parametrize("blank", [[], [""]])
@pytest.mark.parametrize("digits", [15, 17, 19, 25])
def test_long_codes_as_labels_keep_every_digit(digits, blank):
    codes = ["9" * (digits - 1) + last for last in "01"]
    rows = "".join(f"a b,{label}\n" for label in (codes + blank) * 4)
    Path("codes.csv").write_text("text,label\n" + rows)
    dls = SequenceDataLoaders.from_texts("codes.csv", "text", "label", tokenizer="words")
    assert list(map(str, dls.vocab)) == codes


def test_only_that_module_knows_of_versions():
    """Under pandas 2 these make "nan" of a missing cell, or answer NaN, with no error."""
    signs = r"astype\(.?str.?\)|dtype=str\b|\.str\.(isascii|match|fullmatch|contains|startswith)"
    signs += r"|__version__|redispatch_function|get_capabilities|forward_sync_buffers|varlen_attn"
    found = [
        file.name
        for file in ROOT.glob("mltrain/**/*.py")
        if re.search(signs, file.read_text("utf-8"))
    ]
    assert found == ["versions.py"]


def test_the_bounds_leave_a_hosted_notebooks_packages_in_place():
    (settings := ConfigParser()).read(ROOT / "settings.ini", "utf-8")
    lines = " ".join(settings["DEFAULT"][key] for key in ("requirements", "hf_requirements"))
    bounds = {r.name: r.specifier for r in map(Requirement, lines.split())}
    hosted = {"torch": "2.9.1", "pandas": "2.2.3", "pyarrow": "18.1", "numpy": "2.0.2"}
    hosted |= {"scikit-learn": "1.6.1", "ipython": "7.34", "ipywidgets": "7.7"}
    hosted |= {"transformers": "5.17", "scipy": "1.13", "matplotlib": "3.9"}
    assert [name for name, version in hosted.items() if version not in bounds[name]] == []
    assert "2.9" not in bounds["fastai"]


@pytest.mark.parametrize(
    ("installed", "held"),
    [
        (["torch-2.9.1"], ["torch==2.9.1"]),
        (["torch-2.9.1", "torchvision-0.24.1"], []),
        (["torch-2.9.1+cpu"], []),
        (["torch-2.4.0"], []),
        ([], []),
    ],
)
def test_installing_holds_a_torch_that_has_no_torchvision(installed, held, tmp_path, monkeypatch):
    for package in installed:
        (info := tmp_path / f"{package}.dist-info").mkdir()
        (info / "METADATA").write_text("Name: {}\nVersion: {}\n".format(*package.split("-")))
    given = {}
    fake = SimpleNamespace(setup=given.update, find_packages=lambda include: [])
    monkeypatch.setitem(sys.modules, "setuptools", fake)
    monkeypatch.setattr("site.getsitepackages", lambda: ["absent", str(tmp_path)])
    monkeypatch.setattr("site.PREFIXES", [])
    monkeypatch.chdir(ROOT)
    runpy.run_path("setup.py")
    assert [line for line in given["install_requires"] if "==" in line] == held
