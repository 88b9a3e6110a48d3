"""mRNA2vec as the model of `predict`. It has no token head, so embeddings are all that it gives."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from transformers import T5EncoderModel

from stillhouse.batch import Batch, moved
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.errors import InputError
from stillhouse.models.loading import ModelSource
from stillhouse.models.rna import mrna2vec
from stillhouse.models.rna.tokenizer import rna_tokenizer
from stillhouse.tasks.base import Task
from stillhouse.tasks.masked.alphabet import Alphabet
from stillhouse.tasks.masked.encoding import REGIONS, MaskedEncoder
from stillhouse.tasks.masked.masking import model_inputs
from stillhouse.tasks.masked.prediction import Predictor, Windows
from stillhouse.tasks.masked.teachers import codon_row, in_windows

WHOLE = 2**31  # a sequence becomes codons first, and is cut into windows then


class CodonEmbeddings(Task):
    name = "mRNA2vec"
    auto_class = T5EncoderModel
    fields = ("sequence", "text", "id", *REGIONS, "cds_start", "cds_end")
    own_keys = ("masked.*",)

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        if self.training or recipe.data.validation or not recipe.masked.embeddings:
            raise self._only_embeddings()
        if recipe.data.max_length:
            raise InputError(f"data.max_length: mRNA2vec reads windows of {mrna2vec.MAX_TOKENS} tokens. Remove it.")
        self.tokenizer = rna_tokenizer(WHOLE)
        self.encoder = MaskedEncoder(Alphabet(self.tokenizer, "model"), recipe, WHOLE, in_codons=True)

    def _only_embeddings(self) -> InputError:
        return InputError(
            f"{self.student.base} is mRNA2vec, which has no token head to train or to score. For its embeddings, run "
            "`predict` with masked.embeddings=FILE.npz. To teach a model or compare one with it, make it teacher.name."
        )

    @classmethod
    def accepts(cls, config: Any) -> bool:
        return isinstance(config, mrna2vec.CodonConfig)

    def fingerprint(self) -> Any:
        raise self._only_embeddings()

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        raise self._only_embeddings()

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        raise self._only_embeddings()

    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        return zip(inputs, CodonPredictor(model, self.encoder).outputs(inputs), strict=True)


class CodonPredictor(Predictor):
    """An embedding is the mean state over the known codons, each from the window that a student is taught it in."""

    def _windows(self, fields: dict[str, Any], kind: str) -> Windows:
        (whole,) = self.encoder.windows(fields, kind)
        row, _ = codon_row(self.alphabet.wrapped(whole.ids), whole.frames, self.alphabet)
        if not (known := row >= mrna2vec.FIRST_CODON).any():
            raise UnusableRow("it has no whole codon of known bases")
        windows, (places,) = in_windows([row], mrna2vec.MAX_TOKENS, 1, 1)
        numbers, positions = np.divmod(places[known], len(windows[0]))
        return [(window, positions[numbers == number]) for number, window in enumerate(windows)]

    def _states(self, rows: Sequence[np.ndarray]) -> Any:
        return self.model(**moved(model_inputs(rows, mrna2vec.PAD), self.model.device)).last_hidden_state
