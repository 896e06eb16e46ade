import copy

import pytest
import torch
import torch.nn.functional as F
from helpers import (
    VOCAB,
    OwnLoss,
    Probe,
    Spy,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    weights,
)
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    AccumulateCallback,
    CancelBatchException,
    CancelTrainException,
    CrossEntropyLossFlat,
    DataLoaders,
    GradientAccumulation,
    HistoryCallback,
    Learner,
    MaskedAccuracy,
    MaskTokensCallback,
    MLTrainError,
    ModelLoss,
    TokenValueLoss,
    masked_learner,
    set_seed,
)


class Gradients(Probe):
    """The gradient that each step is given."""

    def __init__(self):
        self.steps = []

    def before_step(self):
        self.steps.append(flat_gradient(self.model))


def flat_gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def assert_gradient(found, model, loss):
    loss.backward()
    expected = flat_gradient(model)
    assert (found - expected).norm() / expected.norm() < 1e-5


def joined(spy, part, index):
    return torch.cat([batch[part][index] for batch in spy.seen])


class WithAmounts(Tiny):
    def __init__(self):
        super().__init__()
        self.amount = nn.Linear(16, 1)

    def forward(self, ids):
        return self.out(hidden := self.hidden(ids)), self.amount(hidden)[..., 0]


def amount_batches(sizes):
    """Batches in which the share of known amounts runs from none to all."""
    rows = counting_rows(sum(sizes)).split(sizes)
    known = torch.linspace(0, 1, len(sizes))
    return [
        {"input_ids": ids, "values": (ids / 10).masked_fill(torch.rand(ids.shape) >= p, torch.nan)}
        for ids, p in zip(rows, known, strict=True)
    ]


@pytest.mark.parametrize("sizes", [[1, 7, 3, 12], [1] * 9])
@pytest.mark.parametrize("factory", [False, True])
def test_two_terms_give_the_gradient_of_one_big_batch(sizes, factory):
    model, spy, seen = WithAmounts(), Spy(), Gradients()
    reference, dls = copy.deepcopy(model), DataLoaders(amount_batches(sizes), [])
    loss_func = TokenValueLoss(value_weight=3)
    if factory:
        options = dict(accumulate=len(sizes), precision="fp32", p=0.4, cbs=[spy, seen])
        learn = masked_learner(dls, model, VOCAB, loss_func=loss_func, **options)
    else:
        cbs = [MaskTokensCallback(VOCAB, 0.4), AccumulateCallback(len(sizes)), HistoryCallback()]
        learn = Learner(dls, model, loss_func, cbs=[*cbs, spy, seen])
    learn.fit(1)
    logits, amounts = reference(joined(spy, 0, 0))
    labels, values = joined(spy, 1, 0), joined(spy, 1, 1)
    known = values.isfinite()
    token, value = F.cross_entropy(logits.mT, labels), F.l1_loss(amounts[known], values[known])
    assert_gradient(*seen.steps, reference, token + 3 * value)
    logged = learn.history.loc[0, ["token_loss", "value_loss", "loss"]].tolist()
    assert logged == pytest.approx([token.item(), value.item(), (token + 3 * value).item()])


@pytest.mark.parametrize("count", [None, "labels", lambda inputs: (inputs["labels"] >= 0).sum()])
def test_a_models_own_loss_is_weighted_by_its_count(count):
    model, spy, seen = OwnLoss(), Spy(), Gradients()
    reference, dls = copy.deepcopy(model), DataLoaders(counting_rows(12).split([1, 8, 3]), [])
    cbs = [MaskTokensCallback(mask_fn=own_mask), AccumulateCallback(3), spy, seen]
    Learner(dls, model, ModelLoss(count), cbs=cbs).fit(1)
    ids, labels, amounts = (joined(spy, 0, i) for i in range(3))
    assert_gradient(*seen.steps, reference, reference(ids, labels=labels, amounts=amounts)[0])


@pytest.mark.parametrize(
    "loss_func",
    [
        nn.CrossEntropyLoss(ignore_index=0),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(torch.tensor([0.1, 0.3, 5.0])),
        CrossEntropyLossFlat(weight=torch.tensor([0.1, 0.3, 5.0]), ignore_index=1),
    ],
)
def test_stock_losses_keep_their_own_denominators(loss_func):
    x, y = torch.randn(9, 4), torch.tensor([0, 0, 1, 1, 2, 0, 1, 2, 2])
    batches = list(zip(x.split([2, 2, 5]), y.split([2, 2, 5]), strict=True))
    model, seen = nn.Linear(4, 3), Gradients()
    reference = copy.deepcopy(model)
    Learner(DataLoaders(batches, []), model, loss_func, cbs=[AccumulateCallback(3), seen]).fit(1)
    assert_gradient(*seen.steps, reference, loss_func(reference(x), y))


def test_three_targets_of_loss_1_and_one_of_loss_4_log_1_75():
    model = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(model.weight)
    batches = [(torch.ones(3, 1), torch.ones(3, 1)), (torch.ones(1, 1), torch.full((1, 1), 4.0))]
    learn = Learner(DataLoaders(batches, []), model, nn.L1Loss(), cbs=AccumulateCallback(2))
    learn.fit(1)
    assert [float(loss) for loss in learn.recorder.losses] == pytest.approx([1.75])


def test_10_batches_by_4_for_2_epochs_are_6_updates_and_the_schedule_ends_there():
    def rates(n_rows, accumulate):
        dls, seen = DataLoaders(DataLoader(counting_rows(n_rows), 2), []), Gradients()
        learn = masked_learner(dls, Tiny(), VOCAB, accumulate=accumulate, cbs=seen)
        learn.fit_one_cycle(2, 0.01)
        assert len(seen.steps) == len(learn.history) == learn.train_iter == 6
        assert learn.pct_train == 1 and learn.recorder.hps["lr"] == learn.recorder.lrs
        return learn.recorder.lrs

    stock = Learner(DataLoaders([(torch.ones(1, 1),) * 2] * 3, []), nn.Linear(1, 1), nn.L1Loss())
    stock.fit_one_cycle(2, 0.01)
    assert rates(20, 4) == pytest.approx(stock.recorder.lrs)


def test_the_tail_of_an_epoch_is_a_step_on_its_own_mean():
    x, y = torch.randn(5, 1, 2), torch.randn(5, 1, 1)
    model = nn.Linear(2, 1)
    reference = copy.deepcopy(model)
    dls = DataLoaders(list(zip(x, y, strict=True)), [])
    Learner(dls, model, nn.MSELoss(), SGD, cbs=AccumulateCallback(3)).fit(2, 0.1)
    opt = torch.optim.SGD(reference.parameters(), 0.1)
    for rows in [slice(0, 3), slice(3, 5)] * 2:
        F.mse_loss(reference(x[rows]), y[rows]).backward()
        opt.step(), opt.zero_grad()
    torch.testing.assert_close(weights(model), weights(reference))


def test_masks_do_not_depend_on_accumulation_and_a_mask_fn_runs_once_for_each_batch():
    def labels(accumulate):
        spy, calls = Spy(), []

        def mask(batch):
            calls.append(1)
            masked = own_mask(batch)
            return masked["input_data"].long(), masked["labels"]

        options = dict(mask_fn=mask, seed=1, accumulate=accumulate, cbs=spy)
        learn = masked_learner(DataLoaders(loaders().train), Tiny(), **options)
        learn.create_opt(), calls.clear()
        learn.fit(2)
        assert len(calls) == 24
        return joined(spy, 1, 0)

    assert torch.equal(labels(1), labels(5))


@pytest.mark.parametrize("dropped", [0, 2])
def test_a_batch_that_a_callback_cancels_is_left_out_of_its_update(dropped):
    class Drop(Probe):
        def before_batch(self):
            if self.iter == dropped:
                raise CancelBatchException

    x, y, model, seen = torch.randn(3, 2, 4), torch.randn(3, 2, 1), nn.Linear(4, 1), Gradients()
    reference, kept = copy.deepcopy(model), torch.arange(3) != dropped
    cbs = [AccumulateCallback(3), Drop(), seen]
    Learner(DataLoaders(list(zip(x, y, strict=True)), []), model, nn.MSELoss(), cbs=cbs).fit(1)
    assert_gradient(*seen.steps, reference, F.mse_loss(reference(x[kept]), y[kept]))


@pytest.mark.parametrize("error", [CancelTrainException, KeyboardInterrupt])
def test_half_an_update_does_not_leak_into_the_next_fit(error):
    def stop(cb):
        if cb.iter == 1:
            raise error

    cbs = [MaskTokensCallback(VOCAB), AccumulateCallback(4)]
    learn = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=cbs)
    before = weights(learn.model)
    with pytest.raises(error) if error is KeyboardInterrupt else learn.no_logging():
        learn.fit(1, cbs=Probe(after_backward=stop))
    assert not changed(learn.model, before)
    assert all(p.grad is None or not p.grad.any() for p in learn.model.parameters())


def test_lr_find_counts_updates_on_both_kinds_of_learner():
    seen = Gradients()
    learn = masked_learner(loaders(), Tiny(), VOCAB, accumulate=8, cbs=seen)
    learn.lr_find(num_it=15, end_lr=1e-3, show_plot=False)
    assert len(seen.steps) == len(learn.recorder.lrs) == 15
    cbs = [MaskTokensCallback(VOCAB), AccumulateCallback(8), seen := Gradients()]
    learn = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=cbs)
    learn.lr_find(num_it=15, end_lr=1e-3, show_plot=False, suggest_funcs=None)
    assert len(seen.steps) == len(learn.recorder.lrs) == 15


def test_a_control_alone_changes_no_bit_and_leaves_nothing_behind():
    def fit(*cbs):
        set_seed(0)
        masker = MaskTokensCallback(VOCAB)
        learn = Learner(loaders(), Tiny(dropout=0.2), CrossEntropyLossFlat(), cbs=masker)
        for _ in range(2):
            learn.fit_one_cycle(2, cbs=list(cbs))
        assert len(learn.cbs) == 5 and "_with_events" not in vars(learn.remove_cb(masker))
        return learn.model

    assert not changed(fit(AccumulateCallback(1), HistoryCallback()), weights(fit()))


def test_training_metrics_see_every_batch():
    def accuracy(*cbs):
        set_seed(0)
        cbs = [MaskTokensCallback(VOCAB, 0.9), *cbs]
        learn = Learner(
            loaders(), Tiny(), CrossEntropyLossFlat(), metrics=MaskedAccuracy(5), cbs=cbs
        )
        learn.recorder.train_metrics = True
        learn.fit(1, 0)
        return learn.recorder.values[0][1]

    assert accuracy(AccumulateCallback(5)) == accuracy() > 0


def test_wrong_settings_are_refused():
    for bad in (0, 1.5, "4"):
        with pytest.raises(MLTrainError, match=r"accumulate=.* whole number"):
            masked_learner(loaders(), Tiny(), VOCAB, accumulate=bad)
    with pytest.raises(MLTrainError, match="accumulates twice"):
        masked_learner(loaders(), Tiny(), VOCAB, accumulate=2).fit(1, cbs=GradientAccumulation(16))
