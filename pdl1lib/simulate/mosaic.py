"""A section built as a mosaic of real classified tiles."""

from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator
from PIL import Image

from pdl1lib.errors import InputError
from pdl1lib.simulate.anatomy import MAP_UM, TissueClass
from pdl1lib.simulate.paint import BACKGROUND_INTENSITY

TILE_UM = 112  # 224 px at 0.5 µm/px
CLASS_DIRECTORIES = {
    TissueClass.SOLID: "TUM",
    TissueClass.GLAND: "NORM",
    TissueClass.LUMEN: "NORM",
    TissueClass.STROMA: "STR",
    TissueClass.LYMPHOID: "LYM",
}


def find_tiles(directory: Path) -> dict[TissueClass, list[Path]]:
    """The image paths of each tissue class."""
    extensions = Image.registered_extensions()
    tiles = {
        tissue_class: sorted(path for path in (directory / name).glob("*") if path.suffix.lower() in extensions)
        for tissue_class, name in CLASS_DIRECTORIES.items()
    }
    if missing := sorted({CLASS_DIRECTORIES[tissue_class] for tissue_class, paths in tiles.items() if not paths}):
        raise InputError(
            f"simulate.tissue_classes: {directory} has no images in {', '.join(missing)}. "
            "Expected the subdirectories TUM, NORM, STR and LYM, each with tiles 112 µm across."
        )
    return tiles


def build_mosaic(
    rng: Generator, tissue_map: np.ndarray, tiles: dict[TissueClass, list[Path]], mpp: float
) -> tuple[np.ndarray, np.ndarray]:
    """The pixels at `mpp`, and the tissue map with each square set to the class at its centre."""
    step, tile_px = round(TILE_UM / MAP_UM), round(TILE_UM / mpp)
    squares = tissue_map[step // 2 :: step, step // 2 :: step]
    pixels = np.full((squares.shape[0] * tile_px, squares.shape[1] * tile_px, 3), BACKGROUND_INTENSITY, np.uint8)
    for row, column in np.argwhere(squares != TissueClass.BACKGROUND):
        choices = tiles[TissueClass(squares[row, column])]
        with Image.open(choices[rng.integers(len(choices))]) as image:
            tile = cv2.resize(np.asarray(image.convert("RGB")), (tile_px, tile_px), interpolation=cv2.INTER_CUBIC)
        rotated = np.rot90(tile[:: rng.choice((1, -1))], int(rng.integers(4)))
        pixels[row * tile_px : (row + 1) * tile_px, column * tile_px : (column + 1) * tile_px] = rotated
    return pixels, squares.repeat(step, axis=0).repeat(step, axis=1)
