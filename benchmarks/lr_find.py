"""Does the rate that `lr_find` suggests train well?

For each set-up, the same one-cycle fit is run at the suggested rate and at a grid of rates half a
decade apart. The exit status is 1 if a suggestion ends more than 10% above the grid's best loss.
"""

import gzip
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from common import fit_quietly, hardware, parser, read_retail, retail_loaders
from torch import Tensor, nn
from transformers import AutoModelForMaskedLM, AutoTokenizer, BertConfig, BertForMaskedLM

from mltrain.all import MaskedLearner, SequenceDataLoaders, masked_learner, simulate_shoppers


class PostNorm(nn.Module):
    """A model as users write it: torch's post-norm encoder, learned positions, default weights."""

    def __init__(self, n_tokens: int, width: int = 64) -> None:
        super().__init__()
        self.tokens, self.positions = nn.Embedding(n_tokens, width), nn.Embedding(64, width)
        layer = nn.TransformerEncoderLayer(width, 4, 2 * width, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)
        self.out = nn.Linear(width, n_tokens)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.positions.weight[: ids.shape[1]]
        return self.out(self.encoder(x, src_key_padding_mask=ids == 0))


def shoppers(values: tuple[str, ...] = (), **options: int) -> SequenceDataLoaders:
    events = simulate_shoppers()
    return SequenceDataLoaders.from_events(
        events, "customer_id", "token", "time", values, **options
    )


def post_norm(data: Path) -> MaskedLearner:
    dls = shoppers(max_len=16)
    return masked_learner(dls, PostNorm(len(dls.vocab)), seed=0)


def new_bert(data: Path) -> MaskedLearner:
    dls = shoppers(max_len=16)
    sizes = dict(num_hidden_layers=2, num_attention_heads=4, intermediate_size=128)
    config = BertConfig(vocab_size=len(dls.vocab), hidden_size=64, **sizes)
    return masked_learner(dls, BertForMaskedLM(config), seed=0)


def vowels(data: Path) -> MaskedLearner:
    series = pd.read_csv(data / "japanese_vowels" / "series.csv.gz")
    channels = [f"c{i}" for i in range(1, 13)]
    dls = SequenceDataLoaders.from_events(series, "id", None, "step", channels)
    return masked_learner(dls, seed=0)


def distilbert(data: Path) -> MaskedLearner:
    name = "distilbert/distilbert-base-uncased"
    tokenizer = AutoTokenizer.from_pretrained(name)
    with gzip.open(data / "wikitext2" / "valid.txt.gz", "rt", encoding="utf-8") as lines:
        texts = [line for line in lines if len(line) > 300][:300]
    ids = tokenizer(texts, truncation=True, max_length=32)["input_ids"]
    dls = SequenceDataLoaders.from_tensors(ids, tokenizer=tokenizer, bs=8, valid_pct=0.3)
    return masked_learner(dls, AutoModelForMaskedLM.from_pretrained(name), seed=0)


def retail(data: Path) -> MaskedLearner:
    return masked_learner(retail_loaders(read_retail(data, "events_top200")), seed=0)


def post_norm_retail(data: Path) -> MaskedLearner:
    dls = retail_loaders(read_retail(data, "events_top200"))
    return masked_learner(dls, PostNorm(len(dls.vocab)), seed=0)


def head_only(data: Path) -> MaskedLearner:
    learn = masked_learner(shoppers(("amount",)), seed=0)
    learn.freeze()
    return learn


def dna(data: Path) -> MaskedLearner:
    sequences = pd.read_csv(data / "splice_dna" / "sequences.csv")["sequence"].map(list)
    return masked_learner(SequenceDataLoaders.from_tensors(sequences), seed=0)


class Setup(NamedTuple):
    build: Callable[[Path], MaskedLearner]
    epochs: int
    lowest: float  # The grid is six rates from here


SETUPS = {
    "built-in, shoppers": Setup(lambda _: masked_learner(shoppers(("amount",)), seed=0), 4, 3e-4),
    "built-in, retail": Setup(retail, 3, 3e-4),
    "built-in, vowels (no tokens)": Setup(vowels, 10, 3e-4),
    "own post-norm model, shoppers": Setup(post_norm, 10, 3e-4),
    "new BERT, shoppers": Setup(new_bert, 10, 1e-4),
    "pre-trained DistilBERT, wikitext": Setup(distilbert, 1, 1e-5),
    "own post-norm model, retail": Setup(post_norm_retail, 3, 3e-4),
    # The rule was chosen on the set-ups above. These two are a check on it.
    "built-in, DNA": Setup(dna, 1, 3e-4),
    "built-in, shoppers, head only": Setup(head_only, 3, 1e-3),
}


def fresh(setup: Setup, data: Path) -> MaskedLearner:
    torch.manual_seed(0)
    return setup.build(data)


def final_loss(setup: Setup, data: Path, lr: float) -> float:
    loss = fit_quietly(fresh(setup, data), setup.epochs, lr).final_record[1]
    return loss if math.isfinite(loss) else math.inf


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("--only", default="", help="run the set-ups with this in their name")
    args, worst = options.parse_args(), 0.0
    for name, setup in SETUPS.items():
        if args.only not in name:
            continue
        learn = fresh(setup, args.data)
        suggested = learn.lr_find(show_plot=False).valley
        loss = final_loss(setup, args.data, suggested)
        rates = setup.lowest * np.logspace(0, 2.5, 6)
        grid = {lr: final_loss(setup, args.data, lr) for lr in rates}
        excess = loss / min(grid.values()) - 1
        worst = max(worst, excess)
        print(f"{name}: {suggested:.1e} gives {loss:.3f}, {excess:+.1%} against the grid's best")
        print("   ", "  ".join(f"{lr:.0e}: {loss:.3f}" for lr, loss in grid.items()), flush=True)
    print(hardware(learn))
    sys.exit(worst > 0.1)
