"""The methods of fastai's own `Learner` when it has a `MaskTokensCallback`."""

import copy
import threading

import pytest
import torch
import torch.nn.functional as F
from fastai.data.load import DataLoader as FastaiLoader
from fastai.learner import load_learner
from helpers import SIZE, VOCAB, Tiny, counting_rows, loaders, tiny_bert
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from mltrain.all import (
    Callback,
    ClipCallback,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    ModelLoss,
    ModelSpec,
    SequenceDataLoaders,
    TokenValueLoss,
)

pytestmark = pytest.mark.filterwarnings("ignore:load_learner")

TRAIN, VALID = (counting_rows(n, seed=n) for n in (16, 11))


def lists(rows):
    return [row[row > 0] for row in rows]


def own_loaders():
    rows, flags = [row.tolist() for row in lists([*TRAIN, *VALID])], [False] * 16 + [True] * 11
    return SequenceDataLoaders.from_tensors(rows, vocab=VOCAB, valid_col=flags, bs=3)


def pad(rows):
    return pad_sequence(rows, batch_first=True)


def torch_loaders():
    train = DataLoader(lists(TRAIN), 3, shuffle=True, drop_last=True, collate_fn=pad)
    return DataLoaders(train, DataLoader(lists(VALID), 3, collate_fn=pad))


def fastai_loaders():
    return DataLoaders(FastaiLoader(TRAIN, 3, shuffle=True), FastaiLoader(VALID, 3))


LOADERS = pytest.mark.parametrize("make", [own_loaders, torch_loaders, fastai_loaders])


class InDict(Tiny):
    def forward(self, ids):
        return {"logits": super().forward(ids), "nothing": None}


def stock(dls, model=None, loss_func=None, cbs=()):
    masking = MaskTokensCallback(VOCAB, p=0.4)
    return Learner(dls, model or Tiny(), loss_func or CrossEntropyLossFlat(), cbs=[masking, *cbs])


@LOADERS
@pytest.mark.parametrize("ds_idx, rows", [(0, TRAIN), (1, VALID)])
def test_get_preds_gives_every_row_in_order(make, ds_idx, rows):
    learn = stock(make(), InDict())
    ids, probs, labels, best, losses = learn.get_preds(
        ds_idx, with_input=True, with_decoded=True, with_loss=True
    )
    assert torch.where(labels < 0, ids, labels).equal(rows)
    logits, real = learn.model(ids)["logits"].detach(), rows > 0
    torch.testing.assert_close(probs[real], logits.softmax(2)[real])
    assert best[real].equal(logits.argmax(2)[real])
    each = F.cross_entropy(logits.mT, labels, reduction="none")
    torch.testing.assert_close(losses, each.sum(1) / (labels >= 0).sum(1).clamp(min=1))


@pytest.mark.parametrize(
    "model, loss_func",
    [(InDict, TokenValueLoss), (tiny_bert, ModelLoss), (Tiny, nn.CrossEntropyLoss)],
)
def test_get_preds_keeps_the_form_of_the_output_under_other_losses(model, loss_func):
    learn = stock(own_loaders(), model(), loss_func())
    output, labels, losses = learn.get_preds(with_loss=True)
    logits = output["logits"] if isinstance(output, dict) else output
    loss = F.cross_entropy(logits.reshape(-1, SIZE), labels.flatten())
    counts = (labels >= 0).reshape(len(losses), -1).sum(1)
    assert loss.item() == pytest.approx(learn.validate()[0], 1e-5)
    assert loss.item() == pytest.approx((losses @ counts.float() / counts.sum()).item(), 1e-5)


def test_get_preds_takes_the_other_arguments_of_fastai(tmp_path):
    learn = stock(own_loaders())
    raw, targets = learn.get_preds(act=lambda x: x, with_targs=False, save_preds=tmp_path)
    assert targets is None and raw.min() < 0 and len(list(tmp_path.iterdir())) == 4
    preds, labels = learn.get_preds(with_preds=False, with_input=False, reorder=False)
    longest = learn.get_preds()[1][(VALID > 0).sum(1).argmax()]
    assert preds is None and labels[0].equal(longest)


@LOADERS
def test_an_exported_learner_has_no_data_and_works(make, tmp_path):
    learn = stock(make(), cbs=[ClipCallback()])
    learn.fit(1)
    dls, opt = learn.dls, learn.opt
    learn.export()
    assert learn.dls is dls and learn.opt is opt
    loaded = load_learner("export.pkl")
    assert len(loaded.dls.train) == 0 and "reader" not in vars(loaded.updates)
    torch.testing.assert_close(loaded.get_preds(dl=dls.valid), learn.get_preds())
    loaded.dls = dls
    loaded.fit(1)
    assert loaded.validate()[0] < learn.validate()[0] == copy.deepcopy(learn).validate()[0]


def test_an_exported_learner_encodes_new_data():
    (learn := stock(own_loaders())).export()
    loaded, new = load_learner("export.pkl"), [[4, 5, 6], [7, 8, 9, 10]]
    found, expected = (x.get_preds(dl=x.dls.test_dl(new)) for x in (loaded, learn))
    torch.testing.assert_close(found, expected)


def test_a_failed_export_loses_nothing(tmp_path):
    (learn := stock(loaders())).export()
    before, dls = (tmp_path / "export.pkl").read_bytes(), learn.dls
    learn.model.lock = threading.Lock()
    with pytest.raises(TypeError, match="lock"):
        learn.export()
    assert learn.dls is dls and [f.read_bytes() for f in tmp_path.iterdir()] == [before]


@LOADERS
def test_summary_and_show_results(make):
    learn = stock(make(), Tiny(tied=True))
    learn.model.positions.requires_grad = False
    text = learn.summary()
    assert f"Total params: {sum(p.numel() for p in learn.model.parameters()):,}" in text
    assert "non-trainable params: 128" in text and f" x {SIZE}" in text
    shown = learn.show_results(max_n=2)
    assert len(shown) == 2 and set(map(int, shown["true"])) <= set(
        learn.get_preds()[1].flatten().tolist()
    )
    for method, args in ((learn.predict, [[4, 5]]), (learn.tta, [])):
        with pytest.raises(MLTrainError, match="get_preds"):
            method(*args)


def test_the_methods_come_and_go_with_the_callback_and_spare_a_subclass():
    class Own(Learner):
        def get_preds(self):
            return "mine"

    learn = Own(
        loaders(), Tiny(), CrossEntropyLossFlat(), cbs=[MaskTokensCallback(VOCAB), Callback()]
    )
    assert learn.get_preds() == "mine" and learn.export.func is not Learner.export
    assert learn.remove_cb(MaskTokensCallback).export.__func__ is Learner.export


def test_get_preds_of_a_length_first_model_has_the_models_axes():
    class LengthFirst(Tiny):
        def forward(self, ids):
            return super().forward(ids.T).transpose(0, 1)

    learn, twin = stock(own_loaders()), stock(own_loaders(), LengthFirst())
    twin.model.load_state_dict(learn.model.state_dict())
    twin.add_cb(MaskTokensCallback(VOCAB, p=0.4, spec=ModelSpec(batch_first=False)))
    *expected, losses = learn.get_preds(with_input=True, with_loss=True)
    found = twin.get_preds(with_input=True, with_loss=True)
    torch.testing.assert_close(found, (*(x.transpose(0, 1) for x in expected), losses))
    assert twin.show_results().equals(learn.show_results())


def test_show_results_follows_the_spec():
    class Second(Tiny):
        def forward(self, ids):
            return self.hidden(ids), super().forward(ids)

    learn, twin = stock(own_loaders()), stock(own_loaders(), Second())
    for one in (learn, twin):
        one.model.positions.data.zero_()  # So that the side of the padding changes no guess
    twin.model.load_state_dict(learn.model.state_dict())
    twin.add_cb(MaskTokensCallback(VOCAB, p=0.4, spec=ModelSpec(logits=1, padding_side="left")))
    dl = [VALID[:3]]
    assert twin.show_results(dl=dl).equals(learn.show_results(dl=dl))
