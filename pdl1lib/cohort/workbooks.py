"""The rows of an xlsx workbook, and which of its sheets hold the table."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from pdl1lib.cohort.cells import format_examples, normalize_name
from pdl1lib.errors import InputError

Row = list[str]
Table = tuple[Row, Iterator[Row]]
_SAMPLE_ROWS = 40
_MAX_COVER_LINES = 5


def read_workbook(
    path: Path, sheet_names: Sequence[str], parse_rows: Callable[[Iterable[Row]], Table]
) -> Iterator[Row]:
    """The header and then the rows of the sheets in `sheet_names`, or else of the first visible sheet with a table.

    `parse_rows` separates a sheet's header from its rows. Several sheets are concatenated by column name.
    """
    with path.open("rb") as file:
        book = openpyxl.load_workbook(file, read_only=True, data_only=True)

        def open_sheet(title: str) -> Table:
            return parse_rows(_iterate_rows(book[title]))

        def find_similar(title: str, others: list[str]) -> list[str]:
            similar = []
            for other in others:
                with suppress(InputError):  # a sheet of notes need not parse as a table
                    similar += [other] * _is_same_table(open_sheet(title), open_sheet(other))
            return similar

        requested = {name.strip().casefold() for name in sheet_names}
        filled = [sheet for sheet in book.worksheets if any(any(map(str.strip, row)) for row in _iterate_rows(sheet))]
        titles = [sheet.title for sheet in filled if sheet.title.strip().casefold() in requested]
        if not titles:
            titles = [sheet.title for sheet in filled if sheet.sheet_state == "visible"]
            while len(titles) > 1 and _is_cover_sheet(book[titles[0]]):
                del titles[0]
            if similar := titles and find_similar(titles[0], titles[1:]):
                raise InputError(
                    f"{path} has several sheets that look like the table: "
                    f"{format_examples([titles[0], *similar], 12)}. "
                    "Set `sheets` to the one to read, or to a list of sheets to concatenate."
                )
            titles = titles[:1]
        elif len(titles) < len(requested):
            # `sheets` serves every workbook of the cohort, so an absent name is an error only if rows would be lost.
            skipped = [sheet.title for sheet in filled if sheet.title not in titles]
            if similar := find_similar(titles[0], skipped):
                raise InputError(f"`sheets` names a sheet that {path} lacks. Did you mean {format_examples(similar)}?")
        tables = [open_sheet(title) for title in titles]
        if not tables:
            raise InputError(f"{path} is empty.")
        yield from _concatenate_tables(tables)


def _concatenate_tables(tables: list[Table]) -> Iterator[Row]:
    header = list(tables[0][0])
    for names, _ in tables[1:]:
        known = set(map(normalize_name, header))
        header += [name for name in names if normalize_name(name) not in known]
    yield header
    for names, rows in tables:
        positions = {normalize_name(name): index for index, name in enumerate(names)}
        is_aligned = names == header[: len(names)]  # then names may repeat
        indexes = [
            index if is_aligned and index < len(names) else positions.get(normalize_name(name))
            for index, name in enumerate(header)
        ]
        for row in rows:
            yield ["" if index is None else row[index] for index in indexes]


def _is_same_table(first: Table, other: Table) -> bool:
    """Whether `other` has the columns of `first`, or continues its rows or its columns with new ids."""
    (header, rows), (other_header, other_rows) = first, other
    names, other_names = set(map(normalize_name, header)), set(map(normalize_name, other_header))
    if names <= other_names or _has_new_ids(header[1:], other_header[1:]):
        return True
    other_sample = list(islice(other_rows, _SAMPLE_ROWS))
    if 2 * len(names & other_names) > len(names):
        name = next(name for name in map(normalize_name, header) if name in other_names)
        index, other_index = (list(map(normalize_name, row)).index(name) for row in (header, other_header))
        known = {row[index].strip() for row in rows}
        return 2 * sum(row[other_index].strip() not in known for row in other_sample) > len(other_sample)
    return len(header) == len(other_header) and _has_new_ids((row[0] for row in rows), [r[0] for r in other_sample])


def _is_cover_sheet(sheet: Any) -> bool:
    """Whether a sheet is a few lines of text, such as a title and an export date."""
    rows = [[cell for cell in row if cell.strip()] for row in islice(_iterate_rows(sheet), _SAMPLE_ROWS)]
    return all(len(row) <= 1 for row in rows) and sum(map(len, rows)) <= _MAX_COVER_LINES


def _has_new_ids(ids: Iterable[str], other_ids: Sequence[str]) -> bool:
    """Whether most of `other_ids` are absent from `ids` and differ from one of them only in digits."""
    known = set(ids)
    patterns = {re.sub(r"\d+", "0", name) for name in known}
    return 2 * sum(name not in known and re.sub(r"\d+", "0", name) in patterns for name in other_ids) > len(other_ids)


def _iterate_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some writers state them wrongly
    for row in sheet.iter_rows():
        yield [_format_cell(cell) for cell in row]


def _format_cell(cell: Any) -> str:
    """The displayed text: a spreadsheet stores `50%` as 0.5 and `007` as 7."""
    if type(cell.value) not in (int, float):
        return "" if cell.value is None else str(cell.value)
    if re.search(r"[0#] ?%", cell.number_format):
        return f"{cell.value * 100:.12g}%"
    if cell.value == int(cell.value):
        return str(int(cell.value)).zfill(len(cell.number_format) if set(cell.number_format) == {"0"} else 0)
    return repr(cell.value)
