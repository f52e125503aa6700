import shutil

import numpy as np
import pytest
from feature_cohorts import write_feature_file
from PIL import Image

from pdl1lib.names import IMAGE_SUFFIXES, SLIDE_SUFFIXES
from pdl1lib.slides import fingerprints
from pdl1lib.slides.fingerprints import FingerprintIndex, compute_slide_fingerprint, load_slide_fingerprints


def is_match(first, second):
    return bool(FingerprintIndex([compute_slide_fingerprint(first)]).find_matches(compute_slide_fingerprint(second)))


def write_tiles(directory, seeds, suffix):
    """Seed 0 is a blank tile."""
    directory.mkdir()
    for index, seed in enumerate(seeds):
        pixels = np.random.default_rng(seed).integers(0, 256 if seed else 1, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(directory / f"{directory.name}-{index}{suffix}")
    return directory


@pytest.mark.parametrize("row_count", [1, 5, 300])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e6])
def test_features_match_in_any_layout_and_row_order(tmp_path, row_count, scale):
    features, others = scale * np.random.default_rng(0).normal(size=(2, row_count, 24)).astype(np.float32)
    original = write_feature_file(tmp_path / "a.h5", features)
    resaved = write_feature_file(tmp_path / "b.hdf5", features[::-1].astype(float), "feats", compression="gzip")
    assert is_match(original, resaved)
    assert not is_match(original, write_feature_file(tmp_path / "c.h5", others))


def test_features_match_after_rounding_to_float16_and_not_through_zero_padding(tmp_path):
    first, second = np.pad(np.random.default_rng(0).normal(size=(2, 1, 24)), ((0, 0), (0, 20), (0, 0))).astype("f4")
    original = write_feature_file(tmp_path / "a.h5", first)
    assert is_match(original, write_feature_file(tmp_path / "b.h5", first.astype(np.float16)))
    assert not is_match(original, write_feature_file(tmp_path / "c.h5", second))


@pytest.mark.parametrize("suffix", [".png", ".bmp"])
def test_tile_directories_match_by_most_of_their_tiles(tmp_path, suffix):
    original = write_tiles(tmp_path / "a", range(12), suffix)
    copy = write_tiles(tmp_path / "b", range(11, 1, -1), suffix)
    for directory in (copy, other := write_tiles(tmp_path / "c", [0, 1, *range(20, 30)], suffix)):
        (directory / "tiling.log").write_bytes(bytes(10**5))
    assert is_match(original, copy)
    assert not is_match(original, other) and not is_match(copy, other)


def test_a_slide_file_matches_its_link_and_a_copy_with_an_edited_header(tmp_path):
    content, other = (np.random.default_rng(seed).bytes(2**20) for seed in (0, 1))
    (original := tmp_path / "a.svs").write_bytes(content)
    (tmp_path / "link.svs").symlink_to(original)
    (tmp_path / "edited.svs").write_bytes(bytes(100) + content[100:])
    (tmp_path / "other.svs").write_bytes(other[: 2**19] + content[2**19 : 2**19 + 2**16] + other[2**19 + 2**16 :])
    assert [is_match(original, tmp_path / f"{name}.svs") for name in ("link", "edited", "other")] == [True, True, False]


def test_uncompressed_images_that_are_mostly_background_do_not_match(tmp_path):
    for index in range(2):
        pixels = np.full((600, 600, 3), 255, np.uint8)
        pixels[20 + index, 20] = 0
        Image.fromarray(pixels).save(tmp_path / f"{index}.tiff")
    assert not is_match(tmp_path / "0.tiff", tmp_path / "1.tiff")
    assert is_match(tmp_path / "0.tiff", shutil.copy(tmp_path / "0.tiff", tmp_path / "copy.tiff"))


def test_a_large_file_is_sampled_and_not_read_whole(tmp_path):
    with (path := tmp_path / "sparse.svs").open("wb") as file:
        file.truncate(2**33)
    assert sum(map(len, fingerprints._sample_blocks(path))) == 2**23


def test_the_cache_follows_the_file_and_unreadable_paths_have_no_fingerprint(tmp_path):
    path = write_feature_file(tmp_path / "a.h5", np.ones((2, 8)))
    before, *unreadable = load_slide_fingerprints([str(path), "", str(tmp_path / "absent.svs")], tmp_path)
    assert before and not any(unreadable) and load_slide_fingerprints([str(path)], tmp_path) == [before]
    write_feature_file(path, np.eye(8))
    assert load_slide_fingerprints([str(path)], tmp_path) != [before]


def test_hashes_stay_those_that_saved_cards_hold(tmp_path):
    (tmp_path / "a.svs").write_bytes(b"slide")
    paths = tmp_path / "a.svs", write_feature_file(tmp_path / "a.h5", np.ones((2, 8)))
    assert [sorted(compute_slide_fingerprint(path)) for path in paths] == [["2ce3a77f64a5c6a8"], ["32a0018763d9bbf7"]]


@pytest.mark.slow
def test_real_slides_match_only_byte_identical_files(real_data):
    slide_files = [path for path in real_data.rglob("*") if path.suffix in {".h5", *IMAGE_SUFFIXES, *SLIDE_SUFFIXES}]
    directories = {path.parent for path in slide_files if path.suffix != ".h5"}
    for paths in (slide_files, directories):
        first_path = {}
        for path in paths:
            first = first_path.setdefault(compute_slide_fingerprint(path), path)
            assert first == path or first.read_bytes() == path.read_bytes()
        index = FingerprintIndex(first_path)
        assert all(index.find_matches(fingerprint) == [fingerprint] for fingerprint in first_path)
