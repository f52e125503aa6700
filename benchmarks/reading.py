"""Tile reading alone: `read_tiles` against OpenSlide and Pillow, on the same cores and tiles."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import openslide
from PIL import Image

from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import Slide, TileGrid, lay_grid, open_slide, read_tiles
from pdl1lib.slides.plane import Plane
from pdl1lib.slides.source import get_thread_count
from pdl1lib.slides.tiles import LEVEL_HEADROOM

BATCH = 32
COMPARED_TILES = 64


@dataclass(frozen=True)
class Reading:
    tiles: int
    cores: int
    start_up_s: float
    """Opening the slide, finding tissue and laying the grid."""
    rate: float
    """Tiles per second."""
    openslide_rate: float
    ceiling: float
    """The rate if decoding each block once, spread perfectly over the cores, were all the work."""
    mean_difference: float
    """Between the two readers' pixels, in levels out of 255."""


def time_reading(path: Path, max_tiles: int = 2_000) -> Reading:
    """Time both readers in turn. OpenSlide gets a process for each core, started before its clock is."""
    started = time.perf_counter()
    with open_slide(path) as slide:
        grid = lay_grid(slide, Tiling())
        start_up = time.perf_counter() - started
        grid = grid.subset(np.arange(min(max_tiles, len(grid))))
        sample = grid.subset(np.arange(0, len(grid), max(1, len(grid) // COMPARED_TILES)))
        ours = np.concatenate([batch.pixels for batch in read_tiles(slide, sample)])

        started = time.perf_counter()
        count = sum(len(batch.indices) for batch in read_tiles(slide, grid))
        wall = time.perf_counter() - started
        decoding = _time_decoding(slide, grid)

    cores, spawn = get_thread_count(), multiprocessing.get_context("spawn")
    batches = [grid.subset(np.arange(i, min(i + BATCH, len(grid)))) for i in range(0, len(grid), BATCH)]
    ready = spawn.Barrier(cores)
    with ProcessPoolExecutor(cores, spawn, initializer=ready.wait) as pool:
        list(pool.map(partial(_read_and_drop, path), [grid.subset([0])] * cores))
        started = time.perf_counter()
        list(pool.map(partial(_read_and_drop, path), batches))
        peer_wall = time.perf_counter() - started

    difference = np.abs(ours.astype(np.int16) - read_openslide_tiles(path, sample))
    return Reading(
        tiles=count,
        cores=cores,
        start_up_s=start_up,
        rate=count / wall,
        openslide_rate=len(grid) / peer_wall,
        ceiling=cores * count / decoding,
        mean_difference=float(difference.mean()),
    )


def time_reader_scaling(path: Path) -> dict[str, Any]:
    """Tiles per second of the decoder alone on one core, of threads and of processes. Each is the best of three."""
    with open_slide(path) as slide:
        grid = lay_grid(slide, Tiling())

        def measure_rate(use_processes: bool) -> float:
            started = time.perf_counter()
            count = sum(len(batch.indices) for batch in read_tiles(slide, grid, 256, use_processes))
            return count / (time.perf_counter() - started)

        threads, processes = (max(measure_rate(use_processes) for _ in range(3)) for use_processes in (False, True))
        sample = grid.subset(np.arange(min(len(grid), 1000)))
        decoder = len(sample) / _time_decoding(slide, sample)
    return {"slide": path.stem, "decoder, one core": decoder, "threads": threads, "processes": processes}


def read_openslide_tiles(path: Path, grid: TileGrid) -> np.ndarray:
    """uint8 (n, tile_px, tile_px, 3): level 0 through OpenSlide, with Pillow's bilinear resize."""
    size, out = (grid.size_level0,) * 2, (grid.tile_px,) * 2
    regions = (_open_cached(path).read_region(corner, 0, size).convert("RGB") for corner in grid.coords.tolist())
    return np.stack([np.asarray(region.resize(out, Image.Resampling.BILINEAR)) for region in regions])


@cache
def _open_cached(path: Path) -> openslide.OpenSlide:
    return openslide.OpenSlide(path)


def _time_decoding(slide: Slide, grid: TileGrid) -> float:
    side = grid.size_level0
    plane = Plane.choose(slide.source.levels, side / grid.tile_px, LEVEL_HEADROOM)
    windows = [plane.window(x, y, side, side) for x, y in grid.coords.tolist()]
    blocks = {(column, row) for window in windows for column in window.columns for row in window.rows}
    started = time.perf_counter()
    for block in sorted(blocks):
        plane.decode(*block)
    return time.perf_counter() - started


def _read_and_drop(path: Path, grid: TileGrid) -> None:
    """The pixels stay in the worker, so OpenSlide is not charged for sending them back."""
    read_openslide_tiles(path, grid)
