"""The training set-ups that `speed.py` races: mltrain with its defaults, and each peer."""

import gzip
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
import transformers
from race import DEVICE, PRECISION, Track
from torch import Tensor, nn
from torch.utils.data import DataLoader

from mltrain.all import (
    Callback,
    EncoderConfig,
    SequenceDataLoaders,
    SequenceEncoder,
    Vocab,
    classifier_learner,
    masked_learner,
)

BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
N_TOKENS, WIDTH, N_LAYERS, BS = 30_522, 256, 4, 32
# Trainer sorts wikitext's rows 19 batches at a time, so a turn of 19 has its fair mix of lengths.
TURN, SHORT_TURN = 19, 5
MADE_UP_LENGTH = 16 if DEVICE.type == "cpu" else 256  # At 256, a CPU needs minutes for each turn.
BEST_FLAGS = {"train_sampling_strategy": "group_by_length", "optim": "adamw_torch_fused"} | (
    {} if PRECISION == "fp32" else {PRECISION: True}
)


def read_tweets(data: Path) -> pd.DataFrame:
    return pd.read_csv(data / "tweet_sentiment" / "train.csv")


def made_up_rows() -> tuple[Any, list[list[int]]]:
    """A tokenizer and rows that need no download. Their lengths spread like wikitext's."""
    special = {0: "[PAD]", 100: "[UNK]", 101: "[CLS]", 102: "[SEP]", 103: "[MASK]"}
    vocab = {special.get(i, f"w{i}"): i for i in range(N_TOKENS)}
    rng = np.random.default_rng(0)
    lengths = rng.exponential(0.43 * MADE_UP_LENGTH, 2461).clip(4, MADE_UP_LENGTH - 2).astype(int)
    rows = [[101, *(rng.zipf(1.2, n) % (N_TOKENS - 104) + 104).tolist(), 102] for n in lengths]
    return transformers.BertTokenizer(vocab=vocab), rows


def token_rows(data: Path, corpus: str) -> tuple[Any, list[list[int]]]:
    """The tokenizer, and the paragraphs, as many tweets or made-up rows, cut at 256 tokens."""
    if corpus == "made-up":
        return made_up_rows()
    with gzip.open(data / "wikitext2" / "valid.txt.gz", "rt", encoding="utf-8") as file:
        texts = [line.strip() for line in file if line.strip()]
    if corpus == "tweets":
        texts = list(read_tweets(data)["text"][: len(texts)])
    tokenizer = transformers.AutoTokenizer.from_pretrained(BERT)
    return tokenizer, tokenizer(texts, truncation=True, max_length=256)["input_ids"]


def new_model(kind: str) -> nn.Module:
    sizes = dict(vocab_size=N_TOKENS, hidden_size=WIDTH, num_hidden_layers=N_LAYERS)
    sizes |= dict(num_attention_heads=4, pad_token_id=0)
    if kind == "bert":
        return transformers.BertForMaskedLM(
            transformers.BertConfig(**sizes, intermediate_size=1024)
        )
    if kind == "bert-base":
        return transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=N_TOKENS))
    if kind == "built-in":
        return SequenceEncoder(EncoderConfig(N_TOKENS, width=WIDTH, n_layers=N_LAYERS))
    ids = dict(bos_token_id=101, cls_token_id=101, eos_token_id=102, sep_token_id=102)
    # Its gated feed-forward has three matrices: at 336 they hold as much as the built-in's two.
    config = transformers.ModernBertConfig(
        **sizes, **ids, intermediate_size=336, sparse_prediction=True
    )
    return transformers.ModernBertForMaskedLM(config)


def fit_on(track: Track, learn: Any) -> None:
    def after_batch(cb: Any) -> None:
        track.step(learn.xb[learn.xb_names.index("attention_mask")])

    learn.dls.loaders[1] = []  # No peer validates.
    clock = Callback(after_batch=after_batch)
    clock.needs_whole_batches = False  # It reads neither predictions nor labels.
    learn.fit_one_cycle(100, cbs=clock)


def mltrain_masked(track: Track, data: Path, corpus: str, kind: str, **options: Any) -> None:
    (tokenizer, rows), model = token_rows(data, corpus), new_model(kind)
    track.ready(model, TURN, PRECISION)
    vocab = Vocab.from_tokenizer(tokenizer)
    dls = SequenceDataLoaders.from_tensors(rows, vocab=vocab, bs=BS, valid_pct=0)
    fit_on(track, masked_learner(dls, model, **options))


def quiet_arguments(folder: str, **flags: Any) -> Any:
    quiet = dict(save_strategy="no", logging_strategy="no", disable_tqdm=True)
    return transformers.TrainingArguments(
        folder, per_device_train_batch_size=BS, use_cpu=DEVICE.type == "cpu", **quiet, **flags
    )


def trainer_masked(track: Track, data: Path, corpus: str, kind: str, tuned: bool) -> None:
    (tokenizer, rows), model = token_rows(data, corpus), new_model(kind)
    trainer_class, masks = transformers.Trainer, list[Tensor]()  # Loads it before memory is noted
    track.ready(model, TURN if tuned else SHORT_TURN, PRECISION if tuned else "fp32")
    model.register_forward_pre_hook(
        lambda _, args, kwargs: masks.append(kwargs["attention_mask"]), with_kwargs=True
    )

    class Steps(transformers.TrainerCallback):
        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            track.step(masks.pop())

    p = (
        0.15 if kind.startswith("bert") else 0.3
    )  # As mltrain's default for the model that it is raced with
    with tempfile.TemporaryDirectory() as folder:
        trainer_class(
            model,
            quiet_arguments(folder, num_train_epochs=100, **BEST_FLAGS if tuned else {}),
            transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=p),
            [{"input_ids": row} for row in rows],
            callbacks=[Steps()],
        ).train()


def mltrain_gem(track: Track, data: Path) -> None:
    tweets, body = read_tweets(data), transformers.AutoModel.from_pretrained(ROBERTA)
    track.ready(body, 12, PRECISION)
    dls = SequenceDataLoaders.from_texts(tweets, "text", "label", ROBERTA, bs=16)
    fit_on(track, classifier_learner(dls, body, pool="gem"))


class TwoBackbones(transformers.RobertaModel):
    """A GeM classifier that is a RoBERTa and also holds one, and pools over the padding too."""

    def __init__(self, roberta: Any) -> None:
        super().__init__(roberta.config)
        self.roberta, self.drop = roberta, nn.Dropout(0.1)
        self.p, self.out = nn.Parameter(torch.full((2,), 3.0)), nn.Linear(4 * 768, 1)

    def forward(self, ids: Tensor, mask: Tensor) -> Tensor:
        states = self.roberta(ids, mask, output_hidden_states=True).hidden_states
        x = self.drop(torch.cat(states[-2:], 2)).clamp(min=1e-6)
        mean, top = x.pow(self.p[0]).mean(1), x.pow(self.p[1]).amax(1)
        return self.out(torch.cat([mean.pow(1 / self.p[0]), top.pow(1 / self.p[1])], 1))[:, 0]


def hand_written_gem(track: Track, data: Path) -> None:
    """Padding to 128, tokenising row by row, fp32, and results read at every step."""
    tweets, tokenizer = read_tweets(data), transformers.AutoTokenizer.from_pretrained(ROBERTA)
    model = TwoBackbones(transformers.AutoModel.from_pretrained(ROBERTA)).train()
    track.ready(model, 2, "fp32")

    def collate(rows: list[tuple[str, str]]) -> list[Tensor]:
        coded = [
            tokenizer(t, padding="max_length", truncation=True, max_length=128) for t, _ in rows
        ]
        fields = [[row[key] for row in coded] for key in ("input_ids", "attention_mask")]
        return [
            *map(torch.tensor, fields),
            torch.tensor([y == "positive" for _, y in rows]).float(),
        ]

    rows: Any = list(zip(tweets["text"], tweets["label"], strict=True))
    loader = DataLoader(rows, 16, shuffle=True, collate_fn=collate)
    opt = torch.optim.AdamW(model.to(DEVICE).parameters(), 5e-5)
    schedule = transformers.get_cosine_schedule_with_warmup(opt, len(loader) // 10, len(loader))
    record = []
    for batch in loader:
        ids, mask, labels = (x.to(DEVICE) for x in batch)
        logits = model(ids, mask)
        loss = F.binary_cross_entropy_with_logits(logits, labels)
        loss.backward()
        opt.step(), schedule.step(), opt.zero_grad()
        record.append((loss.item(), logits.sigmoid().detach().cpu().numpy()))
        track.step(mask)
