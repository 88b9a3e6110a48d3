"""The one checkpoint format of all engines.

`step-N/` holds `state.json` (the format's version, the loop's state, each file's checksum) and safetensors files
with whole tensors by parameter name. Nothing is pickled. Version 1 held AdamW's state and the divergence's; version 2
holds any optimizer's and every loss term's.

Tensors are named `weight/NAME` and, for AdamW, `exp_avg/NAME` and `exp_avg_sq/NAME`. Checksums are CRC-32.
A checkpoint with a file named `keep` is never rotated out.
"""

import json
import logging
import re
import zlib
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from stillhouse.data.store import file_checksum
from stillhouse.errors import InputError
from stillhouse.run.files import flush, remove, replacing, writing

log = logging.getLogger(__name__)

VERSION = 2
FILE_BYTES = 2**28  # so that saving a sharded model holds only this much at a time
KEEP = "keep"
DAMAGE = (OSError, ValueError, KeyError, TypeError)


@dataclass
class Checkpoint:
    folder: Path
    state: dict[str, Any]
    places: dict[str, str]  # the file of each tensor
    checksums: dict[str, int]

    @property
    def step(self) -> int:
        return self.state["loop"]["step"]

    @property
    def digest(self) -> str:
        return f"{zlib.crc32(json.dumps(self.checksums, sort_keys=True).encode()):08x}"

    def weight_shapes(self) -> dict[str, list[int]]:
        shapes: dict[str, list[int]] = {}
        for file in self.checksums:
            with safe_open(self.folder / file, "pt") as tensors:
                names = (name for name, place in self.places.items() if place == file and name.startswith("weight/"))
                shapes |= {name.removeprefix("weight/"): tensors.get_slice(name).get_shape() for name in names}
        return shapes

    def read(self, name: str) -> Tensor:
        if name not in self.places:
            raise InputError(f"{self.folder} has no tensor {name}: the model has changed. Choose another output.")
        with safe_open(self.folder / self.places[name], "pt") as file:
            return file.get_tensor(name)


@dataclass
class Written:
    """One rank's files."""

    places: dict[str, str] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)


def steps_in(folder: Path) -> list[Path]:
    """Oldest first."""
    found = [path for path in folder.glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(found, key=lambda path: int(path.name[5:]))


def run_holding(path: Path) -> Path | None:
    """The run, if this is the path of one of its checkpoints."""
    is_step = re.fullmatch(r"step-\d+", path.name) and path.parent.name == "checkpoints"
    return path.parents[1] if is_step and (path.parents[1] / "recipe.yaml").is_file() else None


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], rank: int = 0, ranks: int = 1) -> Written:
    """Every rank is given all the tensors, and the files are dealt out in turn.

    Each holds its file back until all have one, so that they write at the same time.
    """
    written, pending = Written(), dict[str, Tensor]()
    number = size = 0

    def write() -> None:
        if pending:
            name = written.places[next(iter(pending))]
            save_file(pending, folder / name)
            flush(folder / name)
            written.checksums[name] = file_checksum(folder / name)
            pending.clear()

    for name, tensor in tensors:
        if size >= FILE_BYTES:
            number, size = number + 1, 0
            if number % ranks == 0:
                write()
        size += tensor.nbytes
        if number % ranks == rank:
            pending[name], written.places[name] = tensor.cpu().contiguous(), f"tensors-{number:05}.safetensors"
    write()
    return written


def finish_checkpoint(
    draft: Path, target: Path, parts: list[Written], state: dict[str, Any], keep: int, for_good: bool = False
) -> None:
    """Makes the folder of tensors a checkpoint, and removes all but the newest `keep` of those not kept for good."""
    header = {"version": VERSION, "state": state}
    header["checksums"] = {name: checksum for part in parts for name, checksum in part.checksums.items()}
    header["tensors"] = {name: file for part in parts for name, file in part.places.items()}
    with replacing(target) as aside:
        draft.rename(aside)
        (aside / "state.json").write_text(json.dumps(header, indent=1), encoding="utf-8")
        if for_good or (target / KEEP).exists():
            (aside / KEEP).touch()
    with writing(target.parent):
        for old in steps_in(target.parent)[:-keep]:
            if not (old / KEEP).exists():
                remove(old.rename(old.with_name(f".{old.name}.partial")))


def read_checkpoint(path: Path, key: str) -> Checkpoint:
    """One that the user has named."""
    if not (path / "state.json").exists():
        found = ", ".join(one.name for one in steps_in(path.parent)) or "none"
        raise InputError(f"{key}: {path} is no checkpoint. Those in {path.parent} are: {found}.")
    try:
        return _verified(path)
    except DAMAGE as error:
        raise InputError(f"{key}: the checkpoint {path} is damaged ({error}). Name another.") from None


def newest_checkpoint(folder: Path, rename: bool = True) -> Checkpoint | None:
    """The newest that is whole. Damaged ones are renamed, so that they push no good one out of the rotation."""
    damaged: list[Path] = []
    for path in reversed(steps_in(folder)):
        try:
            checkpoint = _verified(path)
        except DAMAGE as error:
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


def unverified(path: Path) -> Checkpoint:
    """Without reading its tensors."""
    header = json.loads((path / "state.json").read_bytes())
    if header["version"] > VERSION:
        raise InputError(f"{path} was written by a later stillhouse. Upgrade to use it.")
    return Checkpoint(path, header["state"], header["tensors"], header["checksums"])


def _verified(path: Path) -> Checkpoint:
    checkpoint = unverified(path)
    for name, checksum in checkpoint.checksums.items():
        if file_checksum(path / name) != checksum:
            raise ValueError(f"{name} does not match its checksum")
    return checkpoint
