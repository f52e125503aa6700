"""The slide model: a transformer's class token and statistics of the tile probabilities, joined by an MLP."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from pdl1lib.errors import InputError
from pdl1lib.models.aggregator import Aggregator, SlideScore
from pdl1lib.models.bag_models import TransMil, VectorClassifier

TRIM_INTERVAL = (0.2, 0.8)
MLP_HIDDEN_DIM = 256

TileStatistics = Callable[[np.ndarray], np.ndarray]


def compute_tile_statistics(probabilities: np.ndarray) -> np.ndarray:
    """(11,) from a slide's tile `probabilities` (n,): positive fraction, median, mean and eight histogram bins."""
    histogram = np.histogram(probabilities, bins=8, range=(0, 1))[0] / len(probabilities)
    summary = (probabilities > 0.5).mean(), np.median(probabilities), probabilities.mean()
    return np.array([*summary, *histogram], np.float32)


def trim_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Those within TRIM_INTERVAL, or all if none is."""
    inside = (probabilities >= TRIM_INTERVAL[0]) & (probabilities <= TRIM_INTERVAL[1])
    return probabilities[inside] if inside.any() else probabilities


class MiltsAggregator(Aggregator):
    def __init__(self, feature_dim: int, trim: bool, tile_statistics: TileStatistics, statistic_count: int = 0) -> None:
        super().__init__("milts", feature_dim, TransMil(feature_dim), trim)
        self.tile_statistics = tile_statistics
        self.statistic_count = statistic_count or np.size(tile_statistics(np.linspace(0.01, 0.99, 64)))
        self.mlp = VectorClassifier(TransMil.embedding_dim + self.statistic_count, MLP_HIDDEN_DIM)

    @torch.no_grad()
    def score_bag(self, features: np.ndarray, probabilities: Any = None) -> SlideScore:
        output = self.run_network(features)
        statistics = torch.from_numpy(self._compute_statistics(probabilities)).to(output.embedding.device)
        joined = self.mlp(torch.cat([output.embedding, statistics])[None])
        return SlideScore.from_output(joined._replace(attention=output.attention), probabilities)

    def get_config(self) -> dict[str, Any]:
        """Code is never stored, so a replaced function is recorded by its name and its output on a fixed input."""
        if self.tile_statistics is compute_tile_statistics:
            return super().get_config()
        name = getattr(self.tile_statistics, "__name__", "a function")
        return super().get_config() | {
            "tile_statistics": {"name": name, "probe": probe_statistics(self.tile_statistics)}
        }

    def _compute_statistics(self, probabilities: np.ndarray) -> np.ndarray:
        kept = trim_probabilities(probabilities) if self.trim else probabilities.copy()
        statistics = np.array(self.tile_statistics(kept), np.float32).ravel()
        if statistics.size != self.statistic_count or not np.isfinite(statistics).all():
            raise InputError(
                f"`tile_statistics` returned {statistics} for {len(kept)} tiles; "
                f"expected {self.statistic_count} finite values for any number of tiles."
            )
        return statistics


def probe_statistics(tile_statistics: TileStatistics) -> list[float]:
    return np.ravel(tile_statistics(np.linspace(0.01, 0.99, 64) ** 1.5)).astype(float).tolist()


def restore_aggregator(config: dict[str, Any], tile_statistics: TileStatistics | None) -> MiltsAggregator:
    """An aggregator that was stored with replaced statistics. Without them it loads, but refuses to score."""
    name, probe = config["tile_statistics"]["name"], config["tile_statistics"]["probe"]

    def raise_missing_statistics(_: np.ndarray) -> np.ndarray:
        raise InputError(
            f"This model was fitted with the tile statistics `{name}` of a notebook, and code is not saved. "
            f"Define that function, and use load_model(directory, tile_statistics={name})."
        )

    if tile_statistics is not None:
        actual = probe_statistics(tile_statistics)
        if len(actual) != len(probe) or not np.allclose(actual, probe, atol=1e-6):
            raise InputError(f"`tile_statistics` differs from `{name}`, with which this model was fitted.")
    return MiltsAggregator(config["width"], config["trim"], tile_statistics or raise_missing_statistics, len(probe))
