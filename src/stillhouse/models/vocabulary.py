"""Matches a student's vocabulary with a teacher's by token string, never by size or position."""

import hashlib
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError


@dataclass
class Match:
    student: Tensor  # [shared] the head columns of the tokens that both have
    teacher: Tensor  # [shared] the same tokens' columns in the teacher
    table: Tensor  # [student ids] the teacher's id of each token, or -1

    def digest(self) -> str:
        return hashlib.blake2b(torch.cat([self.student, self.teacher, self.table]).numpy().tobytes()).hexdigest()


def match_vocabularies(student: Any, teacher: Any, student_width: int, teacher_width: int) -> Match:
    """Takes two tokenizers and their heads' widths. Columns beyond a vocabulary are padding, and are left out.

    One vocabulary must be a reordering or a subset of the other. Added tokens may differ on both sides.
    """
    ours = {token: number for token, number in student.get_vocab().items() if number < student_width}
    theirs = {token: number for token, number in teacher.get_vocab().items() if number < teacher_width}
    only_ours = ours.keys() - theirs.keys() - student.get_added_vocab().keys()
    only_theirs = theirs.keys() - ours.keys() - teacher.get_added_vocab().keys()
    shared = sorted((number, theirs[token]) for token, number in ours.items() if token in theirs)
    if (only_ours and only_theirs) or not shared:
        raise InputError(
            f"teacher.name: the teacher has another tokenizer than the student: {len(only_theirs):,} of its tokens "
            f"are not the student's, and {len(only_ours):,} of the student's are not its. Choose two models of one "
            "family."
        )
    columns = torch.tensor(shared).T.contiguous()
    table = torch.full((student_width,), -1).index_put_((columns[0],), columns[1])
    return Match(columns[0], columns[1], table)


def as_selector(columns: Tensor) -> Tensor | slice:
    """A slice where the columns are 0, 1, 2, ...: it selects without a copy."""
    return slice(len(columns)) if torch.equal(columns, torch.arange(len(columns))) else columns
