"""ROC curves whose area is the stratified AUC."""

import numpy as np
from numpy.typing import ArrayLike

from pdl1lib.stats.classification import encode_strata, find_comparable_rows, validate_labels_and_scores


def compute_roc_curve(
    labels: ArrayLike, scores: ArrayLike, strata: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """False and true positive rates: the vertical average of the strata's curves, weighted by stratum size."""
    from sklearn.metrics import roc_curve  # imported late: `pdl1 predict` does not need scikit-learn

    positive, (values,) = validate_labels_and_scores(labels, scores)
    codes = encode_strata(strata, len(positive))
    masks = [codes == stratum for stratum in np.unique(codes[find_comparable_rows(positive, codes)])]
    curves = [roc_curve(positive[rows], values[rows])[:2] for rows in masks]
    if len(curves) == 1:
        return curves[0]
    grid = np.unique(np.concatenate([fpr for fpr, _ in curves]))
    # At a repeated x, np.interp returns the last y: the top of a vertical step, or its bottom on the reversed curve.
    limits = [np.c_[np.interp(-grid, -fpr[::-1], tpr[::-1]), np.interp(grid, fpr, tpr)] for fpr, tpr in curves]
    return grid.repeat(2), np.average(limits, axis=0, weights=[rows.sum() for rows in masks]).ravel()
