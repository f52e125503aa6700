"""Arrays in, estimates with intervals out."""

from pdl1lib.stats.agreement import tps_agreement
from pdl1lib.stats.bootstrap import Estimate
from pdl1lib.stats.classification import (
    METRICS,
    Comparison,
    compare_auc,
    compute_auc,
    encode_strata,
    estimate_auc,
    estimate_classification_metrics,
    estimate_proportion,
    estimate_within_group_auc,
    find_comparable_rows,
)
from pdl1lib.stats.correlation import compute_percentiles
from pdl1lib.stats.decisions import ThresholdCalibrator, estimate_brier_score, find_youden_threshold
from pdl1lib.stats.roc import compute_roc_curve

__all__ = [
    "METRICS",
    "Comparison",
    "Estimate",
    "ThresholdCalibrator",
    "compare_auc",
    "compute_auc",
    "compute_percentiles",
    "compute_roc_curve",
    "encode_strata",
    "estimate_auc",
    "estimate_brier_score",
    "estimate_classification_metrics",
    "estimate_proportion",
    "estimate_within_group_auc",
    "find_comparable_rows",
    "find_youden_threshold",
    "tps_agreement",
]
