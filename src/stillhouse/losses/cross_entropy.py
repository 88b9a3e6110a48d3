"""Cross-entropy with the data's targets, with class weights and focal loss's (1 - q)^gamma (Lin et al. 2017)."""

import torch
from torch import Tensor

from stillhouse.losses.terms import Chunk, LogitTerm


def cross_entropy(log_probs: Tensor, targets: Tensor) -> Tensor:
    return -log_probs.gather(-1, targets[:, None])[:, 0]


class CrossEntropy(LogitTerm, name="ce"):
    def forward(self, chunk: Chunk) -> Tensor:
        return cross_entropy(chunk.log_probs, chunk.targets) * chunk.ce_mask

    def reweighted(self, values: Tensor, chunk: Chunk) -> Tensor:
        if self.settings.focal:
            # The clamp keeps the gradient finite where q is exactly 1 and gamma is below 1.
            doubt = (-torch.expm1(-values)).clamp(min=1e-12)
            values = values * doubt**self.settings.focal
        return chunk.class_weights * values
