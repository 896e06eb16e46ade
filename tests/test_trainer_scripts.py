"""Scripts written for transformers, with the import changed, and the arguments that they pass."""

import dataclasses
import json
import logging
import math
import runpy
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
import transformers
from helpers import changed, weights
from huggingface_hub import ModelCard
from safetensors.torch import load_file
from test_trainer import TOKENIZER, logged, ours, roberta, rows, theirs
from transformers import HfArgumentParser

from mltrain.all import MLTrainError
from mltrain.trainer import Trainer, TrainerCallback, TrainerState, TrainingArguments
from mltrain.trainer.search import TrainerFit

FLAGS = dict(
    model_name_or_path="start",
    train_file="text.txt",
    do_train=True,
    use_cpu=True,
    disable_tqdm=True,
    max_steps=6,
    learning_rate=0.01,
    lr_scheduler_type="constant_with_warmup",
    warmup_steps=2,
    logging_steps=1,
    eval_strategy="steps",
    eval_steps=3,
    save_steps=3,
    metric_for_best_model="loss",
    include_num_input_tokens_seen=True,
    ddp_find_unused_parameters=False,
    hub_token="secret",
)


def flags(**options):
    return [word for name, value in options.items() for word in (f"--{name}", str(value))]


@pytest.fixture
def script():
    """The `main` of mlm_script.py with a module's `Trainer`, and the files that it reads."""
    roberta("MaskedLM").save_pretrained("start")
    TOKENIZER.save_pretrained("start")
    lines = (" ".join(f"w{i - 5}" for i in row["input_ids"]) for row in rows(80))
    Path("text.txt").write_text("\n".join(lines))

    def main_of(module):
        source = Path(__file__).with_name("mlm_script.py").read_text("utf-8")
        line = "from transformers import Trainer,"
        Path("run.py").write_text(source.replace(line, f"from {module} import Trainer,"))
        return runpy.run_path("run.py")["main"]

    return main_of


def read(file):
    return json.loads(Path(file).read_text("utf-8"))


def test_a_masked_language_script_gives_transformers_results(script):
    peer = script("transformers")(flags(output_dir="theirs", fixed_masks=True, **FLAGS))
    mine = script("mltrain.trainer")(flags(output_dir="out", fixed_masks=True, **FLAGS))
    assert type(mine) is Trainer and type(peer) is transformers.Trainer
    for name in ("loss", "learning_rate", "eval_loss", "eval_accuracy", "num_input_tokens_seen"):
        assert logged(mine, name) == pytest.approx(logged(peer, name), 1e-4), name
    found, expected = (read(f"{folder}/all_results.json") for folder in ("out", "theirs"))
    assert found.keys() == expected.keys()
    for name in ("perplexity", "train_loss", "train_samples"):
        assert found[name] == pytest.approx(expected[name], 1e-4)
    assert mine.state.total_flos == peer.state.total_flos > 0
    saved = [load_file(f"{folder}/model.safetensors") for folder in ("out", "theirs")]
    torch.testing.assert_close(*saved, atol=1e-4, rtol=0)
    files = [{path.name for path in Path(folder).iterdir()} for folder in ("out", "theirs")]
    assert files[1] - files[0] == {"training_args.bin"}
    card = ModelCard.load("out/README.md")
    assert card.data.pipeline_tag == "fill-mask" and f"{found['eval_loss']:.4g}" in card.text
    assert "secret" not in Path("out/training_args.json").read_text("utf-8") + repr(mine.args)
    for folder in ("out", "theirs"):
        assert TrainerState.load_from_json(f"{folder}/trainer_state.json").global_step == 6


def test_the_script_reads_a_json_file_and_resumes_from_its_last_checkpoint(script):
    main = script("mltrain.trainer")
    unbroken = main(flags(output_dir="whole", **FLAGS))
    Path("first.json").write_text(json.dumps(FLAGS | {"output_dir": "out", "max_steps": 3}))
    main(["first.json"])
    resumed = main(flags(output_dir="out", **FLAGS))
    assert not changed(resumed.model, weights(unbroken.model))
    assert len(logged(resumed, "train_loss")) == 1 and not list(Path("out").glob("earlier*"))
    assert resumed.state.total_flos == unbroken.state.total_flos


def parsed(*words, kind=TrainingArguments):
    return HfArgumentParser(kind).parse_args_into_dataclasses(list(words))[0]


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ([], {}),
        (["--no_remove_unused_columns"], dict(remove_unused_columns=False)),
        (["--bf16", "--tf32", "--disable_tqdm"], dict(bf16=True, tf32=True, disable_tqdm=True)),
        (["--tf32", "false", "--fp16", "False"], dict(tf32=False)),
        (["--label_names", "a", "b"], dict(label_names=["a", "b"])),
        (["--report_to", "tensorboard", "wandb"], dict(report_to=["tensorboard", "wandb"])),
        (["--lr_scheduler_kwargs", '{"power": "2"}'], dict(lr_scheduler_kwargs={"power": 2})),
        (["--resume_from_checkpoint", "True"], dict(resume_from_checkpoint=True)),
        (["--resume_from_checkpoint", "500"], dict(resume_from_checkpoint="500")),
        (["--include_num_input_tokens_seen"], dict(include_num_input_tokens_seen="all")),
        (["--local-rank=0", "--warmup_ratio", "0.1"], dict(local_rank=0, warmup_ratio=0.1)),
    ],
)
def test_flags_give_what_keywords_give(words, expected):
    found = parsed(*words)
    assert found == TrainingArguments(**expected)
    assert {name: getattr(found, name) for name in expected} == expected


def test_all_of_transformers_arguments_can_be_read_from_its_own_file():
    peer = transformers.TrainingArguments("out", use_cpu=True, eval_strategy="epoch")
    Path("args.json").write_text(peer.to_json_string())
    (found,) = HfArgumentParser(TrainingArguments).parse_json_file("args.json")
    assert found.do_eval and found.eval_strategy == "epoch"
    assert {each.name for each in dataclasses.fields(peer)} <= found.to_dict().keys()


def test_a_script_can_extend_the_arguments_in_either_way():
    @dataclasses.dataclass
    class Fields(TrainingArguments):
        alpha: float = 0.5

    class Init(TrainingArguments):
        def __init__(self, *args, alpha=0.5, **kwargs):
            super().__init__(*args, **kwargs)
            self.alpha = alpha

    for args in (parsed("--alpha", "2", "--seed", "3", kind=Fields), Init(alpha=2, seed=3)):
        assert (args.alpha, args.seed) == (2, 3)


def test_ranks_and_log_levels_follow_the_launcher(monkeypatch):
    args = TrainingArguments(log_level="info", log_level_replica="error")
    for name, value in dict(RANK=2, WORLD_SIZE=4, LOCAL_RANK=0, LOCAL_WORLD_SIZE=2).items():
        monkeypatch.setenv(name, str(value))
    assert (args.local_rank, args.should_save, args.parallel_mode.value) == (
        0,
        False,
        "distributed",
    )
    assert args.get_process_log_level() == logging.INFO
    args.log_on_each_node = False
    assert args.get_process_log_level() == logging.ERROR
    for options in (
        dict(save_on_each_node=True),
        dict(auto_find_batch_size=True),
        dict(average_tokens_across_devices=False),
        dict(accelerator_config={"split_batches": True}),
    ):
        with pytest.raises(MLTrainError, match=next(iter(options))):
            TrainingArguments(**options)


class SameNoise(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **kwargs):
        torch.manual_seed(state.global_step)


@pytest.mark.parametrize(
    "options",
    [
        dict(lr_scheduler_type="polynomial", lr_scheduler_kwargs={"power": 2}, optim="adafactor"),
        dict(lr_scheduler_type="cosine", lr_scheduler_kwargs='{"num_cycles": 1}', optim="adagrad"),
        dict(lr_scheduler_type="inverse_sqrt", optim="rmsprop", optim_args="momentum=0.5"),
        dict(optim="sgd", optim_args="momentum=0.9, nesterov=true", learning_rate=0.1),
        dict(neftune_noise_alpha=5, eval_strategy="steps"),
        dict(
            lr_scheduler_type="reduce_lr_on_plateau",
            lr_scheduler_kwargs={"patience": 0, "threshold": 0.5},
            eval_strategy="steps",
            eval_delay=2,
            include_num_input_tokens_seen="non_padding",
        ),
        dict(lr_scheduler_type="greedy", eval_strategy="steps", eval_delay=4),
    ],
)
def test_optimizers_schedules_and_noise_equal_transformers(options):
    options = (
        dict(max_steps=5, data_seed=1, warmup_steps=1, logging_steps=1, learning_rate=1e-3)
        | options
    )
    mine, peer = (
        ours(None, [SameNoise], save_strategy="steps", **options),
        theirs(None, [SameNoise], **options),
    )
    mine.train(), peer.train()
    assert mine.train(resume_from_checkpoint=True).global_step == 5
    for name in ("learning_rate", "loss", "eval_loss", "num_input_tokens_seen"):
        assert logged(mine, name) == pytest.approx(logged(peer, name), 1e-5), name
    # A key's bias has no gradient but rounding errors, which adaptive optimizers blow up.
    pair = (
        {k: v for k, v in weights(t.model).items() if "key.bias" not in k} for t in (mine, peer)
    )
    torch.testing.assert_close(*pair, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    "options",
    [
        dict(include_for_metrics=["inputs", "loss"]),
        dict(include_for_metrics=["loss"], eval_do_concat_batches=False),
        dict(include_for_metrics=["inputs", "loss"], batch_eval_metrics=True),
    ],
)
@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_compute_metrics_gets_what_transformers_gives_it(options, method):
    def calls_of(trainer):
        def note(found, compute_result=True):
            parts = [dict(part) if hasattr(part, "keys") else part for part in found]
            calls.append((parts, compute_result))
            return {"calls": len(calls)}

        calls, trainer.compute_metrics = [], note
        trainer.args.batch_eval_metrics = options.get("batch_eval_metrics", False)
        result = getattr(trainer, method)(rows(12))
        metrics = result if method == "evaluate" else result.metrics
        return calls, metrics.get("eval_calls") or metrics["test_calls"]

    given = options | dict(batch_eval_metrics=False, per_device_eval_batch_size=4)
    torch.testing.assert_close(calls_of(ours(**given)), calls_of(theirs(**given)))


def test_full_eval_predicts_in_half_precision_and_keeps_the_exact_weights():
    mine, before = ours(bf16_full_eval=True), weights(roberta())
    found = mine.predict(rows(8)).predictions
    np.testing.assert_array_equal(found, theirs(bf16_full_eval=True).predict(rows(8)).predictions)
    assert (found != ours().predict(rows(8)).predictions).any() and not changed(mine.model, before)


def test_arguments_with_no_effect_leave_every_bit_alone():
    options = dict(
        gradient_checkpointing=True,
        gradient_checkpointing_kwargs={"use_reentrant": False},
        dataloader_persistent_workers=True,
        ddp_backend="gloo",
        hub_model_id="me/model",
        accelerator_config={"split_batches": True},
        average_tokens_across_devices=False,
        ignore_data_skip=True,
        fsdp="",
    )
    plain, trainer = (ours(roberta(dropout=0.1), max_steps=2, **each) for each in ({}, options))
    plain.train(), trainer.train()
    assert not changed(trainer.model, weights(plain.model))


def test_torchs_switches_hold_only_during_the_run(monkeypatch):
    def switches():
        matmul = torch.backends.cuda.matmul
        return matmul.fp32_precision, torch.are_deterministic_algorithms_enabled()

    class Look(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            seen.append(switches())

    seen, before = [], switches()
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: seen.append("emptied"))
    options = dict(tf32=True, full_determinism=True, torch_empty_cache_steps=2)
    ours(None, [Look], max_steps=2, **options).train()
    assert seen == [("tf32", True), "emptied", ("tf32", True)] and switches() == before


def test_the_blocks_are_compiled_with_the_backend_that_is_named(monkeypatch):
    def compile(forward, backend, **options):
        return lambda *args, **kwargs: backends.append(backend) or forward(*args, **kwargs)

    backends = []
    monkeypatch.setattr(torch, "compile", compile)
    ours(max_steps=2, torch_compile_backend="aot_eager").train()
    assert backends == ["aot_eager"] * 2


def test_the_batch_shrinks_until_it_fits_and_the_run_starts_again():
    class Small(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            if len(inputs["labels"]) > 6 and self.state.global_step == 1:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return super().compute_loss(model, inputs, *args, **kwargs)

    options = dict(trainer=Small, auto_find_batch_size=True, save_strategy="steps", max_steps=3)
    trainer, expected = ours(**options), ours(max_steps=3, per_device_train_batch_size=6)
    with pytest.warns(match="Starting again"):
        trainer.train()
    expected.train()
    assert trainer.state.train_batch_size == 6
    assert not changed(trainer.model, weights(expected.model))
    assert ours(**options | {"max_steps": 4}).train(True).global_step == 4


def test_loaders_take_the_workers_settings_and_a_column_of_lengths():
    options = dict(dataloader_persistent_workers=True, dataloader_prefetch_factor=3)
    loader = ours(dataloader_num_workers=1, **options).get_train_dataloader()
    assert (loader.persistent_workers, loader.prefetch_factor) == (True, 3)
    data = datasets.Dataset.from_list(rows(16)).add_column("size", [1, 9] * 8)
    trainer = ours(data=data, group_by_length=True, length_column_name="size")
    order = list(trainer.get_train_dataloader().sampler)
    assert len({i % 2 for i in order[:8]}) == 1


def test_a_checkpoint_of_the_model_alone_is_smaller_and_cannot_be_resumed():
    def size():
        return sum(file.stat().st_size for file in Path("out/checkpoint-2").iterdir())

    options = dict(max_steps=2, save_strategy="steps")
    (trainer := ours(**options)).train()
    whole, moments = size(), 2 * 4 * trainer.get_num_trainable_parameters()
    with pytest.raises(MLTrainError, match="ignore_data_skip"):
        ours(ignore_data_skip=True, **options).train(True)
    ours(save_only_model=True, **options).train()
    assert size() <= whole - moments
    assert not changed(type(roberta()).from_pretrained("out/checkpoint-2"), weights(trainer.model))
    with pytest.raises(MLTrainError, match="save_only_model"):
        ours(**options).train(True)


def test_a_signal_saves_under_enable_jit_checkpoint():
    class Interrupt(TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        ours(None, [Interrupt], enable_jit_checkpoint=True).train()
    assert [path.name for path in Path("out").iterdir()] == ["checkpoint-2"]


def test_the_state_of_a_callback_is_restored_when_asked_for():
    class Count(transformers.TrainerCallback):
        n = 0

        def on_step_end(self, *args, **kwargs):
            self.n += 1

        def state(self):
            return {"args": {}, "attributes": {"n": self.n}}

    options = dict(save_strategy="steps", restore_callback_states_from_checkpoint=True)
    ours(None, [Count], max_steps=2, **options).train()
    (resumed := ours(None, [Count], max_steps=3, **options)).train(True)
    assert resumed.pop_callback(Count).n == 3 and resumed.callback_handler.callbacks == []


@pytest.mark.parametrize("hidden", [True, False])
def test_a_loss_that_is_not_a_number_is_logged_only_without_the_filter(hidden):
    class Once(Trainer):
        def compute_loss(self, model, inputs, *args, **kwargs):
            return model(**inputs).loss * (math.nan if self.state.global_step == 1 else 1)

    trainer = ours(trainer=Once, max_steps=3, logging_steps=3, logging_nan_inf_filter=hidden)
    trainer.train()
    assert math.isfinite(*logged(trainer, "loss")) == hidden


def test_a_subclass_makes_its_own_optimizer_and_test_loader():
    class Own(Trainer):
        def create_optimizer(self):
            self.optimizer = torch.optim.SGD(self.model.classifier.parameters(), 0.5)

        def get_test_dataloader(self, test_dataset):
            return super().get_test_dataloader(test_dataset[:3])

    trainer = ours(trainer=Own, max_steps=2, logging_steps=1)
    trainer.train(), trainer.train()
    assert logged(trainer, "learning_rate") == [0.5, 0.25]
    moved = changed(trainer.model, weights(roberta()))
    assert {name.split(".")[0] for name in moved} == {"classifier"}
    assert len(trainer.predict(rows()).predictions) == 3


def test_outputs_can_be_kept_from_the_metrics_of_a_run():
    trainer = ours(max_steps=1, eval_strategy="steps")
    trainer.model.config.output_hidden_states = True
    trainer.train(ignore_keys_for_eval=["hidden_states"])
    assert len(logged(trainer, "eval_accuracy")) == 1


def test_other_trackers_get_the_logs_through_transformers_callbacks(monkeypatch):
    class Tracker(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            seen.append((state.trial_name, args.project, logs.get("loss")))

    seen, known = [], transformers.integrations.integration_utils.INTEGRATION_TO_CALLBACK
    monkeypatch.setitem(known, "wandb", Tracker)
    trainer = ours(max_steps=1, logging_steps=1, report_to=["wandb", "none"], project="mine")
    assert (None, "mine", trainer.train().training_loss) in seen


def test_a_search_records_later_arguments_only_when_they_are_set():
    def described(**options):
        return TrainerFit(args=TrainingArguments(**options)).describe()["TrainingArguments"]

    assert described(tf32=True).keys() - described().keys() == {"tf32"}
    assert list(described())[-1] == "eval_delay"


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: parsed("--deepspeed", "ds.json"), "'deepspeed'.*torchrun"),
        (lambda: parsed("--debug", "underflow_overflow"), r"check\(\)"),
        (lambda: parsed("--lr_scheduler_kwargs", "{power: 2}"), "double quotes"),
        (lambda: ours(accelerator_config={"use_seedable_sampler": False}), "use_seedable_sampler"),
        (lambda: ours(gradient_checkpointing_kwargs={"preserve_rng_state": False}), "dropout"),
        (lambda: ours(optim="adamw_8bit"), "optimizer_cls_and_kwargs"),
        (lambda: ours(optim="sgd", optim_args="momentun=1").train(), "'momentum'"),
        (lambda: ours(optim="sgd", optim_args="momentum").train(), "momentum=0.9"),
        (lambda: ours(lr_scheduler_type="cosine_with_min_lr").train(), "min_lr_rate"),
        (lambda: ours(lr_scheduler_type="reduce_lr_on_plateau"), "eval_strategy"),
        (lambda: ours(include_for_metrics=["input"]), "'inputs'"),
        (lambda: ours(batch_eval_metrics=True), "compute_result"),
        (lambda: ours().push_to_hub(), "save_model"),
    ],
)
def test_what_would_differ_is_refused_with_what_to_do(attempt, message):
    with pytest.raises(MLTrainError, match=message):
        attempt()
