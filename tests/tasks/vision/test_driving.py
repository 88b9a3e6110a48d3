import json
from pathlib import Path

import pytest

import stillhouse
from stillhouse.config.loading import load_training_recipe
from stillhouse.tasks.vision.encoding import pictures_of
from stillhouse.tasks.vision.frames import Video, decode
from tests import tiny
from tests.tasks.vision.tiny_vision import counting_video, encode, make_task, noise, number_of

RECIPES = Path(__file__).parents[3] / "recipes"
CRASH = {"video": "clip.mp4", "accident_start_frame": 40}


@pytest.fixture(scope="module")
def vision(smol):
    return make_task(smol, vision__max_frames=2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bdd100k")
    counting_video(folder / "clip.mp4")
    (folder / "images" / "100k" / "val").mkdir(parents=True)
    (folder / "labels").mkdir()
    noise(folder / "images" / "100k" / "val" / "a.jpg")
    return folder


def frame(weather="partly cloudy", scene="city street", timeofday="dawn/dusk", cars=1):
    labels = [{"category": "car"}] * cars + [{"category": "lane"}] * 30
    return {
        "name": "a.jpg",
        "attributes": {"weather": weather, "scene": scene, "timeofday": timeofday},
        "labels": labels,
    }


def summary(examples):
    return [(one.task, [*map(number_of, pictures_of(one))], one.details["answer"], one.difficulty) for one in examples]


def test_bdd100k_frames_become_the_scene_task(vision, folder):
    rows = [frame(cars=10), frame(cars=11), frame("undefined", cars=26), frame(*["undefined"] * 3)]
    *examples, unlabelled = encode(vision, folder / "labels", *rows)
    assert [(one.task, one.difficulty) for one in examples] == [("scene", name) for name in ("easy", "medium", "hard")]
    assert examples[0].details["answer"] == "weather: partly cloudy; road: city street; light: dawn/dusk"
    learnt = vision.tokenizer.decode(examples[2].tokens[examples[2].supervised])
    assert learnt == " weather:; road: city street; light: dawn/dusk<end_of_utterance>"
    assert vision.tokenizer.decode(examples[2].tokens[: examples[2].details["prompt"]]).endswith("Assistant:")
    assert "all undefined" in unlabelled.reason


def test_a_label_file_is_scored_by_field(smol, folder):
    file = folder / "labels" / "bdd100k_labels_images_val.json"
    file.write_text(json.dumps([frame(), frame("undefined"), frame("rainy") | {"labels": None}], indent=4))
    fields = stillhouse.evaluate(smol, file, ["vision.max_new_tokens=1"])["tasks"]["scene"]["fields"]
    assert {name: one["examples"] for name, one in fields.items()} == {"weather": 2, "road": 3, "light": 3}


def test_an_accidents_start_gives_three_tasks(vision, folder):
    assert summary(encode(vision, folder, CRASH | {"description": "A van skids."})) == [
        ("accident", [45], "yes", "easy"),
        ("accident", [40], "yes", "hard"),
        ("accident", [0], "no", "easy"),
        ("accident", [30], "no", "medium"),
        ("prediction", [30, 39], "yes. A van skids.", "easy"),
        ("prediction", [25, 34], "yes. A van skids.", "hard"),
        ("prediction", [0, 9], "no", "medium"),
        ("prediction", [10, 19], "no", "hard"),
        ("description", [30, 49], "A van skids.", "easy"),
    ]


@pytest.mark.parametrize("start", [0, 1, 7, 29, 30, 49])
def test_no_label_contradicts_the_start_and_no_prediction_sees_the_accident(vision, folder, start):
    rows = summary(encode(vision, folder, CRASH | {"accident_start_frame": str(start)}))
    assert any(task == "prediction" for task, *_ in rows) == (start > 0)
    for task, frames, answer, _ in rows:
        if task == "accident":
            assert (answer == "yes") == (frames[0] >= start)
        else:
            assert frames[-1] < start
            assert (answer == "yes") == (start - frames[-1] <= 10)


@pytest.mark.parametrize("start", [None, "", -1])
def test_a_clip_without_an_accident_gives_only_no(vision, folder, start):
    rows = summary(encode(vision, folder, CRASH | {"accident_start_frame": start}))
    assert [row[:3] for row in rows] == [
        *(("accident", [number], "no") for number in (0, 49)),
        *(("prediction", frames, "no") for frames in ([0, 9], [29, 38])),
    ]


def test_a_rows_own_answer_wins_unless_the_task_is_to_be_derived(smol, vision, folder):
    row = CRASH | {"question": "Crash?", "answer": "sure"}
    assert summary(encode(vision, folder, row, task="accident")) == [("accident", [0, 49], "sure", "")]
    deriving = make_task(smol, vision__derive="accident", vision__max_frames=2)
    assert [one.details["answer"] for one in encode(deriving, folder, row, task="accident")] == [
        "yes",
        "yes",
        "no",
        "no",
    ]
    assert [one.details["answer"] for one in encode(deriving, folder, row, task="clip")] == ["sure"]
    assert [one.task for one in encode(deriving, folder, row)] == ["", *["accident"] * 4]
    (problem,) = encode(deriving, folder, row | {"answer": "yes", "accident_start_frame": None})
    assert "contradicts" in problem.reason


@pytest.mark.parametrize(
    ("row", "task", "reason"),
    [
        (CRASH | {"accident_start_frame": 50}, "", "has frames 0 to 49"),
        (CRASH | {"accident_start_frame": 3.5}, "", "not a whole number"),
        (CRASH | {"start": 3}, "", "about the whole clip"),
        (CRASH, "description", "no 'description'"),
        (CRASH, "crash", "accident or description or prediction"),
        (frame() | {"labels": "car"}, "", "not a list"),
    ],
)
def test_bad_annotations_are_listed(vision, folder, row, task, reason):
    (problem,) = encode(vision, folder, row, task=task)
    assert reason in problem.reason


def test_the_shipped_recipes_run_one_after_the_other(smol, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    recipes = [RECIPES / f"driving-{stage}.yaml" for stage in "ab"]
    for task in (task for file in recipes for task in load_training_recipe(file).data.tasks.values()):
        for file in map(Path, (task.train, task.validation)):
            file.parent.mkdir(parents=True, exist_ok=True)
            if "clips" in file.name:
                shown = CRASH | {"video": counting_video(file.parent / "clip.mp4")}
            else:
                shown = {"image": noise(file.parent / "a.png")}
            tiny.write_rows(file, [shown | {"question": "Is it?", "answer": "yes"}])
    keys = {"model.name": smol, "vision.max_new_tokens": 1, "train.eval_every": 100}
    first = stillhouse.train(recipes[0], keys | {"vision.max_pixels": 2000}).after["tasks"]["tasks"]
    second = stillhouse.train(recipes[1], keys).after["tasks"]["tasks"]
    assert list(first) == ["car", "pedestrian", "timeofday"]
    counts = {name: metrics["examples"] for name, metrics in second.items()}
    assert counts == {"accident": 4, "clip": 1, "prediction": 4, "sequence": 1, "timeofday": 1}

    assert load_training_recipe("runs/driving-b/recipe.yaml").vision.max_pixels == 2000
    again = stillhouse.evaluate("runs/driving-b", "data/accidents/clips_validation.jsonl", ["data.task=prediction"])
    assert (again["examples"], again["loss"]) == (4, pytest.approx(second["prediction"]["loss"], rel=1e-4))
    notes = json.loads(Path("runs/driving-b/model/stillhouse.json").read_text())["settings"]
    assert notes["data.tasks.pedestrian.prompt"] == "Answer yes or no."  # a task of stage A only


def test_a_folder_of_frames_is_the_video_that_it_was_cut_from(smol, vision, folder, tmp_path):
    (tmp_path / "clip" / "images").mkdir(parents=True)
    for number, picture in enumerate(decode(Video.open(folder / "clip.mp4").frames(range(50))), 1):
        picture.save(tmp_path / "clip" / "images" / f"{number}.png")
    timed, asked = make_task(smol, vision__max_frames=2, vision__frame_rate=10), {"question": "?", "answer": "a"}
    for row in ({"accident_start_frame": 40}, asked | {"start": 1, "end": 2.5}, asked | {"frame_numbers": [3, 9]}):
        examples = encode(timed, tmp_path, row | {"video": "clip"})
        assert summary(examples) == summary(encode(vision, folder, row | {"video": "clip.mp4"}))
        assert {one.group for one in examples} == {encode(vision, tmp_path, asked | {"video": "clip"})[0].group}
    for row in ({"accident_start_frame": 40}, asked | {"end": 2}):
        assert "vision.frame_rate" in encode(vision, tmp_path, row | {"video": "clip"})[0].reason

    source = vision.open(tiny.write_rows(tmp_path / "rows.jsonl", [asked | {"video": "clip"}]), "data.train", "train")
    before = source.fingerprint()
    noise(tmp_path / "clip" / "images" / "7.png")
    assert source.fingerprint() != before
