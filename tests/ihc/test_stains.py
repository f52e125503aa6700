import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from pdl1lib.ihc import compute_eosin_fraction, estimate_background_color, render_stain_image, separate_stains

# Ruifrok and Johnston's optical-density vectors.
HAEMATOXYLIN, EOSIN, DAB = np.array([[0.650, 0.704, 0.286], [0.07, 0.99, 0.11], [0.268, 0.570, 0.776]])


def stained(density, glass=255):
    return np.round(glass * 10.0 ** -np.asarray(density)).astype(np.uint8)


@given(st.floats(0, 0.7), st.floats(0, 0.7), st.integers(220, 255))
def test_known_amounts_are_recovered_whatever_the_glass(haematoxylin, dab, glass):
    pixel = stained(haematoxylin * HAEMATOXYLIN + dab * DAB, glass)
    assert separate_stains(pixel, glass) == pytest.approx((haematoxylin, dab), abs=0.02)


def test_stain_image_draws_dab_green_and_haematoxylin_blue():
    brown, blue = render_stain_image(stained([0.6 * DAB, 0.6 * HAEMATOXYLIN]))
    assert brown[1] > 150 and brown[[0, 2]].max() < 5
    assert blue[2] > 150 and blue[:2].max() < 5


def test_shares_count_stained_pixels_only():
    pixels = stained([0.5 * DAB, 0.5 * EOSIN, 0.5 * EOSIN, 0.5 * HAEMATOXYLIN, [0, 0, 0], [0.4, 0.4, 0.4]])
    assert compute_eosin_fraction(pixels) == 0.5
    assert compute_eosin_fraction(np.full((4, 4, 3), 250, np.uint8)) == 0


def test_glass_is_not_the_white_that_fills_unscanned_areas():
    pixels = np.repeat(np.uint8([[255, 255, 255], [240, 236, 238], [120, 90, 160]]), [600, 200, 200], axis=0)
    assert estimate_background_color(pixels).tolist() == [240, 236, 238]
    assert estimate_background_color(pixels[800:]).tolist() == [255, 255, 255]


def test_real_he_is_pink(real_data):
    folders = sorted(path for path in (real_data / "tissue_classes").iterdir() if path.is_dir())
    assert len(folders) == 8
    for folder in folders:
        tiles = np.stack([Image.open(path).convert("RGB").resize((64, 64)) for path in folder.iterdir()])
        assert compute_eosin_fraction(tiles) > 0.8


def test_real_ihc_is_not_pink_and_its_dab_lies_on_the_brown_pixels(real_data):
    with openslide.OpenSlide(real_data / "slides" / "luna-1065626-ihc.svs") as slide:
        pixels = np.asarray(slide.read_region((4600, 6100), 0, (1000, 700)).convert("RGB"))
    assert compute_eosin_fraction(pixels) < 0.01
    _, dab = separate_stains(pixels, estimate_background_color(pixels))
    warmth = pixels[..., 0].astype(int) - pixels[..., 2]
    assert np.quantile(dab[warmth > 40], 0.05) > np.quantile(dab[warmth < -40], 0.95)
