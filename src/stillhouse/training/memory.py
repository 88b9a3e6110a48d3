"""Fits micro-batches to the device: their size is derived from measured memory, and halved if that still runs out."""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TypeVar
from weakref import WeakSet

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.errors import lacks_memory
from stillhouse.losses import chunked
from stillhouse.models.devices import free_bytes, release_cache
from stillhouse.training.loader import GPU_TOKENS
from stillhouse.training.trainer import Trainer

log = logging.getLogger(__name__)

T = TypeVar("T")
MOST_TOKENS = 2**16  # beyond this, no matmul gets faster
USABLE = 0.8  # of the free memory; the rest is for fragmentation and the kernels' workspaces
STATE_BYTES = 14  # for each trained weight: its gradient, AdamW's two moments, and its copy in 16 bits
# The backward pass's peak, over what the forward pass has saved. With checkpointing, it also runs a block again.
BACKWARD, BACKWARD_WITH_CHECKPOINTS = 1.25, 3.0
LOSS_TENSORS = 10
INFERENCE_BYTES = 8e9  # free, for each GPU_TOKENS that are only scored


def size_micro_batches(trainer: Trainer) -> None:
    """On an accelerator, unless the recipe sets a size. It is a power of two, so that a resumed run finds it again."""
    train, world = trainer.recipe.train, trainer.world
    if world.device.type == "cpu" or train.micro_batch_tokens or train.micro_batch_size:
        return
    free = free_bytes(world.device)
    if trainer.task.training:
        need = training_bytes(trainer)
        fitting = [2**power for power in range(MOST_TOKENS.bit_length()) if need(2**power) <= USABLE * free]
        tokens = max(fitting, default=1)
    else:
        tokens = GPU_TOKENS * 2 ** max(0, int(free / INFERENCE_BYTES).bit_length() - 1)
    trainer.loader.device_tokens = min(*world.gather(tokens), trainer.task.most_tokens or MOST_TOKENS, MOST_TOKENS)
    if trainer.task.training:
        log.info(f"Micro-batches hold up to {trainer.loader.device_tokens:,} tokens, as {free / 1e9:.3g} GB are free")


def training_bytes(trainer: Trainer) -> Callable[[int], float]:
    """What an update needs besides the weights, by the tokens in a micro-batch. The longest example shows it."""
    examples, engine, recipe = trainer.splits.train, trainer.engine, trainer.recipe
    longest = examples[int(examples.column("size").argmax())]
    batch = trainer.loader.alone(longest)
    batch = trainer.features.attach(batch) if trainer.features else batch.to(trainer.world.device)
    trainer.objective.train()
    forward, classes = engine.infer(_saved_for_backward, trainer, batch)
    saved = forward * (BACKWARD_WITH_CHECKPOINTS if recipe.train.gradient_checkpointing else BACKWARD)
    trained = sum(getattr(weight, "ds_numel", weight.numel()) for weight in engine.trained.values())
    state = STATE_BYTES * trained / (1 if recipe.engine.kind == "ddp" else trainer.world.size)

    def need(tokens: int) -> float:
        logits = tokens / longest.size * len(batch.targets) * classes
        loss = 4 * (2 * min(logits, chunked.GPU_CHUNK) + LOSS_TENSORS * min(logits, chunked.GPU_RUN))
        return state + loss + saved * tokens / longest.size

    return need


def _saved_for_backward(trainer: Trainer, batch: Batch) -> tuple[int, int]:
    """The bytes of a forward pass's activations, which are counted and let go, and the width of the head.

    The second of two passes counts. By then the weights, and autocast's copies of them, have been seen.
    """
    seen: WeakSet[torch.UntypedStorage] = WeakSet()
    sizes: list[int] = []

    def count(tensor: Tensor) -> None:
        if (storage := tensor.untyped_storage()) not in seen:
            seen.add(storage)
            sizes.append(storage.nbytes())

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(count, torch.empty):
        for _ in range(2):
            sizes.clear()
            head = trainer.objective.run_student(batch, None).head
    return sum(sizes), len(head.weight) if head else 0


def within_memory(trainer: Trainer, examples: Sequence[Example], work: Callable[[bool], T]) -> T:
    """Runs `work(is_retry)`, which splits the examples, again with half the micro-batch until that fits.

    Only on one rank: with more, the others would be waiting in a collective.
    """
    is_retry = False
    while True:
        try:
            return work(is_retry)
        except (RuntimeError, MemoryError) as error:
            is_alone = trainer.world.size == 1 and trainer.recipe.engine.kind == "ddp"
            if not (lacks_memory(error) and is_alone and trainer.loader.halve([one.size for one in examples])):
                raise
        # Only here has the error let go of the failed attempt's tensors.
        log.warning(f"Out of memory, so micro-batches now hold at most {trainer.loader.ceiling:,} tokens.")
        trainer.prefetcher.forget()
        trainer.engine.clear_gradients()
        gc.collect()
        release_cache(trainer.world.device)
        is_retry = True
