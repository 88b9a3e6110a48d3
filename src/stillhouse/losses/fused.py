"""Compiles the element-wise part of the loss, so that a chunk's logits are read a few times and not a few dozen."""

import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import first_line

log = logging.getLogger(__name__)


def fused(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Where torch finds no compiler, it says so once and runs `function` as it is."""
    chosen = torch.compile(function, dynamic=True)

    def run(*arguments: Any) -> Tensor:
        nonlocal chosen
        try:
            return chosen(*arguments)
        except torch._dynamo.exc.TorchDynamoException as error:
            log.warning(
                "The loss cannot be compiled (%s), so it runs slower. Set engine.compile=false.", first_line(error)
            )
            chosen = function
            return function(*arguments)

    return run
