"""The heads that end in a linear layer: loading a model with one, and fitting a new one before the first step."""

import logging
import math
from abc import abstractmethod
from copy import deepcopy
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from transformers import (
    AutoModelForAudioClassification,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoModelForTokenClassification,
)

from stillhouse.data.example import Example
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models import classifier
from stillhouse.models.head import Hook
from stillhouse.models.loading import ModelSource
from stillhouse.models.saved_head import saved_embedding
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.tasks.heads.hooks import ClassifierHook
from stillhouse.tasks.heads.preprocessors import POSITIONS_PER_SECOND

log = logging.getLogger(__name__)

AUTO_CLASSES = {
    "text": AutoModelForSequenceClassification,
    "image": AutoModelForImageClassification,
    "audio": AutoModelForAudioClassification,
}
FITTED_ROWS, FITTED_TOKENS = 2000, 100_000  # the most that a new head is fitted to, besides a few of each class


class LinearHeadTask(HeadTask):
    pools: ClassVar[bool] = True

    @property
    def auto_class(self) -> Any:
        return AUTO_CLASSES[self.medium] if self.pools else AutoModelForTokenClassification

    @property
    def peft_task(self) -> str | None:  # type: ignore[override]
        return None if self.medium != "text" else "SEQ_CLS" if self.pools else "TOKEN_CLS"

    def hook(self, model: Any) -> Hook:
        return ClassifierHook(model, self.pools)

    @abstractmethod
    def head_config(self, source: ModelSource) -> tuple[list[str], str | None]:
        """The names of the model's outputs, and transformers' `problem_type`."""

    def review(self, splits: Splits) -> None:
        super().review(splits)
        # An adapter's base keeps its own window.
        if self.training and self.medium == "audio" and self.saved.head == "language" and not self.recipe.lora:
            sizes = [examples.column("size").max(initial=1) for examples in (splits.train, *splits.validation.values())]
            self.preprocessor.shorten(math.ceil(max(sizes) / POSITIONS_PER_SECOND))

    def load(self, source: ModelSource, dtype: Any) -> Any:
        config = deepcopy(source.config)
        preprocessor = self.teacher_preprocessor if source is self.teacher else self.preprocessor
        starts_anew = source.trains and not self.keeps_head
        names, config.problem_type = self.head_config(source)
        config.id2label, config.label2id = dict(enumerate(names)), {name: n for n, name in enumerate(names)}
        if self.medium == "text":
            text = config.get_text_config()
            text.pad_token_id = preprocessor.processor.pad_token_id  # by which a causal model finds its last token
            text.use_cache = False
        pooling = self._pooling(source) if starts_anew else None
        if pooling and hasattr(config, "classifier_pooling"):
            config.classifier_pooling, pooling = {"first": "cls"}.get(pooling, pooling), None

        new: list[str] = []

        def may_lack(model: Any, name: str) -> bool:
            new.append(name)
            return (starts_anew or bool(source.adapter)) and classifier.is_of_head(model, name)

        model = classifier.load_for_head(replace(source, config=config), self.auto_class, dtype, may_lack)
        if pooling == "mean":
            new += classifier.add_averaging_layer(model)
        if starts_anew:
            classifier.start_head(model, new)
        if source.trains:
            trained = [name for name, module in classifier.head_modules(model).items() if list(module.parameters())]
            self.head_modules = trained + ["pooler"] * any("pooler" in name.split(".") for name in new)
        if self.medium == "audio":
            classifier.shorten_window(model, preprocessor.processor.chunk_length * POSITIONS_PER_SECOND)
        self.speed_up(model, source)
        return model

    def _pooling(self, source: ModelSource) -> str | None:
        """None where transformers' class for this model pools as wanted."""
        wanted, config = self.recipe.head.pooling, source.config
        switch = hasattr(config, "classifier_pooling")
        adds = config.model_type in classifier.AVERAGING and not (self.recipe.lora or source.adapter)
        if wanted is None:
            embedding = saved_embedding(source) if self.pools and self.medium == "text" and not source.random else None
            return "mean" if embedding and embedding.pooling == "mean" and (switch or adds) else None
        if wanted == "last" or not (
            switch or adds or (wanted == "first" and config.model_type in classifier.AVERAGING)
        ):
            raise InputError(
                f"head.pooling: transformers' classifier for {config.model_type} cannot pool by '{wanted}'"
                f"{' under LoRA' * bool(self.recipe.lora)}. Remove the key."
            )
        return wanted

    def examples_to_fit(self, train: Examples) -> list[Example]:
        """Those that a new head is fitted to: labelled ones first, and a few of each class in any case."""
        if self.keeps_head or self.student.random or self.recipe.head.init == "random":
            return []
        strata, order = self.strata(train), np.argsort(train.column("group"), kind="stable")
        order = order[np.argsort(strata[order] < 0, kind="stable")]
        count = min(FITTED_ROWS, int(np.searchsorted(train.column("size")[order].cumsum(), FITTED_TOKENS)) + 1)
        rare = [order[strata[order] == kind][:3] for kind in np.unique(strata[strata >= 0])]
        return [train[int(number)] for number in np.unique(np.concatenate([order[:count], *rare]))]
