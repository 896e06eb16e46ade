"""Each fault is planted alone, and must be the only thing found."""

import re
from functools import partial

import datasets
import pytest
import torch
import torch.nn.functional as F
import transformers
from fastai.callback.fp16 import MixedPrecision
from helpers import (
    SIZE,
    VOCAB,
    OwnLoss,
    Spy,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    weights,
)
from hub import review_loaders, reviews, saved, tiny, word_pieces
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from mltrain.all import (
    Callback,
    CrossEntropyLossFlat,
    DataCollatorWithPadding,
    DataLoaders,
    GradientClip,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    ModelLoss,
    OptimWrapper,
    Trainer,
    TrainingArguments,
    Vocab,
    check,
    classifier_learner,
    masked_learner,
    set_seed,
    to_long,
)

TRAIN, VALID = (
    torch.randint(5, SIZE, (n, 8), generator=torch.Generator().manual_seed(n)) for n in (32, 16)
)
TRAIN[1::2, 5:] = 0


def stock(model=None, loss_func=None, vocab=VOCAB, cbs=(), valid=VALID, **options):
    dls = DataLoaders(DataLoader(TRAIN, 16), DataLoader(valid, 16))
    cbs = [MaskTokensCallback(vocab, p=0.3), *cbs]
    return Learner(dls, model or Tiny(), loss_func or CrossEntropyLossFlat(), cbs=cbs, **options)


def variant(hidden=None, forward=None):
    """A `Tiny` with other methods."""
    methods = {"hidden": hidden or Tiny.hidden, "forward": forward or Tiny.forward}
    return type("Variant", (Tiny,), methods)()


class ByKeyword(nn.Module):
    """How people put a Hugging Face model into a stock `Learner`."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, batch):
        return self.model(**batch)


def wrapped(model, loss_func=None, y=None, **batch):
    batch = dict(input_ids=TRAIN, attention_mask=TRAIN != 0) | batch
    batch = {name: x for name, x in batch.items() if x is not None}
    if y is None:
        y = batch.setdefault("labels", TRAIN[:, 0] % 2)
    return Learner(DataLoaders([(batch, y)], []), ByKeyword(model), loss_func or ModelLoss())


def classifier(architecture="Bert", **changes):
    return tiny(architecture, "ForSequenceClassification", **changes)


def no_mask(self, ids):
    return self.norm(self.encoder(self.tokens(ids) + self.positions[: ids.shape[1]]))


def no_positions(self, ids):
    x = self.tokens(ids) + 0 * self.positions.sum()
    return self.norm(self.encoder(x, src_key_padding_mask=ids == 0))


def length_first():
    learn = stock(variant(no_mask))
    for layer in learn.model.encoder.layers:
        layer.self_attn.batch_first = False
    return learn


def with_spare_layer():
    (model := Tiny()).spare = nn.Linear(3, 2)
    return stock(model)


def unmasked():
    return Learner(DataLoaders([(TRAIN, TRAIN)], []), Tiny(), CrossEntropyLossFlat())


def pooled_with_padding():
    model = variant(forward=lambda self, ids: self.out(self.hidden(ids).mean(1)))
    return Learner(DataLoaders([(TRAIN, TRAIN[:, 0])], []), model, CrossEntropyLossFlat())


def reads_labels(self, ids, labels):
    logits = self.out(self.hidden(ids) + self.tokens(labels.clamp(min=0)))
    return F.cross_entropy(logits.mT, labels), logits


def over_all_tokens(logits, y):
    return F.cross_entropy(logits.mT, y, reduction="none").mean() / 2


def resized(stepped):
    learn = stock(tiny(), ModelLoss(), opt_func=partial(OptimWrapper, opt=torch.optim.AdamW))
    learn.fit(1) if stepped else learn.create_opt()
    if stepped:
        learn.model.resize_token_embeddings(SIZE + 4, mean_resizing=False)
    else:
        learn.model.bert.embeddings.position_embeddings = nn.Embedding(40, 24)
    return learn


def with_decay_rate():
    groups = [{"params": list((model := Tiny()).parameters()), "weight_decay_rate": 0.01}]
    return stock(model, opt_func=OptimWrapper(opt=torch.optim.AdamW(groups)))


def with_fastai_key():
    (learn := stock()).create_opt()
    learn.opt.set_hypers(weight_decay=0.1)
    return learn


class ClipEarly(Callback):
    def after_backward(self):
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)


def edited(**changes):
    (model := classifier()).config.update(changes)
    return wrapped(model)


def loaded_with_another_size():
    folder = saved(model=classifier())
    kind = transformers.BertForSequenceClassification
    return wrapped(kind.from_pretrained(folder, vocab_size=40, ignore_mismatched_sizes=True))


def with_longer_table():
    model = classifier()
    model.bert.embeddings.position_embeddings = nn.Embedding(80, 24)
    model.config.max_position_embeddings = 80
    return wrapped(model)


def led(**batch):
    """User 5's way to an encoder-decoder."""
    folder = saved("long", to_long(tiny("Roberta"), 64, 8))
    sizes = dict(encoder_attention_heads=2, decoder_attention_heads=2, decoder_layers=1)
    sizes |= dict(
        classifier_dropout=0.0,
        encoder_ffn_dim=32,
        decoder_ffn_dim=32,
        max_decoder_position_embeddings=6,
    )
    model = transformers.LEDForConditionalGeneration.from_pretrained(folder, **sizes)
    return wrapped(model, **dict(labels=VALID.repeat(2, 1)[:, :5].contiguous()) | batch)


def unshifted():
    config = transformers.T5Config(
        vocab_size=SIZE, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2
    )
    target = VALID.repeat(2, 1)[:, :5].contiguous()
    return wrapped(
        transformers.T5ForConditionalGeneration(config), labels=target, decoder_input_ids=target
    )


def labelled(forward, y=None, loss_func=F.cross_entropy, **layers):
    y = TRAIN[:, 0] % 2 if y is None else y
    vars(model := variant(forward=forward)).update(layers)
    return Learner(DataLoaders(DataLoader(TensorDataset(TRAIN, y), 8), []), model, loss_func)


def first_token(self, ids):
    return self.out(self.hidden(ids)[:, 0])


def in_place(self, ids):
    return first_token(self, ids).sigmoid().mul_(2)


def binary(out, y):
    return F.binary_cross_entropy_with_logits(out[:, 0], y)


FAULTS = {
    "in place": (lambda: labelled(in_place), "fails", "inplace.*x = x"),
    "plain list": (
        lambda: labelled(lambda m, x: m.more[0](first_token(m, x)), more=[nn.Linear(SIZE, 2)]),
        "not optimized",
        "62 weights.*ModuleList",
    ),
    "softmax": (lambda: labelled(lambda m, x: first_token(m, x).softmax(1)), "chance", "softmax"),
    "sign": (
        lambda: labelled(first_token, loss_func=lambda *a: -F.cross_entropy(*a)),
        "chance",
        "sign",
    ),
    "1 and 2": (
        lambda: labelled(first_token, TRAIN[:, 0] % 2 + 1.0, binary),
        "label",
        "label 2 .*0 to 1",
    ),
    "a missing label": (
        lambda: labelled(
            first_token, torch.rand(32).index_fill(0, torch.tensor(30), torch.nan), binary
        ),
        "not finite",
        "1 labels",
    ),
    "no causal mask": (
        lambda: Learner(
            DataLoaders([(VALID[:, :-1], VALID[:, 1:])], []), Tiny(), CrossEntropyLossFlat()
        ),
        "visible targets",
        "causal",
    ),
    "torch's optimizer": (
        lambda: stock(opt_func=torch.optim.AdamW),
        "fails",
        "OptimWrapper",
    ),
    "id": (lambda: wrapped(classifier(size=20)), "token", "id 29 .*20 rows.*resize"),
    "type": (
        lambda: wrapped(classifier(type_vocab_size=1), token_type_ids=TRAIN % 2),
        "token type",
        "type 1 .* 1 rows",
    ),
    "label": (
        lambda: wrapped(classifier(), labels=TRAIN[:, 0] % 3),
        "label",
        "label 2 .* 2 outputs",
    ),
    "length": (
        lambda: wrapped(classifier("Roberta", max_position_embeddings=8)),
        "length",
        "8 tokens.*at most 7.*to_long",
    ),
    "own length": (
        lambda: Learner(
            DataLoaders([(TRAIN.repeat(1, 2),) * 2], []), Tiny(), CrossEntropyLossFlat()
        ),
        "fails",
        r"\(32, 16\).*\(8\).*max_len",
    ),
    "tokenizer size": (
        lambda: stock(tiny(), ModelLoss(), Vocab(SIZE + 2, 0, 1, [SIZE, SIZE + 1])),
        "vocabulary size",
        "32 tokens.* 30.*resize",
    ),
    "pad id": (lambda: stock(tiny(pad_token_id=4), ModelLoss()), "pad id", "id 0.* with 4"),
    "size edited by hand": (lambda: edited(vocab_size=50), "vocabulary size", "is 50.* 30 rows"),
    "size edited on loading": (loaded_with_another_size, "not loaded", "word_embeddings"),
    "buffers not grown": (with_longer_table, "length", "80 position.*buffer.* 40.*to_long"),
    "encoder in LED": (led, "not loaded", "LED.*to_seq2seq"),
    "resize after a step": (lambda: resized(True), "stale optimizer", r"\(30, 24\).*\(34, 24\)"),
    "replaced table": (
        lambda: resized(False),
        "stale optimizer",
        "position_embeddings.*create_opt",
    ),
    "nan": (
        lambda: stock(loss_func=lambda out, y: (out - out.max()).log().mean()),
        "not finite",
        "nan",
    ),
    "mean of the hidden states": (
        lambda: wrapped(tiny(head="Model"), lambda out, y: out[0].mean(), TRAIN[:, 0]),
        "ignores targets",
        "mean of the hidden states",
    ),
    "large logits": (
        lambda: stock(variant(forward=lambda self, ids: 30 * self.out(self.hidden(ids)))),
        "chance",
        "among 30 gives 3.4.*smaller weights",
    ),
    "summed": (
        lambda: stock(loss_func=CrossEntropyLossFlat(reduction="sum")),
        "chance",
        "not a sum",
    ),
    "diluted": (lambda: stock(loss_func=over_all_tokens), "chance", "number of targets"),
    "no mask": (lambda: stock(variant(no_mask)), "padding", "5 tokens.*padded to 8"),
    "no mask for BERT": (
        lambda: wrapped(classifier(), attention_mask=None),
        "padding",
        "attention_mask",
    ),
    "padding in the mean": (pooled_with_padding, "padding", "any mean"),
    "no positions": (lambda: stock(variant(no_positions)), "order", "position embedding"),
    "always dropout": (
        lambda: stock(variant(lambda self, ids: F.dropout(Tiny.hidden(self, ids)))),
        "random",
        "self.training",
    ),
    "no masking": (unmasked, "visible targets", "100% .*'ids'"),
    "unshifted": (unshifted, "visible targets", "Shift"),
    "labels as input": (
        lambda: stock(variant(forward=reads_labels), ModelLoss()),
        "visible targets",
        "change with the labels",
    ),
    "unused layer": (with_spare_layer, "no gradient", r"'spare.weight' and 1 more \(8 weights"),
    "detached": (
        lambda: stock(loss_func=lambda out, y: F.cross_entropy(out.detach().mT, y)),
        "no gradient",
        "detach",
    ),
    "not in a group": (
        lambda: stock(splitter=lambda model: [list(model.encoder.parameters())]),
        "not optimized",
        "'positions' and 5 more",
    ),
    "swallowed": (
        lambda: wrapped(classifier(), tokens_type_ids=TRAIN % 2),
        "keyword",
        "'tokens_type_ids'.*Did you mean 'token_type_ids'",
    ),
    "weight_decay_rate": (
        with_decay_rate,
        "optimizer key",
        "'weight_decay_rate'.*0.01.*'weight_decay'",
    ),
    "fastai's key": (with_fastai_key, "optimizer key", "'weight_decay'.*'wd'"),
    "clipping first": (
        lambda: stock(cbs=[MixedPrecision(), ClipEarly()]),
        "clipping",
        "ClipEarly.after_b",
    ),
    "clipping first, in ours": (
        lambda: masked_learner(stock().dls, Tiny(), VOCAB, precision="fp16", cbs=ClipEarly()),
        "clipping",
        "65,536",
    ),
    "overlap": (lambda: stock(valid=torch.cat([VALID, TRAIN[:3]])), "overlap", "3 of the 19"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_named_with_its_value_and_fix(name):
    make, kind, pattern = FAULTS[name]
    findings = check(make()).findings
    assert {finding.kind for finding in findings} == {kind}, findings
    assert re.search(pattern, findings[0].message, re.S)


def test_batch_first_and_a_target_past_the_decoders_positions():
    assert (
        "batch_first=True"
        in {f.kind: f.message for f in check(length_first()).findings}["other rows"]
    )
    message = check(led(labels=TRAIN.clamp(min=1))).findings[0].message
    assert "target has 8 tokens" in message and "at most 6" in message


def test_a_pad_token_that_was_assigned_is_found_through_the_tokenizer():
    (tokenizer := word_pieces()).pad_token_id = 1
    assert [f.kind for f in check(wrapped(classifier()), tokenizer=tokenizer).findings] == [
        "pad id"
    ]


def trainer(rows, model=None, **options):
    args = TrainingArguments("out", per_device_train_batch_size=4, num_train_epochs=1)
    options.setdefault("data_collator", DataCollatorWithPadding(word_pieces()))
    return Trainer(model or classifier(), args, train_dataset=rows, **options)


def encoded(n=40):
    return [dict(word_pieces()(t), label=int("good" in t)) for t in reviews(n)["text"]]


def unique_reviews(**options):
    return review_loaders(reviews(200).drop_duplicates("text"), **options)


HEALTHY = {
    "stock": lambda _: stock(cbs=[MixedPrecision(), GradientClip()]),
    "own loss": lambda _: masked_learner(stock().dls, OwnLoss(), mask_fn=own_mask),
    "two inputs": lambda _: Learner(
        DataLoaders(
            [
                (
                    TRAIN,
                    TRAIN.roll(1, 0) * (TRAIN[:, :1] > 9) + TRAIN * (TRAIN[:, :1] <= 9),
                    TRAIN[:, 0],
                )
            ],
            [],
        ),
        variant(forward=lambda m, a, b: first_token(m, a) * first_token(m, b)),
        F.cross_entropy,
    ),
    "wrapped": lambda _: wrapped(classifier()),
    "events": lambda events: masked_learner(shopper_loaders(events), checkpointing=True),
    "new classifier": lambda _: classifier_learner(unique_reviews(tokenizer="words")),
    "added tokens": lambda _: classifier_learner(unique_reviews(added_tokens=["<a>"]), saved()),
    "gem and LoRA": lambda _: classifier_learner(unique_reviews(), saved(), "gem", lora=2),
    "trainer": lambda _: trainer(encoded()).learn,
}


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_set_up_has_no_findings_and_most_checks_ran(name, shoppers):
    report = check(HEALTHY[name](shoppers))
    assert report.findings == [] and "looks right" in repr(report)
    ran = {name for name, answer in report.rows.items() if answer == "yes"}
    assert len(ran) >= 10 and {"rows are independent", "order matters"} < ran


@pytest.mark.parametrize(
    "make", [stock, lambda **o: masked_learner(loaders(), Tiny(dropout=0.1), VOCAB, **o)]
)
def test_a_check_changes_nothing(make):
    results = []
    for checked in (False, True):
        set_seed(0)
        learn = make(cbs=[spy := Spy()])
        learn.fit(1)
        nn.init.zeros_(learn.model.out.weight)
        if checked:
            check(learn)
        learn.fit(1)
        results.append((weights(learn.model), len(spy.seen)))
    assert not changed(learn.model, results[0][0]) and results[0][1] == results[1][1]
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in learn.model.modules())


def test_a_class_of_the_users_is_read_batch_by_batch():
    class Rows(Dataset):
        def __len__(self):
            return 64

        def __getitem__(self, i):
            return TRAIN[i % 32] + 30 * (i == 60), TRAIN[i % 32, 0] % 2

    model = variant(forward=lambda self, ids: self.out(self.hidden(ids)[:, 0]))
    dls = DataLoaders(DataLoader(Rows(), 8), DataLoader(Rows(), 4))
    assert [f.kind for f in check(Learner(dls, model, CrossEntropyLossFlat())).findings] == [
        "token",
        "overlap",
    ]


@pytest.mark.parametrize("form", [list, datasets.Dataset.from_list])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (dict(input_ids=[2, 77, 3], attention_mask=[1] * 3, token_type_ids=[0] * 3), "id 77"),
        (dict(input_ids=[2, 7, 3], attention_mask=[1] * 3, token_type_ids=[0, 2, 0]), "type 2"),
        (dict(input_ids=[7] * 41, attention_mask=[1] * 41, token_type_ids=[0] * 41), "at most 40"),
        (dict(label=2), "label 2"),
        (dict(label=-1), "label -1"),
    ],
)
def test_one_bad_row_anywhere_stops_a_fit_before_its_first_step(form, change, message):
    rows = encoded()
    rows[37] |= change
    run = trainer(form(rows))
    before = weights(run.model)
    with pytest.raises(MLTrainError, match=message):
        run.train()
    assert not changed(run.model, before)


def test_a_bad_validation_row_stops_it_too_in_tensors_and_in_mltrains_loaders():
    valid = counting_rows(500)
    valid[444, 0] = SIZE
    learn = masked_learner(
        DataLoaders(loaders().train, DataLoader(TensorDataset(valid), 8)), Tiny(), VOCAB
    )
    with pytest.raises(MLTrainError, match="id 30"):
        learn.fit(1)
    learn = classifier_learner(review_loaders(), tiny())
    learn.dls.valid_ds.labels[-1] = 5
    with pytest.raises(MLTrainError, match="label 5"):
        learn.fine_tune(1)
    assert learn.history.empty


def test_rows_that_the_collator_mends_are_not_refused_and_healthy_ones_cost_no_forward_pass():
    def cut(rows):
        padder = DataCollatorWithPadding(word_pieces())
        return {name: x[:, :40] if x.ndim > 1 else x for name, x in padder(rows).items()}

    for length, extra in [(50, 1), (40, 0)]:
        rows, model, calls = encoded(8), classifier(), []
        rows[5] = dict(word_pieces()("so " * (length - 2)), label=0)
        run = trainer(rows, model, data_collator=cut)
        run.learn.create_opt()
        model.register_forward_hook(lambda *_, calls=calls: calls.append(1))
        run.learn.fit(1)
        assert len(calls) == 2 + extra
