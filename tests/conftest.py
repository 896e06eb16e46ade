import gc
import os
import signal
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest
import torch
from fastai.torch_core import defaults
from hypothesis import HealthCheck, settings

from mltrain.all import SequenceDataLoaders, masked_learner, set_seed, simulate_shoppers

plt.switch_backend("agg")
signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job ignores it.
torch.set_num_threads(1)  # The models are tiny.
defaults.use_cuda = False  # Tests compare bits; test_gpu.py turns the GPU on for itself.

# `launch` and Ray give their processes this one's sys.path, and all others inherit PYTHONPATH.
STARTUP = str(Path(__file__).with_name("startup"))
sys.path.insert(0, STARTUP)
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [STARTUP, os.getenv("PYTHONPATH")]))

# Property tests try the same cases on every run. `--hypothesis-profile thorough` tries new ones.
settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=400, derandomize=False
)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    """Start with the longest files, so that none is left for last."""
    first = ("test_ray", "test_browser", "test_tutorials")
    items.sort(key=lambda item: item.path.stem not in first)


@pytest.fixture(scope="module", autouse=True)
def freeze_what_is_imported():
    """Or each full collection, as after a search's trial, would go through all of torch."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def clean_slate(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    set_seed(0)
    yield
    plt.close("all")


@pytest.fixture(scope="session")
def shoppers():
    return simulate_shoppers(600)


@pytest.fixture(scope="session")
def trained(shoppers):
    """The built-in encoder, trained on the shoppers. Tests must not change it."""
    dls = SequenceDataLoaders.from_events(shoppers, "customer_id", "token", "time", "amount", bs=8)
    learn = masked_learner(dls, seed=0, precision="fp32")
    learn.fit_one_cycle(8)
    return learn
