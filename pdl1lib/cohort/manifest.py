"""The slide table: who each slide belongs to, where it is, and whether the study uses it."""

from pathlib import Path, PureWindowsPath

import numpy as np
import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cancer_types import resolve_cancer_types
from pdl1lib.cohort.cells import find_column, format_examples, normalize_value, parse_numbers, require_column
from pdl1lib.cohort.filters import compute_exclusion_reasons
from pdl1lib.cohort.identifiers import assign_patient_ids, select_coarsest_id
from pdl1lib.cohort.locate import COMMON_SUFFIXES, SlideDirectory, strip_extension
from pdl1lib.cohort.samples import UNUSED, identify_samples
from pdl1lib.cohort.tables import read_table
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

_COLUMN_ALIASES = {
    "slide_id": ("slide_id", "slide", "slide_name", "slide_submitter_id", "image_id"),
    "patient_id": ("patient_id",),
    "path": ("path", "slide_path", "file_path", "filename", "file", "wsi"),
    "mpp": ("mpp", "microns_per_pixel"),
    "site": ("site",),
    "preparation": ("preparation", "experimental_strategy"),
    "split": ("split",),
    "cancer_type": ("cancer_type",),
}


def list_slide_table_files(source: CohortSource) -> list[Path]:
    """The tables that `read_slides` reads."""
    return [source.slides, *source.patient_tables] if source.slides else []


def list_input_files(source: CohortSource) -> list[Path]:
    """The tables that `read_slides` and `label_patients` read."""
    uses_expression = source.label_column is None
    return list_slide_table_files(source) + ([source.expression] if source.expression and uses_expression else [])


def list_slide_files(source: CohortSource, slides: pd.DataFrame) -> list[Path]:
    """The paths to watch: if one is created, deleted or modified, the slides may resolve to other paths."""
    named = [Path(path) for path in slides.path if path]
    if source.slides is None or (len(named) == len(slides) and all(path.exists() for path in named)):
        return named
    if source.slide_folder:
        return [*named, source.slide_folder]
    # The table's directory may contain the run directory, so it cannot be watched as a whole.
    unnamed = slides.slide_id[slides.path == ""]
    return named + [source.slides.parent / f"{name}{suffix}" for name in unnamed for suffix in COMMON_SUFFIXES]


def read_slides(source: CohortSource) -> pd.DataFrame:
    """Every slide given, sorted by id.

    Columns: slide_id, patient_id, path (absolute, or ""; the file may be absent), mpp (float or NaN),
    site (or ""), the tables' other columns as text or NaN, `excluded` ("" or the reason) and, if it is known,
    the canonical cancer_type.
    """
    path = source.slides
    if path is None:
        raise InputError("No slides are given. Set `slides` to a table with slide_id, patient_id and path.")
    table = _standardize_column_names(read_table(path, source)).drop_duplicates()
    if "slide_id" not in table and "path" not in table:
        require_column(table, path, "slide_id")
    names = table.reindex(columns=["path", "slide_id"]).astype(object).bfill(axis=1).path
    if names.isna().any():
        row = table[names.isna()].iloc[0].dropna()
        raise InputError(f"{path}: the row with {format_examples(row)} has no slide_id or path. Add one.")
    table["slide_id"] = _derive_slide_ids(table, names)
    table, id_column = assign_patient_ids(table, source, path)
    table["path"] = names.map(SlideDirectory(source.slide_folder or path.parent).find)
    _check_duplicates(table, path)
    for patient_table in source.patient_tables:
        table = _join_patient_table(table, id_column, source, patient_table)
    table = select_coarsest_id(table, id_column, source, path)
    table["mpp"] = parse_numbers(table["mpp"], path) if "mpp" in table else np.nan
    if (table.mpp <= 0).any():
        raise InputError(f"{path}, column 'mpp': microns per pixel must be above 0, or empty if unknown.")
    barcode_sites = table.patient_id.map(lambda patient: getattr(parse_barcode(patient), "site", ""))
    table["site"] = _unify_spelling(table["site"]).fillna(barcode_sites) if "site" in table else barcode_sites
    types, type_filters = resolve_cancer_types(table, source, path)
    table["excluded"] = compute_exclusion_reasons(table, type_filters, source, path)
    table = table.drop(columns="cancer_type", errors="ignore") if types is None else table.assign(cancer_type=types)
    first = ["slide_id", "patient_id", "path", "mpp", "site"]
    return table[first + [c for c in table if c not in first]].sort_values("slide_id", ignore_index=True)


def _standardize_column_names(table: pd.DataFrame) -> pd.DataFrame:
    found = {find_column(table, *names): name for name, names in _COLUMN_ALIASES.items()}
    return table.rename(columns=found | {"excluded": "given_excluded"})


def _derive_slide_ids(table: pd.DataFrame, names: pd.Series) -> pd.Series:
    files = names.map(lambda name: PureWindowsPath(name).name)
    stems = files.map(strip_extension)
    derived = stems.mask(stems.duplicated(keep=False), files)
    return table["slide_id"].fillna(derived) if "slide_id" in table else derived


def _check_duplicates(table: pd.DataFrame, path: Path) -> None:
    if (repeated := table.slide_id.duplicated()).any():
        raise InputError(
            f"{path}, column 'slide_id': {format_examples(table.slide_id[repeated])} is on rows that differ. "
            "Give each slide one row and its own id."
        )
    if (shared := table.path.duplicated(keep=False) & (table.path != "")).any():
        raise InputError(
            f"{path}, column 'path': the slides {format_examples(table.slide_id[shared])} share a file. "
            "List each file once."
        )


def _join_patient_table(slides: pd.DataFrame, id_column: str, source: CohortSource, path: Path) -> pd.DataFrame:
    """Add the columns of a patient table that the slide table lacks. `id_column` is the source of `patient_id`."""
    table = read_table(path, source)
    samples = identify_samples(table, slides, source, path).query(f"rank < {UNUSED}")
    samples = samples[samples["rank"] == samples.groupby("patient_id")["rank"].transform("min")]
    table = _standardize_column_names(table)
    if id_column not in ("patient_id", "slide_id") and "patient" not in table:  # it may group the slide table's cases
        table = table.rename(columns={"patient_id": "patient"})
    patients = table.loc[samples.index].groupby(samples.patient_id)
    added = {}
    for column in patients.obj.columns:
        if find_column(slides, column) or patients.obj[column].equals(samples["sample"]):
            continue
        if (differing := patients[column].nunique() > 1).any():
            raise InputError(
                f"{path}, column '{column}' has different values for {format_examples(differing.index[differing])}. "
                "A patient table has one row per patient."
            )
        added[column] = slides.patient_id.map(patients[column].first()).astype(object)
    return pd.concat([slides, pd.DataFrame(added, index=slides.index)], axis=1)


def _unify_spelling(cells: pd.Series) -> pd.Series:
    """`Leeds` and `leeds` are one site, and must not fall into two site-preserved folds."""
    spelling = {normalize_value(cell): cell for cell in sorted(cells.dropna().unique(), reverse=True)}
    return cells.map(lambda cell: spelling[normalize_value(cell)], na_action="ignore").astype(object)
