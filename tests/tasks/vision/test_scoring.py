import json

import numpy as np
import pytest
from rapidfuzz.distance import Indel
from sklearn.metrics import classification_report

from stillhouse.tasks.vision.answering import _deciding_step
from stillhouse.tasks.vision.scoring import Answer, average_precision, kind_of, rouge_l, score_tasks, words
from tests import tiny


def scored(references, texts, chances=None, kind=None):
    answers = list(map(Answer, texts, chances or [0.5] * len(texts)))
    return score_tasks([""] * len(texts), references, answers, {"": kind})


@pytest.mark.parametrize(
    ("references", "kind"),
    [
        (["yes", "No.", "yes, a van skids"], "yes_no"),
        (["yes", "no"] * 5 + ["Yes it does."], "yes_no"),
        (["A van skids.", "Two cars collide."], "text"),
        (["no entry", "no parking"], "class"),
        (["night", "dawn/dusk", "3"], "class"),
        (["weather: clear; road: highway", "weather: undefined; road: city street"], "fields"),
        (["Note: a van skids on the wet road", "night"], "text"),
        ([str(number) for number in range(51)], "text"),
    ],
)
def test_the_kind_of_score_follows_from_the_references(references, kind):
    assert kind_of(references) == kind


def test_yes_and_no():
    references = ["yes. a van skids", "yes. a bus stops", "yes", "no", "no"]
    metrics = scored(references, ["Yes, a van turns.", "No.", "maybe", "yes", "no"], [0.9, 0.4, 0.2, 0.6, 0.1])
    assert metrics.pop("confusion") == {
        "no": {"no": 1, "yes": 1, "(other)": 0},
        "yes": {"no": 1, "yes": 1, "(other)": 1},
    }
    assert metrics.pop("per_class")["no"] == {"precision": 1 / 2, "recall": 1 / 2, "f1": 1 / 2, "support": 2}
    expected = {"score": "yes_no", "accuracy": 2 / 5, "majority_class": "yes", "majority_accuracy": 3 / 5}
    expected |= {"precision": 1 / 2, "recall": 1 / 3, "f1": 2 / 5, "yes_share": 3 / 5, "rouge_l": (2 / 3 + 0) / 2}
    assert metrics == pytest.approx(expected | {"average_precision": (1 + 2 / 3 + 3 / 4) / 3})


def test_without_any_yes_there_is_no_f1_or_average_precision():
    metrics = scored(["no", "no"], ["no", "no"])
    assert (metrics["accuracy"], {"f1", "average_precision"} & metrics.keys()) == (1, set())


def test_an_answer_must_name_exactly_one_class():
    references = ["cloudy", "partly_cloudy", "partly_cloudy", "clear", "clear"]
    metrics = scored(
        references, ["Partly cloudy.", "It is partly cloudy", "clear or cloudy", "unclear, not clear", "CLEAR"]
    )
    assert (metrics["accuracy"], metrics["exact_match"]) == (2 / 5, 1 / 5)
    assert [metrics["confusion"][name]["(other)"] for name in ("clear", "cloudy", "partly cloudy")] == [1, 0, 1]


def test_fields_are_scored_apart_and_undefined_ones_not_at_all():
    references = [f"weather: {w}; light: {t}" for w, t in [("clear", "night"), ("undefined", "day"), ("rainy", "day")]]
    metrics = scored(references, ["weather: rainy; light: night", "Weather: clear\nLight: day", "A rainy day."])
    weather, light = metrics["fields"]["weather"], metrics["fields"]["light"]
    assert (weather["examples"], weather["accuracy"], light["examples"], light["accuracy"]) == (2, 0.5, 3, 1)
    assert (metrics["accuracy"], metrics["majority_accuracy"], light["majority_class"]) == (2 / 3, 1 / 3, "day")


def test_a_decision_and_its_description_are_scored_apart_in_metrics_of_bounded_size():
    decisions = ["Yes" if number % 4 == 0 else "No" for number in range(1000)]
    references = [f"Accident: {one}. Description: car {n} skids" for n, one in enumerate(decisions)]
    references[0] += ", cause: ice"
    texts = [f"Accident: {one}. Description: car {n} stops" for n, one in enumerate(decisions)]
    metrics = scored(references, texts, [float(one == "Yes") for one in decisions])
    assert [metrics[name] for name in ("accuracy", "majority_accuracy", "f1", "average_precision")] == [1, 0.75, 1, 1]
    assert (
        metrics["rouge_l"] == metrics["fields"]["description"]["rouge_l"] == pytest.approx((999 * 2 / 3 + 0.5) / 1000)
    )
    assert list(metrics["fields"]) == ["accident", "description"] and len(json.dumps(metrics)) < 2000
    as_classes = scored(references, references[:500] * 2, kind="class")
    assert as_classes["accuracy"] == 0.5 and len(json.dumps(as_classes)) < 200_000


@pytest.mark.parametrize("text", [" Yes, a van", "Accident: Yes. Description: no", "\nYes: a van"])
def test_the_probability_of_yes_is_read_where_the_decision_is_made(text):
    tokenizer = tiny.tokenizer()
    assert _deciding_step(tokenizer, tokenizer(text)["input_ids"]) == text.index("Yes")


def test_each_class_has_scikit_learns_precision_and_recall():
    references, texts = np.random.default_rng(0).choice(["day", "night", "dusk"], (2, 40)).tolist()
    expected = classification_report(references, texts, output_dict=True)
    for name, scores in scored(references, texts)["per_class"].items():
        assert list(scores.values()) == pytest.approx(list(expected.pop(name).values()))
    assert not expected.keys() & set(references)


def test_free_text_stays_out_of_the_overall_accuracy():
    answers = [Answer(text, 0.5) for text in ("yes", "yes", "red", "the cat sat")]
    metrics = score_tasks(["a", "a", "b", ""], ["yes", "no", "red", "the cat"], answers, {"": "text"})
    assert [metrics[name] for name in ("accuracy", "f1", "rouge_l")] == pytest.approx([2 / 3, 2 / 3, 0.8])
    assert {name: task["examples"] for name, task in metrics["tasks"].items()} == {"main": 1, "a": 2, "b": 1}


def test_words_keep_what_changes_the_meaning():
    assert words("It's -3.5, काम。黒い") == ["it", "s", "-3.5", "काम", "黒", "い"]


def test_rouge_l_and_average_precision_against_other_formulas():
    random = np.random.default_rng(0)
    for _ in range(50):
        first, second = (random.choice(list("abcd"), random.integers(1, 12)).tolist() for _ in range(2))
        assert rouge_l(first, second) == pytest.approx(Indel.normalized_similarity(first, second))
        truths, scores = np.append(random.random(11) < 0.4, True), random.integers(0, 5, 12) / 4
        precisions = [truths[scores >= score].mean() for score in scores[truths]]  # at each positive, ties included
        assert average_precision(truths.tolist(), scores.tolist()) == pytest.approx(np.mean(precisions))


@pytest.mark.parametrize("mark", [".", " -", " |"])
def test_a_decision_is_a_field_though_only_some_rows_have_a_description(mark):
    def rows(verb):
        return [f"Accident: Yes{mark} Description: car {n} {verb}" if n % 2 else "Accident: No." for n in range(200)]

    metrics = scored(rows("skids"), rows("stops"))
    assert (metrics["score"], metrics["accuracy"], metrics["f1"]) == ("fields", 1, 1)
    assert metrics["fields"]["description"]["rouge_l"] == pytest.approx(2 / 3)
