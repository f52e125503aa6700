"""MILTS without its slide model, and then without teacher-student training too."""

from dataclasses import replace

import numpy as np

from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.tile_fitting import train_tile_classifier
from pdl1lib.milts.classifier import TeacherStudentMethod
from pdl1lib.models.aggregator import Aggregator, PoolingAggregator
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.trainer import TrainingConfig


class TeacherStudentMeanClassifier(TeacherStudentMethod):
    """The mean tile probability of MILTS's teacher."""

    name = "teacher_student_mean"

    @classmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = False) -> Aggregator:
        return PoolingAggregator(cls.name, feature_dim, np.mean)


class SupervisedMeanClassifier(TeacherStudentMeanClassifier):
    """Every tile takes its slide's label, on MILTS's schedule and with no teacher."""

    name = "supervised_mean"

    def fit_tile_classifier(self, train: BagDataset, val: BagDataset) -> TileModel:  # type: ignore[override]
        config, key = self.get_training_config(train), "supervised" if self.is_builtin else None
        return train_tile_classifier(self.get_backbone(train), train, val, config, np.full_like, key, np.mean, False)

    def get_training_config(self, train: BagDataset) -> TrainingConfig:
        return replace(super().get_training_config(train), ema=0, consistency=0, consistency_ramp=0)
