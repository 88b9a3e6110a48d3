"""`predict` for masked models: fills masks, scores sequences, or writes their embeddings."""

import logging
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import moved
from stillhouse.data.readers import reader_for
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.sources import Source
from stillhouse.errors import InputError
from stillhouse.models.head import HeadHook
from stillhouse.tasks.masked.alphabet import MASK
from stillhouse.tasks.masked.encoding import MaskedEncoder, named, tiles
from stillhouse.tasks.masked.masking import model_inputs
from stillhouse.terminal import progress

log = logging.getLogger(__name__)

PASS_TOKENS = 4096
SORTED_TOGETHER = 512  # records, so that a batch holds like lengths

Windows = list[tuple[np.ndarray, np.ndarray]]  # each one's tokens, and the positions of those that could be predicted


@dataclass
class Job:
    name: str
    masked: np.ndarray | None  # the ids of a sequence with masks to fill
    windows: Windows  # of any other


class Predictor:
    def __init__(self, model: Any, encoder: MaskedEncoder) -> None:
        self.model, self.encoder, self.alphabet = model, encoder, encoder.alphabet

    @cached_property
    def hook(self) -> HeadHook:
        hook = HeadHook(self.model)
        hook.calibrate(self._inputs([self.alphabet.wrapped(self.alphabet.targets[:1])]))
        return hook

    def outputs(self, inputs: Sequence[str]) -> Iterator[str]:
        """For a sequence, its result. For a file, a line for each record: its name, a tab and its result."""
        sources = [self._source(text, number) for number, text in enumerate(inputs, 1)]
        given = list(zip(inputs, sources, range(1, len(inputs) + 1), strict=True))
        # Every record is read once before any work, so that a bad last one wastes none.
        self.encoder.tally.clear()
        counts = [sum(1 for _ in self._jobs(*one)) for one in given]
        if unframed := self.encoder.notices():
            log.warning(unframed[0])
        if 0 in counts:
            raise InputError(f"{inputs[counts.index(0)]} has no rows. Name a file with sequences in it.")
        if file := self.encoder.settings.embeddings:
            jobs = chain.from_iterable(self._jobs(*one) for one in given)
            self._write_embeddings(jobs, sum(counts), Path(file).expanduser())
            yield from (f"{file}: rows {a} to {b - 1}" for a, b in pairwise(accumulate(counts, initial=0)))
            return
        for (text, source, number), count in zip(given, counts, strict=True):
            lines = []
            with progress(f"Input {number}", count) as advance:
                for job in self._jobs(text, source, number):
                    result = f"{self._score(job.windows):.4f}" if job.masked is None else self._filled(job.masked)
                    lines.append(f"{job.name}\t{result}" if source else result)
                    advance(len(lines), "")
            yield "\n".join(lines)

    def _source(self, text: str, number: int) -> Source | None:
        is_path = os.path.exists(text) or (len(text.split()) == 1 and reader_for(Path(text)))  # noqa: PTH110
        return self.encoder.open(text, f"Input {number}", "test") if is_path else None

    def _jobs(self, text: str, source: Source | None, number: int) -> Iterator[Job]:
        """A bad record stops the command: leaving one out would shift the results against the user's own list."""
        encoder = self.encoder
        columns = {ours: name.strip().lower() for ours, name in encoder.data.columns.items()} if source else {}
        kind = "codons" if source and encoder.settings.windows == "codons" else "tile"
        for record in source.records() if source else [Record("", number, {"sequence": text})]:
            place = f"{record.file}, line {record.line}" if source else f"Input {number}"
            if isinstance(record, Problem):
                raise InputError(f"{place}: {record.reason}. Fix or remove it.")
            if absent := [ours for ours, name in columns.items() if name not in record.fields]:
                raise InputError(
                    f"data.columns.{absent[0]}: {place} has no column '{columns[absent[0]]}'. "
                    f"It has: {', '.join(list(record.fields)[:20])}."
                )
            fields = record.fields | {ours: record.fields[name] for ours, name in columns.items()}
            name = str(fields.get("id") or (record.line if source else text))
            try:
                sequence = encoder.sequence(fields)
                has_mask = MASK.search(sequence) or self.alphabet.tokenizer.mask_token in sequence
                if has_mask and not encoder.settings.embeddings:
                    yield Job(name, self.alphabet.ids_with_masks(sequence), [])
                else:
                    yield Job(name, None, self._windows(fields, kind))
            except UnusableRow as error:
                raise InputError(f"{place}: {error}{named(record)}.") from None

    def _filled(self, ids: np.ndarray) -> str:
        """Each mask as its likeliest token, all in one pass."""
        alphabet = self.alphabet
        for start, end in tiles(len(ids), self.encoder.room):
            if len(places := np.flatnonzero(ids[start:end] == alphabet.mask)):
                logits = self._logits([alphabet.wrapped(ids[start:end])], places + len(alphabet.opening))
                choices = alphabet.targets[alphabet.targets < logits.shape[1]]
                ids[start + places] = choices[logits[:, choices].argmax(-1).numpy()]
        return alphabet.text(ids)

    def _score(self, windows: Windows) -> float:
        """The pseudo-log-likelihood per token (Salazar et al. 2020): each is masked in turn, and predicted."""
        scores = []
        for tokens, places in windows:
            for some in np.array_split(places, min(len(places), 1 + len(places) * len(tokens) // PASS_TOKENS)):
                rows = np.tile(tokens, (len(some), 1))
                rows[np.arange(len(some)), some] = self.alphabet.mask
                log_q = self._logits(list(rows), np.arange(len(some)) * len(tokens) + some).log_softmax(-1)
                scores.append(log_q[torch.arange(len(some)), torch.from_numpy(tokens[some])])
        return torch.cat(scores).mean().item()

    def _embeddings(self, jobs: list[Job]) -> np.ndarray:
        """[jobs, width] the mean of the last layer's states over each sequence's own tokens."""
        waiting = [(number, *window) for number, job in enumerate(jobs) for window in job.windows]
        waiting.sort(key=lambda entry: -len(entry[1]))
        sums: list[Any] = [0] * len(jobs)
        while waiting:
            size = max(1, PASS_TOKENS // len(waiting[0][1]))
            some, waiting = waiting[:size], waiting[size:]
            final = self._states([tokens for _, tokens, _ in some]).float().cpu()
            for (number, _, places), states in zip(some, final, strict=True):
                sums[number] += states[places].sum(0)
        counts = [sum(len(places) for _, places in job.windows) for job in jobs]
        return (torch.stack(sums) / torch.tensor(counts)[:, None]).numpy()

    def _states(self, rows: Sequence[np.ndarray]) -> Tensor:
        return self.hook(self._inputs(rows) | {"output_hidden_states": True})[1].hidden_states[-1]

    def _write_embeddings(self, jobs: Iterator[Job], total: int, file: Path) -> None:
        if not file.parent.is_dir() or file.is_dir():
            raise InputError(f"masked.embeddings: {file} cannot be a file. Name one in a folder that exists.")
        names, blocks = [], []
        with progress("Embedding", total) as advance:
            while some := list(islice(jobs, SORTED_TOGETHER)):
                names += [job.name for job in some]
                blocks.append(self._embeddings(some))
                advance(len(names), "")
        try:
            np.savez(file, ids=np.array(names), embeddings=np.concatenate(blocks))
        except OSError as error:
            raise InputError(f"masked.embeddings: cannot write {file}: {error.strerror}. Name another.") from None

    def _windows(self, fields: dict[str, Any], kind: str) -> Windows:
        rows = [self.alphabet.wrapped(window.ids) for window in self.encoder.windows(fields, kind)]
        places = [np.flatnonzero(np.isin(row, self.alphabet.targets)) for row in rows]
        if not any(map(len, places)):
            raise UnusableRow("it has no known token")
        return [(row, some) for row, some in zip(rows, places, strict=True) if len(some)]

    def _inputs(self, rows: Sequence[np.ndarray]) -> dict[str, Any]:
        return moved(model_inputs(rows, self.alphabet.pad), self.model.device)

    def _logits(self, rows: Sequence[np.ndarray], positions: np.ndarray) -> Tensor:
        """[positions, vocab], on the CPU. Positions count along the rows laid end to end."""
        return self.hook.logits(self._inputs(rows), torch.from_numpy(positions)).cpu()
