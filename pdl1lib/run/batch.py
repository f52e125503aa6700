"""Many studies in one command."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, cast

from pdl1lib.errors import InputError, Pdl1Error
from pdl1lib.parallel import map_parallel
from pdl1lib.run.execute import Outcome, run_study
from pdl1lib.run.params_files import load_params
from pdl1lib.run.schema import Params
from pdl1lib.run.source_code import find_notebooks

SUMMARY_DIRECTORY = "pan_cancer"


def run_studies(
    params_files: Sequence[Path], overrides: Mapping[str, Any], out: Path | None, only: Sequence[str] = ()
) -> list[Outcome]:
    """Run one study into `out`, or several into its subdirectories and then notebook 10 over all of them."""
    notebooks = find_notebooks(params_files[0], only)
    print(f"Notebooks: {notebooks[0].parent}", file=sys.stderr, flush=True)
    try:
        return _run_studies(params_files, overrides, out, notebooks)
    except KeyboardInterrupt:
        print("Interrupted. Finished work is kept; run the same command to resume.", file=sys.stderr)
        raise


def _run_studies(
    params_files: Sequence[Path], overrides: Mapping[str, Any], out: Path | None, notebooks: Sequence[Path]
) -> list[Outcome]:
    if len(params_files) == 1:
        return [run_study(load_params(params_files[0], dict(overrides) | ({"out": out} if out else {})), notebooks)]

    outcomes, studies = [], []
    for file in params_files:
        try:
            studies.append(load_params(file, dict(overrides) | ({"out": out / file.stem} if out else {})))
        except InputError as error:
            outcomes.append(Outcome(file.stem, file, {"parameters": str(error)}))
    if not studies:
        return outcomes
    directories = [cast(Path, study.out) for study in studies]
    parent = directories[0].parent
    if len({*directories, parent / SUMMARY_DIRECTORY}) <= len(directories):
        raise InputError(
            f"Two studies would share a run directory. Give each its own file name, and not {SUMMARY_DIRECTORY}."
        )
    # A study that is itself a task does its own per-slide work: waiting for other tasks could deadlock.
    jobs = [
        (study.model_copy(update={"cache": study.cache or parent / "cache", "scheduler": None}), notebooks)
        for study in studies
    ]
    scheduler = studies[0].scheduler
    outcomes += map_parallel(_try_run_study, jobs, scheduler) if scheduler else map(_try_run_study, jobs)
    if summary_notebook := [path for path in notebooks if path.name.startswith("10")]:
        summary = load_params(None, {"name": "All studies", "out": parent / SUMMARY_DIRECTORY, "compare": directories})
        outcomes.append(_try_run_study((summary, summary_notebook)))
    return outcomes


def _try_run_study(job: tuple[Params, Sequence[Path]]) -> Outcome:
    try:
        return run_study(*job)
    except (Pdl1Error, OSError) as error:
        return Outcome(str(job[0].name), cast(Path, job[0].out), {"set-up": str(error)})
