"""Runs both driving recipes, then scores each task beside the untrained model and with its images shuffled.

    python benchmarks/driving.py DATA OUTPUT

DATA holds bdd100k/, camvid/ and accidents/, as the recipes name them. To fit one CPU core, this departs from the
recipes in the ways that `stage_a`, `stage_b` and `COMMON` show, and keeps the frozen tower's output for each frame
on disk. It resumes if it is stopped.
"""

import hashlib
import json
import re
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_outputs import BaseModelOutputWithPooling

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.tasks.vision.task import VisionLanguage
from stillhouse.training.build import indexed, resolve_run

DATA, OUTPUT = (Path(word).absolute() for word in sys.argv[1:3])
RECIPES = Path(__file__).parents[1] / "recipes"
# Validation only before and after, so that no model is picked on the rows that it is scored on.
COMMON = {"engine.precision": "bf16", "train.eval_every": 10**6, "train.save_every": 20}
# The untrained model ignores our answer formats, so it is also asked plainly, and its answers are read generously.
PLAIN_QUESTIONS = {
    "answer": "Was this photo taken during the day or at night?",
    "weather": "What is the weather like?",
    "scene": "Is this a city street, a highway or a residential street?",
}
SAYS = {"daytime": "day|morning|noon", "dawn/dusk": "dawn|dusk|evening|sunset", "clear": "clear|sunny"}
SAYS |= {"rainy": "rain", "snowy": "snow", "partly_cloudy": "cloudy", "city_street": "city"}


class Remembering(VisionLanguage):
    """The latest task of a kind is the one that is used."""

    def load(self, source, dtype):
        model = super().load(source, dtype)
        tower = model.get_encoder("image")
        compute = tower.forward

        def remembered(frame):
            file = OUTPUT / "tower" / hashlib.sha256(frame.float().numpy().tobytes()).hexdigest()
            if not file.exists():
                file.parent.mkdir(parents=True, exist_ok=True)
                save_file({"states": compute(frame[None]).last_hidden_state.bfloat16()}, file.with_suffix(".part"))
                file.with_suffix(".part").rename(file)
            return load_file(file)["states"].to(frame.dtype)

        tower.forward = lambda pixel_values, **_: BaseModelOutputWithPooling(
            last_hidden_state=torch.cat([remembered(frame) for frame in pixel_values])
        )
        return model


def rows_of(name):
    rows = [json.loads(line) for line in (DATA / name).read_text().splitlines()]
    folder = (DATA / name).parent
    for row in rows:
        row |= {key: str(folder / row[key]) for key in ("image", "video") if key in row}
        row |= {"images": [str(folder / one) for one in row["images"]]} if "images" in row else {}
    return rows


def written(name, rows):
    (OUTPUT / name).write_text(json.dumps(rows))
    return str(OUTPUT / name)


def recipe_of(name, changes):
    recipe = load_recipe(RECIPES / f"{name}.yaml", COMMON | {"output": str(OUTPUT / name)} | changes)
    for task, files in recipe.data.tasks.items():
        for split, spec in (("train", files.train), ("validation", files.validation)):
            recipe = recipe.updated({f"data.tasks.{task}.{split}": str(DATA / spec.removeprefix("data/"))})
    return recipe


def stage_a():
    """A part of the larger sets, and the scene task from the time-of-day frames as BDD100K label files."""
    changes = {
        "data.tasks.car.train": written("car_train.json", rows_of("camvid/train.jsonl")[::6]),
        "data.tasks.car.validation": written("car_validation.json", rows_of("camvid/validation.jsonl")[::2]),
        "data.tasks.pedestrian.train": written("people_train.json", rows_of("bdd100k/pedestrian_train.jsonl")[::2]),
    }
    for split in ("train", "validation"):
        frames = [
            {
                "name": row["image"],
                "attributes": {name: row[name].replace("_", " ") for name in ("weather", "scene")}
                | {"timeofday": row["answer"]},
            }
            for row in rows_of(f"bdd100k/timeofday_{split}.jsonl")
        ]
        changes[f"data.tasks.scene.{split}"] = written(f"bdd100k_labels_{split}.json", frames)
    changes["data.tasks.scene.prompt"] = (
        "Answer as 'weather: W; road: R; light: L'. W is clear, overcast, partly cloudy, rainy or snowy. "
        "R is city street, highway or residential. L is daytime, night or dawn/dusk."
    )
    return recipe_of("driving-a", changes)


def stage_b():
    """Every second training clip, two frames a row, and one epoch for each stage of the curriculum."""
    levels = ["easy", "medium", "hard"]
    stages = [{"until_epoch": epoch, "difficulties": levels[:epoch]} for epoch in (1, 2, 3)]
    changes = {"model.adapter": str(OUTPUT / "driving-a"), "data.curriculum": stages, "train.epochs": 3}
    changes["vision.max_frames"] = 2
    clips = rows_of("accidents/clips_train.jsonl")[::2]
    names = {Path(clip["video"]).stem for clip in clips}
    sequences = [row for row in rows_of("accidents/sequences_train.jsonl") if row["clip"] in names]
    changes["data.tasks.sequence.train"] = written("sequences_train.json", sequences)
    for task in ("clip", "accident", "prediction"):
        changes[f"data.tasks.{task}.train"] = written("clips_train.json", clips)
    return recipe_of("driving-b", changes)


def control(recipe, name, adapter, shuffle):
    """Each task's figures. With `shuffle`, every row keeps its text, and gets the frames of any row of its task."""
    file = OUTPUT / f"{Path(recipe.output).name}-{name}.json"
    if not file.exists():
        run = resolve_run(recipe.updated({"model.adapter": adapter, "lora": None}))
        model, examples, answers = run.task.load_frozen(run.task.student, torch.bfloat16), [], []
        with indexed(run) as splits, torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
            scored = splits.validation["tasks"]
            for mask in scored.labelled("task").values():
                rows = [scored[number] for number in np.flatnonzero(mask)]
                donors = [rows[n] for n in np.random.default_rng(0).permutation(len(rows))] if shuffle else rows
                for row, donor in zip(rows, donors, strict=True):
                    shown = {key: donor.details[key] for key in ("media", "frames")}
                    examples.append(replace(row, details=row.details | shown))
                for start in range(len(answers), len(examples), 12):
                    answers += run.task.generate(model, examples[start : start + 12])
        said = [[row.task, row.details["answer"], one.text] for row, one in zip(examples, answers, strict=True)]
        file.write_text(json.dumps(run.task.score(examples, answers) | {"answers": said}))
    return json.loads(file.read_text())


def plainly_asked():
    file, rows = OUTPUT / "plain-questions.json", rows_of("bdd100k/timeofday_validation.jsonl")
    said = json.loads(file.read_text()) if file.exists() else {}
    model = load_recipe(RECIPES / "driving-a.yaml").model.name
    print("\nThe untrained model, asked plainly\n")
    for field, question in PLAIN_QUESTIONS.items():
        if question not in said:
            inputs = [*(row["image"] for row in rows), question]
            said[question] = stillhouse.predict(model, inputs, {"engine.precision": "bf16"}, max_new_tokens=12)
            file.write_text(json.dumps(said))
        pairs = [
            (row[field], text) for row, text in zip(rows, said[question], strict=True) if row[field] != "undefined"
        ]
        right = sum(bool(re.search(SAYS.get(truth, truth), text.lower())) for truth, text in pairs)
        print(f"{question} {right} of {len(pairs)}")


def lines(tasks):
    for task, metrics in tasks.items():
        yield task, metrics
        yield from ((f"{task}: {field}", values) for field, values in metrics.get("fields", {}).items())


def cell(metrics):
    others = [
        f"{short} {metrics[name]:.2f}" for name, short in (("f1", "F1"), ("average_precision", "AP")) if name in metrics
    ]
    return str(round(metrics["accuracy"] * metrics["examples"])) + (f" ({', '.join(others)})" if others else "")


def main():
    OUTPUT.mkdir(parents=True, exist_ok=True)
    stages = [(recipe, stillhouse.train(recipe)) for recipe in (stage_a(), stage_b())]
    for recipe, result in stages:
        untrained = control(recipe, "untrained", None, False) if recipe.model.adapter else result.before["tasks"]
        shuffled = control(recipe, "shuffled", str(result.model), True)
        columns = [dict(lines(one["tasks"])) for one in (untrained, result.after["tasks"], shuffled)]
        print(f"\n{result.output.name}, {result.steps} steps\n")
        print("| Task | Rows | Majority class | Untrained | Trained | Trained, images shuffled |\n" + "|---" * 6 + "|")
        for task, metrics in columns[1].items():
            majority = round(metrics["majority_accuracy"] * metrics["examples"])
            print(f"| {task} | {metrics['examples']} | {majority} |", *(f"{cell(one[task])} |" for one in columns))


if __name__ == "__main__":
    main()
    plainly_asked()
