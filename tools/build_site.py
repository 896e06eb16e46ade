"""Build the site in _docs/: nbdev prepares the notebooks, and Quarto renders them and docs/."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlsplit

import nbformat
import yaml
from bs4 import BeautifulSoup
from nbdev.serve import proc_nbs

ROOT = Path(__file__).parents[1]


CHAPTERS = [
    "masking/mask.ipynb",
    "callbacks/masking.ipynb",
    "models/groups.ipynb",
    "callbacks/lr_find.ipynb",
    "loop/accumulation.ipynb",
    "models/encoder.ipynb",
]


def sidebar(site: Path) -> list[object]:
    def pages(pattern: str) -> list[str]:
        found = [page.relative_to(site).as_posix() for page in sorted(site.glob(pattern))]
        return [page for page in found if page not in CHAPTERS]

    index = (site / "docs/index.md").read_text("utf-8")
    manual = [f"docs/{name}" for name in re.findall(r"\]\(([\w-]+\.md)\)", index)]
    packages = sorted(path.name for path in (ROOT / "mltrain").glob("[a-z]*/"))
    source = [{"section": name, "contents": pages(f"{name}/*.ipynb")} for name in packages]
    return [
        {"text": "mltrain", "href": "index.md"},
        {"section": "Tutorials", "contents": pages("tutorials/*.ipynb")},
        {"section": "Chapters", "contents": CHAPTERS},
        {"section": "Reference", "contents": pages("reference/*.ipynb")},
        {"section": "Manual", "contents": ["docs/index.md", *manual, "CONTRIBUTING.md"]},
        {"section": "Source", "contents": [*pages("*.ipynb"), *source]},
    ]


def restore_opening(page: Path, source: Path) -> None:
    """Put back the paragraphs after a notebook's title and summary, which nbdev leaves out."""
    opening = nbformat.read(source, 4).cells[0].source.split("\n\n", 2)[2:]
    notebook = nbformat.read(page, 4)
    notebook.cells[1:1] = map(nbformat.v4.new_markdown_cell, opening)
    nbformat.write(notebook, page)


def broken_links(built: Path) -> Iterator[str]:
    """Each link or picture in the `built` site that leads to no file of it, or to no anchor."""
    anchors, links = {}, {}
    for path in built.rglob("*.html"):
        page = BeautifulSoup(path.read_text("utf-8"), "html.parser")
        anchors[path] = {"", *(tag["id"] for tag in page.select("[id]"))}
        links[path] = {str(tag.get("href") or tag.get("src", "")) for tag in page(["a", "img"])}
    for path in links:
        for link in links[path]:
            if (url := urlsplit(link)).scheme or url.netloc:
                continue
            target = (path.parent / unquote(url.path)).resolve() if url.path else path
            if not target.exists() or unquote(url.fragment) not in anchors.get(target, {""}):
                yield f"{path.relative_to(built)}: {link}"


def main() -> None:
    site = proc_nbs(n_workers=2, force=True)
    for page in site.rglob("*.ipynb"):
        restore_opening(page, ROOT / "nbs" / page.relative_to(site))
    for folder in ("docs", "benchmarks"):
        shutil.copytree(ROOT / folder, site / folder)
    for name, copy in [("README.md", "index.md"), ("CONTRIBUTING.md",) * 2, ("LICENSE",) * 2]:
        shutil.copy(ROOT / name, site / copy)
    (site / "tests").mkdir(exist_ok=True)
    shutil.copy(ROOT / "tests/public_api.txt", site / "tests")
    # In the repository the notebooks are in nbs/, beside docs/. On the site they are at the top.
    for page in [*site.rglob("*.md"), *site.rglob("*.ipynb")]:
        text = re.sub(r"\]\((\.\./)?nbs/", r"](\1", page.read_text("utf-8"))
        text = re.sub(r"/blob/main/mltrain/([\w/]+)\.py#L\w+", r"/\1.ipynb", text)  # "source" links
        text = re.sub(r"\.html#(_\w+|\w+\.\w+)\)", ".html)", text)  # Such names have no heading.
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
    if broken := sorted(broken_links(ROOT / "_docs")):
        sys.exit("\n".join(["These links are broken:", *broken]))
    print("Open _docs/index.html")


if __name__ == "__main__":
    main()
