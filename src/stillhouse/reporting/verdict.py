"""The tables that judge a run: teacher, student before and student after, side by side, and what got worse."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, TypeGuard

from stillhouse.reporting.loops import loop_warning
from stillhouse.reporting.privacy import short_name
from stillhouse.reporting.record import TRAINING_ROWS, Metrics, Run


@dataclass(frozen=True)
class Metric:
    label: str
    direction: int  # 1: lower is better
    share: bool = True

    def text(self, value: float) -> str:
        return f"{value:.1%}" if self.share else f"{value:.3f}" if abs(value) >= 0.01 or not value else f"{value:.2g}"


# In the order of the columns: the task's own metrics come first.
METRICS = {
    "wer": Metric("Word error rate", 1),
    "cer": Metric("Character error rate", 1),
    "field_accuracy": Metric("Field accuracy", -1),
    "valid_json": Metric("Valid JSON", -1),
    "fits_schema": Metric("Fits the schema", -1),
    "number_accuracy": Metric("Right number", -1),
    "call_accuracy": Metric("Right calls", -1),
    "call_name_accuracy": Metric("Right tool", -1),
    "false_calls": Metric("Needless calls", 1),
    "exact_match": Metric("Exact match", -1),
    "spearman": Metric("Spearman", -1, share=False),
    "pearson": Metric("Pearson", -1, share=False),
    "rmse": Metric("RMSE", 1, share=False),
    "ndcg_10": Metric("nDCG@10", -1, share=False),
    "recall_1": Metric("Recall@1", -1),
    "recall_10": Metric("Recall@10", -1),
    "loss": Metric("Loss", 1, share=False),
    "bits_per_byte": Metric("Bits per byte", 1, share=False),
    "accuracy": Metric("Token accuracy", -1),
    "f1": Metric("F1", -1, share=False),
    "calibration_error": Metric("Calibration error", 1),
    "average_precision": Metric("Average precision", -1, share=False),
    "rouge_l": Metric("ROUGE-L", -1, share=False),
    "repetition": Metric("Repetition", 1),
    "forward_kl": Metric("KL from teacher", 1, share=False),
    "agreement": Metric("Agrees with teacher", -1),
    "hidden": Metric("Hidden-state error", 1, share=False),
}
HEADLINES = ("wer", "field_accuracy", "call_accuracy", "number_accuracy", "exact_match", "accuracy")
GUESSES = ("baseline_", "majority_", "chance_")


@dataclass
class Entry:
    """One model of one run."""

    run: Run
    role: str
    label: str
    name: str

    @property
    def facts(self) -> dict[str, Any]:
        return self.run.model(self.role)


@dataclass
class Cell:
    text: str = ""
    change: str = ""  # "better" or "worse" than before training


@dataclass
class Row:
    role: str
    label: str
    name: str
    cells: list[Cell]


@dataclass
class Table:
    title: str
    columns: list[tuple[str, int]]  # each label, and its direction if it has one
    rows: list[Row]
    remark: str = ""
    parts: list["Table"] = field(default_factory=list)  # by task or language


def metrics_of(runs: Sequence[Run]) -> dict[str, Metric]:
    """With those of a user's own task."""
    scores = {key: direction for run in runs for key, direction in run.findings.get("scores", {}).items()}
    answers = "accuracy" in scores or any(
        "majority_accuracy" in r.metrics("before", s) for r in runs for s in r.validation
    )
    own = {key: Metric(key, direction, share=False) for key, direction in scores.items() if key not in METRICS}
    return own | METRICS | ({"accuracy": Metric("Accuracy", -1)} if answers else {})


def entries(runs: Sequence[Run]) -> list[Entry]:
    """Teachers, then students before training, then after it. Runs that start alike share their first rows."""
    found: dict[Any, Entry] = {}
    for role in ("teacher", "before", "after"):
        for run in runs:
            model, splits = run.recipe.model, str(run.findings.get("sets", run.path))
            student = "Student" if run.teachers else "Model"
            if role == "teacher" and run.recipe.teacher:
                entry = Entry(run, role, "Teacher", short_name(run.recipe.teacher.name))
                found.setdefault((role, run.weights.get("teacher.name"), splits), entry)
            elif role == "before":
                random = model.init == "random"
                entry = Entry(run, role, f"{student} before", run.base + ", random weights" * random)
                teacher_digest = run.weights.get("teacher.name")  # its distance from the teacher is among its metrics
                start = (
                    run.weights.get("model.name"),
                    str(sorted(model.config.items())),
                    random and run.recipe.train.seed,
                )
                if len(runs) > 1:
                    entry.label = "Before"
                earlier = found.get((role, start, splits))
                if earlier and teacher_digest and earlier.run.weights.get("teacher.name") not in (None, teacher_digest):
                    found[role, start, splits, teacher_digest] = entry
                elif not earlier or teacher_digest:
                    found[role, start, splits] = entry
            elif role == "after" and run.step is not None:
                label = f"{student} after" if len(runs) == 1 else run.name
                found[role, run.path] = Entry(
                    run, role, label, f"from {run.base}, " * (len(runs) > 1) + f"step {run.step:,}"
                )
    return list(found.values())


def cost_table(runs: Sequence[Run]) -> Table | None:
    shown = {
        "parameters": ("Parameters", count),
        "bytes": ("Weights", lambda size: f"{size / 1e9:.2f} GB" if size >= 0.999e9 else f"{size / 1e6:.3g} MB"),
        "first_seconds": ("First token", lambda time: f"{time:.2f} s" if time >= 0.999 else f"{time * 1e3:.3g} ms"),
        "tokens_per_second": ("Tokens per second", lambda rate: f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}"),
    }
    if not (measured := [entry for entry in entries(runs) if entry.facts]):
        return None
    keys = [key for key in shown if any(entry.facts.get(key) for entry in measured)]
    labels = [shown[key][0] for key in keys]
    if "tokens_per_second" not in keys:
        labels = ["Time per example" if label == "First token" else label for label in labels]
    rows = []
    for one in measured:
        cells = [Cell(shown[key][1](one.facts[key]) if one.facts.get(key) else "") for key in keys]
        rows.append(Row(one.role, one.label, one.name, cells))
    remark = f"one example at a time, on {'; '.join(dict.fromkeys(one.facts['hardware'] for one in measured))}"
    if any(one.facts.get("adapter") for one in measured):
        remark += "; adapter not merged"
    return Table("Size and speed", [(label, 0) for label in labels], rows, remark)


def count(number: int) -> str:
    unit, suffix = next(pair for pair in ((1e9, "B"), (1e6, "M"), (1e3, "K"), (1, "")) if number >= pair[0] * 0.9995)
    return f"{number / unit:.3g}{suffix}"


def counted(number: float, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def set_tables(runs: Sequence[Run]) -> list[Table]:
    tables, known = [], metrics_of(runs)
    for name in dict.fromkeys(name for run in runs for name in run.validation):
        having = [run for run in runs if name in run.validation]
        models = entries(having)
        table, first = _table(name, "", models, known), having[0].metrics("before", name)
        table.remark = counted(first.get("examples", 0), "example")
        if len({str(run.findings.get("sets", {}).get(name, run.recipe.data.validation)) for run in having}) > 1:
            table.remark = "its rows or their tokens differ between these runs, so compare with care"
        for kind in ("tasks", "languages"):
            groups = dict.fromkeys(
                group for run in having for row in run.validation[name].values() for group in row.get(kind, {})
            )
            for group in groups if len(groups) > 1 else ():
                table.parts.append(_table(name, f"{kind}.{group}.", models, known))
                table.parts[-1].title = f"{name}: {kind[:-1]} {group}"
        tables.append(table)
    return tables


def _table(name: str, prefix: str, models: Sequence[Entry], known: dict[str, Metric]) -> Table:
    def numbers(run: Run, role: str) -> Metrics:
        metrics = run.metrics(role, name).items()
        return {
            key.removeprefix(prefix): value for key, value in metrics if key.startswith(prefix) and is_number(value)
        }

    found = [(entry, metrics) for entry in models if (metrics := numbers(entry.run, entry.role))]
    keys = [key for key in known if any(key in metrics for _, metrics in found)]
    rows = []
    for entry, metrics in found:
        before = numbers(entry.run, "before") if entry.role == "after" else {}
        rows.append(
            Row(entry.role, entry.label, entry.name, [_cell(known[k], metrics.get(k), before.get(k)) for k in keys])
        )
    first = numbers(models[-1].run, "before")
    guesses = [_guess(first, key) for key in keys]
    if any(guess is not None for guess in guesses):
        cells = [_cell(known[key], guess, None) for key, guess in zip(keys, guesses, strict=True)]
        rows.append(Row("guess", "Trivial guess", "without a model", cells))
    return Table(name, [(known[key].label, known[key].direction) for key in keys], rows)


def _guess(metrics: Metrics, key: str) -> float | None:
    return next((metrics[start + key] for start in GUESSES if start + key in metrics), None)


def _cell(metric: Metric, value: float | None, before: float | None) -> Cell:
    if value is None:
        return Cell()
    if before is None or metric.text(before) == metric.text(value):
        return Cell(metric.text(value))
    return Cell(metric.text(value), "worse" if metric.direction * (value - before) > 0 else "better")


def is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)


def warnings(run: Run) -> list[str]:
    """A sentence for each set or task on which the model loops, got worse, or does no better than a trivial guess."""
    known = metrics_of([run])
    found = [text for name in run.validation or [TRAINING_ROWS] if (text := loop_warning(run, name))]
    judged = ["loss", run.recipe.train.best_by, *run.findings.get("scores", ["wer", "cer"])]
    for name, rows in run.validation.items():
        before, after = run.metrics("before", name), run.metrics("after", name)
        tasks = rows.get(0, {}).get("tasks", {})
        places = {"": f"“{name}”"} | {
            f"tasks.{task}.": f"the task “{task}” of “{name}”" for task in tasks if len(tasks) > 1
        }
        for prefix, place in places.items():
            changes = []
            for key in (key for key in known if key in judged):
                old, new = before.get(prefix + key), after.get(prefix + key)
                if old is not None and _cell(known[key], new, old).change == "worse":
                    changes.append(_change(known[key], old, after[prefix + key]))
            if changes:
                found.append(f"Training made {place} worse: {', '.join(changes)}.")
            key = prefix + ("loss" if prefix + "baseline_loss" in before else "accuracy")
            metric, new = known[key.removeprefix(prefix)], after.get(key)
            guess = before.get(prefix + "baseline_loss", before.get(prefix + "majority_accuracy"))
            if (
                new is not None
                and guess
                and metric.direction * (new - guess) >= 0
                and not (metric.share and guess == 1)
            ):
                found.append(
                    f"On {place} the model does not beat a trivial guess: its {_lower(metric.label)} is "
                    f"{metric.text(new)}, and the guess has {metric.text(guess)}."
                )
    return found


def headline(run: Run) -> str:
    """The metric that matters most, on the set that picks the model, and what the student saves."""
    if run.step is None:
        return "The run has not saved a model yet."
    if not run.validation:
        return "The run has no validation set, so nothing here shows whether the model got better."
    name, known, best_by = next(iter(run.validation)), metrics_of([run]), run.recipe.train.best_by
    teacher, before, after = (run.metrics(role, name) for role in ("teacher", "before", "after"))
    # Free text is seldom matched exactly, by any model: a score that is 0 for all says nothing.
    scores = [key for key in HEADLINES if key in run.findings.get("scores", ["wer"])]
    scores = [key for key in scores if any(metrics.get(key) for metrics in (teacher, before, after))]
    wanted = [best_by] * (best_by != "loss") + scores + ["loss"]
    key = next((key for key in wanted if is_number(before.get(key)) and is_number(after.get(key))), None)
    if key is None:
        return f"The saved model, of step {run.step:,}, has not been validated."
    text = f"On “{name}”, {_change(known[key], before[key], after[key])}"
    text += f"; the teacher has {known[key].text(teacher[key])}." if is_number(teacher.get(key)) else "."
    ours, theirs = run.model("after"), run.model("teacher")
    if ours and theirs:
        text += f" The student has {ours['parameters'] / theirs['parameters']:.0%} of the teacher's parameters"
        if ours.get("tokens_per_second") and theirs.get("tokens_per_second"):
            text += f" and writes at {ours['tokens_per_second'] / theirs['tokens_per_second']:.1f} times its speed"
        text += "."
    return text


def _change(metric: Metric, old: float, new: float) -> str:
    return f"{_lower(metric.label)} went from {metric.text(old)} to {metric.text(new)}"


def _lower(label: str) -> str:
    return label[0].lower() + label[1:] if label[1:2].islower() else label
