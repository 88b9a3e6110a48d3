"""The RNA model with a head that scores base pairs. `folding.py` turns the scores into probabilities."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from transformers import initialization
from transformers.utils import can_return_tuple

from stillhouse.models.rna import folding
from stillhouse.models.rna.config import BASES, RnaConfig
from stillhouse.models.rna.helices import one_hot_bases, shifted
from stillhouse.models.rna.model import RnaHeadOutput, RnaModel, RnaPreTrainedModel

RANK = 16
OFFSETS = (-2, -1, 1, 2, 3)  # a table for each: the pair (i, j) beside the bases i + offset and j - offset
EXACT_SPANS, SPANS = 16, 48  # so many of the span's buckets hold one length each; the rest grow by a tenth
TABLE_GAIN = 4.0  # the tables must move by whole nats, at the encoder's learning rate
FIRST_SCORES = {folding.STACK: 1.5, folding.HAIRPIN: -3.0, folding.OTHER: -5.0, folding.INTERIOR: -1.5}


class PairHead(nn.Module):
    """The sum of two parts. Tables of neighbouring bases and of the span are like an energy model, and hold for any
    family. A bilinear form of the encoder's states adds what is known of this one."""

    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        kinds, twos = len(folding.KINDS), len(BASES) ** 2
        self.config = config
        self.neighbours = nn.Parameter(torch.empty(kinds, len(OFFSETS), twos, twos))
        self.spans = nn.Parameter(torch.empty(kinds, SPANS))
        self.opening = nn.Linear(config.hidden_size, kinds * RANK)
        self.closing = nn.Linear(config.hidden_size, RANK)

    def forward(self, input_ids: Tensor, states: Tensor) -> Tensor:
        bases = one_hot_bases(input_ids).to(states.dtype)

        def with_neighbours(sign: int) -> Tensor:
            """[batch, length, offsets, 16] one-hot: each base, together with the one at each offset."""
            others = torch.stack([shifted(bases, sign * offset) for offset in OFFSETS], 2)
            return (bases[:, :, None, :, None] * others[..., None, :]).flatten(3)

        weight = states.new_full((states.shape[0], 1, 1, 1), self.config.context_weight * RANK**-0.5)
        if self.training:  # so that the tables learn to fold by themselves
            weight = weight * (torch.rand_like(weight) >= self.config.context_dropout)
        context = self.opening(states).unflatten(-1, (-1, RANK)).transpose(1, 2) * weight
        tables = torch.einsum("bikx,ckxy->bciky", with_neighbours(1), self.neighbours).flatten(3) * TABLE_GAIN
        columns = torch.cat([with_neighbours(-1).flatten(2), self.closing(states)], -1)
        scores = torch.cat([tables, context], -1) @ columns[:, None].transpose(-1, -2)

        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        coarse = EXACT_SPANS + (10 * (places.clamp(min=1) / EXACT_SPANS).log()).long()
        buckets = torch.where(places < EXACT_SPANS, places, coarse.clamp(max=SPANS - 1))
        first = torch.tensor([FIRST_SCORES[kind] for kind in folding.KINDS], device=places.device)
        by_span = first[:, None] + TABLE_GAIN * self.spans.float()[:, buckets]
        distances = (places - places[:, None]).abs()
        return scores.float() + by_span.index_select(1, distances.flatten()).view(-1, *distances.shape)


class RnaForBasePairs(RnaPreTrainedModel):
    """`logits` is [batch, kinds, bases, bases], without the tokens at both ends of a row."""

    def __init__(self, config: RnaConfig) -> None:
        super().__init__(config)
        self.model = RnaModel(config)
        self.pair_head = PairHead(config)
        self.post_init()

    @classmethod
    def from_config(cls, config: RnaConfig, trust_remote_code: bool = False, **options: Any) -> Self:
        """As an Auto class has it. transformers has none for this head."""
        return cls._from_config(config, **options)

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, PairHead):
            initialization.zeros_(module.neighbours)
            initialization.zeros_(module.spans)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        output_router_logits: bool | None = None,
    ) -> RnaHeadOutput:
        output = self.model(
            input_ids, attention_mask, None, inputs_embeds, output_hidden_states, output_attentions, return_dict=True
        )
        logits = self.pair_head(input_ids[:, 1:-1], output.last_hidden_state[:, 1:-1])
        return RnaHeadOutput(None, logits, output.hidden_states, output.attentions, output.aux_loss)
