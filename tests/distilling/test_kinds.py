"""`distill` for the other kinds of model and of teacher. Most run only with STILLHOUSE_THOROUGH=1."""

import json
import os

import pytest

import stillhouse
from tests import tiny
from tests.labelling.test_text import read
from tests.served.mock import completion, serving
from tests.tasks.heads import tiny_heads
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

thorough = pytest.mark.skipif(not os.environ.get("STILLHOUSE_THOROUGH"), reason="set STILLHOUSE_THOROUGH=1")
QUICK = {"train.max_steps": 2, "track.samples": 0}


@thorough
def test_a_whisper_from_bare_recordings(tmp_path):
    keys = {"model.name": whisper.save(tmp_path / "whisper"), "data.train": str(whisper.manifest(tmp_path))}
    keys |= {"data.language": "en", "data.validation_share": 0, "optim.lr": 1e-2, "train.max_steps": 120}
    teacher = tiny.run(keys, tmp_path / "teacher").model
    verdict = stillhouse.distill(teacher, tmp_path / "tones", QUICK, output=tmp_path / "job", size=0.9)
    assert (verdict["metric"], verdict["against"], verdict["teacher_score"]) == ("wer", "teacher", 0)
    (row,) = read(tmp_path / "job/student/predictions/student.jsonl")
    assert [row["reference"]] == stillhouse.predict(teacher, [(tmp_path / "job/labelled" / row["input"]).resolve()])


def test_a_teacher_that_lacks_the_task_is_fine_tuned_within_the_minutes(teacher, student, tmp_path):
    rows = [{"text": f"n{number}", "output": {"odd": bool(number % 2)}} for number in range(50)]
    schema = {"type": "object", "properties": {"odd": {"type": "boolean"}}, "required": ["odd"]}
    options = {"student": student, "schema": schema, "max_new_tokens": 4, "minutes": 1e-6}
    verdict = stillhouse.distill(teacher, rows, {"track.samples": 0}, output=tmp_path / "job", **options)
    assert verdict["teacher_tuned"] and verdict["teacher_cut_short"] and verdict["steps"] == 1
    assert verdict["metric"] == "field_accuracy" and verdict["metrics"]["student"]["fits_schema"] == 0


def test_a_job_goes_on_when_every_validation_row_is_rejected(student, tmp_path):
    def reply(body):
        unanswerable = [row["prompt"] for row in read(tmp_path / "job/rows/validation.jsonl")]
        return completion("so", "length") if body["messages"][0]["content"] in unanswerable else "ok"

    with serving(reply) as server:
        rows, keys = [{"prompt": f"q{n}"} for n in range(10)], QUICK | {"teacher.url": server.url}
        verdict = stillhouse.distill("big", rows, keys, output=tmp_path / "job", student=student, max_new_tokens=4)
    assert (verdict["verdict"], verdict["best_step"]) == ("too few rows to tell", None)


@thorough
def test_a_served_teacher_with_logprobs_new_inputs_and_a_judge(student, tmp_path):
    def reply(body):
        if "response_format" in body:
            return "tie"
        if "seed" in body:
            return " ".join(next(tiny_heads.texts(1, body["seed"]))[0] for _ in range(2))
        return completion("ok", tokens=[{"o": -0.1, "x": -3.0}, {"k": -0.1}, {"": -0.1}])

    with serving(reply) as server:
        options = {"student": student, "logprobs": 2, "new_inputs": 3, "judge": "j", "judge_url": server.url}
        keys, rows = QUICK | {"teacher.url": server.url}, tiny.sums(10)
        verdict = stillhouse.distill("big", rows, keys, output=tmp_path / "job", max_new_tokens=4, **options)
    assert (verdict["metric"], verdict["score"], verdict["baseline_score"]) == ("judge_win_rate", 0.5, None)
    assert [row["synthetic"] for row in read(tmp_path / "job/labelled/inputs-rows.jsonl")] == [True] * 3
    assert any(row["distill"] > 0 for row in tiny.metrics(tmp_path / "job/student/run"))


@thorough
@pytest.mark.parametrize(("kind", "metric"), [("tags", "f1"), ("numbers", "spearman"), ("label_sets", "accuracy")])
def test_the_other_heads(kind, metric, tmp_path):
    bert, rows = tiny_heads.save_encoder(tmp_path / "bert"), getattr(tiny_heads, kind)(60)
    inputs = [text for text, _ in tiny_heads.texts(9, seed=5)]
    verdict = stillhouse.distill(bert, rows, QUICK, output=tmp_path / "job", size=0.9, inputs=inputs)
    theirs = stillhouse.evaluate(tmp_path / "job/teacher", tmp_path / "job/rows/test.jsonl")
    assert (verdict["metric"], verdict["teacher_score"]) == (metric, pytest.approx(theirs[metric]))


@thorough
@pytest.mark.parametrize("served", [False, True])
def test_a_vision_language_model_from_bare_images(served, tmp_path):
    model = tiny_vision.save(tmp_path / "smol", *tiny_vision.smolvlm())
    (tmp_path / "photos").mkdir()
    for number in range(6):
        tiny_vision.noise(tmp_path / f"photos/{number}.png", number, (56, 56))
    with serving(lambda _: json.dumps({"answer": "day"})) as server:
        keys = QUICK | ({"teacher.url": server.url} if served else {})
        options = {"student": model, "prompt": "When?", "choices": "day,night", "max_new_tokens": 8}
        verdict = stillhouse.distill(model, tmp_path / "photos", keys, output=tmp_path / "job", **options)
    assert (verdict["metric"], verdict["rows"], verdict["baseline_score"]) == ("exact_match", 1, 1)


@thorough
def test_documents(teacher, tmp_path):
    texts = [text for text, _ in tiny_heads.texts(30)]
    verdict = stillhouse.distill(teacher, texts, QUICK | {"data.mode": "pretrain"}, output=tmp_path / "job", size=0.8)
    theirs = stillhouse.evaluate(teacher, tmp_path / "job/rows/test.jsonl")
    assert verdict["teacher_score"] == pytest.approx(theirs["accuracy"])
