import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv
from pdl1lib.ihc.tps.cohort import find_patch_directories, read_tps_slides, split_tps_patients
from pdl1lib.ihc.tps.model import SCALES, compute_patch_metrics, train_scale
from pdl1lib.ihc.tps.training import gather_patches, save_tps_model
from pdl1lib.inference.commands import predict
from pdl1lib.inference.tps_model import TpsModel
from pdl1lib.models.encoders import Encoder, EncoderSpec
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.simulation import Simulation
from pdl1lib.params.tps import TpsConfig
from pdl1lib.simulate import simulate_study
from pdl1lib.slides import open_slide
from pdl1lib.slides.quality_control import IHC_LIMITS

ROOT = Path(__file__).parents[2]
QUICK = {
    "backbone": "timm/resnet18.tv_in1k",
    "patch_px": 32,
    "patches_per_class": 150,
    "micro_patches_per_class": 60,
    "epochs": 3,
    "batch_size": 32,
    "learning_rate": 0.01,
    "anneal": True,
}


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tps")
    simulation = Simulation(patients=0, tps_annotated=8, tps_scored=6, tps_patches=100)
    settings = TpsConfig(**simulate_study(simulation, folder / "simulated")["tps"], **QUICK)
    slides = read_tps_slides(settings.slides)
    patches, _ = gather_patches(slides, find_patch_directories(settings), settings, folder / "cache")
    patches["split"] = patches.patient_id.map(split_tps_patients(slides, patches, 0))
    # A test patient's patch that training touched would fail to open.
    blind = patches.assign(pack=patches.pack.mask(patches.split == "test", "absent.pack"))
    networks = {scale: train_scale(scale, blind, settings, 0, "auto", folder).network for scale in SCALES}
    save_tps_model(folder / "model", networks, settings)
    return folder / "model", slides[slides.annotations == ""], networks, patches


def test_the_macro_network_learns_its_classes(study):
    _, _, networks, patches = study
    metrics = compute_patch_metrics("macro", networks["macro"], patches, "test", "auto")
    assert metrics.patches.sum() == (patches.split == "test").sum()
    assert metrics.sensitivity.mean() > 0.55


def test_a_saved_model_scores_new_slides_and_goes_on_after_a_bad_one(study, tmp_path):
    model, slides, *_ = study
    (tmp_path / "broken.svs").write_bytes(b"not a slide")
    table = predict(model, [tmp_path / "broken.svs", *map(Path, slides.path)], tmp_path / "out")
    broken, scored = table.iloc[0], table[1:]
    assert "cannot be read" in broken.status
    assert broken.review
    assert np.isnan(broken.tps)
    assert scored.status.tolist() == ["review" if flagged else "ok" for flagged in scored.review]
    assert np.abs(scored.tps.to_numpy() - slides.reference).mean() < 12
    assert read_csv(tmp_path / "out" / "predictions.csv").tps[1:].tolist() == scored.tps.tolist()
    for row in scored.itertuples():
        features = json.loads((tmp_path / "out" / f"{row.slide_id}.geojson").read_text())["features"]
        shares = [share for tile in features for share in tile["properties"]["measurements"].values()]
        assert 100 * np.mean(shares) == pytest.approx(row.tps)
        assert (tmp_path / "out" / f"{row.slide_id}.classes.png").exists()


def test_cached_classes_give_the_same_scores_and_follow_the_file(study, tmp_path):
    model, slides, *_ = study
    scorer = TpsModel(model, cache_directory=tmp_path / "cache")
    row = [SlideSource("a", tmp_path / "a.svs")]
    seen = []
    for path in slides.sort_values("reference").path.iloc[[0, -1]]:
        (tmp_path / "a.svs").write_bytes(Path(path).read_bytes())
        seen.append(TpsModel(model).score_slides(row))
        for _ in range(2):
            pd.testing.assert_frame_equal(scorer.score_slides(row), seen[-1])
    assert seen[0].tps[0] < seen[1].tps[0]


def test_a_blank_image_has_no_score(study, tmp_path):
    Image.new("RGB", (900, 900), (244, 244, 244)).save(tmp_path / "blank.png")
    row = predict(study[0], [tmp_path / "blank.png"], tmp_path, mpp=0.5).iloc[0]
    assert "No tissue" in row.status
    assert np.isnan(row.tps)


def test_non_ihc_input_gets_review_and_a_negative_slide_does_not(study, tmp_path):
    model, slides, *_ = study
    negative = Path(slides.sort_values("reference").path.iloc[0])
    with open_slide(negative) as slide:
        pixels = slide.thumbnail(4096).pixels
    noise = np.random.default_rng(0).normal((150, 100, 60), 25, (512, 512, 3)).clip(0, 255).astype(np.uint8)
    Image.fromarray(pixels).convert("L").save(tmp_path / "grey.png")
    Image.fromarray(noise).save(tmp_path / "noise.png")
    paths = [negative, tmp_path / "grey.png", tmp_path / "noise.png", tmp_path / "features.h5"]
    paths[-1].touch()
    table = predict(model, paths, tmp_path / "out", mpp=0.5)
    assert slides.reference.min() < 1
    assert not any(reason in table["flags"][0] for *_, reason in IHC_LIMITS)
    assert table.status[1:3].tolist() == ["review", "review"]
    assert "greyscale" in table["flags"][1] and "noise" in table["flags"][2]
    assert "Give the slide itself" in table.status[3]
    pd.testing.assert_frame_equal(predict(model, paths, tmp_path / "out", mpp=0.5), table)  # from the manifest


def test_a_users_annotations_are_not_overwritten(study, tmp_path):
    model, slides, *_ = study
    mine = tmp_path / f"{slides.slide_id.iloc[0]}.geojson"
    mine.write_text("mine")
    with pytest.raises(InputError, match="did not write it"):
        predict(model, [Path(slides.path.iloc[0])], tmp_path)
    assert mine.read_text() == "mine"


def test_a_real_he_slide_is_refused_and_real_ihc_is_not(study, real_data):
    names = ("CMU-1-Small-Region.svs", "luna-1065626-ihc.svs")
    table = TpsModel(study[0]).score_slides([SlideSource(name, real_data / "slides" / name) for name in names])
    assert table.status.str.contains("H&E").tolist() == [True, False]
    assert table.tumour_patches.notna().tolist() == [False, True]


@pytest.mark.slow
def test_the_default_trains_vgg16s_last_five_convolutions_and_the_head():
    spec = EncoderSpec("vgg16", "timm", {"architecture": "vgg16", "model_args": {}}, (0.5,) * 3, (0.5,) * 3, None)
    settings = TpsConfig()
    network = TileModel(Encoder(spec), settings.patch_px, 4, settings.dense_units, settings.dropout)
    network.freeze_early_layers(settings.trained_convolutions)
    trained = [tuple(weight.shape) for weight in network.parameters() if weight.requires_grad and weight.ndim > 1]
    assert trained == [(512, 512, 3, 3)] * 5 + [(256, 512 * 4 * 4), (4, 256)]


@pytest.mark.slow
def test_kappa_on_held_out_simulated_slides(tmp_path):
    command = [Path(sys.executable).with_name("pdl1"), "run", ROOT / "params" / "ihc_simulated.yaml"]
    subprocess.run([*command, "--only", "11", "--out", tmp_path], check=True)
    assert (read_csv(tmp_path / "tps_scores.csv").split == "test").sum() >= 100
    kappa = read_csv(tmp_path / "tps_agreement.csv").query("measure == 'kappa'").set_index("method").estimate
    assert kappa["Dual-scale"] >= 0.85
    assert kappa["Dual-scale"] > kappa["Macro only"]
