"""Which columns of a user's table may be shown in figures and reports without being named in the params."""

import re

import pandas as pd

from pdl1lib.cohort.cells import normalize_value, split_words

MAX_VALUE_LENGTH = 100
# A harmless name has at least one word of _KINDS, and no word outside _KINDS and _QUALIFIERS.
_KINDS = re.compile(
    r"sex|gender|age|race|ethnicity|ancestry|menopaus(e|al)|smok(er|ing)|tobacco|alcohol|ecog|performance|bmi"
    r"|stage|staging|[cp]?tnm|[cp]?[tnm]|grade|grading|gleason|differentiation|histolog(y|ic|ical)|histotype|subtype"
    r"|lauren|pam50|cms|cancer|tumou?r|type|organ|laterality|side(dness)?|margins?|invasion|nodal|metasta(sis|tic)"
    r"|msi|mss|mmr|microsatellite|cimp|cin|tmb|mutation|mutated|hypermutated|er|pr|her2|receptor|ebv|hpv|p16"
    r"|(hyper)?methylation"
    r"|[kn]ras|braf|egfr|alk|tp53|specimen|biopsy|resection|procedure|preparation|fixation|tissue|stain|antibody"
    r"|clone|assay|scanner|magnification|batch|site|cent(er|re)|hospital|institution|lab(oratory)?|country|cohort|arm"
)
_QUALIFIERS = re.compile(
    r"status|group|category|class|band|model|vendor|source|sample|primary|location|anatomic(al)?|molecular|final"
    r"|ajcc|uicc|figo|who|patholog(ic|ical)|clinical|residual|initial|diagnosis|at|of|ihc|study|treatment|history"
    r"|tcga|classification|immune|gastric|breast|lung|colon|bladder|prostate"
)
_GENERIC_VALUES = re.compile(
    r"yes|no|[yn0-9+-]|pos(itive)?|neg(ative)?|high|intermediate|medium|low|present|absent|(fe)?male|left|right"
    r"|mut(ant|ated)?|wt|wild[ -]?type|(no)?driver|mss|msi(-?[hl])?|[dp]mmr|biopsy|resection|surgical|ffpe|frozen"
    r"|primary|metasta(sis|tic)|never|former|current|(stage|grade) (\d|i{1,3}|iv)[a-d]?"
)
_PRIVATE_CONTENT = re.compile(r"@|\d{5}|\d{1,4}([-./])\w{1,3}\1\d{2,4}|\b(dr|prof|mrs?)\b", re.IGNORECASE)


def is_harmless_column(name: str, cells: pd.Series) -> bool:
    """Whether the column is of a known kind (sex, stage, site...) or holds only generic values such as yes and no.

    A column of a known kind is still private if it holds dates, record numbers, addresses or long text.
    """
    values = [str(cell) for cell in cells.dropna().unique() if cell != ""]
    if all(_GENERIC_VALUES.fullmatch(normalize_value(value)) for value in values):
        return True
    words = [word for word in split_words(name) if not _QUALIFIERS.fullmatch(word)]
    return (
        bool(words)
        and all(_KINDS.fullmatch(word) for word in words)
        and not any(len(value) > MAX_VALUE_LENGTH or _PRIVATE_CONTENT.search(value) for value in values)
    )


def holds_record_numbers(cells: pd.Series) -> bool:
    """Whether a numeric column is mostly distinct integers of one length and 5 digits or more, as ids and dates are."""
    digits = cells.str.replace(r"[ -]|\.0$", "", regex=True)
    is_long = digits.str.fullmatch(r"\d{4,}[1-9]").mean() > 0.7  # rounded counts end in 0
    return bool(is_long and digits.str.len().nunique() == 1 and digits.nunique() > len(digits) / 2)
