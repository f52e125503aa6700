"""How benchmarks print their results."""

from collections.abc import Iterable
from typing import Any

import pandas as pd


def print_table(title: str, rows: Iterable[dict[str, Any]]) -> None:
    table = pd.DataFrame(rows).dropna(axis="columns", how="all")
    print(f"\n{title}\n{table.to_string(index=False, na_rep='', float_format='{:.5g}'.format)}", flush=True)
