"""Slides through the reader and the engine."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pdl1lib.errors import SlideError
from pdl1lib.names import derive_slide_ids
from pdl1lib.slides import Slide, TileGrid, is_feature_file, open_slide, read_features, read_tiles
from pdl1lib.slides.feature_source import FeatureSource, describe_mismatch, read_feature_source
from pdl1lib.slides.quality_control import TileSampler

if TYPE_CHECKING:
    from pdl1lib.models.engine import Engine

CALIBRATION_TILES = 16
SLIDES_PER_GPU, MAX_CONCURRENT_SLIDES = 4, 8


@dataclass(frozen=True)
class SlideSource:
    slide_id: str
    path: Path
    mpp: float | None = None

    @classmethod
    def from_input(cls, slide: Slide | Path | str, mpp: float | None = None) -> "SlideSource":
        if isinstance(slide, Slide):
            return cls.from_input(slide.path, mpp or (slide.mpp if slide.has_coords else None))
        return get_path_sources([Path(slide).expanduser().absolute()], mpp)[0]

    def open(self) -> Slide:
        return open_slide(self.path, self.mpp)


def get_table_sources(table: pd.DataFrame) -> list[SlideSource]:
    rows = zip(table["slide_id"], table["path"], table["mpp"], strict=True)
    return [SlideSource(name, Path(path), None if pd.isna(mpp) else float(mpp)) for name, path, mpp in rows]


def get_path_sources(paths: Sequence[Path], mpp: float | None) -> list[SlideSource]:
    return [SlideSource(name, Path(path), mpp) for name, path in zip(derive_slide_ids(paths), paths, strict=True)]


@dataclass
class EncodedSlide:
    source: SlideSource
    error: str | None = None
    grid: TileGrid = field(init=False)  # the tiles that could be read
    features: list[np.ndarray] = field(default_factory=list)  # one (n, width) array for each engine
    appearance: dict[str, float] = field(default_factory=dict)
    unreadable: int = 0


def encode_slides(
    sources: Iterable[SlideSource], get_grid: Callable[[SlideSource, Slide], TileGrid], engines: Sequence["Engine"]
) -> Iterator[EncodedSlide]:
    """Each slide's features, or its `error`, in order. Its tiles are read once for all engines."""
    cancelled = Event()
    encode = partial(_encode_slide, get_grid, engines, cancelled)
    if not engines[0].on_gpu:
        yield from map(encode, sources)
        return
    # A GPU finishes a slide in about the time that finding its tissue takes, so several slides are in progress.
    slide_count = min(SLIDES_PER_GPU * len(engines[0].devices), MAX_CONCURRENT_SLIDES)
    pending: deque[Future[EncodedSlide]] = deque()
    with ThreadPoolExecutor(slide_count, "pdl1-slides") as pool:
        try:
            for source in sources:
                pending.append(pool.submit(encode, source))
                if len(pending) > slide_count:
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            cancelled.set()
            pool.shutdown(cancel_futures=True)


def _encode_slide(
    get_grid: Callable[[SlideSource, Slide], TileGrid],
    engines: Sequence["Engine"],
    cancelled: Event,
    source: SlideSource,
) -> EncodedSlide:
    result, batch_size = EncodedSlide(source), max(32, *(engine.batch_size for engine in engines))
    try:
        with source.open() as slide:
            grid = get_grid(source, slide)
            for engine in engines:
                if engine.is_quantized:
                    even = np.unique(np.linspace(0, len(grid) - 1, CALIBRATION_TILES).astype(int))
                    engine.calibrate(np.concatenate([batch.pixels for batch in read_tiles(slide, grid.subset(even))]))
            features = [np.empty((len(grid), engine.feature_dim), np.float32) for engine in engines]
            sampler, filled = TileSampler(len(grid)), 0
            with closing(read_tiles(slide, grid, batch_size, engines[0].on_gpu)) as batches:
                for batch in sampler.watch(batches):
                    if cancelled.is_set():
                        raise CancelledError
                    for engine, values in zip(engines, features, strict=True):
                        values[filled : filled + len(batch.pixels)] = engine(batch.pixels)
                    filled += len(batch.pixels)
        result.features = [values[:filled] for values in features]
        result.grid, result.appearance = grid.subset(sampler.indices), sampler.appearance()
        result.unreadable = len(grid) - len(result.grid)
    except SlideError as error:
        result.error = str(error)
    return result


def read_feature_file(source: SlideSource, expected: FeatureSource) -> EncodedSlide:
    """A feature file in place of an encoded slide. `expected` describes the model's training files."""
    result = EncodedSlide(source)
    try:
        if not is_feature_file(source.path):
            encoder = expected.get("encoder", "the same encoder")
            raise SlideError(f"The model was trained on feature files. Give the slide's .h5 file from {encoder}.")
        if mismatch := describe_mismatch(read_feature_source(source.path), expected):
            raise SlideError(
                f"It was extracted with {mismatch} as in the model's training files. Extract its features again."
            )
        features, result.grid = read_features(source.path)
        result.features, result.appearance = [features], {"n_tiles": len(features)}
    except SlideError as error:
        result.error = str(error)
    return result
