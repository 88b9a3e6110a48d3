import base64
import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image
from transformers import AutoProcessor

import stillhouse
from stillhouse import InputError
from stillhouse.data.example import Example
from stillhouse.data.records import Problem
from stillhouse.tasks.vision.encoding import pictures_of
from tests import tiny
from tests.tasks.vision.tiny_vision import counting_video, encode, make_task, noise, number_of

QA = {"question": "What?", "answer": "a car"}
IMAGE = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"


@pytest.fixture(scope="module")
def vision(smol):
    return make_task(smol, vision__max_frames=4)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Image n.png looks like frame n of clip.mp4."""
    folder = tmp_path_factory.mktemp("media")
    for number in range(10):
        Image.new("RGB", (112, 112), (5 * number,) * 3).save(folder / f"{number}.png")
    counting_video(folder / "clip.mp4")
    return folder


def shown(example):
    return [number_of(picture) for picture in pictures_of(example)]


def text(vision, example, targets=False):
    return vision.tokenizer.decode(example.tokens[example.supervised] if targets else example.tokens).replace(
        IMAGE, "#"
    )


def chat(*contents):
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": one} for n, one in enumerate(contents)]}


def test_every_layout_of_one_exchange_gives_the_same_example(vision, folder):
    words, inline = {"type": "text", "text": "What?"}, base64.b64encode((folder / "3.png").read_bytes()).decode()
    layouts = [
        {"image": "3.png"} | QA,
        {"images": [str(folder / "3.png")], "prompt": "What?", "completion": "a car"},
        {
            "image": "3.png",
            "conversations": [{"from": "human", "value": "<image>\nWhat?"}, {"from": "gpt", "value": "a car"}],
        },
        {"image": "3.png"} | chat("What?", "a car"),
        {"images": ["3.png"]} | chat([{"type": "image", "text": None}, words], [{"type": "text", "text": "a car"}]),
        chat([{"type": "image", "image": "3.png"}, words], "a car"),
        chat([{"type": "image_url", "image_url": {"url": f"data:image/png;base64,{inline}"}}, words], "a car"),
        {"video": "clip.mp4", "frame_numbers": [3]} | QA,
    ]
    for example in encode(vision, folder, *layouts):
        assert text(vision, example) == "<|im_start|>User:#What?<end_of_utterance>\nAssistant: a car<end_of_utterance>"
        assert (text(vision, example, True), shown(example)) == (" a car<end_of_utterance>", [3])


@pytest.mark.parametrize(
    ("row", "asked", "frames"),
    [
        ({"images": ["7.png", "2.png", "5.png"]} | QA, "###What?", [7, 2, 5]),
        ({"images": ["7.png", None, "5.png"], "image_mask": [1, 0, True]} | QA, "##What?", [7, 5]),
        ({"images": ["7.png", "2.png"], "valid": [False, True]} | chat("a<image>b<image>", "c"), " ab#", [2]),
        ({"images": ["7.png", "2.png"]} | chat("See <image>?", "c"), " See ##?", [7, 2]),
        ({"image": "7.png", "mask": "2.png"} | QA, "#What?", [7]),
        ({"image": "7.png", "caption": "grey"}, "#", [7]),
        ({"video": "clip.mp4", "fps": 10, "num_frames": 50} | QA, "####What?", [0, 16, 33, 49]),
        ({"video": "clip.mp4", "start": 1, "end": "2"} | chat("<video>\nWhat?", "c"), "####What?", [10, 13, 16, 19]),
        (
            chat([{"type": "video", "video": ["1.png", "2.png"]}, {"type": "image", "path": "0.png"}], "c"),
            "###",
            [1, 2, 0],
        ),
        ({"images": []} | QA, " What?", []),
        ({"image": "7.png", "text": "What?", "answer": "c"}, "#What?", [7]),
        ({"video": "clip.mp4", "frame_numbers": [1, 2, 3], "frame_mask": [1, 0, 1]} | QA, "##What?", [1, 3]),
        ({"end": 1} | chat([{"type": "video", "video": "clip.mp4"}], "c"), "####", [0, 3, 6, 9]),
    ],
)
def test_frames_come_in_order_and_in_place(vision, folder, row, asked, frames):
    (example,) = encode(vision, folder, row)
    assert text(vision, example).startswith(f"<|im_start|>User:{asked}<end_of_utterance>")
    assert shown(example) == frames


def test_frames_over_the_budget_are_thinned_and_listed(smol, vision, folder):
    example, cut = encode(vision, folder, {"images": [f"{n}.png" for n in range(10)]} | QA)
    assert (shown(example), cut.cut, cut.reason) == ([0, 3, 6, 9], True, "it has 10 frames, over vision.max_frames=4")
    (example,) = encode(make_task(smol, vision__fps=2), folder, {"video": "clip.mp4", "start": 3} | QA)
    assert shown(example) == [30, 35, 40, 45]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"image": "gone.png"} | QA, "missing"),
        ({"image": "clip.mp4"} | QA, "not an image"),
        ({"image": 7} | QA, "not a path"),
        ({"img": "1.png"} | QA, "data.columns.image=img"),
        ({"img": "1.png", "text": "A tunnel."}, "data.columns.image=img"),
        ({"jpg": "data:image/png;base64,AA"} | QA, "data.columns.image=jpg"),
        ({"image": "1.png", "ask": "Is there a bus?", "answer": "no"}, "data.columns.question=ask"),
        ({"video": "clip.mp4", "frame_mask": [1, 0]} | QA, "list them in frame_numbers"),
        ({"image": "", "answer": "a car"}, "neither an image nor a question"),
        ({"image": "1.png", "label": "car"}, "data.columns"),
        ({"image": "1.png", "question": "What?", "answer": " "}, "reply is empty"),
        ({"image": "1.png", "video": "clip.mp4"} | QA, "both images and a video"),
        ({"images": ["1.png", "2.png"], "image_mask": [1]} | QA, "each of the 2 images"),
        ({"images": ["1.png"], "image_mask": [0]} | QA, "leaves no image"),
        (chat("<image>What?", "c"), "1 <image> or <video> placeholders, but it names 0"),
        ({"images": ["1.png"] * 3} | chat("<image><image>", "c"), "2 <image> or <video> placeholders, but it names 3"),
        ({"image": "1.png"} | chat("Draw", [{"type": "image"}]), "a reply holds an image"),
        ({"image": "1.png"} | chat("a\x001x1\x00", "c"), "NUL"),
        ({"video": "clip.mp4", "start": "soon"} | QA, "'start' is 'soon', not a number"),
        ({"video": "clip.mp4", "frame_numbers": [50]} | QA, "frames 0 to 49"),
        ({"text": "a document about <image>"}, "image token"),
    ],
)
def test_a_bad_row_is_listed_and_the_next_goes_on(vision, folder, row, reason):
    problem, example = encode(vision, folder, row, QA)
    assert (problem.line, problem.cut, example.line) == (1, False, 2)
    assert reason in problem.reason


def test_a_length_limit_takes_pixels_then_frames_and_never_splits_an_image(model, folder):
    row = {"images": [f"{n}.png" for n in range(4)], "question": "?", "answer": "abc"}
    vision, seen = make_task(model, vision__max_pixels=112**2), []
    (whole,) = encode(vision, folder, row)
    for limit in range(len(whole.tokens), 20, -1):
        vision.encoder.max_length = limit
        example, *listed = encode(vision, folder, row)
        if isinstance(example, Problem):
            assert "no room for a reply" in example.reason
            continue
        assert len(example.tokens) <= limit
        assert [problem.cut for problem in listed] == [True] * (limit < len(whole.tokens))
        inputs = vision.collate([example], None).inputs
        features = (
            inputs["image_grid_thw"].prod(-1).sum() // 4 if "qwen" in model else inputs["pixel_values"].shape[1] * 4
        )
        assert (inputs["input_ids"] == vision.student.config.image_token_id).sum() == features
        if "abc" in text(vision, example, True):
            seen.append((len(shown(example)), pictures_of(example)[0].width))
    smaller = [(4, 112), (4, 79), (4, 56), (3, 56), (2, 56), (1, 56)]
    assert list(dict.fromkeys(seen))[:6] == (smaller if "qwen" in model else [(n, 112) for n in (4, 3, 2, 1)])


def test_a_chat_that_is_cut_drops_the_images_of_its_lost_turns(smol, folder):
    row = {"images": ["1.png", "2.png"]} | chat("<image>a", "first", "<image>b", "second")
    example, cut = encode(vision := make_task(smol, data__max_length=50), folder, row)
    assert (shown(example), example.details["answer"], cut.cut) == ([1], "first", True)
    assert text(vision, example, True) == " first<end_of_utterance>"
    (skipped,) = encode(make_task(smol, data__max_length=50, data__overlong="skip"), folder, row)
    assert not skipped.cut


def test_tiling_is_off_unless_asked_for_and_the_saved_processor_agrees(smol, qwen, tmp_path):
    row = {"image": noise(tmp_path / "wide.png", size=(96, 32))} | QA
    for tiling, tiles in [(False, 1), (True, 4)]:
        vision = make_task(smol, vision__tiling=tiling)
        ours = vision.collate(encode(vision, tmp_path, row), None).inputs["pixel_values"]
        vision.save(tmp_path / "saved", set())
        plain = AutoProcessor.from_pretrained(tmp_path / "saved")(
            text="<image>", images=Image.open(tmp_path / "wide.png")
        )
        assert ours.shape[1] == tiles
        assert np.array_equal(ours, plain["pixel_values"])
    with pytest.raises(InputError, match="no tiling to turn on"):
        make_task(qwen, vision__tiling=True)


def test_a_tasks_prompt_comes_between_the_images_and_the_question(smol, folder):
    vision = make_task(smol, data__tasks={"a": {"prompt": "Be brief."}})
    prompted, plain = encode(vision, folder, {"image": "1.png", "task": "a"} | QA, {"image": "1.png"} | QA)
    assert "User:#Be brief.\n\nWhat?<" in text(vision, prompted)
    assert "User:#What?<" in text(vision, plain)
    assert "belong to no task" in vision.notices()[0]
    encode(vision, folder, QA | {"task": "b"}, QA | {"task": "A"})
    blind, stranger = vision.notices()
    assert "has an image or a video" in blind
    assert "The task 'b' of 1 rows is not one of data.tasks" in stranger


def test_rows_about_one_video_share_a_group(vision, folder):
    rows = [
        {"video": "clip.mp4", "end": 1} | QA,
        {"video": "clip.mp4", "start": 3} | chat("a", "b"),
        {"image": "1.png"} | QA,
    ]
    first, second, other = encode(vision, folder, *rows)
    assert first.group == second.group != other.group


def test_a_document_may_be_mixed_in(vision, folder):
    document, _ = encode(vision, folder, {"text": "plain"}, {"image": "1.png"} | QA)
    assert isinstance(document, Example)
    assert text(vision, document, True) == "lain<|im_end|>"
    assert vision.generate(None, [document]) == [None]


def test_csv_parquet_and_other_folders_give_the_same_figures(smol, tmp_path):
    (tmp_path / "far").mkdir()
    names = [noise(tmp_path / "far" / f"{n}.png", n) for n in range(2)]
    jsonl = tiny.write_rows(tmp_path / "far" / "rows.jsonl", [{"images": names} | QA])
    with (tmp_path / "rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["Pictures", "question", "answer"], [json.dumps(names), *QA.values()]])
    embedded = [{"bytes": (tmp_path / "far" / name).read_bytes(), "path": None} for name in names]
    pq.write_table(pa.Table.from_pylist([{"images": embedded} | QA]), tmp_path / "rows.parquet")
    sources = {
        jsonl: [],
        tmp_path / "rows.parquet": [],
        tmp_path / "rows.csv": ["data.columns.images=Pictures", "vision.folders=far"],
    }
    losses = [
        stillhouse.evaluate(smol, data, ["vision.max_new_tokens=1", *keys])["loss"] for data, keys in sources.items()
    ]
    assert losses == [losses[0]] * 3
