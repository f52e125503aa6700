import cv2
import numpy as np
import pytest
from PIL import Image
from slides.made_slides import glass, tissue, write_png

from pdl1lib.errors import SlideError
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import find_tissue, lay_grid, open_slide

STAINS = {
    "lymphoid": (70, 45, 135),
    "blue lymphoid": (75, 75, 160),
    "blood": (195, 45, 65),
    "eosinophilic": (235, 70, 130),
    "pale": (226, 212, 230),
    "DAB": (125, 80, 45),
    "dark DAB": (70, 42, 26),
    "counterstain": (150, 170, 210),
    "dense counterstain": (70, 90, 160),
}
INKS = {"black": (25, 25, 30), "green": (30, 130, 100), "blue": (40, 100, 200), "red": (205, 15, 25)}


def mask_of(folder, pixels, detector="hysteresis", mpp=16):
    return find_tissue(open_slide(write_png(folder / "a.png", pixels), mpp), Tiling(tissue=detector)).mask


@pytest.mark.parametrize("detector", ["hysteresis", "ihc"])
@pytest.mark.parametrize("stain", STAINS)
def test_every_stain_is_kept_as_a_needle_core_and_from_edge_to_edge(tmp_path, stain, detector):
    full = tissue(200, 700, STAINS[stain], grain=2)
    assert mask_of(tmp_path, full, detector).mean() > 0.99
    core = glass(200, 700)
    core[80:130, 30:670] = full[80:130, 30:670]
    mask = mask_of(tmp_path, core, detector)
    assert mask[80:130, 30:670].mean() > 0.99
    assert not mask[:75].any()


@pytest.mark.parametrize("colour", [(150, 142, 140), (125, 110, 108), (72, 62, 64)])
def test_ihc_keeps_positive_tissue_where_brown_and_blue_mix_to_grey(tmp_path, colour):
    pixels = glass(300, 300)
    pixels[50:250, 50:250] = tissue(200, 200, colour, grain=2)
    assert mask_of(tmp_path, pixels, "ihc", mpp=8)[50:250, 50:250].mean() > 0.99


@pytest.mark.parametrize("detector", ["hysteresis", "rgb_canny", "ihc"])
@pytest.mark.parametrize("ink", INKS)
def test_pen_and_a_coverslip_edge_are_left_out(tmp_path, ink, detector):
    pixels = glass(300, 400)
    pixels[50:250, 100:300] = tissue(200, 200, grain=2)
    pixels[130:170, 40:380] = INKS[ink]
    pixels[:, 10:16] = 120
    mask = mask_of(tmp_path, pixels, detector)
    assert not mask[130:170].any() and not mask[:, :90].any()
    assert mask[50:120, 100:300].mean() > 0.99


@pytest.mark.parametrize("detector", ["hysteresis", "rgb_canny", "ihc"])
@pytest.mark.parametrize("background", [(255, 255, 255), (215, 215, 215), (236, 228, 234), (235, 232, 218), (0, 0, 0)])
def test_a_blank_slide_has_no_tissue(tmp_path, background, detector):
    noise = np.random.default_rng(0).integers(-1, 2, (200, 200, 3))
    slide = open_slide(write_png(tmp_path / "a.png", (noise + background).clip(0, 255).astype(np.uint8)), 8)
    with pytest.raises(SlideError, match="No tissue"):
        lay_grid(slide, Tiling(tissue=detector))


@pytest.mark.parametrize("mpp", [1, 3, 16])
def test_area_is_in_square_millimetres(tmp_path, mpp):
    side = round(500 / mpp)
    pixels = glass(3 * side, 3 * side)
    pixels[side:-side, side:-side] = tissue(side, side)
    found = find_tissue(open_slide(write_png(tmp_path / "a.png", pixels), mpp), Tiling())
    assert found.area_mm2 == pytest.approx(0.25, rel=0.12)


def test_rgb_canny_drops_what_is_out_of_focus(real_data, tmp_path):
    sharp = open_slide(real_data / "slides/CMU-1-Small-Region.svs").read_region(900, 1900, 512, 1024)
    pixels = np.hstack([sharp, cv2.GaussianBlur(np.hstack([glass(1024, 256), sharp]), None, 6)])
    slide = open_slide(write_png(tmp_path / "a.png", pixels), 0.5)
    assert set(lay_grid(slide, Tiling()).coords[:, 0]) == {0, 256, 768, 1024}
    assert lay_grid(slide, Tiling(tissue="rgb_canny")).coords[:, 0].tolist() == [0, 256] * 4


@pytest.mark.parametrize("mpp", [8, 20, 40])
@pytest.mark.parametrize("name", ["pen_red", "coverslip_edge_he"])
def test_few_kept_tiles_lie_on_a_marked_artefact(real_data, name, mpp):
    folder = real_data / "thumbnails/histoqc"
    marked = np.asarray(Image.open(folder / f"{name}_mask.png").convert("L")) > 127
    grid = lay_grid(open_slide(folder / f"{name}.png", mpp), Tiling())
    side = grid.size_level0
    assert len(grid) * side**2 > 0.4 * marked.size
    assert np.mean([marked[y : y + side, x : x + side].mean() > 0.5 for x, y in grid.coords]) < 0.02


@pytest.mark.parametrize("detector", ["hysteresis", "rgb_canny", "ihc"])
@pytest.mark.parametrize("mpp", [4, 8, 16])  # a stroke 0.5 to 2 mm wide
def test_a_slide_with_only_pen_has_no_tissue(real_data, mpp, detector):
    with pytest.raises(SlideError, match="No tissue"):
        lay_grid(open_slide(real_data / "thumbnails/histoqc/pen_black.png", mpp), Tiling(tissue=detector))


@pytest.mark.parametrize(
    ("name", "box"),
    [
        ("deep_histopath/21-rgb", np.s_[260:370, 130:460]),
        ("deep_histopath/slide-scan", np.s_[70:150, 330:470]),
    ],
)
def test_real_pale_tissue_and_fat_are_kept(real_data, name, box):
    found = find_tissue(open_slide(real_data / f"thumbnails/{name}.png", 32), Tiling())
    assert found.mask[box].mean() > 0.85


def test_every_class_of_colorectal_tissue_is_kept(real_data, tmp_path):
    for folder in (real_data / "tissue_classes").iterdir():
        strip = np.hstack([Image.open(file).convert("RGB").resize((56, 56)) for file in sorted(folder.iterdir())])
        pixels = np.vstack([strip, strip, glass(*strip.shape[:2])])
        assert mask_of(tmp_path, pixels, mpp=2)[:14].mean() > 0.9, folder.name


def test_ihc_finds_each_tiny_fragment(real_data):
    grid = lay_grid(open_slide(real_data / "slides/luna-1065626-ihc.svs"), Tiling(tissue="ihc"))
    fragments = np.array([(2800, 1900), (4380, 6900), (5000, 6400), (8050, 7300)])
    distances = np.linalg.norm(grid.coords[:, None] + 128 - fragments, axis=2)
    assert (distances.min(axis=0) < 300).all()
    assert (distances.min(axis=1) < 1200).all()
