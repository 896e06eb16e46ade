"""Training loops take turns, each in a process of its own, so that they share no heap or cache."""

import multiprocessing
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from mltrain.callbacks.precision import resolve_precision
from mltrain.core.devices import best_device
from mltrain.core.versions import cpu_features

DEVICE = best_device()
PRECISION = resolve_precision("auto", DEVICE)  # What mltrain and the tuned peers use


def device_name() -> str:
    """The card, or the CPU and its threads."""
    if DEVICE.type == "cuda":
        return torch.cuda.get_device_name()
    cpu = cpu_features().get("cpu_name") or platform.machine()
    return f"{cpu}, " + ("MPS" if DEVICE.type == "mps" else f"{torch.get_num_threads()} threads")


def now() -> float:
    if DEVICE.type != "cpu":
        torch.accelerator.synchronize()
    return time.perf_counter()


def matmul_peak(precision: str) -> float:
    """The best FLOP/s of five large matrix products."""
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    size, seconds = 2048 if DEVICE.type == "cpu" else 8192, []
    x = torch.randn(size, size, dtype=dtype, device=DEVICE)
    for _ in range(5):
        start, _ = now(), x @ x.T
        seconds.append(now() - start)
    return 2 * size**3 / min(seconds)


def peak_resident() -> int:
    """The most memory that this process has held, in bytes."""
    if (status := Path("/proc/self/status")).exists():  # getrusage would count the parent's too.
        return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource  # Windows has none.

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


class Finished(BaseException):
    """Ends a training loop from inside."""


class Turn(NamedTuple):
    tokens: int  # Real ones
    seconds: float
    memory: int  # The peak so far in bytes, above what data and weights took
    peak: float  # FLOP/s of large products, in the contender's precision


class Track:
    """A contender's side of a race. Its loop calls `step` after each update."""

    def __init__(self, pipe: Connection) -> None:
        self.pipe, self.n_steps, self.memory = pipe, 0, 0
        self.tokens = torch.zeros((), dtype=torch.long, device=DEVICE)

    def ready(self, model: torch.nn.Module, steps_per_turn: int, precision: str) -> None:
        """Call with data and model in memory, before anything is set up for training."""
        self.steps_per_turn, self.precision = steps_per_turn, precision
        self.weights = sum(p.numel() * p.element_size() for p in model.parameters())
        self.resident = psutil.Process().memory_info().rss
        self._wait()

    def _wait(self) -> None:
        if not self.pipe.recv():
            raise Finished
        self.tokens.zero_()
        self.started = now()

    def _memory(self) -> int:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated() - self.weights
        return peak_resident() - self.resident

    def step(self, attention_mask: torch.Tensor) -> None:
        self.tokens += attention_mask.sum()
        self.n_steps += 1
        if self.n_steps % self.steps_per_turn == 0:
            seconds, tokens = now() - self.started, int(self.tokens)
            self.memory = max(self.memory, self._memory())
            peak = matmul_peak(self.precision)  # Each time, since a shared machine's speed drifts
            if DEVICE.type == "cuda":
                torch.cuda.reset_peak_memory_stats()  # Those products are not the contender's.
            self.pipe.send(Turn(tokens, seconds, self.memory, peak))
            self._wait()


def _quiet() -> None:
    sys.stdout = open(os.devnull, "w")  # noqa: SIM115
    warnings.simplefilter("ignore")
    torch.manual_seed(0)


def _contend(contender: Callable[[Track], Any], pipe: Connection) -> None:
    _quiet()
    with suppress(Finished):
        contender(Track(pipe))


def apart(func: Callable[..., Any], *args: Any) -> Any:
    """`func(*args)` in a new process."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _quiet) as pool:
        return pool.submit(func, *args).result()


@dataclass
class Result:
    warm_up: Turn
    turns: list[Turn]

    @property
    def speeds(self) -> list[float]:
        return [turn.tokens / turn.seconds for turn in self.turns]

    @property
    def speed(self) -> float:
        return statistics.median(self.speeds)

    @property
    def start_up(self) -> float:
        """Seconds that the first turn, with set-up and compiling, took beyond the usual."""
        return max(0, self.warm_up.seconds - self.warm_up.tokens / self.speed)

    @property
    def memory(self) -> int:
        return self.turns[-1].memory

    def share_of_peak(self, flop_per_token: float) -> float:
        return statistics.median(t.tokens * flop_per_token / t.seconds / t.peak for t in self.turns)


def race(contenders: Mapping[str, Callable[[Track], Any]], n_turns: int) -> dict[str, Result]:
    """One turn each to warm up, then `n_turns` each in rotation. Only one runs at a time."""
    context, pipes, processes = multiprocessing.get_context("spawn"), {}, []
    turns: dict[str, list[Turn]] = {name: [] for name in contenders}
    try:
        for _ in range(n_turns + 1):
            for name, contender in contenders.items():
                if name not in pipes:
                    pipes[name], theirs = context.Pipe()
                    processes.append(context.Process(target=_contend, args=(contender, theirs)))
                    processes[-1].start()
                    theirs.close()
                pipes[name].send(True)
                turns[name].append(pipes[name].recv())
        for pipe, process in zip(pipes.values(), processes, strict=True):
            pipe.send(False)
            process.join()
    finally:
        for process in processes:
            process.terminate()
    return {name: Result(first, timed) for name, (first, *timed) in turns.items()}
