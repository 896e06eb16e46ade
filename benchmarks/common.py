"""What the benchmarks share: the data folder, the retail files and a line on the hardware."""

import argparse
import os
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from race import device_name

from mltrain.all import MaskedLearner, SequenceDataLoaders, Vocab

RETAIL_FILES = ("events_top200", "events")


def parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with `--data`, which defaults to the environment variable MLTRAIN_DATA."""
    default = os.environ.get("MLTRAIN_DATA")
    result = argparse.ArgumentParser(description=description)
    result.add_argument(
        "--data",
        type=Path,
        default=default,
        required=default is None,
        help="the folder of data sets (default: $MLTRAIN_DATA); see docs/performance.md",
    )
    return result


def read_retail(data: Path, name: str) -> pd.DataFrame:
    """One of the Online Retail event files, with all three parts of its split."""
    return pd.read_csv(
        data / "online_retail" / f"{name}.csv.gz", dtype={"token": str, "invoice": str}
    )


def own_split(table: pd.DataFrame) -> pd.DataFrame:
    """`table` without its test part, and with a column `valid` that marks the validation part."""
    return table[table["split"] != "test"].assign(valid=lambda rows: rows["split"] == "valid")


def retail_loaders(
    events: pd.DataFrame, vocab: Vocab | None = None, **options: Any
) -> SequenceDataLoaders:
    """Loaders on the file's own split, by default in its order. The test part is not used."""
    return SequenceDataLoaders.from_events(
        own_split(events),
        "customer_id",
        "token",
        "time",
        "amount",
        valid_col="valid",
        tokenizer=vocab,
        **{"basket_col": False} | options,
    )


def fit_quietly(learn: MaskedLearner, epochs: int, lr: float | None = None) -> MaskedLearner:
    with learn.no_bar(), learn.no_logging():
        learn.fit_one_cycle(epochs, lr)
    return learn


def fine_tune_quietly(learn: Any, epochs: int) -> Any:
    with learn.no_bar(), learn.no_logging():
        learn.fine_tune(epochs)
    return learn


def hardware(learn: Any) -> str:
    return f"{device_name()}, {learn.precision}, torch {torch.__version__}"
