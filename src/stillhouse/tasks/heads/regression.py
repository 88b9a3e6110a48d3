"""A new head's starting weights: a regularised regression on the frozen model's features.

From noise, a head's first gradients damage the pretrained weights (Kumar et al. 2022), and a few rows cannot make up
for that.
"""

from collections.abc import Callable

import torch
from torch import Tensor

# (logits [rows, outputs], targets [rows, outputs]) -> the sum of the rows' losses
RowLoss = Callable[[Tensor, Tensor], Tensor]

PENALTIES = (1.0, 0.1, 0.01)  # on half the squared weights, for features of mean length 1; the loss is a sum
# Of the features' length. A head that magnifies smaller differences would be upset by the body's first update.
LEAST_SPREAD = 0.3
FOLDS, ITERATIONS = 5, 60


def fit_head(features: Tensor, targets: Tensor, loss: RowLoss, has_bias: bool) -> tuple[Tensor, Tensor]:
    """The weight [outputs, width] and the bias [outputs]. The penalty is chosen on a fifth of the rows."""
    features = features.float()
    centre = features.mean(0) if has_bias else torch.zeros(features.shape[1])
    spread, length = (one.square().sum(1).mean().sqrt() for one in (features - features.mean(0), features))
    scale = max(float(spread), LEAST_SPREAD * float(length), 1e-6)
    # The last column stands for the bias.
    inputs = torch.cat([(features - centre) / scale, torch.full((len(features), 1), float(has_bias))], 1)

    held = torch.zeros(len(inputs), dtype=torch.bool)
    held[targets.argmax(1).argsort(stable=True)[FOLDS - 1 :: FOLDS]] = True  # alike in each class
    weights, tried = torch.zeros(targets.shape[1], inputs.shape[1]), []
    for penalty in PENALTIES:
        weights = _minimize(inputs[~held], targets[~held], loss, penalty, weights)
        tried.append((float(loss(inputs[held] @ weights.T, targets[held])), -penalty, weights))
    _, penalty, weights = min(tried, key=lambda one: one[:2])
    weights = _minimize(inputs, targets, loss, -penalty, weights)
    weight = weights[:, :-1] / scale
    return weight, weights[:, -1] - weight @ centre


def _minimize(inputs: Tensor, targets: Tensor, loss: RowLoss, penalty: float, start: Tensor) -> Tensor:
    weights = start.clone().requires_grad_()
    optimizer = torch.optim.LBFGS([weights], max_iter=ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = loss(inputs @ weights.T, targets) + penalty / 2 * weights[:, :-1].square().sum()
        total = (total + min(PENALTIES) / 2 * weights[:, -1].square().sum()) / len(inputs)
        total.backward()
        return total

    optimizer.step(objective)
    return weights.detach()
