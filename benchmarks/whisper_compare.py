"""Error rates, size or speed of Whisper models on the same clips, as a Markdown table.

    python benchmarks/whisper_compare.py openai/whisper-small runs/whisper-distil --data a.jsonl b.csv
    python benchmarks/whisper_compare.py openai/whisper-small runs/whisper-distil --data a.jsonl --speed 6

The rates are those of `stillhouse eval`. Each clip is decoded once, and scored under both normalisers.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import torch

from stillhouse.commands.surroundings import command
from stillhouse.config.loading import load_recipe
from stillhouse.data.example import Example
from stillhouse.engines.single import DTYPES
from stillhouse.tasks.speech.scoring import Scorer
from stillhouse.training.build import resolve_run


def measure(name: str, options: argparse.Namespace) -> list[str]:
    keys = {"model.name": name, "data.language": options.language, "engine.precision": options.precision}
    speech, dtype = resolve_run(load_recipe(keys)).task, DTYPES[options.precision]
    model = speech.load_frozen(speech.student, dtype)
    cells = [name, f"{sum(weight.numel() for weight in model.parameters()) / 1e6:.1f}M"]

    def transcribe(examples: list[Example]) -> list[str]:
        with torch.no_grad(), torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            starts = range(0, len(examples), options.batch)
            return [text for at in starts for text in speech.generate(model, examples[at : at + options.batch])]

    for spec in options.data:
        rows = speech.encode(speech.open(spec, "--data", "validation").records(), "")
        examples = [row for row in rows if isinstance(row, Example)]
        if options.speed:
            examples = examples[: options.speed]
            transcribe(examples[:1])
            began = time.perf_counter()
            transcribe(examples)
            audio = sum(example.details["samples"] for example in examples) / speech.extractor.sampling_rate
            cells.append(f"{audio / (time.perf_counter() - began):.1f} x real time")
            continue
        texts = transcribe(examples)
        plain, english = (Scorer(kind, speech.spellings) for kind in ("multilingual", "english"))
        metrics, (low, high) = plain(examples, texts), interval(plain, examples, texts)
        cells.append(
            f"WER {metrics['wer']:.1%} ({low:.1%} to {high:.1%}), CER {metrics['cer']:.1%}, "
            f"English WER {english(examples, texts)['wer']:.1%}"
        )
        if options.transcripts:
            with options.transcripts.open("a", encoding="utf-8") as file:
                for example, text in zip(examples, texts, strict=True):
                    row = {"model": name, "data": spec, "reference": example.details["text"], "hypothesis": text}
                    file.write(json.dumps(row) + "\n")
    return cells


def interval(scorer: Scorer, examples: list[Example], texts: list[str]) -> np.ndarray:
    """The 95% bootstrap interval of WER, over clips."""
    words = np.array([max(1, len(scorer.normalize(one.details["text"], False).split())) for one in examples])
    errors = words * [scorer([one], [text])["wer"] for one, text in zip(examples, texts, strict=True)]
    draws = np.random.default_rng(0).integers(len(words), size=(10_000, len(words)))
    return np.quantile(errors[draws].sum(1) / words[draws].sum(1), [0.025, 0.975])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--data", nargs="+", required=True)
    parser.add_argument("--language", default="en")
    parser.add_argument("--precision", choices=DTYPES, default="bf16")
    parser.add_argument("--speed", type=int, metavar="CLIPS", help="time this many clips on the CPU")
    parser.add_argument("--batch", type=int, default=1, help="the clips that are decoded together")
    parser.add_argument("--transcripts", type=Path, help="a JSONL file to append every transcript to")
    options = parser.parse_args()
    print(f"| Model | Parameters | {' | '.join(options.data)} |\n{'|---' * (2 + len(options.data))}|")
    with command():
        for name in options.models:
            print(f"| {' | '.join(measure(name, options))} |", flush=True)


if __name__ == "__main__":
    main()
