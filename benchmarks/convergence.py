"""Seconds until the built-in encoder reaches the validation loss of the first release's long fit.

The release is taken from git, and runs one cycle with its defaults. This checkout runs cycles of
growing length, each from the start, until one ends at that loss or below. Both are scored by the
same function on the same hidden tokens, off the clock.
"""

import json
import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common import parser
from race import PRECISION, device_name

RELEASE = "3f9c207"
ROOT = Path(__file__).resolve().parent.parent
WORKS = ("events", "text")
EPOCHS = 20
SHARES = (0.3, 0.45, 0.6, 0.8, 1.0, 1.25)  # Of the release's updates
TOLERANCE = 1e-3  # In nats: rounding alone moves the end of a fit by less


def unpack_release(folder: Path) -> None:
    archive = folder / "release.zip"
    if subprocess.run(["git", "archive", "-o", archive, RELEASE, "mltrain"], cwd=ROOT).returncode:
        sys.exit(f"This needs commit {RELEASE}. In a shallow clone, run git fetch --unshallow.")
    with zipfile.ZipFile(archive) as files:
        files.extractall(folder)


def fit(name: str, root: Path, *args: Any) -> dict[str, Any]:
    """Run `one_cycle.py` with `args` on the mltrain in `root`, and print the result."""
    command = [sys.executable, ROOT / "benchmarks" / "one_cycle.py", *map(str, args)]
    output = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": str(root)}, text=True)
    found: dict[str, Any] = json.loads(output.splitlines()[-1])
    if Path(found["package"]).resolve().parents[1] != root.resolve():
        raise RuntimeError(f"{name} ran with {found['package']}, and not with that in {root}.")
    print(
        f"{name:<24}{found['seconds']:6.1f} s {found['updates']:6,} updates   "
        f"loss {found['loss']:.3f}",
        flush=True,
    )
    return found


def speed_up(
    data: Path,
    work: str,
    epochs: float = EPOCHS,
    shares: Sequence[float] = SHARES,
    optimizer: str | None = None,
) -> float:
    """How many times as fast as the release this checkout is; 0 if no cycle reached its loss."""
    with tempfile.TemporaryDirectory() as folder:
        unpack_release(Path(folder))
        then = fit(f"{work}, {RELEASE}", Path(folder), data, work, epochs)
    for share in sorted(shares):
        name, more = f"{work}, {optimizer or 'defaults'}", [optimizer] if optimizer else []
        now = fit(name, ROOT, data, work, share * epochs, *more)
        if now["loss"] <= then["loss"] + TOLERANCE:
            return float(then["seconds"] / now["seconds"])
    return 0.0


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=WORKS, default=WORKS)
    options.add_argument("--epochs", type=float, default=EPOCHS, help="of the release's fit")
    options.add_argument("--shares", type=float, nargs="+", default=SHARES, help="of those epochs")
    options.add_argument("--optimizer", choices=["Muon", "FusedAdamW"], help="of this checkout")
    args = options.parse_args()
    print(f"{device_name()}, {PRECISION}")
    for work in args.only:
        ratio = speed_up(args.data, work, args.epochs, args.shares, args.optimizer)
        print(f"  {ratio:.2f}x" if ratio else "  No cycle reached the release's loss.", flush=True)
