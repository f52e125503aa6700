"""Tile features in HDF5: Trident's layout out; Trident's, CLAM's and STAMP's in."""

import math
from pathlib import Path
from typing import Any

import h5py
import numpy as np
from numpy.typing import ArrayLike, NDArray

from pdl1lib.errors import SlideError
from pdl1lib.files import check_format, replace_atomically
from pdl1lib.slides.feature_source import get_stated_mpp, get_stated_tile_um
from pdl1lib.slides.grid import TileGrid
from pdl1lib.slides.scale import MPP_AT_1X
from pdl1lib.slides.slide import Slide

FORMAT = 1
MAX_VALUES = 2**31
USUAL_TILE_PX = 256


def write_features(
    path: Path, features: ArrayLike, grid: TileGrid, slide: Slide | None = None, **attributes: Any
) -> None:
    """Store (n, d) features as float32 beside the grid. `attributes` go on the `features` dataset."""
    values = np.asarray(features, np.float32)
    if values.ndim != 2 or len(values) != len(grid):
        raise ValueError(f"Expected a row of features for each of {len(grid)} tiles, not shape {values.shape}.")
    if not np.isfinite(values).all():
        raise SlideError(f"Features for {path.name} hold NaN or infinity and were not stored. Use `--precision fp32`.")
    scale: dict[str, Any] = {
        "patch_size": grid.tile_px,
        "patch_size_level0": grid.size_level0,
        "step_level0": grid.step_level0,
        "has_coords": grid.has_coords,
    }
    if math.isfinite(grid.mpp):
        scale["mpp"] = grid.mpp
        scale["level0_magnification"] = MPP_AT_1X / grid.mpp
        scale["target_magnification"] = MPP_AT_1X / grid.mpp * grid.tile_px / grid.size_level0
    if slide is not None and slide.has_coords:
        scale["level0_width"], scale["level0_height"] = slide.dimensions
    with replace_atomically(path) as temporary, h5py.File(temporary, "w") as file:
        file.attrs["pdl1lib_format"] = FORMAT
        file.create_dataset("features", data=values).attrs.update(attributes)
        file.create_dataset("coords", data=grid.coords).attrs.update(scale)


def read_features(path: Path) -> tuple[NDArray[np.float32], TileGrid]:
    """(n, d) features and their grid, whose `mpp` is NaN if the file has no scale. Raises SlideError."""
    try:
        with h5py.File(path) as file:
            check_format(path, file.attrs.get("pdl1lib_format", FORMAT), FORMAT)
            stored = file.get("features", file.get("feats"))
            if not isinstance(stored, h5py.Dataset) or stored.ndim != 2 or not stored.size:
                raise ValueError("it has no `features` or `feats` with a row for each tile")
            if stored.size > MAX_VALUES:
                raise ValueError(f"it has {stored.size:,} values, and the limit is {MAX_VALUES:,}")
            features = np.asarray(stored, np.float32)
            if not np.isfinite(features).all():
                raise ValueError("its features hold NaN or infinity")
            return features, _read_grid(file, len(features))
    except (OSError, ValueError) as error:
        raise SlideError(
            f"{path} cannot be used as a feature file: {error}. "
            "Extract its features again with `pdl1 embed`, Trident, CLAM or STAMP."
        ) from error


def _read_grid(file: h5py.File, count: int) -> TileGrid:
    if "coords" not in file:
        side = USUAL_TILE_PX
        return TileGrid(np.zeros((count, 2), np.int64), side, side, side, math.nan, has_coords=False)
    if file["coords"].shape != (count, 2) or not np.isfinite(positions := file["coords"][:]).all():
        raise ValueError(f"its `coords` are not one x, y for each of {count} tiles")
    scale = {**file.attrs, **file["coords"].attrs}

    tile_um = get_stated_tile_um(scale)
    if tile_um is not None:  # STAMP's coordinates are microns, which become pixels of its tiles
        tile_px = int(scale.get("tile_size_px", USUAL_TILE_PX))
        mpp = float(tile_um) / tile_px
        coords = np.rint(positions / mpp).astype(np.int64)
        return TileGrid(coords, tile_px, min(tile_px, _infer_step(coords) or tile_px), tile_px, mpp)

    coords = np.rint(positions).astype(np.int64)
    step = int(scale.get("step_level0", 0)) or _infer_step(coords)
    tile_px = int(scale.get("patch_size", USUAL_TILE_PX))
    size = round(float(scale.get("patch_size_level0", step or tile_px)))
    mpp = get_stated_mpp(scale)
    return TileGrid(coords, size, min(step or size, size), tile_px, mpp, bool(scale.get("has_coords", True)))


def _infer_step(coords: NDArray[np.int64]) -> int:
    """The commonest distance between neighbours in a row or column, or 0 if there are none.

    Not the least distance: CLAM starts a new lattice for each piece of tissue.
    """
    gaps = []
    for along, across in (coords.T, coords.T[::-1]):
        order = np.lexsort((along, across))
        gaps.append(np.diff(along[order])[np.diff(across[order]) == 0])
    distances = np.concatenate(gaps)
    values, counts = np.unique(distances[distances > 0], return_counts=True)
    return int(values[counts.argmax()]) if len(values) else 0
