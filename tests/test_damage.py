"""Copies of the folders in `saved/`, cut short, mixed up or edited."""

import json
import os
import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers
from hub import review_loaders
from safetensors.torch import load_file
from saved_forms import FORMS, SAVED, TEXTS, answers, copy_of, edit, line_trainer, opened

from mltrain.all import (
    MLTrainError,
    classifier_learner,
    load_pretrained,
    load_search,
    masked_learner,
    to_long,
    to_seq2seq,
)
from mltrain.models.hf import load_hf
from mltrain.storage.folders import file_hash

HF, MASKED, EVENTS = "classifiers-v1/hf", "models-v1/masked", "classifiers-v1/events"
ADAPTER, WRITER = "classifiers-v1/adapter", "seq2seq-v1/model"
FOREIGN = SAVED / "checkpoint-v1/end/weights-7c86298d9afdaa46.safetensors"


def refused(name):
    return pytest.raises(MLTrainError, match=re.escape(str(name)))


def spoilt(file):
    """Leave `file` cut short, foreign and missing in turn, and then as it was."""
    whole = file.read_bytes()
    foreign = [b"[1]", b'{"a": 1}'] if file.suffix == ".json" else [FOREIGN.read_bytes()]
    if file.name in ("tokenizer_config.json", "adapter_config.json", "generation_config.json"):
        foreign.pop()  # They may hold any settings.
    for content in [whole[: len(whole) // 2], *foreign]:
        file.write_bytes(content)
        yield
    file.unlink()
    yield
    file.write_bytes(whole)


@pytest.mark.parametrize("form", [form for form in FORMS if form.startswith("models")])
def test_each_saved_form_gives_the_answers_it_gave_when_saved(form):
    expected = pd.read_csv(SAVED / f"{form}.csv")
    pd.testing.assert_frame_equal(answers(form), expected, check_dtype=False, atol=1e-4)


def test_a_trainers_checkpoint_of_format_1_resumes_to_the_same_weights():
    copy_of("trainer-v1/out", "out")
    trainer, n_batches = line_trainer(), []
    trainer.model.register_forward_hook(lambda model, *_: n_batches.append(model.training))
    trainer.train(True)
    expected = load_file(SAVED / "trainer-v1/end/model.safetensors")
    torch.testing.assert_close(dict(trainer.model.state_dict()), expected)
    assert sum(n_batches) == 3


@pytest.mark.parametrize("form", ["v1", "models-v1/own", HF, ADAPTER, WRITER])
def test_a_cut_foreign_or_missing_file_is_refused_by_name(form):
    for file in sorted(copy_of(form).iterdir()):
        for _ in spoilt(file) if file.suffix != ".csv" else ():
            with refused(file.name):
                opened(form, "copy")


@pytest.mark.parametrize(
    ("form", "path", "value", "message"),
    [
        (EVENTS, "format_version", 3, "Upgrade"),
        (EVENTS, "format_version", "1", "format_version"),
        (EVENTS, "task", "paint", "task"),
        (EVENTS, "ties", {"a": "b"}, "no 'b'"),
        (EVENTS, "encoder.rotary", "yes", "rotary"),
        (EVENTS, "encoder.width", 16, "do not fit"),
        (EVENTS, "head.pool", "os.system", "os.system"),
        (EVENTS, "outputs.classes", [1, 2, 3], "classes"),
        (EVENTS, "tokenizer.scaler.centre", ["a"], "centre"),
        (EVENTS, "tokenizer.columns.values", [], "other columns"),
        (EVENTS, "tokenizer.vocab.tokens", ["a"], "1 tokens"),
        (EVENTS, "tokenizer.spelling", {"decimal": ";"}, "decimal"),
        ("v1", "masking.p", 7, "p=7"),
        ("v1", "strategy.name", "eval", "eval"),
        (HF, "model_class", "pipeline", "pipeline"),
        (HF, "model_class", "BertForQuestionAnswering", "qa_outputs"),
        (HF, "files", {"config.json": None}, "no weights"),
        (HF, "tokenizer.vocab.rules", "{}", "damaged"),
        (HF, "tokenizer.hub.tokenizer_file", "../tokenizer.json", "tokenizer_file"),
        (ADAPTER, "lora.r", 3, "do not fit"),
        (ADAPTER, "lora.megatron_core", "this", "module to import"),
        (EVENTS, "encoder.n_layers", 10**9, "limit is 1,000"),
        ("v1", "encoder.cat_sizes", [2] * 2000, "far larger"),
        (EVENTS, "encoder.width", 2**40, "far larger"),
        (EVENTS, "encoder.n_tokens", 10**14, "far larger"),
        (EVENTS, "head.n_facts", 10**14, "far larger"),
        (EVENTS, "tokenizer.max_len", 10**12, "limit is 1,000,000,000"),
        ("models-v1/own", "tokenizer.vocab.size", 10**14, "limit is 10,000,000"),
        (ADAPTER, "lora.r", 10**14, "far larger"),
    ],
)
def test_a_manifest_with_a_wrong_entry_is_refused_by_name(form, path, value, message):
    edit(copy_of(form) / "mltrain.json", path, value)
    with refused("mltrain.json") as caught:
        opened(form, "copy")
    assert message in str(caught.value)


def test_files_of_another_save_of_the_same_kind_are_refused():
    for name, path, value in [
        ("config.json", "num_attention_heads", 4),
        ("tokenizer.json", "model.vocab.the", 29),
    ]:
        edit(copy_of(HF) / name, path, value)
        with refused(name):
            load_pretrained("copy")
    shutil.copy(SAVED / MASKED / "model.safetensors", copy_of(HF))
    with refused("model.safetensors"):
        load_pretrained("copy")


def test_a_folder_that_has_lost_its_manifest_is_not_taken_for_hugging_faces():
    (copy_of("models-v1/words") / "mltrain.json").unlink()
    for way in (
        lambda x: review_loaders(tokenizer=x),
        lambda x: masked_learner(review_loaders(), x),
    ):
        with refused("mltrain.json' is missing"):
            way("copy")


def test_an_error_in_the_users_arguments_is_not_blamed_on_the_file():
    with pytest.raises(MLTrainError, match=r"^The learner has no setting"):
        load_pretrained(SAVED / "v1", colour="red")


def plain(to="copy"):
    """A folder such as the hub has."""
    (copy_of(MASKED, to) / "mltrain.json").unlink()
    return Path(to)


@pytest.mark.parametrize("folder", [lambda: copy_of(MASKED), plain], ids=["saved", "plain"])
def test_every_way_in_names_the_file(folder):
    dls, folder = review_loaders(), folder()
    models = [lambda x: masked_learner(dls, x), lambda x: classifier_learner(dls, x), to_long]
    for name in ("config.json", "model.safetensors", "tokenizer.json", "mltrain.json"):
        if (file := folder / name).exists():
            whole, ways = file.read_bytes(), [*models, to_seq2seq]
            if name == "mltrain.json" or (
                name == "tokenizer.json" and len(os.listdir(folder)) == 4
            ):
                ways.append(lambda x: review_loaders(tokenizer=x))
            file.write_bytes(whole[:99])
            for way in ways:
                with refused(name):
                    way(folder)
            file.write_bytes(whole)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("num_hidden_layers", 10**9, "limit is 1,000"),
        ("num_labels", 10**12, "limit is 1,000,000"),
        ("hidden_size", 2**40, "far larger"),
        ("vocab_size", 10**14, "far larger"),
        ("max_position_embeddings", 10**14, "far larger"),
        ("hidden_size", "wide", "hidden_size"),
        ("model_type", "mine", "runs no code"),
    ],
)
def test_a_wrong_hugging_face_config_is_refused_by_name(path, value, message):
    edit(plain() / "config.json", path, value)
    with refused("config.json") as caught:
        to_long("copy")
    assert message in str(caught.value)


class Touch:
    def __reduce__(self):
        return Path.touch, (Path("ran").absolute(),)


def test_no_code_in_a_folder_runs():
    folder, reference = plain(), load_file(SAVED / MASKED / "model.safetensors")
    (folder / "mine.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w')")
    code = dict.fromkeys(["AutoConfig", "AutoModelForMaskedLM"], "mine.Mine")
    edit(folder / "config.json", "auto_map", code)
    edit(folder / "config.json", "attn_implementation", "no_such_kernel")
    edit(folder / "tokenizer_config.json", "auto_map", {"AutoTokenizer": ["mine.Mine"] * 2})
    edit(folder / "tokenizer_config.json", "chat_template", "{{ 1 / 0 }}")
    (folder / "model.safetensors").unlink()
    torch.save(reference, folder / "pytorch_model.bin")
    dls = review_loaders(label_col=None, tokenizer=folder)
    learn = masked_learner(dls, folder)
    assert all(learn.model.state_dict()[name].equal(x) for name, x in reference.items())
    assert type(learn.model) is transformers.BertForMaskedLM and not dls.tokenizer.chat_template

    torch.save(reference | {"a": Touch()}, folder / "pytorch_model.bin")
    with refused("pytorch_model.bin"):
        masked_learner(dls, folder)
    (folder := copy_of(ADAPTER)).joinpath("adapter_model.safetensors").unlink()
    torch.save(Touch(), folder / "adapter_model.bin")
    with refused("adapter_model.safetensors"):
        opened(ADAPTER, folder)
    assert not Path("ran").exists()


@pytest.mark.parametrize("folder", [lambda: copy_of(MASKED), plain], ids=["saved", "plain"])
def test_no_link_is_followed_out_of_a_folder_but_in_the_hubs_cache(folder):
    folder, repo = folder(), Path("hub/models--a--b")
    (repo / "blobs").mkdir(parents=True), (snapshot := repo / "snapshots/0").mkdir(parents=True)
    for file in sorted(folder.iterdir()):
        blob = file.rename(repo / "blobs" / file.name)
        file.symlink_to(blob.absolute())
        with refused(f"{file.name}' leads out"):
            to_long(folder)
        file.unlink(), shutil.copy(blob, file)
        (snapshot / file.name).symlink_to(f"../../blobs/{file.name}")
    assert to_long(snapshot, 16, 8).tokenizer.tokenize("the plot") == ["the", "plot"]


def test_no_name_in_a_file_is_followed_out_of_the_folder():
    other = plain("other").absolute()
    digest = file_hash(other / "model.safetensors")
    edit(copy_of(MASKED) / "mltrain.json", "files", {"../other/model.safetensors": digest})
    with refused("leads out"):
        load_pretrained("copy")

    (plain() / "model.safetensors").rename("copy/part.safetensors")
    index = Path("copy/model.safetensors.index.json")
    index.write_text(json.dumps({"weight_map": {"a": "part.safetensors"}}))
    assert load_hf("copy", "masked").num_parameters() == load_hf(other, "masked").num_parameters()
    edit(index, "weight_map.a", str(other / "model.safetensors"))
    with refused("leads out"):
        load_hf("copy", "masked")

    edit(other / "tokenizer.json", "model.vocab", {"[UNK]": 0})
    for key in ("tokenizer_file", "vocab_file", "vocab", "gguf_file"):
        edit("copy/tokenizer_config.json", key, str(other / "tokenizer.json"))
    assert review_loaders(tokenizer="copy").tokenizer.tokenize("the plot") == ["the", "plot"]
    Path("copy/special_tokens_map.json").write_text(json.dumps({"vocab": str(other)}))
    with refused("special_tokens_map.json"):
        review_loaders(tokenizer="copy")


def test_an_adapter_shows_the_path_of_its_encoder_and_does_not_follow_it():
    base = copy_of(HF, "base")
    for name in (str(base.absolute()), "base", "../base"):
        edit(copy_of(ADAPTER) / "mltrain.json", "base.name", name)
        with refused(f"load_pretrained('copy', model={name!r})"):
            load_pretrained("copy")
    assert load_pretrained("copy", "base").predict(TEXTS).equals(answers(ADAPTER))


def test_a_waiting_save_that_is_a_link_moves_nothing():
    other = copy_of(EVENTS, "other")
    (copy_of("v1") / ".mltrain-ready").symlink_to(other.absolute())
    with refused(".mltrain-ready"):
        load_pretrained("copy")
    assert sorted(os.listdir(other)) == sorted(os.listdir(SAVED / EVENTS))


def rehashed(checkpoint):
    index = json.loads((file := checkpoint / "checkpoint.json").read_text())
    index["sha256"] = {name: file_hash(checkpoint / name) for name in index["sha256"]}
    file.write_text(json.dumps(index))


def test_a_checkpoint_that_cannot_be_resumed_is_refused_by_name():
    trainer, checkpoint = line_trainer(), copy_of("trainer-v1/out/checkpoint-3")
    for file in sorted(checkpoint.iterdir()):
        for _ in spoilt(file):
            with refused(file.name):
                trainer.train(checkpoint)
    state = checkpoint / "training-state.json"
    whole = state.read_text()
    for text in ("[]", '{"eval": "1"}', whole.replace('["n_done", 3]', '["n_done", "3"]')):
        state.write_text(text), rehashed(checkpoint)
        with refused(state.name):
            trainer.train(checkpoint)
    state.rename("outside.json").write_text(whole)
    state.symlink_to(Path("outside.json").absolute()), rehashed(checkpoint)
    with refused("leads out"):
        trainer.train(checkpoint)


def test_a_trainer_does_not_load_its_best_model_from_a_saved_path():
    run, other = copy_of("trainer-v1/out", "out"), copy_of("trainer-v1/out", "other")
    state = (run / "checkpoint-3").rename(run / "checkpoint-4") / "training-state.json"
    state.write_text(state.read_text().replace('"out/', f'"{other}/'))
    rehashed(state.parent)
    with pytest.warns(UserWarning, match="checkpoint-3, is not in out"):
        (trainer := line_trainer(max_steps=3)).train(True)
    assert trainer.state.best_model_checkpoint is None


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("format_version", 2),
        ("settings", []),
        ("settings.mode", "up"),
        ("trials", {}),
        ("trials.0.state", "done"),
        ("trials.0.evaluations", []),
        ("trials.0.evaluations.0.valid_loss", "low"),
        ("trials.0.drawn.lr.0", "high"),
        ("trials.0.drawn.lr.1.name", "os.system"),
        ("trials.3.n_killed", None),
    ],
)
def test_a_search_with_a_wrong_entry_is_refused_by_name(path, value):
    edit(copy_of("search-v1") / "search.json", path, value)
    with refused("search.json"):
        load_search("copy")


def test_a_search_with_a_spoilt_file_or_a_link_is_refused_by_name():
    folder = copy_of("search-v1")
    for _ in spoilt(folder / "search.json"):
        with refused("search.json"):
            load_search(folder)
    (folder / "trial-2").symlink_to((folder / "trial-2").rename("outside").absolute())
    with refused("trial-2' leads out"):
        load_search(folder).best_learner()
