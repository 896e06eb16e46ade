"""`profile` on set-ups with known faults, and on healthy ones."""

import copy
import time

import pytest
import torch
import transformers
from fastai.torch_core import to_detach
from helpers import VOCAB, Numbers, Tiny, changed, loaders, regression, shopper_loaders, weights
from hub import review_loaders, reviews, tiny, word_pieces
from torch import nn
from torch.utils.data import DataLoader

from mltrain.all import (
    Callback,
    CrossEntropyLossFlat,
    DataLoaders,
    FusedAdamW,
    Learner,
    MaskTokensCallback,
    MaxStepsCallback,
    MLTrainError,
    OptimWrapper,
    PrecisionCallback,
    TargetsOnlyCallback,
    Trainer,
    TrainingArguments,
    Vocab,
    classifier_learner,
    masked_learner,
    profile,
)


def kinds(report):
    """Its findings, without those that go by the clock alone."""
    return {f.kind for f in report.findings if f.kind != "masking" and "is slow" not in f.message}


@pytest.fixture
def native_bf16(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True}, raising=False)


class TwoBackbones(transformers.RobertaModel):
    def __init__(self, roberta):
        super().__init__(roberta.config)
        self.roberta, self.out = roberta, nn.Linear(24, 1)

    def forward(self, ids, mask):
        return self.out(self.roberta(ids, mask)[0].clamp(min=1e-6).pow(3).mean(1).pow(1 / 3))[:, 0]


class KeepResults(Callback):
    def __init__(self):
        self.kept = []

    def after_batch(self):
        self.kept.append((self.loss.item(), self.pred.detach().cpu().numpy()))


def test_it_names_each_cause_of_a_slow_classifier(native_bf16):
    def collate(rows):
        coded = [tokenizer(text, padding="max_length", max_length=36) for text, _ in rows]
        ids, mask = (
            torch.tensor([r[key] for r in coded]) for key in ("input_ids", "attention_mask")
        )
        return ids, mask, torch.tensor([label == "yes" for _, label in rows]).float()

    tokenizer, rows = word_pieces(), reviews()[["text", "label"]].to_numpy().tolist()
    dls = DataLoaders(*(DataLoader(rows, 8, collate_fn=collate) for _ in range(2)))
    model = TwoBackbones(tiny("Roberta", "Model"))
    learn = Learner(dls, model, nn.BCEWithLogitsLoss(), cbs=KeepResults())
    report = profile(learn, 12)
    assert kinds(report) == {
        "padding",
        "pooling",
        "loader",
        "unused",
        "sync",
        "precision",
        "optimizer",
    }
    for words in (
        "second backbone",
        "row by row",
        "KeepResults.after_batch",
        "bf16",
        "to about 36",
    ):
        assert any(words in finding.message for finding in report.findings)
    n_real = sum(len(tokenizer(text)["input_ids"]) for text, _ in rows)
    assert report.padding == pytest.approx(1 - n_real / (96 * 36))
    assert report.tokens_per_second * report.seconds.sum() == pytest.approx(n_real / 12)
    shares = [finding.share for finding in report.findings]
    assert shares == sorted(shares, reverse=True) and learn.keep_results.kept == []
    assert learn.opt is None and all(name in str(report) for name in report.seconds.index)


def test_healthy_set_ups_have_no_findings(shoppers, native_bf16):
    stock = [MaskTokensCallback(VOCAB), TargetsOnlyCallback(), PrecisionCallback()]
    for learn in (
        masked_learner(shopper_loaders(shoppers[:3000], bs=8), accumulate=2),
        masked_learner(review_loaders(label_col=None), tiny()),
        classifier_learner(review_loaders(), tiny(), pool="gem"),
        classifier_learner(review_loaders(), tiny(), lora=2),
        Learner(loaders(), Tiny(), CrossEntropyLossFlat(), opt_func=FusedAdamW, cbs=stock),
    ):
        assert not kinds(profile(learn, 2))


def test_spare_logits_and_a_sync_in_the_loss_are_found():
    def loss_func(logits, labels):
        loss = nn.functional.cross_entropy(logits.mT, labels)
        assert loss.item() > 0
        return loss

    learn = Learner(
        loaders(), Tiny(3000), loss_func, cbs=MaskTokensCallback(Vocab(3000, 0, 1), 0.5)
    )
    report = profile(learn, 2)
    assert {"logits", "sync"} <= kinds(report) and ".item() in loss_func" in report._repr_html_()
    assert "logits" not in kinds(profile(learn.add_cb(TargetsOnlyCallback()), 2))


@pytest.mark.parametrize(("phase", "kind"), [("loading", "loader"), ("masking", "masking")])
def test_time_is_put_down_to_the_phase_that_took_it(monkeypatch, phase, kind):
    def slow(rows):
        clock[0] += 5
        return torch.stack(rows) if phase == "loading" else None

    clock = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    dls = loaders(collate=slow) if phase == "loading" else loaders()
    cbs = Callback(before_batch=slow) if phase == "masking" else None
    report = masked_learner(dls, Tiny(), VOCAB, cbs=cbs).profile(max_seconds=12)
    assert report.seconds[phase] == report.seconds.sum() == 5 and report.findings[0].kind == kind
    assert "mean of 3" in report.title


def test_it_changes_nothing(tmp_path):
    model, ends = Tiny(dropout=0.2), []
    for with_profile in (False, True):
        torch.manual_seed(0)
        saving = dict(checkpoint_dir=tmp_path / str(with_profile), log_file=tmp_path / "log")
        learn = masked_learner(loaders(), copy.deepcopy(model), VOCAB, **saving)
        learn.fit(1)
        if with_profile:
            files, cbs = {f: f.stat().st_mtime_ns for f in tmp_path.rglob("*")}, list(learn.cbs)
            learn.profile(3)
            assert files == {f: f.stat().st_mtime_ns for f in tmp_path.rglob("*")}
            assert cbs == list(learn.cbs) and len(learn.history) == 12
        learn.fit(1)
        ends.append(learn.model)
    assert not changed(ends[1], weights(ends[0]))


def test_it_takes_streams_and_trainers_and_refuses_the_rest(tmp_path):
    stream = regression(DataLoader(Numbers(40), 4), [], MaxStepsCallback(1000))
    assert "mean of 10" in profile(stream).title
    rows = [{"input_ids": [5, 6, 7], "labels": 1}] * 16
    model = tiny(head="ForSequenceClassification")
    trainer = Trainer(model, TrainingArguments(str(tmp_path)), train_dataset=rows)
    assert trainer.learn.profile(2).padding == 0
    with pytest.raises(MLTrainError, match=r"trainer\.learn"):
        profile(trainer)


class Detaches(Callback):
    def after_batch(self):
        self.keep()

    def keep(self):
        self.kept = to_detach(self.pred)


class Prints(Callback):
    def after_batch(self):
        print(f"{self.loss:.3f}")


class Moves(Callback):
    def after_loss(self):
        self.kept = self.pred.to("cpu")


class Counts(Callback):
    def __init__(self):
        self.steps, self.total = [], torch.zeros(())

    def after_step(self):
        self.steps.append(self.total.add_(1).to(torch.float64))

    def after_batch(self):
        self.percent = int(100 * self.pct_train)


@pytest.mark.parametrize("kind", [Detaches, Prints, Moves, Counts])
def test_syncs_are_found_in_their_usual_forms_and_a_users_objects_stay_as_they_were(kind):
    learn = regression(DataLoader(Numbers(8), 4), [], MaxStepsCallback(5), cb := kind())
    opt = torch.optim.AdamW(learn.model.parameters(), fused=True)
    learn.opt_func = lambda *args, **kwargs: OptimWrapper(opt=opt)
    assert kinds(profile(learn, 2)) - {"precision"} == (set() if kind is Counts else {"sync"})
    assert not opt.state and not vars(cb).get("steps") and not vars(cb).get("total")
