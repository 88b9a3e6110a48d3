"""Unlabelled inputs as people have them: rows in any format, the lines of a text file, or media files."""

import glob
import hashlib
import json
import logging
import os
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from stillhouse.data.columns import renamed
from stillhouse.data.media import Media, reference
from stillhouse.data.readers import reader_for
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import NOT_DATA, files_under, in_natural_order, split_of_path
from stillhouse.errors import InputError
from stillhouse.tasks.inputs import by_line
from stillhouse.tasks.labeller import Question, QuestionReader, with_media

log = logging.getLogger(__name__)


class Inputs:
    """Each question with its key, a digest of what is asked. Media count by content, so they may move."""

    def __init__(self, spec: str, reader: QuestionReader, flag: str = "DATA") -> None:
        self.reader, self.columns = reader, reader.recipe.data.columns
        self.files = _media_files(spec, reader)
        self.source = None if self.files else reader.open(spec, flag)
        self.added: list[Record] = []  # rows that the teacher wrote, which have our own names for their fields
        self._file_digest = cache(lambda path: reference(path, "")["digest"])

    def __iter__(self) -> Iterator[tuple[str, Question] | Problem]:
        for record in self.records():
            if isinstance(record, Problem):
                yield record
                continue
            try:
                if absent := [name for name in self.columns.values() if name.strip().lower() not in record.fields]:
                    raise UnusableRow(
                        f"it has no field '{absent[0]}' for data.columns, only {', '.join(record.fields)}"
                    )
                questions = self.reader.questions(renamed(record, self.columns))
                yield from [(self.key(question), question) for question in questions]
            except UnusableRow as reason:
                yield Problem(record.file, record.line, str(reason))
        yield from ((self.key(one), one) for record in self.added for one in self.reader.questions(record))

    def key(self, question: Question) -> str:
        asked = json.dumps(with_media(question.asked, self._digest), sort_keys=True, default=str)
        return hashlib.blake2b(asked.encode(), digest_size=16).hexdigest()

    def _digest(self, media: Media) -> str:
        return self._file_digest(media) if isinstance(media, Path) else hashlib.sha256(media).hexdigest()[:32]

    def records(self) -> Iterator[Record | Problem]:
        yield from (Record(str(path), 1, self.reader.fields_of(str(path))) for path in self.files)
        yield from by_line(self.source, self.reader.fields_of) if self.source else ()


def check_problems(key: str, problems: Sequence[Problem], rows: int, max_unusable: float) -> str:
    """Refuses data without rows, or with too many unusable ones. Otherwise returns a sentence on those, if any."""
    if not rows:
        raise InputError(f"{key} has no rows. Check the file.")
    if not problems:
        return ""
    count, first = len(problems), problems[0]
    found = f"{key}: {count:,} of {rows:,} rows are unusable, such as {first.file}, line {first.line}: {first.reason}."
    if count == rows or count > max_unusable * rows:
        allow = ", or raise data.max_unusable" if count < rows else ""
        raise InputError(f"{found}\nFix them, or name their fields with data.columns{allow}.")
    return found


def _media_files(spec: str, reader: QuestionReader) -> list[Path]:
    """Empty if the spec names rows instead."""
    if not reader.suffixes or not spec.strip():
        return []
    path = Path(os.path.expanduser(spec)).absolute()  # noqa: PTH111  (pathlib's raises for an unknown ~user)
    if not os.path.isdir(path):  # noqa: PTH112
        found = [path] if os.path.lexists(path) else list(map(Path, glob.iglob(str(path), recursive=True)))  # noqa: PTH207
    else:
        try:
            if reader.is_corpus(path):
                return []
            found = list(files_under(path))
        except OSError as error:
            raise InputError(f"DATA: cannot open {error.filename}: {error.strerror}. Check its permissions.") from None
        if not any(reader_for(file) or file.suffix.lower() in reader.suffixes for file in found):
            raise InputError(f"DATA: {path} holds no manifest, and no file that ends in {', '.join(reader.suffixes)}.")
        if len(splits := {split_of_path(file.parent, path) for file in found} - {None}) > 1:
            names = " and ".join(sorted(map(str, splits)))
            log.warning(f"DATA: {path} has the splits {names}, which go into one file. To keep them apart, name one.")
    found = [file for file in found if not NOT_DATA.fullmatch(file.name) and not file.is_dir()]
    files = in_natural_order(file for file in found if file.suffix.lower() in reader.suffixes)
    if files and (others := sorted({*found} - {*files}, key=lambda file: (not reader_for(file), file))):
        log.info(f"DATA: {len(files):,} files are inputs. Files of other kinds are not read, such as {others[0]}.")
    return files
