"""The examples that pruning needs: drawn from the user's data, or written by the model itself."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any

import numpy as np
import torch

from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Record
from stillhouse.data.splits import check_usable, with_absolute_data
from stillhouse.errors import InputError
from stillhouse.tasks import Task
from stillhouse.terminal import progress
from stillhouse.training.build import indexed, resolve_run
from stillhouse.training.trainer import seed_torch

log = logging.getLogger(__name__)

WRITERS = ("text", "vision")  # the tasks whose models can write without an input
WRITTEN_TOKENS, WRITTEN_AT_ONCE = 96, 64
# A refit gains more from another text than from more of the same one.
LONGEST, SHORTEST_REPLY = 320, 64
COUNTED_TOKENS = 5_000_000  # are read to count the vocabulary


@dataclass
class Examples:
    measured: list[Example] = field(default_factory=list)  # damage is measured on these
    fitted: list[Example] = field(default_factory=list)  # the refit sees these
    counted: list[list[Example]] = field(default_factory=list)  # by file; the vocabulary is counted in these


def length(task: Task, example: Example) -> int:
    """Its positions in the model's main stack."""
    return len(example.tokens) if task.head == "language" else example.size


def rows_per_example(task: Task) -> int:
    """A short text with one label says little, so several count as one of `--examples`."""
    return 8 if task.head != "language" and task.tokenizer else 1


def drawn(recipes: Sequence[Recipe], measured: int, tokens: int, longest_clip: int | None) -> tuple[Task, Examples]:
    """From each recipe's `data.train` in equal shares, with `tokens` tokens to fit on, or with none.

    Also returns the task that read them. That is not the one that loads the model, as one that has seen data adapts
    the model's settings to it.
    """
    tasks, sets = zip(*map(_shuffled_rows, recipes), strict=True)
    task, counted = tasks[0], list(sets)
    measured *= rows_per_example(task)
    if not tokens:
        return task, Examples(list(islice(_interleaved(map(iter, sets)), measured)), [], counted)
    usable = [[row for row in rows if not longest_clip or row.details["samples"] <= longest_clip] for rows in sets]
    if not any(usable):
        raise InputError("--window is shorter than every clip in --data. Lengthen it, or name shorter clips.")
    if too_long := sum(map(len, sets)) - sum(map(len, usable)):
        log.warning("%d clips are longer than --window, so they are not fitted on.", too_long)
    distinct = _interleaved(_distinct(rows, shortens=task.name == "text") for rows in usable)
    probes = list(islice(distinct, measured))
    others = _up_to(tokens, distinct, task)
    # With few rows, none can be spared: the damage is then measured on rows that were fitted on.
    return task, Examples(probes, others if len(others) >= 4 * measured else others + probes, counted)


def _shuffled_rows(recipe: Recipe) -> tuple[Task, list[Example]]:
    run = resolve_run(with_absolute_data(recipe))
    with indexed(run) as splits:
        try:
            check_usable(splits, recipe.data.max_unusable, None)
        except InputError as error:
            reason = str(error).replace("data.train", "--data", 1)
            raise InputError(f"{reason}\nshrink reads rows as train does; `label` completes bare inputs.") from None
        numbers = np.random.default_rng(recipe.train.seed).permutation(len(splits.train))
        return run.task, _up_to(COUNTED_TOKENS, (splits.train[number] for number in numbers.tolist()), run.task)


def _interleaved(sets: Iterable[Iterator[Example]]) -> Iterator[Example]:
    """Each row comes from the set that has given the fewest tokens so far."""
    given = dict.fromkeys(sets, 0)
    while given:
        rows = min(given, key=given.__getitem__)
        if row := next(rows, None):
            given[rows] += len(row.tokens)
            yield row
        else:
            del given[rows]


def _distinct(rows: Sequence[Example], shortens: bool) -> Iterator[Example]:
    """One of each group before a second of any: the branches of a conversation share their opening."""
    seen_groups: dict[int, int] = {}
    turns = []
    for row in rows:
        turns.append(seen_groups.get(row.group, 0))
        seen_groups[row.group] = turns[-1] + 1
    seen_texts = set()
    for number in np.argsort(turns, kind="stable").tolist():
        row = rows[number]
        if shortens:
            end = max(LONGEST, int(row.supervised.argmax()) + SHORTEST_REPLY)
            row = replace(row, tokens=row.tokens[:end], supervised=row.supervised[:end], size=0)
            if (text := row.tokens.tobytes()) in seen_texts:
                continue
            seen_texts.add(text)
        yield row


def _up_to(tokens: int, rows: Iterator[Example], task: Task) -> list[Example]:
    taken: list[Example] = []
    while tokens > 0 and (row := next(rows, None)):
        taken.append(row)
        tokens -= length(task, row)
    return taken


def written(task: Task, model: Any, count: int) -> list[Example]:
    """Sampled from the start of a document, so it is in the languages and styles that the model knows."""
    tokenizer, recipe = task.tokenizer, task.recipe
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    length = min(WRITTEN_TOKENS, (recipe.data.max_length or WRITTEN_TOKENS) - 1)
    seed_torch(recipe.train.seed)
    texts: list[str] = []
    with progress("Writing text", count) as advance:
        while len(texts) < count:
            ids = torch.full((min(WRITTEN_AT_ONCE, count - len(texts)), 1), start, device=model.device)
            outputs = model.generate(
                input_ids=ids,
                attention_mask=torch.ones_like(ids),
                **{"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "use_cache": True},
                **{"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": start},
                suppress_tokens=sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}),
            )
            texts += tokenizer.batch_decode(outputs[:, 1:])
            advance(len(texts), "")
    records = [Record("the model's own text", line, {"text": text}) for line, text in enumerate(texts, 1)]
    examples = [item for item in task.encode(records, "") if isinstance(item, Example)]
    if not examples:
        raise InputError("The model wrote no usable text to measure it on. Name some with --data.")
    return examples[:count]
