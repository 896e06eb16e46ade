"""Long names, and names in scripts that matplotlib's own font lacks, can be read in every plot."""

import warnings

import matplotlib as mpl
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from hypothesis import given
from hypothesis import strategies as st
from matplotlib import font_manager

from mltrain.all import (
    ClassificationInterpretation,
    MLTrainWarning,
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
)
from mltrain.core.labels import short_labels, text_width
from mltrain.show.effects import plot_effects
from mltrain.show.plots import plot_history, plot_series
from mltrain.show.trials import plot_curves, plot_parameter

CHINESE = ["牛奶", "面包", "绿茶"]
LONG = [
    f"Organic fair-trade coffee, {x} roast, whole beans, 500 g" for x in ("dark", "mild", "city")
]
SMALL = dict(config=dict(width=16, n_layers=1), seed=0)


@given(st.lists(st.text("ab茶\n", max_size=6), max_size=6), st.integers(0, 40), st.integers(0, 40))
def test_different_names_get_different_short_labels(middles, before, after):
    names = [f"{'x' * before}{middle}{'y' * after}" for middle in middles]
    labels = short_labels(names, 24)
    assert len(set(labels)) == len(set(names)) == len(set(zip(names, labels, strict=True)))
    assert all(text_width(label) <= 24 + len(" (6)") and "\n" not in label for label in labels)


def write_font(path, family, chars):
    """A font in which each of `chars` is a triangle."""
    pen, font = TTGlyphPen(None), FontBuilder(1000, isTTF=True)
    pen.moveTo((0, 0)), pen.lineTo((900, 0)), pen.lineTo((450, 800)), pen.closePath()
    font.setupGlyphOrder([".notdef", "mark"])
    font.setupCharacterMap(dict.fromkeys(map(ord, chars), "mark"))
    font.setupGlyf({".notdef": TTGlyphPen(None).glyph(), "mark": pen.glyph()})
    font.setupHorizontalMetrics(dict.fromkeys([".notdef", "mark"], (1000, 0)))
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": family, "styleName": "Regular"})
    font.setupOS2(), font.setupPost(), font.save(path)
    return str(path)


@pytest.fixture
def installed(monkeypatch):
    """The system's font files: at first none, whatever this machine has."""
    manager, files = font_manager.fontManager, []
    own = [font for font in manager.ttflist if font.fname.startswith(mpl.get_data_path())]
    monkeypatch.setattr(manager, "ttflist", own)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    return files


def plots(names):
    """A function for each plot that has the user's `names` in it, and how many of them it has."""
    events = pd.DataFrame({"id": np.arange(60) // 5, "token": names * 20})
    events = events.assign(label=[names[i % 3] for i in events["id"]], valid=events["id"] < 3)
    dls = SequenceDataLoaders.from_events(
        events, "id", "token", label_col="label", valid_col="valid"
    )
    learn, classifier = masked_learner(dls, **SMALL), classifier_learner(dls, **SMALL)
    effects = pd.DataFrame(
        {"token": names, "effect": 1.0, "error": 0.0, "answer": 1, "baseline": 0}
    )
    interp = ClassificationInterpretation.from_learner(classifier)
    assert list(interp.vocab) == sorted(names)
    yield lambda: learn.plot_embeddings(method="pca")
    yield lambda: classifier.plot_embeddings(dls.valid)
    yield lambda: learn.plot_attention(names)
    yield lambda: learn.plot_surprise(names)
    yield lambda: plot_effects(effects, "ann")
    yield lambda: plot_series([np.eye(3)], names)
    yield lambda: plot_parameter({"best": [(names[0], 1.0)]}, "model", "loss", names)
    yield interp.plot_confusion_matrix


def drawn(plot):
    """The texts of the figure that `plot` makes, and the warnings until it has been drawn."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        plot()
        plt.gcf().canvas.draw()
    texts = plt.gcf().findobj(plt.Text)
    plt.close("all")
    return texts, caught


def test_long_names_that_begin_and_end_alike_show_their_difference():
    for plot in plots(LONG):
        texts, caught = drawn(plot)
        shown = " ".join(text.get_text() for text in texts)
        assert not caught and all(word in shown for word in ("dark", "mild", "city"))


def test_without_a_font_there_is_one_hint_and_with_a_new_one_none(installed, tmp_path):
    settings, every_plot = dict(mpl.rcParams), list(plots(CHINESE))
    for plot in every_plot:
        texts, (notice,) = drawn(plot)
        assert notice.category is MLTrainWarning and "fonts-noto-cjk" in str(notice.message)
        key = [f"{text.get_text()} {name}" for text in texts for name in CHINESE if text.get_text()]
        assert {x[-2:] for x in key if x[0] == "[" and x in str(notice.message)} == set(CHINESE)
    installed.append(write_font(tmp_path / "a.ttf", "Some Sans", "牛奶面包"))
    installed.append(write_font(tmp_path / "b.ttf", "Other Sans", "绿茶"))
    (tmp_path / "damaged.ttf").write_text("no font")
    installed.append(str(tmp_path / "damaged.ttf"))
    for plot in every_plot:
        texts, caught = drawn(plot)
        assert not caught and set(CHINESE) < {text.get_text() for text in texts}
    assert dict(mpl.rcParams) == settings


def test_the_key_is_right_and_the_users_own_font_is_kept(installed, tmp_path):
    own, ax = tmp_path / "own.ttf", plt.subplots()[1]
    write_font(own, "Own", "图")
    ax.set_title("图", font=own)
    with pytest.warns(MLTrainWarning, match=r"shows: \[1\] 损失\. Install"):
        plot_curves([("complete", pd.Series([1.0]))], (0, 1.0), "valid 损失", ax)
    assert (ax.get_ylabel(), ax.get_title()) == ("valid [1]", "图")
    history = pd.DataFrame(dict(update=[1], fit=0, loss=1.0, lr=1.0, grad_norm=1.0, 茶_loss=1.0))
    assert [x.category for x in drawn(lambda: plot_history(history))[1]] == [MLTrainWarning]
