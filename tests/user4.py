"""A search over six settings of a RoBERTa classifier with added tokens, for both back ends."""

import numpy as np
import transformers
from hub import review_loaders, saved, tiny, with_emoticons, word_pieces
from sklearn.metrics import f1_score

from mltrain.all import F1Score, choice, classifier_learner, loguniform, uniform
from mltrain.trainer import EarlyStoppingCallback, Trainer, TrainingArguments

ADDED = ["<smile>", "<frown>"]
SPACE = dict(
    lr=loguniform(1e-5, 3e-2),
    wd=uniform(0, 0.3),
    accumulate=choice([1, 2]),
    label_smoothing=uniform(0, 0.1),
    attention_dropout=uniform(0, 0.2),
    hidden_dropout=uniform(0, 0.2),
)
OPTIONS = dict(n_trials=6, n_epoch=6, metric="f1_score", mode="max", patience=3)


def roberta():
    return saved("base", tiny("Roberta", initializer_range=0.1))


def learner_maker():
    name, dls = roberta(), review_loaders(with_emoticons(), added_tokens=ADDED, bs=12)
    return lambda params: classifier_learner(
        dls, name, metrics=F1Score(), precision="fp32", **params
    )


def trainer(**changes):
    name, tokenizer = roberta(), word_pieces()
    tokenizer.add_special_tokens({"extra_special_tokens": ADDED})
    rows = [
        dict(tokenizer(row.text)) | {"label": int(row.label == "yes")}
        for row in with_emoticons(72).itertuples()
    ]

    def model_init(params):
        dropout = {} if params is None else {"hidden_dropout_prob": params["dropout"]}
        model = transformers.AutoModelForSequenceClassification.from_pretrained(name, **dropout)
        model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
        return model

    settings = dict(eval_strategy="epoch", save_strategy="epoch", num_train_epochs=4)
    settings |= dict(load_best_model_at_end=True, metric_for_best_model="f1", use_cpu=True)
    return Trainer(
        args=TrainingArguments("out", **settings | changes),
        model_init=model_init,
        train_dataset=rows[:48],
        eval_dataset=rows[48:],
        processing_class=tokenizer,
        compute_metrics=lambda p: {"f1": f1_score(p.label_ids, np.argmax(p.predictions, 1))},
        callbacks=[EarlyStoppingCallback(2)],
    )
