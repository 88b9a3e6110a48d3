"""How fast this machine multiplies matrices, and how many multiplications a step cannot do without."""

import time
from os.path import commonprefix
from typing import Any

import torch
from transformers import AutoConfig

from stillhouse.data.example import Example
from stillhouse.models.devices import cpu_capabilities
from stillhouse.models.matmul import matmul, uses_onednn


def machine(_: dict[str, Any]) -> dict[str, Any]:
    cuda, cpu = torch.cuda.is_available(), cpu_capabilities()
    bf16 = torch.cuda.is_bf16_supported(False) if cuda else bool(cpu.get("avx512_bf16") or cpu.get("amx_bf16"))
    dtypes = {"fp32": torch.float32} | ({"bf16": torch.bfloat16} if bf16 else {})
    name = torch.cuda.get_device_name() if cuda else f"{cpu.get('cpu_name')}, {torch.get_num_threads()} threads"
    peaks = {label: _peak(dtype, cuda) for label, dtype in dtypes.items()}
    return {"name": name, "cuda": cuda, "bf16": bf16, "onednn": not cuda and uses_onednn(), "peak_of": peaks}


def _peak(dtype: torch.dtype, cuda: bool) -> float:
    """The best of ten square matmuls, through the faster library."""
    side, times = 8192 if cuda else 2048, []
    left, right = torch.randn(2, side, side, dtype=dtype, device="cuda" if cuda else "cpu")
    for _ in range(10):
        began = time.perf_counter()
        matmul(left, right)[0, 0].item()
        times.append(time.perf_counter() - began)
    return 2 * side**3 / min(times)


def needed(suite: str, student: str, teacher: str | None, updates: list[list[Example]]) -> dict[str, list[float]]:
    """Floating-point operations in each update's linear layers, with frozen parts `live` and `cached`.

    A weight costs 2 for each token forwards, 2 more for its input's gradient, and 2 more for its own. Attention and
    LoRA's own matmuls are left out. So is all padding, and every logit that has no target.
    """
    ours, theirs = (
        name and AutoConfig.from_pretrained(name).get_text_config(decoder=True) for name in (student, teacher)
    )
    passes = 6 if suite in ("distil", "finetune", "scale") else 4
    found: dict[str, list[float]] = {"live": [], "cached": []}
    for examples in updates:
        tokens, rows = sum(len(one.tokens) - 1 for one in examples), sum(int(one.supervised.sum()) for one in examples)
        if passes == 6:  # the opening that all rows share is needed once
            tokens -= (len(examples) - 1) * len(commonprefix([one.tokens.tolist() for one in examples]))  # noqa: RUF071
        cached = passes * (_body(ours) * tokens + _head(ours) * rows) + (2 * _head(theirs) * rows if theirs else 0)
        if suite == "whisper":  # the keys and values of cross-attention
            cached += 4 * ours.decoder_layers * ours.d_model**2 * ours.max_source_positions * len(examples)
        found["cached"].append(cached)
        found["live"].append(cached + (2 * _body(theirs) * tokens if theirs else 0))
    return found


def _body(config: Any) -> int:
    width = config.hidden_size
    if config.model_type == "whisper":
        return config.decoder_layers * width * (6 * width + 2 * config.decoder_ffn_dim)
    keys = width * config.num_key_value_heads // config.num_attention_heads
    return config.num_hidden_layers * width * (2 * width + 2 * keys + 3 * config.intermediate_size)


def _head(config: Any) -> int:
    return config.hidden_size * config.vocab_size
