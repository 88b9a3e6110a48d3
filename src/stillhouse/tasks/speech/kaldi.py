"""Kaldi's data folders: `text` and `wav.scp`, and `segments`, `utt2spk` and `utt2lang` where there are any."""

import hashlib
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.data.readers import rows
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.decoding import digest, open_text, refuse_damage
from stillhouse.errors import InputError

TABLES = ("text", "wav.scp", "segments", "utt2spk", "utt2lang")
# No command is ever run. These only decode a file, as FFmpeg does here.
DECODER = re.compile(
    r"(?:\S*/)?(?:flac(?:\s+-[cds]+)+|cat|sph2pipe(?:\s+(?:-f\s+(?:wav|rif)|-p|-c\s+(?P<channel>[12])))*)"
    r"\s+(?P<file>[^\s|-][^\s|]*)\s*\|"
)
Table = dict[str, tuple[int, str]]  # each line's number and text, by its first word


@dataclass(frozen=True)
class KaldiSource:
    name: str
    folders: list[Path]
    needs_text: bool  # all but `label` need the transcripts

    def fingerprint(self) -> str:
        paths = [folder / name for folder in self.folders for name in TABLES]
        parts = (f"{path.name}:{digest(path)}" for path in paths if path.exists())
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def records(self) -> Iterator[Record | Problem]:
        for folder in self.folders:
            if self.needs_text and not (folder / "text").exists():
                raise InputError(f"{folder} has a wav.scp, and no file `text` with the transcripts. Put it there.")
            yield from _utterances(folder)


def _utterances(folder: Path) -> Iterator[Record | Problem]:
    tables = {name: _table(folder / name) for name in TABLES if (folder / name).exists()}
    listing = "segments" if "segments" in tables else "wav.scp"
    leading = "text" if "text" in tables else listing
    for name, (line, text) in tables[leading].items():
        try:
            fields = {"id": name} | ({"text": text} if leading == "text" else {}) | _clip(name, tables, folder)
        except UnusableRow as reason:
            yield Problem(str(folder / leading), line, str(reason))
            continue
        for table, field in (("utt2spk", "speaker"), ("utt2lang", "language")):
            if name in tables.get(table, ()):
                fields[field] = tables[table][name][1]
        yield Record(str(folder / leading), line, fields)
    for name, (line, _) in tables[listing].items():
        if name not in tables[leading]:
            yield Problem(str(folder / listing), line, f"the utterance '{name}' has no line in `text`")


def _clip(name: str, tables: dict[str, Table], folder: Path) -> dict[str, Any]:
    if "segments" not in tables:
        return _recording(name, tables["wav.scp"], folder)
    if name not in tables["segments"]:
        raise UnusableRow(f"the utterance '{name}' has no line in `segments`")
    line, text = tables["segments"][name]
    try:
        recording, start, end, *channel = text.split()
        times = {"offset": float(start), "duration": None if float(end) == -1 else round(float(end) - float(start), 6)}
    except ValueError:
        raise UnusableRow(f"line {line} of `segments` is not an utterance, a recording, a start and an end") from None
    if times["duration"] == 0:
        raise UnusableRow(f"line {line} of `segments` ends where it starts")
    return _recording(recording, tables["wav.scp"], folder) | times | ({"channel": channel[0]} if channel else {})


def _recording(name: str, recordings: Table, folder: Path) -> dict[str, Any]:
    if name not in recordings:
        raise UnusableRow(f"the recording '{name}' has no line in wav.scp")
    (line, file), channel = recordings[name], {}
    if file.endswith("|"):
        if not (found := DECODER.fullmatch(file)):
            raise UnusableRow(f"line {line} of wav.scp is a command, which is never run; name the file that it makes")
        file, channel = found["file"], {"channel": int(found["channel"]) - 1} if found["channel"] else {}
    # Kaldi's paths start at the recipe's folder, which holds data/train.
    paths = (os.path.normpath(base / file) for base in (folder, *folder.parents[:3]))
    return {"audio": next(filter(os.path.isfile, paths), file)} | channel


def _table(path: Path) -> Table:
    table: Table = {}
    with open_text(path) as file:
        for number, line in rows.lines(path, file, "Give each utterance a line of its own."):
            if words := refuse_damage(line, path, number).strip("\ufeff\x1a").split(maxsplit=1):
                if words[0] in table:
                    raise InputError(f"{path}:{number}: '{words[0]}' is on line {table[words[0]][0]} too. Keep one.")
                table[words[0]] = number, "".join(words[1:]).strip()
    return table
