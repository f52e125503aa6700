"""Running a study's notebooks with papermill, skipping those whose results are still valid."""

import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from pdl1lib import files
from pdl1lib.run.inputs import prepare_run
from pdl1lib.run.provenance import ProvenanceStore, initialize_run_directory
from pdl1lib.run.report import write_report
from pdl1lib.run.schema import Params
from pdl1lib.run.source_code import compute_code_digest, update_executed_text
from pdl1lib.run.staging import complete_commits

MAIN_JOB = ("01", "02", "03", "04", "05")


@dataclass(frozen=True)
class Outcome:
    name: str
    directory: Path
    failures: dict[str, str]  # error messages by notebook


def run_study(params: Params, notebooks: Sequence[Path]) -> Outcome:
    """A failure in MAIN_JOB stops the notebooks that depend on it. Any other failure stops nothing."""
    directory = cast(Path, params.out)
    failures: dict[str, str] = {}
    initialize_run_directory(directory)
    with files.lock_directory(directory):
        values = prepare_run(params).model_dump(mode="json")
        digests = {notebook.stem: compute_code_digest(notebook) for notebook in notebooks}
        complete_commits(directory)
        store = ProvenanceStore(directory, values)
        # Before any kernel starts, so that a refusal leaves every result and the report as they are.
        store.check_versions({name for stem in digests for name in store.find_dependencies(stem)}, rerun=digests)
        store.write_provenance()
        had_failures = any(record.failed for record in store.records.values())
        for notebook in notebooks:
            name, executed = notebook.stem, directory / "notebooks" / notebook.name
            if any(failed[:2] in MAIN_JOB for failed in failures) and name[:2] != "11":
                continue
            is_valid = not store.get_stale_reason(name) and store.records[name].has_current_version
            if (
                is_valid
                and store.records[name].code == digests[name]
                and store.are_outputs_intact(name)
                and executed.exists()
            ):
                update_executed_text(notebook, executed)
                _print_status(params, name, "up to date")
                continue
            _print_status(params, name, "running")
            start_time = time.monotonic()
            failure = _execute_stage(notebook, executed, params, store)
            store = ProvenanceStore(directory, values)
            if failure:
                failures[name] = failure
                store.mark_failed(name)
                _print_status(params, name, f"FAILED. {failure}")
            else:
                store.record_code_digest(name, digests[name])
                _print_status(params, name, f"{store.status(name)} ({time.monotonic() - start_time:.0f} s)")
        _replace_report(store, failures, had_failures)
    return Outcome(str(params.name), directory, failures)


def _print_status(params: Params, notebook: str, status: str) -> None:
    print(f"{params.name} {notebook}: {status}", file=sys.stderr, flush=True)


def _execute_stage(notebook: Path, executed: Path, params: Params, store: ProvenanceStore) -> str | None:
    """Returns the error message if the notebook fails."""
    from pdl1lib.run.kernel_process import execute_notebook

    def has_finished() -> bool:
        current = ProvenanceStore(store.directory, store.params)
        return current.records.get(notebook.stem) != store.records.get(notebook.stem)

    parameters = {"params_file": None} | params.model_dump(mode="json", exclude_unset=True)
    failure = execute_notebook(notebook, executed, parameters, has_finished)
    complete_commits(store.directory)  # the kernel may have been killed during its commit
    return failure


def _replace_report(store: ProvenanceStore, failures: Mapping[str, str], had_failures: bool) -> None:
    """A report omits stale results, so after a failure the previous one is kept until no result is stale."""
    report, backup = store.directory / "report", store.directory / "previous_report"
    loses_results = any(store.get_stale_reason(name) and record.outputs for name, record in store.records.items())
    if failures and loses_results and report.is_dir() and not (had_failures and backup.exists()):
        with files.replace_atomically(backup) as temporary:
            shutil.copytree(report, temporary)
            shutil.rmtree(backup, ignore_errors=True)
    write_report(store, failures)
    if not failures and not loses_results:
        shutil.rmtree(backup, ignore_errors=True)
