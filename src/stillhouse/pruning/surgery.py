"""Builds smaller models. Each function leaves its model as it is, and shares with it the tensors that stay whole."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stillhouse.pruning.stack import Stack, Unprunable, skeleton

# Given a tensor's name and an axis's old and new length, the indices that stay; None if the change is not understood.
Indices = Callable[[str, int, int], Tensor | None]
TOKEN_SETTING = re.compile(r"token_(id|index)$|suppress_tokens$|_to_id$")


def keep_layers(stack: Stack, layers: list[int]) -> Any:
    def source(name: str) -> str:
        number, rest = _place(stack, name)
        return name if number is None else f"{stack.name}.{layers[number]}.{rest}"

    def indices(_: str, old: int, __: int) -> Tensor | None:
        """Gemma's per-layer embeddings and ESM's contact head hold a slice for each layer."""
        return None if old % stack.shape.depth else _spans(torch.tensor(layers), old // stack.shape.depth)

    config = stack.shape.with_layers(layers)
    try:
        reloaded = type(config).from_dict(config.to_dict())
    except Exception as error:  # each model's configuration raises its own kinds
        raise Unprunable(config, f"its configuration refuses those layers ({' '.join(str(error).split())})") from error
    kinds, reloaded_kinds = (getattr(one.get_text_config(), "layer_types", None) for one in (config, reloaded))
    if kinds != reloaded_kinds:
        raise Unprunable(config, "its configuration does not allow that order of layers")
    student = _rebuilt(stack.model, config, indices, source)
    if stack.part == "decoder" and getattr(student.generation_config, "alignment_heads", None):
        student.generation_config.alignment_heads = _alignment_heads(stack.model, layers)
    return student


def keep_neurons(stack: Stack, width: int, neurons: dict[int, Tensor]) -> Any:
    """`neurons` has the ascending indices for each layer with a dense feed-forward block."""

    def indices(name: str, old: int, new: int) -> Tensor | None:
        kept = neurons.get(_place(stack, name)[0])  # type: ignore[arg-type]
        if kept is None or not len(kept) or new % len(kept):
            return None
        copies = new // len(kept)  # two, where the gate and the value are one matrix
        return torch.cat([kept + start for start in range(0, old, old // copies)])

    return _rebuilt(stack.model, stack.shape.resized("ffn_width", width), indices)


def keep_heads(stack: Stack, count: int, heads: dict[int, Tensor]) -> Any:
    """`heads` has the ascending indices of the query heads for each layer with attention."""
    shape = stack.shape
    queries, keys, new_keys = shape.sizes["heads"], shape.kv_heads, shape.kv_heads_for(count)

    def indices(name: str, old: int, new: int) -> Tensor | None:
        if (kept := heads.get(_place(stack, name)[0])) is None:  # type: ignore[arg-type]
            return None
        groups = (kept // (queries // keys)).unique()
        fused = torch.cat([kept, queries + groups, queries + keys + groups])
        layouts = [(queries, count, kept), (keys, new_keys, groups), (queries + 2 * keys, len(fused), fused)]
        for before, after, chosen in layouts:
            if old % before == 0 and old // before * after == new:
                return _spans(chosen, old // before)
        return None

    return _rebuilt(stack.model, shape.resized("heads", count), indices)


def keep_experts(stack: Stack, count: int, experts: dict[int, Tensor]) -> Any:
    """`experts` has the ascending indices for each layer that routes."""

    def source(name: str) -> str:
        """Where each expert is a module of its own."""
        number, rest = _place(stack, name)
        if number not in experts:
            return name
        kept = experts[number].tolist()
        rest = re.sub(r"(experts|routed)\.(\d+)\.", lambda found: f"{found[1]}.{kept[int(found[2])]}.", rest)
        return f"{stack.name}.{number}.{rest}"

    def indices(name: str, old: int, _: int) -> Tensor | None:
        return experts.get(_place(stack, name)[0]) if old == stack.shape.sizes["experts"] else None  # type: ignore[arg-type]

    return _rebuilt(stack.model, stack.shape.resized("experts", count), indices, source)


def keep_tokens(model: Any, tokens: Sequence[int]) -> Any:
    """`tokens` is ascending. The ids in the model's settings move with their tokens."""
    config, new_ids = copy.deepcopy(model.config), {old: new for new, old in enumerate(tokens)}
    whole = config.get_text_config(decoder=True).vocab_size
    for section in filter(None, (config, *(getattr(config, name) for name in config.sub_configs))):
        _renumber(section, new_ids)
        for name in ("vocab_size", "vocab_size_per_layer_input"):
            if vars(section).get(name) == whole:
                setattr(section, name, len(tokens))
    kept = torch.tensor(tokens)
    student = _rebuilt(model, config, lambda _, old, __: kept if old == whole else None)
    if getattr(student, "generation_config", None) is not None:
        _renumber(student.generation_config, new_ids)
    return student


def keep_window(model: Any, positions: int) -> Any:
    """Whisper with that many positions in its encoder."""
    config = copy.deepcopy(model.config)
    config.max_source_positions = positions
    return _rebuilt(model, config, lambda _, __, new: torch.arange(new))


def shallow_copy(model: Any) -> Any:
    """The same model, whose weights can be replaced without replacing the original's."""
    return _rebuilt(model, copy.deepcopy(model.config), lambda *_: None)


def token_settings(model: Any) -> set[int]:
    """The ids that the model's settings name for a purpose. They must stay."""
    config, named = model.config, set()
    sections = [config, *(getattr(config, name) for name in config.sub_configs)]
    for section in filter(None, (*sections, getattr(model, "generation_config", None))):
        for name, value in vars(section).items():
            if name.endswith(("token_id", "token_index")):
                named |= {one for one in (value if isinstance(value, list) else [value]) if isinstance(one, int)}
    return named


def _renumber(settings: Any, new_ids: dict[int, int]) -> None:
    for name, value in list(vars(settings).items()):
        if name == "forced_decoder_ids" and value:
            value = [[place, new_ids.get(old)] for place, old in value]
        elif name == "bad_words_ids" and value:
            value = [[new_ids[old] for old in word] for word in value if set(word) <= new_ids.keys()] or None
        elif not TOKEN_SETTING.search(name) or value is None:
            continue
        elif isinstance(value, dict):
            value = {key: new_ids[old] for key, old in value.items() if old in new_ids}
        elif isinstance(value, list | tuple):
            value = [new_ids[old] for old in value if old in new_ids]
        else:
            value = new_ids.get(value, value if value < 0 else None)
        setattr(settings, name, value)


def _rebuilt(model: Any, config: Any, indices: Indices, source: Callable[[str], str] = str) -> Any:
    student = skeleton(model, config)
    old = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    made: dict[int, Tensor] = {}  # by the identity of the skeleton's tensor, so that tied weights stay tied
    for name, wanted in [*student.named_parameters(remove_duplicate=False), *student.named_buffers()]:
        if id(wanted) not in made:
            tensor = _sliced(old.get(source(name)), wanted.shape, name, indices)
            if tensor is None:
                raise Unprunable(model.config, f"the smaller model's {name} has no counterpart in it")
            is_parameter = isinstance(wanted, torch.nn.Parameter)
            made[id(wanted)] = torch.nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor
        owner, _, attribute = name.rpartition(".")
        setattr(student.get_submodule(owner), attribute, made[id(wanted)])
    if hasattr(model, "pooling"):  # an embedding model's, which its configuration lacks
        student.pooling = model.pooling
    if getattr(model, "generation_config", None) is not None:
        student.generation_config = copy.deepcopy(model.generation_config)
    return student.eval()


def _sliced(tensor: Tensor | None, shape: torch.Size, name: str, indices: Indices) -> Tensor | None:
    if tensor is None or tensor.dim() != len(shape):
        return None
    tensor = tensor.data
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            kept = indices(name, old, new)
            if kept is None or len(kept) != new:
                return None
            tensor = tensor.index_select(axis, kept.to(tensor.device))
    return tensor


def _place(stack: Stack, name: str) -> tuple[int | None, str]:
    """The number of the layer that holds this tensor, and its name there."""
    if not name.startswith(f"{stack.name}."):
        return None, name
    number, _, rest = name.removeprefix(f"{stack.name}.").partition(".")
    return int(number), rest


def _spans(numbers: Tensor, length: int) -> Tensor:
    """The indices within those slices of equal length."""
    return (numbers[:, None] * length + torch.arange(length)).flatten()


def _alignment_heads(model: Any, layers: list[int]) -> list[list[int]]:
    """Whisper's word timestamps read these. If none is left, all heads of the later half, as Whisper's default."""
    old, heads = model.generation_config.alignment_heads, model.config.decoder_attention_heads
    left = [[layers.index(layer), head] for layer, head in old if layer in layers]
    return left or [[layer, head] for layer in range(len(layers) // 2, len(layers)) for head in range(heads)]
