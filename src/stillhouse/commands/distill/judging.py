"""Scores the job's models on the test rows, which nothing has read until now, and gives the verdict."""

import json
import logging
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

from stillhouse.commands.distill.student import Student
from stillhouse.commands.evaluate import EVAL, evaluate
from stillhouse.commands.label import READ
from stillhouse.commands.use import recipe_for
from stillhouse.distilling.speed import measure
from stillhouse.distilling.verdict import SHIP, Circumstances, compare, decide, quality
from stillhouse.evaluating.judge import METRIC as JUDGED
from stillhouse.evaluating.predictions import read_predictions
from stillhouse.exporting.comparison import megabytes
from stillhouse.run.files import write_text
from stillhouse.run.metrics import finite
from stillhouse.tasks.label_options import LabelOptions

log = logging.getLogger(__name__)

VERSION = 1  # of verdict.json
TIMED_ROWS = {False: 64, True: 8}  # by whether the teacher generates
HEADING = "## Verdict\n"


def judged(student: Student, keep: float, judging: dict[str, Any]) -> dict[str, Any]:
    job, teacher, plan = student.job, student.teacher, student.plan
    test, server = teacher.files["test"], judging.get("server", {})
    judge = {name: judging[name] for name in ("judge", "judge_url") if judging}
    suffix = f", judged by {judge['judge']}" if judge else ""
    files = {role: student.folder / "predictions" / f"{role}.jsonl" for role in ("student", "undistilled")}
    files["teacher"] = teacher.folder / "predictions" / "teacher.jsonl"

    def score(role: str) -> dict[str, Any]:
        ledgers[role].forget(f"{role} scored")  # under another judge, whose predictions are about to be replaced
        log.info(f"Scoring the {'student without distillation' if role == 'undistilled' else role} on the test rows")
        if role == "teacher":
            found = teacher.score(test, files[role], {} if job.url else server, **judge)  # a served one has its own
        else:
            keys = student.keys(EVAL) | teacher.scoring_keys(job.task.name) | server
            model = student.model if role == "student" else student.folder / "control"
            found = evaluate(model, test, keys, predictions=files[role], **judge)
        return {name: value for name, value in finite(found).items() if isinstance(value, float) or name == "metric"}

    roles = ["student", *["teacher"] * plan.has_references, *["undistilled"] * student.has_control]
    ledgers = {role: teacher.ledger if role == "teacher" else student.ledger for role in roles}
    metrics = {role: ledgers[role].stage(f"{role} scored{suffix}", partial(score, role)) for role in roles}
    rows = {role: read_predictions(files[role]) for role in roles}
    metric = JUDGED if judge else "exact_match" if job.choices and job.writes else metrics["student"]["metric"]
    found = compare(metric, rows["student"], rows.get("teacher"))
    baseline = metrics["student"].get(f"baseline_{metric}")  # a judge is not asked about one
    if baseline is None and metric == "exact_match":
        baseline = max(Counter(row["reference"] for row in rows["student"]).values()) / len(rows["student"])
    overfitted = (student.trained["best_step"] or student.steps) <= student.steps / 2
    was_cut_short = student.steps < student.pace["steps"]
    facts = Circumstances(metrics["student"], teacher.training_rows, was_cut_short, overfitted, not job.student)
    verdict, remedy = decide(found, baseline or 0.0, keep, facts)
    control = compare(metric, rows["undistilled"], rows.get("teacher")).score if student.has_control else None
    return {
        "model": str(student.model),
        "verdict": verdict,
        "passed": verdict == SHIP,
        "remedy": remedy,
        "against": "references" if plan.has_references else "teacher",
        **vars(found),
        "undistilled_score": control,
        "baseline_score": baseline,
        "keep": keep,
        **student.ledger.stage("measured", lambda: _size_and_speed(student)),
        "teacher_tuned": teacher.is_tuned,
        "teacher_cut_short": teacher.was_cut_short,
        **student.trained,
        "metrics": metrics,
        "predictions": {role: str(files[role]) for role in roles},
    }


def write_verdict(verdict: dict[str, Any], folder: Path) -> None:
    """As JSON, and at the end of the model's card."""
    write_text(folder / "verdict.json", json.dumps({"version": VERSION} | verdict, indent=1))
    if (card := folder / "model" / "README.md").exists():
        text = card.read_text(encoding="utf-8").partition(HEADING)[0].rstrip()
        write_text(card, f"{text}\n\n{HEADING}\n{summary(verdict)}\n")


def summary(verdict: dict[str, Any]) -> str:
    metric, rows = verdict["metric"], f"{verdict['rows']:,} held-out rows"
    if verdict["kept"] is None:
        kept = f"On {rows} the student's {metric} is {verdict['score']:.3f}, and the teacher scores nothing."
    elif _sets_no_mark(verdict):
        kept = (
            f"On {rows} the student's {metric} is {verdict['score']:.3f}. The teacher's, "
            f"{verdict['teacher_score']:.3f}, is no better than a trivial baseline, so judge by the student's alone."
        )
    else:
        low, high = verdict["kept_interval"]
        of = f"1 - {metric}" if metric == "wer" else metric
        kept = f"On {rows} the student keeps {verdict['kept']:.1%} of the teacher's {of}"
        kept += f" (95% interval {low:.1%} to {high:.1%}; {verdict['keep']:.0%} is wanted)."
    if verdict["against"] == "teacher":
        kept += " The rows have no answers, so this is agreement with the teacher, which may itself be wrong."
    if verdict["teacher_cut_short"]:
        kept += " --minutes cut the teacher's fine-tuning short, so a better teacher would set a higher mark."
    return f"{verdict['verdict'].capitalize()}. {kept}"


def _sets_no_mark(verdict: dict[str, Any]) -> bool:
    metric, baseline = verdict["metric"], verdict["baseline_score"]
    return baseline is not None and quality(metric, verdict["teacher_score"]) <= quality(metric, baseline)


def _size_and_speed(student: Student) -> dict[str, Any]:
    job, teacher = student.job, student.teacher
    test, rows = teacher.files["test"], TIMED_ROWS[job.writes or job.teacher_chooses]
    plain, read = LabelOptions(max_new_tokens=job.max_new_tokens), (*READ, "data.mode", "masked.*")
    ours = measure(recipe_for("distill", student.model, student.keys(read), read), test, rows, plain, None)
    found = {"parameters": ours["parameters"], "megabytes": megabytes(*student.model.glob("model*.safetensors"))}
    if job.url:
        return found | {"teacher_parameters": None, "speedup": None}
    options, examples = plain, None
    if teacher.is_instructed:
        prompt, examples = job.keys.get("teacher.prompt") or "", job.examples
        options = LabelOptions("", job.max_new_tokens, prompt, choices=job.choices, schema=job.schema)
    theirs = measure(recipe_for("distill", teacher.name, teacher.keys(read), read), test, rows, options, examples)
    return found | {"teacher_parameters": theirs["parameters"], "speedup": theirs["seconds"] / ours["seconds"]}
