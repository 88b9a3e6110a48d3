"""Reads what `label`'s flags name: the choices, the examples and the held-out inputs."""

import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from stillhouse.data.records import Problem
from stillhouse.decoding import open_text
from stillhouse.errors import InputError
from stillhouse.labelling.inputs import Inputs
from stillhouse.tasks.labeller import Fields, Question, QuestionReader
from stillhouse.tasks.text.structured import parse_json

MOST_EXAMPLES = 200


def read_choices(given: str | Path | Sequence[str]) -> list[str]:
    """From a list, `A,B,C`, or a file with one on each line or a JSON list."""
    if isinstance(given, str | Path) and os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113
        with open_text(Path(path)) as file:
            text = file.read()
        given = listed if isinstance(listed := parse_json(text), list) else text.split("\n")
    elif isinstance(given, str | Path):
        if "," not in str(given):
            raise InputError(f"--choices: there is no file {given}. Name one, or list the choices as A,B,C.")
        given = str(given).split(",")
    choices = [one.strip() if isinstance(one, str) else json.dumps(one) for one in given]
    choices = [one for one in choices if one]
    if len(choices) < 2:
        raise InputError("--choices: give at least two.")
    if twice := [one for one, count in Counter(choices).items() if count > 1]:
        raise InputError(f"--choices: '{twice[0]}' is there twice. Remove one.")
    return choices


def read_examples(spec: str, reader: QuestionReader) -> list[Fields]:
    """Each row's turns and its answer, as messages."""
    messages, questions = [], read_questions(spec, "--examples", reader)
    if len(questions) > MOST_EXAMPLES:
        raise InputError(
            f"--examples: {spec} has {len(questions):,} rows, and every prompt would hold them all. "
            f"Give a file of at most {MOST_EXAMPLES}."
        )
    for question in questions:
        if not (question.reference or question.reference_calls):
            raise InputError(f"--examples: {question.record.file}, line {question.record.line} has no answer. Add one.")
        messages += [message for message in question.asked["messages"] if message["role"] != "system"]
        calls = {"tool_calls": question.reference_calls} if question.reference_calls else {}
        messages.append({"role": "assistant", "content": question.reference or ""} | calls)
    return messages


def read_questions(spec: str, flag: str, reader: QuestionReader) -> list[Question]:
    questions = []
    for item in Inputs(spec, reader, flag):
        if isinstance(item, Problem):
            raise InputError(f"{flag}: {item.file}, line {item.line}: {item.reason}. Fix the row.")
        questions.append(item[1])
    if not questions:
        raise InputError(f"{flag}: {spec} has no rows. Check the file.")
    return questions


def input_text(question: Question, prompt: str) -> str:
    """The row's own words, without `--prompt`."""
    content = next((one["content"] for one in question.asked["messages"] if one["role"] == "user"), "")
    if not isinstance(content, str):
        raise InputError(f"--new-inputs writes only text, and {question.record.file} has images. Remove the flag.")
    return content.removeprefix(prompt).strip()


def input_keys(spec: str, flag: str, reader: QuestionReader) -> set[str]:
    """Rows that ask the same have the same key."""
    return {item[0] for item in Inputs(spec, reader, flag) if not isinstance(item, Problem)}
