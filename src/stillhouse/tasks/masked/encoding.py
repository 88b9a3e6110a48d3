"""Records to examples: finds each row's sequence and coding region, and cuts it into windows that fit."""

import hashlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from stillhouse.config.schema import Recipe
from stillhouse.data.columns import SEQUENCES
from stillhouse.data.example import Example, group_of
from stillhouse.data.readers import fasta, plain_text
from stillhouse.data.records import Problem, Record, Tally, UnusableRow
from stillhouse.data.sources import FileSource, Source, open_source
from stillhouse.tasks.masked.alphabet import Alphabet, plain_rna

REVISION = 2  # raise it when the same records would give other examples
REGIONS = ("utr5", "cds", "utr3")
CDS_IN_HEADER = re.compile(r"\bCDS[:=]\s*(\d+)(?:-|\.\.)(\d+)", re.IGNORECASE)  # GENCODE's `|CDS:61-1041|`


@dataclass
class Window:
    ids: np.ndarray  # without the tokens at both ends
    start: int  # in the sequence
    frames: list[int]  # for each run of bases between separators, how many come before its first whole codon


class MaskedEncoder:
    def __init__(self, alphabet: Alphabet, recipe: Recipe, room: int, in_codons: bool) -> None:
        """`room` is the most tokens between the two ends. With `in_codons`, a teacher needs the reading frame."""
        self.alphabet, self.data, self.settings = alphabet, recipe.data, recipe.masked
        self.room, self.in_codons = room, in_codons
        self.tally = Tally()

    def fingerprint(self) -> Any:
        alphabet, data, settings = self.alphabet, self.data, self.settings
        core = getattr(alphabet.tokenizer, "backend_tokenizer", None)
        rules = core.to_str() if core else json.dumps(alphabet.tokenizer.get_vocab(), sort_keys=True)
        special = [alphabet.opening, alphabet.closing, sorted(alphabet.tokenizer.all_special_ids)]
        cuts = [self.room, self.in_codons, settings.windows, settings.flank, data.overlong]
        return [REVISION, hashlib.blake2b(rules.encode()).hexdigest(), special, cuts]

    def open(self, spec: str, key: str, split: str) -> Source:
        """For an RNA model, a text file is FASTA under another name."""
        source = open_source(spec, key, split)
        if self.alphabet.rna and isinstance(source, FileSource):
            files = {path: fasta.read if read is plain_text.read else read for path, read in source.files.items()}
            return replace(source, files=files)
        return source

    def reads(self, name: str) -> bool:
        return name in (*SEQUENCES, *REGIONS, "cds_start", "cds_end", "id", "description")

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        self.tally.clear()
        for record in records:
            try:
                yield from self._examples(record)
            except UnusableRow as error:
                yield Problem(record.file, record.line, str(error) + named(record))

    def notices(self) -> list[str]:
        count = self.tally.counts["unframed"]
        notice = f"{count:,} rows give no coding region, so mRNA2vec reads codons from their first base."
        return [notice] if count else []

    def _examples(self, record: Record) -> list[Example | Problem]:
        alphabet, fields = self.alphabet, record.fields
        windows = self.windows(fields, self.settings.windows)
        length = sum(len(window.ids) for window in windows)
        over = f"it has {length + alphabet.overhead} tokens, over data.max_length={self.data.max_length}"
        if length > self.room and self.data.overlong == "skip":
            raise UnusableRow(over)

        # A sequence's windows and its copies, however they are spelt, stay on one side of a split. A text file is
        # one record, so its windows must be free to part. For RNA the hash is of letters: the same for every model.
        by_window = "text" in fields and not alphabet.rna
        content = np.concatenate([window.ids for window in windows])
        group = group_of(self._letters(content) if alphabet.rna else content.tobytes())
        whole = group_of(plain_rna(self.sequence(fields))) if self.settings.windows == "codons" else None
        items: list[Example | Problem] = []
        for window in windows:
            tokens = alphabet.wrapped(window.ids)
            if (supervised := np.isin(tokens, alphabet.targets)).any():
                group = group_of(tokens.tobytes()) if by_window else group
                seed = [whole or group, window.start]  # the sequence's hash, which `data.group_by` leaves alone
                details = {"seed": seed} | ({"frames": window.frames} if self.in_codons else {})
                size = min(len(window.ids), self.room) + alphabet.overhead
                items.append(Example(tokens, supervised, record.file, record.line, group, details, size))
        if not items:
            raise UnusableRow(f"it has no {'known base' if alphabet.rna else 'token'} to predict")
        if length > self.room and self.settings.windows == "crop":
            items.append(Problem(record.file, record.line, f"{over}, and is cropped anew each epoch", cut=True))
        return items

    def _letters(self, ids: np.ndarray) -> bytes:
        table = np.full(len(self.alphabet.tokenizer), ord("|"), np.uint8)
        table[list(self.alphabet.bases.values())] = list(map(ord, self.alphabet.bases))
        return table[ids].tobytes()

    def sequence(self, fields: dict[str, Any]) -> str:
        """A column that the user named wins over those that are found by their names."""
        present = [name for name in SEQUENCES if fields.get(name) is not None]
        names = [*(name for name in present if name in self.data.columns), *present][:1]
        if not names and fields.get("cds") is not None:
            names = [name for name in REGIONS if fields.get(name) is not None]
        if not names:
            filled = [name for name, value in fields.items() if value is not None]
            raise UnusableRow(
                f"none of its fields ({', '.join(filled[:8])}) is 'sequence' or 'text'; name the one to read with "
                "data.columns.sequence=... or data.columns.text=..."
            )
        return "".join(_cell(fields, name, self.alphabet.rna) for name in names)

    def windows(self, fields: dict[str, Any], kind: str) -> list[Window]:
        """`kind` is as `masked.windows`. A sequence to be cropped is kept whole, since each epoch crops it anew."""
        text, around_codons = self.sequence(fields), kind == "codons"
        ids = self.alphabet.ids(text)
        if not len(ids):
            raise UnusableRow("its sequence is empty")
        region = coding_region(fields, plain_rna(text)) if around_codons or self.in_codons else None
        if not around_codons:
            spans = [(0, len(ids))] if kind == "crop" else tiles(len(ids), self.room)
            frame = region[0] if region else 0
            self.tally.counts["unframed"] += self.in_codons and not region
            return [Window(ids[start:end], start, [(frame - start) % 3]) for start, end in spans]
        if region is None:
            raise UnusableRow(
                "masked.windows=codons needs its coding region: the columns cds_start and cds_end, the columns "
                "utr5, cds and utr3, or CDS:61-1041 in its header; or set masked.windows=tile"
            )
        (start, end), flank = region, self.settings.flank
        middle = min(start + flank, end)  # in a short region no base may appear twice: one copy would give it away
        spans = [(max(0, start - flank), start), (start, middle), (max(middle, end - flank), end), (end, end + flank)]
        joined = np.concatenate([np.append(ids[first:last], self.alphabet.separator) for first, last in spans])[:-1]
        return [Window(joined.astype(np.int32), 0, [(start - first) % 3 for first, _ in spans])]


def tiles(length: int, room: int) -> list[tuple[int, int]]:
    """The fewest windows that cover a sequence. They are equally long, so that none is a scrap without context."""
    count = -(-length // room)
    return list(pairwise(length * number // count for number in range(count + 1)))


def named(record: Record) -> str:
    return f" (record '{record.fields['id']}')" if record.fields.get("id") else ""


def _cell(fields: dict[str, Any], name: str, rna: bool) -> str:
    value = "" if fields.get(name) is None else fields[name]
    if not isinstance(value, str):
        raise UnusableRow(f"'{name}' is not text")
    if rna and value.strip().lower() in ("na", "nan"):  # these would pass for bases
        raise UnusableRow(f"'{name}' is {value.strip()}, which stands for a missing value; leave such cells empty")
    return value


def coding_region(fields: dict[str, Any], bases: str) -> tuple[int, int] | None:
    """As a slice of `bases`. Rows give it as GenBank does: counted from 1, with the stop codon's last base."""
    given = [fields.get("cds_start"), fields.get("cds_end")]
    if any(value not in (None, "") for value in given):
        if not all(re.fullmatch(r"\s*\d{1,9}(\.0*)?\s*", str(value)) for value in given):
            raise UnusableRow(f"cds_start and cds_end must be whole numbers, not {given[0]!r} and {given[1]!r}")
        start, end = (int(float(str(value))) for value in given)
        if start == 0 or (start > 1 and bases[start : start + 3] == "AUG"):  # from 1, a region may lack its start
            raise UnusableRow(f"its coding region starts at {start}, one before the start codon; count from 1, not 0")
    elif found := CDS_IN_HEADER.search(f"{fields.get('id', '')} {fields.get('description', '')}"):
        start, end = int(found[1]), int(found[2])
    elif fields.get("cds"):
        before, inside = (plain_rna(_cell(fields, name, rna=True)) for name in REGIONS[:2])
        if not bases.startswith(before + inside) and bases.count(inside) != 1:
            raise UnusableRow("its 'cds' does not occur exactly once in its sequence; give cds_start and cds_end")
        first = len(before) if bases.startswith(before + inside) else bases.index(inside)
        return first, first + len(inside)
    else:
        return None
    if not 3 <= start + 2 <= end <= len(bases):
        raise UnusableRow(f"its coding region {start}-{end} does not lie within its {len(bases)} bases")
    return start - 1, end
