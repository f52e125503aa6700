"""Recognising, from its values alone, a covariate that is the label or the expression under another name."""

from collections.abc import Iterator, Mapping

import pandas as pd
from sklearn.metrics import roc_auc_score

from pdl1lib.cohort.cancer_types import rank_within_types

MAX_CORRELATION, MAX_AUC = 0.9, 0.98  # no clinical feature predicts PD-L1 this well
COPY_CORRELATION = 0.99
MIN_PATIENTS, MIN_IN_CLASS = 10, 3


def restates_label(features: Mapping[str, pd.Series], labels: pd.DataFrame) -> bool:
    """Whether one column's `features` rank patients as the label or the expression does, or are a cut of the latter."""
    for rows in _iterate_comparisons(features, labels):
        pairs = ((rows.label, rows.feature), (rows.feature, rows.expression))
        if _compute_correlation(rows) >= MAX_CORRELATION or any(_separates_classes(*pair) for pair in pairs):
            return True
    return False


def copies_expression(features: Mapping[str, pd.Series], labels: pd.DataFrame) -> bool:
    """Whether one of `features` is the expression in other units."""
    return any(_compute_correlation(rows) >= COPY_CORRELATION for rows in _iterate_comparisons(features, labels))


def _iterate_comparisons(features: Mapping[str, pd.Series], labels: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Tables of feature, label and expression: for each feature as it is, and ranked within cancer type."""
    patients = labels.set_index("patient_id")
    candidates = list(features.values())
    if len(candidates) > 1:  # the indicators of one categorical column, ordered by their fraction of high labels
        candidates.append(
            sum(values * patients.label.reindex(values.index[values > 0]).mean() for values in candidates)
        )
    for values in candidates:
        rows = patients.assign(feature=values).dropna(subset="feature")
        if len(rows) < MIN_PATIENTS:
            continue
        yield rows
        if "cancer_type" in rows and rows.cancer_type.nunique() > 1:
            ranks = rank_within_types(rows[["feature", "expression"]], rows.cancer_type)
            yield rows.assign(**ranks)
            yield rows.assign(expression=ranks.expression)


def _compute_correlation(rows: pd.DataFrame) -> float:
    return abs(rows[["feature", "expression"]].corr("spearman").iloc[0, 1])


def _separates_classes(classes: pd.Series, values: pd.Series) -> bool:
    counts = classes.value_counts()
    if len(counts) != 2 or counts.min() < MIN_IN_CLASS or values.isna().any():
        return False
    return abs(roc_auc_score(classes == classes.max(), values) - 0.5) >= MAX_AUC - 0.5
