"""Puts every model family of transformers through the checks, and writes docs/models.md from the outcomes.

    python -m tests.families.sweep RESULTS [FAMILY ...]

RESULTS is a folder. What has passed or was refused there is not run again, unless it is named.
"""

import argparse
import gc
import json
import logging
import multiprocessing
import resource
import tempfile
import traceback
from pathlib import Path

import transformers

from stillhouse import InputError
from stillhouse.tasks.base import sees_images
from stillhouse.tasks.masked.task import Masked
from stillhouse.tasks.text.task import Text
from tests import unreported
from tests.families import table
from tests.families.checks import CHECKS
from tests.families.tiny_models import KINDS

SECONDS = 40  # of the processor, for one family


def outcomes(kind, family, folder, earlier=None):
    """By step: "ok", or "refused: " or "FAILED: " with the reason. A family without a tiny model has only "model"."""
    found = {step: outcome for step, outcome in (earlier or {}).items() if not outcome.startswith("FAILED")}
    found.pop("model", None)
    if "export" not in found:  # it merges that step's adapter
        found.pop("lora", None)
    if _is_another_kind(kind, family):
        return {"model": "another kind"}
    try:
        checks = CHECKS[kind](family, folder)
    except Exception as error:  # noqa: BLE001  transformers itself cannot build or run it in this shape
        return {"model": f"untested: {type(error).__name__}: {str(error)[:200]}"}
    for step in (step for step in checks.steps if step not in found):
        try:
            getattr(checks, step)()
            found[step] = "ok"
        except InputError as error:
            found[step] = "refused: " + str(error).replace(checks.name, "MODEL").replace(str(folder), "")
        except Exception:  # noqa: BLE001
            found[step] = f"FAILED: {traceback.format_exc(-6)}"
        if step == "train" and found[step].startswith("refused"):
            return {"train": found[step]}
    return found


def _is_another_kind(kind, family):
    """transformers has causal classes for BERT and Whisper too, but their checkpoints are not causal models."""
    try:
        config = transformers.CONFIG_MAPPING[family]()
    except Exception:  # noqa: BLE001
        return False
    return not {"causal": Text.accepts, "masked": Masked.accepts, "vision": sees_images}[kind](config)


def _in_child(kind, family, file, earlier):
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    with tempfile.TemporaryDirectory() as folder:
        file.write_text(json.dumps(outcomes(kind, family, Path(folder), earlier), indent=1))


def sweep(results, named):
    for kind, (_, families) in KINDS.items():
        for family in (one for one in families if not named or {one, kind, f"{kind}.{one}"} & named):
            file = results / f"{kind}.{family}.json"
            earlier = json.loads(file.read_bytes()) if file.exists() and not named else None
            if earlier and not any(outcome.startswith("FAILED") for outcome in earlier.values()):
                continue
            child = multiprocessing.get_context("fork").Process(target=_in_child, args=(kind, family, file, earlier))
            child.start()
            child.join()
            if child.exitcode != 0:
                file.write_text(json.dumps({"model": f"FAILED: the process ended with {child.exitcode}"}))
            found = json.loads(file.read_bytes())
            print(
                kind, family, {step: text.partition(":")[0] for step, text in found.items() if text != "ok"}, flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("results", type=Path)
    parser.add_argument("families", nargs="*", help="such as llama, masked.bert, or masked for all of that kind")
    options = parser.parse_args()
    options.results.mkdir(parents=True, exist_ok=True)
    unreported.skip_reports(True)
    logging.getLogger("stillhouse").addHandler(logging.NullHandler())
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:  # so that each child finds everything imported
        outcomes("causal", "llama", Path(folder))
    gc.freeze()
    sweep(options.results, set(options.families))
    found = {tuple(file.stem.split(".", 1)): json.loads(file.read_bytes()) for file in options.results.glob("*.json")}
    if failed := [key for key, steps in found.items() if any(one.startswith("FAILED") for one in steps.values())]:
        raise SystemExit(f"Wrong or crashed: {', '.join(map('.'.join, sorted(failed)))}. See {options.results}.")
    if len(found) == sum(len(families) for _, families in KINDS.values()):
        table.write(found)


if __name__ == "__main__":
    main()
