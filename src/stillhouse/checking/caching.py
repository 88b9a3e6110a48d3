"""What the run would cache, how much of that is there already, and an empty cache for the trial to miss in."""

import logging
import math
import shutil
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from stillhouse.caching.cache import Cache
from stillhouse.caching.store import Store
from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

SIZED = 20_000  # examples of each set whose entries are sized; of a larger set, an even sample


def describe_cache(trainer: Trainer, drawn: np.ndarray) -> dict[str, Any]:
    """`drawn` marks the training examples that the run meets. `filled` and `fitting` are shares of the examples."""
    cache, store = trainer.cache, trainer.cache.store
    found = {"holds": cache.held, "reasons": cache.reasons, "gb": 0.0, "filled": 0.0, "fitting": 0.0, "folder": None}
    if not (store and cache.held):
        return found
    splits = [
        (trainer.splits.train.where(drawn), True),
        *((examples, False) for examples in trainer.splits.validation.values()),
    ]
    size = sum(part.fixed_bytes for part in cache.parts) + sum(_bytes(cache, *one) for one in splits)
    there = sum(_has(cache, examples[n], training) for examples, training in splits for n in range(len(examples)))
    filled = min(trainer.world.gather(there / sum(len(examples) for examples, _ in splits)))
    free = 0 if store.full else max(0, store.free())
    room = min(store.room(), filled * size + free)
    if size > room and not store.full:
        log.warning(
            f"The cache needs {size / 1e9:.3g} GB, and has room for {room / 1e9:.3g}. The rest is computed each time. "
            "Raise cache.max_gb, change cache.dir, or set loss.top_k to store less."
        )
    fitting = max(filled, min(1.0, room / max(1, size)))
    return found | {"gb": size / 1e9, "filled": filled, "fitting": fitting, "folder": str(store.folder)}


def _bytes(cache: Cache, examples: Examples, training: bool) -> float:
    places = np.linspace(0, len(examples) - 1, min(len(examples), SIZED)).round().astype(int)
    sample = [examples[place] for place in places]
    return sum(part.bytes_for(sample, training) for part in cache.parts) * len(examples) / len(places)


def _has(cache: Cache, example: Example, training: bool) -> bool:
    return all(part.has(example, training) for part in cache.parts)


@contextmanager
def scratch(cache: Cache, wanted: bool) -> Iterator[Callable[[], None]]:
    """Moves the cache to a temporary folder on its own disk, and yields a function that empties that.

    In the real one, a second check would find just the trial's examples, and take the teacher to cost nothing.
    """
    store = cache.store
    if not (wanted and store and cache.held) or store.full:
        yield lambda: None
        return
    shelves = [part.shelf for part in cache.parts if part.shelf]
    with TemporaryDirectory(prefix="check-", dir=store.folder.parent, ignore_cleanup_errors=True) as temporary:
        empty = Store(Path(temporary), math.inf, store.required)

        def forget() -> None:
            shutil.rmtree(empty.folder, ignore_errors=True)
            for shelf in shelves:
                shelf.open_in(empty)

        forget()
        with closing(empty):
            yield forget
