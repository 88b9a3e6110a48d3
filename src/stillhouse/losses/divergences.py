"""Divergences between the student's distribution q and the teacher's p.

Each takes `log_q` and `log_p` as [rows, vocab] and returns [rows]. To add one, subclass `Divergence` with a name.
"""

import math
from abc import ABC, abstractmethod
from typing import ClassVar, cast

import torch
from torch import Tensor

from stillhouse.config.schema import Loss
from stillhouse.errors import InputError


class Divergence(ABC):
    named: ClassVar[dict[str, type["Divergence"]]] = {}

    def __init_subclass__(cls, name: str) -> None:
        cls.named[name] = cls

    def __init__(self, settings: Loss) -> None:
        self.settings = settings
        self.state: dict[str, float | None] = {}  # goes into checkpoints; change it in place

    @abstractmethod
    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor: ...

    def advance(self, mean: float, progress: float) -> dict[str, float]:
        """Called after each update with its mean divergence and the share of the run done. Returns metrics to log."""
        return {}


def make_divergence(settings: Loss) -> Divergence:
    if settings.divergence not in Divergence.named:
        raise InputError(f"loss.divergence: '{settings.divergence}' is not one of {', '.join(Divergence.named)}.")
    return Divergence.named[settings.divergence](settings)


def kl(log_a: Tensor, log_b: Tensor) -> Tensor:
    return (log_a.exp() * (log_a - log_b)).sum(-1)


def _mixture(log_a: Tensor, log_b: Tensor, share: float) -> Tensor:
    return torch.logaddexp(log_a + math.log(share), log_b + math.log1p(-share))


class ForwardKL(Divergence, name="forward_kl"):
    """KL(p || q). Hinton et al. 2015."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return kl(log_p, log_q)


class ReverseKL(Divergence, name="reverse_kl"):
    """KL(q || p). Gu et al. 2024."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return kl(log_q, log_p)


class JensenShannon(Divergence, name="jsd"):
    """beta KL(p || m) + (1 - beta) KL(q || m), with m = beta p + (1 - beta) q. Agarwal et al. 2024."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        beta = self.settings.jsd_beta
        log_m = _mixture(log_p, log_q, beta)
        return beta * kl(log_p, log_m) + (1 - beta) * kl(log_q, log_m)


class SkewKL(Divergence, name="skew_kl"):
    """KL(p || alpha p + (1 - alpha) q). Ko et al. 2024."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return kl(log_p, _mixture(log_p, log_q, self.settings.skew_alpha))


class SkewReverseKL(Divergence, name="skew_reverse_kl"):
    """KL(q || alpha q + (1 - alpha) p). Ko et al. 2024."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return kl(log_q, _mixture(log_q, log_p, self.settings.skew_alpha))


class TotalVariation(Divergence, name="tvd"):
    """sum |p - q| / 2. Wen et al. 2023."""

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        return (log_p.exp() - log_q.exp()).abs().sum(-1) / 2


class Taid(Divergence, name="taid"):
    """J = -sum p_t log q, with p_t = softmax((1 - t) detach(student logits) + t teacher logits). Shing et al. 2025.

    It mixes logits: a mixture of detached probabilities would only be forward KL times t.

    After each update but the first, with the constants of `loss.taid`:
        m = beta m + (1 - beta) (J_previous - J) / J_previous
        t = min(end, max(start + (end - start) progress, t + alpha sigmoid(m) (1 - t)))
    """

    def __init__(self, settings: Loss) -> None:
        super().__init__(settings)
        self.state = {"t": settings.taid.start, "momentum": 0.0, "previous": None}

    def __call__(self, log_q: Tensor, log_p: Tensor) -> Tensor:
        t = cast(float, self.state["t"])  # plain arithmetic on it, or each new value would be compiled anew
        target = ((1 - t) * log_q.detach() + t * log_p).softmax(-1)
        return -(target * log_q).sum(-1)

    def advance(self, mean: float, progress: float) -> dict[str, float]:
        taid, previous = self.settings.taid, self.state["previous"]
        used = t = self.state["t"] or 0.0
        momentum = self.state["momentum"] or 0.0
        floor = taid.start + (taid.end - taid.start) * progress
        if not taid.adaptive:
            t = floor
        elif previous is not None:
            momentum = taid.beta * momentum + (1 - taid.beta) * (previous - mean) / (previous + 1e-15)
            sigmoid = (1 + math.tanh(momentum / 2)) / 2
            t = min(taid.end, max(floor, t + taid.alpha * sigmoid * (1 - t)))
        self.state.update(t=t, momentum=momentum, previous=mean)
        return {"taid_t": used}
