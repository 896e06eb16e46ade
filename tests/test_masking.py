import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import VOCAB, OwnLoss, Spy, Tiny, counting_rows, loaders, own_mask
from tokenizers import Tokenizer, models, pre_tokenizers, processors, trainers
from torch import nn
from torch.utils.data import DataLoader
from transformers import PreTrainedTokenizerFast

from mltrain.all import (
    Callback,
    CrossEntropyLossFlat,
    LastToken,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    ModelLoss,
    RandomTokens,
    SequenceDataLoaders,
    Spans,
    TokenValueLoss,
    Vocab,
    WholeWords,
    masked_learner,
    set_seed,
)
from mltrain.core.calling import Forward
from mltrain.masking.mask import Recipe, doubts, hide_events, mask_batch, target_doubts


class TakesAll(nn.Linear):
    def __init__(self):
        super().__init__(1, 1)

    def forward(self, input_ids, **others):
        raise AssertionError("only the masking is under test")


def mask(batch, vocab, training=True, **options):
    inputs, yb = MaskTokensCallback(vocab, **options).mask(batch, TakesAll(), training=training)
    return inputs, *yb


def stock(model=None, dls=None, cbs=(), **options):
    cbs = [MaskTokensCallback(VOCAB, **options), *cbs]
    return Learner(dls or loaders(), model or Tiny(), loss_func=CrossEntropyLossFlat(), cbs=cbs)


both_streams = pytest.mark.parametrize("training", [True, False])
random_strategies = pytest.mark.parametrize("strategy", [RandomTokens(), Spans()])


@random_strategies
def test_only_ordinary_tokens_are_targets(strategy):
    _, labels = mask(
        torch.tensor([[1, 5, 6, 2, 0, 0]]), Vocab(9, 0, 3, [1, 2]), p=1, strategy=strategy
    )
    assert labels.tolist() == [[-100, 5, 6, -100, -100, -100]]


@random_strategies
def test_every_row_with_a_token_has_a_target(strategy):
    ids = torch.eye(8, dtype=torch.long) * 5
    assert torch.equal(mask(ids, VOCAB, p=0.01, strategy=strategy)[1] == 5, ids == 5)


@pytest.mark.parametrize("rows", [[[5, 6], [0, 0]], [[0, 0], [0, 0]]])
def test_rows_without_tokens_give_no_targets_and_no_nan(rows):
    model, spy = nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 30)), Spy()
    dls = loaders()
    dls.loaders = [[torch.tensor(rows)], [torch.tensor(rows), counting_rows(2)]]
    learn = stock(model, dls, [spy])
    learn.fit(1)
    assert (spy.seen[0][1][0][1] == -100).all()
    assert np.isfinite(list(learn.final_record)).all()
    assert all(param.isfinite().all() for param in model.parameters())


def test_special_ids_anywhere_are_never_replacements():
    vocab = Vocab(10, pad_id=9, mask_id=4, special_ids=[0, 5])
    inputs, _ = mask(torch.full((100, 100), 2), vocab, p=1, split=(0, 1, 0))
    assert inputs["input_ids"].unique().tolist() == [1, 2, 3, 6, 7, 8]


@pytest.mark.slow
@both_streams
@pytest.mark.parametrize("split", [(0.8, 0.1, 0.1), (0.5, 0.2, 0.3)])
def test_rates_on_a_million_tokens(training, split):
    ids = torch.randint(2, 30_000, (8000, 125))
    inputs, labels = mask(ids, Vocab(30_000, 0, 1), training, split=split)
    target, seen = labels != -100, inputs["input_ids"]
    assert target.float().mean() == pytest.approx(0.15, abs=0.003)
    masked, kept = ((seen[target] == x).float().mean().item() for x in (1, ids[target]))
    assert (masked, 1 - masked - kept, kept) == pytest.approx(split, abs=0.005)
    assert torch.equal(seen[~target], ids[~target]) and torch.equal(labels[target], ids[target])


@pytest.mark.slow
@both_streams
@random_strategies
def test_short_rows_keep_the_mean_rate_at_every_position(training, strategy):
    _, labels = mask(torch.randint(2, 30, (50_000, 10)), VOCAB, training, strategy=strategy)
    assert (labels != -100).float().mean(0).tolist() == pytest.approx([0.15] * 10, abs=0.006)


def test_spans_are_runs():
    target = mask(torch.randint(2, 30, (500, 100)), VOCAB, p=0.2, strategy=Spans(5))[1] != -100
    n_runs = (target & ~target.roll(1, 1)).sum()
    assert 5 <= target.sum() / n_runs < 7


def test_last_token_skips_padding_and_specials():
    ids = torch.tensor([[2, 5, 6, 3, 0], [0, 2, 7, 8, 3]])
    _, labels = mask(ids, Vocab(9, 0, 1, [2, 3]), strategy=LastToken)
    assert labels[labels != -100].tolist() == [6, 8]


def test_a_callable_strategy_may_ask_for_more():
    ids = torch.tensor([[5, 6, 7, 0]])
    assert mask(ids, VOCAB, strategy=lambda x: x != 6)[1].tolist() == [[5, -100, 7, -100]]
    assert mask(ids, VOCAB, p=1, strategy=lambda x, rand, p: rand() < p)[1][0, :3].min() == 5
    with pytest.raises(MLTrainError, match="Did you mean 'rand'"):
        mask(ids, VOCAB, strategy=lambda x, rnd: x > 0)
    with pytest.raises(MLTrainError, match="true/false tensor"):
        mask(ids, VOCAB, strategy=lambda x: x)


TEXTS = ["unbelievable tokenizers split uncommon words", "splitting words is believable"] * 20


def train_tokenizer(kind):
    model, splitter, trainer, size = {
        "wordpiece": (models.WordPiece, pre_tokenizers.Whitespace, trainers.WordPieceTrainer, 50),
        "byte-level": (models.BPE, pre_tokenizers.ByteLevel, trainers.BpeTrainer, 45),
        "sentencepiece": (models.Unigram, pre_tokenizers.Metaspace, trainers.UnigramTrainer, 30),
    }[kind]
    inner, specials = Tokenizer(model()), ["<pad>", "<mask>", "<s>"]
    inner.pre_tokenizer = splitter(add_prefix_space=False) if kind == "byte-level" else splitter()
    inner.train_from_iterator(TEXTS, trainer(vocab_size=size, special_tokens=specials))
    inner.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 2)])
    return PreTrainedTokenizerFast(tokenizer_object=inner, pad_token="<pad>", mask_token="<mask>")


@pytest.mark.parametrize("give_word_ids", [False, True])
@pytest.mark.parametrize("kind", ["wordpiece", "byte-level", "sentencepiece"])
def test_words_are_hidden_whole(kind, give_word_ids):
    tokenizer = train_tokenizer(kind)
    batch = tokenizer(TEXTS, padding=True, return_tensors="pt")
    words = torch.tensor([[-1 if w is None else w for w in batch.word_ids(i)] for i in range(40)])
    batch.update({"other": torch.arange(40)} | ({"word_ids": words} if give_word_ids else {}))
    vocab = Vocab(len(tokenizer), 0, 1, [2]) if give_word_ids else tokenizer
    inputs, labels = mask(batch, vocab, p=0.4, strategy=WholeWords())
    assert words[0].unique(return_counts=True)[1].max() > 2, "words must have several pieces"
    for row, target in zip(words, labels != -100, strict=True):
        assert torch.equal(target, torch.isin(row, row[target]))
        assert 1 <= len(row[target].unique()) <= 2 and row[target].min() >= 0
    assert all(torch.equal(inputs[key], batch[key]) for key in ("other", "attention_mask"))


@random_strategies
def test_validation_masks_ignore_batching_padding_order_and_seed(strategy):
    ids = counting_rows(40)
    whole, labels = mask(ids, VOCAB, False, strategy=strategy, seed=1, p=0.4)
    for i, row in enumerate(ids):
        n = int((row > 0).sum())
        alone, own = mask(F.pad(row[None, :n], (2, 0)), VOCAB, False, strategy=strategy, p=0.4)
        assert torch.equal(own[0, 2:], labels[i, :n])
        assert torch.equal(alone["input_ids"][0, 2:], whole["input_ids"][i, :n])


@pytest.mark.slow
@pytest.mark.parametrize("factory", [False, True])
def test_validation_loss_is_the_same_twice_and_at_any_batch_size(factory):
    learn = masked_learner(loaders(), Tiny(), VOCAB, precision="fp32") if factory else stock()
    rows = counting_rows(40, seed=1)
    losses = [learn.validate(dl=DataLoader(rows, bs))[0] for bs in (32, 32, 4, 1)]
    assert losses[0] == losses[1]
    inputs, (labels,) = learn.mask_tokens.mask(rows, learn.model)
    by_hand = F.cross_entropy(learn.model.eval()(inputs["ids"]).mT, labels).item()
    assert losses == pytest.approx([by_hand] * 4, abs=1e-5)


def test_validation_is_fixed_for_a_mask_fn_too():
    masker = MaskTokensCallback(mask_fn=own_mask)
    learn = Learner(loaders(), OwnLoss(), loss_func=ModelLoss(), cbs=masker)
    assert learn.validate() == learn.validate()


class DrawsNumbers(Callback):
    order = -20

    def before_batch(self):
        torch.rand(3), random.random(), np.random.rand()


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        dict(vocab=VOCAB),
        dict(vocab=VOCAB, strategy=lambda ids: torch.rand(ids.shape) < 0.5),
        dict(mask_fn=lambda batch: (batch, own_mask(batch)["labels"])),
    ],
)
def test_training_masks_have_their_own_stream(options):
    def labels(*cbs, seed=3):
        spy, masker = Spy(), MaskTokensCallback(**options, seed=seed)
        dls = loaders(shuffle=False)
        Learner(dls, Tiny(), loss_func=CrossEntropyLossFlat(), cbs=[masker, spy, *cbs]).fit(2)
        return torch.cat([yb[0] for _, yb in spy.seen])

    plain = labels()
    assert torch.equal(plain, labels(DrawsNumbers()))
    assert not torch.equal(plain, labels(seed=4))
    assert not torch.equal(*plain.chunk(2)), "each epoch has new masks"


def test_masking_leaves_the_global_random_numbers_alone():
    expected = torch.rand(1), random.random(), np.random.rand()
    model, batch = OwnLoss(), counting_rows()
    set_seed(0)
    MaskTokensCallback(mask_fn=own_mask).mask(batch, model, training=True)
    MaskTokensCallback(VOCAB).mask(batch, model, training=True)
    assert (torch.rand(1), random.random(), np.random.rand()) == expected


@pytest.mark.slow
def test_amounts_do_not_leak_their_token():
    ids = torch.randint(2, 12, (1500, 12))
    dls = SequenceDataLoaders.from_tensors(ids, 10.0 * ids, vocab=Vocab(12, 0, 1), valid_pct=0.3)
    options = dict(split=(1, 0, 0), seed=0, config={"width": 32, "n_layers": 1}, precision="fp32")
    learn = masked_learner(dls, **options)
    learn.fit_one_cycle(4)
    probs, labels = learn.get_preds()
    assert (probs.argmax(1) == labels).float().mean() == pytest.approx(0.1, abs=0.03)

    leaky = masked_learner(dls, **options, hide=[])  # The test can see a leak.
    leaky.fit_one_cycle(4)
    probs, labels = leaky.get_preds()
    assert (probs.argmax(1) == labels).float().mean() > 0.4


def test_everything_that_travels_with_a_token_is_hidden_whatever_its_fate():
    ids = torch.randint(2, 30, (50, 20))
    batch = dict(input_ids=ids, price=ids * 1.0, sensors=torch.rand(50, 20, 3) + 1, age=ids * 2.0)
    batch |= dict(cats=ids[..., None] + 3, shelf=ids + 0)
    inputs, labels, values, cats = mask(batch, VOCAB, p=0.5, hide=["price", "sensors", "shelf"])
    target = labels != -100
    for key, blank in dict(price=0, sensors=0, shelf=0, cats=1).items():
        assert (inputs[key][target] == blank).all()
        assert torch.equal(inputs[key][~target], batch[key][~target])
    assert torch.equal(inputs["age"], batch["age"])
    assert torch.equal(values[target], torch.cat([ids[..., None], batch["sensors"]], 2)[target])
    assert torch.equal(cats[target], batch["cats"][target]) and (cats[~target] == -100).all()


def test_a_missing_amount_is_no_target_but_its_token_is():
    batch = dict(input_ids=torch.tensor([[5, 6, 7]]), values=torch.tensor([[2, torch.nan, 4]]))
    inputs, labels, values = mask(batch, VOCAB, strategy=lambda ids: ids < 7)
    assert labels.tolist() == [[5, 6, -100]] and inputs["values"].tolist() == [[0, 0, 4]]
    guess = torch.zeros(1, 3, requires_grad=True)
    loss = TokenValueLoss()((torch.zeros(1, 3, 30), guess), labels, values)
    loss.backward()
    assert loss.item() == pytest.approx(np.log(30) + 2) and guess.grad.tolist() == [[-1, 0, 0]]


@pytest.mark.parametrize("options", [dict(vocab=VOCAB), dict(mask_fn=own_mask)])
def test_the_loaders_tensors_are_not_changed(options):
    batch = counting_rows().float()
    MaskTokensCallback(**options).mask(batch, OwnLoss(), training=True)
    assert torch.equal(batch, counting_rows().float())


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: MaskTokensCallback(VOCAB, p=15), "p=15"),
        (lambda: MaskTokensCallback(VOCAB, split=(80, 10, 10)), "sum to 1"),
        (lambda: MaskTokensCallback(own_mask), "mask_fn="),
        (lambda: MaskTokensCallback(VOCAB, strategy="span"), "Spans"),
        (lambda: Vocab(10, pad_id=0, mask_id=10), "id 10, outside"),
        (lambda: Vocab(10, pad_id=0, mask_id=0), "of its own"),
        (lambda: mask(torch.tensor([[5, 30]]), VOCAB), "id 30, outside the vocabulary of 30"),
        (lambda: mask(torch.tensor([[5, 6]]), None), "no vocabulary"),
        (lambda: mask(torch.tensor([[5, 6]]), VOCAB, strategy=WholeWords()), "word_ids"),
        (lambda: mask(torch.tensor([5, 6]), VOCAB), r"shape \(2,\)"),
        (lambda: stock(cbs=[MaskTokensCallback(VOCAB)]).fit(1), "mask twice"),
    ],
)
def test_refusals(build, message):
    with pytest.raises(MLTrainError, match=message):
        build()


def test_a_kept_token_is_a_target_and_its_missing_amount_is_not():
    batch = {"input_ids": torch.tensor([[5, 6, 7]]), "values": torch.tensor([[1.5, np.nan, 3.5]])}
    chosen = torch.tensor([[True, True, False]])
    seen, (labels, values) = hide_events(batch, chosen, torch.tensor([[1, 6, 7]]))
    assert labels.tolist() == [[5, 6, -100]] and seen["values"].tolist() == [[0, 0, 3.5]]
    assert values.isfinite().tolist() == [[True, False, False]]


def test_mask_batch_takes_a_bare_tensor_and_names_it_as_the_model_does():
    recipe = Recipe(Vocab(9, pad_id=0, mask_id=1), 0.15, LastToken(), (1, 0, 0), None)
    rows = torch.tensor([[5, 6, 7, 0]])
    inputs, (labels,) = mask_batch(rows, Forward(nn.Embedding(9, 2)), rows.device, recipe)
    assert inputs["input"].tolist() == [[5, 6, 1, 0]]
    assert labels.tolist() == [[-100, -100, 7, -100]]


def test_an_unused_field_and_labels_that_are_all_or_nothing_are_doubted():
    ids = torch.tensor([[5, 6, 0]])
    fields = {"input_ids": ids, "shelf": ids + 1}
    (doubt,) = doubts(fields, fields, {"x": ids}, Forward(nn.Identity()))
    assert "no parameter for 'shelf'" in doubt
    counts = [len(list(target_doubts([y], True))) for y in (ids, ids * 0 - 100, ids - 1)]
    assert counts == [1, 1, 0]
