"""Bags, one for each slide, and their division into folds."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pdl1lib.datasets.streaming import SlideSource, get_table_sources
from pdl1lib.datasets.tile_store import TileStore
from pdl1lib.errors import InputError
from pdl1lib.files import fingerprint_path
from pdl1lib.params.models import RESNET34
from pdl1lib.slides import PackedTiles, TileGrid, is_feature_file, read_features
from pdl1lib.slides.quality_control import APPEARANCE_COLUMNS

if TYPE_CHECKING:
    from pdl1lib.models.tile_model import TileModel


@dataclass(frozen=True, eq=False)
class Bag:
    """One slide's tiles. It has no label."""

    slide_id: str
    features: np.ndarray
    """float32 (n, feature_dim)."""
    grid: TileGrid


@dataclass(frozen=True, eq=False, repr=False)
class BagDataset:
    """A sequence of bags. Features are extracted when first needed, and then read from the cache."""

    slides: pd.DataFrame
    """One row a bag: slide_id, patient_id, path, mpp, label, expression, n_tiles and the slide table's columns."""
    store: TileStore
    encoder: str = RESNET34
    """The pretrained encoder, for methods that name none."""
    precision: str = "auto"
    seed: int = 0
    label_rule: str = ""
    """How expression was cut, such as "tertile"."""
    tile_model: "TileModel | None" = None
    """Gives the features in place of `encoder`."""

    def __len__(self) -> int:
        return len(self.slides)

    def __getitem__(self, index: int) -> Bag:
        return Bag(self.sources[index].slide_id, *read_features(self.feature_paths[index]))

    def __iter__(self) -> Iterator[Bag]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"BagDataset({len(self)} bags, {self.labels.sum()} of them high, {self.slides['n_tiles'].sum():,} tiles)"

    @property
    def labels(self) -> np.ndarray:
        """(len(self),): 1 for PD-L1 high and 0 for low."""
        return self.slides["label"].to_numpy()

    @cached_property
    def sources(self) -> list[SlideSource]:
        return get_table_sources(self.slides)

    @cached_property
    def has_pixels(self) -> bool:
        return not self.slides["path"].map(is_feature_file).all()

    @cached_property
    def feature_paths(self) -> list[Path]:
        return self.store.extract_features(self.get_feature_extractor(), self.sources, self.precision)

    def get_feature_extractor(self) -> "TileModel | None":
        """None if the slides are feature files."""
        return self.tile_model or (self.load_pretrained(self.encoder) if self.has_pixels else None)

    def load_pretrained(self, source: str, **options: Any) -> "TileModel":
        """A shared instance, which must not be changed. `options` are `z_score` and those of TileModel."""
        revision = fingerprint_path(Path(source)) if Path(source).is_dir() else ""
        return _load_pretrained(source, revision, self.store.tiling.tile_px, **options)

    def load_tiles(self) -> PackedTiles:
        """The pixels of all bags under one index, bag after bag."""
        from pdl1lib.models.hardware import get_device

        return PackedTiles([*map(self.store.load_pack, self.sources)], use_processes=get_device().type == "cuda")

    def select_slides(self, slides: pd.DataFrame) -> "BagDataset":
        return replace(self, slides=slides)

    def with_tile_model(self, tile_model: "TileModel | None") -> "BagDataset":
        """The same slides with the features of `tile_model`. None stands for a model of feature files."""
        if tile_model is None and self.has_pixels:
            raise InputError("This model was trained on feature files. Give it features from the same encoder.")
        return replace(self, tile_model=tile_model)


@dataclass(frozen=True)
class Fold:
    index: int
    bags: BagDataset
    """Every slide of the study, with its `split` in this fold."""

    @property
    def slides(self) -> pd.DataFrame:
        return self.bags.slides

    @property
    def train(self) -> BagDataset:
        return self.get_split("train")

    @property
    def val(self) -> BagDataset:
        return self.get_split("val")

    @property
    def test(self) -> BagDataset:
        return self.get_split("test")

    def get_split(self, split: str) -> BagDataset:
        return self.bags.select_slides(self.slides[self.slides["split"] == split])


def build_folds(bags: BagDataset, assignments: pd.DataFrame) -> list[Fold]:
    """`assignments` has fold, patient_id and split, as in folds.csv."""
    return [
        Fold(int(index), bags.select_slides(bags.slides.merge(rows[["patient_id", "split"]])))
        for index, rows in assignments.groupby("fold")
    ]


def select_usable_slides(slides: pd.DataFrame, status: pd.DataFrame) -> pd.DataFrame:
    """The rows whose `status` from `TileStore.tile_slides` is ok, with its measurements."""
    measured = status[status["status"] == "ok"].reindex(columns=["slide_id", *APPEARANCE_COLUMNS])
    return slides.rename(columns={name: f"given_{name}" for name in APPEARANCE_COLUMNS}).merge(measured, on="slide_id")


def check_both_classes(slides: pd.DataFrame, name: str) -> None:
    if (labels := sorted(set(slides["label"]))) != [0, 1]:
        found = f"only label {labels[0]}" if labels else "no label"
        raise InputError(
            f"{name} contains {found} ({len(slides)} usable slides); expected labels 0 and 1. "
            "Restore the slides that cannot be used, or add patients."
        )


@cache
def _load_pretrained(source: str, revision: str, tile_px: int, z_score: bool = False, **options: Any) -> "TileModel":
    from pdl1lib.models.encoders import load_encoder
    from pdl1lib.models.tile_model import TileModel

    return TileModel(load_encoder(source, z_score), tile_px, **options)
