"""From a slide's patch classes to its tumour proportion score (TPS), with an interval and a review flag."""

import math
from dataclasses import dataclass

import numpy as np

from pdl1lib.stats.agreement import CUTOFFS
from pdl1lib.stats.bootstrap import (
    Estimate,
    compute_percentile_interval,
    compute_proportion_interval,
    divide_or_nan,
    draw_bootstrap_weights,
)

MACRO = ("TP", "TN", "IP", "OT")
MICRO = ("TP1", "TP2", "TP3")
CLASSES = (*MICRO, *MACRO[1:])  # what a patch ends up as
POSITIVE_FRACTION = {"TP1": 1.0, "TP2": 0.5, "TP3": 0.25, "TN": 0.0}  # of the tumour cells in a patch


@dataclass(frozen=True)
class TpsScore:
    """Scores are in percent, and NaN for a slide with no tumour patch."""

    tps: float
    tps_low: float
    tps_high: float
    tps_macro: float
    tumour_patches: int
    review: bool
    flags: str


def score_slide(classes: np.ndarray, positions: np.ndarray, min_tumour_patches: int) -> TpsScore:
    """Score patches from their names in CLASSES (n,) and their integer columns and rows (n, 2)."""
    tumour = np.isin(classes, list(POSITIVE_FRACTION))
    if not tumour.any():
        return TpsScore(math.nan, math.nan, math.nan, math.nan, 0, True, "no tumour found")
    fractions = np.array([POSITIVE_FRACTION[name] for name in classes[tumour]])
    tps = _block_bootstrap(fractions, positions[tumour])
    reasons = [f"only {len(fractions)} tumour patches"] if len(fractions) < min_tumour_patches else []
    reasons += [f"interval spans {cutoff}%" for cutoff in CUTOFFS if tps.low < cutoff <= tps.high]
    macro = 100 * np.count_nonzero(fractions) / len(fractions)
    return TpsScore(tps.estimate, tps.low, tps.high, macro, len(fractions), bool(reasons), "; ".join(reasons))


def _block_bootstrap(fractions: np.ndarray, positions: np.ndarray) -> Estimate:
    """Neighbouring patches are alike, so whole squares of them are resampled, of side n ** (1/4)."""
    side = max(2, round(len(fractions) ** 0.25))
    block = np.unique((positions - positions.min(axis=0)) // side, axis=0, return_inverse=True)[1].ravel()
    positive, patches = np.bincount(block, fractions), np.bincount(block)
    weights = draw_bootstrap_weights(np.zeros(len(patches)))
    tps = compute_percentile_interval(divide_or_nan(100 * (weights @ positive), weights @ patches))
    if len(patches) == 1:
        return Estimate(tps.estimate, 0, 100)
    # Resampling cannot produce a class that was never seen. Leave room for Wilson's bound on the fraction of
    # unseen patches, each of which moves the score by the weakest class's weight.
    unseen = 100 * POSITIVE_FRACTION["TP3"] * compute_proportion_interval(np.zeros(1), len(fractions)).high
    return Estimate(tps.estimate, min(tps.low, 100 - unseen), max(tps.high, unseen))
