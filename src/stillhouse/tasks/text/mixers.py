"""Packing for hybrid models, whose convolutions and recurrences would carry one document into the next.

Those layers get the pack's documents as padded rows. Attention, the MLPs and the experts still see the pack.
"""

from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from transformers.modeling_layers import GradientCheckpointingLayer

from stillhouse.tasks.text.attention import pack_of


def mix_by_document(model: Any) -> bool:
    """Returns whether the model has such layers. Mamba, gated delta nets and short convolutions all hold a Conv1d."""
    blocks = [module for module in model.base_model.modules() if isinstance(module, GradientCheckpointingLayer)]
    mixers = [
        layer
        for block in blocks
        for layer in block.children()
        if any(isinstance(part, nn.Conv1d) for part in layer.children()) and not hasattr(layer, "is_causal")
    ]
    if mixers:
        documents = _Documents()
        model.base_model.register_forward_pre_hook(documents.note, with_kwargs=True)
        for mixer in mixers:
            mixer.forward = partial(documents.mix, mixer)
    return bool(mixers)


class _Documents:
    """Those of the model's latest forward pass, which gradient checkpointing repeats before the next begins."""

    def __init__(self) -> None:
        self.lengths: list[int] = []

    def note(self, _: nn.Module, __: Any, inputs: dict[str, Any]) -> None:
        positions = inputs.get("position_ids")
        self.lengths = []
        if positions is not None and positions.shape[:-1] == (1,) and inputs.get("attention_mask") is None:
            self.lengths = [end - start for start, end in pairwise(pack_of(positions).bounds)]

    def mix(self, mixer: nn.Module, hidden_states: Tensor, *arguments: Any, **options: Any) -> Any:
        forward, lengths = partial(type(mixer).forward, mixer), self.lengths
        if len(lengths) < 2:
            return forward(hidden_states, *arguments, **options)
        documents = hidden_states[0].split(lengths)
        mixed: dict[int, Tensor] = {}
        for size in {length.bit_length() for length in lengths}:  # so that less than half of any row is padding
            numbers = [number for number, length in enumerate(lengths) if length.bit_length() == size]
            rows = pad_sequence([documents[number] for number in numbers], batch_first=True)
            positions = torch.arange(rows.shape[1], device=rows.device).expand(rows.shape[:2])
            own = {"position_ids": positions, "attention_mask": None}
            output = forward(rows, *arguments, **{name: own.get(name, value) for name, value in options.items()})
            states = output[0] if isinstance(output, tuple) else output
            mixed |= {number: row[: lengths[number]] for number, row in zip(numbers, states, strict=True)}
        joined = torch.cat([mixed[number] for number in range(len(lengths))])[None]
        return (joined, *output[1:]) if isinstance(output, tuple) else joined
