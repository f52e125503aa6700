"""Small cohorts of feature files, on which a whole study runs in seconds."""

import h5py
import numpy as np
import pandas as pd
import yaml


def write_feature_file(path, features, key="features", **options):
    with h5py.File(path, "w") as file:
        file.create_dataset(key, data=features, **options)
    return path


def write_cohort(directory, name, patient_ids, expression=None, signal=None, **columns):
    """Write one slide a patient, with `signal` in feature 0, and return the params that name the tables."""
    generator, patient_count = np.random.default_rng(list(name.encode())), len(patient_ids)
    expression = generator.permutation(patient_count) + 1.0 if expression is None else expression
    signal = 3 * expression / patient_count if signal is None else signal
    paths = [f"{name}-{index}.h5" for index in range(patient_count)]
    for path, shift in zip(paths, signal, strict=True):
        features = generator.normal(size=(9, 16)) + shift * np.eye(16)[0]
        write_feature_file(directory / path, features.astype(np.float32))
    pd.DataFrame({"patient_id": patient_ids, "path": paths, **columns}).to_csv(directory / f"{name}.csv", index=False)
    values = pd.DataFrame({"patient_id": patient_ids, "CD274": expression})
    values.to_csv(directory / f"{name}-expression.csv", index=False)
    return {"slides": str(directory / f"{name}.csv"), "expression": str(directory / f"{name}-expression.csv")}


def write_params(directory, name="study", **values):
    path = directory / f"{name}.yaml"
    path.write_text(yaml.safe_dump({"folds": 1} | values))
    return path


def make_patient_ids(prefix, count=30):
    return [f"{prefix}{index:03d}" for index in range(count)]
