"""DataFrames as input tables."""

from pathlib import Path
from typing import Any

import pandas as pd


def write_dataframes(values: Any, stem: Path) -> Any:
    """`values` with each DataFrame replaced by a CSV file, so that it passes the same readers and checks as a file."""
    if isinstance(values, list | tuple):
        return [write_dataframes(item, stem.with_name(f"{stem.name} {index}")) for index, item in enumerate(values)]
    if not isinstance(values, pd.DataFrame):
        return values
    is_row_number = values.index.names == [None] and pd.api.types.is_integer_dtype(values.index)
    is_column_too = set(values.index.names) <= set(values.columns)
    path = stem.with_name(f"{stem.name} (DataFrame).csv")
    # convert_dtypes: integer ids in a column with gaps would be written as 70.0.
    values.convert_dtypes().to_csv(path, index=not (is_row_number or is_column_too))
    return path
