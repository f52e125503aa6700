"""Counting the slides that a cohort loses, and stopping if they are too many."""

from dataclasses import dataclass

import pandas as pd

from pdl1lib.errors import InputError


@dataclass(frozen=True)
class SlideLoss:
    """Counts before (`labelled`) and after (`usable`) the slides that cannot be read or tiled are dropped."""

    unlabelled_slides: int
    labelled_slides: int
    usable_slides: int
    labelled_patients: int
    usable_patients: int
    labelled_high: int
    usable_high: int

    @classmethod
    def from_tables(cls, requested_count: int, labelled: pd.DataFrame, usable: pd.DataFrame) -> "SlideLoss":
        """`requested_count` is the number of slides that pass the cohort's filters, with or without a label."""
        before, after = (table.groupby("patient_id")["label"].first() for table in (labelled, usable))
        slide_counts = requested_count - len(labelled), len(labelled), len(usable)
        return cls(*slide_counts, len(before), len(after), int(before.sum()), int(after.sum()))

    @property
    def lost_slides(self) -> int:
        return self.labelled_slides - self.usable_slides

    def check_limit(self, max_fraction: float, cohort_name: str, status_file: str) -> None:
        """Raise InputError if no slide is usable, or more than `max_fraction` of the labelled slides are lost."""
        fraction = self.lost_slides / self.labelled_slides
        advice = f"{status_file} gives the reason for each. Restore the files or correct their paths"
        if not self.usable_slides:
            raise InputError(
                f"In {cohort_name}, none of the {self.labelled_slides} labelled slides is usable. {advice}."
            )
        if fraction > max_fraction:
            accepted = -(-100 * self.lost_slides // self.labelled_slides) / 100
            raise InputError(
                f"In {cohort_name}, {self._describe_unusable()} The limit is {100 * max_fraction:g}% of the slides. "
                f"{advice}, or accept the loss with `max_lost_slide_fraction: {accepted:g}` for this cohort."
            )

    def describe(self) -> str:
        """Sentences on the slides without a label and the unusable ones. Empty if there are none."""
        requested_count = self.unlabelled_slides + self.labelled_slides
        unlabelled = f"{self.unlabelled_slides:,} of {requested_count:,} slides have no label and are left out. "
        return (unlabelled * bool(self.unlabelled_slides) + self._describe_unusable() * bool(self.lost_slides)).strip()

    def _describe_unusable(self) -> str:
        slides = (
            f"{self.lost_slides:,} of {self.labelled_slides:,} labelled slides "
            f"({self.lost_slides / self.labelled_slides:.1%}) cannot be used"
        )
        if self.usable_patients == self.labelled_patients:
            return f"{slides}; every patient still has a slide."
        return (
            f"{slides}, which leaves {self.usable_patients:,} of {self.labelled_patients:,} patients. Labels were set "
            f"before this loss: {self.usable_high / self.usable_patients:.0%} of the remaining patients are PD-L1 "
            f"high, against {self.labelled_high / self.labelled_patients:.0%} of all labelled patients."
        )
