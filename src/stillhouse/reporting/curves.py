"""A run's curves, or several runs' laid over each other, drawn by Matplotlib as SVG.

No text of the user's goes through Matplotlib: titles and legends are the page's own.
"""

import io
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import matplotlib.style
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from stillhouse.reporting.record import Metrics, Run
from stillhouse.reporting.verdict import is_number, metrics_of

COLOURS = ("#2f6fde", "#e07b00", "#11998e", "#c2418f", "#7a5cd6", "#8a9a00", "#b5533c", "#3aa6dd")
GREY = "#8a919c"
POINTS = 300  # the most in a line
TRAINING = {
    "loss": "Training loss",
    "ce": "Cross-entropy term",
    "distill": "Distillation term",
    "hidden": "Hidden-state term",
    "balance": "Balance term",
    "taid_t": "TAID's t",
    "lr": "Learning rate",
    "grad_norm": "Gradient norm, before clipping",
    "tokens_per_second": "Training speed, tokens per second",
}
STYLE = {
    "svg.fonttype": "none",
    "font.size": 8.5,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(("axes.edgecolor", "xtick.color", "ytick.color", "grid.color"), GREY),
    "grid.alpha": 0.25,
    "ytick.major.size": 0,
}


@dataclass
class Line:
    label: str
    colour: str
    steps: np.ndarray
    values: np.ndarray
    dashed: bool = False


@dataclass
class Chart:
    title: str
    lines: list[Line]
    share: bool = False
    kept: list[tuple[int, float]] = field(default_factory=list)  # the points of the saved models

    @property
    def points(self) -> int:
        return max(len(line.steps) for line in self.lines)

    @property
    def svg(self) -> str:
        return drawn(self._draw, (3.6, 2.0), self.title)

    def _draw(self, figure: Figure) -> None:
        axes = figure.add_axes((0.135, 0.12, 0.835, 0.85))
        for line in self.lines:
            _draw(axes, line)
        for step, value in self.kept:
            axes.plot(step, value, "o", markersize=9, markerfacecolor="none", markeredgecolor=GREY)
        axes.grid(axis="y")
        top = max(map(abs, axes.get_ylim()))
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
        axes.yaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10], min_n_ticks=3))
        axes.xaxis.set_major_formatter(FuncFormatter(lambda step, _: f"{step:,.0f}"))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value, top, self.share)))


def drawn(draw: Callable[[Figure], None], inches: tuple[float, float], name: str) -> str:
    """A figure as an SVG element. `name` keeps its ids apart from those of the page's other figures."""
    with matplotlib.style.context(["default", STYLE | {"svg.hashsalt": name}]):
        figure, file = Figure(figsize=inches), io.StringIO()
        draw(figure)
        metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(file, format="svg", transparent=True, metadata=metadata)
    svg = file.getvalue()
    # Groups are numbered anew in each chart, and its style sheet would apply to the whole page.
    return re.sub(r'(?<=<g) id="[^"]*"|<style.*?</style>|\s+(?=<)', "", svg[svg.index("<svg") :], flags=re.DOTALL)


def _tick(value: float, top: float, share: bool) -> str:
    value = round(value, 12) + 0.0
    if share:
        return f"{100 * value:.4g}%"
    if value and top < 0.01:
        return re.sub(r"\.?0*e-0?", "e-", f"{value:.2e}")
    return f"{value / 1000:.4g}k" if value and top >= 1e4 else f"{value:.5g}"


def _draw(axes: Any, line: Line) -> None:
    if line.dashed:
        axes.axhline(line.values[0], color=line.colour, linestyle=(0, (4, 3)), linewidth=1.1)
    elif len(line.steps) > POINTS:  # each stretch's mean, in a band from its least to its most: no spike is lost
        steps, values = (np.array_split(part, POINTS // 2) for part in (line.steps, line.values))
        middles = [part.mean() for part in steps]
        axes.fill_between(
            middles,
            *zip(*((v.min(), v.max()) for v in values), strict=True),
            color=line.colour,
            alpha=0.18,
            linewidth=0,
        )
        axes.plot(middles, [part.mean() for part in values], color=line.colour, linewidth=1.3)
    else:
        marker = "o" if len(line.steps) <= 25 else None
        axes.plot(line.steps, line.values, color=line.colour, linewidth=1.3, marker=marker, markersize=3)


def _line(label: str, number: int, rows: Iterable[Metrics], *path: str) -> list[Line]:
    """One line, or none if no row has that metric."""
    points = []
    for row in rows:
        value: Any = row
        for name in path:
            value = value.get(name) if isinstance(value, dict) else None
        if is_number(value) and np.isfinite(value):
            points.append((row["step"], value))
    return [Line(label, COLOURS[number % len(COLOURS)], *np.array(points, float).T)] if points else []


def validation_charts(runs: Sequence[Run]) -> list[Chart]:
    charts, known = [], metrics_of(runs)
    for name in dict.fromkeys(name for run in runs for name in run.validation):
        rows = [list(run.validation.get(name, {}).values()) for run in runs]
        for key, metric in known.items():
            chart = Chart(f"{metric.label} on {name}", [], metric.share)
            levels = {}
            for number, run in enumerate(runs):
                chart.lines += _line(run.name if len(runs) > 1 else "", number, rows[number], key)
                if is_number(value := run.metrics("after", name).get(key)):
                    chart.kept.append((run.step or 0, value))
                if is_number(value := run.metrics("teacher", name).get(key)):
                    levels[value] = Line("teacher", GREY, np.zeros(1), np.array([value]), dashed=True)
            tasks = sorted({task for row in rows[0] for task in row.get("tasks", {})}) if len(runs) == 1 else []
            if chart.lines and len(tasks) > 1:
                chart.lines[0].label = "all tasks"
                for number, task in enumerate(tasks, 1):
                    chart.lines += _line(task, number, rows[0], "tasks", task, key)
            if chart.lines:
                chart.lines += list(levels.values())[:1] if len({round(level, 3) for level in levels}) == 1 else []
                charts.append(chart)
    return charts


def training_charts(runs: Sequence[Run]) -> list[Chart]:
    charts = []
    for key, title in TRAINING.items():
        if key == "ce" and all(row.get("ce") == row.get("loss") for run in runs for row in run.train):
            continue
        labels = [run.name if len(runs) > 1 else "" for run in runs]
        if lines := [line for n, run in enumerate(runs) for line in _line(labels[n], n, run.train, key)]:
            charts.append(Chart(title, lines))
    for run in runs:
        tasks = sorted({task for row in run.train for task in row.get("tasks", {})})
        lines = [line for n, task in enumerate(tasks, 1) for line in _line(task, n, run.train, "tasks", task, "loss")]
        if len(lines) > 1:
            charts.append(Chart("Training loss by task" + f", {run.name}" * (len(runs) > 1), lines))
    return charts
