"""Every command for every kind of model, on one device, with tiny random models. It needs no network.

python -m tests.devices.tour DEVICE FOLDER [key=value ...]    # writes FOLDER/DEVICE.json
"""

import argparse
import json
import traceback
from pathlib import Path

import stillhouse
from stillhouse.config.loading import flat_overrides
from tests import tiny, tiny_rna
from tests.tasks.heads import tiny_heads
from tests.tasks.speech import whisper
from tests.tasks.vision import tiny_vision

COMMANDS = ("check", "cache", "train", "resume", "eval", "predict", "label", "shrink", "export", "distill")
QUICK = {"train.max_steps": 2, "train.batch_size": 4, "optim.lr": 1e-3, "track.samples": 1}
FEW = {"max_new_tokens": 3}


def kinds(folder):
    """For each: the recipe's keys, and an input for `predict`."""
    folder.mkdir(parents=True, exist_ok=True)

    def rows(name, content):
        return {"data.train": tiny.write_rows(folder / f"{name}.jsonl", content)}

    llama, bert = tiny.save(folder / "llama"), tiny_heads.save_encoder(folder / "bert")
    larger = tiny.save(folder / "larger", tiny.causal_lm(seed=1, hidden_size=48, num_hidden_layers=3))
    experts = tiny.causal_lm("mixtral", num_local_experts=4, num_experts_per_tok=2, sliding_window=None)
    text = rows("sums", tiny.sums(24)) | {"model.name": llama, "text.max_new_tokens": 3}
    speech = {"model.name": whisper.save(folder / "whisper"), "teacher.name": whisper.save(folder / "whisper-2", 1)}
    speech |= {"data.train": str(whisper.manifest(folder)), "data.language": "en", "data.max_length": 12}
    images = [tiny_vision.noise(folder / f"{n}.png", n, (56, 56)) for n in range(8)]
    asked = [{"image": one, "question": "A car?", "answer": ("yes", "no")[n % 2]} for n, one in enumerate(images)]
    vision = {"model.name": tiny_vision.save(folder / "smol", *tiny_vision.smolvlm()), "vision.max_new_tokens": 3}
    rna = {"model.name": tiny_rna.save(folder / "rna"), "teacher.name": tiny_rna.save_encoder(folder / "rna-2")}
    rna |= {"data.train": tiny_rna.write_fasta(folder / "rna.fa", tiny_rna.sequences(12))}
    found = {
        "text": (text | {"teacher.name": larger, "loss.on_policy": 0.25, "loss.on_policy_tokens": 3}, "1+1?"),
        "experts, LoRA": (text | {"model.name": tiny.save(folder / "experts", experts), "lora.rank": 2}, "1+1?"),
        "speech": (speech | {"model.freeze": "encoder"}, whisper.write(folder / "clip.wav")),
        "vision": (
            vision | rows("images", asked) | {"lora.rank": 2},
            {"image": str(folder / "0.png"), "question": "A car?"},
        ),
        "RNA": (rna, "ACGUACGUAC"),
    }
    heads = {"classify": tiny_heads.classes, "tag": tiny_heads.tags, "regress": tiny_heads.numbers}
    for head, make in (heads | {"embed": tiny_heads.queries}).items():
        found[head] = {"model.name": bert, "model.head": head} | rows(head, make(30)), "we saw a cat"
    return found


def commands(keys, given, run, device):
    """None stands for a command that this kind of model does not have."""
    data, model = keys["data.train"], run / "run"
    recipe = QUICK | keys | device | {"output": str(model), "data.validation": data, "cache.dir": str(run / "cache")}
    here = {"engine.device": device["engine.device"]}
    scored = here | {key: value for key, value in keys.items() if key.endswith(("max_new_tokens", "max_length"))}
    writes = not any(word in keys["model.name"] for word in ("rna", "bert")) and "model.head" not in keys
    short = FEW if writes else {}
    labels = writes or keys.get("model.head") not in (None, "embed")
    job = {key: keys[key] for key in ("data.language", "data.max_length") if key in keys} | QUICK | device

    def label():
        try:
            stillhouse.label(model, data, here, output=run / "labelled.jsonl", **short)
        except stillhouse.StillhouseError as error:  # a random model ends no reply
            if "Every row was rejected" not in str(error):
                raise

    def distill():
        stillhouse.distill(run / "merged", data, job, output=run / "job", student=run / "shrunk", **short)

    return {
        "check": lambda: stillhouse.check(recipe, examples=0),
        "cache": (lambda: stillhouse.cache(recipe)) if writes and "experts" not in keys["model.name"] else None,
        "train": lambda: stillhouse.train(recipe),
        "resume": lambda: stillhouse.train(recipe | {"train.max_steps": 3, "track.samples": 0}),
        "eval": lambda: stillhouse.evaluate(model, data, scored),
        "predict": lambda: stillhouse.predict(model, given, here, **FEW),
        "label": label if labels else None,
        "export": lambda: stillhouse.export(model, format="merged", output=run / "merged", data=data),
        "shrink": lambda: stillhouse.shrink(
            run / "merged", here, size=0.95, data=data, tokens=256, output=run / "shrunk"
        ),
        "distill": distill,
    }


def tour(device, folder, keys, only=COMMANDS):
    """By kind: each command's outcome ("ok", None or its traceback), and the first loss."""
    found = {}
    for kind, (own, given) in kinds(folder / f"{device}-inputs").items():
        run, found[kind] = folder / device / kind, {}
        for name, work in commands(own, given, run, keys | {"engine.device": device}).items():
            try:
                found[kind][name] = (work(), "ok")[1] if work and name in only else None
            except Exception:  # noqa: BLE001
                found[kind][name] = traceback.format_exc()
        found[kind]["first loss"] = tiny.curve(run / "run")[0] if found[kind]["train"] == "ok" else None
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("folder", type=Path)
    parser.add_argument("keys", nargs="*")
    parser.add_argument("--only", nargs="+", choices=COMMANDS, default=COMMANDS)
    given = parser.parse_args()
    outcomes = tour(given.device, given.folder, flat_overrides(given.keys), given.only)
    (given.folder / f"{given.device}.json").write_text(json.dumps(outcomes, indent=1))
