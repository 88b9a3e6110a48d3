"""The `engine` keys: where and how a run is computed. None of them changes its result beyond rounding."""

from typing import Literal

from stillhouse.recipe.section import Section


class Engine(Section):
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Default: CUDA, else MPS, else the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of products. Default: bf16 on GPUs that have it, fp16 on older ones, else fp32."""
