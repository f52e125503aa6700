"""The training loop for tile models. Each method supplies the tiles' targets for each epoch."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import numpy as np

from pdl1lib.errors import CollapseError
from pdl1lib.models import cuda, hardware
from pdl1lib.models.engine import Engine
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.trainer import Trainer, TrainingConfig, compute_class_weights
from pdl1lib.parallel import prefetch_items, track_progress

UNUSED = -2
MIN_PROBABILITY_STD = 1e-3


class TileDataset(Protocol):
    def __len__(self) -> int: ...

    def read(self, indices: np.ndarray) -> np.ndarray:
        """Pixels, uint8 (n, h, w, 3)."""


# Called before each epoch with the teacher (None before any training) and a seeded generator.
EpochLabeler = Callable[[TileModel | None, np.random.Generator], np.ndarray]
# From the validation tiles' class probabilities (n, classes) to one number; higher is better.
ValidationMetric = Callable[[np.ndarray], float]


def train_tile_model(
    model: TileModel,
    tiles: TileDataset,
    assign_targets: EpochLabeler,
    config: TrainingConfig,
    validation: TileDataset,
    validation_metric: ValidationMetric,
    checkpoint: Path,
    title: str = "Training",
) -> tuple[TileModel, list[dict[str, float]]]:
    """Train from `model` and return the teacher and one history row per epoch.

    `checkpoint` is rewritten after each epoch and resumed from if it exists, with the same result as an
    uninterrupted training. Its name must therefore depend on all the other arguments.
    """
    trainer = Trainer(model, config)
    if checkpoint.exists():
        trainer.restore(checkpoint)
    for epoch in range(len(trainer.history), config.epochs):
        _check_collapse(trainer.history, is_final=False)
        hardware.seed_everything(config.seed, epoch)
        generator = np.random.default_rng([config.seed, epoch])
        targets = assign_targets(trainer.teacher if epoch else None, generator)
        order = generator.permutation(np.flatnonzero(targets != UNUSED))
        steps = np.array_split(order, math.ceil(len(order) / config.batch))
        uploaded = prefetch_items(
            cuda.upload_pixels(pixels, trainer.device) for pixels in prefetch_items(map(tiles.read, steps))
        )
        batches = zip(uploaded, (targets[indices] for indices in steps), strict=True)
        tracked = track_progress(batches, f"{title}, epoch {epoch + 1}/{config.epochs}", len(steps), "step")
        row = trainer.run_epoch(tracked, len(steps), compute_class_weights(targets, model.options["classes"]))
        probabilities = predict_tile_probabilities(trainer.teacher, validation, config.precision)
        trainer.end_epoch(
            row | {"validation": validation_metric(probabilities), "spread": float(probabilities.std(0).max())}
        )
        trainer.save(checkpoint)
    get_selected_model, selected_epoch = trainer.get_selected_model()
    _check_collapse(trainer.history[: selected_epoch + 1], is_final=True)
    return get_selected_model, trainer.history


def predict_tile_probabilities(model: TileModel, tiles: TileDataset, precision: str = "auto") -> np.ndarray:
    """Class probabilities (n, classes) of every tile, unaugmented."""
    engine = Engine(model, precision)
    batch_size = max(engine.batch_size * (4 if engine.on_gpu else 1), 64)
    get_selected_model = np.empty((len(tiles), model.options["classes"]))
    starts = range(0, len(tiles), batch_size)
    batches = prefetch_items(tiles.read(np.arange(start, min(start + batch_size, len(tiles)))) for start in starts)
    encoded = track_progress(engine.encode_batches(batches), "Scoring tiles", len(starts), "batch")
    for start, features in zip(starts, encoded, strict=True):
        get_selected_model[start : start + batch_size] = model.predict_probabilities(features)
    return get_selected_model


def _check_collapse(history: list[dict[str, float]], is_final: bool) -> None:
    """An untrained model is constant, so raise only for three consecutive constant epochs or a constant result."""
    recent = history[-1:] if is_final else history[-3:]
    if (is_final or len(recent) == 3) and all(row["spread"] < MIN_PROBABILITY_STD for row in recent):
        raise CollapseError(
            f"The tile model has collapsed to a constant: after epoch {len(history)} its probabilities on "
            f"validation tiles have a standard deviation of {history[-1]['spread']:.1g}. Lower the consistency "
            "weight or the learning rate, train for more steps, or check that the labels belong to these slides."
        )
