"""Models, feature files and run directories written by the first release (d93cbfd) open and score the same.

make_fixture.py wrote version_1.tar.xz with that release, from simulated slides downsampled to 2 µm/px and a narrow,
randomly initialised timm `test_resnet`. The scores are regression values and say nothing about accuracy.

- runs/ridge (three folds), runs/features (ridge on the release's `embed` files) and runs/milts: `pdl1 run` of
  notebooks 01 to 05. Only runs/features keeps its report, executed notebooks and figure images; none keeps its cache.
- TransMIL's weight matrices were binarised after training, so that they compress. The release then fitted the MLP and
  the threshold, and computed every recorded score, with those weights. Retraining therefore gives other MILTS scores.
- tps_model, with one of its training slides and two test slides.
- predictions_*.csv: the release's `pdl1 predict` on slides that no model was trained on.
"""

import os
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from notebook_runner import pdl1, run_notebooks
from typer.testing import CliRunner

from pdl1lib.cli import app
from pdl1lib.errors import InputError, StaleError
from pdl1lib.files import fingerprint_path, read_csv, read_json
from pdl1lib.run.provenance import ProvenanceStore
from pdl1lib.run.report import write_report
from pdl1lib.slides import read_features

STUDIES = ["ridge", "features", "milts"]
TOLERANCE = 1e-4
LEAKAGE_MESSAGE = r"1 of \d+ slides .* would inflate"


@pytest.fixture
def release(tmp_path):
    """The archive, with its absolute paths and the fingerprints that depend on them set for this directory."""
    root = tmp_path / "release"
    with tarfile.open(Path(__file__).with_name("version_1.tar.xz")) as archive:
        archive.extractall(root, filter="data")
    manifest = read_json(root / "manifest.json")
    for name in manifest["relocated"]:
        (root / name).write_bytes((root / name).read_bytes().replace(b"@ROOT@", bytes(root)))
    new_hashes = {old: fingerprint_path(root / name) for name, old in manifest["relocated"].items()}
    for record in [*root.glob("runs/*/.pdl1/*.json"), *root.glob("runs/*/provenance.json")]:
        text = record.read_text()
        for old, new in new_hashes.items():
            text = text.replace(old, new)
        record.write_text(text)
    for name, mtime_ns in manifest["mtime_ns"].items():
        os.utime(root / name, ns=(mtime_ns, mtime_ns))
    return root


def invoke_command(*arguments):
    result = CliRunner().invoke(app, [*map(str, arguments), "--precision", "fp32"])
    assert result.exit_code == 0, result.output


def assert_same_columns(actual, expected, columns):
    pd.testing.assert_frame_equal(actual[columns], expected[columns], atol=TOLERANCE, check_dtype=False)


@pytest.mark.parametrize("study", STUDIES)
def test_predict_gives_the_recorded_scores(release, tmp_path, study):
    slides = sorted(release.glob("features/EXT*.h5" if study == "features" else "new/slides/*"))
    invoke_command("predict", release / f"runs/{study}/model", *slides, "--out", tmp_path / "out")
    actual, expected = read_csv(tmp_path / "out/predictions.csv"), read_csv(release / f"predictions_{study}.csv")
    assert_same_columns(actual, expected, ["slide_id", "status", "score", "prediction", "n_tiles"])
    np.testing.assert_allclose(actual["probability"], expected["probability"], atol=20 * TOLERANCE)


def test_tps_model_gives_the_recorded_scores(release, tmp_path):
    slides = sorted(release.glob("ihc/slides/TPS*"))
    invoke_command("predict", release / "tps_model", *slides, "--out", tmp_path / "out")
    actual, expected = read_csv(tmp_path / "out/predictions.csv"), read_csv(release / "predictions_tps.csv")
    assert_same_columns(actual, expected, ["slide_id", "tps", "tps_macro", "tumour_patches", "TN", "IP", "OT"])


def test_embed_gives_the_recorded_features_in_the_releases_output_directory(release):
    path = release / "features/EXT-0001-S1.h5"
    expected_features, expected_grid = read_features(path)
    path.unlink()
    options = ["--out", release / "features", "--encoder", release / "backbone", "--tile-px", 64]
    invoke_command("embed", release / "new/slides/EXT-0001-S1.svs", *options)
    features, grid = read_features(path)
    np.testing.assert_allclose(features, expected_features, atol=1e-3)
    np.testing.assert_array_equal(grid.coords, expected_grid.coords)


@pytest.mark.parametrize("study", STUDIES)
def test_model_parameter_gives_the_recorded_scores(release, tmp_path, study):
    table = pd.read_csv(release / "new/slides.csv")
    if study == "features":
        table["path"] = "../features/" + table["slide_id"] + ".h5"
    table.to_csv(release / "new/slides.csv", index=False)
    params_file = release / "validation.yaml"
    params_file.write_text(
        f"slides: new/slides.csv\nexpression: new/expression.tsv\nmodel: runs/{study}/model\nprecision: fp32"
    )
    actual = read_csv(run_notebooks(params_file, "01 02 04", out=tmp_path / "run") / "slide_scores.csv")
    assert_same_columns(actual, read_csv(release / f"predictions_{study}.csv"), ["slide_id", "score"])


@pytest.mark.parametrize("study", STUDIES)
def test_models_detect_a_renamed_copy_of_a_training_slide(release, tmp_path, study):
    run_directory = release / "runs" / study
    training = read_csv(run_directory / "folds.csv").query("split == 'train'")["patient_id"].iloc[0]
    source = Path(read_csv(run_directory / "cohort.csv").groupby("patient_id")["path"].first()[training])
    table = pd.read_csv(release / "new/slides.csv")
    if study == "features":
        table["path"] = "../features/" + table["slide_id"] + ".h5"
    table.loc[0, "path"] = str(shutil.copyfile(source, tmp_path / f"renamed{source.suffix}"))
    table.to_csv(release / "new/slides.csv", index=False)
    params_file = release / "validation.yaml"
    params_file.write_text(f"slides: new/slides.csv\nexpression: new/expression.tsv\nmodel: runs/{study}/model")
    with pytest.raises(InputError, match=LEAKAGE_MESSAGE):
        run_notebooks(params_file, "01 02 04", out=tmp_path / "run")


def test_tps_model_detects_its_training_slide(release):
    (slide,) = release.glob("ihc/slides/ANN*")
    (release / "test.csv").write_text(f"slide_id,patient_id,path,tps\nother,other,{slide},5\n")
    (release / "tps.yaml").write_text("tps: {slides: test.csv, model: tps_model}")
    with pytest.raises(InputError, match=LEAKAGE_MESSAGE):
        run_notebooks(release / "tps.yaml", "11")


@pytest.mark.parametrize("study", STUDIES)
def test_stored_results_stay_current_but_are_not_built_on(release, study):
    with pytest.raises(StaleError, match=r"pdl1lib 0\.1\.0"):
        run_notebooks(release / f"{study}.yaml", "05")
    assert ProvenanceStore(release / "runs" / study).status("05_evaluation") == "done"


@pytest.mark.parametrize("study", ["ridge", "features"])
def test_rerun_in_place_gives_the_recorded_predictions(release, study):
    expected = read_csv(release / f"runs/{study}/predictions.csv")
    actual = read_csv(run_notebooks(release / f"{study}.yaml", "02 01 04") / "predictions.csv")
    assert_same_columns(actual, expected, ["patient_id", "split", "fold", "label", "score", "prediction"])


def test_stored_tile_model_and_scores_open_in_later_notebooks(release, monkeypatch):
    monkeypatch.setattr(ProvenanceStore, "check_versions", lambda *_: None)
    run_directory = run_notebooks(release / "milts.yaml", "07")
    expected = read_csv(run_directory / "predictions.csv").query("split == 'test'").set_index("patient_id")["score"]
    assert read_csv(run_directory / "cases.csv").set_index("patient_id")["score"].to_dict() == expected.to_dict()


def test_notebook_10_compares_the_run_directories(release):
    (release / "summary.yaml").write_text(f"compare: [{', '.join(f'runs/{study}' for study in STUDIES)}]")
    compared = read_csv(run_notebooks(release / "summary.yaml", "10") / "pan_cancer.csv")
    expected = {name: read_json(release / f"runs/{name}/metrics.json")["test"]["auc"]["estimate"] for name in STUDIES}
    assert compared.set_index("run")["auc"].to_dict() == pytest.approx(expected)


def test_report_is_rendered_again_from_the_stored_results(release):
    run_directory = release / "runs/features"
    pages = {path.name for path in run_directory.glob("report/*.html")}
    shutil.rmtree(run_directory / "report")
    write_report(ProvenanceStore(run_directory), {})
    auc = read_json(run_directory / "metrics.json")["test"]["auc"]["estimate"]
    assert f"AUC {auc:.2f}" in (run_directory / "report/index.html").read_text()
    assert {path.name for path in run_directory.glob("report/*.html")} == pages


@pytest.mark.slow
@pytest.mark.parametrize("study", ["features", "milts"])
def test_pdl1_run_completes_in_place(release, study):
    run_directory = release / "runs" / study
    expected = read_csv(run_directory / "predictions.csv")
    result = pdl1("run", release / f"{study}.yaml", "--only", "01,02,03,04,05")
    assert result.returncode == 0, result.stderr
    columns = ["patient_id", "split", "label"] + ["score"] * (study == "features")
    assert_same_columns(read_csv(run_directory / "predictions.csv"), expected, columns)
    assert ProvenanceStore(run_directory).status("05_evaluation") == "done"
