"""Stores a LoRA, a speech, a vision and an RNA run of the installed release, each distilled for two steps.

Run it once for a release, with that release's code. An earlier release's runs are never made again.
"""

import json
import shutil
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

import yaml

import stillhouse
from tests import tiny, tiny_rna
from tests.compatibility.make_fixtures import LONGER, MADE_IN, save_model
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

RUNS = Path(__file__).with_name("stored_runs")
COMMON = {
    "output": "run",
    "model.name": "student",
    "teacher.name": "teacher",
    "data.train": "rows.jsonl",
    "data.validation": "rows.jsonl",
    "train": {"batch_size": 2, "max_steps": 2, "keep": 1},
    "optim.lr": 1e-2,
    "engine.device": "cpu",
    "cache.dir": "cache",
    "track.samples": 0,
}
LORA = {"lora": {"rank": 1, "targets": ["q_proj", "v_proj"]}}


def lora():
    save_model("student", 0, 4)
    save_model("teacher", 1, 8)
    tiny.write_rows("rows.jsonl", [{"question": f"{n}+0" * (n + 1), "answer": str(n)} for n in range(3)])
    return LORA | {"loss": {"top_k": 3, "temperature": 2, "focal": 2}}


def speech():
    shape = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 4, "decoder_ffn_dim": 4}
    whisper.save("student", d_model=4, **shape)
    whisper.save("teacher", seed=1, d_model=8, **shape)
    for n in range(3):
        whisper.write(Path(f"{n}.wav"), whisper.tone(300 * (n + 1), 0.1))
    tiny.write_rows("rows.jsonl", [{"audio": f"{n}.wav", "text": whisper.WORDS[n]} for n in range(3)])
    return {"data.language": "en", "model.freeze": ["encoder"], "loss.divergence": "jsd"}


def vision():
    for seed, name in enumerate(("student", "teacher")):
        config, processor = tiny_vision.smolvlm(width=4, side=16)
        config.text_config.intermediate_size = config.vision_config.intermediate_size = 4
        config.text_config.num_hidden_layers, config.vision_config.hidden_size = 1, 4
        tiny_vision.save(Path(name), config, processor, seed)
    images = [tiny_vision.noise(Path(f"{n}.png"), n, (16, 16)) for n in range(3)]
    tiny.write_rows("rows.jsonl", [{"image": one, "question": "What?", "answer": f"a {one[0]}"} for one in images])
    return LORA | {"vision.max_new_tokens": 3, "loss.hidden": 0.5}


def rna():
    shape = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 2}
    tiny_rna.save("student", **shape)
    tiny_rna.save_encoder("teacher", hidden_size=4, intermediate_size=4)
    sequences = tiny_rna.sequences(5)
    tiny_rna.write_fasta(Path("train.fasta"), sequences[:3])
    tiny_rna.write_fasta(Path("validation.fasta"), sequences[3:])
    return {"data.train": "train.fasta", "data.validation": "validation.fasta", "loss.hidden": 0.5}


def lasting(output):
    """The metrics rows, without what depends on the machine."""
    rows = tiny.metrics(output) + tiny.metrics(output, "validation")
    numbers = [{key: value for key, value in row.items() if isinstance(value, int | float)} for row in rows]
    return [{key: row[key] for key in row if "second" not in key and "memory" not in key} for row in numbers]


def store(make, target):
    Path("recipe.yaml").write_text(yaml.safe_dump(COMMON | make()))
    stillhouse.train("recipe.yaml")
    shutil.copytree(".", target, ignore=shutil.ignore_patterns("*lock", "*.html", "*.md", "index"))
    expected = {"stored": lasting("run")}
    stillhouse.train("recipe.yaml", LONGER)
    (target / "expected.json").write_text(json.dumps(expected | {"resumed": lasting("run")}, indent=1))


if __name__ == "__main__":
    release = RUNS / version("stillhouse")
    if release.exists():
        raise SystemExit(f"{release} exists. If that release is out, its runs must stay as they are.")
    for make in (lora, speech, vision, rna):
        MADE_IN.mkdir()
        try:
            with chdir(MADE_IN):
                store(make, release / make.__name__)
        finally:
            shutil.rmtree(MADE_IN)
