"""`ModelView` on each kind of model, against what is known from how the model was built."""

import pytest
import torch
from hub import tiny
from torch import nn

from mltrain.all import EncoderConfig, MLTrainError, SequenceDataLoaders, SequenceEncoder, Vocab
from mltrain.models.view import ModelView


class Backwards(nn.Module):
    """Declares its parts in the reverse of the order in which they run."""

    def __init__(self):
        super().__init__()
        self.out = nn.Linear(8, 30)
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(8, 2, 16, batch_first=True) for _ in range(2)
        )
        self.table = nn.Embedding(30, 8)

    def states(self, tokens):
        return [x := self.layers[1](self.table(tokens)), self.layers[0](x)]

    def forward(self, tokens, *, scale=1):
        return self.out(self.states(tokens)[-1]) * scale


def batch_and_tokenizer(rows, **options):
    dls = SequenceDataLoaders.from_tensors(rows, valid_pct=0, **options)
    return dict(dls.train.one_batch()), dls.tokenizer


def test_a_users_model_is_called_under_its_own_names_and_read():
    batch, tokenizer = batch_and_tokenizer([[5, 6, 7]], vocab=Vocab(30, 0, 1))
    spec = ModelView(model := Backwards().eval(), tokenizer)
    inputs = spec.inputs(batch, torch.tensor([[False, True, False]]))
    assert {name: x.tolist() for name, x in inputs.items()} == {"tokens": [[5, 1, 7]]}
    logits = spec.read(spec.call({"scale": 2} | inputs)).logits
    torch.testing.assert_close(logits, 2 * model(inputs["tokens"]))
    torch.testing.assert_close(spec.hidden_states(inputs), model.states(inputs["tokens"])[-1])
    torch.testing.assert_close(spec.layer_states(batch), model.states(batch["input_ids"])[-1])
    assert not spec.takes_target_index and spec.usable_length() is None
    assert spec.token_table() is None and spec.token_table(guess=True) is model.table
    with pytest.raises(MLTrainError, match="needs its tokenizer"):
        ModelView(model).inputs(batch, batch["attention_mask"])


def test_blocks_and_groups_follow_the_order_of_running():
    spec = ModelView(model := Backwards())
    declared = [[layer] for layer in model.layers]
    assert spec.blocks() == declared[::-1] and spec.blocks(ordered=False) == declared
    parts = model.table, model.layers[1], model.layers[0], model.out
    assert list(map(set, spec.layer_groups())) == [set(part.parameters()) for part in parts]
    assert spec.run_order(lambda: model.out(torch.ones(8))).keys() == set(model.out.parameters())


def test_a_bare_tensor_holds_values_for_series_without_tokens():
    _, tokenizer = batch_and_tokenizer(None, values=torch.randn(4, 6, 2))
    output = ModelView(nn.Linear(2, 2), tokenizer).read(x := torch.ones(4, 6, 2))
    assert output.logits is None and output.values is x


def test_the_built_in_encoder_takes_target_index_inside_a_wrapper_too():
    model = SequenceEncoder(EncoderConfig(30, width=8))
    assert ModelView(nn.DataParallel(model)).takes_target_index
    assert ModelView(model).token_table() is model.embedding.tokens


def test_a_hugging_face_model_gives_its_limit_and_its_present_table():
    spec = ModelView(model := tiny("Roberta").eval())
    ids = torch.full((1, spec.usable_length()), 7)
    torch.testing.assert_close(spec.hidden_states({"input_ids": ids}), model.roberta(ids)[0])
    with pytest.raises((IndexError, RuntimeError)):
        model(torch.full((1, spec.usable_length() + 1), 7))
    size = len(spec.token_table().weight)
    model.resize_token_embeddings(size + 3, mean_resizing=False)
    assert len(spec.token_table().weight) == size + 3
