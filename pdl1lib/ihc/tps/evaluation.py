"""Tables that compare predicted TPS with a reference.

`scores` has a row a slide, with patient_id, reference, reference_width, tps and tps_macro.
"""

from dataclasses import asdict, replace

import numpy as np
import pandas as pd
from sklearn.metrics import roc_curve

from pdl1lib.stats import Estimate, estimate_auc, find_youden_threshold
from pdl1lib.stats.agreement import CUTOFFS, Agreement, assign_tps_group, estimate_cutoff_rates, tps_agreement

METHODS = {"tps": "Dual-scale", "tps_macro": "Macro only"}
WIDEST_EXACT = 10  # a reference range of more percentage points than this only gives the group


def compare_methods(scores: pd.DataFrame) -> dict[str, Agreement]:
    """Each method's agreement. Lin's coefficient on percentages is NaN if a reference is a wide range."""
    results = {
        name: tps_agreement(scores.reference, scores[column], scores.patient_id) for column, name in METHODS.items()
    }
    if (scores.reference_width > WIDEST_EXACT).any():
        return {name: replace(result, lin_ccc=Estimate(np.nan, np.nan, np.nan)) for name, result in results.items()}
    return results


def build_agreement_table(results: dict[str, Agreement]) -> pd.DataFrame:
    """method, measure, estimate, low, high."""
    return pd.DataFrame(
        {"method": name, "measure": measure} | asdict(getattr(result, measure))
        for measure in ("kappa", "lin_ccc_grouped", "lin_ccc")
        for name, result in results.items()
    )


def build_cutoff_table(scores: pd.DataFrame) -> pd.DataFrame:
    """cutoff, method, measure, estimate, low, high, for sensitivity, specificity and F1."""
    return pd.DataFrame(
        {"cutoff": cutoff, "method": name, "measure": measure} | asdict(value)
        for cutoff in CUTOFFS
        for column, name in METHODS.items()
        for measure, value in estimate_cutoff_rates(scores.reference, scores[column], cutoff, scores.patient_id).items()
    )


def build_roc_tables(scores: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Dual-scale ROC curves, and their AUCs and Youden points, at cut-offs with slides on both sides."""
    curves, points = [], []
    for cutoff in CUTOFFS:
        above = (scores.reference >= cutoff).to_numpy()
        if above.all() or not above.any():
            continue
        false_rates, true_rates, _ = roc_curve(above, scores.tps)
        curves += [(cutoff, true, 1 - false) for true, false in zip(true_rates, false_rates, strict=True)]
        area, youden = estimate_auc(above, scores.tps, scores.patient_id), find_youden_threshold(above, scores.tps)
        called = scores.tps.to_numpy() >= youden
        points.append(
            (
                cutoff,
                area.estimate,
                area.low,
                area.high,
                youden,
                called[above].mean(),
                1 - called[~above].mean(),
            )
        )
    rates = ["sensitivity", "specificity"]
    return (
        pd.DataFrame(curves, columns=["cutoff", *rates]),
        pd.DataFrame(points, columns=["cutoff", "auc", "auc_low", "auc_high", "youden_tps", *rates]),
    )


def find_misclassified_slides(scores: pd.DataFrame) -> np.ndarray:
    """Whether each slide's dual-scale score is in another clinical group than its reference."""
    return assign_tps_group(scores.tps) != assign_tps_group(scores.reference)
