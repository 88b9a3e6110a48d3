"""Seconds a step beside another checkout of stillhouse, such as the last release's.

    python -m benchmarks.against_release PATH

The models are the speed benchmark's random ones, made smaller, so that the trainer's own work weighs more. The order
is theirs, ours, ours, theirs, and each step counts with the shorter of its two times.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.speed.workloads import prepare

# Only the public function, so that any release can run it.
WORK = """
import json, sys, stillhouse
for recipe in json.loads(sys.argv[1]):
    stillhouse.train(recipe)
"""


def recipes(folder: Path, suites: list[str], shrunk: int) -> dict[str, dict[str, Any]]:
    found = {}
    for suite in suites:
        (folder / suite).mkdir()
        made = prepare({"folder": folder / suite, "suite": suite, "steps": 4, "data": None, "shrunk": shrunk})
        recipe = {"model.name": made["student"], "model.adapter": made["adapter"], "track.samples": 0}
        recipe["data"] = {"train": str(folder / suite / "rows.jsonl"), "validation_share": 0}
        recipe["data"] |= {"language": "en"} if suite == "whisper" else {}
        recipe["train"] = {"batch_size": made["batch"], "epochs": made["epochs"]}
        recipe |= {"teacher.name": made["teacher"]} if made["teacher"] else {}
        found[suite] = recipe
        if suite == "distil":
            found["distil, cached"] = recipe
    return found


def run(checkout: Path, wanted: dict[str, dict[str, Any]], folder: Path) -> dict[str, list[dict[str, Any]]]:
    placed = [one | {"output": str(folder / name), "cache.dir": str(folder / "cache")} for name, one in wanted.items()]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve() / "src")}
    subprocess.run([sys.executable, "-c", WORK, json.dumps(placed)], env=environment, check=True)
    return {name: list(map(json.loads, (folder / name / "metrics.jsonl").read_text().splitlines())) for name in wanted}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--suites", nargs="+", default=["finetune", "distil"], help="whisper and vision too")
    parser.add_argument("--shrunk", type=int, default=4, help="divides the models' widths and depths")
    options = parser.parse_args()
    checkouts = [options.checkout, Path(__file__).parents[1]]
    with tempfile.TemporaryDirectory() as temporary:
        wanted = recipes(Path(temporary), options.suites, options.shrunk)
        runs = [run(checkouts[side], wanted, Path(temporary, str(turn))) for turn, side in enumerate((0, 1, 1, 0))]
    print("| | Theirs, s | Ours, s | Speed | Last loss, theirs | Ours |\n" + "|---" * 6 + "|")
    for name in wanted:
        seconds = [[row["seconds"] for row in one[name][1:]] for one in runs]
        theirs, ours = (sum(map(min, seconds[a], seconds[b])) / len(seconds[a]) for a, b in ((0, 3), (1, 2)))
        losses = " | ".join(f"{one[name][-1]['loss']:.5f}" for one in runs[:2])
        print(f"| {name} | {theirs:.3f} | {ours:.3f} | {theirs / ours:.2f}x | {losses} |")


if __name__ == "__main__":
    main()
