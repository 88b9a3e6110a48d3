"""When an export counts as the trained model, and how far a quantised one is from it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from stillhouse.errors import StillhouseError

# In nats. Other runtimes sum in another order and take some activations from 16-bit tables.
TOLERANCE = 0.05


class Mismatch(StillhouseError):
    def __init__(self, runtime: str, difference: str) -> None:
        super().__init__(f"In {runtime}, the export is not the trained model: {difference}\nNothing was written.")


@dataclass
class Output:
    """A greedy output, with its stop token if it has one."""

    text: str
    tokens: list[int]
    log_probabilities: list[float]  # of each token; from a runtime that gives only their sum, that alone
    margins: Sequence[float] = ()  # the trained model's: by how much each token beat the next best


def trained_output(text: str, tokens: list[int], logits: Tensor) -> Output:
    """`logits` [tokens, vocab] are those from which the tokens were chosen."""
    best = logits.float().log_softmax(-1).topk(2).values
    return Output(text, tokens, best[:, 0].tolist(), (best[:, 0] - best[:, 1]).tolist())


def require_same(runtime: str, trained: Sequence[Output], exported: Sequence[Output]) -> dict[str, Any]:
    """Outputs may part only at a tie: where the trained model's two best tokens are within the tolerance."""
    largest = 0.0
    for number, (ours, theirs) in enumerate(zip(trained, exported, strict=True), 1):
        pairs = enumerate(zip(ours.tokens, theirs.tokens, strict=False))
        shared = next((place for place, (a, b) in pairs if a != b), min(len(ours.tokens), len(theirs.tokens)))
        same = ours.tokens == theirs.tokens
        if ours.text != theirs.text if same else shared == len(ours.tokens) or ours.margins[shared] > TOLERANCE:
            raise Mismatch(runtime, f"for sample {number} it writes\n  {theirs.text!r}\nand not\n  {ours.text!r}")
        if len(theirs.log_probabilities) == len(theirs.tokens):
            gaps = [abs(ours.log_probabilities[n] - theirs.log_probabilities[n]) for n in range(shared)]
        else:
            gaps = [abs(sum(ours.log_probabilities) - sum(theirs.log_probabilities))] if same else []
        if not all(gap <= TOLERANCE for gap in gaps):
            raise Mismatch(runtime, f"in sample {number} a log-probability is off by {max(gaps):.3g}.")
        largest = max([largest, *gaps])
    return {"samples": len(trained), "identical": identical(trained, exported), "difference": largest}


def identical(trained: Sequence[Output], exported: Sequence[Output]) -> int:
    return sum(ours.text == theirs.text for ours, theirs in zip(trained, exported, strict=True))


def megabytes(*files: Path) -> float:
    return sum(file.stat().st_size for file in files) / 1e6
