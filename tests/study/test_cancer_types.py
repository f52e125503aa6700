import numpy as np
import pandas as pd
import pytest
from feature_cohorts import make_patient_ids, write_cohort, write_params
from notebook_runner import run_notebooks
from sklearn.metrics import roc_auc_score

from pdl1lib.datasets.fitting import rank_expression
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json
from pdl1lib.model_selection.cancer_types import describe_auc


def write_confounded_cohort(directory, name, positive_counts=(8, 24)):
    """The features show only the cancer type, and the types differ in prevalence. Each type has two sites."""
    types = np.repeat(["PRAD", "LUSC"], [42, 30])
    positive = np.r_[np.arange(42) < positive_counts[0], np.arange(30) < positive_counts[1]]
    columns = {"cancer_type": types, "pdl1": np.where(positive, "positive", "negative")}
    columns |= {"site": np.char.add(types, np.resize(["a", "b"], 72)), "sex": np.resize(list("FFM"), 72)}
    tables = write_cohort(directory, name, make_patient_ids(name, 72), signal=8 * (types == "LUSC"), **columns)
    return {"slides": tables["slides"], "label_column": "pdl1"}


def compute_expected_auc(patients):
    groups = [rows for _, rows in patients.groupby("cancer_type") if rows["label"].nunique() == 2]
    return np.average([roc_auc_score(rows["label"], rows["score"]) for rows in groups], weights=list(map(len, groups)))


@pytest.fixture(scope="module")
def run_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("types")
    values = write_confounded_cohort(directory, "own") | {"external": write_confounded_cohort(directory, "other")}
    params_file = write_params(directory, folds=2, mil={"baselines": ["mean_logistic"]}, **values)
    return run_notebooks(params_file, "01 02 04 05 06 10")


def test_every_auc_of_the_evaluation_is_within_type(run_directory):
    metrics, test = read_json(run_directory / "metrics.json"), read_csv(run_directory / "predictions.csv")
    expected = compute_expected_auc(test)
    assert roc_auc_score(test["label"], test["score"]) > expected + 0.1
    assert metrics["test"]["auc"]["estimate"] == pytest.approx(expected)
    assert [fold["estimate"] for fold in metrics["folds"]] == pytest.approx(
        [compute_expected_auc(rows) for _, rows in test.groupby("fold")]
    )
    for name, rows in test.groupby("cancer_type"):
        assert metrics["cancer_types"][name]["auc"]["estimate"] == pytest.approx(compute_expected_auc(rows))
    external = read_csv(run_directory / "external_predictions.csv")
    assert metrics["external"]["external"]["auc"]["estimate"] == pytest.approx(compute_expected_auc(external))
    roc = read_csv(run_directory / "figures/05_performance.csv").query("curve == 'roc'")
    assert np.trapezoid(roc["y"], roc["x"]) == pytest.approx(expected)
    women = test.merge(read_csv(run_directory / "cohort.csv")).query("sex == 'F'")
    subgroup = read_csv(run_directory / "subgroups.csv").query("value == 'F' and metric == 'auc'")
    assert subgroup["estimate"].item() == pytest.approx(compute_expected_auc(women))


def test_the_type_is_a_confounder_and_a_site_gets_no_credit_for_its_type(run_directory):
    checks = read_json(run_directory / "metrics.json")["confounding"]
    assert checks["cancer_type"]["auc"]["estimate"] == pytest.approx(0.8, abs=0.02)
    assert checks["cancer_type"]["verdict"] != "better"
    assert checks["site"]["auc"]["estimate"] < 0.6


def test_methods_are_compared_within_type(run_directory):
    scores = read_csv(run_directory / "baseline_predictions.csv")
    expected = scores.groupby(["cohort", "method"]).apply(compute_expected_auc)
    actual = read_csv(run_directory / "baselines.csv").query("metric == 'auc'").set_index(["cohort", "method"])
    assert actual["estimate"].to_dict() == pytest.approx(expected.to_dict())
    for row in read_csv(run_directory / "figures/06_differences.csv").itertuples():
        assert row.estimate == pytest.approx(expected[row.cohort, "Ridge"] - expected[row.cohort, row.method])


def test_the_comparison_of_runs_has_a_row_for_each_type(run_directory):
    rows = read_csv(run_directory / "pan_cancer.csv").set_index("cohort")
    assert rows["tested"].to_dict() == {"LUSC": 30, "PRAD": 42, "study, all 2 types": 72}
    assert rows["auc"].iloc[2] == pytest.approx(np.average(rows["auc"][:2], weights=rows["tested"][:2]))


def test_a_label_that_is_the_cancer_type_is_refused(tmp_path):
    with pytest.raises(InputError, match="cancer type"):
        run_notebooks(write_params(tmp_path, **write_confounded_cohort(tmp_path, "own", (0, 30))), "01 02 04")


def test_a_type_with_one_class_is_named():
    patients = pd.DataFrame({"cancer_type": ["BLCA", "BLCA", "OV", "OV"], "label": [0, 1, 0, 0]})
    assert "omits OV, with one class only (2 patients)" in describe_auc(patients)
    assert describe_auc(patients[:2]) == ""


def test_regression_targets_do_not_tell_the_types_apart():
    slides = pd.DataFrame({"expression": [1, 2, 3, 4, 50, 60], "cancer_type": list("aaaabb")})
    targets = rank_expression(slides)
    assert targets[:4].mean() == targets[4:].mean() and targets[3] > targets[5] > targets[4] > targets[0]
    assert rank_expression(slides.assign(cancer_type="a")).tolist() == [1, 2, 3, 4, 5, 6]


@pytest.mark.slow
def test_the_headline_of_nine_real_cancer_types_is_their_weighted_mean(real_data, tmp_path):
    params_file = write_params(
        tmp_path,
        slides=str(real_data / "tcga_features/slides.csv"),
        expression=str(real_data / "tables/tcga_cd274_pancan.tsv"),
        patient_tables=str(real_data / "tables/tcga_brca_receptor_status.tsv"),
        cancer_type=["BLCA", "CESC", "COAD", "KIRP", "LUAD", "LUSC", "SKCM", "STAD", "TNBC"],
        folds=5,
    )
    run_directory = run_notebooks(params_file, "01 02 04 05")
    test, metrics = read_csv(run_directory / "predictions.csv"), read_json(run_directory / "metrics.json")
    assert (len(test), test["cancer_type"].nunique()) == (2102, 9)
    assert metrics["test"]["auc"]["estimate"] == pytest.approx(compute_expected_auc(test))
    assert metrics["test"]["auc"]["low"] > 0.6
    assert metrics["confounding"]["cancer_type"]["auc"]["estimate"] == pytest.approx(0.5, abs=0.02)
