"""Gather in gpu-wheels/ what `make gpu-check` needs on a Linux machine with no network.

That machine has Python 3.12, torch, transformers, and the usual NumPy, pandas, pyarrow, SciPy,
scikit-learn and matplotlib. Those are too large to carry, and are the very thing to be tried.
"""

import argparse
import shutil
import subprocess
import sys
from pathlib import Path

WHEELS = Path(__file__).resolve().parents[1] / "gpu-wheels"
LIMIT = 60e6
# Their own requirements would bring torch, or spaCy, which mltrain never imports.
ALONE = ["fastai>=2.8.12,<2.9", "accelerate", "peft"]
# With all that they require. Later fastprogress brings a web framework.
WHOLE = ["fastcore", "fasttransform", "fastdownload", "fastprogress<1.0.4", "cloudpickle"]
WHOLE += ["ipython", "ipywidgets", "python-calamine", "requests", "psutil", "pytest", "hypothesis"]
WHOLE += ["chardet>=7.8", "defusedxml>=0.7.1", "narwhals>=2.0"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--python", default="3.12", help="the version on that machine")
    parser.add_argument("--cpu", default="x86_64", help="its processor, such as aarch64")
    args = parser.parse_args()
    shutil.rmtree(WHEELS, ignore_errors=True)  # Or two versions of a package would lie there.
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--dest", WHEELS]
    pip += ["--only-binary=:all:", f"--python-version={args.python}"]
    pip += [f"--platform=manylinux{kind}_{args.cpu}" for kind in ("2014", "_2_17", "_2_28")]
    subprocess.run([*pip, "--no-deps", *ALONE], check=True)
    subprocess.run([*pip, *WHOLE], check=True)
    sizes = [wheel.stat().st_size for wheel in WHEELS.glob("*.whl")]
    print(f"{WHEELS.name}/ holds {len(sizes)} wheels, {sum(sizes) / 1e6:.0f} MB.")
    if sum(sizes) > LIMIT:
        sys.exit(f"That is over the limit of {LIMIT / 1e6:.0f} MB.")


if __name__ == "__main__":
    main()
