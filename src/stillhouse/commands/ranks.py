"""`engine.ranks`: starts a run's ranks on this machine, and ends as one run would, with one result or one error.

Each rank is this module, run as a program. They meet, and leave their outcomes, in a temporary folder.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import psutil

import stillhouse
from stillhouse.config.engine import launcher_number
from stillhouse.config.loading import load_training_recipe
from stillhouse.config.schema import Recipe
from stillhouse.errors import InputError, Interrupted, StillhouseError, disk_explained
from stillhouse.run.files import write_text
from stillhouse.run.signals import stop_requests

GRACE = 5  # seconds that the others get to end by themselves after one rank has failed


def needs_launch(recipe: Recipe) -> bool:
    return recipe.engine.world_size() > 1 and launcher_number("WORLD_SIZE") is None


def launch(recipe: Recipe, name: str = "train", **options: Any) -> dict[str, Any]:
    """Each rank calls the public function `name` with the recipe and `options`. Returns rank 0's result, as JSON."""
    size = recipe.engine.world_size()
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    threads = max(1, min(cores, psutil.cpu_count(logical=False) or cores) // size)
    shared = {"OMP_NUM_THREADS": str(threads), **os.environ, "WORLD_SIZE": str(size), "LOCAL_WORLD_SIZE": str(size)}
    ranks: list[subprocess.Popen[bytes]] = []
    with disk_explained(), TemporaryDirectory(prefix="stillhouse-") as temporary:
        folder = Path(temporary)
        (folder / "recipe.json").write_text(recipe.model_dump_json(exclude_unset=True), encoding="utf-8")
        (folder / "call.json").write_text(json.dumps([name, options]), encoding="utf-8")
        try:
            for rank in map(str, range(size)):
                # In sessions of their own, so that a Ctrl-C reaches each rank once: through this process.
                command, own = [sys.executable, "-m", __name__, temporary], shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen(command, env=own, stdin=subprocess.PIPE, start_new_session=True))
            codes, stop = _wait(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.communicate()
        files = [folder / f"{rank}.json" for rank in range(size)]
        return _conclude(codes, [json.loads(file.read_bytes()) if file.exists() else {} for file in files], stop)


def _wait(ranks: list[subprocess.Popen[bytes]]) -> tuple[list[int | None], int]:
    """Each rank's exit status (None if it had to be killed), and the signal that was passed on, if any."""
    deadline, passed_on = float("inf"), False
    with stop_requests() as request:
        while None in (codes := [process.poll() for process in ranks]) and time.monotonic() < deadline:
            if request.signal and not passed_on:
                passed_on = True
                for process in ranks:
                    process.send_signal(signal.SIGTERM)
            if any(codes):
                deadline = min(deadline, time.monotonic() + GRACE)
            time.sleep(0.1)
    return codes, request.signal


def _conclude(codes: list[int | None], outcomes: list[dict[str, Any]], stop: int) -> dict[str, Any]:
    if all("result" in outcome for outcome in outcomes):
        return outcomes[0]["result"]
    for outcome in outcomes:
        if "signal" in outcome:
            raise Interrupted(outcome["error"], stop or outcome["signal"])
        if outcome and not outcome.get("lost", True):
            raise (InputError if outcome["input"] else StillhouseError)(outcome["error"])
    if stop:
        raise Interrupted("Stopped before training began.", stop)
    for rank, code in enumerate(codes):
        if code and not outcomes[rank]:
            how = f"was killed by signal {-code}" if code < 0 else "failed with the error above"
            hint = ", as happens when memory runs out" if code == -9 else ""
            raise StillhouseError(f"Rank {rank} {how}{hint}. The same command resumes from the last checkpoint.")
    raise StillhouseError(next(outcome["error"] for outcome in outcomes if "error" in outcome))


def _end_with_launcher() -> None:
    os.read(0, 1)  # returns when the launcher's end of the pipe closes, however it died
    os._exit(1)


def _be_rank(folder: Path) -> int:
    threading.Thread(target=_end_with_launcher, daemon=True).start()
    from stillhouse.engines.world import LostRank, join_world

    recipe = load_training_recipe(json.loads((folder / "recipe.json").read_bytes()))
    name, options = json.loads((folder / "call.json").read_bytes())
    outcome: dict[str, Any]
    try:
        with join_world(recipe, (folder / "rendezvous").as_uri()):
            result = getattr(stillhouse, name)(recipe, **options)
            outcome = {"result": result if isinstance(result, dict) else asdict(result)}
    except Interrupted as stop:
        outcome = {"error": str(stop), "signal": stop.signal}
    except StillhouseError as error:
        outcome = {"error": str(error), "input": isinstance(error, InputError), "lost": isinstance(error, LostRank)}
    try:
        write_text(folder / f"{os.environ['RANK']}.json", json.dumps(outcome, default=str))
    except StillhouseError as error:  # the disk that stopped the run may be this one
        print(f"Error: {outcome.get('error', error)}", file=sys.stderr)
        return 1
    return int("error" in outcome)


if __name__ == "__main__":
    sys.exit(_be_rank(Path(sys.argv[1])))
