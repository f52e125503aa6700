"""The two networks of the dual-scale method: training them, and classifying patches with them."""

from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import multilabel_confusion_matrix

from pdl1lib.cache import get_cache_path
from pdl1lib.errors import InputError
from pdl1lib.ihc.tps.patches import Patches
from pdl1lib.ihc.tps.score import MACRO, MICRO
from pdl1lib.models import hardware
from pdl1lib.models.encoders import load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.store import compute_weights_digest
from pdl1lib.models.tile_model import TileModel
from pdl1lib.models.tile_training import predict_tile_probabilities, train_tile_model
from pdl1lib.models.trainer import TrainingConfig
from pdl1lib.params.models import AugmentationConfig
from pdl1lib.params.tps import TpsConfig
from pdl1lib.stats.bootstrap import divide_or_nan

SCALES = {"macro": MACRO, "micro": MICRO}
# A crop would change which cells a patch holds, and with them its class.
AUGMENTATION = AugmentationConfig(rotation=False, crop=1, brightness=0.1, contrast=0.15, saturation=0.15, hue=0.02)
VALIDATION_RATIO = 1000 / 5400  # validation patches to each training patch, as in the paper
MIN_VALIDATION_PATCHES = 50


@dataclass(frozen=True)
class TrainingResult:
    network: TileModel
    history: pd.DataFrame
    """One row an epoch, with cross_entropy and validation_loss."""


class DualScaleClassifier:
    """Classifies patches: the macro network sees all, and the micro network those that it calls TP."""

    def __init__(self, macro: TileModel, micro: TileModel, precision: str = "auto") -> None:
        self._macro, self._micro = ((network, Engine(network, precision)) for network in (macro, micro))

    def __call__(self, pixels: np.ndarray) -> np.ndarray:
        """The name in CLASSES (n,) of each uint8 patch (n, px, px, 3)."""
        classes = np.array(MACRO, "U3")[self._predict_class_indices(*self._macro, pixels)]
        if (positive := classes == "TP").any():
            classes[positive] = np.array(MICRO)[self._predict_class_indices(*self._micro, pixels[positive])]
        return classes

    @staticmethod
    def _predict_class_indices(network: TileModel, engine: Engine, pixels: np.ndarray) -> np.ndarray:
        return network.predict_probabilities(engine(pixels)).argmax(axis=1)


def select_scale_patches(patches: pd.DataFrame, scale: str, split: str) -> pd.DataFrame:
    """One side's patches that have a class at this scale, with its position in SCALES as `target`."""
    names = patches.label.str[:2] if scale == "macro" else patches.label
    targets = pd.Index(SCALES[scale]).get_indexer(names)
    return patches.assign(target=targets)[(targets >= 0) & (patches.split == split)]


def check_classes(patches: pd.DataFrame) -> None:
    """Refuse, before any training, patches from which one of the networks could not be trained."""
    for scale, names in SCALES.items():
        train, val = (set(select_scale_patches(patches, scale, split).target) for split in ("train", "val"))
        missing = [name for target, name in enumerate(names) if target not in train]
        if missing or len(val) < 2:
            lack = f"training patients have no {', '.join(missing)} patches"
            lack = lack if missing else f"validation patients have fewer than two of {', '.join(names)}"
            raise InputError(
                f"The {scale} network cannot be trained: the {lack}. Annotate more patients, "
                "check `tps.classes`, or set the `split` column. A patch needs one class over most of it."
            )


def train_scale(
    scale: str, patches: pd.DataFrame, settings: TpsConfig, seed: int, precision: str, cache_directory: Path
) -> TrainingResult:
    """Train one network on balanced patches, and keep the epoch with the lowest validation loss."""
    check_classes(patches)
    count = settings.patches_per_class if scale == "macro" else settings.micro_patches_per_class
    train = balance_classes(select_scale_patches(patches, scale, "train"), count, seed)
    val = select_scale_patches(patches, scale, "val").sample(frac=1, random_state=seed)
    val = val.groupby("target").head(max(MIN_VALIDATION_PATCHES, round(count * VALIDATION_RATIO)))

    encoder = load_encoder(settings.backbone)
    if encoder.spec.input_px is not None:
        raise InputError(f"tps.backbone: {settings.backbone} is not convolutional. Use a VGG or a ResNet.")
    hardware.seed_everything(seed)
    network = TileModel(encoder, settings.patch_px, len(SCALES[scale]), settings.dense_units, settings.dropout)
    network.freeze_early_layers(settings.trained_convolutions)
    config = TrainingConfig(
        epochs=settings.epochs,
        batch=settings.batch_size,
        learning_rate=settings.learning_rate,
        min_learning_rate=0 if settings.anneal else settings.learning_rate,
        augmentation=AUGMENTATION,
        keep_best=True,
        precision=precision,
        seed=seed,
    )

    def validation_metric(probabilities: np.ndarray) -> float:
        right = probabilities[np.arange(len(val)), val.target.to_numpy()]
        return float(pd.Series(np.log(right.clip(1e-12))).groupby(val.target.to_numpy()).mean().mean())

    used = [[Path(pack).name for pack in rows.pack] + rows.position.tolist() for rows in (train, val)]
    numerics = hardware.get_numerics(config.precision, training=True)
    parts = compute_weights_digest(network), settings.trained_convolutions, asdict(config), used, numerics
    network, history = train_tile_model(
        network,
        Patches(train),
        lambda *_: train.target.to_numpy(),
        config,
        Patches(val),
        validation_metric,
        get_cache_path(cache_directory, "tps_checkpoints", *parts).with_suffix(".safetensors"),
        f"{scale.capitalize()} network",
    )
    rows = pd.DataFrame(history)
    return TrainingResult(network, rows[["epoch", "cross_entropy"]].assign(validation_loss=-rows.validation))


def balance_classes(patches: pd.DataFrame, count: int, seed: int) -> pd.DataFrame:
    """`count` patches of each target. None is repeated until all of its class have been used."""
    shuffled = patches.sample(frac=1, random_state=seed)
    return pd.concat(rows.iloc[np.arange(count) % len(rows)] for _, rows in shuffled.groupby("target"))


def compute_patch_metrics(
    scale: str, network: TileModel, patches: pd.DataFrame, split: str, precision: str
) -> pd.DataFrame:
    """Each class against the others on one side's patches: their number, sensitivity, specificity and F1."""
    rows, names = select_scale_patches(patches, scale, split), SCALES[scale]
    counts = np.zeros((len(names), 2, 2), int)
    if len(rows):
        called = predict_tile_probabilities(network, Patches(rows), precision).argmax(axis=1)
        counts = multilabel_confusion_matrix(rows.target, called, labels=range(len(names)))
    tn, fp, fn, tp = counts.reshape(-1, 4).T
    rates = {
        "sensitivity": divide_or_nan(tp, tp + fn),
        "specificity": divide_or_nan(tn, tn + fp),
        "f1": divide_or_nan(2 * tp, 2 * tp + fp + fn),
    }
    return pd.DataFrame({"network": scale, "class": names, "patches": tp + fn} | rates)
