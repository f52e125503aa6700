"""A saved TPS model, and its result for one IHC slide."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from pdl1lib.cache import compute_content_digest, get_cache_path
from pdl1lib.datasets.streaming import SlideSource
from pdl1lib.display import render_figure, render_table
from pdl1lib.errors import InputError, SlideError
from pdl1lib.figures.tps import CLASS_STYLES, ClassMap, plot_class_maps
from pdl1lib.files import make_file_stem, read_csv, replace_atomically, write_csv
from pdl1lib.ihc.tps.model import SCALES, DualScaleClassifier
from pdl1lib.ihc.tps.score import CLASSES, POSITIVE_FRACTION, TpsScore, score_slide
from pdl1lib.ihc.tps.training import KIND
from pdl1lib.inference.prediction import PREDICT_LAYOUT, tabulate_grid
from pdl1lib.inference.slide_jobs import BOOKKEEPING_COLUMNS
from pdl1lib.models import hardware
from pdl1lib.models.store import load_module, read_card
from pdl1lib.models.tile_model import TileModel
from pdl1lib.parallel import track_progress
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import Slide, TileGrid, lay_grid, rasterize_values, read_tiles, write_tile_geojson
from pdl1lib.slides.quality_control import SAMPLED_TILES, flag_ihc_patches
from pdl1lib.slides.stains import compute_eosin_fraction

MAX_EOSIN_FRACTION = 0.5  # of the stained pixels; above it a slide looks like H&E
SCORE_COLUMNS = ["slide_id", "status", *(field.name for field in fields(TpsScore)), *CLASSES]
LAYOUT = replace(
    PREDICT_LAYOUT,
    columns=[*SCORE_COLUMNS, "simulated_model", *BOOKKEEPING_COLUMNS],
    integer_columns=["tumour_patches", *CLASSES],
)


@dataclass(frozen=True, eq=False, repr=False)
class TpsPrediction:
    """`score` is the TPS in percent, and `tps` has its interval. A TPS model gives no binary call or probability."""

    source: SlideSource
    grid: TileGrid
    classes: np.ndarray
    tps: TpsScore
    simulated_model: bool
    prediction: ClassVar = None
    probability: ClassVar = None

    def __repr__(self) -> str:
        return f"TpsPrediction({self.source.slide_id!r}, {self.tps})"

    def _repr_html_(self) -> str:
        row = {key: value for key, value in self.get_row().items() if key not in CLASSES}
        return render_table("TPS", row) + (render_figure(self.plot_heatmap()) if self.grid.has_coords else "")

    @property
    def score(self) -> float:
        return self.tps.tps

    @property
    def flags(self) -> str:
        return self.tps.flags

    @property
    def status(self) -> str:
        return "review" if self.tps.review else "ok"

    @property
    def tiles(self) -> pd.DataFrame:
        """In patch order: x, y, size, class, and the positive_fraction that the class counts for."""
        table = tabulate_grid(self.grid).assign(probability=np.nan, attention=np.nan, **{"class": self.classes})
        return table.assign(positive_fraction=table["class"].map(POSITIVE_FRACTION))

    def get_row(self) -> dict[str, Any]:
        counts = {name: (self.classes == name).sum() for name in CLASSES}
        row = {"slide_id": self.source.slide_id, "status": self.status} | asdict(self.tps) | counts
        return row | {"simulated_model": self.simulated_model}

    def build_class_map(self, title: str) -> ClassMap:
        with self.source.open() as slide:
            thumbnail = slide.thumbnail(1024)
        codes = pd.Index(list(CLASS_STYLES)).get_indexer(self.classes)
        return ClassMap(title, thumbnail.pixels, rasterize_values(self.grid, codes, thumbnail), thumbnail.mpp)

    def plot_heatmap(self) -> Figure:
        """The slide beside its patches' classes."""
        figure = plot_class_maps([self.build_class_map(f"{self.source.slide_id}\n{describe_score(self.tps)}")])
        origin = "Model trained on simulated data.\n" * self.simulated_model
        figure.axes[1].set_title(f"{origin}For research, not diagnosis.", fontsize=8)
        return figure

    def write_files(self, directory: Path) -> None:
        """ID.geojson and ID.classes.png, for a slide with coordinates."""
        if not self.grid.has_coords:
            return
        stem = make_file_stem(self.source.slide_id)
        values = {"Positive share": [POSITIVE_FRACTION.get(name, math.nan) for name in self.classes]}
        with self.source.open() as slide:
            write_tile_geojson(directory / f"{stem}.geojson", slide, self.grid, values, self.classes.tolist())
        with replace_atomically(directory / f"{stem}.classes.png") as temporary:
            self.plot_heatmap().savefig(temporary, bbox_inches="tight")


class TpsModel:
    """With a `cache_directory`, a slide's patches are classified only once."""

    layout = LAYOUT
    error_row: ClassVar[dict[str, Any]] = {"review": True, "flags": "not scored"}

    def __init__(self, directory: Path, cache_directory: Path | None = None) -> None:
        self.card = read_card(directory)
        if self.card["kind"] != KIND:
            raise InputError(f"{directory} is not a TPS model. Name the `tps_model` directory of a run.")
        self.tiling = Tiling(**self.card["tiling"])
        paths = [directory / Path(self.card["parts"][scale]).name for scale in SCALES]
        self._networks = [load_module(path, TileModel.from_config) for path in paths]
        self._cache_directory = cache_directory
        self._classifiers: dict[str, DualScaleClassifier] = {}

    def _repr_html_(self) -> str:
        patches = f"{self.tiling.tile_um:g} µm at {self.tiling.tile_px} px"
        summary = {"backbone": self.card["backbone"], "patches": patches, "simulated": bool(self.card.get("simulated"))}
        return render_table("TPS model, for research and not for diagnosis", summary)

    def predict(self, slide: Slide | Path | str, mpp: float | None = None, precision: str = "auto") -> TpsPrediction:
        """Score an open IHC slide, or its path. `mpp` overrides the file's scale."""
        return self.predict_source(SlideSource.from_input(slide, mpp), precision)

    def predict_source(self, source: SlideSource, precision: str = "auto") -> TpsPrediction:
        with source.open() as slide:
            if compute_eosin_fraction(slide.thumbnail(512).pixels) > MAX_EOSIN_FRACTION:
                raise SlideError(f"{slide.path.name} is stained like H&E. TPS needs the DAB IHC section.")
            grid, classes = self._load_classes(slide, precision)
            sample = grid.subset(np.arange(0, len(grid), max(1, len(grid) // SAMPLED_TILES)))
            reasons = flag_ihc_patches(np.concatenate([batch.pixels for batch in read_tiles(slide, sample)]))
        score = score_slide(classes, grid.coords // grid.step_level0, self.card["min_tumour_patches"])
        if reasons:
            score = replace(score, review=True, flags="; ".join(filter(None, [*reasons, score.flags])))
        return TpsPrediction(source, grid, classes, score, bool(self.card.get("simulated")))

    def predict_slides(
        self, sources: Sequence[SlideSource], precision: str = "auto"
    ) -> Iterator[TpsPrediction | SlideError]:
        """For each source in order, its prediction or the reason that it has none."""
        for source in sources:
            try:
                yield self.predict_source(source, precision)
            except SlideError as error:
                yield error

    def score_slides(self, sources: Sequence[SlideSource], precision: str = "auto") -> pd.DataFrame:
        """SCORE_COLUMNS for each slide, whose status is ok, review or an error."""
        results = track_progress(self.predict_slides(sources, precision), "Scoring slides", len(sources))
        rows = [
            self.error_row | {"slide_id": source.slide_id, "status": str(result)}
            if isinstance(result, SlideError)
            else result.get_row()
            for source, result in zip(sources, results, strict=True)
        ]
        return LAYOUT.build_table(rows)[SCORE_COLUMNS].astype({"review": bool})

    def _load_classes(self, slide: Slide, precision: str) -> tuple[TileGrid, np.ndarray]:
        """The patches that could be read, and the class of each."""
        if self._cache_directory is None:
            return self._classify_patches(slide, precision)
        content = compute_content_digest(slide.path, self._cache_directory)
        parts = self.card["parts"], self.tiling, hardware.get_numerics(precision), content, slide.mpp
        stem = get_cache_path(self._cache_directory, "tps_classes", *parts)
        grid_file, classes_file = stem.with_suffix(".npz"), stem.with_suffix(".csv")
        if not (grid_file.exists() and classes_file.exists()):
            grid, classes = self._classify_patches(slide, precision)
            grid.save(grid_file)
            write_csv(classes_file, pd.DataFrame({"class": classes}))
        return TileGrid.load(grid_file), read_csv(classes_file, text=True)["class"].to_numpy(str)

    def _classify_patches(self, slide: Slide, precision: str) -> tuple[TileGrid, np.ndarray]:
        if precision not in self._classifiers:
            self._classifiers[precision] = DualScaleClassifier(self._networks[0], self._networks[1], precision)
        grid, classify = lay_grid(slide, self.tiling), self._classifiers[precision]
        batches = [(batch.indices, classify(batch.pixels)) for batch in read_tiles(slide, grid, 512)]
        indices, classes = (np.concatenate(parts) for parts in zip(*batches, strict=True))
        return grid.subset(indices), classes


def describe_score(score: Any) -> str:
    """A `TpsScore`, or a row with its fields, in a few words."""
    if math.isnan(score.tps):
        return "No tumour found"
    flag = "\n" + textwrap.fill(f"Review: {score.flags}", 42) if score.review else ""
    return f"TPS {score.tps:.1f}% ({score.tps_low:.1f} to {score.tps_high:.1f}){flag}"
