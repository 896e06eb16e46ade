from pathlib import Path

import numpy as np
import onnxruntime
import pandas as pd
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from helpers import (
    VOCAB,
    OwnLoss,
    Probe,
    Tiny,
    changed,
    counting_rows,
    loaders,
    own_mask,
    shopper_loaders,
    weights,
)
from hub import ARCHITECTURES, review_loaders, reviews, saved, tiny, word_pieces
from sklearn.metrics import f1_score
from torch.utils.data import DataLoader

from mltrain.all import (
    SGD,
    BCEWithLogitsLossFlat,
    DataLoaders,
    F1Score,
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
    masked_learner,
    simulate_shoppers,
)
from mltrain.models.headed import POOLS, Head, HeadConfig, make_pool

TEXTS = ["the plot was very very very very dull", "the cast was good", "the film was very bad"]


def trained(*args, epochs=6, **options):
    learn = classifier_learner(*args, seed=0, precision="fp32", **options)
    learn.fine_tune(epochs, 5e-3, lr_mult=2)
    return learn


def numbers(table):
    return table.select_dtypes("float").to_numpy()


LABELS = {
    "text": lambda t: t["label"],
    "bool": lambda t: t["label"] == "yes",
    "three": lambda t: t["thing"].map({"film": 30, "plot": -1, "cast": 7}),
    "dates": lambda t: pd.to_datetime(t["label"].map({"yes": "2024-01-01", "no": "2020-05-05"})),
    "several": lambda t: [sorted([a, b]) for a, b in zip(t["label"], t["thing"], strict=True)],
    "number": lambda t: t["label"].map({"yes": 250_000.5, "no": 150_000.0}),
}


@pytest.mark.slow
@pytest.mark.parametrize("pool", [None, "mean"])
@pytest.mark.parametrize("kind", LABELS)
def test_labels_of_any_type_are_learned_and_given_back_in_input_order(kind, pool):
    table = reviews().assign(label=LABELS[kind])
    learn = trained(
        review_loaders(table),
        tiny(initializer_range=0.15),
        pool,
        epochs=16 if kind == "several" else 8,
    )
    new = reviews(12, seed=5).assign(label=LABELS[kind]).set_axis(range(50, 38, -1))
    found = learn.predict(new)
    if kind == "number":
        np.testing.assert_allclose(found["label"], new["label"], atol=20_000)
    else:
        pd.testing.assert_series_equal(found["label"], new["label"])
    score = learn.validate(dl=learn.dls.test_dl(new, with_labels=True))[1]
    assert score == pytest.approx(
        (found["label"] - new["label"]).abs().mean() if kind == "number" else 1, 1e-4
    )
    loaded = load_pretrained(learn.save_pretrained("saved")).predict(new)
    np.testing.assert_allclose(numbers(loaded), numbers(found), 1e-5)
    if pool is None:
        pipeline = transformers.pipeline("text-classification", "saved", top_k=None)
        theirs = {row["label"]: row["score"] for row in pipeline([new["text"].iloc[0]])[0]}
        ours = {
            name.removeprefix("prob_"): x for name, x in found.filter(like="prob_").iloc[0].items()
        }
        assert theirs == pytest.approx(ours or {"value": found["label"].iloc[0]}, 1e-4)


@pytest.mark.parametrize("pool", POOLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_pooling_ignores_padding_on_either_side_and_is_stable_in_half_precision(pool, dtype):
    head, x = Head(HeadConfig(4, 3, pool, dropout=0)), (torch.randn(1, 3, 4) * 5000).to(dtype)
    for param in head.pool.parameters():
        param.data += torch.randn_like(param) / 10
    padded = F.pad(x, (0, 0, 2, 1), value=torch.inf).requires_grad_()
    with torch.autocast("cpu", dtype):
        found = head(padded, padded[..., 0].isfinite())
    torch.testing.assert_close(found, head(x.float(), torch.ones(1, 3).bool()))
    found.sum().backward()
    assert all(p.grad.isfinite().all() for p in [padded, *head.parameters()])


def test_pooling_equals_its_formula():
    x, real = torch.randn(1, 5, 3), torch.ones(1, 5).bool()
    y = x.clamp(min=1e-6)
    gem = torch.cat([F.avg_pool1d(y.mT**3, 5)[..., 0] ** (1 / 3), (y**4).sum(1) / (y**3).sum(1)], 1)
    expected = {
        "first": x[:, 0],
        "mean": x.mean(1),
        "max": x.amax(1),
        "attention": x.mean(1),
        "gem": gem,
    }
    torch.testing.assert_close({name: make_pool(name, 3)[0](x, real) for name in POOLS}, expected)


def test_user_3s_head_reads_the_last_two_layers_and_learns_its_exponents():
    learn = trained(review_loaders(), tiny("Roberta"), "gem")
    model, batch = learn.model.eval(), word_pieces()(TEXTS[:1], return_tensors="pt")
    states = torch.cat(model.body(**batch, output_hidden_states=True).hidden_states[-2:], 2)
    (logit,) = model.head.out(model.head.pool(states, batch["attention_mask"].bool()))[0].tolist()
    assert learn.predict(TEXTS)["prob_yes"][0] == pytest.approx(1 / (1 + np.exp(-logit)), 1e-4)
    assert all(0 < abs(p - 3) < 2 for p in model.head.pool.parameters())
    learn.freeze()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.requires_grad} == {
        "head"
    }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pool"), [*((name, None) for name in ARCHITECTURES), *((None, p) for p in POOLS)]
)
def test_a_prediction_depends_on_neither_padding_nor_its_batch(name, pool):
    dls = review_loaders(tokenizer=None if name else "words")
    learn = classifier_learner(
        dls, name and tiny(name, initializer_range=0.3), pool, precision="bf16"
    )
    learn.fine_tune(1)
    alone = pd.concat([learn.predict(text) for text in TEXTS])
    np.testing.assert_allclose(numbers(learn.predict(TEXTS)), numbers(alone), atol=1e-5)
    assert alone["prob"].nunique() == 3


def test_smoothing_weights_and_accumulation_equal_plain_torch_on_one_batch():
    table = reviews(24).assign(label=["yes"] * 6 + ["no"] * 18)
    model = tiny(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    options = dict(label_smoothing=0.1, class_weights="balanced", accumulate=5, clip=None)
    learn = classifier_learner(
        review_loaders(table, bs=5, valid_pct=0), model, opt_func=SGD, precision="fp32", **options
    )
    logits = learn.model(
        **word_pieces()(list(table["text"]), padding=True, return_tensors="pt")
    ).logits
    loss = F.cross_entropy(
        logits, torch.tensor([1] * 6 + [0] * 18), torch.tensor([2 / 3, 2]), label_smoothing=0.1
    )
    params = list(learn.model.parameters())
    expected = [
        (p - grad).detach()
        for p, grad in zip(params, torch.autograd.grad(loss, params), strict=True)
    ]
    learn.fit(1, 1.0)
    torch.testing.assert_close(params, expected, atol=1e-5, rtol=0)


def test_get_preds_is_in_order_and_fastais_metrics_work():
    dls = review_loaders()
    learn = trained(dls, tiny(), epochs=2, metrics=F1Score())
    probs, targets, guesses, losses = learn.get_preds(with_decoded=True, with_loss=True)
    texts = reviews()["text"][dls.valid_ds.ids]
    assert targets.equal(dls.valid_ds.labels) and learn.get_preds(0)[1].equal(dls.train_ds.labels)
    np.testing.assert_allclose(probs, learn.predict(texts)[["prob_no", "prob_yes"]], atol=1e-6)
    torch.testing.assert_close(learn.get_preds(dl=dls.test_dl(texts)), (probs, None))
    assert list(learn.validate()) == pytest.approx(
        [losses.mean().item(), f1_score(targets.numpy(), guesses.numpy())], 1e-5
    )
    assert learn.show_results(max_n=3)["text"].equals(texts[:3])
    with pytest.warns(MLTrainWarning, match="empty"):
        assert learn.predict(["good", "", "bad"])["label"].isna().tolist() == [False, True, False]


@pytest.fixture(scope="module")
def buyers():
    events = simulate_shoppers(80)
    late = events.groupby("customer_id")["time"].max()
    return (
        events,
        (late > late.median()).rename("active"),
        events["time"].max() + pd.Timedelta(days=1),
    )


@pytest.mark.slow
def test_events_from_any_form_of_the_encoder_which_stays_as_it_was(buyers):
    events, labels, until = buyers
    encoder = masked_learner(shopper_loaders(events, max_len=8, time_features=True))
    before, folder = weights(encoder.model), encoder.save_pretrained("encoder")
    dls = shopper_loaders(events, labels=labels, until=until, tokenizer=folder, bs=8)
    first, *others = [trained(dls, source, epochs=3) for source in (folder, encoder, encoder.model)]
    assert not changed(encoder.model, before) and not any(
        changed(o.model, weights(first.model)) for o in others
    )
    backwards = events.sort_values("customer_id", ascending=False, kind="stable")
    found = first.predict(backwards)
    assert list(found.index) == list(backwards["customer_id"].unique())
    assert (found["label"] == labels[found.index]).mean() > 0.85  # Only the timing can tell.
    one = events[events["customer_id"] == events["customer_id"].mode()[0]]
    alone = load_pretrained(first.save_pretrained("saved")).predict(one)
    np.testing.assert_allclose(numbers(alone), numbers(found.loc[alone.index]), atol=1e-5)
    for row in (one.index[1], one.index[-1]):  # The first window counts, and the last.
        assert len(one) > 24 and not first.predict(
            one.assign(amount=one["amount"].mask(one.index == row, 99))
        ).equals(alone)
    moved = events["customer_id"] == one["customer_id"].iloc[0]
    later = events.assign(time=events["time"].mask(moved, until))
    with pytest.warns(MLTrainWarning, match="not before .* pass until="):
        after = first.predict(later)
    assert list(after.index[after["label"].isna()]) == list(alone.index)
    pd.testing.assert_series_equal(
        after["prob"].dropna(), first.predict(events[~moved])["prob"], atol=1e-5
    )
    scored = first.dls.test_dl(
        events.assign(label=events["customer_id"].map(labels)), with_labels=True
    )
    assert first.validate(dl=scored)[1] == pytest.approx(
        (found["label"] == labels[found.index]).mean()
    )
    with pytest.raises(MLTrainError, match="scaling differ"):
        classifier_learner(
            shopper_loaders(
                events.assign(amount=1.0), labels=labels, tokenizer=dls.tokenizer.vocab
            ),
            folder,
        )


class Headless(Tiny):
    def forward(self, ids):
        return self.hidden(ids)


def labelled_rows(seed=0):
    rows = counting_rows(seed=seed)
    return rows, (rows[:, 0] > 11).long()


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, 4])
@pytest.mark.parametrize("form", ["logits", "hidden", "input_fn", "arrays"])
def test_a_model_and_loaders_of_ones_own(form, lora):
    (rows, labels), kind = (
        labelled_rows(),
        {"hidden": Headless, "input_fn": OwnLoss}.get(form, Tiny),
    )
    dl, model, options = (
        DataLoader(list(zip(rows, labels, strict=True)), 8, shuffle=True),
        kind(),
        {},
    )
    dls = DataLoaders(dl, DataLoader(dl.dataset, 8))
    if form == "input_fn":
        masked_learner(loaders(), model, mask_fn=own_mask)
        options = {"input_fn": lambda x: dict(input_data=x.float(), attention_mask=x > 0)}
    elif form == "arrays":
        dls = SequenceDataLoaders.from_tensors(rows, labels=labels, vocab=VOCAB, bs=8)
    elif form == "logits":
        masked_learner(loaders(), model, VOCAB)
    before = weights(model)
    learn = trained(
        dls, model, "gem", lora, vocab=VOCAB if form == "hidden" else None, epochs=12, **options
    )
    probs, targets = learn.get_preds(0 if form == "arrays" else 1)
    assert (probs.argmax(1) == targets).float().mean() > 0.9 and not changed(model, before)
    loaded = load_pretrained(learn.save_pretrained("saved"), kind(), **options)
    if form == "input_fn":
        torch.testing.assert_close(loaded.get_preds(dl=dls.valid)[0], probs, atol=1e-4, rtol=0)
    else:
        np.testing.assert_allclose(
            numbers(loaded.predict(rows)), numbers(learn.predict(rows)), atol=1e-4
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "pool"),
    [("Bert", None), ("DistilBert", None), ("ModernBert", None), ("Roberta", "gem")],
)
def test_lora_with_freezing_lr_find_checkpointing_and_added_tokens(name, pool):
    table = reviews().replace("good", "<good>", regex=True)
    dls, base = review_loaders(table, added_tokens=["<good>"]), saved(model=tiny(name))
    learn = classifier_learner(
        dls, base, pool, lora=2, checkpointing=True, precision="fp32", seed=0
    )
    before = weights(learn.model)
    learn.lr_find(num_it=5, end_lr=1e-3, show_plot=False)
    learn.freeze(), learn.fit(1)
    head = changed(learn.model, before)
    assert head and not any("lora" in n or "token" in n for n in head)
    learn.fine_tune(2)
    moved = changed(learn.model, before) - head
    assert {"lora" in n for n in moved} == {True, False} and all(
        "lora" in n or "trainable_tokens" in n for n in moved
    )
    expected = numbers(learn.predict(table))
    for merge in (False, True):
        learn.save_pretrained("saved", merge=merge)
        loaded = load_pretrained("saved", None if merge else "base")
        np.testing.assert_allclose(numbers(loaded.predict(table)), expected, atol=1e-5)
        if pool is None:
            auto = (
                transformers.AutoModelForSequenceClassification
                if merge
                else peft.AutoPeftModelForSequenceClassification
            )
            ids = transformers.AutoTokenizer.from_pretrained("saved")(
                list(table["text"]), padding=True, return_tensors="pt"
            )
            logits = auto.from_pretrained("saved")(ids["input_ids"], ids["attention_mask"]).logits
            np.testing.assert_allclose(logits.softmax(1).detach(), expected[:, 1:], atol=1e-5)
    assert not list(Path("saved").glob("adapter*"))


def test_an_adapter_needs_the_weights_that_it_was_trained_on():
    learn = trained(review_loaders(), tiny(), lora=True, epochs=1)
    learn.save_pretrained("saved", merge=False)
    assert load_pretrained("saved", tiny()).predict(TEXTS).equals(learn.predict(TEXTS))
    for base, message in [
        (None, "Pass that model"),
        (tiny(initializer_range=0.1), "other weights"),
    ]:
        with pytest.raises(MLTrainError, match=message):
            load_pretrained("saved", base)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"lora": 2}, {"pool": "attention", "lora": 2}])
def test_fine_tune_resumes_to_the_same_bits_and_a_checkpoint_predicts(options):
    def script(cbs=None, **more):
        learn = classifier_learner(
            review_loaders(), tiny(), seed=0, precision="fp32", **options, **more
        )
        learn.fine_tune(2, freeze_epochs=1, cbs=cbs)
        return learn

    with pytest.raises(ZeroDivisionError):
        script(
            Probe(after_loss=lambda cb: 1 / (cb.train_iter - 13)),
            checkpoint_dir="run",
            checkpoint_every=4,
        )
    resumed = script(checkpoint_dir="run")
    assert not changed(resumed.model, weights(script().model))
    assert load_pretrained("run/checkpoint-27").predict(TEXTS).equals(resumed.predict(TEXTS))


def test_whole_numbers_can_be_either_task():
    stars = review_loaders(reviews().assign(label=lambda t: t["text"].str.count("very")))
    prices = review_loaders(reviews().assign(label=range(96)))
    kinds = [
        classifier_learner(dls, tiny(), task=task).task.kind
        for dls, task in [(stars, None), (stars, "regression"), (prices, None)]
    ]
    assert kinds == ["class", "number", "number"] and stars.vocab == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: (review_loaders(label_col=None), {}), "no label"),
        (lambda: (review_loaders(reviews().assign(label="a")), {}), "two classes"),
        (
            lambda: (review_loaders(valid=reviews(2).assign(label="Yes")), {}),
            r"\['Yes'\] are in the validation set",
        ),
        (lambda: (review_loaders(), {"pool": "gme"}), "Did you mean 'gem'"),
        (lambda: (review_loaders(), {"class_weights": {"ye": 2}}), "Did you mean 'yes'"),
        (lambda: (review_loaders(), {"class_weights": [1]}), "for each of"),
        (lambda: (review_loaders(), {"label_smoothing": 1}), "below 1"),
        (lambda: (review_loaders(), {"task": "regression"}), "needs numbers"),
        (lambda: (review_loaders(), {"lora": {"rank": 2}}), "lora=8"),
        (lambda: (review_loaders(), {"lora": {"target_modules": ["absent"]}}), "linear layers"),
        (lambda: (review_loaders(), {"pol": "gem"}), "no setting 'pol'"),
        (lambda: (DataLoaders([labelled_rows()], []), {}), "vocab=.*input_fn"),
    ],
)
def test_bad_settings_are_refused_by_name(attempt, message):
    dls, options = attempt()
    with pytest.raises(MLTrainError, match=message):
        classifier_learner(dls, tiny(), **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", ["standard", "gem and lora", "events", "masked", "words", "masked words"]
)
def test_onnx_agrees_with_torch_at_other_shapes(form, buyers):
    if form == "events":
        dls = shopper_loaders(
            buyers[0], labels=buyers[1], until=buyers[2], max_len=8, time_features=True
        )
        learn = trained(dls, epochs=1, config={"width": 16, "n_layers": 1})
    elif form.endswith("words"):
        factory = masked_learner if "masked" in form else classifier_learner
        learn = factory(review_loaders(tokenizer="words"), config={"width": 16, "n_layers": 1})
    elif form == "masked":
        learn = masked_learner(review_loaders(), tiny())
    else:
        learn = trained(
            review_loaders(), tiny(), *([] if form == "standard" else ["gem", 2]), epochs=1
        )
    session = onnxruntime.InferenceSession(
        load_pretrained(learn.save_pretrained("saved")).export_onnx("out/m.onnx")
    )
    for batch in learn.dls.valid.new(bs=7):
        batch["attention_mask"] = batch["attention_mask"].long()
        inputs = {x.name: batch[x.name] for x in session.get_inputs()}
        (found,) = session.run(["logits"], {name: x.numpy() for name, x in inputs.items()})
        expected = learn.model.eval()(**inputs)
        np.testing.assert_allclose(
            found,
            (expected["logits"] if isinstance(expected, dict) else expected).detach(),
            atol=1e-4,
        )


def test_user_3s_binary_cross_entropy_is_the_default_loss():
    losses = [
        trained(review_loaders(), tiny(), "gem", epochs=1, loss_func=loss).history["loss"]
        for loss in (None, BCEWithLogitsLossFlat())
    ]
    np.testing.assert_allclose(*losses, 1e-4)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda learn: learn.save_pretrained("base", merge=False), "holds the encoder"),
        (lambda learn: learn.fine_tune(1, lr=1e-3), "rate second"),
        (lambda learn: learn.predict("good", "bad"), "one argument"),
        (lambda learn: learn.validate(dl=learn.dls.test_dl(TEXTS)), "with_labels=True"),
        (
            lambda learn: learn.dls.test_dl(reviews(2).assign(label="ye"), with_labels=True),
            "'ye' was not in training",
        ),
        (lambda learn: classifier_learner(learn.dls, learn, pool_layers=9), "more than the model"),
        (
            lambda learn: classifier_learner(learn.dls, learn, loss_func=lambda a: a),
            "its loss failed",
        ),
    ],
)
def test_mistakes_with_a_learner_are_refused_by_name(attempt, message):
    with pytest.raises(MLTrainError, match=message):
        attempt(classifier_learner(review_loaders(), saved(), lora=2))


@pytest.mark.parametrize("name", ["events", "hf", "adapter"])
def test_saved_classifiers_of_format_1_give_the_answers_they_gave(name):
    folder = Path(__file__).parent / "saved/classifiers-v1"
    expected = pd.read_csv(folder / f"{name}.csv", dtype={"label": str})
    base = folder / "hf" if name == "adapter" else None
    found = load_pretrained(folder / name, base).predict(folder / f"{name}.csv")
    np.testing.assert_allclose(found["prob"], expected["prob"].dropna(), atol=1e-4)
