"""`predict --plot`: the probability of "yes" over time, with a panel for each video."""

import logging
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

from stillhouse.errors import InputError
from stillhouse.reporting.curves import COLOURS, GREY, STYLE
from stillhouse.run.files import check_new_file, replacing

log = logging.getLogger(__name__)

FORMATS = (".png", ".svg", ".pdf")
MOST_VIDEOS, LONGEST_TITLE = 24, 90

Window = dict[str, Any]


def plotted(answers: Iterable[tuple[str, str]], name: str) -> Iterator[tuple[str, str]]:
    """Passes the answers on, and draws them after the last. The file's name is checked before the first."""
    path = Path(name).expanduser()
    if path.suffix.lower() not in FORMATS:
        raise InputError(f"--plot: end the name '{name}' with {', '.join(FORMATS[:-1])} or {FORMATS[-1]}.")
    check_new_file(path, "--plot")
    videos: list[tuple[str, list[Window]]] = []
    for given, answer in answers:
        window = getattr(answer, "fields", {})
        if not {"end", "probability"} <= window.keys():
            raise InputError(
                f"--plot draws a window that slides over a video, and none does over '{given[:LONGEST_TITLE]}'. "
                "Give a vision-language model videos, and set vision.stride, such as vision.stride=0.5."
            )
        if not videos or videos[-1][0] != given or window["end"] <= videos[-1][1][-1]["end"]:
            videos.append((given, []))
        videos[-1][1].append(window)
        yield given, answer
    if not videos:
        raise InputError("--plot: the inputs hold no video. Name one.")
    if len(videos) > MOST_VIDEOS:
        log.warning(f"--plot shows the first {MOST_VIDEOS} of {len(videos):,} videos. --output keeps them all.")
    with matplotlib.style.context(["default", STYLE]), replacing(path) as aside:
        figure_of(videos[:MOST_VIDEOS]).savefig(aside, format=path.suffix.lower()[1:], dpi=150)


def figure_of(videos: list[tuple[str, list[Window]]]) -> Figure:
    figure = Figure(figsize=(7, 0.4 + 1.7 * len(videos)), layout="constrained")
    for axes, (name, windows) in zip(figure.subplots(len(videos), squeeze=False)[:, 0], videos, strict=True):
        ends, probabilities = ([window[key] for window in windows] for key in ("end", "probability"))
        axes.plot(ends, probabilities, color=COLOURS[0], marker="o" if len(ends) <= 60 else None, markersize=3)
        axes.axhline(0.5, color=GREY, linestyle=(0, (4, 3)), linewidth=1)
        if (accident := windows[0].get("accident")) is not None:
            axes.axvline(accident, color=COLOURS[1], label="accident")
            axes.legend(loc="upper left", frameon=False)
        axes.set_title(name[-LONGEST_TITLE:], loc="left", parse_math=False)
        axes.set(ylim=(-0.03, 1.03), ylabel="P(yes)")
        axes.set_xlim(left=windows[0]["start"])
        axes.grid(axis="y")
    axes.set_xlabel("End of the window, in seconds")
    return figure
