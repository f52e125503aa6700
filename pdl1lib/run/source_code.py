"""The code that `pdl1 run` executes: which notebooks, and digests that ignore comments, docstrings and formatting."""

import ast
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager

import pdl1lib
from pdl1lib import files
from pdl1lib.errors import InputError
from pdl1lib.run.provenance import STATE

FIRST_NOTEBOOK = "02"  # it needs only tables, so an error in them shows in seconds and not after hours of tiling
PARAMETER_TAGS = {"parameters", "injected-parameters"}
Cell = dict[str, Any]


def find_notebooks(params_file: Path, only: Sequence[str] = ()) -> list[Path]:
    """The notebooks in execution order, restricted to the numbers in `only` if it has any."""
    directory = _find_notebook_directory(params_file)
    paths = sorted(directory.glob("[0-9][0-9]_*.ipynb"), key=lambda path: (path.name[:2] != FIRST_NOTEBOOK, path.name))
    if any(b"from pdl1lib.study" in path.read_bytes() for path in paths):
        raise InputError(
            f"The notebooks in {directory} are for pdl1lib 0.1. Rename that directory, run "
            f"`pdl1 init {directory.parent}`, and repeat your edits in the new notebooks."
        )
    numbers = {number.strip()[:2].zfill(2) for number in only}
    if unknown := numbers - {path.name[:2] for path in paths}:
        raise InputError(f"There is no notebook {min(unknown)}. Give numbers from 01 to 12, as in --only 01,02.")
    return [path for path in paths if not numbers or path.name[:2] in numbers]


def compute_code_digest(notebook: Path) -> str:
    """Of the library and of the notebook's code cells, except the parameters cell, which `pdl1 run` ignores."""
    return files.compute_digest(compute_library_digest(), [*filter(None, map(_normalize_cell, _read_cells(notebook)))])


@cache
def compute_library_digest() -> str:
    paths = sorted(Path(pdl1lib.__file__).parent.rglob("*.py"))
    return files.compute_digest([normalize_source(path.read_text(encoding="utf-8")) for path in paths])


def normalize_source(source: str) -> str:
    """The syntax tree of `source` as text, without docstrings. Empty if it has no statement."""
    tree = ast.parse(source)
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
            node.body = [statement for statement in node.body if not _is_docstring(statement)]
    return "".join(map(ast.dump, tree.body))


def update_executed_text(notebook: Path, executed: Path) -> None:
    """Copy edited Markdown and comments to `executed`, whose code equals that of `notebook`, and keep its outputs."""
    content = files.read_json(executed)
    old_cells, new_cells = _read_cells(executed), _read_cells(notebook)
    if [*map(_get_source, old_cells)] == [*map(_get_source, new_cells)]:
        return
    old_code, new_code = ([*filter(_normalize_cell, cells)] for cells in (old_cells, new_cells))
    if [*map(_normalize_cell, old_code)] != [*map(_normalize_cell, new_code)]:  # the executed copy was edited
        return
    for cell in new_cells:
        if cell["cell_type"] == "code":
            cell["outputs"] = []
    for old, new in zip(old_code, new_code, strict=True):
        new |= {key: old[key] for key in ("outputs", "execution_count", "metadata")}
    parameter_cells = [cell for cell in content["cells"] if is_parameter_cell(cell)]
    index = next((index for index, cell in enumerate(new_cells) if cell["cell_type"] == "code"), 0)
    files.write_json(executed, content | {"cells": new_cells[:index] + parameter_cells + new_cells[index:]})


def is_parameter_cell(cell: Cell) -> bool:
    return bool(PARAMETER_TAGS.intersection(cell["metadata"].get("tags", [])))


def _find_notebook_directory(params_file: Path) -> Path:
    """`notebooks` beside the params file, one level above it or in the working directory; else the installed one."""
    for parent in (*params_file.resolve().parents[:2], Path.cwd()):
        if (parent / "notebooks/01_tiling.ipynb").exists() and not (parent / STATE).exists():  # not executed copies
            return parent / "notebooks"
    return files.get_bundled_directory("notebooks")


def _read_cells(notebook: Path) -> list[Cell]:
    try:
        return [cell for cell in files.read_json(notebook)["cells"] if not is_parameter_cell(cell)]
    except (ValueError, KeyError) as error:
        raise InputError(f"{notebook} is not a valid notebook ({error}). Restore it, or delete it.") from None


def _get_source(cell: Cell) -> str:
    return "".join(cell["source"])


def _normalize_cell(cell: Cell) -> str:
    if cell["cell_type"] != "code":
        return ""
    try:
        return normalize_source(TransformerManager().transform_cell(_get_source(cell)))
    except SyntaxError:  # the kernel reports it
        return _get_source(cell)


def _is_docstring(statement: ast.stmt) -> bool:
    """Includes the docstrings of attributes."""
    value = statement.value if isinstance(statement, ast.Expr) else None
    return isinstance(value, ast.Constant) and isinstance(value.value, str)
