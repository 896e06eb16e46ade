"""`to_long`, and the built-in encoder's window."""

import copy

import pandas as pd
import pytest
import torch
import transformers
from helpers import changed, shopper_loaders, weights
from hub import review_loaders, reviews, saved, tiny, word_pieces
from torch.utils.flop_counter import FlopCounterMode

from mltrain.all import (
    EncoderConfig,
    MLTrainError,
    SequenceDataLoaders,
    SequenceEncoder,
    classifier_learner,
    load_pretrained,
    masked_learner,
    qa_learner,
    to_long,
)
from mltrain.core.versions import checkpointing_switch
from mltrain.models.encoder import repeats_within
from mltrain.models.packing import plan_packing

HEADS = ["Model", "ForMaskedLM", "ForSequenceClassification", "ForTokenClassification"]


def padded(lengths, pad_id=0):
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    ids = torch.randint(5, 25, mask.shape).masked_fill(~mask, pad_id)
    return dict(input_ids=ids, attention_mask=mask.long(), token_type_ids=(ids % 2) * mask)


def long_reviews(n=32):
    table = reviews(n)
    moods = (table["text"].str.split().str[-1] + " ") * 16
    return table.assign(text="who is who . " * 12 + moods)


@pytest.mark.parametrize("head", [*HEADS, "ForQuestionAnswering"])
@pytest.mark.parametrize(
    ("architecture", "pad_id"), [("Bert", 0), ("Roberta", 1), ("XLMRoberta", 1)]
)
def test_up_to_half_a_window_the_outputs_are_the_originals(architecture, pad_id, head):
    short = tiny(architecture, head, pad_token_id=pad_id, initializer_range=0.5).eval()
    before, config = weights(short), short.config.to_dict()
    long, batch = to_long(short, max_len=150, window=32), padded([16, 9, 3], pad_id)
    extra = {"global_attention_mask": batch["input_ids"] * 0} if "Question" in head else {}
    found, expected = long(**batch, **extra), short(**batch)
    assert type(long).__name__ == f"Longformer{head}" and list(found) == list(expected)
    for name in expected:
        real = batch["attention_mask"] == 1 if expected[name].shape[1] == 16 else slice(None)
        torch.testing.assert_close(found[name][real], expected[name][real], atol=1e-4, rtol=0)
    assert not changed(short, before) and short.config.to_dict() == config
    assert not {p.data_ptr() for p in long.parameters()} & {
        p.data_ptr() for p in short.parameters()
    }
    assert all(x.shape[-1] >= 150 for x in long.buffers())
    assert long.base_model(**padded([150], pad_id))[0].shape[1] == 150


def test_positions_are_copied_and_global_projections_start_as_the_local_ones():
    short = tiny("Roberta", pad_token_id=1)
    body = to_long(short, max_len=100, window=8).base_model
    old, new = (m.embeddings.position_embeddings.weight for m in (short.roberta, body))
    assert new[2:].equal(torch.cat([old[2:]] * 3)[:100])
    attention = body.encoder.layer[1].attention.self
    assert attention.key_global.weight.equal(attention.key.weight)
    assert attention.key_global.weight.data_ptr() != attention.key.weight.data_ptr()


def test_a_far_token_is_seen_only_through_global_attention():
    long, batch = to_long(tiny(head="Model", initializer_range=0.5).eval(), 100, 8), padded([100])
    other = batch | {"input_ids": batch["input_ids"].index_fill(1, torch.tensor([90]), 26)}
    assert long(**batch)[0][:, :80].equal(long(**other)[0][:, :80])
    first = {"global_attention_mask": (torch.arange(100) == 0).long()[None]}
    assert not long(**batch, **first)[0][:, 0].allclose(long(**other, **first)[0][:, 0])


def test_it_pretrains_saves_and_opens_in_transformers_with_the_new_limit():
    long = to_long(saved(), max_len=96, window=16)
    assert long.tokenizer.model_max_length == 96
    dls = SequenceDataLoaders.from_texts(long_reviews(), tokenizer=long.tokenizer, bs=8)
    assert dls.train.one_batch()["input_ids"].shape[1] > 60
    learn = masked_learner(dls, long, checkpointing=True, seed=0)
    before = learn.validate()[0]
    learn.fit_one_cycle(3, 1e-2)
    assert learn.model is long and learn.validate()[0] < before - 0.3
    assert [finding.kind for finding in learn.check().findings] == ["overlap"]  # Four texts in all
    folder, batch = learn.save_pretrained("long"), padded([90, 70])
    plain, info = transformers.AutoModelForMaskedLM.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(info.values()) and plain(**batch).logits.equal(long.eval()(**batch).logits)
    assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 96
    assert len(load_pretrained(folder).fill_mask("who is " * 40 + "[MASK]")) == 5


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"pool": "mean"}, {"lora": 4}])
def test_a_classifier_learns_from_beyond_the_old_limit(options):
    (tokenizer := word_pieces()).model_max_length = 40
    dls = review_loaders(long_reviews(64), tokenizer=tokenizer, max_len=96)
    long = to_long(tiny(initializer_range=0.2, num_hidden_layers=1), 96, 16)
    learn = classifier_learner(dls, long, seed=0, **options)
    learn.fine_tune(8, 5e-3)
    assert learn.validate()[1] > 0.9
    folder = learn.save_pretrained("classifier")
    pd.testing.assert_frame_equal(
        *(x.predict(long_reviews(3)) for x in (load_pretrained(folder), learn)), atol=1e-4
    )
    if not options:
        assert transformers.AutoTokenizer.from_pretrained(folder).model_max_length == 96


def test_a_long_bert_answers_questions_though_its_rows_have_two_separators():
    rows = [
        dict(question="who flew ?", context=f"{'so ' * i}ada flew", answers="ada") for i in range(9)
    ]
    dls = SequenceDataLoaders.from_squad(rows, tokenizer=word_pieces())
    learn = qa_learner(dls, to_long(tiny(), 64, 8), seed=0)
    learn.fine_tune(8, 1e-2)
    assert learn.predict("who flew ?", "so so ada flew")["answer"].item() == "ada"


def test_checkpointing_gives_the_same_gradients_from_under_half_the_saved_activations():
    long, batch = to_long(tiny(num_hidden_layers=4), 256, 32).train(), padded([256, 200])
    results = []
    for model in (long, copy.deepcopy(long)):
        if results:
            checkpointing_switch(model).enable({"use_reentrant": False})
        sizes = []
        torch.manual_seed(0)
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, s=sizes: s.append(x.nbytes) or x, lambda x: x
        ):
            model(**batch, labels=batch["input_ids"]).loss.backward()
        results.append((sum(sizes), [p.grad for p in model.parameters() if p.grad is not None]))
        model.zero_grad()
    assert results[1][0] < results[0][0] / 2
    torch.testing.assert_close(results[0][1], results[1][1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: to_long(tiny(), window=7), "must be even"),
        (lambda: to_long(tiny(), max_len=0), "max_len=0"),
        (lambda: to_long(tiny("DistilBert")), "BERT, RoBERTa or XLM-R"),
        (lambda: to_long(tiny(hidden_act="relu")), r"to_long\(model.base_model\)"),
        (lambda: to_long(tiny(head="ForMultipleChoice")), r"model.base_model"),
        (lambda: to_long(torch.nn.Linear(1, 1)), "window=256"),
        (lambda: EncoderConfig(n_tokens=5, window=3), "must be even"),
        (
            lambda: classifier_learner(review_loaders(long_reviews()), to_long(tiny(), 50, 8)),
            "at most 50",
        ),
    ],
)
def test_refusals(call, message):
    with pytest.raises(MLTrainError, match=message):
        call()


def encoder(**settings):
    torch.manual_seed(0)
    model = SequenceEncoder(EncoderConfig(n_tokens=25, width=16, **settings)).eval()
    for param in model.parameters():
        torch.nn.init.normal_(param, std=0.3)
    return model


@pytest.mark.parametrize("window", [2, 6, 16])
def test_the_built_in_window_is_full_attention_under_a_band(window):
    model, batch = encoder(window=window, repeat_bias=False), padded([23, 11, 4, 2])
    full, ids, real = encoder(repeat_bias=False), batch["input_ids"], batch["attention_mask"] == 1
    far = (torch.arange(23)[:, None] - torch.arange(23)).abs() > window // 2
    for block in full.blocks:
        block.register_forward_pre_hook(lambda _, a: (a[0], a[1].masked_fill(far, -3e4), *a[2:]))
    found, expected = (m(ids, real)["logits"][real] for m in (model, full))
    torch.testing.assert_close(found, expected)
    slopes = [
        torch.autograd.grad(x.square().sum(), m.parameters())
        for x, m in [(found, model), (expected, full)]
    ]
    torch.testing.assert_close(*slopes, atol=1e-3, rtol=1e-3)
    x = torch.randn(4, 23, 16)
    packed = model.run_blocks(x, real, plan_packing(real, 16, always=True))
    torch.testing.assert_close(packed[real], model.run_blocks(x, real)[real])


def test_repeats_count_within_the_window():
    repeats, ids = encoder().head.repeats, torch.randint(5, 9, (1, 30))
    x, near = torch.randn(1, 16), ids[:, 10:19]
    found = repeats_within(
        repeats, torch.zeros(1, 25), x, ids, ids > 0, torch.tensor([14]), reach=4
    )
    torch.testing.assert_close(
        found, repeats(torch.zeros(1, 25), x, near, near > 0, torch.tensor([4]))
    )


def test_with_a_window_work_and_saved_activations_grow_linearly():
    def cost(model, length):
        sizes = []
        with (
            torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH),
            FlopCounterMode(display=False) as counter,
            torch.autograd.graph.saved_tensors_hooks(
                lambda x: sizes.append(x.nbytes) or x, lambda x: x
            ),
        ):
            model(torch.randint(25, (1, length)))
        return torch.tensor([counter.get_total_flops(), sum(sizes)])

    assert (cost(encoder(window=32), 1024) / cost(encoder(window=32), 256) < 4.05).all()
    assert (cost(encoder(), 1024) / cost(encoder(), 256) > 10).all()


def test_long_histories_get_a_window_and_every_answer_allows_for_it(shoppers):
    events = shoppers.assign(customer_id=pd.factorize(shoppers["customer_id"])[0] % 4)
    dls = shopper_loaders(events, max_len=2000, bs=1, valid_pct=0.25)
    assert masked_learner(dls).model.config.window == 256
    learn = masked_learner(dls, config=dict(window=8, width=32), seed=0)
    before = learn.validate()[0]
    learn.fit_one_cycle(4)
    assert learn.validate()[0] < before and learn.check().findings == []
    loaded, part = load_pretrained(learn.save_pretrained("long")), events[:60].assign(customer_id=0)
    assert loaded.model.config.window == 8
    scores = loaded.score(part)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mltrain.objectives.guesses._field_of_view", lambda model: 10**6)
        pd.testing.assert_frame_equal(scores, learn.score(part), atol=1e-4)


@pytest.mark.slow
def test_a_window_exports_to_onnx_and_a_longformer_is_refused_at_once(shoppers):
    learn = masked_learner(
        shopper_loaders(shoppers[:300]), config=dict(window=4, width=8, n_layers=1)
    )
    assert (
        learn.export_onnx("window.onnx").stat().st_size
    )  # It is compared with torch before it is kept.
    with pytest.raises(MLTrainError, match="Longformer cannot"):
        classifier_learner(review_loaders(), to_long(tiny(), 64, 8)).export_onnx("long.onnx")
