"""Translating the absolute paths in a run directory's records after it, or the whole study, was moved or copied."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

TABLE_KEYS = ("slides", "ihc_pairs")  # tables whose rows name files, by default relative to the table


def find_paths(value: Any, key: str = "") -> dict[str, str]:
    """The absolute paths in JSON-like parameters, by dotted key."""
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {k: path for name, item in items for k, path in find_paths(item, f"{key}.{name}".lstrip(".")).items()}
    return {key: value} if isinstance(value, str) and Path(value).is_absolute() else {}


def map_paths(value: Any, translate: Callable[[str], str]) -> Any:
    """A copy of JSON-like `value` with `translate` applied to each absolute path."""
    if isinstance(value, dict):
        return {name: map_paths(item, translate) for name, item in value.items()}
    if isinstance(value, list):
        return [map_paths(item, translate) for item in value]
    return translate(value) if isinstance(value, str) and Path(value).is_absolute() else value


def relocate_params(values: dict[str, Any], run_directory: Path) -> dict[str, Any]:
    """Parameters that were saved in `run_directory`, with the paths of the files that have moved together with it."""

    def translate(path: str) -> str:
        moved = _rebase_path(path, values["out"], str(run_directory.resolve()))
        return moved if Path(moved).exists() or Path(path).is_relative_to(values["out"]) else path

    return map_paths(values, translate)


class Relocation:
    """Maps recorded paths to current ones, given `find_paths` of the recorded and of the current parameters.

    It compares no content: callers check the fingerprints of the files that it names.
    """

    def __init__(self, recorded: Mapping[str, str], current: Mapping[str, str]) -> None:
        pairs = {
            key: (old, new)
            for key, old in recorded.items()
            if (new := current.get(key)) and (key == "out" or (Path(old).name == Path(new).name and Path(new).exists()))
        }
        self._anchors = dict(pairs.values())
        self._has_moved = any(old != new for old, new in pairs.values())
        self._tables = dict(pair for key, pair in pairs.items() if key.rpartition(".")[2] in TABLE_KEYS)
        self._directories: dict[Path, str] = {}

    def translate(self, path: str) -> str:
        if not self._has_moved or path in self._anchors:
            return self._anchors.get(path, path)
        directory = Path(path).parent
        if directory not in self._directories:
            self._directories[directory] = self._translate_directory(directory)
        return str(Path(self._directories[directory], Path(path).name))

    def _translate_directory(self, directory: Path) -> str:
        for parent in map(str, (directory, *directory.parents)):
            if parent in self._anchors:
                return _rebase_path(str(directory), parent, self._anchors[parent])
        if not self._tables:
            return str(directory)
        old, new = max(self._tables.items(), key=lambda pair: len(os.path.commonpath([pair[0], directory])))
        is_absolute_in_table = Path(new).is_file() and bytes(directory) in Path(new).read_bytes()
        return str(directory) if is_absolute_in_table else _rebase_path(str(directory), old, new)


def _rebase_path(path: str, old_anchor: str, new_anchor: str) -> str:
    return os.path.normpath(Path(new_anchor, os.path.relpath(path, old_anchor)))
