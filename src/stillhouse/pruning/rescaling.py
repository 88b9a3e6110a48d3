"""Scales a pruned language model's logits to the temperature at which they are nearest to the teacher's.

The model knows less than before and is as sure as before. Its last norm takes the factor, so greedy text is unchanged.
"""

from contextlib import ExitStack
from typing import Any

from torch import nn

from stillhouse.pruning.calibration import Calibration

FACTORS = [percent / 100 for percent in range(100, 68, -2)]


def rescale(student: Any, calibration: Calibration) -> float:
    """Changes the student, and returns the factor: 1 where no other is better."""
    predictor, reference = calibration.predictor, calibration.reference()
    predictions = [predictor(student, batch) for batch in calibration.batches]
    damages = {
        factor: predictor.damage(reference, ((factor * rows).log_softmax(-1) for rows in predictions))
        for factor in FACTORS
    }
    factor = min(damages, key=damages.__getitem__)
    if factor == 1 or (norm := _last_norm(student, calibration)) is None:
        return 1.0
    old = {name: weight.data for name, weight in norm.named_parameters()}
    for offset in (0, 1):  # Gemma's norms multiply by 1 + weight
        for name, weight in norm.named_parameters():
            weight.data = factor * (old[name] + offset) - offset if name == "weight" else factor * old[name]
        damage = predictor.damage(reference, (predictor(student, batch) for batch in calibration.batches))
        if damage < (damages[1] + damages[factor]) / 2:
            return factor
    for name, weight in norm.named_parameters():
        weight.data = old[name]
    return 1.0


def _last_norm(model: Any, calibration: Calibration) -> nn.Module | None:
    ran: list[nn.Module] = []
    with ExitStack() as held:
        for module in model.modules():
            if type(module).__name__.endswith("Norm"):
                held.enter_context(module.register_forward_pre_hook(lambda norm, _: ran.append(norm)))
        calibration.predictor(model, calibration.batches[0])
    return ran[-1] if ran else None
