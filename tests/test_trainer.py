import copy
import json
import subprocess
import sys
from pathlib import Path

import datasets
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import VOCAB, changed, weights
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn

import mltrain.all
from mltrain.all import CSVLogger, MLTrainError, MLTrainWarning, SaveModelCallback
from mltrain.trainer import (
    DataCollatorWithPadding,
    EarlyStoppingCallback,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

WORDS = ["[PAD]", "[MASK]", "[UNK]", "[CLS]", "[SEP]", *(f"w{i}" for i in range(25))]
TOKENIZER = transformers.BertTokenizer(vocab={word: i for i, word in enumerate(WORDS)})
HOOKS = [name for name in dir(TrainerCallback) if name.startswith("on_")]


def roberta(kind="SequenceClassification", dropout=0.0):
    torch.manual_seed(0)
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32)
    dropouts = dict(hidden_dropout_prob=dropout, attention_probs_dropout_prob=dropout)
    config = transformers.RobertaConfig(vocab_size=30, pad_token_id=0, **sizes, **dropouts)
    return getattr(transformers, f"RobertaFor{kind}")(config)


def rows(n=44, kind="SequenceClassification", seed=0):
    rng, made = np.random.default_rng(seed), []
    for _ in range(n):
        ids = rng.integers(5, 30, rng.integers(2, 9))
        targets = {
            "SequenceClassification": {"label": int(ids[0] > 17)},
            "TokenClassification": {"labels": [-100, *(ids[1:] % 2).tolist()]},
            "QuestionAnswering": {"start_positions": 0, "end_positions": int(ids.argmax())},
        }
        made.append({"input_ids": ids.tolist(), "text": "unused", **targets[kind]})
    return made


def accuracy(found):
    logits, labels = found
    return {"accuracy": (logits.argmax(-1) == labels).mean()}


def ours(model=None, callbacks=(), data=None, trainer=Trainer, **options):
    args = TrainingArguments("out", **dict(learning_rate=1e-2, save_strategy="no") | options)
    data = rows() if data is None else data
    return trainer(
        model or roberta(),
        args,
        None,
        data,
        rows(13, seed=1),
        tokenizer=TOKENIZER,
        compute_metrics=accuracy,
        callbacks=list(callbacks),
    )


def theirs(model=None, callbacks=(), **options):
    options = (
        dict(learning_rate=1e-2, save_strategy="no", use_cpu=True, disable_tqdm=True) | options
    )
    args = transformers.TrainingArguments("theirs", **options)
    return transformers.Trainer(
        model or roberta(),
        args,
        None,
        rows(),
        rows(13, seed=1),
        TOKENIZER,
        compute_metrics=accuracy,
        callbacks=list(callbacks),
    )


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


@pytest.mark.parametrize(
    "options",
    [
        dict(lr_scheduler_type="linear", warmup_steps=0.12, weight_decay=0.1),
        dict(lr_scheduler_type="cosine", warmup_steps=3, label_smoothing_factor=0.1, seed=7),
        dict(
            lr_scheduler_type="constant_with_warmup",
            warmup_steps=5,
            optim="sgd",
            train_sampling_strategy="sequential",
        ),
    ],
)
def test_20_updates_equal_transformers_with_accumulation_on_our_side_only(options):
    options |= dict(max_steps=20, logging_steps=1, max_grad_norm=0.01, learning_rate=1e-3)
    mine = ours(per_device_train_batch_size=2, gradient_accumulation_steps=4, **options)
    peer = theirs(per_device_train_batch_size=8, **options)
    assert mine.train().training_loss == pytest.approx(peer.train().training_loss, 1e-5)
    assert logged(mine, "learning_rate") == pytest.approx(logged(peer, "learning_rate"), 1e-12)
    for name in ("loss", "grad_norm"):
        assert logged(mine, name) == pytest.approx(logged(peer, name), 1e-4)
    assert (
        min(logged(mine, "grad_norm")) > 0.01 and len(changed(mine.model, weights(roberta()))) > 20
    )
    torch.testing.assert_close(weights(mine.model), weights(peer.model), atol=1e-5, rtol=0)


def recorder(base, steer=lambda event, state, control: None):
    """A callback that notes each hook with the step and epoch that it saw."""

    def hook(event):
        def note(self, args, state, control, **kwargs):
            self.seen.append((event, state.global_step, round(state.epoch or 0, 6)))
            steer(event, state, control)

        return note

    return type("Recorder", (base,), {event: hook(event) for event in HOOKS} | {"seen": []})()


def stop_epochs_and_then_training(event, state, control):
    if event == "on_step_end":
        control.should_epoch_stop |= state.global_step == 2
        control.should_evaluate |= state.global_step == 3
        control.should_training_stop |= state.global_step == 4


@pytest.mark.parametrize(
    ("options", "steer"),
    [
        (
            dict(
                eval_strategy="steps",
                eval_steps=2,
                save_strategy="steps",
                save_steps=4,
                logging_steps=0.4,
            ),
            None,
        ),
        (
            dict(
                eval_strategy="epoch",
                save_strategy="epoch",
                logging_strategy="epoch",
                eval_on_start=True,
            ),
            None,
        ),
        (dict(logging_first_step=True, num_train_epochs=3), stop_epochs_and_then_training),
    ],
)
def test_hooks_fire_as_in_transformers(options, steer):
    options = dict(num_train_epochs=1.5, gradient_accumulation_steps=2) | options
    spies = [
        recorder(base, *[steer] * bool(steer))
        for base in (TrainerCallback, transformers.TrainerCallback)
    ]
    mine, peer = ours(callbacks=spies[:1], **options), theirs(callbacks=spies[1:], **options)
    mine.train(), peer.train()
    assert spies[0].seen == spies[1].seen and mine.state.max_steps == peer.state.max_steps
    folders = [sorted(path.name for path in Path(out).glob("*")) for out in ("out", "theirs")]
    assert folders[0] == folders[1]


@pytest.mark.parametrize(
    "kind", ["SequenceClassification", "TokenClassification", "QuestionAnswering"]
)
def test_predictions_equal_transformers(kind):
    model, data = roberta(kind), rows(13, kind)
    collator = (
        transformers.DataCollatorForTokenClassification
        if "Token" in kind
        else transformers.DataCollatorWithPadding
    )
    args = transformers.TrainingArguments("theirs", per_device_eval_batch_size=3, use_cpu=True)
    expected = transformers.Trainer(model, args, collator(TOKENIZER)).predict(data)
    trainer = Trainer(
        model, TrainingArguments(per_device_eval_batch_size=3), processing_class=TOKENIZER
    )
    torch.testing.assert_close(trainer.predict(data)[:2], expected[:2])
    unlabelled = trainer.predict([{"input_ids": row["input_ids"]} for row in data])
    assert unlabelled.label_ids is None and "test_loss" not in unlabelled.metrics
    torch.testing.assert_close(unlabelled.predictions, expected.predictions)


def test_eval_loss_is_a_mean_over_targets_at_any_batch_size():
    model, data = roberta("TokenClassification").eval(), rows(13, "TokenClassification")
    expected = model(**DataCollatorWithPadding(VOCAB)(data)).loss.item()
    for bs in (1, 4):
        trainer = Trainer(model, TrainingArguments(per_device_eval_batch_size=bs), tokenizer=VOCAB)
        found = trainer.evaluate({"a": data, "b": data[:2]})
        assert found["eval_a_loss"] == pytest.approx(expected) != found["eval_b_loss"]


@pytest.mark.parametrize(
    "options", [{}, dict(pad_to_multiple_of=5), dict(padding="max_length", max_length=12)]
)
@pytest.mark.parametrize("side", ["left", "right"])
def test_collators_equal_transformers(options, side):
    tokenizer = copy.deepcopy(TOKENIZER)
    tokenizer.padding_side = side
    data = [{**tokenizer(text), "label": label} for text, label in [("w1 w2 w3", 0.5), ("w4", 1.0)]]
    expected = transformers.DataCollatorWithPadding(tokenizer, **options)(data)
    torch.testing.assert_close(DataCollatorWithPadding(tokenizer, **options)(data), dict(expected))
    data = [{"x": np.ones(2, "float32"), "label_ids": [1, 0], "text": "a", "n": 3}] * 2
    torch.testing.assert_close(
        default_data_collator(data), transformers.default_data_collator(data)
    )


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 44

    def __getitem__(self, i):
        return {k: torch.tensor(v) for k, v in rows()[i].items() if k != "text"}


class Stream:
    def __iter__(self):
        return iter(rows())


@pytest.mark.parametrize(
    "data",
    [
        Rows,
        Stream,
        lambda: datasets.Dataset.from_list(rows()),
        lambda: datasets.Dataset.from_list(rows()).to_iterable_dataset(),
    ],
)
def test_every_kind_of_data_set_trains_like_a_list(data):
    options = dict(max_steps=5, train_sampling_strategy="sequential")
    expected, found = ours(**options), ours(data=data(), **options)
    expected.train(), found.train()
    assert not changed(found.model, weights(expected.model))
    assert found.evaluate(data())["eval_loss"] == expected.evaluate(rows())["eval_loss"]


class StopAt(TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **kwargs):
        control.should_training_stop |= state.global_step == self.step


@pytest.mark.parametrize(
    ("strategy", "source"), [("steps", True), ("steps", "out/checkpoint-2"), ("epoch", True)]
)
def test_resuming_gives_the_bits_and_the_log_of_an_unbroken_run(strategy, source):
    options = dict(
        gradient_accumulation_steps=2,
        logging_steps=3,
        warmup_steps=2,
        save_steps=2,
        group_by_length=True,
    )
    unbroken = ours(roberta(dropout=0.2), **options)
    expected = unbroken.train()
    ours(roberta(dropout=0.2), [StopAt(4)], save_strategy=strategy, **options).train()
    resumed = ours(
        roberta(dropout=0.2), [spy := recorder(TrainerCallback)], save_strategy=strategy, **options
    )
    assert resumed.train(resume_from_checkpoint=source)[:2] == expected[:2]
    assert spy.seen[1][:2] == ("on_train_begin", 4 if source is True else 2)
    assert not changed(resumed.model, weights(unbroken.model))
    assert logged(resumed, "loss") == logged(unbroken, "loss")


@pytest.mark.parametrize(("limit", "kept"), [(1, [4]), (2, [4, 8]), (None, [2, 4, 6, 8])])
def test_early_stopping_the_best_model_and_the_limit(limit, kept):
    scores, seen = iter([0.1, 0.9, 0.5, 0.9, 1.0]), []
    options = dict(
        eval_strategy="steps",
        eval_steps=2,
        save_strategy="steps",
        save_steps=2,
        save_total_limit=limit,
    )
    trainer = ours(
        None,
        [EarlyStoppingCallback(2)],
        load_best_model_at_end=True,
        metric_for_best_model="f1",
        **options,
    )
    trainer.compute_metrics = lambda _: seen.append(weights(trainer.model)) or {"f1": next(scores)}
    assert trainer.train().global_step == 8 and not changed(trainer.model, seen[1])
    assert (trainer.state.best_metric, Path(trainer.state.best_model_checkpoint).name) == (
        0.9,
        "checkpoint-4",
    )
    assert sorted(path.name for path in Path("out").iterdir()) == [f"checkpoint-{n}" for n in kept]
    assert json.loads(Path("out/checkpoint-4/trainer_state.json").read_text())["global_step"] == 4
    assert trainer.learn.history["f1"].dropna().tolist() == [0.1, 0.9, 0.5, 0.9]


def test_lora_trains_only_its_adapter_and_saves_it():
    config = peft.LoraConfig(task_type="SEQ_CLS", r=2, target_modules=["query", "value"])
    model = peft.get_peft_model(roberta(), config)
    before = weights(model)
    options = dict(eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)
    trainer = ours(model, gradient_checkpointing=True, **options)
    trainer.train()
    assert changed(model, before) == {n for n, p in model.named_parameters() if p.requires_grad}
    trainer.save_model("adapter")
    loaded = ours(peft.PeftModel.from_pretrained(roberta(), "adapter"))
    assert loaded.evaluate()["eval_loss"] == pytest.approx(trainer.state.best_metric)
    assert transformers.AutoTokenizer.from_pretrained("adapter").vocab == TOKENIZER.vocab


def test_a_loss_an_optimizer_and_a_plain_model_of_ones_own():
    class Bag(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.EmbeddingBag(30, 2, padding_idx=0)

        def forward(self, input_ids, attention_mask):
            return self.table(input_ids)

    class Own(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels = inputs.pop("labels")
            return F.cross_entropy(logits := model(**inputs), labels), logits

    model, collate = Bag(), DataCollatorWithPadding(VOCAB)
    reference, twin = copy.deepcopy(model), copy.deepcopy(model)
    args = TrainingArguments(
        "out", max_steps=3, max_grad_norm=0, train_sampling_strategy="sequential"
    )

    def optimizers(model):
        opt = torch.optim.RMSprop(model.parameters(), 0.1)
        return opt, torch.optim.lr_scheduler.StepLR(opt, 1, 0.5)

    trainer = Own(model, args, collate, rows(), optimizers=optimizers(model))
    trainer.train()

    def loss(logits, labels, num_items_in_batch):
        return F.cross_entropy(logits, labels, reduction="sum") / num_items_in_batch

    Trainer(
        twin, args, collate, rows(), compute_loss_func=loss, optimizers=optimizers(twin)
    ).train()
    opt, schedule = optimizers(reference)
    for start in (0, 8, 16):
        batch = collate(rows()[start : start + 8])
        F.cross_entropy(reference.table(batch["input_ids"]), batch["labels"]).backward()
        opt.step(), schedule.step(), opt.zero_grad()
    trainer.save_model()
    for found in (weights(model), weights(twin), load_file("out/model.safetensors")):
        torch.testing.assert_close(found, weights(reference))
    assert trainer.predict(rows(3)).predictions.shape == (3, 2)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_learn_opens_up_fastai(precision):
    trainer = ours(
        callbacks=[CSVLogger(), SaveModelCallback()],
        report_to=["tensorboard"],
        logging_steps=6,
        **{precision: True},
    )
    before = weights(trainer.model)
    assert 1e-7 < trainer.learn.lr_find(num_it=20).valley < 1 and not changed(trainer.model, before)
    trainer.learn.freeze()
    trainer.train()
    assert {name.split(".")[0] for name in changed(trainer.model, before)} == {"classifier"}
    table = trainer.learn.csv_logger.read_log()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(table["valid_loss"].min())
    assert len(trainer.learn.plot_loss().lines[0].get_xdata()) == 18
    board = EventAccumulator("out/runs").Reload()
    assert [event.value for event in board.Scalars("train/loss")] == pytest.approx(
        logged(trainer, "loss")
    )


def test_model_init_makes_each_run_the_same():
    args = TrainingArguments("out", max_steps=3, save_strategy="no")
    trainer = Trainer(
        None, args, None, rows(), tokenizer=VOCAB, model_init=lambda: roberta(dropout=0.1)
    )
    assert trainer.train().training_loss == trainer.train().training_loss


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: ours(fsdp="full", deepspeed="x"), "'fsdp', 'deepspeed'"),
        (lambda: ours(learning_rat=1), "Did you mean 'learning_rate'"),
        (lambda: ours(push_to_hub=True), "push_to_hub=True"),
        (lambda: ours(report_to="wandb"), "report_to='wandb'"),
        (lambda: ours(lr_scheduler_type="one_cycle"), "'cosine'"),
        (lambda: ours(bf16=True, fp16=True), "Choose one"),
        (lambda: ours(logging_steps=0), "logging_steps=0"),
        (lambda: ours(learning_rate="1e-3"), "must be a number"),
        (lambda: ours(load_best_model_at_end=True), "eval_strategy"),
        (
            lambda: ours(eval_strategy="epoch", metric_for_best_model="f1").train(),
            "'eval_accuracy'",
        ),
        (lambda: ours(callbacks=[EarlyStoppingCallback()]).train(), "metric to watch"),
        (lambda: ours(data=Stream()).train(), "max_steps"),
        (lambda: ours(data={"train": rows()}), "one split"),
        (lambda: ours(data=[{"input_ids": [5]}]).train(), "no loss.*'labels'"),
        (
            lambda: ours(data=[{"input_ids": [5], "label": "good"}]).train(),
            "class names into numbers",
        ),
        (lambda: ours(data=[{"text": "w1", "label": 0}]).train(), "Tokenise"),
        (lambda: ours().train("nowhere/checkpoint-5"), "not a whole checkpoint"),
        (lambda: Trainer(roberta(), train_dataset=rows()).train(), "DataCollatorWithPadding"),
        (
            lambda: Trainer(roberta(), transformers.TrainingArguments("x", use_cpu=True)),
            "mltrain's",
        ),
        (lambda: Trainer(roberta(), peft_config=1), "'peft_config'"),
        (lambda: type("Own", (Trainer,), {"training_step": print}), "training_step"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(attempt, message):
    with pytest.raises(MLTrainError, match=message):
        attempt()


def test_columns_that_are_left_out_are_reported():
    with pytest.warns(MLTrainWarning, match=r"\['sentiment'\]"):
        ours(data=[row | {"sentiment": 1} for row in rows()])


def test_defaults_are_transformers_and_the_manual_lists_every_argument():
    mine, peer = TrainingArguments().to_dict(), vars(transformers.TrainingArguments(use_cpu=True))
    derived = {"use_cpu", "report_to", "eval_steps", "disable_tqdm", "dataloader_pin_memory"}
    shared = (mine.keys() & peer.keys()) - derived - {"accelerator_config"}  # There, an object
    assert (
        len(shared) > 35
        and [name for name in shared if (mine[name] or None) != (peer[name] or None)] == []
    )
    manual = (Path(__file__).parents[1] / "docs/trainer.md").read_text("utf-8")
    assert [name for name in mine if f"`{name}`" not in manual] == []
    assert (
        mltrain.all.Trainer is Trainer
        and mltrain.all.EarlyStoppingCallback is not EarlyStoppingCallback
    )


@pytest.mark.slow
def test_it_needs_no_transformers():
    code = """
import sys; sys.modules["transformers"] = sys.modules["accelerate"] = sys.modules["datasets"] = None
import torch
from mltrain.trainer import Trainer, TrainingArguments
class Line(torch.nn.Linear):
    def forward(self, x, labels): return ((super().forward(x)[:, 0] - labels) ** 2).mean()
rows = [{"x": [1.0], "label": 2.0}]
trainer = Trainer(Line(1, 1), TrainingArguments(max_steps=60, learning_rate=0.2), None, rows, rows)
trainer.train(), trainer.save_model()
assert trainer.evaluate()["eval_loss"] < 0.01
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")


def test_a_model_or_arguments_that_are_changed_later_count():
    trainer, expected = (
        ours(),
        ours(roberta(dropout=0.1), gradient_accumulation_steps=2, max_grad_norm=0.01),
    )
    trainer.evaluate()
    trainer.model = roberta(dropout=0.1)
    trainer.args.gradient_accumulation_steps, trainer.args.max_grad_norm = 2, 0.01
    assert trainer.train()[:2] == expected.train()[:2]
    trainer.model = roberta()
    assert trainer.evaluate()["eval_loss"] == ours().evaluate()["eval_loss"]


def test_a_subclass_written_for_transformers_works():
    class Weighted(Trainer):
        def __init__(self, *args, **kwargs):
            super().__init__(*args, **kwargs)
            self.n_rows, self.weights = 16, torch.tensor([1.0, 2.0], device=self.args.device)

        def get_train_dataloader(self):
            return self.get_eval_dataloader(self.train_dataset[: self.n_rows])

        def compute_loss(self, model, inputs, return_outputs, num_items_in_batch):
            assert model.training and num_items_in_batch == 8
            return F.cross_entropy(model(**inputs).logits, inputs["labels"], self.weights)

    class Peeks(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            model.eval()

    theirs = [transformers.DefaultFlowCallback, transformers.integrations.TensorBoardCallback]
    assert ours(None, [Peeks, *theirs], trainer=Weighted).train().global_step == 6


def test_a_plateau_scheduler_follows_the_evaluations():
    trainer = ours(eval_strategy="epoch", logging_strategy="epoch")
    trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), 1e-6)
    trainer.lr_scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(
        trainer.optimizer, patience=0, factor=0.5
    )
    trainer.train()
    assert logged(trainer, "learning_rate") == [1e-6, 1e-6, 5e-7]


def test_a_moved_run_can_be_made_longer_and_keeps_its_best_model():
    options = dict(eval_strategy="epoch", save_strategy="epoch", load_best_model_at_end=True)
    first, longer = (
        ours(num_train_epochs=n, metric_for_best_model="f1", **options) for n in (2, 4)
    )
    first.compute_metrics = longer.compute_metrics = lambda _: {"f1": 1.0}
    first.train()
    longer.args.output_dir = str(Path("out").rename("moved"))
    assert longer.train(True).global_step == 24 and not changed(longer.model, weights(first.model))
    assert len(logged(longer, "eval_loss")) == 4
    longer.args.adam_epsilon = 1e-3
    with pytest.raises(MLTrainError, match=r"optimizer's settings.*resume_from_checkpoint=False"):
        longer.train(True)
