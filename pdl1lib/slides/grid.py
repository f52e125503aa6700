"""Where a slide's tiles lie."""

from dataclasses import dataclass, fields, replace
from pathlib import Path
from zipfile import BadZipFile

import cv2
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdl1lib.errors import InputError, SlideError
from pdl1lib.files import check_format, replace_atomically
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides.plane import choose_reduction
from pdl1lib.slides.scale import FIX
from pdl1lib.slides.slide import Slide, Thumbnail
from pdl1lib.slides.tissue import Tissue, find_tissue

FORMAT = 1
SCALE_TOLERANCE = 0.005
MAX_POSITIONS = 20_000_000


@dataclass(frozen=True, eq=False)
class TileGrid:
    coords: NDArray[np.int64]
    """(n, 2): each tile's top-left x, y in level-0 pixels."""
    size_level0: int
    step_level0: int
    tile_px: int
    mpp: float
    """Microns per level-0 pixel; NaN where unknown."""
    has_coords: bool = True
    """False for ready-cut tiles, whose `coords` are only places in a mosaic."""

    def __len__(self) -> int:
        return len(self.coords)

    def subset(self, indices: ArrayLike) -> "TileGrid":
        """The tiles picked by positions or by a boolean mask."""
        picked = np.asarray(indices)
        return replace(self, coords=self.coords[picked] if picked.size else self.coords[:0])

    def save(self, path: Path) -> None:
        with replace_atomically(path) as temporary, temporary.open("wb") as file:
            np.savez(file, format=FORMAT, **vars(self))

    @classmethod
    def load(cls, path: Path) -> "TileGrid":
        try:
            with path.open("rb") as file, np.load(file) as stored:
                check_format(path, stored["format"].item(), FORMAT)
                return cls(stored["coords"], *(stored[field.name].item() for field in fields(cls)[1:]))
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            raise InputError(f"{path} is not a whole tile grid. Delete it and tile the slide again.") from error


def lay_grid(slide: Slide, tiling: Tiling, tissue: Tissue | None = None) -> TileGrid:
    """The tiles with enough tissue, row by row. Raises SlideError if there are none."""
    if tile_directory := slide.source.tile_directory:
        cell = slide.source.levels[0].block[0]
        return TileGrid(tile_directory.coords, cell, cell, tiling.tile_px, slide.mpp, has_coords=False)

    size, unit = _compute_tile_size(slide, tiling)
    tissue = tissue or find_tissue(slide, tiling)
    overlap = tiling.biopsy_overlap if tissue.area_mm2 < tiling.biopsy_mm2 else tiling.overlap
    step = unit * max(1, round(size * (1 - overlap) / unit))
    x, y, width, height = slide.bounds
    xs, ys = _starts(x, width, size, step, unit), _starts(y, height, size, step, unit)
    if len(xs) * len(ys) > MAX_POSITIONS:
        raise SlideError(
            f"{slide.path.name} has {len(xs) * len(ys):,} tile positions; the limit is {MAX_POSITIONS:,}. "
            "Check its microns per pixel, or use a larger `tile_um` or less `overlap`."
        )
    fractions = _compute_tissue_fractions(tissue, xs, ys, size)
    rows, columns = np.nonzero(fractions >= max(tiling.min_tissue - 1e-9, 1e-6))
    if not len(rows):
        raise SlideError(
            f"No tissue found on {slide.path.name}: no tile is {tiling.min_tissue:.0%} tissue. "
            "If the stain is pale, set `tiling.tissue` to `ihc` or lower `tiling.min_tissue`."
        )
    return TileGrid(np.stack([xs[columns], ys[rows]], axis=1), size, step, tiling.tile_px, slide.mpp)


def rasterize_values(grid: TileGrid, values: ArrayLike, thumbnail: Thumbnail) -> NDArray[np.float32]:
    """Each thumbnail pixel's mean over the tiles that cover its centre; NaN where none has a value."""
    numbers = np.asarray(values, np.float64)
    if numbers.shape != (len(grid),):
        raise ValueError(f"Expected one value for each of {len(grid)} tiles, not shape {numbers.shape}.")
    known = np.isfinite(numbers)
    corners = grid.coords[known] - thumbnail.origin
    starts, stops = (
        np.ceil(edge / thumbnail.downsample - 0.5).clip(0).astype(int).tolist()
        for edge in (corners, corners + grid.size_level0)
    )
    total, count = np.zeros((2, *thumbnail.pixels.shape[:2]))
    for (left, top), (right, bottom), value in zip(starts, stops, numbers[known], strict=True):
        total[top:bottom, left:right] += value
        count[top:bottom, left:right] += 1
    return (total / np.where(count, count, np.nan)).astype(np.float32)


def _compute_tile_size(slide: Slide, tiling: Tiling) -> tuple[int, int]:
    """The side in level-0 pixels, and the unit that sides and corners are multiples of.

    The unit is one pixel of the reduced decode, so a tile never starts between two such pixels, and a
    40x slide gets exactly twice the coordinates of the same scan at 20x.
    """
    exact = tiling.tile_um / slide.mpp
    if exact < 2:
        raise SlideError(f"At {slide.mpp:g} µm/px a tile of {slide.path.name} is under two pixels wide. {FIX}")
    unit = choose_reduction(exact / tiling.tile_px)
    if abs(exact / (unit * tiling.tile_px) - 1) <= SCALE_TOLERANCE:
        return unit * tiling.tile_px, unit
    return unit * round(exact / unit), unit


def _starts(origin: int, length: int, size: int, step: int, unit: int) -> NDArray[np.int64]:
    """Corners of tiles within the bounds, or of the one tile that covers bounds smaller than itself."""
    first = origin + -origin % unit
    return np.arange(first, max(first, origin + length - size) + 1, step, dtype=np.int64)


def _compute_tissue_fractions(
    tissue: Tissue, xs: NDArray[np.int64], ys: NDArray[np.int64], size: int
) -> NDArray[np.float64]:
    """(len(ys), len(xs)): the exact fraction of each tile that the mask covers, from its summed-area table."""
    thumbnail = tissue.thumbnail
    table = cv2.integral(tissue.mask.astype(np.uint8))

    def spans(sums: NDArray, starts: NDArray) -> NDArray:
        def at(positions: NDArray) -> NDArray:
            positions = (positions / thumbnail.downsample).clip(0, len(sums) - 1)
            before = np.minimum(positions.astype(int), len(sums) - 2)
            return sums[before] + (positions - before)[:, None] * (sums[before + 1] - sums[before])

        return at(starts + size) - at(starts)

    by_row = spans(table, ys - thumbnail.origin[1])
    return spans(by_row.T, xs - thumbnail.origin[0]).T * (thumbnail.downsample / size) ** 2
