import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from scipy import ndimage
from skimage.transform import AffineTransform, warp

from pdl1lib.errors import InputError
from pdl1lib.ihc import RegistrationError, register
from pdl1lib.slides import open_slide

HE, IHC, GLASS = np.array([0.5, 0.9, 0.4]), np.array([0.33, 0.35, 0.14]), 243
POINTS = np.stack(np.meshgrid(np.linspace(90, 210, 5), np.linspace(90, 170, 4)), axis=-1).reshape(-1, 2)
VARIANTS = {"as given": {}, "90": {"degrees": 90}, "137": {"degrees": 137}, "mirrored": {"mirror": True}}
SLOW = pytest.mark.slow


def section(stain, layout=0, cells=0):
    """A lobed fragment. Its outline is always the same; `layout` seeds its structure and `cells` its grain."""

    def noise(seed, sigma):
        values = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(260, 300)), sigma)
        return values / values.std()

    y, x = np.indices((260, 300)) - np.array([130, 150])[:, None, None]
    inside = np.hypot(x / 1.2, y) < 90 + 12 * np.sin(3 * np.arctan2(y, x)) + 8 * np.cos(2 * np.arctan2(y, x) + 1)
    amount = inside * 0.6 * np.exp(0.35 * noise(layout, 2.5) + 0.2 * noise(100 + cells, 0.8))
    return (GLASS * 10 ** -(amount[..., None] * stain)).astype(np.uint8)


def posed(pixels, degrees=0, mirror=False, scale=1, margin=0, fill=255):
    """The image in another pose, and the map of positions onto it."""
    turn = AffineTransform(scale=(-scale if mirror else scale, scale), rotation=np.radians(degrees))
    corners = turn(np.array([[0, 0], [1, 0], [0, 1], [1, 1]]) * pixels.shape[1::-1])
    turn += AffineTransform(translation=margin - corners.min(axis=0))
    shape = np.round(np.ptp(corners, axis=0)[::-1] + margin).astype(int)
    centred = AffineTransform(translation=(0.5, 0.5)) + turn + AffineTransform(translation=(-0.5, -0.5))
    moved = warp(pixels, centred.inverse, output_shape=shape, cval=fill, preserve_range=True)
    return moved.astype(np.uint8), turn


@pytest.fixture
def files(tmp_path):
    def save(he, ihc):
        paths = tmp_path / "he.png", tmp_path / "ihc.png"
        for pixels, path in zip((he, ihc), paths, strict=True):
            Image.fromarray(pixels).save(path)
        return paths

    return save


def median_error(registration, points, truth):
    return np.median(np.linalg.norm(registration.map_points(points) - truth, axis=1))


def test_turned_mirrored_and_rescaled_images_without_a_scale(files):
    ihc, truth = posed(section(IHC), degrees=211, mirror=True, scale=1.6, margin=90, fill=0)
    result = register(*files(section(HE), ihc))
    assert median_error(result, POINTS, truth(POINTS)) < 0.5
    assert (result.map_points(POINTS) - truth(POINTS)).mean(axis=0) == pytest.approx([0, 0], abs=0.15)
    assert result.quality.mirrored
    assert result.quality.rotation_degrees == pytest.approx(211, abs=1)
    assert result.quality.scale == pytest.approx(1.6, abs=0.02)
    assert result.map_points(POINTS[0]).shape == (2,)


def test_bending_is_followed_and_the_result_repeats(files):
    def bent(xy):
        return xy + 5 * np.sin(xy[:, ::-1] / 28)

    ihc = warp(section(IHC, cells=1), bent, cval=GLASS, preserve_range=True).astype(np.uint8)
    paths = files(section(HE), ihc)
    result = register(*paths)
    assert median_error(result, bent(POINTS), POINTS) < 1
    with open_slide(paths[0], 0.5) as he_slide, open_slide(paths[1], 0.5) as ihc_slide:
        assert np.array_equal(register(he_slide, ihc_slide).map_points(POINTS), result.map_points(POINTS))


def test_the_same_outline_around_other_tissue_is_a_failure(files):
    with pytest.raises(RegistrationError, match="do not match") as failure:
        register(*files(section(HE), section(IHC, layout=1, cells=1)))
    assert failure.value.attempt.quality.overlap > 0.5


def test_a_fragment_that_does_not_match_is_marked(files):
    he = np.hstack([section(HE), section(HE, layout=2)])
    result = register(*files(he, np.hstack([section(IHC, cells=1), section(IHC, layout=3, cells=1)])))
    left, right = np.array_split(result.stray, 2, axis=1)
    assert left.mean() < 0.1 and right.mean() > 0.9
    assert result.quality.overlap == pytest.approx(0.5, abs=0.05)


def test_a_blank_slide_is_a_failure(files):
    with pytest.raises(RegistrationError, match=r"No tissue found on ihc\.png"):
        register(*files(section(HE), np.full((200, 200, 3), GLASS, np.uint8)))


def test_landmarks_register_what_the_patterns_cannot(files):
    ihc, truth = posed(section(IHC, layout=1), degrees=40, mirror=True, scale=2)
    paths, landmarks = files(section(HE), ihc), np.c_[POINTS, truth(POINTS)]
    result = register(*paths, landmarks)
    assert median_error(result, POINTS + 9, truth(POINTS + 9)) < 0.01
    assert not result.stray.any()
    landmarks[6, 2] += 150
    with pytest.raises(RegistrationError, match="number 7 is 150 px"):
        register(*paths, landmarks)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (POINTS[:4], "5 to 1000 rows"),
        (POINTS[:6], "one line"),
        (POINTS * 2, "Landmark 4 is incomplete or lies outside"),
        (np.r_[POINTS, [[np.nan, 1]]], "Landmark 21 is incomplete"),
    ],
)
def test_unusable_landmarks_are_refused(files, points, message):
    with pytest.raises(InputError, match=message):
        register(*files(section(HE), section(IHC)), np.c_[points, points])


@pytest.mark.parametrize(
    ("stain", "variant"),
    [
        pytest.param(stain, variant, marks=[] if (stain, variant) == ("proSPC-4", "137") else SLOW)
        for stain in ("CD31-3", "Cc10-5", "Ki67-7", "proSPC-4")
        for variant in VARIANTS
    ],
)
def test_real_pairs_land_within_ten_pixels(real_data, files, stain, variant):
    def load(name):
        path = real_data / "registration" / f"29-041-Izd2-w35-{name}-les3.jpg"
        return np.asarray(Image.open(path)), pd.read_csv(path.with_suffix(".csv"))[["X", "Y"]].to_numpy()

    (he, he_points), (ihc, ihc_points) = load("He"), load(stain)
    ihc, pose = posed(ihc, **VARIANTS[variant])
    error = median_error(register(*files(he, ihc)), he_points, pose(ihc_points))
    print(f"{stain}, {variant}: {error:.1f} px")
    assert error <= 10


@SLOW
@pytest.mark.parametrize(
    "other",
    ["slides/CMU-1-Small-Region.svs", "slides/tcga-cr-7395-01a-01-ts1.svs", "slides/luna-1065626-ihc.svs"],
)
def test_unrelated_real_slides_are_a_failure(real_data, other):
    with pytest.raises(RegistrationError, match="do not match"):
        register(real_data / other, real_data / "registration" / "29-041-Izd2-w35-Ki67-7-les3.jpg")


def test_importing_the_package_leaves_torch_alone():
    subprocess.run([sys.executable, "-c", "import sys, pdl1lib.ihc; assert 'torch' not in sys.modules"], check=True)
