"""The training cache: all of a slide's tiles as JPEG in one file.

Layout, little-endian: the JPEGs end to end; n + 1 int64 offsets; n int64 grid indices; the footer.
"""

import math
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import groupby
from pathlib import Path

import numpy as np
import simplejpeg
from numpy.typing import ArrayLike, NDArray

from pdl1lib.errors import InputError
from pdl1lib.files import check_format, replace_atomically
from pdl1lib.slides import workers
from pdl1lib.slides.source import Pixels, get_thread_count
from pdl1lib.slides.tiles import TileBatch

FORMAT = 1
MAGIC = b"PDL1PACK"
FOOTER = struct.Struct("<qqq8s")  # tile count, tile side, format version, magic
MAX_THREADS = 8  # more only contend for the GIL
Location = tuple[str, int, int]
"""A tile's pack, and the start and stop of its bytes there."""
_encode = partial(simplejpeg.encode_jpeg, quality=95, colorsubsampling="444")


def write_pack(path: Path, batches: Iterable[TileBatch]) -> int:
    """Store the batches, and return the number of tiles."""
    offsets, side = [0], 0
    indices: list[int] = []
    with (
        replace_atomically(path) as temporary,
        temporary.open("wb") as file,
        ThreadPoolExecutor(get_thread_count()) as pool,
    ):
        for batch in batches:
            side = batch.pixels.shape[1]
            indices += batch.indices.tolist()
            for jpeg in pool.map(_encode, np.ascontiguousarray(batch.pixels)):
                offsets.append(offsets[-1] + file.write(jpeg))
        file.write(np.array(offsets + indices, "<i8").tobytes())
        file.write(FOOTER.pack(len(indices), side, FORMAT, MAGIC))
    return len(indices)


class TilePack:
    """Random access to a pack. Thread-safe, and holds no file open."""

    def __init__(self, path: Path) -> None:
        self.path = path
        end = path.stat().st_size - FOOTER.size
        if end < 0:
            raise _make_damage_error(path)
        count, self.tile_px, version, magic = FOOTER.unpack(np.fromfile(path, np.uint8, offset=end).tobytes())
        table_start = end - 8 * (2 * count + 1)
        if magic != MAGIC or not 0 <= table_start < end:
            raise _make_damage_error(path)
        check_format(path, version, FORMAT)
        table = np.fromfile(path, "<i8", 2 * count + 1, offset=table_start)
        self._offsets = table[: count + 1]
        self.indices: NDArray[np.int64] = table[count + 1 :]
        """Each tile's position in the slide's grid."""
        if self._offsets[-1] != table_start:
            raise _make_damage_error(path)

    def __len__(self) -> int:
        return len(self.indices)

    def locate_tiles(self, positions: ArrayLike) -> list[Location]:
        requested = np.asarray(positions, np.int64)
        starts, stops = self._offsets[:-1][requested].tolist(), self._offsets[1:][requested].tolist()
        path = str(self.path.absolute())
        return [(path, start, stop) for start, stop in zip(starts, stops, strict=True)]

    def read(self, positions: ArrayLike) -> Pixels:
        """(n, tile_px, tile_px, 3): the tiles at these positions, decoded in the calling thread."""
        locations = self.locate_tiles(positions)
        pixels = np.empty((len(locations), self.tile_px, self.tile_px, 3), np.uint8)
        _decode_locations(pixels, locations)
        return pixels


class PackedTiles:
    """The training tiles of many slides under one index."""

    def __init__(self, packs: Sequence[TilePack], use_processes: bool = False) -> None:
        self._packs, self._use_processes = packs, use_processes
        self._starts = np.cumsum([0, *map(len, packs)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def read(self, positions: np.ndarray) -> Pixels:
        """(n, tile_px, tile_px, 3), decoded on all cores whichever packs hold the tiles."""
        owners = np.searchsorted(self._starts, positions, "right") - 1
        offsets, tile_px = positions - self._starts[owners], self._packs[0].tile_px
        order = np.argsort(owners, kind="stable")
        groups = np.split(order, np.flatnonzero(np.diff(owners[order])) + 1)
        locations = [item for rows in groups for item in self._packs[owners[rows[0]]].locate_tiles(offsets[rows])]
        pixels = np.empty((len(positions), tile_px, tile_px, 3), np.uint8)
        process_count = workers.get_worker_count(len(self), tile_px) if self._use_processes else 0
        worker_count = process_count or min(get_thread_count(), MAX_THREADS)
        job_size = min(math.ceil(len(order) / worker_count), max(1, workers.get_job_size(tile_px)))

        def decode_job(start: int) -> None:
            rows, job = order[start : start + job_size], locations[start : start + job_size]
            if process_count:
                workers.decode_in_worker(_decode_locations, pixels, rows, job)
            else:
                _decode_locations([pixels[row] for row in rows], job)

        with ThreadPoolExecutor(worker_count) as pool:
            list(pool.map(decode_job, range(0, len(order), job_size)))
        return pixels

    def split_by_slide(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, self._starts[1:-1])


def _decode_locations(tiles: Iterable[Pixels], locations: Sequence[Location]) -> None:
    for path, group in groupby(zip(locations, tiles, strict=True), lambda pair: pair[0][0]):
        with Path(path).open("rb", buffering=0) as file:
            for (_, start, stop), tile in group:
                try:
                    simplejpeg.decode_jpeg(os.pread(file.fileno(), stop - start, start), buffer=tile)
                except ValueError as error:
                    raise _make_damage_error(path) from error


def _make_damage_error(path: Path | str) -> InputError:
    return InputError(f"{path} is not a whole tile pack. Delete it, and the next run writes it again.")
