"""What a teacher reads: the student's own masked input, in the teacher's tokens or as codons."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.models.rna import mrna2vec
from stillhouse.models.vocabulary import Match, match_vocabularies
from stillhouse.tasks.masked.alphabet import Alphabet
from stillhouse.tasks.masked.masking import Puzzle, model_inputs


def match_alphabets(ours: Alphabet, theirs: Alphabet, our_width: int, their_width: int) -> Match:
    """Tokens match by name, and special ones by their role too: `<mask>` is `[MASK]`."""
    if ours.rna != theirs.rna:
        who = "student reads RNA base by base, and the teacher" if ours.rna else "teacher reads RNA, and the student"
        raise InputError(f"teacher.name: the {who} does not. Choose two models of one alphabet.")
    if ours.rna:
        names = theirs.tokenizer.get_vocab()
        pairs = {number: names[token] for token, number in ours.tokenizer.get_vocab().items() if token in names}
        pairs |= {number: theirs.bases[base] for base, number in ours.bases.items()}
    else:
        named = match_vocabularies(ours.tokenizer, theirs.tokenizer, our_width, their_width)
        pairs = dict(zip(named.student.tolist(), named.teacher.tolist(), strict=True))
    if (len(ours.opening), len(ours.closing)) != (len(theirs.opening), len(theirs.closing)):
        raise InputError(
            "teacher.name: the teacher puts another number of special tokens around a sequence than the student, so "
            "their positions do not line up. Choose another teacher."
        )
    roles = [
        [one.tokenizer.unk_token_id, one.separator, one.pad, one.mask, *one.opening, *one.closing]
        for one in (ours, theirs)
    ]
    pairs |= {mine: yours for mine, yours in zip(*roles, strict=True) if None not in (mine, yours)}
    table = torch.full((our_width,), -1)
    table[list(pairs)] = torch.tensor(list(pairs.values()))
    once = {yours: mine for mine, yours in pairs.items()}  # where two of ours are one of theirs, its column counts once
    columns = torch.tensor(sorted((mine, yours) for yours, mine in once.items())).T.contiguous()
    return Match(columns[0], columns[1], table)


def as_codons(puzzles: Sequence[Puzzle], alphabet: Alphabet) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """mRNA2vec's inputs, and where each codon is: in the student's batch [codons, 3], and in the teacher's [codons].

    A codon with a masked base is `[MASK]`, one with an unknown base `[UNK]`. Bases outside codons are left out.
    """
    digits = np.full(len(alphabet.tokenizer), -1)
    digits[[alphabet.bases[base] for base in mrna2vec.BASES]] = range(4)
    length = max(len(puzzle.shown) for puzzle in puzzles)
    rows, triples = [], []
    for number, puzzle in enumerate(puzzles):
        shown, row = puzzle.shown, [mrna2vec.CLS]
        first, last = len(alphabet.opening), len(shown) - len(alphabet.closing)
        separators = (first + np.flatnonzero(shown[first:last] == alphabet.separator)).tolist()
        starts = [first, *(place + 1 for place in separators)]
        for start, end, frame in zip(starts, [*separators, last], puzzle.frames, strict=True):
            places = np.arange(start + frame, end - 2, 3)[:, None] + np.arange(3)  # [codons, 3]
            bases = digits[shown[places]]
            hidden, unknown = (shown[places] == alphabet.mask).any(1), (bases < 0).any(1)
            codons = np.select(
                [hidden, unknown], [mrna2vec.MASK, mrna2vec.UNK], mrna2vec.FIRST_CODON + bases @ [16, 4, 1]
            )
            row += [*codons.tolist(), mrna2vec.SEP]
            triples.append(places + number * length)
        rows.append(np.array(row))
    inputs = model_inputs(rows, mrna2vec.PAD)
    ends = torch.tensor([mrna2vec.CLS, mrna2vec.SEP, mrna2vec.PAD])
    theirs = (~torch.isin(inputs["input_ids"], ends)).flatten().nonzero()[:, 0]
    return inputs, torch.from_numpy(np.concatenate(triples)), theirs
