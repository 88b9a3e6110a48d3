"""Deals an update's examples to the ranks, and cuts each rank's share into forward passes."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from stillhouse.batch import Batch
from stillhouse.config.schema import Recipe
from stillhouse.data.example import Example
from stillhouse.engines import World
from stillhouse.tasks import Task
from stillhouse.training.classes import class_weights

# Tokens per pass. On a CPU, products reach their speed at a few hundred rows; more only costs memory.
CPU_TOKENS, GPU_TOKENS = 512, 4096


@dataclass
class BatchLoader:
    recipe: Recipe
    world: World
    task: Task
    tasks: list[str]
    bare: bool = False  # leave the media out: the cache has their features, or will make them

    def micro_batches(self, examples: Sequence[Example], epoch: int | None) -> list[Batch]:
        """This rank's passes, on the CPU. All ranks get equally many, as sharded ones must move in step."""
        passes = self.split([example.size for example in examples])
        batches = [self._collate([examples[n] for n in numbers], epoch) for numbers in passes[self.world.rank]]
        if missing := max(map(len, passes)) - len(batches):
            batches += [
                self._collate([min(examples, key=lambda example: example.size)], epoch).without_targets()
            ] * missing
        return batches

    def split(self, sizes: Sequence[int]) -> list[list[list[int]]]:
        """For each rank, for each of its passes, the examples' numbers. The longest are placed first."""
        train, encoder = self.recipe.train, self.task.frozen_encoder
        most = train.micro_batch_size or len(sizes)
        light = self.bare and encoder and encoder.bulky  # alone, an example would give the head too few rows
        default = CPU_TOKENS if self.world.device.type == "cpu" and not light else GPU_TOKENS
        slack = default // 4  # padding that costs less than another pass would
        if train.micro_batch_size:  # a pack's mask grows with the square of its length, so packs keep a limit
            default = GPU_TOKENS if self.task.packs else sum(sizes) * len(sizes)
        budget = train.micro_batch_tokens or default
        ranks: list[list[list[int]]] = [[] for _ in range(self.world.size)]
        loads = [0] * self.world.size

        def fits(numbers: list[int]) -> bool:
            real = sum(sizes[n] for n in numbers)
            cost = real if self.task.packs else len(numbers) * sizes[numbers[0]]
            return len(numbers) <= most and cost <= budget and cost - real <= max(slack, real / 4)

        for number in sorted(range(len(sizes)), key=lambda n: -sizes[n]):
            rank = loads.index(min(loads))
            loads[rank] += sizes[number]
            if room := next((numbers for numbers in ranks[rank] if fits([*numbers, number])), None):
                room.append(number)
            else:
                ranks[rank].append([number])
        return ranks

    def _collate(self, examples: list[Example], epoch: int | None) -> Batch:
        encoder, named = self.task.frozen_encoder, self.recipe.data.tasks
        batch = encoder.collate_without_media(examples) if encoder and self.bare else self.task.collate(examples, epoch)
        batch.examples, batch.bare = examples, self.bare
        batch.ce_mask = torch.tensor([float("sampled" not in one.details) for one in examples])[batch.example_ids]
        weights = torch.tensor([named[one.task].weight if one.task in named else 1.0 for one in examples])
        batch.weights = batch.weights * weights[batch.example_ids]
        batch.class_weights = class_weights(self.recipe, self.task.tokenizer, examples, batch)
        batch.tasks = torch.tensor([self.tasks.index(one.task) for one in examples])[batch.example_ids]
        return batch
