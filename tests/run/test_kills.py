"""SIGKILL at seeded moments: one in each kind of work, or 50 with STILLHOUSE_THOROUGH=1."""

import json
import os
import random
import re
import signal
from itertools import count

import stillhouse
from tests import faulty, tiny, unreported

KINDS = {
    "checkpoint": r"run/checkpoints",
    "cache": r"cache/states",
    "model": r"run/\.model\.",
    "index": r"cache/index",
    "report": r"run/\.report\.html|run/model/|cache/reports",
    "folder": r"run/",
    "compute": r"update|validation",
}
KILLS = 50 if faulty.THOROUGH else len(KINDS)


def killer(moment, written, root):
    """Kills ahead of the moment's action or, if that opens a file, once `written` more bytes are in it."""
    counter = count()

    def die(how):
        faulty.note(how)
        os.kill(os.getpid(), signal.SIGKILL)

    def before(action, path):
        if (now := next(counter)) == moment and action in ("open", "native"):
            size = (root / path).stat().st_size if path.name == "metrics.jsonl" and (root / path).exists() else 0
            faulty.limit_files(size + written, lambda: die("within a file"))
        elif now >= moment:
            die("between two steps")

    return before


@faulty.needs_fork
def test_a_run_killed_at_any_moment_ends_as_the_unbroken_one(
    recipe, teacher, validation, tmp_path, monkeypatch, reports
):
    faulty.without_charts(monkeypatch)
    recipe = faulty.distillation(recipe, teacher, validation)
    unbroken = stillhouse.train(faulty.placed(recipe, tmp_path / "unbroken"))
    assert [row["step"] for row in tiny.metrics(unbroken.output)] == [1, 2, 3, 4, 5]
    root = tmp_path / "watched"
    watched = faulty.forked(["train", faulty.placed(recipe, root)], root, lambda *a: faulty.note("{} {}".format(*a)))
    assert watched.code == 0, watched.said
    kinds = [next((kind for kind, place in KINDS.items() if re.search(place, one)), None) for one in watched.notes]

    draw, torn = random.Random(0), 0
    for number in range(KILLS):
        kind, root = list(KINDS)[number % len(KINDS)], tmp_path / str(number)
        moments = [moment for moment, own in enumerate(kinds) if own == kind]
        opening = [one for one in moments if re.match(r"(open|native) (?!.*lock$)", watched.notes[one])]
        moment = draw.choice(opening if number % 2 == 0 and opening else moments)
        kinds[moment] = None
        unreported.skip_reports(kind != "report")  # it comes last
        file = faulty.placed(recipe, root)
        killed = faulty.forked(["train", file], root, killer(moment, draw.randrange(100), root))
        print(number, watched.notes[moment], killed.notes)
        assert killed.code == -signal.SIGKILL, killed.said
        torn += killed.notes == ["within a file"]

        result = stillhouse.train(file)
        tiny.assert_same_run(result.output, unbroken.output)
        assert (result.best_step, result.after) == (unbroken.best_step, unbroken.after)
        assert (result.model / "model.safetensors").read_bytes() == (unbroken.model / "model.safetensors").read_bytes()
        assert not [path for end in ("partial", "old", "damaged") for path in result.output.rglob(f"*.{end}")]
        if kind == "report":
            assert json.loads((result.output / "report.json").read_text())["models"].keys() >= {"after", "teacher"}
            assert (result.output / "report.html").read_text().rstrip().endswith("</html>")
    assert torn >= KILLS // 5
