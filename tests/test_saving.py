import json
import os
from pathlib import Path

import pandas as pd
import pytest
from helpers import (
    VOCAB,
    OwnLoss,
    Tiny,
    changed,
    loaders,
    own_mask,
    shopper_loaders,
    tiny_bert,
    weights,
)

from mltrain.all import MLTrainError, Spans, load_pretrained, masked_learner

SAVED = Path(__file__).parent / "saved"


def test_a_loaded_learner_gives_the_same_answers(shoppers):
    events = shoppers[:1500].assign(age=shoppers["customer_id"] * 1.5)
    options = dict(cat_cols="anomaly_kind", static_cols=["segment", "age"], time_features=True)
    learn = masked_learner(shopper_loaders(events, **options), p=0.2, strategy=Spans(2))
    learn.fit(1)
    folder = learn.save_pretrained("deep/saved")
    assert sorted(file.suffix for file in folder.iterdir()) == [".json", ".safetensors"]
    loaded = load_pretrained(folder)
    for method in ("predict_next", "embed", "score"):
        first, second = (getattr(x, method)(events[:100]) for x in (learn, loaded))
        pd.testing.assert_frame_equal(first, second, check_exact=True)
    assert loaded.validate(dl=loaded.dls.test_dl(events)) == learn.validate(
        dl=learn.dls.test_dl(events)
    )
    with pytest.raises(MLTrainError, match="has no data"):
        loaded.fit(1)


@pytest.mark.parametrize("folder", sorted(SAVED.glob("v*")), ids=lambda folder: folder.name)
def test_a_model_of_each_format_version_gives_the_answers_it_gave_when_saved(folder):
    table = load_pretrained(folder).score(folder / "scores.csv")
    expected = pd.read_csv(folder / "scores.csv")
    for column in ("expected_amount", "surprise"):
        assert table[column].tolist() == pytest.approx(expected[column].tolist(), abs=1e-3)


def test_pre_training_continues_from_a_folder_only_with_its_encoding(trained, shoppers):
    trained.save_pretrained("saved")
    learn = masked_learner(shopper_loaders(shoppers[:900], tokenizer="saved"), "saved")
    assert not changed(learn.model, weights(trained.model))
    with pytest.raises(MLTrainError, match="tokenizer='saved'"):
        masked_learner(shopper_loaders(shoppers[:900]), "saved")


def test_a_users_tied_model_loads_into_a_new_one():
    learn = masked_learner(loaders(), OwnLoss(tied=True), VOCAB, mask_fn=own_mask)
    learn.save_pretrained("saved")
    with pytest.raises(MLTrainError, match=r"model=OwnLoss\(...\)"):
        load_pretrained("saved")
    model = OwnLoss(tied=True)
    loaded = load_pretrained("saved", model)
    assert loaded.model is model and model.out.weight is model.tokens.weight
    assert loaded.fill_mask([5, None]).equals(learn.fill_mask([5, None]))

    other = Tiny()
    before = weights(other)
    with pytest.raises(MLTrainError, match=r"'amount\.bias' is \(1,\) there and absent"):
        load_pretrained("saved", other)
    assert not changed(other, before)


def test_a_model_without_a_vocabulary_saves_and_loads():
    learn = masked_learner(loaders(), OwnLoss(), mask_fn=own_mask)
    loaded = load_pretrained(learn.save_pretrained("saved"), OwnLoss())
    assert not changed(loaded.model, weights(learn.model))


@pytest.mark.parametrize("model", [lambda: None, tiny_bert])
@pytest.mark.parametrize("moment", ["writing", "weights", "manifest"])
def test_a_save_that_is_cut_short_leaves_one_save_and_other_files_whole(monkeypatch, moment, model):
    learn = masked_learner(loaders(), model(), VOCAB)
    folder, before = learn.save_pretrained("saved"), weights(learn.model)
    (folder / "notes.txt").write_text("mine")
    n_files, replace = len(list(folder.iterdir())), Path.replace
    learn.fit(1)

    def full_disk(descriptor):
        raise OSError("No space left on device")

    def killed(path, target):
        if target.name.endswith({"weights": ".safetensors", "manifest": "mltrain.json"}[moment]):
            raise SystemExit
        return replace(path, target)

    with (
        monkeypatch.context() as patch,
        pytest.raises(MLTrainError if moment == "writing" else SystemExit),
    ):
        patch.setattr(
            *((os, "fsync", full_disk) if moment == "writing" else (Path, "replace", killed))
        )
        learn.save_pretrained(folder)
    assert not changed(
        load_pretrained(folder).model, before if moment == "writing" else weights(learn.model)
    )
    learn.save_pretrained(folder)
    assert not changed(load_pretrained(folder).model, weights(learn.model))
    assert len(list(folder.iterdir())) == n_files and (folder / "notes.txt").exists()


def edit(**changes):
    def damage(folder):
        file = folder / "mltrain.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))

    return damage


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (edit(format_version=99), "Upgrade mltrain"),
        (edit(weights="../other.safetensors"), "names no weights file"),
        (edit(tokenizer={"vocab": 1}), "mltrain.json' is damaged"),
        (lambda folder: (folder / "mltrain.json").write_text("{"), "mltrain.json' is damaged"),
        (lambda folder: (folder / "mltrain.json").unlink(), "not a folder saved by mltrain"),
        (lambda folder: next(folder.glob("weights*")).write_bytes(b"0"), "safetensors' is damaged"),
    ],
)
def test_a_damaged_folder_is_refused_by_name(trained, damage, message):
    damage(trained.save_pretrained("saved"))
    with pytest.raises(MLTrainError, match=message):
        load_pretrained("saved")
