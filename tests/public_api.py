"""Describes mltrain's public API. `make api` runs this, to write public_api.txt."""

import inspect
from pathlib import Path
from textwrap import indent

import mltrain.all
import mltrain.inference
import mltrain.trainer
from mltrain.cli import _parser, _predict_parser
from mltrain.data.batching import SequenceLoader
from mltrain.data.tokenizer import SequenceTokenizer
from mltrain.diagnose.profile import Profile
from mltrain.diagnose.report import Finding, Report
from mltrain.learner.settings import controls
from mltrain.show.summary import Summary
from mltrain.trainer.learner import PredictionOutput
from mltrain.trainer.search import BestRun
from mltrain.trainer.training import TrainOutput
from mltrain.widgets.background import BackgroundFit

LIST = Path(__file__).with_suffix(".txt")
RETURNED = [SequenceTokenizer, SequenceLoader, Summary, Report, Finding, Profile, BackgroundFit]
RETURNED += [TrainOutput, PredictionOutput, BestRun]
LEARNERS = [
    getattr(mltrain.all, name) for name in mltrain.all.__all__ if name[1:].endswith("Learner")
]

# Members that mltrain's parts use among themselves, by the class that defines them. Any other
# without a leading underscore is listed, so that a new one has to be decided on.
EVENTS = ("before_", "after_", "around_")
PROTOCOL = "learn order name needs in_lr_find lends record_update run_settings state_dict "
PROTOCOL += "load_state_dict when_sharded"
INTERNAL = {
    "Advising": "fit_flat_cos fit_one_cycle fit_sgdr freeze unfreeze",  # These are fastai's.
    "BaseLearner": "cbs dls logger metrics opt passes_keywords",
    "CheckpointCallback": "may_change surplus write_model",
    "Dashboard": "finish show",
    "EncoderConfig": "reach",
    "Deciding": "dls loader model",
    "Evaluating": "predictions",
    "FusedAdamW": "found_inf grad_scale",
    "ObjectiveLearner": "about boxes_batches rows",
    "LoopLearner": "boxes_batches passes_keywords xb yb",
    "Objective": "about encode encoder example_loss load_model loss_func manifest name named "
    "predict prepared restore run_settings setup term_measures terms embed encoder_spec "
    "follow_spec given_spec spec_holder",
    "ModelSpec": "as_given code from_json given notes other_forms settings to_json",
    "MaskedLearner": "about boxes_batches",
    "Outcome": "shares span to_json",
    "EventTaggerLearner": "about loader",
    "PrepareCallback": "count_ahead",
    "Predictor": "outputs",
    "MaskTokensCallback": "first_batch look_ahead read_model",
    "ModelLoss": "from_model last_terms",
    "PackCallback": "always",
    "PrecisionCallback": "resolved",
    "Report": "all_clear rows title",
    "Profile": "all_clear",
    "SearchResult": "job ledger",
    "Seq2SeqLearner": "batch_rouge",
    "SequenceDataLoaders": "label_source",
    "TextConstructors": "label_source",
    "SequenceEncoder": "run_blocks",
    "Scoped": "training",
    "SequenceLoader": "auto_bs classes epoch few_shapes longest_batch",
    "SequenceTokenizer": "cats channel_axis describe fit fixed_width float_ids from_json origin "
    "raw_values readable scaler sequences spelling static table_cols takes_ids times to_json "
    "until value_shapes check_scaling with_ranges within_range ranges "
    "keep_types channels_first has_dates items attributes with_items outcome",
    "StopEarlyCallback": "wait",
    "TargetMean": "add count total",
    "TargetsOnlyCallback": "prepare",
    "TermLoss": "last_terms terms",
    "TokenValueLoss": "count_terms",
    "Trainer": "fire",
    "Training": "plan",
    "TrainingArguments": "steps_between",
    "TunedLearner": "about first_loader first_texts loader run_rows task",
    "Vocab": "from_counts check encode_column extended ids numeric_tokens tables to_json",
}


def parameters(function):
    """Each with its default. Annotations may change, so they are left out."""
    words, starred = [], False
    for param in inspect.signature(function).parameters.values():
        if param.kind == param.KEYWORD_ONLY and not starred:
            words.append("*")
        starred |= param.kind in (param.KEYWORD_ONLY, param.VAR_POSITIONAL)
        word = str(param.replace(annotation=param.empty, default=param.empty))
        if param.default is not param.empty:
            word += f"={getattr(param.default, '__name__', repr(param.default))}"
        words.append(word)
    return words


def call(name, words):
    """On one line if it fits; else on one for each parameter, so that a diff shows which."""
    line = f"{name}({', '.join(words)})"
    return line if len(line) <= 96 else "\n    ".join([f"{name}(", *words]) + "\n)"


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("mltrain.")


def members(kind):
    """The public methods and attributes that `kind` has from mltrain, and not from fastai."""
    names = set()
    if kind.__name__.endswith("Objective") and kind is not mltrain.all.Objective:
        return  # Only their arguments are promised.
    for base in filter(is_ours, kind.__mro__):
        internal = INTERNAL.get(base.__name__, "")
        internal += f" {PROTOCOL}" if issubclass(kind, mltrain.all.Callback) else ""
        names |= {*vars(base), *inspect.get_annotations(base)} - set(internal.split())
    for name in sorted(name for name in names if not name.startswith(("_", *EVENTS))):
        member = inspect.getattr_static(kind, name, None)
        if isinstance(member, classmethod | staticmethod):
            yield call(f".{name}", parameters(getattr(kind, name)))
        elif not inspect.isfunction(member):
            yield f".{name}"
        elif member.__name__ != "refuse":  # A method of fastai's that only says what to use instead
            yield call(f".{name}", parameters(member)[1:])


def describe(name, thing, known=()):
    """A function, or a class with those of its members that are not `known`."""
    if not inspect.isclass(thing):
        return call(name, parameters(thing))
    head, base = f"class {name}", next(base for base in thing.__mro__ if not is_ours(base))
    if is_ours(thing.__init__) and thing not in [*RETURNED, *LEARNERS, mltrain.all.SearchResult]:
        words = parameters(thing.__init__)[1:]
        head, known = call(head, words), [f".{word.split('=')[0]}" for word in words]
        known = [name for name in known if name != ".local_rank"]  # It was no argument at first.
    head += "" if base is object else f"  # extends {base.__name__}"
    return "\n".join([head, *(indent(m, "    ") for m in members(thing) if m not in known)])


def option(action):
    takes = {0: "", "+": " VALUE ...", "*": " [VALUE ...]"}.get(action.nargs, " VALUE")
    name = ", ".join(action.option_strings) + takes if action.option_strings else action.dest
    return name + (
        "" if action.nargs == 0 or action.default in (None, []) else f" = {action.default!r}"
    )


def public_api():
    things = {name: getattr(mltrain.all, name) for name in sorted(mltrain.all.__all__)}
    trainers = {name: getattr(mltrain.trainer, name) for name in sorted(mltrain.trainer.__all__)}
    shared = sorted(set.intersection(*(set(members(kind)) for kind in LEARNERS)))
    sections = {
        "mltrain.all": [
            describe(name, thing, shared * (thing in LEARNERS))
            for name, thing in things.items()
            if is_ours(thing)
        ],
        "mltrain.all, from fastai": [name for name, thing in things.items() if not is_ours(thing)],
        "mltrain.trainer": [
            f"{name}  # as above" if thing is things.get(name) else describe(name, thing)
            for name, thing in trainers.items()
        ],
        "mltrain.inference": [
            f"{name}  # as above" if name in things else describe(name, thing)
            for name in sorted(mltrain.inference.__all__)
            for thing in [getattr(mltrain.inference, name)]
        ],
        "What every learner has as well": shared,
        "Keywords of every factory": parameters(controls),
        "What methods and functions return": [describe(kind.__name__, kind) for kind in RETURNED],
        "The mltrain command": [option(action) for action in _parser()._actions],
        "mltrain predict": [option(action) for action in _predict_parser()._actions],
    }
    return "\n".join("\n".join([f"# {title}", *lines, ""]) for title, lines in sections.items())


if __name__ == "__main__":
    LIST.write_text(public_api(), "utf-8")
