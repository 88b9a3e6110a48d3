"""From what a recipe names (a file, a folder, a glob or a hub data set) to its rows and its fingerprint."""

import difflib
import glob
import hashlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Protocol

from stillhouse.data.readers import READERS, Reader, hub, reader_for, workbook
from stillhouse.data.records import Problem, Record
from stillhouse.data.switches import MEDIA_FILE, SPLIT_WORDS
from stillhouse.decoding import PACKED_SUFFIXES, digest, warn_once
from stillhouse.errors import InputError, first_line

logger = logging.getLogger(__name__)

# Words beside a split's name that say nothing of a file's subject. The last two are LibriSpeech's.
PLAIN_WORDS = {"data", "set", "split", "part", "shard", "chunk", "of", "rows", "v", "clean", "other"}
FIRST_ROWS = 1000
ADDRESS = re.compile(r"\s*\w{2,}://")
NOT_DATA = re.compile(
    r"\..*|~\$.*|__MACOSX|dataset_infos?\.json|(readme([._-].*)?|licen[cs]e(-.*)?|copying|notice|changelog)\.(txt|md)",
    re.IGNORECASE,
)


class Source(Protocol):
    @property
    def name(self) -> str:
        """What the recipe called it."""

    def fingerprint(self) -> str:
        """A digest of the content, which moving or touching the files does not change."""

    def records(self) -> Iterator[Record | Problem]:
        """Every row, streamed, in the same order each time."""


@dataclass(frozen=True)
class WrappedSource:
    """The base of a source that changes another's `records`."""

    rows: Source

    @property
    def name(self) -> str:
        return self.rows.name

    def fingerprint(self) -> str:
        return self.rows.fingerprint()


@dataclass(frozen=True)
class FileSource:
    name: str
    files: dict[Path, Reader]

    def fingerprint(self) -> str:
        # The same bytes are other rows under another reader.
        parts = (f"{read.name}:{digest(path)}" for path, read in self.files.items())
        return hashlib.sha256(" ".join(parts).encode()).hexdigest()

    def records(self) -> Iterator[Record | Problem]:
        for path, read in self.files.items():
            yield from read(path)


def first_records(source: Source) -> Iterator[Record]:
    """The first rows of a source, then the first of its other files: enough to tell its columns at once."""
    inner = source
    while wrapped := getattr(inner, "rows", None):
        inner = wrapped
    files = list(inner.files.items()) if isinstance(inner, FileSource) else []
    others = (islice(read(path), 1) for path, read in files[1:])
    return (row for row in chain(islice(source.records(), FIRST_ROWS), *others) if isinstance(row, Record))


def open_source(spec: str, key: str, split: str = "train") -> Source:
    """Finds the data without reading it. Errors name the recipe's `key`; `split` picks among a folder's files."""
    if match := _hub_spec(spec):
        return hub.HubSource(match, key, split)
    if ADDRESS.match(spec):
        raise InputError(f"{key} is an address. Download the file and name it, or name a hub data set as owner/name.")
    if not spec.strip():
        raise InputError(f"{key} is empty. Name a file, a folder, a glob or a hub data set.")
    try:
        paths = _find(Path(spec).expanduser().absolute(), key, split)
    except (OSError, RuntimeError) as error:  # RuntimeError is pathlib's for an unknown ~user.
        raise InputError(
            f"{key}: cannot open {spec} ({first_line(error)}). Check the path and its permissions."
        ) from error
    files = {}
    for path in paths:
        if (read := reader_for(path)) is None:
            raise InputError(f"{key}: the suffix of {path} names no known format. Use one of {', '.join(READERS)}.")
        if not path.is_file():
            raise InputError(f"{key}: {path} is missing, a broken link or a pipe. Put a regular file there.")
        files[path] = read
    return FileSource(spec, files)


def is_local(spec: str) -> bool:
    """True unless the spec names a hub data set or an address."""
    return _hub_spec(spec) is None and not ADDRESS.match(spec)


def _hub_spec(spec: str) -> re.Match[str] | None:
    """`owner/name` is also how a relative path looks, so anything that points to one keeps it off the hub."""
    match = hub.SPEC.fullmatch(spec)
    if not match or os.path.lexists(spec) or reader_for(path := Path(match["repository"])):
        return None
    if match["config"] or match["split"]:
        return match
    return None if os.path.lexists(path.parent) or _nearest(path.absolute()) else match


def _find(path: Path, key: str, split: str) -> list[Path]:
    if (path / "dataset_dict.json").is_file():
        folders = [folder for folder in in_natural_order(path.iterdir()) if (folder / "state.json").is_file()]
        return [file for folder in pick_split(folders, path, key, split) for file in _saved_shards(folder)]
    if (path / "state.json").is_file() and (path / "dataset_info.json").is_file():
        return _saved_shards(path)
    if path.is_dir():
        return _folder_files(path, key, split)
    if os.path.lexists(path):
        return [path]
    if files := _glob_files(path, key, split):
        return files
    if re.search(r"[*?]", str(path)):
        raise InputError(f"{key}: no data file matches {path}. Check the folder and the suffix.")
    nearest = _nearest(path)
    remedy = f"Did you mean {nearest}?" if nearest else "Check the path."
    raise InputError(f"{key}: no such file or folder: {path}. {remedy}")


def _saved_shards(folder: Path) -> list[Path]:
    """The shards that `save_to_disk` lists. Other Arrow files beside them are caches of `map`, not data."""
    state = folder / "state.json"
    try:
        return [folder / shard["filename"] for shard in json.loads(state.read_bytes())["_data_files"]]
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{state}: this does not list the data set's files. Run save_to_disk again.") from error


def _folder_files(folder: Path, key: str, split: str) -> list[Path]:
    files = _data_files(in_natural_order(files_under(folder)), folder, key)
    if not files:
        raise InputError(f"{key}: {folder} holds no data file. The known suffixes are {', '.join(READERS)}.")
    files = pick_split(files, folder, key, split)
    if len(examples := {reader_for(file): file for file in files}) > 1:
        raise InputError(
            f"{key}: {folder} mixes formats ({_listed(examples.values(), folder)}), which may be copies or notes. "
            "Name one file, or a glob."
        )
    return files


def files_under(folder: Path, seen: set[Path] | None = None) -> Iterator[Path]:
    seen = set() if seen is None else seen
    seen.add(folder.resolve())  # Links are followed, and may form a loop.
    for path in sorted(folder.iterdir()):
        if NOT_DATA.fullmatch(path.name):
            continue
        if not path.is_dir():
            yield path
        elif path.resolve() not in seen:
            yield from files_under(path, seen)


def _glob_files(pattern: Path, key: str, split: str) -> list[Path]:
    # The part that exists is literal, even with brackets in it.
    root = next(parent for parent in pattern.parents if parent.is_dir())
    names = glob.iglob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    matches = (root / name for name in names if not NOT_DATA.fullmatch(Path(name).name))
    files = _data_files(in_natural_order({path for path in matches if not path.is_dir()}), root, key)
    splits = {split_of_path(file, root): file for file in files}
    if len(splits) > 1 and None not in splits:
        return pick_split(files, root, key, split)
    if len(splits) > 1:
        logger.warning("%s: all matches are read, though some name a split: %s.", key, _listed(splits.values(), root))
    return files


def _data_files(paths: list[Path], root: Path, key: str) -> list[Path]:
    """Those that a reader knows. Any other is named, and refused if it seems to be a part of the data."""
    known = {path for path in paths if reader_for(path)}
    copies = {path for path in known if path.suffix.lower() in PACKED_SUFFIXES and path.with_suffix("") in known}
    workbooks = {path for path in known if path.suffix.lower() in workbook.SUFFIXES}
    read = known - copies - (workbooks if known - workbooks else set())
    unread = [path for path in paths if path not in read and not MEDIA_FILE.fullmatch(path.name)]
    stems = {path.parent / path.name.partition(".")[0] for path in read}
    patterns = {re.sub(r"\d+", "0", stem.name) for stem in stems}
    for path in unread:
        stem = path.name.partition(".")[0]
        is_shard = re.sub(r"\d+", "0", stem) in patterns or not READERS.keys().isdisjoint(path.suffixes[:-1])
        if read and is_shard and path.parent / stem not in stems:  # `a.jsonl.md5` only describes `a.jsonl`
            raise InputError(
                f"{key}: {path} seems to be a part of the data, but would be left out for its format. "
                "Unpack or convert it, or name the other files with a glob."
            )
    if read and unread:
        warn_once(f"{key}: {len(unread):,} files of {root} are not read, such as {_listed(unread[:3], root)}.")
    return [path for path in paths if path in read]


def pick_split(paths: list[Path], root: Path, key: str, split: str) -> list[Path]:
    """All paths if none names a split, else those of this split. Never a mixture."""
    splits = {path: split_of_path(path, root) for path in paths}
    examples = {name: path for path, name in splits.items()}
    if set(examples) == {None}:
        return paths
    if None in examples or split not in examples:
        cause = "files with and without a split in their names" if None in examples else f"no {split} split"
        raise InputError(
            f"{key}: {root} has {cause} ({_listed(examples.values(), root)}). Name the one you mean, or a glob."
        )
    subjects: dict[str | None, set[str]] = {name: set() for name in examples}
    for path in paths:
        subjects[splits[path]] |= _split_name(path, root)[1]
    for path in paths:
        # `qa_test` is a split beside `qa_train`. Beside `strength-training`, `blood-test` is a subject.
        subject = _split_name(path, root)[1]
        is_shared = any(subject & words for name, words in subjects.items() if name != splits[path])
        if splits[path] != split and subject and not is_shared:
            raise InputError(
                f"{key}: {path.relative_to(root)} would be left out of {root}, as its name may mean the {splits[path]} "
                "split. If it does, name the other files. If not, rename it, or name each part in a list."
            )
    return [path for path in paths if splits[path] == split]


def split_of_path(path: Path, root: Path) -> str | None:
    return _split_name(path, root)[0]


def _split_name(path: Path, root: Path) -> tuple[str | None, set[str]]:
    """The split that the outermost name below `root` speaks of, and that name's other words.

    A name such as `train_val` says nothing.
    """
    for part in path.relative_to(root).parts:
        part = re.sub(r"\b[0-9a-f]{8,}\b", "", part)  # the hub's shards end in a hash
        words = {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", part)}
        words = {word.removesuffix("set") or word for word in words}
        if named := [split for split, spellings in SPLIT_WORDS.items() if words & spellings]:
            suffixes = {suffix[1:] for suffix in (*READERS, *PACKED_SUFFIXES)} | {"bz"}
            subject = words - SPLIT_WORDS[named[0]] - PLAIN_WORDS - suffixes
            return (named[0], subject) if len(named) == 1 else (None, set())
    return None, set()


def _nearest(path: Path) -> Path | None:
    """The existing path that this one may be a mistyping of."""
    if os.path.lexists(path):
        return path
    parent = _nearest(path.parent)
    if parent is None or not os.access(parent, os.R_OK) or not parent.is_dir():
        return None
    names = {child.name.lower(): child for child in parent.iterdir()}
    close = difflib.get_close_matches(path.name.lower(), names, n=1, cutoff=0.55)
    return names[close[0]] if close else None


def in_natural_order(paths: Iterable[Path]) -> list[Path]:
    """By name, with part-2 before part-10."""
    return sorted(paths, key=lambda path: (re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path)), path))


def _listed(paths: Iterable[Path], root: Path) -> str:
    return ", ".join(str(path.relative_to(root)) for path in paths)
