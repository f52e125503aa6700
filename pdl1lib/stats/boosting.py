"""XGBoost on deep features, clinical features and both, with SHAP values of held-out patients."""

from dataclasses import dataclass

import pandas as pd
import xgboost

BOOSTING_ROUNDS = 200
# Not tuned: a few dozen validation patients are too few for hyperparameter selection.
_XGBOOST_PARAMS = {
    "objective": "binary:logistic",
    "max_depth": 3,
    "eta": 0.05,
    "subsample": 0.8,
    "colsample_bytree": 0.8,
    "nthread": 1,
}


@dataclass(frozen=True)
class BoostingResult:
    scores: pd.Series
    """The probability for each held-out patient."""
    shap: pd.DataFrame
    """Held-out patients by features, in log-odds."""


def fit_gradient_boosting(
    features: pd.DataFrame, train_labels: pd.Series, held_out: pd.Index, seed: int = 0
) -> BoostingResult:
    """Fit on the patients that index `train_labels`, and explain `held_out`. Features may be NaN."""
    if train_labels.index.isin(held_out).any():
        raise ValueError("held-out patients must not be among the training patients")
    train = xgboost.DMatrix(features.loc[train_labels.index].to_numpy(float), label=train_labels.to_numpy())
    model = xgboost.train(_XGBOOST_PARAMS | {"seed": seed}, train, BOOSTING_ROUNDS)
    test = xgboost.DMatrix(features.loc[held_out].to_numpy(float))
    contributions = model.predict(test, pred_contribs=True)[:, :-1]  # the last column is the intercept
    return BoostingResult(
        pd.Series(model.predict(test), index=held_out, dtype=float),
        pd.DataFrame(contributions, index=held_out, columns=features.columns, dtype=float),
    )


def compare_feature_sets(
    deep: pd.DataFrame, clinical: pd.DataFrame, patients: pd.DataFrame, seed: int = 0
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """One fold's held-out scores from each set of features, and the importance of each feature among all.

    All three are indexed by patient; `patients` has `label` and that fold's `split`.
    Returns (label, deep, clinical, both) by patient, and (feature, kind, mean_abs_shap), largest first.
    """
    train, test = patients.label[patients.split == "train"], patients.index[patients.split == "test"]
    feature_sets = {"deep": deep, "clinical": clinical, "both": pd.concat([deep, clinical], axis=1)}
    results = {
        name: fit_gradient_boosting(table.reindex(patients.index), train, test, seed)
        for name, table in feature_sets.items()
    }
    scores = pd.DataFrame({"label": patients.label[test]} | {name: result.scores for name, result in results.items()})
    importance = results["both"].shap.abs().mean().rename_axis("feature").reset_index(name="mean_abs_shap")
    importance.insert(1, "kind", ["deep"] * deep.shape[1] + ["clinical"] * clinical.shape[1])
    return scores, importance.sort_values("mean_abs_shap", ascending=False, kind="stable", ignore_index=True)
