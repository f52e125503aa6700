"""Finding a notebook's parameters, whether JupyterLab, papermill or `pdl1 run` started it."""

import textwrap
from pathlib import Path
from typing import Any

import psutil

from pdl1lib.errors import InputError
from pdl1lib.files import compute_digest, get_bundled_directory, make_file_stem, read_json
from pdl1lib.params.base import resolve_path
from pdl1lib.run.parameters_cell import CellValues
from pdl1lib.run.params_files import find_inputs, load_params, locate_paths, read_values
from pdl1lib.run.provenance import SAVED_PARAMS
from pdl1lib.run.relocation import relocate_params
from pdl1lib.run.schema import Params

MAX_DISPLAYED_CHARACTERS = 700  # of one value


def get_project_directory() -> Path:
    """The base of a parameters cell's relative paths. JupyterLab starts a kernel in notebooks/, papermill above it."""
    return Path.cwd().parent if Path.cwd().name == "notebooks" else Path.cwd()


def load_notebook_params(cell: CellValues) -> tuple[Params, Path | None]:
    """The cell's values on top of the study that they select, and that study's params file."""
    project_directory = get_project_directory()
    given = {key: locate_paths(value, project_directory) for key, value in cell.assigned.items()}
    given |= {key: locate_paths(value, Path.cwd()) for key, value in cell.injected.items()}  # from a command line
    overrides = {key: value for key, value in given.items() if value is not None}
    params_file = overrides.pop("params_file", None)
    if cell.injected and (files := _find_papermill_files()):
        return _load_papermill_files(files, overrides), files[0]
    if "params_file" not in cell.injected and {"slides", "extends"} & set(cell.injected):
        params_file = None

    def get_run_directory(name: object) -> Path:
        return project_directory / "runs" / make_file_stem(str(name))

    defaults = {"out": get_run_directory(overrides["name"])} if "name" in overrides else {}
    if params_file is not None:
        file = _resolve_key("params_file", params_file)
        return load_params(file, overrides, defaults), file

    run_directory = overrides.get("out", defaults.get("out"))
    defines_cohort = bool({"slides", "extends", "simulate"} & set(overrides))
    if run_directory is not None and not defines_cohort:
        run_directory = _resolve_key("out", run_directory)
        if (saved_file := run_directory / SAVED_PARAMS).is_file():
            return load_params(None, overrides, relocate_params(read_json(saved_file), run_directory)), None

    inputs = find_inputs(overrides)
    if defines_cohort or inputs:
        # Derived from the slide table alone, if any, so that notebooks that name further inputs share the run.
        source = overrides.get("slides", overrides.get("extends", inputs))
        name = f"study-{compute_digest(str(source))[:6]}"
        return load_params(None, overrides, {"name": name, "out": get_run_directory(name)} | defaults), None

    demo_file = project_directory / "params/demo.yaml"
    demo_file = demo_file if demo_file.exists() else get_bundled_directory("params") / "demo.yaml"
    return load_params(demo_file, overrides, {"out": get_run_directory("demo")} | defaults), demo_file


def format_values_in_force(cell: CellValues, params: Params, params_file: Path | None) -> str:
    """Markdown with the run directory and the effective value of each key in the cell."""
    values = params.model_dump(mode="json") | {"params_file": params_file and str(params_file)}
    if params.threshold is None and params.expression and not (params.model or params.label_column):
        values["threshold"] = "tertile"  # the schema has no default, because a saved model may supply the rule
    lines = [
        f"Run directory: {params.out}",
        f"Relative paths start at: {get_project_directory()}",
        "",
    ]
    lines += [_format_assignment(key, values[key]) for key in cell.assigned | cell.injected if key in values]
    title = "**Parameters in force**" + (" (simulated data)" if params.simulate else "")
    return f"{title}\n\n" + textwrap.indent("\n".join(lines), "    ")  # a code block, so values are not markup


def _format_assignment(key: str, value: Any) -> str:
    text = f"{key} = {value!r}"
    text = text if len(text) <= MAX_DISPLAYED_CHARACTERS else f"{text[:MAX_DISPLAYED_CHARACTERS]} ..."
    return textwrap.fill(text, 80, subsequent_indent="    ") if isinstance(value, dict) else text


def _resolve_key(key: str, value: Any) -> Path:
    try:
        return resolve_path(value)
    except (TypeError, ValueError) as error:
        raise InputError(f"`{key}` must be one path: {error}.") from None


def _load_papermill_files(files: list[Path], overrides: dict[str, Any]) -> Params:
    """Take injected values from the files themselves, so that their paths are relative to each file."""
    from papermill.iorw import read_yaml_file

    for file in files:
        located_values = read_values(file)
        raw_values = read_yaml_file(str(file))
        for name in [name for name in overrides if name in raw_values and overrides[name] == raw_values[name]]:
            overrides[name] = located_values.get(name)
            if file == files[0]:
                del overrides[name]
    return load_params(files[0], overrides)


def _find_papermill_files() -> list[Path]:
    """The files after papermill's -f. It passes on their values but not their paths."""
    for process in psutil.Process().parents()[:2]:
        arguments = [part for argument in process.cmdline() for part in argument.split("=", 1)]
        if any(Path(argument).stem == "papermill" for argument in arguments[:3]):
            flag_indices = [
                index for index, argument in enumerate(arguments) if argument in ("-f", "--parameters_file")
            ]
            base_directory = Path(process.environ().get("PWD", "")) if "--cwd" in arguments else Path(process.cwd())
            return [(base_directory / arguments[index + 1]).resolve() for index in flag_indices]
    return []
