"""Training a method's aggregator on bags in memory."""

from types import SimpleNamespace

import h5py
import numpy as np
import pandas as pd

from pdl1lib.inference.registry import get_method_class
from pdl1lib.models import hardware


def fit_aggregator(name, bags, labels, get_probabilities, directory, epochs):
    """`bags` are both the training and the validation split. `get_probabilities(bag)` replaces the tile classifier."""
    paths = [directory / f"{index}.h5" for index in range(len(bags))]
    for path, bag in zip(paths, bags, strict=True):
        with h5py.File(path, "w") as file:
            file["features"] = bag
    columns = {"patient_id": range(len(bags)), "label": labels, "expression": np.nan, "n_tiles": list(map(len, bags))}
    teacher = SimpleNamespace(
        predict_probabilities=lambda bag: np.c_[1 - get_probabilities(bag), get_probabilities(bag)]
    )
    dataset = SimpleNamespace(
        slides=pd.DataFrame(columns), labels=labels, feature_paths=paths, seed=0, get_feature_extractor=lambda: teacher
    )
    method = get_method_class(name)(**{"aggregator_epochs" if name == "milts" else "epochs": epochs})
    hardware.seed_everything(0)
    aggregator = method.build_aggregator(bags[0].shape[1])
    method.train_aggregator(aggregator, dataset, dataset)
    return aggregator
