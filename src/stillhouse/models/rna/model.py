"""A small bidirectional transformer for RNA: pre-norm RMSNorm, rotary positions, SwiGLU, grouped-query attention.

Three parts are optional: a base-pairing prior on the first layer's attention (ERNIE-RNA, Yin et al.), a helix prior on
the second layer's, and a mixture of experts in place of each feed-forward block.
"""

from dataclasses import dataclass
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import AutoModel, AutoModelForMaskedLM, PreTrainedModel, initialization
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.utils import ModelOutput, can_return_tuple

from stillhouse.models.rna.config import TOKENS, RnaConfig
from stillhouse.models.rna.helices import HelixPrior

PAIRS = {"AU": 2.0, "GC": 3.0, "GU": 0.8}
# The prior's score for each two tokens. The last row and column are for a position whose base is to be predicted.
NEIGHBOUR_LOGIT, FAST_PAIRS = 5.0, 4  # at the start, what each of so many rotary pairs adds at a head's neighbour
SCORES = [[PAIRS.get(a + b) or PAIRS.get(b + a, 0.0) for b in TOKENS] + [-1.0] for a in TOKENS]
SCORES.append([-1.0] * (len(TOKENS) + 1))


@dataclass
class RnaOutput(ModelOutput):
    last_hidden_state: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None  # the experts' balance loss, averaged over the layers


@dataclass
class RnaHeadOutput(ModelOutput):
    loss: Tensor | None = None
    logits: Tensor | None = None
    hidden_states: tuple[Tensor, ...] | None = None
    attentions: tuple[Tensor, ...] | None = None
    aux_loss: Tensor | None = None


class PriorLinear(nn.Linear):
    """It starts at unit scale. With the other layers' small weights, the prior would begin as next to nothing."""


class PairingPrior(nn.Module):
    """bias[h, i, j] = MLP(M[i, j])[h], where M scores how well two bases pair and is -1 at selected positions."""

    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        self.expand = PriorLinear(1, 6)
        self.to_heads = PriorLinear(6, config.num_attention_heads, bias=False)  # softmax would cancel a bias

    def forward(self, input_ids: Tensor, selected: Tensor, dtype: torch.dtype) -> Tensor:
        # M depends only on the two tokens, so the MLP runs on SCORES and two matmuls spread it over the positions.
        scores = torch.tensor(SCORES, dtype=dtype, device=input_ids.device)
        table = self.to_heads(functional.gelu(self.expand(scores[..., None]))).permute(2, 0, 1)  # [heads, kinds, kinds]
        kinds = input_ids.clamp(max=TOKENS.index("N")).masked_fill(selected, len(TOKENS))
        one_hot = functional.one_hot(kinds, len(SCORES)).to(table.dtype)[:, None]  # [batch, 1, length, kinds]
        return one_hot @ table @ one_hot.transpose(-1, -2)  # [batch, heads, length, length]


class Attention(nn.Module):
    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        self.head_dim, self.group = config.head_dim, config.num_attention_heads // config.num_key_value_heads
        self.q_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)
        self.k_proj = nn.Linear(config.hidden_size, config.hidden_size // self.group, bias=False)
        self.v_proj = nn.Linear(config.hidden_size, config.hidden_size // self.group, bias=False)
        self.o_proj = nn.Linear(config.hidden_size, config.hidden_size, bias=False)

    def forward(self, hidden: Tensor, angles: Tensor, bias: Tensor, eager: bool) -> tuple[Tensor, Tensor | None]:
        query, key, value = (
            projection(hidden).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)  # [batch, heads, length, head_dim]
            for projection in (self.q_proj, self.k_proj, self.v_proj)
        )
        query, key, bias = rotate(query, angles), rotate(key, angles), bias.to(query.dtype)
        key, value = key.repeat_interleave(self.group, 1), value.repeat_interleave(self.group, 1)
        weights = None
        if eager:
            weights = (query * self.head_dim**-0.5 @ key.transpose(-1, -2) + bias).softmax(-1)
            mixed = weights @ value
        else:
            mixed = functional.scaled_dot_product_attention(query, key, value, bias)
        return self.o_proj(mixed.transpose(1, 2).flatten(2)), weights


def rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Rotary positions (Su et al. 2021). `angles` is [length, head_dim / 2]."""
    first, second = heads.chunk(2, -1)
    cos, sin = angles.cos().to(heads.dtype), angles.sin().to(heads.dtype)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(width, inner, bias=False)
        self.up_proj = nn.Linear(width, inner, bias=False)
        self.down_proj = nn.Linear(inner, width, bias=False)

    def forward(self, hidden: Tensor) -> Tensor:
        return self.down_proj(functional.silu(self.gate_proj(hidden)) * self.up_proj(hidden))


class Experts(nn.Module):
    """Each token passes through the shared expert and its top routed ones, whose weights are scaled to sum to 1."""

    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        self.top = config.num_experts_per_tok
        self.router = nn.Linear(config.hidden_size, config.num_experts, bias=False)
        self.shared = SwiGLU(config.hidden_size, config.expert_size)
        self.routed = nn.ModuleList(SwiGLU(config.hidden_size, config.expert_size) for _ in range(config.num_experts))

    def forward(self, hidden: Tensor, real: Tensor) -> tuple[Tensor, Tensor]:
        logits = self.router(hidden)
        probabilities = logits.softmax(-1, dtype=torch.promote_types(logits.dtype, torch.float32))
        top, chosen = probabilities.topk(self.top)
        picked = torch.zeros_like(probabilities).scatter(-1, chosen, 1.0) * real[..., None]  # [batch, length, experts]
        # Scaled to 1, a single expert's weight would be constant, and the router would get no gradient.
        gates = (probabilities / top.sum(-1, keepdim=True) if self.top > 1 else probabilities).flatten(0, 1)

        tokens = hidden.flatten(0, 1)
        output = self.shared(tokens)
        for number, expert in enumerate(self.routed):  # even with no tokens: sharded ranks must call the same modules
            rows = picked[..., number].flatten().nonzero()[:, 0]
            output = output.index_add(0, rows, (expert(tokens[rows]) * gates[rows, number, None]).to(output.dtype))

        # E * sum(f * P) is not linear in the tokens. Taken per sequence and averaged by length, it is the same
        # however an update is split over micro-batches and ranks.
        lengths = real.sum(1, keepdim=True).clamp(min=1)
        shares, means = picked.sum(1) / (self.top * lengths), (probabilities * real[..., None]).sum(1) / lengths
        balance = len(self.routed) * (shares * means * lengths).sum() / real.sum().clamp(min=1)
        return output.view_as(hidden), balance


class RnaLayer(GradientCheckpointingLayer):
    def __init__(self, config: RnaConfig) -> None:
        super().__init__()
        self.input_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attn = Attention(config)
        self.post_attention_layernorm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp = Experts(config) if config.use_experts else SwiGLU(config.hidden_size, config.intermediate_size)
        self.dropout = nn.Dropout(config.dropout)

    def forward(
        self, hidden: Tensor, angles: Tensor, bias: Tensor, real: Tensor, eager: bool
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The new states, the attention weights if `eager`, and the balance loss if there are experts."""
        update, weights = self.self_attn(self.input_layernorm(hidden), angles, bias, eager)
        hidden = hidden + self.dropout(update)
        normed = self.post_attention_layernorm(hidden)
        update, balance = self.mlp(normed, real) if isinstance(self.mlp, Experts) else (self.mlp(normed), None)
        return hidden + self.dropout(update), weights, balance


class RnaPreTrainedModel(PreTrainedModel):
    config_class = RnaConfig
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    _no_split_modules = ["RnaLayer"]  # noqa: RUF012

    def _init_weights(self, module: nn.Module) -> None:
        super()._init_weights(module)
        if isinstance(module, PriorLinear):
            initialization.normal_(module.weight, std=module.in_features**-0.5)
        if isinstance(module, HelixPrior):
            initialization.copy_(module.table, module.first_table())
            initialization.constant_(module.slope, 0.5)


def _start_on_neighbours(model: "RnaModel") -> None:
    """The first layer starts as a convolution: its heads attend to the bases at +1, -1, +2, -2 and so on.

    From even attention, a label that depends on a motif gives almost no gradient for the first thousand steps. Here
    all embeddings share a first entry, which queries and keys read, and the rotary angles do the rest.
    """
    config = model.config
    embeddings, attention = model.embed_tokens.weight, cast(RnaLayer, model.layers[0]).self_attn
    shared = config.initializer_range * config.hidden_size**0.5  # as long as the rest of an embedding
    gain = (NEIGHBOUR_LOGIT * config.head_dim**0.5 * 2 / config.hidden_size) ** 0.5
    pairs = torch.arange(config.head_dim // 2)
    frequencies, gains = config.rope_theta ** (-2 * pairs / config.head_dim), gain * (pairs < FAST_PAIRS)
    heads = torch.arange(config.num_attention_heads)
    angles = ((heads // 2 + 1) * (-1) ** heads)[:, None] * frequencies
    columns = {
        embeddings: torch.full((len(embeddings),), shared),
        attention.q_proj.weight: torch.cat([gains * angles.cos(), gains * angles.sin()], 1).flatten(),
        attention.k_proj.weight: torch.cat([gains, 0 * gains]).repeat(config.num_key_value_heads),
    }
    for weight, column in columns.items():
        weight.data[:, 0] = column


class RnaModel(RnaPreTrainedModel):
    def __init__(self, config: RnaConfig) -> None:
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.prior = PairingPrior(config) if config.pairing_bias else None
        self.helices = HelixPrior(config) if config.helix_flank else None
        self.layers = nn.ModuleList(RnaLayer(config) for _ in range(config.num_hidden_layers))
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_init()
        if config.local_init:
            _start_on_neighbours(self)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        selected: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
    ) -> RnaOutput:
        """`selected` [batch, length] marks the positions to be predicted, besides those with the mask token.

        `inputs_embeds` replaces the tokens' embeddings. The prior still needs `input_ids`.
        """
        config, hidden = self.config, self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds
        output_hidden_states = config.output_hidden_states if output_hidden_states is None else output_hidden_states
        output_attentions = config.output_attentions if output_attentions is None else output_attentions
        real = input_ids != config.pad_token_id if attention_mask is None else attention_mask.bool()
        padding = torch.zeros_like(real, dtype=hidden.dtype).masked_fill(~real, -torch.inf)[:, None, None]
        masks, biases = input_ids == config.mask_token_id, [padding] * len(self.layers)
        selected = masks if selected is None else masks | selected
        for number, prior in ((0, self.prior), (min(1, len(self.layers) - 1), self.helices)):
            if prior is not None:
                biases[number] = biases[number] + prior(input_ids, selected, hidden.dtype)
        exponents = torch.arange(0, config.head_dim, 2, device=hidden.device) / config.head_dim
        angles = torch.arange(hidden.shape[1], device=hidden.device)[:, None] * config.rope_theta**-exponents

        eager = bool(output_attentions) or config._attn_implementation == "eager"
        states, attentions, balances = [], [], []
        for layer, bias in zip(self.layers, biases, strict=True):
            states += [hidden] if output_hidden_states else []
            hidden, weights, balance = layer(hidden, angles, bias, real, eager)
            attentions += [weights] if output_attentions else []
            balances.append(balance)
        hidden = self.norm(hidden)
        return RnaOutput(
            last_hidden_state=hidden,
            hidden_states=(*states, hidden) if output_hidden_states else None,
            attentions=tuple(attentions) or None,
            aux_loss=torch.stack(balances).mean() if config.use_experts else None,
        )


class RnaForMaskedLM(RnaPreTrainedModel):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}  # noqa: RUF012

    def __init__(self, config: RnaConfig) -> None:
        super().__init__(config)
        self.model = RnaModel(config)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)
        self.post_init()

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        selected: Tensor | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        output_router_logits: bool | None = None,
    ) -> RnaHeadOutput:
        """`output_router_logits` is how transformers asks for `aux_loss`; with experts, it is always returned."""
        output = self.model(
            input_ids,
            attention_mask,
            selected,
            inputs_embeds,
            output_hidden_states,
            output_attentions,
            return_dict=True,
        )
        logits, loss = self.lm_head(output.last_hidden_state), None
        if labels is not None:
            loss = functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())
            if output.aux_loss is not None and self.training:
                loss = loss + self.config.router_aux_loss_coef * output.aux_loss
        return RnaHeadOutput(loss, logits, output.hidden_states, output.attentions, output.aux_loss)


AutoModel.register(RnaConfig, RnaModel, exist_ok=True)
AutoModelForMaskedLM.register(RnaConfig, RnaForMaskedLM, exist_ok=True)
