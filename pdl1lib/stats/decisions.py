"""Decision thresholds and probability calibration, fitted on validation patients."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import minimize
from scipy.special import expit, logit

from pdl1lib.stats.bootstrap import Estimate, compute_percentile_interval, draw_bootstrap_weights
from pdl1lib.stats.classification import validate_labels_and_scores


@dataclass(frozen=True)
class ThresholdCalibrator:
    """A score at or above `threshold` is predicted positive; one below `rule_out` needs no IHC test."""

    threshold: float
    rule_out: float
    slope: float
    intercept: float

    @classmethod
    def fit(cls, labels: ArrayLike, scores: ArrayLike, sensitivity: float) -> "ThresholdCalibrator":
        return cls(
            find_youden_threshold(labels, scores),
            find_rule_out_threshold(labels, scores, sensitivity),
            *_fit_platt_scaling(labels, scores),
        )

    def probability(self, scores: ArrayLike) -> np.ndarray:
        return expit(self.slope * _compute_logits(scores) + self.intercept)


def find_youden_threshold(labels: ArrayLike, scores: ArrayLike) -> float:
    """The threshold that maximises sensitivity + specificity, midway between adjacent scores."""
    positive, (values,) = validate_labels_and_scores(labels, scores)
    unique_scores = np.unique(values)
    thresholds = (unique_scores[:-1] + unique_scores[1:]) / 2 if len(unique_scores) > 1 else unique_scores
    false_negatives = np.searchsorted(np.sort(values[positive]), thresholds)
    true_negatives = np.searchsorted(np.sort(values[~positive]), thresholds)
    youden = (
        true_negatives * positive.sum() - false_negatives * (~positive).sum()
    )  # in integers, so that ties are exact
    best = np.flatnonzero(youden == youden.max())
    return float(thresholds[best[(len(best) - 1) // 2]])


def find_rule_out_threshold(labels: ArrayLike, scores: ArrayLike, sensitivity: float) -> float:
    """The highest threshold that a new positive patient is expected to reach with probability `sensitivity`.

    A new score falls below the k-th lowest of n with probability k / (n + 1). With too few positives
    for any k, the threshold is 0 and rules out nobody.
    """
    positive, (values,) = validate_labels_and_scores(labels, scores)
    rank = int((1 - sensitivity) * (positive.sum() + 1) + 1e-9)
    return float(np.sort(values[positive])[rank - 1]) if rank else 0.0


def estimate_brier_score(labels: ArrayLike, probabilities: ArrayLike) -> Estimate:
    positive, (values,) = validate_labels_and_scores(labels, probabilities)
    return compute_percentile_interval(draw_bootstrap_weights(positive) @ (values - positive) ** 2 / len(values))


def _compute_logits(scores: ArrayLike) -> np.ndarray:
    return logit(np.clip(np.asarray(scores, float), 1e-7, 1 - 1e-7))


def _fit_platt_scaling(labels: ArrayLike, scores: ArrayLike) -> tuple[float, float]:
    """Platt scaling with smoothed targets. The slope is non-negative, so that the ranking is never reversed."""
    positive, (values,) = validate_labels_and_scores(labels, scores)
    positive_count, negative_count = positive.sum(), (~positive).sum()
    targets = np.where(positive, (positive_count + 1) / (positive_count + 2), 1 / (negative_count + 2))
    logits = _compute_logits(values)
    mean, scale = logits.mean(), max(logits.std(), 1e-6)

    def compute_loss(coefficients: np.ndarray) -> float:
        fitted = coefficients[0] * (logits - mean) / scale + coefficients[1]
        return float(np.sum(np.logaddexp(0, fitted) - targets * fitted))

    slope, intercept = minimize(compute_loss, [0.0, 0.0], bounds=[(0, None), (None, None)]).x
    return float(slope / scale), float(intercept - slope * mean / scale)
