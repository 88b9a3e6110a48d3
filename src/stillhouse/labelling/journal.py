"""`FILE.journal`: every answer so far, unfiltered, under its question's key. It only grows, so a kill costs one batch.

Its lines hold first `version`, `settings` and `model`; then `key` and `labels`; or `wrote`, an output's digest; or
`failed`, the key of a request that got no answer.
"""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from filelock import FileLock

from stillhouse.decoding import digest
from stillhouse.errors import InputError
from stillhouse.run.files import claiming, writing
from stillhouse.tasks.labeller import Label

VERSION = 1


class Journal:
    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output.with_name(f"{output.name}.journal")
        self.places: dict[str, int] = {}  # where each key's line starts
        self.failed: set[str] = set()  # the keys that have ever gone unanswered
        self._header: dict[str, Any] = {}
        self._outputs: set[str] = set()
        self._end = 0  # of the last whole line
        self.remedy = f"Choose another --output or, to start again, delete it and {self.path.name}."

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Holds the output against other processes, and reads what is done."""
        lock = FileLock(self.output.with_name(f".{self.output.name}.lock"), timeout=0)
        try:
            with claiming("--output", self.output, "another process is labelling into"):
                self.output.parent.mkdir(parents=True, exist_ok=True)
                lock.acquire()
                self._read()
            self.check_output()
            yield
        finally:
            if lock.is_locked:
                with suppress(OSError):  # Windows cannot delete an open file, and filelock does it there
                    Path(lock.lock_file).unlink()
            lock.release()

    def check_output(self) -> None:
        if os.path.lexists(self.output) and not (self.output.is_file() and digest(self.output) in self._outputs):
            cause = "has been edited since it was labelled" if self._outputs else "exists, and has no journal"
            raise InputError(f"--output: {self.output} {cause}. Move it, or choose another file.")

    def check_same(self, **parts: dict[str, Any]) -> None:
        """Refuses other `settings`, or another `model`, than those of the answers that it has."""
        for part, now in json.loads(json.dumps(parts)).items():
            then = self._header[part] if self.places else now
            if changed := [key for key in now | then if now.get(key) != then.get(key)]:
                listed = "".join(f"\n  {key}: {then.get(key)!r}, now {now.get(key)!r}" for key in changed)
                other = "another model" if part == "model" else "other settings"
                raise InputError(f"--output: {self.output} was begun with {other}.{listed}\n{self.remedy}")

    def begin(self, settings: dict[str, Any], model: dict[str, str]) -> None:
        self.check_same(settings=settings, model=model)
        if not self.places:
            self._end, header = 0, {"version": VERSION, "settings": settings, "model": model}
            self._append(
                [header, *({"wrote": one} for one in self._outputs), *({"failed": key} for key in self.failed)]
            )

    def add(self, answers: Iterable[tuple[str, list[Label]]]) -> None:
        self._append({"key": key, "labels": list(map(asdict, labels))} for key, labels in answers)

    def note_failure(self, key: str) -> None:
        if key not in self.failed:
            self._append([{"failed": key}])

    def note_output(self, written: Path) -> None:
        if (found := digest(written)) not in self._outputs:
            self._append([{"wrote": found}])

    def labels(self, key: str) -> list[Label]:
        with self.path.open("rb") as file:
            file.seek(self.places[key])
            return [Label(**label) for label in json.loads(file.readline())["labels"]]

    def _append(self, entries: Iterable[dict[str, Any]]) -> None:
        with writing(self.path), self.path.open("ab") as file:
            file.truncate(self._end)
            for entry in entries:
                file.write(line := json.dumps(entry).encode() + b"\n")
                self._note(entry, len(line))
            file.flush()
            os.fsync(file.fileno())

    def _read(self) -> None:
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for line in file:
                if not line.endswith(b"\n"):  # a kill cut it short
                    break
                try:
                    entry = dict(json.loads(line))
                except (ValueError, TypeError):
                    entry = {}  # its row is labelled again
                if not self._end and entry.get("version") != VERSION:
                    raise InputError(f"--output: {self.path} is damaged, or from a later stillhouse. {self.remedy}")
                self._note(entry, len(line))

    def _note(self, entry: dict[str, Any], length: int) -> None:
        if "key" in entry:
            self.places[entry["key"]] = self._end
        elif "failed" in entry:
            self.failed.add(entry["failed"])
        elif "wrote" in entry:
            self._outputs.add(entry["wrote"])
        elif "version" in entry:
            self._header = entry
        self._end += length
