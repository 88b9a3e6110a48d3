"""The epochs, batch size and learning rate of a head's run, from the number of rows and the model's width."""

from typing import Any

NARROW = 128  # a model no wider than this needs the rate and the epochs of random weights, even if it is pretrained


def training_defaults(rows: int, medium: str, width: int, random: bool, lora: bool) -> dict[str, Any]:
    """A few texts need more epochs to make enough updates: 9 at 400 rows, 3 at 10,000 and 1 from 80,000."""
    epochs = min(20, max(1, round(3 * (10_000 / rows) ** (1 / 3))))
    if random or width <= NARROW:
        epochs, lr = 2 * epochs, 1e-3
    elif medium == "image":  # nothing augments them, and after the head's regression a few are soon memorised
        epochs, lr = 1 if rows < 1000 else min(epochs, 3), 2e-4 if lora else 2e-5
    else:
        # The usual rates, 1e-4 for MiniLM, 4e-5 for BERT-base and 3e-5 for BERT-large, fall with the width.
        lr = 5e-4 if lora else min(2e-4, 1e-4 * (384 / width) ** 1.25)
        epochs = epochs if medium == "text" else min(epochs, 3)
    return {
        "train.epochs": float(epochs),
        "train.batch_size": 16 if rows < 2000 else 32 if rows < 200_000 else 64,
        "optim.lr": float(f"{lr:.1g}"),
        "optim.warmup": 0.1,
    }
