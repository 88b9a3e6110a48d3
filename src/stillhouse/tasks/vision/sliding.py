"""`predict` with `vision.stride`: a window slides over a video, and each gets its answer and probability of "yes"."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from stillhouse.data.columns import VIDEOS, WINDOW
from stillhouse.data.example import Example
from stillhouse.data.records import Record, UnusableRow
from stillhouse.data.words import words
from stillhouse.errors import InputError
from stillhouse.tasks.heads.predicting import Answer as Output
from stillhouse.tasks.vision.driving import START, start_frame
from stillhouse.tasks.vision.encoding import VisionEncoder
from stillhouse.tasks.vision.frames import thinned
from stillhouse.tasks.vision.rows import first, seconds_of
from stillhouse.tasks.vision.scoring import Answer

log = logging.getLogger(__name__)


def slide(
    record: Record, task: str, encoder: VisionEncoder, ask: Callable[[list[Example]], list[Answer]]
) -> Iterator[Output]:
    """The windows are those that `eval` scores, but go on past an accident. The task `accident` sees a last frame."""
    settings, fields = encoder.recipe.vision, record.fields
    assert settings.stride
    try:
        video = encoder.reader.video(first(fields, VIDEOS), record.file)
        start, end = seconds_of(fields)
        spans = video.spans(settings.horizon, settings.stride, max(0.0, start), min(end, video.duration))
        video.window(start, end, None)  # refuses a window outside the video
        accident = start_frame(fields.get(START), len(video.times) - 1)
    except UnusableRow as reason:
        raise InputError(f"{record.file}, line {record.line}: {reason}.") from None

    asked = {name: value for name, value in fields.items() if name not in (*VIDEOS, *WINDOW, START)}
    known: dict[str, Any] = {} if accident is None else {"accident": video.times[accident]}
    decides = False
    for span in spans:
        if fields["task"] == "accident":
            numbers = video.window(*span, None)[-1:]
        else:
            numbers = thinned(video.window(*span, settings.fps), settings.max_frames)
        window = replace(record, fields=asked | {"video": video, "frame_numbers": numbers})
        said = ask(encoder.asked(window, task)[-1:])[0]
        decides |= not {"yes", "no"}.isdisjoint(words(said.text)[:4])
        output = Output(f"{span[0]:.2f}\t{span[1]:.2f}\t{said.yes:.3f}\t{' '.join(said.text.split())}")
        output.fields = {"start": span[0], "end": span[1], "probability": said.yes, "answer": said.text} | known
        output.columns = {}
        yield output
    if not decides:
        log.warning(f'{record.file}: no answer is a yes or a no, so the probability of "yes" means little.')
