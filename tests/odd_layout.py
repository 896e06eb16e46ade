"""The run behind `saved/regrouped-v1`, whose model the first release split into fewer groups."""

import torch
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import DataLoaders, Vocab, masked_learner


class Odd(nn.Module):
    """Its last block stands outside the list of the others."""

    def __init__(self):
        super().__init__()
        self.out, self.table = nn.Linear(4, 9), nn.Embedding(9, 4)
        self.last, *others = (nn.TransformerEncoderLayer(4, 2, 4, batch_first=True) for _ in "abc")
        self.layers = nn.ModuleList(others)

    def forward(self, ids):
        x = self.table(ids)
        for layer in self.layers:
            x = layer(x)
        return self.out(self.last(x))


def fine_tune(folder, *cbs):
    """Six frozen updates and six more, with a checkpoint after every third."""
    ids = 2 + (torch.arange(12)[:, None] + torch.arange(5)) % 7
    dls = DataLoaders(DataLoader(ids, 2), DataLoader(ids, 12))
    options = dict(checkpoint_dir=folder, checkpoint_every=3, precision="fp32", seed=0, cbs=cbs)
    learn = masked_learner(dls, Odd(), Vocab(9, 0, 1), **options)
    learn.fine_tune(1, 1e-2)
    return learn
