"""RNA structures as text: matching brackets are pairs. Pseudoknots use a second kind of bracket, or `Aa`, `Bb`."""

from collections import defaultdict
from string import ascii_lowercase, ascii_uppercase

from stillhouse.data.records import UnusableRow
from stillhouse.models.rna.folding import Pair

OPENED_BY = dict(zip(")]}>" + ascii_lowercase, "([{<" + ascii_uppercase, strict=True))
UNPAIRED = ".,:_-~"  # WUSS has one for each kind of loop


def read_pairs(structure: str) -> list[Pair]:
    pairs, opened = [], defaultdict[str, list[int]](list)
    for place, mark in enumerate(structure):
        if mark in OPENED_BY:
            if not opened[OPENED_BY[mark]]:
                raise UnusableRow(f"{mark!r} at position {place + 1} of its structure closes nothing")
            pairs.append((opened[OPENED_BY[mark]].pop(), place))
        elif mark in OPENED_BY.values():
            opened[mark].append(place)
        elif mark not in UNPAIRED:
            raise UnusableRow(f"{mark!r} at position {place + 1} of its structure is neither a dot nor a bracket")
    if left := [place for places in opened.values() for place in places]:
        raise UnusableRow(f"{structure[min(left)]!r} at position {min(left) + 1} of its structure is never closed")
    return sorted(pairs)


def write_pairs(pairs: list[Pair], length: int) -> str:
    """The pairs must not cross."""
    marks = ["."] * length
    for i, j in pairs:
        marks[i], marks[j] = "()"
    return "".join(marks)
