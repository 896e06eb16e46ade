"""What a notebook prints for a beginner's mistakes, in a real IPython shell."""

import builtins
import copy
import inspect
import os
import pickle
import re
import sys
from pathlib import Path
from types import ModuleType

import nbformat
import pytest
from IPython.core.interactiveshell import InteractiveShell
from nbclient import NotebookClient
from traitlets.config import Config

import mltrain.all
import mltrain.inference
from mltrain.all import MLTrainError

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
SETUP, MISTAKES, HABITS = re.split(
    r"^## .*\n", Path(__file__).with_name("mistakes.txt").read_text("utf-8"), flags=re.M
)[1:]
HINT = "Run %tb for the full traceback."


class Shell(InteractiveShell):
    """Keeps what a kernel would send to the browser."""

    shown = None

    def _showtraceback(self, etype, evalue, stb):
        self.shown = "\n".join(stb)

    def fail(self, code):
        self.shown = None
        error = self.run_cell(code, store_history=True).error_in_exec
        assert error is not None, f"{code} worked"
        return error, self.shown


@pytest.fixture(scope="module")
def session(tmp_path_factory):
    folder, known = tmp_path_factory.mktemp("notebook"), set(vars(builtins))
    settings = Config({"HistoryManager": {"enabled": False}})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        patch.setattr(InteractiveShell, "_instance", None)
        shell = Shell.instance(
            config=settings, ipython_dir=str(folder), user_module=ModuleType("the_notebook")
        )
        shell.run_cell(SETUP).raise_error()
        yield shell, folder
        Shell.clear_instance()
    for name in set(vars(builtins)) - known:
        delattr(builtins, name)
    for name in ("last_type", "last_value", "last_traceback", "last_exc"):
        vars(sys).pop(name, None)


@pytest.fixture
def shell(session, monkeypatch, clean_slate):
    monkeypatch.chdir(session[1])
    return session[0]


@pytest.mark.parametrize("line", MISTAKES.strip().splitlines(), ids=lambda x: x.split("  # ")[0])
def test_a_mistake_shows_the_users_line_and_what_to_type(shell, line):
    code, kind, advice = re.fullmatch(r"(.*)  # (?:(\w+Error): )?(.*)", line).groups()
    error, shown = shell.fail(code)
    assert isinstance(error, MLTrainError) and isinstance(
        error, getattr(builtins, kind or "ValueError")
    )
    place, own, _, *message, _, hint = shown.splitlines()
    assert re.fullmatch(r"Cell( In\[\d+\])?, line 1", place)
    assert (own.strip(), hint) == (code, HINT)
    assert len(message) <= 2 and advice in message[0] and "Exception occur" not in shown
    again = pickle.loads(pickle.dumps(error))
    assert (type(again), str(again)) == (type(error), str(error))


@pytest.mark.parametrize("code", HABITS.strip().splitlines())
def test_a_call_from_habit_works(shell, code):
    assert shell.run_cell(f"assert {code}").error_in_exec is None, shell.shown


def public_callables():
    for module in (mltrain.all, mltrain.inference):
        for name in module.__all__:
            thing = getattr(module, name)
            called = thing.__init__ if inspect.isclass(thing) else thing
            if getattr(called, "__module__", "").startswith("mltrain.") and "Learner" not in name:
                yield name, thing


def test_every_public_function_and_class_corrects_a_misspelt_keyword():
    tried, unexplained = 0, []
    for name, thing in public_callables():
        params = inspect.signature(thing.__init__ if inspect.isclass(thing) else thing).parameters
        names = [x for x, param in params.items() if len(x) > 4 and "*" not in str(param)[:1]]
        if not names or any(param.kind == param.VAR_KEYWORD for param in params.values()):
            continue
        with pytest.raises((TypeError, MLTrainError)) as caught:
            thing(**{names[0] + names[0][-1]: 1})
        tried += 1
        if f"Did you mean {names[0]!r}?" not in str(caught.value):
            unexplained.append(name)
    assert tried > 40 and unexplained == []


def test_the_full_trace_is_there_on_request(shell):
    error, short = shell.fail("S.from_events(df, 'customer', 'token')")
    assert "check_columns" not in short
    shell.run_cell("%tb")
    assert "check_columns" in shell.shown and HINT not in shell.shown
    *_, last = inspect.getinnerframes(sys.last_traceback)  # Where %debug starts
    assert sys.last_value is error and last.function == "check_columns"
    try:
        shell.run_cell("from mltrain.core.errors import check_count\n%xmode Minimal")
        assert "Cell" not in shell.fail("learn.fitt")[1]
        shell.run_cell("%xmode Verbose")
        assert "least=1" in re.sub(r"\x1b.*?m| ", "", shell.fail("check_count('k', 0)")[1])
    finally:
        shell.run_cell("%xmode Context")
    assert shell.fail("learn.fitt")[1].endswith(HINT)


def test_other_errors_and_the_shell_are_left_alone(shell):
    assert HINT not in shell.fail("df['nothing']")[1]
    assert shell.custom_exceptions == () and not hasattr(KeyError, "_render_traceback_")


OWN_CODE = """
class Broken(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.out = nn.Embedding(60, 4), nn.Linear(5, 60)
    def forward(self, input_ids):
        return self.out(self.table(input_ids))
def bad_mask(batch):
    return {"input_ids": batch["ids"]}
class Typo(Callback):
    def after_batch(self):
        {}["lose"]
class Bare(Callback):
    def after_batch(self):
        assert self.epoch < 0
"""


@pytest.mark.parametrize(
    ("code", "kind", "own_line", "said"),
    [
        ("masked_learner(dls, Broken())", MLTrainError, "return self.out(self.table(", "shapes"),
        ("masked_learner(dls, mask_fn=bad_mask, **small)", KeyError, 'batch["ids"]', "'ids'"),
        ("fresh.fit(1, cbs=Typo())", KeyError, '{}["lose"]', "KeyError: lose\n"),
        ("fresh.fit(1, cbs=Bare())", IndexError, "assert self.epoch < 0", "\nAssertionError\n"),
    ],
)
def test_the_users_own_code_stays_in_sight(shell, code, kind, own_line, said):
    shell.run_cell(OWN_CODE, store_history=True)
    error, shown = shell.fail(code)
    assert type(error) is kind and str(pickle.loads(pickle.dumps(error))) == str(error)
    assert shown.index(code) < shown.index(own_line) and said in shown
    assert "site-packages" not in shown and len(shown.splitlines()) < 14
    if "mask_fn" in code:  # One is enough: IPython is slow to format a long trace.
        shell.run_cell("%tb")
        assert os.path.join("mltrain", "learner") in shell.shown


def test_an_unusual_argument_is_not_blamed_for_the_users_own_error(shell):
    shell.run_cell(OWN_CODE)
    error, _ = shell.fail("fresh.fit(1, '0.01', cbs=Typo())")  # fastai takes that rate.
    assert type(error) is KeyError


def test_a_call_over_several_lines_and_in_a_function(shell):
    code = (
        "def load():\n    return S.from_events(\n        df, 'customer',\n        'token')\nload()"
    )
    lines = shell.fail(code)[1].splitlines()
    assert lines[0].endswith("line 5") and lines[2].endswith("line 2, in load")
    assert [line.strip() for line in lines[3:6]] == [x.strip() for x in code.splitlines()[1:4]]


def test_an_error_that_the_user_was_handling_is_named(shell):
    shown = shell.fail("try: 1 / 0\nexcept ZeroDivisionError: read_table('no.csv')")[1]
    assert "This came after ZeroDivisionError" in shown and shown.count("Cell") == 1


def test_control_characters_in_the_users_text_are_spelt_out(shell):
    error, shown = shell.fail(r"read_table('\x1b[8mhidden\r.csv')")
    assert "\x1b[8m" in str(error) and r"file '\x1b[8mhidden\r.csv'" in shown
    assert not re.search("[\x1b\r]", shown)


def test_attributes_are_found_and_missed_as_before(shell):
    learn, clf, dls = (shell.user_ns[name] for name in ("learn", "clf", "dls"))
    assert not hasattr(clf, "recommend") and not hasattr(type(dls), "from_df")
    assert getattr(dls, "head", 5) == 5 and getattr(learn.recorder, "evaluate", 5) == 5
    assert learn.config is learn.model.config and dls.bs == dls.train.bs
    assert copy.deepcopy(dls).tokenizer == dls.tokenizer


def test_a_real_kernel_stores_the_short_form_and_gives_the_full_one():
    cells = ["from mltrain.core.errors import check_count", "check_count('bs', 0)", "%tb"]
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells)))
    NotebookClient(notebook, allow_errors=True, timeout=120).execute()
    (short,), (full,) = (cell.outputs for cell in notebook.cells[1:])
    assert (short.ename, short.evalue) == (
        "MLTrainError",
        "bs=0 must be a whole number, 1 or more.",
    )
    assert "\n".join(short.traceback).splitlines()[1:] == [
        "    check_count('bs', 0)",
        "",
        f"MLTrainError: {short.evalue}",
        "",
        HINT,
    ]
    assert "errors.py" in "".join(full.traceback)
