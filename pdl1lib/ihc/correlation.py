"""Whether two maps of a slide agree, given that neighbouring places are alike in any map."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import stats
from scipy.spatial.distance import cdist

from pdl1lib.errors import SlideError
from pdl1lib.stats import Estimate
from pdl1lib.stats.bootstrap import Z_95, compute_percentile_interval, divide_or_nan, draw_bootstrap_weights

AREAS = 100  # so that each holds 1% of the patches
MIN_PATCHES = 30
BLOCKS = 16  # of neighbouring areas, which the bootstrap draws together
NULL_DRAWS = 9999


@dataclass(frozen=True)
class Correlation:
    r: Estimate
    null: np.ndarray
    """(NULL_DRAWS,): r between unrelated maps that are as smooth as these."""

    @property
    def p(self) -> float:
        """Two-sided."""
        return float((1 + np.sum(np.abs(self.null) >= abs(self.r.estimate) - 1e-12)) / (1 + len(self.null)))


def divide_evenly(xy: np.ndarray, parts: int) -> np.ndarray:
    """For each of the points (n, 2), which of `parts` compact groups of equal count it belongs to."""
    parts = min(parts, len(xy))
    groups = np.zeros(len(xy), int)
    if parts > 1:
        along = int(xy.var(axis=0).argmax())
        order = np.lexsort((xy[:, 1 - along], xy[:, along]))
        half = parts // 2
        first, second = np.split(order, [round(len(xy) * half / parts)])
        groups[first] = divide_evenly(xy[first], half)
        groups[second] = half + divide_evenly(xy[second], parts - half)
    return groups


def match_areas(patches: pd.DataFrame) -> pd.DataFrame:
    """The mean of each column over areas of neighbouring patches, placed by the columns `x` and `y`.

    Patches with a missing value are left out. With fewer than 100 left, each is an area of its own.
    """
    patches = patches.dropna()
    if len(patches) < MIN_PATCHES:
        raise SlideError(
            f"Only {len(patches)} patches have tissue in both sections, and a correlation needs "
            f"{MIN_PATCHES}. Use a larger specimen, or check the slides' microns per pixel."
        )
    areas = patches.groupby(divide_evenly(patches[["x", "y"]].to_numpy(), AREAS))
    return areas.mean().assign(n_patches=areas.size()).rename_axis("area").reset_index()


def correlate(areas: pd.DataFrame, first: str, second: str, seed: int = 0) -> Correlation:
    """Pearson's r between two columns, with an interval and a null that allow for autocorrelation."""
    for column in (first, second):
        if np.ptp(areas[column]) < 1e-6:
            raise SlideError(f"`{column}` is the same all over this slide, so it has no correlation.")
    a, b = areas[first].to_numpy(float), areas[second].to_numpy(float)
    r = float(np.corrcoef(a, b)[0, 1])
    null = _spatial_null(areas[["x", "y"]].to_numpy(float), a, b, seed)
    # Fisher's interval, for the number of independent areas that would give a null this wide.
    independent = min(1 + 1 / np.mean(null**2), len(areas))
    margin = Z_95 / np.sqrt(independent - 3) if independent > 3 else np.inf
    low, high = np.tanh(np.arctanh(r * (1 - 1e-12)) + np.array([-margin, margin])).tolist()
    return Correlation(Estimate(r, low, high), null)


def average_correlations(slides: Sequence[Correlation]) -> Correlation:
    """The mean r, with Student's interval over slides. Their nulls must come from different seeds."""
    values = np.array([slide.r.estimate for slide in slides])
    margin = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values) if len(values) > 1 else np.nan
    r = Estimate(*np.clip(values.mean() + np.array([0, -margin, margin]), -1, 1).tolist())
    return Correlation(r, np.mean([slide.null for slide in slides], axis=0))


def compute_regression_band(areas: pd.DataFrame, x: str, y: str, seed: int = 0) -> pd.DataFrame:
    """The least-squares line along the range of `x`, and its 95% block-bootstrap band: at, estimate, low, high."""
    a, b = areas[x].to_numpy(float), areas[y].to_numpy(float)
    weights = draw_bootstrap_weights(np.zeros(len(areas)), divide_evenly(areas[["x", "y"]].to_numpy(), BLOCKS), seed)
    weights /= weights.sum(axis=1, keepdims=True)
    slopes = divide_or_nan(_covariance(a, b, weights), _covariance(a, a, weights))
    positions = np.linspace(a.min(), a.max(), 40)
    lines = weights @ b + slopes * (positions[:, None] - weights @ a)
    return pd.DataFrame([compute_percentile_interval(values) for values in lines]).assign(at=positions)


def _covariance(a: np.ndarray, b: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (weights * (a - (weights @ a)[:, None]) * (b - (weights @ b)[:, None])).sum(axis=1)


def _spatial_null(xy: np.ndarray, a: np.ndarray, b: np.ndarray, seed: int) -> np.ndarray:
    """Moran spectral randomisation: a map is a sum of spatial waves, each of which gets a random sign.

    Every surrogate keeps the map's variance at every spatial scale, and so its autocorrelation.
    """
    distances = cdist(xy, xy)
    centring = np.eye(len(xy)) - 1 / len(xy)
    _, waves = np.linalg.eigh(centring @ np.exp(-distances / np.median(distances)) @ centring)
    terms = (stats.zscore(a) @ waves) * (stats.zscore(b) @ waves) / len(xy)
    return np.random.default_rng(seed).choice([-1.0, 1.0], (NULL_DRAWS, len(xy))) @ terms
