"""The slides and patch directories of a TPS study, and which patients train, validate and test."""

from collections.abc import Iterable, Mapping
from pathlib import Path

import numpy as np
import pandas as pd

from pdl1lib.cohort import find_column, parse_score_ranges, read_slides
from pdl1lib.cohort.barcodes import get_patient_id
from pdl1lib.cohort.cells import format_examples, normalize_name
from pdl1lib.cohort.splits import SPLIT_NAMES
from pdl1lib.errors import InputError
from pdl1lib.files import compute_digest
from pdl1lib.ihc.tps.score import MACRO, MICRO
from pdl1lib.params.cohort import DEFAULT_SOURCE, TABLE_KEYS, CohortSource
from pdl1lib.params.tps import TpsConfig
from pdl1lib.stats.agreement import assign_tps_group

COLUMNS = [
    "slide_id",
    "patient_id",
    "path",
    "mpp",
    "annotations",
    "reference",
    "reference_width",
    "given_split",
]
# Dealt in turn to patients in order of positivity: 70% train, 15% val and 15% test, and one of each in three.
TURNS = [{1: "val", 2: "test"}.get(turn % 7, "train") for turn in range(20)]


def read_tps_slides(path: Path | None, source: CohortSource = DEFAULT_SOURCE) -> pd.DataFrame:
    """COLUMNS for each slide. A reference given as a range is its middle, and `reference_width` its width.

    `source` gives the `TABLE_KEYS`.
    """
    if path is None:
        return pd.DataFrame(columns=COLUMNS)
    table = read_slides(CohortSource(slides=path, **{key: getattr(source, key) for key in TABLE_KEYS}))
    table = table[table.excluded == ""]

    def column(*names: str) -> pd.Series:
        found = find_column(table, *names)
        return table[found] if found else pd.Series(np.nan, table.index, object, names[0])

    low, high = _reference_ranges(column("tps"), path)
    splits = column("split").map(lambda cell: SPLIT_NAMES.get(normalize_name(cell)), na_action="ignore")
    if len(unknown := column("split")[splits.isna()].dropna()):
        raise InputError(f"{path}, column 'split': write train, val or test, not {format_examples(unknown)}.")
    if (mixed := splits.groupby(table.patient_id).nunique() > 1).any():
        raise InputError(
            f"{path}, column 'split' differs between the slides of {format_examples(mixed.index[mixed])}. "
            "A patient must be on one side of the split."
        )
    files = column("annotations", "annotation").map(
        lambda cell: str((path.parent / cell.replace("\\", "/")).resolve()), na_action="ignore"
    )
    return table.assign(
        annotations=files.astype(object).fillna(""),
        reference=(low + high) / 2,
        reference_width=high - low,
        given_split=splits,
    )[COLUMNS].reset_index(drop=True)


def find_patch_directories(settings: TpsConfig) -> pd.DataFrame:
    """patient_id, label and path of each CLASS/PATIENT directory of ready-cut patches."""
    root, rows = settings.patches, []
    if root is not None:
        directories = {directory.name: directory for directory in sorted(root.glob("[!.]*")) if directory.is_dir()}
        for name, label in parse_class_names(directories, settings.classes, root).items():
            patients = sorted(path for path in directories[name].glob("[!.]*") if path.is_dir())
            if not patients:
                raise InputError(
                    f"{directories[name]} has no patient directories. Arrange patches as CLASS/PATIENT/image, "
                    "so that no patient is on both sides of the split."
                )
            rows += [(get_patient_id(patient.name), label, str(patient)) for patient in patients]
        if not rows:
            raise InputError(f"tps.patches: {root} has no class directories. Arrange it as CLASS/PATIENT/image.")
    return pd.DataFrame(rows, columns=["patient_id", "label", "path"])


def parse_class_names(found: Iterable[str], mapping: Mapping[str, str], source: Path) -> dict[str, str]:
    """Our class for each of the user's names that is not ignored. Case does not matter."""
    known = {name.casefold(): name for name in (*MACRO, *MICRO)}
    known |= {name.casefold(): label for name, label in mapping.items()}
    labels = {name: known.get(name.casefold(), "") for name in found}
    if unknown := [name for name, label in labels.items() if not label]:
        raise InputError(
            f"{source} has the class {format_examples(unknown, 10)}. Under `tps.classes`, map each such name to "
            f"{', '.join(MACRO + MICRO)} or ignore, as in `classes: {{{unknown[0]}: TN}}`."
        )
    return {name: label for name, label in labels.items() if label != "ignore"}


def split_tps_patients(slides: pd.DataFrame, patches: pd.DataFrame, seed: int) -> pd.Series:
    """Each patient's side: the table's own if given, else dealt if there are labelled patches, else test."""
    given = slides.dropna(subset="given_split").groupby("patient_id").given_split.first()
    positivity = patches.label.str.startswith("TP").groupby(patches.patient_id).mean()
    lots = pd.DataFrame({"positivity": positivity, "lot": [compute_digest(seed, name) for name in positivity.index]})
    order = lots.sort_values(["positivity", "lot"], ascending=False).index
    splits = pd.Series("test", pd.Index(sorted({*slides.patient_id, *order}), name="patient_id"), name="split")
    free = order[~order.isin(given.index)]
    splits[free] = np.resize(TURNS, len(free))
    splits[given.index] = given
    if not splits[order].eq("val").any():
        splits[order[splits[order] == "train"][1::6]] = "val"
    return splits


def _reference_ranges(cells: pd.Series, path: Path) -> tuple[pd.Series, pd.Series]:
    ranges = parse_score_ranges(cells, path)
    low, high = ranges.low, ranges.high.replace(np.inf, 100)
    where = f"{path}, column '{cells.name}'"
    if (over := (low > 100) | (high > 100)).any():
        raise InputError(f"{where}: {format_examples(cells[over])} is over 100. A TPS is a percentage.")
    if (straddles := assign_tps_group(low) != assign_tps_group(high)).any():
        raise InputError(
            f"{where}: {format_examples(cells[straddles])} spans 1% or 50%. Write a number, <1%, 1-49% or >=50%."
        )
    if high.max() <= 1 and low.between(0, 1, "neither").any() and "%" not in "".join(cells.dropna()):
        raise InputError(f"{where} has no value above 1, as if it held fractions. Write percentages, with %.")
    return low, high
