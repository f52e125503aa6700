"""Fixtures for a project directory with the notebooks and a small study of feature files."""

import json
import shutil

import h5py
import numpy as np
import pandas as pd
import pytest
from notebook_runner import ROOT

PATIENT_COUNT = 36


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """Feature files of patients with private ids, and the tables that name them."""
    directory = tmp_path_factory.mktemp("inputs")
    generator = np.random.default_rng(0)
    patients = [f"Okafor{index:02d}" for index in range(PATIENT_COUNT)]
    expression = generator.lognormal(size=PATIENT_COUNT)
    for patient, value in zip(patients, expression, strict=True):
        with h5py.File(directory / f"{patient}.h5", "w") as file:
            file["features"] = generator.normal(np.log(value), size=(12, 8)).astype("float32")
    slides = pd.DataFrame({"slide_id": patients, "patient_id": patients, "path": [f"{name}.h5" for name in patients]})
    slides.to_csv(directory / "slides.csv", index=False)
    pd.DataFrame({"patient_id": patients, "CD274": expression}).to_csv(directory / "expression.csv", index=False)
    return {"slides": str(directory / "slides.csv"), "expression": str(directory / "expression.csv")}


@pytest.fixture
def project(tmp_path, inputs):
    """A working copy with params/own.yaml."""
    shutil.copytree(ROOT / "notebooks", tmp_path / "notebooks")
    (tmp_path / "params").mkdir()
    shutil.copy(ROOT / "params/demo.yaml", tmp_path / "params")
    (tmp_path / "params/own.yaml").write_text(json.dumps(inputs | {"folds": 2}))
    return tmp_path
