"""mltrain with its defaults against its peers: speed, memory and time to a loss."""

import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import convergence
import loading
import numpy as np
import pandas as pd
import time_to_loss
import torch
import transformers
from common import parser
from contenders import (
    N_LAYERS,
    N_TOKENS,
    ROBERTA,
    WIDTH,
    hand_written_gem,
    mltrain_gem,
    mltrain_masked,
    read_tweets,
    token_rows,
    trainer_masked,
)
from race import PRECISION, Result, apart, device_name, race

TUNED = f"Trainer: {PRECISION}, grouped, fused"
PATIENCE = 120.0  # Seconds for the peer to reach the loss; after that the ratio is a lower bound


def needed_flop(rows: list[list[int]], width: int, n_layers: int, feed: int, head: float) -> float:
    """FLOP for each real token, both ways, with `head` multiplications in the output layer."""
    lengths = np.array([len(row) for row in rows])
    attention = 2 * width * (lengths**2).sum() / lengths.sum()
    return float(6 * (n_layers * (4 * width**2 + 2 * width * feed + attention) + head))


def show(results: dict[str, Result], flop: float) -> Result:
    """Print a race whose first contender is mltrain, and give that one's result."""
    ours = next(iter(results.values()))
    rows = {
        name: {
            "tokens/s": f"{result.speed:,.0f}",
            "lowest": f"{min(result.speeds):,.0f}",
            "highest": f"{max(result.speeds):,.0f}",
            "mltrain is": f"{ours.speed / result.speed:.2f}x",
            "of peak": f"{result.share_of_peak(flop):.0%}",
            "peak GFLOP/s": f"{statistics.median(t.peak for t in result.turns) / 1e9:.0f}",
            "GB": f"{result.memory / 1e9:.2f}",
            "start-up s": f"{result.start_up:.0f}",
        }
        for name, result in results.items()
    }
    print(pd.DataFrame(rows).T.to_string(), flush=True)
    return ours


def judge(what: str, found: float, must: float | None, aim: float, unit: str = "x") -> None:
    verdict = "aim reached" if found >= aim else "aim missed"
    if must is not None and found < aim:
        verdict = "must reached" if found >= must else f"MUST MISSED by {1 - found / must:.0%}"
    goals = f"aim {aim}{unit}" if must is None else f"must {must}{unit}, aim {aim}{unit}"
    caveat = " (the goals assume bf16)" * (PRECISION == "fp32")
    print(f"  {what}: {found:.2f}{unit}; {goals}: {verdict}{caveat}", flush=True)


def bert(data: Path, n_turns: int, corpus: str = "wikitext") -> None:
    work = dict(data=data, corpus=corpus, kind="bert")
    contenders = {
        "mltrain": partial(mltrain_masked, **work),
        "Trainer: defaults": partial(trainer_masked, **work, tuned=False),
        TUNED: partial(trainer_masked, **work, tuned=True),
    }
    if corpus == "wikitext":
        contenders["mltrain, compile=True"] = partial(mltrain_masked, **work, compile=True)
    results, head = race(contenders, n_turns), 0.15 * WIDTH * (N_TOKENS + WIDTH)
    flop = needed_flop(token_rows(data, corpus)[1], WIDTH, N_LAYERS, 1024, head)
    ours = show(results, flop)
    if corpus == "wikitext":
        plain = results["Trainer: defaults"]
        judge("against the defaults", ours.speed / plain.speed, 20, 30)
        judge("against the best flags", ours.speed / results[TUNED].speed, 5.5, 8)
        judge("share of peak", 100 * ours.share_of_peak(flop), 50, 60, "%")
        judge("less memory than the defaults", plain.memory / ours.memory, 3, 5)


def built_in(data: Path, n_turns: int) -> None:
    work = dict(data=data, corpus="wikitext")
    contenders = {
        "mltrain": partial(mltrain_masked, **work, kind="built-in"),
        "ModernBERT": partial(trainer_masked, **work, kind="modern", tuned=True),
    }
    rows = token_rows(data, "wikitext")[1]
    flop = needed_flop(rows, WIDTH, N_LAYERS, 2 * WIDTH, 0.3 * WIDTH * N_TOKENS)
    ours = show(results := race(contenders, n_turns), flop)
    judge("against ModernBERT", ours.speed / results["ModernBERT"].speed, 1.2, 1.5)
    judge("share of peak", 100 * ours.share_of_peak(flop), None, 60, "%")


def classifier(data: Path, n_turns: int) -> None:
    contenders = {"mltrain": mltrain_gem, "hand-written": hand_written_gem}
    results = race({name: partial(run, data=data) for name, run in contenders.items()}, n_turns)
    rows = transformers.AutoTokenizer.from_pretrained(ROBERTA)(list(read_tweets(data)["text"]))
    ours = show(results, needed_flop(rows["input_ids"], 768, 12, 3072, 0))
    judge("against the hand-written loop", ours.speed / results["hand-written"].speed, 10, 13)


def retail(data: Path, n_turns: int) -> None:
    """One seed and one of the peer's rates a turn. A rate stops once it cannot be the best."""
    ours, best, limit = [], None, PATIENCE

    def run(name: str, *args: Any) -> tuple[float, bool]:
        seconds, n_steps, loss = apart(*args)
        print(f"{name:<24}{seconds:6.1f} s {n_steps:6,} updates   loss {loss:.3f}", flush=True)
        return seconds, loss <= time_to_loss.TARGET

    for seed, lr in enumerate(time_to_loss.PEER_RATES):
        ours.append(run(f"mltrain, seed {seed}", time_to_loss.ours, data, seed, math.inf)[0])
        seconds, reached = run(f"Trainer, lr {lr:g}", time_to_loss.peer, data, 0, limit, lr)
        if reached and seconds <= limit:
            best = limit = seconds
    what = f"to a loss of {time_to_loss.TARGET}" + (", at least" if best is None else "")
    judge(what, limit / statistics.median(ours), 5, 10)


def against_release(data: Path, n_turns: int) -> None:
    for work in convergence.WORKS:
        judge(f"to the release's loss on {work}", convergence.speed_up(data, work), 1.7, 3)


def inputs(data: Path, n_turns: int) -> None:
    print(loading.reading().to_string(), flush=True)
    for work in ("wikitext", "tweets", "retail"):
        print(
            f"  loading and masking, {work}: {apart(loading.input_share, data, work):.1%} of a step"
        )


PARTS: dict[str, Callable[[Path, int], None]] = {
    "bert": bert,
    "tweets": partial(bert, corpus="tweets"),
    "built-in": built_in,
    "classifier": classifier,
    "retail": retail,
    "convergence": against_release,
    "inputs": inputs,
}

if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    options.add_argument("--turns", type=int, default=3, help="timed turns, after one to warm up")
    args = options.parse_args()
    print(
        f"{device_name()}, {PRECISION}, "
        f"torch {torch.__version__}, transformers {transformers.__version__}"
    )
    for name in args.only:
        print(f"\n== {name}", flush=True)
        PARTS[name](args.data, args.turns)
