import shutil
from itertools import product

import pandas as pd
import pytest
from notebook_runner import run_notebooks

from pdl1lib.analysis import pan_cancer
from pdl1lib.run import Run
from pdl1lib.run.params_files import validate_params
from pdl1lib.run.results import gather_runs


@pytest.fixture
def finished(tmp_path):
    """Write a run directory as notebooks 02 and 05 would."""

    def finish(name, cancer_type, auc, tested=10, uses=None, **study):
        run = Run("05_evaluation", validate_params({"out": tmp_path / name}))
        run.uses(uses)
        run.write_csv("labels.csv", pd.DataFrame({"patient_id": list("abc"), "expression": [1, 2, 9]}))
        run.write_csv("cohort.csv", pd.DataFrame({"slide_id": list("abcd")}))
        estimate = {"estimate": auc, "low": auc - 0.1, "high": auc + 0.1}
        test = dict.fromkeys(pan_cancer.SHOWN_METRICS, estimate)
        usual = {"preparation": "frozen", "threshold_rule": "tertile", "method": "milts", "simulated": False}
        study = {"name": name, "cancer_type": cancer_type} | usual | study
        run.write_json("metrics.json", {"test": test, "n_patients": tested, "study": study})
        run.finish()

    return finish


def test_means_are_weighted_and_count_each_real_cancer_type_once(finished, tmp_path):
    finished("a", "COAD", 0.8, tested=30)
    finished("b", "STAD", 0.6)
    finished("c", "COAD", 0.2)
    finished("d", "LUAD", 0.2, simulated=True)
    finished("e", "LUSC", 0.2, method="clam")
    finished("f", "OV", 0.7, preparation="ffpe", threshold_rule="median")
    finished("g", "COAD", 0.5, preparation="ffpe")
    runs, _ = gather_runs(sorted(tmp_path.iterdir()))
    means = pan_cancer.compute_group_means(runs).set_index(["group", "preparation"])
    main = means.loc["established", "frozen"]
    assert (main.cancer_types, main.auc, main.published_auc) == (2, pytest.approx(0.75), 0.83)
    assert main.high - main.auc == pytest.approx((0.075**2 + 0.025**2) ** 0.5)
    assert pd.isna(means.published_auc["other", "ffpe"])
    assert sorted(pan_cancer.select_main_variant(runs, "threshold_rule", "preparation").run) == list("abcdef")
    assert pan_cancer.select_published_results(runs).auc.tolist() == [0.92, 0.85]


def test_runs_that_cannot_be_used_are_listed_with_the_reason(finished, write, tmp_path):
    for name in ("good", "damaged", "failed", "moved"):
        finished(name, None, 0.7)
    finished("stale", None, 0.7, uses=write("table.csv", "before"))
    write("table.csv", "after"), write("damaged/metrics.json", "{")
    (tmp_path / "failed/metrics.json").unlink(), shutil.rmtree(tmp_path / "moved")
    runs, problems = gather_runs([tmp_path / name for name in ("good", "damaged", "failed", "stale", "moved")])
    assert runs[["cohort", "slides", "patients", "median_expression"]].to_numpy().tolist() == [["good", 4, 3, 2]]
    assert problems.run.tolist() == ["damaged", "failed", "stale", "moved"]
    assert problems.status.nunique() == 4


def test_methods_are_compared_across_cancer_types(finished, tmp_path):
    for index, cancer in enumerate(["COAD", "STAD", "LUAD", "BLCA"]):
        finished(cancer, cancer, 0.7)
        run = Run("06_baselines_ablation", validate_params({"out": tmp_path / cancer}))
        rows = product(["Test", "Outside"], ["MILTS", "CLAM"], ["auc", "accuracy", "f1", "mcc", "precision"])
        table = pd.DataFrame(rows, columns=["cohort", "method", "metric"])
        run.write_csv("baselines.csv", table.assign(estimate=0.5 + index / 10 + 0.1 * (table.method == "MILTS")))
        run.finish()
    (tmp_path / "all.yaml").write_text("compare: [COAD, STAD, LUAD, BLCA]")
    directory = run_notebooks(tmp_path / "all.yaml", "10")
    shown = pd.read_csv(directory / "figures/10_methods.csv")
    assert len(shown) == 4 * 2 * 4
    assert shown.query("cohort == 'STAD' and method == 'CLAM'").estimate.tolist() == [0.6] * 4
