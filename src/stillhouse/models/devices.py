"""What the device has, and copies to it that the host does not wait for."""

import platform
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

MOST_PINNED = 2**28  # bytes; torch keeps a pinned block for later copies, which a teacher's head would never have


def free_bytes(device: torch.device) -> int:
    """With what torch holds for reuse."""
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    spare = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + spare


def release_cache(device: torch.device) -> None:
    if device.type != "cpu":
        torch.get_device_module(device).empty_cache()


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """An upload of ids or positions remembers its source, for `on_host`."""
    if not tensor.is_cpu or device.type == "cpu":
        return tensor.to(device)
    is_queued = device.type == "cuda" and tensor.nbytes <= MOST_PINNED
    copy = (tensor.contiguous().pin_memory() if is_queued else tensor).to(device, non_blocking=is_queued)
    if tensor.dtype == torch.long:
        copy.host_source = tensor  # type: ignore[attr-defined]
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """The same values, where that can be had without waiting for the device. Else the tensor itself."""
    return getattr(tensor, "host_source", tensor)


def cpu_capabilities() -> Mapping[str, Any]:
    """`cpu_name`, `avx512_f`, `avx512_bf16` and `amx_bf16`. torch 2.10 has no public function for them."""
    cpu: Any = torch.cpu
    if hasattr(cpu, "get_capabilities"):
        return cpu.get_capabilities()
    described = Path("/proc/cpuinfo")
    name = re.search(r"model name\s*: (.*)", described.read_text()) if described.exists() else None
    return {
        "cpu_name": name[1] if name else platform.processor(),
        "avx512_f": cpu._is_avx512_supported(),
        "avx512_bf16": cpu._is_avx512_bf16_supported(),
        "amx_bf16": cpu._is_amx_tile_supported(),
    }
