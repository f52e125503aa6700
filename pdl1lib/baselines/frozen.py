"""What the methods on a frozen encoder's features share."""

from typing import ClassVar

from pdl1lib.baselines.config import FrozenEncoderConfig
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.datasets.fitting import BaseMethod
from pdl1lib.models.tile_model import TileModel


class FrozenEncoderMethod(BaseMethod):
    """Its keywords are the `mil` keys of a params file, such as `epochs=20`."""

    config_class = FrozenEncoderConfig
    uses_middle_stages: ClassVar[bool] = False

    def fit_tile_classifier(self, train: BagDataset, val: BagDataset) -> TileModel | None:
        if not train.has_pixels:
            return None
        source = self.config.encoder if "encoder" in self.config.model_fields_set else train.encoder
        return train.load_pretrained(source, z_score=self.config.z_score, middle=self.uses_middle_stages)
