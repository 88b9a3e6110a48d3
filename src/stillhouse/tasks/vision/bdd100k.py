"""The tasks that a BDD100K frame's labels give, in the format of 2018 or of 2020.

    scene     weather: clear; road: city street; light: night
    objects   cars: many; trucks: few; buses: none; ...    few is 1 to 3, several 4 to 9, and many 10 or more
    drivable  own lane: yes; left: no; right: yes          a direct area, and an alternative one on either side of it
    risk      low, medium or high                          for 0, 1, or more points

BDD100K has no label for risk, so it is a rule. A road user close ahead gives two points: its box is a quarter of the
frame high, and centred in the middle third. A pedestrian or rider, bad weather and night give one each.

A frame is easy with up to 10 labelled objects, medium with up to 25, and otherwise hard.
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from stillhouse.data.records import UnusableRow
from stillhouse.tasks.text.formats import as_text
from stillhouse.tasks.vision.scoring import UNDEFINED

QUESTIONS = {
    "scene": "Give the weather, the road type and the light.",
    "objects": "For each kind of object on this road, are there none, few, several or many?",
    "drivable": "Is the own lane drivable, and is there a drivable lane to its left and to its right?",
    "risk": "How risky is this scene for the driver? Answer low, medium or high.",
}
OPTIONAL = ("objects", "drivable", "risk")
SCENE = {"weather": "weather", "road": "scene", "light": "timeofday"}  # our fields, and BDD100K's attributes
OBJECTS = {  # our fields, and BDD100K's categories
    "cars": ("car",),
    "trucks": ("truck",),
    "buses": ("bus",),
    "pedestrians": ("person", "pedestrian"),
    "riders": ("rider",),
    "bicycles": ("bike", "bicycle"),
    "motorcycles": ("motor", "motorcycle"),
    "traffic lights": ("traffic light",),
    "traffic signs": ("traffic sign",),
}
AMOUNTS = {"none": 0, "few": 3, "several": 9}  # the most objects of each
CROWDS = {"easy": 10, "medium": 25}  # the most labelled objects in a frame of each difficulty
NOT_OBJECTS = ("lane", "drivable area")
FIXTURES = ("traffic light", "traffic sign")
VULNERABLE = ("person", "pedestrian", "other person", "rider")
BAD_WEATHER = ("rainy", "snowy", "foggy")
SIZE = {"width": 1280, "height": 720}  # what coordinates refer to, unless a frame has a `size`

Fields = dict[str, Any]


def rows(fields: Fields, tasks: Sequence[str]) -> list[Fields]:
    """A row for each of the tasks that the frame has labels for. With none, the frame is unusable."""
    labels = fields.get("labels") or []
    if not isinstance(labels, list) or not all(isinstance(label, dict) for label in labels):
        raise UnusableRow("'labels' is not a list of objects")
    objects = sum(label.get("category") not in NOT_OBJECTS for label in labels)
    difficulty = next((name for name, most in CROWDS.items() if objects <= most), "hard")
    answers = {task: ANSWERS[task](fields, labels) for task in tasks}
    if not any(answers.values()):
        raise UnusableRow(LACKING[tasks[0]])
    shown = {"image": fields["name"], "difficulty": difficulty}
    return [shown | {"task": task, "answer": answer} for task, answer in answers.items() if answer]


def _scene(fields: Fields, _: list[Fields]) -> str | None:
    values = _attributes(fields)
    return None if set(values.values()) == {UNDEFINED} else _as_fields(values)


def _objects(fields: Fields, labels: list[Fields]) -> str | None:
    if (boxes := _boxed(fields, labels)) is None:
        return None
    found = Counter(str(label.get("category")) for label in boxes)
    counts = {name: sum(found[category] for category in categories) for name, categories in OBJECTS.items()}
    return _as_fields(
        {name: next((word for word, most in AMOUNTS.items() if n <= most), "many") for name, n in counts.items()}
    )


def _drivable(fields: Fields, labels: list[Fields]) -> str | None:
    middles: dict[str, list[float]] = {"direct": [], "alternative": []}
    for label in labels:
        attributes = label["attributes"] if isinstance(label.get("attributes"), dict) else {}
        if (kind := str(attributes.get("areaType") or label.get("category"))) in middles:
            middles[kind].append(_middle(label))
    # In the file of 2018, a frame with lanes alone has no drivable area. A file of boxes says nothing about it.
    if not any(middles.values()) and not any(label.get("category") == "lane" for label in labels):
        return None
    own = fmean(middles["direct"]) if middles["direct"] else _size(fields)[0] / 2
    free = {
        "own lane": bool(middles["direct"]),
        "left": any(middle < own for middle in middles["alternative"]),
        "right": any(middle >= own for middle in middles["alternative"]),
    }
    return _as_fields({name: "yes" if is_free else "no" for name, is_free in free.items()})


def _risk(fields: Fields, labels: list[Fields]) -> str | None:
    if (boxes := _boxed(fields, labels)) is None:
        return None
    (width, height), scene = _size(fields), _attributes(fields)
    road_users = [label for label in boxes if label.get("category") not in FIXTURES]
    corners = [_numbers(label["box2d"], ("x1", "y1", "x2", "y2"), "box2d") for label in road_users]
    is_close = any(y2 - y1 >= height / 4 and abs(x1 + x2 - width) <= width / 3 for x1, y1, x2, y2 in corners)
    points = 2 * is_close + any(label.get("category") in VULNERABLE for label in road_users)
    points += (scene["weather"] in BAD_WEATHER) + (scene["light"] == "night")
    return ("low", "medium", "high")[min(points, 2)]


def _attributes(fields: Fields) -> dict[str, str]:
    attributes = fields["attributes"] if isinstance(fields.get("attributes"), dict) else {}
    given = {ours: as_text(attributes.get(theirs) or "", theirs) for ours, theirs in SCENE.items()}
    return {name: " ".join(value.lower().split()) or UNDEFINED for name, value in given.items()}


def _boxed(fields: Fields, labels: list[Fields]) -> list[Fields] | None:
    """The labels that have a box. None if nobody drew any: only an empty list says that the road is empty."""
    boxes = [label for label in labels if label.get("box2d")]
    return boxes if boxes or fields.get("labels") == [] else None


def _middle(label: Fields) -> float:
    """Halfway between an area's left and right ends. Its vertices are denser along curves, so their mean is not."""
    try:
        across = [float(vertex[0]) for polygon in label["poly2d"] for vertex in polygon["vertices"]]
        return (min(across) + max(across)) / 2
    except (LookupError, TypeError, ValueError):
        raise UnusableRow("a drivable area's 'poly2d' is not a list of polygons with 'vertices'") from None


def _size(fields: Fields) -> list[float]:
    return _numbers(fields.get("size") or SIZE, list(SIZE), "size")


def _numbers(cell: Any, names: Sequence[str], field: str) -> list[float]:
    try:
        return [float(cell[name]) for name in names]
    except (LookupError, TypeError, ValueError):
        raise UnusableRow(f"'{field}' needs a number for each of {', '.join(names)}") from None


def _as_fields(values: dict[str, str]) -> str:
    return "; ".join(f"{name}: {value}" for name, value in values.items())


ANSWERS = {"scene": _scene, "objects": _objects, "drivable": _drivable, "risk": _risk}
LACKING = {
    "scene": "its weather, scene and timeofday are all undefined",
    "drivable": "its labels have no drivable area and no lane; name a label file with polygons",
    **dict.fromkeys(("objects", "risk"), "its labels have no 'box2d'; name a label file with boxes"),
}
