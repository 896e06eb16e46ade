"""Values are scaled for each token where the data needs it, and weights keep their scaling."""

import json
import os
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from fastai.callback.core import Callback

from mltrain.all import (
    MLTrainError,
    MLTrainWarning,
    SequenceDataLoaders,
    classifier_learner,
    load_predictor,
    load_pretrained,
    loguniform,
    masked_learner,
    search,
    simulate_shoppers,
)
from mltrain.data.scaling import Scaler

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.all.MLTrainWarning")
KINDS = pd.DataFrame({"pulse": [80, 12], "temp": [37, 0.5], "pH": [7.4, 0.05]}, ["mean", "sd"]).T


def ward(n=400):
    rng = np.random.default_rng(0)
    kinds, stay = KINDS.iloc[rng.integers(3, size=n)], np.arange(n) // 10
    table = pd.DataFrame({"stay": stay, "kind": kinds.index, "held": stay < 8, "died": stay % 2})
    return table.assign(value=rng.normal(kinds["mean"], kinds["sd"]), cost=rng.lognormal(size=n))


def load(table=None, values="value", **options):
    table = ward() if table is None else table
    return SequenceDataLoaders.from_events(
        table, "stay", "kind", None, values, valid_col="held", bs=16, **options
    )


def learner(dls, factory=masked_learner, **options):
    return factory(dls, seed=0, precision="fp32", config={"width": 8, "n_layers": 1}, **options)


def values_of(dls):
    return dls.valid.one_batch()["values"]


def test_each_token_is_scaled_by_its_own_training_values():
    table = ward()
    with pytest.warns(MLTrainWarning, match="'value' .* scaled for each token"):
        dls = load(table, ["value", "cost"])
    assert dls.tokenizer.scaling() == "'value' scaled for each token; 'cost' scaled by column"
    train, valid = table[~table["held"]], table[table["held"]]
    low, mid, high = (
        valid["kind"].map(train.groupby("kind")["value"].quantile(q)) for q in (0.25, 0.5, 0.75)
    )
    found = dls.valid_ds.fields["values"]
    assert np.allclose(found[:, 0], np.arcsinh((valid["value"] - mid) / (high - low) * 1.349))
    by_column = load(table, ["value", "cost"], scale_by_token=False)
    assert torch.equal(found[:, 1], by_column.valid_ds.fields["values"][:, 1])
    assert dls.valid.one_batch().keys() == by_column.valid.one_batch().keys()
    moved = table.assign(value=table["value"].mask(table["held"], 1e6))
    assert load(moved, ["value", "cost"]).tokenizer.scaler == dls.tokenizer.scaler


def shop(n_products, noise):
    rng, n = np.random.default_rng(0), 6000
    product, stay = rng.integers(n_products, size=n), np.arange(n) // 10
    value = rng.lognormal(1, 1.5, n_products)[product] * noise(rng, n)
    return pd.DataFrame({"stay": stay, "kind": product, "value": value, "held": stay < 8})


SHOPS = {
    "list prices": lambda: shop(6, lambda rng, n: 1),
    "discounts": lambda: shop(6, lambda rng, n: rng.choice([1, 0.9, 0.8, 0.5], n)),
    "a catalogue": lambda: shop(60, lambda rng, n: rng.lognormal(0, 0.05, n)),
    "quantities": lambda: shop(6, lambda rng, n: rng.integers(1, 25, n)),
    "one kind": lambda: ward().query("kind == 'pH'"),
    "one range": lambda: ward().assign(value=lambda rows: rows["cost"]),
}


@pytest.mark.parametrize("name", SHOPS)
def test_amounts_of_one_kind_stay_scaled_by_column(name):
    assert load(SHOPS[name]()).tokenizer.scaled_by_token == []


def test_simulated_shoppers_stay_scaled_by_column():
    for n in (30, 100, 300):
        columns = "customer_id", "token", "time", "amount"
        dls = SequenceDataLoaders.from_events(simulate_shoppers(n), *columns)
        assert dls.tokenizer.scaled_by_token == []


@pytest.mark.skipif("MLTRAIN_DATA" not in os.environ, reason="needs real data")
def test_the_choice_on_real_data():
    data = Path(os.environ["MLTRAIN_DATA"])
    retail = pd.read_csv(data / "online_retail/events.csv.gz", dtype={"token": str}, nrows=100_000)
    retail["price"] = (retail["amount"] / retail["quantity"]).round(2)
    columns = "customer_id", "token", None, ["amount", "quantity", "price"]
    assert SequenceDataLoaders.from_events(retail, *columns).tokenizer.scaled_by_token == []
    stays = pd.read_csv(data / "physionet2012/events.csv.gz", nrows=100_000)
    dls = SequenceDataLoaders.from_events(stays, "stay", "token", None, "value")
    assert dls.tokenizer.scaled_by_token == ["value"]


def test_the_user_overrides_the_choice():
    both = ["value", "cost"]
    for given, names in [(True, both), (False, []), ("cost", ["cost"]), (["value"], ["value"])]:
        assert load(None, both, scale_by_token=given).tokenizer.scaled_by_token == names
    rows = [ward()[name].to_numpy().reshape(-1, 10) for name in ("kind", "value")]
    assert SequenceDataLoaders.from_tensors(*rows).tokenizer.scaled_by_token == ["value"]
    assert not SequenceDataLoaders.from_tensors(
        *rows, scale_by_token=False
    ).tokenizer.scaled_by_token
    with pytest.raises(MLTrainError, match="'yes' is none"):
        load(scale_by_token="yes")
    with pytest.raises(MLTrainError, match="both tokens and values"):
        SequenceDataLoaders.from_tensors(None, rows[1], scale_by_token=True)
    with pytest.raises(MLTrainError, match="fitted with 'value' scaled for each token"):
        load(tokenizer=load().tokenizer, scale_by_token=False)


def test_rare_constant_and_unknown_tokens_get_a_usable_scale():
    def rows(kinds, values):
        return pd.DataFrame({"stay": 99, "kind": kinds, "value": values, "held": False})

    odd = rows(
        ["rare", *["flag"] * 30, *["zero"] * 30, "bare"],
        [5e4, *[0.1 + 0.2, 0.3] * 15, *[0] * 30, np.nan],
    )
    dls = load(pd.concat([ward(), odd], ignore_index=True))
    new = rows(["rare", "flag", "zero", "bare", "new"], [5.1e4, 0.31, 1, 50, 50])
    batch = dls.test_dl(new).one_batch()
    scaled = batch["values"][0]
    assert (scaled[:3] > 0.1).all() and (scaled.abs() < 3).all()
    (centre,), (spread,) = dls.tokenizer.scaler.centre, dls.tokenizer.scaler.spread
    assert np.allclose(scaled[3:], np.arcsinh((50 - centre) / spread))
    assert np.allclose(dls.tokenizer.unscale(scaled, batch["input_ids"])[:, 0], new["value"])
    with pytest.raises(MLTrainError, match="Give the tokens too"):
        dls.tokenizer.unscale(scaled + 1)


@pytest.mark.parametrize("names", [["value"], ["cost", "value"]])
def test_the_loaders_values_are_unscaled_without_their_ids(names):
    dls, table = load(values=names), ward()[names]
    unscale, batch = dls.tokenizer.unscale, dls.valid.one_batch()
    batch["input_ids"].fill_(0)
    assert np.allclose(unscale(batch["values"]), table[:80])
    assert np.allclose(unscale(batch["values"][2, 3:]), table[23:30])
    assert np.allclose(unscale(batch["values"][:, 1]), table[1:80:10])
    assert np.allclose(unscale(dls.train_ds[1]["values"]), table[90:100])
    copied = pickle.loads(pickle.dumps(dls.train_ds))
    assert np.allclose(unscale(copied[1]["values"]), table[90:100])
    with pytest.raises(MLTrainError, match="Give the tokens too"):
        unscale(batch["values"].flip(0))


def test_every_value_is_shown_on_the_scale_of_its_token():
    learn, table = learner(dls := load()), ward()

    def fit(kinds, values):
        usual = KINDS.loc[list(kinds)]
        return (np.abs(np.array(values, float) - usual["mean"]) < 5 * usual["sd"]).all()

    scores, guesses = learn.score(table[:30]), learn.predict_next(table[:30], k=3)
    assert fit(scores["token"], scores["expected_value"]) and fit(
        guesses["token"], guesses["value"]
    )
    results = learn.show_results()
    assert fit(results["true"], results["amount"]) and fit(results["true"], results["expected"])
    cells = pd.Series(dls.show_batch().to_numpy().ravel()).str.extract(r"(.*) \((.*)\)")
    assert fit(cells[0], cells[1])
    shown = [token for row in learn.show_masks().rows for token in row]
    assert fit([token[0] for token in shown], [token[3] for token in shown])
    assert f"{table['value'][table['held']].max():.4g}" in str(dls.summary())
    by_medians = (table["value"] - table["kind"].map(KINDS["mean"])).abs().mean()
    errors = [learn.validate()[-1], *learn.compare_baselines()["value error"]]
    assert all(by_medians / 3 < error < 2 * by_medians for error in errors)


def test_a_saved_model_keeps_its_scales(tmp_path):
    learn, table = learner(load()), ward()[:20]
    folder = learn.save_pretrained("model")
    pd.testing.assert_frame_equal(load_predictor(folder).score(table), learn.score(table))
    assert load(ward(300), tokenizer=folder).tokenizer.scaler == learn.tokenizer.scaler
    manifest = json.loads((file := folder / "mltrain.json").read_text())
    manifest["tokenizer"]["scaler"]["token_spreads"][0].pop()
    file.write_text(json.dumps(manifest))
    with pytest.raises(MLTrainError, match="scales for the tokens"):
        load_predictor(folder)


def test_a_model_that_was_trained_by_column_gets_its_data_so():
    old = learner(plain := load(scale_by_token=False))
    folder = old.save_pretrained("model")
    for source in (folder, old):
        with pytest.warns(MLTrainWarning, match="Kept the scaling"):
            learn = classifier_learner(load(label_col="died"), source, precision="fp32")
        assert torch.equal(values_of(learn.dls), values_of(plain))
    assert load_pretrained(folder, precision="fp32").validate(dl=load().valid) == old.validate()
    with pytest.raises(MLTrainError, match="scaling"):
        classifier_learner(load(label_col="died", scale_by_token=True), folder)


class Stop(Callback):
    def before_epoch(self):
        if self.epoch == 1:
            raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.parametrize("factory", [masked_learner, classifier_learner])
def test_a_checkpoint_is_resumed_with_its_own_scaling(factory):
    def run(scale_by_token, epochs=2, **options):
        dls = load(label_col="died", scale_by_token=scale_by_token)
        (learn := learner(dls, factory, **options)).fit(epochs)
        return learn

    with pytest.raises(KeyboardInterrupt):
        run(False, checkpoint_dir="run", cbs=Stop())
    with pytest.raises(MLTrainError, match="scale_by_token=False"):
        run(True, checkpoint_dir="run")
    other = learner(load(label_col="died"), factory, checkpoint_dir="run")
    with pytest.raises(MLTrainError, match="epochs"):
        other.fit(3)
    assert other.tokenizer.scaled_by_token == other.dls.tokenizer.scaled_by_token == ["value"]
    whole, resumed = run(False), run(None, checkpoint_dir="run")
    assert all(map(torch.equal, whole.model.parameters(), resumed.model.parameters()))
    assert resumed.embed(ward()).equals(whole.embed(ward()))
    for _ in range(2):
        assert run(None, 1, checkpoint_dir="new").tokenizer.scaled_by_token == ["value"]


def test_load_follows_the_file_and_spares_another_learner_on_the_same_loaders():
    old, dls = learner(load(scale_by_token=False)), load()
    torch.save(dict(old.model.state_dict()), "unmarked.pth")
    first, second = learner(dls), learner(dls, model_dir=".")
    before = first.validate()
    first.save("by-token")
    second.load("unmarked", with_opt=False)
    assert second.validate() == old.validate() and first.validate() == before
    assert learner(load()).load("by-token").validate() == before
    with pytest.raises(MLTrainError, match=r"scale_by_token=\['value'\]"):
        old.load("by-token")


def test_a_search_goes_on_with_the_scaling_of_its_trials():
    def run(n_trials, **options):
        space = {"lr": loguniform(1e-3, 1e-2)}
        return search(lambda _: learner(load(**options)), space, n_trials, 1, verbose=False)

    first, result = run(1, scale_by_token=False), run(2)
    assert result.learner(0).validate()[0] == pytest.approx(first.best_value)
    assert load_pretrained(Path("search/trial-1")).tokenizer.scaled_by_token == []


@pytest.mark.parametrize("centre", [0.3, 2.19, 1e4])
def test_a_zero_comes_back_as_zero_and_a_small_value_as_itself(centre):
    values = np.array([[0], [centre / 1000], [centre], [centre * 1.1], [centre * 1.3]])
    scaler = Scaler.fit(values)
    back = scaler.unscale(scaler.scale(values)).numpy()
    assert back[0] == 0 and np.allclose(back, values, rtol=1e-3, atol=0)
