"""A map through matching points that the user picked, for pairs that do not register by themselves."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.interpolate import RBFInterpolator

from pdl1lib.errors import InputError

COLUMNS = ["he_x", "he_y", "ihc_x", "ihc_y"]
LEAST, MOST = 5, 1000
SMOOTHING = 0.02  # a picked point is never exact


def validate_landmarks(landmarks: ArrayLike, he_size: tuple[int, int], ihc_size: tuple[int, int]) -> np.ndarray:
    points = np.asarray(landmarks, float)
    if points.ndim != 2 or points.shape[1] != 4 or not LEAST <= len(points) <= MOST:
        raise InputError(f"Landmarks must be {LEAST} to {MOST} rows of {', '.join(COLUMNS)}, not {points.shape}.")
    outside = ~((points >= 0) & (points <= [*he_size, *ihc_size])).all(axis=1)
    if outside.any():
        raise InputError(
            f"Landmark {outside.argmax() + 1} is incomplete or lies outside its slide. "
            f"Give {', '.join(COLUMNS)} in level-0 pixels."
        )
    for kept in ~_folds(len(points)):
        for xy in np.hsplit(points[kept], 2):
            long, short = np.linalg.svd(xy - xy.mean(axis=0), compute_uv=False)
            if short <= 0.01 * long:
                raise InputError("Nearly all landmarks lie on one line. Spread them over the tissue.")
    return points


def fit_spline(points: np.ndarray, xy: np.ndarray) -> np.ndarray:
    """The IHC positions of H&E positions `xy` (n, 2), by a thin-plate spline through `points` (m, 4)."""
    unit = points[:, :2].std(axis=0).mean()
    return RBFInterpolator(points[:, :2] / unit, points[:, 2:], smoothing=SMOOTHING)(xy / unit)


def compute_held_out_errors(points: np.ndarray) -> np.ndarray:
    """How far each landmark lies from where the others put it, in IHC pixels."""
    expected = np.empty((len(points), 2))
    for held in _folds(len(points)):
        expected[held] = fit_spline(points[~held], points[held, :2])
    return np.linalg.norm(expected - points[:, 2:], axis=1)


def _folds(count: int) -> np.ndarray:
    folds = min(count, 10)
    return np.arange(count) % folds == np.arange(folds)[:, None]
