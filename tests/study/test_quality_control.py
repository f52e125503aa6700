"""A model refuses, or marks for review, input that it was not trained for."""

from dataclasses import replace

import cv2
import h5py
import numpy as np
import pandas as pd
import pytest
from feature_cohorts import make_patient_ids, write_cohort, write_params
from notebook_runner import run_notebooks
from skimage import data

from pdl1lib import RidgeClassifier
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json, write_json
from pdl1lib.inference.commands import predict
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.models.feature_distribution import fit_distribution_to_bags
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import TileBatch, lay_grid, open_slide, read_tiles
from pdl1lib.slides.feature_source import read_feature_source, resolve_feature_source
from pdl1lib.slides.quality_control import NOISE_FLAG, TileSampler, flag_appearance, flag_ihc_patches
from pdl1lib.stats import ThresholdCalibrator

FEATURE_DIM = 48
TRIDENT_SCALE = {"patch_size": 256, "patch_size_level0": 512, "level0_magnification": 40}
VERSION_1_APPEARANCE = {"eosin": 0.95, "sharpness": 0.4, "n_tiles": 2}


def draw_bags(encoder_seed, count, seed=0):
    """Bags from a linear encoder of six latent factors, which vary by slide and by tile."""
    weights, generator = np.random.default_rng(encoder_seed).normal(size=(6, FEATURE_DIM)), np.random.default_rng(seed)
    latents = 1 + 0.5 * generator.normal(size=(count, 1, 6)) + generator.normal(size=(count, 20, 6))
    return list((latents @ weights + 0.3 * generator.normal(size=(count, 20, FEATURE_DIM))).astype(np.float32))


def write_feature_file(path, features=((0.0, 1.0),), root=(), coords=(), **attributes):
    with h5py.File(path, "w") as file:
        file.attrs.update(root)
        file.create_dataset("features", data=features).attrs.update(attributes)
        file.create_dataset("coords", data=np.zeros((len(features), 2))).attrs.update(coords)
    return path


def save_feature_model(directory, **feature_source):
    distribution = fit_distribution_to_bags(draw_bags(0, 30), np.arange(30))
    facts = {"appearance": {}, "simulated": True, "feature_source": feature_source}
    member = FoldModel(None, RidgeClassifier.build_aggregator(FEATURE_DIM), distribution)
    SlideModel([member], [ThresholdCalibrator(0.5, 0, 1, 0)], Tiling(), facts).save(directory)
    return directory


def predict_bags(model_directory, bags):
    paths = [write_feature_file(model_directory.parent / f"{name}.h5", bag) for name, bag in bags.items()]
    return predict(model_directory, paths, model_directory.parent / "out").set_index("slide_id")


def test_held_out_bags_pass_and_corrupted_ones_get_review(tmp_path):
    held_out = dict(enumerate(draw_bags(0, 40, seed=1)))
    bag, generator = held_out[0], np.random.default_rng(2)
    corrupted = {
        "zero": 0 * bag,
        "constant": 0 * bag + 1,
        "repeated": np.tile(bag[0], (20, 1)),
        "random": generator.normal(size=bag.shape),
        "matched_moments": generator.normal(bag.mean(0), bag.std(0), bag.shape),
        "larger": 3 * bag,
        "smaller": bag / 3,
        "permuted": bag[:, generator.permutation(FEATURE_DIM)],
        "other_encoder": draw_bags(1, 1)[0],
    }
    table = predict_bags(save_feature_model(tmp_path / "model"), held_out | corrupted)
    assert table.loc[list(corrupted), "status"].to_dict() == dict.fromkeys(corrupted, "review")
    assert table.loc[list(corrupted), "prediction"].isna().all()
    assert (table["status"][: len(held_out)] == "ok").mean() >= 0.95
    assert read_csv(tmp_path / "out/predictions.csv")["simulated_model"].tolist() == [True] * len(table)


def test_a_card_of_format_1_scores_the_same_and_flags_constant_features(tmp_path):
    bags = {"real": draw_bags(0, 1, seed=1)[0], "zero": np.zeros((5, FEATURE_DIM))}
    expected = predict_bags(save_feature_model(tmp_path / "model"), bags)
    card = read_json(tmp_path / "model/card.json") | {"format": 1}
    del card["feature_source"], card["parts"]["distribution-0"]
    write_json(tmp_path / "model/card.json", card)
    table = predict_bags(tmp_path / "model", bags)
    assert table["score"].tolist() == expected["score"].tolist()
    assert table["flags"].tolist() == ["", "constant features"]


@pytest.mark.parametrize("patient_count, tile_count, is_fitted", [(3, 20, False), (4, 1, True)])
def test_a_distribution_needs_four_patients(patient_count, tile_count, is_fitted):
    bags = [bag[:tile_count] for bag in draw_bags(0, patient_count)]
    assert (fit_distribution_to_bags(bags, np.arange(patient_count)) is not None) == is_fitted


def test_predict_refuses_another_encoder_another_scale_and_a_slide(tmp_path):
    model = save_feature_model(tmp_path / "model", encoder="uni_v1", tile_um=128)
    assert read_json(model / "card.json")["encoder"] == {"source": "uni_v1"}
    bag = draw_bags(0, 1, seed=1)[0]
    paths = [
        write_feature_file(tmp_path / "same.h5", bag, coords=TRIDENT_SCALE, encoder="uni_v1"),
        write_feature_file(tmp_path / "other.h5", bag, encoder="phikon"),
        write_feature_file(tmp_path / "coarse.h5", bag, coords=TRIDENT_SCALE | {"level0_magnification": 20}),
        tmp_path / "slide.svs",
    ]
    table = predict(model, paths, tmp_path / "out")
    assert table["score"].notna().tolist() == [True, False, False, False]
    messages = ["ok", "encoder phikon, not uni_v1", "tile_um 256, not 128", ".h5 file from uni_v1"]
    assert all(message in status for message, status in zip(messages, table["status"], strict=True))


def test_the_source_is_read_from_each_tools_attributes(tmp_path):
    trident = write_feature_file(tmp_path / "t.h5", coords=TRIDENT_SCALE, encoder=np.bytes_("uni_v1"))
    stamp = write_feature_file(tmp_path / "s.h5", root={"extractor": "uni", "tile_size_um": 256.0, "tile_size_px": 224})
    clam = write_feature_file(tmp_path / "c.h5", coords={"patch_size": 512, "patch_level": 0})
    assert read_feature_source(trident) == {"encoder": "uni_v1", "tile_px": 256, "tile_um": 128}
    assert read_feature_source(stamp) == {"encoder": "uni", "tile_px": 224, "tile_um": 256}
    assert resolve_feature_source([clam, tmp_path / "slide.svs", tmp_path / "absent.h5"]) == {}


@pytest.mark.parametrize(
    "first, second, message",
    [
        ({"encoder": "timm/resnet18.tv_in1k"}, {"encoder": "ResNet18.tv_in1k"}, None),
        ({"extractor": "uni-0123abcd"}, {"extractor": "uni-4567cdef"}, None),
        ({"encoder": "a", "weights_digest": "1"}, {"encoder": "local_copy", "weights_digest": "1"}, None),
        ({"encoder": "a"}, {}, None),
        ({"tile_size_um": 128}, {"tile_size_um": 125}, None),
        ({"encoder": "a"}, {"encoder": "b"}, "encoder b, not a"),
        ({"encoder": "a", "weights_digest": "1"}, {"encoder": "a", "weights_digest": "2"}, r"a \(2\), not a \(1\)"),
        ({"encoder": "a", "patch_size": 256}, {"encoder": "a", "patch_size": 64}, "tile_px 64, not 256"),
    ],
)
def test_a_mix_of_sources_is_refused(tmp_path, first, second, message):
    paths = [write_feature_file(tmp_path / f"{index}.h5", root=root) for index, root in enumerate([{}, first, second])]
    if message is None:
        assert resolve_feature_source(paths) == read_feature_source(paths[1])
        return
    with pytest.raises(InputError, match=rf"2\.h5 .*{message} as in 1\.h5"):
        resolve_feature_source(paths)
    with pytest.raises(InputError, match="as in the model's training files"):
        resolve_feature_source(paths[2:], read_feature_source(paths[1]))


def cut_tiles(image, tile_px=128):
    rows, columns = (side // tile_px for side in image.shape[:2])
    blocks = image[: rows * tile_px, : columns * tile_px].reshape(rows, tile_px, columns, tile_px, 3)
    return blocks.swapaxes(1, 2).reshape(-1, tile_px, tile_px, 3).clip(0, 255).astype(np.uint8)


def draw_noise(color, sigma_px):
    noise = np.random.default_rng(0).normal(size=(384, 384, 3))
    noise = cv2.GaussianBlur(noise, (0, 0), sigma_px) if sigma_px else noise
    return cut_tiles(color + 20 * noise / noise.std())


def flag_he_tiles(tiles, training=VERSION_1_APPEARANCE):
    sampler = TileSampler(len(tiles))
    list(sampler.watch([TileBatch(np.arange(len(tiles)), tiles)]))
    return flag_appearance(sampler.appearance(), training)


@pytest.mark.parametrize("color", [(220, 150, 200), (150, 100, 60), (170, 170, 205), (128, 128, 128)])
@pytest.mark.parametrize("sigma_px", [0, 1.5])
def test_noise_of_any_colour_is_flagged(color, sigma_px):
    tiles = draw_noise(color, sigma_px)
    assert NOISE_FLAG in flag_he_tiles(tiles) and NOISE_FLAG in flag_ihc_patches(tiles)


@pytest.mark.parametrize("name", ["astronaut", "chelsea", "coffee", "rocket"])
def test_photographs_are_flagged(name):
    tiles = cut_tiles(getattr(data, name)())
    assert "not stained like the H&E training slides" in flag_he_tiles(tiles)
    assert flag_ihc_patches(tiles)


def test_ihc_passes_as_ihc_and_as_input_of_a_model_that_was_trained_on_it():
    tiles = cut_tiles(data.immunohistochemistry())
    assert flag_ihc_patches(tiles) == []
    assert flag_he_tiles(tiles) == ["not stained like the H&E training slides"]
    assert flag_he_tiles(tiles, VERSION_1_APPEARANCE | {"eosin": 0}) == []
    assert "greyscale" in flag_ihc_patches(np.repeat(tiles[..., 1:2], 3, axis=3))


def test_real_slides_pass_the_checks_of_their_own_stain_only(real_data):
    def flag_both(path, mpp):
        with open_slide(real_data / path, mpp) as slide:
            grid = replace(lay_grid(slide, Tiling(tissue="ihc")), tile_px=128)
            tiles = np.concatenate([batch.pixels for batch in read_tiles(slide, grid)])
        return {"he": bool(flag_he_tiles(tiles)), "ihc": bool(flag_ihc_patches(tiles))}

    he_slides = [("slides/CMU-1-Small-Region.svs", None), ("registration/29-041-Izd2-w35-He-les3.jpg", 1)]
    ihc_slides = [("slides/luna-1065626-ihc.svs", None), ("registration/29-041-Izd2-w35-Ki67-7-les3.jpg", 1)]
    flagged = pd.DataFrame([flag_both(*slide) for slide in he_slides + ihc_slides])
    assert flagged.to_dict("list") == {"he": [False, False, True, True], "ihc": [True, True, False, False]}


def write_named_cohort(directory, name, encoders):
    """One patient for each of `encoders`, whose feature file states that name."""
    tables = write_cohort(directory, name, make_patient_ids(name, len(encoders)), np.arange(len(encoders)) + 1.0)
    for index, encoder in enumerate(encoders):
        with h5py.File(directory / f"{name}-{index}.h5", "a") as file:
            file["features"].attrs["encoder"] = encoder
    return tables


def test_a_study_records_its_encoder_and_refuses_any_other(tmp_path):
    own, other = (write_named_cohort(tmp_path, name, [name] * 30) for name in ("uni", "phikon"))
    model = run_notebooks(write_params(tmp_path, **own), "01 02 04") / "model"
    card = read_json(model / "card.json")
    assert card["feature_source"] == {"encoder": "uni"} and "distribution-0" in card["parts"]
    refused_params = {
        "mixed": write_named_cohort(tmp_path, "mixed", ["uni"] * 29 + ["phikon"]),
        "external": own | {"external": other | {"name": "B"}},
        "saved": other | {"model": str(model)},
    }
    for name, values in refused_params.items():
        with pytest.raises(InputError, match="encoder phikon, not uni"):
            run_notebooks(write_params(tmp_path, **values), "01 02 04", out=tmp_path / name)
        assert not (tmp_path / name / "cache/aggregators").exists()


def test_an_external_slide_with_rescaled_features_is_flagged(tmp_path):
    own, other = (write_named_cohort(tmp_path, name, [""] * 30) for name in ("own", "other"))
    with h5py.File(tmp_path / "other-0.h5", "a") as file:
        file["features"][...] *= 5
    run_directory = run_notebooks(write_params(tmp_path, external=other | {"name": "B"}, **own), "01 02 04 05")
    flags = read_csv(run_directory / "external_slides.csv").set_index("slide_id")["flags"].dropna()
    assert flags["other-0"] == "features unlike the training slides" and len(flags) <= 2
