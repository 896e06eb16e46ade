"""What the package imports: layers in their order, and nothing that settings.ini does not name."""

import ast
import re
import sys
from configparser import ConfigParser
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

ROOT = Path(__file__).parents[1]


def imports_of(source, package):
    """The full name of all that `source` imports, anywhere, and the extra that `need` names."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((f"{module}.{alias.name}", None) for alias in node.names)
        elif isinstance(node, ast.Call) and node.args and isinstance(node.args[0], ast.Constant):
            function = getattr(node.func, "id", getattr(node.func, "attr", None))
            if function == "import_module":
                yield resolve_name(node.args[0].value, package), None
            elif function == "need":
                given = [*node.args[1:], *(keyword.value for keyword in node.keywords)]
                yield node.args[0].value, given[0].value if given else "hf"


@cache
def all_imports():
    """Each module of the package, with each thing that it imports and the extra, if any."""
    found = []
    for file in ROOT.glob("mltrain/**/*.py"):
        parts = file.relative_to(ROOT).with_suffix("").parts
        if not parts[1].startswith("_"):
            named = imports_of(file.read_text("utf-8"), ".".join(parts[:-1]))
            found += [(".".join(parts), name, extra) for name, extra in named]
    return found


def test_every_way_of_importing_is_seen():
    source = """
import a.b as c
from .. import data
def later():
    from .own import thing
    importlib.import_module("mltrain.cli"), need("d.e"), need("f", extra="onnx")"""
    plain = ["a.b", "mltrain.data", "mltrain.core.own.thing", "mltrain.cli"]
    expected = dict.fromkeys(plain) | {"d.e": "hf", "f": "onnx"}
    assert dict(imports_of(source, "mltrain.core")) == expected


def test_a_package_imports_only_from_the_rows_above_its_own():
    table = (ROOT / "docs/architecture.md").read_text("utf-8").split("| Package |")[1]
    rows = re.findall(r"^\| (`.*?) \|", table.split("\n\n")[0], re.M)
    row = {name: i for i, cell in enumerate(rows) for name in re.findall(r"\w+", cell)}
    assert set(row) == {module.split(".")[1] for module, _, _ in all_imports()}
    wrong = []
    for module, name, _ in all_imports():
        if name.startswith("mltrain."):
            own, other = module.split(".")[1], name.split(".")[1]
            if other != own and row[other] >= row[own]:
                wrong.append(f"{module} imports {name}")
    # `TokenValueLoss.metrics` is public, and must give fastai's metrics.
    # A stock Learner's `show_results` draws on `diagnose`, which needs the masking callback.
    assert sorted(wrong) == [
        "mltrain.callbacks.stock imports mltrain.learner.show_masks.masked_results",
        "mltrain.objectives.losses imports mltrain.loop.metrics.MeanLoss",
    ]


def test_what_is_inferred_about_a_model_is_asked_of_its_spec():
    inferring = "Forward usable_length token_table find_token_table find_blocks run_order"
    inferring += " hidden_states layer_states model_inputs"
    outside = [
        f"{module} imports {name}"
        for module, name, _ in all_imports()
        if name.startswith("mltrain.") and name.rpartition(".")[2] in inferring.split()
        if module.split(".")[1] not in ("core", "masking", "models")
    ]
    assert outside == []


def requirements():
    """For each extra, and None for a plain install, each package's name and whole requirement."""
    parser = ConfigParser()
    parser.read(ROOT / "settings.ini", "utf-8")
    return {
        key.rpartition("_")[0] or None: {re.match(r"[\w-]+", r)[0]: r for r in value.split()}
        for key, value in parser["DEFAULT"].items()
        if key.endswith("requirements")
    }


def test_all_that_is_imported_is_declared():
    declared, undeclared = requirements(), set()
    spelt = {"sklearn": "scikit-learn", "IPython": "ipython"}
    for module, name, extra in all_imports():
        top = name.split(".")[0]
        if module.endswith((".on_ray", ".ray_trials")):  # Imported after a `need`
            extra = "ray"
        known = [*declared[None], *declared[extra], "mltrain"]
        if (
            top not in sys.stdlib_module_names
            and spelt.get(top, top.replace("_", "-")) not in known
        ):
            undeclared.add(f"{top} in {module}")
    assert undeclared == set()


def test_every_requirement_of_users_has_a_lower_bound():
    listed = [
        r for extra, named in requirements().items() if extra != "dev" for r in named.values()
    ]
    assert len(listed) > 20 and [r for r in listed if ">=" not in r] == []
