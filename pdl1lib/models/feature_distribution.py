"""A PCA model of the training slides' tile features, for detecting out-of-distribution input."""

from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from pdl1lib.slides import read_features

MAX_SLIDES, MAX_TILES_PER_SLIDE, MAX_COMPONENTS = 256, 32, 128
CALIBRATION_FOLDS = 4
CALIBRATION_QUANTILES = 0.05, 0.95
NORM_MARGIN, RESIDUAL_MARGIN, RELATIVE_RESIDUAL_MARGIN = 1.25, 1.75, 1.1
VARIANCE_FLOOR = 0.1  # a fraction of the mean variance, so that a nearly constant feature is not amplified
EPSILON = 1e-12


class FeatureDistribution(nn.Module):
    """`limits` gives the accepted interval of each statistic of `compute_statistics`."""

    def __init__(self, feature_dim: int, component_count: int, limits: dict[str, list[float]]) -> None:
        super().__init__()
        self.limits = limits
        self.mean: Tensor
        self.scale: Tensor
        self.components: Tensor
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("scale", torch.ones(feature_dim))
        self.register_buffer("components", torch.zeros(component_count, feature_dim))

    def compute_statistics(self, features: np.ndarray) -> dict[str, float]:
        """Medians over a sample of the tiles (n, feature_dim).

        `residual` is the PCA reconstruction error of a standardised tile. `relative_residual` divides it by that of a
        random direction of equal length, so it is near 1 for features that lack the encoder's correlations.
        """
        tiles = sample_tiles(features).astype(np.float64)
        standardized, components = (tiles - self.mean.numpy()) / self.scale.numpy(), self.components.numpy()
        residual = np.linalg.norm(standardized - standardized @ components.T @ components, axis=1)
        expected_residual = np.linalg.norm(standardized, axis=1) * np.sqrt(1 - len(components) / tiles.shape[1])
        return {
            "norm": float(np.median(np.linalg.norm(tiles, axis=1))),
            "residual": float(np.median(residual)),
            "relative_residual": float(np.median(residual / (expected_residual + EPSILON))),
        }

    def is_outlier(self, features: np.ndarray, residual_tolerance: float, check_norm: bool) -> bool:
        statistics = self.compute_statistics(features)
        statistics["residual"] /= residual_tolerance
        limits = {name: limit for name, limit in self.limits.items() if check_norm or name != "norm"}
        return any(not low <= statistics[name] <= high for name, (low, high) in limits.items())

    def get_config(self) -> dict[str, Any]:
        return {"feature_dim": len(self.mean), "component_count": len(self.components), "limits": self.limits}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "FeatureDistribution":
        return cls(**config)


def fit_feature_distribution(paths: Sequence[Path], patient_ids: Iterable[str]) -> FeatureDistribution | None:
    """From the training slides' feature files. None if they have fewer than CALIBRATION_FOLDS patients."""
    indices = _sample_indices(len(paths), MAX_SLIDES)
    bags = [sample_tiles(read_features(paths[index])[0]) for index in indices]
    return fit_distribution_to_bags(bags, np.array(list(patient_ids))[indices])


def fit_distribution_to_bags(bags: Sequence[np.ndarray], patient_ids: np.ndarray) -> FeatureDistribution | None:
    """The limits come from cross-validation over patients, because PCA reconstructs its own training data too well."""
    folds = pd.factorize(patient_ids)[0] % CALIBRATION_FOLDS
    if folds.max() < CALIBRATION_FOLDS - 1 or bags[0].shape[1] < 2:
        return None
    statistics = []
    for fold in range(CALIBRATION_FOLDS):
        fold_model = _fit_pca(list(compress(bags, folds != fold)))
        statistics += [fold_model.compute_statistics(bag) for bag in compress(bags, folds == fold)]
    low, high = pd.DataFrame(statistics).quantile(list(CALIBRATION_QUANTILES)).to_dict("records")
    distribution, relative_residual = _fit_pca(bags), high["relative_residual"]
    distribution.limits = {
        "norm": [low["norm"] / NORM_MARGIN, high["norm"] * NORM_MARGIN],
        "residual": [0, high["residual"] * RESIDUAL_MARGIN],
        # The square root is the geometric mean of the training value and the value of a random direction.
        "relative_residual": [0, max(relative_residual**0.5, relative_residual * RELATIVE_RESIDUAL_MARGIN)],
    }
    return distribution


def sample_tiles(features: np.ndarray) -> np.ndarray:
    return features[_sample_indices(len(features), MAX_TILES_PER_SLIDE)]


def _sample_indices(count: int, limit: int) -> np.ndarray:
    return np.linspace(0, count - 1, min(count, limit)).astype(int)


def _fit_pca(bags: Sequence[np.ndarray]) -> FeatureDistribution:
    from sklearn.utils.extmath import randomized_svd  # imported here to keep it out of the start-up of `pdl1 predict`

    tiles = np.concatenate(bags)
    mean, variance = tiles.mean(0), tiles.var(0)
    scale = np.sqrt(variance + VARIANCE_FLOOR * variance.mean() + EPSILON)
    component_count = min(MAX_COMPONENTS, len(tiles) // 3, tiles.shape[1] // 2)
    components = randomized_svd((tiles - mean) / scale, component_count, n_iter=2, random_state=0)[2]
    distribution = FeatureDistribution(tiles.shape[1], component_count, {})
    arrays = {"mean": mean, "scale": scale, "components": components}
    distribution.load_state_dict({name: torch.tensor(array.copy()) for name, array in arrays.items()})
    return distribution
