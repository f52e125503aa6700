"""From params files and overrides to validated parameters."""

import os
import reprlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

from pdl1lib.errors import InputError
from pdl1lib.params.base import LocatedPath, build_config, iterate_fields, resolve_path
from pdl1lib.run.schema import Params
from pdl1lib.run.yaml_reader import MAX_BYTES, MAX_DEPTH, parse_yaml

MAX_EXTENDS_FILES = 16


def load_params(
    path: Path | str | None = None,
    overrides: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
) -> Params:
    """Validate `overrides` on top of a params file on top of `defaults`.

    Keys of `overrides` may be dotted, and its paths are relative to the working directory.
    """
    file = None if path is None else Path(path).resolve()
    values = {} if file is None else read_values(file)
    for key, value in (overrides or {}).items():
        for part in reversed(key.split(".")):
            value = {part: value}
        values = merge_values(values, _apply_extends(locate_paths(value, Path.cwd()), ()))
    project_directory = Path.cwd() if file is None else file.parent
    project_directory = project_directory.parent if project_directory.name == "params" else project_directory
    stem = file.stem if file else "study"
    defaults = {"name": stem, "out": project_directory / "runs" / stem, **(defaults or {})}
    return validate_params(
        merge_values(defaults, {key: value for key, value in values.items() if value is not None}), file
    )


def find_inputs(values: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `values` that name input files or external cohorts, by dotted key."""
    inputs = {}
    for key, field in iterate_fields(Params):
        value: Any = values
        for part in key.split("."):
            value = value.get(part) if isinstance(value, Mapping) else None
        is_input = key == "external" or (contains_type(field.annotation, Path) and key not in ("out", "cache"))
        if is_input and value:
            inputs[key] = value
    return inputs


def contains_type(annotation: Any, expected: type) -> bool:
    """Whether `expected` occurs anywhere in a type annotation."""
    return annotation is expected or any(contains_type(argument, expected) for argument in get_args(annotation))


def validate_params(values: Mapping[str, Any], file: Path | None = None) -> Params:
    return build_config(Params, values, file.name if file else "The parameters")


def read_values(file: Path, children: Sequence[Path] = ()) -> dict[str, Any]:
    """A file's values on top of those of the files that it extends."""
    if file in children:
        raise InputError(f"{file.name} extends itself. Remove the `extends` that creates the cycle.")
    if len(children) >= MAX_EXTENDS_FILES:
        raise InputError(f"{children[0].name} exceeds the limit of {MAX_EXTENDS_FILES} files in an `extends` chain.")
    if not os.path.isfile(file):  # noqa: PTH113  Path.is_file raises for a name that is too long
        raise InputError(f"There is no params file {file}. Check the path; `pdl1 init DIR` writes examples.")
    if file.stat().st_size > MAX_BYTES:
        raise InputError(f"{file.name} is larger than 1 MB, the limit for a params file. Is it the right file?")
    with file.open("rb") as stream:
        values = parse_yaml(stream, file.name)
    if not isinstance(values, dict):
        raise InputError(f"{file.name} must hold `key: value` lines, such as `slides: slides.csv`.")
    return _apply_extends(locate_paths(values, file.parent), [*children, file])


def parse_override(text: str) -> Any:
    """A value from the command line: YAML, but a rule such as `>= 1` needs no second pair of quotes."""
    return text if text.startswith((">", "%", "*")) else parse_yaml(text, f"The value {reprlib.repr(text)}")


def merge_values(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in overrides.items():
        base_value = merged.get(key)
        merged[key] = (
            merge_values(base_value, value) if isinstance(base_value, dict) and isinstance(value, dict) else value
        )
    return merged


def _apply_extends(values: dict[str, Any], children: Sequence[Path]) -> dict[str, Any]:
    parent = values.pop("extends", None)
    if parent is None:
        return values
    if not isinstance(parent, LocatedPath):
        raise InputError("`extends` takes the path of one params file.")
    try:
        parent_file = resolve_path(parent)
    except ValueError as error:
        raise InputError(f"`extends`: {error}.") from None
    inherited = read_values(parent_file, children)
    # A study that extends another must not overwrite its results.
    return merge_values({key: value for key, value in inherited.items() if key not in ("name", "out")}, values)


def locate_paths(value: Any, directory: Path, depth: int = 1) -> Any:
    """Attach `directory` to each string or Path in `value` that has none, as the base in case it is a path."""
    if depth > MAX_DEPTH:  # dotted keys and values from a notebook do not pass through the YAML parser
        raise InputError(f"A parameter exceeds the limit of {MAX_DEPTH} levels of nesting.")
    if isinstance(value, dict):
        return {key: locate_paths(item, directory, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [locate_paths(item, directory, depth + 1) for item in value]
    return LocatedPath.within(str(value), directory) if type(value) is str or isinstance(value, Path) else value
