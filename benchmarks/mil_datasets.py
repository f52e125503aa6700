"""Ten-fold accuracy of the bag models on classic MIL data: python -m benchmarks.mil_datasets FILE.npz...

Each file holds the instances `X`, each one's `bag`, and the labels `y`.
"""

import sys
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.model_selection import StratifiedKFold, train_test_split
from sklearn.preprocessing import StandardScaler

from pdl1lib.inference.registry import get_method_class
from pdl1lib.models import hardware
from pdl1lib.models.bag_training import LabeledBags, train_bag_model


def measure_accuracy(path: Path, name: str, seed: int = 0) -> float:
    """With the product's default settings. Scaling and early stopping never see the test fold."""
    data = np.load(path)
    method: Any = get_method_class(name)()
    bags = [data["X"][data["bag"] == bag] for bag in np.unique(data["bag"])]
    labels, correct_count = data["y"].astype(int), 0
    for rest, test in StratifiedKFold(10, shuffle=True, random_state=seed).split(labels, labels):
        train, val = train_test_split(rest, test_size=0.15, stratify=labels[rest], random_state=seed)
        scaler = StandardScaler().fit(np.concatenate([bags[index] for index in train]))
        scaled = [scaler.transform(bag).astype(np.float32) for bag in bags]
        hardware.seed_everything(seed)
        model = method.build_aggregator(scaled[0].shape[1])
        splits = [LabeledBags([scaled[index] for index in rows].__getitem__, labels[rows]) for rows in (train, val)]
        train_bag_model(model.network, splits[0], splits[1], method.get_training_config(seed))
        correct_count += sum((model.score_bag(scaled[index]).score >= 0.5) == labels[index] for index in test)
    return correct_count / len(labels)


if __name__ == "__main__":
    for file in sys.argv[1:]:
        for name in ("attention_mil", "clam", "transmil"):
            print(f"{Path(file).stem} {name} {measure_accuracy(Path(file), name):.3f}", flush=True)
