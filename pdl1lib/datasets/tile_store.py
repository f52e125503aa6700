"""The per-slide cache: grids, training tiles and features, each named by all that it depends on."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from PIL import Image

from pdl1lib import files
from pdl1lib.cache import compute_cache_key, compute_content_digest, get_cache_path
from pdl1lib.datasets.streaming import SlideSource, encode_slides, get_table_sources
from pdl1lib.errors import InputError, SlideError
from pdl1lib.parallel import map_parallel, track_progress
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import (
    Thumbnail,
    TileGrid,
    TilePack,
    is_feature_file,
    lay_grid,
    read_features,
    read_tiles,
    write_features,
    write_pack,
)
from pdl1lib.slides.quality_control import APPEARANCE_COLUMNS, TileSampler

if TYPE_CHECKING:
    from pdl1lib.models.tile_model import TileModel

PREVIEW_PX = 320
SLIDES_PER_TASK = 8  # on a cluster: enough to repay loading the model, few enough to redo cheaply
STATUS_COLUMNS = ["slide_id", "status", "n_tiles", "unreadable_tiles", "scan_mpp", *APPEARANCE_COLUMNS[1:]]


@dataclass(frozen=True)
class TileStore:
    cache: Path
    tiling: Tiling
    scheduler: str | None = None
    _keys: dict[SlideSource, str] = field(default_factory=dict, repr=False)

    def get_slide_key(self, source: SlideSource) -> str:
        if source not in self._keys:
            content = compute_content_digest(source.path, self.cache)
            self._keys[source] = compute_cache_key("tiles", content, source.mpp, self.tiling)
        return self._keys[source]

    def get_feature_key(self, path: Path) -> str:
        """Identifies the content of a file that `extract_features` returned."""
        is_extracted = path.parent.parent == self.cache / "features"
        return f"{path.parent.name}-{path.stem}" if is_extracted else compute_content_digest(path, self.cache)

    def tile_slides(self, table: pd.DataFrame, pack: bool = False) -> pd.DataFrame:
        """Tile each slide and read every tile once. Returns a status row for each."""
        work = partial(_tile_slide, TileStore(self.cache, self.tiling), pack)
        rows = map_parallel(work, get_table_sources(table), self.scheduler)
        return pd.DataFrame(list(track_progress(rows, "Tiling", len(table))), columns=STATUS_COLUMNS)

    def load_grid(self, source: SlideSource) -> TileGrid:
        if is_feature_file(source.path):
            return read_features(source.path)[1]
        return TileGrid.load(self._ensure_file(source, "grid.npz"))

    def load_pack(self, source: SlideSource) -> TilePack:
        return TilePack(self._ensure_file(source, "tiles.pack"))

    def load_preview(self, source: SlideSource) -> Thumbnail:
        placement = files.read_json(self._ensure_file(source, "slide.json"))["preview"]
        return Thumbnail(np.asarray(Image.open(self._ensure_file(source, "preview.jpg"))), **placement)

    def read_pixels(
        self, source: SlideSource, indices: Sequence[int] | np.ndarray, tile_px: int | None = None
    ) -> np.ndarray:
        """A few tiles, uint8 (n, h, w, 3), from the slide itself: as the model sees them, or `tile_px` pixels wide."""
        with source.open() as slide:
            batches = read_tiles(
                slide, replace(self.load_grid(source).subset(indices), tile_px=tile_px or self.tiling.tile_px)
            )
            return np.concatenate([batch.pixels for batch in batches])

    def extract_features(self, model: "TileModel | None", sources: Sequence[SlideSource], precision: str) -> list[Path]:
        """The feature file of each slide, computed where the cache lacks it."""
        from pdl1lib.models import hardware, store

        if wrong := [source for source in sources if is_feature_file(source.path) != (model is None)]:
            raise InputError(f"{wrong[0].path.name}: {_describe_mismatch(model)}")
        if model is None:
            return [source.path for source in sources]
        # A cluster's workers may have other hardware than this process: one of them decides for all.
        ((device_type, dtype),) = map_parallel(hardware.get_numerics, [precision], self.scheduler)
        directory = get_cache_path(self.cache, "features", store.compute_weights_digest(model), device_type, dtype)
        missing = [
            source for source in dict.fromkeys(sources) if not self._get_feature_path(directory, source).exists()
        ]
        if missing and self.scheduler:
            store.save_module(directory / "model.safetensors", model)
            work = partial(_extract_on_worker, TileStore(self.cache, self.tiling), directory, dtype)
            tasks = [missing[start : start + SLIDES_PER_TASK] for start in range(0, len(missing), SLIDES_PER_TASK)]
            list(track_progress(map_parallel(work, tasks, self.scheduler), "Features", len(tasks), "task"))
        elif missing:
            self._write_features(model, directory, dtype, missing)
        return [self._get_feature_path(directory, source) for source in sources]

    def _write_features(self, model: "TileModel", directory: Path, dtype: str, sources: Sequence[SlideSource]) -> None:
        import torch

        from pdl1lib.models.engine import Engine

        engine = Engine(model, dtype=getattr(torch, dtype))
        results = encode_slides(sources, lambda source, _: self.load_grid(source), [engine])
        for result in track_progress(results, "Features", len(sources)):
            if result.error or result.unreadable:
                cause = result.error or "Some of its tiles can no longer be read. Copy it again."
                raise SlideError(f"Slide {result.source.slide_id} was tiled, but now fails. {cause}")
            write_features(self._get_feature_path(directory, result.source), result.features[0], result.grid)

    def _get_feature_path(self, directory: Path, source: SlideSource) -> Path:
        return directory / f"{self.get_slide_key(source)}.h5"

    def _get_directory(self, source: SlideSource) -> Path:
        return self.cache / "tiles" / self.get_slide_key(source)

    def _ensure_file(self, source: SlideSource, name: str) -> Path:
        """The cache may be deleted at any time: what is missing is made again."""
        if not (self._get_directory(source) / name).exists():
            self._write_tiles(source, pack=name == "tiles.pack")
        return self._get_directory(source) / name

    def _write_tiles(self, source: SlideSource, pack: bool) -> None:
        directory = self._get_directory(source)
        with source.open() as slide:
            grid = lay_grid(slide, self.tiling)
            sampler = TileSampler(len(grid))
            batches = sampler.watch(read_tiles(slide, grid, use_processes=True))
            if pack:
                write_pack(directory / "tiles.pack", batches)
            for _ in batches:
                pass
            preview = slide.thumbnail(PREVIEW_PX)
        grid.subset(sampler.indices).save(directory / "grid.npz")
        with files.replace_atomically(directory / "preview.jpg") as temporary:
            Image.fromarray(preview.pixels).save(temporary, quality=90)
        placement = {name: getattr(preview, name) for name in ("origin", "downsample", "mpp")}
        counts = {"unreadable_tiles": len(grid) - len(sampler.indices), "scan_mpp": grid.mpp}
        files.write_json(directory / "slide.json", sampler.appearance() | counts | {"preview": placement})


def _describe_mismatch(model: "TileModel | None") -> str:
    if model is None:
        return "This model was trained on feature files. Give it features from the same encoder, not slides."
    return "This model needs the slide itself, not a feature file."


def _tile_slide(store: TileStore, pack: bool, source: SlideSource) -> dict[str, Any]:
    try:
        if source.path == Path():
            raise SlideError("It has no path. Add one to the slide table, or set `slide_folder`.")
        if is_feature_file(source.path):
            facts = {"n_tiles": len(store.load_grid(source))}
        else:
            if pack:
                store.load_pack(source)
            facts = files.read_json(store._ensure_file(source, "slide.json"))
    except SlideError as error:
        return {"slide_id": source.slide_id, "status": str(error), "n_tiles": 0}
    return {"slide_id": source.slide_id, "status": "ok"} | facts


def _extract_on_worker(store: TileStore, directory: Path, dtype: str, sources: Sequence[SlideSource]) -> None:
    from pdl1lib.models.store import load_module
    from pdl1lib.models.tile_model import TileModel

    store._write_features(
        load_module(directory / "model.safetensors", TileModel.from_config), directory, dtype, sources
    )
