"""Refits one linear map by ridge regression, and prunes its inputs by optimal brain surgeon (Hassibi and Stork 1992).

With inputs A, targets Y and the old weights W0, each row scaled by its own weight:

    H = A'A,   L = RIDGE * diag(H) + FLOOR * mean(diag H),   W = (H + L)^-1 (A'Y + L W0)

The ridge pulls towards the old weights, which are all that is known of a neuron that the examples seldom fire.
"""

from functools import cached_property

import torch
from torch import Tensor

RIDGE, FLOOR = 0.05, 0.05
ROUNDS = 12  # the inputs go in this many lots, and the rest are ranked again after each
BLOCKS = 4  # H is symmetric, so only its upper blocks are summed: 10 of 16


class LeastSquares:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        """`weight` is [outputs, inputs]. A bias is one more input, which is always 1 and always stays."""
        self.width, self.has_bias = weight.shape[1], bias is not None
        self.old = (weight.T if bias is None else torch.cat([weight.T, bias[None]])).float()  # [inputs, outputs]
        self.gram = self.old.new_zeros(len(self.old), len(self.old))
        self.moment = torch.zeros_like(self.old)

    def add(self, inputs: Tensor, targets: Tensor, weights: Tensor) -> None:
        """[rows, inputs], [rows, outputs] and [rows, 1]."""
        with torch.autocast(self.old.device.type, enabled=False):
            scaled = inputs.float() * weights
            if self.has_bias:
                scaled = torch.cat([scaled, weights], 1)
            step = -(-len(self.old) // BLOCKS)
            for start in range(0, len(self.old), step):
                self.gram[start : start + step, start:].addmm_(scaled[:, start : start + step].T, scaled[:, start:])
            self.moment.addmm_(scaled.T, targets.float() * weights)

    def solve(self, kept: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """The weight [outputs, inputs], which is zero outside the inputs `kept`, which ascend, and the bias."""
        rows = torch.arange(len(self.old)) if kept is None else self._with_bias(kept)
        rows = rows.to(self.old.device)
        matrix, right = self._normal_equations(rows, torch.float64)
        matrix = torch.linalg.cholesky(matrix)
        solution = torch.zeros_like(self.old)
        solution[rows] = torch.cholesky_solve(right, matrix).to(solution)
        return solution[: self.width].T, solution[self.width] if self.has_bias else None

    def choose(self, count: int, span: int = 1, sets: int = 1, factors: Tensor | None = None) -> Tensor:
        """The `count` units to keep, ascending. A unit is `span` adjacent inputs, such as a head's.

        The units form `sets` equal runs, and each run keeps equally many. `factors` multiply the units' saliencies.
        No rows can be added afterwards.
        """
        with torch.autocast(self.old.device.type, enabled=False):
            weights, inverse = self._unpruned
            units = torch.arange(self.width // span, device=weights.device).view(sets, -1)
            lot = -(-(units.shape[1] - count // sets) // ROUNDS)
            while (excess := units.shape[1] - count // sets) > 0:
                saliency = _saliency(weights, inverse, span).view(sets, -1)
                order = (saliency if factors is None else saliency * factors.to(saliency.device)[units]).argsort(1)
                going, staying = order[:, : min(lot, excess)], order[:, min(lot, excess) :].sort(1).values
                places = torch.arange(len(weights), device=weights.device).view(sets, -1, span)
                gone, left = (places.take_along_dim(one[..., None], 1).flatten() for one in (going, staying))
                crossed = inverse[gone[:, None], left]
                update = torch.linalg.solve(inverse[gone[:, None], gone], crossed).T
                weights = weights[left].addmm_(update, weights[gone], alpha=-1)
                inverse = inverse[left[:, None], left].addmm_(update, crossed, alpha=-1)
                units = units.take_along_dim(staying, 1)
        return units.flatten().cpu()

    @cached_property
    def _unpruned(self) -> tuple[Tensor, Tensor]:
        """W and (H + L)^-1, from which every choice starts. The ridge conditions them well enough to rank in fp32."""
        matrix, right = self._normal_equations(torch.arange(len(self.old), device=self.old.device), torch.float32)
        matrix = torch.linalg.cholesky(matrix)
        inverse = torch.cholesky_inverse(matrix).T  # it is symmetric, and rows are faster to take in this layout
        # The bias is never pruned, so its row and column are of no more use.
        return (inverse @ right)[: self.width], inverse[: self.width, : self.width]

    def _normal_equations(self, rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """H + L and A'Y + L W0, for those inputs. MPS cannot solve them, so there they go to the CPU."""
        device = "cpu" if self.old.is_mps else self.old.device
        diagonal = self.gram.diagonal()
        ridge = RIDGE * diagonal[rows] + FLOOR * diagonal[: self.width].mean().clamp(min=1e-30)
        gram = self.gram[rows[:, None], rows].triu_()
        gram += gram.triu(1).T
        gram, moment, old, ridge = (
            one.to(device).to(dtype) for one in (gram, self.moment[rows], self.old[rows], ridge)
        )
        gram.diagonal().add_(ridge)
        return gram, moment.addcmul_(ridge[:, None], old)

    def _with_bias(self, kept: Tensor) -> Tensor:
        return torch.cat([kept, torch.tensor([self.width])]) if self.has_bias else kept


def row_weights(states: Tensor) -> Tensor:
    """[rows, 1]. Without them, the few positions whose states are huge would decide everything."""
    return states.float().norm(dim=-1, keepdim=True).clamp(min=1e-6).reciprocal()


def _saliency(weights: Tensor, inverse: Tensor, span: int) -> Tensor:
    """[units] how much the squared error grows when a unit goes and the others make up for it."""
    if span == 1:
        return weights.square().sum(1) / inverse.diagonal()
    units = len(weights) // span
    blocks = inverse.view(units, span, units, span).diagonal(dim1=0, dim2=2).permute(2, 0, 1)
    weights = weights.view(units, span, -1)
    return (weights * torch.linalg.solve(blocks, weights)).sum((1, 2))
