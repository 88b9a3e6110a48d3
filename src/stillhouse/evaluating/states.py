"""`eval` beside a teacher without a token head: how much of the teacher's states a linear map finds in the student's.

A saved model lacks the projection that it was trained through, and any other model never had one. So it is fitted here:
on each half of the examples, to be scored on the other.
"""

from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from stillhouse.errors import InputError
from stillhouse.models.rna import mrna2vec
from stillhouse.terminal import progress
from stillhouse.training.trainer import Trainer

ROUND = 64  # examples that are collated at a time
RIDGE = 1e-3  # of the mean variance of the features


@dataclass
class Regression:
    """For each half, the sums of the products of [1, features, targets] with themselves."""

    features: int
    targets: int
    moments: Tensor = field(init=False)

    def __post_init__(self) -> None:
        width = 1 + self.features + self.targets
        self.moments = torch.zeros(2, width, width, dtype=torch.float64)

    def add(self, half: int, features: Tensor, targets: Tensor) -> None:
        rows = functional.pad(torch.cat([features.cpu().double(), targets.cpu().double()], 1), (1, 0), value=1.0)
        self.moments[half] += rows.T @ rows

    def errors(self) -> tuple[float, float]:
        """The mean squared error on the other half: of the ridge regression, and of the mean alone."""
        edge, fitted, plain = 1 + self.features, 0.0, 0.0
        for own, other in (self.moments, self.moments.flip(0)):
            means = own[0] / own[0, 0]
            covariance = own / own[0, 0] - means.outer(means)
            spread = covariance[1:edge, 1:edge]
            ridge = RIDGE * spread.diagonal().mean().clamp(min=1e-12) * torch.eye(self.features)
            slopes = torch.linalg.solve(spread + ridge, covariance[1:edge, edge:])
            fitted += _squared_error(other, means, slopes)
            plain += _squared_error(other, means, torch.zeros_like(slopes))
        count = self.moments[:, 0, 0].sum().item() * self.targets
        return fitted / count, plain / count


def _squared_error(moments: Tensor, means: Tensor, slopes: Tensor) -> float:
    features, targets = slopes.shape
    intercept = means[-targets:] - means[1 : 1 + features] @ slopes
    to_residuals = torch.cat([intercept[None], slopes, -torch.eye(targets)])
    return (to_residuals * (moments @ to_residuals)).sum().item()


def state_scores(trainer: Trainer) -> dict[str, float]:
    """Every rank must call it. The baseline knows only which codon the teacher is shown at that place."""
    examples, world = next(iter(trainer.splits.validation.values())), trainer.world
    halves = np.unique(examples.column("group"), return_inverse=True)[1] % 2  # a sequence's windows stay together
    objective, codons = trainer.objective, mrna2vec.FIRST_CODON + 64
    assert trainer.teacher
    width = sum(trainer.teacher.state_widths)
    ours, baseline = Regression(sum(objective.widths()), width), Regression(codons, width)
    with trainer.evaluating(), progress("Comparing states", len(examples)) as advance:
        for half in (0, 1):
            numbers = np.flatnonzero(halves == half).tolist()
            for start in range(0, len(numbers), ROUND):
                some = [examples[number] for number in numbers[start : start + ROUND]]
                for collated in trainer.loader.micro_batches(some, None):
                    batch, theirs = trainer.run_frozen(collated, training=False)
                    assert theirs and batch.teacher_inputs
                    states, targets = trainer.engine.infer(objective.read, batch, batch.inputs)[1], theirs.states
                    shown = batch.teacher_inputs["input_ids"].flatten()[batch.teacher_state_positions]
                    ours.add(half, torch.cat(states, 1), torch.cat(targets, 1))
                    baseline.add(
                        half, shown[:, None] == torch.arange(codons, device=shown.device), torch.cat(targets, 1)
                    )
                advance(half * int((halves == 0).sum()) + start + len(some), "")
    for one in (ours, baseline):
        one.moments = sum(world.gather(one.moments), torch.zeros_like(one.moments))
    if ours.moments[:, 0, 0].min() < 2:
        raise InputError("DATA: comparing states takes a sequence to fit on and another to score. Give more of them.")
    error, variance = ours.errors()
    return {
        "hidden": error,
        "hidden_r2": 1 - error / variance,
        "baseline_hidden_r2": 1 - baseline.errors()[0] / variance,
    }
