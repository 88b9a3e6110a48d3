"""Embedding models: a vector for a text, learnt from scored pairs, queries with their passages, or a teacher."""

import json
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModel

from stillhouse.batch import Batch, Role
from stillhouse.data.example import Example, group_of
from stillhouse.data.records import Problem, Record
from stillhouse.data.splits import Splits
from stillhouse.errors import InputError
from stillhouse.models import classifier
from stillhouse.models.embedding import Embedding, pool, write_embedding
from stillhouse.models.head import Hook
from stillhouse.models.loading import ModelSource
from stillhouse.models.saved_head import saved_embedding
from stillhouse.models.vocabulary import Match, identity_match
from stillhouse.tasks.heads import cells, scores
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.columns import Columns
from stillhouse.tasks.heads.hooks import EmbeddingHook
from stillhouse.tasks.heads.regress import scatter

RELEVANT = "relevant"  # the label of a query with its passage


class Embed(HeadTask):
    """Details have one text; a pair with a score; or a query, its passage and perhaps negatives.

    A batch has a row for each text.
    """

    name = head = "embed"
    auto_class = AutoModel
    peft_task = "FEATURE_EXTRACTION"
    head_keys = ("head.pooling",)
    fields = ("text", "text_pair", "label", "query", "passage", "negative", "task", "difficulty")
    scores = {"spearman": -1, "pearson": -1, "ndcg_10": -1, "recall_1": -1, "recall_10": -1}  # noqa: RUF012
    metric = "spearman"
    pruned_defaults: ClassVar[dict[str, Any]] = {"model.dropout": False}  # its noise would undo the refit

    def __init__(self, recipe: Any, student: ModelSource, teacher: ModelSource | None) -> None:
        self.embedding = _embedding(student, recipe.head.pooling)
        self.teacher_embedding = _embedding(teacher, None) if teacher else None
        super().__init__(recipe, student, teacher)
        self.embedding.max_length = self.recipe.data.max_length
        if teacher and "loss.hidden" not in self._given:
            self.derive({"loss.hidden": 1.0})
        self._range, self._kinds = (0.0, 1.0), set[str]()

    def default_length(self) -> int:
        return self.embedding.max_length or super().default_length()

    def fingerprint(self) -> Any:
        return [super().fingerprint(), self.embedding.prompts, self.embedding.default_prompt, self.embedding.lower_case]

    def examples(self, record: Record, columns: Columns) -> Iterator[Example | Problem]:
        texts = [self.preprocessor.text(record.fields.get(name), name) for name in columns.inputs[:2]]
        for name in columns.inputs[2:]:
            negatives = cells.unpacked(record.fields.get(name))
            negatives = negatives if isinstance(negatives, list) else [] if cells.is_empty(negatives) else [negatives]
            texts += [self.preprocessor.text(text, name) for text in negatives]
        details = {"texts": texts} | ({"label": RELEVANT} if columns.retrieval else self.label(record, columns))
        measured = [self.preprocessor.measure({"texts": [text]}) for text in _prompted(details, self.embedding)]
        if cut := next((reason for _, _, reason in measured if reason), None):
            yield Problem(record.file, record.line, cut, cut=True)
        size = len(texts) * max(size for _, size, _ in measured)
        example = self.example(record, details, np.concatenate([tokens for tokens, _, _ in measured]), size)
        yield replace(example, group=group_of(texts[1])) if columns.retrieval else example  # queries share passages

    def learn_labels(self, splits: Splits) -> None:
        judged = next(iter(splits.validation.values()), splits.train)
        self.metric = "ndcg_10" if RELEVANT in self.labels_of(judged) else "spearman"
        labels = [label for one in (splits.train, *splits.validation.values()) for label in self.labels_of(one)]
        self._kinds = {RELEVANT if label == RELEVANT else "scored" for label in labels if label is not None}
        trained = self.labels_of(splits.train) if self.training else labels
        if values := [label for label in trained if isinstance(label, float)]:
            if self.training and min(values) == max(values):
                raise InputError(
                    f"All pairs have the score {values[0]:g}. If each is a query with its passage, name them with "
                    "data.columns.query=NAME and data.columns.passage=NAME."
                )
            self._range = (min(values), max(values) - min(values) or 1.0)

    def load(self, source: ModelSource, dtype: Any) -> Any:
        config = deepcopy(source.config)
        config.use_cache = False
        model = classifier.load_for_head(
            replace(source, config=config), AutoModel, dtype, lambda _, name: name.startswith("pooler.")
        )
        if getattr(model, "pooler", None) is not None:  # no vector comes from it
            model.pooler.requires_grad_(False)
        model.pooling = (self.teacher_embedding if source is self.teacher else self.embedding).pooling  # type: ignore[union-attr]
        self.speed_up(model, source)
        return model

    def hook(self, model: Any) -> Hook:
        return EmbeddingHook(model, model.pooling)

    def match(self, teacher: ModelSource) -> Match:
        return identity_match(0)

    def state_layers(self) -> list[tuple[int, int]] | None:
        return [] if self.teacher else None

    def loss_weights(self) -> dict[str, float]:
        weights = super().loss_weights()
        own, distill = weights.pop("ce", 0.0), weights.pop("distill", 0.0)
        for kind, name in {"scored": "cosine", RELEVANT: "contrastive"}.items():
            if kind in self._kinds:
                weights |= {name: own} | ({f"{name}_distill": distill} if distill else {})
        return weights

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        roles, targets, keys = [], [], []
        for details in (example.details for example in examples):
            label, others = details.get("label"), len(details["texts"]) - 1
            if label == RELEVANT:
                roles += [Role.QUERY] + [Role.PASSAGE] * others
            else:
                roles += [Role.OTHER if label is None else Role.SCORED] + [Role.OTHER] * others
            targets += [(label - self._range[0]) / self._range[1] if isinstance(label, float) else 0.0] + [0.0] * others
            keys += [group_of(text) // 2 for text in details["texts"]]
        counts, rows = [len(example.details["texts"]) for example in examples], torch.arange(len(roles))
        owners = torch.arange(len(examples)).repeat_interleave(torch.tensor(counts))
        inputs = self.preprocessor.tokenize(_rows(examples, self.embedding))
        extras = {"roles": torch.tensor(roles), "keys": torch.tensor(keys)}
        batch = Batch(inputs, rows, torch.tensor(targets), owners, rows, extras=extras)
        batch.lengths = [(count, count) for count in counts]
        if self.teacher_preprocessor and self.teacher_embedding:
            own = self.teacher_preprocessor.tokenize(_rows(examples, self.teacher_embedding))
            batch.teacher_inputs = dict.fromkeys(inputs) | own
        return batch

    def output(self, model: Any, inputs: dict[str, Tensor]) -> Tensor:
        return pool(model(**inputs).last_hidden_state, inputs["attention_mask"], self.embedding.pooling)

    def answers_from(self, examples: Sequence[Example], rows: Tensor) -> list[Any]:
        """[texts, width], each of length 1."""
        vectors = torch.nn.functional.normalize(rows, dim=-1)
        return [part.numpy() for part in vectors.split([len(example.details["texts"]) for example in examples])]

    def describe(self, example: Example, answer: Any) -> tuple[str, dict[str, Any]]:
        if len(answer) > 1:
            return f"{answer[0] @ answer[1]:.4f}", {"similarity": round(float(answer[0] @ answer[1]), 6)}
        vector = [round(value, 6) for value in answer[0].tolist()]
        return json.dumps(vector), {"embedding": vector}

    def displayed(self, example: Example, answer: Any) -> str:
        return f"cosine {answer[0] @ answer[1]:.3f}" if len(answer) > 1 else f"a vector of {answer.shape[1]} numbers"

    def reference(self, example: Example) -> str:
        return RELEVANT if example.details.get("label") == RELEVANT else super().reference(example)

    def score(self, examples: Sequence[Example], answers: Sequence[Any]) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        labels = [example.details.get("label") for example in examples]
        if scored := [number for number, label in enumerate(labels) if isinstance(label, float)]:
            pairs, vectors = [examples[n] for n in scored], [answers[n] for n in scored]
            truth, cosines = (
                np.array([labels[n] for n in scored]),
                np.array([one[0] @ one[1] for one in vectors], float),
            )
            metrics |= scores.similarity_scores([pair.details["texts"] for pair in pairs], truth, cosines)
            gaps = np.abs(truth.argsort().argsort() - cosines.argsort().argsort())  # between their ranks
            metrics |= {"mistakes": self.mistakes(pairs, vectors, gaps.tolist()), "scatter": scatter(truth, cosines)}
        if searched := [number for number, label in enumerate(labels) if label == RELEVANT]:
            metrics |= scores.retrieval_scores(
                *search_sets([examples[n] for n in searched], [answers[n] for n in searched])
            )
        return metrics

    def save(self, folder: Path, notices: set[str]) -> None:
        super().save(folder, notices)
        write_embedding(self.embedding, self.student.config.get_text_config().hidden_size, folder)


def _embedding(source: ModelSource, pooling: str | None) -> Embedding:
    encoder = type(source.config) in MODEL_FOR_MASKED_LM_MAPPING
    found = saved_embedding(source) or Embedding("mean" if encoder else "last")
    if found.unsupported:
        raise InputError(
            f"{source.key}.name: {source.base} has {found.unsupported}, which is not supported, so its vectors would "
            "be wrong here. Choose a model that only pools and normalises."
        )
    return replace(found, pooling=pooling or found.pooling)


def _prompted(details: dict[str, Any], embedding: Embedding) -> list[str]:
    """The texts as sentence-transformers gives them to the tokenizer."""
    texts = details["texts"]
    roles = ["query", *["passage"] * len(texts)] if details.get("label") == RELEVANT else [None] * len(texts)
    prompted = [embedding.prompt(role) + text for role, text in zip(roles, texts, strict=False)]
    return [text.lower() if embedding.lower_case else text for text in prompted]


def _rows(examples: Sequence[Example], embedding: Embedding) -> list[list[str]]:
    return [[text] for example in examples for text in _prompted(example.details, embedding)]


def search_sets(
    examples: Sequence[Example], answers: Sequence[np.ndarray]
) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray], list[tuple[str, str]]]:
    """The queries' vectors, the passages' vectors, and which passage answers which query."""
    queries, passages, pairs = {}, dict[str, np.ndarray](), []
    for example, vectors in zip(examples, answers, strict=True):
        query, *others = example.details["texts"]
        queries[query] = vectors[0]
        passages.update(zip(others, vectors[1:], strict=True))
        pairs.append((query, others[0]))
    return queries, passages, pairs
