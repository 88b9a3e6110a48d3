"""How token states become one vector, and the files in which sentence-transformers keeps that beside a model."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from stillhouse.errors import InputError
from stillhouse.models.files import optional_file

# Our name for each way of pooling, sentence-transformers' name, and the switch of its versions before 5.4.
POOLINGS = {
    "mean": ("mean", "pooling_mode_mean_tokens"),
    "first": ("cls", "pooling_mode_cls_token"),
    "last": ("lasttoken", "pooling_mode_lasttoken"),
}
MODULES = ("Transformer", "Pooling", "Normalize")


@dataclass
class Embedding:
    pooling: str = "mean"
    max_length: int | None = None
    lower_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # what goes before a text, by its role
    default_prompt: str | None = None
    unsupported: str | None = None  # what else the model does to its vectors

    def prompt(self, role: str | None) -> str:
        """`role` is "query", "passage" or None."""
        names = {"query": ["query"], "passage": ["document", "passage", "corpus"]}.get(role or "", [])
        return next((self.prompts[name] for name in (*names, self.default_prompt) if name in self.prompts), "")


def read_embedding(name: str) -> Embedding | None:
    """None unless this folder or hub id is a model of sentence-transformers."""

    def read(file: str) -> Any:
        try:
            return json.loads(path.read_bytes()) if (path := optional_file(name, file)) else {}
        except ValueError as error:
            raise InputError(f"{name}: {file} is damaged ({error}). Restore it.") from None

    paths = {module["type"].rpartition(".")[2]: module["path"] for module in read("modules.json")}
    if "Pooling" not in paths:
        return None
    pooling, shared = read(f"{paths['Pooling']}/config.json"), read("config_sentence_transformers.json")
    switches = [key for key, value in pooling.items() if key.startswith("pooling_mode_") and value]
    known = [ours for ours, (mode, key) in POOLINGS.items() if pooling.get("pooling_mode") == mode or switches == [key]]
    others = [f"a {kind} module" for kind in paths if kind not in MODULES]
    others += [] if known and pooling.get("include_prompt", True) else ["another kind of pooling"]
    own = read("sentence_bert_config.json")
    return Embedding(
        known[0] if known else "mean",
        own.get("max_seq_length"),
        bool(own.get("do_lower_case")),
        shared.get("prompts") or {},
        shared.get("default_prompt_name"),
        others[0] if others else None,
    )


def write_embedding(embedding: Embedding, width: int, folder: Path) -> None:
    """In the older layout, which every version reads."""
    paths = ("", "1_Pooling", "2_Normalize")
    modules = [
        {"idx": number, "name": str(number), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for number, (kind, path) in enumerate(zip(MODULES, paths, strict=True))
    ]
    switches = {key: ours == embedding.pooling for ours, (_, key) in POOLINGS.items()}
    files = {
        "modules.json": modules,
        "1_Pooling/config.json": {"word_embedding_dimension": width} | switches,
        "sentence_bert_config.json": {"max_seq_length": embedding.max_length, "do_lower_case": embedding.lower_case},
        "config_sentence_transformers.json": {
            "prompts": embedding.prompts,
            "default_prompt_name": embedding.default_prompt,
            "similarity_fn_name": "cosine",
        },
    }
    for file, content in files.items():
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_text(json.dumps(content, indent=1), encoding="utf-8")


def pool(states: Tensor, mask: Tensor, pooling: str) -> Tensor:
    """[texts, length, width] to [texts, width], in fp32 and of length 1."""
    mask, states = mask.float(), states.float()
    if pooling == "mean":
        vectors = (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
    else:
        places = mask.argmax(1) if pooling == "first" else last_places(mask)
        vectors = states.gather(1, places[:, None, None].expand(-1, 1, states.shape[-1]))[:, 0]
    return torch.nn.functional.normalize(vectors, dim=-1)


def last_places(real: Tensor) -> Tensor:
    """[texts] the place of each row's last true value."""
    return (torch.arange(real.shape[1], device=real.device) * real).argmax(1)
