"""What a teacher reads: the student's own masked input, in the teacher's tokens or as codons, in windows that fit."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.models.rna import mrna2vec
from stillhouse.models.vocabulary import Match, match_vocabularies
from stillhouse.tasks.masked.alphabet import Alphabet
from stillhouse.tasks.masked.masking import Puzzle, model_inputs, padded

OVERLAP = 0.25  # the least share of a window that is in the next one too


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


def in_windows(
    rows: Sequence[np.ndarray], limit: int, opening: int, closing: int
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """The rows as overlapping windows of at most `limit` tokens, each with the `opening` and `closing` ones of its row.

    Also, for each row, where its tokens are in the windows once those are padded and laid end to end. A token that is
    in several counts where it is most central, and so has the most context.
    """
    windows: list[np.ndarray] = []
    places, width, room = [], min(limit, max(map(len, rows))), limit - opening - closing
    for row in rows:
        excess = max(0, len(row) - limit)
        count = 1 + math.ceil(excess / max(1, room - int(OVERLAP * room)))
        shifts = np.linspace(0, excess, count).round().astype(int)
        positions = np.arange(len(row))
        nearest = np.abs(positions[:, None] - (shifts + opening + (room - 1) / 2)).argmin(1)
        places.append((len(windows) + nearest) * width + positions - shifts[nearest])
        body = row[opening : len(row) - closing]
        windows += [np.concatenate([row[:opening], body[n : n + room], row[len(row) - closing :]]) for n in shifts]
    return windows, places


def as_windows(puzzles: Sequence[Puzzle], alphabet: Alphabet, limit: int) -> tuple[dict[str, Tensor], Tensor]:
    """A teacher's inputs, still in the student's tokens, and where it reads each position of the student's batch."""
    ends = len(alphabet.opening), len(alphabet.closing)
    shown, places = in_windows([puzzle.shown for puzzle in puzzles], limit, *ends)
    selected, _ = in_windows([puzzle.selected for puzzle in puzzles], limit, *ends)
    return model_inputs(shown, alphabet.pad) | {"selected": padded(selected, 0).bool()}, padded(places, 0).flatten()


def codon_row(shown: np.ndarray, frames: Sequence[int], alphabet: Alphabet) -> tuple[np.ndarray, np.ndarray]:
    """mRNA2vec's tokens, and the positions in `shown` of each codon [codons, 3].

    A codon with a masked base is `[MASK]`, one with an unknown base `[UNK]`. Bases outside codons are left out.
    """
    digits = np.full(len(alphabet.tokenizer), -1)
    digits[[alphabet.bases[base] for base in mrna2vec.BASES]] = range(4)
    first, last = len(alphabet.opening), len(shown) - len(alphabet.closing)
    separators = (first + np.flatnonzero(shown[first:last] == alphabet.separator)).tolist()
    starts = [first, *(place + 1 for place in separators)]
    row, triples = [mrna2vec.CLS], []
    for start, end, frame in zip(starts, [*separators, last], frames, strict=True):
        places = np.arange(start + frame, end - 2, 3)[:, None] + np.arange(3)
        bases = digits[shown[places]]
        hidden, unknown = (shown[places] == alphabet.mask).any(1), (bases < 0).any(1)
        codons = np.select([hidden, unknown], [mrna2vec.MASK, mrna2vec.UNK], mrna2vec.FIRST_CODON + bases @ [16, 4, 1])
        row += [*codons.tolist(), mrna2vec.SEP]
        triples.append(places)
    return np.array(row), np.concatenate(triples)


def as_codons(puzzles: Sequence[Puzzle], alphabet: Alphabet) -> tuple[dict[str, Tensor], Tensor, Tensor]:
    """mRNA2vec's inputs, and where each codon is: in the student's batch [codons, 3], and in the teacher's [codons]."""
    length = max(len(puzzle.shown) for puzzle in puzzles)
    rows, triples = zip(*(codon_row(puzzle.shown, puzzle.frames, alphabet) for puzzle in puzzles), strict=True)
    windows, places = in_windows(rows, mrna2vec.MAX_TOKENS, 1, 1)
    ours = np.concatenate([one + number * length for number, one in enumerate(triples)])
    theirs = np.concatenate(places)[~np.isin(np.concatenate(rows), [mrna2vec.CLS, mrna2vec.SEP])]
    return model_inputs(windows, mrna2vec.PAD), torch.from_numpy(ours), torch.from_numpy(theirs)
