"""Whether the models find what was planted, and nothing where there is nothing."""

import numpy as np
import pandas as pd
import pytest
from notebook_runner import ROOT, run_notebooks
from null_hypothesis import assert_chance_level

from benchmarks.mil_datasets import measure_accuracy
from pdl1lib.files import read_csv, read_json

DEMO, MAIN_JOB = ROOT / "params/demo.yaml", "01 02 03 04 05"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    return run_notebooks(DEMO, MAIN_JOB, out=tmp_path_factory.mktemp("demo"))


def test_the_demo_finds_patients_and_tiles_from_slide_labels(demo):
    metrics = read_json(demo / "metrics.json")
    assert metrics["test"]["auc"]["estimate"] >= 0.9
    assert metrics["planted_tile_auc"] >= 0.9


def test_shuffled_labels_give_chance(demo, tmp_path):
    labels = read_csv(demo / "labels.csv")

    def run_shuffled(seed):
        shuffled = np.random.default_rng(seed).permutation(labels["expression"].to_numpy())
        pd.DataFrame({"patient_id": labels["patient_id"], "CD274": shuffled}).to_csv(tmp_path / "e.csv", index=False)
        changes = {"expression": tmp_path / "e.csv", "external": [], "out": tmp_path / "run", "cache": demo / "cache"}
        return read_json(run_notebooks(DEMO, MAIN_JOB, **changes) / "metrics.json")["test"]["auc"]["estimate"]

    assert_chance_level(run_shuffled)


@pytest.mark.parametrize("name, least", [("musk1", 0.85), ("elephant", 0.82)])
def test_attention_mil_on_classic_benchmarks(real_data, name, least):
    assert measure_accuracy(real_data / "mil_benchmarks" / f"{name}.npz", "attention_mil") >= least
