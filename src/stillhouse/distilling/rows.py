"""Reads the job's rows, and holds out the test and validation sets before any model has seen them."""

import hashlib
import json
import logging
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from stillhouse.config.loading import load_recipe
from stillhouse.data import media
from stillhouse.data.columns import missing_column, renamed, without
from stillhouse.data.example import Example, group_of
from stillhouse.data.readers import reader_for
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.switches import SPLIT_WORDS, split_of
from stillhouse.data.words import words
from stillhouse.distilling.job import TASK, Job
from stillhouse.distilling.naming import Names, stored_names, under_known_names, with_class_names
from stillhouse.errors import InputError
from stillhouse.labelling.given import read_questions
from stillhouse.labelling.inputs import Inputs, check_problems
from stillhouse.run.files import replacing
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.inputs import by_line
from stillhouse.tasks.label_options import LabelOptions
from stillhouse.tasks.labeller import SPLIT_BY_KEY, Fields, Question, labeller_for
from stillhouse.tasks.text.formats import read_chat
from stillhouse.tasks.text.questions import answered
from stillhouse.tasks.vision.labelling import ChatReader

log = logging.getLogger(__name__)

# The most rows that are held out. Generating takes far longer than classifying.
TEST_ROWS, VALIDATION_ROWS = {False: 2000, True: 500}, {False: 500, True: 100}
ENOUGH_ANSWERS = 90  # with fewer, a third of them would be too small a test set
FILE_NAME = re.compile(r"[^\n]*\.\w{2,5}\s*")
REPLY_TOKENS, MEDIA_TOKENS = 64, 800  # guesses, for the estimate


@dataclass
class Row:
    fields: Fields
    group: int  # rows with the same input, which stay on one side
    answered: bool
    size: int  # in tokens
    texts: list[str] = field(default_factory=list)  # an embedding model's
    labels: list[str] = field(default_factory=list)  # its classes or tags
    split: str | None = None  # where a column of its own puts it
    named_group: int | None = None  # from `data.group_by`; its rows stay on one side too

    @property
    def unit(self) -> int:
        """What is held out whole."""
        return self.group if self.named_group is None else self.named_group


@dataclass
class Sets:
    """Each of the two held-out sets has answers in all its rows, or in none."""

    test: list[Row]
    validation: list[Row]
    given: list[Row]  # training rows with an answer
    inputs: list[Row]  # and those without

    def named(self) -> dict[str, list[Row]]:
        return dict(vars(self))

    def labels(self) -> list[str]:
        """Without the test rows', which must choose nothing."""
        return sorted({label for row in self.validation + self.given for label in row.labels})

    def digest(self) -> str:
        found = hashlib.blake2b(digest_size=16)
        for name, rows in self.named().items():
            for row in rows:
                found.update(json.dumps([name, row.fields], default=_spelt).encode())
        return found.hexdigest()


def read_sets(job: Job) -> Sets:
    classes: Names = {}
    rows = _read(job, job.data, "DATA", classes) + (_read(job, job.inputs, "--inputs", classes) if job.inputs else [])
    named = {"test": (job.test, "--test"), "validation": (job.keys.get("data.validation"), "data.validation")}
    held: dict[str, list[Row]] = {}
    shown = _example_groups(job)
    for name, (spec, key) in named.items():
        marked, own = [row for row in rows if row.split == name], _own_split(job.data, name)
        if marked and (spec or own) and str(spec) != job.data:
            log.warning(f"{len(marked):,} rows are marked as {name} rows, and are left out for those of {spec or own}.")
        if spec and own and str(spec) != job.data and Path(spec).expanduser().resolve() != own.resolve():
            log.warning(f"{own} is not read, as {key} names the {name} rows.")
        spec = own if own and (not spec or str(spec) == job.data) else spec
        found = _read(job, str(spec), key, classes) if spec else marked
        if spec and any(row.split == name for row in found):
            found = [row for row in found if row.split == name]
        found = _unshown(found, shown, name)
        held[name] = [row for row in found if row.answered] or found
        if unanswered := len(found) - len(held[name]):
            log.warning(f"{unanswered:,} of the {len(found):,} {name} rows have no answer, and are left out.")
    rows = [row for row in rows if row.split in (None, "train")]
    rows, held["validation"] = _apart(rows, held["test"]), _apart(held["validation"], held["test"])
    rows = _apart(rows, held["validation"])
    for name, most, share in (("test", TEST_ROWS, 1 / 5), ("validation", VALIDATION_ROWS, 1 / 10)):
        if not held[name]:
            held[name] = _drawn([row for row in rows if row.group not in shown], share, most[job.writes])
            rows = _apart(rows, held[name], quietly=True)
        if not (rows and held[name]):
            raise InputError("DATA has too few different rows to hold some out and train on the rest. Add more.")
    given, inputs = ([row for row in rows if row.answered == side] for side in (True, False))
    return Sets(held["test"], held["validation"], given, inputs)


def write_rows(rows: Iterable[Fields], path: Path) -> None:
    """Media that a row holds as bytes become files beside it."""

    def named(value: Any) -> Any:
        if not isinstance(value, bytes):
            return _spelt(value)
        if not (file := path.parent / "media" / _spelt(value)).exists():
            file.parent.mkdir(exist_ok=True)
            with replacing(file) as aside:
                aside.write_bytes(value)
        return str(file)

    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as aside, aside.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(json.dumps(row, ensure_ascii=False, default=named) + "\n" for row in rows)


def _spelt(value: Any) -> Any:
    return hashlib.sha256(value).hexdigest() if isinstance(value, bytes) else str(value)


def _own_split(spec: str, name: str) -> Path | None:
    """The folder or file of that split, where DATA is a folder that has one beside its `train`."""
    root = Path(os.path.expanduser(spec))  # noqa: PTH111  (pathlib's raises for an unknown ~user)
    parts = [path for path in sorted(root.iterdir()) if path.is_dir() or reader_for(path)] if root.is_dir() else []
    train, found = (
        [path for path in parts if path.name.partition(".")[0].lower() in SPLIT_WORDS[one]] for one in ("train", name)
    )
    return found[0] if train and found else None


def _example_groups(job: Job) -> set[int]:
    """Of the rows whose answers the teacher reads in its prompt."""
    if not job.examples:
        return set()
    reader = ChatReader(load_recipe({"model.name": job.teacher}), LabelOptions(choices=job.choices))
    return {_for_writer(job, one.record, one).group for one in read_questions(job.examples, "--examples", reader)}


def _unshown(held: list[Row], shown: set[int], name: str) -> list[Row]:
    kept = [row for row in held if row.group not in shown]
    if held and not kept:
        raise InputError(f"--examples: every {name} row is among them, with its answer. Show the teacher other rows.")
    if len(kept) < len(held):
        log.warning(f"{len(held) - len(kept):,} {name} rows are among --examples, and are left out.")
    return kept


def _drawn(rows: list[Row], share: float, most: int) -> list[Row]:
    """Whole groups in the order of their hashes, from the rows with answers if there are enough of those."""
    given, inputs = ([row for row in rows if row.answered == side] for side in (True, False))
    pool = given if len(given) >= min(ENOUGH_ANSWERS, len(inputs)) and given else inputs
    if pool is given and len(inputs) >= len(given):  # the teacher can make up for the answers that training loses
        share *= 5 / 3
    wanted, sizes = min(most, max(1, round(share * len(pool)))), Counter(row.unit for row in pool)
    largest, chosen, count = max(wanted, min(sizes.values(), default=0)), set(), 0
    for group in sorted(sizes):
        if count < wanted and sizes[group] <= largest:  # one common opening must not take most of the data with it
            chosen.add(group)
            count += sizes[group]
    return [row for row in pool if row.unit in chosen]


def _apart(rows: list[Row], held: list[Row], quietly: bool = False) -> list[Row]:
    """Without copies of held-out inputs. A bare sentence is a copy of any pair that has it."""
    taken = {row.group for row in held} | {_group(text) for row in held for text in row.texts}
    units = {row.unit for row in held}  # between two rows that both name their group, that alone decides
    kept = [row for row in rows if not {row.unit, row.group} & units and row.unit not in taken]
    if len(kept) < len(rows) and not quietly:
        log.warning(f"{len(rows) - len(kept):,} rows have the input or the group of a held-out row, and are left out.")
    return kept


def _group(text: str) -> int:
    return group_of(" ".join(words(text)) or text)


def _read(job: Job, spec: str, key: str, classes: Names) -> list[Row]:
    """Adds the file's own names to `classes`, since the numbers in the job's other files mean the same."""
    task, data = job.task, job.recipe.data
    if job.writes:
        inputs = Inputs(spec, labeller_for(task, LabelOptions(choices=job.choices)), key)
        source, records = inputs.source, inputs.records()
    else:
        source = task.open(spec, key, SPLIT_BY_KEY.get(key, "train"))
        records = by_line(source, lambda line: {"text": line})
        classes |= stored_names(job, source)
    problems: list[Problem] = []
    usable, splits, groups, lacking = [], [], [], []
    for record in records:
        if isinstance(record, Problem):
            problems.append(record)
            continue
        names = (str(record.fields.get(name.strip().lower()) or "").strip() for name in data.group_by)
        groups.append(next(filter(None, names), ""))
        lacking.append(missing_column(record.fields, data.columns))
        # Rows without an answer lack its column.
        present = {ours: name for ours, name in data.columns.items() if name.strip().lower() in record.fields}
        record = without(renamed(with_class_names(record, classes), present), data.ignore)
        column, split = split_of({n: v for n, v in record.fields.items() if n not in task.fields}) or ("", None)
        fields = {name: value for name, value in record.fields.items() if name != column}
        usable.append(replace(record, fields=fields | ({"task": TASK} if job.prompt else {})))
        splits.append(split)
    if key == "DATA" and usable and all(lacking) and (ours := lacking[0]):
        raise InputError(
            f"data.columns.{ours}: the rows have no column '{data.columns[ours]}'. The first has: "
            f"{', '.join(list(usable[0].fields)[:20])}."
        )
    if data.group_by and usable and key == "DATA" and not any(groups):
        raise InputError(f"data.group_by: no row has the field {' or '.join(data.group_by)}. Check its spelling.")

    rows = []
    for record, row, split, group in zip(usable, _described(job, usable), splits, groups, strict=True):
        if isinstance(row, str):
            problems.append(Problem(record.file, record.line, row))
            continue
        row.fields = _located(row.fields, record.file, source) if _has_media(job) else row.fields
        rows.append(replace(row, split=split, named_group=group_of(group) if group else None))
    if unusable := check_problems(key, problems, len(rows) + len(problems), data.max_unusable):
        log.warning(f"{unusable} They are left out.")
    return rows


def _has_media(job: Job) -> bool:
    return job.task.name in ("speech", "vision") or getattr(job.task, "medium", "text") != "text"


def _described(job: Job, records: Sequence[Record]) -> Iterator[Row | str]:
    """Each record as a row, or the reason why it is none."""
    task = job.task
    if isinstance(task, HeadTask):
        for record, columns in task.with_columns(records, labelled=True):
            try:
                examples = [one for one in task.examples(record, columns) if isinstance(one, Example)]
            except UnusableRow as reason:
                yield str(reason)
            else:
                yield _for_head(job, task, record, columns, examples)
    elif job.writes:
        reader = labeller_for(task, LabelOptions(choices=job.choices))
        for record in records:
            try:
                yield _for_writer(job, record, reader.questions(record)[0])
            except UnusableRow as reason:
                yield str(reason)
    else:  # a document or a sequence is its own answer
        for record in records:
            content = max((value for value in record.fields.values() if isinstance(value, str)), key=len, default="")
            size = len(content) if task.name == "masked" else len(content) // 4
            yield Row(record.fields, _group(content or str(record.fields)), True, size)


def _for_head(job: Job, task: HeadTask, record: Record, columns: Columns, examples: list[Example]) -> Row:
    details, size, inputs = examples[0].details, sum(example.size for example in examples), columns.inputs
    row = Row(under_known_names(record.fields, columns, task), examples[0].group, "label" in details, size)
    texts = details.get("texts", [])
    row.group = _group(texts[0]) if len(texts) == len(examples) == 1 else row.group
    row.texts = texts if job.head == "embed" else []
    if row.answered and job.head in ("classify", "tag"):
        row.labels = [details["label"]] if isinstance(details["label"], str) else list(details["label"])
    if job.teacher_chooses:  # both models must find the input and the label
        if len(inputs) > 1 or len(row.labels) > 1 or task.medium == "audio":
            raise InputError(
                "TEACHER: a language model can only name one class for one text or image. Name a classifier as the "
                "teacher, or leave out --student to give this one a head."
            )
        row.fields = {task.medium: record.fields[inputs[0]]} | ({"label": row.labels[0]} if row.labels else {})
    return row


def _for_writer(job: Job, record: Record, question: Question) -> Row:
    is_answered = bool(question.reference or question.reference_calls)
    if job.task.name == "speech":  # the parts of a recording stay together
        group = group_of(_spelt(question.asked["audio"]))
        return Row(record.fields, group, is_answered or bool(record.fields.get("subtitles")), MEDIA_TOKENS)
    messages = question.asked["messages"]
    opening = next((message for message in messages if message["role"] == "user"), messages[0])["content"]
    if isinstance(opening, list):  # so do the questions about one image
        shown = next((part[part["type"]] for part in opening if part["type"] != "text"), opening)
        return Row(record.fields, group_of(json.dumps(shown, default=_spelt)), is_answered, MEDIA_TOKENS)
    fields = record.fields
    if is_answered and not _is_chat(fields):  # such as a text with a label, which is one of the choices
        fields = question.rest | answered(question.asked, question.reference or "")
    size = question.size // 4 + (len(question.reference or "") // 4 if is_answered else REPLY_TOKENS)
    return Row(fields, _group(opening), is_answered, size)


def _is_chat(fields: Fields) -> bool:
    try:
        return read_chat(fields) is not None
    except UnusableRow:
        return False


def _located(value: Any, manifest: str, source: Any) -> Any:
    """With absolute paths, since the row moves to another folder."""
    if isinstance(value, dict):
        if isinstance(value.get("bytes"), bytes):  # as `datasets` stores media
            return value["bytes"]
        return {name: _located(item, manifest, source) for name, item in value.items()}
    if isinstance(value, list):
        return [_located(item, manifest, source) for item in value]
    if isinstance(value, str) and FILE_NAME.fullmatch(value):
        try:
            return str(media.find(value, manifest, getattr(source, "subfolders", ())))
        except UnusableRow:  # it is text that ends like a file's name
            return value
    return value
