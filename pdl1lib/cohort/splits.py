"""Patient-level train/validation/test splits and cross-validation folds."""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from sklearn.model_selection import StratifiedGroupKFold

from pdl1lib.cohort.cells import format_examples, normalize_name
from pdl1lib.cohort.filters import get_preparations
from pdl1lib.cohort.labels import Cohort
from pdl1lib.errors import InputError
from pdl1lib.files import compute_digest
from pdl1lib.params.cohort import CohortParams, SplitFractions

SPLITS = ("train", "val", "test")
MIN_PATIENTS_FOR_SINGLE_SPLIT, DEFAULT_FOLDS = 300, 5
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation", "dev", "tune"), "val"),
    **dict.fromkeys(("test", "testing", "holdout", "heldout"), "test"),
}


@dataclass(frozen=True)
class Splits:
    labels: pd.DataFrame
    """The cohort's labels with `split`. In cross-validation that is "test", and `fold` says in which."""
    folds: pd.DataFrame
    """fold, patient_id, split: every patient once in each fold. A single split is fold 0."""
    design: str
    """How the patients were split, in words."""

    def counts(self) -> pd.DataFrame:
        """fold, split, low, high: the number of patients of each class."""
        rows = self.folds.merge(self.labels[["patient_id", "label"]])
        counts = pd.crosstab([rows.fold, rows.split], rows.label).rename(columns={0: "low", 1: "high"})
        order = [
            (fold, split_name) for fold in rows.fold.unique() for split_name in SPLITS if split_name in set(rows.split)
        ]
        return counts.reindex(order, fill_value=0).rename_axis(columns=None).reset_index()


def split_patients(cohort: Cohort, params: CohortParams) -> Splits:
    """Split the patients according to `params`. The result is independent of `preparation` and of row order."""
    slides, patients = cohort.population, _summarize_patients(cohort)
    fractions, seed = params.split or SplitFractions(), params.seed
    has_split_column = "given_split" in slides and slides.given_split.notna().any()
    is_small = len(patients) < MIN_PATIENTS_FOR_SINGLE_SPLIT and params.split is None and not has_split_column
    count = params.folds or (DEFAULT_FOLDS if is_small or params.site_preserved else 1)
    if count > 1:
        if params.site_preserved:
            fold_indices = _assign_site_folds(patients, _get_patient_values(slides, "site", params), count, seed)
        else:
            fold_indices = pd.Series(
                np.arange(len(patients)) % count, index=_shuffle_within_strata(patients, seed).index
            )
        held_out = [fold_indices.reindex(patients.index) == fold for fold in range(count)]
        folds = [_add_validation_split(patients, test, fractions, (seed, k)) for k, test in enumerate(held_out)]
        design = f"{count}-fold {'site-preserved ' if params.site_preserved else ''}cross-validation"
        design += ", in place of the slide table's split column" if has_split_column else ""
    elif has_split_column:
        assignments, design = _read_split_column(slides, params), "the slide table's own split"
        if "val" not in set(assignments):
            assignments = _add_validation_split(patients, assignments == "test", fractions, seed)
            design += ", with validation patients drawn from its training patients"
        folds = [assignments]
    else:
        folds = [
            _split_stratified(patients, {split_name: getattr(fractions, split_name) for split_name in SPLITS}, seed)
        ]
        design = f"one stratified split, {fractions.train:.0%}/{fractions.val:.0%}/{fractions.test:.0%}"
    for fold, assignments in enumerate(folds):
        _check_both_classes(cohort.labels, assignments, f"{design}, fold {fold}" if count > 1 else design)
    return _build_splits(cohort.labels, folds, design)


def split_for_training(cohort: Cohort, params: CohortParams) -> Splits:
    """Training and validation patients only: all, but those that the slide table's own split holds out."""
    if "given_split" in cohort.population and cohort.population.given_split.notna().any():
        splits = split_patients(cohort, params)
        return Splits(splits.labels.query("split != 'test'"), splits.folds.query("split != 'test'"), splits.design)
    patients = _summarize_patients(cohort)
    assigned = _add_validation_split(patients, pd.Series(False, patients.index), SplitFractions(), params.seed)
    return _build_splits(cohort.labels, [assigned], "training and validation patients, with no test split")


def hold_out_all(cohort: Cohort) -> Splits:
    """Every patient as a test patient, for a model that is already trained."""
    assignments = pd.Series("test", index=cohort.labels.patient_id)
    return _build_splits(cohort.labels, [assignments], "no split: a saved model is tested on every patient")


def _summarize_patients(cohort: Cohort) -> pd.DataFrame:
    """The columns that a split is stratified by."""
    slides = cohort.population.assign(prepared=get_preparations(cohort.population))
    return (
        slides.assign(cancer_type=slides.get("cancer_type", ""))
        .groupby("patient_id")
        .agg(
            label=("label", "first"),
            cancer_type=("cancer_type", "first"),
            prepared=("prepared", lambda kinds: "+".join(sorted(set(kinds)))),
        )
    )


def _shuffle_within_strata(patients: pd.DataFrame, seed: object) -> pd.DataFrame:
    """Patients in a seeded order, grouped by class, cancer type and the preparations that they have."""
    sort_keys = [compute_digest(seed, patient) for patient in patients.index]
    return patients.assign(sort_key=sort_keys).sort_values(["label", "cancer_type", "prepared", "sort_key"])


def _split_stratified(patients: pd.DataFrame, fractions: dict[str, float], seed: object) -> pd.Series:
    """Each patient's split, stratified by label, with at least one patient of each class per split."""
    assignments = pd.Series("", index=patients.index, dtype=object)
    for _, group in _shuffle_within_strata(patients, seed).groupby("label"):
        expected_counts = np.array(list(fractions.values())) / sum(fractions.values()) * len(group)
        counts = np.ones(len(fractions), dtype=int)
        while counts.sum() < len(group):
            counts[np.argmax(expected_counts - counts)] += 1
        # Interleaved, so that the patients of each cancer type and preparation are in proportion too.
        positions = np.concatenate([(np.arange(count) + 0.5) / count for count in counts])
        assignments[group.index] = np.repeat(list(fractions), counts)[np.argsort(positions, kind="stable")][
            : len(group)
        ]
    return assignments


def _add_validation_split(
    patients: pd.DataFrame, test: pd.Series, fractions: SplitFractions, seed: object
) -> pd.Series:
    assignments = _split_stratified(patients[~test], {"train": fractions.train, "val": fractions.val}, seed)
    return assignments.reindex(patients.index, fill_value="test")


def _assign_site_folds(patients: pd.DataFrame, sites: pd.Series, count: int, seed: int) -> pd.Series:
    if sites.nunique() < count or patients.label.value_counts().min() < count:
        raise InputError(
            f"{count} site-preserved folds need {count} sites and {count} patients of each class, and there "
            f"are {sites.nunique()} and {patients.label.value_counts().min()}. Lower `folds`."
        )
    groups = sites.map(lambda site: compute_digest(seed, site))
    fold_indices = pd.Series(0, index=patients.index)
    strata = patients.groupby(["label", "cancer_type"]).ngroup()
    if strata.value_counts().max() < count:  # scikit-learn needs one stratum that reaches every fold
        strata = patients.label
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The least populated class")  # a small cancer type
        for fold, (_, test) in enumerate(StratifiedGroupKFold(count).split(patients, strata, groups)):
            fold_indices.iloc[test] = fold
    return fold_indices


def _read_split_column(slides: pd.DataFrame, params: CohortParams) -> pd.Series:
    assignments = slides.given_split.map(normalize_name, na_action="ignore").map(SPLIT_NAMES)
    if (unknown := slides.given_split[assignments.isna()].dropna()).any():
        raise InputError(f"{params.slides}, column 'split': write train, val or test, not {format_examples(unknown)}.")
    return _get_patient_values(slides.assign(split=assignments), "split", params)


def _get_patient_values(slides: pd.DataFrame, column: str, params: CohortParams) -> pd.Series:
    values = slides[column].mask(slides[column] == "").groupby(slides.patient_id)
    distinct, location = values.nunique(), f"{params.slides}, column '{column}'"
    if (distinct > 1).any():
        raise InputError(
            f"{location} differs between the slides of {format_examples(distinct.index[distinct > 1])}. A patient "
            "must be in one split, so give all of a patient's slides the same value."
        )
    if (distinct == 0).any():
        raise InputError(f"{location} is empty for {format_examples(distinct.index[distinct == 0])}. Fill it in.")
    return values.first()


def _check_both_classes(labels: pd.DataFrame, assignments: pd.Series, design: str) -> None:
    present = set(zip(labels.patient_id.map(assignments), labels.label, strict=True))
    for split_name in SPLITS:
        for label, name in enumerate(("low", "high")):
            if (split_name, label) not in present:
                raise InputError(
                    f"No PD-L1 {name} patient is in '{split_name}' ({design}); the cohort has "
                    f"{(labels.label == label).sum()}. Train, val and test each need both classes: "
                    "use fewer `folds`, another split or threshold, or more patients."
                )


def _build_splits(labels: pd.DataFrame, folds: list[pd.Series], design: str) -> Splits:
    ids = labels.patient_id
    table = pd.concat(
        [
            pd.DataFrame({"fold": k, "patient_id": ids, "split": ids.map(assignments)})
            for k, assignments in enumerate(folds)
        ],
        ignore_index=True,
    )
    if len(folds) == 1:
        return Splits(labels.assign(split=ids.map(folds[0])), table, design)
    tested = table[table.split == "test"]
    return Splits(labels.merge(tested[["patient_id", "split", "fold"]]), table, design)
