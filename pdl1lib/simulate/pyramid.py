"""Writing an image as an Aperio slide file."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

from pdl1lib.files import replace_atomically

TILE_PX = 256
JPEG_QUALITY = 80
THUMBNAIL_PX = 512


def write_pyramid(path: Path, pixels: np.ndarray, mpp: float) -> None:
    """Write uint8 (h, w, 3) as tiled JPEG levels a factor of 4 apart, with the scale in the header."""
    levels = [pixels]
    while max(levels[-1].shape) > 4 * TILE_PX:
        levels.append(_downsample(levels[-1], 1 / 4))
    thumbnail = _downsample(levels[-1], min(1, THUMBNAIL_PX / max(levels[-1].shape)))
    height, width = pixels.shape[:2]
    description = (
        f"Aperio Image Library (simulated by pdl1lib)\r\n{width}x{height} ({TILE_PX}x{TILE_PX}) "
        f"JPEG/YCC Q={JPEG_QUALITY}|AppMag = {round(10 / mpp)}|MPP = {mpp:.4f}"
    )
    # Aperio's order of pages: full size, an untiled thumbnail, then the reduced levels.
    with replace_atomically(path) as temporary, tifffile.TiffWriter(temporary) as tiff:
        for page in (pixels, thumbnail, *levels[1:]):
            tiff.write(
                page,
                tile=None if page is thumbnail else (TILE_PX, TILE_PX),
                compression="jpeg",
                compressionargs={"level": JPEG_QUALITY},
                description=description,
                metadata=None,
                maxworkers=1,
            )


def _downsample(pixels: np.ndarray, factor: float) -> np.ndarray:
    return cv2.resize(pixels, None, fx=factor, fy=factor, interpolation=cv2.INTER_AREA)
