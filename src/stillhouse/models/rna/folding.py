"""Distributions over nested RNA structures, from scores for base pairs (McCaskill 1990; CONTRAfold, Do et al. 2006).

`scores` is [kinds, length, length], read at i < j. A structure's weight is the product over its pairs. A pair's weight
is exp(score) for the kind of loop that it closes. If that loop holds a single further pair and n unpaired bases, the
pair's weight also has DECAY^n * exp(its INTERIOR score) added.
"""

from collections.abc import Mapping

import numpy as np

from stillhouse.models.rna.config import MIN_LOOP

STACK, HAIRPIN, OTHER, INTERIOR = KINDS = range(4)
DECAY = 0.7
CANONICAL = ("AU", "UA", "GC", "CG", "GU", "UG")

Pair = tuple[int, int]  # the lower position first


def possible_pairs(sequence: str) -> np.ndarray:
    """[length, length] bool, at i < j: canonical pairs with room for a loop between them."""
    letters, table = np.frombuffer(sequence.encode(), np.uint8), np.zeros((128, 128), bool)
    for pair in CANONICAL:
        table[ord(pair[0]), ord(pair[1])] = True
    return np.triu(table[letters][:, letters], MIN_LOOP + 1)


def partition(scores: np.ndarray, possible: np.ndarray) -> tuple[float, np.ndarray]:
    """log Z over all structures, and its gradient. Summed over the kinds, that is each pair's probability.

    A table's entry [end, start] is for the bases start:end. It is divided by Z(:end) / Z(:start), so nothing overflows.
    """
    length, (firsts, lasts) = len(possible), possible.nonzero()
    weights = np.zeros((length, len(KINDS), length))  # [j, kind, i]
    weights[lasts, :, firsts] = np.exp(scores[:, firsts, lasts].T, dtype=np.float64)
    spans = np.zeros((length + 1, len(KINDS), length + 1))  # as the inside of a pair, by that pair's kind
    spans[:, HAIRPIN] = np.eye(length + 1)
    # What lies before a pair in a span: any structure on one base or more; or unpaired bases, at DECAY each.
    before, gaps = np.zeros((length + 1, length + 1)), np.eye(length + 1)
    closed, ratios = np.zeros((length + 1, length + 1)), np.ones(length + 1)  # [j, i]; Z(:end) / Z(:end - 1)
    for j in range(1, length + 1):
        old, new = spans[j - 1], spans[j, :, :j]
        pairs = closed[j - 1, : j - 1]
        pairs[:] = (weights[j - 1, :, : j - 1] * old[:, 1:j]).sum(0) / ratios[1:j]
        new[STACK, :-1], new[HAIRPIN] = pairs, old[HAIRPIN, :j]
        new[OTHER] = old[STACK, :j] + old[OTHER, :j] + pairs @ before[: j - 1, :j]
        new[INTERIOR] = DECAY * old[INTERIOR, :j] + pairs @ gaps[: j - 1, :j]
        ratios[j] = new[:INTERIOR, 0].sum()
        new /= ratios[j]
        before[j, :j], gaps[j, :j] = new[:INTERIOR].sum(0), gaps[j - 1, :j] * (DECAY / ratios[j])

    # The same steps backwards. Each `d_` is the derivative of log Z by that value.
    gradient, d_others = np.zeros_like(weights), np.zeros_like(before)
    d_new = np.zeros((len(KINDS), length))
    d_new[:INTERIOR, 0] = 1.0
    for j in range(length, 1, -1):
        d_new[:INTERIOR] += closed[j:length, j] @ d_others[j:length, :j]
        d_new /= ratios[j]
        d_other, d_interior = d_new[OTHER, :-1], d_new[INTERIOR, :-1]
        d_others[j - 1, : j - 1] = d_other
        d_pairs = d_new[STACK, :-1] + before[: j - 1, : j - 1] @ d_other + gaps[: j - 1, : j - 1] @ d_interior
        d_inside = weights[j - 1, :, : j - 1] * (d_pairs / ratios[1:j])
        gradient[j - 1, :, : j - 1] = d_inside * spans[j - 1, :, 1:j]
        d_new = np.zeros((len(KINDS), j - 1))
        d_new[:, 1:] = d_inside[:, :-1]
        d_new[STACK] += d_other
        d_new[OTHER] += d_other
        d_new[INTERIOR] += DECAY * d_interior
    return float(np.log(ratios).sum()), gradient.transpose(1, 2, 0)


def loop_terms(pairs: list[Pair]) -> np.ndarray:
    """[pairs, kinds] for a nested structure: a pair's log-weight is the logsumexp of these plus its scores."""
    partners, terms = dict(pairs), np.full((len(pairs), len(KINDS)), -np.inf)
    for row, (i, j) in zip(terms, pairs, strict=True):
        branches, unpaired, place = 0, 0, i + 1
        while place < j:
            branches, unpaired = branches + (place in partners), unpaired + (place not in partners)
            place = partners.get(place, place) + 1
        row[HAIRPIN if not branches else STACK if (branches, unpaired) == (1, 0) else OTHER] = 0.0
        if branches == 1:
            row[INTERIOR] = unpaired * np.log(DECAY)
    return terms


def best_nested(gains: Mapping[Pair, float]) -> list[Pair]:
    """The pairs of the highest total gain, of which none cross or share a base (Nussinov et al. 1978)."""
    length = max((j + 1 for _, j in gains), default=0)
    ending: list[list[int]] = [[] for _ in range(length)]
    for i, j in gains:
        ending[j].append(i)
    best = np.zeros((length + 1, length + 1))  # [end, start]
    chosen = np.full(best.shape, -1, np.int32)  # the partner of the span's last base
    for j, partners in enumerate(ending):
        best[j + 1] = best[j]
        for i in partners:
            total = best[i, : i + 1] + gains[i, j] + best[j, i + 1]
            starts = np.flatnonzero(total > best[j + 1, : i + 1])
            best[j + 1, starts], chosen[j + 1, starts] = total[starts], i
    pairs, spans = [], [(0, length)]
    while spans:
        start, end = spans.pop()
        if start < end and (i := int(chosen[end, start])) >= 0:
            pairs.append((i, end - 1))
            spans += [(start, i), (i + 1, end - 1)]
        elif start < end:
            spans.append((start, end - 1))
    return sorted(pairs)
