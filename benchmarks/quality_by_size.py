"""Quality against size: `shrink --size` beside dropping layers, each before and after distillation.

    python benchmarks/quality_by_size.py TEACHER --smaller MODEL --train A --test B --metric spearman --output DIR

Words of the form key=value go to `train`. Finished points are kept in DIR, so a stopped sweep goes on. The plot is
DIR/quality-by-size.svg.
"""

import argparse
import json
import math
import shutil
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure
from transformers import AutoConfig

import stillhouse
from stillhouse.config.loading import load_recipe
from stillhouse.pruning.stack import Stack, count_parameters
from stillhouse.training.build import resolve_run

METHODS = {"size": ("shrink --size", "#1f6fb2"), "layers": ("Dropping layers", "#c2571a")}


def published(name: str, options: argparse.Namespace) -> dict:
    task = resolve_run(load_recipe({"model.name": name})).task
    model = task.load_frozen(task.student, None)
    layer = count_parameters(Stack(model, None).layers[-1])
    return {"name": name, "parameters": count_parameters(model), "layer": layer, "before": score(name, options)}


def score(model: str | Path, options: argparse.Namespace) -> float:
    return stillhouse.evaluate(model, options.test)[options.metric]


def distilled(model: str | Path, options: argparse.Namespace) -> float:
    """Every model gets the same training, the published ones too: the rows' own labels can lift it over its teacher."""
    shutil.rmtree(run := options.output / "run", ignore_errors=True)
    keys = {"model.name": str(model), "teacher.name": options.teacher, "data.train": options.train}
    stillhouse.train(keys | {"output": str(run), "track.samples": 0}, options.keys)
    return score(run, options)


def student(method: str, size: float, teacher: dict, options: argparse.Namespace) -> dict:
    shutil.rmtree(shrunk := options.output / "shrunk", ignore_errors=True)
    dropped = math.ceil((1 - size) * teacher["parameters"] / teacher["layer"])
    layers = max(1, AutoConfig.from_pretrained(options.teacher).num_hidden_layers - dropped)
    cut = {"size": size, "tokens": options.tokens} if method == "size" else {"layers": layers}
    found = stillhouse.shrink(options.teacher, output=shrunk, data=options.train, **cut)
    return found | {"before": score(shrunk, options), "after": distilled(shrunk, options)}


def plot(points: dict, metric: str, file: Path) -> None:
    figure = Figure(figsize=(7, 4.2), layout="constrained")
    axes, whole = figure.subplots(), points["teacher"]["parameters"]
    for method, (label, colour) in METHODS.items():
        own = sorted((one for key, one in points.items() if key.startswith(method)), key=lambda one: one["parameters"])
        sizes = [one["parameters"] / whole for one in own]
        axes.plot(sizes, [one["after"] for one in own], "o-", color=colour, label=f"{label}, then distilled")
        axes.plot(sizes, [one["before"] for one in own], "o--", color=colour, mfc="white", label=f"{label}, untrained")
    for key, marker in (("teacher", "*"), ("smaller", "D")):
        one = points[key]
        label = one["name"].rpartition("/")[2]
        style = {"marker": marker, "color": "#333333", "markersize": 8, "linestyle": ""}
        axes.plot(one["parameters"] / whole, one["after"], label=f"{label}, then distilled", **style)
        axes.plot(one["parameters"] / whole, one["before"], label=label, mfc="white", **style)
    axes.set(xlabel="Share of the teacher's parameters", ylabel=metric.replace("_", " ").capitalize())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e5e5")
    axes.legend(frameon=False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "quality"}):
        figure.savefig(file, metadata={"Date": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("teacher")
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--smaller", required=True, help="the nearest smaller published model")
    parser.add_argument("--train", nargs="+", required=True)
    parser.add_argument("--test", required=True)
    parser.add_argument("--metric", required=True)
    parser.add_argument("--sizes", nargs="+", type=float, default=[0.9, 0.8, 0.7, 0.6, 0.5, 0.4])
    parser.add_argument("--tokens", type=int, default=65536)
    parser.add_argument("--output", type=Path, required=True)
    options = parser.parse_intermixed_args()
    options.output.mkdir(parents=True, exist_ok=True)
    file = options.output / "points.json"
    points = json.loads(file.read_bytes()) if file.exists() else {}
    for key in ("teacher", "smaller"):
        points[key] = points.get(key) or published(getattr(options, key), options)
        points[key]["after"] = points[key].get("after") or distilled(getattr(options, key), options)
    for size in options.sizes:
        for method in METHODS:
            if (key := f"{method} {size}") not in points:
                points[key] = student(method, size, points["teacher"], options)
                file.write_text(json.dumps(points, indent=1))
            print(key, points[key], flush=True)
    plot(points, options.metric, options.output / "quality-by-size.svg")


if __name__ == "__main__":
    main()
