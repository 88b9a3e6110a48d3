"""Decodes the likeliest tags that spell whole entities. Word by word, `I-place` could follow `O` or `B-person`."""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from stillhouse.tasks.heads.words import ENTITY_TAG

OPENING, CONTINUING, CLOSING = "BI", "IEL", "EL"  # the tags' first letters, in BIO, BIOES and BILOU
MOST_SLIPS = 0.01  # the share of the training rows' entity tags that may break the scheme


class TagScheme:
    def __init__(self, classes: Sequence[str]) -> None:
        self.numbers = {name: number for number, name in enumerate(classes)}
        letters = np.array([name[0] if ENTITY_TAG.fullmatch(name) else "O" for name in classes])
        kinds = np.array([name[2:] for name in classes])
        is_open, continues = np.isin(letters, list(OPENING)), np.isin(letters, list(CONTINUING))
        must_close = np.isin(letters, list(CLOSING)).any()
        same_entity = is_open[:, None] & (kinds[:, None] == kinds)
        self.may_begin = ~continues
        self.may_follow = np.where(continues, same_entity, ~(must_close & is_open)[:, None])  # [before, after]

    def is_followed_by(self, rows: Iterable[Sequence[str]]) -> bool:
        """False without entities, and for IOB1 or IO, in which an entity begins with `I-`."""
        entity_tags = slips = 0
        for tags in rows:
            entity_tags += sum(bool(ENTITY_TAG.fullmatch(tag)) for tag in tags)
            numbers = [self.numbers[tag] for tag in tags]
            slips += sum(not self.may_begin[first] for first in numbers[:1])
            slips += sum(not self.may_follow[pair] for pair in pairwise(numbers))
        return entity_tags > 0 and slips <= MOST_SLIPS * entity_tags

    def decode(self, log_probs: np.ndarray, begins_text: bool) -> list[int]:
        """[words, classes] to each word's class. A later part of a long text may begin inside an entity."""
        penalties = np.where(self.may_follow, 0.0, -np.inf)
        best = np.where(self.may_begin | (not begins_text), log_probs[0], -np.inf)
        came_from = []
        for row in log_probs[1:]:
            paths = best[:, None] + penalties
            came_from.append(paths.argmax(0))
            best = paths.max(0) + row
        path = [int(best.argmax())]
        for before in reversed(came_from):
            path.append(int(before[path[-1]]))
        return path[::-1]
