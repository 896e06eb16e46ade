"""Small models and data of the kinds that users bring."""

import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

from mltrain.all import Callback, DataLoaders, Learner, SequenceDataLoaders, Vocab, set_seed
from mltrain.core.processes import gather

SIZE = 30
VOCAB = Vocab(SIZE, pad_id=0, mask_id=1)


def counting_rows(n=96, length=8, seed=0):
    """Rows that count upwards from a random start, padded after a random length."""
    generator = torch.Generator().manual_seed(seed)
    rows = torch.randint(2, SIZE - length, (n, 1), generator=generator) + torch.arange(length)
    return rows * (torch.arange(length) < torch.randint(3, length + 1, (n, 1), generator=generator))


def loaders(bs=8, collate=torch.stack, shuffle=True, **options):
    train = DataLoader(counting_rows(), bs, shuffle=shuffle, collate_fn=collate, **options)
    return DataLoaders(train, DataLoader(counting_rows(40, seed=1), bs, collate_fn=collate))


def shopper_loaders(events, **options):
    return SequenceDataLoaders.from_events(
        events, "customer_id", "token", "time", "amount", **options
    )


def tokens_by_id(dls, data):
    return {id_: dls.tokenizer.decode(data[i]["input_ids"]) for i, id_ in enumerate(data.ids)}


def assert_same_data(first, second):
    assert first.tokenizer == second.tokenizer
    for a, b in ((first.train_ds, second.train_ds), (first.valid_ds, second.valid_ds)):
        assert list(map(str, a.ids)) == list(map(str, b.ids))
        torch.testing.assert_close((a.fields, a.labels), (b.fields, b.labels), equal_nan=True)


class Tiny(nn.Module):
    def __init__(self, size=SIZE, dropout=0.0, tied=False, n_layers=2):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(size, 16), nn.Parameter(torch.randn(8, 16))
        layer = nn.TransformerEncoderLayer(16, 2, 32, dropout, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, n_layers, enable_nested_tensor=False)
        self.norm, self.out = nn.LayerNorm(16), nn.Linear(16, size)
        if tied:
            self.out.weight = self.tokens.weight

    def hidden(self, ids):
        x = self.tokens(ids) + self.positions[: ids.shape[1]]
        return self.norm(self.encoder(x, src_key_padding_mask=ids == 0))

    def forward(self, ids):
        return self.out(self.hidden(ids))


class OwnLoss(Tiny):
    """Takes float ids by keyword, predicts amounts too, and returns its loss first."""

    def __init__(self, **options):
        super().__init__(**options)
        self.amount = nn.Linear(16, 1)

    def forward(self, input_data, attention=None, labels=None, amounts=None):
        hidden = self.hidden(input_data.round().long())
        logits = self.out(hidden)
        if labels is None:
            return (logits,)
        target = labels != -100
        loss = F.cross_entropy(logits[target], labels[target])
        return loss + F.l1_loss(self.amount(hidden)[..., 0][target], amounts[target]), logits


def mask_tokens(inputs):
    """A user's masking function: global random numbers, changes in place, four results."""
    labels, amounts = inputs.long(), inputs / 10
    masked = (torch.rand(inputs.shape, device=inputs.device) < 0.3) & (inputs > 0)
    masked[:, random.randrange(3)] = masked[:, np.random.randint(3)] = True
    labels[~masked] = -100
    inputs[masked] = 1
    return inputs, labels, amounts, masked


def own_mask(batch):
    inputs, labels, amounts, _ = mask_tokens(batch.float())
    return dict(input_data=inputs, labels=labels, amounts=amounts)


def tiny_bert(size=SIZE):
    from transformers import BertConfig, BertForMaskedLM  # Slow, and most processes need none

    sizes = dict(hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    return BertForMaskedLM(BertConfig(vocab_size=size, max_position_embeddings=32, **sizes))


class Probe(Callback):
    """Watches or stops a fit, and leaves it on the path that it takes unwatched."""

    needs_whole_batches = False


class Spy(Callback):
    """Keeps `xb` and `yb` of each training batch."""

    def __init__(self):
        self.seen = []

    def before_batch(self):
        if self.training:
            self.seen.append((self.xb, self.yb))


def weights(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def changed(model, before):
    """The names of the tensors in which even one bit differs."""
    return {name for name, now in model.state_dict().items() if not torch.equal(now, before[name])}


class Numbers(IterableDataset):
    """A stream of rows that hold their own number."""

    def __init__(self, n_rows):
        self.n_rows = n_rows

    def __iter__(self):
        return ((torch.tensor([float(i)]), torch.tensor([i % 3.0])) for i in range(self.n_rows))


class Seen(Callback):
    """The numbers of the rows that counted in training, and of those that were validated."""

    def __init__(self):
        self.train, self.valid = [], []

    def before_batch(self):
        if not (self.training and self.updates.update.filler):
            (self.train if self.training else self.valid).extend(self.x.flatten().int().tolist())


def regression(train, valid, *cbs, **options):
    return Learner(
        DataLoaders(train, valid), nn.Linear(1, 1), nn.L1Loss(), cbs=list(cbs), **options
    )


class FirstStep(Probe):
    """The loss and gradients of the first update, and the number of predictions behind them."""

    found = None

    def before_step(self):
        if self.found is None:
            grads = {
                k: p.grad.clone() for k, p in self.model.named_parameters() if p.grad is not None
            }
            self.found, self.n_labels = grads | {"loss": self.loss.detach()}, self.yb[0].numel()


def ragged(n=16, width=36, longest=14, seed=0):
    rng = torch.Generator().manual_seed(seed)
    real = torch.arange(width) < torch.randint(3, longest + 1, (n, 1), generator=rng)
    return torch.randint(5, 30, (n, width), generator=rng) * real


def padded(ids=None, **fields):
    ids = ragged() if ids is None else ids
    batches = [{"input_ids": ids, "attention_mask": (ids != 0).long(), **fields}]
    return DataLoaders(batches, batches)


def lively(model):
    """With large weights and no dropout, so that a wrong neighbour or position would show."""
    torch.manual_seed(0)
    for param in model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    return model


def from_every_process(scenarios):
    """By name, what each of `scenarios` gives in every process, from the same seed."""
    found = {}
    for scenario in scenarios:
        set_seed(0)
        found[scenario.__name__] = gather(scenario())
    return found
