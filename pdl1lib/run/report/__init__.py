"""The report: static HTML pages that need no network and hold no path or private id."""

from pdl1lib.run.report.pages import write_report

__all__ = ["write_report"]
