"""The execution of cells in IPython: which ones failed, and stopping a notebook early."""

import warnings
from typing import Any, NoReturn

from IPython.core.getipython import get_ipython

from pdl1lib.errors import IncompleteRunError

_errors: dict[str, str] = {}  # exception class by cell id, or by source where the client sends no id


class NotebookSkipped(BaseException):
    """Stops Run All. It is not displayed."""


def is_interactive() -> bool:
    """Whether an editor such as JupyterLab sent the current cell. Papermill and nbconvert send no cell id."""
    request: dict[str, Any] = getattr(get_ipython(), "get_parent", dict)()
    return "cellId" in request.get("metadata", {})


def stop_notebook() -> NoReturn:
    """Execute no further cell, and report no failure."""
    if is_interactive() and (shell := get_ipython()):
        shell.set_custom_exc((NotebookSkipped,), lambda *_, **__: [])
        raise NotebookSkipped
    warnings.filterwarnings("ignore", "To exit")
    raise SystemExit(0)  # the only exception that papermill accepts as success


def track_cell_errors() -> None:
    """Start with no errors. JupyterLab lets the last cell run after an error in an earlier one."""
    _errors.clear()
    if shell := get_ipython():
        shell.events.register("post_run_cell", _record_result)  # a repeated registration is ignored


def get_cell_errors() -> list[str]:
    """The exception class of each cell whose latest execution failed or was interrupted."""
    return list(_errors.values())


def _record_result(result: Any) -> None:
    key = result.info.cell_id or result.info.raw_cell
    error = result.error_before_exec or result.error_in_exec
    if error is None or isinstance(error, IncompleteRunError | SystemExit | NotebookSkipped):
        _errors.pop(key, None)
    else:
        _errors[key] = type(error).__name__
