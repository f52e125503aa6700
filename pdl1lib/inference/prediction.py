"""One slide's result under an H&E model."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pdl1lib import files
from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.display import render_figure, render_table
from pdl1lib.errors import InputError
from pdl1lib.inference.result_store import OutputLayout
from pdl1lib.inference.slide_jobs import BOOKKEEPING_COLUMNS
from pdl1lib.models.aggregator import SlideScore
from pdl1lib.slides import Thumbnail, TileGrid, is_feature_file, rasterize_values, write_tile_geojson
from pdl1lib.stats import compute_percentiles

if TYPE_CHECKING:
    from matplotlib.figure import Figure

COLUMNS = ["slide_id", "status", "score", "prediction", "probability", "flags", "n_tiles", "unreadable_tiles"]
PREDICT_LAYOUT: OutputLayout = OutputLayout(
    "predictions.csv",
    [*COLUMNS, "simulated_model", *BOOKKEEPING_COLUMNS],
    ["prediction", "n_tiles", "unreadable_tiles"],
    [".tiles.csv", ".heatmap.png", ".geojson", ".classes.png"],  # a TPS model writes the last two
)
HEATMAP_PX = 640  # about what a panel shows; Matplotlib is slow to shrink more


def tabulate_grid(grid: TileGrid) -> pd.DataFrame:
    """x, y and size of each tile in level-0 pixels; NaN for tiles without coordinates."""
    table = pd.DataFrame({"x": grid.coords[:, 0], "y": grid.coords[:, 1], "size": grid.size_level0})
    return table if grid.has_coords else table * np.nan


@dataclass(frozen=True, eq=False, repr=False)
class SlidePrediction:
    """`score`, `prediction`, `probability` and `flags` are those of the predictions.csv that `pdl1 predict` writes."""

    source: SlideSource
    grid: TileGrid
    slide_score: SlideScore
    score: float
    prediction: int | None
    """1 for PD-L1 high and 0 for low. None, as is `probability`, if the slide has `flags`."""
    probability: float | None
    flags: str
    """Why the slide needs review, or an empty string."""
    unreadable_tiles: int
    simulated_model: bool

    def __repr__(self) -> str:
        return f"SlidePrediction({', '.join(f'{key}={value!r}' for key, value in self.get_row().items())})"

    def _repr_html_(self) -> str:
        can_plot = self.grid.has_coords and self._get_tile_values()
        return render_table("Prediction", self.get_row()) + (render_figure(self.plot_heatmap()) if can_plot else "")

    @property
    def status(self) -> str:
        return "review" if self.flags else "ok"

    @property
    def tiles(self) -> pd.DataFrame:
        """In tile order: x, y, size, probability and attention. A column that the method does not give is NaN."""
        values = {"probability": self.slide_score.probabilities, "attention": self.slide_score.attention}
        return tabulate_grid(self.grid).assign(**{name: np.nan if one is None else one for name, one in values.items()})

    def get_row(self) -> dict[str, Any]:
        names = "status", "score", "prediction", "probability", "flags", "unreadable_tiles", "simulated_model"
        return {"slide_id": self.source.slide_id, "n_tiles": len(self.grid)} | {
            key: getattr(self, key) for key in names
        }

    def plot_heatmap(self) -> "Figure":
        """The slide beside its tile probabilities, or its attention percentiles if the method has no probabilities."""
        from pdl1lib.figures.maps import plot_heatmap

        if not (values := self._get_tile_values()):
            raise InputError("This model's method gives one score for a slide and none for its tiles.")
        (kind, shown), *_ = values.items()
        thumbnail = self._read_thumbnail()
        notes = [f"score {self.score:.2f}", self.flags and f"REVIEW: {self.flags}"]
        notes.append("model of simulated data" * self.simulated_model)
        title = f"{self.source.slide_id}\n" + "; ".join(filter(None, notes))
        return plot_heatmap(thumbnail, rasterize_values(self.grid, shown, thumbnail), kind, title)

    def write_files(self, directory: Path) -> None:
        """ID.tiles.csv and, for a slide with pixels, ID.heatmap.png and ID.geojson."""
        stem, values = files.make_file_stem(self.source.slide_id), self._get_tile_values()
        table = tabulate_grid(self.grid).dropna(axis="columns").assign(**values)
        files.write_csv(directory / f"{stem}.tiles.csv", table.rename_axis("tile").reset_index())
        if is_feature_file(self.source.path) or not values:
            return
        if self.grid.has_coords:
            with self.source.open() as slide:
                write_tile_geojson(directory / f"{stem}.geojson", slide, self.grid, values)
        with files.replace_atomically(directory / f"{stem}.heatmap.png") as temporary:
            self.plot_heatmap().savefig(temporary, dpi=150, pil_kwargs={"compress_level": 1})

    def _get_tile_values(self) -> dict[str, np.ndarray]:
        probabilities, attention = self.slide_score.probabilities, self.slide_score.attention
        values = {} if probabilities is None else {"probability": probabilities}
        return values if attention is None else values | {"attention_percentile": 100 * compute_percentiles(attention)}

    def _read_thumbnail(self) -> Thumbnail:
        """A feature file has no pixels, so its tiles are drawn on white."""
        if not is_feature_file(self.source.path):
            with self.source.open() as slide:
                return slide.thumbnail(HEATMAP_PX)
        if not self.grid.has_coords:
            raise InputError(f"{self.source.path.name} has no `coords`, so it has no heatmap. `tiles` has its values.")
        origin = self.grid.coords.min(0)
        extent = self.grid.coords.max(0) + self.grid.size_level0 - origin
        downsample = extent.max() / HEATMAP_PX
        pixels = np.full((*np.ceil(extent[::-1] / downsample).astype(int), 3), 255, np.uint8)
        return Thumbnail(pixels, tuple(origin), downsample, downsample * self.grid.mpp)
