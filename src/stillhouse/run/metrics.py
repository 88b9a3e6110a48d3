"""`metrics.jsonl`, written as the run goes, and the memory use in it."""

import json
import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil
import torch

from stillhouse.run.files import flush, writing

CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


class MetricsFile:
    def __init__(self, path: Path, rows: int) -> None:
        """Keeps the first `rows`: those written up to the checkpoint that the run resumes from."""
        self.path, self.rows = path, 0
        with writing(path), path.open("a+b") as file:
            file.seek(0)
            end = 0
            while self.rows < rows and (line := file.readline()).endswith(b"\n"):
                self.rows, end = self.rows + 1, end + len(line)
            file.truncate(end)

    def write(self, row: dict[str, Any]) -> None:
        with writing(self.path), self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(row)) + "\n")
        self.rows += 1

    def flush(self) -> None:
        with writing(self.path):
            flush(self.path)


def finite(value: Any) -> Any:
    """JSON has no NaN: such a value becomes null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    return None if isinstance(value, float) and not math.isfinite(value) else value


def unit_of(name: str, metrics: dict[str, Any]) -> str:
    """What a display puts after a validation metric's value. `accuracy` is per token or per row, by the task."""
    return f" (per {metrics['accuracy_per']})" if name == "accuracy" and "accuracy_per" in metrics else ""


def free_memory() -> float:
    """The bytes that this process can still take before the system, or its container's limit, kills it."""
    free = psutil.virtual_memory().available + psutil.swap_memory().free
    with suppress(OSError, ValueError):  # no container, or no limit
        free = min(free, int(CONTAINER_LIMIT.read_bytes()) - psutil.Process().memory_info().rss)
    return free


def memory(device: torch.device) -> dict[str, float]:
    """This process's resident memory now and at its peak, and the device's, in GB (10^9 bytes)."""
    now = psutil.Process().memory_info()
    if sys.platform == "win32":
        peak = now.peak_wset
    else:
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    sizes = {"memory_gb": now.rss, "peak_memory_gb": max(peak, now.rss)}
    if device.type == "cuda":
        sizes["device_peak_memory_gb"] = torch.cuda.max_memory_allocated(device)
    elif device.type == "mps":
        sizes["device_memory_gb"] = torch.mps.driver_allocated_memory()
    return {name: round(size / 1e9, 3) for name, size in sizes.items()}
