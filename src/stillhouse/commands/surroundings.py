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

# On a CPU, torch and oneDNN each keep a kernel for the last 1,024 shapes, and most batches have new ones: that grew
# a Whisper run by 20 MB a step. 64 hold a batch's shapes. Both are read when the first matmul is made.
KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}
SMALLER = "engine.precision=bf16 or model.quantize=4"
LESS_MEMORY = {
    "train": "Lower train.micro_batch_tokens or data.max_length, or set train.gradient_checkpointing=true or "
    "lora.rank=16, or shard with engine.name=fsdp. Saved checkpoints are intact.",
    "eval": f"Lower train.micro_batch_tokens or data.max_length, or set {SMALLER}.",
    "predict": f"Lower train.batch_size or --max-new-tokens, or set {SMALLER}.",
    "label": f"Lower train.batch_size, or set {SMALLER}. The answers so far are saved.",
    "shrink": "Lower --examples or data.max_length, or set engine.precision=bf16 or engine.device=cpu.",
    "distill": "Set engine.precision=bf16 or teacher.quantize=4. The stages that have finished are saved.",
    "export": "It holds the model in fp32, at 4 bytes a parameter. Close other programs, or use a larger machine.",
}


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
    try:
        with disk_explained(), hub_session():
            yield
    except StillhouseError:
        raise
    except Exception as error:
        if lacks_memory(error):
            raise StillhouseError(f"Out of memory: {first_line(error)}\n{LESS_MEMORY[name]}") from error
        if remedy := hub_remedy(error):
            raise InputError(f"A download failed: {first_line(error)}\n{remedy}") from error
        raise
    finally:
        unwrapping.is_deepspeed_available = installed
        transformers_logging.set_tqdm_hook(hook)
