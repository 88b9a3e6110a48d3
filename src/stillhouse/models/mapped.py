"""What a model needs to be loaded in its files' own dtype, and still be the model that fp32 would have given."""

from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.utils.hub import get_checkpoint_shard_files

from stillhouse.models.files import optional_file, weight_files
from stillhouse.models.hub import revision_of

HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}


def stored_dtype(name: str) -> torch.dtype:
    """The narrowest that rounds no weight. `config.json` is not asked, as it can be wrong."""
    kinds = set()
    if not Path(name).is_dir():  # a hub model's weights may not be here yet
        index = optional_file(name, "model.safetensors.index.json")
        if index:
            get_checkpoint_shard_files(name, str(index), revision=revision_of(name))
        else:
            optional_file(name, "model.safetensors")
    for path in weight_files(name):
        with safe_open(path, "pt") as file:
            kinds |= {file.get_slice(key).get_dtype() for key in file.keys()}  # noqa: SIM118
    floating = {kind for kind in kinds if kind.startswith(("F", "BF"))}
    return HALVES.get(floating.pop(), torch.float32) if len(floating) == 1 else torch.float32


def widen_buffers(model: Any) -> None:
    """Buffers that are not in the files, such as Gemma's embedding scale, were rounded when made: they are remade."""
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.dtype in HALVES.values():
                buffer.data = buffer.data.float()
                if name in module._non_persistent_buffers_set:
                    module._is_hf_initialized = buffer._is_hf_initialized = False
    model.initialize_weights()  # it leaves alone what was loaded
