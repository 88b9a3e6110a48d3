"""The one checkpoint format of all engines.

`step-N/` holds `state.json` (the format's version, the loop's state, each file's checksum) and safetensors files
with whole tensors by parameter name. Nothing is pickled. Version 1 held AdamW's state and the divergence's; version 2
holds any optimizer's and every loss term's.

Tensors are named `weight/NAME` and, for AdamW, `exp_avg/NAME` and `exp_avg_sq/NAME`. Checksums are CRC-32.
"""

import json
import logging
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.run.files import remove, replacing, writing

log = logging.getLogger(__name__)

VERSION = 2
FILE_BYTES = 2**28  # so that saving a sharded model holds only this much at a time


@dataclass
class Checkpoint:
    folder: Path
    state: dict[str, Any]
    places: dict[str, str]  # the file of each tensor

    def read(self, name: str) -> Tensor:
        if name not in self.places:
            raise InputError(f"{self.folder} has no tensor {name}: the model has changed. Choose another output.")
        with safe_open(self.folder / self.places[name], "pt") as file:
            return file.get_tensor(name)


def steps_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def save_checkpoint(target: Path, tensors: Iterable[tuple[str, Tensor]], state: dict[str, Any], keep: int) -> None:
    with replacing(target) as aside:
        aside.mkdir(parents=True)
        places: dict[str, str] = {}
        checksums: dict[str, int] = {}
        pending: dict[str, Tensor] = {}

        def write() -> None:
            name = f"tensors-{len(checksums):05}.safetensors"
            save_file(pending, aside / name)
            checksums[name] = _checksum(aside / name)
            places.update(dict.fromkeys(pending, name))
            pending.clear()

        for name, tensor in tensors:
            if sum(held.nbytes for held in pending.values()) >= FILE_BYTES:
                write()
            pending[name] = tensor.cpu().contiguous()
        write()
        header = {"version": VERSION, "state": state, "checksums": checksums, "tensors": places}
        (aside / "state.json").write_text(json.dumps(header, indent=1), encoding="utf-8")
    with writing(target.parent):
        for old in steps_in(target.parent)[:-keep]:
            remove(old.rename(old.with_name(f".{old.name}.partial")))


def newest_checkpoint(folder: Path, rename: bool = True) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, so that they push no good one out of the rotation."""
    damaged: list[Path] = []
    for path in reversed(steps_in(folder)):
        try:
            header = json.loads((path / "state.json").read_bytes())
            if header["version"] > VERSION:
                raise InputError(f"{path} was written by a later stillhouse. Upgrade to resume it.")
            for name, checksum in header["checksums"].items():
                if _checksum(path / name) != checksum:
                    raise ValueError(f"{name} does not match its checksum")
            checkpoint = Checkpoint(path, header["state"], header["tensors"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            log.warning("The checkpoint %s is damaged (%s), so it is not used.", path, error)
            damaged.append(path)
            continue
        for other in damaged if rename else ():
            with writing(other):
                remove(other.with_suffix(".damaged"))
                other.rename(other.with_suffix(".damaged"))
        return checkpoint
    if damaged:
        raise InputError(f"Every checkpoint in {folder} is damaged. Restore one, or choose another output.")
    return None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            checksum = zlib.crc32(block, checksum)
    return checksum
