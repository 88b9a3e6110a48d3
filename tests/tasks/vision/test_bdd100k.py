import json

import pytest

import stillhouse
from tests.tasks.vision.tiny_vision import encode, make_task, noise


def box(category, x1=0, y1=0, x2=10, y2=10):
    return {"category": category, "box2d": {"x1": x1, "y1": y1, "x2": x2, "y2": y2}}


def area(kind, left, right, year=2018):
    polygon = {"poly2d": [{"vertices": [[left, 700], [right, 700], [right - 1, 500]], "types": "LLL", "closed": True}]}
    return polygon | (
        {"category": "drivable area", "attributes": {"areaType": kind}} if year == 2018 else {"category": kind}
    )


def frame(*labels, weather="clear", timeofday="daytime"):
    attributes = {"weather": weather, "scene": "highway", "timeofday": timeofday}
    return {"name": "a.jpg", "attributes": attributes, "labels": list(labels)}


AHEAD = box("truck", 500, 300, 800, 480)
FULL = frame(AHEAD, area("direct", 400, 900))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    noise((folder := tmp_path_factory.mktemp("bdd100k")) / "a.jpg")
    return folder


@pytest.fixture(scope="module")
def answer(smol, folder):
    vision = make_task(smol)

    def of(row, task):
        (item,) = encode(vision, folder, row, task=task)
        return getattr(item, "reason", None) or item.details["answer"]

    return of


def test_objects_are_counted_under_the_names_of_either_year(answer):
    counts = {"car": 10, "truck": 9, "bus": 4, "person": 2, "pedestrian": 1, "motor": 1, "bicycle": 1, "train": 1}
    labels = [box(category) for category, count in counts.items() for _ in range(count)]
    assert answer(frame(*labels, area("direct", 0, 9)), "objects") == (
        "cars: many; trucks: several; buses: several; pedestrians: few; riders: none; bicycles: few; "
        "motorcycles: few; traffic lights: none; traffic signs: none"
    )
    assert answer(frame(), "objects").count("none") == 9


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (frame(area("direct", 100, 500), area("alternative", 500, 700)), "own lane: yes; left: no; right: yes"),
        (frame(area("alternative", 500, 700)), "own lane: no; left: yes; right: no"),
        (frame({"category": "lane"}), "own lane: no; left: no; right: no"),
        (
            {"name": "a.jpg", "labels": [area("direct", 700, 1200, 2020), area("alternative", 650, 700, 2020)]},
            "own lane: yes; left: yes; right: no",
        ),
    ],
)
def test_an_alternative_area_lies_left_or_right_of_the_own_lane(answer, row, expected):
    assert answer(row, "drivable") == expected


@pytest.mark.parametrize(
    ("row", "expected"),
    [
        (frame(AHEAD), "high"),
        (frame(box("truck", 500, 300, 800, 479)), "low"),
        (frame(box("truck", 0, 300, 800, 700)), "low"),
        (frame(box("traffic sign", 500, 0, 800, 400)), "low"),
        (frame(AHEAD) | {"size": {"width": 1920, "height": 1080}}, "low"),
        (frame(box("rider")), "medium"),
        (frame(weather="snowy"), "medium"),
        (frame(box("person"), timeofday="night"), "high"),
    ],
)
def test_risk_follows_its_rule(answer, row, expected):
    assert answer(row, "risk") == expected


@pytest.mark.parametrize(
    ("row", "task", "reason"),
    [
        (frame() | {"labels": None}, "objects", "no 'box2d'"),
        (frame(area("direct", 0, 9)), "risk", "no 'box2d'"),
        (frame(AHEAD), "drivable", "label file with polygons"),
        (frame(box("car", x1="left")), "risk", "'box2d' needs a number"),
        (frame(area("direct", 0, 9) | {"poly2d": [[1, 2, "L"]]}), "drivable", "'vertices'"),
        (FULL, "lanes", "scene or objects or drivable or risk"),
    ],
)
def test_a_frame_without_the_tasks_labels_is_listed_and_not_taken_for_an_empty_road(answer, row, task, reason):
    assert reason in answer(row, task)


def test_a_label_file_gives_only_the_scene_unless_more_is_named(smol, folder):
    assert [one.task for one in encode(make_task(smol), folder, FULL, FULL | {"task": "risk"})] == ["scene", "risk"]
    (file := folder / "labels.json").write_text(json.dumps([FULL, frame(box("car"))]))
    keys = ["vision.max_new_tokens=1", "vision.derive=objects,drivable,risk"]
    tasks = stillhouse.evaluate(smol, file, keys)["tasks"]
    assert {name: (one["score"], one["examples"], len(one.get("fields", ()))) for name, one in tasks.items()} == {
        "scene": ("fields", 2, 3),
        "objects": ("fields", 2, 9),
        "drivable": ("fields", 1, 3),
        "risk": ("class", 2, 0),
    }
