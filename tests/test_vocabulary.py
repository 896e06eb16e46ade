"""Weights are never paired with another vocabulary of the same size."""

import copy
import pickle

import pandas as pd
import pytest
from fastai.learner import load_model
from helpers import Tiny, changed, loaders, weights

from mltrain.all import (
    CrossEntropyLossFlat,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    SaveModelCallback,
    SequenceDataLoaders,
    Vocab,
    classifier_learner,
    load_pretrained,
    masked_learner,
)


def shop(tokens="aab", sizes="SSM", labels=("no", "yes"), **options):
    rows = [
        (i, token, size, labels[i % 2])
        for i in range(12)
        for token, size in zip(tokens, sizes, strict=True)
    ]
    table = pd.DataFrame(rows, columns=["id", "item", "size", "label"])
    options |= dict(cat_cols="size", label_col="label", valid_pct=0.5)
    return SequenceDataLoaders.from_events(table, "id", "item", **options)


def built_in(dls, factory=masked_learner, **options):
    config = {"width": 8, "n_layers": 1, "n_heads": 1}
    return factory(dls, config=config, precision="fp32", **options)


def stock(dls, model=None, vocab=None):
    return Learner(dls, model or Tiny(5), CrossEntropyLossFlat(), cbs=MaskTokensCallback(vocab))


def words(row="aab"):
    return SequenceDataLoaders.from_tensors([list(row)] * 12, valid_pct=0.5)


def refused(match="another vocabulary|vocabulary is another"):
    return pytest.raises(MLTrainError, match=match)


@pytest.mark.parametrize(
    "factory, change, named",
    [
        (masked_learner, {"tokens": "bba"}, "token 3 is 'a' to the weights, and 'b' here"),
        (masked_learner, {"sizes": "MMS"}, "cat_cols"),
        (classifier_learner, {"labels": ("cat", "dog")}, "class 0 is 'no'"),
    ],
)
def test_every_door_is_checked(factory, change, named):
    learn, other = built_in(shop(), factory), built_in(shop(**change), factory)
    learn.fit(1, cbs=SaveModelCallback(fname="best"))
    before = weights(other.model)
    with refused(named):
        other.load("best", with_opt=False)
    assert not changed(other.model, before)
    for method in (learn.validate, learn.get_preds, learn.show_results):
        with refused(named):
            method(dl=other.dls.valid)
    other.model = learn.model
    with refused(named):
        other.validate()
    learn.dls, before = other.dls, weights(learn.model)
    for method in (lambda: learn.fit(1), learn.lr_find, learn.validate):
        with refused(named):
            method()
    assert not changed(learn.model, before)


def test_the_same_vocabulary_passes_and_classes_do_not_matter_to_masking():
    learn = built_in(shop())
    learn.save("first")
    other = shop("bba", labels=("cat", "dog"), tokenizer=learn.tokenizer)
    assert learn.validate(dl=other.valid)[0] > 0
    assert not changed(built_in(other).load("first", with_opt=False).model, weights(learn.model))


@pytest.mark.parametrize("with_opt", [False, True])
def test_files_go_to_and_from_fastai(with_opt):
    learn, other = built_in(shop()), built_in(shop("xxy"))
    learn.fit(1)
    other.create_opt()
    load_model(learn.save("ours", with_opt=with_opt), other.model, other.opt, with_opt)
    assert not changed(other.model, weights(learn.model))
    Learner.save(learn, "theirs", with_opt=with_opt)
    other = built_in(shop("xxy")).load("theirs", with_opt=with_opt)
    assert not changed(other.model, weights(learn.model))


def test_a_checkpoint_of_other_names_for_the_same_ids_is_not_resumed():
    built_in(shop(), checkpoint_dir="run").fit(1)
    with refused("differs in the vocabulary"):
        built_in(shop("xxy"), checkpoint_dir="run").fit(1)


def test_a_stock_learner_and_the_model_that_it_trained():
    (learn := stock(words())).fit(1)
    learn.save("stock")
    other = words("bba")
    copies = [learn, copy.deepcopy(learn), pickle.loads(pickle.dumps(learn))]
    for attempt in (
        lambda: stock(other).load("stock"),
        lambda: learn.get_preds(dl=other.valid),
        lambda: stock(other, vocab=learn.dls.vocab).fit(1),
        lambda: masked_learner(other, learn.model),
        lambda: classifier_learner(shop("bba"), learn),
        *(lambda x=x: stock(other, x.model).validate() for x in copies),
    ):
        with refused():
            attempt()
    learn.dls = other
    with refused():
        learn.fit(1)


def test_bare_ids_are_known_by_their_pad_and_mask_ids():
    stock(loaders(), Tiny(), Vocab(30, 0, 1)).save("ids")
    with refused("pad and mask ids"):
        stock(loaders(), Tiny(), Vocab(30, 0, 29)).load("ids")


def test_a_model_that_is_loaded_into_takes_on_the_saved_vocabulary():
    learn, other = masked_learner(words(), Tiny(5)), masked_learner(words("xxy"), Tiny(5))
    loaded = load_pretrained(other.save_pretrained("saved"), model=learn.model)
    assert set(loaded.fill_mask(["x", None])["token"]) == {"x", "y"}
    for attempt in (learn.validate, lambda: learn.fill_mask(["a", None])):
        with refused():
            attempt()


def test_the_optimizers_state_follows_its_weights_into_other_groups():
    def learner(order):
        def splitter(model):
            return [list(model.parameters())[::order]]

        return masked_learner(words(), Tiny(5), splitter=splitter, precision="fp32")

    (learn := learner(1)).fit(1)
    other = learner(-1).load(learn.save("with state").stem)
    for old, new in zip(learn.model.parameters(), other.model.parameters(), strict=True):
        assert other.opt.state[new]["grad_avg"].equal(learn.opt.state[old]["grad_avg"])
