"""One-line explanations of why a notebook cannot read an earlier notebook's output, and what to do."""

from functools import reduce
from typing import Any

from pdl1lib.inference.registry import trains_tiles
from pdl1lib.run.params_files import merge_values
from pdl1lib.run.provenance import ProvenanceStore
from pdl1lib.run.relocation import find_paths

MAIN_NOTEBOOKS = ("01_tiling", "02_labels_splits", "03_milts_training", "04_slide_aggregation")


def describe_missing_output(store: ProvenanceStore, notebook: str, name: str) -> str:
    """Names every notebook that must run before `notebook` and has no current results."""
    required = [other for other in MAIN_NOTEBOOKS if other < notebook]
    required += ["05_evaluation"] * (notebook == "10_pan_cancer")
    needs_tile_training = store.params["model"] is None and trains_tiles(store.params["method"])
    pending = [
        other
        for other in required
        if (needs_tile_training or other != "03_milts_training") and store.status(other) != "done"
    ]
    remedy = f"Run {_list_notebooks(pending)} first" if pending else "Run the earlier notebooks first"
    return f"{remedy}: the run `{store.directory.name}` has no {name} yet."


def describe_stale_output(store: ProvenanceStore, producer: str, name: str, reason: str, show_values: bool) -> str:
    """`show_values` adds both values of each changed parameter. They may be private, so not for the report."""
    stale = sorted(other for other in {producer, *store.find_dependencies(producer)} if store.get_stale_reason(other))
    rerun = f"{_list_notebooks(stale or [producer])} again"
    recorded: dict[str, Any] = {}
    current: dict[str, Any] = {}
    for notebook in stale if show_values and reason.startswith("the parameter") else []:
        for key, value in store.records[notebook].params.items():
            nested = reduce(lambda inner, part: {part: inner}, reversed(key.split(".")), value)
            # A path also differs after the study was moved, which is no change.
            if f"`{key}`" in reason or not find_paths(value):
                old, new = _find_differences(nested, store.params)
                recorded, current = merge_values(recorded, old), merge_values(current, new)
    if not recorded:
        return f"{name} is out of date: {reason}. Run {rerun} with this notebook's parameters."
    remedy = f"Set the earlier values in the parameters cell, or run {rerun} with this notebook's values."
    if None in recorded.values():  # None in a cell keeps the study's value, so it cannot unset a key
        remedy = f"Restore the earlier values where you changed them, or run {rerun} with this notebook's values."
    return (
        f"`{min(recorded)}` has changed: the earlier results have {_format_assignments(recorded)}, "
        f"and this notebook has {_format_assignments(current)}. {remedy}"
    )


def describe_unused_tile_training(store: ProvenanceStore, notebook: str) -> str | None:
    """A frozen-encoder method reads nothing of notebook 03, so no stale output reveals that 03 had another `method`."""
    record, method = store.records.get("03_milts_training"), store.params["method"]
    if notebook != "04_slide_aggregation" or record is None or not record.outputs or trains_tiles(method):
        return None
    recorded = _format_assignments({"method": record.params.get("method")})
    return (
        f"Notebook 03 trained with {recorded}, and this notebook has `method = {method!r}`. "
        f"To use that tile model, set {recorded} in the parameters cell."
    )


def _find_differences(recorded: dict[str, Any], current: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The entries of `recorded` that differ in `current`, and their counterparts, recursively."""
    old: dict[str, Any] = {}
    new: dict[str, Any] = {}
    for key, value in recorded.items():
        if isinstance(value, dict) and isinstance(current.get(key), dict) and value.keys() <= current[key].keys():
            if (nested := _find_differences(value, current[key]))[0]:
                old[key], new[key] = nested
        elif value != current.get(key):
            old[key], new[key] = value, current.get(key)
    return old, new


def _format_assignments(values: dict[str, Any]) -> str:
    return ", ".join(f"`{key} = {value!r}`" for key, value in values.items())


def _list_notebooks(notebooks: list[str]) -> str:
    *others, last = (notebook[:2] for notebook in notebooks)
    return f"notebooks {', '.join(others)} and {last}" if others else f"notebook {last}"
