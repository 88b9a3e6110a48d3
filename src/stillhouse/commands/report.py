"""`report`: one run's report again, or a comparison of several. It reads their folders, and loads no model."""

import os
from collections.abc import Sequence
from pathlib import Path

from stillhouse.errors import InputError
from stillhouse.reporting.page import write_page
from stillhouse.reporting.record import FINDINGS, read_run

OURS = b'<meta name="generator" content="stillhouse">'


def report(runs: str | Path | Sequence[str | Path], output: str | Path | None = None) -> Path:
    """Returns the file written: by default `report.html` in the one run's folder, or `comparison.html` here."""
    paths = [runs] if isinstance(runs, str | Path) else runs
    found = list({run.path: run for run in (read_run(Path(path)) for path in paths)}.values())
    if not found:
        raise InputError("report needs at least one run. Name the `output` folder of `stillhouse train`.")
    if len({run.name for run in found}) < len(found):
        shared = os.path.commonpath([run.path.parent for run in found])
        for run in found:
            run.name = run.path.relative_to(shared).as_posix()
    target = Path(output or (found[0].path / "report.html" if len(found) == 1 else "comparison.html"))
    target = target.expanduser().resolve()
    _make_room(target)
    try:
        write_page(found, target)
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(
            f"metrics.jsonl or {FINDINGS} in {' or '.join(str(run.path) for run in found)} is not as a run writes it "
            f"({error!r}). Restore it."
        ) from error
    return target


def _make_room(target: Path) -> None:
    if target.suffix.lower() not in (".html", ".htm") or target.is_dir():
        raise InputError(f"--output: {target} is not the name of an HTML file. Name one, such as comparison.html.")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        theirs = target.exists() and (content := target.read_bytes()) and OURS not in content[:1000]
    except OSError as error:
        raise InputError(f"--output: cannot write {target}: {error.strerror}. Choose another place.") from None
    if theirs:
        raise InputError(f"--output: {target} is not a report, and would be lost. Choose another file.")
