"""Tiny models and made-up data under the names that recipes and docs use, so that those run as they are written.

A folder named like a hub id wins over the hub, so the stand-ins only have to lie in the current directory.
"""

import csv
import json
import re
from itertools import pairwise
from pathlib import Path

from transformers import AutoModel

from stillhouse.models.embedding import Embedding, write_embedding
from tests import tiny, tiny_rna
from tests.tasks.heads import tiny_heads
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

ROWS = 6
TAGGED = [(word, topic) for topic, words in tiny_heads.TOPICS.items() for word in words]


def modality_of(*models):
    names = " ".join(filter(None, models))
    kinds = {"speech": "whisper", "vision": "VL|(?i:llava)", "masked": r"\brna\b"}
    return next((kind for kind, pattern in kinds.items() if re.search(pattern, names)), "text")


def make_model(name, task):
    folder = Path(name)
    if name == "rna-small" or folder.exists():
        return
    if "MiniLM" in name:
        tiny_heads.save_encoder(folder, AutoModel, seed=len(name))
        write_embedding(Embedding(), 32, folder)
    elif task == "speech":
        whisper.save(folder, len(name), decoder_layers=4, max_target_positions=32)
    elif task == "vision":
        tiny_vision.save(folder, *tiny_vision.smolvlm(), seed=len(name))
    elif task == "masked":
        tiny_rna.save(folder)
    else:
        tiny.save(folder, _chat_model(len(name)))


def _chat_model(seed):
    """It answers "ok" to everything. A random one would never end, and `label` keeps no such answer."""
    model = tiny.causal_lm(seed=seed, num_hidden_layers=4, max_position_embeddings=2048, tie_word_embeddings=False)
    reads, writes = model.get_input_embeddings().weight.data, model.get_output_embeddings().weight.data
    reads *= 30
    for token, following in pairwise(tiny.tokenizer()("\nok<|im_end|>")["input_ids"]):
        writes[following] = reads[token] / 10
    return model


def make_data(name, task):
    """A file of rows, or a recording, image or video, by the name's ending."""
    path = Path(name)
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    seed = sum(name.encode())
    if path.suffix in whisper.CODECS:
        whisper.write(path, whisper.tone(200 + seed % 2000))
    elif path.suffix in (".jpg", ".png"):
        tiny_vision.noise(path, seed)
    elif path.suffix == ".mp4":
        tiny_vision.counting_video(path)
    elif path.suffix == ".txt":
        path.write_text(" ".join(map(str, range(seed, seed + 300))))
    elif path.suffix == ".conll":
        path.write_text("\n".join(f"{word}\tB-{topic}\nsaw\tO\n" for word, topic in TAGGED))
    elif path.suffix == ".fasta":
        rows = tiny_rna.sequences(4 * ROWS, seed=seed)
        path.write_text("".join(f">row{n} family{seed + n // 2}\n{row}\n" for n, row in enumerate(rows)))
    else:
        write_rows(path, _rows(path, task, seed), task)


def write_rows(path, rows, task):
    """Also makes the media that the rows name."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for media in re.findall(r'"([\w/-]+\.(?:wav|flac|mp3|jpg|png|mp4))"', json.dumps(rows)):
        make_data(str(path.parent / media), task)
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(rows)
    elif path.suffix == ".json":
        path.write_text(json.dumps(rows))
    else:
        assert path.suffix == ".jsonl", f"tests/stand_ins.py cannot make up {path} yet"
        tiny.write_rows(path, rows)


def _rows(path, task, seed):
    numbers = range(ROWS)
    if labelled := {"banking77": tiny_heads.classes, "stsb": tiny_heads.pairs}.get(path.parent.name):
        return labelled(ROWS, seed)
    if path.parent.name == "utr_mrl":
        return [{"utr": one, "rl": n + 0.5} for n, one in enumerate(tiny_rna.sequences(ROWS, seed=seed))]
    if task == "speech":
        return [{"audio": f"{path.stem}/{n}.wav", "text": whisper.WORDS[n], "speaker": seed + n // 2} for n in numbers]
    if path.parent.name == "archiveii":
        return [
            {"sequence": f"GG{one}CC", "structure": f"(({'.' * len(one)}))"}
            for one in tiny_rna.sequences(ROWS, seed=seed)
        ]
    if task == "masked":
        return [{"sequence": sequence} for sequence in tiny_rna.sequences(ROWS, seed=seed)]
    if task == "text":
        return tiny.sums(ROWS, seed)
    if "clips" in path.name:
        return [{"video": f"{path.stem}.mp4", "question": "Crash?", "answer": "yes", "accident_start_frame": 35}]
    return [{"image": f"{path.stem}/{n}.png", "question": "Car?", "answer": ("yes", "no")[n % 2]} for n in range(4)]
