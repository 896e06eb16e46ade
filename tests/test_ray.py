"""Ray reaches outside the machine if it can, so it runs here only with nothing but loopback."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import ray_data
import user4
from ray import tune
from ray.tune.schedulers import ASHAScheduler, PopulationBasedTraining

from mltrain.all import MLTrainError, search
from mltrain.inference import load_predictor
from mltrain.tuning.study import Pruning, describe

pytestmark = pytest.mark.slow

UP = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def namespace():
    if not (shutil.which("unshare") and shutil.which("ip")):
        pytest.skip("needs Linux's unshare and ip, for a network namespace")
    for command in (["unshare", "--net", *UP], ["unshare", "--net", "--map-root-user", *UP]):
        if not (tried := subprocess.run([*command, "true"], capture_output=True)).returncode:
            return command
    pytest.skip(f"cannot make a network namespace: {tried.stderr.decode().strip()}")


@pytest.fixture(scope="module")
def facts(tmp_path_factory):
    folder, script = tmp_path_factory.mktemp("ray"), Path(__file__).with_name("on_ray.py")
    command = [*namespace(), sys.executable, script]
    env = os.environ | {"HOME": str(folder)}  # Ray writes a token there.
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout + done.stderr
    return json.loads((folder / "facts.json").read_text()) | {"folder": folder}


def test_a_local_ray_is_on_loopback_with_no_dashboard_and_is_shut_down(facts):
    assert facts["node"] == "127.0.0.1"
    assert any("raylet" in line for line in facts["running"])
    assert not any("dashboard/dashboard.py" in line for line in facts["running"])
    assert facts["left"] == [False, []] and facts["restored"] == [True, True]
    assert facts["warnings"] == []


def test_after_ctrl_c_a_cluster_continues_and_repeats_no_finished_trial(facts):
    before, after = pd.DataFrame(facts["interrupted"]), pd.DataFrame(facts["search"]["trials"])
    over = before[before["state"] != "waiting"]
    assert 3 <= len(over) < 6 and list(before["lr"]) == list(after["lr"][: len(before)])
    assert list(after["seconds"][over.index]) == list(over["seconds"])
    assert facts["search"]["grid"] == [7 - len(over), 1]


def test_user_4s_search_on_ray(facts):
    found, trials = facts["search"], pd.DataFrame(facts["search"]["trials"])
    assert found["values"] == [1, 1] and found["labels"] == ["yes", "no"]
    assert {"complete", "pruned"} == set(trials["state"][:6]) and "stopped early" in set(
        trials["reason"]
    )
    assert trials["state"][6] == "failed" and trials["reason"][6].startswith("Out of memory")
    assert found["weights"] == [f"search/trial-{n}" for n in range(6)]


def test_the_trainer_takes_rays_own_space_scheduler_and_reporter(facts):
    found, trials = facts["trainer"], pd.DataFrame(facts["trainer"]["trials"])
    assert found["values"] == [trials["eval_f1"].max()] * 2
    assert set(trials["state"]) == {"complete", "pruned"}
    assert set(trials["dropout"].round(2)) <= {0, 0.05, 0.1, 0.15, 0.2}
    assert "w_decay" in found["printed"] and "AsyncHyperBand" in found["printed"]


@pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
@pytest.mark.parametrize("name", ray_data.ASKED)
def test_the_answers_inside_ray_data_are_those_of_one_process(facts, name):
    folder, table, options, method = ray_data.ASKED[name]
    ask = getattr(load_predictor(ray_data.SAVED / folder), method)
    expected = pd.DataFrame(ask(ray_data.tables()[table], **options))
    found = pd.read_parquet(facts["folder"] / "answers" / name).drop(
        columns="text", errors="ignore"
    )
    expected = expected.reset_index(drop=expected.index.name is None).set_axis(list(found), axis=1)
    order = [found.columns[0], *found.filter(["rank"])]
    found, expected = (x.sort_values(order, ignore_index=True) for x in (found, expected))
    pd.testing.assert_frame_equal(found, expected, check_dtype=False, atol=1e-5)


def test_rays_spaces_keep_their_bounds():
    found = describe({"n": tune.randint(1, 5), "lr": tune.loguniform(1e-5, 1e-3)})
    assert found["n"]["attributes"] == dict(low=1, high=4, step=1, log=False)
    assert found["lr"]["attributes"] == dict(low=1e-5, high=1e-3, step=None, log=True)
    for entry in (tune.randn(), tune.sample_from(lambda _: 1), tune.grid_search([1, 2])):
        with pytest.raises(MLTrainError, match="choice"):
            describe({"x": entry})


@pytest.mark.parametrize(
    "settings, doubt",
    [
        (dict(max_t=1), "ends every trial at evaluation 1 of 5"),
        (dict(max_t=10, grace_period=5), "evaluated 5 times"),
        (dict(max_t=5, grace_period=2), None),
    ],
)
def test_a_scheduler_of_rays_that_cannot_prune_is_pointed_out(settings, doubt):
    found = Pruning.of(ASHAScheduler(**settings), 1, 3, "f1", "max").doubt(8, 5, "max")
    assert found is None if doubt is None else doubt in found


def test_mistakes_stop_the_search_before_ray_starts(monkeypatch):
    monkeypatch.setattr("ray.init", lambda **_: pytest.fail("Ray was started"))
    make, pausing = user4.learner_maker(), PopulationBasedTraining(hyperparam_mutations={"a": [1]})
    for options, message in [
        (dict(metric="f1score"), "Did you mean 'f1_score'"),
        (dict(scheduler=ASHAScheduler(metric="acc")), "'acc' is not recorded"),
        (dict(scheduler=ASHAScheduler(mode="min")), "prune the best"),
        (dict(scheduler=pausing), "pause trials"),
        (dict(scheduler=ASHAScheduler(), backend="optuna"), "is Ray's"),
        (dict(address="ray://head:10001"), "Ray Client"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            search(make, user4.SPACE, **user4.OPTIONS | {"backend": "ray"} | options)
