"""Long documents: the cost of a step, the loss after conversion, and summaries of meetings."""

import json
import resource
import subprocess
import sys
import time
from pathlib import Path

import pandas as pd
import torch
import torch.nn.functional as F
from common import fine_tune_quietly, hardware, parser
from transformers import AutoModelForMaskedLM

from mltrain.all import (
    Callback,
    EncoderConfig,
    SequenceDataLoaders,
    SequenceEncoder,
    masked_learner,
    seq2seq_learner,
    set_seed,
    to_long,
    to_seq2seq,
)
from mltrain.objectives.write import rouge_scores
from mltrain.read.files import read_lines
from mltrain.read.tables import read_table

ROBERTA, MINILM = "FacebookAI/roberta-base", "sentence-transformers/all-MiniLM-L6-v2"
LENGTHS = (1024, 2048, 4096)


def wikitext_rows(data: Path, tokenizer: object, n_rows: int, length: int) -> torch.Tensor:
    text = "\n".join(line for line in read_lines(data / "wikitext2/valid.txt.gz") if line.strip())
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"]
    return torch.tensor(ids[: n_rows * length]).view(n_rows, length)


class Meter(Callback):
    """The seconds of each step, what it saved for its backward pass, and the first gradients."""

    order = 100

    def before_fit(self) -> None:
        self.seconds, self.gradient = [], None

    def before_batch(self) -> None:
        own = {p.untyped_storage().data_ptr() for p in self.model.parameters()}
        self.kept, self.started = {}, time.perf_counter()

        def note(x: torch.Tensor) -> torch.Tensor:
            if (storage := x.untyped_storage()).data_ptr() not in own:
                self.kept[storage.data_ptr()] = storage.nbytes()
            return x

        self.hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda x: x)
        self.hooks.__enter__()

    def after_loss(self) -> None:
        self.hooks.__exit__()

    def after_backward(self) -> None:
        if self.gradient is None:
            grads = (p.grad for p in self.model.parameters() if p.grad is not None)
            self.gradient = torch.cat([grad.flatten()[::997] for grad in grads]).tolist()

    def after_batch(self) -> None:
        self.seconds.append(time.perf_counter() - self.started)


def one_run(data: Path, length: int, checkpointing: bool) -> None:
    long = to_long(ROBERTA)
    rows = wikitext_rows(data, long.tokenizer, 2, length)
    options = dict(tokenizer=long.tokenizer.vocab, bs=1, max_len=length, valid_pct=0)
    dls = SequenceDataLoaders.from_tensors(rows, **options)
    learn, meter = masked_learner(dls, long, checkpointing=checkpointing, seed=0), Meter()
    with learn.no_bar(), learn.no_logging():
        learn.fit(1, cbs=meter)
    found = dict(tokens=length, checkpointing=checkpointing, seconds=meter.seconds[1])
    found["peak GiB"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    found["saved GiB"] = sum(meter.kept.values()) / 2**30
    print(json.dumps([found, meter.gradient, hardware(learn)]))


def steps(data: Path) -> None:
    """The second of two updates, each setting in a process of its own."""
    rows = []
    for length in LENGTHS:
        gradients = []
        for flag in (0, 1):
            command = [sys.executable, __file__, "--data", data, "--one", str(length), str(flag)]
            printed = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout
            found, gradient, machine = json.loads(printed.splitlines()[-1])
            gradients.append(torch.tensor(gradient))
            gap = (gradients[-1] - gradients[0]).norm() / gradients[0].norm()
            rows.append(found | {"gradient gap": float(gap)})
    print(pd.DataFrame(rows).to_string(index=False), machine, sep="\n")


def built_in(data: Path) -> None:
    """A forward and backward pass of one row, with 30% of it as targets."""
    for length in (*LENGTHS, 8192, 16384):
        for window in (256, None) if length <= 8192 else (256,):
            model = SequenceEncoder(EncoderConfig(n_tokens=1000, window=window))
            ids, times = torch.randint(1000, (1, length)), []
            index = torch.randperm(length)[: int(0.3 * length)]
            for _ in range(4):
                started = time.perf_counter()
                model(ids, target_index=index)["logits"].sum().backward()
                times.append(time.perf_counter() - started)
            print(f"{length:6} events, window {window}: {1000 * min(times):.0f} ms")


@torch.no_grad()
def converted_loss(data: Path, n_rows: int = 8) -> None:
    """The same hidden tokens, in rows of 4,096 and in their eighths."""
    short, long = AutoModelForMaskedLM.from_pretrained(ROBERTA).eval(), to_long(ROBERTA)
    tokenizer = long.tokenizer
    rows = wikitext_rows(data, tokenizer, n_rows, 4094)
    hidden = torch.rand(rows.shape, generator=torch.Generator().manual_seed(0)) < 0.15

    def total(model: torch.nn.Module, ids: torch.Tensor, hide: torch.Tensor) -> float:
        seen = F.pad(ids.masked_fill(hide, tokenizer.mask_token_id), (1, 1))
        seen[0], seen[-1] = tokenizer.cls_token_id, tokenizer.sep_token_id
        with torch.autocast("cpu", torch.bfloat16):
            logits = model.lm_head(model.base_model(seen[None])[0][0, 1:-1][hide])
        return float(F.cross_entropy(logits.float(), ids[hide], reduction="sum"))

    pairs = list(zip(rows, hidden, strict=True))
    parts = [p for ids, hide in pairs for p in zip(ids.split(510), hide.split(510), strict=True)]
    before = sum(total(short, *part) for part in parts) / hidden.sum()
    after = sum(total(long, *pair) for pair in pairs) / hidden.sum()
    print(f"{hidden.sum()} targets: {before:.3f} at 512, {after:.3f} at 4,096")


def summaries(data: Path, epochs: int = 2) -> None:
    set_seed(0)
    folder, model = data / "qmsum_long", to_seq2seq(to_long(MINILM, window=128))
    dls = SequenceDataLoaders.from_pairs(
        folder / "train.jsonl.gz",
        ["query", "source"],
        "summary",
        model.tokenizer,
        valid=folder / "valid.jsonl",
    )
    learn = seq2seq_learner(dls, model, seed=0)
    before, started = learn.validate()[0], time.perf_counter()
    fine_tune_quietly(learn, epochs)
    minutes, losses = (time.perf_counter() - started) / 60, learn.history["valid_loss"].dropna()
    print(f"Validation loss {before:.3f}, then {losses.round(3).tolist()}; {minutes:.0f} minutes")
    table = read_table(folder / "valid.jsonl")
    written = {
        "lead": [" ".join(text.split()[:70]) for text in table["source"]],
        "greedy": learn.generate(table),
        "beams": learn.generate(table, num_beams=4, no_repeat_ngram_size=3),
    }
    for name, texts in written.items():
        scores = 100 * rouge_scores(texts, table["summary"]).mean()
        print(name, scores.round(1).to_dict(), f"{len(set(texts))} distinct:", texts[0][:200])
    print(hardware(learn))


def main() -> None:
    parts = {part.__name__: part for part in (steps, built_in, converted_loss, summaries)}
    options = parser(__doc__)
    options.add_argument("--only", nargs="+", choices=parts, default=parts)
    options.add_argument(
        "--one", nargs=2, type=int, help="one run of `steps`: tokens, checkpointing"
    )
    args = options.parse_args()
    if args.one:
        return one_run(args.data, args.one[0], bool(args.one[1]))
    for name in args.only:
        parts[name](args.data)


if __name__ == "__main__":
    main()
