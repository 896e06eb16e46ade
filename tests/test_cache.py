"""`from_events(..., cache_dir=)` against the same call in memory, in pieces of a few ids."""

import copy
import errno
import json
import os
import pickle
import shutil
import threading
import warnings
from functools import cache

import numpy as np
import pandas as pd
import pytest
import torch

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    Outcome,
    SequenceDataLoaders,
    classifier_learner,
    masked_learner,
    next_event_learner,
    tagger_learner,
)
from mltrain.data import blocks, cached
from mltrain.read import id_pieces, sizes
from mltrain.storage import cache as storage
from mltrain.storage import mapped
from mltrain.storage.database import database

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
from_events = SequenceDataLoaders.from_events
ROLES = "customer", "item", "time"


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(id_pieces, "PIECE_ROWS", 300)
    monkeypatch.setattr(mapped, "BLOCK", 64)


@cache
def _sales():
    rng, n = np.random.default_rng(0), 700
    who, item = rng.integers(3, 43, n), rng.integers(12, size=n)
    day = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(30, size=n) * 4, "D")
    columns = {
        "customer": who,
        "item": np.where(rng.random(n) < 0.02, None, [f"p{i}" for i in item]),
        "time": day + pd.to_timedelta(rng.integers(3, size=n) * 4321, "s"),
        "amount": np.where(rng.random(n) < 0.03, np.nan, rng.lognormal(size=n).round(2)),
        "dose": 10.0 ** (item % 4 * 2) * rng.normal(1 + item, 0.01 * (1 + item) ** 2),
        "count": np.where(rng.random(n) < 0.9, 1, 4),
        "shop": rng.choice(["north", "south"], n),
        "invoice": who * 1000 + day.day_of_year,
        "age": 20 + who,
        "tier": np.array(["gold", "plain", "new"])[who % 3],
        "left": who % 4 == 0,
        "held": who % 5 == 0,
        "fraud": np.where(who < 18, np.nan, (rng.random(n) < 0.1) & (who > 30)),
    }
    return pd.DataFrame(columns)


def sales():
    return _sales().copy()


def saved(table, folder, form="parquet"):
    file = folder / f"sales.{form}"
    table.to_parquet(file) if form == "parquet" else table.to_csv(file, index=False)
    return file


def assert_alike(a, b):
    if isinstance(a, dict):
        assert list(a) == list(b) or not any(map(torch.is_tensor, a.values()))
        assert a.keys() == b.keys()
        for key in a:
            assert_alike(a[key], b[key])
    elif torch.is_tensor(a):
        torch.testing.assert_close(a, b, rtol=0, atol=0, equal_nan=True)
    elif isinstance(a, list):
        for x, y in zip(a, b, strict=True):
            assert_alike(x, y)
    else:
        assert a == (pytest.approx(b, rel=1e-12) if isinstance(a, float) else b)


def both(src, folder, *roles, **options):
    """The loaders from the cache, once they are found to equal those from memory."""
    plain = from_events(src, *roles or ROLES, **options)
    large = from_events(src, *roles or ROLES, **options, cache_dir=folder / "cache")
    assert mapped.is_mapped(next(iter(large.train_ds.fields.values())))
    assert_alike(plain.tokenizer.to_json(), large.tokenizer.to_json())
    assert (plain.vocab, plain.cutoffs, repr(plain)) == (large.vocab, large.cutoffs, repr(large))
    for ours, theirs in zip(large.loaders, plain.loaders, strict=True):
        assert type(ours.dataset) is type(theirs.dataset)
        assert ours.dataset.ids.tolist() == theirs.dataset.ids.tolist()
        assert ours.dataset.ids.names == theirs.dataset.ids.names
        for name in ("timing", "waits", "last_window", "known_until"):
            assert_alike(getattr(theirs.dataset, name, None), getattr(ours.dataset, name, None))
        assert_alike([*theirs, *theirs], [*ours, *ours])
    large.plain = plain
    return large


EVERYTHING = dict(
    value_cols=["amount", "count"],
    cat_cols="shop",
    static_cols=["age", "tier"],
    time_features=True,
    max_len=8,
)
CATALOGUE = pd.DataFrame({"item": [f"p{i}" for i in range(2, 15)], "size": np.arange(13) / 2})
OPTIONS = {
    "columns": EVERYTHING | dict(min_freq=50, keep_types=True),
    "scale by token": dict(value_cols=["dose", "amount"], valid_pct=0),
    "valid_after": dict(valid_after="2024-03-20", basket_col="invoice", max_len=6),
    "valid_last": dict(valid_last=2, basket_every="1W", until="2024-02-01", items=CATALOGUE),
    "valid_col": dict(valid_col="held", label_col="tier"),
    "label_col": dict(label_col="left", until="2024-01-10", valid_pct=0.3, seed=3),
    "labels": dict(labels={i: i / 7 for i in range(20, 50)}),
    "windows": dict(window=5, labels=pd.Series({str(i): f"c{i % 2}" for i in range(30)})),
    "windows in time": dict(window="30D", label_col="fraud", valid_after="2024-03-01"),
    "event labels": dict(event_label_col="fraud", valid_pct=0.3),
    "event labels in time": dict(event_label_col="shop", valid_after="2024-03-20"),
    "outcome": dict(target=Outcome("20D"), valid_after="2024-03-20", basket_col="invoice"),
    "outcome by id": dict(
        target=Outcome("14D", "sum", "amount", "age > 50 and shop == 'north'"),
        cutoffs="10D",
        until="2024-04-27",
    ),
}


AS_TEXT = ["columns", "valid_col", "label_col", "windows in time", "event labels", "outcome by id"]


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_batches_equal_those_from_memory(tmp_path, name):
    file = saved(sales(), tmp_path, "csv" if name in AS_TEXT else "parquet")
    dls = both(file, tmp_path, **OPTIONS[name])
    assert dls.summary().table.equals(dls.plain.summary().table)
    assert (name == "scale by token") == bool(dls.tokenizer.scaled_by_token)


def test_other_roles_and_a_given_tokenizer(tmp_path):
    file = saved(sales(), tmp_path)
    both(file, tmp_path, ["shop", "customer"], None, None, "amount")
    first = from_events(sales()[:200], *ROLES, **EVERYTHING, items=CATALOGUE).tokenizer
    assert both(file, tmp_path, tokenizer=first).tokenizer.attributes is first.attributes
    both(file, tmp_path, tokenizer=first.vocab)
    both(saved(sales().assign(customer=1), tmp_path), tmp_path)


def test_notes_count_all_pieces(tmp_path):
    table = sales().assign(same=1.0).astype({"customer": float})
    table.loc[::50, "customer"] = np.nan
    table.loc[[1, 2], "customer"] = [1, 99]
    table.loc[3::70, "time"] = pd.NaT
    options = dict(value_cols=["amount", "same"], min_freq=52, labels=dict.fromkeys(range(120), 1))
    del options["labels"][4], options["labels"][41]
    dls = both(saved(table, tmp_path), tmp_path, **options)
    n_unlabelled = table["customer"].isin([4, 41]).sum()
    kept = table[table["customer"].notna() & ~table["customer"].isin([4, 41])]
    said = " ".join(dls.notes)
    for sentence in (
        "Left out 14 events that have no id.",
        f"Left out {n_unlabelled} events whose id has no label.",
        f"never targets: {kept['amount'].isna().sum()} in 'amount'.",
        "Columns with one value throughout teach nothing: ['same'].",
    ):
        assert said.count(sentence) == 1
    for start in ("Events whose 'item'", "Events with no time", "Labelled ids"):
        ours, theirs = ([x for x in d.notes if x.startswith(start)] for d in (dls, dls.plain))
        assert ours == theirs and len(ours) == 1
    unlabelled = from_events(saved(table, tmp_path), *ROLES, cache_dir=tmp_path / "unlabelled")
    assert " ".join(unlabelled.notes).count("to learn from: 2.") == 1


def _one_late_cell(table, name, usual, telling):
    return table.assign(
        **{name: np.where(table.index == table["customer"].argmax(), telling, usual)}
    )


def _in_two_zones(table):
    zones = np.where(table["customer"] < 20, "+02:00", "+01:00")
    return table.assign(time=table["time"].astype(str) + zones)


DAYS = [f"0{1 + i % 9}/0{1 + i % 4}/2024" for i in range(700)]
SPELLINGS = {
    "day first": (lambda x: _one_late_cell(x, "time", DAYS, "25/03/2024"), {}),
    "day first, though told otherwise": (
        lambda x: _one_late_cell(x, "time", DAYS, "25/03/2024"),
        dict(dayfirst=False, time_features=True),
    ),
    "decimal comma": (
        lambda x: _one_late_cell(x, "amount", x["age"].astype(str) + ".500", "1.000,5"),
        dict(value_cols="amount"),
    ),
    "whole tokens": (lambda x: _one_late_cell(x, "item", x["count"].astype(str) + ".0", "1.5"), {}),
    "whole ids": (lambda x: x.astype({"customer": float}), dict(keep_types=True)),
    "an id of text": (
        lambda x: _one_late_cell(x, "customer", x["customer"], "ann"),
        dict(keep_types=True),
    ),
    "spaces round ids": (
        lambda x: x.assign(customer=x["customer"].astype(str) + np.where(x.index % 2, " ", "")),
        {},
    ),
    "a label of text": (
        lambda x: x.assign(left=np.where(x["customer"] == 42, "maybe", x["customer"] % 2)),
        dict(label_col="left"),
    ),
    "zones": (_in_two_zones, dict(time_features=True, until="2024-03-01 01:30", window="1D")),
    "ids with no time": (
        lambda x: x.assign(time=x["time"].where(x["customer"] > 20)),
        dict(valid_after="2024-03-01"),
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SPELLINGS)
def test_what_one_piece_shows_holds_for_all(tmp_path, name):
    change, options = SPELLINGS[name]
    both(saved(change(sales()), tmp_path, "csv"), tmp_path, **options)


def test_types_lists_folders_and_patterns(tmp_path):
    table = sales()
    table["time"] = (table["time"] + pd.to_timedelta(700 - table.index, "ns")).dt.tz_localize("CET")
    table = table.astype({"customer": "Int32", "item": "category", "amount": "float32"})
    table.to_parquet(tmp_path / "parts", partition_cols=["shop"])
    both(tmp_path / "parts", tmp_path, **EVERYTHING, keep_types=True)
    lists = table.astype({"item": object}).groupby("customer")[["item", "time"]].agg(list)
    both(saved(lists.reset_index(), tmp_path), tmp_path)
    sales()[:300].drop(columns="amount").to_csv(tmp_path / "day-9.csv.gz", index=False)
    sales()[300:].to_csv(tmp_path / "day-10.csv", sep=";", encoding="utf-16", index=False)
    both(str(tmp_path / "day-*"), tmp_path, *ROLES, "amount")


def test_names_and_paths_stay_text(tmp_path):
    names = ['a"; DROP TABLE events; --', "it's", "c0", "line"]
    (folder := tmp_path / "it's [a] *; --").mkdir()
    table = sales()[[*ROLES, "amount"]].set_axis(names, axis=1)
    both(saved(table, folder), folder, *names)


REFUSALS = {
    "cache_dir is for files": (lambda x: x, {}),
    "id_col=None cannot": (None, dict(id_col=None, window=5)),
    r"cannot use \.mean": (None, dict(target=Outcome("9D", where="amount > amount.mean()"))),
    "No event meets": (None, dict(target=Outcome("9D", where="amount < 0"))),
    "no column 'price'.*'fraud'": (None, dict(value_cols="price")),
    "No events are left": (None, dict(until="2000-01-01")),
    "leaves the validation set empty": (None, dict(valid_after="2030-01-01")),
    "No id has a label": (None, dict(labels={"ann": 1})),
    "one entry for each row": (None, dict(labels=_sales()["left"])),
    "one class for each event": (None, dict(event_label_col="amount")),
    "no year or no date": (lambda x: x.assign(time=x["time"].dt.time), {}),
    "could have the day or the month first": (lambda x: x.assign(time=DAYS), {}),
    "day first, and others": (
        lambda x: x.assign(time=np.where(x["customer"] < 4, "25/03/2024", DAYS)).pipe(
            lambda x: _one_late_cell(x, "time", x["time"], "03/25/2024")
        ),
        {},
    ),
    "data row 600 has 'much'": (
        lambda x: x.assign(amount=np.where(x.index == 599, "much", "1")),
        dict(value_cols="amount"),
    ),
}


@pytest.mark.parametrize("words", REFUSALS)
def test_refusals_name_the_cause_and_leave_nothing(tmp_path, words):
    change, options = REFUSALS[words]
    table = change(sales()) if change else sales()
    src = table if "for files" in words else saved(table, tmp_path, "csv")
    roles = dict(zip(("id_col", "token_col", "time_col"), ROLES, strict=True))
    with pytest.raises(MLTrainError, match=words):
        from_events(src, **roles | options, cache_dir=tmp_path / "cache")
    assert [x for x in tmp_path.glob("cache/*") if x.is_dir()] == []


@pytest.fixture
def builds(monkeypatch):
    """Has an entry for each build."""
    found, build = [], cached.prepare_pieces
    monkeypatch.setattr(cached, "prepare_pieces", lambda *x: found.append(1) or build(*x))
    monkeypatch.setattr(id_pieces, "PIECE_ROWS", 1000)
    return found


def test_only_a_change_rebuilds_and_only_its_own_files_go(tmp_path, builds):
    file, folder = saved(sales(), tmp_path), tmp_path / "cache"

    def load(labels=None, **options):
        labels = labels or dict.fromkeys(range(50), "a")
        return from_events(file, *ROLES, labels=labels, cache_dir=folder, **options)

    notes = load().notes
    with pytest.warns(MLTrainWarning, match="no events"):
        assert load(bs=4).notes == notes and len(builds) == 1
    (entry,) = folder.glob("mltrain-*")
    others = [folder / "mine.txt", entry / "mine.array", folder / ".mltrain-building-mine" / "a"]
    for other in others:
        other.parent.mkdir(exist_ok=True)
        other.touch()
    assert load(dict.fromkeys(range(50), "b")).vocab == ["b"]
    before = file.stat()
    saved(sales().replace({"item": {"p1": "q1"}}), tmp_path)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "q1" in load().tokenizer.vocab.tokens and len(builds) == 3
    assert len(list(folder.glob("*/mltrain-cache.json"))) == 1
    assert len(load(valid_pct=0.5).valid_ds) == 20 and len(builds) == 4
    assert len(load().valid_ds) == 4 and len(builds) == 4
    assert all(other.exists() for other in others)


def _cut_short(entry):
    os.truncate(entry / "mltrain-train.fields.input_ids.array", 80)


def _with_entries(**changes):
    def change(entry):
        manifest = json.loads((file := entry / "mltrain-cache.json").read_text("utf-8"))
        if "dtype" in changes:
            manifest["arrays"]["train.waits"] |= changes
        file.write_text(json.dumps(manifest | changes), "utf-8")

    return change


def test_the_database_reaches_nothing_outside(tmp_path):
    file = saved(sales(), tmp_path, "csv")
    with database(tmp_path) as db:
        for name in ("autoinstall_known_extensions", "autoload_known_extensions"):
            assert db.run("SELECT current_setting(?)", name) == [(False,)]
        with pytest.raises(Exception, match="disabled"):
            db.run("SELECT * FROM read_csv(?)", str(file))


def test_a_damaged_entry_is_built_again(tmp_path, builds):
    file = saved(sales(), tmp_path)
    expected = list(from_events(file, *ROLES, cache_dir=tmp_path).train)
    for damage in (_cut_short, _with_entries(format_version=2), _with_entries(dtype="|O")):
        damage(*tmp_path.glob("mltrain-*"))
        assert_alike(expected, list(from_events(file, *ROLES, cache_dir=tmp_path).train))
    assert len(builds) == 4


def test_a_build_that_ends_early_is_never_trusted(tmp_path, builds, monkeypatch):
    file, folder, append = saved(sales(), tmp_path), tmp_path / "cache", storage.Draft.append

    def fail_with(act):
        def failing(self, name, part):
            append(self, name, part)
            if name == "valid.lengths":
                act()

        monkeypatch.setattr(storage.Draft, "append", failing)

    def fill_the_disk():
        shutil.copytree(folder, tmp_path / "killed")  # As a kill at this moment would leave it
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    for act, words in ((fill_the_disk, "No space.*cache_dir"), (file.touch, "files changed")):
        fail_with(act)
        with pytest.raises(MLTrainError, match=words):
            from_events(file, *ROLES, cache_dir=folder)
        assert not any(x.is_dir() for x in folder.iterdir())
    monkeypatch.setattr(storage.Draft, "append", append)
    assert len(list(tmp_path.glob("killed/.mltrain-building-*"))) == 1
    from_events(file, *ROLES, cache_dir=tmp_path / "killed")
    assert len(builds) == 3 and not list(tmp_path.glob("killed/.mltrain-building-*"))


def test_one_builds_while_the_others_wait(tmp_path, builds):
    file, found = saved(sales(), tmp_path), []

    def load():  # Each opens the lock's file for itself, as a process does.
        found.append(len(from_events(file, *ROLES, basket_col=False, cache_dir=tmp_path).train))

    threads = [threading.Thread(target=load) for _ in range(3)]
    with warnings.catch_warnings():
        for step in ("start", "join"):
            for thread in threads:
                getattr(thread, step)()
    assert found == [2, 2, 2] and len(builds) == 1


def test_a_pickle_holds_no_events(tmp_path, builds):
    file = saved(pd.concat([sales()] * 10), tmp_path)
    loader = from_events(file, *ROLES, "dose", cache_dir=tmp_path / "cache").train
    pickled = pickle.dumps(loader)
    assert len(pickled) < loader.dataset.n_events
    for twin in (pickle.loads(pickled), copy.deepcopy(loader)):
        assert all(map(mapped.is_mapped, twin.dataset.fields.values()))
        assert_alike(list(loader.new()), list(twin))
        twin.tokenizer.unscale(twin.dataset[0]["values"])  # They still know their tokens.
    assert copy.copy(loader.dataset).waits is loader.dataset.waits
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(MLTrainError, match="Build the loaders again"):
        pickle.loads(pickled)


TINY = dict(config=dict(width=16, n_layers=1, n_heads=2), seed=0)
LEARNERS = {
    "masked": (masked_learner, dict(basket_col="invoice", valid_last=1)),
    "next": (next_event_learner, dict(valid_last=2)),
    "next basket": (next_event_learner, dict(basket_col="invoice", valid_pct=0.5)),
    "outcome": (classifier_learner, dict(target=Outcome("9D"), cutoffs="30D", valid_pct=0.3)),
    "tagger": (tagger_learner, dict(event_label_col="shop", valid_after="2024-03-20")),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LEARNERS)
def test_learners_get_the_same_batches_and_weights(tmp_path, name, monkeypatch):
    factory, options = LEARNERS[name]
    dls = both(saved(sales(), tmp_path), tmp_path, *ROLES, "amount", max_len=8, **options)
    ours, theirs = (factory(x, **TINY) for x in (dls, dls.plain))
    for a, b in zip(ours.dls.loaders, theirs.dls.loaders, strict=True):
        assert all(map(mapped.is_mapped, a.dataset.fields.values()))
        assert_alike(list(b.new(epoch=0)), list(a.new(epoch=0)))
    torch.testing.assert_close(ours.model.state_dict(), theirs.model.state_dict())
    if name in ("masked", "next"):
        monkeypatch.setattr(blocks, "MOST_COUNTED", 300)
        with pytest.warns(MLTrainWarning, match=r"baselines are fitted to a sample: \d+ of 40"):
            assert "model" in ours.compare_baselines().index


@pytest.mark.parametrize("form", ["parquet", "csv"])
def test_a_table_beyond_memory_is_told_before_it_is_read(tmp_path, monkeypatch, form):
    file = saved(table := pd.concat([sales()[list(ROLES)][:100]] * 2500), tmp_path, form)
    monkeypatch.setattr(sizes, "free_memory", lambda: 1e7)
    with pytest.raises(MLTrainError, match=r"about 2[45]\d,\d+ rows.* 0.01 GB is free.*cache_dir"):
        from_events(file, *ROLES)
    with pytest.warns(MLTrainWarning, match="Save it as Parquet"):
        sizes.check_fits(table, 3)
    monkeypatch.setattr(sizes, "free_memory", lambda: 3e7)
    with pytest.warns(MLTrainWarning, match="may not be enough"):
        sizes.check_fits(file, 3)
    monkeypatch.setattr(sizes, "free_memory", lambda: 1e8)
    with warnings.catch_warnings(action="error"):
        sizes.check_fits(file, 3)
