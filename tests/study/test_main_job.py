import json
import shutil

import numpy as np
import pandas as pd
import pytest
from notebook_runner import ROOT, run_notebooks
from sklearn.metrics import roc_auc_score

from pdl1lib.errors import InputError, StaleError
from pdl1lib.files import read_csv, read_json
from pdl1lib.inference.commands import embed, predict
from pdl1lib.run.params_files import load_params
from pdl1lib.run.provenance import ProvenanceStore
from pdl1lib.stats import find_youden_threshold


def slide_table(cohort):
    table = pd.read_csv(cohort / "slides.csv", dtype=str)
    return table.assign(path=[str(cohort / path) for path in table["path"]])


def test_the_run_folder_holds_what_the_manual_says(cohort, trained):
    status = read_csv(trained / "slides.csv").set_index("slide_id")["status"]
    assert sorted(status.index) == sorted(slide_table(cohort)["slide_id"])
    assert status[["007", "=1+1", "../../<b>out</b>"]].tolist() == ["ok"] * 3
    assert "does not exist" in status["Smith.lost"]
    assert "\n=1+1" not in (trained / "slides.csv").read_text()
    patients, metrics = read_csv(trained / "predictions.csv"), read_json(trained / "metrics.json")
    val, test = (patients[patients["split"] == side] for side in ("val", "test"))
    assert metrics["test"]["auc"]["estimate"] == pytest.approx(roc_auc_score(test["label"], test["score"]))
    assert metrics["threshold"] == pytest.approx(find_youden_threshold(val["label"], val["score"]))
    assert (patients["prediction"] == (patients["score"] >= metrics["threshold"])).all()
    outside = read_csv(trained / "external_predictions.csv")
    assert (outside["prediction"] == (outside["score"] >= metrics["threshold"])).all()
    by_slide = read_csv(trained / "slide_scores.csv").groupby("patient_id")["score"].mean()
    assert by_slide[test["patient_id"]].tolist() == pytest.approx(test["score"].tolist())
    assert {path.suffix for path in (trained / "model").iterdir()} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in (trained / "model").iterdir()}) == 1  # colleagues can read it all


@pytest.fixture(scope="module")
def by_default(cohort):
    return run_notebooks(cohort / "study.yaml", "01 02 03 04 05 07", method="ridge", out=cohort / "runs/ridge")


def test_the_default_method_finds_the_planted_tissue_and_predict_agrees_with_the_run(cohort, by_default, tmp_path):
    assert load_params().method == read_json(by_default / "model/card.json")["method"]
    assert read_json(by_default / "metrics.json")["external"]["Site X"]["auc"]["estimate"] > 0.8
    scores = read_csv(by_default / "slide_scores.csv").merge(slide_table(cohort), on="slide_id")
    again = predict(by_default / "model", list(scores["path"]), tmp_path)
    assert again["score"].tolist() == pytest.approx(scores["score"].tolist(), abs=1e-6)


def test_the_default_method_ignores_the_units_of_expression_and_works_without_it(cohort, by_default, tmp_path):
    labels = read_csv(by_default / "labels.csv")
    labels.assign(CD274=np.log(labels["expression"]))[["patient_id", "CD274"]].to_csv(tmp_path / "e.csv", index=False)
    slide_table(cohort).merge(labels[["patient_id", "label"]]).to_csv(tmp_path / "slides.csv", index=False)
    sources = {"expression": tmp_path / "e.csv"}, {"slides": tmp_path / "slides.csv", "label_column": "label"}
    common = {"method": "ridge", "external": [], "out": tmp_path / "run"}
    logged, binary = (
        read_csv(run_notebooks(cohort / "study.yaml", "01 02 04", **common, **source) / "predictions.csv")
        for source in sources
    )
    pd.testing.assert_frame_equal(logged, read_csv(by_default / "predictions.csv"))
    assert 0.8 < binary["score"].corr(logged["score"]) < 0.999


def test_a_frozen_encoder_is_compared_only_with_its_kind_unless_asked(cohort, by_default, tmp_path):
    folder = run_notebooks(cohort / "study.yaml", "06", method="ridge", out=shutil.copytree(by_default, tmp_path / "r"))
    trained_too = {path.name for path in (folder / "baselines").iterdir()}
    assert trained_too == {"clam", "transmil", "attention_mil", "mean_logistic"}


@pytest.mark.parametrize("method, fixture", [("milts", "trained"), ("ridge", "by_default")])
def test_test_patients_change_no_weight_threshold_or_calibration(cohort, method, fixture, request, tmp_path):
    """Also shows that one seed gives one result: this trains again from an empty cache."""
    trained = request.getfixturevalue(fixture)
    labels, table = read_csv(trained / "labels.csv"), slide_table(cohort)
    table = table.merge(labels[["patient_id", "split"]])
    held_out = table["split"] == "test"
    replacements = sorted(map(str, (cohort / "scans/external").rglob("*.svs")))
    patient_index = pd.factorize(table.loc[held_out, "patient_id"])[0]
    for index, replacement in zip(table.index[held_out], np.take(replacements, patient_index), strict=True):
        table.loc[index, "path"] = str(shutil.copy(replacement, tmp_path / f"{index}.svs"))
    table.to_csv(tmp_path / "slides.csv", index=False)
    cutoff = read_json(trained / "labelling.json")["cutoff"]
    flipped = labels["expression"].mask(labels["split"] == "test", cutoff * (1.5 - labels["label"]))
    labels.assign(CD274=flipped)[["patient_id", "CD274"]].to_csv(tmp_path / "expression.csv", index=False)
    changes = {"slides": tmp_path / "slides.csv", "expression": tmp_path / "expression.csv", "threshold": cutoff}
    changes |= {"method": method, "external": []}
    other = run_notebooks(cohort / "study.yaml", "01 02 03 04", out=tmp_path / "run", cache=tmp_path / "c", **changes)

    first, second = (read_json(folder / "model/card.json") for folder in (trained, other))
    for key in ("parts", "threshold", "decisions", "appearance"):  # a part's name is the hash of its weights
        assert first[key] == second[key]
    before, after = (read_csv(folder / "predictions.csv") for folder in (trained, other))
    test = before["split"] == "test"
    pd.testing.assert_frame_equal(before[~test], after[~test], check_exact=True)
    assert (before["label"][test] != after["label"][test]).all()
    assert not np.allclose(before["score"][test], after["score"][test])


@pytest.mark.parametrize(
    "change, stale",
    [
        ({}, ""),
        ({"evaluation.viewers": 0}, "07"),
        ({"external": []}, "05"),
        ({"milts.epochs": 3}, "03 04 05 07"),
        ({"threshold": "median"}, "02 03 04 05 07"),
        ({"tiling.tile_px": 48}, "01 03 04 05 07"),
        ({"tps.epochs": 3, "cache": "elsewhere"}, ""),
    ],
)
def test_a_change_invalidates_what_depends_on_it_and_nothing_else(cohort, trained, change, stale):
    ledger = ProvenanceStore(trained, load_params(cohort / "study.yaml", change).model_dump(mode="json"))
    assert [name[:2] for name in ledger.records if ledger.get_stale_reason(name)] == stale.split()


def test_a_stale_or_edited_result_is_never_used(cohort, trained, tmp_path):
    with pytest.raises(StaleError, match="`threshold` has changed"):
        run_notebooks(cohort / "study.yaml", "05", threshold="median")
    copy = shutil.copytree(trained, tmp_path / "copy")
    (copy / "predictions.csv").write_text((copy / "predictions.csv").read_text().replace("test", "val"))
    with pytest.raises(StaleError, match="changed or removed"):
        run_notebooks(cohort / "study.yaml", "05", out=copy)


def test_a_changed_input_file_is_noticed(cohort, tmp_path):
    table = shutil.copy(cohort / "expression.tsv", tmp_path / "expression.tsv")
    folder = run_notebooks(cohort / "study.yaml", "02", expression=table, out=tmp_path / "run")
    assert ProvenanceStore(folder).get_stale_reason("02_labels_splits") is None
    table.write_text(table.read_text().replace("1", "2"))
    assert ProvenanceStore(folder).get_stale_reason("02_labels_splits") == "an input file has changed"


def test_a_run_refuses_a_folder_with_other_files(cohort):
    before = (cohort / "slides.csv").read_bytes()
    with pytest.raises(InputError, match="did not write"):
        run_notebooks(cohort / "study.yaml", "01", out=cohort)
    assert (cohort / "slides.csv").read_bytes() == before


def test_a_saved_model_scores_a_new_cohort_as_it_scored_it_as_an_external_one(cohort, trained, tmp_path):
    tables = {
        key: cohort / "scans/external" / name
        for key, name in (("slides", "slides.csv"), ("expression", "expression.tsv"))
    }
    changes = {"model": trained / "model", "external": [], "tiling": {"tile_px": 64}, "out": tmp_path}
    folder = run_notebooks(cohort / "study.yaml", "01 02 03 04 05", **tables, **changes)
    columns = ["patient_id", "label", "score", "prediction"]
    expected = read_csv(trained / "external_predictions.csv")[columns]
    pd.testing.assert_frame_equal(read_csv(folder / "predictions.csv")[columns], expected)
    assert read_json(folder / "metrics.json")["threshold"] == read_json(trained / "metrics.json")["threshold"]


def test_training_slides_cannot_pass_as_external(cohort, trained, tmp_path):
    own = {"slides": cohort / "slides.csv", "expression": cohort / "expression.tsv"}
    with pytest.raises(InputError, match="would inflate"):
        run_notebooks(cohort / "study.yaml", "05", external=own, out=shutil.copytree(trained, tmp_path / "copy"))


def test_a_saved_model_is_not_tested_on_its_own_training_slides(cohort, trained, tmp_path):
    copies = slide_table(cohort)[:-1]
    copies["path"] = [shutil.copy(path, tmp_path / f"{index}.svs") for index, path in enumerate(copies["path"])]
    copies.to_csv(tmp_path / "renamed.csv", index=False)
    changes = {"model": trained / "model", "slides": tmp_path / "renamed.csv", "out": tmp_path / "run"}
    with pytest.raises(InputError, match="would inflate"):
        run_notebooks(cohort / "study.yaml", "01 02 04", **changes)


def test_a_training_slide_is_not_correlated_with_ihc(cohort, by_default, tmp_path):
    training = slide_table(cohort)[:-1].merge(read_csv(by_default / "labels.csv")).query("split == 'train'")
    shutil.copy(training["path"].iloc[0], tmp_path / "he.svs")
    (tmp_path / "pairs.csv").write_text("pair_id,he,ihc\n1,he.svs,ihc.svs\n")
    changes = {
        "method": "ridge",
        "ihc_pairs": tmp_path / "pairs.csv",
        "out": shutil.copytree(by_default, tmp_path / "r"),
    }
    run_directory = run_notebooks(cohort / "study.yaml", "12", **changes)
    assert read_csv(run_directory / "ihc_pairs.csv")["status"].tolist() == ["not held out"]
    assert not (run_directory / "ihc_correlation.json").exists()


def test_cross_validation_trains_each_fold_and_saves_their_ensemble(cohort, tmp_path):
    changes = {"folds": 2, "external": [], "milts": {"epochs": 1, "batch": 16}, "out": tmp_path / "run"}
    folder = run_notebooks(cohort / "study.yaml", "01 02 03 04 05", **changes)
    patients, card = read_csv(folder / "predictions.csv"), read_json(folder / "model/card.json")
    assert patients["patient_id"].is_unique and len(patients) == 24 and set(patients["split"]) == {"test"}
    assert patients["fold"].tolist() == read_csv(folder / "labels.csv")["fold"].tolist()
    assert card["parts"]["tiles-0"] != card["parts"]["tiles-1"]
    thresholds = np.array([decision["threshold"] for decision in card["decisions"]])
    assert (patients["prediction"] == (patients["score"] >= thresholds[patients["fold"]])).all()
    assert card["threshold"] == pytest.approx(thresholds.mean())
    assert len(read_json(folder / "metrics.json")["folds"]) == 2
    assert predict(folder / "model", [slide_table(cohort)["path"][0]], tmp_path / "new")["score"].between(0, 1).all()


def test_frozen_features_show_every_fold_and_cases_are_ordered_by_their_own_threshold(cohort, tmp_path):
    folder = run_notebooks(cohort / "study.yaml", "01 02 04 07", method="ridge", folds=3, out=tmp_path)
    assert read_csv(folder / "figures/07_morphotype_enrichment.csv").loc[0, ["n_high", "n_low"]].sum() == 24
    cases = read_csv(folder / "cases.csv")[["patient_id"]].merge(read_csv(folder / "predictions.csv"))
    thresholds = np.array([decision["threshold"] for decision in read_json(folder / "model/card.json")["decisions"]])
    assert ((1 - 2 * cases["label"]) * (cases["score"] - thresholds[cases["fold"]])).is_monotonic_decreasing


def test_feature_files_work_in_place_of_slides(cohort, tmp_path):
    params, table = load_params(cohort / "study.yaml"), slide_table(cohort)
    done = embed(list(table["path"]), tmp_path, params.mil.encoder, params.tiling)
    table.assign(path=done["slide_id"] + ".h5").to_csv(tmp_path / "features.csv", index=False)
    common = {"method": "attention_mil", "external": []}
    from_slides = run_notebooks(cohort / "study.yaml", "01 02 04", out=tmp_path / "a", **common)
    changes = {"slides": tmp_path / "features.csv", "out": tmp_path / "b", **common}
    from_files = run_notebooks(cohort / "study.yaml", "01 02 04 07", **changes)
    pd.testing.assert_frame_equal(*(read_csv(folder / "predictions.csv") for folder in (from_slides, from_files)))
    inputs = [next(tmp_path.glob("*.h5")), cohort / "slides.csv"]
    assert predict(from_files / "model", inputs, tmp_path / "new")["score"].notna().tolist() == [True, False]
    with pytest.raises(InputError, match="Set `method`"):
        run_notebooks(cohort / "study.yaml", "01 03", **changes | {"method": "milts"})


def test_the_breast_study_runs_on_the_same_code(cohort, trained, tmp_path):
    table = slide_table(cohort).merge(read_csv(trained / "labels.csv")[["patient_id", "label"]])
    table["pdl1_score"] = table.pop("label").map({0: "<1%", 1: "1-49%"})
    table.assign(subtype="TNBC").to_csv(tmp_path / "breast.csv", index=False)
    small = {"encoder": "timm/resnet18.tv_in1k", "epochs": 2, "repeats": 2}
    changes = {"slides": tmp_path / "breast.csv", "external": [], "out": tmp_path / "run", "cache": cohort / "cache"}
    changes |= {"tiling": {"tile_px": 64, "tile_um": 128}, "mil": small}
    folder = run_notebooks(ROOT / "params/breast.yaml", "01 02 03 04 06", **changes)
    scores, metrics = read_csv(folder / "baseline_predictions.csv"), read_csv(folder / "baselines.csv")
    aucs = scores.groupby(["method", "repeat"]).apply(lambda rows: roc_auc_score(rows["label"], rows["score"]))
    reported = metrics.query("metric == 'auc'").set_index("method")["estimate"]
    assert reported.to_dict() == pytest.approx(aucs.groupby("method").mean().to_dict())
    assert set(reported.index) == {"TransMIL", "CLAM", "AttentionMIL"}
    assert scores.query("method == 'CLAM'").groupby("patient_id")["score"].nunique().min() == 2
    assert list((cohort / "cache").glob("augmented_features/*.npy"))  # small bags were oversampled
    assert json.loads((folder / "baselines/clam/card.json").read_text())["encoder"]["z_score"]
    assert predict(folder / "baselines/clam", [table["path"][0]], tmp_path / "new")["score"].between(0, 1).all()
