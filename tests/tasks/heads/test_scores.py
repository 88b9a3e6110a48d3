"""Each score against its usual library."""

import numpy as np
import pytest
import torch
from scipy import stats
from seqeval.metrics import f1_score as entity_f1
from sklearn import linear_model, metrics

from stillhouse.tasks.heads import regression, scores

approx = pytest.approx


@pytest.fixture
def random():
    return np.random.default_rng(1)


def test_class_scores(random):
    truths = random.choice(["a", "b", "c"], 300, p=[0.6, 0.3, 0.1]).tolist()
    guesses = [truth if random.random() < 0.7 else str(random.choice(["a", "d"])) for truth in truths]
    found = scores.class_scores(truths, guesses, [0.95] * 300)
    accuracy = metrics.accuracy_score(truths, guesses)
    assert found["accuracy"] == approx(accuracy) and found["calibration_error"] == approx(0.95 - accuracy)
    assert found["f1"] == approx(metrics.f1_score(truths, guesses, average="macro"))
    assert found["baseline_f1"] == approx(metrics.f1_score(truths, ["a"] * 300, average="macro"))
    assert found["baseline_accuracy"] == truths.count("a") / 300
    assert found["confusion"]["b"]["d"] == metrics.confusion_matrix(truths, guesses)[1, 3]
    assert found["per_class"]["c"]["support"] == truths.count("c")
    half = 1.96 * np.sqrt(accuracy * (1 - accuracy) / 300)
    assert found["accuracy_interval"] == approx([accuracy - half, accuracy + half], abs=0.006)
    assert found["f1_interval"][0] < found["f1"] < found["f1_interval"][1]


def test_multi_label_scores(random):
    truth, probabilities = random.random((50, 3)) < 0.4, random.random((50, 3))
    found = scores.multi_label_scores("xyz", truth, probabilities)
    assert found["accuracy"] == approx(metrics.accuracy_score(truth, probabilities > 0.5))
    assert found["f1"] == approx(metrics.f1_score(truth, probabilities > 0.5, average="macro"))
    assert found["micro_f1"] == approx(metrics.f1_score(truth, probabilities > 0.5, average="micro"))


def test_tags_are_scored_by_entity_if_they_name_any(random):
    tags = ["O", "O", "B-x", "I-x", "B-y", "I-y"]
    truths, guesses = ([random.choice(tags, 6).tolist() for _ in range(40)] for _ in range(2))
    found = scores.tag_scores([["w"] * 6] * 40, truths, guesses)
    assert found["f1"] == approx(entity_f1(truths, guesses)) and found["baseline_f1"] == 0

    truths, guesses = ([random.choice([*"(.)"], 6).tolist() for _ in range(40)] for _ in range(2))
    found = scores.tag_scores([["A"] * 6] * 40, truths, guesses)
    assert found["f1"] == approx(metrics.f1_score(np.ravel(truths), np.ravel(guesses), average="macro"))


def test_number_scores(random):
    truth = random.integers(0, 6, 80).astype(float)
    guess = truth + random.normal(size=80)
    found = scores.number_scores(truth, guess)
    assert found["spearman"] == approx(stats.spearmanr(truth, guess)[0])
    assert found["pearson"] == approx(stats.pearsonr(truth, guess)[0])
    assert found["rmse"] == approx(metrics.root_mean_squared_error(truth, guess))
    assert (found["baseline_spearman"], found["baseline_rmse"]) == (0, approx(truth.std()))


def test_retrieval_scores(random):
    queries = {f"about {n % 30} ?{n}": random.normal(size=4) for n in range(40)}
    passages = {f"text {n}": random.normal(size=4) for n in range(30)}
    pairs = [(query, f"text {n % 30}") for n, query in enumerate(queries)] + [("about 0 ?0", "text 7")]
    relevance = [[(query, passage) in pairs for passage in passages] for query in queries]
    similarities = np.stack([*queries.values()]) @ np.stack([*passages.values()]).T
    found = scores.retrieval_scores(queries, passages, pairs)
    assert found["ndcg_10"] == approx(metrics.ndcg_score(relevance, similarities, k=10))
    assert found["baseline_ndcg_10"] > 0.9  # a query and its passage share a number


@pytest.mark.parametrize("mean", [2, 40])
def test_the_heads_regression_is_scikit_learns(random, monkeypatch, mean):
    """Beside a large mean, the features' length sets the scale, and not their spread."""
    monkeypatch.setattr(regression, "PENALTIES", (0.5,))
    classes = np.arange(60) % 3
    features = mean + 3 * (random.normal(size=(60, 5)) + np.eye(5)[classes])

    def loss(logits, targets):
        return torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    weight, bias = regression.fit_head(torch.tensor(features), torch.eye(3)[classes], loss, has_bias=True)
    spread, length = np.sqrt(features.var(0).sum()), np.sqrt(np.square(features).sum(1).mean())
    scaled = (features - features.mean(0)) / (spread if mean == 2 else regression.LEAST_SPREAD * length)
    wanted = linear_model.LogisticRegression(C=2).fit(scaled, classes).predict_proba(scaled)
    assert (torch.tensor(features).float() @ weight.T + bias).softmax(-1).numpy() == approx(wanted, abs=5e-3)
