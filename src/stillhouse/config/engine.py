"""The `engine` keys: where and how a run is computed. None of them changes its result beyond rounding."""

import os
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from stillhouse.config.section import Section, Text
from stillhouse.errors import InputError


class Engine(Section):
    name: Literal["auto", "ddp", "fsdp", "deepspeed"] = "auto"
    """How ranks share the work. Default: `deepspeed` with any of the next three keys, else `ddp`."""
    zero_stage: int | None = Field(default=None, ge=0, le=3)
    """What DeepSpeed shards: 0 nothing, 1 the optimizer, 2 (the default) also gradients, 3 also weights."""
    offload: bool = False
    """Keep the optimizer in the host's memory; under ZeRO-3 and `fsdp`, the weights too."""
    deepspeed_config: Text | dict[str, Any] | None = None
    """A DeepSpeed JSON file, or its content, to merge into the configuration that the recipe gives."""
    ranks: int | None = Field(default=None, ge=1)
    """Start this many ranks on this machine. Default: those of the launcher, else one."""
    timeout: int = Field(default=1800, ge=1)
    """Seconds that a rank waits for the others before it ends the run."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """Default: CUDA, else MPS, else the CPU."""
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    """The precision of matmuls. Default: bf16 on GPUs that have it, fp16 on older ones, else fp32."""
    compile: Literal["auto"] | bool = "auto"
    """Fuse element-wise steps with `torch.compile`: the loss's, and a dense text model's blocks'. Default: on CUDA."""

    @property
    def kind(self) -> str:
        """`name`, with `auto` decided."""
        asks_for_zero = self.zero_stage is not None or self.offload or self.deepspeed_config is not None
        return self.name if self.name != "auto" else "deepspeed" if asks_for_zero else "ddp"

    @property
    def stage(self) -> int:
        return 2 if self.zero_stage is None else self.zero_stage

    def world_size(self) -> int:
        """The number of ranks that the run has, or will have once they are started."""
        launched = launcher_number("WORLD_SIZE")
        if launched and self.ranks and launched != self.ranks:
            raise InputError(f"engine.ranks is {self.ranks}, but the launcher started {launched}. Set it to null.")
        return launched or self.ranks or 1

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key in ("zero_stage", "deepspeed_config"):
            if getattr(self, key) is not None and self.kind != "deepspeed":
                raise ValueError(f"{key} is for DeepSpeed, but the name is {self.name}; set engine.{key}=null")
        if self.offload and (self.kind == "ddp" or self.zero_stage == 0):
            raise ValueError("offload needs sharding; set engine.name=fsdp, or engine.zero_stage to 1, 2 or 3")
        return self


def launcher_number(name: str) -> int | None:
    """RANK, LOCAL_RANK or WORLD_SIZE, as torchrun and the deepspeed launcher set them."""
    text = os.environ.get(name, "")
    if text and not text.isdecimal():
        raise InputError(f"The environment variable {name} is '{text}', not a whole number. Fix it, or unset it.")
    return int(text) if text else None
