"""Tiny random Whispers with a window of one second, and tones for them to hear."""

import io
import json
from pathlib import Path

import av
import numpy as np
import torch
from tokenizers import pre_tokenizers
from transformers import (
    GenerationConfig,
    WhisperConfig,
    WhisperFeatureExtractor,
    WhisperForConditionalGeneration,
    WhisperTokenizer,
)

from stillhouse.config.loading import load_recipe
from stillhouse.data.records import Record
from stillhouse.training.build import resolve_run
from tests import tiny

WORDS = ["a", "bb", "cd e", "f", "gh", "i jk", "lmn"]
CODECS = {".wav": "pcm_s16le", ".flac": "flac", ".mp3": "libmp3lame", ".opus": "libopus", ".m4a": "aac"}


def save(
    folder,
    seed=0,
    multilingual=True,
    languages=("en", "de", "fr"),
    seconds=1,
    bins=8,
    merges=(),
    timed=False,
    **changes,
):
    """One token per byte, and then Whisper's control tokens. More languages move the later ones, as in large-v3."""
    controls = ["startoftranscript", *languages, "translate", "transcribe", "startofprev", "notimestamps"]
    controls = [f"<|{name}|>" for name in controls]
    plain = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges), "<|endoftext|>"]
    words = WhisperTokenizer(
        vocab={token: n for n, token in enumerate(plain)}, merges=list(merges), extra_special_tokens=controls
    )
    words.add_tokens([f"<|{n / 50:.2f}|>" for n in range(50 * seconds + 1) if timed])
    ids = words.get_vocab()
    ends = dict.fromkeys(["bos_token_id", "eos_token_id", "pad_token_id"], ids["<|endoftext|>"])
    ends["decoder_start_token_id"] = ids["<|startoftranscript|>"]
    shape = {"vocab_size": len(ids), "num_mel_bins": bins, "d_model": 16, "init_std": 0.2}
    shape |= {"max_source_positions": 50 * seconds, "max_target_positions": 16, "begin_suppress_tokens": None}
    for part in ("encoder", "decoder"):
        shape |= {f"{part}_layers": 2, f"{part}_attention_heads": 2, f"{part}_ffn_dim": 24}
    torch.manual_seed(seed)
    model = WhisperForConditionalGeneration(WhisperConfig(**shape | ends | changes))
    tables = {"is_multilingual": multilingual, "no_timestamps_token_id": ids["<|notimestamps|>"]}
    tables |= {"prev_sot_token_id": ids["<|startofprev|>"]} if timed else {}
    if multilingual:
        tables["lang_to_id"] = {f"<|{code}|>": ids[f"<|{code}|>"] for code in languages}
        tables["task_to_id"] = {task: ids[f"<|{task}|>"] for task in ("transcribe", "translate")}
    banned = {"suppress_tokens": [1, 2, *(ids[token] for token in controls)], "begin_suppress_tokens": [256]}
    model.generation_config = GenerationConfig(**ends, **tables, **banned, max_length=model.config.max_target_positions)
    for part in (model, words, WhisperFeatureExtractor(feature_size=bins, chunk_length=seconds)):
        part.save_pretrained(folder)
    (Path(folder) / "normalizer.json").write_text(json.dumps({"colour": "color"}))
    return str(folder)


def tone(hertz=440, seconds=0.5, rate=16000):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)).astype(np.float32)


def encoded(samples, suffix=".wav", rate=16000, layout="mono", codec=None):
    """`samples` is [samples], for every channel, or [samples, channels]."""
    file = io.BytesIO()
    channels = av.AudioLayout(layout).nb_channels
    packed = np.broadcast_to(samples.reshape(len(samples), -1), (len(samples), channels)).reshape(1, -1)
    with av.open(file, "w", format={".m4a": "mp4"}.get(suffix, suffix[1:])) as container:
        stream = container.add_stream(codec or CODECS[suffix], rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.array(packed, np.float32), "flt", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def write(path, samples=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(tone() if samples is None else samples, path.suffix, **options))
    return path


def manifest(folder, count=7, name="train.jsonl"):
    """Each word is a tone of its own pitch and length."""
    rows = [{"audio": f"tones/{n}.wav", "text": WORDS[n]} for n in range(count)]
    for n, row in enumerate(rows):
        write(folder / row["audio"], tone(200 * 1.7**n, 0.3 + 0.1 * n))
    return tiny.write_rows(folder / name, rows)


def make_task(model, **keys):
    keys = {key.replace("__", "."): value for key, value in keys.items()}
    return resolve_run(load_recipe({"model.name": model} | keys)).task


def encode(speech, folder, *rows):
    """Examples and problems. A row without audio gets a tone."""
    write(folder / "tone.wav")
    records = [Record(str(folder / "rows.jsonl"), n, {"audio": "tone.wav"} | row) for n, row in enumerate(rows, 1)]
    return list(speech.encode(records, ""))


def read(speech, spec, split="train"):
    return list(speech.encode(speech.open(str(spec), "data.train", split).records(), ""))
