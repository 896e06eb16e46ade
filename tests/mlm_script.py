"""Pre-train a masked language model, written as one would for transformers' `Trainer`.

test_trainer_scripts.py runs it twice: as it is, and with its last import changed to mltrain's.
"""

import logging
import math
import os
from dataclasses import dataclass, field
from itertools import chain

import datasets
import torch
import transformers
from transformers import (
    AutoModelForMaskedLM,
    AutoTokenizer,
    DataCollatorForLanguageModeling,
    EarlyStoppingCallback,
    HfArgumentParser,
    set_seed,
)
from transformers.trainer_utils import get_last_checkpoint
from transformers.training_args import ParallelMode

# isort: split
from transformers import Trainer, TrainingArguments

logger = logging.getLogger(__name__)


@dataclass
class ModelArguments:
    model_name_or_path: str = field(metadata={"help": "A folder with a model and a tokenizer."})


@dataclass
class DataArguments:
    train_file: str
    block_size: int = 12
    mlm_probability: float = 0.3
    max_eval_samples: int = 8
    fixed_masks: bool = False


class FixedMasks(DataCollatorForLanguageModeling):
    """Masks that depend on the batch alone, and not on who else drew random numbers."""

    def __call__(self, rows):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(sum(sum(row["input_ids"]) for row in rows))
            return super().__call__(rows)


def parse(argv):
    parser = HfArgumentParser((ModelArguments, DataArguments, TrainingArguments))
    if len(argv) == 1 and argv[0].endswith(".json"):
        return parser.parse_json_file(argv[0])
    return parser.parse_args_into_dataclasses(argv)


def prepare(data_args, training_args, tokenizer):
    def join_and_cut(columns):
        joined = {name: list(chain(*rows)) for name, rows in columns.items()}
        starts = range(0, len(joined["input_ids"]) - size + 1, size)
        return {name: [row[i : i + size] for i in starts] for name, row in joined.items()}

    size = data_args.block_size
    with open(data_args.train_file, encoding="utf-8") as file:
        raw = datasets.Dataset.from_dict({"text": file.read().splitlines()})
    with training_args.main_process_first(desc="tokenizing"):
        tokenized = raw.train_test_split(0.25, shuffle=False).map(
            lambda rows: tokenizer(rows["text"], return_special_tokens_mask=True),
            batched=True,
            remove_columns=["text"],
        )
        return tokenized.map(join_and_cut, batched=True)


def accuracy(found):
    predictions, labels = found
    return {"accuracy": (predictions == labels)[labels != -100].mean()}


def main(argv):
    model_args, data_args, training_args = parse(argv)
    logger.setLevel(training_args.get_process_log_level())
    if training_args.should_log:
        logger.info(
            f"Process {training_args.local_process_index} on {training_args.device}, "
            f"n_gpu {training_args.n_gpu}, {training_args.parallel_mode.value}: {training_args}"
        )
    assert training_args.parallel_mode == ParallelMode.NOT_PARALLEL
    set_seed(training_args.seed)
    tokenizer = AutoTokenizer.from_pretrained(model_args.model_name_or_path)
    model = AutoModelForMaskedLM.from_pretrained(model_args.model_name_or_path)
    data = prepare(data_args, training_args, tokenizer)
    collator = FixedMasks if data_args.fixed_masks else DataCollatorForLanguageModeling
    trainer = Trainer(
        model=model,
        args=training_args,
        train_dataset=data["train"] if training_args.do_train else None,
        eval_dataset=data["test"].select(range(data_args.max_eval_samples)),
        processing_class=tokenizer,
        data_collator=collator(tokenizer, mlm_probability=data_args.mlm_probability),
        compute_metrics=accuracy,
        preprocess_logits_for_metrics=lambda logits, labels: logits.argmax(-1),
        callbacks=[EarlyStoppingCallback(50), transformers.PrinterCallback],
    )
    if training_args.do_train:
        folder = training_args.output_dir
        last = get_last_checkpoint(folder) if os.path.isdir(folder) else None
        result = trainer.train(resume_from_checkpoint=training_args.resume_from_checkpoint or last)
        trainer.save_model()
        metrics = result.metrics | {"train_samples": len(data["train"])}
        trainer.log_metrics("train", metrics)
        trainer.save_metrics("train", metrics)
        trainer.save_state()
    if training_args.do_eval:
        metrics = trainer.evaluate()
        metrics["perplexity"] = math.exp(metrics["eval_loss"])
        trainer.log_metrics("eval", metrics)
        trainer.save_metrics("eval", metrics)
    card = {"finetuned_from": model_args.model_name_or_path, "tasks": "fill-mask"}
    if training_args.push_to_hub:
        trainer.push_to_hub(**card)
    else:
        trainer.create_model_card(**card)
    return trainer
