import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, stats

from pdl1lib.errors import SlideError
from pdl1lib.ihc import Correlation, average_correlations, compute_regression_band, correlate, match_areas
from pdl1lib.ihc.correlation import divide_evenly
from pdl1lib.stats import Estimate

Y, X = np.indices((30, 30))
TISSUE = ((X - 15) ** 2 / 225 + (Y - 15) ** 2 / 120 < 1) & (np.hypot(X - 18, Y - 12) > 3.5)
PLACES = pd.DataFrame({"x": X[TISSUE], "y": Y[TISSUE]})


def smooth_field(rng, sigma):
    return ndimage.gaussian_filter(rng.normal(size=(64, 64)), sigma, mode="wrap")[:30, :30][TISSUE]


def trials(count, sigma, rho):
    """Correlations of `count` pairs of smooth maps whose true correlation is `rho`, and the naive p-values."""
    rng = np.random.default_rng(0)
    fields = {f"{name}{i}": smooth_field(rng, sigma) for i in range(count) for name in "ab"}
    areas = match_areas(pd.DataFrame(fields | dict(PLACES)))
    for i in range(count):
        a = areas[f"a{i}"]
        pair = areas[["x", "y"]].assign(a=a, b=rho * a + np.sqrt(1 - rho**2) * areas[f"b{i}"])
        yield correlate(pair, "a", "b", seed=i), stats.pearsonr(pair["a"], pair["b"]).pvalue


@given(st.integers(1, len(PLACES)), st.integers(1, 100))
def test_groups_are_of_equal_size(count, parts):
    sizes = np.bincount(divide_evenly(PLACES.to_numpy()[:count], parts))
    assert len(sizes) == min(count, parts)
    assert sizes.min() >= 1 and np.ptp(sizes) <= 1


def test_areas_are_compact_and_hold_one_per_cent_each():
    patches = pd.DataFrame({"x": X.ravel(), "y": Y.ravel(), "square": (X**2 + Y**2).ravel()})
    areas = match_areas(pd.concat([patches, patches.assign(square=np.nan)]))
    assert areas["n_patches"].tolist() == [9] * 100
    assert (areas["square"] - areas["x"] ** 2 - areas["y"] ** 2).max() < 3


@pytest.mark.parametrize("sigma", [pytest.param(1, marks=pytest.mark.slow), 3, pytest.param(8, marks=pytest.mark.slow)])
def test_null_holds_its_level_where_the_usual_test_does_not(sigma):
    results, naive = zip(*trials(300, sigma, rho=0), strict=True)
    spatial, usual = np.mean([result.p <= 0.05 for result in results]), np.mean(np.array(naive) <= 0.05)
    covered = np.mean([result.r.low <= 0 <= result.r.high for result in results])
    print(f"sigma {sigma}: false positives {spatial:.3f}, usual test {usual:.3f}, coverage {covered:.3f}")
    assert 0.02 <= spatial <= 0.09 < usual
    assert covered >= 0.92


def test_true_correlation_is_found_and_covered():
    results = [result for result, _ in trials(60, sigma=1.5, rho=0.7)]
    assert np.mean([result.p <= 0.05 for result in results]) > 0.9
    assert np.mean([result.r.low <= 0.7 <= result.r.high for result in results]) >= 0.92
    assert np.median([result.r.low for result in results]) > 0.2
    assert average_correlations(results).r.estimate == pytest.approx(0.7, abs=0.03)


def test_mean_has_students_interval():
    slides = [Correlation(Estimate(r, -1, 1), np.zeros(9)) for r in (0.5, 0.6, 0.7)]
    mean = average_correlations(slides).r
    assert (mean.estimate, mean.low, mean.high) == pytest.approx((0.6, 0.3516, 0.8484), abs=1e-4)
    assert np.isnan(average_correlations(slides[:1]).r.low)


def test_band_surrounds_the_least_squares_line():
    rng = np.random.default_rng(0)
    a = smooth_field(rng, 1)
    areas = match_areas(PLACES.assign(a=a, b=2 * a + smooth_field(rng, 1)))
    band = compute_regression_band(areas, "a", "b")
    assert band["estimate"].to_numpy() == pytest.approx(np.polyval(np.polyfit(areas["a"], areas["b"], 1), band["at"]))
    assert (band["low"] < band["estimate"]).all() and (band["estimate"] < band["high"]).all()


def test_no_correlation_is_given_for_few_patches_or_a_constant_map():
    with pytest.raises(SlideError, match="Only 29 patches"):
        match_areas(PLACES[:29])
    with pytest.raises(SlideError, match="`dab` is the same all over"):
        correlate(match_areas(PLACES.assign(dab=0.1)), "x", "dab")
