"""A folder's finished stages with their results, so that `distill` resumes, and the settings that they ran under."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from stillhouse.errors import InputError
from stillhouse.run.files import claiming, recover, write_text

FILE, VERSION = "distill.json", 1


class Ledger:
    def __init__(self, folder: Path, settings: dict[str, Any], remedy: str) -> None:
        """Refuses other settings once a stage has finished. It writes nothing yet."""
        self.folder, self.path = folder, folder / FILE
        self.settings = json.loads(json.dumps(settings, default=str))
        self.stages: dict[str, Any] = {}
        if not self.path.exists():
            return
        try:
            stored = json.loads(self.path.read_bytes())
            version, before, self.stages = stored["version"], stored["settings"], stored["stages"]
        except (OSError, ValueError, KeyError, TypeError):
            raise InputError(f"--output: {self.path} is damaged. Restore it, or choose another folder.") from None
        if version > VERSION:
            raise InputError(f"--output: {folder} was written by a later stillhouse. Upgrade to resume it.")
        changed = [key for key in self.settings | before if self.settings.get(key) != before.get(key)]
        if changed and self.stages:
            listed = "".join(f"\n  {key}: {before.get(key)!r}, now {self.settings.get(key)!r}" for key in changed)
            raise InputError(f"--output: {folder} was begun with other settings.{listed}\n{remedy}")

    def stage(self, name: str, work: Callable[[], Any]) -> Any:
        """The work's result, which is JSON. `work` must be able to go on from a kill."""
        if name not in self.stages:
            result = json.loads(json.dumps(work()))
            self.stages[name] = result
            self.save()
        return self.stages[name]

    def forget(self, prefix: str) -> None:
        self.stages = {name: result for name, result in self.stages.items() if not name.startswith(prefix)}

    def save(self) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        content = {"version": VERSION, "settings": self.settings, "stages": self.stages}
        write_text(self.path, json.dumps(content, indent=1))


def check_own(folder: Path) -> None:
    is_taken = folder.exists() and (
        not folder.is_dir() or any(not one.name.startswith(".") for one in folder.iterdir())
    )
    if is_taken and not (folder / FILE).exists():
        raise InputError(f"--output: {folder} holds something else. Choose a new or empty folder.")


@contextmanager
def claimed(folder: Path) -> Iterator[None]:
    """Holds the folder against other processes."""
    with claiming("--output", folder, "another process is using"):
        folder.mkdir(parents=True, exist_ok=True)
        held = FileLock(folder / ".lock", timeout=0).acquire()
    with held:
        recover(folder)
        yield
