"""Any batch form, any `forward`, any output, on a stock Learner and on the factory's."""

import copy
from collections import namedtuple

import pytest
import torch
import torch.nn.functional as F
from fastai.data.load import DataLoader as FastaiLoader
from fastai.torch_core import TensorBase
from helpers import (
    SIZE,
    VOCAB,
    OwnLoss,
    Spy,
    Tiny,
    changed,
    counting_rows,
    loaders,
    mask_tokens,
    own_mask,
    tiny_bert,
    weights,
)
from torch import nn
from transformers import BatchEncoding
from transformers.modeling_outputs import MaskedLMOutput

from mltrain.all import (
    Callback,
    CancelBatchException,
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MaskedAccuracy,
    MaskTokensCallback,
    MLTrainError,
    MLTrainWarning,
    ModelLoss,
    SequenceDataLoaders,
    ShowGraphCallback,
    TokenValueLoss,
    ValueMAE,
    Vocab,
    accuracy,
    layer_groups,
    masked_learner,
    set_seed,
)

Pair = namedtuple("Pair", "ids label")
FORMS = {
    "tensor": lambda x: x,
    "tuple": lambda x: (x,),
    "list": lambda x: [x],
    "with label": lambda x: (x, x[:, 0]),
    "x and y": lambda x: (x, x),
    "named tuple": lambda x: Pair(x, x[:, 0]),
    "dict": lambda x: {"input_ids": x, "attention_mask": x > 0, "text": ["a"] * len(x)},
    "own key": lambda x: {"basket": x, "labels": x},
    "subclass": lambda x: {"input_ids": TensorBase(x)},
    "encoding": lambda x: BatchEncoding({"input_ids": x, "attention_mask": (x > 0).long()}),
}
both_learners = pytest.mark.parametrize("factory", [False, True])


def learner(factory, dls, model, loss_func, cbs=(), **masking):
    masking = masking or dict(vocab=VOCAB)
    if factory:
        return masked_learner(dls, model, **masking, cbs=list(cbs), seed=0, precision="fp32")
    return Learner(dls, model, loss_func, cbs=[MaskTokensCallback(**masking, seed=0), *cbs])


def fitted(factory, form, build, loss_func):
    set_seed(0)
    model = build()
    start, dls = weights(model), loaders(32, lambda rows: form(torch.stack(rows)), shuffle=False)
    learner(factory, dls, model, loss_func).fit(1)
    assert changed(model, start)
    return model


@pytest.mark.slow
@both_learners
@pytest.mark.parametrize("form", list(FORMS)[1:])
@pytest.mark.parametrize(("build", "loss"), [(Tiny, CrossEntropyLossFlat), (tiny_bert, ModelLoss)])
def test_every_batch_form_trains_like_a_bare_tensor(factory, form, build, loss):
    reference = weights(fitted(factory, FORMS["tensor"], build, loss()))
    assert not changed(fitted(factory, FORMS[form], build, loss()), reference)


@both_learners
@pytest.mark.parametrize("item", [lambda row: row, lambda row: {"input_ids": row}])
def test_fastai_loaders_train(factory, item):
    rows = [item(row) for row in counting_rows()]
    dls = DataLoaders(FastaiLoader(rows, bs=8, shuffle=True), FastaiLoader(rows, bs=8))
    learn = learner(factory, dls, Tiny(), CrossEntropyLossFlat())
    before = learn.validate()[0]
    learn.fit(3, 1e-2)
    assert learn.final_record[1] < 0.9 * before


class Wraps(Tiny):
    def __init__(self, wrap):
        super().__init__()
        self.wrap = wrap

    def forward(self, ids, *, labels=None):
        logits = super().forward(ids)
        return self.wrap(None if labels is None else F.cross_entropy(logits.mT, labels), logits)


@pytest.mark.slow
@both_learners
@pytest.mark.parametrize(
    ("wrap", "loss_func"),
    [
        (lambda loss, logits: loss, ModelLoss()),
        (lambda loss, logits: (loss, logits), ModelLoss()),
        (lambda loss, logits: {"loss": loss}, ModelLoss()),
        (lambda loss, logits: MaskedLMOutput(loss=loss, logits=logits), ModelLoss()),
        (lambda loss, logits: (logits,), CrossEntropyLossFlat()),
        (lambda loss, logits: {"logits": logits}, nn.CrossEntropyLoss()),
        (lambda loss, logits: MaskedLMOutput(logits=logits), TokenValueLoss()),
    ],
)
def test_every_output_form_trains_like_bare_logits(factory, wrap, loss_func):
    batch = counting_rows(8)
    plain, wrapped = Tiny(), Wraps(wrap)
    wrapped.load_state_dict(plain.state_dict())
    learners = [
        learner(factory, DataLoaders([batch] * 3, [batch]), model, loss)
        for model, loss in ((plain, CrossEntropyLossFlat()), (wrapped, loss_func))
    ]
    for learn in learners:
        learn.fit(1, 1e-2)
    assert learners[1].final_record[1] == pytest.approx(learners[0].final_record[1], abs=1e-4)
    assert learners[0].recorder.losses[0] > learners[0].final_record[1]


@both_learners
def test_same_weights_as_a_hand_written_loop(factory):
    model, spy = OwnLoss(), Spy()
    if factory:  # Its small eps would blow up the rounding error in gradients that are truly 0.
        model.double()
    twin = copy.deepcopy(model)
    learn = learner(factory, loaders(), model, ModelLoss(), [spy], mask_fn=own_mask)
    learn.fit(2, 1e-2, wd=0.1)

    groups = [
        dict(params=[p for p in twin.parameters() if p.ndim > 1], weight_decay=0.1),
        dict(params=[p for p in twin.parameters() if p.ndim == 1], weight_decay=0),
    ]
    if not factory:  # fastai spares only what is called `bias`, and so decays attention's
        decayed = {p for name, p in twin.named_parameters() if p.ndim > 1 or "in_proj" in name}
        groups[0]["params"] = list(decayed)
        groups[1]["params"] = [p for p in twin.parameters() if p not in decayed]
    opt = torch.optim.AdamW(groups, 1e-2, (0.9, 0.99), eps=1e-8 if factory else 1e-5)
    for (inputs, labels, amounts), _ in spy.seen:
        twin(input_data=inputs, labels=labels, amounts=amounts)[0].backward()
        if factory:
            nn.utils.clip_grad_norm_(twin.parameters(), 1.0)
        opt.step()
        opt.zero_grad()
    assert len(spy.seen) == 24
    torch.testing.assert_close(
        model.state_dict(), twin.state_dict(), atol=1e-6 if factory else 1e-4, rtol=0
    )


@pytest.mark.slow
@both_learners
def test_the_main_users_five_lines(factory):
    model = OwnLoss(dropout=0.1)
    keys = list(model.state_dict())
    if factory:
        learn = masked_learner(loaders(), model, mask_fn=own_mask)
    else:
        masker = MaskTokensCallback(mask_fn=own_mask)
        learn = Learner(loaders(), model, loss_func=ModelLoss(), splitter=layer_groups, cbs=masker)
    before = learn.validate()[0]
    learn.fit_one_cycle(*((30, learn.lr_find().valley) if factory else (12, 1e-2)))
    assert learn.final_record[1] < 0.75 * before
    learn.freeze()
    learn.fit_flat_cos(1)
    learn.unfreeze()
    learn.fine_tune(1)
    assert learn.model is model and list(model.state_dict()) == keys
    assert not model._forward_pre_hooks
    assert model(counting_rows(2).float())[0].shape == (2, 8, SIZE)


def test_mask_fn_gets_the_batch_as_the_loader_gave_it():
    seen = []

    def mask(batch):
        seen.append(type(batch))
        return own_mask(batch["input_ids"])

    dls = loaders(collate=lambda rows: FORMS["encoding"](torch.stack(rows)))
    learner(False, dls, OwnLoss(), ModelLoss(), mask_fn=mask).fit(1)
    assert set(seen) == {BatchEncoding}


@pytest.mark.parametrize("error", [CancelBatchException, KeyboardInterrupt])
def test_a_batch_that_never_reaches_the_model_leaves_it_working(error):
    def stop(_):
        raise error

    model = OwnLoss()
    learn = learner(False, loaders(), model, ModelLoss(), mask_fn=own_mask)
    with pytest.raises(KeyboardInterrupt) if error is KeyboardInterrupt else learn.no_logging():
        learn.fit(1, cbs=Callback(before_batch=stop))
    assert model(counting_rows(2).float())[0].shape == (2, 8, SIZE)
    assert not model._forward_pre_hooks


class WithAmounts(Tiny):
    def __init__(self):
        super().__init__()
        self.read, self.write = nn.Linear(1, 16), nn.Linear(16, 1)

    def forward(self, ids, money):
        hidden = self.hidden(ids) + self.read(money[..., None])
        return self.out(hidden), self.write(hidden)


@pytest.mark.parametrize("ours", [False, True])
def test_amounts_on_a_stock_learner_log_each_term_and_the_error_in_the_users_units(ours):
    rows, loss = counting_rows(), TokenValueLoss(value_weight=0.5)
    dls = loaders(collate=lambda rows: (torch.stack(rows), torch.stack(rows) * 100.0))
    if ours:
        dls = SequenceDataLoaders.from_tensors(rows, rows * 100.0, vocab=VOCAB, valid_pct=0.4)
    masker, model = MaskTokensCallback(VOCAB), WithAmounts()
    learn = Learner(dls, model, loss, metrics=[*loss.metrics, ValueMAE()], cbs=masker)
    learn.fit(1)
    record = dict(zip(learn.recorder.metric_names[1:], learn.final_record, strict=False))
    assert record["valid_loss"] == pytest.approx(record["token_loss"] + 0.5 * record["value_loss"])

    errors = []
    for batch in dls.valid:
        inputs, (labels, _) = masker.mask(batch, model)
        guess = model(**inputs)[1][labels != -100].detach()
        guess = dls.tokenizer.unscale(guess) if ours else guess
        errors.append((guess[:, 0] - 100 * labels[labels != -100]).abs())
    assert record["value_mae"] == pytest.approx(torch.cat(errors).mean().item(), rel=1e-4)


def test_metrics_are_over_targets_only():
    metrics = [MaskedAccuracy(), MaskedAccuracy(5), accuracy]
    learn = masked_learner(loaders(bs=7), Tiny(), VOCAB, metrics=metrics, precision="fp32")
    learn.fit(3, 1e-2)
    inputs, (labels,) = learn.mask_tokens.mask(counting_rows(40, seed=1), learn.model)
    order = learn.model(**inputs)[labels != -100].argsort(1, descending=True)
    hits = (order == labels[labels != -100][:, None]).float()
    expected = [hits[:, :k].sum(1).mean().item() for k in (1, 5, 1)]
    assert list(learn.final_record[2:]) == pytest.approx(expected) and expected[1] > 0


@pytest.mark.parametrize("count", ["mask", lambda inputs: inputs["mask"].sum()])
def test_model_loss_is_weighted_by_its_count(count):
    class Mean(nn.Linear):
        def forward(self, x, mask):
            return x[mask].mean() + 0 * self.bias.sum()

    batches = [torch.tensor([[1.0, 1, 1]]), torch.tensor([[4.0, 0, 0]])]
    masker = MaskTokensCallback(mask_fn=lambda x: dict(x=x, mask=x > 0))
    dls = DataLoaders(batches, batches)
    assert Learner(dls, Mean(1, 1), ModelLoss(count), cbs=masker).validate()[0] == 1.75
    assert Learner(dls, Mean(1, 1), ModelLoss(), cbs=masker).validate()[0] == 2.5  # By rows


@pytest.mark.parametrize("valid", [[], [[]]])
def test_training_without_a_validation_set(valid):
    learn = masked_learner(DataLoaders(loaders().train, *valid), Tiny(), VOCAB)
    learn.fit_one_cycle(2, learn.lr_find(num_it=20).valley)
    assert learn.final_record[1] is None and len(learn.plot_loss().lines) == 1


@pytest.mark.slow
@pytest.mark.parametrize("amounts", [None, "tuple", "dict"])
def test_built_in_encoder_on_the_users_own_loaders(amounts):
    def collate(rows):
        ids = torch.stack(rows)
        return {"tuple": (ids, ids / 10), "dict": dict(tokens=ids, paid=ids / 10)}.get(amounts, ids)

    learn = masked_learner(loaders(collate=collate), vocab=VOCAB, seed=0)
    learn.fit_one_cycle(25)
    guesses = learn.fill_mask([9, 10, None, 12, 13], [0.9, 1, None, 1.2, 1.3] if amounts else None)
    assert guesses["token"][0] == 11
    if amounts:
        assert guesses["value"][0] == pytest.approx(1.1, abs=0.4)
        inputs, _ = learn.mask_tokens.mask(learn.mask_tokens.first_batch(), learn.model)
        shown = inputs["value_mask"]
        assert torch.equal(inputs["values"][shown], inputs["input_ids"][shown] / 10)


def misspelt(batch):
    return dict(input_ids=batch, labels=batch, atention_mask=batch > 0)


@both_learners
@pytest.mark.parametrize(
    ("model", "masking", "message"),
    [
        (OwnLoss, dict(mask_fn=lambda b: own_mask(b) | {"amount": b}), "Did you mean 'amounts'"),
        (tiny_bert, dict(mask_fn=misspelt), "Did you mean 'attention_mask'"),
        (OwnLoss, dict(mask_fn=lambda b: {"labels": b}), "needs 'input_data'"),
        (OwnLoss, dict(mask_fn=lambda b: mask_tokens(b.float())), "Return a dict"),
        (OwnLoss, dict(mask_fn=lambda b: None), "returned NoneType"),
        (tiny_bert, dict(vocab=Vocab(20, 0, 1)), "outside the vocabulary of 20"),
        (tiny_bert, dict(vocab=Vocab(31, 0, 1), split=(1, 0, 0)), "predicts 30 tokens"),
    ],
)
def test_wrong_set_ups_stop_before_the_first_step(factory, model, masking, message):
    model = model()
    before = weights(model)
    with pytest.raises(MLTrainError, match=message):
        learner(factory, loaders(), model, ModelLoss(), **masking).fit(1)
    assert not changed(model, before)


@both_learners
def test_an_empty_training_set_is_refused(factory):
    with pytest.raises(MLTrainError, match="training set is empty"):
        learner(factory, loaders(500, drop_last=True), Tiny(), CrossEntropyLossFlat()).fit(1)


def test_a_mask_id_outside_the_models_table_is_explained():
    with pytest.raises(MLTrainError, match=r"(?s)Tiny.forward\(\) failed.*mask id"):
        masked_learner(loaders(), Tiny(), Vocab(31, pad_id=0, mask_id=30))


def test_the_longest_window_is_tried_before_training():
    dls = SequenceDataLoaders.from_tensors([[3] * 5] * 200 + [[4] * 40], vocab=VOCAB, bs=4)
    with pytest.raises(MLTrainError, match=r"(?s)40 tokens.*max_len=32"):
        masked_learner(dls, tiny_bert())


@both_learners
@pytest.mark.parametrize(
    "wrap",
    [
        lambda loss, logits: logits.transpose(0, 1),
        lambda loss, logits: (logits.repeat(1, 1, 2), logits),
    ],
)
def test_logits_in_an_unusual_place_are_found(factory, wrap):
    usual, unusual = Wraps(lambda loss, logits: logits), Wraps(wrap)
    unusual.load_state_dict(usual.state_dict())
    learners = [learner(factory, loaders(), m, CrossEntropyLossFlat()) for m in (usual, unusual)]
    assert learners[1].validate()[0] == pytest.approx(learners[0].validate()[0], abs=1e-5)


class Optional(Tiny):
    def forward(self, ids, extra=None, pad_mask=None, amounts=None, labels=None):
        logits = super().forward(ids)
        return logits if labels is None else (F.cross_entropy(logits.mT, labels), logits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (lambda x: (x, x * 2), "'extra' stays visible.*hide='extra'"),
        (lambda x: dict(input_ids=x, amounts=x / 2, extra=x), r"hide=\['amounts', 'extra'\]"),
        (lambda x: dict(input_ids=x, shelf=x), "no parameter for 'shelf'"),
        (lambda x: x, "nothing for 'pad_mask'"),
        (lambda x: dict(input_ids=x, amounts=x / 2), "'value_labels'"),
        (lambda x: dict(input_ids=x, attention_mask=x == 0), "no targets"),
    ],
)
def test_doubtful_set_ups_get_one_warning(batch, message):
    learn = masked_learner(loaders(collate=lambda r: batch(torch.stack(r))), Optional(), VOCAB)
    with pytest.warns(MLTrainWarning, match=message) as caught:
        learn.fit(2)
    assert len(caught) == 1


def test_torchs_padding_mask_is_supplied():
    class Masked(Tiny):
        def forward(self, ids, src_key_padding_mask):
            assert torch.equal(src_key_padding_mask, ids == 0)
            return super().forward(ids)

    learn = masked_learner(loaders(), Masked(), VOCAB, cbs=ShowGraphCallback())
    learn.fit(1)
    assert learn.final_record[1] < learn.recorder.losses[0]
