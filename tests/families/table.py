"""docs/models.md, from the sweep's outcomes."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import transformers

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
INTRO = """\
# Supported models

Each family in transformers {version} was tried as a tiny random model of four layers, on a CPU in fp32. Losses,
gradient norms and divergences had to equal those of its own forward pass. Names are the `model_type` in `config.json`.
`python -m tests.families.sweep RESULTS` writes this page. For your own model and data, run `stillhouse check`.
"""
KINDS = {
    "causal": (
        "Causal language models",
        "Training, LoRA, merged export, `shrink --size 0.8`, distillation from a live and a cached teacher, and "
        "`loss.hidden_layers`.",
    ),
    "masked": ("Masked language models", "Training, LoRA, merged export, distillation and `shrink --size 0.8`."),
    "vision": (
        "Vision-language models",
        "As the teacher of a text model. [Vision](vision.md) names the families that are also tested with images.",
    ),
}
STEPS = {"train": "All", "lora": "LoRA", "export": "Export", "distil": "Distillation"}
STEPS |= {"hidden_layers": "`loss.hidden_layers`", "shrink": "`shrink`"}


def names(families):
    return ", ".join(f"`{family}`" for family in families)


def reason(family, outcome):
    """Its first sentence, without what is particular to the tiny model."""
    text = re.split(r"(?<=[a-z)`])\. |\n", outcome.removeprefix("refused: "))[0].rstrip(".")
    if text.startswith("--size cannot be reached"):
        return "Less than a fifth of the tiny model can be pruned"
    text = re.sub(r"^(This \S+ model cannot be shrunk in that way|[a-z_]+\.[a-z_]+): ", "", text)
    text = re.sub(r"\b[A-Z]\w+(For[A-Z]\w+|Model|LM|Decoder)\b", "the model", text).replace(f" {family} ", " ")
    return text[0].upper() + text[1:].replace("|", "/")


def section(kind, found):
    title, tried = KINDS[kind]
    whole = [family for family, steps in found.items() if set(steps.values()) == {"ok"}]
    untested = [family for family, steps in found.items() if steps.get("model", "").startswith("untested")]
    refused = defaultdict(list)
    for family, steps in found.items():
        for step, outcome in steps.items():
            if outcome.startswith("refused"):
                refused[STEPS[step], reason(family, outcome)].append(family)
    rows = [f"| {names(families)} | {step} | {why} |" for (step, why), families in sorted(refused.items())]
    return [
        f"## {title}",
        textwrap.fill(f"{tried} These {len(whole)} pass:", 120),
        textwrap.fill(names(whole), 120, break_on_hyphens=False),
        "These are refused in part or whole, and pass the rest:",
        "\n".join(["| Families | Refused | Why |", "|---|---|---|", *rows]),
        textwrap.fill(
            f"Not tried, for want of a tiny model that runs: {names(untested)}.", 120, break_on_hyphens=False
        ),
    ]


def write(found):
    """`found` has each step's outcome, by kind and family."""
    parts = [INTRO.format(version=transformers.__version__).strip()]
    for kind in KINDS:
        parts += section(kind, {family: steps for (own, family), steps in sorted(found.items()) if own == kind})
    taken = {family for (_, family), steps in found.items() if steps.get("model") != "another kind"} | {"whisper"}
    others = names(sorted({family for _, family in found} - taken))
    rest = f"[Speech](speech.md) takes `whisper`. These are refused, as none of the kinds above: {others}."
    parts += ["## Others", textwrap.fill(rest, 120, break_on_hyphens=False)]
    PAGE.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
