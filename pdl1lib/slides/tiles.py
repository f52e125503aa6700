"""Decoding a grid's tiles in threads or processes, ahead of whoever consumes them."""

import math
import threading
import uuid
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from pdl1lib.errors import SlideError
from pdl1lib.slides import workers
from pdl1lib.slides.grid import TileGrid
from pdl1lib.slides.plane import Plane
from pdl1lib.slides.slide import Slide, open_source
from pdl1lib.slides.source import Pixels, Pyramid, UnreadableBlockError, get_thread_count

JOB_TILES = 16
BATCH_JOBS = 16  # with processes: enough for a batch to span several rows of a whole slide
CACHE_BYTES = 256 * 2**20
LEVEL_HEADROOM = 4  # a stored level was compressed again, which shows unless it is shrunk this much
BAD_TILES_ALLOWED = 9  # one damaged block can touch this many tiles
MAX_UNREADABLE_FRACTION = 0.05
# A reduced decode alone is sharper than an antialiased resize, by enough to show in a network's features.
SOFTEN = np.array([1, 30, 1], np.float32) / 32

Failures = dict[int, str]
"""The cause for each row of a batch that could not be decoded."""


class TileBatch(NamedTuple):
    indices: NDArray[np.int64]
    """(b,): positions in the grid."""
    pixels: Pixels
    """(b, tile_px, tile_px, 3)."""


def read_tiles(slide: Slide, grid: TileGrid, batch_size: int = 64, use_processes: bool = False) -> Generator[TileBatch]:
    """Yield the tiles in grid order. An unreadable one is left out; many of them raise SlideError.

    `use_processes` gives the same pixels from worker processes where that is faster, and in larger batches.
    """
    process_count = workers.get_worker_count(len(grid), grid.tile_px) if use_processes else 0
    if process_count:
        worker_count, job_size = process_count, workers.get_job_size(grid.tile_px)
        batch_size = max(batch_size, BATCH_JOBS * job_size)
        decode_job = partial(_decode_in_worker, slide.path.absolute(), uuid.uuid4().hex, grid)
    else:
        worker_count, job_size = get_thread_count(), min(JOB_TILES, batch_size)
        decode_job = partial(_decode_tiles, _build_tile_reader(slide.source, grid))

    def submit(start: int) -> tuple[TileBatch, list[Future[Failures]]]:
        indices = np.arange(start, min(start + batch_size, len(grid)), dtype=np.int64)
        batch = TileBatch(indices, np.empty((len(indices), grid.tile_px, grid.tile_px, 3), np.uint8))
        # Processes share no block cache, so each takes a strip of columns, whose tiles share blocks.
        rows = np.argsort(grid.coords[indices, 0], kind="stable") if process_count else indices - start
        jobs = np.array_split(rows, math.ceil(len(rows) / job_size))
        return batch, [pool.submit(decode_job, batch, job) for job in jobs]

    pool = ThreadPoolExecutor(worker_count, "pdl1-tiles")
    try:
        starts = range(0, len(grid), batch_size)
        ahead = max(2, 2 * worker_count * job_size // batch_size)
        pending = deque(submit(start) for start in starts[:ahead])
        bad = 0
        for number in range(len(starts)):
            batch, jobs = pending.popleft()
            failures = {row: cause for done in jobs for row, cause in done.result().items()}
            if number + ahead < len(starts):
                pending.append(submit(starts[number + ahead]))
            if failures:
                bad += len(failures)
                _check_damage(slide, bad, len(grid), next(iter(failures.values())))
                readable = np.delete(np.arange(len(batch.indices)), list(failures))
                batch = TileBatch(batch.indices[readable], batch.pixels[readable])
            if len(batch.indices):
                yield batch
    finally:
        pool.shutdown(cancel_futures=True)


def _decode_tiles(read: Callable[[int, Pixels], None], batch: TileBatch, rows: NDArray[np.int64]) -> Failures:
    failures = {}
    for row, index in zip(rows.tolist(), batch.indices[rows].tolist(), strict=True):
        try:
            read(index, batch.pixels[row])
        except UnreadableBlockError as error:
            failures[row] = str(error)
    return failures


def _decode_in_worker(path: Path, read_id: str, grid: TileGrid, batch: TileBatch, rows: NDArray[np.int64]) -> Failures:
    job_grid = grid.subset(batch.indices[rows])
    failures = workers.decode_in_worker(_decode_grid, batch.pixels, rows, path, read_id, job_grid)
    return {int(rows[index]): cause for index, cause in failures.items()}


def _decode_grid(out: Pixels, path: Path, read_id: str, grid: TileGrid) -> Failures:
    indices = np.arange(len(grid))
    return _decode_tiles(_build_tile_reader(_open_cached(path, read_id), grid), TileBatch(indices, out), indices)


@lru_cache(maxsize=8)
def _open_cached(path: Path, read_id: str) -> Pyramid:
    """A worker opens a file once for each call of `read_tiles`, since it may be replaced between calls."""
    return open_source(path)


def _check_damage(slide: Slide, bad: int, total: int, cause: str) -> None:
    if bad > max(MAX_UNREADABLE_FRACTION * total, min(BAD_TILES_ALLOWED, total / 2)):
        raise SlideError(
            f"{slide.path.name} is damaged: at least {bad} of {total} tiles cannot be decoded ({cause}). "
            "Copy or download it again."
        )


def _build_tile_reader(source: Pyramid, grid: TileGrid) -> Callable[[int, Pixels], None]:
    """A thread-safe function that writes the tile at a grid position into an array."""
    if tile_directory := source.tile_directory:
        read, (xs, ys) = tile_directory.read, grid.coords.T
        return lambda index, out: np.copyto(out, read(xs[index], ys[index], grid.tile_px))

    size = grid.size_level0
    plane = Plane.choose(source.levels, size / grid.tile_px, LEVEL_HEADROOM)
    cache = _BlockCache(plane, grid)
    only_reduced = plane.reduction > 1 and size == grid.tile_px * plane.downsample

    def render(index: int, out: Pixels) -> None:
        x, y = grid.coords[index].tolist()
        plane.render(plane.window(x, y, size, size), out, cache.take)
        if only_reduced:
            cv2.sepFilter2D(out, -1, SOFTEN, SOFTEN, out, borderType=cv2.BORDER_REPLICATE)

    return render


class _BlockCache:
    """Holds each decoded block until the last tile that needs it has taken it, while there is room."""

    def __init__(self, plane: Plane, grid: TileGrid) -> None:
        self._plane = plane
        self._capacity = CACHE_BYTES // (3 * plane.block[0] * plane.block[1])
        self._lock = threading.Lock()
        self._held: dict[tuple[int, int], _Slot] = {}
        self._origin, self._uses_left = _count_uses(plane, grid)

    def take(self, column: int, row: int) -> Pixels:
        key = column - self._origin[0], row - self._origin[1]
        with self._lock:
            self._uses_left[key] = left = self._uses_left[key] - 1
            slot = self._held.get(key) if left else self._held.pop(key, None)
            if slot is None and left and len(self._held) < self._capacity:
                slot = self._held[key] = _Slot()
        if slot is None:
            return self._plane.decode(column, row)
        with slot.lock:
            if slot.pixels is None:
                slot.pixels = self._plane.decode(column, row)
            return slot.pixels


class _Slot:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.pixels: Pixels | None = None


def _count_uses(plane: Plane, grid: TileGrid) -> tuple[list[int], NDArray[np.int32]]:
    """The first column and row of blocks that the grid touches, and from there how many tiles touch each block."""
    blocks = -(-np.array(plane.size) // plane.block)
    first = (np.floor(grid.coords / plane.downsample).astype(int) // plane.block).clip(0, blocks)
    stop = (-(-np.ceil((grid.coords + grid.size_level0) / plane.downsample).astype(int) // plane.block)).clip(0, blocks)
    origin = first.min(0, initial=blocks.max())
    first, stop = first - origin, stop - origin
    corners = np.zeros(stop.max(0, initial=0) + 1, np.int32)
    for (xs, x_sign), (ys, y_sign) in product([(first, 1), (stop, -1)], repeat=2):
        np.add.at(corners, (xs[:, 0], ys[:, 1]), x_sign * y_sign)
    return origin.tolist(), corners.cumsum(0, np.int32).cumsum(1, np.int32)
