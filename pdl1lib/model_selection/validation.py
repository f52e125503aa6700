"""The steps of a cross-validation: fit each fold, score its slides, and calibrate on its validation patients."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import pandas as pd

from pdl1lib.datasets.bags import BagDataset, Fold
from pdl1lib.datasets.fitting import Method
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.datasets.leakage import build_training_record
from pdl1lib.display import render_table
from pdl1lib.errors import CollapseError, InputError
from pdl1lib.inference.registry import get_method_title
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.inference.user_method import UserAggregator, UserFoldModel
from pdl1lib.model_selection.cancer_types import attach_cancer_types, describe_auc
from pdl1lib.model_selection.confounders import evaluate_confounders, score_confounders, tabulate_confounders
from pdl1lib.model_selection.metrics import estimate_auc
from pdl1lib.models import hardware
from pdl1lib.models.aggregator import SlideScore
from pdl1lib.models.feature_distribution import fit_feature_distribution
from pdl1lib.slides.feature_source import resolve_feature_source
from pdl1lib.slides.quality_control import summarize_appearance
from pdl1lib.stats import ThresholdCalibrator


@dataclass(frozen=True)
class ScoredSlides:
    bags: BagDataset
    """Its `slides` have a `split`."""
    results: Sequence[Sequence[SlideScore]]
    """For each bag, one result from each fold model."""

    def average_by_patient(self) -> pd.DataFrame:
        """(patients, fold models): a patient's score is the mean over their slides."""
        scores = pd.DataFrame([[result.score for result in row] for row in self.results])
        return scores.groupby(self.bags.slides["patient_id"].to_numpy()).mean()

    def predict_patients(self, model: SlideModel) -> pd.DataFrame:
        patients = self.bags.slides.groupby("patient_id")[["split", "label"]].first()
        calls = model.classify_scores(self.average_by_patient().loc[patients.index].to_numpy())
        return attach_cancer_types(patients.assign(**calls).reset_index(), self.bags.slides)


@dataclass(frozen=True, eq=False)
class CrossValidation:
    model: SlideModel
    """The ensemble of the folds' models, for new slides."""
    folds: Sequence[Fold] = field(repr=False)
    scored: Sequence[ScoredSlides] = field(repr=False)
    """One for each fold."""

    def _repr_html_(self) -> str:
        test = self.predictions.query("split == 'test'")
        summary = {"method": get_method_title(self.model.method), "folds": len(self.folds), "test patients": len(test)}
        summary["AUC"] = f"{estimate_auc(test)} {describe_auc(test)}"
        confounders = self.confounders.to_html(float_format="{:.2f}".format, na_rep="", border=0)
        return render_table("Cross-validation", summary) + confounders

    @cached_property
    def predictions(self) -> pd.DataFrame:
        """As predictions.csv. With several folds, each patient's row is from the fold that held them out."""
        if len(self.scored) == 1:
            return self.scored[0].predict_patients(self.model).assign(fold=0)
        tables = [
            scored.predict_patients(self.model.select_fold(index)).assign(fold=index)
            for index, scored in enumerate(self.scored)
        ]
        return pd.concat(tables).query("split == 'test'").sort_values("patient_id", ignore_index=True)

    @cached_property
    def confounders(self) -> pd.DataFrame:
        """The AUC of site, tile count and cancer type alone, and the model's paired ΔAUC against each."""
        test = self.predictions.query("split == 'test'")
        return tabulate_confounders(evaluate_confounders(test, score_confounders(self.folds)))


def fit_fold(method: Method, fold: Fold) -> FoldModel:
    """Fit a copy of `method`, which is given no test patient and keeps nothing from another fold."""
    hardware.seed_everything(fold.bags.seed)
    estimator, train = copy.deepcopy(method), fold.train
    fitted = estimator.fit(train, fold.val)
    if isinstance(fitted, FoldModel):
        return fitted
    fitted = estimator if fitted is None else fitted
    if not hasattr(fitted, "predict_score"):
        raise InputError(f"{type(method).__name__}.fit must return an object with `predict_score(bag)`, such as self.")
    distribution = fit_feature_distribution(train.feature_paths, train.slides["patient_id"])
    aggregator = UserAggregator(fitted, train[0].features.shape[1])
    return UserFoldModel(train.get_feature_extractor(), aggregator, distribution)


def score_slides(fold_models: Sequence[FoldModel], bags: BagDataset) -> ScoredSlides:
    columns = [[*map(model.score_bag, bags.with_tile_model(model.tile_model))] for model in fold_models]
    return ScoredSlides(bags, list(zip(*columns, strict=True)))


def predict_cohort(model: SlideModel, bags: BagDataset, name: str) -> pd.DataFrame:
    """The patients' rows for a cohort that the model has not seen, with `name` as their `split`."""
    return score_slides(model.fold_models, bags.select_slides(bags.slides.assign(split=name))).predict_patients(model)


def calibrate_ensemble(
    fold_models: Sequence[FoldModel],
    folds: Sequence[Fold],
    labelling: dict[str, Any],
    rule_out_sensitivity: float = 0.9,
    simulated: bool = False,
    score_training_slides: bool = True,
) -> CrossValidation:
    """Score each fold's slides, and fit its threshold and calibration on its validation patients."""
    scored, calibrators = [], []
    for fold_model, fold in zip(fold_models, folds, strict=True):
        slides = fold.slides if score_training_slides else fold.slides.query("split != 'train'")
        scored.append(score_slides([fold_model], fold.bags.select_slides(slides)))
        labels = fold.val.slides.groupby("patient_id")["label"].first()
        scores = scored[-1].average_by_patient()[0][labels.index]
        if scores.nunique() == 1:
            raise CollapseError("Every validation patient gets the same score. Check the slides and the labels.")
        calibrators.append(ThresholdCalibrator.fit(labels, scores, rule_out_sensitivity))
    seen = pd.concat([fold.slides.query("split != 'test'") for fold in folds])
    trained_on, store = seen.query("split == 'train'").drop_duplicates("slide_id"), folds[0].bags.store
    metadata = {
        "labelling": labelling,
        "appearance": summarize_appearance(trained_on),
        "feature_source": resolve_feature_source(folds[0].slides["path"]),
        "training_patients": trained_on["patient_id"].nunique(),
        "learned_from": build_training_record(seen.drop_duplicates("slide_id"), store.cache),
        "simulated": simulated,
    }
    return CrossValidation(SlideModel(fold_models, calibrators, store.tiling, metadata), folds, scored)


def evaluate_saved_model(model: SlideModel, fold: Fold) -> CrossValidation:
    """For a fold that has only test patients."""
    return CrossValidation(model, [fold], [score_slides(model.fold_models, fold.bags)])
