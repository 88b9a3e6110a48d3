"""Has a model, local or served, answer questions into the journal."""

import logging
from collections.abc import Iterable

from stillhouse.labelling.journal import Journal
from stillhouse.labelling.local import LocalModel
from stillhouse.labelling.served import ServedModel
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import Question
from stillhouse.terminal import progress

log = logging.getLogger(__name__)


Answerer = LocalModel | ServedModel


def answer_all(
    teacher: Answerer,
    questions: Iterable[tuple[str, Question]],
    options: LabelOptions,
    journal: Journal,
    title: str,
    total: int,
) -> None:
    done, told = 0, set[str]()
    with progress(title, total) as advance:
        for answers in teacher.answer(questions, options):
            journal.add(answers.items())
            advance(done := done + len(answers), teacher.remark())
            for notice in sorted(teacher.reader.notices - told):
                log.warning(notice)
            told |= teacher.reader.notices
