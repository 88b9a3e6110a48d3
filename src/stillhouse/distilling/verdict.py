"""Whether to ship: the share of the teacher's score that the student keeps, with a paired bootstrap over test rows."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from stillhouse.errors import StillhouseError
from stillhouse.evaluating.judge import METRIC as JUDGED
from stillhouse.evaluating.predictions import Row, counts_of
from stillhouse.reporting.loops import OVER_REFERENCES
from stillhouse.tasks.heads.scores import spearman

SHIP, NOT_YET, TOO_FEW = "ship", "not yet", "too few rows to tell"
LEAST_ROWS, RESAMPLES = 30, 1000
FEW_INPUTS = 2000

Statistic = Callable[[np.ndarray], float]  # a model's score on the rows with these numbers


@dataclass
class Comparison:
    metric: str
    rows: int
    score: float
    teacher_score: float
    kept: float | None  # None where the teacher scores nothing
    kept_interval: list[float] | None  # 95%
    score_interval: list[float]


@dataclass
class Circumstances:
    """What the remedy goes by."""

    metrics: dict[str, Any]  # the student's, from `eval`
    training_rows: int
    was_cut_short: bool  # by --minutes
    overfitted: bool  # its best validation was in the first half of its training
    is_pruned: bool


def quality(metric: str, score: float) -> float:
    """Higher is better, and 0 is nothing: a word error rate counts by the words that are right."""
    return max(0.0, 1 - score if metric == "wer" else score)


def compare(metric: str, student: Sequence[Row], teacher: Sequence[Row] | None) -> Comparison:
    """On the rows that both answered. Without `teacher`, its answers are the student's references."""
    sides = [_by_line(rows, metric) for rows in (student, student if teacher is None else teacher)]
    lines = sorted(sides[0].keys() & sides[1].keys())
    if metric != "spearman":  # a row that the metric does not apply to, such as one with no tool call, is no evidence
        weighed = [{line for line in lines if side[line][1]} for side in sides]
        lines = sorted(weighed[0] | weighed[1]) if all(weighed) or metric == "f1" else []
    if not lines:
        raise StillhouseError(f"No test row has a {metric} from both models, so they cannot be compared.")
    ours, theirs = (_statistic([side[line] for line in lines], metric) for side in sides)
    own = {"wer": 0.0, JUDGED: 0.5}.get(metric, 1.0)  # of a model against itself

    def scores(rows: np.ndarray) -> tuple[float, float]:
        return ours(rows), own if teacher is None else theirs(rows)

    def kept(score: float, teacher_score: float) -> float:
        return quality(metric, score) / max(quality(metric, teacher_score), 1e-9)

    random, count = np.random.default_rng(0), len(lines)
    drawn = [scores(random.integers(0, count, count)) for _ in range(RESAMPLES)]
    score, teacher_score = scores(np.arange(count))
    score_interval = np.percentile([pair[0] for pair in drawn], [2.5, 97.5]).tolist()
    if not quality(metric, teacher_score):
        return Comparison(metric, count, score, teacher_score, None, None, score_interval)
    share = kept(score, teacher_score)
    low, high = np.percentile([kept(*pair) for pair in drawn], [2.5, 97.5]).tolist()
    # The rule of three: where the models never differ, the bootstrap sees no doubt, yet 3 rows in `count` still may.
    interval = [max(0.0, min(low, share - 3 / count)), max(high, share + 3 / count)]
    return Comparison(metric, count, score, teacher_score, share, interval, score_interval)


def decide(found: Comparison, baseline: float, keep: float, facts: Circumstances) -> tuple[str, str | None]:
    """The verdict and, unless that is to ship, what to do."""
    if found.rows < LEAST_ROWS:
        least = max(LEAST_ROWS, math.ceil(3 / max(1 - keep, 0.01)))
        return TOO_FEW, f"Give more rows, or a test set with --test: at least {least:,} to test on."
    trivial = quality(found.metric, baseline)
    is_trivial = min(quality(found.metric, end) for end in found.score_interval) <= trivial
    teacher_lead = quality(found.metric, found.teacher_score) - trivial
    margin = (found.score_interval[1] - found.score_interval[0]) / 2
    if is_trivial and teacher_lead <= margin:
        return NOT_YET, (
            "The teacher is itself not clearly better than the baseline. Read its answers, and instruct it with "
            "teacher.prompt or --examples, add rows with answers for --tune-teacher, or choose a stronger one."
        )
    metrics = facts.metrics
    if metrics.get("repetition", 0) > metrics.get("reference_repetition", 1) + OVER_REFERENCES:
        return NOT_YET, f"The student loops: {metrics['repetition']:.0%} of its 4-grams are repeats. {_remedy(facts)}"
    if is_trivial:
        return NOT_YET, f"The student is not clearly better than the baseline. {_remedy(facts)}"
    if found.kept is None or found.kept_interval is None or found.kept_interval[0] >= keep:
        return SHIP, None
    low, high = found.kept_interval
    if high < keep:
        return NOT_YET, _remedy(facts)
    # An interval narrows with the root of the number of rows.
    reach = found.kept - low if found.kept >= keep else high - found.kept
    needed = found.rows * min(100.0, (reach / max(abs(found.kept - keep), 1e-9)) ** 2)
    advice = f"About {float(f'{needed:.2g}'):,.0f} test rows would tell; name them with --test."
    return TOO_FEW, advice if found.kept >= keep else f"{advice} It more likely falls short. {_remedy(facts)}"


def _remedy(facts: Circumstances) -> str:
    if facts.was_cut_short and not facts.overfitted:
        return "Its training was cut short: raise --minutes."
    if facts.overfitted or facts.training_rows < FEW_INPUTS:
        return f"It learnt from {facts.training_rows:,} rows: add more with --inputs. They need no answers."
    larger = "raise --size" if facts.is_pruned else "choose a larger --student"
    return f"It is probably too small for the job: {larger}, or train it longer with train.epochs."


def _by_line(rows: Sequence[Row], metric: str) -> dict[int, tuple[float, float]]:
    """For a correlation, each row's two numbers. Otherwise what is right and its weight, over a row's answers."""
    if metric == "spearman":
        return {row["line"]: (row["reference"], row["prediction"]) for row in rows if type(row["reference"]) is float}
    found: dict[int, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
    for row in rows:
        # A language model that names a class is right where it matches.
        own = "exact_match" if metric == "accuracy" and "exact_match" in row["scores"] else metric
        (right, weight), (earlier, total) = counts_of(row, own), found[row["line"]]
        found[row["line"]] = earlier + right, total + weight
    return dict(found)


def _statistic(pairs: Sequence[tuple[float, float]], metric: str) -> Statistic:
    first, second = np.array(pairs).T
    if metric == "spearman":
        return lambda rows: spearman(first[rows], second[rows])
    return lambda rows: float(first[rows].sum() / max(second[rows].sum(), 1e-9))
