import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import assert_same_data, shopper_loaders, tokens_by_id

from mltrain.all import MLTrainError, MLTrainWarning, SequenceDataLoaders, Vocab, masked_learner
from mltrain.data.baselines import baseline_scores, summarise

from_events, from_tensors = SequenceDataLoaders.from_events, SequenceDataLoaders.from_tensors


@pytest.fixture
def table(shoppers):
    events = shoppers[shoppers["customer_id"] < 60]
    return events.assign(aisle=events["token"].str[0], age=events["customer_id"] + 18.5)


EVERYTHING = dict(
    cat_cols="aisle", static_cols=["segment", "age"], time_features=True, label_col="label"
)


def test_order_is_by_time_then_by_row(table):
    shuffled = table.sample(frac=1, random_state=0)
    dls = shopper_loaders(shuffled)
    expected = {
        id_: [
            token
            for _, token in sorted(zip(g["time"], g["token"], strict=True), key=lambda e: e[0])
        ]
        for id_, g in shuffled.groupby("customer_id")
    }
    assert tokens_by_id(dls, dls.train_ds) | tokens_by_id(dls, dls.valid_ds) == expected
    assert len(dls.valid_ds) == 6 and set(dls.valid_ds.ids).isdisjoint(dls.train_ds.ids)


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.csv", lambda df, path: df.to_csv(path, index=False)),
        ("a.csv.gz", lambda df, path: df.to_csv(path, sep=";", encoding="utf-8-sig", index=False)),
        ("a.tsv", lambda df, path: df.to_csv(path, sep="\t", lineterminator="\r\n")),
        ("a.parquet", lambda df, path: df.to_parquet(path)),
    ],
)
def test_a_file_gives_the_same_as_its_dataframe(table, name, save):
    save(table, name)
    from_file, from_frame = (shopper_loaders(src, **EVERYTHING) for src in (name, table))
    assert_same_data(from_file, from_frame)
    assert from_file.vocab == from_frame.vocab == [0, 1]


def test_tokens_and_ids_stay_text():
    Path("a.csv").write_text("id,t\n007,007\n007,7\n7,NA\n7,1e5\n7,[MASK]\n")
    dls = from_events("a.csv", "id", "t", valid_pct=0)
    assert tokens_by_id(dls, dls.train_ds) == {"7": ["NA", "1e5", "[MASK]"], "007": ["007", "7"]}
    assert dls.train_ds.fields["input_ids"].min() == 3


def test_vocabulary_and_scaling_see_only_the_training_part(table):
    table = table.assign(valid=table["customer_id"] >= 50)
    poisoned = table.assign(
        token=table["token"].mask(table["valid"], "new"),
        amount=table["amount"].mask(table["valid"], 1e9),
    )
    with pytest.warns(MLTrainWarning, match=f"'new', count as unknown: {table['valid'].sum()}"):
        dls = shopper_loaders(poisoned, valid_col="valid")
    assert dls.tokenizer == shopper_loaders(table[~table["valid"]], valid_pct=0).tokenizer
    assert dls.valid_ds.ids.tolist() == list(range(50, 60))


def test_split_by_time_and_cut_off(table):
    with pytest.warns(MLTrainWarning, match="not before 2024-02-10"):
        dls = shopper_loaders(table, valid_after="2024-02-01", until="2024-02-10")
    early, later = table["time"] < "2024-02-01", table["time"].between("2024-02-01", "2024-02-10")
    valid = dls.valid_ds.select(~dls.valid_ds.fields["special_tokens_mask"].numpy())
    for data, part in ((dls.train_ds, early), (valid, later)):
        expected = table[part].groupby("customer_id")["token"].agg(list).to_dict()
        assert tokens_by_id(dls, data) == expected


@pytest.mark.slow
def test_later_events_are_the_only_targets_and_are_guessed_from_their_history():
    ids, steps = np.divmod(np.arange(3000), 10)
    table = pd.DataFrame(dict(id=ids, token=(7 * ids + steps) % 20, step=steps))
    learn = masked_learner(from_events(table, "id", "token", "step", valid_after=9, bs=8), seed=0)
    learn.fit_one_cycle(5)
    probs, labels = learn.get_preds()
    assert learn.tokenizer.decode(labels) == table["token"][steps == 9].astype(str).tolist()
    assert (probs.argmax(1) == labels).float().mean() > 0.9
    assert learn.compare_baselines()["top-1"]["model"] > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        lambda df: df.convert_dtypes(dtype_backend="pyarrow"),
        lambda df: df.convert_dtypes(),
        lambda df: df.astype({"token": "category"}).set_index("customer_id", drop=False),
        lambda df: df.assign(time=df["time"].dt.to_period("min")),
    ],
)
def test_pandas_types_make_no_difference(table, convert):
    assert_same_data(*(shopper_loaders(df, **EVERYTHING) for df in (convert(table), table)))


def test_numbers_that_the_vocabulary_has_as_tokens_are_encoded():
    rows = [[5, 3, 4, 5, 1], [5, 2, np.nan]]
    dls = from_tensors(rows, vocab=Vocab.from_tokens(rows), valid_pct=0)
    assert tokens_by_id(dls, dls.train_ds) == {0: list("53451"), 1: list("52")}
    assert masked_learner(dls).score(torch.tensor([[5, 3]]))["token"].tolist() == ["5", "3"]


def test_a_column_of_the_table_is_not_taken_for_labels_by_id(table):
    with pytest.raises(MLTrainError, match="label_col='label'"):
        shopper_loaders(table, labels=table["label"])


def test_time_features_and_attributes():
    times = pd.to_datetime(["2024-01-06 18:00", "2024-01-06 18:00", "2024-01-08 06:00"])
    table = pd.DataFrame(dict(id=1, t=list("abc"), time=times.tz_localize("Asia/Tokyo")))
    options = dict(time_features=True, static_cols="town", valid_pct=0)
    batch = from_events(
        table.assign(town=[None, "Ely", None]), "id", "t", "time", **options
    ).one_batch()
    context = batch["context"][0]
    assert context[:, :2].tolist() == [[0, 0], [1, 0], [0, 1]]  # No gap, same time, later
    assert context[:, 3].tolist() == pytest.approx([-1, -1, 1])  # The sine of the local hour
    assert context[:, -7:].argmax(1).tolist() == [5, 5, 0]
    assert batch["static"].flatten().tolist() == [3, 3, 3]


@pytest.mark.slow
def test_attributes_and_times_are_never_hidden_and_categories_are_learnt(table):
    dls = shopper_loaders(table, bs=4, **EVERYTHING)
    learn, batch = masked_learner(dls, seed=0), dls.one_batch()
    inputs, _ = learn.mask_tokens.mask(batch, learn.model, training=True)
    assert all(torch.equal(inputs[key], batch[key]) for key in ("static", "context"))
    assert "labels" not in inputs and not torch.equal(inputs["cats"], batch["cats"])
    learn.fit_one_cycle(12)
    column = learn.recorder.metric_names.index("cat_loss") - 1
    assert learn.recorder.values[-1][column] < 0.7 * learn.recorder.values[0][column]


@pytest.mark.parametrize("form", ["series", "dict", "table", "file"])
def test_labels_from_a_second_table(table, form):
    labels = pd.Series({i: "odd" if i % 2 else "even" for i in range(5, 63)}, name="kind")
    frame = labels.rename_axis("customer_id").reset_index().sample(frac=1, random_state=0)
    frame.to_csv("labels.csv", index=False)
    given = dict(series=labels, dict=labels.to_dict(), table=frame, file="labels.csv")[form]
    with pytest.warns(MLTrainWarning, match=r"no events: 3\. Left out .* no label") as caught:
        dls = shopper_loaders(table, labels=given)
    assert len(caught) == 1 and dls.vocab == ["even", "odd"]
    assert len(dls.train_ds) + len(dls.valid_ds) == 55
    for data in (dls.train_ds, dls.valid_ds):
        assert data.labels.tolist() == [i % 2 for i in data.ids]


def test_missing_and_extreme_cells_are_counted_and_harmless(table):
    table = table.astype({"customer_id": float}).assign(constant=5.0)
    table.loc[0, "customer_id"] = table.loc[1, "token"] = table.loc[2, "time"] = None
    table.loc[3:7, "amount"] = [np.nan, np.inf, -1e12, 1e12, 0]
    message = "1 of .* no id.*no time.*: 1.*1 in 'token', 2 in 'amount'"
    with pytest.warns(MLTrainWarning, match=message):
        dls = from_events(table, "customer_id", "token", "time", ["amount", "constant"])
    assert dls.train_ds.n_events + dls.valid_ds.n_events == len(table) - 1
    assert dls.train_ds.fields["values"].nan_to_num().abs().max() < 30
    learn = masked_learner(dls)
    learn.fit(1)
    assert all(param.isfinite().all() for param in learn.model.parameters())


def test_every_event_is_used_once_an_epoch_in_changing_windows():
    lengths = np.random.default_rng(0).integers(1, 100, 200)
    rows = torch.arange(1, lengths.sum() + 1).split(lengths.tolist())
    dls, starts = from_tensors(rows, max_len=16, bs=8, valid_pct=0), []
    owner = np.repeat(np.arange(200), lengths)
    for _ in range(2):
        batches = list(dls.train)
        assert len(batches) == len(dls.train)
        windows = [
            i[m] for b in batches for i, m in zip(b["input_ids"], b["attention_mask"], strict=True)
        ]
        assert torch.equal(torch.cat(windows).sort().values, torch.cat(rows))
        assert all(len(w) <= 16 and (w.diff() == 1).all() for w in windows)
        assert all(owner[w[0] - 1] == owner[w[-1] - 1] for w in windows)
        assert sum(b["input_ids"].numel() for b in batches) < 1.03 * lengths.sum()
        widths = [b["input_ids"].shape[1] for b in batches]
        assert widths not in (sorted(widths), sorted(widths, reverse=True))
        starts.append({int(w[0]) for w in windows})
    assert starts[0] != starts[1]


def test_padded_arrays_and_lists_agree():
    options = dict(labels=[0.5, 1.5, 2.5], vocab=Vocab(10, 9, 1), valid_col=[False, True, False])
    lists = from_tensors([[5, 6, 0], [7], [8, 2]], [[1, 2, None], [4], [5, 6]], **options)
    ids = np.array([[5, 6, 0], [9, 9, 7], [8, 2, 9]])
    values = torch.tensor([[1, 2, torch.nan], [0, 0, 4], [5, 6, 0]])
    assert_same_data(from_tensors(ids, values, **options), lists)
    assert lists.one_batch()["input_ids"].tolist() == [[5, 6, 0], [8, 2, 9]]
    assert lists.vocab is None and lists.train_ds.labels.tolist() == [0.5, 2.5]


def test_a_tokenizer_is_reused_as_it_is(table):
    dls = shopper_loaders(table, max_len=20, **EVERYTHING)
    masked_learner(dls).save_pretrained("saved")
    part = table[table["customer_id"] < 5].rename(columns={"customer_id": "who"})
    again = from_events(part, "who", "token", "time", tokenizer="saved", valid_pct=0)
    expected = dls.test_dl(table[table["customer_id"] < 5]).dataset
    torch.testing.assert_close(again.train_ds.fields, expected.fields)
    assert again.train.max_len == 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(token_col="tokn"), r"no column 'tokn' \(token_col\). Did you mean 'token'"),
        (dict(value_cols=["segment"]), "must hold numbers, but data row 1"),
        (dict(label_col="anomaly"), "'anomaly' must be constant within an id"),
        (dict(static_cols="aisle"), "cat_cols or value_cols"),
        (dict(cat_cols="token"), "both token_col and cat_cols"),
        (dict(token_col=None), "nothing to learn"),
        (dict(valid_col="segment"), "true or false"),
        (dict(valid_col="anomaly"), "valid_after"),
        (dict(valid_after="2030-01-01"), "validation set empty"),
        (dict(valid_after="2000-01-01"), "training set empty"),
        (dict(until="2000-01-01"), "No events are left"),
        (dict(until="soon"), "until='soon'"),
        (dict(time_col=None, time_features=True), "Give time_col"),
        (dict(time_col="segment"), "must hold times"),
        (dict(labels={"nobody": 1}), "No id has a label"),
        (dict(valid_pct=10), "valid_pct=10"),
        (dict(bs=0), "bs=0"),
        (dict(max_len=10**10), "over the limit"),
        (dict(src="missing.csv"), "no file 'missing.csv'"),
        (dict(src=pd.DataFrame(columns=["customer_id", "token", "time"])), "empty"),
        (dict(tokenizer="./nowhere"), "no folder here"),
    ],
)
def test_bad_events_are_refused(table, changes, message):
    arguments = dict(src=table, id_col="customer_id", token_col="token", time_col="time")
    with pytest.raises(MLTrainError, match=message):
        from_events(**(arguments | changes))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (dict(ids=[]), "empty"),
        (dict(ids=[5, 6]), "outer brackets"),
        (dict(ids=[[5, 6]]), "only one sequence"),
        (dict(ids=[[5], [12]], vocab=Vocab(10, 0, 1)), "id 12, outside"),
        (dict(ids=[[5], [6, 7]], values=[[1], [2]]), "Sequence 1 has 2 events"),
        (dict(ids=[[5], [6]], labels=[1]), "1 entries for 2 sequences"),
        (dict(ids=torch.rand(4, 5)), "values="),
        (dict(ids=[[10**9], [5]]), "from_tokens"),
        (dict(ids=None), "nothing to learn"),
    ],
)
def test_bad_arrays_are_refused(arguments, message):
    with pytest.raises(MLTrainError, match=message):
        from_tensors(**arguments)


def test_unknown_tokens_in_training_do_not_upset_the_baselines():
    rows = [["a", "b", "c"]] * 99 + [["a", None, "c"], ["a", "b", "c"]]
    with pytest.warns(MLTrainWarning):
        dls = from_tensors(rows, valid_col=[0] * 100 + [1])
    near = baseline_scores(dls.train_ds, dls.valid_ds, dls.tokenizer, np.array([1]))["neighbours"]
    prior = np.array([101, 100, 101]) / 302
    odds = (np.array([0, 99, 0]) + 100 * prior) ** 2 / prior
    assert near["token_surprise"][0] == pytest.approx(-np.log(odds[1] / odds.sum()))


@pytest.mark.skipif("MLTRAIN_DATA" not in os.environ, reason="MLTRAIN_DATA names no data folder")
def test_baselines_equal_the_figures_published_with_the_retail_data():
    events = pd.read_csv(Path(os.environ["MLTRAIN_DATA"]) / "online_retail/events_top200.csv.gz")
    events = events[events["split"] != "test"].assign(valid=lambda df: df["split"] == "valid")
    dls = shopper_loaders(events, valid_col="valid")
    scores = baseline_scores(dls.train_ds, dls.valid_ds, dls.tokenizer, np.arange(13_797))
    near, plain = (list(summarise(frame, ["amount"]).values()) for frame in scores.values())
    assert near == pytest.approx([0.1428, 0.4847, 4.209, 16.96], rel=1e-3)
    assert plain[2:] == pytest.approx([5.245, 20.43], rel=1e-3)
