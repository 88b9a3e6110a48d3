"""Against the real clients. W&B only runs offline here, and sends nothing."""

import itertools
import json
import struct

import pytest

from stillhouse import InputError
from stillhouse.engines import Engine
from stillhouse.reporting import trackers
from tests import tiny


class Killed(BaseException):
    pass


def killed_and_resumed(recipe, output, monkeypatch):
    """The first attempt logs step 3, and its checkpoint is of step 2."""
    update, calls = Engine.update, itertools.count(1)

    def dying(*given):
        if next(calls) == 4:
            raise Killed
        return update(*given)

    recipe |= {"train.max_steps": 5, "train.save_every": 2, "train.eval_every": 2}
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(Engine, "update", dying)
        tiny.run(recipe, output)
    tiny.run(recipe, output)
    return {
        split: [(row["step"], row["loss"]) for row in tiny.metrics(output, split)] for split in ("train", "validation")
    }


def test_tensorboard_reads_each_step_once_after_a_resume(recipe, validation, tmp_path, monkeypatch):
    reader = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    recipe |= {"data.validation": {"sums": validation}, "track.tensorboard": True}
    expected = killed_and_resumed(recipe, tmp_path / "run", monkeypatch)
    events = reader.EventAccumulator(str(tmp_path / "run" / "tensorboard"), purge_orphaned_data=False).Reload()
    for split, tag in {"train": "train/loss", "validation": "validation/sums/loss"}.items():
        found = [(event.step, event.value) for event in events.Scalars(tag)]
        assert found == [(step, pytest.approx(loss)) for step, loss in expected[split]]


def records(path):
    """A .wandb file is a LevelDB log of protocol buffers, after a header of 7 bytes."""
    from wandb.proto.wandb_internal_pb2 import Record

    content, at, pieces = path.read_bytes(), 7, b""
    while at + 7 <= len(content):
        if (left := 2**15 - at % 2**15) < 7:
            at += left
            continue
        _, length, kind = struct.unpack_from("<IHB", content, at)
        pieces, at = pieces + content[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):  # whole, or the last piece
            yield Record.FromString(pieces)
            pieces = b""


def test_wandb_offline_holds_one_whole_run_after_a_resume(recipe, validation, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    wandb = pytest.importorskip("wandb")
    recipe |= {"data.validation": validation, "track.wandb": "team/sums", "track.wandb_offline": True}
    try:
        expected = killed_and_resumed(recipe, tmp_path / "run", monkeypatch)
    finally:
        wandb.teardown()
    [file] = (tmp_path / "run" / "wandb").glob("offline-run-*/*.wandb")
    logged = list(records(file))
    run = next(record.run for record in logged if record.HasField("run"))
    assert (run.entity, run.project, run.run_id) == ("team", "sums", (tmp_path / "run" / "wandb" / "id").read_text())
    assert {item.key: item.value_json for item in run.config.update}["optim.lr"] == "0.01"
    histories = [record.history.item for record in logged if record.HasField("history")]
    rows = [{item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row} for row in histories]
    for split, points in expected.items():
        assert [(row["step"], row[f"{split}/loss"]) for row in rows if f"{split}/loss" in row] == points


def test_a_tracker_gets_only_the_rows_that_it_lacks_and_may_fail(recipe, tmp_path, monkeypatch, caplog):
    sent = []

    class Server:
        rows = 1

        def __init__(self, *_):
            pass

        def write(self, row, number):
            sent.append((number, row["step"]))
            if number == 3:
                raise OSError("gone")

        def close(self, failed):
            sent.append(failed)

    tiny.run(recipe, tmp_path / "run")
    monkeypatch.setattr(trackers, "WeightsAndBiases", Server)
    monkeypatch.setattr(trackers, "find_spec", lambda _: json.__spec__)
    assert tiny.run(recipe, tmp_path / "run", track__wandb="late", train__max_steps=6).steps == 6
    assert sent == [(1, 2), (2, 3), (3, 4), True] and "goes on without it: gone" in caplog.text


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"track.tensorboard": True}, r"pip install 'stillhouse\[tensorboard\]'"),
        ({"track.wandb": "sums"}, r"pip install 'stillhouse\[wandb\]'"),
        ({"track.wandb": "a/b/c"}, "entity/project"),
        ({"track.wandb_offline": True}, "needs a project"),
    ],
)
def test_mistakes_are_refused_before_anything_is_written(recipe, tmp_path, monkeypatch, keys, message):
    monkeypatch.setattr(trackers, "find_spec", lambda _: None)
    with pytest.raises(InputError, match=message):
        tiny.run(recipe | keys, tmp_path / "run")
    assert not (tmp_path / "run").exists()
