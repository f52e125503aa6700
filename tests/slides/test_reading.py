import json
import threading
import tracemalloc
from collections import Counter
from dataclasses import replace

import cv2
import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.made_slides import (
    CODECS,
    all_tiles,
    damage,
    difference,
    glass,
    grid_at,
    reference_tiles,
    tissue,
    write_scn,
    write_svs,
)

from pdl1lib.errors import SlideError
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import lay_grid, open_slide, read_tiles, scanner_files, tiles, write_tile_geojson
from pdl1lib.slides.jpeg2000 import decode_jpeg2000
from pdl1lib.slides.source import downsample_pixels

REAL = [
    "CMU-1-Small-Region.svs",
    "CMU-1-Small-Region.jpeg.tiff",
    "luna-1065626-ihc.svs",
    "tcga-cr-7395-01a-01-ts1.svs",
]


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, pixels = tmp_path_factory.mktemp("codecs"), tissue(1130, 1210)
    return {codec: write_svs(folder / f"{codec}.svs", pixels, codec=codec) for codec in CODECS}


@pytest.mark.parametrize("codec", CODECS)
def test_native_tiles_equal_openslides(files, codec):
    with open_slide(files[codec]) as slide:
        grid = lay_grid(slide, Tiling())
        assert len(grid) == 16
        assert np.array_equal(all_tiles(slide, grid, 5), reference_tiles(files[codec], grid))


@pytest.mark.parametrize("name", REAL)
def test_native_tiles_of_real_slides_equal_openslides(real_data, name):
    with open_slide(real_data / "slides" / name, 0.5) as slide:
        grid = lay_grid(slide, Tiling())
        assert len(grid) > 15
        assert np.array_equal(all_tiles(slide, grid), reference_tiles(slide.path, grid))


@pytest.mark.parametrize("mpp", [0.25, 0.2527, 0.23, 0.35, 0.125, 1])
@pytest.mark.parametrize("codec", CODECS)
def test_resampled_tiles_are_not_shifted(files, codec, mpp):
    with open_slide(files[codec], mpp) as slide:
        grid = lay_grid(slide, Tiling()).subset([-1])
        ours, reference = all_tiles(slide, grid)[0], reference_tiles(files[codec], grid)[0]
    assert difference(ours, reference) < 2.5
    # The least-squares shift along each axis, in pixels of the tile.
    for slope in np.gradient(reference[..., 1].astype(float)):
        shift = (slope * (ours[..., 1].astype(float) - reference[..., 1])).sum() / (slope**2).sum()
        assert abs(shift) < 0.1


@pytest.mark.parametrize("codec", ["jpeg", "jpeg_rgb", "jpeg2000", "jpeg2000_ycbcr"])
def test_jpeg_and_jpeg2000_bypass_openslide(files, codec, monkeypatch):
    monkeypatch.setattr(scanner_files._Handle, "decode", lambda *_: pytest.fail("fell back on OpenSlide"))
    with open_slide(files[codec], 0.25) as slide:
        assert len(all_tiles(slide, lay_grid(slide, Tiling()))) == 4


@pytest.mark.parametrize(
    "options",
    [
        {"progression": "LRCP", "quality_layers": [40, 20, 4]},
        {"progression": "RLCP", "quality_layers": [40, 20, 4]},
        {"progression": "RPCL", "precinct_size": (64, 64), "codeblock_size": (16, 16)},
        {"progression": "CPRL"},
        {"tile_size": (64, 64)},
        {"num_resolutions": 2},
        {"no_jp2": False},
    ],
)
def test_every_layout_of_jpeg2000_reduces_to_the_same_picture(tmp_path, options):
    Image.fromarray(tissue(128, 128, grain=16)).save(tmp_path / "a.jp2", **{"no_jp2": True} | options)
    data = (tmp_path / "a.jp2").read_bytes()
    assert difference(decode_jpeg2000(data, 4), downsample_pixels(imagecodecs.jpeg2k_decode(data), 4)) < 1.5


@pytest.mark.parametrize("mpp", [0.5, 0.25, 0.23])
def test_a_tile_does_not_depend_on_its_company(files, mpp, monkeypatch):
    with open_slide(files["jpeg"], mpp) as slide:
        grid = lay_grid(slide, Tiling(overlap=0.5))
        together = all_tiles(slide, grid)
        for picked in ([4], [8, 0, 3, 3]):
            assert np.array_equal(all_tiles(slide, grid.subset(picked), 1), together[picked])
        assert list(read_tiles(slide, grid.subset([]))) == []
        monkeypatch.setattr(tiles, "CACHE_BYTES", 0)
        assert np.array_equal(all_tiles(slide, grid), together)


def test_each_block_is_decoded_once_whatever_the_threads(files, monkeypatch):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: 8)
    with open_slide(files["jpeg"]) as slide:
        grid, level, calls = lay_grid(slide, Tiling(overlap=0.75)), slide.source.levels[0], []
        slide.source.levels[0] = replace(level, decode=lambda *key: calls.append(key) or level.decode(*key))
        indices = np.concatenate([batch.indices for batch in read_tiles(slide, grid, 7)])
    assert indices.tolist() == list(range(len(grid)))
    assert set(Counter(calls).values()) == {1}


def test_stopping_early_leaves_no_thread(files):
    with open_slide(files["jpeg"]) as slide:
        batches = read_tiles(slide, lay_grid(slide, Tiling()), 1)
        next(batches)
        batches.close()
    assert not [thread for thread in threading.enumerate() if thread.name.startswith("pdl1-tiles")]


@pytest.mark.parametrize("mpp", [0.5, 0.499, 0.46])
def test_20x_and_40x_give_the_same_tiles_at_the_same_places(tmp_path, mpp):
    fine = glass(2403, 2403)
    fine[600:1800, 500:2100] = tissue(1200, 1600, grain=16)
    coarse = cv2.resize(fine[:2402, :2402], None, fx=0.5, fy=0.5, interpolation=cv2.INTER_AREA)
    at_40x = open_slide(write_svs(tmp_path / "40.svs", fine, f"MPP = {mpp / 2}", downsamples=[4]))
    at_20x = open_slide(write_svs(tmp_path / "20.svs", coarse, f"MPP = {mpp}", downsamples=[4]))
    assert at_40x.source.levels[1].downsample == 4  # OpenSlide says 4.005
    grid_40x, grid_20x = lay_grid(at_40x, Tiling()), lay_grid(at_20x, Tiling())
    assert np.array_equal(grid_40x.coords, 2 * grid_20x.coords)
    assert difference(all_tiles(at_40x, grid_40x), all_tiles(at_20x, grid_20x)) < 2


def test_regions_and_thumbnails_match_the_image(tmp_path):
    pixels = tissue(2500, 2300, grain=60)
    with open_slide(write_svs(tmp_path / "a.svs", pixels, block=64, downsamples=[4])) as slide:
        expected = Image.fromarray(pixels).resize((301, 277), box=(101, 53, 2101, 2253))
        assert difference(slide.read_region(101, 53, 2000, 2200, size=(301, 277)), expected) < 1.5
        thumbnail = slide.thumbnail(mpp=5)
        assert (thumbnail.downsample, thumbnail.mpp, thumbnail.origin) == (10, 5, (0, 0))
        assert difference(thumbnail.pixels, Image.fromarray(pixels).resize((230, 250))) < 1.5
        assert slide.thumbnail(max_px=100).pixels.shape == (100, 92, 3)
        corner = slide.read_region(2290, -10, 20, 20)
    assert (corner[:10] == 255).all() and (corner[:, 10:] == 255).all() and corner[10:, :10].max() < 255


def test_a_scan_on_a_large_canvas_is_tiled_within_its_bounds(tmp_path):
    pixels = tissue(600, 800)
    with open_slide(write_scn(tmp_path / "a.scn", pixels, offset=(30_001, 9_000), canvas=100_000)) as slide:
        assert (slide.dimensions, slide.bounds) == ((100_000, 100_000), (30_001, 9_000, 800, 600))
        assert np.array_equal(slide.thumbnail().pixels, pixels)
        assert (slide.read_region(29_900, 9_000, 100, 100) == 255).all()
        grid = lay_grid(slide, Tiling())
        write_tile_geojson(tmp_path / "a.geojson", slide, grid, {})
        squares = json.loads((tmp_path / "a.geojson").read_text())["features"]
        assert len(squares) == 6
        for square, tile in zip(squares, all_tiles(slide, grid), strict=True):
            (left, top), _, (right, bottom), *_ = square["geometry"]["coordinates"][0]
            assert np.array_equal(pixels[top:bottom, left:right], tile)  # QuPath shows `pixels` alone


def test_a_tile_that_the_scanner_left_out_is_white(tmp_path):
    stored = iter([tissue(256, 256), None])
    tifffile.imwrite(tmp_path / "a.tif", stored, shape=(256, 512, 3), dtype="u1", tile=(256, 256), compression="jpeg")
    present, absent = all_tiles(open_slide(tmp_path / "a.tif", 0.5), grid_at([(0, 0), (256, 0)]))
    assert present.max() < 255 and absent.min() == 255


@pytest.mark.parametrize("codec", ["jpeg", "jpeg2000", "deflate"])
def test_one_corrupt_tile_is_skipped_and_many_fail_the_slide(tmp_path, codec):
    path = write_svs(tmp_path / "a.svs", tissue(1024, 1024), codec=codec, block=256)
    damage(path, [5])
    with open_slide(path) as slide:
        grid = lay_grid(slide, Tiling())
        arrived = [index for batch in read_tiles(slide, grid, 4) for index in batch.indices]
        assert (len(grid), arrived) == (16, [index for index in range(16) if index != 5])
        with pytest.raises(SlideError, match="damaged"):
            slide.read_region(256, 256, 10, 10)
        assert slide.read_region(0, 0, 10, 10).max() < 255
    damage(path, range(12))
    with open_slide(path) as slide, pytest.raises(SlideError, match="of 16 tiles cannot be decoded"):
        all_tiles(slide, lay_grid(slide, Tiling()))


def test_a_corrupt_coarse_level_loses_no_tissue(tmp_path):
    path = write_svs(tmp_path / "a.svs", tissue(1024, 1024), downsamples=[4])
    damage(path, [0], page=1)
    thumbnail = open_slide(path).thumbnail(128)
    assert not thumbnail.damaged and thumbnail.pixels.max() < 255


def test_memory_is_far_below_the_size_of_a_slide_with_no_pyramid(tmp_path, monkeypatch):
    monkeypatch.setattr(tiles, "get_thread_count", lambda: 2)
    block, count = imagecodecs.jpeg8_encode(tissue(240, 240, grain=40), 50), 60
    shape = (240 * count, 240 * count, 3)  # 620 MB of pixels
    tifffile.imwrite(
        tmp_path / "a.tif",
        iter([block] * count**2),
        shape=shape,
        dtype="u1",
        tile=(240, 240),
        compression="jpeg",
    )
    tracemalloc.start()
    with open_slide(tmp_path / "a.tif", 0.5) as slide:
        read = sum(len(batch.indices) for batch in read_tiles(slide, lay_grid(slide, Tiling()), 16))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert read == 56**2
    assert peak < 80e6


@pytest.mark.slow
@pytest.mark.parametrize("mpp", [0.25, 0.23, 0.2527, 0.35])
@pytest.mark.parametrize("name", REAL)
def test_features_of_resampled_tiles_match_an_antialiased_resize(real_data, name, mpp):
    import timm
    import torch

    model = timm.create_model("hf-hub:timm/resnet34.tv_in1k", pretrained=True, num_classes=0).eval()
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    with open_slide(real_data / "slides" / name, mpp) as slide, torch.inference_mode():
        grid = lay_grid(slide, Tiling())
        grid = grid.subset(np.arange(0, len(grid), max(1, len(grid) // 6)))
        ours, reference = (
            model(((torch.from_numpy(pixels) / 255 - mean) / deviation).permute(0, 3, 1, 2))
            for pixels in (all_tiles(slide, grid), reference_tiles(slide.path, grid))
        )
    assert torch.cosine_similarity(ours, reference).mean() >= 0.99
