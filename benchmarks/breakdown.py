"""Where mltrain's time goes on a CPU in two of `speed.py`'s races, by kind of operation."""

import re
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from common import parser
from contenders import mltrain_gem, mltrain_masked
from race import Finished, apart

KINDS = {
    "matrix products": r"aten::(mm|addmm)$",
    "attention's products": r"aten::bmm$",
    "casts and copies": r"aten::(copy_|_to_copy|fill_)$",
    "softmax": r"aten::.*softmax",
    "optimizer and clipping": r"aten::(_fused_adamw_|_foreach|linalg_vector_norm)",
    "other operations": r"aten::",
}


class Profiled:
    """In place of a `Track`: a turn to warm up, and one under torch's profiler."""

    def ready(self, model: Any, steps_per_turn: int, precision: str) -> None:
        self.turn, self.n_steps, self.profiler = steps_per_turn, 0, torch.profiler.profile()

    def step(self, attention_mask: torch.Tensor) -> None:
        self.n_steps += 1
        if self.n_steps == self.turn:
            self.profiler.start()
            self.started = time.perf_counter()
        elif self.n_steps == 2 * self.turn:
            self.seconds = time.perf_counter() - self.started
            self.profiler.stop()
            raise Finished


def shares(contender: Callable[[Any], None]) -> dict[str, float]:
    with suppress(Finished):
        contender(track := Profiled())
    found = Counter[str]()
    for event in track.profiler.key_averages():
        for kind in [kind for kind in KINDS if re.match(KINDS[kind], event.key)][:1]:
            found[kind] += event.self_cpu_time_total / 1e6 / track.seconds
    return {kind: found[kind] for kind in KINDS} | {"Python and random bits": 1 - found.total()}


if __name__ == "__main__":
    data = parser(__doc__).parse_args().data
    races = {
        "bert": partial(mltrain_masked, data=data, corpus="wikitext", kind="bert"),
        "classifier": partial(mltrain_gem, data=data),
    }
    for name, contender in races.items():
        print(
            name, *(f"{kind} {x:.0%}" for kind, x in apart(shares, contender).items()), sep="\n  "
        )
