"""CTranslate2, for faster-whisper."""

import logging
import shutil
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import jiwer
import numpy as np
import torch
from transformers import GenerationConfig

from stillhouse.errors import InputError, StillhouseError, first_line
from stillhouse.exporting.comparison import Output, identical, megabytes, require_same, trained_output
from stillhouse.exporting.merged import Merged
from stillhouse.exporting.samples import Samples
from stillhouse.tasks import Task
from stillhouse.tasks.speech.features import log_mel
from stillhouse.tasks.speech.task import Speech

log = logging.getLogger(__name__)

RUNTIME = "faster-whisper"
FRAMES, NEW_TOKENS = 3000, 128
FILES = ["tokenizer.json", "preprocessor_config.json"]  # without them faster-whisper silently takes whisper-tiny's
# One greedy pass, without the second attempts and the guesses at silence that hide a difference.
GREEDY = {"beam_size": 1, "temperature": 0.0, "without_timestamps": True, "no_speech_threshold": None}


class CTranslate2(Merged):
    name = "ctranslate2"
    quantizations = ("float16", "bfloat16", "int8")
    modality_name = "speech"
    converts = True

    def __init__(self, task: Task, samples: Samples, quantize: str | None) -> None:
        if missing := [name for name in ("ctranslate2", "faster_whisper") if find_spec(name) is None]:
            raise InputError(f"This format needs {missing[0]}. Install it: pip install 'stillhouse[ctranslate2]'")
        speech = cast(Speech, task)
        self.prompts, self.extractor = speech.prompts, speech.extractor
        if (frames := self.extractor.nb_max_frames) != FRAMES:
            raise InputError(f"faster-whisper takes windows of {FRAMES} frames, not {frames}. Use --format merged.")
        super().__init__(task, samples, quantize)
        self.clips = [speech.encoder.samples(example) for example in self.examples]
        self.starts = [self.prompts(one.details["language"], one.details["goal"]) for one in self.examples]
        self.most = min(NEW_TOKENS, task.student.config.max_target_positions // 2)

    def observe(self, model: Any) -> None:
        settings, end = model.generation_config, self.prompts.end
        self.banned = sorted({*self.prompts.controls, *(settings.suppress_tokens or ())} - {end})
        self.trained = []
        for clip, start in zip(self.clips, self.starts, strict=True):
            heard = model.get_encoder()(log_mel(self.extractor, [clip]))
            ids, cache, tokens, rows = torch.tensor([start]), None, list[int](), []
            while len(tokens) < self.most and end not in tokens:
                output = model(encoder_outputs=heard, decoder_input_ids=ids, cache=cache, use_cache=True)
                logits = output.logits[0, -1]
                logits[self.banned + ([] if tokens else settings.begin_suppress_tokens or [])] = -torch.inf
                rows.append(logits)
                tokens.append(int(logits.argmax()))
                ids, cache = torch.tensor([tokens[-1:]]), output.cache
            text = self.task.tokenizer.backend_tokenizer.decode(tokens).strip()
            self.trained.append(trained_output(text, tokens, torch.stack(rows)))

    def finish(self, stage: Path, folder: Path, metrics: dict[str, Any]) -> dict[str, Any]:
        _drop_absent_heads(stage, self.task.student.config)
        converted = _convert(stage, "float32")
        runtime = _load(converted, "float32")
        metrics = {"runtime": RUNTIME} | require_same(RUNTIME, self.trained, self._outputs(runtime))
        metrics["megabytes"] = megabytes(converted / "model.bin")
        metrics["identical_unpadded"] = identical(self.trained, self._outputs(runtime, padded=False))
        del runtime
        if self.quantize:
            converted = _convert(stage, self.quantize)
            outputs = self._outputs(_load(converted, "int8" if self.quantize == "int8" else "float32"))
            metrics["quantized"] = {
                "megabytes": megabytes(converted / "model.bin"),
                "identical": identical(self.trained, outputs),
                "wer": jiwer.wer([one.text for one in self.trained], [one.text for one in outputs]),
            }
        for file in converted.iterdir():
            shutil.move(file, folder)
        return metrics

    def _outputs(self, runtime: Any, padded: bool = True) -> list[Output]:
        """Training fills a window with silence. Left to itself, faster-whisper fills it with features of zero."""
        outputs, window = [], self.extractor.n_samples
        for example, clip, start, ours in zip(self.examples, self.clips, self.starts, self.trained, strict=True):
            segments, _ = runtime.transcribe(
                np.pad(clip, (0, window - len(clip))) if padded else clip,
                language=example.details["language"],
                task=example.details["goal"],
                suppress_tokens=list(self.banned),
                max_new_tokens=2 * self.most - len(start),  # CTranslate2 stops at half the length that it is given
                **GREEDY,
            )
            if (segment := next(iter(segments), None)) is None:  # of a blank text, nothing is told
                outputs.append(Output("", [self.prompts.end], []) if ours.text else ours)
                continue
            tokens = segment.tokens[: self.most]
            scores = [segment.avg_logprob * (len(segment.tokens) + 1)]
            text = runtime.hf_tokenizer.decode(tokens).strip()
            outputs.append(Output(text, [*tokens, self.prompts.end][: self.most], scores))
        return outputs


def _drop_absent_heads(stage: Path, config: Any) -> None:
    """A model with fewer layers than its parent may name that one's heads for word timestamps, which would crash."""
    settings = GenerationConfig.from_pretrained(stage)
    heads = getattr(settings, "alignment_heads", None) or []
    if any(layer >= config.decoder_layers or head >= config.decoder_attention_heads for layer, head in heads):
        del settings.alignment_heads
        settings.save_pretrained(stage)


def _convert(stage: Path, kind: str) -> Path:
    from ctranslate2.converters import TransformersConverter

    log.info("Converting to CTranslate2 in %s", kind)
    try:
        return Path(TransformersConverter(str(stage), copy_files=FILES).convert(str(stage / kind), quantization=kind))
    except (ValueError, NotImplementedError) as error:
        raise StillhouseError(f"CTranslate2 cannot convert this model: {first_line(error)}") from error


def _load(folder: Path, compute_type: str) -> Any:
    from faster_whisper import WhisperModel

    return WhisperModel(str(folder), device="cpu", compute_type=compute_type, cpu_threads=torch.get_num_threads())
