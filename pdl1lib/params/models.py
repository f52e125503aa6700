"""Settings that several methods share."""

from typing import Literal

from pydantic import Field

from pdl1lib.params.base import ConfigSection, Fraction

Precision = Literal["auto", "fp32", "int8"]
RESNET34 = "timm/resnet34.tv_in1k"


class AugmentationConfig(ConfigSection):
    rotation: bool = True
    """Rotate by any angle. Flips and quarter turns are always on."""
    crop: float = Field(0.8, gt=0, le=1)
    """Minimum fraction of the tile's width that a random crop keeps."""
    brightness: Fraction = 0.2
    """Brightness is scaled by a random factor within 1 ± this value."""
    contrast: Fraction = 0.2
    """Contrast is scaled by a random factor within 1 ± this value."""
    saturation: Fraction = 0.2
    """Saturation is scaled by a random factor within 1 ± this value."""
    hue: float = Field(0.04, ge=0, le=0.5)
    """Maximum hue shift, as a fraction of the hue circle."""
    blur: Fraction = 0
    """Fraction of tiles that are blurred."""
    noise: Fraction = 0
    """Fraction of tiles that get Gaussian and salt-and-pepper noise."""
