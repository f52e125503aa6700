"""What fitting a method on one fold gives."""

from dataclasses import dataclass, field

import pandas as pd

from pdl1lib.datasets.bags import Bag
from pdl1lib.errors import SlideError
from pdl1lib.models.aggregator import Aggregator, SlideScore
from pdl1lib.models.feature_distribution import FeatureDistribution
from pdl1lib.models.tile_model import TileModel


@dataclass(frozen=True, eq=False)
class FoldModel:
    tile_model: TileModel | None = field(repr=False)
    """Gives a bag's features. None if the model was trained on feature files."""
    aggregator: Aggregator = field(repr=False)
    distribution: FeatureDistribution | None = field(default=None, repr=False)
    """Of the training features. A card of format 1 has none."""
    history: pd.DataFrame = field(default_factory=pd.DataFrame, repr=False)
    """The aggregator's learning curves: stage, epoch, train_loss and validation_loss."""

    def predict_score(self, bag: Bag) -> float:
        """`bag` must hold the features of `tile_model`: see `BagDataset.with_tile_model`."""
        return self.score_bag(bag).score

    def score_bag(self, bag: Bag) -> SlideScore:
        if bag.features.shape[1] != self.aggregator.feature_dim:
            raise SlideError(
                f"Its features have dimension {bag.features.shape[1]}; the model expects "
                f"{self.aggregator.feature_dim}. Extract all features with the same encoder."
            )
        return self._aggregate_tiles(bag)

    def _aggregate_tiles(self, bag: Bag) -> SlideScore:
        if self.tile_model is None or self.tile_model.head is None:
            return self.aggregator.score_bag(bag.features)
        return self.aggregator.score_bag(bag.features, self.tile_model.predict_probabilities(bag.features)[:, 1])
