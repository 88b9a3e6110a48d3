"""Which labelled rows are held out for validation: the same share of each class."""

import numpy as np

FEW_ROWS = 10  # of a class: with no more than these, each one is needed for training


def stratified(groups: np.ndarray, strata: np.ndarray, share: float) -> np.ndarray:
    """A mask of whole groups, taken in the order of their hashes. A stratum of -1 is not drawn from.

    No class gives up its last group.
    """
    hashes, firsts = np.unique(groups[strata >= 0], return_index=True)
    kinds = strata[strata >= 0][firsts]
    sizes = np.bincount(kinds)
    # Each class gets its whole part, and the rest go to the largest remainders.
    quotas = np.minimum((share * sizes).astype(int), np.maximum(sizes - 1, 0))
    spare = np.flatnonzero(quotas < sizes - 1)
    missing = max(1, round(share * sizes.sum())) - quotas.sum()
    quotas[spare[np.argsort((quotas - share * sizes)[spare], kind="stable")[:missing]]] += 1
    chosen = [hashes[kinds == kind][:quota] for kind, quota in enumerate(quotas)]
    return np.isin(groups, np.concatenate(chosen)) if chosen else np.zeros(len(groups), bool)
