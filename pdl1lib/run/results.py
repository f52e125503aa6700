"""Reading the results of many run directories into the tables that `analysis.pan_cancer` summarizes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdl1lib.analysis.pan_cancer import SHOWN_METRICS, assign_groups
from pdl1lib.errors import Pdl1Error
from pdl1lib.files import read_csv, read_json
from pdl1lib.model_selection.cancer_types import count_cancer_types
from pdl1lib.run.provenance import is_current

RESULT_FILES = (
    "metrics.json",
    "labels.csv",
    "cohort.csv",
    "baselines.csv",
    "immune_correlations.csv",
    "clinical_correlations.csv",
)


def gather_runs(directories: Sequence[Path]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A row of results for each finished run, and (run, status) for each of the others.

    A run of several cancer types also has a row for each type, with `whole_run` False.
    """
    listed = pd.DataFrame(
        [{"run": path.name, "directory": path} | row for path in directories for row in _read_run(path)]
    )
    runs, problems = listed[listed.status == "ok"], listed.loc[listed.status != "ok", ["run", "status"]]
    return (runs if runs.empty else assign_groups(runs)), problems


def gather_correlations(runs: pd.DataFrame, kind: str) -> pd.DataFrame:
    """The rows for the model's score from each run's valid "immune" or "clinical" table, with `cohort`."""
    tables = []
    for run in runs.query("whole_run").itertuples():
        path = run.directory / f"{kind}_correlations.csv"
        if path.is_file() and is_current(run.directory, "09_tme_clinical"):
            table = read_csv(path).astype({"feature": str})
            tables.append(table[table.against == "Model score"].drop(columns="against").assign(cohort=run.cohort))
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def gather_baselines(runs: pd.DataFrame) -> pd.DataFrame:
    """Each method's test metrics from each run's valid notebook 06, with `cohort`."""
    tables = [
        read_csv(run.directory / "baselines.csv").query("cohort == 'Test'").assign(cohort=run.cohort)
        for run in runs.query("whole_run").itertuples()
        if (run.directory / "baselines.csv").is_file() and is_current(run.directory, "06_baselines_ablation")
    ]
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame(columns=["cohort", "metric"])


def _read_run(directory: Path) -> list[dict[str, Any]]:
    if not directory.is_dir():
        return [{"status": "no such directory"}]
    if not (directory / "metrics.json").is_file():
        return [{"status": "notebook 05 has not finished"}]
    try:
        if not is_current(directory, "05_evaluation"):
            return [{"status": "out of date: run it again"}]
        return _read_results(directory)
    except (OSError, ValueError, KeyError, TypeError, Pdl1Error) as error:
        return [{"status": f"its results cannot be read ({type(error).__name__}): run it again"}]


def _read_results(directory: Path) -> list[dict[str, Any]]:
    metrics, labels = read_json(directory / "metrics.json"), read_csv(directory / "labels.csv")
    study, slides = metrics["study"], read_csv(directory / "cohort.csv", text=True)
    design = {
        "status": "ok",
        "preparation": study["preparation"] or "any",
        "threshold_rule": study["threshold_rule"],
        "method": study["method"],
        "simulated": bool(study["simulated"]),
    }
    by_type, selected = metrics.get("cancer_types", {}), study["cancer_type"]
    name = study["name"] or directory.name
    if by_type:
        name = f"{name}, all {len(by_type)} types"
    elif selected:
        name = (selected if isinstance(selected, str) else "+".join(selected)).upper()
    elif "cancer_types" not in metrics and count_cancer_types(slides) > 1:
        name = f"{name}, AUC across types"  # as pdl1lib 0.1.0 computed it
    whole_run = _summarize_cohort(slides, labels, metrics["test"] | {"n_patients": metrics["n_patients"]})
    rows = [{"cohort": name, "whole_run": True} | whole_run | ({"median_expression": np.nan} if by_type else {})]
    for cancer_type, result in by_type.items():
        if result["auc"]["estimate"] is not None:
            type_slides = slides[slides["cancer_type"] == cancer_type]
            summary = _summarize_cohort(
                type_slides, labels[labels["patient_id"].isin(type_slides["patient_id"])], result
            )
            rows.append({"cohort": cancer_type, "whole_run": False} | summary)
    return [{"cohort": row["cohort"]} | design | row for row in rows]


def _summarize_cohort(slides: pd.DataFrame, labels: pd.DataFrame, result: dict[str, Any]) -> dict[str, Any]:
    return {
        "slides": len(slides),
        "patients": len(labels),
        "tested": result["n_patients"],
        "median_expression": labels.expression.dropna().median(),
        **{name: float(result[name]["estimate"]) for name in SHOWN_METRICS},
        **{end: float(result["auc"][end]) for end in ("low", "high")},
    }
