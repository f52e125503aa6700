"""The `milts` keys of a params file, and the keywords of MiltsClassifier."""

from pydantic import Field

from pdl1lib.params.base import ConfigSection, Fraction, HubIdOrDirectory
from pdl1lib.params.models import RESNET34, AugmentationConfig


class MiltsConfig(ConfigSection):
    backbone: HubIdOrDirectory = RESNET34
    """Teacher and student: a hub id or a local directory."""
    epochs: int = Field(30, ge=1)
    """Passes over the training tiles."""
    batch: int = Field(512, ge=2)
    """Tiles in one optimiser step, accumulated in parts where memory is short."""
    learning_rate: float = Field(1e-2, gt=0)
    """SGD's rate at the start of each cosine cycle."""
    min_learning_rate: float = Field(1e-4, ge=0)
    """Its rate at the end of each cycle."""
    cycles: int = Field(2, ge=1)
    """Cosine cycles in the whole training."""
    consistency: float = Field(3, ge=0)
    """Weight of the teacher-student consistency loss."""
    consistency_ramp: Fraction = 0.2
    """Fraction of the training over which that weight rises from zero."""
    ema: float = Field(0.99, ge=0, lt=1)
    """Decay of the teacher's moving average."""
    labelled_share: float | None = Field(None, gt=0, le=1)
    """Fraction of a slide's tiles that gets its label. Default: 0.25, 0.35, 0.45 for quartile, tertile, median."""
    trim: bool = True
    """Leave tiles with a probability outside 0.2 to 0.8 out of the slide's statistics."""
    aggregator_epochs: int = Field(50, ge=1)
    """Most epochs for the transformer, and for the MLP after it."""
    patience: int = Field(10, ge=1)
    """They stop after this many epochs without a lower validation loss."""
    augmentation: AugmentationConfig = AugmentationConfig()
    """Random changes to each training tile."""
