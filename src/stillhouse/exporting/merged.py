"""An ordinary transformers model, with any adapter merged into it. The other formats are converted from this."""

import shutil
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn
from transformers import GenerationConfig

from stillhouse.data.example import Example
from stillhouse.data.records import Record
from stillhouse.engines.single import DTYPES
from stillhouse.errors import InputError
from stillhouse.exporting.comparison import Mismatch, megabytes
from stillhouse.exporting.samples import TEXTS, Samples
from stillhouse.models.files import optional_file
from stillhouse.models.head import HeadHook
from stillhouse.models.hub import revision_of
from stillhouse.reporting.card import carry_card
from stillhouse.tasks import Task
from stillhouse.tasks.heads.base import HeadTask
from stillhouse.training.build import resolve_run
from stillhouse.training.metadata import METADATA_FILE

RUNTIME = "transformers"
ROWS = 32  # supervised positions compared in each example
TOLERANCE = 1e-3  # of the largest logit; merging only changes the order of fp32 sums


class Merged:
    """A format. `observe` sees the trained model; `finish` gets the merged one, once that has been found the same."""

    name = "merged"
    quantizations: tuple[str, ...] = ("bf16", "fp16")
    modality_name: str | None = None  # None: any
    converts = False

    @classmethod
    def suits(cls, task: Task) -> bool:
        return cls.modality_name in (None, task.name)

    def __init__(self, task: Task, samples: Samples, quantize: str | None) -> None:
        """Refuses what it can before weights load."""
        self.task, self.samples, self.quantize = task, samples, quantize
        self.examples = samples.examples(task)

    def write(self, folder: Path) -> dict[str, Any]:
        """Returns the comparison's metrics. One fp32 model is in memory at a time."""
        source = self.task.student.adapter or self.task.student.base
        stage = folder / "merged" if self.converts else folder
        model = self.task.load_frozen(self.task.student, torch.float32)
        self._inputs = self.examples + _built_in(self.task)
        self._logits = _logits(model, self.task, self._inputs)
        self.observe(model)
        _save(merge(model), self.task, stage)
        del model
        # As a user's program would load it: by its own files, with its own processor.
        self.task = resolve_run(self.task.recipe.updated({"model.name": str(stage), "model.revision": None})).task
        metrics = self.finish(stage, folder, self._compare(stage))
        if self.converts:
            shutil.rmtree(stage)
        if card := optional_file(source, "README.md"):
            carry_card(card, folder, self.name)
        return metrics

    def observe(self, model: Any) -> None:
        """Nothing is needed besides the logits."""

    def finish(self, stage: Path, folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
        if self.quantize:
            # Loaded in 16 bits, not cast: a model may keep some layers in fp32.
            self._load(stage, DTYPES[self.quantize]).save_pretrained(halved := stage / "halved")
            for file in stage.glob("model*.safetensors*"):
                file.unlink()
            for file in [*halved.glob("model*.safetensors*"), halved / "config.json"]:
                file.replace(stage / file.name)
            shutil.rmtree(halved)
            ours = self._logits.log_softmax(-1)
            theirs = _logits(self._load(stage, torch.float32), self.task, self._inputs).log_softmax(-1)
            if not theirs.isfinite().all():
                raise Mismatch(RUNTIME, f"its weights overflow {self.quantize}. Choose bf16.")
            metrics["quantized"] = {
                "megabytes": megabytes(*stage.glob("model*.safetensors")),
                "agreement": (ours.argmax(-1) == theirs.argmax(-1)).float().mean().item(),
                "kl": max(0.0, (ours.exp() * (ours - theirs)).sum(-1).mean().item()),
            }
        return metrics

    def _compare(self, stage: Path) -> dict[str, Any]:
        again = self.samples.examples(self.task) + _built_in(self.task)
        if [one.tokens.tolist() for one in again] != [one.tokens.tolist() for one in self._inputs]:
            raise Mismatch(RUNTIME, "its tokenizer or chat template gives other tokens.")
        gap = (_logits(self._load(stage, torch.float32), self.task, again) - self._logits).abs().max().item()
        if not gap <= TOLERANCE * self._logits.abs().max().item():
            raise Mismatch(RUNTIME, f"after merging, a logit is off by {gap:.3g}.")
        size = megabytes(*stage.glob("model*.safetensors"))
        return {"runtime": RUNTIME, "samples": len(again), "difference": gap, "megabytes": size}

    def _load(self, folder: Path, dtype: torch.dtype) -> Any:
        trusted = self.task.student.trust_remote_code
        options = {"attn_implementation": name} if (name := self.task.student.attention) else {}
        return self.task.auto_class.from_pretrained(
            folder, dtype=dtype, trust_remote_code=trusted, use_kernels=False, **options
        )


def merge(model: Any) -> Any:
    """An adapter that changed a tied embedding did not change the head, so merging it there must part the two."""
    if not hasattr(model, "merge_and_unload"):
        return model
    adapted = [layer.get_base_layer() for layer in model.modules() if isinstance(layer, lora.Linear)]
    if len({layer.weight for layer in adapted}) < len(adapted):
        raise InputError(
            "Some of this model's layers share a weight, and have different adapters, so those cannot be merged. Use "
            "the adapter as it is, or train with lora.targets that leave the shared layers out."
        )
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for layer in model.modules():
        weight = layer._parameters.get("weight")
        if weight is not None and uses[id(weight)] > 1:
            uses[id(weight)] -= 1
            layer.weight = nn.Parameter(weight.clone(), requires_grad=False)
    configs = [model.config, model.config.get_text_config(decoder=True)]
    tied = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    for config in tied:
        config.tie_word_embeddings = False
    model = model.merge_and_unload()
    head = model.get_output_embeddings()
    if tied and head is not None and torch.equal(model.get_input_embeddings().weight, head.weight):
        for config in tied:
            config.tie_word_embeddings = True
        model.tie_weights()
    else:  # such as BERT's bias, which is tied only while its embedding is
        seen: set[int] = set()
        for layer in model.modules():
            for name, weight in layer.named_parameters(recurse=False):
                if id(weight) in seen:
                    setattr(layer, name, nn.Parameter(weight.clone(), requires_grad=False))
                seen.add(id(weight))
    return model


def _save(model: Any, task: Task, folder: Path) -> None:
    source = task.student.adapter or task.student.base
    model.save_pretrained(folder)
    task.save(folder, set())
    if task.name == "speech" and optional_file(source, "generation_config.json"):  # with the language it learnt
        GenerationConfig.from_pretrained(source, revision=revision_of(source)).save_pretrained(folder)
    if metadata := optional_file(source, METADATA_FILE):
        shutil.copyfile(metadata, folder / METADATA_FILE)


def _built_in(task: Task) -> list[Example]:
    if task.name != "text":
        return []
    chat = bool(task.tokenizer.chat_template) or task.recipe.data.mode == "sft"
    rows = [{"prompt": text, "completion": text} if chat else {"text": text} for text in TEXTS]
    records = [Record("built-in", number, row) for number, row in enumerate(rows, 1)]
    return [one for one in task.encode(records, "") if isinstance(one, Example)]


def _logits(model: Any, task: Task, examples: list[Example]) -> Tensor:
    """Those at supervised positions. A long example's logits are never all made."""
    if isinstance(task, HeadTask):
        batches = [task.collate([example], None) for example in examples]
        outputs = [task.output(model.eval(), one.inputs).flatten(0, -2)[one.positions] for one in batches]
        return torch.cat([output.flatten() for output in outputs])
    hook, rows = HeadHook(model.eval()), list[Tensor]()
    for example in examples:
        batch = task.collate([example], None)
        if not rows:
            hook.calibrate(batch.inputs)
        rows.append(hook.logits(batch.inputs, batch.positions[:ROWS]))
    return torch.cat(rows)
