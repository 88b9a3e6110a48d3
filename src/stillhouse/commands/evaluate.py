"""`eval`: a model's scores on data, be it local or served."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.commands.label import READ
from stillhouse.commands.surroundings import command
from stillhouse.commands.use import PREDICT, SERVED, recipe_for
from stillhouse.config.engine import launcher_number
from stillhouse.config.loading import Overrides, flat_overrides, load_recipe
from stillhouse.config.schema import Recipe
from stillhouse.config.server import server_keys_for
from stillhouse.config.text import TextSection
from stillhouse.data.example import Example
from stillhouse.data.in_memory import data_files
from stillhouse.data.splits import check_usable, with_absolute_data
from stillhouse.engines import join_world
from stillhouse.errors import InputError
from stillhouse.evaluating.asking import answer_to, ask, has_reference, questions_of
from stillhouse.evaluating.by_task import predictions_of
from stillhouse.evaluating.judge import METRIC, Judge
from stillhouse.evaluating.predictions import Predictions, checked_path, reply_predictions, write_predictions
from stillhouse.evaluating.states import state_scores
from stillhouse.labelling.answering import Answerer
from stillhouse.labelling.given import input_keys, read_choices, read_examples
from stillhouse.labelling.local import LocalModel
from stillhouse.labelling.served import ServedModel
from stillhouse.models.rna.mrna2vec import CodonConfig
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.text.grading import Grader
from stillhouse.tasks.text.scoring import SCORES, score_replies
from stillhouse.tasks.text.structured import JsonSchema
from stillhouse.training.build import assemble, indexed, resolve_run
from stillhouse.training.validation import validate

log = logging.getLogger(__name__)

EVAL = (*PREDICT, "text.*", "teacher.*", "teachers", "loss.hidden*")
Keys = dict[str, Any]


def evaluate(
    model: str | Path,
    data: Any,
    overrides: Overrides = (),
    *,
    predictions: str | Path | None = None,
    choices: str | Path | Sequence[str] | None = None,
    schema: str | Path | Mapping[str, Any] | None = None,
    examples: Any = None,
    judge: str | None = None,
    judge_url: str | None = None,
) -> dict[str, Any]:
    """Scores a hub id, a model or adapter folder, or a served model. Overrides are recipe keys, such as `teacher.name`.

    `predictions` is a file for every answer and its scores. `choices`, `schema` and `examples` instruct the model as
    in `label`. `judge` is a model at `judge_url`, which compares each reply with its reference.
    """
    keys, path = flat_overrides(overrides), None if predictions is None else checked_path(predictions)
    if bool(judge) != bool(judge_url):
        raise InputError("--judge and --judge-url name a model and its server. Give both.")
    served_at = keys.get("teacher.url") or keys.get("model.url")
    server = _taken(keys, "server.") if served_at or judge else {}
    of_judge = server_keys_for("judge", judge_url, server, served_at)
    judging = Judge(load_recipe({"model.name": judge, "model.url": judge_url}, of_judge)) if judge else None
    is_instructed = any(one is not None for one in (choices, schema, examples)) or (
        "teacher.prompt" in keys and "teacher.name" not in keys
    )
    found: Predictions | None
    with command("eval"), data_files(data, examples) as (data, examples):
        if served_at or is_instructed:
            options = LabelOptions(
                teacher_prompt=str(keys.pop("teacher.prompt", None) or "").strip(),
                choices=[] if choices is None else read_choices(choices),
                schema=None if schema is None else JsonSchema(schema, "--schema"),
            )
            metrics, found = _by_asking(model, data, keys, server, options, examples, path)
        else:
            metrics, found = _by_validation(model, data, keys, bool(path), bool(judge))
        if found and not launcher_number("RANK"):
            metrics |= judging(found.rows, path) if judging else {}
            if path:
                write_predictions(found.rows, path)
                metrics = found.metrics() | metrics | ({"metric": METRIC} if judging else {})
    return metrics


def _by_validation(
    model: str | Path, data: str, keys: Keys, predicts: bool, judged: bool
) -> tuple[dict[str, Any], Predictions | None]:
    recipe = with_absolute_data(load_recipe(recipe_for("eval", model, keys, EVAL), {"data.validation": data}))
    with join_world(recipe) as world:
        run = resolve_run(recipe)
        if "generate" not in recipe.text.model_fields_set:  # only now: `text` keys are refused for other models
            run.task.derive({"text.generate": True})
        if judged and not (run.task.name == "text" and run.recipe.text.generate):
            raise InputError("--judge compares the replies that a text model generates. Remove it.")
        with indexed(run, validation_key="DATA") as splits:
            check_usable(splits, recipe.data.max_unusable, None)
            scored: list[Example] = []
            answers: list[Any] = []

            def keep(examples: list[Example], given: list[Any]) -> None:
                scored[:], answers[:] = examples, given

            trainer = assemble(run, world, splits)
            metrics = validate(trainer, next(iter(splits.validation)), on_answers=keep) or {}
            if run.task.teacher and isinstance(run.task.teacher.config, CodonConfig):
                metrics |= state_scores(trainer)
            if judged and not any(answers):
                raise InputError("--judge: DATA has no replies to compare, only documents. Remove the flag.")
            found = predictions_of(trainer, scored, answers) if predicts or judged else None
            facts = [store.facts for store in splits.stores.values()]
    counts = {"skipped": sum(one["unusable"] for one in facts), "cut": sum(one["cut"] for one in facts)}
    return metrics | counts, found


def _by_asking(
    name: str | Path,
    data: str,
    keys: Keys,
    server: Keys,
    options: LabelOptions,
    examples: str | None,
    path: Path | None,
) -> tuple[dict[str, Any], Predictions]:
    """With `teacher.url`, the instructions are that teacher's, and rows without an answer are scored against its."""
    settings = load_recipe({"model.name": str(name)}, _taken(keys, "text.")).text
    options = replace(options, max_new_tokens=settings.max_new_tokens)
    of_model = server_keys_for("student", keys.get("model.url"), server, keys.get("teacher.url"))
    teacher = _served_teacher(keys, server, options)
    recipe = recipe_for("eval", name, keys | (of_model if keys.get("model.url") else {}), READ, served=SERVED)
    model = _answerer(recipe, LabelOptions(max_new_tokens=settings.max_new_tokens) if teacher else options)
    instructed = (teacher or model).reader
    if examples:
        instructed.take(replace(options, examples=read_examples(examples, instructed)))

    questions, skipped = questions_of(data, model.reader, need_references=teacher is None)
    shown = input_keys(examples, "--examples", instructed) if examples else set()
    if copies := sum(key in shown for key, _ in questions):
        if copies == len(questions):
            raise InputError("--examples: every row of DATA is among them, with its answer. Score other rows.")
        log.warning(f"{copies:,} rows of DATA are among --examples, which show their answers. They are not scored.")
        questions, skipped = [item for item in questions if item[0] not in shown], skipped + copies
    said = ask(model, questions, path, "Scoring")
    teacher_said = ask(teacher, questions, path, "Scoring the teacher") if teacher else {}
    usable = [
        (key, one) for key, one in questions if not (said[key].problem or (teacher_said and teacher_said[key].problem))
    ]
    if not usable:
        reason = next(label.problem for label in (*said.values(), *teacher_said.values()) if label.problem)
        raise InputError(f"DATA: no row could be answered, as {reason}. Fix the rows.")
    has_references = any(has_reference(question) for _, question in usable)
    usable = [(key, question) for key, question in usable if has_reference(question) == has_references]
    answers = [
        answer_to(question, said[key], None if has_references else teacher_said[key]) for key, question in usable
    ]
    metrics = score_replies([one.asked.get("task", "") for _, one in usable], answers, settings, options.choices)
    if teacher:
        metrics |= _beside_teacher(usable, said, teacher_said, settings, options.choices, has_references)
    metrics |= {"skipped": skipped + len(questions) - len(usable)}
    for prefix, one in {"": model, "teacher_": teacher}.items():
        metrics |= {f"{prefix}server_tokens": one.totals()["tokens"]} if isinstance(one, ServedModel) else {}
    return metrics, reply_predictions([one.record for _, one in usable], answers, settings, options.choices)


def _served_teacher(keys: Keys, server: Keys, options: LabelOptions) -> ServedModel | None:
    if not keys.get("teacher.url"):
        return None
    teacher = load_recipe({"model.name": "unused"}, _taken(keys, "teacher.")).teacher
    assert teacher
    rows = {key: value for key, value in keys.items() if key.startswith(("data.task", "vision."))}
    recipe = load_recipe({"model.name": teacher.name, "model.url": teacher.url}, server | rows)
    return ServedModel(recipe, options, key="teacher.url")


def _answerer(recipe: Recipe, options: LabelOptions) -> Answerer:
    if recipe.model.url:
        return ServedModel(recipe, options)
    model = LocalModel(recipe, options)
    if model.task.name not in ("text", "vision"):
        raise InputError(f"teacher.url: a {model.task.name} model writes no replies to compare. Remove the key.")
    return model


def _beside_teacher(
    questions: Any, said: Keys, teacher_said: Keys, settings: TextSection, choices: Sequence[str], has_references: bool
) -> dict[str, Any]:
    """`agreement` is the main metric, with the teacher's replies in place of the references."""
    agreeing = Grader([answer_to(one, said[key], teacher_said[key]) for key, one in questions], settings, choices)
    metrics = {"against": "references" if has_references else "teacher"}
    metrics |= {"agreement": agreeing.metrics()[agreeing.metric]}
    if has_references:
        theirs = Grader([answer_to(one, teacher_said[key]) for key, one in questions], settings, choices).metrics()
        metrics |= {f"teacher_{name}": value for name, value in theirs.items() if name in SCORES}
    return metrics


def _taken(keys: Keys, prefix: str) -> Keys:
    """Moves the keys of one section out of `keys`."""
    return {key: keys.pop(key) for key in list(keys) if key.startswith(prefix)}
