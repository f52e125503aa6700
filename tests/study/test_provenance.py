"""What invalidates a notebook's results, and what does not."""

import shutil

import pytest
from feature_cohorts import make_patient_ids, write_cohort, write_params
from notebook_runner import ROOT, run_notebooks

from pdl1lib.cache import STEP_VERSIONS
from pdl1lib.errors import InputError, StaleError
from pdl1lib.files import read_csv, read_json, write_json
from pdl1lib.run.execute import run_study
from pdl1lib.run.params_files import load_params
from pdl1lib.run.provenance import ProvenanceStore
from pdl1lib.run.source_code import compute_code_digest, find_notebooks


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    directory = tmp_path_factory.mktemp("study")
    write_cohort(directory, "cohort", make_patient_ids("P"))
    run_notebooks(write_params(directory, slides="cohort.csv", expression="cohort-expression.csv"), "02 01 04")
    return directory


def open_store(directory, overrides=None):
    params = load_params(directory / "study.yaml", overrides)
    return ProvenanceStore(params.out, params.model_dump(mode="json"))


def test_a_copied_study_is_current_and_uses_its_own_files(study, tmp_path):
    copy = shutil.copytree(study, tmp_path / "copy", copy_function=shutil.copyfile)
    store = open_store(copy)
    assert store.get_stale_reason("04_slide_aggregation") is None and store.are_outputs_intact("04_slide_aggregation")
    cohort = store.relocate_table("cohort.csv", read_csv(store.directory / "cohort.csv"))
    assert cohort["path"].str.startswith(str(copy)).all()
    (copy / "cohort-0.h5").unlink()
    assert open_store(copy).get_stale_reason("04_slide_aggregation") == "an input file has changed"


def test_sections_are_tracked_by_key(study):
    unrelated = {"mil.baselines": ["clam"], "mil.repeats": 2, "evaluation.viewers": 0, "evaluation.cases": 1}
    assert open_store(study, unrelated).get_stale_reason("04_slide_aggregation") is None
    assert "mil.epochs" in open_store(study, {"mil.epochs": 3}).get_stale_reason("04_slide_aggregation")


def test_results_of_a_changed_step_are_not_built_on(study, monkeypatch):
    monkeypatch.setitem(STEP_VERSIONS, "tiles", 0)
    with pytest.raises(StaleError, match="Run notebooks 01,02 again"):
        run_study(load_params(study / "study.yaml"), find_notebooks(study / "study.yaml", ["04"]))
    with pytest.raises(StaleError, match="has since changed"):
        run_notebooks(study / "study.yaml", "05")


def test_code_digest_ignores_comments_and_docstrings(tmp_path):
    def compute_digest(source):
        write_json(tmp_path / "a.ipynb", {"cells": [{"cell_type": "code", "metadata": {}, "source": source}]})
        return compute_code_digest(tmp_path / "a.ipynb")

    expected = compute_digest("def f():\n    return 1")
    assert compute_digest('# Comment\ndef f():\n    """Docstring."""\n    return 1') == expected
    assert compute_digest("def f():\n    return 2") != expected


def test_notebooks_beside_the_params_file_are_used_unless_they_are_of_version_0_1(tmp_path):
    path = shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks") / "01_tiling.ipynb"
    assert find_notebooks(tmp_path / "study.yaml", ["01"]) == [path]
    notebook = read_json(path)
    notebook["cells"][-1]["source"] = "from pdl1lib.study.context import Study"
    write_json(path, notebook)
    with pytest.raises(InputError, match="pdl1 init"):
        find_notebooks(tmp_path / "study.yaml")
