"""The protocol of a method, and the base class of the built-in ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np
import pandas as pd

from pdl1lib import files
from pdl1lib.cache import get_cache_path
from pdl1lib.datasets.bags import Bag, BagDataset
from pdl1lib.datasets.fold_model import FoldModel
from pdl1lib.errors import InputError
from pdl1lib.models import hardware
from pdl1lib.models.aggregator import Aggregator
from pdl1lib.models.bag_training import LabeledBags
from pdl1lib.models.feature_distribution import fit_feature_distribution
from pdl1lib.models.store import load_module, save_module
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.base import ConfigSection, build_config
from pdl1lib.slides import read_features
from pdl1lib.stats import encode_strata

MAX_MEMORY_BYTES = 2**30  # bags stay in memory up to this total, and are read from disk beyond it
History = list[dict[str, Any]]


class FittedMethod(Protocol):
    def predict_score(self, bag: Bag) -> float:
        """From 0 to 1; higher means more likely PD-L1 high."""


class Method(Protocol):
    def fit(self, train: BagDataset, val: BagDataset) -> FittedMethod:
        """Usually returns `self`. `val` is for early stopping and for choosing hyperparameters."""


class BaseMethod(ABC):
    """A tile model, frozen or trained, followed by an aggregator. `settings` are the fields of `config_class`."""

    name: ClassVar[str]
    config_class: ClassVar[type[ConfigSection]]

    def __init__(self, **settings: Any) -> None:
        self.config: Any = build_config(self.config_class, settings, type(self).__name__)

    def __repr__(self) -> str:
        settings = self.config.model_dump(exclude_defaults=True)
        return f"{type(self).__name__}({', '.join(f'{key}={value!r}' for key, value in settings.items())})"

    @classmethod
    @abstractmethod
    def build_aggregator(cls, feature_dim: int, trim: bool = False) -> Aggregator:
        """An untrained aggregator."""

    @classmethod
    def restore_aggregator(cls, config: dict[str, Any], tile_statistics: Any = None) -> Aggregator:
        """An aggregator for the stored weights of one whose `get_config` gave `config`."""
        return cls.build_aggregator(config["width"], config["trim"])

    @abstractmethod
    def fit_tile_classifier(self, train: BagDataset, val: BagDataset) -> TileModel | None:
        """The model that gives the aggregator's features, or None for feature files."""

    def train_aggregator(self, aggregator: Aggregator, train: BagDataset, val: BagDataset) -> History:
        """Train in place, and return the learning curves. By default there is nothing to train."""
        return []

    def fit(self, train: BagDataset, val: BagDataset) -> FoldModel:
        return self.fit_aggregator(self.fit_tile_classifier(train, val), train, val)

    def fit_aggregator(self, tile_model: TileModel | None, train: BagDataset, val: BagDataset) -> FoldModel:
        return self._fit_fold_model(tile_model, train, val, self.build_aggregator, self.is_builtin)

    @property
    def is_builtin(self) -> bool:
        """False for a user's subclass or patched instance, whose results must not come from the cache."""
        return type(self).__module__.startswith("pdl1lib.") and set(vars(self)) == {"config"}

    def _fit_fold_model(
        self,
        tile_model: TileModel | None,
        train: BagDataset,
        val: BagDataset,
        build: Callable[[int], Aggregator],
        use_cache: bool,
    ) -> FoldModel:
        train, val = train.with_tile_model(tile_model), val.with_tile_model(tile_model)
        feature_dim = train[0].features.shape[1]
        data = [
            [*map(split.store.get_feature_key, split.feature_paths), split.slides["patient_id"], split.labels]
            for split in (train, val)
        ]
        settings = self.config.model_dump(exclude={"encoder", "backbone"})  # the feature keys identify the weights
        parts = data, rank_expression(train.slides), self.name, settings, train.seed, hardware.get_device().type
        stem = get_cache_path(train.store.cache, "aggregators", *parts)
        weights_path, history_path = stem.with_suffix(".safetensors"), stem.with_suffix(".json")
        if use_cache and weights_path.exists() and history_path.exists():
            aggregator, history = load_module(weights_path, lambda _: build(feature_dim)), files.read_json(history_path)
        else:
            hardware.seed_everything(train.seed)
            aggregator = build(feature_dim)
            history = self.train_aggregator(aggregator, train, val)
            if use_cache:
                files.write_json(history_path, history)
                save_module(weights_path, aggregator)
        distribution = fit_feature_distribution(train.feature_paths, train.slides["patient_id"])
        return FoldModel(tile_model, aggregator.eval(), distribution, pd.DataFrame(history))


def load_labeled_bags(bags: BagDataset, feature_dim: int, extra: Sequence[Path | None] = ()) -> LabeledBags:
    """The input of the training loops. `extra` has, for each bag, a .npy file of further features or None."""

    def load_features(index: int) -> np.ndarray:
        path = bags.feature_paths[index]
        features, extra_path = read_features(path)[0], extra[index] if extra else None
        if features.shape[1] != feature_dim:
            raise InputError(
                f"`features` in {path.name} has dimension {features.shape[1]}, and other slides have {feature_dim}. "
                "Extract all features with the same encoder."
            )
        return features if extra_path is None else np.concatenate([features, np.load(extra_path)])

    slides = bags.slides
    sample_weights = 1 / slides.groupby("patient_id")["label"].transform("size").to_numpy()
    fits_in_memory = 4 * feature_dim * slides["n_tiles"].sum() <= MAX_MEMORY_BYTES
    load = cache(load_features) if fits_in_memory else load_features
    return LabeledBags(load, bags.labels, rank_expression(slides), sample_weights)


def rank_expression(slides: pd.DataFrame) -> np.ndarray | None:
    """Regression targets, or None if a slide has no expression.

    Ranks make the table's units and outliers irrelevant. They are taken within cancer type and rescaled to the range
    of the whole table, so that every type has the same mean target.
    """
    if slides["expression"].isna().any():
        return None
    by_type = slides["expression"].groupby(encode_strata(slides.get("cancer_type"), len(slides)))
    return ((by_type.rank() - 0.5) * (len(slides) / by_type.transform("size")) + 0.5).to_numpy()
