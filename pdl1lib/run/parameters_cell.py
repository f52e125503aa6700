"""Finding the parameters cell in IPython's input history. A kernel sees no cell tags."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from pdl1lib.run.schema import Params

KEYS = ("params_file", "extends", *Params.model_fields)
PAPERMILL_HEADER = "# Parameters\n"


@dataclass(frozen=True)
class CellValues:
    """What the parameters cell assigned when it was last executed, and what papermill injected."""

    assigned: dict[str, Any]
    injected: dict[str, Any]


class CellWatcher:
    """The parameters cell's `values` at construction, and whether it has since been executed with others."""

    def __init__(self, namespace: Mapping[str, Any]) -> None:
        self._namespace = namespace
        self.values = read_cell_values(namespace)
        self._indices = find_parameter_cells(namespace.get("In", []))
        self._history_length = len(namespace.get("In", []))
        self._changed_keys: list[str] = []

    def find_changed_keys(self) -> list[str]:
        history = self._namespace.get("In", [])
        if len(history) != self._history_length:
            self._history_length = len(history)
            if (indices := find_parameter_cells(history)) != self._indices:
                self._indices = indices
                old, new = (cell.assigned | cell.injected for cell in (self.values, read_cell_values(self._namespace)))
                self._changed_keys = [key for key in old | new if repr(old.get(key)) != repr(new.get(key))]
        return self._changed_keys


def read_cell_values(namespace: Mapping[str, Any]) -> CellValues:
    """`namespace` is a notebook's `globals()`. With no parameters cell in its history, every key in it counts."""
    history = namespace.get("In", [])
    cell_index, injected_index = find_parameter_cells(history)
    injected = {} if injected_index is None else _read_assigned_values(namespace, injected_index)
    if cell_index is None:
        return CellValues({key: namespace[key] for key in KEYS if key in namespace}, injected)
    return CellValues(_read_assigned_values(namespace, cell_index), injected)


def find_parameter_cells(history: list[str]) -> tuple[int | None, int | None]:
    """The latest history index of the parameters cell and of papermill's cell.

    The parameters cell assigns `params_file`. If that line was deleted, it is the cell directly before `open_run`.
    """
    cell_index = injected_index = None
    for index, (source, next_source) in enumerate(zip(history, [*history[1:], ""], strict=False)):
        keys = _find_assigned_names(source).intersection(KEYS)
        # Once there is a parameters cell, a single key or one in a loop is a variable, such as `model`.
        can_replace = keys and (cell_index is None or (len(keys) > 1 and _has_only_assignments(source)))
        if source.startswith(PAPERMILL_HEADER):
            injected_index = index
        elif "params_file" in keys or ("open_run(" in next_source and can_replace):
            cell_index = index
    return cell_index, injected_index


def _read_assigned_values(namespace: Mapping[str, Any], index: int) -> dict[str, Any]:
    """The values as that cell left them. It is evaluated again if a later cell may have reused one of its names."""
    source, *later_sources = namespace["In"][index:]
    names = _find_assigned_names(source)
    reused = {name for later in later_sources if not later.startswith(PAPERMILL_HEADER) for name in _find_names(later)}
    values = dict(namespace)
    if names & reused:
        exec(source, values)
    ordered_names = dict.fromkeys(name for name in _find_names(source) if name in names)
    return {name: values[name] for name in ordered_names if name in values}


def _find_assigned_names(source: str) -> set[str]:
    """Names that `source` assigns, except helper variables: those that it reads, or with a leading `_`."""
    assigned = set(_find_names(source))
    helpers = {*_find_names(source, ast.Load), *(name for name in assigned if name.startswith("_"))}
    return assigned - helpers.difference(KEYS)


def _has_only_assignments(source: str) -> bool:
    return all(isinstance(statement, ast.Assign) for statement in ast.parse(source).body)


@lru_cache(maxsize=4096)
def _find_names(source: str, context: type = ast.Store) -> tuple[str, ...]:
    try:
        nodes = ast.walk(ast.parse(source))
    except SyntaxError:  # the history includes cells that failed
        return ()
    return tuple(node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, context))
