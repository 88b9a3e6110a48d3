"""Runs a command in a forked process, with a say in each of its writes. Forking spares it the imports."""

import ctypes
import logging
import os
import signal
import sys
import tempfile
import traceback
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import tokenizers
import torch
import yaml

from stillhouse.cli import main
from stillhouse.engines import Engine
from stillhouse.training import validation

resource = pytest.importorskip("resource")
needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.is_available(), reason="only on Linux without a GPU can torch fork"
)
THOROUGH = bool(os.environ.get("STILLHOUSE_THOROUGH"))


@dataclass
class Outcome:
    code: int
    said: str
    notes: list[str]


def distillation(recipe, teacher, validation):
    """Dropout, a teacher cache that the second epoch reads, validation, rotating checkpoints and a report."""
    recipe = recipe | {"model.config": {"attention_dropout": 0.3}, "teacher.name": teacher, "loss.hidden": 0.5}
    recipe |= {"loss.divergence": "taid", "data.validation": validation, "train.max_steps": 5, "train.eval_every": 2}
    return recipe | {"train.save_every": 2, "train.keep": 1, "track.samples": 1, "text.max_new_tokens": 2}


def without_charts(monkeypatch):
    """They write no file, and take longer to draw than the run takes."""
    for name in ("training_charts", "validation_charts"):
        monkeypatch.setattr(f"stillhouse.reporting.page.{name}", lambda _: [])


def placed(recipe, root):
    """Writes the recipe with its run and its cache in `root`, and returns the file."""
    root.mkdir()
    (root / "keys.yaml").write_text(yaml.safe_dump(recipe | {"output": f"{root}/run", "cache.dir": f"{root}/cache"}))
    return root / "keys.yaml"


def note(text):
    """From the forked process to `Outcome.notes`."""
    os.write(2, f"\n\0{text}\n".encode())


def limit_files(size, then=None):
    """The kernel refuses to write a file beyond `size`, also to native code. It calls `then` in mid-write."""
    if then:
        limit_files.handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(lambda _: then())
        ctypes.CDLL(None).signal(signal.SIGXFSZ, limit_files.handler)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def forked(words, root, before):
    """Calls `before(action, path)` ahead of each change below `root`, and of each update and validation pass.

    The actions are open, native (a library opens the file), mkdir, rename, remove, rmdir, fsync and compute.
    """
    (root / "tmp").mkdir(exist_ok=True)
    reading, writing = os.pipe()
    if not (child := os.fork()):
        code = 0
        try:
            os.dup2(writing, 2)
            sys.stdout = sys.stderr = os.fdopen(2, "w", buffering=1)
            logging.root.handlers.clear()
            sys.argv, tempfile.tempdir = ["stillhouse", *map(str, words)], str(root / "tmp")
            sys.dont_write_bytecode = True
            _watch(root, before)
            main()
        except SystemExit as end:
            code = end.code or 0
        except BaseException:  # noqa: BLE001
            code = 99
            traceback.print_exc()
        finally:
            os._exit(code)
    os.close(writing)
    with os.fdopen(reading) as pipe:
        lines = pipe.read().splitlines()
    said = "\n".join(line for line in lines if line and line[0] != "\0")
    notes = [line[1:] for line in lines if line.startswith("\0")]
    return Outcome(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), said, notes)


def _watch(root, before):
    def meet(action, path, folder=-1):
        path = Path(f"/proc/self/fd/{folder}").resolve() / path if folder >= 0 else Path(os.fsdecode(path))
        if path.is_relative_to(root) and (action not in ("mkdir", "remove") or path.exists() == (action == "remove")):
            before(action, path.relative_to(root))

    def audit(event, given):
        if event == "open" and not isinstance(given[0], int) and given[2] & (os.O_WRONLY | os.O_RDWR):
            meet("open", given[0])
        elif event in ("os.mkdir", "os.rename", "os.remove", "os.rmdir"):
            meet(event[3:], given[0], given[-1])

    def wrap(owner, name, action, path):
        real = getattr(owner, name)
        setattr(owner, name, lambda *given, **named: meet(action, path(*given)) or real(*given, **named))

    sys.addaudithook(audit)
    wrap(os, "fsync", "fsync", lambda descriptor: Path(f"/proc/self/fd/{descriptor}").resolve())
    wrap(safetensors.torch, "serialize_file", "native", lambda _, path: path)
    wrap(tokenizers.Tokenizer, "save", "native", lambda _, path: path)
    wrap(Engine, "update", "compute", lambda *_: root / "update")
    wrap(validation, "_measure", "compute", lambda *_: root / "validation")
