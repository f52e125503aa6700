"""Tables of results from tables of predictions: patient_id, label, score, prediction and perhaps repeat.

If the predictions have a `cancer_type` column, every AUC and curve is within type.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn.metrics import precision_recall_curve

from pdl1lib import stats
from pdl1lib.cohort import find_column, is_harmless_column
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv
from pdl1lib.model_selection.cancer_types import count_cancer_types

NOT_SUBGROUPS = {"mpp", "label", "expression", "n_tiles", "cancer_type", "given_split"}
SUBGROUP_VALUES = range(2, 9)


def pivot_by_repeat(patients: pd.DataFrame, column: str) -> np.ndarray:
    """(repeats, patients), with patients in the order of their ids."""
    table = patients if "repeat" in patients else patients.assign(repeat=0)
    return table.pivot(index="repeat", columns="patient_id", values=column).to_numpy()


def get_cancer_types(patients: pd.DataFrame) -> np.ndarray | None:
    """The strata for the columns of `pivot_by_repeat`."""
    return pivot_by_repeat(patients, "cancer_type")[0] if "cancer_type" in patients else None


def estimate_auc(patients: pd.DataFrame) -> stats.Estimate:
    return stats.estimate_auc(patients["label"], patients["score"], strata=patients.get("cancer_type"))


def estimate_metrics(patients: pd.DataFrame) -> pd.DataFrame:
    """metric, estimate, low and high; the mean over repeats where there are several."""
    columns = (
        pivot_by_repeat(patients, "label")[0],
        pivot_by_repeat(patients, "score"),
        pivot_by_repeat(patients, "prediction"),
    )
    estimates = stats.estimate_classification_metrics(*columns, get_cancer_types(patients))
    return pd.DataFrame([{"metric": metric} | asdict(value) for metric, value in estimates.items()])


def evaluate_predictions(predictions: pd.DataFrame | Path | str) -> pd.DataFrame:
    """`estimate`, `low` and `high` by metric, from the test rows of a predictions.csv or of its DataFrame."""
    table = predictions if isinstance(predictions, pd.DataFrame) else read_csv(Path(predictions))
    if missing := [name for name in ("patient_id", "split", "label", "score", "prediction") if name not in table]:
        raise InputError(
            f"`predictions` lacks the column {missing[0]}; expected the columns of a run's predictions.csv."
        )
    test = table[table["split"] == "test"]
    if test["label"].nunique() < 2 or test.duplicated(list({"patient_id", "repeat"} & set(test))).any():
        raise InputError(
            f"`predictions` has {len(test)} test rows; expected one for each patient, with labels 0 and 1."
        )
    return estimate_metrics(test).set_index("metric")


def compare_predictions(patients: pd.DataFrame, reference: pd.DataFrame) -> stats.Comparison:
    """The paired ΔAUC between two methods' predictions for the same patients."""
    scores = pivot_by_repeat(patients, "score"), pivot_by_repeat(reference, "score")
    return stats.compare_auc(pivot_by_repeat(patients, "label")[0], *scores, get_cancer_types(patients))


def convert_metrics_to_json(metrics: pd.DataFrame) -> dict[str, Any]:
    return metrics.set_index("metric")[["estimate", "low", "high"]].to_dict("index")


def compute_roc_points(patients: pd.DataFrame) -> pd.DataFrame:
    columns = patients["label"], patients["score"], patients.get("cancer_type")
    x, y = stats.compute_roc_curve(*columns)
    return pd.DataFrame({"curve": "roc", "x": x, "y": y, "auc": stats.compute_auc(*columns)})


def compute_curve_points(patients: pd.DataFrame) -> pd.DataFrame:
    """With several cancer types, precision is that of the mean ROC curve at the cohort's prevalence."""
    roc = compute_roc_points(patients)
    if count_cancer_types(patients) > 1:
        called, prevalence = roc[roc["y"] > 0][::-1], patients["label"].mean()
        recall = called["y"]
        precision = prevalence * recall / (prevalence * recall + (1 - prevalence) * called["x"])
    else:
        precision, recall, _ = precision_recall_curve(patients["label"], patients["score"])
    return pd.concat([roc, pd.DataFrame({"curve": "precision_recall", "x": recall, "y": precision})])


def compute_confusion_matrix(patients: pd.DataFrame) -> np.ndarray:
    """Counts by true class (rows) and call (columns)."""
    return np.bincount(2 * patients["label"] + patients["prediction"], minlength=4).reshape(2, 2)


def iterate_subgroups(
    patients: pd.DataFrame, slides: pd.DataFrame, columns: Sequence[str] | None, strict: bool = True
) -> Iterator[tuple[str, str, pd.DataFrame]]:
    """(column, value, its patients' rows). A patient whose slides differ in a column is in `mixed`.

    The values reach the report, so the default `columns` are only those of a known harmless kind.
    """
    if columns is None:
        columns = [
            name
            for name in slides.columns.difference(NOT_SUBGROUPS, sort=False)
            if slides[name].nunique() in SUBGROUP_VALUES and is_harmless_column(name, slides[name])
        ]
    for name in columns:
        column = find_column(slides, name)
        if column is None and strict:
            raise InputError(f"`evaluation.subgroups` names {name}, which the slide table lacks: {list(slides)}.")
        if column is not None:
            values = slides[column].mask(slides[column] == "").groupby(slides["patient_id"])
            groups = values.first().mask(values.nunique() > 1, "mixed")
            for value, rows in patients.groupby(patients["patient_id"].map(groups)):
                yield column, str(value), rows


def group_by_cancer_type(patients: pd.DataFrame) -> list[tuple[str, str, pd.DataFrame]]:
    """As `subgroups`, for the cancer types if there are several."""
    if count_cancer_types(patients) < 2:
        return []
    return [("Cancer type", str(name), rows) for name, rows in patients.groupby("cancer_type")]


def summarize_groups(metrics: pd.DataFrame) -> dict[str, Any]:
    """A table of `estimate_group_metrics` as JSON, by group value."""
    return {
        value: {"n_patients": rows["patients"].iloc[0], "n_high": rows["positives"].iloc[0]}
        | convert_metrics_to_json(rows)
        for value, rows in metrics.groupby("value")
    }


def estimate_group_metrics(groups: Iterable[tuple[str, str, pd.DataFrame]]) -> pd.DataFrame:
    """Every metric for each group. One with a single class has a row with its counts alone."""
    tables = []
    for column, value, rows in groups:
        labels = rows.groupby("patient_id")["label"].first()
        table = estimate_metrics(rows) if labels.nunique() == 2 else pd.DataFrame({"metric": ["auc"]})
        name = f"{column}: {value} ({labels.sum()} of {len(labels)} high)"
        tables.append(table.assign(name=name, column=column, value=value, patients=len(labels), positives=labels.sum()))
    order = ["name", "column", "value", "patients", "positives", "metric", "estimate", "low", "high"]
    return pd.concat([pd.DataFrame(), *tables]).reindex(columns=order)


def describe_flags(slides: pd.DataFrame) -> str:
    """A sentence on how many of the evaluated slides have `flags`. Empty if none has."""
    flagged_count = (slides["flags"].dropna() != "").sum()
    text = f"Unlike the training slides, but kept in the metrics: {flagged_count:,} of {len(slides):,} slides."
    return text if flagged_count else ""


def compute_calibration_bins(patients: pd.DataFrame) -> pd.DataFrame:
    """Observed against predicted, in up to ten groups of at least eight patients."""
    count = int(np.clip(len(patients) // 8, 2, 10))
    groups = patients.groupby(pd.qcut(patients["probability"].rank(method="first"), count, labels=False))
    return pd.DataFrame(
        [
            {"patients": len(rows), "predicted": rows["probability"].mean()}
            | asdict(stats.estimate_proportion(rows["label"]))
            for _, rows in groups
        ]
    )
