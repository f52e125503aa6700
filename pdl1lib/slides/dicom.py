"""DICOM slides, through the optional wsidicom."""

from pathlib import Path
from typing import Any

from pdl1lib.errors import SlideError
from pdl1lib.slides.images import to_rgb
from pdl1lib.slides.source import (
    Level,
    Pixels,
    Pyramid,
    UnreadableBlockError,
    compute_exact_downsample,
    downsample_pixels,
)


def open_dicom(path: Path) -> Pyramid:
    try:
        from wsidicom import WsiDicom
    except ImportError as error:
        raise SlideError(f"{path} is DICOM. To read it, run: pip install wsidicom") from error

    slide = WsiDicom.open(path if path.is_dir() else path.parent)

    def as_level(level: Any) -> Level:
        def decode(column: int, row: int, reduction: int) -> Pixels:
            try:
                return downsample_pixels(to_rgb(slide.read_tile(level.level, (column, row))), reduction)
            except (OSError, ValueError, RuntimeError) as error:
                raise UnreadableBlockError(str(error)) from error

        size = level.size.to_tuple()
        return Level(size, compute_exact_downsample(slide.size.to_tuple(), size), level.tile_size.to_tuple(), decode)

    levels = [as_level(level) for level in slide.levels]
    return Pyramid(levels, slide.close, stated_mpp=(slide.mpp.width, slide.mpp.height))
