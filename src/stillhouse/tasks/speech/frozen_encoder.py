"""Whisper's encoder, as a part whose output can be cached. A piece is an example's clip."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from transformers.modeling_outputs import BaseModelOutput

from stillhouse.batch import Batch
from stillhouse.data.example import Example
from stillhouse.models.loading import ModelSource
from stillhouse.tasks.frozen_encoder import FrozenEncoder, Tensors
from stillhouse.tasks.speech.encoding import REVISION, stretches
from stillhouse.tasks.speech.features import STRIDE, log_mel
from stillhouse.tasks.speech.retokenizing import Retokenizer
from stillhouse.tasks.text.packing import padded
from stillhouse.tasks.text.rejoining import Rejoiner

MEL = ("feature_size", "sampling_rate", "hop_length", "n_fft", "n_samples", "padding_value")


class FrozenAudioEncoder(FrozenEncoder):
    name = "audio encoder"
    bulky = True

    def __init__(
        self,
        extractors: dict[str, Any],
        clips: Callable[[Sequence[Example]], list[np.ndarray]],
        pad: int,
        rejoiner: Rejoiner | Retokenizer | None,
    ) -> None:
        """`extractors` has the student's under "model", and the teacher's."""
        super().__init__()
        self.extractors, self.clips, self.pad, self.rejoiner = extractors, clips, pad, rejoiner

    def module(self, model: Any) -> nn.Module:
        return model.get_encoder()

    def settings(self, source: ModelSource) -> Any:
        shape = [REVISION, source.config.encoder_attention_heads, source.config.activation_function]
        return shape + [getattr(self.extractors[source.key], name) for name in MEL]

    def pieces(self, example: Example) -> list[Any]:
        piece = []
        for one in stretches(example):
            channel = [one["channel"]] if "channel" in one else []
            piece += [one["audio"]["digest"], one["offset"], one["samples"], *channel]
        return [piece]

    def decode(self, example: Example, numbers: Sequence[int]) -> list[Tensors]:
        return [{"mel": log_mel(self.extractors["model"], self.clips([example]))[0]}]

    def run(self, model: Any, decoded: Sequence[Tensors]) -> list[Tensors]:
        states = model.get_encoder()(torch.stack([one["mel"] for one in decoded])).last_hidden_state
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind := states.device.type) else None
        return [{"states": one} for one in states.to(dtype)]

    def collate_without_media(self, examples: Sequence[Example]) -> Batch:
        batch = self._collate(examples, self.extractors["model"])
        if self.extractors["teacher"].nb_max_frames != self.extractors["model"].nb_max_frames:
            batch.teacher_state_positions = self._collate(examples, self.extractors["teacher"]).state_positions
        if self.rejoiner:
            self.rejoiner.add_teacher(batch, examples, partial(self._collate, extractor=self.extractors["teacher"]))
        return batch

    def _collate(self, examples: Sequence[Example], extractor: Any) -> Batch:
        batch, length = padded(examples, self.pad), extractor.nb_max_frames // STRIDE
        heard = [math.ceil(one.details["samples"] / (extractor.hop_length * STRIDE)) for one in examples]
        return replace(
            batch,
            # Padding follows the text, so the causal mask hides it already.
            inputs={"decoder_input_ids": batch.inputs["input_ids"], "use_cache": False},
            state_positions=torch.cat([row * length + torch.arange(count) for row, count in enumerate(heard)]),
            lengths=[(rows, count) for (rows, _), count in zip(batch.lengths, heard, strict=True)],
            matched="encoder_last_hidden_state",
        )

    def inputs(self, features: Sequence[Tensors]) -> dict[str, Any]:
        return {"encoder_outputs": BaseModelOutput(torch.stack([one["states"] for one in features]))}
