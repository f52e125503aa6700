"""Cache keys: the content of a step's inputs, its settings and its version. No key holds a path, a time or source."""

import hashlib
import os
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

from pdl1lib import files

# Increment a version when its step's output changes. tests/test_cache_versions.py pins each to that output.
STEP_VERSIONS = {
    "simulated": 1,
    "fingerprints": 1,
    "tiles": 1,
    "features": 1,
    "augmented_features": 1,
    "checkpoints": 1,
    "aggregators": 1,
    "tps_patches": 1,
    "tps_checkpoints": 1,
    "tps_classes": 1,
}


def compute_cache_key(step: str, *parts: Any) -> str:
    """`parts` are JSON-like values, including the keys of the cached steps that this one reads."""
    return files.compute_digest(step, STEP_VERSIONS[step], *parts)


def get_cache_path(cache_directory: Path, step: str, *parts: Any) -> Path:
    """The entry's directory, or its file without a suffix."""
    return cache_directory / step / compute_cache_key(step, *parts)


def compute_content_digest(path: Path, cache_directory: Path) -> str:
    """A hash of every byte of a slide, feature file or directory. A large one is read once for each modification."""
    if path.suffix.lower() == ".mrxs" and path.with_suffix("").is_dir():  # which holds a MIRAX slide's pixels
        return files.compute_digest(_hash_file(path), _hash_once(path.with_suffix(""), cache_directory))
    return _hash_once(path, cache_directory) if files.has_metadata_fingerprint(path) else files.fingerprint_path(path)


def find_content_digest(path: Path, fingerprint: str, cache_directory: Path) -> str | None:
    """The digest that was computed for `path` when it had `fingerprint`, if any. Does not access `path`."""
    memo = _get_memo_path(path, fingerprint, cache_directory)
    return memo.read_text() if memo.exists() else None


def get_process_cache_directory() -> Path:
    """The default cache outside a run. It holds patient data, so it is private and is removed at exit."""
    return Path(_create_temporary_directory().name)


@cache
def _create_temporary_directory() -> tempfile.TemporaryDirectory:
    return tempfile.TemporaryDirectory(prefix="pdl1-cache-")


def _get_memo_path(path: Path, fingerprint: str, cache_directory: Path) -> Path:
    return cache_directory / "digests" / files.compute_digest(path.absolute(), fingerprint)


def _hash_once(path: Path, cache_directory: Path) -> str:
    memo = _get_memo_path(path, files.fingerprint_path(path), cache_directory)
    if not memo.exists():
        members = [Path(directory, name) for directory, _, names in os.walk(path) for name in names if name[0] != "."]
        hashes = sorted((str(file.relative_to(path)), _hash_file(file)) for file in members or [path] if file.is_file())
        files.write_text(memo, files.compute_digest(hashes))
    return memo.read_text()


def _hash_file(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
