"""The disk fails at each place where a command writes, and the command is run again until it gets through.

Each place meets one of the faults. With STILLHOUSE_THOROUGH=1 it meets all, and so do renames, flushes and the
places that are just like their neighbours.
"""

import errno
import os
import re
import zlib

import pytest

import stillhouse
from stillhouse import InputError
from stillhouse.run.checkpoint import newest_checkpoint
from stillhouse.run.files import new_folder
from tests import faulty, tiny, unreported

pytestmark = faulty.needs_fork
# No room for a new file; room for the file but not for its bytes, which the kernel itself enforces; no rights.
FAULTS = (errno.ENOSPC, errno.EFBIG, errno.EACCES)
ACTIONS = ("open", "native", "mkdir", *(("rename", "fsync") if faulty.THOROUGH else ()))
ALIKE = r"open (run|cache/index|cache/claims/.*)$|mkdir cache|lock$|(examples|problems|cut|recipe|_config|template)\."
REMEDY = r"Free some space|Fix the permissions|Choose another|[Cc]hange cache\.dir"


def failures(words, root, counts=lambda path: True):
    """Yields each failed attempt's place and outcome. From that place on, the attempt's disk stays as it is."""
    met, failing = set(), []

    def before(action, path):
        place = action + " " + re.sub(r"[0-9a-f]{32}|\d{20}|(?<=step-)\d+|(?<=^tmp/)[^/]+", "*", str(path))
        faults = FAULTS if faulty.THOROUGH else [FAULTS[zlib.crc32(place.encode()) % len(FAULTS)]]
        if action == "native" or action in ACTIONS[3:]:  # there, only the kernel can refuse bytes, and only we a step
            faults = [errno.EFBIG if action == "native" else errno.ENOSPC]
        if not failing and action in ACTIONS and counts(str(path)) and (faulty.THOROUGH or not re.search(ALIKE, place)):
            for fault in [fault for fault in faults if f"{place} {fault}" not in met][:1]:
                failing.append(fault)
                faulty.note(f"{place} {fault}")
                faulty.limit_files(0)
        refused = {errno.ENOSPC: ACTIONS, errno.EACCES: (*ACTIONS, "rename", "remove", "rmdir")}
        tidying = action in ("remove", "rmdir") and path.parts[0] == "tmp"
        if failing and action != "native" and not tidying and action in refused.get(failing[0], ()):
            raise OSError(failing[0], os.strerror(failing[0]), str(root / path))

    while (outcome := faulty.forked(words, root, before)).notes:
        met.update(outcome.notes)
        print(outcome.notes[0], outcome.code, outcome.said.rpartition("Error")[2] if outcome.code else "")
        assert "Traceback" not in outcome.said, outcome.said
        assert outcome.code in (0, 1, 2), outcome.said
        assert not outcome.code or re.search(rf"Error: .*({REMEDY})", outcome.said, re.DOTALL), outcome.said
        yield outcome.notes[0], outcome
    assert met
    assert outcome.code == 0, outcome.said


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_train_keeps_its_checkpoint_and_model_and_ends_as_if_nothing_had_happened(
    recipe, teacher, validation, tmp_path, monkeypatch, reports
):
    faulty.without_charts(monkeypatch)
    recipe, root = faulty.distillation(recipe, teacher, validation), tmp_path / "faulty"
    unreported.skip_reports(True)
    unbroken = stillhouse.train(faulty.placed(recipe, tmp_path / "unbroken"))
    words, saved, places = ["train", faulty.placed(recipe, root)], 0, ""

    def counts(path):
        """Where there is an earlier one to lose."""
        return not re.search(r"checkpoints/\.step-2|\.model\.", path) or (root / "run/checkpoints/step-2").exists()

    for place, outcome in failures(words, root, counts):
        places += place
        assert "damaged" not in outcome.said
        checkpoint = newest_checkpoint(root / "run" / "checkpoints", rename=False)
        assert saved <= (saved := checkpoint.state["loop"]["step"] if checkpoint else 0)
        # If no rename works after the first of the two, a later attempt puts the model back.
        model = ".model.old" if re.match(r"rename run/\.model\.(partial|old) ", place) else "model"
        assert not saved or (root / "run" / model / "model.safetensors").exists()
    for name in ("index.bin", "metrics.jsonl", "state.json", "model.safetensors", "tokenizer.json", "cache/states"):
        assert name in places
    tiny.assert_same_run(root / "run", unbroken.output)
    assert not [*(root / "run").rglob("*.partial"), *(root / "cache" / "index").glob("*.partial")]

    unreported.skip_reports(False)
    late = r"run/model/|cache/reports/|report\.html"
    for place, outcome in failures(words, root, lambda path: re.search(late, path)):
        assert outcome.code == 0, place  # the run is saved
        assert re.search(f"could not be written.*({REMEDY})", outcome.said), outcome.said
    assert contents(root / "run" / "model").keys() == contents(unbroken.model).keys()


def test_cache(recipe, teacher, tmp_path):
    file = faulty.placed(recipe | {"teacher.name": teacher, "track.samples": 0}, root := tmp_path / "faulty")
    stillhouse.cache(file, {"cache.dir": str(tmp_path / "other")})
    for place, outcome in failures(["cache", file], root, lambda path: faulty.THOROUGH or "index" not in path):
        assert outcome.code or re.search(r"lock|\.note|tmp|claims", place), outcome.said


@pytest.mark.parametrize("name", ["shrink", "export"])
def test_a_new_folder_appears_whole_or_not_at_all(student, recipe, tmp_path, name):
    options = {"shrink": {"layers": 1, "examples": 1}, "export": {"format": "merged"}}[name]
    options["data"], root = recipe["data.train"], tmp_path / "faulty"
    getattr(stillhouse, name)(student, output=tmp_path / "unbroken", **options)
    root.mkdir()
    words = [name, student, f"--output={root}/new", *(f"--{key}={value}" for key, value in options.items())]
    for place, outcome in failures(
        words, root, lambda path: faulty.THOROUGH or re.search(r"safetensors|tokenizer", path)
    ):
        assert (root / "new").exists() == (outcome.code == 0) or place.startswith("fsync")
        if (root / "new").exists():
            assert contents(root / "new") == contents(tmp_path / "unbroken")
            (root / "new").rename(root / f"done{len(list(root.iterdir()))}")
    assert contents(root / "new") == contents(tmp_path / "unbroken")

    with new_folder(tmp_path / "busy"), pytest.raises(InputError, match="another process is writing"):
        getattr(stillhouse, name)(student, output=tmp_path / "busy", **options)


def test_label_and_report(recipe, tmp_path, monkeypatch):
    faulty.without_charts(monkeypatch)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    run = tiny.run(recipe, tmp_path / "run", data__train=rows, train__max_steps=20, train__log_every=20)
    (prompts := tmp_path / "prompts.txt").write_text("a\n")
    stillhouse.label(run.model, prompts, output=tmp_path / "unbroken.jsonl")
    (root := tmp_path / "faulty").mkdir()
    for place, outcome in failures(["label", run.model, prompts, f"--output={root}/out/rows.jsonl"], root):
        assert outcome.code or "lock" in place
    assert (root / "out" / "rows.jsonl").read_bytes() == (tmp_path / "unbroken.jsonl").read_bytes()

    page = stillhouse.report(run.output, root / "page.html").read_bytes()
    for _, outcome in failures(["report", run.output, f"--output={root}/page.html"], root):
        assert outcome.code
        assert (root / "page.html").read_bytes() == page


def test_an_index_that_is_there_needs_no_right_to_write(recipe, tmp_path):
    file = faulty.placed(recipe, root := tmp_path / "faulty")
    stillhouse.train(file, {"output": str(tmp_path / "first")})

    def before(_, path):
        if path.parts[0] == "cache":
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    outcome = faulty.forked(["train", file], root, before)
    assert outcome.code == 0, outcome.said
