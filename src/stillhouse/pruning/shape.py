"""The settings that give a stack of transformer layers its size, whatever a family of models calls them."""

import copy
from typing import Any

from stillhouse.errors import InputError

# Each axis that can be pruned, with the names that configurations give it.
SETTINGS = {
    "layers": ("num_hidden_layers", "depth"),
    "ffn_width": ("n_inner", "ffn_dim", "ffn_hidden_size", "intermediate_size", "hidden_dim"),
    "heads": ("num_attention_heads", "num_heads"),
    "experts": ("num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"),
}
WHISPER_SETTINGS = {"layers": "layers", "ffn_width": "ffn_dim", "heads": "attention_heads"}
LAYER_NUMBERS = (
    *("mlp_only_layers", "cross_attention_layers", "full_attn_idxs", "attn_layer_indices", "moe_layers"),
    *("fullatt_block_indexes", "deepstack_visual_indexes"),
)
LEADING_LAYERS = ("first_k_dense_replace", "max_window_layers", "num_dense_layers")


def flag(axis: str) -> str:
    return "--" + axis.replace("_", "-")


class Shape:
    """`part` is "encoder" or "decoder" in Whisper, "vision" for a vision encoder, and None for a model's main stack."""

    def __init__(self, config: Any, part: str | None) -> None:
        self.config, self.part = config, part
        own = self._own(config)
        # By layer, the settings in which it departs from the rest, as Gemma 4's global attention does.
        self.overrides = {int(layer): one for layer, one in (own.to_dict().get("per_layer_config") or {}).items()}
        varying = {name for one in self.overrides.values() for name in one}
        if part in ("encoder", "decoder"):
            self.keys = {axis: f"{part}_{name}" for axis, name in WHISPER_SETTINGS.items()}
        else:
            present = own.to_dict().keys() | own.attribute_map.keys()
            found = {axis: [name for name in names if name in present] for axis, names in SETTINGS.items()}
            self.keys = {axis: names[0] for axis, names in found.items() if names and names[0] not in varying}
            if varying & {"head_dim", "num_key_value_heads"}:
                self.keys.pop("heads", None)
        sizes = {axis: getattr(own, key) for axis, key in self.keys.items()}
        if "ffn_width" in sizes and sizes["ffn_width"] is None:  # GPT-2 and its kin, for the usual four times
            sizes["ffn_width"] = 4 * own.hidden_size
        if isinstance(widths := sizes.get("ffn_width"), list) and len(set(widths)) == 1:
            sizes["ffn_width"] = widths[0]
        self.sizes: dict[str, int] = {axis: size for axis, size in sizes.items() if isinstance(size, int) and size}
        self.depth = self.sizes.get("layers", 0)
        self.kv_heads: int = self.sizes.get("heads", 0) and (
            getattr(own, "num_key_value_heads", None) or self.sizes["heads"]
        )
        self.experts_per_token: int = getattr(own, "num_experts_per_tok", None) or 1

    def describe(self) -> str:
        names = {None: "the model", "vision": "the vision encoder"}
        return names.get(self.part, f"the model's {self.part}")

    def check(self, axis: str, size: int) -> None:
        """Refuses a size that the user asked for and that the configuration cannot hold."""
        if axis not in self.sizes:
            raise InputError(f"{flag(axis)}: a {self.config.model_type} model has no one such setting. Use --size.")
        allowed = self.allowed(axis)
        if size not in allowed:
            choices = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else ", ".join(map(str, allowed))
            raise InputError(
                f"{flag(axis)} is {size}, and {self.describe()} has {self.sizes[axis]}. Choose from {choices}."
            )

    def allowed(self, axis: str) -> range | list[int]:
        whole = self.sizes[axis]
        if axis == "heads":  # whole groups of grouped-query attention go, or equally many from each
            group = whole // self.kv_heads
            return [heads for heads in range(1, whole + 1) if heads % group == 0 or heads % self.kv_heads == 0]
        return range(min(self.experts_per_token, whole) if axis == "experts" else 1, whole + 1)

    def kv_heads_for(self, heads: int) -> int:
        """Whole groups go where they can, as their keys and values go with them."""
        group = self.sizes["heads"] // self.kv_heads
        return heads // group if heads % group == 0 else self.kv_heads

    def resized(self, axis: str, size: int) -> Any:
        """The configuration with that many neurons, heads or experts in each layer."""
        config = copy.deepcopy(self.config)
        own, key = self._own(config), self.keys[axis]
        if axis == "heads" and hasattr(own, "num_key_value_heads") and self.part not in ("encoder", "decoder"):
            if getattr(own, "head_dim", None) is None:
                own.head_dim = own.hidden_size // self.sizes["heads"]
            own.num_key_value_heads = self.kv_heads_for(size)
        setattr(own, key, [size] * self.depth if isinstance(getattr(own, key), list) else size)
        return config

    def with_layers(self, layers: list[int]) -> Any:
        """The configuration with only these layers, each of the kind that it was."""
        config = copy.deepcopy(self.config)
        own = self._own(config)
        for name, value in list(vars(own).items()):
            is_per_layer = (
                "layer" in name
                or name.endswith("_limits")
                or name in ("intermediate_size", "activation_sparsity_pattern")
            )
            if name in LAYER_NUMBERS and value:
                setattr(own, name, [layers.index(layer) for layer in value if layer in layers])
            elif is_per_layer and isinstance(value, list | tuple) and len(value) == self.depth:
                setattr(own, name, [value[layer] for layer in layers])
            elif name in LEADING_LAYERS and value:
                setattr(own, name, sum(layer < value for layer in layers))
            elif name == "num_blocks" and value == self.depth:  # xLSTM's second name for its depth
                setattr(own, name, len(layers))
            elif name == "num_kv_shared_layers" and value:
                setattr(own, name, sum(layer >= self.depth - value for layer in layers))
        setattr(own, self.keys["layers"], len(layers))
        if self.overrides:
            own.per_layer_config = {new: self.overrides[old] for new, old in enumerate(layers) if old in self.overrides}
        return config

    def _own(self, config: Any) -> Any:
        if self.part is None:
            return config.get_text_config()
        return config.vision_config if self.part == "vision" else config
