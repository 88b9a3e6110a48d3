"""How Whisper models transcribe long recordings, and how well they time them, as Markdown tables.

    python benchmarks/long_form.py data openai/whisper-tiny runs/with-timestamps runs/without-timestamps

The recordings are those of data/long_speech, and the validation clips of data/librispeech joined end to end, each
clip being a reference cue. They are decoded greedily, in these ways:

    generate     transformers' own long-form `generate`, which moves on by the model's timestamps
    previous     the same, with `condition_on_prev_tokens`
    subtitles    `stillhouse predict --subtitles srt`
    text         `stillhouse predict`, which needs no timestamps

A reference cue's error is the distance from its start to the time that the model's cues give its first word. Within a
cue, the words are taken to be evenly spread. So every reference cue counts, wherever the model ends its own.
"""

import argparse
import json
import wave
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jiwer
import numpy as np
import pysubs2
import torch
from transformers import AutoProcessor

import stillhouse
from stillhouse.tasks.speech.audio import read_audio
from stillhouse.tasks.speech.scoring import multilingual

RATE = 16_000
WAYS = ("generate", "previous", "subtitles", "text")

Cues = list[tuple[float, float, str]]


@dataclass
class Recording:
    name: str
    group: str
    path: Path
    cues: Cues


def recordings(data: Path, scratch: Path) -> list[Recording]:
    found = [
        Recording(path.stem, "long_speech", path.with_suffix(".mp3"), cues_in(path.read_text(encoding="utf-8")))
        for path in sorted((data / "long_speech").glob("*.srt"))
    ]
    rows = list(map(json.loads, (data / "librispeech/validation.jsonl").read_text().splitlines()))
    clips = [read_audio(data / "librispeech" / row["audio"], RATE) for row in rows]
    edges = np.cumsum([0, *map(len, clips)]) / RATE
    with wave.open(str(scratch / "joined.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((np.concatenate(clips) * 32767).astype("<i2").tobytes())
    cues = [(edges[n], edges[n + 1], row["text"]) for n, row in enumerate(rows)]
    return [*found, Recording("joined", "librispeech", scratch / "joined.wav", cues)]


def cues_in(subtitles: str) -> Cues:
    return [(cue.start / 1000, cue.end / 1000, cue.plaintext) for cue in pysubs2.SSAFile.from_string(subtitles, "srt")]


def decode(loaded: Any, name: str, path: Path, way: str) -> Cues:
    samples = read_audio(path, RATE)
    if way == "text":
        return [(0.0, len(samples) / RATE, loaded(path))]
    if way == "subtitles":
        return cues_in(loaded(path, subtitles="srt"))
    processor = AutoProcessor.from_pretrained(loaded.model.name_or_path or name)
    whole = {"truncation": False, "padding": "longest", "return_attention_mask": True, "return_tensors": "pt"}
    inputs = processor.feature_extractor(samples, sampling_rate=RATE, **whole).to(loaded.model.dtype)
    options = {"return_timestamps": True, "return_segments": True, "condition_on_prev_tokens": way == "previous"}
    with torch.no_grad():
        [segments] = loaded.model.generate(**inputs, language="en", task="transcribe", **options)["segments"]
    texts = processor.batch_decode([one["tokens"] for one in segments], skip_special_tokens=True)
    return [(float(one["start"]), float(one["end"]), text) for one, text in zip(segments, texts, strict=True)]


def by_reference_cue(reference: Cues, heard: Cues) -> np.ndarray:
    """[cues, 3]: each one's word errors, its words, and the error of its start in seconds."""
    truth, said = ([multilingual(text).split() for *_, text in cues] for cues in (reference, heard))
    times = [time for (start, end, _), words in zip(heard, said, strict=True) for time in _spread(start, end, words)]
    times.append(heard[-1][1] if heard else 0.0)
    count = sum(map(len, truth))
    errors, partners = np.zeros(count), np.zeros(count, int)
    for chunk in jiwer.process_words(*(" ".join(map(" ".join, cues)) for cues in (truth, said))).alignments[0]:
        own = slice(chunk.ref_start_idx, chunk.ref_end_idx)
        if chunk.type == "insert":
            errors[min(own.start, count - 1)] += chunk.hyp_end_idx - chunk.hyp_start_idx
        else:
            errors[own] += chunk.type != "equal"
            partners[own] = chunk.hyp_start_idx + np.arange(own.stop - own.start) * (chunk.type != "delete")
    firsts = np.cumsum([0, *map(len, truth[:-1])])
    offsets = [abs(times[partners[first]] - cue[0]) for first, cue in zip(firsts, reference, strict=True)]
    return np.stack([np.add.reduceat(errors, firsts), list(map(len, truth)), offsets], 1)


def _spread(start: float, end: float, words: list[str]) -> list[float]:
    letters = np.cumsum([0, *(len(word) + 1 for word in words)])
    return (start + (end - start) * letters[:-1] / max(1, letters[-1])).tolist()


def cells(table: np.ndarray, first: np.ndarray) -> list[str]:
    """With 95% bootstrap intervals over the reference cues. The change of WER is paired with the first model's."""
    draws = np.random.default_rng(0).integers(len(table), size=(10_000, len(table)))

    def shown(statistic: Any, style: str) -> str:
        low, high = np.quantile(statistic(draws), [0.025, 0.975])
        return f"{statistic(np.arange(len(table))):{style}} ({low:{style}} to {high:{style}})"

    def rate(errors: np.ndarray) -> Any:
        return lambda rows: 100 * errors[rows].sum(-1) / table[rows, 1].sum(-1)

    return [
        shown(rate(table[:, 0]), ".1f"),
        shown(rate(table[:, 0] - first[:, 0]), "+.1f"),
        shown(lambda rows: np.median(table[rows, 2], -1), ".2f"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--precision", default="bf16")
    parser.add_argument("--cues", type=Path, help="a JSON file that keeps what was decoded, to read or to go on from")
    options = parser.parse_args()
    kept = json.loads(options.cues.read_bytes()) if options.cues and options.cues.exists() else {}
    with TemporaryDirectory() as scratch:
        found = recordings(options.data, Path(scratch))
        for name in options.models:
            loaded = stillhouse.load(name, {"data.language": "en", "engine.precision": options.precision})
            for way, one in ((way, one) for way in options.ways for one in found):
                if (key := f"{name} {way} {one.name}") not in kept:
                    kept[key] = decode(loaded, name, one.path, way)
                    if options.cues:
                        options.cues.write_text(json.dumps(kept), encoding="utf-8")

    def table(group: str, heard: Any) -> np.ndarray:
        return np.concatenate([by_reference_cue(one.cues, heard(one)) for one in found if one.group == group])

    for group in dict.fromkeys(one.group for one in found):
        even = table(group, lambda one: [(0.0, one.cues[-1][1], " ".join(text for *_, text in one.cues))])
        print(f"\n{group}: {len(even)} cues, {even[:, 1].sum():.0f} words")
        print(f"The true words, spread evenly over the recording, are off by {cells(even, even)[2]} s\n")
        print("| Way | Model | WER, % | Change | Median cue error, s |\n|---|---|---|---|---|")
        for way in options.ways:
            tables = [
                table(group, lambda one, key=f"{name} {way}": kept[f"{key} {one.name}"]) for name in options.models
            ]
            for name, own in zip(options.models, tables, strict=True):
                rate, change, offset = cells(own, tables[0])
                print(f"| {way} | {name} | {rate} | {change} | {offset * (way != 'text')} |")


if __name__ == "__main__":
    main()
