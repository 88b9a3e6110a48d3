"""The loss. It knows hidden rows, heads and targets, and no modality or engine."""
