"""DeepSpeed's ZeRO stages 0 to 2, and what stage 3 shares with them."""

import logging
import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

import deepspeed
import torch
from deepspeed import utils as state_by_name
from torch import Tensor, nn

from stillhouse.config.deepspeed import deepspeed_config, halves_weights
from stillhouse.config.schema import Recipe
from stillhouse.engines.blocks import lay_out
from stillhouse.engines.single import Engine, T
from stillhouse.engines.world import World
from stillhouse.errors import InputError

MOMENTS = ("exp_avg", "exp_avg_sq")  # ZeRO runs AdamW only


class Zero0(Engine):
    """Stage 0 shards nothing: DeepSpeed reduces the gradients, and the update is the plain one."""

    averages = True

    def __init__(self, recipe: Recipe, world: World, student: nn.Module) -> None:
        self.config, self.layout = deepspeed_config(recipe), lay_out(student)
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
        with _refusals(recipe):
            deepspeed.DeepSpeedConfig(self.config)
        super().__init__(recipe, world, student)
        with _refusals(recipe):
            self.wrapped: Any = deepspeed.initialize(model=student, optimizer=self.optimizer, config=self.config)[0]
        self.anchor: Tensor | None = None
        for block in self.layout.blocks:
            block.register_forward_pre_hook(lambda block, _: self._anchor(list(block.parameters())))

    def accumulate(self, work: Callable[..., tuple[Tensor, T]], *arguments: Any, last: bool) -> T:
        def anchored() -> tuple[Tensor, T]:
            self.anchor = torch.zeros((), device=self.world.device)
            self._anchor(self.layout.rest)
            with self.autocast():  # DeepSpeed turns off an autocast that begins outside its forward
                loss, result = work(*arguments)
            anchor, self.anchor = self.anchor, None
            return loss + anchor, result

        self.wrapped.set_gradient_accumulation_boundary(last)
        loss, result = self.wrapped(anchored)
        self.wrapped.backward(self.scaled(loss), scale_wrt_gas=False)
        return result

    def _anchor(self, weights: list[nn.Parameter]) -> None:
        """ZeRO reduces gradients in the order in which they appear, which must be the same on every rank.

        So each weight also enters the loss, times zero, just before its block runs. Its gradient then appears just
        after that block's backward pass, in its turn, whether or not this rank used the weight.
        """
        for weight in weights:
            if self.anchor is not None and weight.requires_grad:
                self.anchor = _TimesZero.apply(self.anchor, weight)

    def scaled(self, loss: Tensor) -> Tensor:
        return loss * self.scaling.loss_scale

    def step(self) -> None:
        logger, level = deepspeed.utils.logger, deepspeed.utils.logger.level
        logger.setLevel(min(level, logging.INFO) if "steps_per_print" in self.config else level)
        with redirect_stdout(sys.stderr):
            self.wrapped.step()
        logger.setLevel(level)

    def restore(self, read: Callable[[str], Tensor], names: list[str], scalars: dict[str, float], step: int) -> None:
        super().restore(read, names, scalars, step)
        self.wrapped.global_steps = step

    def close(self) -> None:
        self.wrapped.destroy()


class Zero(Zero0):
    """Stages 1 and 2. Each rank has a stretch of the fp32 masters, laid end to end, and Adam's state for it."""

    def __init__(self, recipe: Recipe, world: World, student: nn.Module) -> None:
        # DeepSpeed makes its masters from the 16-bit weights, which would round an fp32 model.
        halved = halves_weights(recipe)
        exact = [(w, w.data) for w in student.parameters() if halved and w.requires_grad and w.dtype.itemsize > 2]
        super().__init__(recipe, world, student)
        self.make_moments()
        for weight, value in exact:
            self.set_state(weight, value)

    def cast(self, weights: Any, copy: bool = False) -> None:
        for weight in weights:
            dtype = torch.float32 if weight.requires_grad and not halves_weights(self.recipe) else self.dtype
            weight.data = weight.data.to(self.world.device, dtype, copy=copy)

    def masters(self) -> list[Tensor]:
        return self.wrapped.optimizer.single_partition_of_fp32_groups

    def make_moments(self) -> None:
        """Adam would make them in its first step, too late for a checkpoint to be saved or loaded before it."""
        for master in self.masters():
            moments = {moment: torch.zeros_like(master) for moment in MOMENTS}
            self.optimizer.state[master] = {"step": torch.zeros((), device=master.device), **moments}
        if self.recipe.engine.stage < 3:
            self.wrapped.optimizer._relink_hp_params_optimizer_state()

    def scaled(self, loss: Tensor) -> Tensor:
        """ZeRO multiplies the loss by a scale and divides the gradients by it, so the sum is restored here."""
        if self.dtype == torch.float16:
            self.wrapped.optimizer.override_loss_scale(self.gradient_scale())
        return loss * self.world.size

    def clip_and_step(self) -> float:
        self.step()
        return float(self.wrapped.get_global_grad_norm()) if self.wrapped.was_step_applied() else math.inf

    def state_keys(self, weight: nn.Parameter) -> list[str]:
        return list(MOMENTS)

    def whole(self, weight: nn.Parameter, key: str | None = None) -> Tensor:
        if key:
            return state_by_name.safe_get_full_optimizer_state(weight, key)
        return state_by_name.safe_get_full_fp32_param(weight).detach() if weight.requires_grad else weight.detach()

    def restore(self, read: Callable[[str], Tensor], names: list[str], scalars: dict[str, float], step: int) -> None:
        super().restore(read, names, scalars, step)
        for master in self.masters():
            self.optimizer.state[master]["step"].fill_(step)

    def load(self, weight: nn.Parameter, value: Tensor, state: dict[str, Tensor], step: int) -> None:
        self.set_state(weight, value)
        for key, moment in state.items():
            self.set_state(weight, moment, key)

    def set_state(self, weight: nn.Parameter, value: Tensor, key: str | None = None) -> None:
        """The reverse of `whole`."""
        if key:
            state_by_name.safe_set_full_optimizer_state(weight, value, key)
        else:
            state_by_name.safe_set_full_fp32_param(weight, value)
            weight.data.copy_(value)


@contextmanager
def _refusals(recipe: Recipe) -> Iterator[None]:
    try:
        yield
    except (ValueError, AssertionError, TypeError, NotImplementedError, deepspeed.DeepSpeedConfigError) as error:
        if not recipe.engine.deepspeed_config:
            raise  # not the user's doing
        reason = " ".join(str(error).split("For further information")[0].split())
        raise InputError(f"engine.deepspeed_config: DeepSpeed refuses it: {reason}") from error


class _TimesZero(torch.autograd.Function):
    """`anchor + 0 * weight.sum()`, without reading the weight."""

    @staticmethod
    def forward(ctx: Any, anchor: Tensor, weight: Tensor) -> Tensor:
        ctx.zeros = weight.new_zeros(()).expand(weight.shape)
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor, Tensor]:
        return incoming, ctx.zeros
