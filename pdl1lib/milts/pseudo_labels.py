"""Which tiles inherit their slide's label in an epoch."""

from collections.abc import Callable

import numpy as np

from pdl1lib.models.trainer import UNLABELED

LABELED_FRACTIONS = {"quartile": 0.25, "tertile": 0.35, "median": 0.45}
DEFAULT_LABELED_FRACTION = 0.35

PseudoLabeler = Callable[[np.ndarray, int, float], np.ndarray]


def assign_pseudo_labels(
    probabilities: np.ndarray, label: int, fraction: float = DEFAULT_LABELED_FRACTION
) -> np.ndarray:
    """Targets (n,) from the teacher's `probabilities` (n,) for one slide.

    The top `fraction` of a high slide's tiles, or the bottom `fraction` of a low slide's, get `label`. The others are
    UNLABELED, and take part in the consistency loss only.
    """
    order = np.argsort(-probabilities if label else probabilities, kind="stable")
    targets = np.full(len(order), UNLABELED, np.int8)
    targets[order[: max(1, int(fraction * len(order) + 0.5))]] = label
    return targets
