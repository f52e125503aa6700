"""Agreement between two tumour proportion scores (TPS), in percent."""

from dataclasses import dataclass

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

CUTOFFS = (1, 50)
GROUPS = ("<1%", "1-49%", "≥50%")


@dataclass(frozen=True)
class Agreement:
    kappa: Estimate
    """Cohen's unweighted κ on the three clinical groups."""
    lin_ccc_grouped: Estimate
    """Lin's concordance coefficient on the groups, numbered 0, 1 and 2."""
    lin_ccc: Estimate
    """Lin's concordance coefficient on the percentages."""
    table: np.ndarray
    """(3, 3) counts, by predicted group and reference group."""


def assign_tps_group(tps: ArrayLike) -> np.ndarray:
    """Indices into GROUPS. A score on a cut-off belongs to the higher group."""
    return np.digitize(np.asarray(tps, float), CUTOFFS)


def tps_agreement(reference: ArrayLike, predicted: ArrayLike, patients: ArrayLike | None = None) -> Agreement:
    """The patient bootstrap is unstratified, since κ depends on the group sizes. Undefined values are NaN."""
    reference_tps, scores = _validate_percentages(reference, predicted)
    true_group, group = assign_tps_group(reference_tps), assign_tps_group(scores)
    weights = draw_bootstrap_weights(np.zeros(len(reference_tps)), patients)
    total = weights.sum(axis=1)
    tables = (weights @ np.eye(9)[3 * group + true_group]).reshape(-1, 3, 3)
    observed = np.trace(tables, axis1=1, axis2=2) / total
    expected = (tables.sum(axis=1) * tables.sum(axis=2)).sum(axis=1) / total**2
    # At perfect agreement the bootstrap is degenerate, so use the chance-corrected Wilson bound.
    lower_bound = divide_or_nan(
        compute_proportion_interval(np.ones(1), _count_patients(reference_tps, patients)).low - expected[:1],
        1 - expected[:1],
    )

    def build_estimate(values: np.ndarray) -> Estimate:
        return (
            Estimate(1.0, max(-1.0, float(lower_bound[0])), 1.0)
            if values[0] == 1
            else compute_percentile_interval(values)
        )

    return Agreement(
        kappa=build_estimate(divide_or_nan(observed - expected, 1 - expected)),
        lin_ccc_grouped=build_estimate(_compute_concordance(true_group, group, weights)),
        lin_ccc=build_estimate(_compute_concordance(reference_tps, scores, weights)),
        table=tables[0].astype(int),
    )


def estimate_cutoff_rates(
    reference: ArrayLike, predicted: ArrayLike, cutoff: float, patients: ArrayLike | None = None
) -> dict[str, Estimate]:
    """Sensitivity, specificity and F1 for a TPS at or above `cutoff`."""
    positive, predicted_positive = (values >= cutoff for values in _validate_percentages(reference, predicted))
    weights = draw_bootstrap_weights(positive, patients)

    def estimate_rate(successes: np.ndarray, trials: np.ndarray) -> Estimate:
        patient_count = _count_patients(positive, patients, mask=trials > 0)
        return compute_proportion_interval(divide_or_nan(weights @ successes, weights @ trials), patient_count)

    return {
        "sensitivity": estimate_rate(positive & predicted_positive, positive),
        "specificity": estimate_rate(~positive & ~predicted_positive, ~positive),
        "f1": estimate_rate(2 * (positive & predicted_positive), positive.astype(int) + predicted_positive),
    }


def _compute_concordance(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Lin's coefficient for each resample: 1 - E[(x - y)²] / (E[x²] + E[y²] - 2 E[x] E[y])."""
    x, y = x - x[0], y - x[0]  # constant inputs become exact zeros
    mean_x, mean_y, squares, difference = (
        weights @ values / weights.sum(axis=1) for values in (x, y, x**2 + y**2, (x - y) ** 2)
    )
    return 1 - divide_or_nan(difference, squares - 2 * mean_x * mean_y)


def _count_patients(rows: np.ndarray, patients: ArrayLike | None, mask: np.ndarray | slice = slice(None)) -> int:
    return len(np.unique((np.arange(len(rows)) if patients is None else np.asarray(patients))[mask]))


def _validate_percentages(reference: ArrayLike, predicted: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    reference_tps, scores = np.asarray(reference, float), np.asarray(predicted, float)
    if reference_tps.ndim != 1 or reference_tps.shape != scores.shape or not reference_tps.size:
        raise InputError(
            f"There are {reference_tps.size} reference and {scores.size} predicted scores. Expected equal counts."
        )
    if not ((reference_tps >= 0) & (reference_tps <= 100) & (scores >= 0) & (scores <= 100)).all():
        raise InputError("A TPS is a percentage from 0 to 100. Remove slides without a TPS.")
    return reference_tps, scores
