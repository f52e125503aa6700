"""The base class, path types and validation of every config section."""

import difflib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo
from pydantic.fields import FieldInfo

from pdl1lib.errors import InputError

MAX_PATH_CHARACTERS = 4096
MAX_LISTED_PROBLEMS = 10
Config = TypeVar("Config", bound=BaseModel)


class ConfigSection(BaseModel):
    """Strict, immutable settings. The docstring under each field becomes its line in the manual."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False, validate_default=True
    )


class LocatedPath(str):
    """A string from a params file, with that file's directory for resolving it as a relative path."""

    directory: Path

    @classmethod
    def within(cls, text: str, directory: Path) -> "LocatedPath":
        located = cls(text)
        located.directory = directory
        return located


def resolve_path(value: str | Path) -> Path:
    """The absolute path, relative to the params file that named it. Raises ValueError if it cannot be one."""
    directory = value.directory if isinstance(value, LocatedPath) else Path.cwd()
    if len(str(value)) > MAX_PATH_CHARACTERS:
        raise ValueError(f"a path exceeds the limit of {MAX_PATH_CHARACTERS:,} characters")
    try:
        return (directory / Path(value).expanduser()).resolve()
    except (OSError, RuntimeError) as error:  # an unknown ~user, or a loop of symbolic links
        raise ValueError(f"the path cannot be resolved: {error}") from None


def _resolve_if_path(value: Any, _: ValidationInfo) -> Any:
    return resolve_path(value) if isinstance(value, str | Path) else value


def _resolve_if_directory(value: Any, info: ValidationInfo) -> Any:
    path = _resolve_if_path(value, info)
    return str(path) if isinstance(path, Path) and os.path.isdir(path) else value  # noqa: PTH112  never raises


InputPath = Annotated[Path, BeforeValidator(_resolve_if_path)]
"""A path relative to the params file that names it."""

HubIdOrDirectory = Annotated[str, BeforeValidator(_resolve_if_directory)]
Fraction = Annotated[float, Field(ge=0, le=1)]


def build_config(config_class: type[Config], values: Mapping[str, Any], origin: str) -> Config:
    """Validate `values`. The InputError names `origin`, each wrong key, and the nearest known one."""
    try:
        return config_class.model_validate(values)
    except ValidationError as error:
        known_keys = [name for name, _ in iterate_fields(config_class)]
        reported = error.errors()[:MAX_LISTED_PROBLEMS]
        problems = "\n".join(dict.fromkeys(f"  {_format_validation_error(item, known_keys)}" for item in reported))
        if error.error_count() > MAX_LISTED_PROBLEMS:
            problems += f"\n  and {error.error_count() - MAX_LISTED_PROBLEMS} more."
        raise InputError(f"{origin} cannot be used:\n{problems}") from None


def iterate_fields(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    """Every parameter by its dotted name."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        for annotation in (field.annotation, *get_args(field.annotation)):
            if isinstance(annotation, type) and issubclass(annotation, BaseModel):
                yield from iterate_fields(annotation, f"{prefix}{name}.")


def _format_validation_error(problem: Mapping[str, Any], known_keys: list[str]) -> str:
    name = ".".join(str(part) for part in problem["loc"] if not isinstance(part, int))[:200]
    if problem["type"] == "extra_forbidden":
        nested_matches = [other for other in known_keys if other.endswith(f".{name}")]
        nearest = nested_matches or difflib.get_close_matches(name.lower(), known_keys, n=1, cutoff=0)
        return f"`{name}` is not a parameter. Did you mean `{nearest[0]}`?"
    while name and name not in known_keys:  # pydantic appends the member of a union that it tried
        name = name.rpartition(".")[0]
    message = problem["msg"].removeprefix("Value error, ")
    return f"`{name}`: {message} (it is {repr(problem['input'])[:200]})." if name else message
