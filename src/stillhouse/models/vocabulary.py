"""Matches a student's vocabulary with a teacher's by token string, never by size or position."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError

PRUNED_FROM = "vocab_pruned_from"  # in the configuration of a model whose vocabulary was pruned: whose it was


@dataclass
class Match:
    student: Tensor  # [shared] the head columns of the tokens that both have
    teacher: Tensor  # [shared] the same tokens' columns in the teacher
    table: Tensor  # [student ids] the teacher's id of each token, or -1
    # Between unrelated tokenizers, `student` and `teacher` differ in length, and these give each column's outcome.
    # A student whose vocabulary was pruned needs none: its columns are the outcomes.
    classes: tuple[Tensor | None, Tensor] | None = None

    @property
    def aligned(self) -> bool:
        return self.classes is not None

    @property
    def pruned(self) -> bool:
        return self.classes is not None and self.classes[0] is None

    def digest(self) -> str:
        parts = [self.student, self.teacher, self.table, *(one for one in self.classes or () if one is not None)]
        return hashlib.blake2b(torch.cat(parts).numpy().tobytes()).hexdigest()


def identity_match(width: int) -> Match:
    """For a teacher whose columns are the student's own."""
    columns = torch.arange(width)
    return Match(columns, columns, columns)


def related(student: Any, teacher: Any) -> bool:
    """One vocabulary is a reordering or a subset of the other. Added tokens may differ on both sides."""
    ours, theirs = student.get_vocab().keys(), teacher.get_vocab().keys()
    own = ours - theirs - student.get_added_vocab().keys(), theirs - ours - teacher.get_added_vocab().keys()
    return bool(ours & theirs) and not all(own)


def match_vocabularies(student: Any, teacher: Any, student_width: int, teacher_width: int) -> Match:
    """Takes two tokenizers and their heads' widths. Columns beyond a vocabulary are padding, and are left out."""
    ours = {token: number for token, number in student.get_vocab().items() if number < student_width}
    theirs = {token: number for token, number in teacher.get_vocab().items() if number < teacher_width}
    shared = sorted((number, theirs[token]) for token, number in ours.items() if token in theirs)
    if not (shared and related(student, teacher)):
        raise InputError(
            f"teacher.name: the teacher has another tokenizer than the student: they share {len(shared):,} of its "
            f"{len(theirs):,} tokens. Only text models can be aligned; choose two models of one family."
        )
    columns = torch.tensor(shared).T.contiguous()
    table = torch.full((student_width,), -1).index_put_((columns[0],), columns[1])
    return Match(columns[0], columns[1], table)


def with_first_pieces(match: Match, student: Any, teacher: Any, teacher_width: int) -> Match:
    """For a pruned vocabulary: a token that only the teacher has counts for the first piece that the student needs."""
    outcomes = {column: outcome for outcome, column in enumerate(match.student.tolist())}
    classes = {column: outcome for outcome, column in enumerate(match.teacher.tolist())}
    split, added = student.backend_tokenizer.model.tokenize, teacher.get_added_vocab()
    for token, column in teacher.get_vocab().items():
        if column < teacher_width and column not in classes and token not in added:
            classes[column] = outcomes[split(token)[0].id]
    if len(classes) == len(outcomes):
        return match
    columns, targets = torch.tensor(sorted(classes.items())).T.contiguous()
    return Match(match.student, columns, match.table, (None, targets))
