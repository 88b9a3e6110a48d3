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
OTHER_RUNTIMES = ("*.h5", "*.msgpack", "*.ot", "*.onnx", "*.onnx_data", "*.tflite", "*.gguf", "*.mlmodel")


def convert(model: str | Path, output: str | Path, revision: str | None = None) -> Path:
    """The files are read by torch's restricted unpickler, which builds tensors and plain values, and runs no code.

    All others are copied, but for hidden ones and the weights for other runtimes.
    """
    name = located(str(model), "MODEL")
    with command("export"), new_folder(output) as target:
        with explained("MODEL", name):
            source = Path(name)
            if not source.is_dir():
                source = Path(snapshot_download(name, revision=revision, ignore_patterns=[*OTHER_RUNTIMES]))
        if not any(file for pattern in PICKLES for file in source.glob(pattern)):
            raise InputError(f"MODEL: {name} has no {' or '.join(PICKLES)}, so there is nothing to convert.")
        files = [file.relative_to(source) for file in sorted(source.rglob("*")) if file.is_file()]
        with replacing(target) as aside:
            for file in files:  # in subfolders too, where sentence-transformers keeps its modules
                if any(part.startswith(".") for part in file.parts) or any(map(file.match, OTHER_RUNTIMES)):
                    continue
                (folder := aside / file.parent).mkdir(parents=True, exist_ok=True)
                if any(map(file.match, PICKLES)):
                    save_file(_tensors(source / file), folder / _renamed(file.name), {"format": "pt"})
                elif file.name == INDEX:
                    index = json.loads((source / file).read_bytes())
                    index["weight_map"] = {tensor: _renamed(shard) for tensor, shard in index["weight_map"].items()}
                    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1), encoding="utf-8")
                else:
                    shutil.copyfile(source / file, aside / file)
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
