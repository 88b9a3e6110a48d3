"""`convert`: a model or adapter whose weights are in `.bin` files, as a folder with safetensors."""

import json
import pickle
import shutil
import zipfile
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import save_file

from stillhouse.commands.surroundings import command
from stillhouse.errors import InputError
from stillhouse.models.loading import explained, located
from stillhouse.run.files import new_folder, replacing

PICKLES = ("pytorch_model*.bin", "adapter_model.bin")
INDEX = "pytorch_model.bin.index.json"
DESCRIPTIONS = ("*.json", "*.txt", "*.model", "*.jinja", "*.md", "*.tiktoken", "*.py", "LICENSE*")


def convert(model: str | Path, output: str | Path, revision: str | None = None) -> Path:
    """The files are read by torch's restricted unpickler, which builds tensors and plain values, and runs no code."""
    name = located(str(model), "MODEL")
    with command("export"), new_folder(output) as target:
        with explained("MODEL", name):
            wanted = [*PICKLES, *DESCRIPTIONS]
            source = Path(
                name if Path(name).is_dir() else snapshot_download(name, revision=revision, allow_patterns=wanted)
            )
        if not (pickles := sorted(file for pattern in PICKLES for file in source.glob(pattern))):
            raise InputError(f"MODEL: {name} has no {' or '.join(PICKLES)}, so there is nothing to convert.")
        described = [file for pattern in DESCRIPTIONS for file in source.rglob(pattern) if file.name != INDEX]
        with replacing(target) as aside:
            for file in described:  # in subfolders too, where sentence-transformers keeps its pooling
                (copy := aside / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
            aside.mkdir(exist_ok=True)
            for file in pickles:
                save_file(_tensors(file), aside / _renamed(file.name), {"format": "pt"})
            if (source / INDEX).exists():
                index = json.loads((source / INDEX).read_bytes())
                index["weight_map"] = {tensor: _renamed(file) for tensor, file in index["weight_map"].items()}
                (aside / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
    return target


def _tensors(file: Path) -> dict[str, torch.Tensor]:
    """Copies, since safetensors stores no two names for one tensor."""
    try:
        content = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError):
        content = None
    if not isinstance(content, dict) or not all(isinstance(value, torch.Tensor) for value in content.values()):
        raise InputError(
            f"MODEL: {file} is damaged, or holds more than tensors, so it is not loaded. Ask its maker for safetensors."
        )
    return {name: tensor.detach().clone(memory_format=torch.contiguous_format) for name, tensor in content.items()}


def _renamed(file: str) -> str:
    return file.removeprefix("pytorch_").removesuffix(".bin") + ".safetensors"
