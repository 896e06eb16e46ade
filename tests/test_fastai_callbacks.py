"""fastai's own callbacks and methods on mltrain's learners: each is right, or is refused."""

import copy
import pickle
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from factories import FACTORIES
from fastai.callback.channelslast import ChannelsLast
from fastai.callback.core import FetchPredsCallback
from fastai.callback.data import CollectDataCallback
from fastai.callback.fp16 import MixedPrecision, ModelToHalf
from fastai.callback.hook import ActivationStats
from fastai.callback.mixup import CutMix, MixUp
from fastai.callback.preds import MCDropoutCallback
from fastai.callback.rnn import ModelResetter, RNNCallback, RNNRegularizer
from fastai.callback.training import BnFreeze, ShortEpochCallback
from fastai.learner import load_learner
from helpers import VOCAB, Probe, Tiny, changed, counting_rows, tiny_bert, weights
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    CrossEntropyLossFlat,
    CSVLogger,
    DataLoaders,
    EarlyStoppingCallback,
    GradientAccumulation,
    GradientClip,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    ParamScheduler,
    ReduceLROnPlateau,
    SaveModelCallback,
    SequenceDataLoaders,
    TerminateOnNaNCallback,
    classifier_learner,
    masked_learner,
    set_seed,
)

ROWS = counting_rows(20)


def hide_odd(ids):
    target = ids % 2 == 1
    return ids.masked_fill(target, 1), ids.masked_fill(~target, -100)


def plain(rows, bs):
    return DataLoaders(DataLoader(rows, bs), DataLoader(rows, bs))


def in_lists(bs, **options):
    return SequenceDataLoaders.from_tensors(ROWS, vocab=VOCAB, bs=bs, valid_pct=0.2, **options)


SMALL = {"width": 8, "n_layers": 1, "n_heads": 1}
FP32 = {"precision": "fp32", "seed": 0}
LEARNERS = {
    "own": lambda **kw: masked_learner(plain(ROWS, 4), Tiny(dropout=0.1), VOCAB, **FP32, **kw),
    "built-in": lambda **kw: masked_learner(
        in_lists(4), config=SMALL, hidden_dropout=0.1, **FP32, **kw
    ),
    "hub": lambda **kw: masked_learner(in_lists(4), tiny_bert(), **FP32, **kw),
    "classifier": lambda **kw: classifier_learner(
        in_lists(4, labels=ROWS[:, 0] % 2), config=SMALL, **FP32, **kw
    ),
    "stock": lambda **kw: Learner(
        in_lists(4), tiny_bert(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(), **kw
    ),
}


@pytest.fixture(params=LEARNERS)
def learn(request):
    return LEARNERS[request.param]()


class Steps(Probe):
    n = 0

    def after_step(self):
        self.n += 1


def by_hand(model, batches, max_norm=np.inf):
    "The weights after SGD at a rate of 1 on each of `batches`."
    model = copy.deepcopy(model)
    for ids, labels in map(hide_odd, batches):
        F.cross_entropy(model(ids).mT, labels).backward()
        nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        torch.optim.SGD(model.parameters(), 1.0).step()
        model.zero_grad()
    return model.state_dict()


@pytest.mark.parametrize("loss_func", [None, CrossEntropyLossFlat, nn.CrossEntropyLoss])
def test_gradient_accumulation_takes_the_steps_of_big_batches(loss_func):
    expected, dls = by_hand(model := Tiny(), ROWS.split(12)), plain(ROWS, 4)
    if loss_func is None:
        learn = masked_learner(dls, model, mask_fn=hide_odd, clip=None, opt_func=SGD, **FP32)
    else:
        learn = Learner(dls, model, loss_func(), SGD, cbs=MaskTokensCallback(mask_fn=hide_odd))
    before = list(learn.add_cb(GradientAccumulation(10)).cbs)
    learn.fit(1, 1.0, 0.0)
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-4, rtol=0)
    assert list(learn.cbs) == before


def test_gradient_clip_is_not_undercut_by_the_default_clip():
    model = Tiny()
    model.out.weight.data *= 30
    expected = by_hand(model, [ROWS], max_norm=3.0)
    learn = masked_learner(plain(ROWS, 20), model, mask_fn=hide_odd, opt_func=SGD, **FP32)
    learn.fit(1, 1.0, 0.0, GradientClip(3.0))
    torch.testing.assert_close(model.state_dict(), expected, atol=1e-4, rtol=0)


def test_each_way_to_set_the_precision_reaches_the_model():
    learn, seen = LEARNERS["own"](), set()
    learn.model.out.register_forward_hook(lambda *args: seen.add(args[2].dtype))
    types = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
    for change, name in [
        (learn.to_bf16, "bf16"),
        (lambda: learn.to_fp16(init_scale=4.0, growth_interval=2), "fp16"),
        (lambda: learn.add_cb(MixedPrecision("bf16")), "bf16"),
        (learn.to_fp32, "fp32"),
    ]:
        assert change() is learn and learn.precision == name
        learn.fit(1)  # The shortcuts try the model in this precision and in full.
        seen.clear()
        learn.validate()
        assert seen == {types[name]}
        assert name != "fp16" or learn.autocast.scaler.get_scale() == 16


def test_a_tracker_keeps_the_lowest_perplexity():
    learn, rates = LEARNERS["own"](), ParamScheduler({"lr": lambda pct: 0.01 if pct < 0.6 else 1})
    learn.fit(3, cbs=[rates, SaveModelCallback("perplexity")])
    found = [row[3] for row in learn.recorder.values]
    assert learn.validate()[2] == pytest.approx(min(found)) and min(found) < found[-1]


@pytest.mark.slow
def test_watching_callbacks_change_nothing_and_see_the_truth(learn):
    for module in learn.model.modules():  # Its draws depend on the shapes, which a watcher changes.
        if isinstance(module, nn.Dropout):
            module.p = 0.0
    twin, stats, fetch = copy.deepcopy(learn), ActivationStats(), FetchPredsCallback()
    set_seed(0)
    twin.fit(2)
    cbs = [stats, fetch, collect := CollectDataCallback(), CSVLogger(), ChannelsLast(), BnFreeze()]
    set_seed(0)
    learn.fit(2, cbs=[*cbs, TerminateOnNaNCallback(), EarlyStoppingCallback(patience=5)])
    torch.testing.assert_close(learn.model.state_dict(), twin.model.state_dict(), atol=2e-3, rtol=0)
    assert pd.read_csv("history.csv")["valid_loss"].tolist() == pytest.approx(
        [row[1] for row in twin.recorder.values], 1e-3
    )
    assert len(stats.stats) == 2 * len(learn.dls.train) < len(collect.data)
    torch.testing.assert_close(fetch.preds, learn.get_preds())


@pytest.mark.slow
def test_callbacks_that_steer_a_fit(learn):
    steps, n_batches = Steps(), len(learn.dls.train)
    learn.fit(1, cbs=[steps, GradientAccumulation(8), MixedPrecision("bf16")])
    assert steps.n == -(-n_batches // 2)
    learn.fit(1, cbs=[steps := Steps(), ShortEpochCallback(0.2)])
    assert steps.n == 2
    learn.fit_sgdr(2, 1, cbs=(steps := Steps()), start_epoch=2)
    assert steps.n == n_batches
    learn.fit(2, 1e-3, cbs=[ReduceLROnPlateau(min_delta=9), SaveModelCallback(with_opt=True)])
    learn.fit(3, 1e-3, cbs=ReduceLROnPlateau(min_delta=9))
    assert learn.opt.hypers[-1]["lr"] == pytest.approx(1e-5)


def test_mc_dropout_gives_new_samples_and_then_none(learn):
    before = learn.get_preds()[0]
    first, second = (learn.get_preds(cbs=[MCDropoutCallback()])[0] for _ in range(2))
    assert not first.equal(second) and learn.get_preds()[0].equal(before)


def test_what_cannot_work_is_refused_before_a_step(learn):
    before = weights(learn.model)
    for kind in (MixUp, CutMix, ModelResetter, RNNCallback, RNNRegularizer, ModelToHalf):
        with pytest.raises(MLTrainError, match=f"fastai's {kind.__name__} does not work"):
            learn.fit(1, cbs=kind())
    with pytest.raises(MLTrainError, match="valid_loss"):
        learn.fit(1, cbs=SaveModelCallback("valid_los"))
    with pytest.raises(MLTrainError, match="get_preds"):
        learn.tta()
    assert not changed(learn.model, before)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:load_learner")
@pytest.mark.parametrize(
    "name", ["masked events", "classes of texts", "adapters", "tags", "answers", "long pairs"]
)
def test_every_learner_copies_exports_and_answers_threads(name):
    factory, data, model, options, method = FACTORIES[name]
    dls, src = data()
    learn = factory(dls, model and model(), **options, **FP32, max_steps=1, cbs=CSVLogger())
    learn.fit(1)
    assert f"params: {sum(p.numel() for p in learn.model.parameters()):,}" in learn.summary()
    learn.export()
    assert b"Rows" not in Path("export.pkl").read_bytes()  # The classes of the data sets of texts

    def answer(of):
        return pd.DataFrame(getattr(of, method)(src))

    alone = answer(learn)
    copies = [copy.deepcopy(learn), pickle.loads(pickle.dumps(learn)), load_learner("export.pkl")]
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(answer, [learn, learn.predictor] * 3 + copies):
            pd.testing.assert_frame_equal(found, alone, atol=1e-5)


class Slow(Tiny):
    def forward(self, ids):
        time.sleep(0.002)  # Other threads run meanwhile, as they do beside a large model's kernels.
        return super().forward(ids)


def test_threads_get_the_answers_that_they_would_get_alone():
    learn = masked_learner(plain(ROWS, 10), Slow(dropout=0.5), VOCAB, **FP32)
    stock = Learner(learn.dls, learn.model, CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    calls = [
        call
        for i in range(3)
        for call in (
            lambda i=i: learn.fill_mask([4 + i, None, 6])["prob"],
            lambda i=i: learn.predictor.predict_next([[4, 5 + i]])["prob"],
            lambda i=i: learn.embed([[4, 5 + i, 9]]),
            lambda i=i: learn.score([[7, 5 + i]])["surprise"],
            lambda i=i: learn.get_preds(dl=[ROWS[i:]])[0],
            lambda i=i: stock.get_preds(dl=[ROWS[i:]])[0],
            lambda i=i: stock.validate(dl=[ROWS[i:]]),
        )
    ]
    alone = [np.asarray(call()) for call in calls]
    learn.model.train()
    with ThreadPoolExecutor(7) as pool:
        for found, expected in zip(pool.map(lambda call: call(), calls), alone, strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-5)
