"""The output directory of `embed` and `predict`: a table row and some files for each slide, updated in transactions.

New files, the new table and the new manifest are written to a staging directory. Writing the manifest there commits
the transaction. Its files are then renamed into the output directory, by the next command if this one is killed.
"""

import shutil
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from pdl1lib import files
from pdl1lib.errors import InputError

FORMAT = 1
LEGACY_MANIFEST = ".pdl1-outputs.json"  # version 0.1 recorded only the names of the files that it wrote
SCORED_STATUSES = ("ok", "review")
# A commit rewrites the whole table. Commits are spaced by this multiple of their duration, so the total stays linear.
COMMIT_INTERVAL_FACTOR = 10

Row = dict[str, Any]


@dataclass(frozen=True)
class OutputLayout:
    table_name: str
    columns: Sequence[str]
    integer_columns: Sequence[str]
    suffixes: Sequence[str]
    """Of every file that a slide can have beside this table."""

    def get_file_names(self, slide_id: str) -> list[str]:
        stem = files.make_file_stem(slide_id)
        return [stem + suffix for suffix in self.suffixes]

    def build_table(self, rows: Sequence[Row], extra_columns: Sequence[str] = ()) -> pd.DataFrame:
        known_values = [{name: value for name, value in row.items() if value is not None} for row in rows]
        table = pd.DataFrame(known_values, columns=[*self.columns, *extra_columns])
        return table.assign(**{name: table[name].astype(float).astype("Int64") for name in self.integer_columns})


@dataclass
class SlideRecord:
    """A slide's result. `path`, `content_id` and `input_key` are empty for a row that version 0.1 wrote."""

    row: Row
    path: str = ""
    content_id: str = ""
    input_key: str = ""
    """Digest of the slide's fingerprint, the model and the settings."""
    file_sizes: dict[str, int] = field(default_factory=dict)

    @property
    def is_scored(self) -> bool:
        return self.row["status"] in SCORED_STATUSES


class ResultStore:
    """Made by `open_result_store`. Not thread-safe."""

    def __init__(self, directory: Path, layout: OutputLayout) -> None:
        self.directory, self.layout = directory, layout
        self.staging_directory = directory / f".pdl1-staging-{Path(layout.table_name).stem}"
        self.next_commit_time = 0.0
        self._manifest_name = f".pdl1-{Path(layout.table_name).stem}.json"
        self._obsolete_files: set[str] = set()
        self.recover_transaction()
        legacy_manifest = directory / LEGACY_MANIFEST
        self.legacy_files: set[str] = set(files.read_json(legacy_manifest)) if legacy_manifest.exists() else set()
        # Keys are case-folded, because ids name files and some file systems ignore case.
        self.records = {record.row["slide_id"].casefold(): record for record in self._read_records()}

    def get_record(self, slide_id: str) -> SlideRecord | None:
        return self.records.get(slide_id.casefold())

    def get_owned_files(self, slide_id: str) -> set[str]:
        """The names of the slide's files that this command may replace."""
        record = self.get_record(slide_id)
        return self.legacy_files.intersection(self.layout.get_file_names(slide_id)).union(
            record.file_sizes if record else ()
        )

    def check_ownership(self, names: Sequence[str], owned: set[str]) -> None:
        for name in names:
            if name not in owned and (self.directory / name).exists():
                raise InputError(
                    f"{self.directory / name} exists, and this command did not write it. Use another --out."
                )

    def has_all_files(self, record: SlideRecord) -> bool:
        return _get_file_sizes(self.directory, list(record.file_sizes)) == record.file_sizes

    def stage_record(self, record: SlideRecord) -> None:
        """Replace a slide's row at the next commit and, if it was scored, its files by those in `staging_directory`."""
        slide_id = record.row["slide_id"]
        if record.is_scored:
            record.file_sizes = _get_file_sizes(self.staging_directory, self.layout.get_file_names(slide_id))
            self._obsolete_files |= self.get_owned_files(slide_id) - set(record.file_sizes)
        self.records[slide_id.casefold()] = record

    def discard_staged_files(self, slide_id: str) -> None:
        for name in self.layout.get_file_names(slide_id):
            (self.staging_directory / name).unlink(missing_ok=True)

    def commit_transaction(self) -> None:
        start_time = time.monotonic()
        rows = [record.row for record in self.records.values()]
        # Rows that a model of another kind wrote keep their columns until they are replaced.
        extra_columns = sorted(set().union(*rows) - set(self.layout.columns))
        files.write_csv(self.staging_directory / self.layout.table_name, self.layout.build_table(rows, extra_columns))
        manifest = {
            "format": FORMAT,
            "obsolete_files": sorted(self._obsolete_files),
            "slides": [vars(record) for record in self.records.values()],
        }
        files.write_json(self.staging_directory / self._manifest_name, manifest)
        self._publish_staged_files(manifest)
        self._obsolete_files.clear()
        end_time = time.monotonic()
        self.next_commit_time = end_time + COMMIT_INTERVAL_FACTOR * (end_time - start_time)

    def recover_transaction(self) -> None:
        """Finish a transaction that was committed, and discard one that was not."""
        if (staged_manifest := self.staging_directory / self._manifest_name).exists():
            self._publish_staged_files(_read_manifest(staged_manifest))
        shutil.rmtree(self.staging_directory, ignore_errors=True)

    def _publish_staged_files(self, manifest: Mapping[str, Any]) -> None:
        """Idempotent: the manifest is renamed last."""
        last_names = [self.layout.table_name, self._manifest_name]
        staged_names = {path.name for path in self.staging_directory.iterdir()}
        for name in manifest["obsolete_files"]:
            (self.directory / Path(name).name).unlink(missing_ok=True)
        for name in [*staged_names.difference(last_names), *last_names]:
            if name in staged_names:
                (self.staging_directory / name).replace(self.directory / name)

    def _read_records(self) -> list[SlideRecord]:
        if (manifest := self.directory / self._manifest_name).exists():
            return [SlideRecord(**values) for values in _read_manifest(manifest)["slides"]]
        self.check_ownership([self.layout.table_name], self.legacy_files)
        if not (table := self.directory / self.layout.table_name).exists():
            return []
        # As text, so that every digit is kept.
        return [SlideRecord(row.dropna().to_dict()) for _, row in files.read_csv(table, text=True).iterrows()]


@contextmanager
def open_result_store(directory: Path, layout: OutputLayout) -> Iterator[ResultStore]:
    """Lock `directory` for the duration of the block."""
    with files.lock_directory(directory):
        store = ResultStore(directory, layout)
        store.staging_directory.mkdir()
        try:
            yield store
        finally:
            store.recover_transaction()


def _read_manifest(path: Path) -> dict[str, Any]:
    try:
        manifest = files.read_json(path)
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON ({error}). Restore it, or use another --out.") from None
    files.check_format(path, manifest.get("format"), FORMAT)
    return manifest


def _get_file_sizes(directory: Path, names: Sequence[str]) -> dict[str, int]:
    return {name: (directory / name).stat().st_size for name in names if (directory / name).exists()}
