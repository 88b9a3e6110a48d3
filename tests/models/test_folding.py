"""The dynamic programmes over RNA structures, against a list of all the structures."""

from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from stillhouse.batch import Batch
from stillhouse.config.schema import Loss
from stillhouse.losses.structure import StructureLikelihood
from stillhouse.models.rna import folding

SEQUENCE = "GGGUAGCUGNCGUGUCC"


@cache
def structures(start=0, end=17):
    if start >= end:
        return [()]
    found = list(structures(start + 1, end))
    for j in range(start + 4, end):
        if {SEQUENCE[start], SEQUENCE[j]} in ({"A", "U"}, {"G", "C"}, {"G", "U"}):
            found += [((start, j), *a, *b) for a in structures(start + 1, j) for b in structures(j + 1, end)]
    return found


def weight(pairs, scores):
    total = torch.ones((), dtype=torch.float64)
    for i, j in pairs:
        inside = [(a, b) for a, b in pairs if i < a < b < j]
        branches = [(a, b) for a, b in inside if not any(c < a < b < d for c, d in inside)]
        stack, hairpin, other, interior = scores[:, i, j].exp()
        own = stack if (i + 1, j - 1) in pairs else other if inside else hairpin
        if len(branches) == 1:
            own = own + interior * folding.DECAY ** (branches[0][0] - i - 1 + j - branches[0][1] - 1)
        total = total * own
    return total


def test_the_loss_and_its_gradient_are_those_of_the_sum_over_all_structures():
    torch.manual_seed(0)
    truths = [max(structures(), key=len), ((0, 16), (1, 6), (7, 13)), ((0, 16), (3, 11)), ()]
    assert len(structures()) > 500 and all(truth in structures() for truth in truths)
    scores = torch.randn(4, 19, 19, dtype=torch.float64, requires_grad=True)  # two are padding
    partners, possible = torch.full((4, 19), -1), torch.zeros(4, 19, 19, dtype=torch.bool)
    possible[:, :17, :17] = torch.from_numpy(folding.possible_pairs(SEQUENCE))
    for row, truth in enumerate(truths):
        for i, j in truth:
            partners[row, i] = j
    rows = torch.arange(4)
    batch = Batch({}, rows, partners, rows, rows, extras={"possible": possible, "bases": torch.full((4,), 17)})
    output = SimpleNamespace(logits=scores.expand(4, -1, -1, -1))
    ours = StructureLikelihood(Loss(), None)(SimpleNamespace(batch=batch, model_output=output))

    total = sum(weight(pairs, scores) for pairs in structures())
    wanted = torch.stack([(total / weight(truth, scores)).log() / 17 for truth in truths])
    torch.testing.assert_close(ours, wanted)
    torch.testing.assert_close(*(torch.autograd.grad((one * (rows + 1)).sum(), scores) for one in (ours, wanted)))


def test_a_long_stable_fold_does_not_overflow():
    possible = folding.possible_pairs("G" * 150 + "AAAA" + "C" * 150)
    log_z, gradient = folding.partition(np.full((4, 304, 304), 20.0), possible)
    assert log_z == pytest.approx(150 * 20 + 149 * np.log(2), abs=1e-3)
    assert np.fliplr(gradient.sum(0)).diagonal()[:150] == pytest.approx(1, abs=1e-4)


@pytest.mark.parametrize("seed", range(5))
def test_the_best_nested_pairs_are_the_best_of_all(seed):
    random = np.random.default_rng(seed)
    gains = {(i, j): random.normal() for i, j in np.argwhere(folding.possible_pairs(SEQUENCE)).tolist()}
    assert folding.best_nested(gains) == sorted(max(structures(), key=lambda pairs: sum(map(gains.get, pairs))))
