"""Picking held-out slides and tiles to look at, and grouping tiles by their features."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.stats import false_discovery_control, mannwhitneyu
from sklearn.cluster import KMeans

from pdl1lib.analysis.tile_scores import TileScores
from pdl1lib.datasets.bags import BagDataset
from pdl1lib.inference.registry import trains_tiles
from pdl1lib.slides import Thumbnail, rasterize_values, read_features
from pdl1lib.stats import compute_auc, compute_percentiles

if TYPE_CHECKING:
    from pdl1lib.inference.slide_model import SlideModel


@dataclass(frozen=True)
class TileSample:
    tiles: pd.DataFrame  # slide_id, patient_id, site, label, tile (its index in the grid) and value
    features: np.ndarray


class TileViews:
    """The held-out slides of a finished run, with their tile scores."""

    def __init__(self, bags: BagDataset, slide_scores: pd.DataFrame, scores: TileScores) -> None:
        self.bags, self.store, self.scores = bags, bags.store, scores
        self.sources = {source.slide_id: source for source in bags.sources}
        sites = bags.slides[["slide_id", "site"]].astype(object).fillna("")
        self.slides = slide_scores.astype({"flags": object}).fillna({"flags": ""}).merge(sites)

    def select_mappable_slides(self) -> pd.DataFrame:
        """The slides that have both pixels and coordinates."""
        if not self.bags.has_pixels:
            return self.slides[:0]
        return self.slides[[self.store.load_grid(self.sources[name]).has_coords for name in self.slides["slide_id"]]]

    def compute_planted_tile_auc(self) -> float | None:
        """In a simulated study: how well tile probabilities find the tiles that are mostly planted PD-L1 high."""
        from pdl1lib.simulate import planted_share

        if not (probabilities := self.scores.probabilities):
            return None
        grids = [(self.sources[name].path, self.store.load_grid(self.sources[name])) for name in probabilities]
        truth = np.concatenate([planted_share(path, grid.coords, grid.size_level0) >= 0.5 for path, grid in grids])
        return compute_auc(truth, np.concatenate(list(probabilities.values())))

    def render_maps(self, slide_id: str, max_px: int = 700) -> tuple[Thumbnail, dict[str, np.ndarray]]:
        source, values = self.sources[slide_id], {}
        if self.scores.probabilities:
            values["probability"] = self.scores.probabilities[slide_id]
        if self.scores.attention:
            values["attention_percentile"] = 100 * compute_percentiles(self.scores.attention[slide_id])
        with source.open() as slide:
            thumbnail = slide.thumbnail(max_px)
        grid = self.store.load_grid(source)
        return thumbnail, {kind: rasterize_values(grid, shown, thumbnail) for kind, shown in values.items()}

    def tabulate_tiles(self, slides: pd.DataFrame, max_tiles: int | None = None) -> pd.DataFrame:
        """slide_id, patient_id, site, label, tile and value, for at most `max_tiles` random tiles of each slide."""
        generator, tables = np.random.default_rng(0), []
        for slide in slides[["slide_id", "patient_id", "site", "label"]].to_dict("records"):
            values = self.scores.get_ranking(slide["slide_id"])
            tiles = np.sort(generator.permutation(len(values))[:max_tiles])
            tables.append(pd.DataFrame(slide | {"tile": tiles, "value": values[tiles]}))
        return pd.concat(tables, ignore_index=True)

    def select_extreme_tiles(self, label: int, count: int) -> pd.DataFrame:
        """The highest tile of `count` PD-L1-high patients, or the lowest of as many low ones."""
        slides = self.slides[self.slides["label"] == label]
        rankings = [self.scores.get_ranking(name) for name in slides["slide_id"]]
        # Attention says where the model looked, so for either class the representative tile is the most attended.
        lowest = label == 0 and bool(self.scores.probabilities)
        tiles = [values.argmin() if lowest else values.argmax() for values in rankings]
        selected = slides.assign(tile=tiles, value=[values[tile] for values, tile in zip(rankings, tiles, strict=True)])
        ordered = selected.sort_values("value" if self.scores.probabilities else "score", ascending=label == 0)
        return ordered.drop_duplicates("patient_id").head(count)[["slide_id", "patient_id", "label", "tile", "value"]]

    def read_pixels(self, tiles: pd.DataFrame) -> list[np.ndarray]:
        pairs = zip(tiles["slide_id"], tiles["tile"], strict=True)
        return [self.store.read_pixels(self.sources[name], [tile], tile_px=256)[0] for name, tile in pairs]

    def read_detail_tiles(self, slide_id: str, count: int = 12) -> list[tuple[int, int, int, np.ndarray]]:
        """The slide's highest and lowest tiles at the model's scale or finer, for the zoomable view."""
        source, order = self.sources[slide_id], np.argsort(self.scores.get_ranking(slide_id))
        count = min(count, max(1, len(order) // 10))
        grid = self.store.load_grid(source).subset(np.union1d(order[:count], order[-count:]))
        side, shown = grid.size_level0, min(grid.size_level0, max(256, grid.tile_px))
        with source.open() as slide:
            return [(x, y, side, slide.read_region(x, y, side, side, (shown, shown))) for x, y in grid.coords.tolist()]

    def sample_features(self, model: "SlideModel", fold: int, total: int) -> TileSample:
        """About `total` held-out tiles in one feature space: one fold's if the encoder was trained, else everyone's."""
        slides = self.slides[self.slides["fold"] == fold] if trains_tiles(model.method) else self.slides
        tiles = self.tabulate_tiles(slides, max(1, total // len(slides)))
        table = self.bags.slides.set_index("slide_id").loc[slides["slide_id"]].reset_index()
        paths = self.bags.select_slides(table).with_tile_model(model.fold_models[fold].tile_model).feature_paths
        selected = tiles.groupby("slide_id", sort=False)["tile"]
        parts = [read_features(path)[0][indices.to_numpy()] for path, (_, indices) in zip(paths, selected, strict=True)]
        return TileSample(tiles, np.concatenate(parts))


def select_typical_slides(slides: pd.DataFrame, count: int) -> pd.DataFrame:
    """From each class, `count` slides spread evenly over its scores, so that the choice does not flatter."""
    parts = []
    for label in (1, 0):
        ranked = slides[slides["label"] == label].sort_values("score", ascending=False)
        indices = ((np.arange(count) + 0.5) / count * len(ranked)).astype(int)
        parts.append(ranked.iloc[np.unique(indices)] if len(ranked) else ranked)
    return pd.concat(parts)


def cluster_morphotypes(sample: TileSample, count: int, seed: int) -> pd.DataFrame:
    """The tiles with their k-means `morphotype`, numbered from 1, and their `distance` from its centre."""
    unit = sample.features / np.linalg.norm(sample.features, axis=1, keepdims=True).clip(1e-9)
    distances = KMeans(min(count, len(unit)), n_init=3, random_state=seed).fit_transform(unit)
    return sample.tiles.assign(morphotype=distances.argmin(axis=1) + 1, distance=distances.min(axis=1))


def compute_enrichment(tiles: pd.DataFrame) -> pd.DataFrame:
    """Each morphotype's fraction of tiles in high and in low patients. Patients are the unit of the test."""
    fractions = pd.crosstab(tiles["patient_id"], tiles["morphotype"], normalize="index")
    is_high = tiles.groupby("patient_id")["label"].first() == 1
    high, low = fractions[is_high], fractions[~is_high]
    p = np.nan_to_num(mannwhitneyu(high, low).pvalue, nan=1)
    table = pd.DataFrame({"share_high": high.mean(), "share_low": low.mean(), "n_high": len(high), "n_low": len(low)})
    table = table.assign(p=p, q=false_discovery_control(p))
    return table.iloc[np.argsort(table["share_low"] - table["share_high"])].reset_index()
