"""Slide exclusion filters and their reasons."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import format_examples, normalize_name, normalize_value, require_column
from pdl1lib.cohort.privacy import is_harmless_column
from pdl1lib.cohort.samples import NORMAL_SUFFIX, NORMAL_TISSUE, match_tissue_type, match_tumor_patterns
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import CohortSource

OTHER_PREPARATION = "other preparation"
_PREPARATIONS = {
    **dict.fromkeys(("ffpe", "diagnosticslide", "diagnostic", "dx", "paraffin"), "ffpe"),
    **dict.fromkeys(("frozen", "freshfrozen", "tissueslide", "ff", "oct"), "frozen"),
}
_FILTER_ORDER = ("other cancer type", "no cancer type", "not triple negative", "normal tissue")


def compute_exclusion_reasons(
    slides: pd.DataFrame, type_filters: dict[str, pd.Series], source: CohortSource, path: Path
) -> pd.Series:
    """For each slide, the first reason to leave it out, or ""."""
    reasons = pd.Series("", index=slides.index, dtype=object)
    for reason, dropped in chain(type_filters.items(), _iterate_filters(slides, source, path)):
        reasons[dropped & (reasons == "")] = reason
    if (reasons != "").all():
        counts = ", ".join(f"{count:,} {reason}" for reason, count in reasons.value_counts().items())
        raise InputError(
            f"Every slide in {path} is left out: {counts}. Check `cancer_type`, `preparation` and `where`."
        )
    return reasons


def sort_exclusion_reasons(reasons: pd.Series) -> list[str]:
    """The reasons that occur, in the order in which the filters apply."""
    found = set(reasons) - {""}
    return [step for step in _FILTER_ORDER if step in found] + sorted(
        found - set(_FILTER_ORDER), key=lambda reason: (reason == OTHER_PREPARATION, reason)
    )


def get_preparations(slides: pd.DataFrame) -> pd.Series:
    """Each slide's preparation ("frozen", "ffpe" or ""), from its column or else its barcode."""
    from_barcode = slides.slide_id.map(lambda slide: getattr(parse_barcode(slide), "preparation", ""))
    if "preparation" not in slides:
        return from_barcode
    stated = slides["preparation"].map(normalize_name, na_action="ignore").map(_PREPARATIONS)
    return stated.astype(object).fillna(from_barcode)


def _iterate_filters(slides: pd.DataFrame, source: CohortSource, path: Path) -> Iterator[tuple[str, pd.Series]]:
    yield "normal tissue", _is_normal_tissue(slides, source, path)
    for name, values in sorted(source.where.items()):
        column = require_column(slides, path, name)
        cells = slides[column].fillna("").astype(str).map(normalize_value)
        # The reason is shown in the report, and the values may be patients' ids.
        shown = " or ".join(values) if is_harmless_column(column, slides[column]) else "listed in `where`"
        yield f"{name} is not {shown}", ~cells.isin([normalize_value(value) for value in values])
    # Last, so that a slide left out for this reason alone still counts towards the cut-off and split.
    prepared = get_preparations(slides)
    if source.preparation and ("preparation" in slides or (prepared != "").any()):
        if "preparation" in slides and (unknown := slides.preparation[prepared == ""].dropna()).any():
            raise InputError(f"{path}, column 'preparation': write frozen or FFPE, not {format_examples(unknown)}.")
        yield OTHER_PREPARATION, prepared != source.preparation


def _is_normal_tissue(slides: pd.DataFrame, source: CohortSource, path: Path) -> pd.Series:
    is_normal = slides.slide_id.map(lambda slide: getattr(parse_barcode(slide), "is_normal", False))
    is_normal |= match_tissue_type(slides, NORMAL_TISSUE)
    tumor_ids = slides.slide_id.str.replace(NORMAL_SUFFIX, "", regex=True)
    paired_ids = slides.slide_id.str.extract(r"(?i)^(.+?)[-_. ]?t(?:umou?r)?[-_. ]?\d?$")[0]
    ambiguous = (
        (tumor_ids != slides.slide_id) & tumor_ids.isin(paired_ids) & ~is_normal & ~match_tissue_type(slides, "tumou?r")
    )
    if ambiguous.any() and not source.tumor_samples:
        raise InputError(
            f"{path}: the slides {format_examples(slides.slide_id[ambiguous])} are named like the normal tissue of a "
            "tumour-normal pair. Add a sample_type column (tumor or normal), or set `tumor_samples` to a pattern "
            "of the tumour slides' ids, such as '*_T', or '*' if all are tumour."
        )
    return is_normal | (ambiguous & ~match_tumor_patterns(slides.slide_id, source))
