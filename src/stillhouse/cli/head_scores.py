"""A head's scores for a person to read. `--json` has them in full."""

from typing import Any

COMMONEST = 10  # confusions


def condensed(metrics: dict[str, Any]) -> dict[str, Any]:
    """A score, its interval and its baseline share a line, and so do a class's scores."""
    metrics = {name: value for name, value in metrics.items() if name != "scatter"}
    for name in metrics.keys() & {"tasks", "fields"}:
        metrics[name] = {part: condensed(one) if isinstance(one, dict) else one for part, one in metrics[name].items()}
    for name in [name for name in metrics if f"{name}_interval" in metrics and f"baseline_{name}" in metrics]:
        (low, high), baseline = metrics.pop(f"{name}_interval"), metrics.pop(f"baseline_{name}")
        metrics[name] = f"{metrics[name]:.4f} (95% interval {low:.4f} to {high:.4f}; baseline {baseline:.4f})"
    if "per_class" in metrics:
        line = "precision {precision:.3f}, recall {recall:.3f}, f1 {f1:.3f}, support {support:,}"
        metrics["per_class"] = {name: line.format(**scores) for name, scores in metrics["per_class"].items()}
    if "confusion" in metrics:
        cells = [(count, label, said) for label, row in metrics["confusion"].items() for said, count in row.items()]
        wrong = sorted((cell for cell in cells if cell[1] != cell[2]), reverse=True)[:COMMONEST]
        metrics["confusion"] = [f"{label} taken for {said}: {count:,}" for count, label, said in wrong]
    return metrics
