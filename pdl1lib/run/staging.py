"""A notebook's outputs replace the previous ones together or not at all.

They are written to a staging directory. A commit writes a journal and then renames each output into the run directory,
so a commit that was interrupted can be completed later.
"""

import shutil
import uuid
from collections.abc import Sequence
from pathlib import Path

from filelock import FileLock

from pdl1lib.files import read_json, write_json

STAGING = ".pdl1/staging"
JOURNAL = ".journal.json"


class StagingDirectory:
    def __init__(self, run_directory: Path, notebook: str) -> None:
        """Completes interrupted commits, and discards uncommitted outputs of earlier executions of `notebook`."""
        self._run_directory = run_directory
        complete_commits(run_directory)
        shutil.rmtree(run_directory / STAGING / notebook, ignore_errors=True)
        self.path = run_directory / STAGING / notebook / uuid.uuid4().hex[:12]

    def prepare_path(self, name: str) -> Path:
        """The path to write `name` to. A directory starts as a copy of the current one, which may hold user files."""
        staged, current = self.path / name, self._run_directory / name
        staged.parent.mkdir(parents=True, exist_ok=True)
        if current.is_dir() and not staged.exists():
            shutil.copytree(current, staged)
        return staged

    def commit(self, names: Sequence[str]) -> None:
        """Move the staged files and directories `names` into the run directory, in order."""
        write_json(self.path / JOURNAL, names)
        complete_commits(self._run_directory)


def complete_commits(run_directory: Path) -> None:
    """Apply every journal. Idempotent, so it may itself be interrupted."""
    for journal in (run_directory / STAGING).glob(f"*/*/{JOURNAL}"):
        with FileLock(run_directory / STAGING / ".lock"):
            if not journal.exists():  # another process applied it
                continue
            for index, name in enumerate(read_json(journal)):
                staged, destination = journal.parent / name, run_directory / name
                if staged.exists():
                    destination.parent.mkdir(parents=True, exist_ok=True)
                    if destination.is_dir():  # a rename cannot replace a directory that has files
                        destination.rename(journal.parent / f".replaced-{index}")
                    shutil.move(staged, destination)
            journal.unlink()
            shutil.rmtree(journal.parent, ignore_errors=True)
