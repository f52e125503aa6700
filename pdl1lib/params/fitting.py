"""The keywords that `fit_model`, `cross_validate` and `compare_methods` share."""

from typing import Literal

from pydantic import Field

from pdl1lib.params.base import ConfigSection, Fraction, HubIdOrDirectory, InputPath
from pdl1lib.params.models import RESNET34
from pdl1lib.params.tiling import Tiling

MAX_LOST_SLIDE_FRACTION = 0.05


class FitOptions(ConfigSection):
    tiling: Tiling = Tiling()
    encoder: HubIdOrDirectory = RESNET34
    cache_directory: InputPath | None = None
    seed: int = Field(0, ge=0, lt=2**31)
    precision: Literal["auto", "fp32"] = "auto"
    max_lost_slide_fraction: Fraction = MAX_LOST_SLIDE_FRACTION
