"""Judges each answer by the filters, and writes the kept rows and the rejected ones."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from stillhouse.data.media import Media
from stillhouse.data.records import Problem
from stillhouse.errors import InputError
from stillhouse.labelling.inputs import Inputs
from stillhouse.labelling.journal import Journal
from stillhouse.run.files import replacing
from stillhouse.tasks.labeller import Fields, Label, with_media
from stillhouse.tasks.words import repetition

VERSION = 1  # of a row's `labelled`


@dataclass
class Filters:
    max_repetition: float
    min_confidence: float
    max_wer: float | None

    def __post_init__(self) -> None:
        for flag, share in {"--max-repetition": self.max_repetition, "--min-confidence": self.min_confidence}.items():
            if not 0 <= share <= 1:
                raise InputError(f"{flag} is {share}. Give a share between 0 and 1.")
        if self.max_wer is not None and not 0 <= self.max_wer <= 1:
            raise InputError(f"--max-wer is {self.max_wer}. Give a share between 0 and 1, such as 0.1 for 10%.")

    def fault(self, label: Label, metrics: Fields) -> tuple[str, str] | None:
        """The first filter that rejects it, and the reason."""
        if label.problem:
            return "unusable", label.problem
        if metrics["repetition"] > self.max_repetition:  # before the next, since a loop is also cut off
            return "repetition", f"{metrics['repetition']:.0%} of its word 4-grams are repeats; see --max-repetition"
        if not label.ended:
            return "cut_off", "the answer had not ended at --max-new-tokens or the model's last position"
        if not label.text:
            return "empty", "the answer is empty"
        if metrics["confidence"] < self.min_confidence:
            return "confidence", f"its confidence is {metrics['confidence']}, under {self.min_confidence}"
        if self.max_wer is not None and metrics.get("wer", 0) > self.max_wer:
            return "wer", f"its WER is {metrics['wer']}, over {self.max_wer}"
        return None


class Output:
    def __init__(self, inputs: Inputs, journal: Journal, filters: Filters) -> None:
        self.inputs, self.journal, self.filters, self.path = inputs, journal, filters, journal.output
        # Not `.jsonl`, or a folder or glob of training data would take it in.
        self.rejected = self.path.with_name(f"{self.path.name}.rejected")
        self._errors = self._words = 0

    def write(self, credit: Fields) -> dict[str, Any]:
        """Both files appear whole or not at all. `credit` names the model."""
        kept, confidence, faults = 0, 0.0, Counter[str]()
        with replacing(self.path) as good, replacing(self.rejected) as bad:
            with good.open("wb") as rows, bad.open("wb") as rejected:
                for row, fault in self._rows(credit):
                    line = json.dumps(with_media(row, self._named), ensure_ascii=False, default=str) + "\n"
                    (rejected if fault else rows).write(line.encode(errors="backslashreplace"))
                    if fault:
                        faults[fault] += 1
                    else:
                        kept, confidence = kept + 1, confidence + row["labelled"]["confidence"]
            self.journal.check_output()
            self.journal.note_output(good)
        metrics: dict[str, Any] = {"kept": kept, "rejected": dict(faults.most_common())}
        metrics |= {"confidence": confidence / kept} if kept else {}
        return metrics | ({"wer": self._errors / self._words} if self._words else {})

    def _rows(self, credit: Fields) -> Iterator[tuple[Fields, str | None]]:
        labeller = self.inputs.labeller
        for item in self.inputs:
            if isinstance(item, Problem):
                yield {"file": item.file, "line": item.line, "filter": "unusable", "reason": item.reason}, "unusable"
                continue
            key, question = item
            if key not in self.journal.places:
                raise InputError(f"DATA: {question.record.file} changed while it was labelled. Run the command again.")
            labels, compared = self.journal.labels(key), Fields()
            if question.reference and not all(label.problem for label in labels):
                errors, words = labeller.errors(question, labels)
                self._errors, self._words = self._errors + errors, self._words + words
                compared = {"wer": round(errors / max(1, words), 4)}
                compared |= {"reference": question.reference} if len(labels) == 1 else {}
            for label in labels:
                metrics = {"confidence": round(label.confidence, 4), "repetition": round(repetition([label.text]), 4)}
                row = question.rest | labeller.row(question, label)
                row["labelled"] = {"version": VERSION} | credit | metrics | compared
                if fault := self.filters.fault(label, row["labelled"]):
                    place = {"file": question.record.file, "line": question.record.line}
                    row = place | {"filter": fault[0], "reason": fault[1], "row": row}
                yield row, fault[0] if fault else None

    def _named(self, media: Media) -> str:
        """A path from the output's folder. Media that the input held as bytes become files beside it."""
        if isinstance(media, bytes):
            content, media = media, self.path.with_name(f"{self.path.name}.media") / hashlib.sha256(media).hexdigest()
            if not media.exists():
                media.parent.mkdir(exist_ok=True)
                with replacing(media) as aside:
                    aside.write_bytes(content)
        folder = self.path.parent
        name = os.path.relpath(media, folder)
        if not (
            (folder / name).exists() and (folder / name).samefile(media)
        ):  # `..` leaves a link's target, not the link
            name = os.path.relpath(media.parent.resolve() / media.name, folder.resolve())
        return Path(name).as_posix()
