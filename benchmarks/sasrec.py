"""Quality against training time of rectools' SASRec on Amazon Beauty.

It runs on Linux, in an environment of its own, and imports nothing of mltrain:

    pip install "rectools[torch]==0.19.0" torch==2.14.1 pytorch-lightning==2.5.2
    python benchmarks/sasrec.py DATA_FOLDER --minutes 45 --threads 1 --out curve.jsonl

A user's last item is the test target and the one before it the validation target. Each evaluation
appends a JSON line: epoch, cpu_seconds (training only), wall_seconds (with evaluation), and
valid_ and test_ hr10 and ndcg10. Choose a line by its validation score.

The settings aim at the best HR@10 soonest on a CPU. The figures come from short trials on one
thread: validation HR@10 after three epochs (one seed, one block, sessions of 15), or an epoch's
time estimated from a few batches (two blocks, sessions of 20).

- Item attributes as categorical features: .103, against .068 without them.
- Cosine logits at temperature 0.08: .105, against .103 for dot products. That is within noise;
  bounded logits should also overfit later.
- The full softmax in bf16, skipping padding: about 19 s an epoch (31 s in fp32). rectools' own step
  gives the same loss and gradients in 181 s, and its sampled softmax with 128 negatives takes 58 s.
- Freed memory stays in the process, as in mltrain, to avoid page faults at every step.
- Not compared: width 64, one block, dropout 0.3, rate 3e-3 and batches of 128 users suit few, short
  histories. Sessions are 30 long, because rectools never trains on the events before them.
"""

import argparse
import ctypes
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from pytorch_lightning import LightningModule, Trainer, seed_everything
from pytorch_lightning.callbacks import LambdaCallback
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.transformers.lightning import TransformerLightningModule
from threadpoolctl import threadpool_limits
from torch.nn.functional import normalize

SETTINGS: dict[str, Any] = {
    "loss": "softmax",
    "n_factors": 64,
    "n_blocks": 1,
    "n_heads": 1,
    "session_max_len": 30,
    "dropout_rate": 0.3,
    "lr": 3e-3,
    "batch_size": 128,
    "similarity_module_kwargs": {"distance": "cosine"},
    "lightning_module_kwargs": {"logits_t": 0.08},
}
PRECISION = "bf16-mixed"
EVALUATION_SHARE = 0.2  # of the training time, at most
PATIENCE = 5  # evaluations
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4  # glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc reuse large freed blocks instead of returning them to the system."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_MAX, 0)
    mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


class UnpaddedSoftmax(TransformerLightningModule):
    """rectools' softmax loss on cosine logits, without computing those of the padding."""

    def training_step(self, batch: dict[str, torch.Tensor], batch_idx: int) -> torch.Tensor:
        """Return the mean cross-entropy of the batch's real targets."""
        net, real = self.torch_model, batch["y"] != 0
        items = net.item_model.get_all_embeddings()  # (items, width)
        states = net.encode_sessions(batch, items)[real]  # (targets, width)
        logits = (normalize(states) / self.logits_t) @ normalize(items).T  # (targets, items)
        # Under autocast, `cross_entropy` would copy all the logits to fp32.
        return -logits.log_softmax(1).gather(1, batch["y"][real][:, None]).float().mean()


@dataclass
class Split:
    """Every user's history, and the item that came next."""

    history: Dataset
    targets: pd.Series  # by user

    def score(self, model: SASRecModel) -> dict[str, float]:
        """Return HR@10 and NDCG@10 over all users, ranking the items that each has not had."""
        top = model.recommend(self.targets.index.to_numpy(), self.history, k=10, filter_viewed=True)
        ranks = top["rank"][top.item_id == top.user_id.map(self.targets)]
        users = len(self.targets)
        return {"hr10": len(ranks) / users, "ndcg10": (1 / np.log2(ranks + 1)).sum() / users}


def read_splits(folder: Path) -> dict[str, Split]:
    """Hold out each user's last two items. The validation history is the training data."""
    events = pd.read_csv(folder / "events.csv.gz").sort_values(["user", "position"])
    events = events.rename(columns={"user": "user_id", "item": "item_id"})
    events = events.assign(datetime=pd.to_datetime(events.pop("position"), unit="s"), weight=1.0)
    items = pd.read_csv(folder / "items.csv.gz", dtype={"attributes": str})
    features = pd.DataFrame(
        {"id": items["item"], "feature": "attribute", "value": items.attributes.str.split()}
    ).explode("value")
    from_end = events.groupby("user_id").cumcount(ascending=False)
    return {
        name: Split(
            Dataset.construct(
                events[from_end > place], item_features_df=features, cat_item_features=["attribute"]
            ),
            events[from_end == place].set_index("user_id").item_id,
        )
        for name, place in {"valid": 1, "test": 0}.items()
    }


@dataclass
class Curve:
    """One training run, which appends its scores to a file as it goes."""

    splits: dict[str, Split]
    out: Path
    limit: float  # training CPU seconds
    lines: list[dict[str, float]] = field(default_factory=list)
    evaluating: float = 0.0  # CPU seconds in all evaluations so far

    def run(self) -> None:
        """Train until the time limit, or until validation has stopped improving."""
        self.model = SASRecModel(
            **SETTINGS,
            lightning_module_type=UnpaddedSoftmax,
            get_trainer_func=self.trainer,
            recommend_torch_device="cpu",
        )
        self.cpu_start, self.wall_start = time.process_time(), time.perf_counter()
        self.model.fit(self.splits["valid"].history)

    def trainer(self) -> Trainer:
        """Make a silent trainer that calls `after_epoch`."""
        # rectools deep-copies its trainer: a bound method would take a copy of this run along.
        callback = LambdaCallback(on_train_epoch_end=lambda *args: self.after_epoch(*args))
        return Trainer(
            accelerator="cpu",
            precision=PRECISION,
            max_epochs=-1,
            callbacks=[callback],
            logger=False,
            enable_checkpointing=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        )

    def after_epoch(self, trainer: Trainer, module: LightningModule) -> None:
        """Evaluate if the time spent on evaluation allows it, and decide whether to stop."""
        now, epoch = time.process_time(), trainer.current_epoch + 1
        trained = now - self.cpu_start - self.evaluating
        out_of_time = trained + trained / epoch > self.limit  # another epoch would pass the limit
        one_more = self.evaluating / max(len(self.lines), 1)
        if not out_of_time and self.evaluating + one_more > EVALUATION_SHARE * trained:
            return
        wall = time.perf_counter() - self.wall_start
        line = {"epoch": epoch, "cpu_seconds": round(trained, 1), "wall_seconds": round(wall, 1)}
        self.model.is_fitted = True  # `recommend` checks this, and `fit` sets it only on return
        for name, split in self.splits.items():
            line |= {f"{name}_{k}": round(v, 5) for k, v in split.score(self.model).items()}
        module.train()
        self.lines.append(line)
        with self.out.open("a") as file:
            print(json.dumps(line), file=file)
        best = max(self.lines, key=lambda line: line["valid_hr10"])
        stale = len(self.lines) - 1 - self.lines.index(best)
        trainer.should_stop = out_of_time or (stale >= PATIENCE and epoch >= 2 * best["epoch"])
        self.evaluating += time.process_time() - now


if __name__ == "__main__":
    options = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    options.add_argument("data", type=Path, help="folder with events.csv.gz and items.csv.gz")
    options.add_argument("--minutes", type=float, default=45, help="limit on training CPU time")
    options.add_argument("--threads", type=int, default=1)
    options.add_argument("--seed", type=int, default=0)
    options.add_argument("--out", type=Path, required=True, help="file to append JSON lines to")
    args = options.parse_args()
    keep_freed_memory()
    torch.set_num_threads(args.threads)
    seed_everything(args.seed, verbose=False)
    with threadpool_limits(args.threads):
        Curve(read_splits(args.data), args.out, 60 * args.minutes).run()
