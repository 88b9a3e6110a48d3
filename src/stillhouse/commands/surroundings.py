"""What every command does around its work: notices on, the libraries' chatter off, lack of memory explained."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import other as unwrapping  # type: ignore[import-untyped]
from transformers.utils import logging as transformers_logging

from stillhouse.errors import StillhouseError, first_line
from stillhouse.terminal import show_notices

# On a CPU, torch and oneDNN each keep a kernel for the last 1,024 shapes, and nearly every pass has new ones: that grew
# a Whisper run by 20 MB a step. 64 hold a pass's shapes. Both are read when the first product is made.
KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}


@contextmanager
def command() -> Iterator[None]:
    show_notices()
    for name, capacity in KERNEL_CACHES.items():
        os.environ.setdefault(name, capacity)
    hook = transformers_logging.set_tqdm_hook(
        lambda make, arguments, options: make(*arguments, **options | {"disable": True})
    )
    # To see whether a model is DeepSpeed's, `save_pretrained` would import it: seconds, and a warning on stdout.
    installed = unwrapping.is_deepspeed_available
    unwrapping.is_deepspeed_available = lambda: "deepspeed" in sys.modules
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(s in str(error) for s in ("out of memory", "can't allocate")):
            raise
        raise StillhouseError(
            f"Out of memory: {first_line(error)}\nLower train.micro_batch_tokens or data.max_length, or set "
            "train.gradient_checkpointing=true or lora.rank=16, or shard with engine.name=fsdp. Saved "
            " checkpoints are intact."
        ) from error
    finally:
        unwrapping.is_deepspeed_available = installed
        transformers_logging.set_tqdm_hook(hook)
