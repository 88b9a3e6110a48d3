"""The engine for one device. The distributed engines are its subclasses.

Every method may hold a collective in those: all ranks must make the same calls in the same order.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stillhouse.engines.world import World
from stillhouse.recipe.schema import Recipe

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
MOMENTS = ("exp_avg", "exp_avg_sq")
INITIAL_LOSS_SCALE = 2.0**12  # torch's 2**16 spends the first few updates on overflows


class Engine:
    """`student` and `teacher` are root modules whose forward runs the function that it is given."""

    def __init__(self, recipe: Recipe, world: World, student: nn.Module, teacher: nn.Module | None) -> None:
        self.recipe, self.world, self.dtype = recipe, world, DTYPES[recipe.engine.precision]
        self.student = self.place(student)
        self.teacher = self.place(teacher) if teacher else None
        self.trained = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        self.optimizer = self.make_optimizer()
        self.scaler = torch.amp.GradScaler(world.device.type, INITIAL_LOSS_SCALE, enabled=self.dtype == torch.float16)

    @classmethod
    def load_dtype(cls, recipe: Recipe, trains: bool) -> torch.dtype | str:
        """The dtype in which a model is loaded for this engine; `trains` if its own weights do."""
        return torch.float32 if trains else DTYPES[recipe.engine.precision]

    def place(self, module: nn.Module) -> nn.Module:
        """Weights that train are fp32 masters. Frozen ones are held in the precision of the products."""
        for weight in module.parameters():
            weight.data = weight.data.to(self.world.device, torch.float32 if weight.requires_grad else self.dtype)
        return module.to(self.world.device)

    def make_optimizer(self) -> torch.optim.Optimizer:
        optim, weights = self.recipe.optim, self.trained.values()
        groups = [
            {"params": [weight for weight in weights if weight.ndim > 1], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if weight.ndim <= 1], "weight_decay": 0.0},
        ]
        return torch.optim.AdamW(groups, lr=0.0, betas=optim.betas, fused=True)

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def infer(self, work: Callable[..., T], *arguments: Any, teacher: bool = False, alone: bool = False) -> T:
        """Runs `work` inside a root's forward, without gradients.

        With `alone`, ranks may call the model different numbers of times, as they do when they generate.
        """
        root = self.teacher if teacher else self.student
        assert root is not None
        with torch.no_grad(), self.autocast():
            return root(work, *arguments)

    def accumulate(self, work: Callable[..., tuple[Tensor, T]], *arguments: Any, last: bool) -> T:
        """Runs `work` inside the student's forward, and adds the gradient of its loss. Gradients are summed."""
        with self.autocast():
            loss, result = self.student(work, *arguments)
        self.scaler.scale(loss).backward()
        return result

    def update(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, the weights are left as they were."""
        weights = list(self.trained.values())
        for weight in weights:
            if weight.grad is None:  # unused in this update; Adam's step count must stay the same for all
                weight.grad = torch.zeros_like(weight)
        self.scaler.unscale_(self.optimizer)
        norm = self.gradient_norm(weights)
        if math.isfinite(size := norm.item()):
            if 0 < self.recipe.optim.clip < size:
                nn.utils.clip_grads_with_norm_(weights, self.recipe.optim.clip, norm)
            for group in self.optimizer.param_groups:
                group["lr"] = lr
            self.optimizer.step()
        self.scaler.update()
        self.optimizer.zero_grad()
        return size

    def gradient_norm(self, weights: list[nn.Parameter]) -> Tensor:
        # One fp32 norm over a whole embedding is off by 1e-3 on a CPU, so rows are reduced first.
        grads = [weight.grad for weight in weights if weight.grad is not None]
        if self.world.device.type != "cpu":
            return nn.utils.get_total_norm(grads)
        return torch.cat([torch.linalg.vector_norm(grad, dim=-1).flatten() for grad in grads]).double().norm().float()

    def weights(self, root: nn.Module) -> dict[str, Tensor]:
        """The state of a part of the student, whole, on rank 0. Under LoRA only the trained weights are needed."""
        return root.state_dict()

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint's tensors, whole: `weight/NAME`, `exp_avg/NAME` and `exp_avg_sq/NAME` of each trained weight."""
        for name, weight in self.trained.items():
            yield f"weight/{name}", weight.detach()
            for moment in MOMENTS:
                state = self.optimizer.state.get(weight)
                yield f"{moment}/{name}", state[moment] if state else torch.zeros_like(weight)

    def scalars(self) -> dict[str, float]:
        """The rest of the engine's state: fp16's loss scale, and the updates since it changed."""
        state = self.scaler.state_dict()
        return {"loss_scale": state["scale"], "loss_scale_age": state["_growth_tracker"]} if state else {}

    def restore(self, read: Callable[[str], Tensor], scalars: dict[str, float], step: int) -> None:
        """The reverse of `tensors` and `scalars`, whichever engine they came from."""
        for name, weight in self.trained.items():
            weight.data.copy_(read(f"weight/{name}"))
            moments = {moment: read(f"{moment}/{name}").to(weight.device, copy=True) for moment in MOMENTS}
            self.optimizer.state[weight] = {"step": torch.tensor(float(step), device=weight.device), **moments}
        if self.scaler.is_enabled() and scalars:
            saved = {"scale": scalars["loss_scale"], "_growth_tracker": scalars["loss_scale_age"]}
            self.scaler.load_state_dict(self.scaler.state_dict() | saved)
