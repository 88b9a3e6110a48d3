"""Text means the same to a vision model as to a text model, and coordinates mean the same after scaling."""

import json

import pytest

import stillhouse
from stillhouse.tasks.vision.encoding import frames_of, in_own_pixels
from tests import tiny
from tests.tasks.vision.tiny_vision import encode, make_task, noise

IMAGES = tiny.CASES / "images"
BOX = json.loads((IMAGES / "box.jsonl").read_text())


def learnt(task, example):
    return task.tokenizer.decode(example.tokens[example.supervised][:-1]).strip()


@pytest.mark.parametrize(
    ("row", "targets"),
    [
        (json.loads((tiny.CASES / "chats/word-undefined.jsonl").read_text()), 19),
        (json.loads((tiny.CASES / "chats/video-tag.jsonl").read_text()), 21),
        ({"question": "What does <image> do in SVG?", "answer": "a: undefined; b: <image>"}, 25),
    ],
)
def test_rules_for_images_leave_plain_text_alone(qwen, row, targets):
    (example,) = encode(task := make_task(qwen), IMAGES, row)
    assert (learnt(task, example), example.supervised.sum()) == (row["answer"], targets)
    assert row["question"] in task.tokenizer.decode(example.tokens)


def test_a_box_is_learnt_in_the_pixels_that_the_model_sees(qwen):
    (example,) = encode(task := make_task(qwen), IMAGES, BOX)
    assert learnt(task, example) == '{"bbox_2d": [378, 378, 479, 479]}'
    assert in_own_pixels(task.processor, "box: [252, 0, 504, 126]", frames_of(example), 512**2) == (
        "box: [560, 0, 1120, 280]"
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ('[{"point_2d": [200, 100], "n": 12}]', '[{"point_2d": [56, 28], "n": 12}]'),
        ("<|box_start|>(0,50),(400,200)<|box_end|>", "<|box_start|>(0,14),(112,56)<|box_end|>"),
        ('<points x1="100" y1="50" alt="3 cars">', '<points x1="28" y1="14" alt="3 cars">'),
        ("bbox: [0.1, 0.2, 0.5, 1.0]", "bbox: [0.1, 0.2, 0.5, 1.0]"),
    ],
)
def test_other_spellings_of_coordinates(qwen, tmp_path, answer, expected):
    row = {"image": noise(tmp_path / "a.png", size=(400, 200)), "question": "Where?", "answer": answer}
    (example,) = encode(task := make_task(qwen, vision__max_pixels=112 * 56), tmp_path, row)
    assert learnt(task, example) == expected


def test_numbers_that_may_be_a_box_are_refused_and_other_models_boxes_stay(qwen, smol):
    (problem,) = encode(make_task(qwen), IMAGES, BOX | {"answer": "At [840, 840, 1064, 1064]."})
    assert "vision.max_pixels" in problem.reason
    (example,) = encode(task := make_task(smol), IMAGES, BOX)
    assert learnt(task, example) == BOX["answer"]


def test_a_learnt_box_comes_back_in_the_files_pixels(qwen, recipe, tmp_path):
    row = {"image": noise(tmp_path / "a.png", size=(112, 112)), "question": "?", "answer": "box: [8, 16, 60, 100]"}
    keys = {"vision__max_pixels": 56**2, "vision__max_new_tokens": 30, "train__max_steps": 60}
    data = tiny.write_rows(tmp_path / "box.jsonl", [row])
    run = tiny.run(recipe, tmp_path / "run", model__name=qwen, data__train=data, **keys).output
    assert stillhouse.predict(run, [str(tmp_path / "a.png"), "?"]) == [row["answer"]]
    assert stillhouse.evaluate(run, data)["accuracy"] == 1
