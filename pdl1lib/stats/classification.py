"""AUC and threshold metrics with patient-bootstrap intervals.

Scores and predictions have shape (n,), or (repeats, n) for the mean of a metric over repeated trainings.
With `strata` (n,), such as cancer types, an AUC is the mean of the within-stratum AUCs, weighted by stratum size, and
the bootstrap draws within stratum and class. A stratum with one class has no AUC and gets no weight.
"""

from dataclasses import astuple, dataclass

import numpy as np
from numpy.typing import ArrayLike

from pdl1lib.errors import InputError
from pdl1lib.stats.bootstrap import (
    Estimate,
    compute_percentile_interval,
    compute_proportion_interval,
    divide_or_nan,
    draw_bootstrap_weights,
)

METRICS = ("auc", "accuracy", "sensitivity", "specificity", "precision", "f1", "mcc")
MIN_CLASS_SIZE = 5  # with fewer patients in a class, the bootstrap interval is far too narrow


@dataclass(frozen=True)
class Comparison:
    """A paired difference in AUC."""

    difference: Estimate
    smaller_class: int

    @property
    def verdict(self) -> str:
        if self.smaller_class < MIN_CLASS_SIZE:
            return "cannot tell"
        if self.difference.low > 0:
            return "better"
        return "worse" if self.difference.high < 0 else "cannot tell"


def estimate_auc(
    labels: ArrayLike, scores: ArrayLike, patients: ArrayLike | None = None, strata: ArrayLike | None = None
) -> Estimate:
    """Area under the ROC curve. With `patients`, the bootstrap keeps each patient's rows together."""
    positive, score_matrix = validate_labels_and_scores(labels, scores)
    codes = encode_strata(strata, len(positive))
    return _estimate_weighted_auc(
        positive, score_matrix, draw_bootstrap_weights(2 * codes + positive, patients), codes, patients
    )


def compute_auc(labels: ArrayLike, scores: ArrayLike, strata: ArrayLike | None = None) -> float:
    """The AUC without an interval, for learning curves and tile-level data."""
    positive, score_matrix = validate_labels_and_scores(labels, scores)
    return float(
        _compute_mean_auc(positive, score_matrix, np.ones((1, len(positive))), encode_strata(strata, len(positive)))[0]
    )


def compare_auc(
    labels: ArrayLike, scores: ArrayLike, reference: ArrayLike, strata: ArrayLike | None = None
) -> Comparison:
    """The AUC of `scores` minus that of `reference`, on the same resamples of the same patients."""
    positive, score_matrix = validate_labels_and_scores(labels, scores)
    codes = encode_strata(strata, len(positive))
    weights = draw_bootstrap_weights(2 * codes + positive)
    reference_auc = _compute_mean_auc(*validate_labels_and_scores(labels, reference), weights, codes)
    paired = compute_percentile_interval(_compute_mean_auc(positive, score_matrix, weights, codes) - reference_auc)
    if paired.low == paired.high:  # degenerate bootstrap, as when both AUCs are 1: combine the marginal intervals
        first, second = estimate_auc(labels, scores, strata=strata), estimate_auc(labels, reference, strata=strata)
        paired = Estimate(paired.estimate, first.low - second.high, first.high - second.low)
    return Comparison(paired, _count_minority_class(positive, codes))


def estimate_within_group_auc(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike, strata: ArrayLike | None = None
) -> tuple[Estimate, int]:
    """The AUC over positive-negative pairs within one group and stratum, and the number of such pairs."""
    positive, score_matrix = validate_labels_and_scores(labels, scores)
    codes, group_codes = encode_strata(strata, len(positive)), encode_strata(groups, len(positive))
    weights = draw_bootstrap_weights(2 * codes + positive)
    concordant, pairs = np.zeros((2, codes.max() + 1, len(weights)))
    for stratum, group in np.unique(np.c_[codes, group_codes], axis=0):
        rows = (codes == stratum) & (group_codes == group)
        group_concordant, group_pairs = _count_concordant_pairs(positive[rows], score_matrix[0, rows], weights[:, rows])
        concordant[stratum] += group_concordant
        pairs[stratum] += group_pairs
    pair_count = int(pairs[:, 0].sum())
    effective_size = min(_count_minority_class(positive, codes), pair_count)
    return compute_proportion_interval(
        _average_strata(divide_or_nan(concordant, pairs), codes), effective_size
    ), pair_count


def estimate_classification_metrics(
    labels: ArrayLike, scores: ArrayLike, predictions: ArrayLike, strata: ArrayLike | None = None
) -> dict[str, Estimate]:
    """All METRICS, given one row per patient. Metrics other than the AUC pool the counts of all strata."""
    positive, score_matrix = validate_labels_and_scores(labels, scores)
    predicted = validate_labels_and_scores(labels, predictions)[1].T.astype(bool)
    codes = encode_strata(strata, len(positive))
    weights = draw_bootstrap_weights(2 * codes + positive)
    actual, positive_count, negative_count = positive[:, None], positive.sum(), (~positive).sum()
    tp, fp = weights @ (predicted & actual), weights @ (predicted & ~actual)
    metrics = {
        name: compute_proportion_interval(values.mean(axis=1), trials[0].mean())
        for name, (values, trials) in _compute_rates(tp, fp, positive_count, negative_count).items()
    }
    # Constant predictions make the bootstrap degenerate. Each metric is monotonic in sensitivity and specificity,
    # so its bounds follow from theirs.
    sensitivity_bounds, specificity_bounds = (
        np.array([metrics[name].low, metrics[name].high]) for name in ("sensitivity", "specificity")
    )
    for name, (bounds, _) in _compute_rates(
        positive_count * sensitivity_bounds, negative_count * (1 - specificity_bounds), positive_count, negative_count
    ).items():
        if np.isclose(metrics[name].low, metrics[name].high):
            metrics[name] = Estimate(metrics[name].estimate, *bounds.tolist())
    mcc = Estimate(*(2 * value - 1 for value in astuple(metrics["mcc"])))
    return {"auc": _estimate_weighted_auc(positive, score_matrix, weights, codes, None)} | metrics | {"mcc": mcc}


def _compute_rates(
    tp: np.ndarray, fp: np.ndarray, positive_count: int, negative_count: int
) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Each metric scaled to [0, 1], and its number of trials."""
    fn, tn = positive_count - tp, negative_count - fp
    total = tp + fn + fp + tn
    correlation = np.nan_to_num(
        divide_or_nan(tp * tn - fp * fn, np.sqrt((tp + fp) * (tn + fn) * positive_count * negative_count))
    )
    return {
        "accuracy": (divide_or_nan(tp + tn, total), total),
        "sensitivity": (divide_or_nan(tp, tp + fn), tp + fn),
        "specificity": (divide_or_nan(tn, tn + fp), tn + fp),
        "precision": (divide_or_nan(tp, tp + fp), tp + fp),
        "f1": (divide_or_nan(2 * tp, 2 * tp + fp + fn), tp + fp + fn),
        "mcc": ((correlation + 1) / 2, total),
    }


def estimate_proportion(flags: ArrayLike) -> Estimate:
    """The fraction of `flags` that are true, given one per patient."""
    values = np.asarray(flags, float)
    return compute_proportion_interval(
        draw_bootstrap_weights(np.zeros(len(values))) @ values / len(values), len(values)
    )


def validate_labels_and_scores(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Labels as booleans (n,) and scores as floats (repeats, n), or an error."""
    label_array, score_matrix = np.asarray(labels), np.atleast_2d(np.asarray(scores, float))
    if label_array.ndim != 1 or score_matrix.shape[1] != len(label_array):
        raise InputError(
            f"There are {label_array.size} labels and {score_matrix.shape[1]} scores. Expected one of each per sample."
        )
    if set(label_array.tolist()) != {0, 1}:
        unique_labels = sorted(set(map(str, label_array.tolist())))[:5]
        raise InputError(f"Labels must be 0 and 1, with both present, but they are {unique_labels}.")
    if not np.isfinite(score_matrix).all():
        raise InputError("Some scores are missing or infinite. Remove those samples first.")
    return label_array.astype(bool), score_matrix


def encode_strata(strata: ArrayLike | None, row_count: int) -> np.ndarray:
    """Each row's stratum index. Rows with a missing value form one stratum, as do all rows if `strata` is None."""
    if strata is None:
        return np.zeros(row_count, int)
    return np.unique(np.asarray(strata).astype(str), return_inverse=True)[1]


def find_comparable_rows(labels: ArrayLike, strata: ArrayLike | None) -> np.ndarray:
    """Boolean mask of the rows whose stratum contains both classes: those that enter the AUC."""
    positive = np.asarray(labels, bool)
    codes = encode_strata(strata, len(positive))
    return np.isin(codes, np.intersect1d(codes[positive], codes[~positive]))


def _count_minority_class(positive: np.ndarray, codes: np.ndarray, patients: ArrayLike | None = None) -> int:
    units = np.arange(len(positive)) if patients is None else np.asarray(patients)
    comparable = find_comparable_rows(positive, codes)
    return min(len(np.unique(units[comparable & in_class])) for in_class in (positive, ~positive))


def _estimate_weighted_auc(
    positive: np.ndarray, score_matrix: np.ndarray, weights: np.ndarray, codes: np.ndarray, patients: ArrayLike | None
) -> Estimate:
    aucs = _compute_mean_auc(positive, score_matrix, weights, codes)
    return compute_proportion_interval(aucs, _count_minority_class(positive, codes, patients))


def _compute_mean_auc(
    positive: np.ndarray, score_matrix: np.ndarray, weights: np.ndarray, codes: np.ndarray
) -> np.ndarray:
    aucs = [
        np.mean(
            [
                divide_or_nan(*_count_concordant_pairs(positive[rows], scores[rows], weights[:, rows]))
                for scores in score_matrix
            ],
            axis=0,
        )
        for rows in (codes == stratum for stratum in range(codes.max() + 1))
    ]
    return _average_strata(np.array(aucs), codes)


def _average_strata(aucs: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Mean over axis 0 of `aucs` (strata, resamples), weighted by stratum size and skipping NaN."""
    if len(aucs) == 1:
        return aucs[0]
    sizes = np.bincount(codes)[:, None] * np.isfinite(aucs)
    return divide_or_nan((sizes * np.nan_to_num(aucs)).sum(axis=0), sizes.sum(axis=0))


def _count_concordant_pairs(
    positive: np.ndarray, scores: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Per resample: the Mann-Whitney U statistic (ties count half) and the number of positive-negative pairs."""
    negatives = np.flatnonzero(~positive)
    negatives = negatives[np.argsort(scores[negatives])]
    cumulative = np.zeros((len(weights), len(negatives) + 1))
    np.cumsum(weights[:, negatives], axis=1, out=cumulative[:, 1:])
    below = cumulative[:, np.searchsorted(scores[negatives], scores[positive], "left")]
    at_or_below = cumulative[:, np.searchsorted(scores[negatives], scores[positive], "right")]
    positive_weights = weights[:, positive]
    return (positive_weights * (below + at_or_below)).sum(axis=1) / 2, positive_weights.sum(axis=1) * cumulative[:, -1]
