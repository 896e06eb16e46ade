import pytest
import torch
from helpers import lively
from torch.testing import assert_close

from mltrain.all import EncoderConfig, MLTrainError, SequenceEncoder


@pytest.fixture
def model():
    torch.manual_seed(0)
    return lively(SequenceEncoder(EncoderConfig(n_tokens=20, n_values=1, width=16)))


def test_little_data_gets_a_small_size_and_a_misspelt_setting_is_refused():
    assert EncoderConfig.for_data(5_000, n_tokens=50).width == 64
    with pytest.raises(MLTrainError, match="Did you mean 'n_layers'"):
        EncoderConfig.for_data(5_000, layers=3)


def test_amounts_on_padding_change_nothing_and_targets_alone_give_the_same(model):
    ids, amounts = torch.tensor([[5, 1, 7, 0, 0]]), torch.tensor([[0.5, torch.nan, -1, 9, 9]])
    padded, short = model(ids, ids > 0, amounts), model(ids[:, :3], values=amounts[:, :3])
    assert_close(padded["logits"][:, :3], short["logits"])
    only = model(ids, ids > 0, amounts, target_index=torch.tensor([1]))
    assert_close(only["logits"], padded["logits"][:, 1])
    assert only["values"].shape == (1, 1)


def test_order_matters_between_steps_and_not_within_one(model):
    ids, steps = torch.tensor([[5, 1, 7, 9]]), torch.tensor([[0, 0, 0, 1]])
    logits = model(ids, steps=steps)["logits"]
    assert_close(model(ids[:, [2, 1, 0, 3]], steps=steps)["logits"], logits[:, [2, 1, 0, 3]])
    across = model(ids[:, [0, 1, 3, 2]], steps=steps)["logits"]
    assert not across[:, 1].allclose(logits[:, 1], atol=0.01)
