"""`report.html`: one file with no script, that fetches nothing."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path, PurePath
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from stillhouse.config.loading import flatten, load_recipe
from stillhouse.credentials import scrubber
from stillhouse.reporting import verdict
from stillhouse.reporting.curves import training_charts, validation_charts
from stillhouse.reporting.mistakes import mistakes_of
from stillhouse.reporting.privacy import short_name, without_secrets
from stillhouse.reporting.record import Run
from stillhouse.run.files import write_text

LISTED = 100  # skipped rows, and cut ones


@dataclass
class Problems:
    title: str
    file: str
    count: int
    rows: list[dict[str, Any]]


def write_page(runs: Sequence[Run], target: Path) -> None:
    scrub, home = scrubber(), re.compile(re.escape(str(Path.home()).rstrip("/\\") or "\0") + r"(?=[/\\])")
    pages = Environment(
        loader=PackageLoader(__package__, "."),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: home.sub("~", scrub(value)) if type(value) is str else value,
    )
    pages.filters["base64"] = lambda text: Markup(re.sub(r"[^A-Za-z0-9+/=]", "", text))
    pages.filters["short"] = short_name
    alone = len(runs) == 1
    html = pages.get_template("page.html.jinja").render(
        title=runs[0].name if alone else f"{len(runs)} runs compared",
        summaries=[(run.name, summary(run), verdict.headline(run)) for run in runs],
        warnings=[f"{run.name}: " * (not alone) + text for run in runs for text in verdict.warnings(run)],
        notes=[f"{run.name}: " * (not alone) + text for run in runs for text in _notes(run)],
        splits=verdict.set_tables(runs),
        cost=verdict.cost_table(runs),
        charts={"Validation": validation_charts(runs), "Training": training_charts(runs)},
        mistakes=mistakes_of(runs),
        samples=_samples(runs),
        problems=[found for run in runs for found in _problems(run, "" if alone else f" in {run.name}")],
        settings=_settings(runs),
    )
    write_text(target, html)


def summary(run: Run) -> str:
    recipe = run.recipe
    if run.teachers:
        text = f"{run.base} distilled from {run.teachers}"
        text += f" by {recipe.loss.divergence if recipe.loss.distill else 'hidden states'}"
    else:
        text = f"{run.base} {'pretrained from random weights' if recipe.model.init == 'random' else 'fine-tuned'}"
    text += f", with LoRA of rank {recipe.lora.rank}" if recipe.lora else ""
    text += f". {verdict.counted(run.last_step, 'step')} of {verdict.counted(recipe.train.batch_size, 'example')}"
    if seconds := [row["seconds"] for row in run.train if verdict.is_number(row.get("seconds"))]:
        time = timedelta(seconds=round(sum(seconds) / len(seconds) * run.last_step))
        text += f", to epoch {run.train[-1].get('epoch', 0):.2f}; the updates took {time}"
    return text + "."


def _notes(run: Run) -> list[str]:
    notes, planned = list(run.findings.get("notes", [])), run.findings.get("steps", 0)
    if run.findings and not run.findings.get("finished"):
        notes.append(f"The run has not finished: it is at step {run.last_step:,} of {planned:,}.")
    elif run.last_step < planned:
        notes.append(f"It stopped early, at step {run.last_step:,} of {planned:,}, as validation no longer improved.")
    if run.train and (skipped := run.train[-1].get("skipped")):
        notes.append(f"{skipped:,} updates were skipped, as their gradient was not finite.")
    return notes


def _samples(runs: Sequence[Run]) -> dict[str, list[dict[str, Any]]]:
    """For each set, its samples, each with the output of every model that was given that very sample."""
    found: dict[str, dict[str, dict[str, Any]]] = {}
    for entry in verdict.entries(runs):
        for name, outputs in entry.facts.get("outputs", {}).items():
            for sample, output in zip(entry.run.findings["samples"][name], outputs, strict=True):
                key = json.dumps([sample.get(part) for part in ("input", "reference", "audio", "images")])
                shown = found.setdefault(name, {}).setdefault(key, sample | {"outputs": []})
                shown["outputs"].append((entry, output))
    return {name: list(samples.values()) for name, samples in found.items()}


def _problems(run: Run, where: str) -> list[Problems]:
    """The first rows, taking turns between the kinds of reason so that a rare one is seen too."""
    found = []
    for file, title in (("skipped.jsonl", "skipped"), ("cut.jsonl", "cut")):
        kinds: Counter[str] = Counter()
        rows: list[tuple[int, dict[str, Any]]] = []
        for row in run.problems(file):
            kinds[kind := re.sub(r"\d+", "", row["reason"])[:24]] += 1
            if kinds[kind] <= LISTED and len(rows) < 100 * LISTED:
                rows.append((kinds[kind], row))
        first = [row for _, row in sorted(rows, key=lambda pair: pair[0])[:LISTED]]
        first.sort(key=lambda row: (PurePath(row["file"]), row["line"]))
        found.append(Problems(title + where, file, kinds.total(), first))
    return [one for one in found if one.count]


def _settings(runs: Sequence[Run]) -> dict[str, list[tuple[str, list[str]]]]:
    """Each key with its value in every run. First those that differ between the runs or, for one, from the defaults."""
    recipes = [without_secrets(run.settings) for run in runs]
    others = recipes[1:] or [flatten(load_recipe({"model.name": "-"}).model_dump(mode="json"))]
    parts: dict[str, list[tuple[str, list[str]]]] = {"notable": [], "rest": []}
    for key in dict.fromkeys(key for recipe in recipes for key in recipe):
        values = [recipe.get(key) for recipe in recipes]
        differs = key != "output" and any((other.get(key) or None) != (values[0] or None) for other in others)
        texts = [value if isinstance(value, str) else json.dumps(value, ensure_ascii=False) for value in values]
        parts["notable" if differs else "rest"].append((key, texts if differs or key == "output" else texts[:1]))
    return parts
