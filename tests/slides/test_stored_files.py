import json
import pickle
from dataclasses import replace

import h5py
import numpy as np
import pytest
from slides.made_slides import difference, grid_at, tissue, write_png

from pdl1lib.errors import InputError, SlideError
from pdl1lib.slides import (
    TileBatch,
    TilePack,
    open_slide,
    read_features,
    write_features,
    write_pack,
    write_tile_geojson,
)

COORDS = np.array([[0, 0], [512, 0], [1024, 0], [0, 512], [1100, 0]])
FEATURES = np.arange(15, dtype=np.float32).reshape(5, 3)


def write_h5(path, datasets, root=(), on_coords=()):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        file.attrs.update(root)
        if on_coords:
            file["coords"].attrs.update(on_coords)
    return path


def test_a_pack_gives_back_any_tile(tmp_path):
    pixels = np.stack([tissue(64, 64, seed=seed) for seed in range(5)])
    batches = [TileBatch(np.array([0, 1, 3]), pixels[:3]), TileBatch(np.array([4, 9]), pixels[3:])]
    assert write_pack(tmp_path / "a.pack", batches) == 5
    pack = pickle.loads(pickle.dumps(TilePack(tmp_path / "a.pack")))  # as a loader's worker gets it
    assert (len(pack), pack.indices.tolist()) == (5, [0, 1, 3, 4, 9])
    assert difference(pack.read([4, 0, 4, -2]), pixels[[4, 0, 4, 3]]) < 1.5
    assert pack.read([]).shape == (0, 64, 64, 3)


def test_a_pack_is_whole_or_refused(tmp_path):
    def failing():
        yield TileBatch(np.array([0]), tissue(64, 64)[None])
        raise SlideError("damaged")

    path = tmp_path / "a.pack"
    with pytest.raises(SlideError):
        write_pack(path, failing())
    assert not list(tmp_path.iterdir())
    write_pack(path, [next(failing())])
    whole = path.read_bytes()
    for content in (b"", whole[:-1], whole[9:], bytes(99) + whole[99:]):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a whole tile pack"):
            TilePack(path).read([0])
    path.write_bytes(whole[:-16] + (2).to_bytes(8, "little") + whole[-8:])
    with pytest.raises(InputError, match="format version 2"):
        TilePack(path)


def test_features_are_written_in_tridents_layout_and_read_back(tmp_path):
    grid = replace(grid_at(COORDS, 512, 224, 0.25), step_level0=256)
    slide = open_slide(write_png(tmp_path / "a.png", tissue(20, 30)), 0.25)
    write_features(tmp_path / "a.h5", FEATURES, grid, slide, encoder="resnet34")
    with h5py.File(tmp_path / "a.h5") as file:
        assert file["features"].attrs["encoder"] == "resnet34"
        scale = {"patch_size": 224, "patch_size_level0": 512, "level0_magnification": 40, "level0_width": 30}
        assert scale.items() <= dict(file["coords"].attrs).items()
    features, loaded = read_features(tmp_path / "a.h5")
    assert np.array_equal(features, FEATURES) and np.array_equal(loaded.coords, COORDS)
    assert vars(loaded) | {"coords": None} == vars(grid) | {"coords": None}


def test_tiles_without_coordinates_stay_so(tmp_path):
    write_features(tmp_path / "a.h5", FEATURES, replace(grid_at(COORDS, mpp=np.nan), has_coords=False))
    for path in (tmp_path / "a.h5", write_h5(tmp_path / "b.h5", {"feats": FEATURES})):
        grid = read_features(path)[1]
        assert len(grid) == 5 and not grid.has_coords and np.isnan(grid.mpp)


def test_trident_clam_and_stamp_files_give_the_same_tiles(tmp_path):
    plain = {"features": FEATURES, "coords": COORDS}
    scale = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40}
    trident = read_features(write_h5(tmp_path / "t.h5", plain, on_coords=scale))[1]
    assert (trident.size_level0, trident.step_level0, trident.mpp) == (512, 512, 0.25)

    clam = read_features(write_h5(tmp_path / "c.h5", plain))[1]
    assert (clam.size_level0, clam.step_level0) == (512, 512) and np.isnan(clam.mpp)

    microns = {"feats": FEATURES.astype(np.float16), "coords": COORDS * 0.25}
    root = {"tile_size_um": 128.0, "tile_size_px": 224, "unit": "um"}
    features, stamp = read_features(write_h5(tmp_path / "s.h5", microns, root))
    assert features.dtype == np.float32 and np.array_equal(features, FEATURES)
    assert stamp.size_level0 * stamp.mpp == pytest.approx(128)
    assert stamp.coords * stamp.mpp == pytest.approx(COORDS * 0.25, abs=0.3)


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_features_that_are_not_finite_are_neither_stored_nor_read(tmp_path, bad):
    features = np.where(FEATURES == 7, bad, FEATURES)
    with pytest.raises(SlideError, match="NaN or infinity"):
        write_features(tmp_path / "a.h5", features, grid_at(COORDS))
    assert not list(tmp_path.iterdir())
    with pytest.raises(SlideError, match="NaN or infinity"):
        read_features(write_h5(tmp_path / "a.h5", {"features": features, "coords": COORDS}))


@pytest.mark.parametrize(
    "datasets", [{"coords": COORDS}, {"features": FEATURES[:0]}, {"features": FEATURES, "coords": COORDS[:4]}]
)
def test_a_file_that_holds_no_tile_features_is_refused(tmp_path, datasets):
    with pytest.raises(SlideError, match="cannot be used as a feature file"):
        read_features(write_h5(tmp_path / "a.h5", datasets))


def test_geojson_has_measurements_under_the_names_given(tmp_path):
    slide = open_slide(write_png(tmp_path / "a.png", tissue(20, 30)), 0.5)
    grid, path = grid_at([(0, 0), (256, 512)]), tmp_path / "a.geojson"
    write_tile_geojson(path, slide, grid, {"attention": np.float32([0.5, np.nan])}, ["high", "low"])
    first, second = json.loads(path.read_text())["features"]
    assert first["properties"] == {
        "objectType": "tile",
        "measurements": {"attention": 0.5},
        "classification": {"name": "high"},
    }
    assert second["properties"]["measurements"] == {}
    assert second["geometry"]["coordinates"] == [[[256, 512], [512, 512], [512, 768], [256, 768], [256, 512]]]
    with pytest.raises(ValueError, match="each of 2 tiles"):
        write_tile_geojson(path, slide, grid, {"attention": [1]})
    with pytest.raises(InputError, match="no coordinates"):
        write_tile_geojson(path, slide, replace(grid, has_coords=False), {})
