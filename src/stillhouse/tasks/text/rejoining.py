"""Teaches a student whose vocabulary was pruned. It reads a cut word in pieces, and its teacher reads that word whole.

Where a word begins, the teacher's probability of it counts for its first piece (see `with_first_pieces`). The later
pieces have no teacher, and are learnt by cross-entropy.
"""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from stillhouse.batch import Batch
from stillhouse.config.schema import Loss
from stillhouse.data.example import Example
from stillhouse.models.vocabulary import Match


class Rejoiner:
    def __init__(self, teacher_tokenizer: Any, match: Match, loss: Loss) -> None:
        self.table = match.table.numpy()
        # After a piece that is also a word, both terms teach that the word ends. Cross-entropy alone must teach as
        # strongly that it may go on, or the student would learn to write cut words too seldom.
        self.piece_weight = 1 + (1.0 if loss.distill is None else loss.distill) / loss.ce if loss.ce else 1.0
        model, kept = json.loads(teacher_tokenizer.backend_tokenizer.to_str())["model"], set(self.table.tolist())
        ids = teacher_tokenizer.get_vocab()
        # The teacher's merges that the student lost: by pair of ids, the rank and the result.
        self.merges = {
            (ids[left], ids[right]): (rank, ids[left + right])
            for rank, (left, right) in enumerate(model.get("merges", ()))
            if left + right in ids and ids[left + right] not in kept
        }

    def rejoin(self, example: Example) -> tuple[Example, np.ndarray]:
        """The example in the teacher's tokens, and [student's length] whether one of those begins at each token."""
        tokens: list[int] = self.table[example.tokens].tolist()
        starts, supervised = list(range(len(tokens))), example.supervised.tolist()
        while found := [
            (*self.merges[pair], at)
            for at, pair in enumerate(pairwise(tokens))
            if pair in self.merges and supervised[starts[at]] == supervised[starts[at + 1]]
        ]:
            best, merged, _ = min(found)
            places = [at for rank, _, at in found if rank == best]
            for at in reversed([at for at in places if at - 1 not in places]):
                tokens[at : at + 2] = [merged]
                del starts[at + 1]
        theirs = replace(example, tokens=np.array(tokens, np.int32), supervised=example.supervised[starts])
        return theirs, np.isin(np.arange(len(example.tokens)), starts)

    def add_teacher(self, batch: Batch, examples: Sequence[Example], collate: Callable[[list[Example]], Batch]) -> None:
        """`collate` makes a batch of the teacher's examples as it made `batch` of the student's."""
        rejoined, starts = zip(*map(self.rejoin, examples), strict=True)
        theirs = collate(list(rejoined))
        begins = np.concatenate([own[one.supervised] for own, one in zip(starts, examples, strict=True)])
        batch.kd_mask = torch.from_numpy(begins).float()
        batch.teacher_inputs = theirs.inputs
        batch.teacher_positions = theirs.positions[torch.from_numpy(begins.cumsum() - 1)]
        batch.weights = torch.where(batch.kd_mask > 0, 1.0, self.piece_weight)
        if batch.matched is None:  # states are compared where both models have read the same text
            ends = torch.from_numpy(np.concatenate([own[1:] for own in starts]))
            batch.state_positions, batch.teacher_state_positions = batch.state_positions[ends], theirs.state_positions
            batch.lengths = [(rows, count) for (rows, _), (_, count) in zip(batch.lengths, theirs.lengths, strict=True)]


def rejoiner_for(teacher_tokenizer: Any, match: Match | None, loss: Loss) -> Rejoiner | None:
    return Rejoiner(teacher_tokenizer, match, loss) if match and match.pruned else None
