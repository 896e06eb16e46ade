"""Two real processes on gloo over loopback, against one process on the same global batches."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import long_run
import pytest
import torch
from helpers import (
    VOCAB,
    Numbers,
    OwnLoss,
    Probe,
    Seen,
    Tiny,
    counting_rows,
    from_every_process,
    own_mask,
    regression,
    shopper_loaders,
    tiny_bert,
    weights,
)
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.utils.data import DataLoader, DistributedSampler

from mltrain.all import (
    SGD,
    AccumulateCallback,
    CrossEntropyLossFlat,
    CSVLogger,
    DataLoaders,
    DistributedCallback,
    F1Score,
    Learner,
    MaskTokensCallback,
    MaxStepsCallback,
    Metric,
    MLTrainError,
    SaveModelCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    accuracy,
    launch,
    masked_learner,
    next_event_learner,
    set_seed,
    simulate_shoppers,
)
from mltrain.core.processes import world
from mltrain.storage.checkpoints import Shelf
from mltrain.storage.folders import read_weights

pytestmark = pytest.mark.slow


def accumulate(n_batches):
    return n_batches // world().size


def uneven():
    """13 training batches and 3 validation batches, of which the last are short."""
    return DataLoaders(
        DataLoader(counting_rows(99), 8, shuffle=True), DataLoader(counting_rows(19, seed=1), 8)
    )


def outcome(learn):
    return {"weights": weights(learn.model), "rows": [list(row) for row in learn.recorder.values]}


SAME = dict(opt_func=SGD, precision="fp32", seed=0)  # Adam would magnify rounding noise.


def events():
    dls = shopper_loaders(simulate_shoppers(60), bs=5)
    learn = masked_learner(dls, accumulate=accumulate(4), eval_every=2, **SAME)
    learn.fit_one_cycle(2, 0.1)
    history = learn.history.drop(columns="tokens_per_second").astype(float)
    return outcome(learn) | {"history": torch.tensor(history.to_numpy(), dtype=torch.float32)}


def next_event():
    dls = shopper_loaders(simulate_shoppers(30), bs=40, valid_last=2)
    options = dict(negatives=16, hidden_dropout=0.0, accumulate=accumulate(4))
    learn = next_event_learner(dls, **options, **SAME)
    learn.fit(1, 0.1)
    return outcome(learn)


def mask_fn():
    learn = masked_learner(uneven(), OwnLoss(), mask_fn=own_mask, accumulate=accumulate(2), **SAME)
    learn.fit(2, 0.1)
    return outcome(learn)


def freeze_and_unfreeze():
    learn = masked_learner(
        uneven(), Tiny(tied=True), VOCAB, accumulate=accumulate(6), checkpointing=True, **SAME
    )
    suggested = learn.lr_find(1e-3, 1, num_it=8, show_plot=False).valley
    curve = learn.recorder.losses
    learn.fine_tune(1, 0.1)
    return outcome(learn) | {"lr": suggested, "curve": curve}


def stock_learner():
    x, y = torch.randn(23, 4), torch.randint(2, (23,))
    dl = DataLoader(list(zip(x, y, strict=True)), 5, shuffle=True)
    model = nn.Sequential(nn.Linear(4, 2))
    model.register_parameter("unused", nn.Parameter(torch.ones(2)))
    metrics = [accuracy, F1Score()]
    learn = Learner(
        DataLoaders(dl, dl),
        model,
        CrossEntropyLossFlat(),
        metrics=metrics,
        cbs=AccumulateCallback(accumulate(2)),
    )
    learn.recorder.train_metrics = True
    learn.fit(2, 0.1)
    return outcome(learn)


def unknown_metric():
    class Largest(Metric):
        def reset(self):
            self.largest = 0.0

        def accumulate(self, learn):
            self.largest = max(self.largest, learn.x.max().item())

        value = property(lambda self: self.largest)

    dl = DataLoader(list(Numbers(4)), 2)
    learn = regression(dl, dl, AccumulateCallback(accumulate(2)), metrics=Largest())
    learn.fit(1)
    return outcome(learn)


def fewer_batches_than_processes():
    dl = DataLoader(list(Numbers(3)), 3)
    learn = regression(dl, dl, DistributedCallback())
    learn.fit(2, 0.1)
    return outcome(learn)


class FirstAsks(TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        control.should_save |= state.is_world_process_zero
        control.should_training_stop |= state.is_world_process_zero and state.global_step == 5


def trainer():
    model = tiny_bert()
    for module in model.modules():
        module.p = module.dropout_prob = 0.0
    rows = [
        {"input_ids": ids, "labels": ids.masked_fill(ids == 0, -100)} for ids in counting_rows(21)
    ]
    options = dict(
        per_device_train_batch_size=4, per_device_eval_batch_size=4, optim="sgd", learning_rate=0.1
    )
    options |= dict(
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        save_total_limit=1,
    )
    args = TrainingArguments("trainer", gradient_accumulation_steps=accumulate(4), **options)
    trainer = Trainer(model, args, train_dataset=rows, eval_dataset=rows, callbacks=[FirstAsks])
    loss = trainer.train().training_loss
    trainer.save_model()
    found = trainer.predict(rows)
    return {
        "weights": weights(model),
        "loss": loss,
        "found": found[:2],
        "test": found.metrics["test_loss"],
    }


EQUAL = [
    events,
    next_event,
    mask_fn,
    freeze_and_unfreeze,
    stock_learner,
    unknown_metric,
    fewer_batches_than_processes,
    trainer,
]


def rows_seen():
    class ByRank(Numbers):
        def __iter__(self):
            return (row for i, row in enumerate(super().__iter__()) if i % 2 == world().rank)

    rows = list(Numbers(24))
    cases = {
        "shuffled": DataLoader(rows, 5, shuffle=True),
        "sampler": DataLoader(rows, 5, sampler=DistributedSampler(rows)),
        "list": list(DataLoader(rows, 5)),
        "stream": DataLoader(Numbers(24), 4),
        "stream with workers": DataLoader(Numbers(24), 4, num_workers=2),
        "stream that splits itself": DataLoader(ByRank(24), 4),
    }
    found = {}
    for name, dl in cases.items():
        set_seed(world().rank)
        regression(dl, dl, MaxStepsCallback(3), seen := Seen()).fit(1)
        found[name] = seen.train, seen.valid
    return found


def syncs():
    class Count(Probe):
        n_syncs, at = 0, ()

        def before_fit(self):
            def hook(state, bucket):
                self.n_syncs += 1
                return allreduce_hook(None, bucket)

            self.replicas.ddp.register_comm_hook(None, hook)

        def after_backward(self):
            self.at += (self.n_syncs,)

    masked_learner(uneven(), Tiny(), VOCAB, accumulate=3, cbs=(count := Count())).fit(1)
    return count.at


def unseeded():
    """Each process starts with weights and seeds of its own."""
    set_seed(world().rank)
    learn = Learner(
        uneven(),
        Tiny(dropout=0.5),
        CrossEntropyLossFlat(),
        cbs=[MaskTokensCallback(VOCAB), DistributedCallback()],
    )
    learn.lr_find(num_it=5, show_plot=False, suggest_funcs=None)
    learn.fit(1, cbs=[CSVLogger(f"rank-{world().rank}.csv"), SaveModelCallback()])
    return weights(learn.model), torch.rand(1).item()


def resumed():
    expected = weights(long_run.train(long_run.learner()))
    interrupt = Probe(
        after_step=lambda cb: (
            world().rank and cb.train_iter == 4 and signal.raise_signal(signal.SIGINT)
        )
    )
    with pytest.raises(KeyboardInterrupt):
        long_run.train(long_run.learner("resumed", cbs=interrupt))
    newest = Shelf("resumed").numbers()[0]
    return expected, newest, weights(long_run.train(long_run.learner("resumed")))


def different_data():
    with pytest.raises(MLTrainError) as refusal:
        regression(DataLoader(list(Numbers(9))[world().rank :], 3), [], DistributedCallback()).fit(
            1
        )
    wrapped = nn.parallel.DistributedDataParallel(Tiny())
    with pytest.raises(MLTrainError, match="without that wrapper"):
        masked_learner(uneven(), wrapped, VOCAB).fit(1)
    return str(refusal.value)


def everything():
    return from_every_process([*EQUAL, rows_seen, syncs, unseeded, resumed, different_data])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("two")


@pytest.fixture(scope="module")
def two(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return launch(everything, 2)


@pytest.mark.parametrize("scenario", EQUAL)
def test_two_processes_equal_one_on_the_same_global_batches(scenario, two):
    first, second = two[scenario.__name__]
    torch.testing.assert_close(first["weights"], second["weights"], atol=0, rtol=0)
    set_seed(0)
    expected = scenario()
    for found in (first, second):
        torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-5, equal_nan=True)


def test_every_row_is_trained_on_and_validated_once_in_all(two):
    first, second = two["rows_seen"]
    for name in first:
        for mine, theirs in zip(first[name], second[name], strict=True):
            assert mine and theirs and sorted(mine + theirs) == list(range(24)), name


def test_gradients_are_sent_once_for_each_update(two):
    assert two["syncs"] == [(0, 0, 1, 1, 1, 2, 3)] * 2


def test_processes_start_from_the_firsts_weights_and_only_it_writes(two, folder):
    (first, draw), (second, other_draw) = two["unseeded"]
    torch.testing.assert_close(first, second, atol=0, rtol=0)
    assert draw != other_draw and [file.name for file in folder.glob("*.csv")] == ["rank-0.csv"]


def test_a_signal_to_one_process_saves_and_the_resumed_run_has_the_same_bits(two):
    for expected, newest, found in two["resumed"]:
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        assert newest == 5


def test_processes_with_different_data_are_refused(two):
    assert all("different training data" in message for message in two["different_data"])


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise", r"(?s)Process 1 failed.*ZeroDivisionError"),
        ("kill", "Process 1 died with exit code -9"),
    ],
)
def test_a_process_that_dies_ends_the_job(fault, message):
    def die(cb):
        Path(f"pid-{os.getpid()}").touch()
        if world().rank and cb.train_iter == 2:
            return 1 / 0 if fault == "raise" else os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(MLTrainError, match=message):
        launch(lambda: masked_learner(uneven(), Tiny(), VOCAB).fit(9, cbs=Probe(after_loss=die)), 2)
    pids = [int(file.name[4:]) for file in Path().glob("pid-*")]
    assert len(pids) == 2
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def start(launcher, *options):
    env = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        "CUDA_VISIBLE_DEVICES": "",
    }
    command = [sys.executable, "-m", launcher, *map(str, options)]
    return subprocess.Popen(
        command, env=env, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def test_torchrun_on_two_nodes_is_killed_and_accelerate_resumes_the_same_script(two):
    address = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    nodes = [
        start(
            "torch.distributed.run",
            "--nnodes=2",
            f"--node-rank={rank}",
            *address,
            long_run.__file__,
            "run",
            "SIGKILL",
            12,
        )
        for rank in range(2)
    ]
    printed = [node.communicate(timeout=200)[0] for node in nodes]
    assert all(node.returncode for node in nodes) and Shelf("run").numbers()[0] == 6
    ours = re.sub(r"\[Gloo\].*\n", "", printed[1])  # Older torch greets its peers.
    assert "valid_loss" in printed[0] and not ours
    address = ["--main_process_ip=127.0.0.1", f"--main_process_port={free_port()}"]
    job = start(
        "accelerate.commands.launch",
        "--multi_gpu",
        "--num_processes=2",
        *address,
        long_run.__file__,
        "run",
    )
    out, errors = job.communicate(timeout=200)
    assert job.returncode == 0 and out.count("Resuming") == out.count("valid_loss") == 1, errors
    assert out.count("gloo threads left: 0") == 2  # One that outlives Python can abort it.
    torch.testing.assert_close(read_weights("run/final"), two["resumed"][0][0], atol=0, rtol=0)
