import subprocess
import sys

import numpy as np
import openslide
import pandas as pd
import pytest
from PIL import Image
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pdl1lib.errors import InputError
from pdl1lib.params.simulation import Simulation
from pdl1lib.params.tiling import Tiling
from pdl1lib.simulate import planted_share, simulate_study, write_pyramid
from pdl1lib.simulate.anatomy import TissueClass
from pdl1lib.simulate.cohort import sample_expression, sample_high_fractions
from pdl1lib.simulate.he import write_he
from pdl1lib.slides import find_tissue, lay_grid, open_slide, read_tiles

SMALL = Simulation(
    patients=3,
    tiles=6,
    external_patients=1,
    ihc_pairs=1,
    pair_tiles=30,
    tps_annotated=1,
    tps_scored=1,
    tps_patches=30,
)


def read_file_contents(directory):
    return {path.relative_to(directory): path.read_bytes() for path in directory.rglob("[!.]*.*")}


def summarize_slides(directory, settings):
    """Each slide's label, planted fraction, tile count and mean tissue colour."""
    params = simulate_study(settings, directory)
    table = pd.read_csv(params["slides"]).merge(pd.read_csv(params["expression"], sep="\t"))
    rows = []
    for path in table.path:
        with open_slide(directory / path) as slide:
            tissue = find_tissue(slide, Tiling())
            rows.append([len(lay_grid(slide, Tiling(), tissue)), *tissue.thumbnail.pixels[tissue.mask].mean(0)])
    table[["tiles", "red", "green", "blue"]] = rows
    table = table.merge(pd.read_csv(directory / "truth.csv")).drop_duplicates("patient_id")
    return table.assign(label=table.CD274.quantile(2 / 3) < table.CD274)


@pytest.mark.parametrize(("mpp", "power"), [(0.5, "20"), (0.25, "40")])
def test_openslide_reads_the_pyramid_with_its_scale_and_colours(tmp_path, mpp, power):
    pixels = np.full((1200, 1600, 3), (200, 90, 150), np.uint8)
    pixels[:, 800:] = (40, 60, 180)
    write_pyramid(tmp_path / "a.svs", pixels, mpp)
    with openslide.OpenSlide(tmp_path / "a.svs") as slide:
        assert slide.properties["openslide.vendor"] == "aperio"
        assert float(slide.properties["openslide.mpp-x"]) == mpp
        assert slide.properties["openslide.objective-power"] == power
        assert slide.level_dimensions == ((1600, 1200), (400, 300))
        for level, size in enumerate(slide.level_dimensions):
            read = np.asarray(slide.read_region((0, 0), level, size))[..., :3]
            assert np.abs(read.astype(int) - pixels[:: 4**level, :: 4**level]).mean() < 2


@pytest.mark.parametrize("mpp", [0.5, 0.25])
def test_planted_share_is_the_fraction_of_tissue_in_a_tile(tmp_path, mpp):
    tissue_map = np.zeros((64, 192), np.uint8)  # three tiles of 128 µm in a row
    tissue_map[:, :16], tissue_map[:, 16:64], tissue_map[:32, 64:128] = (
        TissueClass.SOLID,
        TissueClass.STROMA,
        TissueClass.SOLID,
    )
    write_he(tmp_path / "a.svs", np.zeros((16, 16, 3), np.uint8), tissue_map, mpp)
    tile_px = 128 / mpp
    coords = np.array([(0, 0), (1, 0), (2, 0), (9, 9)]) * tile_px
    assert planted_share(tmp_path / "a.svs", coords, tile_px).tolist() == [0.25, 1, 0, 0]
    with pytest.raises(InputError, match="Only simulated"):
        planted_share(tmp_path / "other.svs", coords, tile_px)


def test_a_study_is_the_same_when_repeated_or_resumed(tmp_path):
    params = simulate_study(SMALL, tmp_path / "a")
    assert set(params) == {"slides", "expression", "immune", "clinical", "external", "ihc_pairs", "tps"}
    whole = read_file_contents(tmp_path / "a")
    record = tmp_path / "a" / "simulation.json"
    record.write_text(record.read_text().replace('"complete": true', '"complete": false'))
    for pattern in ("slides/*2-S1.svs", "pairs/*ihc.svs", "tps/slides/ANN*.svs", "expression.tsv"):
        next((tmp_path / "a").glob(pattern)).unlink()
    kept = {path: path.stat().st_mtime_ns for path in (tmp_path / "a").rglob("*.svs")}
    assert simulate_study(SMALL, tmp_path / "a") == params
    assert read_file_contents(tmp_path / "a") == whole
    assert kept == {path: path.stat().st_mtime_ns for path in kept}
    simulate_study(Simulation(patients=3, tiles=6, seed=1), tmp_path / "b")
    assert all(whole.get(name) != data for name, data in read_file_contents(tmp_path / "b").items())


def test_a_non_empty_directory_is_not_modified(tmp_path):
    (tmp_path / "slides.csv").write_text("mine")
    with pytest.raises(InputError, match="not a simulated study"):
        simulate_study(SMALL, tmp_path)
    assert (tmp_path / "slides.csv").read_text() == "mine"
    simulate_study(Simulation(patients=1, tiles=4), tmp_path / "a")
    with pytest.raises(InputError, match="other settings"):
        simulate_study(SMALL, tmp_path / "a")


def test_the_planted_fraction_predicts_the_label_well_but_not_perfectly():
    rng = np.random.default_rng(0)
    high = pd.Series(sample_high_fractions(rng, 5000))
    expression = sample_expression(rng, high).CD274
    assert 0.97 < roc_auc_score(expression > expression.quantile(2 / 3), high) < 0.99


@pytest.mark.parametrize(
    "settings",
    [
        Simulation(patients=300, tiles=6, share_40x=0),  # with 120, chance alone moves the AUC by 0.1
        pytest.param(Simulation(patients=200), marks=pytest.mark.slow),
    ],
)
def test_neither_color_nor_tile_count_leaks_the_label(tmp_path, settings):
    table = summarize_slides(tmp_path, settings)
    assert roc_auc_score(table.label, table.high_share) > 0.95
    assert abs(roc_auc_score(table.label, table.tiles) - 0.5) < 0.15
    model = make_pipeline(StandardScaler(), LogisticRegression(C=100))
    assert cross_val_score(model, table[["red", "green", "blue"]], table.label, scoring="roc_auc").mean() < 0.65


def test_mosaic_tiles_match_the_ground_truth(tmp_path):
    colours = {"TUM": (120, 40, 140), "NORM": (200, 120, 170), "STR": (220, 130, 170), "LYM": (200, 60, 150)}
    settings = Simulation(patients=4, tiles=30, tissue_classes=tmp_path / "classes")
    with pytest.raises(InputError, match="no images in LYM, NORM, STR, TUM"):
        simulate_study(settings, tmp_path / "study")
    for name, colour in colours.items():
        (tmp_path / "classes" / name).mkdir(parents=True)
        Image.new("RGB", (224, 224), colour).save(tmp_path / "classes" / name / "tile.png")
    simulate_study(settings, tmp_path / "study")
    seen, planted = [], []
    for path in (tmp_path / "study").rglob("*.svs"):
        with open_slide(path) as slide:
            grid = lay_grid(slide, Tiling(tile_px=64))
            pixels = np.concatenate([batch.pixels for batch in read_tiles(slide, grid)])
        seen += list((pixels[..., 0] < 160).sum((1, 2)) / (pixels[..., 1] < 190).sum((1, 2)))
        planted += list(planted_share(path, grid.coords, grid.size_level0))
    assert max(planted) == 1
    assert seen == pytest.approx(planted, abs=0.08)


def test_the_public_tissue_classes_make_a_slide(tmp_path, real_data):
    simulate_study(Simulation(patients=1, tiles=20, tissue_classes=real_data / "tissue_classes"), tmp_path)
    with open_slide(tmp_path / "slides" / "SIM-0001-S1.svs") as slide:
        assert 10 <= len(lay_grid(slide, Tiling())) <= 36


def test_the_simulator_does_not_import_torch():
    code = "import sys, pdl1lib.simulate; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
