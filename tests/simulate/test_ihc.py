import numpy as np
import pytest
import shapely
from skimage.color import rgb2hed

from pdl1lib.ihc.annotations import read_annotations
from pdl1lib.ihc.tps.score import POSITIVE_FRACTION
from pdl1lib.params.tiling import Tiling
from pdl1lib.simulate import planted_share, simulate_pair
from pdl1lib.simulate.tps import simulate_tps_slide
from pdl1lib.slides import lay_grid, open_slide


def measure_dab(path, points, size_px):
    with open_slide(path) as slide:
        regions = [slide.read_region(x - size_px / 2, y - size_px / 2, size_px, size_px, (32, 32)) for x, y in points]
    return rgb2hed(np.array(regions))[..., 2].mean(axis=(1, 2))


def compute_dab_correlation(pair):
    with open_slide(pair.he) as slide:
        grid = lay_grid(slide, Tiling(min_tissue=0.9))
    dab = measure_dab(pair.ihc, pair.map_points(grid.coords + 128), 256)
    return np.corrcoef(planted_share(pair.he, grid.coords, 256), dab)[0, 1]


@pytest.mark.parametrize("seed", range(3))
def test_dab_follows_the_planted_regions_under_the_true_map(tmp_path, seed):
    pair = simulate_pair(tmp_path, seed, tiles=60)
    assert compute_dab_correlation(pair) > 0.9
    points = np.random.default_rng(0).uniform(0, 1500, (50, 2))
    assert pair.warp.to_he(*pair.warp.to_ihc(points).T) == pytest.approx(points, abs=1e-3)
    design = np.column_stack([points, np.ones(50)])
    affine = design @ np.linalg.lstsq(design, pair.warp.to_ihc(points))[0]
    assert np.abs(affine - pair.warp.to_ihc(points)).mean() > 3, "the warp should not be affine"


def test_independent_ihc_is_uncorrelated_with_the_planted_regions(tmp_path):
    pairs = [simulate_pair(tmp_path, seed, independent=True, tiles=60, name=str(seed)) for seed in range(8)]
    assert abs(np.mean([compute_dab_correlation(pair) for pair in pairs])) < 0.3


@pytest.mark.parametrize("intended", [0, 20, 80])
def test_annotations_and_pixels_agree_with_the_counted_cells(tmp_path, intended):
    counted = simulate_tps_slide(tmp_path / "a.svs", 1, intended, patches=200, annotated=True)
    assert counted == pytest.approx(intended, rel=0.3)
    regions = read_annotations(tmp_path / "a.geojson")
    areas = {name: regions[name].area for name in POSITIVE_FRACTION if name in regions}
    by_area = 100 * np.average([POSITIVE_FRACTION[name] for name in areas], weights=list(areas.values()))
    assert by_area == pytest.approx(counted, abs=6)

    points = np.random.default_rng(0).uniform(0, 2200, (1500, 2))
    dab = {
        name: measure_dab(tmp_path / "a.svs", points[shapely.contains_xy(region, *points.T)][:25], 128).mean()
        for name, region in regions.items()
        if region.area > 8 * 128**2
    }
    assert dab["IP"] > dab["OT"], "immune cells are stained, even where no tumour cell is"
    if intended == 80:
        assert dab["TP1"] > dab["TP2"] > dab["OT"]
