"""Run the GPU tests and a short race against `Trainer` with this Python, and write one report.

Nothing is installed or downloaded. A package that this Python lacks is taken from gpu-wheels/, if
`make gpu-wheels` has filled that. Without a GPU, the same runs on the CPU.
"""

import argparse
import os
import platform
import subprocess
import sys
import time
import zipfile
from importlib import metadata
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile

ROOT = Path(__file__).resolve().parents[1]
SHOWN = ["torch", "transformers", "fastai", "numpy", "pandas", "pyarrow", "scikit-learn"]
PYTEST = ["-m", "pytest", "-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
TESTS = ["tests/test_gpu.py", "tests/test_memory.py::test_a_real_lack_of_memory_on_cuda"]
DEVICE = "import mltrain.all, race; print(race.device_name())"
SECONDS = 470  # For all steps together


def unpack_missing(wheels: Path, site: Path) -> None:
    """Unpack into `site` those of the `wheels` whose package this Python does not have."""
    for wheel in wheels.glob("*.whl"):
        if not any(metadata.distributions(name=wheel.name.partition("-")[0])):
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(site)


def versions(site: Path) -> str:
    found = [f"Python {platform.python_version()}"]
    for name in SHOWN:
        package = next(iter(metadata.distributions(name=name, path=[str(site), *sys.path])), None)
        found.append(f"{name} {package.version if package else 'missing'}")
    return ", ".join(found)


def run(arguments: list[str], site: Path, deadline: float) -> tuple[bool, str]:
    """Whether this Python ran `arguments` to a good end before `deadline`, and what it printed."""
    path = [ROOT, ROOT / "benchmarks", site, *filter(None, [os.environ.get("PYTHONPATH")])]
    env = {"PYTHONPATH": os.pathsep.join(map(str, path)), "PYTHONUTF8": "1", "HF_HUB_OFFLINE": "1"}
    env["PYTHONWARNINGS"] = "ignore::FutureWarning"  # They would break the report's table.
    with TemporaryFile("w+", encoding="utf-8", errors="replace") as log:
        try:
            done = subprocess.run(
                [sys.executable, "-u", *arguments],
                cwd=ROOT,
                env=os.environ | env,
                stdout=log,
                stderr=log,
                timeout=max(1, deadline - time.monotonic()),
            )
            passed, ending = done.returncode == 0, ""
        except subprocess.TimeoutExpired:
            passed, ending = False, "\nStopped: the time was up."
        log.seek(0)
        return passed, log.read().strip() + ending


def check(steps: dict[str, list[str]], report: Path, seconds: float = SECONDS) -> bool:
    """Whether all `steps` pass. The report is written again after each, should one hang."""
    start, outcomes, sections = time.monotonic(), [], []
    with TemporaryDirectory() as folder:
        unpack_missing(ROOT / "gpu-wheels", site := Path(folder))
        for title, arguments in steps.items():
            print(f"{title}...", flush=True)
            began = time.monotonic()
            passed, text = run(arguments, site, start + seconds)
            outcomes.append(passed)
            text = text if passed and arguments[0] != "-m" else f"```\n{text}\n```"
            verdict = f"{'passed' if passed else 'FAILED'} in {time.monotonic() - began:.0f} s"
            sections.append(f"## {title}: {verdict}\n\n{text}\n")
            top = f"# GPU check\n\n{platform.system()}, {versions(site)}\n"
            report.write_text("\n".join([top, *sections]), "utf-8")
    return all(outcomes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("report", type=Path, nargs="?", default=Path("gpu-report.md"))
    report = parser.parse_args().report
    steps = {
        "Device": ["-c", DEVICE],
        "Tests": [*PYTEST, *TESTS],
        "Race": ["benchmarks/short_race.py"],
    }
    passed = check(steps, report)
    print(report.read_text("utf-8"))
    print(f"The report is in {report}.")
    if not passed:
        sys.exit(
            'The check failed. If a package is missing, run pip install ".[hf]" accelerate pytest '
            "hypothesis; or, for a machine with no network, bring the folder of `make gpu-wheels`."
        )


if __name__ == "__main__":
    main()
