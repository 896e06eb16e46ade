import difflib
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import public_api

import mltrain.all

ROOT = Path(__file__).parents[1]


def modules(root):
    return {str(f.relative_to(root)): f.read_text("utf-8") for f in root.glob("mltrain/**/*.py")}


def test_the_package_is_what_the_notebooks_export(tmp_path):
    # The tutorials export nothing, and write files while they are tested.
    shutil.copytree(ROOT / "nbs", tmp_path / "nbs", ignore=shutil.ignore_patterns("tutorials"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    subprocess.run([Path(sys.executable).with_name("nbdev-export")], cwd=tmp_path, check=True)
    assert modules(tmp_path) == modules(ROOT), "Run `make export`, and delete any orphaned module."


def test_importing_is_silent_and_does_not_start_cuda():
    code = (
        "import sys, torch\n"
        "torch.cuda._lazy_init = torch.cuda.init = lambda: sys.exit('CUDA was started')\n"
        "from mltrain.all import *\n"
        "assert not torch.cuda.is_initialized() and 'transformers' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_no_name_shadows_one_of_fastais():
    import fastai.tabular.all
    import fastai.text.all

    theirs = vars(fastai.tabular.all) | vars(fastai.text.all)
    ours = {name: getattr(mltrain.all, name) for name in mltrain.all.__all__}
    assert "Learner" in ours and "masked_learner" in ours
    assert [name for name, thing in ours.items() if theirs.get(name, thing) is not thing] == []


def test_the_public_api_is_the_one_on_the_list():
    listed, found = public_api.LIST.read_text("utf-8"), public_api.public_api()
    changes = "\n".join(difflib.unified_diff(listed.splitlines(), found.splitlines(), lineterm=""))
    assert not changes, f"If these break no user's program, run `make api`:\n{changes}"


def test_saved_outputs_hold_no_local_paths_or_errors():
    for notebook in [*ROOT.glob("nbs/*.ipynb"), *ROOT.glob("nbs/*/*.ipynb")]:
        signs = f'site-packages|/tmp/|/home/|{re.escape(str(ROOT))}/nbs|"output_type": "error"'
        assert not re.search(signs, notebook.read_text("utf-8")), notebook


def cells_of(notebook):
    return json.loads(notebook.read_text("utf-8"))["cells"]


def test_each_source_notebook_opens_with_its_purpose_and_shows_an_output():
    sources = [*ROOT.glob("nbs/*.ipynb")] + [
        path
        for path in ROOT.glob("nbs/*/*.ipynb")
        if path.parent.name not in ("tutorials", "reference")
    ]
    opening = re.compile(r"# .+\n\n(> .+\n)+\n\S")  # A title, a summary and a paragraph
    silent = [path for path in sources if not any(cell.get("outputs") for cell in cells_of(path))]
    abrupt = [path for path in sources if not opening.match("".join(cells_of(path)[0]["source"]))]
    assert len(sources) > 100 and (silent, abrupt) == ([], [])


def test_saved_outputs_hold_no_warning_but_in_cells_tagged_notice():
    stray = [
        (notebook.name, "".join(output["text"]))
        for notebook in ROOT.glob("nbs/tutorials/*.ipynb")
        for cell in cells_of(notebook)
        for output in cell.get("outputs", [])
        if output.get("name") == "stderr" and "notice" not in cell["metadata"].get("tags", [])
    ]
    assert stray == []


def test_saved_tables_of_losses_take_the_colours_of_the_theme():
    texts = {path.name: path.read_text("utf-8") for path in ROOT.glob("nbs/tutorials/*.ipynb")}
    assert [name for name, text in texts.items() if r"class=\"fastprogress" in text] == []


def test_the_reference_has_every_public_name_with_an_example():
    cells = [
        "".join(cell["source"])
        for page in ROOT.glob("nbs/reference/*.ipynb")
        for cell in cells_of(page)
        if cell["cell_type"] == "code"
    ]
    shown = {cell[len("show_doc(") : -1] for cell in cells if cell.startswith("show_doc(")}
    examples = set(re.findall(r"\w+", " ".join(c for c in cells if not c.startswith("show_doc("))))
    things = {name: getattr(mltrain.all, name) for name in mltrain.all.__all__}
    ours = {name for name, thing in things.items() if thing.__module__.startswith("mltrain")}
    assert len(ours) > 60 and ours - shown == set()
    assert {name.rpartition(".")[2] for name in shown} - examples == set()


def test_no_link_in_the_docs_or_notebooks_is_broken():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("nbs/*/*.ipynb")]
    for page in pages:
        for path, anchor in re.findall(
            r"\]\(([\w./-]+\.\w+)(?:#([\w-]+))?\)", page.read_text("utf-8")
        ):
            target = page.parent / path
            assert target.exists(), (page.name, path)
            if anchor and target.suffix == ".md":
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
                known = [
                    re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings
                ]
                assert anchor in known, (page.name, path, anchor)
