"""The private parts of fastai that mltrain overrides or calls, and where it may name them.

A failure here after an upgrade of fastai names the part that changed and the notebook to review.
"""

import ast
import inspect
import re
import textwrap
from functools import reduce
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import fastai.callback.core
import fastai.callback.progress
import fastai.callback.schedule
import fastai.data.core
import fastai.data.load
import fastai.interpret
import fastai.learner
import fastai.optimizer
import fastai.torch_core
import pytest

import mltrain

PACKAGE = Path(mltrain.__file__).parent


class Part(NamedTuple):
    name: str  # Under `fastai`
    arguments: str
    notebook: str  # The one that leans on it
    code: tuple[str, ...] = ()  # What its source must hold, in this order
    mirrored: bool = False  # Whether mltrain has a copy, so that `code` must be all of it


ONE_BATCH = """\
self.pred = self.model(*self.xb)
self('after_pred')
if len(self.yb):
    self.loss_grad = self.loss_func(self.pred, *self.yb)
    self.loss = self.loss_grad.clone()
self('after_loss')
if not self.training or not len(self.yb):
    return
self._do_grad_opt()"""

LEARNER = "learner.Learner."
PARTS = [
    Part(LEARNER + "_do_one_batch", "self", "loop/learner", (ONE_BATCH,), mirrored=True),
    Part(LEARNER + "_set_device", "self, b", "loop/learner", ("return to_device(b,",)),
    Part(LEARNER + "_split", "self, b", "loop/learner", ("self.xb, self.yb = ",)),
    Part(
        LEARNER + "one_batch",
        "self, i, b",
        "loop/learner",
        ("b = self._set_device(b)", "self._split(b)", "_with_events(self._do_one_batch, 'batch'"),
    ),
    Part(
        LEARNER + "_do_grad_opt",
        "self",
        "loop/learner",
        ("_with_events(self._backward, 'backward'", "_with_events(self._step, 'step'", "zero_grad"),
    ),
    Part(
        LEARNER + "_do_epoch_validate",
        "self, ds_idx, dl",
        "loop/learner",
        ("self.dl = dl", "torch.no_grad()", "_with_events(self.all_batches, 'validate'"),
    ),
    Part(
        LEARNER + "_backward",
        "self",
        "loop/sharding",
        ("self.loss_grad.backward()",),
        mirrored=True,
    ),
    Part(LEARNER + "_step", "self", "loop/sharding", ("self.opt.step()",), mirrored=True),
    Part(LEARNER + "_end_cleanup", "self", "loop/learner", ("self.xb, self.yb, self.pred",)),
    Part(LEARNER + "metrics", "self", "loop/learner", ("return self._metrics",), mirrored=True),
    Part(
        LEARNER + "_with_events",
        "self, f, event_type, ex, final",
        "loop/scopes",
        ("self(f'before_{event_type}')", "f()", "except ex", "self(f'after_{event_type}')"),
    ),
    Part(
        LEARNER + "fit",
        "self, n_epoch, lr, wd, cbs, reset_opt, start_epoch",
        "loop/scopes",
        ("with self.added_cbs(cbs)", "self._with_events(self._do_fit, 'fit'"),
    ),
    Part(LEARNER + "_do_fit", "self", "loop/scopes", ("_with_events(self._do_epoch, 'epoch'",)),
    Part(
        LEARNER + "_do_epoch_train",
        "self",
        "loop/scopes",
        ("self.dl = self.dls.train", "_with_events(self.all_batches, 'train'"),
    ),
    Part(
        LEARNER + "validation_context",
        "self, cbs, inner",
        "loop/scopes",
        ("self.lock", "if not inner:\n    cms.append(self)", "return ContextManagers(cms)"),
    ),
    Part(
        LEARNER + "add_cb",
        "self, cb",
        "loop/scopes",
        ("cb.learn = self", "setattr(self, cb.name, cb)", "self.cbs.append(cb)"),
    ),
    Part(
        LEARNER + "__init__",
        "self, dls, model, loss_func, opt_func, lr, splitter, cbs, metrics, path, model_dir, wd, "
        "wd_bn_bias, train_bn, moms, default_cbs",
        "loop/state",
        ("self.add_cbs(cbs)", "self.lock = "),
    ),
    Part(LEARNER + "remove_cb", "self, cb", "loop/scopes", ("cb.learn = None", "self.cbs.remove")),
    Part("learner.Recorder._train_mets", "self", "loop/updates", ("L(self.smooth_loss) + ",)),
    Part("learner.Recorder._valid_mets", "self", "loop/updates", ("L(self.loss) + self.metrics",)),
    Part("callback.progress.ProgressCallback._launch_pbar", "self", "loop/recorder", ("pbar = ",)),
    Part(
        "callback.progress.ProgressCallback._write_stats",
        "self, log",
        "loop/recorder",
        ("self.mbar.write(", ":.6f", "table=True"),
    ),
    *(
        Part(
            f"callback.progress.ProgressCallback.{event}",
            "self",
            "loop/recorder",
            ("_launch_pbar",),
        )
        for event in ("before_train", "before_validate")
    ),
    Part("torch_core.to_detach", "b, cpu, gather", "loop/recorder", ("def _inner(", "x.cpu()")),
    Part(
        "callback.schedule._Annealer.__call__",
        "self, pos",
        "loop/callback_list",
        ("return self.f(self.start, self.end, pos)",),
        mirrored=True,
    ),
    Part("data.core.TfmdDL._pre_show_batch", "self, b, max_n", "data/batching", (":]), its)",)),
    Part(
        "interpret.Interpretation.plot_top_losses",
        "self, k, largest, kwargs",
        "data/batching",
        ("x, y, its = self.dl._pre_show_batch(inps + targs, max_n=",),
    ),
]


def body_of(func):
    "The source of `func` without its docstring, comments and layout."
    node = ast.parse(textwrap.dedent(inspect.getsource(func))).body[0]
    return "\n".join(map(ast.unparse, node.body[ast.get_docstring(node) is not None :]))


def change_in(part):
    "How fastai's `part` differs from what mltrain expects, or None."
    func = reduce(lambda owner, name: getattr(owner, name, None), part.name.split("."), fastai)
    if (func := getattr(func, "fget", func)) is None:
        return "is gone"
    if (arguments := ", ".join(inspect.signature(func).parameters)) != part.arguments:
        return f"takes ({arguments}), and took ({part.arguments})"
    body, pattern = body_of(func), ".*".join(map(re.escape, part.code))
    if not (re.fullmatch if part.mirrored else re.search)(pattern, body, re.S):
        return "is now\n\n" + body + "\n\nand had\n\n" + "\n...\n".join(part.code)
    return None


def check_part(part):
    if change := change_in(part):
        pytest.fail(
            f"Review nbs/{part.notebook}.ipynb, then update PARTS: in fastai {fastai.__version__}, "
            f"{part.name} {change}",
            pytrace=False,
        )


@pytest.mark.parametrize("part", PARTS, ids=lambda part: part.name)
def test_fastai_has_each_part_as_mltrain_expects_it(part):
    assert (PACKAGE / f"{part.notebook}.py").exists()
    check_part(part)


def with_an_argument(self, scale):
    pass


def with_a_further_step(self):
    self.pred = self.model(*self.xb)
    self("after_pred")
    if len(self.yb):
        self.loss_grad = self.loss_func(self.pred, *self.yb)
        self.loss = self.loss_grad.clone()
    self("after_loss")
    if not self.training or not len(self.yb):
        return
    self._do_grad_opt()
    self("after_update")


@pytest.mark.parametrize(
    "method, said",
    [(None, "is gone"), (with_an_argument, "takes .self, scale"), (with_a_further_step, "is now")],
)
def test_a_change_in_fastai_is_reported_with_the_notebook_to_review(method, said, monkeypatch):
    monkeypatch.setattr(fastai.learner.Learner, "_do_one_batch", method)
    with pytest.raises(pytest.fail.Exception, match=f"nbs/loop/learner.*_do_one_batch {said}"):
        check_part(PARTS[0])


def private_names():
    "Those of the classes of fastai that mltrain extends or drives."
    classes = [fastai.learner.Learner, fastai.learner.Recorder, fastai.callback.core.Callback]
    classes += [fastai.callback.progress.ProgressCallback, fastai.callback.schedule.ParamScheduler]
    classes += [fastai.data.core.TfmdDL, fastai.data.core.DataLoaders, fastai.data.load.DataLoader]
    classes += [fastai.optimizer.Optimizer, fastai.optimizer.OptimWrapper]
    names = {name for kind in classes for name in vars(kind) if re.match("_[a-z]", name)}
    return names | {"_metrics", "_Annealer", "_inner"}


def inherited(kind):
    "The names that `kind` gets from fastai, itself or in a class that it is mixed into."
    bases = (base for base in kind.__mro__ if base.__module__.startswith("fastai."))
    return set().union(*map(vars, bases), *map(inherited, type.__subclasses__(kind)))


def names_in(node, own=()):
    "The attributes, methods, keywords, imports and strings under `node`, but for `self.<own>`."
    for child in ast.walk(node):
        match child:
            case ast.Attribute(value=ast.Name(id="self"), attr=name) | ast.FunctionDef(name=name):
                yield from {name}.difference(own)
            case ast.Attribute(attr=name) | ast.keyword(arg=name) | ast.alias(name=name):
                yield name
            case ast.Constant(value=str(name)):
                yield name


def private_uses(source, namespace):
    "The private names of fastai in `source`. A class's own method of such a name is none."
    found = set()
    for node in ast.parse(source).body:
        if isinstance(node, ast.ClassDef):
            kind = namespace[node.name]
            # fastai calls `_pre_show_batch` on a loader of any class.
            found.update(names_in(node, set(dir(kind)) - inherited(kind) - {"_pre_show_batch"}))
        else:
            found.update(names_in(node, [getattr(node, "name", None)]))
    return found & private_names()


@pytest.fixture(scope="module")
def sources():
    files = sorted(PACKAGE.glob("**/[!_]*.py"))
    return {f.relative_to(PACKAGE).with_suffix("").as_posix(): f.read_text("utf-8") for f in files}


@pytest.fixture(scope="module")
def uses(sources):
    import_module("mltrain.all")  # So that each mix-in has its subclasses
    suspect = re.compile(rf"\b({'|'.join(private_names())})\b")
    modules = {
        name: vars(import_module("mltrain." + name.replace("/", ".")))
        for name, source in sources.items()
        if suspect.search(source)
    }
    return {name: private_uses(sources[name], module) for name, module in modules.items()}


def test_only_loop_names_the_private_parts_of_fastai(uses):
    outside = {
        name: found for name, found in uses.items() if found and not name.startswith("loop/")
    }
    # fastai's `Interpretation` calls this one on a loader, and `data` lies below `loop`.
    assert outside == {"data/batching": {"_pre_show_batch"}}, "Put it behind a function in `loop`."


def test_every_private_part_in_use_is_watched(uses):
    watched = {word for part in PARTS for word in re.findall(r"\w+", f"{part.name} {part.code}")}
    assert set().union(*uses.values()) - watched == set(), "Add it to PARTS."


@pytest.mark.parametrize(
    "source, expected",
    [
        ("def f(learn): learn._split(1)", {"_split"}),
        ("overridden(learn, _metrics=[])", {"_metrics"}),
        ("getattr(recorder, '_valid_mets')", {"_valid_mets"}),
        ("class Mine(Learner):\n def _split(self, b): pass", {"_split"}),
        ("class Plain:\n def f(self): self._do_grad_opt()", {"_do_grad_opt"}),
        ("class Plain:\n def _split(self): self._split()", set()),
    ],
)
def test_the_scan_tells_fastais_names_from_a_class_of_our_own(source, expected):
    plain = type("Plain", (), {"_split": None})
    mine = type("Mine", (fastai.learner.Learner,), {"_split": None})
    assert private_uses(source, {"Mine": mine, "Plain": plain}) == expected


def test_no_flag_is_kept_in_the_attributes_of_a_learner(sources):
    found = [
        name
        for name, source in sources.items()
        if re.search(r"vars\((self\.)?learn\)", source)
        or ("learn.__dict__" in source and not name.startswith("loop/"))
    ]
    assert found == [], "Use fit_state(learn) or callback_named(learn, name)."
