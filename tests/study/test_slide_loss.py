import numpy as np
import pandas as pd
import pytest
from feature_cohorts import make_patient_ids, write_cohort, write_params
from notebook_runner import pdl1, run_notebooks

from pdl1lib.datasets.slide_loss import SlideLoss
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, read_json
from pdl1lib.run import Run


def write_incomplete_cohort(directory, name, lost_count, patient_count=60):
    """The patients with the lowest expression lose their files, and the reviewer's name is in a column."""
    reviewers, sexes = (np.resize(values, patient_count) for values in (["Dr Okafor", "Dr Lind"], list("FFMM")))
    patient_ids, expression = make_patient_ids(name, patient_count), np.arange(patient_count) + 1.0
    tables = write_cohort(directory, name, patient_ids, expression, signed_off=reviewers, sex=sexes)
    for index in range(lost_count):
        (directory / f"{name}-{index}.h5").unlink()
    return tables


def test_the_limit_is_inclusive_and_the_suggested_value_is_accepted():
    SlideLoss(0, 60, 57, 60, 57, 20, 20).check_limit(0.05, "the study", "slides.csv")
    loss = SlideLoss(0, 60, 56, 60, 56, 20, 20)
    with pytest.raises(InputError, match=r"4 of 60 labelled slides \(6.7%\).*`max_lost_slide_fraction: 0.07`"):
        loss.check_limit(0.05, "the study", "slides.csv")
    loss.check_limit(0.07, "the study", "slides.csv")


def test_a_large_loss_stops_the_study_before_training(tmp_path):
    with pytest.raises(InputError, match="15 of 60 labelled slides"):
        run_notebooks(write_params(tmp_path, **write_incomplete_cohort(tmp_path, "own", 15)), "01 02 04")
    assert not (tmp_path / "runs/study/cache/aggregators").exists()


def test_no_usable_slide_is_an_error_even_if_every_loss_is_accepted(tmp_path):
    params_file = write_params(tmp_path, max_lost_slide_fraction=1, **write_incomplete_cohort(tmp_path, "own", 9, 9))
    with pytest.raises(InputError, match="None of the 9 slides is usable"):
        run_notebooks(params_file, "01")


@pytest.mark.parametrize("lost_count, message", [(3, "3 of 12 labelled slides"), (12, "none of the 12")])
def test_a_large_loss_in_an_external_cohort_stops_the_study_before_training(tmp_path, lost_count, message):
    external = write_incomplete_cohort(tmp_path, "other", lost_count, 12) | {"name": "B"}
    params_file = write_params(tmp_path, external=external, **write_incomplete_cohort(tmp_path, "own", 0, 30))
    with pytest.raises(InputError, match=f"external cohort B, {message}"):
        run_notebooks(params_file, "01 02 04")
    assert len(read_csv(tmp_path / "runs/study/unusable_external_slides.csv")) == lost_count
    assert not (tmp_path / "runs/study/cache/aggregators").exists()


@pytest.mark.slow
def test_accepted_losses_reach_the_command_line_and_the_report_and_private_columns_do_not(tmp_path):
    tables = write_incomplete_cohort(tmp_path, "own", 17, 62)
    pd.read_csv(tables["expression"])[2:].to_csv(tables["expression"], index=False)
    result = pdl1("run", write_params(tmp_path, max_lost_slide_fraction=0.25, **tables), "--only", "01,02,04,05")
    assert result.returncode == 0, result.stderr
    report = tmp_path / "runs/study/report"
    for text in (result.stderr, (report / "index.html").read_text()):
        assert "2 of 62 slides have no label" in text and "15 of 60 labelled slides (25.0%) cannot be used" in text
        assert "44% of the remaining patients are PD-L1 high, against 33%" in text
    assert read_json(report.parent / "metrics.json")["slide_loss"]["usable_patients"] == 45
    assert set(read_csv(report / "figures/05_subgroups.csv")["column"]) == {"sex"}
    assert not [path for path in report.rglob("*.*") if b"Okafor" in path.read_bytes()]


def test_slides_that_find_no_cancer_type_in_a_join_are_reported(tmp_path, monkeypatch):
    warnings, patient_ids = [], make_patient_ids("P", 12)
    monkeypatch.setattr(Run, "warn", lambda _, text: warnings.append(text))
    pd.DataFrame({"patient_id": patient_ids[3:], "cancer_type": "OV"}).to_csv(tmp_path / "types.csv", index=False)
    tables = write_cohort(tmp_path, "own", patient_ids)
    run_notebooks(write_params(tmp_path, cancer_type="OV", patient_tables="types.csv", **tables), "01")
    assert warnings == ["3 of 12 slides have no cancer type in any table, and are left out."]
