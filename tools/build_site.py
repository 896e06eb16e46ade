"""Build the site in _docs/: nbdev prepares the notebooks, and Quarto renders them and docs/."""

import re
import shutil
import subprocess
from pathlib import Path

import yaml
from nbdev.serve import proc_nbs

ROOT = Path(__file__).parents[1]


def sidebar(site: Path) -> list[object]:
    def pages(pattern: str) -> list[str]:
        return [str(page.relative_to(site)) for page in sorted(site.glob(pattern))]

    packages = sorted(path.name for path in (ROOT / "mltrain").glob("[a-z]*/"))
    source = [{"section": name, "contents": pages(f"{name}/*.ipynb")} for name in packages]
    return [
        {"text": "mltrain", "href": "index.md"},
        {"section": "Tutorials", "contents": pages("tutorials/*.ipynb")},
        {"section": "Reference", "contents": pages("reference/*.ipynb")},
        {"section": "Manual", "contents": [*pages("docs/*.md"), "CONTRIBUTING.md"]},
        {"section": "Source", "contents": [*pages("*.ipynb"), *source]},
    ]


def main() -> None:
    site = proc_nbs(n_workers=2, force=True)
    shutil.copytree(ROOT / "docs", site / "docs")
    for name, copy in [("README.md", "index.md"), ("CONTRIBUTING.md",) * 2, ("LICENSE",) * 2]:
        shutil.copy(ROOT / name, site / copy)
    (site / "tests").mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/public_api.txt", site / "tests")
    # In the repository the notebooks are in nbs/, beside docs/. On the site they are at the top.
    for page in [*site.rglob("*.md"), *site.rglob("*.ipynb")]:
        text = re.sub(r"\]\((\.\./)?nbs/", r"](\1", page.read_text("utf-8"))
        text = re.sub(r"/blob/main/mltrain/([\w/]+)\.py#L\w+", r"/\1.ipynb", text)  # "source" links
        page.write_text(text.replace("../../docs/", "../docs/"), "utf-8")
    themes = {"light": "cosmo", "dark": "darkly"}
    settings = {
        "project": {"type": "website", "output-dir": "_docs"},
        "format": {"html": {"theme": themes, "toc": True, "grid": {"body-width": "1000px"}}},
        "website": {
            "title": "mltrain",
            "sidebar": {"collapse-level": 1, "contents": sidebar(site)},
        },
    }
    (site / "_quarto.yml").write_text(yaml.safe_dump(settings, sort_keys=False))
    subprocess.run(["quarto", "render", "--no-execute"], cwd=site, check=True)
    shutil.rmtree(ROOT / "_docs", ignore_errors=True)
    shutil.move(site / "_docs", ROOT / "_docs")
    print("Open _docs/index.html")


if __name__ == "__main__":
    main()
