"""Each rank's peak memory under each engine, and how far its curve is from one process's.

python benchmarks/memory_by_engine.py DATA [--engines fsdp zero3] [key=value ...]
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

RECIPE = [
    "model.name=HuggingFaceTB/SmolLM2-135M-Instruct",
    *("data.max_length=160", "data.max_unusable=1", "data.validation_share=0", "engine.precision=fp32"),
    *("train.batch_size=4", "train.micro_batch_size=1", "train.max_steps=5", "train.save_every=4", "train.keep=1"),
]
ENGINES = {
    "one": [],
    "ddp": ["engine.ranks=2"],
    "fsdp": ["engine.ranks=2", "engine.name=fsdp"],
    **{f"zero{stage}": ["engine.ranks=2", f"engine.zero_stage={stage}"] for stage in (2, 3)},
}


def train(words: list[str]) -> list[dict]:
    with TemporaryDirectory() as output:
        subprocess.run([sys.executable, "-m", "stillhouse", "train", *RECIPE, *words, f"output={output}"], check=True)
        return [json.loads(line) for line in (Path(output) / "metrics.jsonl").read_text().splitlines()]


def peaks(row: dict) -> str:
    key = "device_peak_memory_gb" if "device_peak_memory_gb" in row else "peak_memory_gb"
    return ", ".join(f"{peak:.2f}" for peak in row.get(f"{key}_by_rank", [row[key]]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options, overrides = parser.parse_known_args()
    print("| Engine | Peak GB by rank | After a checkpoint | Last loss | Loss gap | Gradient norm gap |")
    print("|---|---|---|---|---|---|")
    first: list[dict] = []
    for name in options.engines:
        rows = train([f"data.train={options.data}", *ENGINES[name], *overrides])
        first = first or rows
        pairs = list(zip(rows, first, strict=True))
        gaps = [f"{max(abs(a[key] / b[key] - 1) for a, b in pairs):.0e}" for key in ("loss", "grad_norm")]
        print(
            "|", " | ".join([name, peaks(rows[-2]), peaks(rows[-1]), f"{rows[-1]['loss']:.6f}", *gaps]), "|", flush=True
        )


if __name__ == "__main__":
    main()
