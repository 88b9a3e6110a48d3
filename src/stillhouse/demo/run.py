"""One `distill` command halves an embedding model. Teacher and student then search Python's library by meaning."""

import json
import logging
import shlex
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console

from stillhouse.commands.distill import distill
from stillhouse.commands.use import load
from stillhouse.demo.docstrings import summaries
from stillhouse.run.files import writing
from stillhouse.terminal import show_notices

log = logging.getLogger(__name__)

TEACHER = "sentence-transformers/all-MiniLM-L12-v2"
QUESTIONS = (
    "delete a folder and everything in it",
    "how spread out are my numbers",
    "break a long paragraph into short lines",
    "ask for a password without showing it",
)


def run_demo(output: Path) -> dict[str, Any]:
    """Gives the verdict. Run again, it keeps what is finished."""
    show_notices()
    names, data, job = summaries(), output / "docstrings.txt", output / "search"
    with writing(data):
        output.mkdir(parents=True, exist_ok=True)
        data.write_text("".join(f"{sentence}\n" for sentence in names), encoding="utf-8")
    log.info(f"{data} has {len(names):,} sentences from the docstrings of Python's library, and no labels. Running")
    log.info(f"  {shlex.join(['stillhouse', 'distill', TEACHER, str(data), '--output', str(job)])}")
    verdict = distill(TEACHER, data, output=job)

    log.info("Both models search the sentences")
    found = {"teacher": _nearest(TEACHER, list(names)), "student": _nearest(verdict["model"], list(names))}
    console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
    for number, question in enumerate(QUESTIONS):
        console.print(question, style="bold")
        for role, sentences in found.items():
            console.print(f"  {role}  {names[sentences[number]]}: {sentences[number]}")
    return verdict


def _nearest(model: str, sentences: list[str]) -> list[str]:
    """The sentence that is most like each question."""
    embed = load(model)
    asked, known = (np.array([json.loads(vector) for vector in embed(texts)]) for texts in (list(QUESTIONS), sentences))
    return [sentences[best] for best in (asked @ known.T).argmax(1)]
