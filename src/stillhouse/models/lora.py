"""Decides which weights train: all of them, a new LoRA adapter or an earlier one, less the frozen modules."""

import difflib
import logging
from collections.abc import Iterable, Sequence
from typing import Any

from peft import (
    LoraConfig,
    PeftConfig,
    PeftModel,
    get_peft_model,
    get_peft_model_state_dict,
    load_peft_weights,
    set_peft_model_state_dict,
)
from peft.tuners.lora import LoraLayer, ParamWrapper
from torch import nn
from transformers.pytorch_utils import Conv1D

from stillhouse.config.schema import Lora
from stillhouse.errors import InputError
from stillhouse.models.files import model_file
from stillhouse.models.hub import revision_of
from stillhouse.models.loading import ModelSource, explained
from stillhouse.models.matmul import is_linear_in_name_only
from stillhouse.models.quantized import bitsandbytes

log = logging.getLogger(__name__)

EXPERTS = "experts"  # as a target: the routed experts, whose matrices are stacked in one weight


def make_trainable(
    model: Any,
    source: ModelSource,
    lora: Lora | None,
    freeze: list[str],
    task_type: str | None,
    whole: Sequence[str] = (),
) -> tuple[Any, Lora | None]:
    """Also returns `lora` with what was derived, or read from the earlier adapter. Modules in `whole` train in full."""
    names = [name for name, _ in model.named_modules()]
    for part in freeze:
        if not any(_within(name, [part]) for name in names):
            raise InputError(f"model.freeze: no module is named '{part}'. Did you mean {_nearest(part, names)}?")
    if source.adapter:
        model = with_adapter(model, source, trainable=True)
        if lora:
            lora = _adopted(lora, model.peft_config["default"], source.adapter)
    elif lora:
        bitsandbytes()
        with explained("lora.targets", f"an adapter onto {source.base}"):
            lora, config = _config(model, lora, freeze, task_type, list(whole))
            model = get_peft_model(model, config)
        # PEFT rounds the new weights to the base's dtype, which differs by engine. By now they are fp32 again.
        for layer in model.modules():
            if isinstance(layer, LoraLayer):
                layer.reset_lora_parameters("default", True)
        _freeze_unloadable(model)
    if isinstance(model, PeftModel):
        config = model.peft_config["default"]
        config.base_model_name_or_path, config.revision = str(source.base), revision_of(source.base)
        if stacked_experts(model):  # PEFT has shortened the paths to names, which it would read as the experts' too
            layers = model.get_base_model().named_modules()
            config.target_modules = {name for name, layer in layers if _adapts_a_module(layer)}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if _within(name, freeze):
            parameter.requires_grad_(False)
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise InputError("model.freeze leaves no weight to train. Freeze less.")
    return model, lora


def with_adapter(model: Any, source: ModelSource, trainable: bool) -> Any:
    key = "model.adapter" if trainable else f"{source.key}.name"
    bitsandbytes()
    with explained(key, f"the adapter {source.adapter} onto {source.base}"):
        folder = str(model_file(source.adapter or "", "adapter_model.safetensors").parent)  # never a pickle
        if not isinstance(config := PeftConfig.from_pretrained(folder), LoraConfig):
            raise ValueError("it is not a LoRA adapter")
        tensors = load_peft_weights(folder, device="cpu")
        stored = tensors.keys()
        if stacked_experts(model) and not config.target_parameters:
            config.target_modules = _stored_paths(model, stored) or config.target_modules
        model = PeftModel.from_pretrained(model, folder, config=config, is_trainable=trainable, torch_device="cpu")
    # PEFT only warns when tensors are missing, and says nothing of those that it did not use.
    wanted = get_peft_model_state_dict(model, save_embedding_layers=False).keys()
    if odd := sorted(name for name in stored ^ wanted if "lora_" in name):
        raise InputError(
            f"{key}: {source.adapter} does not fit {source.base}: {len(odd)} tensors, such as {odd[0]}, are in only "
            "one of them. Name the base model that the adapter was trained on."
        )
    weights = dict(model.named_parameters())
    for name, tensor in tensors.items():  # also those that PEFT loses: see `_freeze_unloadable`
        if (own := name.replace(".weight", ".default.weight")) in weights and ".lora_" in name:
            weights[own].data.copy_(tensor)
    return model


def _freeze_unloadable(model: Any) -> None:
    """PEFT renames an adapter's tensors as it would an old checkpoint's, and in some families then loses a few."""
    own = get_peft_model_state_dict(model, save_embedding_layers=False)
    if lost := [name for name in set_peft_model_state_dict(model, own).missing_keys if ".lora_" in name]:
        layer = lost[0].removeprefix("base_model.model.").partition(".lora_")[0]
        log.warning(f"PEFT could not load {len(lost) // 2} adapters again, such as that of {layer}, so they stay zero.")
        for name in lost:
            model.get_parameter(name).requires_grad_(False)


def stacked_experts(model: Any) -> list[str]:
    """The names of the weights [experts, rows, columns]."""
    return [
        f"{path}.{name}"
        for path, module in model.named_modules()
        if "expert" in f"{path} {type(module).__name__}".lower()
        for name, weight in module.named_parameters(recurse=False)
        if weight.ndim == 3
    ]


def _adapts_a_module(layer: nn.Module) -> bool:
    return isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper)


def _stored_paths(model: Any, tensors: Iterable[str]) -> set[str]:
    """The modules that an adapter's tensors belong to. Empty if PEFT must first convert them from an older layout."""
    paths = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in tensors if ".lora_" in name}
    return paths if paths <= dict(model.named_modules()).keys() else set()


def _config(model: Any, lora: Lora, freeze: list[str], task_type: str | None, whole: list[str]) -> tuple[Lora, Any]:
    head = model.get_output_embeddings()
    kinds = (nn.Linear, Conv1D) if lora.targets is None else (nn.Linear, Conv1D, nn.Embedding, nn.Conv1d, nn.Conv2d)
    # Mamba's fused kernels read these weights without calling their layers, and a router may return a tuple.
    mixers = [name for name, module in model.named_modules() if hasattr(module, "A_log")]
    unfit = {f"{name}.{part}" for name in mixers for part in ("out_proj", "conv1d", "dt_proj")}
    unfit |= {name for name, _ in model.named_modules() if name.endswith(".router")}
    unfit |= {name for name, module in model.named_modules() if is_linear_in_name_only(module)}
    usable = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, kinds) and module is not head and not _within(name, freeze + whole) and name not in unfit
    }
    experts = [name for name in stacked_experts(model) if not _within(name, freeze)]
    if (targets := lora.targets) is None:
        targets = sorted({name.rsplit(".", 1)[-1] for name in usable})
        if experts and lora.dropout:
            log.warning("With lora.dropout, PEFT cannot adapt the routed experts, so they stay frozen.")
        elif experts:
            targets.append(EXPERTS)
    if EXPERTS not in targets:
        experts = []
    elif experts and lora.dropout:
        raise InputError("lora.dropout: PEFT cannot apply it to routed experts. Remove it, or the target `experts`.")
    chosen = []
    for target in (target for target in targets if not (experts and target == EXPERTS)):
        if not (found := [name for name in usable if f".{name}".endswith(f".{target}")]):
            raise InputError(
                f"lora.targets: '{target}' matches no layer that can be adapted (the head, routers "
                f"and frozen modules cannot). Did you mean {_nearest(target, list(usable))}?"
            )
        chosen += found
    if not (chosen or experts):
        raise InputError("lora.targets is empty, or model.freeze covers every layer. Leave something to adapt.")
    lora = lora.updated({"targets": targets, "alpha": lora.alpha or 2.0 * lora.rank})
    return lora, LoraConfig(
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules=chosen,
        target_parameters=experts or None,
        fan_in_fan_out=any(isinstance(usable[name], Conv1D) for name in chosen),
        task_type=task_type,
        modules_to_save=whole or None,
    )


def _adopted(lora: Lora, config: Any, adapter: str) -> Lora:
    stored = {"rank": config.r, "alpha": config.lora_alpha, "dropout": config.lora_dropout}
    for key, value in stored.items():
        if key in lora.model_fields_set and getattr(lora, key) not in (None, value):
            raise InputError(f"lora.{key} is {getattr(lora, key)}, but {adapter} has {value}. Remove the key.")
    theirs = {name.rsplit(".", 1)[-1] for name in config.target_modules or ()}
    theirs |= {EXPERTS} if config.target_parameters else set()
    if lora.targets and {name.rsplit(".", 1)[-1] for name in lora.targets} != theirs:
        raise InputError(f"lora.targets differs from the modules that {adapter} adapts. Remove the key.")
    return lora.updated(stored)


def _within(name: str, parts: list[str]) -> bool:
    return any(f".{part}." in f".{name}." for part in parts)


def _nearest(word: str, names: list[str]) -> str:
    endings = sorted({name.rsplit(".", 1)[-1] for name in names})
    return " or ".join(difflib.get_close_matches(word, endings, n=2, cutoff=0))
