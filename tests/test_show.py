"""What is drawn is what is so, and users' text stays as typed."""

import re
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import VOCAB, OwnLoss, Spy, Tiny, changed, loaders, own_mask, shopper_loaders, weights
from hub import review_loaders, reviews, tiny, word_pieces
from matplotlib.colors import to_rgb
from sklearn.metrics import confusion_matrix

from mltrain.all import (
    ClassificationInterpretation,
    CrossEntropyLossFlat,
    Learner,
    MaskTokensCallback,
    MLTrainError,
    SequenceDataLoaders,
    Spans,
    classifier_learner,
    masked_learner,
    seq2seq_learner,
    show_masks,
    to_long,
)
from mltrain.show.effects import plot_effects
from mltrain.show.trials import plot_curves

ODD = ["<script>alert(1)</script>", "$x$", "_a", r"$\bad{$"]


def odd_events():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"id": np.arange(400) // 8, "token": rng.choice(ODD, 400)})
    return table.assign(_cost=rng.integers(1, 9, 400), label=[ODD[i % 4] for i in table["id"]])


def series_loaders(**options):
    steps = np.arange(20)[:, None] / [3, 5] + np.arange(30)[:, None, None]
    return SequenceDataLoaders.from_tensors(None, 100 * np.sin(steps), bs=4, **options)


def drawn_texts(ax):
    """Fails if matplotlib takes any text for broken mathematics."""
    ax.figure.canvas.draw()
    texts = ax.figure.findobj(plt.Text)
    assert not any(
        plt.matplotlib.cbook.is_math_text(t.get_text()) and "mathdefault" not in t.get_text()
        for t in texts
    )
    return {text.get_text().replace(r"\$", "$") for text in texts}


@pytest.mark.parametrize("own", [False, True])
def test_the_masks_shown_are_those_of_the_next_training_batch(own):
    backwards = dict(mask_fn=lambda batch: dict(reversed(own_mask(batch).items())))
    how = backwards if own else dict(vocab=VOCAB, p=0.6)
    learn = masked_learner(loaders(32, shuffle=False), OwnLoss() if own else Tiny(), **how)
    learn.fit(1)
    table = learn.show_masks(32).table
    learn.fit(1, cbs=(spy := Spy()))
    (seen, *_), (labels, *_) = spy.seen[0]
    original = next(iter(learn.dls.train))
    for row in table.itertuples():
        place = row.row, row.position
        assert (int(row.text), int(row.seen)) == (original[place], seen[place])
        kind = "hidden" if seen[place] == 1 else "kept" if row.text == row.seen else "replaced"
        assert row.mark == ("" if labels[place] == -100 else kind)
        assert not own or float(row.amounts) == pytest.approx(original[place] / 10)
    assert len(table) == (original != 0).sum()
    assert len(set(table["mark"])) == (2 if own else 4)
    assert (table["mark"] != "").sum() == (labels != -100).sum()


def test_masks_show_true_amounts_and_other_settings_change_nothing(shoppers):
    learn = masked_learner(dls := shopper_loaders(shoppers))
    table, first = learn.show_masks(1, 64, p=1, strategy=Spans(2)).table, dls.show_batch(1, 64)
    assert [f"{row.text} ({row.amounts})" for row in table.itertuples()] == first.iloc[0].tolist()
    assert (table["mark"] != "").all() and learn.mask_tokens.p == 0.3
    stock = Learner(loaders(), Tiny(), CrossEntropyLossFlat(), cbs=MaskTokensCallback(VOCAB))
    assert "■" in repr(show_masks(stock, 8))


def test_results_are_the_models_guesses_under_the_validation_masks(trained):
    table = trained.show_results(max_n=10**4, k=2)
    probs, truth = trained.get_preds(dl=[next(iter(trained.dls.valid))])
    assert table["true"].tolist() == trained.tokenizer.decode(truth[: len(table)])
    best = probs[: len(table)].max(1)
    firsts = [
        f"{name} {p:.0%}"
        for name, p in zip(trained.tokenizer.decode(best.indices), best.values, strict=True)
    ]
    assert [guesses.split(", ")[0] for guesses in table["guesses"]] == firsts
    assert ((table["right"] == "✓") == (best.indices == truth[: len(table)]).numpy()).all()
    errors = (table["amount"].astype(float) - table["expected"].astype(float)).abs()
    assert errors.median() < table["amount"].astype(float).median() / 2
    assert len(masked_learner(loaders(), OwnLoss(), mask_fn=own_mask).show_results(max_n=3)) == 3


def test_series_are_curves_in_the_users_units_with_the_hidden_stretches_shaded():
    learn = masked_learner(dls := series_loaders(), strategy=Spans(3), seed=0)
    ax, plain = learn.show_masks(2)[0], dls.show_batch(2)[0]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), plain.lines[0].get_ydata())
    assert 90 < ax.lines[0].get_ydata().max() < 100.1
    learn.fit(1, cbs=(spy := Spy()))
    hidden = spy.seen[0][1][1][0].isfinite().any(1).nonzero()[:, 0].tolist()
    shaded = [i for i in range(20) if any(0 < i - p.get_x() < p.get_width() for p in ax.patches)]
    assert shaded == hidden != []
    own = plt.subplots()[1]
    assert (
        learn.show_results(ax=own) == [own]
        and [line.get_marker() for line in own.lines].count("x") == 2
    )


def test_the_summary_agrees_with_pandas(shoppers):
    events = shoppers.assign(valid=pd.factorize(shoppers["customer_id"])[0] < 60)
    events.loc[events.index[events["valid"]][:7], "token"] = "never seen"
    with pytest.warns(UserWarning):
        summary = shopper_loaders(events, valid_col="valid", max_len=20).summary()
    part, found = events[events["valid"]], summary.table["validation"]
    sizes = part.groupby("customer_id").size()
    assert found["events"] == f"{len(part):,}" and found["longer than max_len=20"] == str(
        (sizes > 20).sum()
    )
    assert found["length: median (range)"] == f"{sizes.median():g} ({sizes.min()} to {sizes.max()})"
    assert found["events with a token known from training"] == f"{1 - 7 / len(part):.1%}"
    assert found["amount: median (range)"].startswith(f"{part['amount'].median():.4g} (")
    assert "never seen" in repr(summary)


def test_a_batch_shows_its_labels_for_every_task():
    table = review_loaders().show_batch(3, 20)
    assert all(
        ("good" in row or "great" in row) == (row[-1] == "yes") for row in table.values.tolist()
    )
    pairs = SequenceDataLoaders.from_pairs([("a b", "c d"), ("a", "c d")], valid_pct=0)
    rows = [dict(question="who ?", context=f"{'so ' * i}ada flew", answers="ada") for i in range(3)]
    tags = SequenceDataLoaders.from_conll(
        pd.DataFrame({"tokens": [["a", "b"]], "tags": [["X", "Y"]]}), valid_pct=0
    )
    found = [
        dls.show_batch()["label"][0] for dls in (pairs, SequenceDataLoaders.from_squad(rows), tags)
    ]
    assert found == ["c d", "ada", "X, Y"] and "target length" in pairs.summary().table.index


def test_groups_show_the_rates_of_the_last_fit_and_the_history_spans_fits(shoppers):
    learn = masked_learner(shopper_loaders(shoppers[:3000]), lr=0.002)
    assert learn.show_groups()["lr"].tolist() == [0.002] * 4
    learn.fit(1, 1e-3)
    learn.fit(2, slice(1e-5, 1e-2))
    assert learn.show_groups()["lr"].tolist() == pytest.approx([1e-5, 1e-4, 1e-3, 1e-2])
    assert learn.show_groups(slice(1.0))["lr"].tolist() == [0.1, 0.1, 0.1, 1.0]
    losses, rates, norms = learn.plot_history()
    assert {"loss", "token loss", "value loss", "validation"} < drawn_texts(losses)
    assert rates.lines[0].get_ydata().tolist() == learn.history["lr"].tolist()
    assert norms.lines[1].get_xdata()[0] == len(learn.dls.train) + 0.5
    valid = learn.recorder.plot_loss(skip_start=0, ax=plt.subplots()[1]).lines[1].get_ydata()
    assert list(valid) == pytest.approx(learn.history["valid_loss"].dropna()[1:].tolist())


def test_the_map_is_the_pca_of_the_embeddings(trained, shoppers):
    vectors = trained.embed(shoppers[:900]).to_numpy()
    expected = np.linalg.svd(vectors - vectors.mean(0), full_matrices=False)
    points = trained.plot_embeddings(shoppers[:900], method="pca").collections[0].get_offsets()
    np.testing.assert_allclose(abs(points), abs(expected.U * expected.S)[:, :2], atol=1e-3)
    assert shoppers["token"].mode()[0] in drawn_texts(trained.plot_embeddings(max_n=12))


def test_surprise_is_that_of_score(trained, shoppers):
    one = shoppers[shoppers["customer_id"] == shoppers["customer_id"][0]]
    heights = [bar.get_height() for bar in trained.plot_surprise(shoppers[:200], id=0).patches]
    assert heights == pytest.approx(trained.score(one)["surprise"].tolist(), abs=1e-4)


@pytest.mark.parametrize("kind", ["sdpa", "eager", "long"])
def test_attention_is_what_transformers_reports(kind):
    model, text = tiny(initializer_range=0.5), "the film was very very good"
    ids, eager = word_pieces()(text, return_tensors="pt").input_ids, tiny(initializer_range=0.5)
    eager.set_attn_implementation("eager")
    expected = eager.eval()(ids, output_attentions=True).attentions[1][0, 0].detach()
    model = {"sdpa": model, "eager": eager, "long": to_long(model, 64, 16)}[kind]
    learn = masked_learner(review_loaders(label_col=None), model)
    ax = learn.plot_attention(text, block=2, head=1)
    np.testing.assert_allclose(ax.images[0].get_array(), expected, atol=1e-4)
    assert [label.get_text() for label in ax.get_yticklabels()][1:3] == ["the", "film"]


def test_attention_is_drawn_for_every_kind_of_model(shoppers):
    pairs = SequenceDataLoaders.from_pairs(reviews(), "text", "label", word_pieces())
    learners = [
        masked_learner(shopper_loaders(shoppers, max_len=20), config=dict(window=6)),
        masked_learner(loaders(), OwnLoss(), mask_fn=own_mask),
        masked_learner(series_loaders()),
        classifier_learner(review_loaders(), to_long(tiny(), 64, 4), lora=2),
        seq2seq_learner(pairs),
        classifier_learner(
            SequenceDataLoaders.from_events(
                odd_events(), "id", "token", label_col="label", max_len=4
            )
        ),
    ]
    grids = [learn.plot_attention().images[0].get_array() for learn in learners]
    for grid in grids:
        np.testing.assert_allclose(grid.sum(1), 1, atol=1e-4)
    assert not np.triu(grids[0], 4).any() and np.diagonal(grids[0], 3).all()
    with pytest.raises(MLTrainError, match="block from 1 to 2"):
        learners[0].plot_attention(block=3)


@pytest.mark.parametrize("texts", [False, True])
def test_fastais_interpretation_works(texts, monkeypatch, capsys):
    events = SequenceDataLoaders.from_events(
        odd_events(), "id", "token", label_col="label", valid_pct=0.4
    )
    learn = classifier_learner(review_loaders(label_col="thing") if texts else events, seed=0)
    interp, shown = ClassificationInterpretation.from_learner(learn), []
    probs, truth = learn.get_preds()
    assert (interp.confusion_matrix() == confusion_matrix(truth, probs.argmax(1))).all()
    interp.plot_confusion_matrix()
    assert set(learn.dls.vocab) < drawn_texts(plt.gca())
    monkeypatch.setattr("IPython.display.display", shown.append)
    monkeypatch.setattr("mltrain.learner.data_loaders.display", shown.append)
    interp.plot_top_losses(3), interp.show_results([2, 0]), interp.print_classification_report()
    losses, worst = (-probs.gather(1, truth[:, None])[:, 0].log()).topk(3)
    assert shown[0]["loss"].tolist() == pytest.approx(losses.tolist(), abs=1e-5)
    assert shown[0]["true"].tolist() == [learn.dls.vocab[i] for i in truth[worst]]
    assert shown[0]["predicted"].tolist() == [learn.dls.vocab[i] for i in probs.argmax(1)[worst]]
    assert not texts or all(row.true in row.input for row in pd.concat(shown).itertuples())
    assert "precision" in capsys.readouterr().out and interp.most_confused()


def test_users_text_stays_as_typed_and_looking_changes_nothing():
    events = odd_events()
    dls = SequenceDataLoaders.from_events(events, "id", "token", value_cols="_cost")
    learn = masked_learner(dls, seed=0)
    before, state = weights(learn.model), torch.get_rng_state()
    tables = [
        dls.show_batch(),
        learn.show_masks(),
        learn.show_results(max_n=30),
        learn.score(events[:9]),
    ]
    for shown in [*tables, learn.fill_mask([None, "_a"]).sort_values("prob")]:
        html = shown._repr_html_()
        assert "<script>" not in html and "&lt;script&gt;" in html and "mathjax_ignore" in html
    color = events.groupby("id")["label"].first()
    for ax in [
        learn.plot_embeddings(),
        learn.plot_embeddings(dls.train, color=color, method="pca"),
        learn.plot_attention(ODD),
        learn.plot_surprise(ODD),
    ]:
        assert set(ODD[1:]) < drawn_texts(ax)
    assert not changed(learn.model, before) and torch.get_rng_state().equal(state)
    assert dls.train.epoch == 0


def test_several_labels_have_top_losses_and_no_confusion_matrix():
    table = reviews(40).assign(label=lambda t: t["label"] + ";" + t["thing"])
    learn = classifier_learner(review_loaders(table, label_delim=";"))
    (interp := ClassificationInterpretation.from_learner(learn)).plot_top_losses(2)
    with pytest.raises(MLTrainError, match="one class for each row"):
        interp.confusion_matrix()


def test_a_column_colours_by_id_and_keys_that_fit_nothing_are_refused(trained, shoppers):
    some = shoppers[:900].assign(n=lambda t: t.groupby("customer_id")["amount"].transform("size"))
    dots = trained.plot_embeddings(some, color="n", method="pca").collections[0]
    assert dots.get_array().tolist() == some.drop_duplicates("customer_id")["n"].tolist()
    with pytest.raises(MLTrainError, match="keys such as"):
        trained.plot_embeddings(color={"nothing": 1})


def test_the_loss_plots_say_what_to_type_and_outlast_lr_find():
    learn = masked_learner(loaders(32), Tiny(), VOCAB)
    for advice in ("fit_one_cycle\\(3\\)\\.$", "plot_lr_find"):
        for plot in (learn.plot_loss, learn.plot_history):
            with pytest.raises(MLTrainError, match=advice):
                plot()
        with pytest.raises(MLTrainError, match="fit_one_cycle"):
            learn.recorder.plot_loss()
        learn.lr_find(num_it=8, show_plot=False)
    learn.recorder.plot_lr_find(skip_end=0)
    learn.fit(1), learn.fit(2)
    before = [line.get_xydata() for line in learn.plot_loss().lines]
    learn.lr_find(num_it=8, show_plot=False)
    for line, points in zip(learn.plot_loss().lines, before, strict=True):
        np.testing.assert_allclose(line.get_xydata(), points, rtol=1e-4)


def written(ax):
    return " ".join(" ".join(sorted(drawn_texts(ax))).split())


def test_a_plot_of_one_id_says_so_and_takes_another(trained, shoppers):
    three, last = shoppers[shoppers["customer_id"] < 3], shoppers[shoppers["customer_id"] == 2]
    for plot in (trained.plot_surprise, trained.plot_attention):
        with pytest.warns(UserWarning, match="first of 3 ids.*id=1"):
            assert "first of 3 ids" in written(plot(three))
        with pytest.raises(MLTrainError, match="id 7 is not in the data"):
            plot(three, id=7)
    with warnings.catch_warnings(action="error"):
        bars, grid = trained.plot_surprise(three, id=2), trained.plot_attention(three, id="2")
    expected = trained.score(last)["surprise"].tolist()
    assert [bar.get_height() for bar in bars.patches] == pytest.approx(expected, abs=1e-4)
    assert (grid.images[0].get_array() == trained.plot_attention(last).images[0].get_array()).all()
    assert "customer_id 2" in written(bars) and "first of" not in written(bars)


def test_plots_count_what_they_leave_out(trained, shoppers):
    one = shoppers[:40].assign(customer_id=0)
    assert "tokens 1 to 5 of 40" in written(trained.plot_attention(one, max_events=5))
    assert "of 40 events" in written(trained.plot_surprise(one))
    with pytest.warns(UserWarning, match="unknown"):
        assert "kale (unknown)" in written(trained.plot_surprise(["pasta", "kale"]))
    n_tokens = len(trained.dls.train_ds.fields["input_ids"].unique())
    assert f"4 of {n_tokens} tokens" in written(trained.plot_embeddings(max_n=4))
    ax = trained.plot_embeddings(
        shoppers, max_n=12, color={i: f"c{i}" for i in range(12)}, method="pca"
    )
    assert "12 of 600 sequences" in written(ax) and "3 rarest of 12 classes" in written(ax)
    wide = SequenceDataLoaders.from_tensors(None, torch.randn(9, 20, 7), bs=4, valid_pct=0.1)
    assert {"2 of 4 rows", "6 of 7 channels"} == set(
        re.findall(r"\d of \d \w+", written(wide.show_batch(2)[-1]))
    )
    curves = [("complete", pd.Series([1.0])), ("failed", pd.Series({}))]
    assert "1 of 2 trials" in written(plot_curves(curves, (0, 1.0), "loss"))


def test_tables_count_what_they_leave_out():
    events = odd_events().assign(label=lambda t: "c" + (t["id"] % 12).astype(str))
    dls = SequenceDataLoaders.from_events(events, "id", "token", label_col="label", bs=9)
    for shown in (dls.show_batch(2, 3), masked_learner(dls).show_masks(2, 3)):
        for text in (" ".join(repr(shown).split()), shown._repr_html_()):
            assert "2 of 9 rows" in text and "cut at 3 of up to 8" in text
    assert "cut" not in repr(dls.show_batch(2, 8))
    rest = dls.summary().table.loc["the other 2 labels"].str.split().str[0].astype(int).sum()
    assert rest == events.drop_duplicates("id")["label"].isin(dls.vocab[10:]).sum()


@pytest.mark.parametrize("style", ["dark_background", {"figure.facecolor": (1, 1, 1, 0)}])
def test_plots_are_opaque_and_their_lines_stand_out_in_any_theme(style):
    table = pd.DataFrame({"token": ["a"], "effect": 1.0, "error": 0.1, "answer": 1, "baseline": 0})
    with plt.style.context(style):
        ax = plot_effects(table, "ann")
    assert ax.figure.get_facecolor()[3] == 1
    assert abs(to_rgb(ax.lines[-1].get_color())[0] - ax.get_facecolor()[0]) > 0.5
