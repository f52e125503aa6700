import json

import h5py
import numpy as np
import pandas as pd
import pytest
import timm
import torch
from safetensors.torch import save_file

from pdl1lib.params.simulation import Simulation
from pdl1lib.simulate import simulate_study

PATIENT_COUNT = 60


@pytest.fixture(scope="session")
def feature_tables(tmp_path_factory):
    """Slide and expression tables of feature files, whose first feature follows the expression."""
    directory, generator = tmp_path_factory.mktemp("features"), np.random.default_rng(0)
    patient_ids, levels = [f"P{index:02d}" for index in range(PATIENT_COUNT)], generator.normal(size=PATIENT_COUNT)
    for patient_id, level in zip(patient_ids, levels, strict=True):
        features = generator.normal(size=(9, 48)) + generator.normal(size=48) + 4 * level * np.eye(48)[0]
        with h5py.File(directory / f"{patient_id}.h5", "w") as file:
            file["features"], file["coords"] = features.astype(np.float32), 256 * np.argwhere(np.ones((3, 3)))
    paths = [str(directory / f"{patient_id}.h5") for patient_id in patient_ids]
    slides = pd.DataFrame({"slide_id": patient_ids, "patient_id": patient_ids, "path": paths, "site": ["A", "B"] * 30})
    return slides, pd.DataFrame({"patient_id": patient_ids, "CD274": np.exp(levels)})


@pytest.fixture(scope="session")
def pixel_study(tmp_path_factory):
    """Parameters of a small simulated cohort, with a randomly initialised backbone."""
    directory = tmp_path_factory.mktemp("pixels")
    torch.manual_seed(0)
    network = timm.create_model("test_resnet", num_classes=0)
    (directory / "backbone").mkdir()
    config = {"architecture": "test_resnet", "num_classes": 0, "pretrained_cfg": network.pretrained_cfg}
    (directory / "backbone/config.json").write_text(json.dumps(config))
    save_file(network.state_dict(), directory / "backbone/model.safetensors")
    inputs = simulate_study(Simulation(patients=21, tiles=8), directory / "scans")
    milts = {
        "backbone": str(directory / "backbone"),
        "epochs": 2,
        "batch": 8,
        "learning_rate": 0.1,
        "aggregator_epochs": 1,
    }
    return {"slides": str(inputs["slides"]), "expression": str(inputs["expression"]), "milts": milts}
