"""The few examples on which importance is measured: drawn from the user's data, or written by the model itself."""

from typing import Any

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Record
from stillhouse.data.splits import check_usable, with_absolute_data
from stillhouse.errors import InputError
from stillhouse.tasks import Task
from stillhouse.training.build import indexed, resolve_run
from stillhouse.training.trainer import seed_torch

WRITERS = ("text", "vision")  # the modalities whose models can write without an input
WRITTEN_TOKENS = 96


def drawn(recipe: Recipe, count: int) -> list[Batch]:
    """From `data.train`. It has a modality of its own, as one that has seen data adapts the model's settings to it."""
    run = resolve_run(with_absolute_data(recipe))
    with indexed(run) as splits:
        try:
            check_usable(splits, recipe.data.max_unusable, None)
        except InputError as error:
            reason = str(error).replace("data.train", "--data", 1)
            raise InputError(f"{reason}\nshrink reads rows as train does; `label` completes bare inputs.") from None
        numbers = np.random.default_rng(recipe.train.seed).permutation(len(splits.train))[:count]
        return [run.task.collate([splits.train[number]], None) for number in numbers.tolist()]


def written(task: Task, model: Any, count: int) -> list[Batch]:
    """Sampled from the start of a document, so it is in the languages and styles that the model knows."""
    tokenizer, recipe = task.tokenizer, task.recipe
    start = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
    ids = torch.full((count, 1), start, device=model.device)
    length = min(WRITTEN_TOKENS, (recipe.data.max_length or WRITTEN_TOKENS) - 1)
    seed_torch(recipe.train.seed)
    outputs = model.generate(
        input_ids=ids,
        attention_mask=torch.ones_like(ids),
        **{"do_sample": True, "num_beams": 1, "temperature": 1.0, "top_k": 50, "top_p": 1.0, "use_cache": True},
        **{"min_new_tokens": length, "max_new_tokens": length, "pad_token_id": start},
        suppress_tokens=sorted({*tokenizer.all_special_ids, *tokenizer.get_added_vocab().values()}),
    )
    texts = tokenizer.batch_decode(outputs[:, 1:])
    records = [Record("the model's own text", line, {"text": text}) for line, text in enumerate(texts, 1)]
    examples = [item for item in task.encode(records, "") if isinstance(item, Example)]
    if not examples:
        raise InputError("The model wrote no usable text to measure it on. Name some with --data.")
    return [task.collate([example], None) for example in examples[:count]]
