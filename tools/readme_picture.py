"""Run the README's first example, and save what it draws as docs/picture.png."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]

if __name__ == "__main__":
    plt.switch_backend("agg")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text("utf-8"), re.S)[1])
    plt.savefig(ROOT / "docs/picture.png", dpi=80)
