"""Every check that needs a GPU, and the text benchmark, as one table. It needs no network and no data.

    python -m benchmarks.gpu

The parts' own output goes to standard error. It exits with 1 if a check fails.
"""

import argparse
import json
import platform
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import torch

from stillhouse.engines.world import choose_device
from tests.devices.tour import COMMANDS

TOLERANCE = 0.02  # of a first loss, beside the CPU's


def module(name, *arguments, **options):
    command = [sys.executable, "-m", name, *map(str, arguments)]
    return subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True, **options)


def tour_rows(found, on_the_cpu):
    """For each kind of model: its name, whether it passed, and the details."""
    for kind, outcomes in found.items():
        failed = {name: outcomes[name] for name in COMMANDS if outcomes[name] not in ("ok", None)}
        print(*failed.values(), sep="\n", file=sys.stderr)
        if failed:
            yield kind, False, "; ".join(f"{name}: {text.strip().splitlines()[-1]}" for name, text in failed.items())
        else:
            difference = outcomes["first loss"] / on_the_cpu[kind]["first loss"] - 1
            yield kind, abs(difference) <= TOLERANCE, f"every command ran; first loss {difference:+.2%} from the CPU's"


def checks(device, folder):
    tests = module("pytest", "-q", "-m", "gpu")
    print(tests.stdout, file=sys.stderr)
    yield "GPU tests", tests.returncode == 0, tests.stdout.strip().splitlines()[-1]
    module("tests.devices.tour", "cpu", folder, "--only", "train", check=True)
    module("tests.devices.tour", device, folder, "engine.compile=false", check=True)  # the tests cover compiling
    yield from tour_rows(*(json.loads(Path(folder, f"{name}.json").read_bytes()) for name in (device, "cpu")))


def main():
    argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter).parse_args()
    if (device := choose_device("auto").type) == "cpu":
        sys.exit("torch finds no GPU here. Install its build for your driver, or run `make test` and `make bench`.")
    began, card = time.perf_counter(), torch.cuda.get_device_name() if device == "cuda" else "Apple silicon"
    versions = ", ".join(f"{name} {version(name)}" for name in ("stillhouse", "torch", "transformers"))
    print(f"{card}; {platform.system()}; {versions}\n\n| Check | Result | Details |\n|---|---|---|")
    all_passed = True
    with tempfile.TemporaryDirectory() as folder:
        for name, passed, details in checks(device, folder):
            all_passed &= passed
            print(f"| {name} | {'passed' if passed else 'FAILED'} | {details.replace('|', '/')} |", flush=True)
    speed = module("benchmarks.speed", "--suites", "distil", "finetune")
    print(f"\n{speed.stdout}\nIt took {(time.perf_counter() - began) / 60:.1f} minutes.")
    sys.exit(0 if all_passed and speed.returncode == 0 else 1)


if __name__ == "__main__":
    main()
