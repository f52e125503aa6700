import struct
import sys
import zlib

import numpy as np
import pytest
import tifffile
from PIL import Image
from slides.made_slides import all_tiles, difference, tissue, write_png, write_svs

from pdl1lib.errors import InputError, SlideError
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import (
    derive_slide_id,
    derive_slide_ids,
    find_tissue,
    is_feature_file,
    lay_grid,
    open_slide,
    read_tiles,
)

FIX = "`mpp` column, or with `--mpp`"


@pytest.mark.parametrize(
    ("header", "given", "expected"),
    [
        ("AppMag = 20|MPP = 0.207", None, 0.207),
        ("MPP = 0.2527", None, 0.2527),
        ("AppMag = 40", None, 0.25),
        ("AppMag = 2.5|MPP = 4", None, 4),
        ("AppMag = 20|MPP = 0.5", 0.25, 0.25),
        ("MPP = 50", 0.5, 0.5),
    ],
)
def test_scale_comes_from_the_user_then_the_file_then_the_objective(tmp_path, header, given, expected):
    assert open_slide(write_svs(tmp_path / "a.svs", tissue(64, 64), header), given).mpp == pytest.approx(expected)


@pytest.mark.parametrize(
    "header",
    ["Date = 1", "MPP = 0", "MPP = 2.5", "MPP = 0.05", "AppMag = 40|MPP = 25", "AppMag = 20|MPP = 0.05"],
)
def test_a_missing_or_absurd_scale_is_refused_with_the_fix(tmp_path, header):
    with pytest.raises(SlideError, match=FIX):
        open_slide(write_svs(tmp_path / "a.svs", tissue(64, 64), header))


@pytest.mark.parametrize("mpp", [None, 0, -1, float("nan"), float("inf"), 900])
def test_a_plain_image_needs_a_possible_scale(tmp_path, mpp):
    with pytest.raises(SlideError, match=FIX):
        open_slide(write_png(tmp_path / "a.png", tissue(8, 400)), mpp)


def test_pixels_that_are_not_square_are_refused(tmp_path):
    scale = {"resolution": (20_000, 40_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(tmp_path / "a.tif", tissue(64, 64), tile=(32, 32), **scale)
    with pytest.raises(SlideError, match="not square"):
        open_slide(tmp_path / "a.tif")


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (np.full((9, 9, 4), (0, 0, 0, 0), np.uint8), (255, 255, 255)),
        (np.full((9, 9, 4), (0, 100, 255, 51), np.uint8), (204, 224, 255)),
        (np.full((9, 9, 4), (1, 2, 3, 255), np.uint8), (1, 2, 3)),
        (np.full((9, 9), 90, np.uint8), (90, 90, 90)),
        (np.full((9, 9), 90 * 257, np.uint16), (90, 90, 90)),
        (np.full((9, 9, 3), (257, 90 * 257, 65535), np.uint16), (1, 90, 255)),
    ],
)
def test_alpha_grey_and_16_bit_images_look_as_in_a_viewer(tmp_path, pixels, expected):
    tifffile.imwrite(tmp_path / "a.tif", pixels)
    assert (open_slide(tmp_path / "a.tif", 0.5).read_region(0, 0, 9, 9) == expected).all()


def test_exif_orientation_is_applied(tmp_path):
    pixels, exif = tissue(20, 30), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "a.png", exif=exif)
    assert np.array_equal(open_slide(tmp_path / "a.png", 0.5).thumbnail().pixels, np.rot90(pixels, -1))


def test_a_float_image_is_refused(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", np.ones((9, 9), np.float32))
    with pytest.raises(SlideError, match="8-bit"):
        open_slide(tmp_path / "a.tif", 0.5)


def test_an_image_past_the_limit_is_refused_from_its_header(tmp_path):
    content = bytearray(write_png(tmp_path / "a.png", tissue(8, 8)).read_bytes())
    content[16:24] = struct.pack(">II", 50_000, 50_000)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    (tmp_path / "a.png").write_bytes(content)
    with pytest.raises(SlideError, match="more than 500,000,000 pixels"):
        open_slide(tmp_path / "a.png", 0.5)


@pytest.mark.parametrize("kept", [0, 0.5])
@pytest.mark.parametrize(("write", "name"), [(write_svs, "a.svs"), (write_png, "a.png")])
def test_a_cut_off_file_is_a_slide_error(tmp_path, write, name, kept):
    content = write(tmp_path / name, tissue(1500, 1500)).read_bytes()
    (tmp_path / name).write_bytes(content[: int(kept * len(content))])
    with pytest.raises(SlideError, match=name), open_slide(tmp_path / name, 0.5) as slide:
        all_tiles(slide, lay_grid(slide, Tiling()))


def test_paths_that_are_no_slide_say_why(tmp_path):
    with pytest.raises(SlideError, match="does not exist"):
        open_slide(tmp_path / "a.svs")
    with pytest.raises(SlideError, match="no images"):
        open_slide(tmp_path)
    write_svs(tmp_path / "a.svs", tissue(64, 64))
    with pytest.raises(SlideError, match="whole slides"):
        open_slide(tmp_path)


def test_a_tile_folder_gives_each_image_in_order_of_name(tmp_path):
    for name, shade in [("c.PNG", 30), ("a.png", 10), ("b.1.tif", 20), ("._a.png", 99)]:
        Image.new("RGB", (40 + shade, 40 + shade), (shade,) * 3).save(tmp_path / name)
    (tmp_path / "notes.txt").write_text("not a tile")
    (tmp_path / "b.2.png").write_text("a damaged tile")
    tiling = Tiling(tile_px=48)
    with open_slide(tmp_path) as slide:
        grid = lay_grid(slide, tiling, find_tissue(slide, tiling))
        (batch,) = read_tiles(slide, grid)
        assert all_tiles(slide, grid.subset([3, 0]))[:, 0, 0, 0].tolist() == [30, 10]
    assert not slide.has_coords and not grid.has_coords
    assert batch.indices.tolist() == [0, 1, 3]
    assert batch.pixels.shape == (3, 48, 48, 3)
    assert batch.pixels[:, 0, 0, 0].tolist() == [10, 20, 30]


@pytest.mark.parametrize("name", ["tcga-cr-7395-01a-01-ts1.svs", "CMU-1-Small-Region.jpeg.tiff"])
def test_real_slides_without_a_usable_scale_are_refused(real_data, name):
    with pytest.raises(SlideError, match=FIX):
        open_slide(real_data / "slides" / name)


def test_dicom_shows_the_same_tiles_as_the_scan_it_was_made_from(real_data):
    pytest.importorskip("wsidicom")
    scan, folder = open_slide(real_data / "slides/CMU-1-Small-Region.svs"), real_data / "slides/dicom_cmu1"
    grid = lay_grid(scan, Tiling())
    for path in (folder, min(folder.iterdir())):
        with open_slide(path) as dicom:
            assert dicom.mpp == pytest.approx(0.499)
            assert difference(all_tiles(dicom, grid), all_tiles(scan, grid)) < 3


def test_dicom_without_the_extra_names_it(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "wsidicom", None)
    (tmp_path / "a.dcm").touch()
    with pytest.raises(SlideError, match="pip install wsidicom"):
        open_slide(tmp_path)


def test_ids_keep_dots_and_zeros(tmp_path):
    (tmp_path / "tiles.png").mkdir()
    names = ["TCGA-01.8f3a.svs", "007.NDPI", "case.1", "a.h5", tmp_path / "tiles.png"]
    assert [derive_slide_id(name) for name in names] == ["TCGA-01.8f3a", "007", "case.1", "a", "tiles.png"]
    assert derive_slide_ids(["a.svs", "a.tif", "b.svs"]) == ["a.svs", "a.tif", "b"]
    assert is_feature_file("a.H5") and not is_feature_file("a.h5.svs")


@pytest.mark.parametrize("paths", [["x/a.svs", "y/a.svs"], ["a.svs", "a.svs"], ["a.svs", "a.tif", "a.svs.h5"]])
def test_a_true_clash_of_ids_is_refused(paths):
    with pytest.raises(InputError, match="would both have the slide id"):
        derive_slide_ids(paths)
