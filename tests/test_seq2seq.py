import json
import random
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import changed, weights
from hub import WORDS, pairs, reviews, saved, tiny, word_pieces
from rouge_score.rouge_scorer import RougeScorer

from mltrain.all import (
    SGD,
    MLTrainError,
    MLTrainWarning,
    Rouge,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
    masked_learner,
    seq2seq_learner,
    to_long,
    to_seq2seq,
)

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
NO_DROPOUT = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)


def pair_loaders(table=None, **options):
    options = dict(tokenizer=word_pieces(), valid_pct=0.3, max_target_len=12) | options
    return SequenceDataLoaders.from_pairs(pairs() if table is None else table, **options)


def existing(kind):
    torch.manual_seed(0)
    settings = dict(vocab_size=len(word_pieces()), d_model=16, pad_token_id=0, eos_token_id=3)
    if kind == "T5":
        settings |= dict(d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
    else:
        for half in ("encoder", "decoder"):
            settings |= {f"{half}_layers": 1, f"{half}_attention_heads": 2, f"{half}_ffn_dim": 32}
        settings |= dict(decoder_start_token_id=3, bos_token_id=2)
    if kind == "LED":
        settings |= dict(attention_window=4, max_encoder_position_embeddings=64)
        settings |= dict(max_decoder_position_embeddings=16)
    config = getattr(transformers, f"{kind}Config")(**settings)
    return getattr(transformers, f"{kind}ForConditionalGeneration")(config)


def converted(architecture="Bert", **changes):
    short = tiny(architecture, **NO_DROPOUT | changes)
    return to_seq2seq(to_long(short, 64, 8, tokenizer=word_pieces()))


@pytest.fixture(scope="module")
def writer():
    dls = pair_loaders(pairs(96).assign(target=lambda t: t["source"].str.split().str[-1] + " film"))
    learn = seq2seq_learner(dls, converted(initializer_range=0.2), seed=0, precision="fp32")
    learn.fine_tune(8, 3e-3)
    return learn


@pytest.mark.parametrize("architecture", ["Bert", "Roberta"])
def test_the_decoder_is_the_encoder_with_a_causal_mask_and_new_cross_attention(architecture):
    short = tiny(architecture, initializer_range=0.5).eval()
    long = to_long(short, 64, 8, tokenizer=word_pieces())
    before = weights(long)
    with pytest.warns(MLTrainWarning, match=r"attention to the source \(4,896 weights"):
        model = to_seq2seq(long)
    assert model.new_weights == [n for n, _ in model.named_parameters() if "crossattention" in n]
    assert not changed(long, before) and not model.training
    ids, causal = torch.randint(5, 25, (1, 9)), torch.full((9, 9), -1e9).triu(1)[None, None]
    torch.testing.assert_close(
        model.decoder(ids).logits, short(ids, causal).logits, atol=1e-4, rtol=0
    )
    block = model.decoder.base_model.encoder.layer[1]
    assert block.crossattention.self.key.weight.equal(block.attention.self.key.weight)
    assert model.encoder(ids)[0].equal(long.longformer(ids)[0])
    for config in (model.config, model.generation_config):
        assert (config.decoder_start_token_id, config.eos_token_id, config.pad_token_id) == (
            2,
            3,
            0,
        )


def test_a_missing_head_and_another_width_are_said_to_be_new():
    with pytest.warns(MLTrainWarning, match="attention to the source and output layer"):
        model = to_seq2seq(saved(), tiny("Roberta", "Model", hidden_size=16))
    assert {"enc_to_dec_proj.weight", "decoder.lm_head.dense.weight"} < set(model.new_weights)
    assert seq2seq_learner(pair_loaders(), model).check().findings == []


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["converted", "T5", "Bart", "LED"])
def test_the_loss_is_transformers_own_over_all_tokens_at_any_batch_size(kind):
    model, dls = converted() if kind == "converted" else existing(kind), pair_loaders(bs=3)
    learn, table = (
        seq2seq_learner(dls, model, precision="fp32"),
        dls.valid_ds.table.iloc[dls.valid_ds.ids],
    )
    source, target = (
        word_pieces()(list(table[n]), padding=True, return_tensors="pt") for n in table
    )
    labels = target.input_ids.masked_fill(target.attention_mask == 0, -100)
    inputs = dict(input_ids=source.input_ids, attention_mask=source.attention_mask)
    if kind in ("converted", "LED"):
        inputs["global_attention_mask"] = F.pad(
            source.input_ids[:, :1] * 0 + 1, (0, source.input_ids.shape[1] - 1)
        )
    expected = model.eval()(
        **inputs, labels=labels[:, int(kind == "converted") :].contiguous()
    ).loss
    assert learn.validate()[0] == pytest.approx(expected.item(), abs=1e-5)

    before = weights(model)
    learn.fine_tune(3, 1e-2)
    assert learn.validate()[0] < expected - 0.3 and not changed(model, before)
    assert learn.check().findings == []
    loaded = load_pretrained(learn.save_pretrained("saved"))
    assert loaded.generate(table, num_beams=2) == learn.generate(table, num_beams=2)


def test_accumulation_and_checkpointing_in_both_halves_change_no_weight():
    results, model, calls = [], converted(), []
    for bs, options in [(64, {}), (4, dict(accumulate=16, checkpointing=True))]:
        learn = seq2seq_learner(
            pair_loaders(bs=bs), model, precision="fp32", opt_func=SGD, **options
        )
        layers = [half.base_model.encoder.layer[0].output for half in learn.model.children()]
        for layer in layers:
            layer.register_forward_pre_hook(lambda m, _: calls.append(m) if m.training else None)
        learn.fit(1, 0.5)
        runs = len(learn.dls.train) * (2 if options else 1)
        assert [calls.count(layer) for layer in layers] == [runs, runs]
        results.append(weights(learn.model))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("checkpointing", [False, True])
def test_freezing_leaves_the_cross_attention_and_the_head_training(checkpointing):
    learn = seq2seq_learner(pair_loaders(), converted(), checkpointing=checkpointing)
    groups = [name for name in learn.show_groups().index if "end" not in name]
    assert groups == [
        *(
            f"{h} {part}"
            for h in ("encoder", "decoder")
            for part in ("embeddings", "block 1", "block 2")
        ),
        "cross-attention and head",
    ]
    before = weights(learn.model)
    learn.freeze()
    learn.fit(1, 1e-2)
    moved = changed(learn.model, before)
    assert {name for name in before if "crossattention" in name and "weight" in name} < moved
    assert all("crossattention" in name or "lm_head" in name for name in moved)
    assert "decoder.lm_head.decoder.weight" not in moved  # It is the decoder's token table.


@pytest.mark.slow
@pytest.mark.parametrize("num_beams", [1, 3])
def test_it_writes_what_plain_transformers_writes_from_the_saved_folder(writer, num_beams):
    texts = ["the plot was very very very great", "", "the cast was dull"]
    written = writer.generate(texts, num_beams=num_beams)
    assert written == ["great film", "", "dull film"]
    folder = writer.save_pretrained("saved")
    model, info = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        folder, output_loading_info=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer(texts[0], return_tensors="pt").input_ids
    found = model.generate(ids, global_attention_mask=(ids == 2).long(), num_beams=num_beams)
    assert tokenizer.decode(found[0], skip_special_tokens=True) == written[0]
    assert not any(info.values())
    assert writer.generate(texts[2], max_new_tokens=1) == ["dull"]


def test_rouge_is_the_librarys_on_the_uncut_targets_and_works_as_a_metric(writer):
    table = pairs(9)
    dl, scorer = writer.dls.test_dl(table, with_labels=True), RougeScorer(["rouge1", "rougeL"])
    scores = [
        scorer.score(*pair) for pair in zip(table["target"], writer.generate(table), strict=True)
    ]
    expected = [sum(s[name].fmeasure for s in scores) / 9 for name in ("rouge1", "rougeL")]
    assert 0.3 < expected[0] < 0.9
    assert writer.rouge(dl=dl)[["rouge1", "rougeL"]].tolist() == pytest.approx(expected)
    scored = seq2seq_learner(writer.dls, writer, metrics=[Rouge(), Rouge("rougeL")])
    assert list(scored.validate(dl=dl.new(bs=4))[1:]) == pytest.approx(expected)
    shown = writer.show_results(max_n=3)
    assert list(shown) == ["source", "target", "generated"] and len(shown) == 3
    assert shown["target"].tolist() == shown["generated"].tolist()


@pytest.mark.slow
def test_it_learns_an_answer_that_lies_beyond_token_512():
    rng, answers, rows = random.Random(0), WORDS[8:12], []
    for _ in range(232):
        words = rng.choices(WORDS[:3], k=rng.randrange(530, 560))
        answer, place = rng.choice(answers), rng.randrange(514, 522)
        words[place : place + 8] = [answer] * 8
        rows.append((" ".join(words), answer))
    short = tiny(
        num_hidden_layers=1, max_position_embeddings=512, initializer_range=0.1, **NO_DROPOUT
    )
    model = to_seq2seq(to_long(short, 1024, 8, tokenizer=word_pieces()))
    dls = pair_loaders(rows[:200], tokenizer=model.tokenizer, bs=4, valid_pct=0)
    learn = seq2seq_learner(dls, model, seed=0, precision="fp32")
    learn.fit_one_cycle(3, 5e-3)
    sources, right = zip(*rows[200:], strict=True)
    assert (pd.Series(learn.generate(list(sources))) == list(right)).mean() > 0.9


def test_added_tokens_reach_both_halves_and_the_saved_folder():
    table = pairs().assign(target="<new> film")
    learn = seq2seq_learner(pair_loaders(table, tokenizer=saved(), added_tokens=["<new>"]), "base")
    learn.fine_tune(6, 1e-2)
    loaded = load_pretrained(learn.save_pretrained("saved"))
    assert loaded.generate("the film") == ["<new> film"]
    assert loaded.model.config.encoder.vocab_size == len(word_pieces()) + 1


def test_a_tokenizer_without_a_mask_token_serves_but_not_for_pretraining():
    tokenizer = transformers.T5Tokenizer(extra_ids=0).train_new_from_iterator(
        WORDS, 40, show_progress=False
    )
    dls = pair_loaders(tokenizer=tokenizer, max_target_len=30)
    assert (
        dls.valid_ds.places[0].tolist()
        == tokenizer(pairs()["target"][dls.valid_ds.ids[0]]).input_ids
    )
    with pytest.raises(MLTrainError, match="no mask token"):
        SequenceDataLoaders.from_texts(reviews(), tokenizer=tokenizer)


def test_json_lines_two_source_columns_and_separate_limits():
    rows = [
        dict(q=f"who {'is ' * i}", doc="the film was good . " * (i + 1), y="so " * i)
        for i in range(6)
    ]
    Path("pairs.jsonl").write_text("\n".join(map(json.dumps, rows)) + "\n\n")
    with pytest.warns(
        MLTrainWarning, match="1 of 6 texts that are empty.*2 of 5 targets.*Cut 4 of 5"
    ):
        dls = pair_loaders(
            "pairs.jsonl",
            source_col=["q", "doc"],
            target_col="y",
            max_len=16,
            max_target_len=5,
            valid_pct=0,
        )
    batch = dls.train.one_batch()
    assert (batch["input_ids"].shape[1], batch["labels"].shape[1]) == (16, 5)
    assert (batch["labels"] == 3).sum(1).tolist() == [1] * 5 and batch["token_type_ids"].any()
    learn = seq2seq_learner(dls, converted(), config=dict(attention_window=4), hidden_dropout=0.2)
    assert len(learn.generate([("who", "the film")])) == 1
    halves = learn.model.config.encoder, learn.model.config.decoder
    assert halves[0].attention_window == [4, 4] and halves[1].hidden_dropout_prob == 0.2


def test_a_saved_writer_of_format_1_writes_what_it_wrote():
    folder = Path(__file__).parent / "saved/seq2seq-v1"
    expected = pd.read_csv(folder / "written.csv")
    assert load_pretrained(folder / "model").generate(expected) == expected["generated"].tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: seq2seq_learner(
                pair_loaders(pairs().assign(target="so " * 30), max_target_len=40), existing("LED")
            ),
            "target has 32 tokens.*at most 16.*max_target_len=16",
        ),
        (
            lambda: seq2seq_learner(
                pair_loaders(pairs().assign(source=lambda t: t["source"] + " so" * 70)), converted()
            ),
            "at most 64",
        ),
        (
            lambda: seq2seq_learner(pair_loaders(), converted()).generate("so", max_new_tokens=99),
            "64 pos",
        ),
        (lambda: seq2seq_learner(pair_loaders(), converted()).generate("so", beams=2), "beams"),
        (lambda: seq2seq_learner(pair_loaders(valid_pct=0), converted()).rouge(), "no targets"),
        (lambda: seq2seq_learner(pair_loaders(tokenizer="words"), converted()), "not encoded as"),
        (lambda: seq2seq_learner(SequenceDataLoaders.from_texts(reviews())), "from_pairs"),
        (lambda: classifier_learner(pair_loaders()), "seq2seq_learner"),
        (lambda: masked_learner(pair_loaders()), "seq2seq_learner"),
        (lambda: pair_loaders(target_col="summary"), "no column 'summary'"),
        (lambda: pair_loaders(max_target_len=2), "no room"),
        (lambda: to_seq2seq(tiny("DistilBert")), "cannot be a decoder"),
        (lambda: to_seq2seq(tiny(), tiny(size=50)), "one tokenizer"),
        (lambda: to_seq2seq(existing("T5")), "already"),
        (lambda: Rouge("rouge-1"), "Did you mean 'rouge1'"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(MLTrainError, match=message):
        call()
