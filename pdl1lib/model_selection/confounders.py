"""Baselines that use no pixels: what site, tile count and cancer type each predict alone."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import numpy as np
import pandas as pd

from pdl1lib import stats
from pdl1lib.datasets.bags import Fold
from pdl1lib.model_selection.cancer_types import count_cancer_types

TITLES = {"site": "Site alone", "tile_count": "Tile count alone", "cancer_type": "Cancer type alone, across types"}
PRIOR_PATIENTS = 2  # shrinkage of a group's prevalence towards the overall prevalence


def score_confounders(folds: Sequence[Fold]) -> pd.DataFrame:
    """By test patient: `site`, and `site_score`, `tile_count_score` and `cancer_type_score`.

    They are fitted on the same patients as the model, site and tile count within each cancer type. With a saved model
    there are no such patients, so each half of the cohort is predicted from the other.
    """
    parts = []
    for fold in folds:
        slides = fold.slides.assign(stratum=stats.encode_strata(fold.slides.get("cancer_type"), len(fold.slides)))
        columns = dict.fromkeys(["label", "split", "site", "stratum"], "first") | {"n_tiles": "sum"}
        patients = slides.groupby("patient_id").agg(columns)
        patients["site"] = patients["site"].astype(object).fillna("")
        test = patients["split"] == "test"
        halves = patients.groupby(["stratum", "label"]).cumcount() % 2 == 0
        for held_out in [halves, ~halves] if test.all() else [test]:
            train = patients[~held_out]
            for stratum, rows in patients[held_out].groupby("stratum"):
                same_type = train[train["stratum"] == stratum]
                direction = np.sign((same_type["label"] - same_type["label"].mean()) @ same_type["n_tiles"].rank())
                scores = {
                    "site_score": _score_excess_prevalence(same_type, rows, "site"),
                    "tile_count_score": direction * np.log(rows["n_tiles"] / same_type["n_tiles"].median()),
                    "cancer_type_score": _score_excess_prevalence(train, rows, "stratum"),
                }
                parts.append(rows[["site"]].join(pd.DataFrame(scores).fillna(0)))
    return pd.concat(parts).reset_index()


def evaluate_confounders(test: pd.DataFrame, confounder_scores: pd.DataFrame) -> dict[str, Any]:
    """Each confounder's AUC with the model's paired ΔAUC (`lead`) and verdict, and the model's AUC within sites.

    All are within cancer type, except `cancer_type` and the model's `auc_across_types`, with which it is compared.
    """
    rows = test.merge(confounder_scores)
    result: dict[str, Any] = dict.fromkeys([*TITLES, "auc_across_types", "same_site_auc"]) | {"same_site_pairs": 0}
    result["tile_count"] = _compare_with_model(rows, "tile_count_score", rows.get("cancer_type"))
    sited = rows[rows["site"] != ""]
    if sited["site"].nunique() > 1:
        result["site"] = _compare_with_model(rows, "site_score", rows.get("cancer_type"))
        if sited["label"].nunique() == 2:
            columns = sited["label"], sited["score"], sited["site"], sited.get("cancer_type")
            within, result["same_site_pairs"] = stats.estimate_within_group_auc(*columns)
            result["same_site_auc"] = asdict(within) if result["same_site_pairs"] else None
    if count_cancer_types(rows) > 1:
        result["cancer_type"] = _compare_with_model(rows, "cancer_type_score", None)
        result["auc_across_types"] = asdict(stats.estimate_auc(rows["label"], rows["score"]))
    return result


def tabulate_confounders(checks: dict[str, Any]) -> pd.DataFrame:
    """A result of `evaluate_confounders` by confounder: its AUC, and the model's ΔAUC against it, with intervals."""
    rows = {
        title: [*checks[key]["auc"].values(), *checks[key]["lead"].values(), checks[key]["verdict"]]
        for key, title in TITLES.items()
        if checks[key]
    }
    columns = ["auc", "low", "high", "model_delta_auc", "delta_low", "delta_high", "verdict"]
    return pd.DataFrame.from_dict(rows, orient="index", columns=columns)


def _score_excess_prevalence(train: pd.DataFrame, test: pd.DataFrame, column: str) -> pd.Series:
    """For each row of `test`, its group's shrunk excess of high patients in `train`; NaN for an unseen group."""
    excess = (train["label"] - train["label"].mean()).groupby(train[column])
    return test[column].map(excess.sum() / (excess.size() + PRIOR_PATIENTS)).astype(float)


def _compare_with_model(rows: pd.DataFrame, column: str, strata: pd.Series | None) -> dict[str, Any]:
    alone = stats.estimate_auc(rows["label"], rows[column], strata=strata)
    # Beating a confounder that happens to be worse than chance would show nothing.
    reference = rows[column] if alone.estimate >= 0.5 else np.zeros(len(rows))
    comparison = stats.compare_auc(rows["label"], rows["score"], reference, strata)
    return {"auc": asdict(alone), "lead": asdict(comparison.difference), "verdict": comparison.verdict}
