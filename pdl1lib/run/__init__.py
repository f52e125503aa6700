"""The run folder: what each notebook read and wrote, and whether that is still valid."""

from pdl1lib.run.notebook import Run, open_run
from pdl1lib.run.provenance import is_current

__all__ = ["Run", "is_current", "open_run"]
