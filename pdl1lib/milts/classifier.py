"""The two stages of MILTS."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.fitting import BaseMethod, History, load_labeled_bags
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.datasets.tile_fitting import train_tile_classifier
from pdl1lib.milts.aggregator import MiltsAggregator, TileStatistics, compute_tile_statistics, restore_aggregator
from pdl1lib.milts.config import MiltsConfig
from pdl1lib.milts.pseudo_labels import DEFAULT_LABELED_FRACTION, LABELED_FRACTIONS, PseudoLabeler, assign_pseudo_labels
from pdl1lib.models.aggregator import Aggregator
from pdl1lib.models.bag_training import BagTrainingConfig, LabeledBags, train_bag_model
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.trainer import TrainingConfig

TRAINING_KEYS = "epochs batch learning_rate min_learning_rate augmentation cycles ema consistency consistency_ramp"


class TeacherStudentMethod(BaseMethod):
    """The first stage, which the ablations and Campanella's baseline vary."""

    config_class = MiltsConfig

    def fit_tile_classifier(
        self, train: BagDataset, val: BagDataset, pseudo_labeler: PseudoLabeler = assign_pseudo_labels
    ) -> TileModel:
        """The teacher. `pseudo_labeler(probabilities, label, fraction)` labels each slide's tiles before each epoch."""
        fraction = self.get_labeled_fraction(train)
        is_cacheable = self.is_builtin and pseudo_labeler is assign_pseudo_labels
        return train_tile_classifier(
            self.get_backbone(train),
            train,
            val,
            self.get_training_config(train),
            lambda probabilities, label: pseudo_labeler(probabilities, label, fraction),
            ("teacher_student", fraction) if is_cacheable else None,
        )

    def get_labeled_fraction(self, train: BagDataset) -> float:
        return self.config.labelled_share or LABELED_FRACTIONS.get(train.label_rule, DEFAULT_LABELED_FRACTION)

    def get_backbone(self, train: BagDataset) -> str:
        return self.config.backbone if "backbone" in self.config.model_fields_set else train.encoder

    def get_training_config(self, train: BagDataset) -> TrainingConfig:
        settings = {key: getattr(self.config, key) for key in TRAINING_KEYS.split()}
        return TrainingConfig(**settings, precision=train.precision, seed=train.seed)


class MiltsClassifier(TeacherStudentMethod):
    """MILTS. Its keywords are the `milts` keys of a params file, such as `epochs=5`."""

    name = "milts"

    @classmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = True) -> Aggregator:
        return MiltsAggregator(feature_dim, trim, compute_tile_statistics)

    @classmethod
    def restore_aggregator(cls, config: dict[str, Any], tile_statistics: TileStatistics | None = None) -> Aggregator:
        is_replaced = "tile_statistics" in config
        return restore_aggregator(config, tile_statistics) if is_replaced else super().restore_aggregator(config)

    def fit_aggregator(
        self,
        tile_model: TileModel | None,
        train: BagDataset,
        val: BagDataset,
        tile_statistics: TileStatistics = compute_tile_statistics,
    ) -> FoldModel:
        """`tile_statistics(probabilities)` gives a vector of fixed length, from trimmed probabilities if `trim`."""
        build = partial(MiltsAggregator, trim=self.config.trim, tile_statistics=tile_statistics)
        is_cacheable = self.is_builtin and tile_statistics is compute_tile_statistics
        return self._fit_fold_model(tile_model, train, val, build, is_cacheable)

    def train_aggregator(self, aggregator: Any, train: BagDataset, val: BagDataset) -> History:
        """First the transformer alone; then the MLP, on its class token joined to the tile statistics."""
        config = BagTrainingConfig("radam", 2e-4, 1e-5, self.config.aggregator_epochs, self.config.patience)
        config, teacher = replace(config, seed=train.seed), train.get_feature_extractor()
        splits = [load_labeled_bags(split, aggregator.feature_dim) for split in (train, val)]
        curves = {"bag model": train_bag_model(aggregator.network, splits[0], splits[1], config, "Transformer")}

        vectors = [_embed_bags(aggregator, teacher, bags) for bags in splits]
        aggregator.mlp.fit_standardization(torch.from_numpy(vectors[0]))
        train_vectors, val_vectors = (
            LabeledBags(values[:, None].__getitem__, bags.labels) for values, bags in zip(vectors, splits, strict=True)
        )
        curves["MLP"] = train_bag_model(
            aggregator.mlp, train_vectors, val_vectors, replace(config, optimizer="sgd"), "MLP"
        )
        return [{"stage": stage} | row for stage, rows in curves.items() for row in rows]


def _embed_bags(aggregator: Aggregator, teacher: Any, bags: LabeledBags) -> np.ndarray:
    """(len(bags), 512 + statistic_count): the MLP's inputs."""
    loaded = map(bags.load, range(len(bags)))
    return np.stack([aggregator.score_bag(bag, teacher.predict_probabilities(bag)[:, 1]).embedding for bag in loaded])
