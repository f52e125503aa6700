"""Matching the rows of a per-sample table to patients, and selecting the tumour samples."""

import fnmatch
import re
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import find_column, format_examples
from pdl1lib.cohort.identifiers import PATIENT_COLUMNS, get_patient_columns, normalize_id
from pdl1lib.cohort.matching import match_patients
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

SAMPLE_COLUMNS = (
    "aliquot_id", "sample_id", "sample", "tumor_sample_id", "tumor_sample_barcode", "mixture", "barcode",
    "slide_id",
)  # fmt: skip
TISSUE_COLUMNS = ("tissue_type", "sample_type", "specimen_type", "tumor_descriptor", "tissue", "tumor_normal")
PRESERVATION_COLUMNS = ("is_ffpe", "ffpe", "preservation_method", "preservation", "preparation")
ID_COLUMNS = (*PATIENT_COLUMNS, *SAMPLE_COLUMNS, *TISSUE_COLUMNS)
PRIMARY, METASTASIS, UNUSED = 0, 1, 2
NORMAL_TISSUE = (
    r"normal|non[-_ ]?(?:tumou?r|neoplastic|cancer|malignant)|(?:peri|para)[-_ ]?(?:tumou?r|cancer)|adjacent|healthy"
    r"|benign|^(?:n|nat|blood|pbmc|control)$"
)
NORMAL_SUFFIX = r"(?i)(?:[-_. ]|(?<=\d))(?:n|nat|norm|normal|adj|adjacent)[-_. ]?\d?$"
_TUMOR_TISSUE = r"tumou?r|primary|metasta|cancer|carcinoma|malignant|^t$"
_RANKS = {None: PRIMARY, 1: PRIMARY, 3: PRIMARY, 9: PRIMARY, 6: METASTASIS}  # 03, 09: primary blood cancers
# Vial Z, or a later vial on one of the RNA plates where TCGA sequenced FFPE tissue beside vial A's frozen tissue.
_FFPE_ALIQUOT = r"(?i)TCGA.\w\w.\w{4}.\d\d(?:Z(?:$|.\d\d[A-Z])|[B-Y].\d\dR.(?:A277|A22O|2302))"


def identify_samples(table: pd.DataFrame, slides: pd.DataFrame, source: CohortSource, path: Path) -> pd.DataFrame:
    """For each row of `table` that belongs to a patient of `slides`: sample, patient_id, rank, is_ffpe, and
    is_tumor, which is true where a barcode, a column, a slide or `tumor_samples` says so.
    """
    barcoded = [c for c in table.columns if table[c].dropna().head(20).map(parse_barcode).notna().any()]
    sample = find_column(table, *SAMPLE_COLUMNS)
    if barcoded and sample not in barcoded:  # the longest barcode is the one with the sample type
        sample = max(barcoded, key=lambda column: table[column].str.len().max())
    candidates = [*_list_patient_columns(table, slides), *filter(None, [sample])] or list(table.columns[:1])
    for column in candidates:
        matches = match_patients(table[column], slides, source, path).dropna()
        if len(matches):
            break
    else:
        raise InputError(
            f"No id in {path}, column '{candidates[0]}' ({format_examples(table[candidates[0]].dropna())}) is a "
            f"patient of the slide table ({format_examples(slides.patient_id)}). Use the same ids in both, in a column "
            "named patient_id for patients or slide_id for slides."
        )
    table = table.loc[matches.index]
    names = table[sample or column].astype(object).fillna(matches.patient_id)
    rank = names.map(get_sample_rank)
    rank = rank.mask(match_tissue_type(table, "metasta") & (rank == PRIMARY), METASTASIS)
    rank = rank.mask(match_tissue_type(table, f"{NORMAL_TISSUE}|recurren"), UNUSED)
    has_sample_code = names.map(lambda name: getattr(parse_barcode(name), "sample_type", None)).notna()
    is_own_slide = (names != matches.patient_id) & (
        names.map(dict(zip(slides.slide_id, slides.patient_id, strict=True))) == matches.patient_id
    )
    is_tumor = has_sample_code | matches.by_slide | is_own_slide | match_tissue_type(table, _TUMOR_TISSUE)
    if (selected := match_tumor_patterns(names, source)).any():
        rank, is_tumor = rank.where(selected, UNUSED), selected
    is_ffpe = names.str.match(_FFPE_ALIQUOT)
    if preservation := find_column(table, *PRESERVATION_COLUMNS):
        is_ffpe |= table[preservation].fillna("").str.contains("ffpe|paraffin|^(?:yes|true|1)$", case=False)
    columns = {"sample": names, "rank": rank, "is_tumor": is_tumor, "is_ffpe": is_ffpe}
    return matches[["patient_id"]].assign(**columns)


def _list_patient_columns(table: pd.DataFrame, slides: pd.DataFrame) -> list[str]:
    """The columns of `table` to join on, best first: those that the user's slide table has too, then the usual one."""
    patients = slides.patient_id.map(normalize_id)
    others = [column for column in get_patient_columns(slides) if column != "patient_id"]
    # `patient_id` may be our copy of a column such as `case_id`, which the table's `patient_id` then does not match.
    sources = [column for column in others if (slides[column].map(normalize_id, na_action="ignore") == patients).all()]
    found = [find_column(table, name) for name in (*sources, "patient_id", *others)]
    return list(dict.fromkeys(filter(None, [*found, find_column(table, *PATIENT_COLUMNS)])))


def get_sample_rank(identifier: str) -> int:
    """PRIMARY, METASTASIS or UNUSED. An id that is not a sample's barcode counts as the primary tumour."""
    return _RANKS.get(getattr(parse_barcode(identifier), "sample_type", None), UNUSED)


def select_tumor_values(values: pd.Series, samples: pd.DataFrame, path: Path) -> pd.Series:
    """The values of each patient's primary tumour, else of the metastasis, indexed by patient.

    FFPE aliquots are used only where there is no other. Samples that may be normal tissue are refused.
    """
    rows = samples.assign(value=values).dropna(subset="value")
    rows = rows[rows["rank"] < UNUSED]
    priority = 2 * rows["rank"] + rows.is_ffpe
    rows = rows[priority == priority.groupby(rows.patient_id).transform("min")]
    differs = (rows.groupby("patient_id")[["sample", "value"]].transform("nunique") > 1).all(axis=1)
    suffixed = rows[rows["sample"].str.contains(NORMAL_SUFFIX)]
    suffixed = suffixed[suffixed["sample"].map(normalize_id) != suffixed.patient_id.map(normalize_id)]
    if (ambiguous := (differs | rows.index.isin(suffixed.index)) & ~rows.is_tumor).any():
        names = rows[ambiguous].sort_values(["patient_id", "sample"])["sample"]
        raise InputError(
            f"{path} does not say whether the samples {format_examples(names, 6)} are tumour or normal tissue, so they "
            "cannot give a patient's value. Add a sample_type column (tumor or normal), or set `tumor_samples` to "
            "a pattern of the tumour samples' ids, such as '*_T', or '*' if all are tumour."
        )
    # Sorted, so that not even the last bit of a mean depends on the order of rows.
    return rows.sort_values(["patient_id", "value"]).set_index("patient_id").value.rename(values.name)


def check_one_value_per_sample(values: pd.Series, samples: pd.DataFrame, path: Path) -> None:
    rows = samples.assign(value=values.reindex(samples.index))[samples["rank"] < UNUSED]
    differing = rows.groupby(["sample", "patient_id", "rank", "is_ffpe"]).value.nunique() > 1
    if differing.any():
        raise InputError(
            f"{path} gives {format_examples(differing[differing].index.get_level_values(0))} different values of "
            f"{values.name}. Remove the wrong ones or, if they are aliquots of one patient, give each its own "
            "sample_id and a sample_type."
        )


def match_tumor_patterns(names: pd.Series, source: CohortSource) -> pd.Series:
    """Whether each id fits a pattern of `tumor_samples`."""
    pattern = "|".join(map(fnmatch.translate, source.tumor_samples)) or "(?!)"
    return names.map(re.compile(pattern, re.IGNORECASE).match).notna()


def match_tissue_type(table: pd.DataFrame, pattern: str) -> pd.Series:
    """Whether a column such as GDC's `Sample Type`, or one of just `tumor` and `normal`, says so of each row."""
    found = pd.Series(False, index=table.index)
    named = {find_column(table, name) for name in TISSUE_COLUMNS}
    for column in table.columns:
        if column in named or _holds_tumor_or_normal(table[column]):
            found |= table[column].fillna("").astype(str).str.contains(rf"(?<![a-z])(?:{pattern})", case=False)
    return found


def _holds_tumor_or_normal(cells: pd.Series) -> bool:
    values = {str(cell).casefold() for cell in cells.dropna().unique()[:8]} - {"normal"}
    return bool(values) and values <= {"tumor", "tumour"}
