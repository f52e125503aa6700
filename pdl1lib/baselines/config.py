"""The `mil` keys of a params file that configure a method, and the keywords of the frozen-encoder classifiers."""

from typing import Literal

from pydantic import Field

from pdl1lib.params.base import ConfigSection, HubIdOrDirectory
from pdl1lib.params.models import RESNET34


class AdamConfig(ConfigSection):
    learning_rate: float = Field(2e-4, gt=0)
    """Initial learning rate."""
    weight_decay: float = Field(1e-5, ge=0)
    """L2 penalty."""


class FrozenEncoderConfig(ConfigSection):
    encoder: HubIdOrDirectory = RESNET34
    """The frozen encoder: a timm or transformers hub id, a local directory, or `ctranspath`."""
    z_score: bool = False
    """Standardise each tile's channels by their own mean and deviation, not by the encoder's constants."""
    epochs: int = Field(50, ge=1)
    """Most epochs for CLAM, TransMIL and AttentionMIL."""
    patience: int = Field(10, ge=1)
    """They stop after this many epochs without a lower validation loss."""
    batch: int = Field(1, ge=1)
    """Bags in one optimiser step."""
    milestones: list[int] = Field([])
    """Epochs after which the learning rate falls tenfold."""
    max_tiles: int = Field(12000, ge=1)
    """Larger training bags are undersampled to this size. Scoring uses every tile."""
    balance: bool = False
    """Bring training bags to their median size, by undersampling or by adding augmented tiles."""
    clam: AdamConfig = AdamConfig()
    """CLAM's optimiser."""
    attention_mil: AdamConfig = AdamConfig()
    """AttentionMIL's optimiser."""
    transmil: AdamConfig = AdamConfig()
    """TransMIL's optimiser."""
    transmil_optimiser: Literal["radam", "adam"] = "radam"
    """RAdam, as in TransMIL's paper, or Adam, as in the breast study."""
