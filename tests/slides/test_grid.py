from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from slides.made_slides import all_tiles, glass, grid_at, tissue, write_png

from pdl1lib.errors import InputError, SlideError
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import Slide, Thumbnail, TileGrid, Tissue, lay_grid, open_slide, rasterize_values
from pdl1lib.slides.source import Level, Pyramid

origins = st.tuples(st.integers(0, 50_000), st.integers(0, 50_000))


def masked_slide(mask, downsample, mpp, origin=(0, 0)):
    """A slide that has a tissue mask and no pixels."""
    height, width = np.array(mask.shape) * downsample
    level = Level((origin[0] + width, origin[1] + height), 1, (256, 256), decode=None)
    slide = Slide(Path("a.svs"), Pyramid([level], bounds=(*origin, width, height)), mpp)
    thumbnail = Thumbnail(glass(*mask.shape), origin, downsample, downsample * mpp)
    return slide, Tissue(thumbnail, mask, mask.sum() * (thumbnail.mpp / 1000) ** 2)


@given(st.floats(0.1, 2), st.floats(0, 0.9), st.sampled_from([224, 256, 512]), origins)
def test_tiles_have_their_physical_size_and_fill_the_bounds(mpp, overlap, tile_px, origin):
    slide, found = masked_slide(np.ones((90, 110), bool), 32, mpp, origin)
    grid = lay_grid(slide, Tiling(tile_px=tile_px, overlap=overlap), found)
    assert grid.size_level0 * mpp == pytest.approx(128, rel=0.008)
    assert grid.step_level0 * mpp == pytest.approx(128 * (1 - overlap), abs=2)
    before = grid.coords.min(axis=0) - origin
    after = np.add(origin, slide.bounds[2:]) - grid.coords.max(axis=0) - grid.size_level0
    assert before.min() >= 0 and before.max() * mpp < 1
    assert after.min() >= 0 and after.max() < grid.step_level0
    assert not ((grid.coords - grid.coords[0]) % grid.step_level0).any()
    assert grid.coords[:, ::-1].tolist() == np.unique(grid.coords[:, ::-1], axis=0).tolist()


@given(st.integers(0, 999), st.integers(1, 9), st.integers(33, 60), st.floats(0.05, 0.5), origins)
def test_a_tile_is_kept_exactly_when_enough_of_it_is_tissue(seed, downsample, side, least, origin):
    mask = np.random.default_rng(seed).random((70, 80)) < np.linspace(0, 1, 80)
    mask[:, 20:] |= np.arange(70)[:, None] < 30
    slide, found = masked_slide(mask, downsample, 1, origin)
    grid = lay_grid(slide, Tiling(tile_um=side, min_tissue=least, overlap=0.8), found)
    full, step = mask.repeat(downsample, 0).repeat(downsample, 1), grid.step_level0
    expected = [
        [x + origin[0], y + origin[1]]
        for y in range(0, full.shape[0] - side + 1, step)
        for x in range(0, full.shape[1] - side + 1, step)
        if full[y : y + side, x : x + side].mean() >= least - 1e-9
    ]
    assert grid.coords.tolist() == expected


@given(st.lists(st.tuples(st.integers(-300, 900), st.integers(-300, 900)), max_size=8), st.floats(7, 90), origins)
def test_a_raster_pixel_is_the_mean_of_the_tiles_over_its_centre(corners, downsample, origin):
    grid = grid_at(np.reshape(corners, (-1, 2)) + origin)
    values = np.arange(len(grid), dtype=float)
    raster = rasterize_values(grid, values, Thumbnail(glass(12, 15), origin, downsample, 1))
    for row, column in np.ndindex(12, 15):
        offsets = (np.array([column, row]) + 0.5) * downsample - (grid.coords - origin)
        over = values[((offsets >= 0) & (offsets < 256)).all(axis=1)]
        assert raster[row, column] == pytest.approx(over.mean() if len(over) else np.nan, nan_ok=True)


@pytest.mark.parametrize(("mpp", "side"), [(0.499, 256), (0.2495, 512), (0.2527, 506), (0.46, 278), (0.23, 556)])
def test_a_scale_within_half_a_percent_needs_no_resampling(mpp, side):
    slide, found = masked_slide(np.ones((40, 40), bool), 32, mpp)
    assert lay_grid(slide, Tiling(), found).size_level0 == side


def test_a_biopsy_is_tiled_and_gets_its_own_overlap(tmp_path):
    pixels = glass(600, 600)
    pixels[200:300, 150:450] = tissue(100, 300)
    slide = open_slide(write_png(tmp_path / "a.png", pixels), 2)  # 0.12 mm²
    plain, overlapping = lay_grid(slide, Tiling(biopsy_mm2=0.05)), lay_grid(slide, Tiling(biopsy_mm2=1))
    assert (plain.step_level0, overlapping.step_level0) == (64, 32)
    assert len(overlapping) > 3 * len(plain) >= 24


def test_an_image_smaller_than_a_tile_is_one_tile_padded_with_white(tmp_path):
    pixels = tissue(224, 224)
    slide = open_slide(write_png(tmp_path / "a.png", pixels), 0.5)
    (tile,) = all_tiles(slide, lay_grid(slide, Tiling()))
    assert np.array_equal(tile[:224, :224], pixels) and tile[224:].min() == 255


def test_too_many_positions_are_refused():
    slide, found = masked_slide(np.ones((100, 100), bool), 2000, 0.5)
    with pytest.raises(SlideError, match="the limit is 20,000,000"):
        lay_grid(slide, Tiling(tile_um=8), found)


def test_a_grid_survives_saving_and_damage_is_noticed(tmp_path):
    grid, path = (
        TileGrid(np.array([[1, 2], [3, 4]]), 556, 278, 224, 0.23, has_coords=False),
        tmp_path / "grid",
    )
    grid.subset(np.array([False, True])).save(path)
    loaded = TileGrid.load(path)
    assert loaded.coords.tolist() == [[3, 4]]
    assert vars(loaded) | {"coords": None} == vars(grid) | {"coords": None}
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="not a whole tile grid"):
        TileGrid.load(path)
