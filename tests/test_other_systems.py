"""Windows, Macs and network drives, by taking away what they lack."""

import errno
import os
import re
import subprocess
import sys
from pathlib import Path

import long_run
import pytest
import torch
import torch.distributed as dist
from fastai.torch_core import defaults
from helpers import (
    VOCAB,
    OwnLoss,
    Spy,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    weights,
)
from hub import review_loaders, tiny

from mltrain.all import (
    DataLoaders,
    MLTrainError,
    MLTrainWarning,
    Trainer,
    TrainingArguments,
    choice,
    classifier_learner,
    load_pretrained,
    load_search,
    masked_learner,
    search,
    simulate_shoppers,
)
from mltrain.core import devices, processes
from mltrain.learner.settings import training_device
from mltrain.speed import optimizer as optim

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="takes away what only Linux has")
def test_a_script_runs_without_fork_proc_glibc_or_posix_signals():
    env = os.environ | {"PYTHONIOENCODING": "cp1252", "PYTHONWARNDEFAULTENCODING": "1"}
    command = [sys.executable, ROOT / "tests/like_windows.py"]
    done = subprocess.run(command, env=env, capture_output=True, encoding="cp1252", timeout=600)
    assert done.stdout.endswith("All done.\n"), done.stderr
    assert done.stdout.splitlines().count("\\u8336") == 2  # From each launched process


def test_the_source_names_nothing_that_windows_lacks():
    """Also what that script must leave in place for Python and torch."""
    lacking = r"signal\.SIG(?!INT|TERM|_DFL)|/proc\b|os\.(fork|kill|get[ue]|f?chown)|send_signal"
    lacking += r"|import (fcntl|resource|pwd|grp|termios)|pthread_"
    sources = {file.name: file.read_text("utf-8") for file in ROOT.glob("mltrain/**/*.py")}
    guarded = r'if hasattr\(signal, "(\w+)"\):\n +signal\.\1\(.*'
    sources = {name: re.sub(guarded, "", text) for name, text in sources.items()}
    assert "launch.py" in sources
    assert [name for name, text in sources.items() if re.search(lacking, text)] == []


def refuse(monkeypatch, number, *names):
    def fail(*args, **kwargs):
        raise OSError(number, os.strerror(number))

    for name in names:
        monkeypatch.setattr(os, name, fail, raising=False)


@pytest.mark.slow
@pytest.mark.parametrize("number", [errno.EINVAL, errno.ENOTSUP, errno.EPERM, errno.ENOSYS])
def test_every_kind_of_save_works_on_a_mount_that_refuses_fsync_and_chmod(monkeypatch, number):
    refuse(monkeypatch, number, "fsync", "fdatasync", "chmod", "fchmod")
    learn = long_run.learner("run", Tiny(), log_file="log.jsonl")
    learn.fit(1)
    loaded = load_pretrained(learn.save_pretrained("saved"), Tiny())
    assert not changed(loaded.model, weights(learn.model)) and Path("run/checkpoint-7").is_dir()
    tuned = classifier_learner(review_loaders(), tiny())
    assert not changed(load_pretrained(tuned.save_pretrained("hf")).model, weights(tuned.model))
    trainer = Trainer(Tiny(), TrainingArguments("out"))
    trainer.save_model(), trainer.save_state()
    assert {"model.safetensors", "trainer_state.json"} <= set(os.listdir("out"))

    def make(params):
        return masked_learner(loaders(48), Tiny(), VOCAB, **params)

    found = search(make, {"lr": choice([0.01, 0.02])}, n_trials=1, n_epoch=1, dir="search")
    assert load_search("search").best_params == found.best_params


@pytest.mark.parametrize("number", [errno.EIO, errno.ENOSPC])
def test_a_disk_that_fails_at_fsync_is_still_an_error(monkeypatch, number):
    learn = masked_learner(loaders(), Tiny(), VOCAB)
    refuse(monkeypatch, number, "fsync")
    with pytest.raises(MLTrainError, match="Could not save"):
        learn.save_pretrained("saved")
    assert os.listdir("saved") == []


def test_float64_batches_are_narrowed_for_a_device_that_lacks_the_type(monkeypatch):
    def types_seen():
        def mask(batch):
            return own_mask(batch) | {"amounts": batch.double()}

        dls = loaders(collate=lambda rows: torch.stack(rows).double())
        masked_learner(dls, OwnLoss(), mask_fn=mask, max_steps=1, cbs=(spy := Spy())).fit(1)
        return {x.dtype for x in spy.seen[0][0]}

    assert torch.float64 in types_seen()
    monkeypatch.setattr(devices, "NO_FLOAT64", ("cpu",))
    assert types_seen() == {torch.float32, torch.int64}
    model = Tiny().double()
    for make in (lambda: masked_learner(loaders(), model, VOCAB), lambda: Trainer(model)):
        with pytest.raises(MLTrainError, match=r"'positions' is in float64.*model\.float\(\)"):
            make()
    assert model.positions.dtype == torch.float64


def test_an_overflowing_step_is_left_out_where_the_kernel_would_take_it(monkeypatch):
    adamw = optim.adamw
    monkeypatch.setattr(optim, "adamw", lambda *a, found_inf, **options: adamw(*a, **options))

    def spoilt():
        learn = masked_learner(loaders(), Tiny(), VOCAB, precision="fp16", max_steps=1)
        before, learn.autocast.init_scale = weights(learn.model), 2.0**60
        learn.fit(1)
        return changed(learn.model, before)

    assert spoilt()
    monkeypatch.setattr(optim, "KERNEL_SKIPS", ())
    assert not spoilt()


@pytest.fixture
def joined(monkeypatch):
    """This process as the first of two, on any device. Gives the back end that it would use."""
    backends = []
    monkeypatch.setenv("RANK", "0"), monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(defaults, "use_cuda", None)
    monkeypatch.setattr(dist, "init_process_group", lambda name, *a, **k: backends.append(name))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "set_device", lambda number: None)
    return backends


@pytest.mark.parametrize(("nccl", "backend"), [(True, "nccl"), (False, "gloo")])
def test_gpus_without_nccl_talk_over_gloo(joined, monkeypatch, nccl, backend):
    monkeypatch.setattr("fastai.torch_core.default_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(dist, "is_nccl_available", lambda: nccl)
    processes.join_processes()
    assert joined == [backend]


def test_several_processes_on_a_mac_train_on_the_cpu_and_say_so(joined, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    dls = loaders()
    dls._device = torch.device("mps", 0)  # Made before the processes met
    with pytest.warns(MLTrainWarning, match="train on the CPU"):
        assert training_device(dls).type == "cpu"
    assert joined == ["gloo"] and devices.best_device().type == "cpu"


def test_a_mac_with_no_gpu_for_torch_trains_on_the_cpu(monkeypatch):
    monkeypatch.setattr(defaults, "use_cuda", None)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_built", lambda: True)
    learn = masked_learner(shopper_loaders(simulate_shoppers(20)))
    learn.fit(1)
    assert load_pretrained(learn.save_pretrained("saved")).dls.device.type == "cpu"
    defaults.use_cuda = None
    learn = masked_learner(DataLoaders([counting_rows()], []), Tiny(), VOCAB)
    learn.fit(1)
    assert len(learn.history) == 1
