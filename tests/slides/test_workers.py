import os
import signal

import numpy as np
import pytest
from slides.made_slides import damage, tissue, write_svs

from pdl1lib.errors import InputError, Pdl1Error
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import PackedTiles, TileBatch, TilePack, lay_grid, open_slide, read_tiles, workers, write_pack


@pytest.fixture(autouse=True)
def force_processes(monkeypatch):
    monkeypatch.setattr(workers, "MIN_CORES", 0)
    monkeypatch.setattr(workers, "MIN_PIXELS", 0)


def read_all_tiles(path, use_processes):
    with open_slide(path) as slide:
        batches = list(read_tiles(slide, lay_grid(slide, Tiling(tile_px=128, tile_um=64)), 16, use_processes))
    return [np.concatenate(values) for values in zip(*batches, strict=True)]


@pytest.mark.parametrize(("mpp", "codec"), [(0.5, "jpeg"), (0.23, "jpeg_rgb"), (0.25, "jpeg2000")])
def test_processes_decode_the_same_tiles_as_threads_and_skip_the_same(tmp_path, monkeypatch, mpp, codec):
    monkeypatch.setattr(workers, "get_job_size", lambda _: 3)
    path = write_svs(tmp_path / "slide.svs", tissue(2000, 2000), f"MPP = {mpp}", codec)
    intact_count = len(read_all_tiles(path, True)[0])
    damage(path, [21])  # the workers have read this file before
    indices, pixels = read_all_tiles(path, True)
    assert 0 < intact_count - len(indices) <= 9
    np.testing.assert_equal([indices, pixels], read_all_tiles(path, False))


@pytest.mark.parametrize("use_processes", [False, True])
def test_packed_tiles_are_returned_in_the_requested_order(tmp_path, use_processes):
    generator, packs = np.random.default_rng(0), []
    for count in (5, 1, 40):
        pixels = generator.integers(0, 256, (count, 32, 32, 3), np.uint8)
        write_pack(tmp_path / f"{count}.pack", [TileBatch(np.arange(count), pixels)])
        packs.append(TilePack(tmp_path / f"{count}.pack"))
    expected = np.concatenate([pack.read(np.arange(len(pack))) for pack in packs])
    positions, tiles = generator.integers(46, size=100), PackedTiles(packs, use_processes)
    assert np.array_equal(tiles.read(positions), expected[positions])
    packs[1].path.write_bytes(bytes(10))
    with pytest.raises(InputError, match=r"1\.pack is not a whole tile pack"):
        tiles.read(np.arange(46))


def test_a_killed_worker_is_an_error_and_is_replaced(tmp_path):
    path = write_svs(tmp_path / "slide.svs", tissue(600, 600))
    expected = read_all_tiles(path, True)
    process = workers._get_idle_workers(os.getpid()).queue[-1]._process
    process.send_signal(signal.SIGKILL)
    process.wait()
    with pytest.raises(Pdl1Error, match="decoding process was killed"):
        read_all_tiles(path, True)
    np.testing.assert_equal(read_all_tiles(path, True), expected)
