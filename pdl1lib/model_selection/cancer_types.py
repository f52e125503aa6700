"""Carrying each patient's cancer type into tables of predictions, so that every AUC is within type."""

import pandas as pd

from pdl1lib import stats
from pdl1lib.errors import InputError


def attach_cancer_types(patients: pd.DataFrame, slides: pd.DataFrame) -> pd.DataFrame:
    """`patients` with a `cancer_type` column, if `slides` has several types."""
    if count_cancer_types(slides) < 2:
        return patients
    return patients.assign(cancer_type=patients["patient_id"].map(slides.groupby("patient_id")["cancer_type"].first()))


def count_cancer_types(table: pd.DataFrame) -> int:
    return table["cancer_type"].nunique() if "cancer_type" in table else 0


def check_auc_defined(slides: pd.DataFrame, cohort_name: str) -> None:
    """Raise InputError unless at least one cancer type has patients of both classes."""
    if not stats.find_comparable_rows(slides["label"], slides.get("cancer_type")).any():
        raise InputError(
            f"In {cohort_name}, no cancer type has both PD-L1 high and low patients, so an AUC would only measure "
            "telling the types apart. Check `threshold` or `positive`, and the `cancer_type` column."
        )


def describe_auc(patients: pd.DataFrame) -> str:
    """Sentences on how the AUC of these patients is computed. Empty for one cancer type."""
    if count_cancer_types(patients) < 2:
        return ""
    comparable = stats.find_comparable_rows(patients["label"], patients["cancer_type"])
    included, excluded = (patients.loc[rows, "cancer_type"].astype(str) for rows in (comparable, ~comparable))
    text = (
        f"The AUC is computed within each cancer type and averaged, weighted by patients, over {included.nunique()} "
        f"of {included.nunique() + excluded.nunique()} types."
        if len(excluded)
        else f"The AUC is the patient-weighted mean of the AUCs within {included.nunique()} cancer types."
    )
    if len(excluded):
        text += f" It omits {', '.join(sorted(set(excluded)))}, with one class only ({len(excluded)} patients)."
    return f"{text} Sensitivity, specificity and the other metrics count the patients of all types together."
