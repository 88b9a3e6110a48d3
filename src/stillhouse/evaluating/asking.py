"""Replies to score, from a model that is asked as `label` asks: a served one, or one with a teacher's instructions."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from stillhouse.caching.store import digest
from stillhouse.data.records import Problem
from stillhouse.errors import StillhouseError
from stillhouse.labelling.answering import Answerer, answer_all
from stillhouse.labelling.inputs import Inputs, check_problems
from stillhouse.labelling.journal import Journal
from stillhouse.labelling.served import ServedModel
from stillhouse.tasks.labeller import Fields, Label, Question, QuestionReader
from stillhouse.tasks.text.grading import Answer

log = logging.getLogger(__name__)

Questions = list[tuple[str, Question]]


def questions_of(data: str, reader: QuestionReader, need_references: bool) -> tuple[Questions, int]:
    """Each row's last reply and its earlier ones that call a tool, and the number of rows that give none."""
    inputs, questions, problems, rows = Inputs(data, reader), Questions(), list[Problem](), 0
    for item in inputs:
        rows += 1
        if isinstance(item, Problem):
            problems.append(item)
        elif need_references and not has_reference(item[1]):
            problems.append(Problem(item[1].record.file, item[1].record.line, "it has no answer to compare with"))
        else:
            questions += [*((inputs.key(one), one) for one in _earlier_calls(item[1])), item]
    if unusable := check_problems("DATA", problems, rows, reader.recipe.data.max_unusable):
        log.warning(unusable)
    return questions, len(problems)


def has_reference(question: Question) -> bool:
    return bool(question.reference or question.reference_calls)


def ask(model: Answerer, questions: Questions, beside: Path | None, title: str) -> dict[str, Label]:
    """By key. A server's answers are kept in a journal `beside` that file, so that none is paid for twice."""
    options, recipe = model.reader.options, model.reader.recipe
    settings = options.settings() | recipe.model_dump(mode="json", include={"vision": True, "data": {"tasks"}})
    settings |= {"server.options": recipe.server.options}
    name = digest([recipe.model.name, recipe.model.url, settings])[:8]
    with _journal(beside if isinstance(model, ServedModel) else None, name) as journal, model.started(journal):
        journal.begin(settings, model.identity)
        due = {key: question for key, question in questions if key not in journal.places}
        answer_all(model, due.items(), options, journal, title, len(due))
        # A request that the server will never take, such as one that is too long, is an unusable row.
        refused = model.refused if isinstance(model, ServedModel) else set()
        if failed := [reason for key, reason in model.failed.items() if key not in refused]:
            again = "Run the same command again" if beside else "With --predictions, a second run asks only for those"
            raise StillhouseError(
                f"{len(failed):,} requests got no answer ({failed[0]}), and a score "
                f"without them would mislead. {again}."
            )
        if refused:
            log.warning(f"The server refused {len(refused):,} requests ({model.failed[min(refused)]}).")
        labels = {key: Label(problem=model.failed[key]) for key in refused}
        return labels | {key: journal.labels(key)[0] for key, _ in questions if key not in refused}


def answer_to(question: Question, said: Label, truth: Label | None = None) -> Answer:
    """Against the row's own reference, or else against `truth`, another model's reply. A refusal is an empty reply."""
    reference = truth.text if truth else question.reference or ""
    wanted = truth.fields.get("tool_calls", []) if truth else question.reference_calls
    prompt = _as_text(question.asked["messages"])
    return Answer(reference, said.text, said.ended, wanted, said.fields.get("tool_calls", []), prompt)


@contextmanager
def _journal(beside: Path | None, name: str) -> Iterator[Journal]:
    with TemporaryDirectory(prefix="stillhouse-") as folder:
        journal = Journal(beside.with_name(f"{beside.name}.{name}") if beside else Path(folder) / name)
        with journal.claimed():
            yield journal


def _earlier_calls(question: Question) -> Iterator[Question]:
    messages = question.asked["messages"]
    for turn, message in enumerate(messages):
        if turn and message.get("tool_calls"):
            asked = question.asked | {"messages": messages[:turn]}
            yield replace(question, asked=asked, reference=message["content"], reference_calls=message["tool_calls"])


def _as_text(messages: Sequence[Fields]) -> str:
    def words(content: str | list[Fields]) -> str:
        return content if isinstance(content, str) else "".join(one.get("text", f"[{one['type']}]") for one in content)

    if len(messages) == 1:
        return words(messages[0]["content"])
    return "\n".join(f"{message['role']}: {words(message['content'])}" for message in messages)
