"""From a cohort to a model or a comparison, in one call."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

import pandas as pd

from pdl1lib import files
from pdl1lib.cache import get_process_cache_directory
from pdl1lib.cohort import Cohort, Splits, split_for_training, split_patients
from pdl1lib.datasets.bags import BagDataset, Fold, build_folds, check_both_classes, select_usable_slides
from pdl1lib.datasets.fitting import Method
from pdl1lib.datasets.leakage import check_duplicate_slides
from pdl1lib.datasets.slide_loss import SlideLoss
from pdl1lib.datasets.tile_store import TileStore
from pdl1lib.errors import InputError
from pdl1lib.inference.registry import DEFAULT_METHOD, get_method_class
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.model_selection.cancer_types import check_auc_defined
from pdl1lib.model_selection.metrics import compare_predictions, estimate_auc
from pdl1lib.model_selection.validation import CrossValidation, calibrate_ensemble, fit_fold
from pdl1lib.params.base import build_config
from pdl1lib.params.cohort import CohortParams
from pdl1lib.params.fitting import FitOptions
from pdl1lib.slides.feature_source import resolve_feature_source


def fit_model(cohort: Cohort, method: Method | str = DEFAULT_METHOD, **options: Any) -> SlideModel:
    """A model for new slides. A fifth of the patients are kept for early stopping, the threshold and calibration.

    Patients whom the slide table's `split` column marks as test are not used. `method` is a name, or an object with
    `fit` and `predict_score`. `options` are `tiling`, `encoder`, `cache_directory`, `seed`, `precision` and
    `max_lost_slide_fraction`.
    """
    method, config = _resolve_method(method), build_config(FitOptions, options, "fit_model")
    splits = split_for_training(cohort, CohortParams(seed=config.seed))
    return _validate_method(method, cohort, _prepare_folds(cohort, splits, config)).model


def cross_validate(
    cohort: Cohort, method: Method | str = DEFAULT_METHOD, folds: int = 5, site_preserved: bool = False, **options: Any
) -> CrossValidation:
    """Out-of-fold `predictions` for every patient, and the ensemble `model`. `options` are those of `fit_model`."""
    method = _resolve_method(method)
    return _validate_method(method, cohort, _split_cohort(cohort, folds, site_preserved, options, "cross_validate"))


def compare_methods(
    cohort: Cohort,
    methods: Mapping[str, Method | str] | Sequence[str],
    folds: int = 5,
    site_preserved: bool = False,
    **options: Any,
) -> pd.DataFrame:
    """Cross-validate `methods` on the same folds. `options` are those of `fit_model`.

    Returns, by method, `auc` with its interval `low` and `high`; and the paired `delta_auc` of that method minus the
    first, with `delta_low`, `delta_high` and `verdict`.
    """
    named = methods if isinstance(methods, Mapping) else {name: name for name in methods}
    if isinstance(methods, str) or len(named) < 2:
        raise InputError(f"`methods` is {methods!r}; expected at least two, such as ['ridge', 'clam'].")
    resolved = {name: _resolve_method(method) for name, method in named.items()}
    shared_folds = _split_cohort(cohort, folds, site_preserved, options, "compare_methods")
    rows, reference = {}, None
    for name, method in resolved.items():
        test = _validate_method(method, cohort, shared_folds).predictions.query("split == 'test'")
        rows[name] = asdict(estimate_auc(test))
        if reference is None:
            reference = test
            continue
        comparison = compare_predictions(test, reference)
        rows[name] |= {f"delta_{key}": value for key, value in asdict(comparison.difference).items()}
        rows[name]["verdict"] = comparison.verdict
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("method")
    return table.rename(columns={"estimate": "auc", "delta_estimate": "delta_auc"})


def _resolve_method(method: Any) -> Method:
    if method is None or isinstance(method, str):
        return get_method_class(method or DEFAULT_METHOD)()
    if isinstance(method, type) or not hasattr(method, "fit"):
        raise InputError(f"`method` is {method!r}; expected a method's name, or an instance with `fit(train, val)`.")
    return method


def _validate_method(method: Method, cohort: Cohort, folds: Sequence[Fold]) -> CrossValidation:
    fold_models = [fit_fold(method, fold) for fold in folds]
    return calibrate_ensemble(fold_models, folds, cohort.labelling, score_training_slides=len(folds) == 1)


def _split_cohort(cohort: Cohort, fold_count: int, site_preserved: bool, options: Any, caller: str) -> list[Fold]:
    config = build_config(FitOptions, options, caller)
    design = {"folds": fold_count, "site_preserved": site_preserved, "seed": config.seed}
    folds = _prepare_folds(cohort, split_patients(cohort, build_config(CohortParams, design, caller)), config)
    check_auc_defined(pd.concat([fold.test.slides for fold in folds]), "the test split")
    return folds


def _prepare_folds(cohort: Cohort, splits: Splits, config: FitOptions) -> list[Fold]:
    """Tile the slides, and refuse a large loss, copied slides or mixed encoders before any training."""
    store = TileStore(config.cache_directory or get_process_cache_directory(), config.tiling)
    labeled = cohort.slides.merge(cohort.labels[["patient_id", "label", "expression"]])
    labeled = labeled[labeled["patient_id"].isin(splits.folds["patient_id"])]
    status, listing = store.tile_slides(labeled), store.cache / "unusable_slides.csv"
    usable = select_usable_slides(labeled, status)
    loss = SlideLoss.from_tables(len(labeled), labeled, usable)
    if loss.lost_slides:
        files.write_csv(listing, status[status["status"] != "ok"])
        loss.check_limit(config.max_lost_slide_fraction, "the cohort", str(listing))
        warnings.warn(f"{loss.describe()} {listing} gives the reasons.", stacklevel=2)
    check_duplicate_slides(usable, "the cohort", store.cache, store.cache)
    resolve_feature_source(usable["path"])
    bags = BagDataset(usable, store, config.encoder, config.precision, config.seed, cohort.labelling["rule"])
    folds = build_folds(bags, splits.folds)
    for fold in folds:
        for split in ("train", "val"):
            check_both_classes(fold.get_split(split).slides, f"Split `{split}`")
    return folds
