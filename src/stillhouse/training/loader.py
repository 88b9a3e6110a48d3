"""Deals an update's examples to the ranks, and cuts each rank's share into micro-batches."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.engines import World
from stillhouse.tasks import Task
from stillhouse.training.classes import class_weights

# Tokens per micro-batch. On a CPU, matmuls reach their speed at a few hundred rows; more only costs memory.
CPU_TOKENS, GPU_TOKENS = 512, 4096


@dataclass
class BatchLoader:
    recipe: Recipe
    world: World
    task: Task
    tasks: list[str]
    without_media: bool = False  # leave the media out: the cache has their features, or will make them
    device_tokens: int = GPU_TOKENS  # an accelerator's default, once its memory is measured
    ceiling: int | None = None  # tokens; set when memory has run out

    def micro_batches(self, examples: Sequence[Example], epoch: int | None) -> list[Batch]:
        """This rank's, on the CPU. All ranks get equally many, as sharded ones must move in step."""
        ranks = self.split([example.size for example in examples])
        weights = self._weights(examples)
        batches = [
            self._collate([examples[n] for n in numbers], weights[numbers], epoch) for numbers in ranks[self.world.rank]
        ]
        if missing := max(map(len, ranks)) - len(batches):
            shortest = min(examples, key=lambda example: example.size)
            batches += [self._collate([shortest], weights[:1], epoch).without_targets()] * missing
        return batches

    def split(self, sizes: Sequence[int]) -> list[list[list[int]]]:
        """For each rank, for each of its micro-batches, the examples' numbers. The longest are placed first."""
        train, encoder = self.recipe.train, self.task.frozen_encoder
        most = (train.micro_batch_size or len(sizes)) if self.task.pads else 1
        light = self.without_media and encoder and encoder.bulky  # alone, an example would give the head too few rows
        default = CPU_TOKENS if self.world.device.type == "cpu" and not light else self.device_tokens
        slack = min(default, GPU_TOKENS) // 4  # padding that costs less than another micro-batch would
        if train.micro_batch_size:  # some older families score a whole pack under one mask, so packs keep a limit
            default = GPU_TOKENS if self.task.packs else sum(sizes) * len(sizes)
        budget = min(train.micro_batch_tokens or default, self.ceiling or math.inf)
        ranks: list[list[list[int]]] = [[] for _ in range(self.world.size)]
        loads = [0] * self.world.size

        def fits(numbers: list[int]) -> bool:
            real, cost = sum(sizes[n] for n in numbers), self.cost([sizes[n] for n in numbers])
            return len(numbers) <= most and cost <= budget and cost - real <= max(slack, real / 4)

        for number in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[number]
            if room := next((numbers for numbers in ranks[rank] if fits([*numbers, number])), None):
                room.append(number)
            else:
                ranks[rank].append([number])
        return ranks

    def cost(self, sizes: Sequence[int]) -> int:
        """A micro-batch's tokens, with its padding."""
        return sum(sizes) if self.task.packs else len(sizes) * max(sizes)

    def halve(self, sizes: Sequence[int]) -> bool:
        """From now on, half the largest of these examples' micro-batches is the most. False if each has just one."""
        shared = [numbers for rank in self.split(sizes) for numbers in rank if len(numbers) > 1]
        if shared:
            self.ceiling = max(self.cost([sizes[n] for n in numbers]) for numbers in shared) // 2
        return bool(shared)

    def alone(self, example: Example) -> Batch:
        return self._collate([example], torch.ones(1), None)

    def _weights(self, examples: Sequence[Example]) -> Tensor:
        """[examples] the weight of each one's targets. They are the whole update's, so its split changes nothing."""
        tasks = [self.recipe.data.tasks.get(example.task) for example in examples]
        weights = torch.tensor([task.weight if task else 1.0 for task in tasks])
        per_example = [task is not None and task.weight_per == "example" for task in tasks]
        if not any(per_example):
            return weights
        targets = torch.tensor([float(example.supervised.sum()) for example in examples]).clamp(min=1)
        return torch.where(torch.tensor(per_example), weights * targets.mean() / targets, weights)

    def _collate(self, examples: list[Example], weights: Tensor, epoch: int | None) -> Batch:
        encoder = self.task.frozen_encoder
        batch = (
            encoder.collate_without_media(examples)
            if encoder and self.without_media
            else self.task.collate(examples, epoch)
        )
        batch.examples, batch.epoch, batch.without_media = examples, epoch, self.without_media
        from_data = torch.tensor([float("sampled" not in one.details) for one in examples])
        batch.ce_mask = batch.ce_mask * from_data[batch.example_ids]
        batch.weights = batch.weights * weights[batch.example_ids]
        if self.task.head == "language":  # other heads' classes are their targets, which their tasks weigh
            batch.class_weights = class_weights(self.recipe, self.task.tokenizer, examples, batch)
        batch.tasks = torch.tensor([self.tasks.index(one.task) for one in examples])[batch.example_ids]
        return batch
