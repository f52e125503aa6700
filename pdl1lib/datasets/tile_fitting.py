"""Training a tile classifier from slide labels, by a rule that says which tiles get which label."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pdl1lib.cache import get_cache_path
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.errors import InputError
from pdl1lib.models import hardware
from pdl1lib.models.store import compute_weights_digest
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.tile_training import UNUSED, predict_tile_probabilities, train_tile_model
from pdl1lib.models.trainer import UNLABELED, TrainingConfig
from pdl1lib.stats import compute_auc

SlideLabeler = Callable[[np.ndarray, int], np.ndarray]
"""From one slide's tile probabilities (n,) and its label to targets (n,): 0, 1, UNLABELED or UNUSED."""


def train_tile_classifier(
    backbone: str,
    train: BagDataset,
    val: BagDataset,
    config: TrainingConfig,
    labeler: SlideLabeler,
    labeler_key: Any,
    pool: Callable[[np.ndarray], Any] = np.mean,
    uses_probabilities: bool = True,
) -> TileModel:
    """The trained model, with its learning curve in `history`.

    `labeler_key` identifies `labeler` in the cache; with None, no checkpoint is read or kept. `pool` turns a
    validation slide's tile probabilities into its score.
    """
    if not train.has_pixels:
        raise InputError(
            "This method trains on pixels, and the slide table lists feature files. "
            "Set `method` to ridge, transmil, clam, attention_mil or mean_logistic."
        )
    train_tiles, val_tiles = train.load_tiles(), val.load_tiles()

    def label_epoch(teacher: TileModel | None, generator: np.random.Generator) -> np.ndarray:
        if teacher is None or not uses_probabilities:  # an untrained teacher's output is constant
            probabilities = generator.random(len(train_tiles))
        else:
            probabilities = predict_tile_probabilities(teacher, train_tiles, config.precision)[:, 1]
        slides = zip(train_tiles.split_by_slide(probabilities), train.labels.tolist(), strict=True)
        targets = np.concatenate([_validate_targets(labeler(values, label), len(values)) for values, label in slides])
        if not (targets >= 0).any():
            raise InputError("`pseudo_labeler` gave no tile the label 0 or 1, so there is nothing to train on.")
        return targets

    def compute_patient_auc(probabilities: np.ndarray) -> float:
        slides = val.slides.assign(score=[pool(values) for values in val_tiles.split_by_slide(probabilities[:, 1])])
        patients = slides.groupby("patient_id")
        return compute_auc(patients["label"].first(), patients["score"].mean(), patients.first().get("cancer_type"))

    pretrained = train.load_pretrained(backbone, classes=2)
    data = [
        [*map(split.store.get_slide_key, split.sources), split.labels, split.slides["patient_id"]]
        for split in (train, val)
    ]
    numerics = hardware.get_numerics(config.precision, training=True)
    parts = data, val.slides.get("cancer_type"), compute_weights_digest(pretrained), labeler_key, vars(config), numerics
    with tempfile.TemporaryDirectory(dir=train.store.cache) as temporary:
        cache_directory = Path(temporary) if labeler_key is None else train.store.cache
        checkpoint = get_cache_path(cache_directory, "checkpoints", *parts).with_suffix(".safetensors")
        model, history = train_tile_model(
            pretrained, train_tiles, label_epoch, config, val_tiles, compute_patient_auc, checkpoint
        )
    model.history, model.is_reproducible = pd.DataFrame(history), labeler_key is not None
    return model.cpu()


def _validate_targets(targets: Any, tile_count: int) -> np.ndarray:
    targets = np.asarray(targets)
    if targets.shape != (tile_count,) or not np.isin(targets, [0, 1, UNLABELED, UNUSED]).all():
        raise InputError(
            f"`pseudo_labeler` returned shape {targets.shape} with values such as {np.unique(targets)[:4]}; expected "
            f"shape ({tile_count},) with 0, 1, {UNLABELED} (consistency loss only) or {UNUSED} (not used)."
        )
    return targets.astype(np.int8)
