"""The masked task: our RNA model, or any masked language model of transformers."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import MODEL_FOR_MASKED_LM_MAPPING, AutoModelForMaskedLM, AutoTokenizer

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.data.sources import Source
from stillhouse.data.splits import Splits
from stillhouse.data.store import Examples
from stillhouse.errors import InputError
from stillhouse.models.head import FinalStateHook, Hook
from stillhouse.models.loading import ModelSource
from stillhouse.models.rna import mrna2vec
from stillhouse.models.rna.config import RnaConfig
from stillhouse.models.vocabulary import Match
from stillhouse.tasks.base import TaskWithEncoder, same_but_for_rounding
from stillhouse.tasks.masked.alphabet import Alphabet
from stillhouse.tasks.masked.codons import CodonEmbeddings
from stillhouse.tasks.masked.encoding import REGIONS, MaskedEncoder
from stillhouse.tasks.masked.masking import Masker, model_inputs, padded
from stillhouse.tasks.masked.prediction import Predictor
from stillhouse.tasks.masked.teachers import as_codons, as_windows, match_alphabets

log = logging.getLogger(__name__)

EXPERT_SETTINGS = ("num_experts", "num_experts_per_tok", "router_aux_loss_coef")
# These count positions from after the pad token's id, so their 514 stands for 512 tokens.
ROBERTA_KIN = ("roberta", "camembert", "data2vec-text", "esm", "ibert", "longformer", "luke", "xmod")


class Masked(TaskWithEncoder):
    name = "masked"
    auto_class = AutoModelForMaskedLM
    not_cacheable = "masks are drawn anew each epoch"
    fields = ("sequence", "text", "id", *REGIONS, "cds_start", "cds_end", "task", "difficulty")
    own_keys = ("masked.*", "data.mode")
    kept_keys = (
        "data.max_length",
        "data.overlong",
        "data.max_unusable",
        "masked.rate",
        "masked.windows",
        "masked.flank",
    )

    def __init__(self, recipe: Recipe, student: ModelSource, teacher: ModelSource | None) -> None:
        super().__init__(recipe, student, teacher)
        if recipe.data.mode == "sft":
            raise InputError("data.mode=sft does not apply to a masked model. Remove it.")
        self.tokenizer = student.processor(AutoTokenizer)
        self.alphabet = Alphabet(self.tokenizer, "model")
        self.in_codons = teacher is not None and isinstance(teacher.config, mrna2vec.CodonConfig)
        self.teacher_tokenizer = teacher.processor(AutoTokenizer) if teacher and not self.in_codons else None
        self._settle_loss()
        self.teacher_limit = self._teacher_limit()
        room = self._room()
        self._check_keys(room)
        self.encoder: MaskedEncoder = MaskedEncoder(self.alphabet, self.recipe, room, self.in_codons)
        self.tally, self.reads = self.encoder.tally, self.encoder.reads
        replacements = self.alphabet.targets[self.alphabet.targets < student.config.vocab_size]
        if teacher:
            replacements = replacements[self.match(teacher).table.numpy()[replacements] >= 0]
        self.masker = Masker(self.alphabet, replacements, recipe.masked.rate, recipe.train.seed)

    @classmethod
    def accepts(cls, config: Any) -> bool:
        remote = "AutoModelForMaskedLM" in (getattr(config, "auto_map", None) or {})
        decodes = getattr(config, "is_decoder", False) or getattr(config, "is_encoder_decoder", False)
        other = decodes or hasattr(config, "vision_config")
        known = remote or type(config) in MODEL_FOR_MASKED_LM_MAPPING
        return known and not other

    @classmethod
    def takes_teacher(cls, teacher: ModelSource) -> bool:
        return cls.accepts(teacher.config) or CodonEmbeddings.accepts(teacher.config)

    def _settle_loss(self) -> None:
        loss, config = self.recipe.loss, self.student.config
        if isinstance(config, RnaConfig) and not config.use_experts:
            if idle := [name for name in EXPERT_SETTINGS if name in self.recipe.model.config]:
                raise InputError(f"model.config.{idle[0]} needs experts. Set model.config.use_experts=true.")
            if loss.balance:
                raise InputError("loss.balance: the model has no experts to balance. Remove the key.")
            self.derive({"loss.balance": 0.0})
        if self.in_codons:
            if not self.alphabet.rna:
                raise InputError("teacher.name: mRNA2vec can only teach a model that reads RNA base by base.")
            if self.recipe.teachers:  # the others have the token heads
                weight = next(one.weight for one in self.recipe.teachers if one.name.endswith(mrna2vec.SUFFIXES))
                self.derive({"loss.hidden": loss.hidden or weight})
                return
            silenced = "hidden" in loss.model_fields_set and not loss.hidden
            if loss.distill or silenced or loss.divergence != "forward_kl" or loss.temperature != 1:
                raise InputError(
                    "teacher.name: mRNA2vec has no token head, so it teaches hidden states only. Remove loss.distill, "
                    "loss.divergence and loss.temperature, and keep loss.hidden above 0."
                )
            if self.recipe.train.best_by == "forward_kl":
                raise InputError("train.best_by: mRNA2vec has no token head to give a forward_kl. Use loss or hidden.")
            self.derive({"loss.distill": 0.0, "loss.hidden": loss.hidden or 1.0})

    def _teacher_limit(self) -> int:
        """The most of the student's tokens that the teacher reads at once."""
        if self.teacher is None:
            return 2**31
        if not self.in_codons:
            return position_limit(self.teacher.config, self.teacher_tokenizer)
        # Three separators cost it three tokens and the student three, not nine.
        separators = 6 if self.recipe.masked.windows == "codons" else 0
        return 3 * (mrna2vec.MAX_TOKENS - 2) + self.alphabet.overhead - separators

    def _room(self) -> int:
        """Resolves `data.max_length`, and returns how many tokens that leaves between the two ends."""
        overhead, settings = self.alphabet.overhead, self.recipe.masked
        limit = position_limit(self.student.config, self.tokenizer)
        default = min(limit, 2048)
        # By default both models read the same. Only the windows around codons cannot be made smaller for that.
        if settings.windows != "codons" or 4 * settings.flank + 3 + overhead <= self.teacher_limit:
            default = min(default, self.teacher_limit)
        length = self.recipe.data.max_length or default
        if length > limit:
            raise InputError(f"data.max_length is {length}; {self.student.base} takes {limit}. Lower it.")
        if self.teacher and length > self.teacher_limit:
            log.info(f"{self.teacher.base} reads sequences of over {self.teacher_limit} tokens in overlapping windows.")
        if length <= overhead:
            raise InputError(f"data.max_length leaves no room beside {overhead} special tokens. Raise it.")
        self.derive({"data.max_length": length})
        return length - overhead

    def _check_keys(self, room: int) -> None:
        recipe, settings = self.recipe, self.recipe.masked
        if settings.embeddings and (recipe.data.train or recipe.data.validation or recipe.data.tasks):
            raise InputError("masked.embeddings is for `predict`. Remove it, and run that with the trained model.")
        if prompted := [name for name, task in recipe.data.tasks.items() if task.prompt]:
            raise InputError(f"data.tasks.{prompted[0]}.prompt does not apply to a masked model. Remove it.")
        if settings.windows != "codons":
            if self.training and settings.flank != type(settings)().flank:
                raise InputError("masked.flank sizes the windows of masked.windows=codons. Set that, or remove it.")
        elif not self.alphabet.rna or self.alphabet.separator is None:
            raise InputError("masked.windows=codons needs an RNA model with a separator token. Use tile or crop.")
        elif 4 * settings.flank + 3 > room:
            raise InputError(
                f"masked.flank: four windows of {settings.flank} bases do not fit in the {recipe.data.max_length} "
                f"tokens that data.max_length and the model allow. Lower it to {(room - 3) // 4} or less."
            )

    def match(self, teacher: ModelSource) -> Match:
        width = self.student.config.vocab_size
        if self.in_codons:  # no column is shared, and `collate` writes its inputs
            nothing = torch.zeros(0, dtype=torch.long)
            return Match(nothing, nothing, torch.zeros(width, dtype=torch.long))
        theirs = Alphabet(self.teacher_tokenizer, "teacher")
        return match_alphabets(self.alphabet, theirs, width, teacher.config.vocab_size)

    def load(self, source: ModelSource, dtype: Any) -> Any:
        model = super().load(source, dtype)
        if source.config.model_type == "ernierna":  # it never uses these, so no rank would get their gradient
            model.base_model.embeddings.token_type_embeddings.requires_grad_(False)
        return model

    def hook(self, model: Any) -> Hook:
        return FinalStateHook(model) if isinstance(model.config, mrna2vec.CodonConfig) else super().hook(model)

    def open(self, spec: str, key: str, split: str) -> Source:
        return self.encoder.open(spec, key, split)

    def review(self, splits: Splits) -> None:
        """Takes the validation sets' sequences out of training."""
        if not (len(splits.train) and splits.validation):
            return

        def shared(hashes: Callable[[Examples], np.ndarray]) -> np.ndarray:
            return np.isin(hashes(splits.train), np.concatenate(list(map(hashes, splits.validation.values()))))

        def sequences(rows: Examples) -> np.ndarray:
            return np.fromiter((row.details["seed"][0] for row in rows), np.uint64, len(rows))

        copies = np.zeros(len(splits.train), bool)
        if not self.recipe.data.group_by:
            copies |= shared(lambda examples: examples.column("group"))
        if self.recipe.data.group_by or self.recipe.masked.windows == "codons":  # groups are not whole sequences
            question = ["copies of", [np.unique(sequences(rows)).tolist() for rows in splits.validation.values()]]
            copies[splits.train.remember(question, lambda: np.flatnonzero(shared(sequences)).tolist())] = True
        if copies.all():
            log.warning("Every training sequence is also in validation, so validation measures memory only.")
        elif copies.any():
            log.warning(f"{copies.sum():,} training examples are also in validation, and are left out of training.")
            splits.train = splits.train.where(~copies)

    def collate(self, examples: Sequence[Example], epoch: int | None) -> Batch:
        puzzles = [self.masker(example, epoch) for example in examples]
        inputs = model_inputs([puzzle.shown for puzzle in puzzles], self.alphabet.pad)
        selected = padded([puzzle.selected for puzzle in puzzles], 0).bool()
        positions, real = (flags.flatten().nonzero()[:, 0] for flags in (selected, inputs["attention_mask"]))
        targets = padded([puzzle.truth for puzzle in puzzles], 0).flatten()[positions]
        batch = Batch(inputs, positions, targets, positions // selected.shape[1], real)
        if isinstance(self.student.config, RnaConfig):  # only our model's prior asks which positions are selected
            batch.inputs["selected"] = selected
        if self.teacher and self.teacher_match:
            theirs: dict[str, Any] = {"selected": selected}
            if self.in_codons:
                theirs, batch.pooled, batch.teacher_state_positions = as_codons(puzzles, self.alphabet)
            elif selected.shape[1] > self.teacher_limit:
                theirs, places = as_windows(puzzles, self.alphabet, self.teacher_limit)
                theirs["input_ids"] = self.teacher_match.table.clamp(min=0)[theirs["input_ids"]]
                batch.teacher_positions, batch.teacher_state_positions = places[positions], places[real]
            batch.teacher_inputs = theirs if isinstance(self.teacher.config, RnaConfig) else theirs | {"selected": None}
        return batch

    def check(self, read: Callable[[Batch], Tensor], example: Example) -> None:
        """Some models (FNet, ConvBERT, Funnel) see their padding. Their examples run one at a time."""
        if self.in_codons or (isinstance(self.student.config, RnaConfig) and not self.teacher):  # ours does not
            return
        limit = min(self.recipe.data.max_length or 0, self.teacher_limit)
        if example.size >= limit:  # cropped, to leave room for padding
            example = replace(example, size=(limit + self.alphabet.overhead + 1) // 2)
        batch = self.collate([example], None)
        batch = replace(batch, positions=batch.state_positions)
        length = len(batch.positions)
        extra = min(length, limit - length)

        def longer(inputs: dict[str, Any], attended: int) -> dict[str, Any]:
            fill = {"input_ids": self.alphabet.pad, "attention_mask": attended, "selected": False}
            return {
                name: one if one is None else pad(one, (0, extra), value=fill[name]) for name, one in inputs.items()
            }

        if self.pads and extra:
            theirs = batch.teacher_inputs and longer(batch.teacher_inputs, 0)
            masked, seen = (read(replace(batch, inputs=longer(batch.inputs, n), teacher_inputs=theirs)) for n in (0, 1))
            if not same_but_for_rounding(masked, read(batch), seen, self.recipe.engine.precision):
                log.warning("Padding changes this model's results, so examples run one at a time, which is slower.")
                self.pads = False

    def baselines(self, examples: Iterable[Example]) -> dict[str, float]:
        """Guessing the same targets from the set's own token frequencies, with no context."""
        seen, asked = np.zeros((2, self.student.config.vocab_size))
        for example in examples:
            puzzle = self.masker(example, None)
            np.add.at(seen, example.tokens[example.supervised], 1)
            np.add.at(asked, puzzle.truth[puzzle.selected], 1)
        loss = -(asked[seen > 0] * np.log(seen[seen > 0] / seen.sum())).sum() / asked.sum()
        return {"baseline_loss": float(loss), "baseline_accuracy": float(asked[seen.argmax()] / asked.sum())}

    def predict(self, model: Any, inputs: Sequence[str], max_new_tokens: int) -> Iterator[tuple[str, str]]:
        return zip(inputs, Predictor(model, self.encoder).outputs(inputs), strict=True)


def position_limit(config: Any, tokenizer: Any) -> int:
    """The most tokens that the model takes."""
    positions = getattr(config, "max_position_embeddings", None) or 2**31
    if isinstance(config, RnaConfig):
        return positions
    if any(kin in config.model_type for kin in ROBERTA_KIN):
        positions -= config.pad_token_id + 1
    elif config.model_type in ("mpnet", "ernierna") or positions % 32 == 2:  # other packages' 514 and 1,026 too
        positions -= 2
    return min(positions, tokenizer.model_max_length)
