"""The amount of DAB across an IHC slide, and under each tile of the H&E section registered to it."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from pdl1lib.ihc.registration import Registration
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import Slide, TileGrid, find_tissue, lay_grid, read_tiles
from pdl1lib.slides.stains import estimate_background_color, separate_stains

# Stains are separated at 1 µm/px, where a membrane is not yet blurred into the nucleus beside it.
READING = Tiling(tile_um=128, tile_px=128, tissue="ihc", min_tissue=0, overlap=0, biopsy_mm2=0, biopsy_overlap=0)
CELLS_ACROSS = 16  # to a tile; fine enough to follow a patch that the registration has turned
MIN_TISSUE_FRACTION = 0.25  # of a patch


@dataclass(frozen=True)
class StainMap:
    densities: np.ndarray
    """float32 (H, W, 2): the mean optical density of haematoxylin and of DAB; NaN off the tissue."""
    origin: np.ndarray
    downsample: float
    background_color: np.ndarray
    """The RGB that the densities are measured against."""


def map_stains(slide: Slide) -> StainMap:
    """Both stains in cells of 8 µm, over the tissue of an IHC slide."""
    tissue = find_tissue(slide, READING)
    background_color = estimate_background_color(tissue.thumbnail.pixels)
    grid = lay_grid(slide, READING, tissue)
    origin, downsample = grid.coords.min(axis=0), grid.size_level0 / CELLS_ACROSS
    columns, rows = ((grid.coords - origin) // grid.step_level0).T
    tiles = np.full((rows.max() + 1, CELLS_ACROSS, columns.max() + 1, CELLS_ACROSS, 2), np.nan, np.float32)
    cell = READING.tile_px // CELLS_ACROSS
    for indices, pixels in read_tiles(slide, grid):
        for stain, density in enumerate(separate_stains(pixels, background_color)):
            cells = density.reshape(-1, CELLS_ACROSS, cell, CELLS_ACROSS, cell).mean(axis=(2, 4))
            tiles[rows[indices], :, columns[indices], :, stain] = cells
    densities = tiles.reshape(len(tiles) * CELLS_ACROSS, -1, 2)
    view = tissue.thumbnail
    for row, line in enumerate(densities):
        centres = origin + downsample * (np.c_[np.arange(len(line)), np.full(len(line), row)] + 0.5)
        line[_look_up(tissue.mask, view.origin, view.downsample, centres) != 1] = np.nan
    return StainMap(densities, origin, downsample, background_color)


def measure_patches(grid: TileGrid, registration: Registration, stains: StainMap) -> pd.DataFrame:
    """For each H&E tile: its centre `x`, `y` in level-0 pixels, and the IHC's `haematoxylin` and `dab` there.

    The stains are means over the IHC tissue under the tile, and NaN where there is too little of it.
    """
    steps = (np.arange(CELLS_ACROSS) + 0.5) / CELLS_ACROSS * grid.size_level0
    offsets = np.stack(np.meshgrid(steps, steps), axis=-1).reshape(-1, 2)
    total, count = np.zeros((2, len(grid), 2))
    for offset in offsets:
        points = registration.map_points(grid.coords + offset)
        densities = _look_up(stains.densities, stains.origin, stains.downsample, points)
        total += np.nan_to_num(densities)
        count += np.isfinite(densities)
    means = total / np.where(count >= MIN_TISSUE_FRACTION * len(offsets), count, np.nan)
    centres, view = grid.coords + grid.size_level0 / 2, registration.he
    means[_look_up(registration.stray, view.origin, view.downsample, centres) == 1] = np.nan
    return pd.DataFrame(np.c_[centres, means], columns=["x", "y", "haematoxylin", "dab"])


def _look_up(image: np.ndarray, origin: np.ndarray | tuple[int, int], downsample: float, xy: np.ndarray) -> np.ndarray:
    """The image's values at level-0 positions (n, 2); NaN beyond its edges."""
    positions = np.floor((xy - origin) / downsample).astype(int)
    inside = ((positions >= 0) & (positions < image.shape[1::-1])).all(axis=1)
    values = np.full((len(xy), *image.shape[2:]), np.nan, np.float32)
    values[inside] = image[positions[inside, 1], positions[inside, 0]]
    return values
