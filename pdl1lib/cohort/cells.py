"""Normalising column names and parsing text cells."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np
import pandas as pd

from pdl1lib.errors import InputError

_MISSING = re.compile(
    r"|[-–—.?]|'?--|n/?a|n\.a\.|nan|null|<na>|#n/a|missing"
    r"|\[?(not[ _](available|applicable|evaluated|reported)|unknown|discrepancy)\]?",
    re.IGNORECASE,
)
_PLUS = re.compile(r"'?[1-3]?[+＋]{1,3}")
_NUMBER = r"[+-]?(?:[1-9]\d{{0,2}}(?:[{group} ']\d{{3}})+(?:[{mark}]\d*)?|\d+(?:[{mark}]\d*)?|[{mark}]\d+)"
_WITH_POINT = re.compile(_NUMBER.format(mark=".", group=",") + r"(?:[eE][+-]?\d+)?")
_WITH_COMMA = re.compile(_NUMBER.format(mark=",", group=".") + r"(?:[eE][+-]?\d+)?")
_ASCII_TRANSLATION = str.maketrans({"−": "-", "\xa0": " ", "\u202f": " ", "’": "'", "．": ".", "，": ","})
_SYNONYMS = {"true": "yes", "false": "no"}


def clean_text_cells(cells: pd.Series, keep: Collection[str] = ()) -> pd.Series:
    """Stripped text, with NaN for the tokens that mean "no value".

    The values in `keep` are exempt, and so is `-` in a column that has `+` or `1+`, where it may mean negative.
    """
    stripped = {cell: cell.replace("\u200b", "").strip() for cell in cells.unique()}
    kept = {normalize_value(value) for value in keep if value}
    if any(map(_PLUS.fullmatch, stripped.values())):
        kept.add("-")
    texts = {
        cell: text for cell, text in stripped.items() if not _MISSING.fullmatch(text) or normalize_value(text) in kept
    }
    return cells.map(texts).astype(object)


def normalize_name(name: str) -> str:
    """A name without case, spaces or punctuation: `Patient ID` and `patient_id` are the same."""
    return re.sub(r"[\W_]+", "", name.casefold())


def split_words(name: str) -> list[str]:
    """The lower-case words of a column name: `vitalStatus` and `vital_status` have the same two."""
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})", " ", name).lower())


def normalize_value(cell: str) -> str:
    """A cell in the form in which categories are compared: `Yes`, `yes` and `TRUE` are the same."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    text = re.sub(r"^'(?=[+-])", "", re.sub("[‐–—−]", "-", text))  # Excel's apostrophe marks `+` as text
    text = re.sub(r"^(\d+)[.,]0+$", r"\1", text.removesuffix("."))
    return _SYNONYMS.get(text, text)


def find_column(table: pd.DataFrame, *names: str) -> str | None:
    """The column that has the first of these names, whatever its case and punctuation."""
    for name in names:
        matches = [column for column in table.columns if normalize_name(column) == normalize_name(name)]
        if name in matches:
            return name
        if len(matches) > 1:
            raise InputError(f"The columns {format_examples(matches)} could each be '{name}'. Rename all but one.")
        if matches:
            return str(matches[0])
    return None


def require_column(table: pd.DataFrame, path: Path, *names: str) -> str:
    """As `find_column`, but its absence is an error that names the file."""
    column = find_column(table, *names)
    if column is None:
        raise InputError(f"{path} has no column '{names[0]}'. It has {format_examples(table.columns, 12)}.")
    return column


def is_number(cell: str) -> bool:
    text = cell.strip().translate(_ASCII_TRANSLATION)
    return bool(_WITH_POINT.fullmatch(text) or _WITH_COMMA.fullmatch(text))


def parse_numbers(cells: pd.Series, path: Path) -> pd.Series:
    """Floats from a text column of the file `path`, written with decimal points or decimal commas.

    The decimal mark of `1,234` is inferred from the rest of the column. Raises InputError if it is ambiguous.
    """
    texts = {cell: cell.translate(_ASCII_TRANSLATION) for cell in cells.dropna().unique()}
    point = {c: float(re.sub("[, ']", "", t)) for c, t in texts.items() if _WITH_POINT.fullmatch(t)}
    comma = {
        cell: float(re.sub("[. ']", "", text).replace(",", "."))
        for cell, text in texts.items()
        if _WITH_COMMA.fullmatch(text)
    }
    location = f"{path}, column '{cells.name}'"
    numbers = comma | point
    if invalid := [cell for cell in texts if not np.isfinite(numbers.get(cell, np.nan))]:
        raise InputError(
            f"{location}: {format_examples(invalid)} is not a number. Correct it, or leave the cell empty."
        )
    uses_point, uses_comma = point.keys() - comma.keys(), comma.keys() - point.keys()
    ambiguous = [cell for cell in point if comma.get(cell, point[cell]) != point[cell]]
    if uses_comma and not uses_point:
        numbers = comma
    elif ambiguous and (uses_comma or (not uses_point and any("," in cell for cell in ambiguous))):
        raise InputError(
            f"{location}: {format_examples(ambiguous, 1)} could have a decimal mark or a thousands separator. "
            "Save the column with decimal points and no thousands separators."
        )
    return cells.map(numbers).astype(float)


def format_examples(values: Iterable[object], max_count: int = 3) -> str:
    """The first few distinct values, quoted, for a message."""
    distinct = list(dict.fromkeys(str(value)[:80] for value in values))
    more = f" and {len(distinct) - max_count:,} more" if len(distinct) > max_count else ""
    return ", ".join(f"'{value}'" for value in distinct[:max_count]) + more
