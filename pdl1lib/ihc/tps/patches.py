"""Labelled training patches, cut from annotated slides or taken from class directories."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import pandas as pd
import shapely

from pdl1lib.cache import compute_content_digest, get_cache_path
from pdl1lib.errors import InputError
from pdl1lib.files import read_csv, write_csv
from pdl1lib.ihc.annotations import read_annotations
from pdl1lib.ihc.tps.cohort import parse_class_names
from pdl1lib.ihc.tps.score import MACRO, MICRO
from pdl1lib.params.tiling import Tiling
from pdl1lib.params.tps import TpsConfig
from pdl1lib.slides import Slide, TileGrid, TilePack, lay_grid, open_slide, read_tiles, write_pack

PROBES = 5  # points along a patch's side at which the regions are looked up
MAX_PATCHES_PER_CLASS = 500  # from one slide, so that one large resection does not stand for everyone
OVERHANG = 0.1  # how far a region may reach beyond its slide, as a fraction of the slide's side


class Patches:
    """The patches of a table with the columns `pack` and `position`, as the training loop reads them."""

    def __init__(self, table: pd.DataFrame) -> None:
        self._pack, paths = pd.factorize(table["pack"])
        self._packs = [TilePack(Path(path)) for path in paths]
        self._position = table["position"].to_numpy()

    def __len__(self) -> int:
        return len(self._pack)

    def read(self, positions: np.ndarray) -> np.ndarray:
        """uint8 (n, px, px, 3)."""
        return np.concatenate([self._packs[self._pack[row]].read(self._position[[row]]) for row in positions])


def get_patch_tiling(settings: TpsConfig) -> Tiling:
    return Tiling(tile_um=settings.patch_um, tile_px=settings.patch_px, tissue="ihc")


def label_patches(grid: TileGrid, regions: Mapping[str, list[shapely.Geometry]]) -> np.ndarray:
    """Each patch's class (n,): the one that covers most of it, or "" if none does or two overlap there.

    A positive patch is TP1, TP2 or TP3 where one of those covers most of it, and otherwise TP.
    """
    offsets = (np.arange(PROBES) + 0.5) * grid.size_level0 / PROBES
    x, y = grid.coords[:, 0, None, None] + offsets, grid.coords[:, 1, None, None] + offsets[:, None]
    inside = {name: np.zeros((len(grid), PROBES, PROBES), bool) for name in (*MACRO, *MICRO)}
    for name, shapes in regions.items():
        inside[name] = shapely.intersects_xy(shapely.union_all(shapes), x, y)
    for name in MICRO:
        inside["TP"] |= inside[name]

    def sole_majority(names: tuple[str, ...], otherwise: str) -> np.ndarray:
        most = np.array([inside[name].mean(axis=(1, 2)) > 0.5 for name in names])
        return np.where(most.sum(axis=0) == 1, np.array(names)[most.argmax(axis=0)], otherwise)

    macro = sole_majority(MACRO, "")
    return np.where(macro == "TP", sole_majority(MICRO, "TP"), macro)


def cut_patches(path: Path, mpp: float | None, source: Path | str, settings: TpsConfig, cache: Path) -> pd.DataFrame:
    """label, pack and position of the patches of a slide, or of a directory of patches.

    `source` is the slide's annotation file, or the class of everything in the directory.
    """
    tiling = get_patch_tiling(settings)
    described = compute_content_digest(source, cache) if isinstance(source, Path) else source
    stem = get_cache_path(
        cache, "tps_patches", compute_content_digest(path, cache), mpp, described, tiling, settings.classes
    )
    pack, labels_file = stem.with_suffix(".pack"), stem.with_suffix(".csv")
    if not (pack.exists() and labels_file.exists()):
        with open_slide(path, mpp) as slide:
            grid = lay_grid(slide, tiling)
            if isinstance(source, Path):
                grid, labels = _subsample_patches(grid, label_patches(grid, _read_regions(source, slide, settings)))
            else:
                labels = np.full(len(grid), source)
            write_pack(pack, read_tiles(slide, grid) if len(grid) else [])
        write_csv(labels_file, pd.DataFrame({"label": labels[TilePack(pack).indices]}))
    table = read_csv(labels_file, text=True)
    return table.assign(pack=str(pack), position=np.arange(len(table)))


def _read_regions(path: Path, slide: Slide, settings: TpsConfig) -> dict[str, list[shapely.Geometry]]:
    drawn = read_annotations(path, slide.bounds[:2])
    regions = defaultdict(list)
    for name, label in parse_class_names(drawn, settings.classes, path).items():
        if (np.array(drawn[name].bounds[2:]) > (1 + OVERHANG) * np.array(slide.dimensions)).any():
            raise InputError(
                f"{path}: the region '{name}' lies beyond {slide.path.name}. "
                "Check that the file belongs to this slide and is in its full-size pixels."
            )
        regions[label].append(drawn[name])
    return regions


def _subsample_patches(grid: TileGrid, labels: np.ndarray) -> tuple[TileGrid, np.ndarray]:
    """The labelled patches, or of a large class an even spread of them."""
    kept = np.zeros(len(grid), bool)
    for name in (*MACRO, *MICRO):
        found = np.flatnonzero(labels == name)
        kept[found[np.linspace(0, len(found) - 1, min(len(found), MAX_PATCHES_PER_CLASS)).round().astype(int)]] = True
    return grid.subset(kept), labels[kept]
