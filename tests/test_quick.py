"""The shortcut for small requests gives what the general reader does, or leaves them to it."""

from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch

from mltrain.all import SequenceDataLoaders, masked_learner, simulate_shoppers
from mltrain.data.new_data import new_events, new_rows
from mltrain.data.quick import quick_sequences
from mltrain.data.scaling import RAW
from mltrain.models import hidden_states, view
from mltrain.objectives.guesses import with_next_event

pytestmark = pytest.mark.filterwarnings("ignore::mltrain.core.errors.MLTrainWarning")
TABLE = simulate_shoppers(30).assign(
    age=lambda x: 20.5 + x["customer_id"],
    size=lambda x: np.where(x["amount"] > 3, "big", "small"),
    code=lambda x: 500 + pd.factorize(x["token"])[0],
    name=lambda x: "c" + x["customer_id"].astype(str),
    seconds=lambda x: (x["time"] - pd.Timestamp(0)).dt.total_seconds(),
    zoned=lambda x: x["time"].dt.tz_localize("Asia/Tokyo"),
)
MORE = dict(cat_cols="size", static_cols=["segment", "age"], time_features=True)
ROLES = {
    "all": (("customer_id", "token", "time", "amount"), MORE),
    "untimed": (("name", "code"), {}),
    "numbers": (("name", "code", "seconds", "amount"), MORE | {"scale_by_token": True}),
    "zoned": (("customer_id", "token", "zoned", ["amount", "code"]), {"time_features": True}),
}
ODD = [
    None,
    np.nan,
    np.inf,
    "",
    " milk",
    "milk\xa0",
    "new",
    "[1]",
    "1.0",
    "007",
    "e\u0301",
    -3,
    2.0,
]
ODD += [True, "Total", "2024-01-01", 20240101, [1], 10**30]


@cache
def loaders(kind):
    names, options = ROLES[kind]
    return SequenceDataLoaders.from_events(TABLE, *names, **options)


def assert_same(found, expected):
    assert list(found.fields) == [name for name in expected.fields if name != RAW]
    for name, field in found.fields.items():
        torch.testing.assert_close(field, expected.fields[name], rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(found.waits, expected.waits, rtol=0, atol=0, equal_nan=True)
    pd.testing.assert_index_equal(found.ids, expected.ids, exact=True)
    assert found.lengths.tolist() == expected.lengths.tolist()


def agrees(src, tokenizer, values=None):
    """Whether the shortcut takes `src`. If so, the general reader must do the same, in silence."""
    if (quick := quick_sequences(src, tokenizer, values)) is None:
        return False
    events = new_events(src, tokenizer, notes := [], values)
    assert_same(quick[0], tokenizer.sequences(events, notes))
    assert quick[1].items() <= events.attrs.items()
    by_row = quick_sequences(src, tokenizer, values, by_first_row=True)[0]
    assert_same(by_row, new_rows(src, tokenizer, notes, values))
    longer = tokenizer.sequences(events := with_next_event(events, tokenizer)[0], [])
    longer.fields["blank"] = torch.tensor(events["blank"].to_numpy())
    assert_same(quick_sequences(src, tokenizer, values, blanks=True)[0], longer)
    assert notes == []
    return True


@pytest.mark.parametrize("kind", ROLES)
def test_clean_requests_take_the_shortcut(kind):
    tokenizer = loaders(kind).tokenizer
    known = TABLE[TABLE["customer_id"].isin(TABLE["customer_id"].unique()[:12])]
    known = known[known[tokenizer.columns.token].astype(str).isin(tokenizer.vocab.ids)]
    table = known.sample(frac=1, random_state=0)
    as_json = table.assign(time=table["time"].astype(str)).to_dict("records")
    for src in (table, table[:1], as_json, table.astype({"token": "category"})):
        assert agrees(src, tokenizer) and agrees(src, replace(tokenizer, keep_types=True))
    tokens = tokenizer.vocab.tokens[3:9]
    assert agrees(tokens, tokenizer)
    assert agrees(tokens, tokenizer, [1, 2.5, 3, 4, 5, 6]) == (tokenizer.n_values == 1)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["all", "numbers"])
def test_odd_cells_get_the_general_readers_result_or_are_left_to_it(kind):
    tokenizer, table, taken = loaders(kind).tokenizer, TABLE.iloc[[40, 0, 41]], []
    for name, odd, rows in product(tokenizer.columns.names(), ODD, [{0}, {1}, {0, 1, 2}]):
        cells = [odd if i in rows else cell for i, cell in enumerate(table[name])]
        taken.append(agrees(table.assign(**{name: pd.Series(cells, table.index)}), tokenizer))
    assert any(taken) and not all(taken)


def test_the_built_in_encoder_answers_as_it_does_when_it_is_called_like_any_model(monkeypatch):
    learn = masked_learner(loaders("all"), config=dict(width=8, n_layers=1, n_heads=2))
    for param in learn.model.parameters():
        param.data += 0.2 * torch.randn_like(param)
    table = TABLE[:40].assign(amount=lambda x: x["amount"].mask(x.index % 7 == 0))
    calls = learn.embed, learn.score, learn.predict_next
    found = [call(table) for call in calls]
    for module in (hidden_states, view):
        monkeypatch.setattr(module, "takes_batch_as_it_is", lambda *_: False)
    assert all(map(pd.DataFrame.equals, found, [call(table) for call in calls]))
