"""How slides are cut into tiles."""

from typing import Literal

from pydantic import Field

from pdl1lib.params.base import ConfigSection, Fraction


class Tiling(ConfigSection):
    tile_um: float = Field(128, gt=0)
    """Tile width on the slide, in microns."""
    tile_px: int = Field(256, ge=32, le=2048)
    """Tile width at the model's input, in pixels."""
    tissue: Literal["hysteresis", "rgb_canny", "ihc"] = "hysteresis"
    """Tissue detector: MILTS's, the breast study's (which also drops blur), or one for pale IHC."""
    min_tissue: Fraction = 0.25
    """Minimum fraction of a tile that must be tissue."""
    overlap: float = Field(0, ge=0, le=0.9)
    """Overlap of adjacent tiles, as a fraction of the tile width."""
    biopsy_mm2: float = Field(0, ge=0)
    """Slides with less tissue than this, in mm², are tiled with `biopsy_overlap`."""
    biopsy_overlap: float = Field(0.5, ge=0, le=0.9)
    """The overlap for those slides."""
