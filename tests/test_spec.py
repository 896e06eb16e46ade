"""A model is read by a spec that is proved, shown, saved and open to the user's word."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import SIZE, VOCAB, counting_rows, tiny_bert
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

from mltrain.all import (
    CrossEntropyLossFlat,
    DataLoaders,
    Learner,
    MaskedAccuracy,
    MaskTokensCallback,
    MLTrainError,
    MLTrainWarning,
    ModelSpec,
    SequenceDataLoaders,
    classifier_learner,
    load_pretrained,
    masked_learner,
)
from mltrain.inference import load_predictor
from mltrain.models.lora import merged

ROWS = counting_rows(16)
LISTS = [row[row > 0].tolist() for row in ROWS]
LEFT = torch.tensor([[0] * (8 - len(row)) + row for row in LISTS])


class Net(nn.Module):
    """Its output is whatever `form` makes of the model, the states and the logits."""

    def __init__(self, form=None, width=12):
        super().__init__()
        self.form = form
        self.table, self.places = nn.Embedding(SIZE, width), nn.Parameter(torch.randn(8, width))
        self.layer = nn.TransformerEncoderLayer(width, 2, 16, 0.0, batch_first=True)
        self.norm, self.out = nn.LayerNorm(width), nn.Linear(width, SIZE)
        self.side = nn.Linear(width, SIZE)

    def states(self, ids, pads=None):
        x = self.table(ids) + self.places[: ids.shape[1]]
        return self.norm(self.layer(x, src_key_padding_mask=ids == 0 if pads is None else pads))

    def forward(self, ids):
        states = self.states(ids)
        return self.form(self, states, self.out(states)) if self.form else self.out(states)


class Across(Net):
    def forward(self, ids):
        return super().forward(ids.T).transpose(0, 1)


def two_heads(net, states, logits):
    return net.side(states), logits


def torch_loaders(rows=ROWS, bs=8, **options):
    return DataLoaders(DataLoader(rows, bs, **options), DataLoader(rows, bs, **options))


def labelled(rows=ROWS):
    return torch_loaders(TensorDataset(rows, ROWS[:, 0] % 2))


def masked(model, dls=None, **options):
    return masked_learner(dls or torch_loaders(), model, VOCAB, precision="fp32", **options)


def mean_states(model, rows=ROWS, states=None):
    states, real = model.states(rows) if states is None else states, (rows != 0)[..., None]
    return ((states * real).sum(1) / real.sum(1)).detach()


def vectors(learn, rows=LISTS):
    return torch.tensor(learn.embed(rows).to_numpy())


def loss_of(model, dls=None, **options):
    """The validation loss, under masks that depend on the rows alone."""
    return masked(model, dls, **options).validate()[0]


def twins(*models):
    for model in models[1:]:
        model.load_state_dict(models[0].state_dict())
    return models


def lines_to_paste(error):
    return [eval(line) for line in re.findall(r"spec=(ModelSpec\(.*\))", str(error.value))]


def test_the_spec_prints_in_plain_lines_and_can_be_passed_back():
    model = Net(lambda net, states, logits: {"h": states, "scores": logits})
    learn = masked(model, torch_loaders(LEFT), spec=ModelSpec(ignore_index=-1))
    shown = dict(line.split(maxsplit=1) for line in repr(learn.spec).splitlines())
    assert shown["logits"] == "'scores'" and shown["hidden"] == "the input of out.weight"
    assert (shown["padding_side"], shown["blocks"]) == ("left", "layer")
    assert shown["ignore_index"] == "-1 (as given)"
    assert masked(model, torch_loaders(LEFT), spec=learn.spec).validate() == learn.validate()


def test_two_outputs_that_could_be_the_logits_are_asked_about():
    plain, model = twins(Net(), Net(two_heads))
    with pytest.raises(MLTrainError, match="cannot prove") as error:
        masked(model)
    assert lines_to_paste(error) == [ModelSpec(logits=0), ModelSpec(logits=1)]
    assert loss_of(model, spec=ModelSpec(logits=1)) == pytest.approx(loss_of(plain), abs=1e-5)


@pytest.mark.parametrize(
    "place", [-1, "out", lambda output: output[1], lambda output: output[1] + 1]
)
def test_each_kind_of_place_overrides_on_a_stock_learner_too(place):
    plain, model = twins(Net(), Net(two_heads))
    masker = MaskTokensCallback(VOCAB, spec=ModelSpec(logits=place))
    learn = Learner(
        torch_loaders(), model, CrossEntropyLossFlat(), cbs=masker, metrics=MaskedAccuracy()
    )
    assert list(learn.validate()) == pytest.approx(masked(plain).validate()[:2], abs=1e-5)
    assert learn.spec.given == ["logits"]


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        (lambda: ModelSpec(hidden="nrom"), "Did you mean 'norm'"),
        (lambda: ModelSpec(logits=5), "no tensor there"),
        (lambda: ModelSpec(hidden=lambda output: output.mean(1)), "a vector for each position"),
        (lambda: ModelSpec(inputs={"ids": "tokens"}), "unknown"),
        (lambda: ModelSpec(padding_side="start"), "'left' or 'right'"),
        (lambda: {"logits": 0}, "must be a ModelSpec"),
    ],
)
def test_a_wrong_spec_is_refused(spec, message):
    with pytest.raises(MLTrainError, match=message):
        masked(Net(), spec=spec())


def test_a_penalty_is_not_taken_for_the_loss():
    forms = (
        None,
        lambda n, x, y: (x.square().mean(), y),
        lambda n, x, y: dict(loss=x.std(), logits=y),
    )
    plain, first, named = twins(*map(Net, forms))
    assert loss_of(first) == pytest.approx(loss_of(plain), abs=1e-5)
    with pytest.raises(MLTrainError, match="its loss") as error:
        masked(named)
    assert loss_of(named, spec=lines_to_paste(error)[0]) == pytest.approx(loss_of(plain), abs=1e-5)


def test_an_output_that_has_another_form_in_training():
    def form(net, states, logits):
        return (net.side(states)[..., :3], logits) if net.training else logits

    models = twins(Net(), Net(form))
    for model in models:
        masked(model, seed=0).fit(1, 1e-2)
    assert_close(models[1].out.weight, models[0].out.weight)


def test_what_was_given_is_saved_and_reaches_a_new_head(tmp_path):
    model = Net(two_heads)
    spec = ModelSpec(logits=lambda output: output[1], hidden="layer", padding_side="left")
    learn = masked(model, spec=spec)
    x = model.table(LEFT) + model.places
    expected = mean_states(model, LEFT, model.layer(x, src_key_padding_mask=LEFT == 0))
    folder, tuned = learn.save_pretrained(tmp_path / "a"), classifier_learner(labelled(LEFT), learn)
    tuned.save_pretrained(tmp_path / "b")
    loaded = [
        load(tmp_path / name, Net(two_heads))
        for name in "ab"
        for load in (load_pretrained, load_predictor)
    ]
    for answers in (learn, tuned, pickle.loads(pickle.dumps(tuned)), copy.deepcopy(learn), *loaded):
        assert_close(vectors(answers), expected)
    assert load_pretrained(folder, Net(two_heads)).spec == learn.spec
    assert loaded[0].predict_next(LISTS[:1]).equals(learn.predict_next(LISTS[:1]))


def test_a_function_that_is_not_saved_is_asked_for_again(tmp_path):
    def doubled(output):
        return 2 * output[0]

    model = Net(lambda net, states, logits: (states, logits))
    masked(model, spec=ModelSpec(hidden=doubled)).save_pretrained(tmp_path)
    with pytest.raises(MLTrainError, match=r"spec=ModelSpec\(hidden=doubled\)"):
        load_predictor(tmp_path, model).embed(LISTS)
    again = load_pretrained(tmp_path, model, spec=ModelSpec(hidden=doubled))
    assert_close(vectors(again), 2 * mean_states(model))


def test_two_learners_keep_their_own_specs_of_one_model():
    model = Net(two_heads)
    first, second = (masked(model, spec=ModelSpec(logits=i)) for i in (0, 1))
    answers = [
        (x.validate()[0], x.predict_next(LISTS[:1])["prob"][0]) for x in (first, second, first)
    ]
    assert answers[0] == answers[2] and all(np.array(answers[0]) != answers[1])


def test_our_loaders_pad_on_the_left_when_told():
    model, seen = Net(), []
    dls = SequenceDataLoaders.from_tensors(LISTS, vocab=VOCAB, bs=8)
    learn = masked_learner(dls, model, spec=ModelSpec(padding_side="left"))
    model.table.register_forward_pre_hook(lambda module, args: seen.append(args[0]))
    learn.fit(1)
    assert all(ids[:, -1].all() for ids in seen) and not all(ids[:, 0].all() for ids in seen)


@pytest.mark.parametrize("bs", [8, 4])
def test_a_length_first_model_works_everywhere(bs, tmp_path):
    learners = [masked(model, torch_loaders(bs=bs), seed=0) for model in twins(Net(), Across())]
    for learn in learners:
        learn.fit(1, 1e-2)
    plain, across = learners
    assert (plain.spec.batch_first, across.spec.batch_first) == (True, False)
    assert list(across.validate()) == pytest.approx(plain.validate(), rel=1e-4)
    assert_close(vectors(across), vectors(plain), atol=1e-3, rtol=0)
    assert np.allclose(across.score(LISTS)["surprise"], plain.score(LISTS)["surprise"], atol=1e-3)
    assert repr(across.show_masks()) == repr(plain.show_masks())
    assert across.show_results()["true"].equals(plain.show_results()["true"])
    assert_close(across.get_preds(), plain.get_preds(), atol=1e-3, rtol=0)
    assert across.check().rows == plain.check().rows
    assert [f.kind for f in across.check().findings] == [f.kind for f in plain.check().findings]


@pytest.mark.parametrize("own_masks", [False, True])
def test_batches_that_are_length_first_already_are_not_turned(own_masks):
    def mask_fn(ids):
        return ids.masked_fill(ids > 20, 1), ids.masked_fill(ids <= 20, -100)

    options = dict(mask_fn=mask_fn) if own_masks else {}
    plain, across = twins(Net(), Across())
    learn = masked(across, torch_loaders(bs=4, collate_fn=pad_sequence), **options)
    assert learn.validate()[0] == pytest.approx(
        loss_of(plain, torch_loaders(bs=4), **options), abs=1e-5
    )
    assert_close(vectors(learn), mean_states(plain))


def test_batches_that_do_not_tell_their_axes_are_said_to_be_guessed():
    batches = list(ROWS.T.split(4, 1))
    with pytest.warns(MLTrainWarning, match="data_batch_first=True"):
        masked(Across(), DataLoaders(batches, batches))


@pytest.mark.parametrize(
    ("form", "pads"),
    [
        ("real", lambda given: ~given),
        ("padding", lambda given: given),
        ("lengths", lambda given: torch.arange(8) >= given[:, None]),
        ("real (rows, 1, 1, length)", lambda given: ~given[:, 0, 0]),
    ],
)
def test_a_mask_of_any_name_gets_the_form_that_hides_the_padding(form, pads):
    class Told(Net):
        def forward(self, ids, hint):
            return self.out(self.states(ids, pads(hint)[:, : ids.shape[1]]))

    plain, told = twins(Net(), Told())
    learn = masked(told)
    assert learn.spec.inputs == {"hint": form}
    assert learn.validate()[0] == pytest.approx(loss_of(plain), abs=1e-5)


def test_an_input_that_no_experiment_explains_is_asked_for():
    class Segments(Net):
        def forward(self, ids, segments):
            return super().forward(ids) + segments[..., None]

    plain, model = twins(Net(), Segments())
    with pytest.raises(MLTrainError, match="needs 'segments'") as error:
        masked(model)
    assert loss_of(model, spec=lines_to_paste(error)[0]) == pytest.approx(loss_of(plain), abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("ignore", [-1, 0])
@pytest.mark.parametrize("where", ["model", "stock loss", "function"])
def test_mltrains_labels_take_the_ignore_index_of_the_loss(ignore, where):
    def function(logits, labels):
        return F.cross_entropy(logits.mT, labels, ignore_index=ignore)

    class Own(Net):
        def forward(self, ids, gold):
            return function(super().forward(ids), gold)

    plain, model = twins(Net(), Own() if where == "model" else Net())
    loss_func = {"function": function, "stock loss": CrossEntropyLossFlat(ignore_index=ignore)}
    learn = masked(model, loss_func=loss_func.get(where), accumulate=2, seed=0)
    assert learn.spec.ignore_index == ignore
    for each in (learn, masked(plain, accumulate=2, seed=0)):
        each.fit(1, 1e-2)
    assert_close(model.out.weight, plain.out.weight, atol=1e-4, rtol=0)


def test_values_are_found_beside_logits_in_any_order():
    class Amounts(Net):
        def forward(self, ids, values):
            states = self.states(ids) + values[..., None]
            return self.form(states, self.out(states), self.side(states)[..., 0])

    dls = torch_loaders(TensorDataset(ROWS, ROWS / 10))
    usual, other = twins(Amounts(lambda x, y, z: (y, z)), Amounts(lambda x, y, z: (z, x, y)))
    assert list(masked(other, dls).validate()) == pytest.approx(masked(usual, dls).validate())


def test_hidden_states_that_cannot_be_proved_are_asked_for_only_when_needed():
    model = Net(lambda net, states, logits: logits + net.side(states.flip(2)))
    learn = masked(model)
    learn.fit(1)
    for needs_them in (lambda: learn.embed(LISTS), lambda: classifier_learner(labelled(), learn)):
        with pytest.raises(MLTrainError, match="its hidden states") as error:
            needs_them()
    assert ModelSpec(hidden="norm") in lines_to_paste(error)
    tuned = classifier_learner(labelled(), learn, spec=ModelSpec(hidden="norm"))
    assert_close(vectors(tuned), mean_states(model))


def test_a_square_last_layer_is_asked_about_unless_it_was_trained_as_the_output_layer():
    model = Net(width=SIZE)
    with pytest.raises(MLTrainError, match="its hidden states"):
        classifier_learner(labelled(), model, vocab=VOCAB)
    assert_close(vectors(classifier_learner(labelled(), masked(model))), mean_states(model))


def test_embed_with_a_mask_fn_alone_leaves_out_the_padding_that_it_finds(tmp_path):
    def mask_fn(ids):
        return ids.masked_fill(ids > 20, 1), ids.masked_fill(ids <= 20, -100)

    learn = masked_learner(torch_loaders(LEFT), model := Net(), mask_fn=mask_fn)
    for answers in (learn, load_pretrained(learn.save_pretrained(tmp_path), Net())):
        assert_close(vectors(answers, LEFT), mean_states(model, LEFT))
    shifted = masked_learner(torch_loaders(), model, mask_fn=lambda ids: mask_fn(ids + 1))
    with pytest.raises(MLTrainError, match="vocab="):
        shifted.embed(ROWS)


def test_embed_with_an_input_fn():
    def input_fn(ids):
        return dict(ids=ids, attention_mask=ids != 0)

    learn = classifier_learner(labelled(), model := Net(), input_fn=input_fn)
    assert_close(vectors(learn, ROWS), mean_states(model))


@pytest.mark.parametrize("lora", [None, 2])
def test_embed_after_fine_tuning_gives_the_tuned_encoders_states(lora):
    learn = classifier_learner(labelled(), tiny_bert(), vocab=VOCAB, lora=lora)
    before = vectors(learn)
    learn.fit(1, 1e-2)
    output = learn.model.eval()(ROWS, attention_mask=ROWS != 0, output_hidden_states=True)
    assert_close(vectors(learn), mean_states(None, ROWS, output.hidden_states[-1]))
    assert not vectors(learn).allclose(before)


def test_a_subclass_of_a_hub_model_keeps_its_encoders_states():
    bert = tiny_bert()
    model = type("Mine", (type(bert),), {"__module__": __name__})(bert.config).eval()
    states = model.bert(ROWS, attention_mask=ROWS != 0)[0]
    assert_close(vectors(masked(model)), mean_states(None, ROWS, states))


@pytest.mark.parametrize("pool", [None, "gem"])
def test_a_classifier_goes_on_with_its_head_only_for_the_same_classes(pool):
    def loaders(names):
        return SequenceDataLoaders.from_tensors(LISTS, vocab=VOCAB, labels=list(names) * 8, bs=8)

    learn = classifier_learner(loaders("ab"), config=dict(width=16, n_layers=2), pool=pool)
    learn.fit(2, 1e-2)
    assert_close(classifier_learner(loaders("ab"), learn).get_preds(), learn.get_preds())
    other = classifier_learner(loaders("xy"), learn, pool=pool)
    assert not other.model.head.out.weight.equal(learn.model.head.out.weight)


class LastUnlessLabelled(Net):
    """As nanoGPT does, it spares the other positions' logits when it has no targets."""

    def forward(self, idx, targets=None):
        if targets is None:
            return self.out(self.states(idx)[:, [-1]]), None
        logits = self.out(self.states(idx))
        return logits, F.cross_entropy(logits.mT, targets, ignore_index=-1)


def test_a_model_that_predicts_every_position_only_with_labels_answers_too(tmp_path):
    model, plain = twins(LastUnlessLabelled(), Net())
    learn = load_pretrained(masked(model).save_pretrained(tmp_path), model=LastUnlessLabelled())
    assert_close(vectors(learn), mean_states(plain))
    found, expected = (x.fill_mask([5, None, 7])["prob"] for x in (learn, masked(plain)))
    assert np.allclose(found, expected)
    fresh = twins(plain, LastUnlessLabelled())[1]
    assert_close(vectors(classifier_learner(labelled(), fresh, vocab=VOCAB)), mean_states(plain))


@pytest.mark.parametrize("loss_func", [None, CrossEntropyLossFlat()])
def test_probabilities_are_not_taken_for_logits(loss_func):
    plain, soft = twins(Net(), Net(lambda net, states, logits: logits.softmax(-1)))
    assert loss_of(soft, loss_func=loss_func) == pytest.approx(loss_of(plain), 1e-5)
    found, expected = (masked(x).fill_mask([5, None, 7])["prob"] for x in (soft, plain))
    assert np.allclose(found, expected)


def test_keywords_get_the_mask_in_training_as_they_do_in_answers():
    class Wraps(Net):
        def forward(self, ids, **kwargs):
            return self.out(self.states(ids, ~kwargs.get("attention_mask", ids >= 0).bool()))

    plain, wraps = twins(Net(), Wraps())
    assert loss_of(wraps) == pytest.approx(loss_of(plain), 1e-5)


def test_a_model_that_sees_padding_in_training_sees_it_in_answers():
    class Unused(Net):
        def forward(self, ids, src_mask=None):
            assert src_mask is None
            return self.out(self.states(ids, ids < 0))

    model, short = Unused(), ROWS[:, -1] == 0
    expected = mean_states(model, states=model.states(ROWS, ROWS < 0))[short]
    assert_close(vectors(masked(model), [x for x in LISTS if len(x) < 8]), expected)


def test_a_mask_of_missing_values_is_not_given_the_padding():
    class Imputes(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.out = nn.Linear(2, 6), nn.Linear(6, 2)

        def forward(self, x, missing_mask):
            states = self.read(x * missing_mask) * missing_mask[..., :1]
            return self.out(states + states.sum(1, keepdim=True))

    dls = torch_loaders(torch.randn(16, 5, 2))
    with pytest.raises(MLTrainError, match="'missing_mask': 'value_mask'"):
        masked_learner(dls, Imputes()).validate()
    masked_learner(dls, Imputes(), spec=ModelSpec(inputs={"missing_mask": "value_mask"})).validate()


def test_neither_embeddings_nor_logits_are_offered_as_hidden_states():
    class Prefixed(Net):
        def forward(self, ids):
            return self.out(self.layer(F.pad(self.table(ids), (0, 0, 1, 0))))[:, 1:]

    with pytest.raises(MLTrainError, match="No layer of Prefixed"):
        masked(Prefixed()).embed(LISTS)


def test_the_copy_that_is_exported_keeps_the_spec():
    learn = masked(model := Across())
    batch = {"input_ids": ROWS[:3], "attention_mask": ROWS[:3] > 0}
    found = learn.objective.onnx_outputs(merged(model), batch)["logits"]
    assert_close(found, model(ROWS[:3].T).transpose(0, 1))


def test_a_forgotten_batch_first_is_named_where_turning_the_batch_cannot_help():
    class Forgot(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.places = nn.Embedding(len(VOCAB), 8), nn.Embedding(64, 8)
            self.block, self.out = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(8, len(VOCAB))

        def forward(self, ids):
            return self.out(self.block(self.table(ids) + self.places.weight[: ids.shape[1]]))

    with pytest.warns(UserWarning, match="no batch suits it"):
        masked(Forgot())
