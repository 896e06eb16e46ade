"""Install mltrain as a user would, with no extras, in a new environment, and use it there.

Each argument is "wheel", the default, which builds one; or what pip is to install, such as
git+file:///a/clone. They are tried in turn, and share the packages that mltrain requires.
The environment takes about 6 GB of the temporary folder, and is deleted at the end.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).resolve().parents[1]


def run(folder: Path, program: str, *arguments: str | Path) -> None:
    """Run a program of the environment in `folder`, where the checkout cannot be imported."""
    print(f"$ {program}", *arguments, flush=True)
    variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
    variables |= {"MPLBACKEND": "agg", "OMP_NUM_THREADS": "1"}
    subprocess.run(
        [folder / "env/bin" / program, *arguments], cwd=folder, env=variables, check=True
    )


def build_wheel(folder: Path) -> Path:
    """From a copy, since setuptools packs whatever an earlier build left in build/."""
    left_out = shutil.ignore_patterns(".*", "_docs", "_proc", "build", "*.egg-info", "nbs")
    source = shutil.copytree(ROOT, folder / "source", ignore=left_out)
    run(folder, "pip", "wheel", "--quiet", "--no-deps", source)
    shutil.rmtree(source)
    (wheel,) = folder.glob("mltrain-*.whl")
    return wheel


def use(folder: Path) -> None:
    """Run the README's examples and commands, and the features that need an extra."""
    readme = shutil.copy(ROOT / "README.md", folder)
    run(folder, "python", shutil.copy(ROOT / "tests/readme_examples.py", folder), readme)
    run(folder, "python", shutil.copy(ROOT / "tests/without_extras.py", folder))


def main() -> None:
    with TemporaryDirectory(prefix="mltrain-install-") as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        for given in sys.argv[1:] or ["wheel"]:
            source = build_wheel(folder) if given == "wheel" else given
            source = Path(source).resolve() if Path(source).exists() else source
            run(folder, "pip", "install", "--quiet", "--no-compile", source)
            use(folder)
            run(folder, "pip", "uninstall", "--quiet", "--yes", "mltrain")
    print("The clean install works.")


if __name__ == "__main__":
    main()
