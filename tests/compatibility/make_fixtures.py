"""Stores what a user of this release would have stored: `python -m tests.compatibility.make_fixtures`.

Run it once for a release that changes a format. An earlier release's fixtures are never made again.
"""

import json
import shutil
from contextlib import chdir
from importlib.metadata import version
from pathlib import Path

from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

import stillhouse
from tests import tiny

FIXTURES = Path(__file__).with_name("fixtures")
MADE_IN = Path("/tmp/stillhouse-fixtures")  # a run's files name absolute paths; the tests move this one
LONGER = {"train.max_steps": 4}
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}{{ m.content }}</s>{% endfor %}{{ 'a' if add_generation_prompt }}"
RECIPE = """\
output: run
model: {name: student}
teacher: {name: teacher}
data: {train: labelled.jsonl, validation: validation.csv}
loss: {divergence: taid, taid: {alpha: 0.5}, hidden: 0.5}
train: {batch_size: 2, max_steps: 2, keep: 1}
optim: {lr: 1e-2}
engine: {device: cpu}
cache: {dir: cache}
track: {samples: 1}
"""


def save_model(folder, seed, width):
    core = Tokenizer(models.BPE({token: number for number, token in enumerate(["u", "a", "</s>", *"0123+"])}, []))
    core.decoder = decoders.Fuse()
    words = PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, eos_token="</s>")
    shape = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "intermediate_size": 4}
    return tiny.save(folder, tiny.causal_lm(seed=seed, vocab_size=len(words), hidden_size=width, **shape), words)


def store():
    """A teacher labels prompts, and is cached and distilled on them."""
    save_model("student", 0, 4)
    Path("prompts.txt").write_text("0+1\n1+1\n1+2\n3+0+0\n0+0\n")
    Path("validation.csv").write_text("question,answer\n1+0,1\n2+0,2\n2+1,3\n0+3,3\n1+1+1,3\n0+2,\n")
    Path("recipe.yaml").write_text(RECIPE)
    # Random weights never end a reply, and `label` would keep nothing.
    taught = {"model.name": save_model("random", 1, 8), "data.train": "validation.csv", "data.validation_share": 0}
    taught |= {"optim.lr": 3e-2, "train.max_steps": 100, "cache.enabled": False, "track.samples": 0}
    shutil.copytree(tiny.run(taught, "taught").model, "teacher", ignore=shutil.ignore_patterns("*.md", "stillhouse.*"))
    for folder in ("random", "taught"):
        shutil.rmtree(folder)
    stillhouse.label("teacher", "prompts.txt", output="labelled.jsonl")
    stillhouse.cache("recipe.yaml")
    stillhouse.train("recipe.yaml")


def go_on():
    """What this release gives from there."""
    found = {"loss": stillhouse.evaluate("run", "validation.csv", {"cache.enabled": False})["loss"]}
    stillhouse.train("recipe.yaml", LONGER)
    return found | {"curve": tiny.curve("run")}


if __name__ == "__main__":
    target = FIXTURES / version("stillhouse")
    if target.exists():
        raise SystemExit(f"{target} exists. If that release is out, its fixtures must stay as they are.")
    MADE_IN.mkdir()
    try:
        with chdir(MADE_IN):
            store()
            shutil.copytree(".", target, ignore=shutil.ignore_patterns("*lock", "*.html", "reports"))
            (target / "expected.json").write_text(json.dumps(go_on(), indent=1))
    finally:
        shutil.rmtree(MADE_IN)
