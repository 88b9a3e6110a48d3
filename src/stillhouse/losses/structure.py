"""Base pairs: minus the log-probability of a sequence's structure among all nested ones, divided by its length.

A batch's targets [rows, bases] give each base's later partner, or -1. Its `possible` [rows, bases, bases] says which
pairs could form, and its `bases` [rows] how long each sequence is.
"""

import numpy as np
import torch
from torch import Tensor

from stillhouse.losses.terms import LossTerm, StudentOutput
from stillhouse.models.rna import folding


class StructureLikelihood(LossTerm, name="structure"):
    head = "pairs"

    def forward(self, student: StudentOutput) -> Tensor:
        batch = student.batch
        scores, lengths = student.model_output.logits[: len(batch.targets)], batch.extra("bases")
        values, possible = scores.detach().cpu().numpy(), batch.extra("possible").cpu().numpy()
        losses, gradients = np.zeros(len(values), values.dtype), np.zeros_like(values)
        for row, (length, partners) in enumerate(zip(lengths.tolist(), batch.targets.cpu().numpy(), strict=True)):
            own, gradient = values[row, :, :length, :length], gradients[row, :, :length, :length]
            log_z, gradient[:] = folding.partition(own, possible[row, :length, :length])
            firsts = np.flatnonzero(partners >= 0)
            lasts = partners[firsts]
            terms = own[:, firsts, lasts] + folding.loop_terms(list(zip(firsts, lasts, strict=True))).T
            log_weights = np.logaddexp.reduce(terms)
            gradient[:, firsts, lasts] -= np.exp(terms - log_weights)
            losses[row] = log_z - log_weights.sum()
        # The dynamic programme gave the gradient, so autograd needs only a linear function that has it.
        linear = (scores * torch.from_numpy(gradients).to(scores.device)).sum((1, 2, 3))
        return (linear - linear.detach() + torch.from_numpy(losses).to(scores.device)) / lengths
