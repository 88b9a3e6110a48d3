"""`predict` for masked models: fills masks, scores sequences, or writes their embeddings."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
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
from stillhouse.modalities.masked.alphabet import MASK
from stillhouse.modalities.masked.encoding import MaskedEncoder, named, sequence_of, tiles
from stillhouse.modalities.masked.masking import model_inputs
from stillhouse.models.head import Tap

PASS_TOKENS = 4096


class Predictor:
    def __init__(self, model: Any, encoder: MaskedEncoder, open_source: Callable[[str, str, str], Source]) -> None:
        self.model, self.encoder, self.alphabet, self.open_source = model, encoder, encoder.alphabet, open_source
        self.tap = Tap(model)
        self.tap.calibrate(self._inputs([self.alphabet.wrapped(self.alphabet.targets[:1])]))

    def outputs(self, inputs: Sequence[str]) -> Iterator[str]:
        """For a sequence, its result. For a file, a line for each record: its name, a tab and its result."""
        sources = [self._source(text, number) for number, text in enumerate(inputs, 1)]
        if self.encoder.settings.embeddings:
            yield from self._write_embeddings(inputs, sources, Path(self.encoder.settings.embeddings).expanduser())
            return
        for number, (text, source) in enumerate(zip(inputs, sources, strict=True), 1):
            results = self._results(self._answer, text, source, number)
            yield "\n".join(f"{name}\t{result}" if source else result for name, result in results)

    def _source(self, text: str, number: int) -> Source | None:
        one_word = len(text.split()) == 1
        is_file = reader_for(Path(text)) and (one_word or os.path.isfile(text))  # noqa: PTH113
        return self.open_source(text, f"Input {number}", "test") if is_file else None

    def _results(
        self, work: Callable[[dict[str, Any]], Any], text: str, source: Source | None, number: int
    ) -> Iterator[tuple[str, Any]]:
        """A bad record stops the command: leaving one out would shift the results against the user's own list."""
        columns = {ours: name.strip().lower() for ours, name in self.encoder.data.columns.items()}
        for record in source.records() if source else [Record("", number, {"sequence": text})]:
            place = f"{record.file}, line {record.line}" if source else f"Input {number}"
            if isinstance(record, Problem):
                raise InputError(f"{place}: {record.reason}. Mend or remove it.")
            renamed = {ours: record.fields[name] for ours, name in columns.items() if name in record.fields}
            record = replace(record, fields=record.fields | renamed)
            try:
                yield str(record.fields.get("id") or (record.line if source else text)), work(record.fields)
            except UnusableRow as error:
                raise InputError(f"{place}: {error}{named(record)}.") from None

    def _answer(self, fields: dict[str, Any]) -> str:
        text = sequence_of(fields)
        has_mask = MASK.search(text) or self.alphabet.tokenizer.mask_token in text
        return self._filled(text) if has_mask else f"{self._score(fields):.4f}"

    def _filled(self, text: str) -> str:
        """Each mask as its likeliest token, all in one pass."""
        alphabet = self.alphabet
        ids = alphabet.ids_with_masks(text)
        for start, end in tiles(len(ids), self.encoder.room):
            if len(places := np.flatnonzero(ids[start:end] == alphabet.mask)):
                logits = self._logits([alphabet.wrapped(ids[start:end])], places + len(alphabet.opening))
                choices = alphabet.targets[alphabet.targets < logits.shape[1]]
                ids[start + places] = choices[logits[:, choices].argmax(-1).numpy()]
        return alphabet.text(ids)

    def _score(self, fields: dict[str, Any]) -> float:
        """The pseudo-log-likelihood per token (Salazar et al. 2020): each is masked in turn, and predicted."""
        scores = []
        for tokens, places in self._windows(fields):
            for some in np.array_split(places, min(len(places), 1 + len(places) * len(tokens) // PASS_TOKENS)):
                rows = np.tile(tokens, (len(some), 1))
                rows[np.arange(len(some)), some] = self.alphabet.mask
                log_q = self._logits(list(rows), np.arange(len(some)) * len(tokens) + some).log_softmax(-1)
                scores.append(log_q[torch.arange(len(some)), torch.from_numpy(tokens[some])])
        return torch.cat(scores).mean().item()

    def _embedding(self, fields: dict[str, Any]) -> np.ndarray:
        """The mean of the last layer's states over the sequence's own tokens."""
        states = []
        for tokens, places in self._windows(fields):
            _, output = self.tap(self._inputs([tokens]) | {"output_hidden_states": True})
            states.append(output.hidden_states[-1][0].float().cpu()[places])
        return torch.cat(states).mean(0).numpy()

    def _write_embeddings(self, inputs: Sequence[str], sources: list[Source | None], file: Path) -> list[str]:
        if not file.parent.is_dir() or file.is_dir():
            raise InputError(f"masked.embeddings: {file} cannot be a file. Name one in a folder that exists.")
        rows: list[tuple[str, np.ndarray]] = []
        reports = []
        for number, (text, source) in enumerate(zip(inputs, sources, strict=True), 1):
            first = len(rows)
            rows += self._results(self._embedding, text, source, number)
            if len(rows) == first:
                raise InputError(f"Input {number}: {text} has no rows. Name a file with sequences in it.")
            reports.append(f"{file}: rows {first} to {len(rows) - 1}")
        try:
            np.savez(file, ids=np.array([name for name, _ in rows]), embeddings=np.stack([row for _, row in rows]))
        except OSError as error:
            raise InputError(f"masked.embeddings: cannot write {file}: {error.strerror}. Name another.") from None
        return reports

    def _windows(self, fields: dict[str, Any]) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each window's tokens, and the positions of those that could be predicted."""
        rows = [self.alphabet.wrapped(window.ids) for window in self.encoder.windows(fields)]
        places = [np.flatnonzero(np.isin(row, self.alphabet.targets)) for row in rows]
        if not any(map(len, places)):
            raise UnusableRow("it has no known token")
        return [(row, some) for row, some in zip(rows, places, strict=True) if len(some)]

    def _inputs(self, rows: Sequence[np.ndarray]) -> dict[str, Any]:
        return moved(model_inputs(rows, self.alphabet.pad), self.model.device)

    def _logits(self, rows: Sequence[np.ndarray], positions: np.ndarray) -> Tensor:
        """[positions, vocab], on the CPU. Positions count along the rows laid end to end."""
        hidden, head = self.tap(self._inputs(rows))[0][torch.from_numpy(positions)], self.tap.head()
        return head.finish(torch.nn.functional.linear(hidden, head.weight, head.bias)).cpu()
