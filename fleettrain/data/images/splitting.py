"""Choosing the rows for validation."""

import numpy as np


def held_out(labels: np.ndarray, fraction: float, rng: np.random.Generator) -> np.ndarray:
    """Marks `fraction` of the rows, and of each class as nearly as can be, but never all of one."""
    if labels.ndim == 2:  # an image with several labels counts for the rarest
        labels = np.where(labels > 0, labels.sum(axis=0), np.inf).argmin(axis=1)
    _, classes, counts = np.unique(labels, return_inverse=True, return_counts=True)
    order = rng.permutation(len(labels))
    order = order[np.argsort(classes[order], kind="stable")]
    ranks = np.empty(len(labels))  # of each row within its class
    ranks[order] = np.arange(len(labels)) - np.repeat(counts.cumsum() - counts, counts)
    # Rows go in the order in which their class falls short of its part.
    shortfall = np.where(ranks + 1 < counts[classes], fraction * counts[classes] - ranks, -np.inf)
    wanted = min(max(round(fraction * len(labels)), 1), len(labels) - len(counts))
    held = np.zeros(len(labels), bool)
    held[np.lexsort((rng.random(len(labels)), -shortfall))[:wanted]] = True
    return held
