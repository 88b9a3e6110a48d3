"""A teacher's distribution cut down to its k likeliest tokens and one more outcome, "any other", with their mass.

The student's is pooled the same way, so every divergence applies.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.losses.chunked import CPU_CHUNK, LazyLogits
from stillhouse.losses.outcomes import Outcomes
from stillhouse.models.head import widened


@dataclass
class TopK:
    columns: Tensor  # [rows, k] among the shared outcomes
    log_p: Tensor  # [rows, k + 1] at the run's temperature


def pooled(log_probabilities: Tensor, columns: Tensor) -> Tensor:
    """[rows, outcomes] as [rows, k + 1]. The tail is summed, as 1 minus the top's mass would round to nothing."""
    columns = columns.long()
    tail = log_probabilities.scatter(1, columns, -torch.inf).logsumexp(-1, keepdim=True)
    return torch.cat([log_probabilities.gather(1, columns), tail], -1)


def top_of(rows: LazyLogits, outcomes: Outcomes, k: int, temperature: float) -> TopK:
    size, columns, masses = max(1, CPU_CHUNK // len(rows.head.weight)), [], []
    for start in range(0, max(1, len(rows.hidden)), size):
        log_p = outcomes(widened(rows[start : start + size]), temperature)
        columns.append(log_p.topk(min(k, log_p.shape[1] - 1)).indices.int())
        masses.append(pooled(log_p, columns[-1]))
    return TopK(torch.cat(columns), torch.cat(masses))
