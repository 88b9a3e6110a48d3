"""Base-pair models: an RNA's secondary structure, as the nested pairs of the highest expected accuracy."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.records import Problem, Record, UnusableRow
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models import classifier
from stillhouse.models.head import FinalStateHook, Hook
from stillhouse.models.loading import ModelSource
from stillhouse.models.rna import folding
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.rna.pairs import RnaForBasePairs
from stillhouse.tasks.heads import cells
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.heads.dot_brackets import read_pairs, write_pairs
from stillhouse.tasks.heads.preprocessors import Details
from stillhouse.tasks.heads.scores import interval

PARTLY_LEARNT = (
    "Some structures have pseudoknots, pairs other than AU, GC and GU, or loops of under three bases. The model cannot "
    "give those pairs, so it learns the most that remain, and is scored on all."
)

Answer = dict[folding.Pair, float]  # the chosen pairs, with their probabilities


class PairHook(FinalStateHook):
    """One position for each sequence, which holds all its scores."""

    def __call__(self, inputs: dict[str, Any]) -> tuple[Tensor, Any]:
        output = self.model(**inputs)
        return output.logits.flatten(1), output


class Pairs(HeadTask):
    """An example's "label" is its dot-bracket string. Its "nested" pairs are those that the model can learn."""

    name = head = "pairs"
    auto_class = RnaForBasePairs
    head_keys = ("head.threshold",)
    fields = ("text", "sequence", "structure", "task", "difficulty")
    scores = {"f1": -1, "precision": -1, "recall": -1}  # noqa: RUF012
    metric = "f1"

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        if not isinstance(student.config, RnaConfig):
            raise InputError(
                f"model.head=pairs needs rna-small or a model trained from it, and {student.base} is a "
                f"{student.config.model_type} model. For a dot or a bracket at each base, set model.head=tag."
            )
        if teacher:
            raise InputError(
                "teacher.name: a base-pair model takes no teacher. Let that write structures with `stillhouse label`, "
                "and add them to data.train."
            )
        class_weights = [recipe.loss.class_weights, *(task.class_weights for task in recipe.data.tasks.values())]
        if recipe.loss.focal or any(class_weights):
            raise InputError("loss.focal and class weights do not apply to a base-pair model. Remove them.")
        super().__init__(recipe, student, teacher)
        self.keeps_head = self.saved.head == self.head and not student.random

    def default_length(self) -> int:
        return self.preprocessor.limit

    def load(self, source: ModelSource, dtype: Any) -> Any:
        def may_lack(_: Any, name: str) -> bool:
            return name.startswith("pair_head.") and (not self.keeps_head or bool(source.adapter))

        model = classifier.load_for_head(source, self.auto_class, dtype, may_lack)
        self.head_modules = ["pair_head"]
        self.speed_up(model, source)
        return model

    def hook(self, model: Any) -> Hook:
        return PairHook(model)

    def loss_weights(self) -> dict[str, float]:
        return {"structure" if name == "ce" else name: weight for name, weight in super().loss_weights().items()}

    def encode(self, records: Iterable[Record], task: str) -> Iterator[Example | Problem]:
        for item in super().encode(records, task):
            if isinstance(item, Example) and "label" in item.details:
                pairs, possible = read_pairs(item.details["label"]), folding.possible_pairs(self.shown(item))
                item.details["nested"] = folding.best_nested({pair: 1.0 for pair in pairs if possible[pair]})
                if len(item.details["nested"]) < len(pairs):
                    self._notices.add(PARTLY_LEARNT)
            yield item

    def examples(self, record: Record, columns: Columns) -> Iterator[Example | Problem]:
        """A sequence is never cut: its ends may pair with each other."""
        details = self.preprocessor.read(record, columns.inputs)
        if not (length := len(details["texts"][0])):
            raise UnusableRow("its sequence is empty")
        tokens, size, cut = self.preprocessor.measure(details)
        if cut:
            raise UnusableRow(f"{cut}, and a structure needs the whole sequence")
        details |= self.label(record, columns)
        if "label" in details and len(details["label"]) != length:
            raise UnusableRow(f"it has {length} bases, gaps aside, and a structure of {len(details['label'])}")
        yield self.example(record, details, tokens, size)

    def label(self, record: Record, columns: Columns) -> Details:
        cell = record.fields.get(columns.labels[0]) if columns.labels else None
        if cells.is_empty(cell):
            return {}
        if not isinstance(cell, str):
            raise UnusableRow(f"'{columns.labels[0]}' is not a dot-bracket string")
        structure = cell.split()[0]  # RNAfold puts the energy after it
        read_pairs(structure)
        return {"label": structure}

    def learn_labels(self, splits: Splits) -> None:
        if self.training and not any(label.strip(".") for label in self.labels_of(splits.train)):
            raise InputError("No training row has a base pair, so there is nothing to learn. Check the column.")

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        lengths = [len(self.shown(example)) for example in examples]
        partners = np.full((len(examples), max(lengths)), -1)
        possible = np.zeros((*partners.shape, max(lengths)), bool)
        for row, (example, length) in enumerate(zip(examples, lengths, strict=True)):
            possible[row, :length, :length] = folding.possible_pairs(self.shown(example))
            for i, j in example.details.get("nested", ()):
                partners[row, i] = j
        extras = {"possible": torch.from_numpy(possible), "bases": torch.tensor(lengths)}
        return self.batch(examples, torch.from_numpy(partners), **extras)

    def output(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        return model(**inputs).logits.flatten(1)

    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Answer]:
        """The gamma-centroid structure (Hamada et al. 2009): the most probability above the threshold."""
        sequences, threshold, answers = list(map(self.shown, examples)), self.recipe.head.threshold, []
        longest = max(map(len, sequences))
        for sequence, scores in zip(sequences, rows.unflatten(1, (-1, longest, longest)).numpy(), strict=True):
            own = scores[:, : len(sequence), : len(sequence)]
            probabilities = folding.partition(own, folding.possible_pairs(sequence))[1].sum(0)
            likely = {(i, j): float(probabilities[i, j]) for i, j in np.argwhere(probabilities > threshold).tolist()}
            chosen = folding.best_nested({pair: value - threshold for pair, value in likely.items()})
            answers.append({pair: likely[pair] for pair in chosen})
        return answers

    def describe(self, example: Example, answer: Answer) -> tuple[str, dict[str, Any]]:
        structure = write_pairs(list(answer), len(self.shown(example)))
        fields = {
            "structure": structure,
            "pairs": [[i + 1, j + 1, round(value, 4)] for (i, j), value in answer.items()],
        }
        return structure, fields | {"confidence": round(sum(answer.values()) / max(1, len(answer)), 4)}

    def reference(self, example: Example) -> str:
        return example.details.get("label", "")

    def score(self, examples: Sequence[Example], answers: Sequence[Answer]) -> dict[str, Any]:
        """Means over the sequences. The baseline joins the first and the last base, and goes on inwards."""
        if "label" not in examples[0].details:
            return {}
        truths = [read_pairs(self.reference(example)) for example in examples]
        precision, recall, f1 = np.array(list(map(pair_scores, truths, answers))).T
        hairpins = [one_hairpin(self.shown(example)) for example in examples]
        return {
            "f1": float(f1.mean()),
            "f1_interval": interval(len(f1), lambda rows: f1[rows].mean()),
            "baseline_f1": float(np.mean([scores[2] for scores in map(pair_scores, truths, hairpins)])),
            "precision": float(precision.mean()),
            "recall": float(recall.mean()),
            "mistakes": self.mistakes(examples, answers, (1 - f1).tolist()),
        }


def pair_scores(truth: Iterable[folding.Pair], guess: Iterable[folding.Pair]) -> tuple[float, float, float]:
    """Precision, recall and F1. A pair is right only if both its positions are."""
    wanted, given = set(truth), set(guess)
    if not (wanted and given):
        return (float(wanted == given),) * 3
    right = len(wanted & given)
    return right / len(given), right / len(wanted), 2 * right / (len(wanted) + len(given))


def one_hairpin(sequence: str) -> list[folding.Pair]:
    last = len(sequence) - 1
    return [(i, last - i) for i in np.flatnonzero(np.fliplr(folding.possible_pairs(sequence)).diagonal()).tolist()]
