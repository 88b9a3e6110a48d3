"""Tiny models without dropout, and rows that they can learn."""

import random

import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForMaskedLM, PreTrainedTokenizerFast

from tests import tiny

TOPICS = {"animal": ["cat", "dog", "eel"], "colour": ["red", "tan", "blue"], "place": ["Rome", "Oslo", "Bern"]}
FILLER = ["a", "the", "of", "we", "saw", "near"]
SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def word_pieces():
    """The places take two pieces each."""
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *FILLER, *TOPICS["animal"], *TOPICS["colour"], "."]
    pieces += ["Ro", "##me", "Os", "##lo", "Be", "##rn"]
    core = Tokenizer(models.WordPiece({piece: number for number, piece in enumerate(pieces)}, unk_token="[UNK]"))
    core.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    core.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]", pair="[CLS] $A [SEP] $B:1 [SEP]:1", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    roles = {f"{role}_token": f"[{role.upper()}]" for role in ("pad", "unk", "cls", "sep", "mask")}
    names = ["input_ids", "token_type_ids", "attention_mask"]
    return PreTrainedTokenizerFast(tokenizer_object=core, model_input_names=names, **roles)


def save_encoder(folder, auto_class=AutoModelForMaskedLM, kind="bert", seed=0, **changes):
    shape = SHAPE | NO_DROPOUT | {"vocab_size": 24, "max_position_embeddings": 64, "initializer_range": 0.1}
    torch.manual_seed(seed)
    model = auto_class.from_config(AutoConfig.for_model(kind, **shape | {"pad_token_id": 0} | changes))
    return tiny.save(folder, model, word_pieces())


def named(labels):
    return {"id2label": dict(enumerate(labels)), "label2id": {name: number for number, name in enumerate(labels)}}


def texts(count, seed=0):
    """Each of uneven length, with one word of its topic."""
    draw = random.Random(seed)
    for number in range(count):
        topic = list(TOPICS)[number % 3]
        words = [draw.choice(TOPICS[topic]), *draw.choices(FILLER, k=2 + number % 5)]
        draw.shuffle(words)
        yield " ".join(words), topic


def classes(count, seed=0):
    return [{"text": text, "label": topic} for text, topic in texts(count, seed)]


def label_sets(count, seed=0):
    return [{"text": text, "labels": [topic, *["near"] * ("near" in text)]} for text, topic in texts(count, seed)]


def numbers(count, seed=0):
    return [{"text": text, "score": 5000.5 + 300 * list(TOPICS).index(topic)} for text, topic in texts(count, seed)]


def tags(count, seed=0):
    kinds = {word: f"B-{topic}" for topic, words in TOPICS.items() for word in words}
    rows = [text.split() for text, _ in texts(count, seed)]
    return [{"tokens": words, "tags": [kinds.get(word, "O") for word in words]} for words in rows]


def pairs(count, seed=0):
    others = [*texts(2 * count, seed + 100)][::2]
    both = zip(texts(count, seed), others, strict=True)
    return [{"sentence1": a, "sentence2": b, "score": 4.5 if x == y else 0.5} for (a, x), (b, y) in both]


def queries(count, seed=0):
    both = zip(texts(count, seed), texts(count, seed + 100), strict=True)
    return [{"query": query, "passage": f"{passage} ."} for (query, _), (passage, _) in both]
