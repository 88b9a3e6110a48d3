"""`distill`: from a teacher and inputs to a student with a verdict, by way of the other commands."""

import json
import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from stillhouse.commands.distill.judging import judged, write_verdict
from stillhouse.commands.distill.student import Student
from stillhouse.commands.distill.teacher import Teacher
from stillhouse.commands.export import FORMATS
from stillhouse.commands.surroundings import command
from stillhouse.config.engine import launcher_number
from stillhouse.config.loading import Overrides, flat_overrides, load_recipe
from stillhouse.config.server import server_keys_for
from stillhouse.data.in_memory import data_files
from stillhouse.decoding import digest
from stillhouse.distilling.job import SHARED, Job
from stillhouse.distilling.ledger import Ledger, check_own, claimed
from stillhouse.distilling.plan import Plan
from stillhouse.distilling.rows import Sets, read_sets, write_rows
from stillhouse.errors import InputError
from stillhouse.evaluating.judge import Judge
from stillhouse.labelling.given import read_choices
from stillhouse.losses.divergences import make_divergence
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.text.structured import JsonSchema

log = logging.getLogger(__name__)

# Keys that decide how the work is computed, and not its result. They may differ when it resumes.
FREE = (
    *("engine.*", "cache.*", "track.*", "server.*", "teacher.url", "*.attention", "*.trust_remote_code"),
    *("data.max_unusable", "train.micro_batch_*", "train.gradient_checkpointing", "train.save_every"),
)


def distill(
    teacher: str | Path,
    data: Any,
    overrides: Overrides = (),
    *,
    output: str | Path,
    size: str | float | None = None,
    student: str | Path | None = None,
    keep: float = 0.97,
    minutes: float | None = None,
    test: Any = None,
    inputs: Any = None,
    prompt: str = "",
    choices: str | Path | Sequence[str] | None = None,
    schema: str | Path | Mapping[str, Any] | None = None,
    examples: Any = None,
    logprobs: int = 0,
    new_inputs: int = 0,
    max_new_tokens: int = 256,
    tune_teacher: bool | None = None,
    judge: str | None = None,
    judge_url: str | None = None,
    format: str | None = None,
    quantize: str | None = None,
    plan: bool = False,
) -> dict[str, Any]:
    """Makes a student in `output`, and returns its verdict. Called again, it resumes.

    The student is the teacher pruned to `size`, by default half, or else `student`. It passes if it keeps the share
    `keep` of the teacher's score on held-out rows. `minutes` bounds the time spent training. `data`, `test`, `inputs`
    and `examples` are files, or lists, DataFrames or Datasets. With `plan`, only the plan and estimate are returned.
    """
    if not 0 < keep <= 1:
        raise InputError(f"--keep is {keep}. Give a share of the teacher's score, such as 0.97.")
    if (launcher_number("WORLD_SIZE") or 1) > 1:
        raise InputError("distill starts its own ranks. Run it without a launcher, and set engine.ranks.")
    folder, keys = Path(os.path.expanduser(output)).resolve(), flat_overrides(overrides)  # noqa: PTH111
    check_own(folder)
    judging = _judge(judge, judge_url, keys)
    with command("distill"), data_files(data, test, inputs, examples) as (data, test, inputs, examples):
        job = Job(
            str(teacher),
            data,
            keys,
            student=None if student is None else str(student),
            size=size,
            test=test,
            inputs=inputs,
            minutes=minutes,
            prompt=prompt.strip(),
            choices=[] if choices is None else read_choices(choices),
            schema=None if schema is None else JsonSchema(schema, "--schema"),
            examples=examples,
            logprobs=logprobs,
            new_inputs=new_inputs,
            max_new_tokens=max_new_tokens,
            tune_teacher=tune_teacher,
        )
        _check_options(job, judging, format, quantize)
        planned = Plan(job, sets := read_sets(job))
        shown = _announce(planned)
        if plan:
            return shown
        if judging and not (folder / "verdict.json").exists():
            Judge(load_recipe({"model.name": judge, "model.url": judge_url}, judging["server"])).check()
        with claimed(folder), _naming_teacher_url():
            ledger, own = _ledgers(job, sets, folder)
            if not ledger.stages:
                ledger.save()
                for name, rows in sets.named().items():
                    write_rows((row.fields for row in rows), folder / "rows" / f"{name}.jsonl")
            teacher_stages = Teacher(planned, ledger)
            teacher_stages.prepare()
            learner = Student(planned, teacher_stages, own)
            learner.prepare()
            verdict = judged(learner, keep, judging)
            write_verdict(verdict, folder)
            return verdict | ({"export": learner.convert(format, quantize)} if format else {})


@contextmanager
def _naming_teacher_url() -> Iterator[None]:
    """`label` and `eval` are given that address as their own model's."""
    try:
        yield
    except InputError as error:
        if not str(error).startswith("model.url:"):
            raise
        raise InputError(str(error).replace("model.url", "teacher.url", 1)) from None


def _judge(name: str | None, url: str | None, keys: dict[str, Any]) -> dict[str, Any]:
    """`evaluate`'s arguments for it, with its `server` keys. A served teacher's stay in `keys`."""
    if bool(name) != bool(url):
        raise InputError("--judge and --judge-url name a model and its server. Give both.")
    if not name:
        return {}
    served_at = keys.get("teacher.url") or keys.get("model.url")
    take = keys.get if served_at else keys.pop
    server = {key: take(key) for key in list(keys) if key.startswith("server.")}
    server = server_keys_for("judge", url, server, served_at)
    load_recipe({"model.name": name, "model.url": url}, server)
    return {"judge": name, "judge_url": url, "server": server}


def _check_options(job: Job, judging: dict[str, Any], format: str | None, quantize: str | None) -> None:
    LabelOptions("", job.max_new_tokens, "", [], job.choices, job.schema, job.logprobs, new_inputs=job.new_inputs)
    make_divergence(job.recipe.loss)
    if judging and not (job.writes and job.task.name == "text"):
        raise InputError("--judge compares the replies that a text model generates. Remove it.")
    if quantize and not format:
        raise InputError("--quantize is for an export. Add --format.")
    suited = {name: kind for name, kind in FORMATS.items() if kind.suits(job.task)}
    if format and format not in suited:
        raise InputError(f"--format: {format} is not for a {job.task.name} model. Choose {' or '.join(suited)}.")
    if format and quantize and quantize.lower() not in (types := suited[format].quantizations):
        raise InputError(f"--quantize: {format} has no type '{quantize}'. Choose {', '.join(types)}.")


def _announce(plan: Plan) -> dict[str, Any]:
    steps, estimate = plan.steps(), plan.estimate()
    listed = "".join(f"\n  {number}. {step}." for number, step in enumerate(steps, 1))
    served = f", and the server's time for {estimate['requests']:,} requests" if "requests" in estimate else ""
    log.info(f"The plan:{listed}\nA rough estimate from the models' sizes: {estimate['minutes']:,} min{served}.")
    return {"plan": steps, "rows": {name: len(rows) for name, rows in plan.sets.named().items()}} | estimate


def _ledgers(job: Job, sets: Sets, folder: Path) -> tuple[Ledger, Ledger]:
    """The teacher's, with the rows and labels, and the student's."""
    keys = {key: value for key, value in job.keys.items() if key not in job.matching(FREE)}
    keys.pop("data.validation", None)  # data counts by its content
    of_teacher = job.matching([*SHARED, "teacher.*", "head.*"], keys)
    settings = {"TEACHER": job.teacher, "the rows": sets.digest(), "model.head": job.head, **of_teacher}
    settings |= {"--choices": job.choices, "--schema": job.schema and json.dumps(job.schema.content)}
    settings |= {"--examples": job.examples and os.path.isfile(job.examples) and digest(Path(job.examples))}  # noqa: PTH113
    settings |= {"--logprobs": job.logprobs, "--new-inputs": job.new_inputs, "--max-new-tokens": job.max_new_tokens}
    settings |= {"--tune-teacher": job.tune_teacher}
    ledger = Ledger(folder, settings, "Choose another --output.")

    again = f"To try another student with the same teacher and labels, move {folder}/student and {folder}/model away."
    settings = {"--student": job.student, "--size": job.size and str(job.size), "--minutes": job.minutes}
    own = Ledger(folder / "student", settings | {key: keys[key] for key in keys if key not in of_teacher}, again)
    if (folder / "model").exists() and "trained" not in own.stages:
        raise InputError(f"--output: {folder}/model is an earlier student. Move it away.")
    return ledger, own
