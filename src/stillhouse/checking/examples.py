"""Examples as the model meets them. The trained tokens are those of a collated batch, which is what the loss sees."""

import os
import re
from itertools import pairwise
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.sampler import Sampler
from stillhouse.data.store import Examples
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.masked.task import Masked


def describe_examples(task: Task, examples: Examples, sampler: Sampler, count: int) -> list[dict[str, Any]]:
    """The first `count` that the run draws, and then one of each task that is not among them."""
    drawn: dict[int, None] = {}
    for position in range(sampler.steps):
        if len(drawn) >= min(count, len(examples)):
            break
        drawn |= dict.fromkeys(sampler[position].tolist())
    chosen = list(drawn)[:count]
    if count:
        chosen += [int(mask.argmax()) for mask in examples.labelled("task").values() if not mask[chosen].any()]
    return [_describe(task, examples[number]) for number in chosen]


def _describe(task: Task, example: Example) -> dict[str, Any]:
    place = {"file": example.file, "line": example.line, "task": example.task}
    if isinstance(task, HeadTask):
        spans = [{"text": f"{task.shown(example)}\n", "trained": False}]
        spans += [{"text": task.reference(example), "trained": True}] * ("label" in example.details)
        return place | {"media": [], "tokens": example.size, "trained_tokens": example.size, "spans": spans}
    batch = task.collate([example], 0)
    tokens, trained = example.tokens, example.supervised
    if not np.array_equal(batch.targets, tokens[trained]):  # targets drawn for this epoch, each in its own position
        tokens = batch.inputs["input_ids"].flatten().index_put((batch.positions,), batch.targets).numpy()
        trained = np.isin(np.arange(len(tokens)), batch.positions)
    media = [example.details["audio"]] if "audio" in example.details else example.details.get("media", [])
    return place | {
        "media": [stored.get("path", "embedded in the row") for stored in media],
        "tokens": len(tokens),
        "trained_tokens": len(batch.targets),
        "spans": _spans(task, tokens.tolist(), trained),
    }


def _spans(task: Task, tokens: list[int], trained: np.ndarray) -> list[dict[str, Any]]:
    """Prefixes are decoded, not pieces: a piece alone may lose its leading space, or begin within a character."""
    tokenizer = task.tokenizer

    def decode(end: int) -> str:
        if isinstance(task, Masked) and task.alphabet.rna:
            return "".join(tokenizer.convert_ids_to_tokens(tokens[:end]))
        if task.name == "speech":  # Whisper's own `decode` removes whatever looks like a timestamp
            return tokenizer.backend_tokenizer.decode(tokens[:end], skip_special_tokens=False)
        return tokenizer.decode(tokens[:end], skip_special_tokens=False, clean_up_tokenization_spaces=False)

    edges, whole = [0, *(np.flatnonzero(np.diff(trained)) + 1).tolist(), len(tokens)], decode(len(tokens))
    cuts = [len(os.path.commonprefix([decode(edge), whole])) for edge in edges]  # noqa: RUF071
    present = set(tokens)
    added = [token for token, number in tokenizer.get_added_vocab().items() if number in present and len(token) > 2]
    runs = re.compile(f"({'|'.join(map(re.escape, added)) or '(?!)'})\\1{{3,}}")  # an image is hundreds of one token
    return [
        {
            "text": runs.sub(lambda run: f"{run[1]}*{len(run[0]) // len(run[1])}", whole[start:end]),
            "trained": bool(trained[edge]),
        }
        for edge, (start, end) in zip(edges, pairwise(cuts), strict=False)
    ]
