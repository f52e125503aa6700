"""Immune and clinical tables as numeric features of patients."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import (
    clean_text_cells,
    format_examples,
    is_number,
    normalize_name,
    normalize_value,
    parse_numbers,
    split_words,
)
from pdl1lib.cohort.identifiers import normalize_id
from pdl1lib.cohort.label_column import is_undetermined
from pdl1lib.cohort.label_leakage import copies_expression, restates_label
from pdl1lib.cohort.privacy import holds_record_numbers, is_harmless_column
from pdl1lib.cohort.samples import ID_COLUMNS, check_one_value_per_sample, identify_samples, select_tumor_values
from pdl1lib.cohort.tables import UNNAMED, read_table
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import DEFAULT_SOURCE, CohortSource

MIN_PATIENTS = 10
MAX_CATEGORIES, MIN_IN_CATEGORY = 8, 5
# Each is matched against the words of a column's name.
_EXCLUDED_COLUMN_PATTERNS = {
    "outcome or treatment": (
        r"os|ds[sf]|df[is]|pf[is]|[er]fs|dmfs|tt[pr]|orr|pcr|recist|vital|status(?<=^status)|tumou?r status"
        r"|cancer status|dea(th|d)\w*|died|deceased|alive|surviv\w*|recur\w*|relapse\w*|progress\w*"
        r"|follow\w*|fu|last contact|new tumou?r|outcomes?|respon\w+|benefit|events?|censor\w*"
        r"|time|days|months|treatments?|\w*therapy|adjuvant"
    ),
    "identifier or bookkeeping": (
        r"ids?|uuid|barcode|mrn|accession|name|index|row|file\w*|path|date|dob|year|batch|plate|scanner"
        r"|redaction|hospital|cent(er|re)|institution|source site|tss|site(?<=^site)|split|fold|column \d+"
        r"|(patient|case|record|sample|slide) (no|nr|number)"
    ),
    "measures PD-L1 itself": r"label|pd ?l ?1|cd ?274|tps|cps|22 ?c ?3|sp ?(142|263)|expression",
}
_FIT_STATISTICS = re.compile(r"pvalue|correlation|rmse|absolutescore.*")
_ORDERED = re.compile(r"(?:stage |grade |g|r|[cp]?[tnm])?(0|[1-4]|iv|i{1,3})(?:[a-d]\d?)?(?: ?\(.*\))?")
_UNSTAGED = re.compile(r"(?:stage |grade |g|r|[cp]?[tnm])(x|is|b)|is|i/ii nos")
_BOUNDS = {
    ">": re.compile(r"(?:>|over|above|older than) ?([\d.,]+)"),
    "<": re.compile(r"(?:<|under|below|younger than) ?([\d.,]+)"),
    "=": re.compile(r"(?:[<>]=|[≥≤]) ?([\d.,]+)|([\d.,]+) ?(?:\+|(?:years )?(?:or|and) (?:older|over|above|more))"),
}
_RESTATES_LABEL = "restates the label"
_POSSIBLY_PRIVATE = "may be private: name it in clinical_features to use it"
_ROMAN = {"i": 1, "ii": 2, "iii": 3, "iv": 4}


@dataclass(frozen=True)
class Covariates:
    values: pd.DataFrame
    """Floats, with NaN where unknown: a row for each patient (the index) and a column for each feature."""
    left_out: pd.DataFrame
    """column, reason."""


def read_immune(
    paths: Sequence[Path],
    slides: pd.DataFrame,
    labels: pd.DataFrame | None = None,
    source: CohortSource = DEFAULT_SOURCE,
) -> Covariates:
    """Every numeric column of tables such as CIBERSORT's, as the mean over a tumour's aliquots.

    A column that is a copy of the expression in `labels` (see `Cohort.labels`) is left out.
    """
    features: dict[str, pd.Series] = {}
    left_out = []
    for path, name, cells, samples in _iterate_columns(paths, slides, source):
        encoded: dict[str, pd.Series] | str
        if _FIT_STATISTICS.fullmatch(normalize_name(name)):
            encoded = "a statistic of the fit"
        elif not cells.dropna().map(is_number).mean() > 0.5:
            encoded = "not numeric"
        else:
            check_one_value_per_sample(cells, samples[~samples.is_tumor], path)
            encoded = _encode_column(select_tumor_values(cells, samples, path), name, path, is_named=False)
        if labels is not None and not isinstance(encoded, str) and copies_expression(encoded, labels):
            encoded = _RESTATES_LABEL
        left_out += _add_features(features, encoded, name, path)
    return _build_covariates(features, left_out, slides)


def read_clinical(
    paths: Sequence[Path],
    slides: pd.DataFrame,
    selected_columns: Sequence[str] = (),
    label: str | None = None,
    labels: pd.DataFrame | None = None,
    source: CohortSource = DEFAULT_SOURCE,
) -> Covariates:
    """Numbers as they are, stages and grades in their order, and other categories as 0 or 1.

    Only the `selected_columns` columns are read, or else all that are not outcomes, identifiers or possibly private.
    The column `label` never is, nor any column that restates `labels` (see `Cohort.labels`).
    """
    requested, seen = set(map(normalize_name, selected_columns)), set()
    features: dict[str, pd.Series] = {}
    left_out = []
    for path, name, cells, samples in _iterate_columns(paths, slides, source):
        seen.add(normalize_name(name))
        words = " ".join(split_words(name))
        reason = next(
            (
                description
                for description, rule in _EXCLUDED_COLUMN_PATTERNS.items()
                if re.search(rf"\b({rule})\b", words)
            ),
            None,
        )
        if requested:
            reason = None if normalize_name(name) in requested else "not in clinical_features"
        if label and normalize_name(name) == normalize_name(label):
            reason = "the label"
        encoded = reason or _encode_column(
            select_tumor_values(cells, samples, path), name, path, is_named=bool(requested)
        )
        if labels is not None and not isinstance(encoded, str) and restates_label(encoded, labels):
            encoded = _RESTATES_LABEL
        left_out += _add_features(features, encoded, name, path)
    if paths and (unknown := [name for name in selected_columns if normalize_name(name) not in seen]):
        raise InputError(f"`clinical_features` names {format_examples(unknown)}, which no `clinical` table has.")
    return _build_covariates(features, left_out, slides)


def _iterate_columns(
    paths: Sequence[Path], slides: pd.DataFrame, source: CohortSource
) -> Iterator[tuple[Path, str, pd.Series, pd.DataFrame]]:
    """For each column that is not an id: its table, its name, the cells of the cohort's samples, and those samples."""
    for path in paths:
        table = _orient_samples_as_rows(read_table(path, source), slides).drop_duplicates()
        samples = identify_samples(table, slides, source, path)
        names = {column: column for column in table.columns}
        if all(column.startswith(UNNAMED.format("")) for column in names):  # no header: use the file's name
            numeric = [column for column in names if table[column].dropna().map(is_number).all()]
            names |= {c: _derive_feature_name(path) + (f" {c}" if len(numeric) > 1 else "") for c in numeric}
        for column, name in names.items():
            cells = table[column].loc[samples.index]
            cells = cells.mask(cells.map(is_undetermined).astype(bool))
            if not _is_identifier(name, cells.dropna(), samples):
                yield path, name, cells, samples


def _add_features(
    features: dict[str, pd.Series], encoded: dict[str, pd.Series] | str, name: str, path: Path
) -> list[tuple[str, str]]:
    """Add a column's features, or return its row for `left_out` if `encoded` is a reason."""
    if isinstance(encoded, str):
        return [(name, encoded)]
    for feature, values in encoded.items():
        features[f"{feature} ({_derive_feature_name(path)})" if feature in features else feature] = values
    return []


def _build_covariates(
    features: dict[str, pd.Series], left_out: list[tuple[str, str]], slides: pd.DataFrame
) -> Covariates:
    patients = pd.Index(sorted(set(slides.patient_id)), name="patient_id")
    return Covariates(pd.DataFrame(features, patients), pd.DataFrame(left_out, columns=["column", "reason"]))


def _orient_samples_as_rows(table: pd.DataFrame, slides: pd.DataFrame) -> pd.DataFrame:
    """xCell and MCP-counter write a column for each sample."""
    known = {normalize_id(name) for name in slides.patient_id}
    if table.columns.map(normalize_id).isin(known).sum() >= 2:
        return table.set_index(table.columns[0]).T.rename(columns=str).rename_axis("sample_id").reset_index()
    if table.columns[0] in set(slides.patient_id):  # no header: a patient's values must not be shown as column names
        rows = [clean_text_cells(table.columns.to_series()).to_numpy(), *table.to_numpy()]
        return pd.DataFrame(rows, columns=[UNNAMED.format(index + 1) for index in range(table.shape[1])], dtype=object)
    return table


def _is_identifier(name: str, cells: pd.Series, samples: pd.DataFrame) -> bool:
    if normalize_name(name) in map(normalize_name, ID_COLUMNS):
        return True
    is_id = (cells == samples["sample"].loc[cells.index]) | cells.map(parse_barcode).notna()
    return len(cells) > 0 and bool(is_id.all())


def _encode_column(cells: pd.Series, name: str, path: Path, is_named: bool) -> dict[str, pd.Series] | str:
    """The features that one column gives, or why it gives none. `cells` may repeat a patient.

    Categories appear in the features' names, so the column must be harmless or named by the user (`is_named`).
    """
    if cells.index.nunique() < MIN_PATIENTS:
        return f"known for under {MIN_PATIENTS} patients"
    text = cells.map(normalize_value)
    staged = text[~text.map(lambda cell: bool(_UNSTAGED.fullmatch(cell)))].map(_ORDERED.fullmatch)
    parts = cells.map(_split_bound)
    numbers, bounds = parts.str[0], parts.str[1]
    if numbers.map(is_number).mean() > 0.8 and (bounds == "").mean() > 0.2 and not staged.notna().all():
        if not is_named and holds_record_numbers(cells):
            return _POSSIBLY_PRIVATE
        features = {name: _apply_bounds(parse_numbers(numbers, path), bounds)}
    elif staged.notna().mean() >= 0.9:  # the few that fit no stage are unknown
        features = {name: staged.dropna().map(lambda match: float(_ROMAN.get(match[1], match[1])))}
    else:
        counts = text.reset_index().drop_duplicates().iloc[:, 1].value_counts()
        levels = sorted(counts.index[counts >= MIN_IN_CATEGORY])
        if len(levels) > MAX_CATEGORIES or counts[levels].sum() < counts.sum() / 2:
            return "free text, or too many categories"
        if not is_named and len(counts) > 1 and not is_harmless_column(name, cells):
            return _POSSIBLY_PRIVATE
        if len(counts) == 2:  # the other indicator is redundant
            levels = [level for level in levels if level in ("yes", "positive", "+")] or levels[-1:]
        features = {f"{name}: {level}": (text == level).astype(float) for level in levels}
    means = {feature: values.groupby(level=0).mean() for feature, values in features.items()}
    return {feature: values for feature, values in means.items() if values.nunique() > 1} or "constant"


def _split_bound(cell: str) -> tuple[str, str]:
    """The number in a censored value such as `>89` or `90+`, and its key in `_BOUNDS`; else the cell and ""."""
    for bound, pattern in _BOUNDS.items():
        if match := pattern.fullmatch(cell.casefold()):
            return "".join(match.groups("")), bound
    return cell, ""


def _apply_bounds(values: pd.Series, bounds: pd.Series) -> pd.Series:
    """A censored value is the nearest one that it allows: `>89` is 90 among whole numbers."""
    directions = bounds.map({">": 1, "<": -1}).fillna(0).to_numpy()
    return values + directions * (1 if (values % 1 == 0).all() else math.ulp(values.abs().max()))


def _derive_feature_name(path: Path) -> str:
    return "Leukocyte fraction" if "leuk" in path.name.lower() else path.name.partition(".")[0]
