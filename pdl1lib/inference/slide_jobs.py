"""The resumable loop over slides that `embed` and both kinds of `predict` share."""

import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from threading import Semaphore

import pandas as pd

from pdl1lib import __version__, files
from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.errors import InputError, SlideError
from pdl1lib.inference.result_store import OutputLayout, ResultStore, Row, SlideRecord, open_result_store
from pdl1lib.parallel import track_progress
from pdl1lib.slides.fingerprints import compute_slide_fingerprint

BOOKKEEPING_COLUMNS = ("model_id", "rerun_error")
MODEL_ID_LENGTH = 12
MAX_QUEUED_RESULTS = 2  # bounds the memory of results that wait for the writer thread


@dataclass(frozen=True)
class SlideResult:
    row: Row
    """Its `status` is ok, review or the error message."""
    write_files: Callable[[Path], None] | None = None
    """Writes the slide's files into the given directory. It runs in the writer thread and may raise SlideError."""


@dataclass(frozen=True)
class SlideJob:
    label: str
    layout: OutputLayout
    model_digest: str
    """Identifies the model or encoder. An output directory holds the results of one."""
    precision: str
    compute_results: Callable[[Sequence[SlideSource]], Iterable[SlideResult]]
    """One result for each source, in order."""
    check_legacy_files: Callable[[Sequence[Path]], None] | None = None
    """Raises InputError if these files of version 0.1, which the job leaves unchanged, are from another model."""

    @property
    def model_id(self) -> str:
        return f"m{self.model_digest}"[:MODEL_ID_LENGTH]  # the letter keeps spreadsheets from reading a number


def run_slide_job(job: SlideJob, sources: Sequence[SlideSource], output_directory: Path) -> pd.DataFrame:
    """Process the slides that have no valid result in `output_directory`. Returns one row for each of `sources`."""
    with open_result_store(output_directory, job.layout) as store:
        _check_model(job, sources, store)
        input_keys = {source: _compute_input_key(job, source) for source in track_progress(sources, "Checking")}
        rows, pending = {}, []
        for source, input_key in input_keys.items():
            record = store.get_record(source.slide_id)
            _check_same_slide(source, record, output_directory)
            if record and record.is_scored and record.input_key == input_key and store.has_all_files(record):
                record.path, record.row["rerun_error"] = str(source.path.resolve()), None
                rows[source] = record.row
            else:
                owned_files = store.get_owned_files(source.slide_id)
                store.check_ownership(job.layout.get_file_names(source.slide_id), owned_files)
                pending.append(source)
        if rows:
            print(f"Skipping {len(rows)} of {len(sources)} slides, which are finished.", file=sys.stderr)

        def save_result(source: SlideSource, result: SlideResult) -> None:
            rows[source] = _stage_result(job, source, input_keys[source], result, store)

        results = track_progress(job.compute_results(pending), job.label, len(pending)) if pending else []
        _write_in_background(zip(pending, results, strict=True), save_result, store)
        if other_records := _find_other_model_records(job, store.records.values()):
            print(
                f"{len(other_records)} rows of {job.layout.table_name}, such as {other_records[0].row['slide_id']}, "
                f"do not have model_id {job.model_id}. Give those slides again to replace their results.",
                file=sys.stderr,
            )
    return job.layout.build_table([rows[source] for source in sources])


def _write_in_background(
    results: Iterable[tuple[SlideSource, SlideResult]],
    save_result: Callable[[SlideSource, SlideResult], None],
    store: ResultStore,
) -> None:
    """Compute `results` in this thread while another saves them. All that are computed are saved, even on Ctrl-C."""
    queued_tasks = Semaphore(0)

    def save_and_commit(source: SlideSource, result: SlideResult) -> None:
        queued_tasks.acquire()
        save_result(source, result)
        delay = store.next_commit_time - time.monotonic()
        if delay > 0 and queued_tasks.acquire(timeout=delay):
            queued_tasks.release()  # the next task commits this result with its own
        else:
            store.commit_transaction()

    futures: deque[Future[None]] = deque()
    with ThreadPoolExecutor(1, "pdl1-writer") as writer:
        try:
            for source, result in results:
                queued_tasks.release()
                futures.append(writer.submit(save_and_commit, source, result))
                while futures and (futures[0].done() or len(futures) > MAX_QUEUED_RESULTS):
                    futures.popleft().result()
        finally:
            queued_tasks.release()
            futures.append(writer.submit(store.commit_transaction))
            for future in futures:
                future.result()


def _stage_result(job: SlideJob, source: SlideSource, input_key: str, result: SlideResult, store: ResultStore) -> Row:
    """Returns the row of this attempt. A failed attempt leaves an earlier result in the store."""
    common = {"slide_id": source.slide_id, "model_id": job.model_id}
    record = SlideRecord(common | result.row, str(source.path.resolve()), _compute_content_id(source.path), input_key)
    try:
        if result.write_files:
            result.write_files(store.staging_directory)
    except Exception as error:
        store.discard_staged_files(source.slide_id)
        if not isinstance(error, SlideError):
            raise
        record.row = common | {"status": str(error)}
    previous = store.get_record(source.slide_id)
    if previous and previous.is_scored and not record.is_scored:
        previous.row["rerun_error"] = record.row["rerun_error"] = record.row["status"]
    else:
        store.stage_record(record)
    return record.row


def _check_model(job: SlideJob, sources: Sequence[SlideSource], store: ResultStore) -> None:
    """Another model's results may be replaced, but not added to."""
    requested_ids = {source.slide_id.casefold() for source in sources}
    kept_records = [record for slide_id, record in store.records.items() if slide_id not in requested_ids]
    conflicts = [
        record.row["slide_id"]
        for record in _find_other_model_records(job, kept_records)
        # A row of version 0.1 has no model_id, and only its columns can show another model.
        if record.row.get("model_id") or not set(record.row) <= set(job.layout.columns)
    ]
    if conflicts:
        raise InputError(
            f"{store.directory} holds results of another model, encoder or tiling for {len(conflicts)} slides that "
            f"are not given, such as {conflicts[0]}. Use another --out, or give those slides too to replace them all."
        )
    if job.check_legacy_files:
        replaced_files = {name for source in sources for name in job.layout.get_file_names(source.slide_id)}
        paths = [store.directory / name for name in sorted(store.legacy_files - replaced_files)]
        job.check_legacy_files([path for path in paths if path.exists()])


def _find_other_model_records(job: SlideJob, records: Iterable[SlideRecord]) -> list[SlideRecord]:
    return [record for record in records if record.is_scored and record.row.get("model_id") != job.model_id]


def _check_same_slide(source: SlideSource, record: SlideRecord | None, output_directory: Path) -> None:
    """A slide may change in place, or move. A file that differs in both path and content is another slide."""
    if not (record and record.is_scored and record.content_id) or record.path == str(source.path.resolve()):
        return
    if _compute_content_id(source.path) not in ("", record.content_id):
        raise InputError(
            f"{output_directory} holds a result with slide_id '{record.row['slide_id']}' for {record.path}, and "
            f"{source.path} is a different slide. Rename it, or use another --out."
        )


def _compute_input_key(job: SlideJob, source: SlideSource) -> str:
    # A MIRAX slide keeps its pixels in a directory beside the file.
    paths = [source.path, source.path.with_suffix("")] if source.path.suffix.lower() == ".mrxs" else [source.path]
    try:
        fingerprints = [files.fingerprint_path(path) for path in paths]
    except OSError:
        fingerprints = []  # reading the slide reports the cause
    return files.compute_digest(source.slide_id, fingerprints, source.mpp, job.model_digest, job.precision, __version__)


def _compute_content_id(path: Path) -> str:
    """Equal for a copy of the slide. Empty if `path` cannot be read."""
    return "".join(sorted(compute_slide_fingerprint(path)))
