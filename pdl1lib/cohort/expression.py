"""One gene from an expression table of any common layout, without holding the table in memory."""

import re
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from pdl1lib.cohort.cells import clean_text_cells, format_examples, is_number, normalize_name, parse_numbers
from pdl1lib.cohort.samples import (
    ID_COLUMNS,
    PRESERVATION_COLUMNS,
    check_one_value_per_sample,
    identify_samples,
    select_tumor_values,
)
from pdl1lib.cohort.tables import open_table
from pdl1lib.cohort.workbooks import Row
from pdl1lib.errors import InputError
from pdl1lib.files import compute_digest
from pdl1lib.params.cohort import DEFAULT_SOURCE, CohortSource

STAR_COLUMN = "fpkm_uq_unstranded"
_CD274 = {"CD274", "ENSG00000120217"}
_GENE_ID_COLUMN_COUNT = 3  # columns that may hold the ids of genes whatever they are called
_ANNOTATION_COLUMN_COUNT = 12  # columns that may describe a sample whatever they are called
_GENE_COLUMN = re.compile(r"(hugo|hgnc|ensembl)?(gene)?(symbol|name|id)?")


@dataclass(frozen=True)
class Expression:
    values: pd.Series
    """Each patient's mean over the aliquots of the tumour."""
    annotations: pd.DataFrame
    """patient_id and the table's leading columns, for each row of a patient of the slide table."""
    digest: str
    """Of the gene's values in the whole table: the same for a copy in another format or order."""


def read_expression(path: Path, gene: str, slides: pd.DataFrame, source: CohortSource = DEFAULT_SOURCE) -> Expression:
    table, column = _read_gene_table(path, gene, source)
    samples = identify_samples(table.drop(columns=column), slides, source, path)
    cells = table[column]  # other rows' numbers show how the column is written; their text does not matter
    values = parse_numbers(cells[cells.index.isin(samples.index) | cells.fillna("").map(is_number)], path)
    check_one_value_per_sample(values, samples, path)
    distinct = samples.assign(value=values).drop_duplicates(["sample", "patient_id", "rank", "is_ffpe", "value"])
    means = select_tumor_values(values, distinct, path).groupby("patient_id").mean()
    annotations = table.drop(columns=column).loc[samples.index].assign(patient_id=samples.patient_id)
    return Expression(means, annotations, compute_digest(sorted({f"{value:.6g}" for value in values.dropna()})))


def read_star_counts(path: Path, gene: str) -> float:
    """The gene's FPKM-UQ in one of GDC's STAR-counts files."""
    header, rows = open_table(path)
    if STAR_COLUMN not in header:
        raise InputError(f"{path} is not a STAR-counts file: it has no column {STAR_COLUMN}.")
    names = get_gene_aliases(gene)
    matches = [row for row in rows if _matches_gene(row[:2], names) and not row[0].endswith("_PAR_Y")]
    cell = _require_single_row(matches, path, gene)[header.index(STAR_COLUMN)]
    return float(parse_numbers(pd.Series([cell], name=STAR_COLUMN), path).iloc[0])


def get_gene_aliases(gene: str) -> set[str]:
    """Every name under which a table may list the gene."""
    name = _strip_ensembl_version(gene)
    return _CD274 if name in _CD274 else {name}


def _read_gene_table(path: Path, gene: str, source: CohortSource) -> tuple[pd.DataFrame, str]:
    """A text table with one row per sample, and the name of its column that holds the gene."""
    header, rows = open_table(path, source)
    if STAR_COLUMN in header:
        raise InputError(f"{path} holds one sample's counts. `pdl1 fetch` gathers such files into a table.")
    names = get_gene_aliases(gene)
    columns = [i for i, name in enumerate(header) if _matches_gene([name], names)]
    if len(columns) > 1:
        raise InputError(f"{path} has {len(columns)} columns for {gene}. Remove all but one.")
    if columns:
        ids = set(map(normalize_name, (*ID_COLUMNS, *PRESERVATION_COLUMNS)))
        kept = [i for i, name in enumerate(header) if i < _ANNOTATION_COLUMN_COUNT or normalize_name(name) in ids]
        kept = list({header[i]: i for i in [*kept, *columns]}.values())
        table = pd.DataFrame([[row[i] for i in kept] for row in rows], columns=[header[i] for i in kept])
        return table.astype(object).apply(clean_text_cells), header[columns[0]]
    id_indices = [
        i for i, name in enumerate(header) if i < _GENE_ID_COLUMN_COUNT or _GENE_COLUMN.fullmatch(normalize_name(name))
    ]
    matches = [row for row in rows if _matches_gene([row[i] for i in id_indices], names)]
    row = _require_single_row(matches, path, gene, f" Its columns are {format_examples(header, 6)}.")
    # Annotation columns stay in: like other cohorts' samples, they match no patient.
    return pd.DataFrame({"sample header": header, gene: row}, dtype=object).apply(clean_text_cells), gene


def _require_single_row(rows: list[Row], path: Path, gene: str, hint: str = "") -> Row:
    if not rows:
        raise InputError(f"{path} has no row or column for {gene}. Set `gene` to the name it uses.{hint}")
    if any(row != rows[0] for row in rows):
        raise InputError(
            f"{path} has {len(rows):,} different rows for {gene}. Keep one or, if each row is a sample, "
            "keep only that gene's rows and set `gene` to the name of the column of values."
        )
    return rows[0]


def _matches_gene(cells: Row, names: set[str]) -> bool:
    """Whether a cell has one of `names`, as in `CD274`, `ENSG00000120217.14`, `CD274|29126` or `CD274 (29126)`."""
    parts = (part for cell in cells for part in (cell, *re.sub(r"\(\d+\)\s*$", "", cell).split("|")))
    return any(_strip_ensembl_version(part) in names for part in parts)


def _strip_ensembl_version(name: str) -> str:
    return re.sub(r"^(ENSG\d+)\.\d+$", r"\1", name.strip().upper())
