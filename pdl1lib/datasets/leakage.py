"""Detecting slides and patients that would be in two splits. Slide tables need slide_id, patient_id and path."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import pandas as pd

from pdl1lib import files
from pdl1lib.cohort import get_patient_columns, normalize_id, parse_barcode
from pdl1lib.errors import InputError
from pdl1lib.slides.fingerprints import Fingerprint, FingerprintIndex, compute_v1_fingerprint, load_slide_fingerprints

TrainingRecord = dict[str, Any] | list[str]
"""A card's `learned_from`. Version 1 is a list of TCGA barcodes and version 1 fingerprints."""

FORMAT = 2
PBKDF2_ITERATIONS = 10_000
SAME_CONTENT, SAME_BARCODE, SAME_ID = "same slide content", "same TCGA patient", "same patient id"
SAME_SIZE = "same file size, which is all that this version 1 model recorded of the file"
AMBIGUOUS_REASONS = (SAME_ID, SAME_SIZE)
SERIAL_NUMBER = r"\d{1,4}"  # beside a patient_id, this numbers the rows of one table and identifies nobody
LISTED_COLUMNS = ["slide_id", "patient_id", "path"]


def build_training_record(slides: pd.DataFrame, cache_directory: Path) -> TrainingRecord:
    """Slide fingerprints, public TCGA barcodes, and salted PBKDF2 hashes of all other patient ids."""
    fingerprints = sorted({" ".join(sorted(each)) for each in _load_fingerprints(slides, cache_directory) if each})
    salt = files.compute_digest(fingerprints)  # specific to the cohort, and the same in each rerun
    patients = {_encode_patient_id(patient_id, salt) for patient_id in _stack_patient_ids(slides)}
    return {"format": FORMAT, "slides": fingerprints, "salt": salt, "patients": sorted(patients)}


def find_overlap(
    slides: pd.DataFrame, record: TrainingRecord, cache_directory: Path, independent_patient_ids: bool
) -> pd.Series:
    """For each slide, why it belongs to a patient of `record`, or "". A patient_id may be missing."""
    original_index, slides = slides.index, slides.reset_index(drop=True)
    barcodes = slides["patient_id"].map(_get_barcode_patient, na_action="ignore")
    if isinstance(record, list):
        matches = _match_v1_record(slides, barcodes, set(record))
    else:
        files.check_format(Path("The model's `learned_from`"), record["format"], FORMAT)
        index = FingerprintIndex(frozenset(each.split()) for each in record["slides"])
        encoded = _stack_patient_ids(slides).map(lambda patient_id: _encode_patient_id(patient_id, record["salt"]))
        matches = {
            SAME_CONTENT: [bool(index.find_matches(each)) for each in _load_fingerprints(slides, cache_directory)],
            SAME_BARCODE: barcodes.isin(record["patients"]),
            SAME_ID: slides.index.isin(encoded.index[encoded.isin(record["patients"])]),
        }
    reasons = pd.Series("", slides.index, object)
    for reason, matched in matches.items():
        if not (independent_patient_ids and reason in AMBIGUOUS_REASONS):
            reasons[(reasons == "") & pd.Series(matched, slides.index, bool)] = reason
    return reasons.set_axis(original_index)


def check_train_test_overlap(
    slides: pd.DataFrame,
    record: TrainingRecord,
    cohort_name: str,
    independent_patient_ids: bool,
    cache_directory: Path,
    output_directory: Path,
) -> str:
    """Raise InputError if any slide belongs to a patient of `record`, and list all such slides in a file.

    Returns a warning about slides that cannot be checked, or an empty string.
    """
    reasons = find_overlap(slides, record, cache_directory, independent_patient_ids)
    overlap = slides[LISTED_COLUMNS].assign(reason=reasons)[reasons != ""]
    listing = _update_listing(output_directory, f"overlap {cohort_name}", overlap)
    if overlap.empty:
        return ""
    if (overlap["reason"] == SAME_SIZE).all() and 2 * len(overlap) < len(slides):
        # Most slides could be compared by content and none matches, so these sizes are taken for coincidences.
        return (
            f"In {cohort_name}, {len(overlap)} of {len(slides)} slides cannot be checked against this version 1 model, "
            f"which recorded only the size of such files. The run's leakage/{listing.name} lists them. No other slide "
            "is a training slide. Train the model again for a complete check."
        )
    counts = "; ".join(f"{count} with the {reason}" for reason, count in overlap["reason"].value_counts().items())
    alternative = (
        " If they are different people, as when two hospitals both number their patients from 1, set "
        "`independent_patient_ids: true` for this cohort."
    )
    raise InputError(
        f"In {cohort_name}, {len(overlap)} of {len(slides)} slides belong to patients of the model's training cohort "
        f"({counts}), which would inflate its result. {listing} lists them. Remove those patients from "
        "the slide table." + alternative * bool(overlap["reason"].isin(AMBIGUOUS_REASONS).any())
    )


def check_duplicate_slides(
    slides: pd.DataFrame, cohort_name: str, cache_directory: Path, output_directory: Path
) -> None:
    """Raise InputError if one slide is listed under two patients, and list all such slides in a file."""
    rows_by_fingerprint: dict[Fingerprint, list[int]] = defaultdict(list)
    for row, fingerprint in enumerate(_load_fingerprints(slides, cache_directory)):
        rows_by_fingerprint[fingerprint].append(row)
    index, patient_ids = FingerprintIndex(rows_by_fingerprint), slides["patient_id"].to_numpy()
    group_by_row: dict[int, int] = {}
    for fingerprint, rows in rows_by_fingerprint.items():
        matching_rows = [row for match in index.find_matches(fingerprint) for row in rows_by_fingerprint[match]]
        if len(set(patient_ids[matching_rows])) > 1:
            group_by_row |= dict.fromkeys(rows, min(matching_rows))
    duplicates = slides.iloc[list(group_by_row)][LISTED_COLUMNS]
    duplicates["duplicate_group"] = pd.factorize(pd.Series(group_by_row))[0] + 1
    listing = _update_listing(
        output_directory, f"duplicates {cohort_name}", duplicates.sort_values(["duplicate_group", "slide_id"])
    )
    if len(duplicates):
        raise InputError(
            f"In {cohort_name}, {len(duplicates)} of {len(slides)} slides have the same content as a slide of another "
            f"patient, which would inflate the result. {listing} lists them. Remove the copies from the slide table, "
            "or correct their `patient_id`."
        )


def _match_v1_record(slides: pd.DataFrame, barcodes: pd.Series, record: set[str]) -> dict[str, Iterable[bool]]:
    fingerprints = [compute_v1_fingerprint(Path(path)) if path else ("", False) for path in slides["path"].fillna("")]
    recorded = pd.Series([value in record for value, _ in fingerprints], slides.index, bool)
    # Between TCGA cohorts the barcode decides, and an equal file size is a coincidence.
    decided = barcodes.notna() & any(map(parse_barcode, record))
    return {
        SAME_CONTENT: recorded & pd.Series([identifies for _, identifies in fingerprints], slides.index, bool),
        SAME_BARCODE: barcodes.isin(record),
        SAME_SIZE: recorded & ~decided,
    }


def _update_listing(output_directory: Path, name: str, slides: pd.DataFrame) -> Path:
    """Write `slides` outside the report, since ids and paths are private; or remove an earlier list if it is empty."""
    path = output_directory / "leakage" / f"{files.make_file_stem(name.replace(' the ', ' ', 1).replace(' ', '_'))}.csv"
    if slides.empty:
        path.unlink(missing_ok=True)
    else:
        files.write_csv(path, slides)
    return path


def _load_fingerprints(slides: pd.DataFrame, cache_directory: Path) -> list[Fingerprint]:
    return load_slide_fingerprints(slides["path"].fillna(""), cache_directory)


def _stack_patient_ids(slides: pd.DataFrame) -> pd.Series:
    """`patient_id` and the ids of further columns, such as case_id beside subject_id, under their row's index."""
    stacked = [slides["patient_id"].dropna()]
    for column in set(get_patient_columns(slides)) - {"patient_id"}:
        values = slides[column].dropna().astype(str)
        is_category = 2 * values.nunique() < slides["patient_id"][values.index].nunique()
        if not is_category:
            stacked.append(values[~values.str.fullmatch(SERIAL_NUMBER)])
    return pd.concat(stacked)


def _get_barcode_patient(patient_id: str) -> str | None:
    barcode = parse_barcode(patient_id)
    return barcode.patient if barcode else None


@cache
def _encode_patient_id(patient_id: str, salt: str) -> str:
    return (
        _get_barcode_patient(patient_id)
        or hashlib.pbkdf2_hmac("sha256", normalize_id(patient_id).encode(), salt.encode(), PBKDF2_ITERATIONS, 8).hex()
    )
