"""Pathologists' scores as ranges on one scale, and rules such as `>= 1` on them."""

import math
import operator
import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from pdl1lib.cohort.cells import format_examples, split_words
from pdl1lib.errors import InputError

MAX_PERCENT, MAX_H_SCORE, MAX_GRADE = 100, 300, 3
MIN_H_SCORES = 5  # distinct values from 101 to 300 that mark an unnamed column as H-scores
_VALUE = r"(\d+(?:[.,]\d+)?|[.,]\d+)%?"
_SPELLINGS = {"≥": ">=", "≤": "<=", "=>": ">=", "=<": "<=", "–": "-", "—": "-", "−": "-", "to": "-"}
_COMPARISONS = {">=": operator.ge, ">": operator.gt, "<=": operator.le, "<": operator.lt, "=": operator.eq}
_PERCENT_NAME = re.compile(r"\b(tps|cps|tap|[it]c|pct|percent\w*)\b")
_H_SCORE_NAME = re.compile(r"\bh(isto)? ?score\b")
_UNBOUNDED_NAME = re.compile(r"\b(tpm|[fr]pkm|rsem|counts?|m?rna|cd274|tmb|mb|density|mm2|days|months)\b")
_MAPPING_ADVICE = "list such values in `positive`, `negative` or `missing_values`"


class Rule(NamedTuple):
    comparison: str
    limit: float
    text: str


class _Score(NamedTuple):
    low: float
    high: float
    measure: str  # "tps", "cps", "tc", "ic" or ""
    has_percent: bool
    is_grade: bool  # `3+` or `TC3`


def parse_rule(text: str) -> Rule | None:
    """The rule that `>= 1`, `≥50%` or `>= 2+` states; None for any other text."""
    match = re.fullmatch(rf"([<>]=?|=)=?(?:[it]c)?{_VALUE}\+?", _normalize_score_text(text))
    return Rule(match[1], _parse_number(match[2]), text) if match else None


def parse_score_ranges(cells: pd.Series, path: Path) -> pd.DataFrame:
    """The least and greatest percentage (`low`, `high`) that each of `<1%`, `1-49%`, `50%`, `>=50` allows.

    An open end is the nearest float inside it, no upper end is infinity, and an empty cell is NaN.
    """
    location, advice = f"{path}, column '{cells.name}'", "leave the cell empty"
    scores = _parse_scores(cells, location, advice)
    if scores.is_grade.any():
        raise InputError(
            f"{location}: {format_examples(scores.index[scores.is_grade])} is a grade. Write a percentage."
        )
    return scores[["low", "high"]].reindex(cells).set_axis(cells.index)


def apply_rule(cells: pd.Series, rule: Rule, scale: str | None, path: Path) -> pd.Series:
    """1.0 where a score meets `rule`, 0.0 where not, NaN for an empty cell. `scale` is the `score_scale` key."""
    location = f"{path}, column '{cells.name}'"
    scores = _parse_scores(cells, location, _MAPPING_ADVICE)
    _check_grades(scores, rule, scale, location)
    if scale == "fraction":
        if 0 < rule.limit < 1 and "%" not in rule.text:
            raise InputError(f"With `score_scale: fraction`, write the rule '{rule.text}' as a percentage, with %.")
        scores.loc[~scores.has_percent, ["low", "high"]] = scores[["low", "high"]].map(_convert_to_percent)
    _check_maximum(scores, rule, scale, str(cells.name), location)
    if scale is None:
        _check_fractions(scores, rule, location)
    compare = _COMPARISONS[rule.comparison]
    low, high = compare(scores.low, rule.limit), compare(scores.high, rule.limit)
    straddles = (low != high) | ((scores.low < rule.limit) & (rule.limit < scores.high))
    if straddles.any():
        raise InputError(
            f"{location}: {format_examples(scores.index[straddles])} spans the cut-off of the rule '{rule.text}'. "
            f"Give an exact score, choose a rule at the edge of the range, or {_MAPPING_ADVICE}."
        )
    return cells.map(low).astype(float)


def is_score(cell: str) -> bool:
    return _parse_score(cell) is not None


def _parse_scores(cells: pd.Series, location: str, advice: str) -> pd.DataFrame:
    """The fields of `_Score` for each distinct cell (the index)."""
    parsed = {cell: _parse_score(cell) for cell in cells.dropna().unique()}
    if invalid := [cell for cell, score in parsed.items() if score is None]:
        raise InputError(
            f"{location}: {format_examples(invalid, 20)} is not a score. "
            f"Write scores as 5, 5%, <1%, 1-49% or >=50%, or {advice}."
        )
    scores = pd.DataFrame(list(parsed.values()), list(parsed), _Score._fields)
    scores = scores.astype({"low": float, "high": float, "has_percent": bool, "is_grade": bool})
    measured = scores[scores.measure != ""].replace({"measure": {"tc": "tps"}}).drop_duplicates("measure")
    if len(measured) > 1:
        raise InputError(
            f"{location} mixes different scores: {format_examples(measured.index)}. Keep one kind, or {advice}."
        )
    if ((scores.measure != "") & ~scores.has_percent & (scores.low > MAX_GRADE)).any():  # `TC 1` beside `TC 60`
        scores["is_grade"] &= scores.measure == ""
    if "1+" in parsed and scores.is_grade.sum() == 1 and (scores.high == math.nextafter(1, 0)).any():  # beside `<1`
        scores.loc["1+", ["high", "is_grade"]] = math.inf, False
    return scores


def _check_grades(scores: pd.DataFrame, rule: Rule, scale: str | None, location: str) -> None:
    grades = scores.index[scores.is_grade]
    fits_grades = scores.low.isin(range(MAX_GRADE + 1)) & (scores.low == scores.high)
    others = scores.index[~fits_grades | (scores.has_percent & (scores.low > 0))]
    if len(grades) and len(others):
        raise InputError(
            f"{location} has two scales: the grades {format_examples(grades, 20)} and the scores "
            f"{format_examples(others)}. Write one scale, or {_MAPPING_ADVICE}: "
            "`positive` takes a list of a rule and values."
        )
    bare = scores.low[~scores.has_percent & (scores.low > 0)]
    if scale is None and scores.has_percent.any() and len(bare) > 1 and fits_grades[bare.index].all():
        raise InputError(
            f"{location}: {format_examples(bare.index)} could be grades among percentages. Set `score_scale: percent` "
            f"if they are percentages, or {_MAPPING_ADVICE}."
        )
    if len(grades) and (rule.limit > MAX_GRADE or "%" in rule.text or scale in ("percent", "fraction")):
        raise InputError(
            f"{location} holds the grades {format_examples(grades, 20)}, and the rule '{rule.text}' is for "
            "percentages. Set `positive` to a rule on grades, such as '>= 2', without `score_scale`."
        )


def _check_maximum(scores: pd.DataFrame, rule: Rule, scale: str | None, name: str, location: str) -> None:
    """Refuse codes for missing values, and ranges that a spreadsheet has turned into date serial numbers."""
    largest = scores.high.where(scores.high < math.inf, scores.low)
    words, above = " ".join(split_words(name)), largest[largest > MAX_PERCENT]
    if scale == "unbounded":
        return
    maximum: float = MAX_PERCENT
    if scale is None and not scores.has_percent.any() and "%" not in rule.text + name:
        if _H_SCORE_NAME.search(words):
            maximum = MAX_H_SCORE
        elif _PERCENT_NAME.search(words):
            maximum = MAX_PERCENT
        elif _UNBOUNDED_NAME.search(words) or (above % 1 > 0).sum() > 1 or rule.limit > MAX_H_SCORE:
            is_code = len(above) > 0 and re.fullmatch("9{3,}", f"{above.max():g}")
            maximum = above.max() - 1 if is_code else math.inf
        elif rule.limit > MAX_PERCENT or (above <= MAX_H_SCORE).sum() >= MIN_H_SCORES:
            maximum = MAX_H_SCORE
    if len(impossible := scores.index[largest > maximum]):
        raise InputError(
            f"{location}: {format_examples(impossible, 20)} is outside the score's range. It may be a code for a "
            f"missing value, or a range that Excel took for a date. Correct it, or {_MAPPING_ADVICE}. If the column "
            "is not a percentage, set `score_scale: unbounded`."
        )


def _check_fractions(scores: pd.DataFrame, rule: Rule, location: str) -> None:
    bare = scores.low[~scores.has_percent].round(12)
    below_one, above_one = bare[bare.between(0, 1, "neither")], bare[bare > 1]
    is_percent_rule = rule.limit >= 1 or ("%" in rule.text and rule.limit > 0)
    # Pathologists write 0.5 for "under 1%", but not 0.05 and 0.3 among whole percentages.
    is_mixed = (~below_one.isin([0.1, 0.5])).sum() > 1 and (above_one % 1 == 0).all()
    if len(below_one) and (above_one.empty or is_mixed) and (is_percent_rule or scores.has_percent.any()):
        raise InputError(
            f"{location}: {format_examples(below_one.index, 6)} could be fractions (0.5 is 50%) or percentages (0.5 is "
            "0.5%). Set `score_scale` to `fraction` or `percent`; if the column has both, write % after percentages."
        )


def _convert_to_percent(fraction: float) -> float:
    """Keeps an open end open, and 0.07 exactly 7."""
    rounded = round(fraction, 12)
    percent = round(100 * rounded, 10)
    return percent if fraction == rounded else math.nextafter(percent, math.copysign(math.inf, fraction - rounded))


def _parse_score(cell: str) -> _Score | None:
    compact = _normalize_score_text(cell)
    prefix = re.match(r"(tps|cps|ic|tc)[:=]?", compact)
    text, measure = (compact[prefix.end() :], prefix[1]) if prefix else (compact, "")
    if re.fullmatch(r"[0-3]\+?" if measure in ("ic", "tc") else r"[0-3]\+", text):
        return _Score(float(text[0]), float(text[0]), measure, False, True)
    bounds = _parse_bounds(text)
    return _Score(*bounds, measure, "%" in text, False) if bounds else None


def _parse_bounds(text: str) -> tuple[float, float] | None:
    if exact := re.fullmatch(_VALUE, text):
        return _parse_number(exact[1]), _parse_number(exact[1])
    if span := re.fullmatch(f"(?:>=)?{_VALUE}-(<?){_VALUE}", text):
        low, high = _parse_number(span[1]), _parse_number(span[3])
        return (low, math.nextafter(high, 0) if span[2] else high) if low < high else None
    if bound := re.fullmatch(f"([<>]=?){_VALUE}", re.sub(r"(.+)\+$", r">=\1", text)):
        value = _parse_number(bound[2])
        return {
            "<": (0, math.nextafter(value, 0)),
            "<=": (0, value),
            ">": (math.nextafter(value, math.inf), math.inf),
            ">=": (value, math.inf),
        }[bound[1]]
    return None


def _normalize_score_text(text: str) -> str:
    text = "".join(text.casefold().split())
    for spelling, plain in _SPELLINGS.items():
        text = text.replace(spelling, plain)
    return text


def _parse_number(text: str) -> float:
    return float(text.replace(",", "."))
