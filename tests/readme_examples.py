"""tools/clean_install.py runs this on a copy of the README, in a folder outside the checkout.

It runs each Python example there, and each `mltrain` command, with stand-ins for the reader's own
model and files.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import simulate_shoppers

N_TOKENS, MASK = 20, 0


class OwnModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.token, self.position = nn.Embedding(N_TOKENS, 16), nn.Parameter(torch.randn(8, 16))
        self.block = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
        self.guess_token, self.guess_amount = nn.Linear(16, N_TOKENS), nn.Linear(16, 1)

    def forward(self, input_data, labels, amounts):
        states = self.block(self.token(input_data.long()) + self.position)
        logits, hidden = self.guess_token(states), labels != -100
        miss = F.l1_loss(self.guess_amount(states)[..., 0][hidden], amounts[hidden])
        return F.cross_entropy(logits[hidden], labels[hidden]) + miss, logits


def mask_tokens(batch):
    hidden = torch.rand(batch.shape) < 0.3
    labels = batch.long().masked_fill(~hidden, -100)
    return batch.masked_fill(hidden, MASK), labels, batch / N_TOKENS, hidden


torch.manual_seed(0)
rows = torch.randint(1, N_TOKENS - 8, (320, 1)) + torch.arange(8)
own = dict(model=OwnModel(), mask_tokens=mask_tokens)
own |= dict(train_dl=DataLoader(rows[:256], 16, shuffle=True), valid_dl=DataLoader(rows[256:], 16))
readme = Path(sys.argv[1]).read_text("utf-8")
examples = re.findall(r"```python\n(.*?)```", readme, re.S)
for example in examples:
    exec(example, names := dict(own))
    losses = names["learn"].history["valid_loss"].dropna()
    assert losses.iloc[-1] < losses.iloc[0], example

events = simulate_shoppers(30).rename(columns={"customer_id": "customer", "token": "product"})
for name in ("events.csv", "tonight.csv"):
    events.to_csv(name, index=False)
commands = re.findall(r"^mltrain .*", "".join(re.findall(r"```sh\n(.*?)```", readme, re.S)), re.M)
for command in commands:
    subprocess.run(
        shlex.split(command), executable=Path(sys.executable).with_name("mltrain"), check=True
    )
assert examples and commands
