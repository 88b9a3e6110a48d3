"""The findings of `check` as text on standard output. Colour only repeats what the characters say."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

SPAN_CHARACTERS, SPANS = 400, 60  # a longer span, or a longer example, is shown without its middle
REASONS, PLACES = 5, 3
RELATED = {
    "text": "first user message",
    "speech": "recording",
    "vision": "first image, video or question",
    "masked": "sequence",
}
# Control characters in the data would otherwise steer the terminal.
UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class Display:
    """`show` takes the sections one at a time, so the data is on the screen while the models load."""

    def __init__(self) -> None:
        self.console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self.marks = ("⟦", "⟧") if self.console.encoding.startswith("utf") else ("[[", "]]")

    def show(self, name: str, section: Any) -> None:
        if section or name == "warnings":
            getattr(self, f"_{name}")(section)

    def _data(self, data: dict[str, Any]) -> None:
        limit = f", at most {data['max_length']:,} tokens an example" if data["max_length"] else ""
        self._heading(f"Data ({data['modality']}{limit})")
        splits = [("train", data["train"]), *data["validation"].items()]
        rows = [
            [name, *(f"{one[key]:,}" for key in ("examples", "tokens"))]
            + [f"{one['trained_tokens'] / one['tokens']:.0%}"]
            + [f"{one['length'][key]:,}" for key in ("min", "median", "p95", "max")]
            for name, one in splits
        ]
        self._table(["set", "examples", "tokens", "trained", "shortest", "median", "95%", "longest"], rows)
        for name, one in splits:
            for remark in _remarks(one, data["group_by"] or RELATED.get(data["modality"], "group")):
                self._line(f"{name}: {remark}")
        if not data["validation"]:
            self._line("There is no validation set.")

        self._heading("Rows")
        sources = data["sources"].items()
        rows = [[key, f"{one['rows']:,}", f"{len(one['skipped']):,}", f"{len(one['cut']):,}"] for key, one in sources]
        self._table(["source", "rows", "skipped", "cut"], rows)
        for key, source in sources:
            for fate in ("skipped", "cut"):
                for line in _by_reason(source[fate]):
                    self._line(f"{key}, {fate}: {line}")

    def _examples(self, examples: list[dict[str, Any]]) -> None:
        opening, closing = self.marks
        self._heading(f"Examples (the {opening}marked{closing} tokens are trained)")
        for example in examples:
            facts = [f"{_short(example['file'])}, line {example['line']}"]
            facts += [f"task {example['task']}"] * bool(example["task"])
            facts += [f"{example['trained_tokens']:,} of {example['tokens']:,} tokens trained", *example["media"][:2]]
            self._line("; ".join(facts), "cyan")
            spans, text = example["spans"], Text()
            if len(spans) > SPANS + 2:
                gap = {"text": f" [... {len(spans) - SPANS:,} spans ...] ", "trained": False}
                spans = [*spans[: SPANS // 2], gap, *spans[-SPANS // 2 :]]
            for span in spans:
                shown = self._safe(_abridged(span["text"]))
                text.append(opening + shown + closing, "bold green") if span["trained"] else text.append(shown, "dim")
            for line in text.split("\n", allow_blank=True):
                self.console.print(Text("    | ") + line)

    def _vocabularies(self, match: dict[str, Any]) -> None:
        self._heading("Vocabularies")
        if match["kind"] == "none":
            self._line("The teacher has no token head, so it teaches hidden states only.")
            return
        sizes = f"The student has {match['student']:,} tokens and the teacher {match['teacher']:,}"
        if match["kind"] == "pruned":
            self._line(f"{sizes}. The teacher's probability of a pruned token counts for its first piece.")
            return
        if match["kind"] == "aligned":
            self._line(f"{sizes}, from unrelated tokenizers. They are compared over {match['shared']:,} outcomes.")
            self._line(f"{match['aligned']:.1%} of the trained tokens begin where one of the teacher's does.")
            return
        moved = (
            f"of which {match['moved']:,} have other ids and are translated" if match["moved"] else "with the same ids"
        )
        self._line(f"{sizes}. They share {match['shared']:,}, {moved}.")
        for side in ("student", "teacher"):
            if only := match[f"only_{side}"]:
                more = " ..." * (match[side] - match["shared"] > len(only))
                self._line(f"Only the {side}'s: {' '.join(only)}{more}")

    def _weights(self, weights: dict[str, Any]) -> None:
        self._heading("Weights")
        trained, total = weights["trained"], weights["parameters"]
        self._line(f"{trained:,} of {total:,} parameters train ({trained / total:.1%}).")
        for key, title in {
            "lora": "LoRA reaches",
            "without_lora": "Linear layers without LoRA",
            "frozen": "Frozen",
        }.items():
            if families := weights.get(key):
                self._line(f"{title} ({sum(families.values())}):")
                for line in _folded(families):
                    self._line(f"  {line}")

    def _trial(self, trial: dict[str, Any]) -> None:
        self._heading("Trial")
        terms = [name for name in ("ce", "distill", "hidden", "balance") if name in trial["first_update"]]
        names = ["loss", *(terms if len(terms) > 1 else []), "grad_norm"]
        self._line("Step 1: " + ", ".join(f"{name} {trial['first_update'][name]:.4f}" for name in names))
        self._line(
            f"{trial['updates']} updates were made and thrown away, on {trial['ranks']} x {trial['device']} in "
            f"{trial['precision']}. The heaviest is step {trial['heaviest_step']:,}."
        )

    def _estimates(self, found: dict[str, Any]) -> None:
        self._heading("Estimates")
        rows = {"Steps": f"{found['steps']:,} (epochs: {round(found['epochs'], 3):g})"}
        if done := found["steps_done"]:
            rows["Steps"] += f"; train resumes at step {done:,}" if done < found["steps"] else "; the run has finished"
        for prefix, title in (("", "Memory"), ("device_", "GPU memory")):
            if peak := found.get(f"{prefix}peak_memory_gb"):
                rows[title] = f"{_size(peak)} per rank at the peak, of {_size(found[f'{prefix}memory_available_gb'])}"
        rows["Time"] = _duration(found["seconds"])
        if found["validations"]:
            rows["Time"] += f", of which {_duration(found['validation_seconds'])} in {found['validations']} validations"
        rows["Disk"] = (
            f"up to {_size(found['output_gb'])} in the run's folder, of {_size(found['disk_free_gb'])} free; "
            f"a checkpoint is {_size(found['checkpoint_gb'])}"
        )
        cache = found["cache"]
        rows["Cache"] = "not used"
        if cache["holds"]:
            rows["Cache"] = (
                f"{_size(cache['gb'])} for {' and '.join(cache['holds'])}; {int(100 * cache['filled'])}% is there"
            )
        for title, text in [*rows.items(), *(("", reason) for reason in cache["reasons"])]:
            self._line(f"{title:<{max(map(len, rows)) + 2}}{text}")

    def _warnings(self, warnings: list[str]) -> None:
        self._heading(
            f"The run can start{f', with {len(warnings)} warning' if warnings else ''}{'s' * (len(warnings) > 1)}."
        )
        for warning in warnings:
            self._line("- " + warning.partition("\n")[0].removesuffix(", such as"), "yellow")

    def _heading(self, text: str) -> None:
        self.console.print(f"\n{text}", style="bold")

    def _line(self, text: str, style: str = "") -> None:
        self.console.print(f"  {self._safe(text)}", style=style)

    def _table(self, header: list[str], rows: Iterable[list[str]]) -> None:
        table = Table(box=None, pad_edge=False, header_style="")
        for number, title in enumerate(header):
            table.add_column(title, justify="right" if number else "left", overflow="fold")
        for row in rows:
            table.add_row(*map(self._safe, row))
        self.console.print(Padding(table, (0, 0, 0, 2), expand=False), soft_wrap=False)

    def _safe(self, text: str) -> str:
        text, encoding = UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], text), self.console.encoding
        return text.encode(encoding, "backslashreplace").decode(encoding)


def _remarks(one: dict[str, Any], kin: str) -> Iterable[str]:
    if audio := one.get("audio_seconds"):
        yield f"{_duration(audio['total'])} of audio, in clips of {audio['min']:.1f} to {audio['max']:.1f} s"
    if images := one.get("images"):
        yield f"{images['total']:,} images or frames, at most {images['max']} in an example"
    if classes := [f"{name} {count:,}" for name, count in one.get("classes", {}).items()]:
        yield f"{len(classes):,} classes: " + ", ".join(
            classes if len(classes) < 9 else [*classes[:4], "...", *classes[-4:]]
        )
    if one["tasks"]:
        yield "by task, " + ", ".join(f"{task} {count:,}" for task, count in one["tasks"].items())
    if one["repeats"]:
        yield f"repeats of an earlier example: {one['repeats']:,}"
    if overlap := one.get("overlap"):
        found = [f"training has copies of {overlap['identical']:,} of its examples"] * bool(overlap["identical"])
        found += [f"training has the {kin} of {overlap['related']:,} of its examples"] * bool(overlap["related"])
        yield "; ".join(found) or "no overlap with training"


def _by_reason(problems: list[dict[str, Any]]) -> Iterable[str]:
    """Reasons that differ only in their numbers, or in the file that they end on, are one."""
    kinds = defaultdict(list)
    for problem in problems:
        kinds[re.sub(r"\d+|: .*| \(record .*", "", problem["reason"])].append(problem)
    commonest = sorted(kinds.values(), key=len, reverse=True)
    for first, *others in commonest[:REASONS]:
        lines = [str(one["line"]) for one in others[: PLACES - 1] if one["file"] == first["file"]]
        more = f"{', '.join(lines)}{', ...' * (len(others) > len(lines))}"
        like = f" (and {len(others):,} like it{f': lines {more}' if lines else ''})" if others else ""
        yield f"{_short(first['file'])}, line {first['line']}: {first['reason']}{like}"
    if rest := sum(map(len, commonest[REASONS:])):
        yield f"{rest:,} rows for other reasons; --json lists every row"


def _folded(families: dict[str, int]) -> Iterable[str]:
    """`layers.*.mlp.{up,down} x 30`: the modules of one parent on one line."""
    parents = defaultdict(list)
    for name, count in families.items():
        parent, dot, leaf = name.rpartition(".")
        parents[parent + dot, count].append(leaf)
    for (parent, count), leaves in parents.items():
        yield parent + (leaves[0] if len(leaves) == 1 else f"{{{','.join(leaves)}}}") + f" x {count}" * (count > 1)


def _abridged(text: str) -> str:
    half = SPAN_CHARACTERS // 2
    if len(text) <= SPAN_CHARACTERS + half:
        return text
    return f"{text[:half]} [... {len(text) - SPAN_CHARACTERS:,} characters ...] {text[-half:]}"


def _short(file: str) -> str:
    return str(Path(file).relative_to(Path.cwd())) if Path(file).is_relative_to(Path.cwd()) else file


def _size(gigabytes: float) -> str:
    if gigabytes >= 1:
        return f"{gigabytes:,.1f} GB"
    return f"{gigabytes * 1e3:.0f} MB" if gigabytes >= 0.01 else f"{gigabytes * 1e6:,.0f} kB"


def _duration(seconds: float) -> str:
    if seconds < 90:
        return f"{seconds:.0f} s" if seconds >= 1 else "under 1 s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:,.1f} h"
