"""Which replies of an example are generated, and a set's scores. They show what the loss cannot, such as loops."""

import json
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from stillhouse.config.text import TextSection
from stillhouse.data.example import Example
from stillhouse.tasks.text.formats import Message
from stillhouse.tasks.text.grading import Answer, Grader

SAMPLES = 3
SCORES = {
    **dict.fromkeys(("exact_match", "rouge_l", "f1", "valid_json", "fits_schema", "field_accuracy"), -1),
    **dict.fromkeys(("number_accuracy", "call_accuracy", "call_name_accuracy"), -1),
    **dict.fromkeys(("repetition", "false_calls"), 1),
}


def reply_start(example: Example) -> int:
    """Where the last run of targets starts: 1 in a document."""
    return int(np.flatnonzero(~example.supervised)[-1]) + 1


def whole_replies(example: Example, stops: Collection[int], max_length: int) -> list[slice]:
    """A document has none, as it has no prompt. A reply that was cut is left out."""
    edges = np.flatnonzero(np.diff(example.supervised, prepend=False, append=False)).tolist()
    replies = [slice(start, end) for start, end in zip(edges[::2], edges[1::2], strict=True) if start > 1]
    is_cut = len(example.tokens) >= max_length and example.tokens[-1] not in stops
    return replies[:-1] if is_cut else replies


def score_replies(
    tasks: Sequence[str], answers: Sequence[Answer], settings: TextSection, choices: Sequence[str] = ()
) -> dict[str, Any]:
    """`tasks` has each answer's task, or ""."""
    if not answers:
        return {}
    metrics = Grader(answers, settings, choices).metrics()
    if any(tasks):
        pairs = list(zip(tasks, answers, strict=True))
        metrics["tasks"] = {
            task or "main": Grader([answer for own, answer in pairs if own == task], settings, choices).metrics()
            for task in sorted(set(tasks))
        }
    samples = [
        {"reference": shown(one.reference, one.reference_calls), "reply": shown(one.text, one.calls)}
        for one in answers[:SAMPLES]
    ]
    return metrics | {"samples": samples}


def shown(text: str, calls: list[Message]) -> str:
    """A reply with a line for each of its calls."""
    functions = (call["function"] for call in calls)
    lines = [f"{one['name']}({json.dumps(one['arguments'], ensure_ascii=False)})" for one in functions]
    return "\n".join(filter(None, [text, *lines]))
