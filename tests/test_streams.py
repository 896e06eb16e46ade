import random
from itertools import count

import pytest
import torch
from fastai.data.load import DataLoader as FastaiLoader
from helpers import VOCAB, Numbers, Seen, Tiny, counting_rows, regression
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from mltrain.all import (
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MaskTokensCallback,
    MaxStepsCallback,
    MLTrainError,
    MLTrainWarning,
    masked_learner,
)


class Endless(IterableDataset):
    n_read = 0

    def __iter__(self):
        for seed in count():
            for row in counting_rows(8, seed=seed):
                self.n_read += 1
                yield row


@pytest.mark.slow
@pytest.mark.parametrize("model", [Tiny, lambda: None])
def test_an_endless_stream_trains_for_max_steps(model):
    rows, valid = Endless(), DataLoader(counting_rows(40, seed=999), 8)
    learn = masked_learner(DataLoaders(DataLoader(rows, 8), valid), model(), VOCAB, accumulate=2)
    before = learn.validate()[0]
    learn.lr_find(num_it=5, end_lr=1e-4, show_plot=False)
    learn.create_opt()
    rows.n_read = 0
    learn.fit_warmup(1, 5e-3, max_steps=30)
    assert len(learn.history) == 30 and rows.n_read == 30 * 2 * 8
    assert learn.validate()[0] < before


def test_a_stream_needs_max_steps():
    dls = DataLoaders(DataLoader(Endless(), 8), [])
    with pytest.raises(MLTrainError, match="max_steps=1000"):
        masked_learner(dls, Tiny(), VOCAB).fit(1)
    learn = Learner(dls, Tiny(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    with pytest.raises(MLTrainError, match="MaxStepsCallback"):
        learn.fit(1)
    learn.fit_one_cycle(1, cbs=MaxStepsCallback(3))
    assert learn.train_iter == 3


class SplitsItself(Numbers):
    def __iter__(self):
        info = get_worker_info()
        return (row for i, row in enumerate(super().__iter__()) if i % info.num_workers == info.id)


class Shuffles(Numbers):
    def __iter__(self):
        rows = list(super().__iter__())
        while rows:
            yield rows.pop(random.randrange(len(rows)))


def noisy_collate(rows):
    random.random()
    return torch.utils.data.default_collate(rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    "loader",
    [
        lambda: DataLoader(Numbers(24), 4, num_workers=2),
        lambda: DataLoader(SplitsItself(24), 4, num_workers=2),
        lambda: DataLoader(Shuffles(24), 4, num_workers=2, collate_fn=noisy_collate),
        lambda: FastaiLoader(Numbers(24), 4, num_workers=2),
    ],
)
def test_workers_give_every_row_once(loader):
    learn = regression(loader(), loader(), MaxStepsCallback(6), seen := Seen())
    learn.fit(1)
    assert sorted(seen.train) == sorted(seen.valid) == list(range(24))


def test_a_stream_that_ends_too_soon_is_read_again_and_says_so():
    learn = regression(DataLoader(Numbers(5), 2), [], MaxStepsCallback(5), seen := Seen())
    with pytest.warns(MLTrainWarning, match="ended after 3 batches"):
        learn.fit(1)
    assert seen.train == [0, 1, 2, 3, 4, 0, 1, 2, 3]


def test_an_empty_stream_and_a_generator_are_refused():
    with pytest.raises(MLTrainError, match="gives no batches"):
        regression(DataLoader(Numbers(0)), [], MaxStepsCallback(5)).fit(1)
    with pytest.raises(MLTrainError, match="only once"):
        masked_learner(DataLoaders(iter(counting_rows().split(8)), []), Tiny(), VOCAB)
