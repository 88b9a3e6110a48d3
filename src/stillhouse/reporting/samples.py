"""How a validation example is shown, and what a model makes of it. See `record` for the form of a text."""

import base64
import difflib
import io
import re
from collections.abc import Sequence
from itertools import groupby, zip_longest
from typing import Any

import numpy as np

from stillhouse.data.example import Example
from stillhouse.data.store import Examples
from stillhouse.models.head import HeadHook
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.masked.task import Masked
from stillhouse.tasks.speech.prompts import has_spaces
from stillhouse.tasks.speech.task import Speech
from stillhouse.tasks.text.generation import generate
from stillhouse.tasks.text.scoring import reply_start
from stillhouse.tasks.text.task import Text
from stillhouse.tasks.vision.encoding import pictures_of
from stillhouse.tasks.vision.task import VisionLanguage

Spans = list[list[str]]

CHARACTERS, SEQUENCE_TOKENS = 2000, 400  # the most that are shown of a text, and of a masked sequence
REPLY_TOKENS, OPENING_TOKENS = 128, 48  # what a text model writes, and what it is given of a document
ROLE = re.compile(r"^(system|user|assistant|model|tool)$", re.MULTILINE)  # what is left of a turn's header
IMAGES, IMAGE_SIDE, AUDIO_BITS = 8, 448, 32_000


def choose(examples: Examples, count: int) -> list[Example]:
    """Spread evenly over the set, with the tasks taking turns. No model's output has a say."""
    spread = []
    for mask in examples.labelled("task").values():
        numbers = np.flatnonzero(mask)
        wanted = min(len(numbers), count)
        places = numbers[(2 * np.arange(wanted) + 1) * len(numbers) // (2 * wanted)].tolist()
        spread.append(places[::2] + places[1::2])  # a task that gets only some turns is still spread
    turns = [number for turn in zip_longest(*spread) for number in turn if number is not None]
    return [examples[number] for number in sorted(turns[:count])]


class View:
    """For any task: its own answer if that is a text, else the likeliest token at each supervised position."""

    def __init__(self, task: Any) -> None:
        self.task, self.tokenizer = task, task.tokenizer

    def sample(self, example: Example) -> dict[str, Any]:
        return {"file": example.file, "line": example.line, "task": example.task} | self.shown(example)

    def shown(self, example: Example) -> dict[str, Any]:
        """`reference`, and any of `input`, `audio` and `images`."""
        targets = self.task.collate([example], None).targets.tolist()
        return {"input": self._text(example.tokens[~example.supervised], end=True), "reference": self._text(targets)}

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        answers = self.task.generate(model, examples) if self.task.scores else [None] * len(examples)
        return [
            _clipped(answer) if isinstance(answer, str) else self._text(self._guesses(model, example))
            for example, answer in zip(examples, answers, strict=True)
        ]

    def _guesses(self, model: Any, example: Example) -> list[int]:
        batch = self.task.collate([example], None).to(model.device)
        return HeadHook(model).logits(batch.inputs, batch.positions).argmax(-1).tolist()

    def _text(self, tokens: Any, end: bool = False) -> Spans:
        return _clipped(self.tokenizer.decode(list(map(int, tokens)), skip_special_tokens=True), end)


class TextView(View):
    def shown(self, example: Example) -> dict[str, Any]:
        start = _start(example)
        reference = self._text(example.tokens[start : start + (REPLY_TOKENS if _is_document(example) else 10**6)])
        asked = self._text(example.tokens[:start], end=True)
        if example.details.get("chat"):
            asked = [[part, "role" * (n % 2)] for n, part in enumerate(ROLE.split(asked[0][0]))]
        return {"input": asked, "reference": reference}

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        stops = self.task.stops(model, any(example.details.get("chat") for example in examples))
        prompts = [example.tokens[: _start(example)].tolist() for example in examples]
        replies = generate(model, prompts, stops, min(REPLY_TOKENS, self.task.recipe.text.max_new_tokens))
        return [self._text(reply.content) + [["…", "hidden"]] * (not reply.ended) for reply in replies]


class SpeechView(View):
    def shown(self, example: Example) -> dict[str, Any]:
        audio = _mp3(self.task.encoder.samples(example), self.task.extractor.sampling_rate)
        return {"audio": base64.b64encode(audio).decode(), "reference": _clipped(example.details["text"])}

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        return list(map(self._marked, examples, self.task.generate(model, examples)))

    def _marked(self, example: Example, heard: str) -> Spans:
        """Marks the words that the reference lacks, as the error rate's normaliser sees them."""
        details = example.details
        gap = " " if has_spaces(details["language"], details["goal"]) else ""
        english = details["language"] == "en" or details["goal"] == "translate"
        truth, said = (text.split() if gap else list(text) for text in (details["text"], heard[:CHARACTERS]))
        plain = [[self.task.scorer.normalize(word, english) for word in words] for words in (truth, said)]
        spans: Spans = []
        for kind, a, b, start, end in difflib.SequenceMatcher(None, plain[0], plain[1], autojunk=False).get_opcodes():
            ours, theirs = gap.join(said[start:end]), gap.join(truth[a:b])
            same = kind == "equal" or len({self.task.scorer.normalize(text, english) for text in (ours, theirs)}) == 1
            if ours or not same:
                spans += [[gap, ""]] * bool(spans) + [[ours or "\u2423", "" if same else "wrong"]]
        return spans if said else []


class VisionView(View):
    def shown(self, example: Example) -> dict[str, Any]:
        if "answer" not in example.details:
            return super().shown(example)
        pictures, images = pictures_of(example), []
        for number in np.unique(np.linspace(0, len(pictures) - 1, min(IMAGES, len(pictures))).round().astype(int)):
            images.append(_thumbnail(pictures[number]))
        asked = self._text(example.tokens[: example.details["prompt"]], end=True)
        asked[0][0] = "\n".join(filter(str.strip, asked[0][0].splitlines()))  # the gaps that image tokens leave
        return {"images": images, "input": asked, "reference": _clipped(example.details["answer"])}

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        """One at a time: each may have many frames."""
        answers = [self.task.generate(model, [example])[0] for example in examples]
        pairs = zip(examples, answers, strict=True)
        return [_clipped(answer.text) if answer else self._text(self._guesses(model, one)) for one, answer in pairs]


class MaskedView(View):
    def shown(self, example: Example) -> dict[str, Any]:
        puzzle = self.task.masker(example, None)
        marks = np.where(puzzle.selected, "hidden", "")
        shown = {"input": self._spelt(puzzle.shown, marks), "reference": self._spelt(puzzle.truth, marks)}
        return shown | {"masked": True} | ({"letters": True} if self.task.alphabet.rna else {})

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        found = []
        for example in examples:
            puzzle = self.task.masker(example, None)
            filled = puzzle.truth.copy()
            filled[puzzle.selected] = self._guesses(model, example)
            marks = np.where(puzzle.selected, np.where(filled == puzzle.truth, "right", "wrong"), "")
            found.append(self._spelt(filled, marks))
        return found

    def _spelt(self, tokens: np.ndarray, marks: np.ndarray) -> Spans:
        alphabet = self.task.alphabet
        spans: Spans = []
        inner = slice(len(alphabet.opening), min(len(tokens) - len(alphabet.closing), SEQUENCE_TOKENS))
        letters = {number: base for base, number in alphabet.bases.items()} | {alphabet.separator: "|"}
        for mark, run in groupby(zip(tokens[inner].tolist(), marks[inner].tolist(), strict=True), lambda pair: pair[1]):
            ids = [token for token, _ in run]
            text = "".join("_" if n == alphabet.mask else letters.get(n, "?") for n in ids)
            spans += [[text, mark]] if alphabet.rna else [[self.tokenizer.decode(ids).strip(), mark], [" ", ""]]
        return spans + [["…", ""]] * (inner.stop == SEQUENCE_TOKENS)


class HeadView(View):
    def shown(self, example: Example) -> dict[str, Any]:
        task, shown = self.task, {"reference": _clipped(self.task.reference(example))}
        if task.medium == "image":
            return shown | {"images": [_thumbnail(task.preprocessor.picture(example))]}
        if task.medium == "audio":
            audio = _mp3(task.preprocessor.samples(example), task.preprocessor.processor.sampling_rate)
            return shown | {"audio": base64.b64encode(audio).decode()}
        return (
            shown | {"input": _clipped(task.shown(example))} | ({"letters": True} if task.preprocessor.letters else {})
        )

    def outputs(self, model: Any, examples: Sequence[Example]) -> list[Spans]:
        return [_clipped(text) for text in map(self.task.displayed, examples, self.task.generate(model, examples))]


def view_of(task: Task) -> View:
    views = {Text: TextView, Speech: SpeechView, VisionLanguage: VisionView, Masked: MaskedView, HeadTask: HeadView}
    return next((view for kind, view in views.items() if isinstance(task, kind)), View)(task)


def _is_document(example: Example) -> bool:
    return bool(example.supervised[1:].all())


def _start(example: Example) -> int:
    """Where the model takes over: at the last reply, or after a document's opening."""
    return min(OPENING_TOKENS, len(example.tokens) // 2) if _is_document(example) else reply_start(example)


def _clipped(text: str, end: bool = False) -> Spans:
    """Keeps the start or, with `end`, the end."""
    text = text.strip()
    if len(text) > CHARACTERS:
        text = "…" + text[-CHARACTERS:] if end else text[:CHARACTERS] + "…"
    return [[text, ""]]


def _thumbnail(picture: Any) -> str:
    picture, file = picture.convert("RGB"), io.BytesIO()
    picture.thumbnail((IMAGE_SIDE, IMAGE_SIDE))
    picture.save(file, "JPEG", quality=75)
    return base64.b64encode(file.getvalue()).decode()


def _mp3(samples: np.ndarray, rate: int) -> bytes:
    import av

    file = io.BytesIO()
    with av.open(file, "w", "mp3") as container:
        stream: Any = container.add_stream("libmp3lame", rate=16_000, layout="mono", bit_rate=AUDIO_BITS)
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), format="flt", layout="mono")
        frame.sample_rate = rate
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()
