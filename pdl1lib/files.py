"""Atomic writes, CSV and JSON files, and file fingerprints."""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pandas as pd
from filelock import FileLock, Timeout

from pdl1lib.errors import InputError

HASHED_BYTES = 8 * 2**20  # larger files are slides or weights, fingerprinted by size and modification time
TEXT_COLUMNS = ("slide_id", "patient_id", "pair_id", "site", "flags")
# A cell that a spreadsheet would evaluate, or that already starts with the escaping apostrophe.
_FORMULA = r"'*(?:[\t\r]|\s*(?:[=@]|[+-](?![\d.]*$)))"


@contextmanager
def replace_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_name(f".partial-{uuid.uuid4().hex[:12]}{path.suffix}")
    try:
        yield temporary
        temporary.replace(path)
    finally:
        if temporary.is_dir():
            shutil.rmtree(temporary)
        temporary.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock `directory` against other pdl1 commands. The system releases the lock if the process dies."""
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".pdl1.lock")
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(
            f"Another pdl1 command is writing to {directory}. Wait for it, or use another --out."
        ) from None
    try:
        yield
    finally:
        lock.release()


def write_text(path: Path, text: str) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: Path, content: Any) -> None:
    """Write strict JSON: NumPy values become numbers, paths text, and NaN null."""
    non_strict = json.dumps(content, default=_to_json_value)
    write_text(path, json.dumps(json.loads(non_strict, parse_constant=lambda _: None), indent=1) + "\n")


def read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8"))


def write_csv(path: Path, table: pd.DataFrame) -> None:
    """Write a table without its index. Text that a spreadsheet would evaluate gets a leading apostrophe."""
    escaped = _rewrite_text(table, f"^(?={_FORMULA})", "'")
    with replace_atomically(path) as temporary:
        escaped.to_csv(temporary, index=False, lineterminator="\n")


def read_csv(path: Path, text: bool = False) -> pd.DataFrame:
    """Read a table that `write_csv` wrote. Ids stay text, as does every column if `text` is set."""
    table = pd.read_csv(
        path,
        dtype=str if text else dict.fromkeys(TEXT_COLUMNS, str),
        keep_default_na=False,
        na_values=[""],
    )
    return _rewrite_text(table, f"^'(?={_FORMULA})", "")


def _rewrite_text(table: pd.DataFrame, pattern: str, replacement: str) -> pd.DataFrame:
    expression = re.compile(pattern)

    def rewrite(value: Any) -> Any:
        return expression.sub(replacement, value) if isinstance(value, str) else value

    table = table.rename(columns=rewrite)
    for column in table.select_dtypes(exclude=["number", "bool"]):
        table[column] = table[column].map(rewrite)
    return table


def make_file_stem(identifier: str) -> str:
    """A file name for an id: the id itself where that is safe, and never one that leaves its directory."""
    if re.fullmatch(r"\w[\w .+,()-]*", identifier) and len(identifier.encode()) <= 180:
        return identifier
    return f"{re.sub(r'[^A-Za-z0-9-]', '_', identifier)[:80]}~{compute_digest(identifier)[:8]}"


def compute_digest(*parts: Any) -> str:
    """A short hash of settings, arrays and other JSON-like values, for use as a cache key."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True, default=_to_json_value).encode()).hexdigest()[:20]


def fingerprint_path(path: Path) -> str:
    """A value that changes whenever the file, or any file under the directory, does."""
    if path.is_dir():
        files = [Path(directory, name) for directory, _, names in os.walk(path) for name in names]
        return compute_digest(sorted((str(file.relative_to(path)), _get_size_and_mtime(file)) for file in files))
    if not path.exists():
        return "missing"
    if path.stat().st_size > HASHED_BYTES:
        return _get_size_and_mtime(path)
    return hashlib.sha256(path.read_bytes()).hexdigest()[:20]


def has_metadata_fingerprint(path: Path) -> bool:
    """Whether `fingerprint_path` uses sizes and modification times in place of content."""
    return path.is_dir() or (path.exists() and path.stat().st_size > HASHED_BYTES)


def get_bundled_directory(name: str) -> Path:
    """The notebooks, params or data_manifests directory of a wheel or of a checkout."""
    package = Path(__file__).parent
    return package / "bundled" / name if (package / "bundled").is_dir() else package.parent / name


def check_format(path: Path, version: object, latest_version: int) -> None:
    """Refuse a stored file whose format version this release does not know."""
    if version not in range(1, latest_version + 1):
        raise InputError(
            f"{path} has format version {version}, and this pdl1lib reads versions up to {latest_version}. "
            "Upgrade pdl1lib, or check that pdl1lib wrote the file."
        )


def _get_size_and_mtime(path: Path) -> str:
    if not path.exists():  # a broken link
        return "missing"
    status = path.stat()
    return f"{status.st_size}-{status.st_mtime_ns}"


def _to_json_value(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")
