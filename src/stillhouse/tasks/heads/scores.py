"""The scores of each head. The main ones come with a trivial baseline and a 95% interval over the rows."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from stillhouse.tasks.heads.words import ENTITY_TAG, entities

Metrics = dict[str, Any]

RESAMPLES, CALIBRATION_BINS, TOP = 200, 10, 10
QUERIES = 256  # whose similarities to all passages are in memory at a time


def interval(rows: int, statistic: Callable[[np.ndarray], float]) -> list[float]:
    """The percentile bootstrap. `statistic` takes the numbers of the rows that were drawn."""
    random = np.random.default_rng(0)
    values = [statistic(random.integers(0, rows, rows)) for _ in range(RESAMPLES)]
    return np.percentile(values, [2.5, 97.5]).tolist()


def _accuracy(right: np.ndarray, commonest: int) -> Metrics:
    """The interval is Wilson's. The bootstrap would claim certainty where every answer is right."""
    from scipy import stats

    found = stats.binomtest(int(right.sum()), len(right)).proportion_ci(method="wilson")
    return {
        "accuracy": float(right.mean()),
        "accuracy_interval": [float(found.low), float(found.high)],
        "baseline_accuracy": float(commonest / len(right)),
    }


def class_scores(truths: Sequence[str], guesses: Sequence[str], confidences: Sequence[float]) -> Metrics:
    """`f1` is the macro average. The baseline always answers with the set's commonest class."""
    names, numbers = np.unique([*truths, *guesses], return_inverse=True)
    truth, guess = numbers.reshape(2, -1)
    right, counts = truth == guess, np.bincount(truth)

    def macro_f1(truth: np.ndarray, guess: np.ndarray) -> float:
        hits, asked, given = (np.bincount(one, minlength=len(names)) for one in (truth[truth == guess], truth, guess))
        return _macro_f1(hits, asked + given)

    return _accuracy(right, counts.max()) | {
        "f1": macro_f1(truth, guess),
        "f1_interval": interval(len(truth), lambda rows: macro_f1(truth[rows], guess[rows])),
        "baseline_f1": macro_f1(truth, np.full_like(truth, counts.argmax())),
        "calibration_error": calibration_error(np.array(confidences), right),
        "per_class": _per_class(truths, guesses),
        "confusion": _confusion(truths, guesses),
    }


def multi_label_scores(names: Sequence[str], truth: np.ndarray, probabilities: np.ndarray) -> Metrics:
    """Both are [rows, classes]. A row is right if all its classes are. The baseline gives the commonest set."""
    guess = probabilities > 0.5
    _, counts = np.unique(truth, axis=0, return_counts=True)

    def macro_f1(truth: np.ndarray, guess: np.ndarray) -> float:
        return _macro_f1((truth & guess).sum(0), truth.sum(0) + guess.sum(0))

    confidences = np.maximum(probabilities, 1 - probabilities)
    hits, asked, given = (one.sum(0).tolist() for one in (truth & guess, truth, guess))
    return _accuracy((truth == guess).all(1), counts.max()) | {
        "f1": macro_f1(truth, guess),
        "f1_interval": interval(len(truth), lambda rows: macro_f1(truth[rows], guess[rows])),
        "baseline_f1": macro_f1(truth, np.ones_like(truth)),  # for F1 the best constant answer is every class
        "micro_f1": _f1(sum(hits), sum(asked) + sum(given)),
        "calibration_error": calibration_error(confidences.ravel(), (truth == guess).ravel()),
        "per_class": dict(zip(names, map(of_counts, hits, asked, given), strict=True)),
    }


def calibration_error(confidences: np.ndarray, right: np.ndarray) -> float:
    """Expected calibration error (Naeini et al. 2015): the mean gap between confidence and accuracy, in bins."""
    bins = np.minimum((confidences * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    return float(np.abs(np.bincount(bins, confidences - right)).sum() / len(right))


def tag_scores(words: Sequence[Sequence[str]], truths: Sequence[list[str]], guesses: Sequence[list[str]]) -> Metrics:
    """With tags such as `B-person`, `f1` is over whole entities. With others, it is the macro average over words."""
    truth, guess = ([tag for tags in rows for tag in tags] for rows in (truths, guesses))
    right = np.array([[sum(map(str.__eq__, a, b)), len(a)] for a, b in zip(truths, guesses, strict=True)])
    metrics = {
        "accuracy": float(right[:, 0].sum() / len(truth)),
        "accuracy_interval": interval(len(right), lambda rows: right[rows, 0].sum() / right[rows, 1].sum()),
        "baseline_accuracy": max(Counter(truth).values()) / len(truth),
        "accuracy_per": "token",
    }
    if not any(ENTITY_TAG.fullmatch(tag) for tag in {*truth, *guess}):
        return _word_scores(truths, guesses) | metrics

    wanted, found = ([set(entities(tags)) for tags in rows] for rows in (truths, guesses))
    counts = np.array([[len(a & b), len(a), len(b)] for a, b in zip(wanted, found, strict=True)])
    hits, asked, given = counts.sum(0)
    commonest = Counter(kind for row in wanted for kind, _, _ in row).most_common(1)
    naive = [set(entities(_capitalised(row, commonest[0][0] if commonest else "?"))) for row in words]
    both = [a & b for a, b in zip(wanted, found, strict=True)]
    kinds = [Counter(kind for row in rows for kind, _, _ in row) for rows in (both, wanted, found)]
    return {
        "f1": _f1(hits, asked + given),
        "f1_interval": interval(len(counts), lambda rows: _f1(counts[rows, 0].sum(), counts[rows, 1:].sum())),
        "baseline_f1": _f1(sum(map(len, map(set.__and__, wanted, naive))), asked + sum(map(len, naive))),
        "precision": float(hits / max(1, given)),
        "recall": float(hits / max(1, asked)),
        **metrics,
        "per_class": {kind: of_counts(*(one[kind] for one in kinds)) for kind in sorted(kinds[1] | kinds[2])},
    }


def _word_scores(truths: Sequence[list[str]], guesses: Sequence[list[str]]) -> Metrics:
    """Words of one row are not independent, so the interval draws whole rows."""
    truth, guess = ([tag for tags in rows for tag in tags] for rows in (truths, guesses))
    names = sorted({*truth, *guess})
    hits, totals = np.zeros((2, len(truths), len(names)))
    for row, (wanted, said) in enumerate(zip(truths, guesses, strict=True)):
        ours, theirs = np.searchsorted(names, wanted), np.searchsorted(names, said)
        hits[row] = np.bincount(ours[ours == theirs], minlength=len(names))
        totals[row] = np.bincount([*ours, *theirs], minlength=len(names))
    wanted_of = Counter(truth)
    commonest = max(wanted_of.values())
    return {
        "f1": _macro_f1(hits.sum(0), totals.sum(0)),
        "f1_interval": interval(len(truths), lambda rows: _macro_f1(hits[rows].sum(0), totals[rows].sum(0))),
        "baseline_f1": _f1(commonest, commonest + len(truth)) / len(wanted_of),
        "per_class": _per_class(truth, guess),
        "confusion": _confusion(truth, guess),
    }


def _confusion(truths: Sequence[str], guesses: Sequence[str]) -> dict[str, dict[str, int]]:
    """`confusion[label][answer]` is a count. Those of 0 are left out."""
    confusion: dict[str, dict[str, int]] = {}
    for (wanted, said), count in sorted(Counter(zip(truths, guesses, strict=True)).items()):
        confusion.setdefault(wanted, {})[said] = count
    return confusion


def _capitalised(words: Sequence[str], kind: str) -> list[str]:
    """The baseline: each run of capitalised words after the first word is an entity of the commonest type."""
    return [f"I-{kind}" if place and word[:1].isupper() else "O" for place, word in enumerate(words)]


def number_scores(truth: np.ndarray, guess: np.ndarray) -> Metrics:
    """The baseline always answers with the set's mean, and so has no correlation."""

    def rmse(rows: Any) -> float:
        return float(np.sqrt(np.square(truth[rows] - guess[rows]).mean()))

    errors = {"rmse": rmse(...), "rmse_interval": interval(len(truth), rmse), "baseline_rmse": float(truth.std())}
    return correlations(truth, guess, np.zeros_like(truth)) | errors


def correlations(truth: np.ndarray, guess: np.ndarray, baseline: np.ndarray) -> Metrics:
    metrics: Metrics = {}
    for name, measure in {"spearman": spearman, "pearson": _pearson}.items():
        metrics[name] = measure(truth, guess)
        metrics[f"{name}_interval"] = interval(len(truth), lambda rows, f=measure: f(truth[rows], guess[rows]))  # type: ignore[misc]
        metrics[f"baseline_{name}"] = measure(truth, baseline)
    return metrics


def similarity_scores(pairs: Sequence[Sequence[str]], truth: np.ndarray, cosines: np.ndarray) -> Metrics:
    """The baseline is the cosine of the two texts' TF-IDF vectors."""
    vectors = _tf_idf([text for pair in pairs for text in pair])
    return correlations(truth, cosines, np.asarray(vectors[0::2].multiply(vectors[1::2]).sum(1)).ravel())


def retrieval_scores(
    queries: dict[str, np.ndarray], passages: dict[str, np.ndarray], pairs: Sequence[tuple[str, str]]
) -> Metrics:
    """Each query searches all of the set's passages. Both map a text to its vector. The baseline is TF-IDF."""
    ours = ranked(np.stack([*queries.values()]), np.stack([*passages.values()]), relevant(queries, passages, pairs))
    vectors = _tf_idf([*queries, *passages])
    naive = ranked(vectors[: len(queries)], vectors[len(queries) :], relevant(queries, passages, pairs))
    metrics: Metrics = {}
    for name, values in ours.items():
        metrics[name] = float(values.mean())
        metrics[f"{name}_interval"] = interval(len(values), lambda rows, of=values: of[rows].mean())  # type: ignore[misc]
        metrics[f"baseline_{name}"] = float(naive[name].mean())
    return metrics | {"passages": len(passages)}


def relevant(queries: Any, passages: Any, pairs: Sequence[tuple[str, str]]) -> list[set[int]]:
    """For each query, the numbers of its passages."""
    numbers, found = {text: number for number, text in enumerate(passages)}, defaultdict(set)
    for query, passage in pairs:
        found[query].add(numbers[passage])
    return [found[query] for query in queries]


def ranked(queries: Any, passages: Any, wanted: Sequence[set[int]]) -> dict[str, np.ndarray]:
    """Each query's nDCG@10 and recall. The vectors are the rows of dense or sparse matrices."""
    discounts, rows = 1 / np.log2(np.arange(TOP) + 2), []
    # Ties go by a fixed random order: by the file's, a model that tells nothing apart would find the first answers.
    order = np.random.default_rng(0).permutation(passages.shape[0])
    for start in range(0, len(wanted), QUERIES):
        similarities = queries[start : start + QUERIES] @ passages.T
        similarities = similarities.toarray() if hasattr(similarities, "toarray") else similarities
        best = order[np.argsort(-similarities[:, order], axis=1, kind="stable")[:, :TOP]]
        for found, right in zip(best, wanted[start:], strict=False):
            hits = np.isin(found, list(right))
            gain = discounts[: len(hits)] @ hits / discounts[: len(right)].sum()
            rows.append([gain, hits[0] / len(right), hits.sum() / len(right)])
    return dict(zip(("ndcg_10", "recall_1", "recall_10"), np.array(rows).T, strict=True))


def _tf_idf(texts: Sequence[str]) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    return TfidfVectorizer(token_pattern=r"\w+|[^\w\s]", sublinear_tf=True).fit_transform(texts)


def _pearson(truth: np.ndarray, guess: np.ndarray) -> float:
    """0 where either side is constant."""
    return float(np.corrcoef(truth, guess)[0, 1]) if np.ptp(truth) and np.ptp(guess) else 0.0


def spearman(truth: np.ndarray, guess: np.ndarray) -> float:
    from scipy import stats

    return _pearson(stats.rankdata(truth), stats.rankdata(guess))


def _f1(hits: float, wanted_and_given: float) -> float:
    return float(2 * hits / max(1, wanted_and_given))


def _macro_f1(hits: np.ndarray, wanted_and_given: np.ndarray) -> float:
    """Over the classes that occur, as a label or as an answer."""
    occur = wanted_and_given > 0
    return float((2 * hits[occur] / wanted_and_given[occur]).mean()) if occur.any() else 0.0


def of_counts(hits: int, wanted: int, given: int) -> Metrics:
    """One class's scores."""
    shares = {"precision": hits / max(1, given), "recall": hits / max(1, wanted), "f1": _f1(hits, wanted + given)}
    return shares | {"support": wanted}


def _per_class(truths: Sequence[str], guesses: Sequence[str]) -> Metrics:
    wanted, given = Counter(truths), Counter(guesses)
    hits = Counter(truth for truth, guess in zip(truths, guesses, strict=True) if truth == guess)
    return {name: of_counts(hits[name], wanted[name], given[name]) for name in sorted(wanted | given)}
