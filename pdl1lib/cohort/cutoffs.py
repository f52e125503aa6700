"""The expression cut-off of each cancer type, and when a saved model's cut-off applies to another cohort."""

from pathlib import Path
from typing import Any, cast

import pandas as pd

from pdl1lib.cohort.cancer_types import UNKNOWN_TYPE
from pdl1lib.cohort.cells import format_examples
from pdl1lib.cohort.expression import Expression, get_gene_aliases
from pdl1lib.errors import InputError
from pdl1lib.files import fingerprint_path
from pdl1lib.params.cohort import CohortSource

QUANTILES = {"median": 1 / 2, "tertile": 2 / 3, "quartile": 3 / 4}
MIN_PATIENTS_PER_TYPE = 5
TIE_TOLERANCE = 0.03  # fraction of patients that ties may move to the low class before the description says so

Labelling = dict[str, Any]


def compute_cutoffs(
    expression: Expression, types: pd.Series, source: CohortSource, saved: Labelling | None
) -> Labelling:
    """The labelling of a cohort whose patients have these `types`; "" stands for a type that is not stated.

    Keys: gene, rule, quantile, cutoffs (by type), cutoff (if there is just one, else None), reused (types cut
    at the cut-off of `saved`), ties (the fraction high, for types where ties reduce it) and table (a digest).
    """
    if expression.values.empty:
        raise InputError(f"{source.expression} has no {source.gene} value for any tumour in the slide table.")
    groups = dict(list(expression.values.groupby(types)))
    rule, reused = _select_rule(expression, list(groups), source, saved)
    cutoffs, ties = {}, {}
    for name, values in groups.items():
        if name in reused:
            cutoffs[name] = reused[name]
        elif not isinstance(rule, str):
            cutoffs[name] = cast(float, rule)
        else:
            cutoffs[name] = float(values.quantile(QUANTILES[rule]))
            high_count = int((values > cutoffs[name]).sum())
            if len(groups) > 1:
                _check_type_size(name, len(values), high_count, source)
            if len(values) * (1 - QUANTILES[rule]) - high_count > max(1, TIE_TOLERANCE * len(values)):
                ties[name] = high_count / len(values)
    distinct = set(cutoffs.values())
    quantile = rule if isinstance(rule, str) else None
    return {
        "gene": source.gene,
        "rule": quantile if quantile and len(ties) < len(groups) else "number",
        "quantile": quantile,
        "cutoff": distinct.pop() if len(distinct) == 1 else None,
        "cutoffs": cutoffs,
        "reused": sorted(reused),
        "ties": ties,
        "n_patients": len(expression.values),
        "table": expression.digest,
    }


def describe_cutoffs(labelling: Labelling) -> str:
    gene, cutoff, rule = labelling["gene"], labelling["cutoff"], labelling["rule"]
    cutoffs, reused, ties = (labelling.get(key, {}) for key in ("cutoffs", "reused", "ties"))
    quantile = "the median" if rule == "median" else f"the upper {rule}"
    if reused and len(reused) == len(cutoffs):
        return f"{gene} above " + (
            "the model's cut-off for each cancer type" if cutoff is None else f"{cutoff:.4g}, the model's cut-off"
        )
    if len(cutoffs) <= 1 or labelling["quantile"] is None:
        origin = "" if rule == "number" else f", {quantile}"
        tied = "".join(
            f", which only {fraction:.0%} of patients exceed because of ties" for fraction in dict(ties).values()
        )
        return f"{gene} above {cutoff:.4g}{origin}{tied}"
    exceptions = [f"{name} uses the model's cut-off" for name in reused]
    exceptions += [f"ties leave {ties[name]:.0%} of {name} high" for name in ties]
    text = f"{gene} above {'a cut-off' if rule == 'number' else quantile} within each of {len(cutoffs)} cancer types"
    return text + (f" ({'; '.join(exceptions)})" if exceptions else "")


def _select_rule(
    expression: Expression, type_names: list[str], source: CohortSource, saved: Labelling | None
) -> tuple[str | float | None, dict[str, float]]:
    """The rule, and the saved cut-off of each type that reuses one."""
    if source.threshold not in (None, "model"):
        return source.threshold, {}
    if saved is None:
        if source.threshold == "model":
            raise InputError("`threshold: model` needs a trained model: use it under `external`, or with `model`.")
        return "tertile", {}
    if saved["rule"] == "column":
        raise InputError("The model's labels came from a column. Set `threshold` to a quantile or a number.")
    if get_gene_aliases(source.gene) != get_gene_aliases(saved["gene"]):
        raise InputError(
            f"The model's cut-off was set on {saved['gene']}, not {source.gene}. Set `gene`, or give this cohort "
            "its own `threshold` (tertile, or a number in its units)."
        )
    quantile = saved.get("quantile") or (saved["rule"] if saved["rule"] in QUANTILES else None)
    is_same_table = saved.get("table") == expression.digest or (
        saved.get("table_file") == fingerprint_path(cast(Path, source.expression))
    )
    if source.threshold is None and not is_same_table:
        if quantile is None:
            raise InputError(
                f"The model's cut-off of {saved['cutoff']:.4g} is in the units of its training table, and "
                f"{source.expression} is another table. Set `threshold` for this cohort: `model` if the units "
                "are the same, else a number or a quantile."
            )
        return quantile, {}
    reused = {name: cutoff for name, cutoff in saved.get("cutoffs", {}).items() if name in type_names}
    # One quantile for several types would label the type, so there it stays with the type that it was computed on.
    if saved["cutoff"] is not None and (len(type_names) == 1 or quantile is None or source.threshold == "model"):
        reused = dict.fromkeys(type_names, saved["cutoff"])
    if source.threshold == "model" and (absent := [name or UNKNOWN_TYPE for name in type_names if name not in reused]):
        raise InputError(
            f"`threshold: model`: the model has cut-offs for {format_examples(saved['cutoffs'], 40)}, and none for the "
            f"cancer type {format_examples(absent)}. Set `cancer_type`, or set `threshold` to a quantile or a number."
        )
    return quantile, reused


def _check_type_size(name: str, patient_count: int, high_count: int, source: CohortSource) -> None:
    if name == UNKNOWN_TYPE:
        raise InputError(
            f"{source.slides} gives no cancer type for {patient_count} patients, and each type has its own cut-off. "
            "Fill it in, or list the types to keep in `cancer_type`."
        )
    if patient_count < MIN_PATIENTS_PER_TYPE or not high_count:
        raise InputError(
            f"The cancer type '{name}' has {patient_count} patients with expression, {high_count} above its cut-off; "
            f"a quantile within type needs {MIN_PATIENTS_PER_TYPE} patients and both classes. List the types to keep "
            "in `cancer_type`, or merge types with `cancer_type_groups`."
        )
