"""Patient labels: expression cut at a threshold, or a column of pathologists' results."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from pdl1lib.cohort.cancer_types import get_patient_types, resolve_cancer_types
from pdl1lib.cohort.cells import format_examples, require_column
from pdl1lib.cohort.cutoffs import Labelling, compute_cutoffs, describe_cutoffs
from pdl1lib.cohort.dataframes import write_dataframes
from pdl1lib.cohort.expression import read_expression
from pdl1lib.cohort.filters import OTHER_PREPARATION, sort_exclusion_reasons
from pdl1lib.cohort.label_column import LABEL_KEYS, compute_binary_labels
from pdl1lib.cohort.manifest import read_slides
from pdl1lib.display import render_table
from pdl1lib.errors import InputError
from pdl1lib.files import check_format, read_json
from pdl1lib.params.base import build_config
from pdl1lib.params.cohort import CohortSource, convert_to_list

FORMAT_VERSION = 2
_RESULT_COLUMNS = ("expression", "label", "split", "fold", "score", "prediction")


@dataclass(frozen=True, eq=False, repr=False)
class Cohort:
    """Labelled patients and their slides."""

    labels: pd.DataFrame
    """patient_id, expression (NaN for labels from a column), label and, if known, cancer_type of the kept patients."""
    slides: pd.DataFrame
    """Their slides. A user's column named like a result, such as `label`, becomes `given_label`."""
    flow: pd.DataFrame
    """step, slides_dropped, patients_dropped, and the slides and patients that remain."""
    labelling: Labelling
    """The result of `compute_cutoffs`; or rule, column and `LABEL_KEYS`. A saved model carries it."""
    population: pd.DataFrame
    """The labelled slides of every preparation, with `label`: the cut-off and split are made on these."""
    readings: pd.DataFrame
    """value, read_as, slides: how each value of the label column was read. Empty for expression."""

    @classmethod
    def from_tables(
        cls, slides: pd.DataFrame | Path | str, expression: pd.DataFrame | Path | str | None = None, **keys: Any
    ) -> "Cohort":
        """`keys` are the cohort keys of a params file, such as `threshold`, `gene`, `label_column` or `cancer_type`.

        Relative slide paths start in `slide_folder`; by default in the table's directory, or for a DataFrame in the
        working directory.
        """
        defaults = {"slide_folder": Path.cwd()} if isinstance(slides, pd.DataFrame) else {}
        with TemporaryDirectory() as directory:
            given = defaults | {"slides": slides, "expression": expression} | keys
            values = {key: write_dataframes(value, Path(directory, key)) for key, value in given.items()}
            source = build_config(CohortSource, values, "Cohort.from_tables")
            return label_patients(source, read_slides(source))

    def __repr__(self) -> str:
        return f"Cohort({', '.join(f'{key}: {value}' for key, value in self._summarize_cohort().items())})"

    def _repr_html_(self) -> str:
        return render_table("Cohort", self._summarize_cohort())

    def _summarize_cohort(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"patients": len(self.labels), "slides": len(self.slides)}
        summary |= {"PD-L1 high": f"{self.labels.label.sum()} ({describe_labelling(self.labelling)})"}
        dropped = self.flow[self.flow.slides_dropped > 0]
        return summary | {f"slides left out, {row.step}": row.slides_dropped for row in dropped.itertuples()}


def label_patients(source: CohortSource, slides: pd.DataFrame, saved_labelling: Labelling | None = None) -> Cohort:
    """Label the patients of `read_slides(source)`.

    `saved_labelling` is a saved model's labelling. It applies unless `source` states a rule of its own.
    """
    path = source.slides or Path("the slide table")
    if saved_labelling:
        check_format(Path("The saved model's labelling"), saved_labelling.get("format_version", 1), FORMAT_VERSION)
    eligible = slides[slides.excluded.isin(["", OTHER_PREPARATION])]
    types = get_patient_types(eligible, path)
    inherited = saved_labelling if source.threshold is None else None
    column, settings = source.label_column, {key: getattr(source, key) for key in LABEL_KEYS}
    if inherited and inherited["rule"] == "column" and column in (None, inherited["column"]):
        if column is None and source.expression:
            raise InputError("The model's labels came from a column. Set `threshold` to cut this expression.")
        column, settings = inherited["column"], _inherit_settings(settings, inherited)
    if column:
        labels, readings = _label_from_column(eligible, column, settings, path)
        labelling = {"gene": None, "rule": "column", "cutoff": None, "column": column, **settings}
        unlabeled_masks = {f"no result in {column}": ~slides.patient_id.isin(labels.index)}
    elif source.expression:
        expression = read_expression(source.expression, source.gene, eligible, source)
        if "cancer_type" not in slides:
            stated = resolve_cancer_types(expression.annotations, source, source.expression)[0]
            if stated is not None:
                types = get_patient_types(expression.annotations.assign(cancer_type=stated), source.expression)
                eligible = eligible.assign(cancer_type=eligible.patient_id.map(types))
        labelling, readings = compute_cutoffs(expression, types, source, saved_labelling), pd.DataFrame()
        is_high = expression.values > types[expression.values.index].map(labelling["cutoffs"])
        labels = pd.DataFrame({"expression": expression.values, "label": is_high.astype(int)})
        unlabeled_masks = {
            "not in the expression table": ~slides.patient_id.isin(expression.annotations.patient_id),
            f"no {source.gene} value for the tumour": ~slides.patient_id.isin(labels.index),
        }
    else:
        raise InputError("Nothing labels the patients. Set `expression`, or `label_column` and `positive`.")

    if "cancer_type" in eligible:
        labels = labels.assign(cancer_type=types)
    population = eligible[eligible.patient_id.isin(labels.index)]
    population = population.rename(columns={name: f"given_{name}" for name in _RESULT_COLUMNS})
    kept = population[population.excluded == ""].drop(columns="excluded").reset_index(drop=True)
    patients = labels[labels.index.isin(kept.patient_id)].rename_axis("patient_id").reset_index()
    if patients.label.nunique() < 2:
        raise InputError(
            f"Of {len(patients)} labelled patients, {patients.label.sum()} are PD-L1 high "
            f"({describe_labelling(labelling)}). Both classes are needed: check `threshold` or `positive`."
        )
    flow = _build_flow_table(
        slides,
        {reason: slides.excluded == reason for reason in sort_exclusion_reasons(slides.excluded)} | unlabeled_masks,
    )
    population = population.assign(label=population.patient_id.map(labels.label))
    return Cohort(patients, kept, flow, {"format_version": FORMAT_VERSION, **labelling}, population, readings)


def read_saved_labelling(card: Path) -> Labelling:
    """The labelling in a saved model's card.json."""
    try:
        labelling = dict(read_json(card)["labelling"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{card} is not a saved model's card. Set `model` to the `model` directory of a finished run."
        ) from error
    if labelling.get("format_version", 1) == 1:
        # Version 1 records its expression table only in the provenance of the run that trained the model.
        with suppress(OSError, ValueError, KeyError):
            provenance = read_json(card.parent.parent / "provenance.json")
            if provenance["params"]["model"] is None:
                labelling["table_file"] = provenance["inputs"][provenance["params"]["expression"]]
    return labelling


def describe_labelling(labelling: Labelling) -> str:
    """What makes a patient PD-L1 high, in words."""
    if labelling["rule"] == "column":
        return f"{labelling['column']} is {' or '.join(convert_to_list(labelling['positive'])) or 'positive'}"
    return describe_cutoffs(labelling)


def _inherit_settings(settings_override: Labelling, saved: Labelling) -> Labelling:
    """The saved `LABEL_KEYS`, for each that the cohort does not set. A value that the cohort lists keeps that class."""
    listed = [
        *settings_override["negative"],
        *settings_override["missing_values"],
        *convert_to_list(settings_override["positive"]),
    ]
    settings = {key: settings_override[key] or saved.get(key) for key in LABEL_KEYS}
    for key in ("negative", "missing_values"):
        settings[key] = settings_override[key] + [value for value in saved.get(key, []) if value not in listed]
    return settings


def _label_from_column(
    slides: pd.DataFrame, name: str, settings: Labelling, path: Path
) -> tuple[pd.DataFrame, pd.DataFrame]:
    cells = slides[require_column(slides, path, name)]
    results = compute_binary_labels(cells, settings, path)
    by_patient = results.dropna().groupby(slides.patient_id)
    if (conflicting := by_patient.nunique() > 1).any():
        raise InputError(
            f"{path}, column '{cells.name}' makes {format_examples(conflicting.index[conflicting])} both positive "
            "and negative. A patient has one label: correct the rows, or choose slides with `where`. If similar "
            "ids are different patients, set `similar_patient_ids: distinct`."
        )
    labels = pd.DataFrame({"expression": np.nan, "label": by_patient.first().astype(int)})
    readings = pd.DataFrame({"value": cells, "read_as": results.map({0: "low", 1: "high"}).fillna("no result")})
    return labels, readings.value_counts().reset_index(name="slides")


def _build_flow_table(slides: pd.DataFrame, steps: dict[str, pd.Series]) -> pd.DataFrame:
    remaining = pd.Series(True, index=slides.index)
    rows = [("given", len(slides), slides.patient_id.nunique())]
    for step, dropped in steps.items():
        remaining &= ~dropped
        rows.append((step, remaining.sum(), slides.patient_id[remaining].nunique()))
    flow = pd.DataFrame(rows, columns=["step", "slides", "patients"])
    dropped_counts = (-flow[["slides", "patients"]].diff()).fillna(0).astype(int)
    return flow.join(dropped_counts.add_suffix("_dropped"))
