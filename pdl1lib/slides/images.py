"""Plain images, and directories of ready-cut tiles."""

import math
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageOps

from pdl1lib.errors import SlideError
from pdl1lib.names import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from pdl1lib.slides.source import WHITE, Level, Pixels, Pyramid, TileDirectory, UnreadableBlockError, downsample_pixels

BLOCK = 512
MOSAIC_CELL = 256
MAX_IMAGE_PIXELS = 500_000_000  # a plain image is held in memory, at 4 bytes a pixel
MAX_TILE_PIXELS = 4096**2

if Image.MAX_IMAGE_PIXELS is not None:  # Pillow's own limit is below the size of real slide exports
    Image.MAX_IMAGE_PIXELS = max(Image.MAX_IMAGE_PIXELS, MAX_IMAGE_PIXELS)


def to_rgb(image: Image.Image) -> Pixels:
    """Eight-bit RGB, with white behind whatever is transparent."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        rgba = np.asarray(image)
        if rgba[..., 3].min() == 255:
            return np.asarray(cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB))
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    return np.asarray(image if image.mode == "RGB" else image.convert("RGB"))


def _load(path: Path, max_pixels: int) -> Image.Image:
    """The image, turned as a viewer shows it."""
    too_large = SlideError(
        f"{path} has more than {max_pixels:,} pixels, the limit for a plain image or a ready-cut tile. "
        "Give a whole slide by its own path, as a scanner's file or a tiled TIFF."
    )
    try:
        with path.open("rb") as file:
            image = Image.open(file)
            if image.width * image.height > max_pixels:
                raise too_large
            if image.mode in ("I", "F"):
                raise SlideError(f"{path} has 32-bit pixels, whose white is unknown. Save it as 8-bit RGB.")
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
    except Image.DecompressionBombError as error:
        raise too_large from error
    return image


def open_image(path: Path) -> Pyramid:
    image = _load(path, MAX_IMAGE_PIXELS)

    def decode(column: int, row: int, reduction: int) -> Pixels:
        x, y = column * BLOCK, row * BLOCK
        block = image.crop((x, y, min(x + BLOCK, image.width), min(y + BLOCK, image.height)))
        return downsample_pixels(to_rgb(block), reduction)

    return Pyramid([Level(image.size, 1.0, (BLOCK, BLOCK), decode)])


def open_tile_directory(directory: Path, files: list[Path]) -> Pyramid:
    if any(file.suffix.lower() in SLIDE_SUFFIXES for file in files):
        raise SlideError(f"{directory} holds whole slides, not the tiles of one. Give each slide's own path.")
    files = sorted(file for file in files if file.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise SlideError(f"{directory} holds no images and no DICOM files. Give a slide file or a directory of tiles.")
    columns = math.ceil(math.sqrt(len(files)))

    def read(x: int, y: int, side: int) -> Pixels:
        index = y // MOSAIC_CELL * columns + x // MOSAIC_CELL
        if index >= len(files):
            return np.full((side, side, 3), WHITE, np.uint8)
        try:
            pixels = to_rgb(_load(files[index], MAX_TILE_PIXELS))
        except (OSError, ValueError, SyntaxError) as error:
            raise UnreadableBlockError(f"{files[index].name}: {error}") from error
        return np.asarray(Image.fromarray(pixels).resize((side, side), Image.Resampling.BICUBIC))

    def decode(column: int, row: int, reduction: int) -> Pixels:
        return read(column * MOSAIC_CELL, row * MOSAIC_CELL, MOSAIC_CELL // reduction)

    coords = np.stack(np.divmod(np.arange(len(files)), columns)[::-1], axis=1) * MOSAIC_CELL
    size = columns * MOSAIC_CELL, int(coords[-1, 1]) + MOSAIC_CELL
    return Pyramid([Level(size, 1.0, (MOSAIC_CELL, MOSAIC_CELL), decode)], tile_directory=TileDirectory(coords, read))
