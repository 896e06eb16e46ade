"""Install mltrain as a user would, with no extras, in a new environment, and use it there.

Without an argument this builds a wheel. Or name what pip is to install, such as git+file:///a/clone.
The environment takes about 6 GB of the temporary folder, and is deleted at the end.
"""

import os
import re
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
    """Run the command, the README's first example, and the features that need an extra."""
    rows = [f"{n // 10},item {n % 7},{n % 7 + 0.5}" for n in range(400)]
    (folder / "events.csv").write_text("\n".join(["customer,product,amount", *rows]), "utf-8")
    options = "--id-col customer --token-col product --value-cols amount --epochs 1 --out model"
    run(folder, "mltrain", "events.csv", *options.split())
    example = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[0]
    (folder / "readme.py").write_text(example, "utf-8")
    run(folder, "python", "readme.py")
    run(folder, "python", shutil.copy(ROOT / "tests/without_extras.py", folder))


def main() -> None:
    with TemporaryDirectory(prefix="mltrain-install-") as name:
        folder = Path(name)
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        source = sys.argv[1] if sys.argv[1:] else build_wheel(folder)
        source = Path(source).resolve() if Path(source).exists() else source
        run(folder, "pip", "install", "--quiet", "--no-compile", source)
        use(folder)
    print("The clean install works.")


if __name__ == "__main__":
    main()
