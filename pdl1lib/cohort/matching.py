"""Joining the ids of another table to the slide table. An id matches only ids of its own kind."""

import re
from collections import defaultdict
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import get_patient_id, parse_barcode
from pdl1lib.cohort.cells import format_examples, normalize_name
from pdl1lib.cohort.identifiers import GIVEN_PATIENT_ID, get_patient_columns, normalize_id, normalize_spelling
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

_SLIDE_COLUMN = re.compile(r"(slide|image|wsi|file)(id|name|submitterid)?")
_SAMPLE_COLUMN = re.compile("sample|aliquot|barcode|accession")
_DUPLICATE_SUFFIX = r"\.\d+$"  # R and pandas rename a second column `P01` to `P01.1`
_POSITION_SUFFIX = r"\.\.\.\d+$"  # readr renames both, to `P01...2` and `P01...3`


def match_patients(ids: pd.Series, slides: pd.DataFrame, source: CohortSource, path: Path) -> pd.DataFrame:
    """For each id, its `patient_id` (NaN if none) and whether it names a slide or a slide's sample (`by_slide`).

    The name of `ids` gives their kind. Under a name such as `sample_id`, the kind is the one that fits.
    """
    ids = ids.astype(object).str.replace(_POSITION_SUFFIX, "", regex=True).astype(object)
    name = normalize_name(str(ids.name))
    same_name = [column for column in slides if normalize_name(column) == name]
    no_match = pd.Series(index=ids.index, dtype=object)

    def match_columns(*columns: str) -> pd.Series:
        return _match_columns(ids, slides, columns, source, path) if columns else no_match

    patient_columns = list(dict.fromkeys(["patient_id", *get_patient_columns(slides)]))
    is_barcode = ids.dropna().map(parse_barcode).notna().any() and slides.patient_id.map(parse_barcode).notna().any()
    by_patient = by_slide = no_match
    if get_patient_columns(ids.to_frame()):
        if name == "patientid" and GIVEN_PATIENT_ID in slides:
            same_name = [GIVEN_PATIENT_ID]
        by_patient = match_columns(*same_name * (not is_barcode))
        if by_patient.isna().all():
            by_patient = match_columns(*patient_columns)
    elif is_barcode:
        by_patient = match_columns(*patient_columns)
        by_slide = match_columns("slide_id").mask(by_patient.notna())
    elif _SLIDE_COLUMN.fullmatch(name) or source.sample_id_kind == "slide":
        by_slide = match_columns("slide_id")
    elif source.sample_id_kind == "patient":
        by_patient = match_columns(*patient_columns)
    elif not _SAMPLE_COLUMN.search(name) or (by_slide := match_columns(*same_name)).isna().all():
        by_patient = match_columns(*patient_columns)
        by_slide = _select_slide_matches(ids, by_patient, match_columns("slide_id"), path)
    patients = by_patient.where(by_patient.notna(), by_slide)
    originals = dict(zip(ids[patients.notna()], patients.dropna(), strict=True))
    duplicates = ids.str.replace(_DUPLICATE_SUFFIX, "", regex=True).map(originals)
    return pd.DataFrame({"patient_id": patients.where(patients.notna(), duplicates), "by_slide": by_slide.notna()})


def _select_slide_matches(ids: pd.Series, by_patient: pd.Series, by_slide: pd.Series, path: Path) -> pd.Series:
    """The matches by slide that stand beside the matches by patient. Refuses ids that could be of either kind."""
    slide_only = by_slide.notna() & by_patient.isna()
    disagree = by_slide.notna() & by_patient.notna() & (by_slide != by_patient)
    if not slide_only.any() and (by_patient.notna() & by_slide.isna()).any():
        return by_slide.where(slide_only)
    is_numeric = ids[slide_only].str.isdigit().any() and by_patient.notna().any()
    if disagree.any() or (is_numeric and (by_patient.notna() & by_slide.isna()).any()):
        raise InputError(
            f"{path}: the ids in '{ids.name}' match patients ({format_examples(ids[by_patient.notna()])}) and slides "
            f"({format_examples(ids[by_slide.notna()])}) of the slide table. "
            "Set `sample_id_kind` to `patient` or `slide`."
        )
    return by_slide.where(slide_only) if by_patient[by_slide.isna()].notna().any() else by_slide


def _match_columns(
    ids: pd.Series, slides: pd.DataFrame, columns: tuple[str, ...], source: CohortSource, path: Path
) -> pd.Series:
    """The patient of each id, by whichever of these columns of `slides` matches the most patients."""
    matches = []
    for column in columns:
        normalize = str if column == "slide_id" else get_patient_id
        pairs = pd.DataFrame({"key": slides[column].map(normalize, na_action="ignore"), "patient": slides.patient_id})
        pairs = pairs.dropna().drop_duplicates().drop_duplicates("key", keep=False)
        keys = ids.map(normalize, na_action="ignore")
        patients = _match_keys(list(keys.dropna().unique()), dict(pairs.to_numpy()), source, path)
        matches.append(keys.map(patients).astype(object))
    return max(matches, key=lambda matched: matched.nunique())


def _match_keys(ids: list[str], patients: dict[str, str], source: CohortSource, path: Path) -> dict[str, str]:
    """The patient of each id that is a key of `patients`: exactly, in another spelling, or but for leading zeros."""
    matched = {name: patients[name] for name in ids if name in patients}
    used_keys = set(matched)
    for normalize in (normalize_spelling, normalize_id):
        is_certain = normalize is normalize_spelling and source.similar_patient_ids != "distinct"
        keys_by_form, ids_by_form = defaultdict(list), defaultdict(list)
        for key in patients:
            keys_by_form[normalize(key)].append(key)
        for name in ids:
            if name not in matched:
                ids_by_form[normalize(name)].append(name)
        for form in sorted(keys_by_form.keys() & ids_by_form.keys()):
            keys, names = keys_by_form[form], ids_by_form[form]
            is_unique = len({patients[key] for key in keys}) == 1
            if not (is_certain and is_unique) and used_keys.issuperset(keys):
                continue
            if not is_unique or (len(names) > 1 and not is_certain and source.similar_patient_ids != "merge"):
                raise InputError(
                    f"{path}: {format_examples(names)} could be {format_examples(keys)} of the slide table, and "
                    "more than one pairing fits. Write these ids the same way in both tables."
                )
            matched |= dict.fromkeys(names, patients[keys[0]])
            used_keys.update(keys)
    return matched
