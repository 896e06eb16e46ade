"""`next_event_learner` with its defaults and `fit_one_cycle(8)`, on the test parts of real data.

    python benchmarks/next_event.py                 # Every data set, three seeds
    python benchmarks/next_event.py new_items       # Items that training never saw
    python benchmarks/next_event.py million         # Memory with a million items
    python benchmarks/next_event.py sasrec          # Quality against time, beside rectools

Scores are computed here, from the tables that `recommend` and `score` give.
"""

import json
import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import fit_quietly, parser, read_retail
from race import device_name

from mltrain.all import MLTrainWarning, SequenceDataLoaders, next_event_learner

K, N_EPOCHS = 10, 8
PEER = ["rectools[torch]==0.19.0", "torch==2.14.1", "pytorch-lightning==2.5.2"]


def trained(dls: SequenceDataLoaders, seed: int, race: int | None = None) -> tuple[Any, float]:
    """The learner and the CPU seconds of its fit. A `race` of so many epochs has no validation."""
    learn, start = next_event_learner(dls, seed=seed), time.process_time()
    if race:
        learn.dls.loaders[1] = []
    return fit_quietly(learn, race or N_EPOCHS), time.process_time() - start


def ranking(guesses: pd.DataFrame, truth: pd.DataFrame, key: str) -> dict[str, float]:
    """Hit rate and NDCG, as means over the ids of `truth`. Both tables have a column `token`."""
    truth = truth[[key, "token"]].drop_duplicates()
    hits, gains = guesses.merge(truth), 1 / np.log2(np.arange(2, K + 2))
    ideal = truth.groupby(key).size().clip(upper=K).map(lambda n: gains[:n].sum())
    found = pd.Series(gains[hits["rank"] - 1]).groupby(hits[key].to_numpy()).sum()
    return {"HR@10": len(found) / len(ideal), "NDCG@10": (found / ideal).sum() / len(ideal)}


def last_left_out(data: Path, name: str) -> tuple[pd.DataFrame, pd.DataFrame]:
    events = pd.read_csv(data / name / "events.csv.gz").rename(columns={"item": "token"})
    last = events["position"] == events.groupby("user")["position"].transform("max")
    return events[~last], events[last]


def catalogue(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "amazon_beauty" / "items.csv.gz").rename(columns={"item": "token"})


def next_item(data: Path, name: str, seed: int, race: int | None = None) -> dict[str, float]:
    past, truth = last_left_out(data, name)
    items = catalogue(data) if name == "amazon_beauty" else None
    columns = "user", "token", "position"
    dls = SequenceDataLoaders.from_events(past, *columns, items=items, valid_last=1)
    learn, seconds = trained(dls, seed, race)
    return ranking(learn.recommend(past, K, exclude_seen=True), truth, "user") | {"CPU s": seconds}


def next_basket(data: Path, name: str, seed: int) -> dict[str, float]:
    events = read_retail(data, "events").sample(frac=1, random_state=seed)
    events = events[~events["invoice"].str.startswith("C")]
    days = (day := events["time"].str[:10]).groupby(events["customer_id"])
    last = (day == days.transform("max")) & (days.transform("nunique") >= 3)
    past, truth, key = events[~last], events[last], "customer_id"
    dls = SequenceDataLoaders.from_events(
        past, key, "token", "time", basket_every="1D", valid_last=1
    )
    learn, seconds = trained(dls, seed)
    own = past.assign(day=day).groupby([key, "token"])["day"].nunique().rename("n").reset_index()
    own["all"] = own.groupby("token")["n"].transform("sum")
    own = own.sort_values(["n", "all", "token"], ascending=False).groupby(key).head(K)
    counted = ranking(own.assign(rank=own.groupby(key).cumcount() + 1), truth, key)
    found = ranking(learn.recommend(past, K), truth, key)
    return found | {"own most bought, NDCG@10": counted["NDCG@10"], "CPU s": seconds}


def next_activity(data: Path, name: str, seed: int) -> dict[str, float]:
    events = pd.read_csv(data / name / "events.csv.gz")
    train, test = (events[(events["split"] == "test") == side] for side in (False, True))
    learn, seconds = trained(
        SequenceDataLoaders.from_events(train, "case", "activity", "time"), seed
    )
    scores = learn.score(test).query("position >= 2")
    error = (scores["wait"] - scores["expected_wait"]).abs().mean() / pd.Timedelta(days=1)
    accuracy = (scores["token"] == scores["expected_token"]).mean()
    return {"accuracy": accuracy, "wait error, days": error, "CPU s": seconds}


def new_items(data: Path, name: str, seed: int) -> dict[str, float]:
    """A tenth of the items is in no table that training sees. They are ranked among themselves."""
    (past, truth), items = last_left_out(data, "amazon_beauty"), catalogue(data)
    held = items["token"].sample(frac=0.1, random_state=seed)
    past, truth = past[~past["token"].isin(held)], truth[truth["token"].isin(held)]
    known = items[~items["token"].isin(held)]
    dls = SequenceDataLoaders.from_events(
        past, "user", "token", "position", items=known, valid_last=1
    )
    asked = past[past["user"].isin(truth["user"])]
    guesses = trained(dls, seed)[0].recommend(asked, K, among=held, items=items)
    found = ranking(guesses, truth, "user")["HR@10"]
    return {"HR@10": found, "by chance": K / len(held), "factor": found * len(held) / K}


def million(data: Path, name: str, seed: int) -> dict[str, float]:
    """A hundred updates and a validation with a million items, then recommendations."""
    rng, n_items, n_events = np.random.default_rng(seed), 1_000_000, 3_000_000
    tokens = np.r_[np.arange(n_items), rng.zipf(1.2, n_events - n_items) % n_items]
    events = pd.DataFrame({"user": np.arange(n_events) // 10, "token": rng.permutation(tokens)})
    items = pd.DataFrame({"token": np.arange(n_items), "brand": rng.integers(5000, size=n_items)})
    dls = SequenceDataLoaders.from_events(events, "user", "token", items=items, valid_pct=1e-4)
    learn, start = next_event_learner(dls, seed=seed, max_steps=100), time.process_time()
    fit_quietly(learn, 1)
    middle, _ = time.process_time(), learn.recommend(events[:5000], K, exclude_seen=True)
    times = {"100 updates, CPU s": middle - start, "500 ids, CPU s": time.process_time() - middle}
    return times | {"peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20}


def peer_curve(data: Path, curve: Path) -> pd.DataFrame:
    """SASRec's scores by epoch. Unless `curve` has them, it runs in its own environment."""
    if not curve.exists():
        home = Path(".venv/rectools")
        subprocess.run([sys.executable, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/pip", "install", "--quiet", *PEER], check=True)
        script, threads = Path(__file__).with_name("sasrec.py"), str(torch.get_num_threads())
        options = ["--minutes", "45", "--threads", threads, "--out", curve]
        subprocess.run([home / "bin/python", script, data, *options], check=True)
    return pd.DataFrame(map(json.loads, curve.read_text("utf-8").splitlines()))


JOBS = dict.fromkeys(["amazon_beauty", "lastfm"], next_item) | {"online_retail": next_basket}
JOBS |= dict.fromkeys(["helpdesk", "bpi12w"], next_activity)
EXTRA = {"new_items": new_items, "million": million}


def main() -> None:
    options = parser(__doc__)
    options.add_argument("jobs", nargs="*", help=", ".join([*JOBS, *EXTRA, "sasrec"]))
    options.add_argument("--seeds", type=int, default=3)
    options.add_argument("--curve", type=Path, default=Path(".venv/sasrec.jsonl"))
    options.add_argument("--epochs", type=int, nargs="+", default=[2, 3, 4], help="in the race")
    args = options.parse_args()
    warnings.simplefilter("ignore", MLTrainWarning)
    print(f"{device_name()}, torch {torch.__version__}")
    for name in args.jobs or JOBS:
        if name == "sasrec":
            print(peer_curve(args.data, args.curve).to_string())
            runs = {n: next_item(args.data, "amazon_beauty", 0, n) for n in args.epochs}
            table = pd.DataFrame(runs).T.rename_axis("epochs")
        else:
            seeds = range(args.seeds if name in JOBS else 1)
            table = pd.DataFrame([(JOBS | EXTRA)[name](args.data, name, seed) for seed in seeds])
            table.loc["mean"] = table.mean()
        print(f"\n{name}\n{table.round(4).to_string()}", flush=True)


if __name__ == "__main__":
    main()
