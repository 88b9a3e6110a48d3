"""A tiny random model of any family that transformers has, made by scaling its default configuration down."""

import inspect

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto import modeling_auto

LAYERS, WIDTH, VOCABULARY = 4, 32, 259
MOST_WEIGHTS = 10_000_000
KINDS = {
    "causal": (transformers.AutoModelForCausalLM, modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "masked": (transformers.AutoModelForMaskedLM, modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES),
    "vision": (transformers.AutoModelForImageTextToText, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES),
}
# Each value, and the settings that get it wherever a family has them.
SMALL = [
    (LAYERS, "num_hidden_layers num_layers n_layer n_layers depth"),
    (WIDTH, "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim lru_width"),
    (WIDTH, "attention_hidden_size out_hidden_size embedding_dim pooler_hidden_size true_hidden_size"),
    (48, "intermediate_size ffn_dim n_inner dff hidden_dim ffn_hidden_size intermediate_size_mlp d_ff"),
    (WIDTH, "text_hidden_size adapter_in_dim adapter_out_dim hidden_size_global"),
    (48, "dense_intermediate_size prefix_dense_intermediate_size"),
    (16, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size"),
    (16, "moe_shared_expert_intermediate_size expert_intermediate_size"),
    (4, "encoder_attention_heads decoder_attention_heads swa_num_attention_heads"),
    (2, "swa_num_key_value_heads"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads"),
    (2, "num_key_value_heads num_kv_heads"),
    (8, "head_dim kv_channels v_head_dim qk_rope_head_dim qk_nope_head_dim kv_lora_rank q_lora_rank o_lora_rank"),
    (8, "linear_key_head_dim linear_value_head_dim hidden_size_per_layer_input global_head_dim swa_head_dim"),
    (8, "mamba_n_heads mamba_num_heads mamba_d_head mamba_head_dim mamba_headdim mamba_d_state ssm_state_size"),
    (8, "state_size mamba_chunk_size chunk_size linear_head_dim laurel_rank hc_lowrank"),
    (16, "index_head_dim"),
    (64, "mamba_d_ssm"),
    (2, "linear_num_key_heads linear_num_value_heads linear_num_heads index_n_heads o_groups"),
    (4, "num_experts num_local_experts n_routed_experts moe_num_experts rotary_dim zero_expert_num"),
    (2, "num_experts_per_tok moe_k moe_topk top_k_experts"),
    (1, "n_group topk_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace"),
    (0, "num_kv_shared_layers num_nextn_predict_layers"),
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size"),
    (256, "max_position_embeddings n_positions max_seq_len context_length"),
    (0.1, "initializer_range"),
    (0, "bos_token_id pad_token_id"),
    (2, "eos_token_id"),
]
SIZES = {name: value for value, names in SMALL for name in names.split()}
WINDOW = 12  # shorter than the rows


def _sections(*sizes):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sizes)}}


OWN = {
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "window_size": WINDOW},
    "mamba2": {"num_heads": 8},
    "lfm2": {"full_attn_idxs": [1, 3]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "bamba": {"attn_layer_indices": [1]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "llama4_text": {"attention_chunk_size": WINDOW},
    "llama4_vision_model": dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), WIDTH),
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "dots3_note_text": {"shared_experts_intermediate_size": 16},
    "bert-generation": {"is_decoder": True},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": VOCABULARY - 2},
    "zaya": {"num_experts_per_tok": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 4},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    "esm": {"vocab_size": VOCABULARY, "pad_token_id": 0, "mask_token_id": 1},
    "esmc": {"num_key_value_heads": 4},
    "luke": {"entity_vocab_size": 4},
    "roc_bert": {"shape_vocab_size": 4, "pronunciation_vocab_size": 4},
    "xmod": {"default_language": "en_XX"},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8},
        **{"indexer_budget": 64, "indexer_compress_ratio": 2},
    },
    **{name: {"head_dim": 8} for name in ("hunyuan_v1_dense", "hunyuan_v1_moe", "hunyuan_vl_text", "ministral")},
    **{f"{name}_text": _sections(2, 1, 1) for name in ("qwen2_vl", "qwen2_5_vl", "glm4v", "glm_ocr", "paddleocr_vl")},
    "glm4v_moe_text": _sections(1, 1, 0),
}


def tiny_config(config_class):
    default = config_class()
    taken = inspect.signature(config_class.__init__).parameters
    values = {name: value for name, value in vars(default).items() if name in taken}
    depth = getattr(default, "num_hidden_layers", None)
    changes = {}
    for name, value in values.items():
        if name in default.sub_configs and value is not None:
            changes[name] = tiny_config(type(value))
        elif isinstance(value, list | tuple) and len(value) == depth:
            if taken[name].default is not None or "type" in name:  # else it is derived again
                kinds = [one for number, one in enumerate(value) if one not in value[:number]]
                changes[name] = [SIZES.get(name, kinds[layer % len(kinds)]) for layer in range(LAYERS)]
        elif name in SIZES and not isinstance(value, bool):
            if value is not None and (value or "token_id" in name):
                changes[name] = SIZES[name]
        elif ("intermediate_size" in name or "ffn_dim" in name) and type(value) is int and value > 48:
            changes[name] = 48
        elif name.endswith("token_id") and type(value) is int and value >= VOCABULARY:
            changes[name] = VOCABULARY - 1
        elif ("drop" in name or "jitter" in name) and isinstance(value, float):
            changes[name] = 0.0
        elif name == "sliding_window" and value:
            changes[name] = WINDOW
    if "kv_lora_rank" in values or values.get("num_key_value_heads") is None:
        changes |= {"num_key_value_heads": 4} if "num_key_value_heads" in values else {}
    for name in ("head_dim", "intermediate_size", "attention_hidden_size"):  # where they are derived
        if name in changes and taken[name].default is None:
            del changes[name]
    return config_class(**changes | OWN.get(default.model_type, {}))


def tiny_model(family, kind="causal", seed=0):
    auto_class, config = KINDS[kind][0], tiny_config(CONFIG_MAPPING[family])
    with torch.device("meta"):
        weights = auto_class.from_config(config).num_parameters()
    if weights > MOST_WEIGHTS:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(seed)
    model = auto_class.from_config(config, dtype=torch.float32).eval()
    for weight in model.parameters():
        if weight.ndim == 1:  # biases and scales start at 0 or 1, where leaving them out would not show
            weight.data += 0.05 * torch.randn_like(weight)
    return model
