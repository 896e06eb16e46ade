"""Work on a real Ray, which `test_ray.py` runs in a network namespace with only loopback."""

import contextlib
import io
import json
import os
import signal
import warnings
from pathlib import Path

if [line.split()[0] for line in os.popen("ip -brief link show up")] != ["lo"]:
    raise SystemExit("Ray may be started only where loopback is the one interface that is up.")

import psutil
import ray
import ray_data
import user4
from fastai.torch_core import defaults
from ray import tune
from ray.cluster_utils import Cluster
from ray.tune.schedulers import ASHAScheduler

from mltrain.all import load_search, search
from mltrain.tuning.ray_start import on_loopback

defaults.use_cuda = False
facts, make = {}, user4.learner_maker()


def children():
    found = []
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            found += [" ".join(child.cmdline())] if child.status() != "zombie" else []
    return found


def environment():
    return {k: v for k, v in os.environ.items() if k.startswith(("RAY", "TUNE", "PYTHONPATH"))}


class PressCtrlC(tune.CLIReporter):
    """Once three trials are over."""

    def should_report(self, trials, done=False):
        if sum(trial.status == "TERMINATED" for trial in trials) >= 3 and "node" not in facts:
            facts.update(node=ray.util.get_node_ip_address(), running=children())
            # As a worker may, just too late for the driver to hear of it:
            (late := Path(trials[-1].path, "checkpoint_000099")).mkdir(parents=True)
            (late / "weights.safetensors").touch()
            os.kill(os.getpid(), signal.SIGINT)
        return False


def on_this_machine():
    handler, before = signal.getsignal(signal.SIGINT), environment()
    options = dict(parallel=2, resources_per_trial={"cpu": 0.5}, progress_reporter=PressCtrlC())
    try:
        search(make, user4.SPACE, backend="ray", **user4.OPTIONS, **options)
    except KeyboardInterrupt:
        facts["interrupted"] = load_search("search").trials.to_dict("list")
    facts["left"] = [ray.is_initialized(), [line for line in children() if "ray" in line]]
    facts["restored"] = [signal.getsignal(signal.SIGINT) == handler, environment() == before]


def continued_on_a_cluster(address):
    def make_or_fail(params):
        if list(load_search("search").trials["state"][6:]) in (["waiting"], ["running"]):
            raise MemoryError("the last one")
        return make(params)

    options = user4.OPTIONS | dict(n_trials=7, parallel=1, address=address, storage="shared")
    found = search(make_or_fail, user4.SPACE, backend="ray", **options)
    best = found.best_learner()
    facts["search"] = {
        "trials": found.trials.to_dict("list"),
        "values": [found.best_value, best.validate()[1]],
        "labels": list(best.predict(["the film <smile>", "the film <frown>"])["label"]),
        "grid": [len(found.result_grid), found.result_grid.num_errors],
        "weights": sorted(
            str(file.parent) for file in Path().rglob("*.safetensors") if "base" not in file.parts
        ),
    }


def with_a_trainer(address):
    trainer = user4.trainer()
    space = {
        "learning_rate": tune.loguniform(1e-5, 3e-2),
        "weight_decay": tune.uniform(0, 0.3),
        "gradient_accumulation_steps": tune.choice([1, 2]),
        "dropout": tune.quniform(0, 0.2, 0.05),
        "per_device_eval_batch_size": 32,
    }
    with contextlib.redirect_stdout(printed := io.StringIO()):
        best = trainer.hyperparameter_search(
            hp_space=lambda _: space,
            n_trials=5,
            direction="maximize",
            backend="ray",
            scheduler=ASHAScheduler(metric="eval_f1", mode="max", max_t=4, reduction_factor=2),
            resources_per_trial={"cpu": 1, "gpu": 0},
            progress_reporter=tune.CLIReporter(
                parameter_columns={"weight_decay": "w_decay"}, metric_columns=["eval_f1", "epoch"]
            ),
            keep_checkpoints_num=1,
            address=address,
        )
    facts["trainer"] = {
        "values": [best.objective, trainer.evaluate()["eval_f1"]],
        "trials": best.run_summary.trials.to_dict("list"),
        "printed": printed.getvalue(),
    }


with warnings.catch_warnings(record=True) as caught:
    on_this_machine()
    with on_loopback():
        cluster = Cluster(True, head_node_args={"num_cpus": 1, "include_dashboard": False})
        try:
            continued_on_a_cluster(cluster.address)
            with_a_trainer(cluster.address)
            ray_data.answer_on_a_cluster(cluster.address)
        finally:
            cluster.shutdown()
facts["warnings"] = [str(w.message) for w in caught if w.filename == "mltrain"]
Path("facts.json").write_text(json.dumps(facts))
