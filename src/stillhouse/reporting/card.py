"""The model card: `README.md` beside the weights, with the header that the Hugging Face hub reads."""

import json
import re
from pathlib import Path, PurePath
from typing import Any

import yaml

from stillhouse.credentials import scrubber
from stillhouse.reporting.privacy import short_name
from stillhouse.reporting.record import Run
from stillhouse.reporting.usage import HEADING, usage
from stillhouse.reporting.verdict import Table, set_tables, warnings
from stillhouse.run.files import write_text

PIPELINES = {
    "text": "text-generation",
    "speech": "automatic-speech-recognition",
    "vision": "image-text-to-text",
    "masked": "fill-mask",
    "tag": "token-classification",
    "embed": "sentence-similarity",
}
BY_US = " trained with stillhouse."
LICENCE = ["## Licence", "", "The licences of the base model, of any teacher and of the data may apply.", ""]
DATA = re.compile(r"data\.(train|mix|validation(\..+)?|tasks\.[^.]+\.(train|validation))")
SETTINGS = (
    *("lora.rank", "lora.alpha", "loss.ce", "loss.distill", "loss.hidden", "train.batch_size", "train.seed"),
    *("optim.lr", "optim.schedule", "data.max_length", "engine.precision"),
)


def write_card(run: Run, folder: Path) -> None:
    recipe, model = run.recipe, run.recipe.model
    facts = {"Base": run.base + " (its shape only: the weights began at random)" * (model.init == "random")}
    if model.adapter:
        facts["Earlier adapter"] = short_name(model.adapter)
    if teachers := run.teachers:
        facts["Teacher"] = teachers
        if recipe.loss.distill:
            facts["Divergence"] = f"{recipe.loss.divergence}, at temperature {recipe.loss.temperature:g}"
    sources = {key: _listed(value) for key, value in run.settings.items() if DATA.fullmatch(key) and value}
    facts |= {_data_label(key): ", ".join(map(short_name, names)) for key, names in sources.items()}
    if share := recipe.data.validation_share:
        facts["Held out"] = f"{share:.1%} of the training data"
    facts["Steps"] = f"{run.step:,}"
    facts |= {
        key: str(run.settings[key]) for key in SETTINGS if run.settings.get(key) or key in ("loss.ce", "train.seed")
    }

    adapter = (folder / "adapter_config.json").exists()
    trained_on = [name for key, names in sources.items() if key.endswith((".train", ".mix")) for name in names]
    header = {
        "library_name": "peft" if adapter else "sentence-transformers" if model.head == "embed" else "transformers",
        "pipeline_tag": _pipeline(run),
        "base_model": None if PurePath(model.name).is_absolute() or model.init == "random" else model.name,
        "datasets": [found[0] for name in trained_on if (found := re.match(r"[\w.-]+/[\w.-]+", name))],
        "tags": ["stillhouse", *["lora"] * adapter, *["distillation"] * bool(teachers)],
    }
    lines = ["---", yaml.safe_dump({key: value for key, value in header.items() if value}, sort_keys=False) + "---", ""]
    lines += [f"# {_plain(run.name)}", "", f"{'A LoRA adapter' if adapter else 'A model'}{BY_US}", ""]
    lines += _markdown([["Fact or key", "Value"], *map(list, facts.items())])
    metadata = json.loads((folder / "stillhouse.json").read_bytes())
    lines += usage(run.findings.get("modality", ""), run.findings.get("medium"), metadata["settings"], folder)
    lines += _pruning(metadata.get("shrunk"))
    lines += ["## Scores", ""]
    if not run.validation:
        lines += ["The run had no validation set, so there are none.", ""]
    else:
        first, metric = _plain(next(iter(run.validation))), _plain(recipe.train.best_by)
        lines += [f"These weights were picked by their {metric} on “{first}”, which flatters that set a little.", ""]
    for warning in warnings(run):
        lines += [f"**{_plain(warning)}**", ""]
    for table in set_tables([run]):
        for part in (table, *table.parts):
            lines += _scores(part)
    lines += LICENCE
    write_text(folder / "README.md", scrubber()("\n".join(lines)))


def write_pruned_card(shrunk: dict[str, Any], folder: Path) -> None:
    """For a student that has not been trained yet."""
    teacher = shrunk["teacher"]
    header = {"library_name": "transformers", "tags": ["stillhouse", "pruning"]}
    header |= {} if PurePath(teacher).is_absolute() else {"base_model": str(teacher)}
    lines = ["---", yaml.safe_dump(header, sort_keys=False) + "---", "", f"# {_plain(short_name(teacher))}, pruned", ""]
    lines += ["A model pruned with stillhouse, and not trained since.", "", *_pruning(shrunk)]
    (folder / "README.md").write_text(scrubber()("\n".join(lines + LICENCE)), encoding="utf-8", errors="replace")


def _pruning(shrunk: dict[str, Any] | None) -> list[str]:
    if not shrunk:
        return []
    sizes = f"{shrunk['teacher_parameters']:,} parameters to {shrunk['parameters']:,}"
    sentences = [f"It was pruned from {short_name(shrunk['teacher'])}, from {sizes}."]
    if purpose := shrunk.get("vocabulary_for"):
        text = ", ".join(purpose["data"]) or "text that the teacher wrote"
        languages = f" (languages: {', '.join(purpose['languages'])})" if purpose["languages"] else ""
        sentences.append(
            f"Its vocabulary was cut to {shrunk['vocabulary']:,} tokens, chosen for {text}{languages}. Any text still "
            "encodes, but other languages and subjects arrive in more pieces, and the model is worse at them."
        )
    if window := shrunk.get("window"):
        sentences.append(f"It hears {window} seconds of audio at a time.")
    return ["## Pruning", "", _plain(" ".join(sentences)), ""]


def _pipeline(run: Run) -> str | None:
    medium = run.findings.get("medium")
    return PIPELINES.get(run.findings.get("modality", ""), medium and f"{medium}-classification")


def carry_card(card: Path, folder: Path, format: str) -> None:
    """Gives an export the card of the model that it was made from, if a run wrote that card."""
    found = re.fullmatch(rf"---\n(.*?)---\n(.*?)^[^\n]*{BY_US}(.*)", card.read_text("utf-8", "replace"), re.S | re.M)
    if found:
        library = "transformers" if format == "merged" else format
        header = re.sub(r"(?<=^library_name: ).*", library, found[1], flags=re.M)
        source = f"A model{BY_US} This is its `{format}` export; the scores are those before export or quantisation."
        example = rf"(?ms)^{HEADING}\n\n```python\n.*?^```\n\n"  # another runtime does not load as it says
        rest = found[3] if format == "merged" else re.sub(example, "", found[3])
        (folder / "README.md").write_text(f"---\n{header}---\n{found[2]}{source}{rest}", encoding="utf-8")


def _data_label(key: str) -> str:
    words = key.split(".")[1:]
    kind = "Mixed-in" if words == ["mix"] else "Training" if "validation" not in (words[0], words[-1]) else "Validation"
    return f"{kind} data" + (f", {words[1]}" if len(words) > 1 else "")


def _listed(value: str | list[str]) -> list[str]:
    return value if isinstance(value, list) else [value]


def _scores(table: Table) -> list[str]:
    rows = [[row.label, *(cell.text for cell in row.cells)] for row in table.rows]
    title = f"### {_plain(table.title)}" + f" ({table.remark})" * bool(table.remark)
    return [title, "", *_markdown([["", *(label for label, _ in table.columns)], *rows])]


def _markdown(rows: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(map(_plain, row))} |" for row in rows]
    return [lines[0], "|---" * len(rows[0]) + "|", *lines[1:], ""]


def _plain(text: str) -> str:
    """So that Markdown shows it as it is. An underscore inside a word is no markup."""
    return re.sub(r"([\\`*\[\]<>|&~]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))
