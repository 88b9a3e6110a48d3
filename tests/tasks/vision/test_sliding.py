"""A window that slides over a video: its rows, `predict`'s curve and plot, and `eval`'s scores by clip."""

import csv
from statistics import fmean

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import average_precision_score
from typer.testing import CliRunner

import stillhouse
from stillhouse import InputError
from stillhouse.cli import app
from stillhouse.reporting.timeline import figure_of
from stillhouse.tasks.vision.anticipation import Window, score_clips
from stillhouse.tasks.vision.driving import QUESTIONS
from stillhouse.tasks.vision.frames import Video, decode
from stillhouse.tasks.vision.frozen_encoder import VisionTower
from tests import tiny
from tests.tasks.vision import tiny_vision
from tests.tasks.vision.test_driving import summary
from tests.tasks.vision.tiny_vision import counting_video, encode, make_task

SLIDING = {"vision.stride": 0.5, "vision.fps": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Both clips have 10 frames a second."""
    folder = tmp_path_factory.mktemp("clips")
    counting_video(folder / "clip.mp4", 28)
    counting_video(folder / "short.mp4", 6)
    return folder


def curve(model, inputs, keys=SLIDING):
    return [one.fields for one in stillhouse.predict(model, inputs, keys, max_new_tokens=1)]


def test_every_window_up_to_the_accident_is_a_row(smol, folder):
    vision = make_task(smol, vision__stride=0.5, vision__max_frames=2)
    examples = encode(vision, folder, {"video": "clip.mp4", "accident_start_frame": 27}, task="prediction")
    assert [row[1:] for row in summary(examples)] == [
        ([0, 9], "no", "hard"),
        ([5, 14], "no", "hard"),
        ([10, 19], "yes", "hard"),
        ([15, 24], "yes", "easy"),
        ([17, 26], "yes", "easy"),
    ]
    assert [one.details["lead"] for one in examples] == [1.7, 1.2, 0.7, 0.2, 0]
    normal = encode(vision, folder, {"video": "clip.mp4", "accident_start_frame": None}, task="prediction")
    assert [(row[1][-1], row[2]) for row in summary(normal)] == [(last, "no") for last in (9, 14, 19, 24, 27)]
    early = encode(vision, folder, {"video": "clip.mp4", "accident_start_frame": 3}, task="prediction")
    assert [row[1:3] for row in summary(early)] == [([0, 2], "yes")]


@pytest.mark.parametrize("family", ["smol", "qwen", "qwen3"])
def test_each_window_has_the_probability_that_it_gets_alone(family, request, folder, tmp_path, monkeypatch):
    model = tiny_vision.save(tmp_path, *tiny_vision.qwen3()) if family == "qwen3" else request.getfixturevalue(family)
    seen, run = [], VisionTower.run
    monkeypatch.setattr(VisionTower, "run", lambda *given: seen.append(1) or run(*given))
    found = curve(model, [folder / "clip.mp4"])
    assert [(one["start"], one["end"]) for one in found] == [(0, 1), (0.5, 1.5), (1, 2), (1.5, 2.5), (1.8, 2.8)]
    assert family == "qwen3" or len(seen) == 7  # of the 10 frames shown, 3 were in the window before

    vision = make_task(model, vision__max_new_tokens=1)
    row = {"video": "clip.mp4", "question": QUESTIONS["prediction"], "answer": "no"}
    windows = encode(vision, folder, *(row | {"frame_numbers": [n, n + 5]} for n in (0, 5, 10, 15, 18)))
    alone = [one.yes for one in vision.generate(vision.load_frozen(vision.student, "float32"), windows)]
    assert [one["probability"] for one in found] == pytest.approx(alone, abs=1e-5) and np.ptp(alone) > 1e-4


def test_a_folder_of_frames_slides_as_its_video_does(smol, folder, tmp_path):
    for number, picture in enumerate(decode(Video.open(folder / "clip.mp4").frames(range(28)))):
        picture.save(tmp_path / f"{number}.png")
    assert curve(smol, [tmp_path], SLIDING | {"vision.frame_rate": 10}) == curve(smol, [folder / "clip.mp4"])
    with pytest.raises(InputError, match=r"set vision\.frame_rate"):
        curve(smol, [tmp_path])


def test_a_rows_window_bounds_the_slide(smol, folder):
    rows = [{"video": "clip.mp4", "start": 1, "end": 2.5}, {"video": "short.mp4"}]
    found = curve(smol, tiny.write_rows(folder / "bounded.jsonl", rows))
    assert [(one["start"], one["end"]) for one in found] == [(1, 2), (1.5, 2.5), (0, 0.6)]
    with pytest.raises(InputError, match="line 1: no frame lies from 9 s"):
        curve(smol, tiny.write_rows(folder / "late.jsonl", [{"video": "clip.mp4", "start": 9}]))


def test_eval_scores_the_curves_that_predict_gives(smol, folder):
    starts = [("clip.mp4", 25), ("clip.mp4", 15), ("short.mp4", None)]
    rows = tiny.write_rows(folder / "clips.jsonl", [{"video": name, "accident_start_frame": n} for name, n in starts])
    keys = SLIDING | {"data.task": "prediction"}
    found = curve(smol, rows, keys)
    assert [one.get("accident") for one in found] == [2.5] * 5 + [1.5] * 5 + [None]
    windows = [
        Window(one.get("accident"), one["accident"] - one["end"] if "accident" in one else None, one["probability"])
        for one in found
        if one["end"] <= one.get("accident", 9)
    ]
    metrics = stillhouse.evaluate(smol, rows, keys | {"vision.max_new_tokens": 1})
    assert metrics["examples"] == 7 and metrics["clips"] == pytest.approx(score_clips(windows))
    assert (metrics["clips"]["count"], metrics["clips"]["baseline_time_to_accident"]) == (3, 1)


def test_scores_by_clip_against_a_plain_sweep():
    random = np.random.default_rng(0)
    curves, has_accident = random.integers(0, 12, (30, 6)) / 20, np.arange(30) < 20  # with ties
    windows = [
        Window(clip, (5 - step) / 2 if has_accident[clip] else None, curves[clip, step])
        for clip in range(30)
        for step in random.permutation(6)
    ]

    def lead(threshold):
        return fmean((5 - np.argmax(one >= threshold)) / 2 for one in curves[:20] if one.max() >= threshold)

    peaks = curves.max(1)
    at_80 = max(peak for peak in peaks if (peaks[:20] >= peak).mean() >= 0.8)
    assert score_clips(windows) == pytest.approx(
        {
            "count": 30,
            "accidents": 20,
            "average_precision": average_precision_score(has_accident, peaks),
            "baseline_average_precision": 2 / 3,
            "recall": (peaks[:20] >= 0.5).mean(),
            "false_alarm_rate": (peaks[20:] >= 0.5).mean(),
            "time_to_accident": lead(0.5),
            "mean_time_to_accident": fmean(map(lead, peaks[:20])),
            "time_to_accident_at_80_recall": lead(at_80),
            "baseline_time_to_accident": 2.5,
        }
    )


def test_what_the_clips_cannot_show_is_left_out():
    assert not {"average_precision", "time_to_accident"} & score_clips([Window("a", 1.0, 0.2)]).keys()
    assert score_clips([Window("a", None, 0.7)]) == {"count": 1, "accidents": 0, "false_alarm_rate": 1}


def test_predict_writes_the_curve_and_its_plot(smol, folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    odd = counting_video(tmp_path / "$\\nope$.mp4", 6)  # Matplotlib would read it as a formula
    words = ["predict", smol, str(folder / "clip.mp4"), odd, "--max-new-tokens", "1"]
    result = CliRunner().invoke(app, [*words, "vision.stride=1", "--output", "a.csv", "--plot", "a.png"])
    assert result.exit_code == 0 and Image.open("a.png").size == (1050, 570)
    rows = list(csv.DictReader((tmp_path / "a.csv").read_text("utf-8-sig").splitlines()))
    assert [row["end"] for row in rows] == ["1.0", "2.0", "2.8", "0.6"]

    for name, cause in {"a.png": "exists already", "b.gif": "end the name", "b.svg": "set vision.stride"}.items():
        result = CliRunner().invoke(app, [*words, "--plot", name])
        assert cause in str(result.exception)
    assert not (tmp_path / "b.svg").exists()


def test_the_plot_has_each_probability_at_its_windows_end_and_marks_the_accident():
    windows = [{"start": end - 1, "end": end, "probability": end / 10, "accident": 2.5} for end in (1, 2, 3)]
    (axes,) = figure_of([("clip", windows)]).axes
    assert axes.lines[0].get_xydata().tolist() == [[1, 0.1], [2, 0.2], [3, 0.3]]
    assert axes.lines[-1].get_xdata() == [2.5, 2.5]
