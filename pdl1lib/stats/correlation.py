"""Rank correlations of one quantity with many, corrected for multiple testing."""

import numpy as np
import pandas as pd
from scipy import stats

from pdl1lib.stats.bootstrap import Z_95

MIN_PAIRS = 10


def compute_spearman_table(values: pd.Series, features: pd.DataFrame) -> pd.DataFrame:
    """feature, n, rho, low, high, p, q for each column of `features`, matched to `values` by index.

    p is two-sided, q is Benjamini and Hochberg's over the table, and the 95% interval uses Bonett and
    Wright's variance of Fisher's z. A feature that is constant, or has under 10 pairs, gets only its n.
    """
    rows = []
    for name, feature in features.items():
        pairs = pd.concat([values, feature], axis=1, join="inner", keys=["a", "b"]).dropna()
        usable = len(pairs) >= MIN_PAIRS and pairs.nunique().min() > 1
        rows.append((name, len(pairs), *(stats.spearmanr(pairs.a, pairs.b) if usable else (np.nan, np.nan))))
    table = pd.DataFrame(rows, columns=["feature", "n", "rho", "p"]).astype({"n": int, "rho": float, "p": float})
    tested = table.dropna()
    z = np.arctanh(tested.rho.clip(-1 + 1e-12, 1 - 1e-12))
    margin = Z_95 * np.sqrt((1 + tested.rho**2 / 2) / (tested.n - 3))
    q = pd.Series(stats.false_discovery_control(tested.p), index=tested.index)
    table = table.assign(low=np.tanh(z - margin), high=np.tanh(z + margin), q=q)
    return table[["feature", "n", "rho", "low", "high", "p", "q"]]


def compute_percentiles(values: np.ndarray) -> np.ndarray:
    """Each value's rank within its slide, from 0 to 1."""
    return (pd.Series(values).rank().to_numpy() - 0.5) / len(values)
