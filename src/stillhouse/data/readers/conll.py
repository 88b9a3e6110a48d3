"""CoNLL: a token on each line with its tag in the last column, and a blank line after each sentence."""

import re
from collections.abc import Iterator
from pathlib import Path

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, reader
from stillhouse.decoding import damage, open_text

SUFFIXES = (".conll", ".conllu", ".iob", ".iob2", ".bio")
CONLLU_COLUMNS = 10  # the second is the token, and the fourth its part of speech
# A token may begin with `#`, as a hashtag does, or be that sign. A comment has a space after it, and more than a tag.
COMMENT = re.compile(r"# [^\t]*[=:][^\t]*|# [^\t]*[a-z][^\t]*")


@reader("conll")
def read(path: Path) -> Iterator[Record | Problem]:
    sentence: list[tuple[int, list[str]]] = []
    with open_text(path) as file:
        for number, line in rows.lines(path, file, "Put each token on a line of its own."):
            text = line.lstrip("\ufeff").strip(" \t\r\n\x1a")
            if not text or text.startswith("-DOCSTART-"):
                if sentence:
                    yield _record(path, sentence)
                sentence = []
            elif sentence or not _is_comment(text):
                sentence.append(
                    (number, [cell.strip(" ") for cell in re.split(r"\t+" if "\t" in text else " +", text)])
                )
    if sentence:
        yield _record(path, sentence)


def _is_comment(text: str) -> bool:
    return bool(COMMENT.fullmatch(text)) and not re.fullmatch(r"[BIESLU]-\S+", text.split()[-1])


def _record(path: Path, sentence: list[tuple[int, list[str]]]) -> Record | Problem:
    start, width = sentence[0][0], len(sentence[0][1])
    for number, cells in sentence:
        if reason := damage("".join(cells)):
            return Problem(str(path), number, reason)
        if len(cells) != width:
            reason = f"this line has {len(cells)} columns, and the sentence's first has {width}"
            return Problem(str(path), number, reason)
    lines = [cells for _, cells in sentence]
    if width == CONLLU_COLUMNS and lines[0][0][0].isdigit():
        lines = [[cells[1], cells[3]] for cells in lines if cells[0].isdigit()]  # 3-4 and 5.1 are no words
    elif width > 2 and all(cells[0] == str(place) for place, cells in enumerate(lines, 1)):
        lines = [cells[1:] for cells in lines]  # the tokens are numbered
    fields = {"tokens": [cells[0] for cells in lines]}
    return Record(str(path), start, fields | ({"tags": [cells[-1] for cells in lines]} if width > 1 else {}))
