"""Patient ids: their spellings, and the choice among several id columns."""

import re
import unicodedata
from collections.abc import Callable
from functools import lru_cache
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import get_patient_id, parse_barcode
from pdl1lib.cohort.cells import find_column, format_examples, normalize_name, require_column
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

PATIENT_COLUMNS = (
    "patient_id", "patient", "case_submitter_id", "bcr_patient_barcode", "case_id", "case", "subject_id",
    "participant_id", "subject", "participant", "donor_id", "donor", "person_id", "individual_id",
)  # fmt: skip
GIVEN_PATIENT_ID = "given_patient_id"
_ID_SUFFIX = "(id|identifier|no|nr|num|number|code|key|barcode|uuid|pseudonym)?"
_PERSON_COLUMN = re.compile(
    rf"(patient|pat|subject|subj|participant|donor|person|individual|mrn|medicalrecord){_ID_SUFFIX}"
    r"|pid|ptid|u?subjid|(nhs|hospital)(no|number)|casesubmitterid|bcrpatientbarcode|givenpatientid"
)
_CASE_COLUMN = re.compile(f"case{_ID_SUFFIX}")  # one person may have several cases
MAX_MEAN_GROUP_SIZE = 10  # a column that groups more ids than this on average may be a category, not an id


@lru_cache(maxsize=2**17)
def normalize_spelling(identifier: str) -> str:
    """An id without case, Unicode form, kind of separator or TCGA sample suffix: `p_01` and `P01` are equal."""
    text = unicodedata.normalize("NFKC", identifier)
    text = get_patient_id("".join(char for char in text if unicodedata.category(char) != "Cf")).casefold()
    tokens = re.findall(r"\d+|[^\W\d_]+", text)
    return re.sub(r"(?<=\D) | (?=\D)", "", " ".join(tokens)) or text


@lru_cache(maxsize=2**17)
def normalize_id(identifier: str) -> str:
    """As `normalize_spelling`, and without leading zeros, a float's `.0` or the `X` that R puts before a digit.

    Ids with equal results may be one patient.
    """
    text = normalize_spelling(re.sub(r"^(\d+)[.,]0+$|^X(?=\d)", r"\1", identifier))
    return re.sub(r"(?<!\d)0+(?=\d)", "", text)


def get_patient_columns(table: pd.DataFrame) -> list[str]:
    """The columns whose names say that they identify a person or a case."""
    names = {column: normalize_name(column) for column in table.columns}
    return [column for column, name in names.items() if _PERSON_COLUMN.fullmatch(name) or _CASE_COLUMN.fullmatch(name)]


def assign_patient_ids(slides: pd.DataFrame, source: CohortSource, path: Path) -> tuple[pd.DataFrame, str]:
    """`slides` with one `patient_id` for each patient, and the name of the column that it came from.

    A `patient_id` column whose values this changes is kept as `given_patient_id`.
    """
    column = find_column(slides, *filter(None, [source.patient_column]), *PATIENT_COLUMNS)
    barcodes = _get_barcode_patients(slides)
    if column is None and barcodes.isna().any():
        require_column(slides, path, "patient_id")
    return _set_patient_ids(slides, column, source, path), column or "slide_id"


def select_coarsest_id(slides: pd.DataFrame, current: str, source: CohortSource, path: Path) -> pd.DataFrame:
    """Replace case ids by the ids of a column that groups them into persons, or refuse where that is unclear.

    `current` names the column behind `patient_id`.
    """
    if source.patient_column:
        column = require_column(slides, path, source.patient_column)  # it may have come from a patient table
        return slides if column == current else _set_patient_ids(slides, column, source, path)
    candidates = {column: slides[column] for column in get_patient_columns(slides) if column != GIVEN_PATIENT_ID}
    for column, cells in (candidates | {"slide_id": _get_barcode_patients(slides)}).items():
        if column in (current, "patient_id"):
            continue
        normalize = get_patient_id if source.similar_patient_ids == "distinct" else normalize_spelling
        keys = cells.map(normalize, na_action="ignore")
        patient_counts = slides.patient_id.groupby(keys).nunique()
        is_nested = keys.groupby(slides.patient_id).nunique().max() <= 1
        is_case = _CASE_COLUMN.fullmatch(normalize_name(column))
        is_category = patient_counts.mean() > MAX_MEAN_GROUP_SIZE
        if len(patient_counts) < 2 or patient_counts.max() == 1 or (is_category and len(patient_counts) == 2):
            continue  # a placeholder, an equivalent id, or a yes/no column
        if is_case and (is_category or not is_nested or len(patient_counts) == 2):
            continue  # case or control, or a counter within patient
        if is_category or is_case or not is_nested or not _CASE_COLUMN.fullmatch(normalize_name(current)):
            linked = slides.patient_id[keys == patient_counts.idxmax()]
            raise InputError(
                f"{path}: {format_examples(linked)} are different patients in column '{current}' and one patient "
                f"in column '{column}'. Set `patient_column` to the column that identifies the person, so that no "
                "person is in two splits."
            )
        slides, current = _set_patient_ids(slides, column, source, path), column
    return slides


def _set_patient_ids(slides: pd.DataFrame, column: str | None, source: CohortSource, path: Path) -> pd.DataFrame:
    barcodes = _get_barcode_patients(slides)
    given = slides[column].map(get_patient_id, na_action="ignore").astype(object) if column else barcodes
    patients = given.where(given.notna(), barcodes)
    if patients.isna().any():
        raise InputError(
            f"{path}, column '{column}' is empty for {format_examples(slides.slide_id[patients.isna()])}. "
            "Fill it in: all slides of a patient must be in one split."
        )
    contradicted = barcodes.notna() & patients.map(parse_barcode).notna() & (patients != barcodes)
    if contradicted.any():
        raise InputError(
            f"{path}, column '{column}' contradicts the barcode of {format_examples(slides.slide_id[contradicted])}. "
            "Check that its rows have not been shifted."
        )
    patients = _merge_spellings(patients, source, f"{path}, column '{column}'")
    if "patient_id" in slides and GIVEN_PATIENT_ID not in slides and (slides.patient_id != patients).any():
        slides = slides.assign(**{GIVEN_PATIENT_ID: slides.patient_id})
    return slides.assign(patient_id=patients)


def _merge_spellings(patients: pd.Series, source: CohortSource, location: str) -> pd.Series:
    if source.similar_patient_ids == "distinct":
        return patients
    patients = _merge_by_key(patients, normalize_spelling)
    # `H24-001` may be `H24001`, but `1-11` is not `11-1`.
    spellings = {normalize_spelling(patient) for patient in patients.unique()}

    def remove_separators(patient: str) -> str:
        joined = normalize_spelling(patient).replace(" ", "")
        return joined if joined in spellings else patient

    merged = _merge_by_key(_merge_by_key(patients, remove_separators), normalize_id)
    if source.similar_patient_ids is None and (differs := merged != patients).any():
        pairs = format_examples(f"{a} = {b}" for a, b in zip(merged[differs], patients[differs], strict=True))
        raise InputError(
            f"{location} has ids that differ only in leading zeros or separators: {pairs}. "
            "Set `similar_patient_ids` to `merge` if each pair is one patient, or to `distinct` if it is two."
        )
    return merged


def _merge_by_key(ids: pd.Series, get_key: Callable[[str], str]) -> pd.Series:
    """Each id as the first spelling, in sorted order, that has its key."""
    spellings: dict[str, str] = {}
    return ids.map({name: spellings.setdefault(get_key(name), name) for name in sorted(ids.unique())})


def _get_barcode_patients(slides: pd.DataFrame) -> pd.Series:
    return slides.slide_id.map(lambda slide: getattr(parse_barcode(slide), "patient", None)).astype(object)
