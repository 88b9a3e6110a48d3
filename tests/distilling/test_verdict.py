import numpy as np
import pytest
from scipy import stats

from stillhouse import StillhouseError
from stillhouse.commands.distill.judging import summary
from stillhouse.distilling.verdict import Circumstances, compare, decide


def rows(values, metric="accuracy"):
    return [{"line": line, "scores": {metric: float(value)}} for line, value in enumerate(values)]


def verdict(student, teacher, baseline=0.1, metric="accuracy", **metrics):
    found = compare(metric, rows(student, metric), rows(teacher, metric))
    return decide(found, baseline, 0.97, Circumstances(metrics, 5000, False, False, True))


TEACHER = np.arange(2000) % 10 > 0


def test_the_interval_is_the_paired_bootstraps():
    student = TEACHER ^ (np.random.default_rng(0).random(2000) < 0.05)
    theirs = stats.bootstrap(
        (student, TEACHER), lambda a, b, axis: a.mean(axis) / b.mean(axis), paired=True, method="percentile", rng=1
    )
    found = compare("accuracy", rows(student), rows(TEACHER))
    assert found.kept == pytest.approx(student.sum() / TEACHER.sum())
    assert found.kept_interval == pytest.approx(list(theirs.confidence_interval), abs=2e-3)


def test_the_three_verdicts():
    def losing(count):
        return TEACHER & (np.arange(2000) >= count)

    assert verdict(losing(20), TEACHER) == ("ship", None)
    assert verdict(losing(200), TEACHER)[0] == "not yet"
    assert verdict(losing(60), TEACHER)[0] == "too few rows to tell"
    for count in (10, 50):  # the same answers, which a bootstrap alone would take for certainty
        assert verdict(TEACHER[:count], TEACHER[:count])[0] == "too few rows to tell"
    assert verdict(np.zeros(10), np.ones(10))[0] == "too few rows to tell"


def test_rows_that_the_metric_does_not_apply_to_are_no_evidence():
    calls = rows([1] * 40, "call_accuracy") + rows([1] * 160, "rouge_l")[40:]
    found = compare("call_accuracy", calls, calls)
    assert (found.rows, found.kept_interval[0]) == (40, 1 - 3 / 40)
    with pytest.raises(StillhouseError, match="from both models"):  # and not a teacher that scores 0
        compare("call_accuracy", calls, rows([1] * 160, "rouge_l"))


def test_matching_a_useless_teacher_or_looping_does_not_ship():
    assert "teacher is itself" in verdict(TEACHER, TEACHER, baseline=0.9)[1]
    assert "loops" in verdict(TEACHER, TEACHER, repetition=0.6, reference_repetition=0.0)[1]


def test_no_share_is_given_of_a_teacher_that_is_no_better_than_the_baseline():
    found = {"verdict": "ship", "metric": "accuracy", "rows": 90, "score": 0.8, "teacher_score": 0.01, "kept": 80.0}
    found |= {"kept_interval": [50, 120], "keep": 0.97, "against": "references", "teacher_cut_short": False}
    assert "%" not in summary(found | {"baseline_score": 0.03})
    assert "keeps 8000.0%" in summary(found | {"baseline_score": 0.001})


def test_a_lower_error_rate_is_better():
    assert verdict([0.05] * 500, [0.06] * 500, baseline=1.0, metric="wer")[0] == "ship"
    assert verdict([0.2] * 500, [0.06] * 500, baseline=1.0, metric="wer")[0] == "not yet"
