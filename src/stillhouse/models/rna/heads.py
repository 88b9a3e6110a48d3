"""The RNA model as a classifier, a regressor or a tagger, for transformers' Auto classes."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification
from transformers.utils import can_return_tuple

from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.rna.model import RnaHeadOutput, RnaModel, RnaPreTrainedModel


class RnaWithHead(RnaPreTrainedModel):
    pools: bool

    def __init__(self, config: RnaConfig) -> None:
        super().__init__(config)
        self.model = RnaModel(config)
        self.classifier = nn.Linear(config.hidden_size * (2 if self.pools else 1), config.num_labels)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        output_router_logits: bool | None = None,
    ) -> RnaHeadOutput:
        output: Any = self.model(
            input_ids, attention_mask, None, inputs_embeds, output_hidden_states, output_attentions, return_dict=True
        )
        states, loss = output.last_hidden_state, None
        if self.pools:  # the mean counts motifs, and the maximum says whether there is one
            real = (input_ids != self.config.pad_token_id if attention_mask is None else attention_mask.bool())[
                ..., None
            ]
            mean = (states * real).sum(1) / real.sum(1).clamp(min=1)
            states = torch.cat([mean, states.masked_fill(~real, -torch.inf).amax(1)], -1)
        logits = self.classifier(states)
        if labels is not None:
            loss = self.loss_function(logits=logits, labels=labels, pooled_logits=logits, config=self.config)
            if output.aux_loss is not None and self.training:
                loss = loss + self.config.router_aux_loss_coef * output.aux_loss
        return RnaHeadOutput(loss, logits, output.hidden_states, output.attentions, output.aux_loss)


class RnaForSequenceClassification(RnaWithHead):
    pools = True


class RnaForTokenClassification(RnaWithHead):
    pools = False


AutoModelForSequenceClassification.register(RnaConfig, RnaForSequenceClassification, exist_ok=True)
AutoModelForTokenClassification.register(RnaConfig, RnaForTokenClassification, exist_ok=True)
