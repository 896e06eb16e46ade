"""Muon against AdamW: the same one-cycle fit under each, at a low, the default and a high rate."""

import time
import timeit
import warnings
from pathlib import Path

import torch
from common import fit_quietly, hardware, parser
from lr_find import SETUPS, Setup, fresh

from mltrain.all import FusedAdamW, MLTrainWarning, Muon

RATES = (3e-4, None, 2e-2)  # None is the learner's own.
# Muon is for models that start from random weights, and whose blocks train.
CHOSEN = {k: x for k, x in SETUPS.items() if "pre-trained" not in k and "head only" not in k}


def compare(name: str, setup: Setup, data: Path, lr: float | None) -> str:
    """Print the final validation loss and the CPU seconds under each, and give the hardware."""
    cells = []
    for opt_func in (FusedAdamW, Muon):
        learn, start = fresh(setup, data), time.process_time()
        learn.opt_func = opt_func
        loss = fit_quietly(learn, setup.epochs, lr).final_record[1]
        cells.append(f"{opt_func.__name__} {loss:.3f} in {time.process_time() - start:.1f} s")
    print(f"{name:<32}{lr or learn.lr:.0e}", *cells, sep="   ", flush=True)
    return hardware(learn)


def step_costs() -> None:
    """Print what a step on the default encoder's eight matrices takes, here and in torch."""
    shapes = [(384, 128), (128, 128), (256, 128), (128, 256)] * 2
    matrices = [torch.zeros(shape, requires_grad=True) for shape in shapes]
    for matrix in matrices:
        matrix.grad = torch.randn_like(matrix)
    ours, torchs = Muon(matrices, 1e-3, blocks=matrices), torch.optim.Muon(matrices)
    for name, opt in {"Muon in fp32": ours, "torch.optim.Muon": torchs}.items():
        seconds = min(timeit.repeat(opt.step, timer=time.process_time, repeat=3, number=1))
        print(f"A step of {name}: {1000 * seconds:.0f} ms", flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore", MLTrainWarning)
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=CHOSEN, default=list(CHOSEN))
    args = options.parse_args()
    step_costs()
    machines = {compare(name, CHOSEN[name], args.data, lr) for name in args.only for lr in RATES}
    print(*machines)
