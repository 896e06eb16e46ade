"""Tiny Hugging Face models and tokenizers, built from configs, and texts that they can learn."""

import random

import pandas as pd
import torch
import transformers

from mltrain.all import SequenceDataLoaders

WORDS = ["the", "film", "plot", "cast", "was", "is", "so", "very", "good", "great", "bad", "dull"]
WORDS += ["and", "ada", "max", "flew", "to", "new", "york", "oslo", "who"]
ARCHITECTURES = ["Bert", "Roberta", "XLMRoberta", "DistilBert", "ModernBert", "Electra"]


def word_pieces():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS, ".", "?", "##s", "##ly"]
    return transformers.BertTokenizer(vocab={piece: i for i, piece in enumerate(pieces)})


def trained_tokenizer(kind):
    """Byte-level BPE or SentencePiece, small enough to split most words."""
    base = {"bpe": transformers.RobertaTokenizer, "unigram": transformers.XLMRobertaTokenizer}[
        kind
    ]()
    return base.train_new_from_iterator(
        [" ".join(WORDS), "Ada Max New York Oslo ."], 280, show_progress=False
    )


def tiny(architecture="Bert", head="ForMaskedLM", size=None, **changes):
    sizes = dict(hidden_size=24, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32)
    if architecture == "DistilBert":
        sizes = dict(dim=24, n_layers=2, n_heads=2, hidden_dim=32)
    ids = dict(pad_token_id=0, bos_token_id=2, eos_token_id=3, cls_token_id=2, sep_token_id=3)
    settings = dict(
        vocab_size=size or len(word_pieces()), max_position_embeddings=40, type_vocab_size=2
    )
    config = getattr(transformers, f"{architecture}Config")(**sizes | ids | settings | changes)
    torch.manual_seed(0)
    return getattr(transformers, architecture + head)(config)


def saved(folder="base", model=None):
    """A folder such as the hub has."""
    (model or tiny()).save_pretrained(folder), word_pieces().save_pretrained(folder)
    return folder


def reviews(n=96, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(n):
        thing, mood = rng.choice(WORDS[1:4]), rng.choice(["good", "great", "bad", "dull"])
        text = f"the {thing} was {'very ' * rng.randrange(5)}{mood}"
        rows.append({"text": text, "label": "yes" if mood[0] == "g" else "no", "thing": thing})
    return pd.DataFrame(rows)


def with_emoticons(n=96):
    """Reviews whose label shows only in a token that the tokenizer lacks."""
    table = reviews(n)
    faces = table["label"].map({"yes": "<smile>", "no": "<frown>"})
    return table.assign(text="the " + table["thing"] + " " + faces)


def review_loaders(table=None, label_col="label", tokenizer=None, **options):
    table, options = reviews() if table is None else table, dict(bs=8, valid_pct=0.25) | options
    return SequenceDataLoaders.from_texts(
        table, "text", label_col, tokenizer or word_pieces(), **options
    )


def sentences(n=64):
    rng, rows = random.Random(0), []
    for _ in range(n):
        city, gap = rng.choice([["New", "York"], ["Oslos"]]), ["very"] * rng.randrange(4)
        words = [rng.choice(["Ada", "Maxly"]), *gap, "flew", "to", *city]
        rows.append(
            {
                "tokens": words,
                "tags": ["B-who", *["O"] * (len(gap) + 2), *["B-city", "I-city"][: len(city)]],
            }
        )
    return rows


def squad(n=120):
    rng, paragraphs = random.Random(0), []
    for i in range(n):
        answer, before = (
            rng.choice(["New York", "Oslos", ""]),
            "so very " * rng.randrange(12) + "flew to ",
        )
        answers = [{"text": answer, "answer_start": len(before)}] * bool(answer)
        context = before + answer + " ." + " good" * rng.randrange(9)
        paragraphs.append(
            {"context": context, "qas": [{"id": str(i), "question": "who?", "answers": answers}]}
        )
    return {"data": [{"title": "trips", "paragraphs": paragraphs}]}


def pairs(n=48):
    table = reviews(n)
    target = table["text"].str.split().str[-1] + (" " + table["thing"]) * (table.index % 3)
    return pd.DataFrame({"source": table["text"], "target": target})
