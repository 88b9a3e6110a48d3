"""`report --json`: which of several runs has the best model, on the validation set that picks each one's."""

from typing import Any

from stillhouse.reporting.record import Run
from stillhouse.reporting.verdict import HEADLINES, is_number, metrics_of


def ranking(runs: list[Run]) -> dict[str, Any]:
    """`best` is a run's folder. Where the runs cannot be compared it is None, and `reason` says why."""
    scored = [run for run in runs if run.validation and run.step is not None]
    metrics = {run.path: run.metrics("after", next(iter(run.validation))) for run in scored}
    digests = {run.findings.get("sets", {}).get(next(iter(run.validation)), run.path) for run in scored}
    files = {str(run.recipe.data.validation or run.path) for run in scored}
    chosen = {run.recipe.train.best_by for run in scored}
    # Under other tokenizers the same rows give other tokens, and only bits per byte compare.
    wanted = [*(chosen - {"loss"} if len(chosen) == 1 else ()), *HEADLINES[:4]]
    wanted += ["loss"] if len(digests) == 1 else ["bits_per_byte", "spearman", "ndcg_10", "f1", "accuracy"]
    metric = next((key for key in wanted if all(is_number(one.get(key)) for one in metrics.values())), None)
    reason = None
    if not scored:
        metric, reason = None, "No run has a validated model."
    elif len(digests) > 1 and len(files) > 1:
        metric, reason = None, "The runs were validated on different rows. Score them with `eval` on one set."
    elif metric is None:
        reason = "The runs have no metric in common. Score them with `eval` on one set."
    rows = [
        {"run": str(run.path), "step": run.step, "score": metrics.get(run.path, {}).get(metric or "")} for run in runs
    ]
    if metric is None:
        return {"best": None, "metric": None, "reason": reason, "runs": rows}
    known = metrics_of(runs)
    direction = known[metric].direction if metric in known else 1
    best = min(scored, key=lambda run: direction * metrics[run.path][metric])
    return {"best": str(best.path), "metric": metric, "reason": None, "runs": rows}
