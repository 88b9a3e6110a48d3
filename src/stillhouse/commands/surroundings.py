"""What every command does around its work: notices on, the libraries' chatter off, lack of memory explained."""

from collections.abc import Iterator
from contextlib import contextmanager

from transformers.utils import logging as transformers_logging

from stillhouse.errors import StillhouseError, first_line
from stillhouse.terminal import show_notices


@contextmanager
def command() -> Iterator[None]:
    show_notices()
    hook = transformers_logging.set_tqdm_hook(
        lambda make, arguments, options: make(*arguments, **options | {"disable": True})
    )
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "can't allocate")):
            raise
        raise StillhouseError(
            f"Out of memory: {first_line(error)}\nLower train.micro_batch_tokens or data.max_length, or set "
            "train.gradient_checkpointing=true or lora.rank=16. Saved checkpoints are intact."
        ) from error
    finally:
        transformers_logging.set_tqdm_hook(hook)
