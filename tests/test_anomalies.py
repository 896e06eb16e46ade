"""`anomalies` finds and names planted faults, keeps its rate, and follows the weights."""

import json
import pickle
import warnings

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.learner import load_learner
from sklearn.metrics import roc_auc_score

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    load_pretrained,
    masked_learner,
    next_event_learner,
    simulate_logs,
)
from mltrain.data.simulate_logs import FAULTS
from mltrain.inference import load_predictor
from mltrain.objectives import anomalies

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
SMALL = dict(width=32, n_layers=1, n_heads=2)
LOG, FRESH = simulate_logs(900, fault_rate=0), simulate_logs(1000, fault_rate=0, seed=1)
BROKEN = simulate_logs(320, fault_rate=1, seed=2)
TRUTH = BROKEN.groupby("session")[["fault", "culprit"]].first()
FEW = BROKEN.query("session < 20")


class Recurrent(torch.nn.Module):
    def __init__(self, n_tokens):
        super().__init__()
        self.table, self.rnn = (
            torch.nn.Embedding(n_tokens, 16),
            torch.nn.GRU(16, 16, batch_first=True),
        )
        self.out = torch.nn.Linear(16, n_tokens)

    def forward(self, ids):
        return self.out(self.rnn(self.table(ids))[0])


def loaders(log=LOG, **options):
    options = {"cat_cols": "server", "valid_pct": 0.3} | options
    return SequenceDataLoaders.from_events(log, "session", "event", "time", "size", **options)


def fitted(dls, n_epoch=1, factory=next_event_learner, model=None):
    config = SMALL if model is None else None
    learn = factory(dls, model, config=config, seed=0, precision="fp32")
    with learn.no_bar(), learn.no_logging():
        if n_epoch:
            learn.fit_one_cycle(n_epoch)
    return learn


def found_by_fault(learn, rate=0.02):
    found = learn.anomalies(BROKEN, rate=rate).join(TRUTH)
    found["named"] = [f"'{x.culprit}'" in x.reason for x in found.itertuples()]
    return found


def lists(log):
    return log.groupby("session")["event"].agg(list).tolist()


@pytest.fixture(scope="module")
def learn():
    return fitted(loaders(), 2)


@pytest.fixture(scope="module")
def found(learn):
    return found_by_fault(learn)


@pytest.fixture
def small():
    return fitted(loaders(LOG.query("session < 100")), 0)


WORDS = {"unseen": "never seen", "amount": "has size", "wait": "wait of", "category": "has server"}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_each_kind_is_found_and_named(found, fault):
    own = found[found["fault"] == fault]
    assert own["flagged"].mean() > 0.9 and own["named"].mean() > 0.75
    assert own["reason"].str.contains(WORDS.get(fault, "expected")).mean() > 0.9


def test_the_rate_holds_on_validation_and_fresh_data(learn):
    valid = LOG[LOG["session"].isin(learn.dls.valid_ds.ids)]
    for rate in (0.02, 0.1):
        assert learn.anomalies(valid, rate=rate)["flagged"].mean() == pytest.approx(rate, abs=0.005)
    fresh = learn.anomalies(FRESH, rate=0.05)
    assert list(fresh) == ["score", "flagged", "reason"] and fresh.index.name == "session"
    assert fresh.index.tolist() == list(range(1000))
    assert 0.02 < fresh["flagged"].mean() < 0.09
    assert (fresh["reason"] != "").equals(fresh["flagged"])
    random_labels = np.random.default_rng(0).random(1000) < 0.5
    assert roc_auc_score(random_labels, fresh["score"]) == pytest.approx(0.5, abs=0.06)
    assert abs(fresh["score"].corr(FRESH.groupby("session").size(), method="spearman")) < 0.25


def test_length_alone_is_no_fault_but_a_loop_is(learn):
    tasks = [x for session in lists(FRESH)[:60] for x in session[session.index("login") + 1 : -2]]
    long = ["connect", "login", *tasks, "logout", "disconnect"]
    loop = ["connect", *["retry"] * 300, "login", "search", "results", "logout", "disconnect"]
    found = learn.anomalies([long, loop, ["connect"], ["login"]])
    assert len(long) > 600 and found["flagged"].tolist() == [False, True, True, True]
    assert "'retry'" in found.at[1, "reason"]


def test_a_few_faults_in_training_hide_no_others():
    learn = fitted(loaders(simulate_logs(900, fault_rate=0.02, seed=3)))
    assert found_by_fault(learn, 0.05).groupby("fault")["flagged"].mean().min() > 0.85


def test_unfinished_sequences(learn):
    place = FRESH.groupby("session").cumcount()
    begun = FRESH[place < FRESH.groupby("session")["event"].transform("size") // 2]
    begun = begun.query("session < 300")
    assert learn.anomalies(begun, rate=0.05)["flagged"].all()
    assert learn.anomalies(begun, rate=0.05, finished=False)["flagged"].mean() < 0.1
    some = learn.anomalies(begun, finished=[3, 4])["reason"].str.contains("early|too few")
    assert some.index[some].tolist() == [3, 4]
    live = learn.anomalies(BROKEN, rate=0.02, finished=False)["flagged"].groupby(TRUTH["fault"])
    assert live.mean()["early end"] < 0.1 and live.mean()["surplus"] > 0.3
    assert live.mean().drop(["early end", "missing", "surplus"]).min() > 0.8
    until = FEW["time"].median()
    before = learn.anomalies(FEW[FEW["time"] < until], finished=False)
    pd.testing.assert_frame_equal(learn.anomalies(FEW, until=until), before)


def test_a_score_does_not_depend_on_the_other_rows(learn, found):
    alone = learn.anomalies(FEW.sample(frac=1, random_state=0), rate=0.02)
    assert np.allclose(alone["score"], found["score"][alone.index], atol=1e-3)


def test_masked_and_own_models(tmp_path):
    dls = loaders(LOG.query("session < 400"))
    own = fitted(dls, 2, model=Recurrent(len(dls.vocab)))
    for learn, model in ((fitted(dls, 2, masked_learner), None), (own, Recurrent(len(dls.vocab)))):
        found = found_by_fault(learn, 0.05)
        assert found.groupby("fault")["flagged"].mean().min() > 0.8
        loaded = load_predictor(learn.save_pretrained(tmp_path), model).anomalies(FEW, rate=0.05)
        assert np.allclose(loaded["score"], found["score"][:20], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("split", [{"valid_last": 1}, {"valid_after": "2024-01-01 10:00"}])
def test_splits_in_time(split):
    learn = fitted(loaders(**split))
    assert learn.anomalies(FRESH.query("session < 400"), rate=0.03)["flagged"].mean() < 0.08
    assert found_by_fault(learn, 0.03).groupby("fault")["flagged"].mean().min() > 0.8


def test_blanks_are_no_faults_and_hide_none():
    def with_blanks(log):
        draws = np.random.default_rng(0).random((3, len(log)))
        shares = {"server": 0.3, "size": 0.3, "event": 0.01}
        pairs = zip(shares.items(), draws, strict=True)
        return log.assign(**{name: log[name].mask(x < share) for (name, share), x in pairs})

    learn = fitted(loaders(with_blanks(LOG.query("session < 500"))), 0)
    fresh = learn.anomalies(with_blanks(FRESH.query("session < 400")), rate=0.05)
    assert fresh["flagged"].mean() < 0.1
    one = FRESH.query("session == 0")
    found = learn.anomalies(one.assign(server=one["server"].mask(one.index == 1, "moon")), rate=0.1)
    assert "has server 'moon', where 'gate' was expected" in found.at[0, "reason"]


def test_a_validation_set_that_may_be_known_by_heart_is_reported():
    learn = fitted(loaders(LOG.query("session < 40"), valid_last=1), 0)
    with pytest.warns(MLTrainWarning, match="trained on the start"):
        learn.anomalies(LOG.query("session < 2"), rate=0.2)


def test_ids_beyond_the_vocabulary_are_unseen_events():
    rows = [[1, *[2] * (i % 5), 3] for i in range(200)]
    learn = fitted(SequenceDataLoaders.from_tensors(rows, valid_pct=0.5))
    found = learn.anomalies([[1, 2, 3], [1, 4, 3], [1, 5, 3], [1, 2, 2, 99], [0, 3], [1, None, 3]])
    assert found["reason"].str.contains("never seen").tolist() == [0, 1, 1, 1, 1, 0]
    assert "'99' at step 4" in found.at[3, "reason"] and not found.at[0, "flagged"]


def test_series_without_tokens():
    rng = np.random.default_rng(0)
    waves = np.sin(np.arange(30) / 2 + rng.uniform(0, 7, (304, 1))) + rng.normal(0, 0.03, (304, 30))
    learn = fitted(SequenceDataLoaders.from_tensors(None, waves[4:], valid_pct=0.35), 2)
    normal, spike, flipped, short = waves[:4]
    spike[12] += 4
    flipped[np.abs(flipped[5:]).argmax() + 5] *= -1  # Within the usual range
    found = learn.anomalies([normal, spike, flipped, short[:9]])
    assert found["flagged"].tolist() == [False, True, True, True]
    assert "step 13" in found.at[1, "reason"] and "ends early" in found.at[3, "reason"]


def test_baskets_have_no_order():
    steps = (["order", "invoice"], ["pack", "label", "weigh"], ["ship"])
    rows = [(i, day, x) for i in range(300) for day, step in enumerate(steps) for x in step]
    table = pd.DataFrame(rows, columns=["id", "day", "event"])
    roles = dict(time_col="day", basket_col="day", valid_pct=0.4)
    learn = fitted(SequenceDataLoaders.from_events(table, "id", "event", **roles))
    new = table[:18].drop([9, 17])
    found = learn.anomalies(new)
    assert found["flagged"].tolist() == [False, True, True] and "'label'" in found.at[1, "reason"]
    assert np.allclose(learn.anomalies(new[::-1]).sort_index()["score"], found["score"], atol=1e-3)


def test_windows_of_a_log():
    learn = fitted(SequenceDataLoaders.from_events(LOG, None, "event", window=40, valid_pct=0.3))
    log = FRESH[:2005].assign(event=FRESH["event"].mask(FRESH.index == 100, "panic"))
    found = learn.anomalies(log)
    assert found["score"].idxmax() == 2 and found["flagged"].sum() <= 3
    assert not found["flagged"].iloc[-1]  # It is short only because the log stops.


@pytest.mark.slow
def test_a_large_vocabulary_is_saved_small(tmp_path):
    rng = np.random.default_rng(0)
    rows = (rng.zipf(1.1, (2000, 12)) % 20_000 + 1).tolist()
    learn = fitted(SequenceDataLoaders.from_tensors(rows[:1800]), 0)
    assert learn.anomalies(rows[1800:], rate=0.05)["flagged"].mean() < 0.12
    manifest = json.loads((learn.save_pretrained(tmp_path) / "mltrain.json").read_text())
    assert len(manifest["anomalies"]["arrays"]) < 800_000


def test_saved_models_give_the_same_answers(small, tmp_path):
    small.save_pretrained(tmp_path / "a")  # Before any call of `anomalies`
    load_pretrained(tmp_path / "a").save_pretrained(tmp_path / "b")
    small.export(tmp_path / "c.pkl")
    others = [load_pretrained(tmp_path / "a"), load_predictor(tmp_path / "b")]
    others += [load_learner(tmp_path / "c.pkl"), pickle.loads(pickle.dumps(small.predictor))]
    for other in others:
        for options in ({"rate": 0.3}, {"rate": 0.05, "finished": False}):
            found = other.anomalies(FEW, **options)
            pd.testing.assert_frame_equal(found, small.anomalies(FEW, **options))


def test_it_follows_the_weights(small, tmp_path):
    small.path = tmp_path
    small.save("before")
    before, loaded = small.anomalies(FEW), load_pretrained(small.save_pretrained(tmp_path / "a"))
    with small.no_bar(), small.no_logging():
        small.fit(1)
    small.save("after")
    after = load_predictor(small.save_pretrained(tmp_path / "b")).anomalies(FEW)
    assert not np.allclose(after["score"], before["score"])
    pd.testing.assert_frame_equal(after, next_event_learner(small.dls, small.model).anomalies(FEW))
    pd.testing.assert_frame_equal(small.load("before").anomalies(FEW), before)
    loaded.model.load_state_dict(load_predictor(tmp_path / "b").model.state_dict())
    with pytest.raises(MLTrainError, match="other weights"):
        loaded.anomalies(FEW)


def test_a_save_is_never_slow_or_stopped_unless_asked(small, tmp_path, monkeypatch):
    monkeypatch.setattr(anomalies, "_QUICK", 0)
    for choice in (None, False):
        with pytest.raises(MLTrainError, match="anomalies=True"):
            load_predictor(small.save_pretrained(tmp_path, anomalies=choice)).anomalies(FEW)
    again = next_event_learner(loaders(LOG.query("session < 100"), tokenizer=tmp_path), tmp_path)
    assert len(load_predictor(again.save_pretrained(tmp_path, anomalies=True)).anomalies(FEW)) == 20
    unchecked = fitted(loaders(FEW, valid_pct=0), 0)
    unchecked.save_pretrained(tmp_path / "b")
    with pytest.raises(MLTrainError, match="valid_pct above 0"):
        unchecked.save_pretrained(tmp_path / "b", anomalies=True)


def test_damage_is_noticed(small, tmp_path):
    manifest = json.loads((file := small.save_pretrained(tmp_path) / "mltrain.json").read_text())
    manifest["anomalies"]["arrays"] = manifest["anomalies"]["arrays"][8:]
    file.write_text(json.dumps(manifest))
    with pytest.raises(MLTrainError, match="packed arrays"):
        load_predictor(tmp_path)


def test_bad_arguments(small):
    for rate in (0, 1, 5, "1%", None):
        with pytest.raises(MLTrainError, match="must be a share"):
            small.anomalies(FEW, rate=rate)
    for finished in ("yes", FEW["fault"] == "none", FEW):
        with pytest.raises(MLTrainError, match="ids that have ended"):
            small.anomalies(FEW, finished=finished)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", MLTrainWarning)
        small.anomalies(FEW, rate=0.001, finished=["a"])
    text = " ".join(str(x.message) for x in said)
    assert (
        "needs 1,000 validation sequences, and there are 30" in text and "None of finished" in text
    )
