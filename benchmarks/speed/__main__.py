"""Speed and peak memory beside TRL and plain transformers and PEFT loops.

    python -m benchmarks.speed --data data    # pretrained models, and the data of docs/datasets.md
    python -m benchmarks.speed                # random weights of the same shapes, and made-up rows: needs no network

Each contender runs in its own process, on the same batches, with fused AdamW and no gradient checkpointing.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from importlib import import_module
from pathlib import Path
from typing import Any

SUITES = ("distil", "finetune", "whisper", "vision", "scale")
# stillhouse bounds oneDNN's caches for itself. The peers get that too.
KERNEL_CACHES = {"LRU_CACHE_CAPACITY": "64", "ONEDNN_PRIMITIVE_CACHE_CAPACITY": "64"}
PLAIN_PRODUCTS = {"STILLHOUSE_ONEDNN": "0"}


def contenders(suite: str, machine: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
    """Name, function and settings. Ours comes first, as the others follow its order of rows."""
    ours, half = "ours.train", {"precision": "bf16"}
    if suite == "scale":  # there and back, so that a drift in the machine's pace favours neither
        order = [(3_000, ""), (30_000, ""), (30_000, ", again"), (3_000, ", again")]
        return [(f"{n:,} rows{run}", "ours.scale", {"rows": n, "cache": f"{n}{run}"}) for n, run in order]
    if suite in ("whisper", "vision"):
        found = [("stillhouse", ours, {})]
        found += [("stillhouse, without oneDNN", ours, {"env": PLAIN_PRODUCTS, "cache": "plain"})] * machine["onednn"]
        found += [("Plain loop", f"plain.{suite}", {"peer": True})]
        halved = [("stillhouse, bf16", ours, half), ("Plain loop, bf16", f"plain.{suite}", half)]
        return found + halved * (machine["cuda"] and machine["bf16"])
    trl, liger, name = f"trl_peers.{suite}", f"plain.liger_{suite}", {"distil": "GKD", "finetune": "SFT"}[suite]
    # On a CPU, one row to a pass is TRL's fastest: it has no padding, and its logits are smallest.
    lean, how = ({}, "") if machine["cuda"] else ({"micro": 1}, ", a row to a pass")

    def us(label: str, settings: dict[str, Any]) -> list[tuple[str, str, dict[str, Any]]]:
        teachers = [", live teacher", ", cached teacher"] if suite == "distil" else [""]
        return [(f"stillhouse{teacher}{label}", ours, settings | {"cache": label}) for teacher in teachers]

    found = us("", {}) + us(", without oneDNN", {"env": PLAIN_PRODUCTS}) * machine["onednn"]
    found += [(f"TRL {name}Trainer", trl, {"peer": True})] + [(f"TRL{how}", trl, lean)] * bool(lean)
    found += [("TRL, padding-free", trl, {"padding_free": True})] * (suite == "finetune")
    if machine["bf16"]:
        found += [*us(", bf16", half), (f"TRL{how}, bf16", trl, lean | half)]
        found += [("TRL, padding-free, bf16", trl, half | {"padding_free": True})] * (suite == "finetune")
        found += [("Plain loop, Liger's loss, bf16", liger, half)] * machine["cuda"]
    return found


def in_a_process(function: str, settings: dict[str, Any]) -> dict[str, Any]:
    command = [sys.executable, "-m", __package__, "--work", function, json.dumps(settings)]
    subprocess.run(command, env=os.environ | KERNEL_CACHES | settings.get("env", {}), stdout=sys.stderr, check=True)
    return json.loads(Path(settings["folder"], "figures.json").read_text())


def work(function: str, settings: dict[str, Any]) -> None:
    import torch

    module, _, name = function.partition(".")
    run = getattr(import_module(f"{__package__}.{module}"), name)
    began = time.perf_counter()
    metrics = run(settings) | {"whole": time.perf_counter() - began}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    metrics["peak"] = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak
    Path(settings["folder"], "figures.json").write_text(json.dumps(metrics))


def show(suite: str, results: dict[str, dict[str, Any]], machine: dict[str, Any]) -> None:
    """Text leaves out the first step; speech and vision the first epoch, which the whole runs include."""
    peer = next((one for one in results.values() if one.get("peer")), next(iter(results.values())))
    media = suite in ("whisper", "vision")
    start = len(peer["seconds"]) // 3 if media else 1
    columns = ["Seconds a step", "Speed", "Of peak", "Memory, GB", "Ratio", "First loss", "Last loss"]
    columns += ["Three epochs, s", "With loading, s"] * media
    print(f"\n| {suite} | {' | '.join(columns)} |\n" + "|---" * (len(columns) + 1) + "|")
    for name, one in results.items():
        seconds = one["seconds"][start:]
        needed = one["flops"]["cached" if media or "cached" in name else "live"][start:]
        share = sum(needed) / sum(seconds) / machine["peak_of"][one.get("precision", "fp32")]
        cells = [f"{sum(seconds) / len(seconds):.2f}", f"{sum(peer['seconds'][start:]) / sum(seconds):.2f}x"]
        ratios = [theirs / own for theirs, own in zip(peer["seconds"][start:], seconds, strict=True)]
        cells[-1] += f" ({min(ratios):.2f} to {max(ratios):.2f})" * (one is not peer)
        cells += [f"{share:.0%}", f"{one['peak'] / 1e9:.1f}", f"{one['peak'] / peer['peak']:.2f}"]
        cells += [f"{one['losses'][0]:.4f}", f"{one['losses'][-1]:.4f}"]
        cells += [f"{sum(one['seconds']):.1f}", f"{one['whole']:.1f}"] * media
        print(f"| {name} | {' | '.join(cells)} |", flush=True)
    if suite in ("distil", "finetune"):
        show_beside_fastest(results)
    odd = [name for name, one in results.items() if abs(one["losses"][0] / peer["losses"][0] - 1) > 0.03]
    if odd and suite != "scale":
        print(f"\nNot comparable, as the first loss is over 3% from the peer's: {'; '.join(odd)}")


def show_beside_fastest(results: dict[str, dict[str, Any]]) -> None:
    print()
    for name, one in results.items():
        peers = [
            key for key in results if key.startswith("TRL") and results[key].get("precision") == one.get("precision")
        ]
        if name.startswith("stillhouse") and peers:
            fastest = min(peers, key=lambda key: sum(results[key]["seconds"][1:]))
            speed = sum(results[fastest]["seconds"][1:]) / sum(one["seconds"][1:])
            memory = one["peak"] / results[fastest]["peak"]
            print(f"- {name}: {speed:.2f} times the speed of the fastest ({fastest}), in {memory:.2f} of its memory")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, help="a folder with gsm8k/, librispeech/ and bdd100k/")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--steps", type=int, default=4, help="in an epoch of text; speech and vision have half")
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.work:
        return work(options.work[0], json.loads(options.work[1]))
    if options.steps < 2:
        parser.error("--steps must be at least 2, as the first is left out")
    with tempfile.TemporaryDirectory() as temporary:
        machine = in_a_process("flops.machine", {"folder": temporary})
        peaks = ", ".join(f"{value / 1e9:,.0f} GFLOP/s in {name}" for name, value in machine["peak_of"].items())
        print(f"{machine['name']}: matmuls peak at {peaks}")
        for suite in options.suites:
            (folder := Path(temporary, suite)).mkdir()
            common = {"folder": str(folder), "suite": suite, "steps": options.steps}
            common |= in_a_process("workloads.prepare", common | {"data": options.data and str(options.data.resolve())})
            results, flops = {}, None
            for name, function, settings in contenders(suite, machine):
                try:
                    metrics = in_a_process(function, common | settings)
                except subprocess.CalledProcessError:  # such as a peer that is not installed, or runs out of memory
                    if not results:
                        raise
                    print(f"\n{suite}: '{name}' failed with the error above, and is left out.")
                    continue
                flops = metrics.get("flops", flops)
                results[name] = settings | metrics | {"flops": flops}
            show(suite, results, machine)


if __name__ == "__main__":
    main()
