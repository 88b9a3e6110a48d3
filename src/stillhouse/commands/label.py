"""`label`: a model's answers or transcripts for unlabelled inputs, as a file that `train` reads."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from stillhouse.commands.surroundings import command
from stillhouse.commands.use import RUNNING, SERVED, recipe_for
from stillhouse.config.loading import Overrides, flat_overrides, flatten
from stillhouse.data.example import group_of
from stillhouse.data.in_memory import data_files
from stillhouse.data.records import Problem
from stillhouse.errors import InputError, StillhouseError
from stillhouse.labelling.answering import Answerer, answer_all
from stillhouse.labelling.filters import Check, Filters, Review
from stillhouse.labelling.given import input_keys, input_text, read_choices, read_examples, read_questions
from stillhouse.labelling.inputs import Inputs, check_problems
from stillhouse.labelling.journal import Journal
from stillhouse.labelling.local import LocalModel
from stillhouse.labelling.new_inputs import NewInputs
from stillhouse.labelling.output import Output
from stillhouse.labelling.served import ServedModel
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.text.structured import JsonSchema

log = logging.getLogger(__name__)

READ = (
    *(*RUNNING, *SERVED, "engine.device", "engine.precision", "model.head", "head.*"),
    *("data.language", "data.max_length", "speech.task", "speech.normalizer", "vision.tiling"),
)
# Keys that change no answer, or only by rounding. They may differ when the work resumes.
FREE = (
    *("model.name", "model.url", "model.attention", "model.trust_", "engine.", "train.", "data.max_unusable"),
    *("speech.normalizer", "server.key_", "server.concurrency", "server.re", "server.timeout", "server.token_"),
    *("server.judge_", "server.student_"),
)


def label(
    model: str | Path,
    data: Any,
    overrides: Overrides = (),
    *,
    output: str | Path,
    prompt: str = "",
    max_new_tokens: int = 512,
    max_repetition: float = 0.5,
    min_confidence: float = 0.0,
    max_wer: float | None = None,
    choices: str | Path | Sequence[str] | None = None,
    schema: str | Path | Mapping[str, Any] | None = None,
    logprobs: int = 0,
    examples: Any = None,
    check: Check | None = None,
    retries: int = 0,
    new_inputs: int = 0,
    held_out: Any = None,
) -> dict[str, Any]:
    """Writes the model's greedy answers to `output`, and returns their counts. Called again, it resumes.

    `data`, `examples` and `held_out` are files, or lists, DataFrames or Datasets. `check` gets each row as it would be
    written, and returns True to keep it, or False or a reason to reject it.
    """
    filters = Filters(max_repetition, min_confidence, max_wer, check)
    path = Path(os.path.expanduser(output)).absolute()  # noqa: PTH111
    if path.suffix != ".jsonl":
        raise InputError(f"--output: the rows are JSON Lines, so end the name '{output}' with .jsonl.")
    if held_out is not None and not new_inputs:
        raise InputError("--held-out only keeps new inputs away from its rows. Add --new-inputs, or remove it.")
    keys = flat_overrides(overrides)
    if "teacher.url" in keys:
        raise InputError("teacher.url does not apply to label, whose MODEL is the teacher. Use model.url.")
    options = LabelOptions(
        prompt=prompt.strip(),
        max_new_tokens=max_new_tokens,
        teacher_prompt=str(keys.pop("teacher.prompt", None) or "").strip(),
        choices=[] if choices is None else read_choices(choices),
        schema=None if schema is None else JsonSchema(schema, "--schema"),
        logprobs=logprobs,
        retries=retries,
        new_inputs=new_inputs,
    )
    with command("label"), data_files(data, examples, held_out) as (data, examples, held_out):
        recipe = recipe_for("label", model, keys, READ, served=SERVED)
        changed = flatten(recipe.model_dump(mode="json", exclude_defaults=True))
        teacher = ServedModel(recipe, options, min_confidence > 0) if recipe.model.url else LocalModel(recipe, options)
        if examples:
            teacher.reader.take(options := replace(options, examples=read_examples(examples, teacher.reader)))
        if examples and held_out:
            shown = input_keys(examples, "--examples", teacher.reader)
            if shown & input_keys(held_out, "--held-out", teacher.reader):
                raise InputError("--examples: some are --held-out rows, whose answers no prompt may show. Remove them.")
        settings = {key: value for key, value in changed.items() if not key.startswith(FREE)} | options.settings()
        inputs, journal = Inputs(data, teacher.reader), Journal(path)
        writer = _new_inputs(inputs, held_out) if new_inputs else None
        settings |= {"the seeds of --new-inputs": group_of("\n".join(writer.seeds))} if writer else {}
        with journal.claimed():
            journal.check_same(settings=settings)
            _survey(inputs, journal, filters, recipe.data.max_unusable)
            with teacher.started(journal):
                journal.begin(settings, teacher.identity)
                if writer:
                    _write_inputs(teacher, writer, journal)
                    inputs.added = writer.records()
                credit = {"model": str(model)} | {key: one for key, one in teacher.identity.items() if key == "weights"}
                review = Review(inputs, journal, filters, credit)
                for retry in range(retries + 1):
                    title, total = f"Retry {retry}" if retry else "Labelling", sum(1 for _ in review.due(retry))
                    answer_all(teacher, review.due(retry), options, journal, title, total)
            files = Output(inputs, review, teacher.failed)
            metrics = files.write() | teacher.totals()
            metrics |= {"new_inputs": len(writer.kept)} if writer else {}
    counts = ", ".join(f"{name} {count:,}" for name, count in metrics["rejected"].items())
    if not metrics["kept"]:
        raise StillhouseError(f"Every row was rejected ({counts}). {files.rejected} has the answers and the reasons.")
    if counts:
        again = " The same command again asks for the failed ones." * ("failed" in metrics["rejected"])
        log.warning(f"Rejected rows ({counts}) are listed in {files.rejected}.{again}")
    return metrics


def _survey(inputs: Inputs, journal: Journal, filters: Filters, max_unusable: float) -> None:
    """Finds mistakes before the weights load, or a request is paid for."""
    keys, problems, rows, references = set(), [], 0, 0
    for item in inputs:
        rows += 1
        if Path(item.file if isinstance(item, Problem) else item[1].record.file) == journal.output:
            raise InputError(f"--output: {journal.output} is among the files of DATA. Put it in another folder.")
        if isinstance(item, Problem):
            problems.append(item)
        else:
            keys.add(item[0])
            references += bool(item[1].reference)
    check_problems("DATA", problems, rows, max_unusable)
    if filters.max_wer is not None and not references:
        raise InputError("--max-wer: no row of DATA has a reference. Name their field in data.columns, or remove it.")
    if filters.max_wer is not None and (lacking := rows - len(problems) - references):
        log.warning(f"{lacking:,} rows have no reference, so they pass --max-wer.")
    done, answered = len(keys & journal.places.keys()), sum("/" not in key for key in journal.places)
    # Rows may be added or fixed, but other data must not replace these.
    if 2 * done < answered and not inputs.reader.options.new_inputs:
        raise InputError(f"--output: {journal.output} was begun with other data. {journal.remedy}")
    if done:
        log.info(f"{done:,} of {len(keys):,} inputs are labelled already.")


def _new_inputs(inputs: Inputs, held_out: str | None) -> NewInputs:
    options = inputs.reader.options
    seeds = [input_text(item[1], options.prompt) for item in inputs if not isinstance(item, Problem)]
    avoided = read_questions(held_out, "--held-out", inputs.reader) if held_out else []
    return NewInputs(seeds, [input_text(one, options.prompt) for one in avoided], options.new_inputs)


def _write_inputs(teacher: Answerer, writer: NewInputs, journal: Journal) -> None:
    plain = LabelOptions(max_new_tokens=teacher.reader.options.max_new_tokens)
    while numbers := writer.next_numbers():
        drafts = [item for item in map(writer.question, numbers) if item[0] not in journal.places]
        answer_all(teacher, drafts, plain, journal, "Writing inputs", len(drafts))
        writer.review(numbers, journal)
    if len(writer.kept) < writer.wanted:
        log.warning(
            f"--new-inputs: only {len(writer.kept):,} of {writer.drafts:,} drafts were whole and new. Give more "
            "varied seeds, or a stronger teacher."
        )
