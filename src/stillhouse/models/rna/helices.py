"""The helix prior: a base attends to where its neighbours would pair, which finds its partner without reading it."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from stillhouse.models.rna.config import BASES, MIN_LOOP, TOKENS, RnaConfig

# Roughly the log-odds of two bases beside a true pair, against two at random.
LOG_ODDS = {"GC": 1.3, "AU": 0.9, "GU": 0.0}
MISMATCH = -1.3
TOO_CLOSE = -8.0


def one_hot_bases(input_ids: Tensor) -> Tensor:
    """[batch, length, 4] bool. Any other token is all zeros."""
    return input_ids[..., None] == TOKENS.index(BASES[0]) + torch.arange(len(BASES), device=input_ids.device)


def shifted(values: Tensor, offset: int) -> Tensor:
    """result[:, i] = values[:, i + offset], and zeros beyond the ends."""
    reach = abs(offset)
    return functional.pad(values, (0, 0, reach, reach)).narrow(1, reach + offset, values.shape[1])


class HelixPrior(nn.Module):
    """bias[h, i, j] = sum over k of table[h, k, base(i + k), base(j - k)], less slope[h] * log|i - j|.

    k runs from -flank to flank without 0. A base that is to be predicted adds nothing, so no answer is given away.
    """

    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        self.offsets = [k for k in range(-config.helix_flank, config.helix_flank + 1) if k]
        self.table = nn.Parameter(torch.empty(config.num_attention_heads, len(self.offsets), len(BASES), len(BASES)))
        self.slope = nn.Parameter(torch.empty(config.num_attention_heads))

    def first_table(self) -> Tensor:
        """A base lies within a helix or at either end of it. The heads start on these cases in turn."""
        pairs = torch.tensor([[LOG_ODDS.get(a + b, LOG_ODDS.get(b + a, MISMATCH)) for b in BASES] for a in BASES])
        offsets = torch.tensor(self.offsets)
        cases = [offsets != 0, offsets > 0, offsets < 0, offsets.abs() <= 2]
        return torch.stack([cases[head % len(cases)] for head in range(len(self.table))])[..., None, None] * pairs

    def forward(self, input_ids: Tensor, selected: Tensor, dtype: torch.dtype) -> Tensor:
        bases = (one_hot_bases(input_ids) & ~selected[..., None]).to(dtype)
        rows = torch.stack([shifted(bases, k) for k in self.offsets], 2)  # [batch, length, offsets, 4]
        columns = rows.flip(2).flatten(2)[:, None]
        rows = torch.einsum("bikx,hkxy->bhiky", rows, self.table.to(dtype)).flatten(3)
        places = torch.arange(input_ids.shape[1], device=input_ids.device)
        distances = (places[:, None] - places).abs()
        by_distance = (
            TOO_CLOSE * (distances <= MIN_LOOP) - self.slope[:, None, None] * distances.float().clamp(min=1).log()
        )
        # The first token stands for "no partner", at any distance.
        return rows @ columns.transpose(-1, -2) + (by_distance * (places > 0)).to(rows.dtype)
