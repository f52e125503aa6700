"""Binary labels from a column of results. Every value is mapped, known to be missing, or refused."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from pdl1lib.cohort.cells import format_examples, normalize_value
from pdl1lib.cohort.scores import apply_rule, is_score, parse_rule
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import convert_to_list

LABEL_KEYS = ("positive", "negative", "missing_values", "score_scale")
# Synonyms of a positive class, and the values that are negative beside it.
_VOCABULARIES = (
    ({"positive", "pos", "+", "(+)", "+ve"}, {"negative", "neg", "-", "(-)", "-ve"}),
    ({"high"}, {"low", "negative", "neg"}),
    ({"yes", "y"}, {"no", "n"}),
    ({"msi-h", "msi"}, {"mss", "msi-l"}),
    ({"1"}, {"0"}),
)
_UNDETERMINED = re.compile(
    r"\[?(equivocal|indeterminate|inconclusive|pending|failed|insufficient.*|qns|n\.?d\.?"
    r"|not (performed|done|tested|assessed|evaluable)|performed but not available)\]?"
)
# Not taken for the negative class even where the column has no other candidate.
_POSSIBLY_MISSING = re.compile(
    r"no (viable )?(tumou?r|tissue|result|sample|slide|stain|data)|await|pending|too (few|little)|inadequate|unsatisf"
    r"|not (yet|scor|stain|known|interpret)|un(known|clear|certain|evaluable)|missing|exclu|error|invalid|tb[cd]"
    r"|borderline|repeat|\?|\+/?-|±|^-?9+$"
)


def compute_binary_labels(cells: pd.Series, settings: Mapping[str, Any], path: Path) -> pd.Series:
    """1.0 for PD-L1 high, 0.0 for low and NaN for no result. `settings` has the values of `LABEL_KEYS`."""
    location = f"{path}, column '{cells.name}'"
    values = cells.map(_normalize_value, na_action="ignore")
    found = set(values.dropna())
    if not found:
        raise InputError(f"{location} is empty for every slide. Fill it in, or set `label_column` to another column.")
    positives = convert_to_list(settings["positive"])
    rules = [rule for rule in map(parse_rule, positives) if rule]
    if len(rules) > 1:
        raise InputError(
            f"`positive` has more than one rule: {format_examples(rule.text for rule in rules)}. Keep one."
        )
    stated: dict[str, float] = {}
    literals = [value for value in positives if not parse_rule(value)]
    for label, names in ((1.0, literals), (0.0, settings["negative"]), (math.nan, settings["missing_values"])):
        for value in map(_normalize_value, convert_to_list(names)):
            if stated.setdefault(value, label) is not label:
                raise InputError(f"'{value}' is in more than one of `positive`, `negative` and `missing_values`.")
    mapping = {value: math.nan for value in found if is_undetermined(value)}
    if "+" not in found and "0" in found:  # among 0, 1+ and 2+, a dash is an empty cell
        mapping["-"] = math.nan
    mapping |= stated
    if rules:
        scores = cells.mask(values.isin(list(mapping)))
        return apply_rule(scores, rules[0], settings["score_scale"], path).fillna(values.map(mapping).astype(float))
    mapping = _infer_classes(found - mapping.keys(), stated) | mapping
    if not any(mapping.get(value) == 1 for value in found):
        cause = f"never holds {format_examples(positives)}, only" if positives else "holds"
        raise InputError(
            f"{location} {cause} {format_examples(cells.dropna().sort_values(), 20)}. "
            "Set `positive` to the value, or to a rule such as '>= 1', that means PD-L1 high."
        )
    if len(unmapped := cells[values.notna() & ~values.isin(list(mapping))].sort_values()):
        advice = " The column holds scores, so `positive` may need a rule such as '>= 1'." * all(map(is_score, found))
        raise InputError(
            f"{location}: the meaning of {format_examples(unmapped, 20)} is not known. List each value in `positive` "
            f"(PD-L1 high), `negative` (low) or `missing_values` (no result).{advice}"
        )
    return values.map(mapping).astype(float)


def is_undetermined(cell: object) -> bool:
    """Whether a cell reports a test without a result, which must not be read as negative."""
    return bool(_UNDETERMINED.fullmatch(normalize_value(str(cell))))


def _infer_classes(values: set[str], stated: Mapping[str, float]) -> dict[str, float]:
    """The classes of those `values` that follow from the `stated` ones or from a standard pair of terms."""
    positives = {value for value, label in stated.items() if label == 1}
    inferred: dict[str, float] = {}
    for synonyms, opposites in _VOCABULARIES:
        if synonyms & (positives or values):
            inferred = dict.fromkeys(synonyms & values, 1.0) | dict.fromkeys(opposites & values, 0.0)
            break
    others = values - inferred.keys()
    has_negative = 0 in (*inferred.values(), *stated.values())
    if positives and len(others) == 1 and not has_negative and not any(map(_POSSIBLY_MISSING.search, others)):
        inferred[others.pop()] = 0.0  # a column of two values, of which the user has named the positive one
    return inferred


def _normalize_value(cell: str) -> str:
    return re.sub(r"^pd-?l-?1[ _:-]+(?=[a-z])|^pd-?l-?1 ?(?=[+-]$)", "", normalize_value(cell))
