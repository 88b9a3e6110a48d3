"""Two CPU ranks for tests. They start once and serve every test, as Python's start-up costs more than a tiny run."""

import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as distributed

from stillhouse import StillhouseError
from stillhouse.config.loading import flatten
from tests import tiny, unreported

ENGINES = {
    "ddp": {"engine.name": "ddp"},
    "fsdp": {"engine.name": "fsdp"},
    "fsdp-offload": {"engine.name": "fsdp", "engine.offload": True},
    **{f"zero{stage}": {"engine.zero_stage": stage} for stage in range(4)},
    **{f"zero{stage}-offload": {"engine.zero_stage": stage, "engine.offload": True} for stage in (1, 2, 3)},
}
USUAL = ("ddp", "fsdp", "zero2", "zero3")
PATIENCE = 240  # seconds; a hang fails sooner, by the group's own timeout

_pair = []


def assert_engines_agree(recipe, tmp_path, engines=USUAL, tolerance=1e-5):
    """Two ranks under each engine give one process's metrics. The runs are left in `tmp_path`/one, /ddp and so on.

    Dropout draws differ by rank, so the recipe must have none.
    """
    tiny.run(recipe, tmp_path / "one")
    for name in engines:
        own = {"cache.dir": str(tmp_path / f"{name}-cache")}  # or no sharded teacher or tower would ever run
        on_two_ranks(tiny.run, recipe | ENGINES[name] | own, tmp_path / name)
        assert_same_metrics(tmp_path / name, tmp_path / "one", tolerance)


def assert_same_metrics(output, expected, tolerance=1e-5):
    """Every figure of every row, but for times and memory."""
    assert tiny.metrics(expected)
    for split in ("train", "validation"):
        ours, theirs = (
            {
                f"{split} row {number}: {key}": value
                for number, row in enumerate(tiny.metrics(one, split))
                for key, value in flatten(row).items()
                if "second" not in key and "memory" not in key
            }
            for one in (output, expected)
        )
        assert ours.keys() == theirs.keys(), Path(output).name
        numbers = {key: value for key, value in theirs.items() if isinstance(value, float)}
        close = theirs | {key: pytest.approx(value, tolerance, tolerance / 10) for key, value in numbers.items()}
        wrong = {key: (ours[key], theirs[key]) for key in ours if ours[key] != close[key]}
        assert not wrong, f"{Path(output).name} differs: {wrong}"


def on_two_ranks(function, *arguments, **options):
    """Both ranks' results of a module-level function. A StillhouseError that both raise is raised here."""
    if not _pair:
        _start()
    try:
        for _, pipe in _pair:
            pipe.send((function, arguments, options, unreported.skipped()))
        outcomes = {}
        while pending := [pipe for _, pipe in _pair if pipe not in outcomes]:
            ready = wait(pending, PATIENCE)
            assert ready, "the ranks hang"
            outcomes[ready[0]] = kind, value = ready[0].recv()
            assert kind != "crash", value
        (kind, first), (other, second) = (outcomes[pipe] for _, pipe in _pair)
        assert kind == other, f"the ranks ended differently: {first!r} and {second!r}"
    except BaseException:
        while _pair:
            _pair.pop()[0].kill()
        raise
    if kind == "error":
        raise first
    return [first, second]


def _start():
    context, meeting = multiprocessing.get_context("spawn"), Path(tempfile.mkdtemp()) / "rendezvous"
    for rank in range(2):
        ours, theirs = context.Pipe()
        process = context.Process(target=_serve, args=(rank, meeting.as_uri(), theirs), daemon=True)
        process.start()
        theirs.close()
        _pair.append((process, ours))


def _serve(rank, meeting, pipe):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2")
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", meeting, timedelta(seconds=120), world_size=2, rank=rank)
    while True:
        try:
            function, arguments, options, skip = pipe.recv()
            unreported.skip_reports(skip)
            pipe.send(("result", function(*arguments, **options)))
        except EOFError:
            return
        except StillhouseError as error:
            pipe.send(("error", error))
        except Exception:  # noqa: BLE001
            pipe.send(("crash", f"rank {rank}: {traceback.format_exc()}"))
