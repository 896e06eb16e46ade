"""Seconds of training until hidden purchases are guessed as well as a fixed loss says.

Both sides get the same windows of tokens, the same warm-up to a constant rate, and are scored by
the same function on the same hidden tokens. Scoring is not timed.
"""

import math
import tempfile
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from common import own_split, read_retail
from contenders import BEST_FLAGS, quiet_arguments
from race import DEVICE, Finished, now

from mltrain.all import Callback, SequenceDataLoaders, masked_learner
from mltrain.core.modes import evaluating

TARGET = 6.5  # In nats. Token frequencies alone give 7.5.
WARMUP, EVERY, N_STEPS = 50, 25, 100_000
PEER_RATES = (1e-3, 3e-3, 3e-4)


def loaders(data: Path) -> SequenceDataLoaders:
    events = own_split(read_retail(data, "events"))
    return SequenceDataLoaders.from_events(
        events, "customer_id", "token", "time", valid_col="valid", basket_col=False
    )


class Referee:
    """Scores the model every few steps, and ends the run at the target or after `limit` seconds."""

    def __init__(self, dls: SequenceDataLoaders, limit: float) -> None:
        self.limit, self.n_steps, self.seconds, self.loss = limit, 0, 0.0, math.inf
        vocab, rng, self.batches = dls.tokenizer.vocab, torch.Generator().manual_seed(0), []
        for batch in list(dls.valid)[::4]:
            ids, real = batch["input_ids"].long(), batch["attention_mask"]
            hidden = real & vocab.tables(ids.device)[0][ids]
            hidden &= torch.rand(ids.shape, generator=rng) < 0.15
            parts = ids.masked_fill(hidden, vocab.mask_id), real, hidden, ids[hidden]
            self.batches.append([part.to(DEVICE) for part in parts])

    def start(self) -> None:
        self.started = now()

    def step(self, model: Any) -> None:
        self.n_steps += 1
        if self.n_steps % EVERY:
            return
        self.seconds += now() - self.started
        with evaluating(model):
            losses = [
                F.cross_entropy(model(ids, real)["logits"][hidden].float(), y, reduction="none")
                for ids, real, hidden, y in self.batches
            ]
        self.loss = float(torch.cat(losses).mean())
        if self.loss <= TARGET or self.seconds > self.limit:
            raise Finished
        self.start()

    def time(self, train: Any) -> tuple[float, int, float]:
        """The seconds and updates that `train` took, with its set-up, and the loss it reached."""
        self.start()
        try:
            train()
        except Finished:
            return self.seconds, self.n_steps, self.loss
        raise RuntimeError("Training ended before the target or the limit.")


def ours(data: Path, seed: int, limit: float) -> tuple[float, int, float]:
    referee = Referee(dls := loaders(data), limit)
    dls.loaders[1] = []

    def train() -> None:
        learn = masked_learner(dls, seed=seed)
        score = Callback(after_batch=lambda _: referee.step(learn.model))
        score.needs_whole_batches = False
        learn.fit_warmup(1, decay="constant", warmup=WARMUP, max_steps=N_STEPS, cbs=score)

    return referee.time(train)


def peer(data: Path, seed: int, limit: float, lr: float) -> tuple[float, int, float]:
    """A BERT as wide and deep as the default encoder, with its masking rate and no dropout."""
    referee = Referee(dls := loaders(data), limit)
    vocab, train = dls.tokenizer.vocab, dls.train_ds
    windows, ids = train.windows(dls.train.max_len), train.fields["input_ids"]
    cuts = zip(windows.start, windows.length, strict=True)
    rows = [{"input_ids": ids[start : start + n].tolist()} for start, n in cuts]
    names = {vocab.pad_id: "[PAD]", vocab.mask_id: "[MASK]"}
    tokenizer = transformers.BertTokenizer(
        vocab={names.get(i, f"t{i}"): i for i in range(len(vocab))},
        **dict.fromkeys(["unk_token", "cls_token", "sep_token"], "[PAD]"),
    )
    sizes = dict(hidden_size=128, num_hidden_layers=2, num_attention_heads=4, intermediate_size=256)
    dropout = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    transformers.set_seed(seed)
    model = transformers.BertForMaskedLM(
        transformers.BertConfig(
            vocab_size=len(vocab), pad_token_id=vocab.pad_id, **sizes, **dropout
        )
    )

    class Score(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            referee.step(model)

    schedule = dict(
        lr_scheduler_type="constant_with_warmup", warmup_steps=WARMUP, max_steps=N_STEPS
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3)
    with tempfile.TemporaryDirectory() as folder:
        args = quiet_arguments(folder, learning_rate=lr, seed=seed, **schedule, **BEST_FLAGS)
        return referee.time(
            transformers.Trainer(model, args, collator, rows, callbacks=[Score()]).train
        )
