"""What every command does around its work: notices on, the libraries' chatter off, the machine's faults explained."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from accelerate.utils import other as unwrapping  # type: ignore[import-untyped]
from transformers.utils import logging as transformers_logging

from stillhouse.errors import InputError, StillhouseError, disk_explained, first_line, lacks_memory
from stillhouse.models.hub import hub_remedy, hub_session
from stillhouse.terminal import show_notices
from stillhouse.training import advice

# On a CPU, torch and oneDNN each keep a kernel for the last 1,024 shapes, and most batches have new ones: that grew
# a Whisper run by 20 MB a step. 64 hold a batch's shapes. Both are read when the first matmul is made.
KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}


@contextmanager
def command(name: str = "train") -> Iterator[None]:
    show_notices()
    for variable, capacity in KERNEL_CACHES.items():
        os.environ.setdefault(variable, capacity)
    hook = transformers_logging.set_tqdm_hook(
        lambda make, arguments, options: make(*arguments, **options | {"disable": True})
    )
    # To see whether a model is DeepSpeed's, `save_pretrained` would import it: seconds, and a warning on stdout.
    installed = unwrapping.is_deepspeed_available
    unwrapping.is_deepspeed_available = lambda: "deepspeed" in sys.modules
    advice.RUNNING.set(None)
    try:
        with disk_explained(), hub_session():
            yield
    except StillhouseError:
        raise
    except Exception as error:
        if lacks_memory(error):
            raise StillhouseError(f"Out of memory: {first_line(error)}\n{advice.for_memory(name)}") from error
        if remedy := hub_remedy(error):
            raise InputError(f"A download failed: {first_line(error)}\n{remedy}") from error
        raise
    finally:
        unwrapping.is_deepspeed_available = installed
        transformers_logging.set_tqdm_hook(hook)
