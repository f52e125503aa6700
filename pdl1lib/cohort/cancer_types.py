"""Each patient's cancer type: the stratum of cut-offs, splits and AUCs."""

import re
import unicodedata
from functools import cache
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import find_column, format_examples, normalize_name, require_column
from pdl1lib.errors import InputError
from pdl1lib.files import get_bundled_directory, read_csv
from pdl1lib.params.cohort import CohortSource, convert_to_list

UNKNOWN_TYPE = "UNKNOWN"
RECEPTOR_COLUMNS = {
    "ER": ("ERStatus", "er_status_by_ihc", "ER"),
    "PR": ("PRStatus", "pr_status_by_ihc", "PR"),
    "HER2": ("HER2FinalStatus", "HER2Status", "her2_status_by_ihc", "HER2"),
}
_EXPLICIT_COLUMNS = (
    "cancer_type", "cancer_type_abbreviation", "cancer", "cancer_code", "tumor_type", "tumour_type", "tumor_entity",
    "tumour_entity",
)  # fmt: skip
# These hold a cancer type only if their values say so: `type` may be biopsy, and `cohort` may be discovery.
_AMBIGUOUS_COLUMNS = (
    "project_id", "type", "cohort", "acronym", "project", "study", "oncotree_code", "disease", "disease_type",
    "diagnosis", "primary_diagnosis", "primary_site", "organ", "tissue", "entity", "indication",
)  # fmt: skip
_CODES = (
    "ACC|BLCA|BRCA|CESC|CHOL|COAD|DLBC|ESCA|GBM|HNSC|KICH|KIRC|KIRP|LAML|LGG|LIHC|LUAD|LUSC|MESO|OV|PAAD|PCPG|PRAD"
    "|READ|SARC|SKCM|STAD|TGCT|THCA|THYM|UCEC|UCS|UVM|TNBC|CRC|NSCLC|SCLC|HNSCC|HCC|RCC"
)
_CANCER_NAMES = (
    r"(BLADDER|UROTHELIAL|BRAIN|BREAST|CERVIX|CERVICAL|COLON|COLORECTAL|RECTUM|RECTAL|O?ESOPHAG(US|EAL)|GASTRIC|STOMACH"
    r"|HEAD (AND|&) NECK|KIDNEY|RENAL( CELL)?|LIVER|HEPATOCELLULAR|((NON )?SMALL CELL )?LUNG|OVARY|OVARIAN"
    r"|PANCREA(S|TIC)|PROSTATE|SKIN|TESTIS|THYROID|UTERUS|ENDOMETRIAL)( CANCER| (ADENO|SQUAMOUS CELL )?CARCINOMA)?"
    r"|MELANOMA|MESOTHELIOMA|GLIOMA|GLIOBLASTOMA|LYMPHOMA|SARCOMA"
)
_SAMPLE_DESCRIPTORS = r"YES|NO|TRUE|FALSE|[01YNT]|(PRIMARY|METASTA|RECURREN|NORMAL|TUMOU?R\b|BENIGN|MALIGNANT).*"


def normalize_cancer_type(name: str) -> str:
    """The canonical spelling: `tcga-luad` and `Lung adenocarcinoma` are `LUAD`; `lung ` is `LUNG`."""
    text = _normalize_words(name).removeprefix("TCGA ").removesuffix(" TCGA")
    return _load_codes_by_name().get(text, text)


def get_tcga_project(cancer_type: str) -> str:
    code = normalize_cancer_type(cancer_type)
    return f"TCGA-{'BRCA' if code == 'TNBC' else code}"


def resolve_cancer_types(
    slides: pd.DataFrame, source: CohortSource, path: Path
) -> tuple[pd.Series | None, dict[str, pd.Series]]:
    """Each slide's canonical type (None if nothing states it), and a mask of slides for each exclusion reason."""
    requested = [normalize_cancer_type(name) for name in convert_to_list(source.cancer_type)]
    column = _find_type_column(slides, source, requested, path)
    if column is None:
        if len(requested) > 1 or (requested and slides.patient_id.map(parse_barcode).notna().any()):
            raise InputError(
                f"{path} does not say which patients have {' or '.join(requested)}. Add a cancer_type column, set "
                "`cancer_type_column`, or name a table that has one, such as TCGA-CDR, in `patient_tables`."
            )
        return (pd.Series(requested[0], slides.index, object) if requested else None), {}
    types = _normalize_column(slides[column])
    types = types.fillna(types.groupby(slides.patient_id).transform("first"))
    is_breast = (types == "BRCA") & ("TNBC" in requested)
    if is_breast.any():
        types = types.mask(is_breast & _is_triple_negative(slides), "TNBC")
    group_names = {
        normalize_cancer_type(member): normalize_cancer_type(group)
        for group, members in source.cancer_type_groups.items()
        for member in members
    }
    groups = types.replace(group_names)
    if not requested:
        return groups.fillna(groups.dropna().iloc[0] if groups.nunique() == 1 else UNKNOWN_TYPE), {}
    if absent := [name for name in requested if name not in {*types, *groups}]:
        raise InputError(
            f"`cancer_type` names {format_examples(absent)}, and no slide in {path} has that type. "
            f"Column '{column}' has {format_examples(types.dropna(), 40)}."
        )
    is_other = types.notna() & ~types.isin(requested) & ~groups.isin(requested)
    return groups.fillna(UNKNOWN_TYPE), {
        "other cancer type": is_other & ~is_breast,
        "no cancer type": types.isna(),
        "not triple negative": is_other & is_breast,
    }


def get_patient_types(slides: pd.DataFrame, path: Path) -> pd.Series:
    """The `cancer_type` of each patient (the index), or "" for all if `slides` has no such column."""
    grouped = slides.get("cancer_type", pd.Series("", slides.index, name="cancer_type")).groupby(slides.patient_id)
    if (conflicting := grouped.nunique() > 1).any():
        raise InputError(
            f"{path} gives {format_examples(conflicting.index[conflicting])} more than one cancer type. "
            "Correct the rows, select types with `cancer_type`, or merge them with `cancer_type_groups`."
        )
    return grouped.first()


def rank_within_types(values: pd.DataFrame, types: pd.Series | None) -> pd.DataFrame:
    """Each column as mid-rank quantiles within cancer type, for the patients that index `types`.

    Differences between types then give no correlation. With one type or none, `values` is returned unchanged.
    """
    if types is None or types.nunique() < 2:
        return values
    grouped = values.reindex(types.index).groupby(types)
    return (grouped.rank() - 0.5) / grouped.transform("count")


def _find_type_column(slides: pd.DataFrame, source: CohortSource, requested: list[str], path: Path) -> str | None:
    column: str | None
    if source.cancer_type_column:
        column = require_column(slides, path, source.cancer_type_column)
        return column if slides[column].notna().any() else None
    for name in (*_EXPLICIT_COLUMNS, *_AMBIGUOUS_COLUMNS):
        column = find_column(slides, name)
        if column is None or (values := _normalize_column(slides[column]).dropna()).empty:
            continue
        if name == "cancer_type" or values.isin(requested).any():
            return column
        if name in _EXPLICIT_COLUMNS and values.str.fullmatch(_SAMPLE_DESCRIPTORS).mean() < 0.5:
            return column
        if values.str.fullmatch(f"{_CODES}|{_CANCER_NAMES}").mean() > 0.5:
            return column
    for column in slides.columns:
        cells = slides[column].dropna().drop_duplicates().head(100)
        if len(cells) > 1 and _normalize_column(cells.astype(str)).str.fullmatch(_CODES).all():
            return str(column)
    return None


def _is_triple_negative(slides: pd.DataFrame) -> pd.Series:
    is_negative = pd.Series(True, slides.index)
    for receptor, names in RECEPTOR_COLUMNS.items():
        column = find_column(slides, *names)
        if column is None:
            raise InputError(
                f"TNBC is selected by receptor status, and no table gives {receptor}. Name one with "
                "the columns ERStatus, PRStatus and HER2FinalStatus in `patient_tables`."
            )
        results = _parse_receptor_results(slides[column])
        if column == "her2_status_by_ihc" and "her2_fish_status" in slides:  # FISH overrides IHC
            results = _parse_receptor_results(slides["her2_fish_status"]).fillna(results)
        is_negative &= results == 0
    return is_negative


def _parse_receptor_results(cells: pd.Series) -> pd.Series:
    return cells.map(normalize_name, na_action="ignore").map({"negative": 0, "neg": 0, "positive": 1, "pos": 1})


def _normalize_column(cells: pd.Series) -> pd.Series:
    return cells.map({cell: normalize_cancer_type(cell) for cell in cells.dropna().unique()}).astype(object)


def _normalize_words(name: str) -> str:
    """A trailing sign is kept, because `HER2-` is not `HER2`."""
    text = unicodedata.normalize("NFKC", name).upper().removesuffix(".")
    return " ".join(re.sub(r"_|(?<=\w)[-–](?=\w)", " ", text).split())


@cache
def _load_codes_by_name() -> dict[str, str]:
    table = read_csv(get_bundled_directory("data_manifests") / "cancer_types.csv")
    return dict(zip(table["name"].map(_normalize_words), table.cancer_type, strict=True))
