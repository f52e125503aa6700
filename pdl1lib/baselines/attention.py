"""AttentionMIL, CLAM and TransMIL on a frozen encoder's features."""

from dataclasses import replace
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from pdl1lib.baselines.balancing import oversample_bags
from pdl1lib.baselines.frozen import FrozenEncoderMethod
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.fitting import History, load_labeled_bags
from pdl1lib.models.aggregator import Aggregator
from pdl1lib.models.bag_models import BagNetwork, BagOutput, TransMil
from pdl1lib.models.bag_training import BagTrainingConfig, train_bag_model


class AttentionMil(BagNetwork):
    """Gated attention pooling (Ilse et al. 2018)."""

    def __init__(self, width: int, hidden: int = 256, gate: int = 128, dropout: float = 0.25) -> None:
        super().__init__()
        self.embedding_dim = hidden
        self.project = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Dropout(dropout))
        self.value = nn.Sequential(nn.Linear(hidden, gate), nn.Tanh(), nn.Dropout(dropout))
        self.gate = nn.Sequential(nn.Linear(hidden, gate), nn.Sigmoid(), nn.Dropout(dropout))
        self.weigh = nn.Linear(gate, 1)
        self.classify = nn.Linear(hidden, 2)

    def forward(self, features: Tensor) -> BagOutput:
        tiles = self.project(features)
        attention = self.weigh(self.value(tiles) * self.gate(tiles)).squeeze(1).softmax(0)
        embedding = attention @ tiles
        return BagOutput(self.classify(embedding), embedding, attention, tiles)


class Clam(AttentionMil):
    """Single-branch CLAM (Lu et al. 2021): the most and least attended tiles must also be told apart."""

    SAMPLED, BAG_WEIGHT = 8, 0.7

    def __init__(self, width: int) -> None:
        super().__init__(width, hidden=512, gate=256)
        self.cluster = nn.ModuleList(nn.Linear(512, 2) for _ in range(2))

    def loss(self, output: BagOutput, label: int) -> Tensor:
        bag_loss = super().loss(output, label)
        if output.attention is None or output.tiles is None or len(output.tiles) < 2:
            return bag_loss
        count = min(self.SAMPLED, len(output.tiles) // 2)
        order = output.attention.argsort()
        logits = self.cluster[label](output.tiles[torch.cat([order[:count], order[-count:]])])
        sign = torch.tensor([-1.0, 1.0], device=logits.device).repeat_interleave(count)
        smooth_svm = functional.softplus(1 - sign * (logits[:, 1] - logits[:, 0])).mean()
        return self.BAG_WEIGHT * bag_loss + (1 - self.BAG_WEIGHT) * smooth_svm


class BagNetworkMethod(FrozenEncoderMethod):
    network_class: ClassVar[Any]

    @classmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = False) -> Aggregator:
        return Aggregator(cls.name, feature_dim, cls.network_class(feature_dim))

    def get_optimizer_name(self) -> str:
        return "adam"

    def get_training_config(self, seed: int) -> BagTrainingConfig:
        mil, rates = self.config, getattr(self.config, self.name, self.config.attention_mil)
        schedule = mil.epochs, mil.patience, mil.batch, mil.milestones, mil.max_tiles
        return BagTrainingConfig(self.get_optimizer_name(), rates.learning_rate, rates.weight_decay, *schedule, seed)

    def train_aggregator(self, aggregator: Aggregator, train: BagDataset, val: BagDataset) -> History:
        mil, config, extra = self.config, self.get_training_config(train.seed), []
        if mil.balance:
            config = replace(config, max_tiles=min(mil.max_tiles, int(train.slides["n_tiles"].median())))
            extra = oversample_bags(train, config.max_tiles)
        splits = load_labeled_bags(train, aggregator.feature_dim, extra), load_labeled_bags(val, aggregator.feature_dim)
        return [{"stage": "bag model"} | row for row in train_bag_model(aggregator.network, *splits, config, self.name)]


class AttentionMilClassifier(BagNetworkMethod):
    name, network_class = "attention_mil", AttentionMil


class ClamClassifier(BagNetworkMethod):
    name, network_class = "clam", Clam


class TransMilClassifier(BagNetworkMethod):
    name, network_class = "transmil", TransMil

    def get_optimizer_name(self) -> str:
        return self.config.transmil_optimiser
