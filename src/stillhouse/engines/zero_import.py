"""Imports DeepSpeed for a device, with its messages among ours instead of on standard output."""

import logging
import os
import sys
import warnings
from contextlib import redirect_stdout
from functools import cache

import torch

log = logging.getLogger(__name__)


class _Relay(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if "leaf module configuration did not match" not in record.getMessage():  # we ask for none
            log.log(record.levelno, "DeepSpeed: %s", record.getMessage())


@cache
def import_deepspeed(device: torch.device) -> None:
    """DeepSpeed picks its accelerator while it is imported, and would pick a GPU that the recipe declined."""
    os.environ["DS_ACCELERATOR"] = device.type
    with redirect_stdout(sys.stderr):
        import deepspeed

    deepspeed.utils.logger.handlers = [_Relay()]
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+_tensor` is deprecated", FutureWarning)
    # On a CPU it would compile this at the first start, and only its inference engine uses it.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if device.type == "cpu":  # it refuses fp16 on processors without units for it, where torch is only slow
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
