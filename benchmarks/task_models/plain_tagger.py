"""A tagger trained as transformers' own example does it, and scored by seqeval. Nothing here is stillhouse's."""

import re
from copy import deepcopy
from pathlib import Path

import torch
from seqeval.metrics import f1_score
from transformers import AutoModelForTokenClassification, AutoTokenizer, get_linear_schedule_with_warmup

Sentence = list[list[str]]  # each word with its tag

CHUNK = 8  # a batch runs in parts of like length, which gives the same gradient for less padding


def sentences(path: Path) -> list[Sentence]:
    blocks = re.split(r"\n[ \t]*\n", path.read_text(encoding="utf-8").strip())
    return [[line.split("\t") for line in block.split("\n")] for block in blocks]


def test_f1(name: str, folder: Path, epochs: int, batch_size: int, lr: float, seed: int) -> float:
    """Of the epoch that is best on the validation set."""
    train, validation, test = (sentences(folder / f"{split}.conll") for split in ("train", "validation", "test"))
    tags = sorted({tag for sentence in train for _, tag in sentence})
    torch.manual_seed(seed)
    tokenizer = AutoTokenizer.from_pretrained(name)
    model = AutoModelForTokenClassification.from_pretrained(name, num_labels=len(tags))

    def chunks(rows: list[Sentence]):
        rows = sorted(rows, key=lambda row: len(tokenizer.tokenize(" ".join(word for word, _ in row))))
        for part in (rows[start : start + CHUNK] for start in range(0, len(rows), CHUNK)):
            words = [[word for word, _ in row] for row in part]
            inputs = tokenizer(words, is_split_into_words=True, padding=True, return_tensors="pt")
            labels = torch.full_like(inputs["input_ids"], -100)
            for number, row in enumerate(part):
                for place, (_, tag) in enumerate(row):
                    if span := inputs.word_to_tokens(number, place):
                        labels[number, span.start] = tags.index(tag)
            yield inputs, labels

    @torch.no_grad()
    def f1(rows: list[Sentence]) -> float:
        truths, guesses = [], []
        for inputs, labels in chunks(rows):
            for wanted, said in zip(labels, model.eval()(**inputs).logits.argmax(-1), strict=True):
                truths.append([tags[number] for number in wanted[wanted >= 0]])
                guesses.append([tags[number] for number in said[wanted >= 0]])
        return f1_score(truths, guesses)

    steps = epochs * -(-len(train) // batch_size)
    optimizer = torch.optim.AdamW(model.parameters(), lr=lr, weight_decay=0.0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, steps // 10, steps)
    best = (-1.0, {})
    for epoch in range(epochs):
        model.train()
        for numbers in torch.randperm(len(train)).split(batch_size):
            parts = list(chunks([train[number] for number in numbers]))
            words = sum((labels >= 0).sum() for _, labels in parts)
            for inputs, labels in parts:
                (model(**inputs, labels=labels).loss * (labels >= 0).sum() / words).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        print(f"Epoch {epoch + 1}: validation f1 {(found := f1(validation)):.4f}", flush=True)
        if found > best[0]:
            best = found, deepcopy(model.state_dict())
    model.load_state_dict(best[1])
    return f1(test)
