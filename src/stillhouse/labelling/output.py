"""Writes the kept rows and the rejected ones."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from stillhouse.data.media import Media
from stillhouse.data.records import Problem
from stillhouse.errors import InputError
from stillhouse.labelling.filters import Review
from stillhouse.labelling.inputs import Inputs
from stillhouse.run.files import replacing
from stillhouse.tasks.labeller import Fields, with_media


class Output:
    def __init__(self, inputs: Inputs, review: Review, failed: Mapping[str, str]) -> None:
        """`failed` says, by key, why a server gave no answer."""
        self.inputs, self.review, self.failed = inputs, review, failed
        self.journal, self.path = review.journal, review.journal.output
        # Not `.jsonl`, or a folder or glob of training data would take it in.
        self.rejected = self.path.with_name(f"{self.path.name}.rejected")
        self._errors = self._words = 0

    def write(self) -> dict[str, Any]:
        """Both files appear whole or not at all."""
        kept, rated, confidence, faults = 0, 0, 0.0, Counter[str]()
        with replacing(self.path) as good, replacing(self.rejected) as bad:
            with good.open("wb") as rows, bad.open("wb") as rejected:
                for row, fault in self._rows():
                    line = json.dumps(with_media(row, self._named), ensure_ascii=False, default=str) + "\n"
                    (rejected if fault else rows).write(line.encode(errors="backslashreplace"))
                    if fault:
                        faults[fault] += 1
                    else:
                        kept, rated = kept + 1, rated + ("confidence" in row["labelled"])
                        confidence += row["labelled"].get("confidence", 0)
            self.journal.check_output()
            self.journal.note_output(good)
        metrics: dict[str, Any] = {"kept": kept, "rejected": dict(faults.most_common())}
        metrics |= {"confidence": confidence / rated} if rated else {}
        return metrics | ({"wer": self._errors / self._words} if self._words else {})

    def _rows(self) -> Iterator[tuple[Fields, str | None]]:
        for item in self.inputs:
            if isinstance(item, Problem):
                yield {"file": item.file, "line": item.line, "filter": "unusable", "reason": item.reason}, "unusable"
                continue
            key, question = item
            place = {"file": question.record.file, "line": question.record.line}
            if key in self.failed:
                yield place | {"filter": "failed", "reason": self.failed[key]}, "failed"
                continue
            if key not in self.journal.places:
                raise InputError(f"DATA: {question.record.file} changed while it was labelled. Run the command again.")
            attempt = self.review.best(key, question)
            self._errors, self._words = self._errors + attempt.errors, self._words + attempt.words
            for row, fault in zip(attempt.rows, attempt.faults, strict=True):
                yield (place | {"filter": fault[0], "reason": fault[1], "row": row}, fault[0]) if fault else (row, None)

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
