"""A divergence from outside the package. Once this file is imported, `loss.divergence=hellinger` selects it."""

from stillhouse.losses.divergences import Divergence


class Hellinger(Divergence, name="hellinger"):
    """The squared Hellinger distance, 1 - sum sqrt(p q)."""

    def __call__(self, log_q, log_p):  # [rows, vocab] -> [rows]
        return 1 - ((log_q + log_p) / 2).exp().sum(-1)
