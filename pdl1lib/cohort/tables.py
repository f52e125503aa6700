"""The one reader of users' tables: CSV, TSV, either of them gzipped, and xlsx."""

import csv
import gzip
import re
import statistics
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Any

import chardet
import clevercsv
import pandas as pd

from pdl1lib.cohort.barcodes import parse_barcode
from pdl1lib.cohort.cells import clean_text_cells, is_number, normalize_name
from pdl1lib.cohort.workbooks import Row, Table, read_workbook
from pdl1lib.errors import InputError
from pdl1lib.params.cohort import DEFAULT_SOURCE, CohortSource, convert_to_list

MAX_BYTES = 4 * 2**30  # TCGA's pan-cancer expression matrix is under 2 GiB
MAX_LINE_LENGTH = 16 * 2**20
MAX_CELLS = 20_000_000  # of a table held in memory; expression matrices are streamed instead
UNNAMED = "column {}"
_SAMPLE_BYTES = 8 * 2**20
_SAMPLE_ROWS = 40
_MIN_CONFIDENCE_RATIO = 0.4  # of the best guess, at which Windows-1252 is still accepted
_ENCODINGS = (
    "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252", "cp1250", "cp1251", "cp1253", "cp1254",
    "mac-roman", "cp932", "gb18030", "cp949",
)  # fmt: skip


def read_table(path: Path, source: CohortSource = DEFAULT_SOURCE) -> pd.DataFrame:
    """A table as stripped text, with NaN for empty cells and for tokens such as `[Not Available]`.

    Titles, comments and empty rows are skipped. Columns without a name are `column 1` and so on.
    `source` gives the sheets, the encoding, and the values of the label column that must not become NaN.
    """
    header, rows = open_table(path, source)
    kept = list(islice(rows, MAX_CELLS // len(header) + 1))
    if len(kept) * len(header) > MAX_CELLS:
        raise InputError(f"{path} has over {MAX_CELLS:,} cells. Keep only the rows and columns needed.")
    table = pd.DataFrame(kept, dtype=object)
    if table.empty:
        raise InputError(f"{path} has a header and no rows.")
    columns: dict[str, pd.Series] = {}
    for position, name in enumerate(header):
        is_label = source.label_column and normalize_name(name) == normalize_name(source.label_column)
        cells = clean_text_cells(
            table[position], [*convert_to_list(source.positive), *source.negative] if is_label else ()
        )
        if name in columns and not cells.equals(columns[name]):
            raise InputError(f"{path} has two different columns named '{name}'. Rename or remove one.")
        if name != UNNAMED.format(position + 1) or cells.notna().any():
            columns[name] = cells
    return pd.DataFrame(columns).dropna(how="all").reset_index(drop=True)


def open_table(path: Path, source: CohortSource = DEFAULT_SOURCE) -> Table:
    """The column names, and a stream of raw rows of the same length."""
    rows = _read_rows(path, source)
    return next(rows), rows


def _parse_rows(path: Path, raw_rows: Iterable[Row]) -> Table:
    rows = ((line, row) for line, row in enumerate(raw_rows, 1) if any(map(str.strip, row)))
    top = list(islice(rows, _SAMPLE_ROWS))
    if not top:
        raise InputError(f"{path} is empty.")
    header, start = _find_header([row for _, row in top])
    names = [" ".join(name.split()) or UNNAMED.format(i + 1) for i, name in enumerate(header)]

    def iterate_rows() -> Iterator[Row]:
        for line, row in chain(top[start:], rows):
            if any(map(str.strip, row[len(names) :])):
                raise InputError(
                    f"{path}, line {line}: {_count_cells(row)} cells under a header of {len(names)}. "
                    "Name every column, and put quotes around cells that hold the separator."
                )
            if row != header:  # files joined end to end repeat it
                yield row[: len(names)] + [""] * (len(names) - len(row))

    return names, iterate_rows()


def _find_header(rows: list[Row]) -> tuple[Row, int]:
    """The header, and the index of the first row of data."""
    first = next((i for i, row in enumerate(rows) if not re.match(r"\s*#.", row[0])), 0)
    median_width = statistics.median_high(_count_cells(row) for row in rows[first:])
    start = next(i for i in range(first, len(rows)) if _count_cells(rows[i]) >= median_width)
    row, following = rows[start], rows[min(start + 1, len(rows) - 1)]
    above = rows[start - 1] if start else []
    if start > first and len(above) == median_width - 1 > 0 and all(map(is_number, row[1:median_width])):
        return ["", *above], start  # R names no column for its row names
    if start + 1 == len(rows) or not _looks_like_data(row, following):
        return row, start + 1
    if _count_cells(above) >= median_width:  # a header that starts with '#'
        return [above[0].lstrip("# "), *above[1:]], start
    return [""] * max(map(_count_cells, rows[start:])), start


def _looks_like_data(row: Row, following: Row) -> bool:
    if any(parse_barcode(a) and parse_barcode(b) for a, b in zip(row, following, strict=False)):
        return True
    return len(row) > 1 and is_number(row[-1]) and not row[-1].strip().isdigit() and bool(row[0])


def _count_cells(row: Row) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)


def _read_rows(path: Path, source: CohortSource) -> Iterator[Row]:
    """The header, and then the rows."""
    if not path.is_file():
        raise InputError(f"There is no table at {path}. Paths are relative to the file that names them.")
    if path.stat().st_size > MAX_BYTES:
        raise _build_size_error(path)
    try:
        if path.suffix.lower() in (".xlsx", ".xlsm"):
            with zipfile.ZipFile(path) as archive:
                if sum(member.file_size for member in archive.infolist()) > MAX_BYTES:
                    raise _build_size_error(path)
            yield from read_workbook(path, source.sheets, partial(_parse_rows, path))
        else:
            header, rows = _parse_rows(path, _read_text_rows(path, source.encoding))
            yield from chain([header], rows)
    except UnicodeError as error:
        raise InputError(
            f"{path} cannot be read as a table: its text encoding is unclear ({error}). "
            "Set `encoding`, or save it again as UTF-8 CSV or as xlsx."
        ) from error
    except (OSError, EOFError, KeyError, csv.Error, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"{path} cannot be read as a table ({error}). Check that it is complete, "
            "or save it again as UTF-8 CSV or as xlsx."
        ) from error


def _detect_encoding(content: bytes, stated: str | None) -> str:
    """Unicode as detected, else `stated`, else Windows-1252 unless another encoding is much more likely."""
    # ASCII cells say nothing about a single-byte encoding, and would outweigh the few cells that do.
    cells = [content] if b"\0" in content else [c for c in re.split(rb"[,;\t\r\n]", content) if not c.isascii()]
    if not cells:
        return stated or "utf-8"
    guesses = chardet.detect_all(b" ".join(dict.fromkeys(cells)), ignore_threshold=True, include_encodings=_ENCODINGS)
    best, top = guesses[0]["encoding"], guesses[0]["confidence"]
    if best is None or "\0" in content.decode(best, "replace"):
        raise OSError("it is not text")
    if best.lower().startswith("utf"):
        return best
    likely = [guess["encoding"] for guess in guesses if guess["confidence"] >= _MIN_CONFIDENCE_RATIO * top]
    if not stated and "Windows-1252" not in likely:
        raise UnicodeError(f"it is not UTF-8, and may be {best}")
    return stated or "cp1252"


def _read_text_rows(path: Path, stated_encoding: str | None) -> Iterator[Row]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with opener(path, "rb") as file:
        content = file.read(_SAMPLE_BYTES)
    encoding = _detect_encoding(content, stated_encoding)
    lines = [line for line in content.decode(encoding, "replace").splitlines()[: 2 * _SAMPLE_ROWS] if line.strip()]
    sample = "\n".join(line[:2000] for line in lines)
    dialect = clevercsv.Detector().detect(sample, delimiters=list(",;\t|"))
    delimiter = (dialect and dialect.delimiter) or ","
    with opener(path, "rt", encoding=encoding, newline="") as file:
        # strict, so that a quote left open raises an error instead of merging rows
        yield from csv.reader(_read_lines(file, path), delimiter=delimiter, skipinitialspace=True, strict=True)


def _read_lines(file: Any, path: Path) -> Iterator[str]:
    total = 0
    while line := file.readline(MAX_LINE_LENGTH):
        total += len(line)
        if total > MAX_BYTES or len(line) == MAX_LINE_LENGTH:
            raise _build_size_error(path)
        yield line.lstrip("\ufeff")


def _build_size_error(path: Path) -> InputError:
    return InputError(
        f"{path} is over the limit for a table: {MAX_BYTES // 2**30} GiB unpacked, and "
        f"{MAX_LINE_LENGTH // 2**20} MiB per line. Keep only the rows and columns needed."
    )
