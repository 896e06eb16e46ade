"""A user's own `Objective`, against plain torch; and `Predictor`, against the learners."""

import ast
import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from factories import FACTORIES
from helpers import VOCAB, changed, counting_rows, shopper_loaders, weights
from hub import review_loaders, reviews, tiny
from torch import nn

from mltrain.all import (
    SGD,
    Callback,
    ClassifierLearner,
    ClassifyObjective,
    DataLoaders,
    MaskedLearner,
    MaskedObjective,
    MLTrainError,
    MLTrainWarning,
    Objective,
    SequenceDataLoaders,
    classifier_learner,
    load_predictor,
    load_pretrained,
    objective_learner,
    simulate_shoppers,
)

ROOT = Path(__file__).parents[1]
EVENTS = simulate_shoppers(12)
pytestmark = pytest.mark.filterwarnings(
    "ignore::mltrain.all.MLTrainWarning", "error:You are shadowing"
)


class Odd(Objective):
    """Which ids are odd, after some are blanked at random."""

    def __init__(self, p=0.0):
        self.p = p

    def build(self, encoder):
        return nn.ModuleDict(dict(body=encoder, out=nn.Linear(encoder.config.width, 1)))

    def prepare(self, batch, model):
        ids, real = batch["input_ids"], batch["attention_mask"]
        seen = ids.masked_fill(torch.rand(ids.shape) < self.p, self.tokenizer.vocab.mask_id)
        return dict(ids=seen, real=real), dict(odd=ids[real].float() % 2)

    def logits(self, model, ids, real):
        return model.out(model.body(ids, real, return_hidden=True))[..., 0]

    def forward(self, model, inputs):
        return self.logits(model, **inputs)[inputs["real"]]

    def losses(self, pred, odd):
        return F.binary_cross_entropy_with_logits(pred, odd, reduction="none")

    def metrics(self):
        def right(pred, odd):
            return (pred > 0) == odd

        return [right]

    def answers(self, model, batch):
        return dict(logit=self.logits(model, batch["input_ids"], batch["attention_mask"]))


def learner(objective=None, bs=4, **options):
    dls = SequenceDataLoaders.from_events(EVENTS, "customer_id", "token", bs=bs, valid_pct=0.3)
    return objective_learner(dls, objective or Odd(), precision="fp32", seed=0, **options)


def plain_logits(model, batch):
    real = batch["attention_mask"]
    logits = model.out(model.body(batch["input_ids"], real, return_hidden=True))[..., 0]
    return logits[real], batch["input_ids"][real].float() % 2


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_fit_takes_the_steps_of_plain_torch(accumulate):
    learn = learner(opt_func=SGD, clip=None, wd=0.0, accumulate=accumulate)
    learn.dls.loaders[0] = batches = list(learn.dls.train)[:2]
    model = copy.deepcopy(learn.model)
    learn.fit(1, 0.1)
    opt = torch.optim.SGD(model.parameters(), 0.1)
    for group in [batches] if accumulate == 2 else [[batch] for batch in batches]:
        logits, odd = map(torch.cat, zip(*(plain_logits(model, b) for b in group), strict=True))
        F.binary_cross_entropy_with_logits(logits, odd).backward()
        opt.step(), opt.zero_grad()
    torch.testing.assert_close(weights(learn.model), weights(model), atol=1e-5, rtol=0)


def test_accumulating_two_uneven_terms_gives_the_gradient_of_one_batch():
    class Both(Odd):
        def losses(self, pred, odd):
            return dict(all=super().losses(pred, odd), rare=pred[odd.cumsum(0) < 3].square())

    learn = learner(Both(), opt_func=SGD, clip=None, wd=0.0, accumulate=2)
    rows = learn.dls.train.new(bs=1, shuffle=False)
    learn.dls.loaders[0] = batches = [next(iter(rows)), list(rows)[-1]]
    model = copy.deepcopy(learn.model)
    learn.fit(1, 0.1)
    terms = [Both().losses(*plain_logits(model, batch)) for batch in batches]
    sum(torch.cat([found[name] for found in terms]).mean() for name in terms[0]).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    torch.testing.assert_close(weights(learn.model), weights(model), atol=1e-5, rtol=0)


def test_a_layer_on_the_encoder_itself_and_a_tuple_are_saved_and_the_source_is_left_alone():
    class Inside(Odd):
        def build(self, encoder):
            encoder.head, encoder.out = nn.Identity(), nn.Linear(encoder.config.width, 1)
            return encoder

        def logits(self, model, ids, real):
            return model.out(model(ids, real, return_hidden=True))[..., 0]

    masked = learner(MaskedObjective())
    before, objective, fresh = masked.validate(), Inside(), Inside()
    objective.lags, objective.table, fresh.lags = (1, 7), torch.ones(1), (1,)
    with pytest.warns(MLTrainWarning, match="'table'.*not be saved"):
        learn = learner(objective, model=masked, metrics=objective.metrics())
    assert masked.validate() == before and len(learn.validate()) == 2
    loaded = load_predictor(learn.save_pretrained("saved"), objective=fresh)
    assert loaded.objective.lags == (1, 7) and not changed(loaded.model, weights(learn.model))


def test_ones_own_loaders_take_a_vocab():
    learn = objective_learner(
        DataLoaders([dict(input_ids=counting_rows(4), attention_mask=torch.ones(4, 8) > 0)], []),
        Odd(),
        vocab=VOCAB,
    )
    assert learn.predict([[5, 6, 7]])["position"].tolist() == [0, 1, 2]


def test_the_loss_and_metrics_are_means_over_targets_at_any_batch_size():
    learn = learner()
    (whole,) = learn.dls.valid.new(bs=999)
    logits, odd = plain_logits(learn.model.eval(), whole)
    expected = F.binary_cross_entropy_with_logits(logits, odd), ((logits > 0) == odd).float().mean()
    for bs in (1, 3):
        found = list(learn.validate(dl=learn.dls.valid.new(bs=bs)))
        assert found == pytest.approx([x.item() for x in expected], abs=1e-5)


def test_random_choices_are_new_in_training_and_fixed_in_validation():
    seen = []
    learn = learner(Odd(0.5), cbs=Callback(after_pred=lambda cb: seen.append(cb.xb[0])))
    learn.dls.loaders[:] = [[learn.dls.train.one_batch()]] * 2
    learn.fit(2)
    assert not seen[0].equal(seen[2]) and seen[1].equal(seen[3])


def test_lr_find_freeze_and_resuming_work():
    def fit(learn):
        learn.fit_one_cycle(2, 1e-2)
        return learn.model

    expected = weights(fit(learner(Odd(0.3))))
    (learn := learner(Odd(0.3))).lr_find(num_it=5, show_plot=False)
    assert not changed(fit(learn), expected)
    crash = Callback(after_loss=lambda cb: 1 / (cb.epoch - 1))
    with pytest.raises(ZeroDivisionError):
        fit(learner(Odd(0.3), checkpoint_dir="run", cbs=crash))
    with pytest.raises(MLTrainError, match="differs in the objective"):
        fit(learner(Odd(0.1), checkpoint_dir="run"))
    assert not changed(fit(learn := learner(Odd(0.3), checkpoint_dir="run")), expected)
    learn = learner()
    before = weights(learn.model)
    learn.freeze()
    learn.fit(1)
    assert "out.weight" in (names := changed(learn.model, before))
    assert not any("blocks" in name or "embedding" in name for name in names)


def test_it_is_saved_loaded_and_fine_tuned():
    (learn := learner(Odd(0.3))).fit(1)
    folder, found = learn.save_pretrained("saved"), learn.predict(EVENTS)
    assert found["token"].tolist() == EVENTS["token"].tolist()
    mixed = EVENTS.sort_values("time", kind="stable")  # The ids take turns.
    pd.testing.assert_frame_equal(learn.predict(mixed), found.loc[mixed.index], atol=1e-5)
    first = found[found["customer_id"] == 0][: learn.tokenizer.max_len]
    number = {token: i for i, token in enumerate(learn.tokenizer.vocab.tokens)}
    ids = torch.tensor([[number.get(token, number["[UNK]"]) for token in first["token"]]])
    logits, _ = plain_logits(learn.model.eval(), dict(input_ids=ids, attention_mask=ids > 0))
    assert first["logit"].tolist() == pytest.approx(logits.tolist(), abs=1e-5)
    for load in (load_pretrained, load_predictor):
        loaded = load(folder, objective=Odd())
        pd.testing.assert_frame_equal(loaded.predict(EVENTS), found, atol=1e-5)
        assert loaded.objective.p == 0.3
        with pytest.raises(MLTrainError, match=r"pass objective=Odd\(\)"):
            load(folder)
    again = load_pretrained(folder, objective=Odd(), precision="fp32")
    assert list(again.validate(dl=learn.dls.valid)) == pytest.approx(list(learn.validate()))
    dls = SequenceDataLoaders.from_events(
        EVENTS, "customer_id", "token", label_col="label", tokenizer=folder
    )
    for source in (folder, learn):
        body = classifier_learner(dls, source).model.body
        assert body.embedding.tokens.weight.equal(learn.model.body.embedding.tokens.weight)


def test_a_saved_folder_keeps_its_answers():
    folder = ROOT / "tests/saved/objective-v1"
    found = load_predictor(folder, objective=Odd()).predict([["pasta", "basil", "beer"]])
    expected = pd.read_csv(folder / "answers.csv")
    assert found["logit"].tolist() == pytest.approx(expected["logit"].tolist(), abs=1e-5)


def test_a_hugging_face_encoder_and_an_answer_for_each_row():
    class Size(Objective):
        whole_rows = True

        def build(self, encoder):
            return nn.ModuleList([encoder, nn.Linear(encoder.config.hidden_size, 1)])

        def prepare(self, batch, model):
            return batch, dict(size=batch["attention_mask"].sum(1))

        def forward(self, model, inputs):
            return model[1](model[0](inputs["input_ids"], inputs["attention_mask"])[0][:, 0])[:, 0]

        def losses(self, pred, size):
            return dict(plain=(pred - size).abs(), squared=(pred - size).square())

        def answers(self, model, batch):
            return dict(size=self.forward(model, batch))

    texts, encoder = reviews(16), tiny().bert
    learn = objective_learner(review_loaders(texts, None), Size(), encoder, precision="fp32")
    learn.fit(1)
    loss, *terms = learn.validate()
    assert learn.model[0] is encoder and len(terms) == 2 and loss == pytest.approx(sum(terms))
    loaded = load_predictor(learn.save_pretrained("saved"), objective=Size())
    found = learn.predict(texts["text"][:3].tolist())
    assert found.shape == (3, 1)
    pd.testing.assert_frame_equal(loaded.predict(texts["text"][:3].tolist()), found, atol=1e-5)


@pytest.mark.parametrize(
    ("method", "wrong", "message"),
    [
        ("build", lambda *_: nn.Linear(1, 1), "holds the encoder"),
        ("prepare", lambda _, batch, model: batch, "two dicts"),
        ("prepare", Objective.prepare, "has no method prepare"),
        ("losses", lambda _, pred, odd: pred.mean(), "reduction='none'"),
        ("forward", lambda *_: {}["nothing"], "trial batch, with KeyError"),
    ],
)
def test_a_mistake_stops_the_factory_and_says_what_to_do(method, wrong, message):
    with pytest.raises(MLTrainError, match=message):
        learner(type("Wrong", (Odd,), {method: wrong})())


def test_only_an_instance_of_ones_own_or_a_built_in_objective_is_taken():
    dls = shopper_loaders(EVENTS, label_col="label")
    assert isinstance(objective_learner(dls, MaskedObjective(p=0.2)), MaskedLearner)
    assert isinstance(objective_learner(dls, ClassifyObjective(pool="max")), ClassifierLearner)
    for wrong, message in [(Odd, "an instance"), (type("X", (MaskedObjective,), {})(), "itself")]:
        with pytest.raises(MLTrainError, match=message):
            objective_learner(dls, wrong)


@pytest.mark.slow
@pytest.mark.parametrize("name", FACTORIES)
def test_a_loaded_predictor_gives_the_learners_answers(name):
    factory, data, model, options, method = FACTORIES[name]
    dls, src = data()
    learn = factory(dls, model and model(), max_steps=2, **options)
    learn.fit(1, 1e-2)
    predictor = pickle.loads(pickle.dumps(load_predictor(learn.save_pretrained("saved"))))
    found, expected = (pd.DataFrame(getattr(x, method)(src)) for x in (predictor, learn))
    pd.testing.assert_frame_equal(found, expected, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_the_packages_down_to_inference_load_and_answer_without_fastai():
    code = f"""
import importlib, pkgutil, sys
for name in "core storage read data masking models objectives inference".split():
    package = importlib.import_module(f"mltrain.{{name}}")
    for module in pkgutil.iter_modules(package.__path__):
        importlib.import_module(f"{{package.__name__}}.{{module.name}}")
predictor = package.load_predictor({str(ROOT / "tests/saved/models-v1/words")!r})
print(len(predictor.embed(["a b", "b"])), *{{"fastai", "matplotlib", "IPython"}} & set(sys.modules))
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.stdout == "2\n", done.stdout + done.stderr


def test_the_tutorials_objective_takes_at_most_100_lines_and_only_public_names():
    page = ROOT / "nbs/tutorials/12_write_your_own_objective.ipynb"
    cells = json.loads(page.read_text("utf-8"))["cells"]
    code = "\n".join("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")
    imported = [n.module for n in ast.walk(ast.parse(code)) if isinstance(n, ast.ImportFrom)]
    assert [name for name in imported if "mltrain" in name] == ["mltrain.all"]
    assert len(code.splitlines()) <= 100 and "._" not in code
