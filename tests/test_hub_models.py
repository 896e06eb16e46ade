"""Hugging Face models as sources: pre-training further, added tokens, and what is refused."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from helpers import Probe, Spy, changed, weights
from hub import ARCHITECTURES, review_loaders, reviews, saved, tiny, word_pieces
from safetensors.torch import load_file, save_file
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    Callback,
    DataLoaders,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    TargetsOnlyCallback,
    classifier_learner,
    load_pretrained,
    masked_learner,
)
from mltrain.core.outputs import read_output


def texts(**options):
    return review_loaders(label_col=None, **options)


class Mixing(transformers.BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, token_type_ids=None):
        return self.cls(self.bert(input_ids, attention_mask)[0].cumsum(1))


@pytest.mark.slow
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", [*ARCHITECTURES, "sparse", "unknown"])
def test_the_fast_path_has_the_loss_and_gradients_of_the_models_own_forward(name, checkpointing):
    special = {
        "sparse": lambda: tiny("ModernBert", sparse_prediction=True),
        "unknown": lambda: Mixing(tiny().config),
    }
    model, runs = special.get(name, lambda: tiny(name))(), []
    for fast in (True, False):
        sizes, twin = [], copy.deepcopy(model)
        learn = masked_learner(
            texts(), twin, seed=0, precision="fp32", opt_func=SGD, checkpointing=checkpointing
        )
        for module in twin.modules():
            module.p = 0.0  # The head's dropout would be drawn for another shape.
        count = Probe(
            after_pred=lambda cb, to=sizes: to.append(read_output(cb.pred).logits[..., 0].numel())
        )
        if not fast:
            learn.remove_cb(TargetsOnlyCallback)
        learn.fit(1, 0.1, cbs=count)
        runs.append((sum(sizes), learn.history[["loss", "grad_norm"]].to_numpy(), weights(twin)))
    torch.testing.assert_close(runs[0][1:], runs[1][1:], atol=1e-5, rtol=1e-4)
    assert (runs[0][0] < runs[1][0] / 3) == (name != "sparse")


def test_an_error_leaves_no_hook_and_a_batch_without_targets_trains():
    learn = masked_learner(texts(), tiny(), precision="fp32")
    (fault := Callback(before_batch=lambda _: 1 / 0)).order = 99
    with pytest.raises(ZeroDivisionError):
        learn.fit(1, cbs=fault)
    assert learn.model(torch.ones(2, 3).long()).logits.shape[:2] == (2, 3)
    empty = [torch.tensor([[2, 3]])]
    with pytest.warns(MLTrainWarning, match="no targets"):
        (learn := masked_learner(DataLoaders(empty, empty), tiny(), word_pieces())).fit(1)
    assert learn.history["loss"].tolist() == [0]


@pytest.mark.parametrize("factory", [masked_learner, classifier_learner])
def test_a_folder_a_saved_learner_and_a_live_model_are_treated_alike(factory):
    ours = masked_learner(texts(), tiny()).save_pretrained("ours")
    learners = [
        factory(review_loaders(), source, seed=0, lr=1e-3) for source in (saved(), ours, tiny())
    ]
    for learn in learners:
        learn.fit(1)
    assert not any(changed(learn.model, weights(learners[0].model)) for learn in learners)


def test_a_masked_model_goes_on_to_transformers_and_comes_back():
    learn = masked_learner(texts(tokenizer=saved()), "base", seed=0)
    learn.fit_one_cycle(3, 1e-2)
    found = learn.fill_mask("the [MASK] was good", k=1)
    (theirs,) = transformers.pipeline("fill-mask", str(learn.save_pretrained("more")))(
        "the [MASK] was good", top_k=1
    )
    assert (theirs["token_str"], theirs["score"]) == (
        found["token"][0],
        pytest.approx(found["prob"][0], 1e-4),
    )
    loaded = load_pretrained("more")
    assert loaded.fill_mask("the [MASK] was good", k=1).equals(found)
    table = reviews(3).set_axis(list("cab"))
    assert list(loaded.embed(table).index) == list("cab") and len(loaded.score("so good")) == 4


def test_own_loaders_get_the_vocabulary_of_the_named_model():
    tokenizer = word_pieces()
    dl = DataLoader(
        list(reviews(16)["text"]),
        8,
        collate_fn=lambda x: tokenizer(x, padding=True, return_tensors="pt"),
    )
    masked_learner(DataLoaders(dl, dl), saved(), cbs=(spy := Spy())).fit(1)
    assert any((xb[0] == tokenizer.mask_token_id).any() for xb, _ in spy.seen)


@pytest.mark.parametrize("factory", [masked_learner, classifier_learner])
def test_added_tokens_start_near_the_mean_train_and_survive(factory):
    model, n = tiny(), len(word_pieces())
    model.get_input_embeddings().weight.data += 1
    config, old = model.config, model.get_input_embeddings().weight.detach().clone()
    dls = review_loaders(
        reviews().replace("very", "<url>", regex=True), added_tokens=["<url>", "<user>"]
    )
    learn = factory(dls, model)
    table = learn.model.get_input_embeddings().weight
    assert table[:n].equal(old) and (config.vocab_size, learn.model.config.vocab_size) == (n, n + 2)
    assert 0 < (table[n:] - old.mean(0)).abs().max() < 2e-3
    learn.fit(1)
    assert (table[n] - old.mean(0)).abs().max() > 2e-3
    learn.save_pretrained("saved")
    again = factory(review_loaders(tokenizer="saved", added_tokens=["<url>"]), "saved")
    for other in (load_pretrained("saved"), again):
        assert (
            other.model.get_input_embeddings().weight.equal(table) and len(other.tokenizer) == n + 2
        )
    assert transformers.AutoTokenizer.from_pretrained("saved").tokenize("<user>") == ["<user>"]


def test_the_built_in_encoder_takes_added_tokens_too():
    first = masked_learner(texts(tokenizer="words"))
    dls = review_loaders(tokenizer=first.save_pretrained("saved"), added_tokens=["<url>"])
    for learn in (masked_learner(dls, "saved"), classifier_learner(dls, first)):
        learn.fit(1)
        assert not changed(
            load_pretrained(learn.save_pretrained("more")).model, weights(learn.model)
        )
    assert learn.model.body.config.n_tokens == first.model.config.n_tokens + 1


def test_a_table_is_never_shrunk_and_spare_rows_are_used_first():
    folder = saved(model=tiny(size=64))
    for added in ([], ["<url>"]):
        learn = classifier_learner(review_loaders(added_tokens=added), folder)
        table = learn.model.get_input_embeddings().weight
        assert len(table) == 64 and (table[len(word_pieces())].norm() < 0.04) == bool(added)


@pytest.mark.parametrize("factory", [masked_learner, classifier_learner])
def test_roberta_takes_512_tokens_and_a_longer_row_is_refused(factory):
    tokenizer = word_pieces()
    tokenizer.pad_token = "[UNK]"
    model = tiny("Roberta", max_position_embeddings=514, pad_token_id=1)
    table = reviews(4).assign(text="so " * 511, label=[0, 1] * 2)
    with pytest.raises(MLTrainError, match=r"513 tokens.*at most 512.*max_len=512"):
        factory(review_loaders(table, tokenizer=tokenizer, max_len=600), model)
    with pytest.warns(MLTrainWarning, match="Cut 4"):
        factory(review_loaders(table, tokenizer=tokenizer), model).fit(1)


def without(part):
    state = load_file(file := Path(saved(), "model.safetensors"))
    save_file({name: x for name, x in state.items() if part not in name}, file, {"format": "pt"})
    return "base"


def edited(**changes):
    file = Path(saved(), "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return "base"


def other_tokenizer():
    vocab = word_pieces().vocab
    vocab["good"], vocab["bad"] = vocab["bad"], vocab["good"]
    return transformers.BertTokenizer(vocab=vocab)


@pytest.mark.parametrize("factory", [masked_learner, classifier_learner])
@pytest.mark.parametrize(
    ("source", "tokenizer", "message"),
    [
        (lambda: without("layer.1."), word_pieces, "would start at random"),
        (lambda: edited(vocab_size=99), word_pieces, "another shape"),
        (lambda: edited(model_type="roberta"), word_pieces, "would start at random"),
        (lambda: transformers.T5Config().save_pretrained("t5") or "t5", word_pieces, "t5 model"),
        (
            lambda: Path(saved(), "model.safetensors").write_text("cut") and "base",
            word_pieces,
            "damaged",
        ),
        (lambda: "./absent", word_pieces, "no folder here"),
        (saved, other_tokenizer, "vocabulary is another.*tokenizer='"),
        (saved, lambda: "words", "vocabulary is another"),
        (
            lambda: transformers.BertForMaskedLM.from_pretrained(saved()),
            other_tokenizer,
            "vocabulary is another",
        ),
        (lambda: tiny().save_pretrained("bare") or "bare", lambda: "words", "ids, and the model"),
        (
            lambda: masked_learner(texts(), tiny()).model.bert,
            other_tokenizer,
            "vocabulary is another",
        ),
        (lambda: tiny(size=12), word_pieces, "ids, and the model 12"),
        (lambda: masked_learner(texts(), tiny()).model, other_tokenizer, "vocabulary is another"),
        (
            lambda: masked_learner(texts(tokenizer="chars")),
            lambda: "words",
            "vocabulary is another",
        ),
    ],
)
def test_a_source_that_does_not_fit_is_refused(factory, source, tokenizer, message):
    with pytest.raises(MLTrainError, match=message):
        factory(review_loaders(tokenizer=tokenizer()), source())


def test_random_weights_are_announced():
    with pytest.warns(MLTrainWarning, match="no output layer"):
        masked_learner(texts(), saved(model=tiny(head="Model")))
    with pytest.warns(MLTrainWarning, match="random weights.*model='base'"):
        classifier_learner(review_loaders(tokenizer="base"))


@pytest.mark.slow
def test_a_real_hub_model_from_texts_to_a_pipeline():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        transformers.AutoConfig.from_pretrained(name)
    except OSError:
        pytest.skip("needs the Hugging Face hub")
    dls = SequenceDataLoaders.from_texts(reviews(), "text", "label", name, bs=8)
    (learn := classifier_learner(dls, name, seed=0)).fine_tune(2)
    unseen = ["a wonderful story", "a terrible story"]  # Only pre-training knows these words.
    found = transformers.pipeline("text-classification", str(learn.save_pretrained("saved")))(
        unseen
    )
    assert [row["label"] for row in found] == list(learn.predict(unseen)["label"]) == ["yes", "no"]
