"""The patient bootstrap, as a matrix of weights, so that a statistic is computed once for all resamples."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 2000
Z_95 = 1.959963984540054


@dataclass(frozen=True)
class Estimate:
    """A value and its 95% interval."""

    estimate: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{self.estimate:.2f} (95% CI {self.low:.2f} to {self.high:.2f})"


def draw_bootstrap_weights(strata: ArrayLike, patients: ArrayLike | None = None, seed: int = 0) -> np.ndarray:
    """Resampling counts of shape (1 + RESAMPLE_COUNT, rows). Row 0 is the original sample.

    Stratified cluster bootstrap: patients are resampled within strata, each with all of their rows.
    """
    stratum = np.unique(np.asarray(strata), return_inverse=True)[1]
    if patients is not None:
        patient = np.unique(np.asarray(patients), return_inverse=True)[1]
        has_stratum = np.zeros((patient.max() + 1, stratum.max() + 1), bool)
        has_stratum[patient, stratum] = True
        return draw_bootstrap_weights(np.unique(has_stratum, axis=0, return_inverse=True)[1], seed=seed)[:, patient]

    rng = np.random.default_rng(seed)
    weights = np.ones((1 + RESAMPLE_COUNT, len(stratum)))
    for value in range(stratum.max() + 1):
        rows = np.flatnonzero(stratum == value)
        draws = rng.integers(len(rows), size=(RESAMPLE_COUNT, len(rows)))
        draws += len(rows) * np.arange(RESAMPLE_COUNT)[:, None]
        weights[1:, rows] = np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape)
    return weights


def compute_percentile_interval(values: np.ndarray) -> Estimate:
    """Percentile interval of a statistic computed per row of `draw_bootstrap_weights`, ignoring NaN resamples."""
    resampled = values[1:][np.isfinite(values[1:])]
    if not np.isfinite(values[0]) or len(resampled) == 0:
        return Estimate(float(values[0]), np.nan, np.nan)
    low, high = np.percentile(resampled, [2.5, 97.5])
    return Estimate(float(values[0]), float(low), float(high))


def compute_proportion_interval(values: np.ndarray, trials: float) -> Estimate:
    """As `compute_percentile_interval`, with Wilson's interval at 0 and 1, where the bootstrap is degenerate."""
    margin = float(Z_95**2 / (trials + Z_95**2))
    if values[0] == 0:
        return Estimate(0.0, 0.0, margin)
    if values[0] == 1:
        return Estimate(1.0, 1 - margin, 1.0)
    return compute_percentile_interval(values)


def divide_or_nan(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """NaN where the denominator is zero."""
    return numerator / np.where(denominator == 0, np.nan, denominator)
