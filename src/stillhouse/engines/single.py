"""The engine for one device. The distributed engines are its subclasses.

Every method may hold a collective in those: all ranks must make the same calls in the same order.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from stillhouse.config.schema import Recipe
from stillhouse.engines.optimizers import OPTIMIZERS
from stillhouse.engines.world import World

T = TypeVar("T")
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
INITIAL_LOSS_SCALE = 2.0**12  # torch's 2**16 spends the first few updates on overflows
GROWTH_INTERVAL = 2000


@dataclass
class Scaling:
    """fp16's loss scale, by torch's rule. It follows the norm that all ranks share, so it is one for all engines."""

    loss_scale: float = 1.0
    loss_scale_age: float = 0  # updates since it changed

    def follow(self, finite: bool) -> None:
        self.loss_scale_age += 1
        if not finite or self.loss_scale_age >= GROWTH_INTERVAL:
            self.loss_scale, self.loss_scale_age = self.loss_scale * (2 if finite else 0.5), 0


class Engine:
    """The student and the teacher are root modules whose forward runs the function that it is given."""

    averages = False  # the reduction divides gradients by the number of ranks
    in_step = False  # a model's forward pass holds collectives

    def __init__(self, recipe: Recipe, world: World, student: nn.Module) -> None:
        self.recipe, self.world, self.dtype = recipe, world, DTYPES[recipe.engine.precision]
        self.scaling = Scaling(INITIAL_LOSS_SCALE if self.dtype == torch.float16 else 1.0)
        self.student = self.place(student)
        self.trained = {name: weight for name, weight in student.named_parameters() if weight.requires_grad}
        self.optimizer = self.make_optimizer()

    @classmethod
    def load_dtype(cls, recipe: Recipe, trains: bool) -> torch.dtype | str:
        """The dtype in which a model is loaded for this engine; `trains` if its own weights do."""
        return torch.float32 if trains else DTYPES[recipe.engine.precision]

    def place(self, module: nn.Module) -> nn.Module:
        self.cast(module.parameters())
        return module.to(self.world.device)

    def add_teacher(self, module: nn.Module) -> None:
        """At any time: a cached teacher is loaded only when the cache lacks something."""
        self.place(module)

    def any_rank(self, needs: bool) -> bool:
        """Whether to make a forward pass that this rank `needs` or not. Sharded ranks make it together."""
        return bool(self.world.sum(torch.tensor(int(needs)))) if self.in_step else needs

    def cast(self, weights: Iterable[nn.Parameter], copy: bool = False) -> None:
        """Weights that train are fp32 masters. Frozen ones are held in the precision of the matmuls."""
        for weight in weights:
            dtype = torch.float32 if weight.requires_grad else self.dtype
            weight.data = weight.data.to(self.world.device, dtype, copy=copy)

    def make_optimizer(self) -> torch.optim.Optimizer:
        optim, weights = self.recipe.optim, self.trained.values()
        groups = [
            {"params": [weight for weight in weights if self.is_matrix(weight)], "weight_decay": optim.weight_decay},
            {"params": [weight for weight in weights if not self.is_matrix(weight)], "weight_decay": 0.0},
        ]
        return OPTIMIZERS[optim.name](groups, optim)

    def is_matrix(self, weight: nn.Parameter) -> bool:
        return weight.ndim > 1

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.world.device.type, self.dtype, enabled=self.dtype != torch.float32)

    def infer(
        self, work: Callable[..., T], *arguments: Any, teacher: nn.Module | None = None, alone: bool = False
    ) -> T:
        """Runs `work` inside the student's forward or an added `teacher`'s, without gradients.

        With `alone`, ranks may call the model different numbers of times, as they do when they generate.
        """
        root = self.student if teacher is None else teacher
        with torch.no_grad(), self.autocast():
            return root(work, *arguments)

    def accumulate(self, work: Callable[..., tuple[Tensor, T]], *arguments: Any, last: bool) -> T:
        """Runs `work` inside the student's forward, and adds the gradient of its loss. Gradients are summed."""
        with self.autocast():
            loss, result = self.student(work, *arguments)
        (loss * self.scaling.loss_scale).backward()
        return result

    def update(self, lr: float) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, the weights are left as they were."""
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        norm = self.clip_and_step()
        if self.dtype == torch.float16:
            self.scaling.follow(math.isfinite(norm))
        return norm

    def gradient_scale(self) -> float:
        """How much too large the reduced gradients are. Averaging is undone here, where it cannot overflow fp16."""
        return self.scaling.loss_scale / (self.world.size if self.averages else 1)

    def clip_and_step(self) -> float:
        gradients, scale, clip = self.gradients(), self.gradient_scale(), self.recipe.optim.clip
        norm = self.gradient_norm(gradients) / scale
        if math.isfinite(norm):
            if (factor := (clip / (norm + 1e-6) if 0 < clip < norm else 1.0) / scale) != 1:
                torch._foreach_mul_(gradients, factor)
            self.step()
        self.clear_gradients()
        return norm

    def gradients(self) -> list[Tensor]:
        """This rank's part of each. An unused weight gets zeros: all must have the same count of steps."""
        for weight in self.trained.values():
            if weight.grad is None:
                weight.grad = torch.zeros_like(weight)
        return [weight.grad for weight in self.trained.values() if weight.grad is not None]

    def gradient_norm(self, gradients: list[Tensor]) -> float:
        if not gradients[0].is_cpu:
            return nn.utils.get_total_norm(gradients).item()
        # One fp32 norm over a whole embedding is off by 1e-3 on a CPU, so rows are reduced first.
        rows = [torch.linalg.vector_norm(gradient, dim=-1).flatten() for gradient in gradients]
        return torch.cat(rows).double().norm().item()

    def step(self) -> None:
        self.optimizer.step()

    def clear_gradients(self) -> None:
        self.optimizer.zero_grad()

    def state_keys(self, weight: nn.Parameter) -> list[str]:
        """What the optimizer holds for a weight, such as Adam's `exp_avg`. Its `step` is always the run's own."""
        state = self.optimizer.state.get(weight, {})
        return [key for key, value in state.items() if key != "step" and value is not None]

    def whole(self, weight: nn.Parameter, key: str | None = None) -> Tensor:
        """A weight, or one of its `state_keys`, with all ranks' parts."""
        return weight.detach() if key is None else torch.as_tensor(self.optimizer.state[weight][key])

    def weights(self, root: nn.Module) -> dict[str, Tensor]:
        """The state of a part of the student, whole, on rank 0. Under LoRA only the adapter's weights are needed."""
        state, wholes = {}, {}
        for name, tensor in root.state_dict(keep_vars=True).items():
            if hasattr(root, "peft_config") and "default" not in name.split(".") and not tensor.requires_grad:
                continue
            if id(tensor) not in wholes:  # tied weights stay one tensor, which is how transformers knows them
                whole = self.whole(tensor) if isinstance(tensor, nn.Parameter) else tensor
                wholes[id(tensor)] = whole.cpu() if self.world.rank == 0 else whole.new_empty(0)
            state[name] = wholes[id(tensor)]
        return state

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """A checkpoint's tensors, whole: `weight/NAME` of each trained weight, and `KEY/NAME` for its `state_keys`."""
        for name, weight in self.trained.items():
            yield f"weight/{name}", self.whole(weight)
            for key in self.state_keys(weight):
                yield f"{key}/{name}", self.whole(weight, key)

    def scalars(self) -> dict[str, float]:
        """The rest of the engine's state."""
        return asdict(self.scaling) if self.dtype == torch.float16 else {}

    def restore(self, read: Callable[[str], Tensor], names: list[str], scalars: dict[str, float], step: int) -> None:
        """The reverse of `tensors`, which had these `names`, and of `scalars`, whichever engine they came from."""
        keys = defaultdict(list)
        for key, name in (stored.split("/", 1) for stored in names):
            if key != "weight":
                keys[name].append(key)
        for name, weight in self.trained.items():
            self.load(weight, read(f"weight/{name}"), {key: read(f"{key}/{name}") for key in keys[name]}, step)
        if self.dtype == torch.float16 and scalars:
            self.scaling = Scaling(**scalars)

    def load(self, weight: nn.Parameter, value: Tensor, state: dict[str, Tensor], step: int) -> None:
        """Sets a weight and its optimizer state from whole tensors. At step 0 the optimizer makes its own."""
        weight.data.copy_(value)
        if step:
            state = {key: tensor.to(weight.device, copy=True) for key, tensor in state.items()}
            self.optimizer.state[weight] = {"step": torch.tensor(float(step), device=weight.device), **state}

    def close(self) -> None:
        """Undoes what the engine changed outside its models."""
