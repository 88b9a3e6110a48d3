"""Digests of weights, over every byte: a cache must notice the smallest change."""

import hashlib
import json
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch import nn

from stillhouse.caching.store import digest
from stillhouse.models.files import weight_files
from stillhouse.models.loading import ModelSource, explained
from stillhouse.models.mapped import stored_dtype


def files_digest(source: ModelSource, home: Path) -> str | None:
    """Of a model's files, without loading it. Each file is read once, and again when its size or times change.

    None if its weights are not beside its configuration.
    """
    with explained(f"{source.key}.name", source.base):
        stored_dtype(source.base)  # downloads the weights
        files = []
        for name, marker in ((source.base, "config.json"), (source.adapter, "adapter_config.json")):
            if name:
                if not (weights := weight_files(name, marker)):
                    return None
                folder = weights[0].parent
                files += [folder / marker, *weights]
                files += sorted(folder.glob("*.py")) if source.trust_remote_code else []
        return digest([_file_digest(path, home / "digests") for path in files])


def _file_digest(path: Path, memory: Path) -> str:
    status = path.stat()
    note = memory / digest([path.resolve(), status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    with suppress(OSError, ValueError):
        return json.loads(note.read_bytes())
    with path.open("rb") as file:
        found = hashlib.file_digest(file, "sha256").hexdigest()
    if status.st_size > 2**26:  # a smaller one is read in no time
        with suppress(OSError):
            memory.mkdir(parents=True, exist_ok=True)
            note.write_text(json.dumps(found))
    return found


def module_digest(module: Any, dtype: torch.dtype) -> str:
    """Of a loaded module's weights, as they will be in `dtype`. Equal parts of two models have the same."""
    total = hashlib.sha256()
    for name, tensor in module.state_dict().items():
        tensor = tensor.to("cpu", dtype) if tensor.is_floating_point() else tensor.cpu()
        total.update(f"{name}{tuple(tensor.shape)}".encode())
        total.update(tensor.contiguous().flatten().view(torch.uint8).numpy().data)
    scales = [part.scaling for part in module.modules() if isinstance(getattr(part, "lora_A", None), nn.Module)]
    return digest([total.hexdigest(), scales])
