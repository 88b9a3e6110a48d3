"""`torch.compile` for the decoder blocks and the loss, to fuse their element-wise steps."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from stillhouse.errors import first_line, lacks_memory

log = logging.getLogger(__name__)


def compiled(function: Callable[..., Any], what: str) -> Callable[..., Any]:
    """Where torch cannot compile it, it says so once and runs `function` as it is."""
    chosen = torch.compile(function, dynamic=True)

    def run(*arguments: Any, **options: Any) -> Any:
        nonlocal chosen
        try:
            return chosen(*arguments, **options)
        except torch._dynamo.exc.TorchDynamoException as error:
            if lacks_memory(error):
                raise
            log.warning(
                f"{what} cannot be compiled ({first_line(error)}), so it runs slower. Set engine.compile=false."
            )
            chosen = function
            return function(*arguments, **options)

    return run


def compile_blocks(blocks: Sequence[nn.Module]) -> None:
    """Blocks of one class share their kernels. Only training uses them: generation would compile them again."""
    forwards = {kind: compiled(kind.forward, kind.__name__) for kind in {type(block) for block in blocks}}

    def choosing(block: nn.Module) -> Callable[..., Any]:
        def forward(*arguments: Any, **options: Any) -> Any:
            trains = block.training and torch.is_grad_enabled()
            return (forwards[type(block)] if trains else type(block).forward)(block, *arguments, **options)

        return forward

    for block in blocks:
        block.forward = choosing(block)
