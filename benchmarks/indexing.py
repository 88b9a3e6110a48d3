"""Indexing beside the tokenizer's own batch call, on the same texts and cores, and at ten times the rows.

python benchmarks/indexing.py [--model NAME] [--rows 5000] [--repeats 3] [--clock wall|cpu]

The rows are sentences from Python's own documentation. The tokenizer gets them in memory, with chats already rendered,
and its result is thrown away. Indexing reads a JSONL file, renders, finds the replies, and writes to disk.
"""

import argparse
import json
import os
import random
import re
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from typing import Any

from stillhouse.config.loading import load_recipe
from stillhouse.data.indexing import Indexer
from stillhouse.data.splits import index_splits
from stillhouse.data.workers import cores
from stillhouse.training.build import resolve_run

SENTENCES = re.split(r"(?<=\.) ", " ".join(" ".join(topics.values()).split()))
CLOCKS: dict[str, Callable[[], float]] = {"wall": time.perf_counter, "cpu": lambda: sum(os.times()[:4])}
# The sentences in each message. A document is one.
KINDS = {"documents": [25], "pairs": [2, 8], "short pairs": [1, 1], "chats of three replies": [2, 8] * 3}


def make_row(kind: str, draw: random.Random) -> dict[str, Any]:
    texts = [" ".join(draw.choices(SENTENCES, k=count)) for count in KINDS[kind]]
    if len(texts) == 1:
        return {"text": texts[0]}
    return {"messages": [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]}


def tokenize(tokenizer: Any, texts: list[str]) -> None:
    for start in range(0, len(texts), 1000):
        tokenizer(texts[start : start + 1000], add_special_tokens=False, verbose=False)


def index(run: Any, path: Path) -> int:
    with TemporaryDirectory() as folder:
        data = run.recipe.updated({"data.train": str(path)}).data
        splits = index_splits(data, Indexer(run.task, run.known_tokens, {}, Path(folder)))
        return int(splits.train.column("tokens").sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--rows", type=int, default=5000)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "true"
    run, clock = resolve_run(load_recipe({"model.name": options.model})), CLOCKS[options.clock]
    tokenizer = run.task.tokenizer

    def timed(work: Callable[[], Any]) -> float:
        began = clock()
        work()
        return clock() - began

    print(f"{cores()} cores, {options.clock} clock, {options.rows:,} rows, best of {options.repeats}\n")
    print("| Rows | Tokens a row | Indexing, tokens/s | Beside the tokenizer | At 10 times the rows | Time for those |")
    print("|---|---|---|---|---|---|")

    def measure(rows: list[dict[str, Any]]) -> tuple[int, float, float]:
        """The tokens, the tokenizer's time and ours."""
        texts = [row.get("text") or tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows]
        with TemporaryDirectory() as folder:
            path, tokens = Path(folder, "rows.jsonl"), list[int]()
            path.write_text("".join(json.dumps(row) + "\n" for row in rows))
            theirs, ours = [], []
            for _ in range(options.repeats):
                theirs.append(timed(partial(tokenize, tokenizer, texts)))
                ours.append(timed(lambda: tokens.append(index(run, path))))
        return tokens[0], min(theirs), min(ours)

    for kind in KINDS:
        draw = random.Random(0)
        rows = [make_row(kind, draw) for _ in range(10 * options.rows)]
        tokens, theirs, ours = measure(rows[: options.rows])
        _, theirs_large, ours_large = measure(rows)
        ratios = f"{theirs / ours:.2f} | {theirs_large / ours_large:.2f} | {ours_large / ours:.1f}"
        print(f"| {kind} | {tokens / options.rows:.0f} | {tokens / ours:,.0f} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
