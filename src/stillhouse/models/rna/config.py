"""The shape of the RNA model. The defaults are the preset `rna-small`."""

from importlib import import_module
from typing import Any

from huggingface_hub.dataclasses import strict
from transformers.configuration_utils import PreTrainedConfig
from transformers.models.auto.configuration_auto import AutoConfig

TOKENS = ("<pad>", "<cls>", "<eos>", "<unk>", "<mask>", "A", "C", "G", "U", "N")
BASES = "ACGU"
MIN_LOOP = 3  # the fewest bases between two that pair


@strict
class RnaConfig(PreTrainedConfig):
    model_type = "stillhouse_rna"

    vocab_size: int = len(TOKENS)
    hidden_size: int = 256
    intermediate_size: int = 768
    num_hidden_layers: int = 4
    num_attention_heads: int = 8
    num_key_value_heads: int = 4
    max_position_embeddings: int = 1205  # four windows of 300 bases, three separators and both ends
    rope_theta: int | float = 10_000.0
    rms_norm_eps: float = 1e-6
    dropout: int | float = 0.0  # on the output of each attention and feed-forward block
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    pad_token_id: int = TOKENS.index("<pad>")
    mask_token_id: int = TOKENS.index("<mask>")

    local_init: bool = False  # from random weights, each head of the first layer starts on one neighbour
    pairing_bias: bool = True
    helix_flank: int = 0  # the helix prior looks at so many bases on each side; 0 for none
    context_dropout: int | float = 0.25  # base-pair head: the share of training sequences scored by its tables alone
    context_weight: int | float = 1.0  # base-pair head: multiplies what the encoder adds to those tables
    use_experts: bool = False
    num_experts: int = 4  # routed ones; one more is shared
    num_experts_per_tok: int = 2
    router_aux_loss_coef: int | float = 0.1

    def __post_init__(self, **options: Any) -> None:
        super().__post_init__(**options)
        # The Auto classes always have a configuration before they look for its model, so the model registers only
        # now. When this module loads, transformers may be half way through importing what the model needs.
        import_module("stillhouse.models.rna.heads")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def expert_size(self) -> int:
        """A token's experts, the shared one included, are together as wide as the dense block: equal work."""
        return self.intermediate_size // (self.num_experts_per_tok + 1)

    def validate_architecture(self) -> None:
        sizes = ("hidden_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
        for name in (*sizes, "intermediate_size", "num_experts_per_tok"):
            if getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 1.")
        if self.hidden_size % (2 * self.num_attention_heads):
            raise ValueError("hidden_size must be an even multiple of num_attention_heads, for rotary positions.")
        if self.num_attention_heads % self.num_key_value_heads:
            raise ValueError("num_attention_heads must be a multiple of num_key_value_heads.")
        if self.use_experts and not self.num_experts_per_tok <= min(self.num_experts, self.intermediate_size - 1):
            raise ValueError("num_experts_per_tok must be at most num_experts, and below intermediate_size.")
        if self.vocab_size < len(TOKENS):
            raise ValueError(f"vocab_size must be at least {len(TOKENS)}, the size of the RNA alphabet.")
        for name in ("dropout", "context_dropout"):
            if not 0 <= getattr(self, name) < 1:
                raise ValueError(f"{name} must be at least 0, and below 1.")
        for name in ("helix_flank", "context_weight"):
            if getattr(self, name) < 0:
                raise ValueError(f"{name} must be at least 0.")


AutoConfig.register(RnaConfig.model_type, RnaConfig, exist_ok=True)
