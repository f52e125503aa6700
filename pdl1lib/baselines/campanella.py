"""Campanella et al. (2019): a tile classifier trained on each slide's top tile, with max pooling."""

from dataclasses import replace

import numpy as np

from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.tile_fitting import train_tile_classifier
from pdl1lib.milts.ablations import SupervisedMeanClassifier
from pdl1lib.models.aggregator import Aggregator, PoolingAggregator
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.tile_training import UNUSED
from pdl1lib.models.trainer import TrainingConfig


def label_top_tile(probabilities: np.ndarray, label: int) -> np.ndarray:
    """Only the tile with the highest probability is used, whatever the label."""
    targets = np.full(len(probabilities), UNUSED, np.int8)
    targets[probabilities.argmax()] = label
    return targets


class CampanellaClassifier(SupervisedMeanClassifier):
    """It takes MILTS's backbone, epochs, batch and augmentation."""

    name = "campanella"

    @classmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = False) -> Aggregator:
        return PoolingAggregator(cls.name, feature_dim, np.max)

    def fit_tile_classifier(self, train: BagDataset, val: BagDataset) -> TileModel:  # type: ignore[override]
        config, key = self.get_training_config(train), "top_tile" if self.is_builtin else None
        return train_tile_classifier(self.get_backbone(train), train, val, config, label_top_tile, key, np.max)

    def get_training_config(self, train: BagDataset) -> TrainingConfig:
        config = super().get_training_config(train)
        return replace(config, optimizer="adam", learning_rate=1e-4, min_learning_rate=1e-4, keep_best=True)
