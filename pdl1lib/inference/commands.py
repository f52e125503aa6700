"""`pdl1 predict` and `pdl1 embed`: new slides through a saved model or an encoder."""

import hashlib
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import pandas as pd

from pdl1lib import files
from pdl1lib.datasets.streaming import EncodedSlide, SlideSource, encode_slides, get_path_sources
from pdl1lib.errors import InputError, SlideError
from pdl1lib.inference.loading import load_model
from pdl1lib.inference.result_store import OutputLayout
from pdl1lib.inference.slide_jobs import BOOKKEEPING_COLUMNS, SlideJob, SlideResult, run_slide_job
from pdl1lib.models.encoders import Encoder, load_encoder
from pdl1lib.models.engine import Engine
from pdl1lib.models.store import compute_model_digest
from pdl1lib.models.tile_model import TileModel
from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import (
    lay_grid,
    write_features,
)
from pdl1lib.slides.feature_source import describe_mismatch, read_feature_source

EMBED_LAYOUT = OutputLayout(
    "slides.csv",
    ["slide_id", "status", "n_tiles", "unreadable_tiles", *BOOKKEEPING_COLUMNS],
    ["n_tiles", "unreadable_tiles"],
    [".h5"],
)


def predict(
    model_dir: Path, paths: Sequence[Path], out: Path, mpp: float | None = None, precision: str = "auto"
) -> pd.DataFrame:
    """Write each slide's row in predictions.csv, tile values, heatmap and GeoJSON. Returns the rows of `paths`."""
    model, digest = load_model(model_dir), compute_model_digest(Path(model_dir))

    def compute_results(pending: Sequence[SlideSource]) -> Iterator[SlideResult]:
        for result in model.predict_slides(pending, precision):
            if isinstance(result, SlideError):
                yield SlideResult(model.error_row | {"status": str(result)})
            else:
                yield SlideResult(result.get_row(), result.write_files)

    job = SlideJob("Scoring", model.layout, digest, precision, compute_results)
    return run_slide_job(job, get_path_sources(paths, mpp), Path(out))


def embed(
    paths: Sequence[Path],
    out: Path,
    encoder: str,
    tiling: Tiling,
    mpp: float | None = None,
    precision: str = "auto",
) -> pd.DataFrame:
    """Write `<slide_id>.h5` for each slide and its row in slides.csv. Returns the rows of `paths`."""
    sources = get_path_sources(paths, mpp)
    model = TileModel(load_encoder(encoder), tiling.tile_px)
    attributes = {"encoder": model.encoder.spec.source, "weights_digest": _compute_weights_digest(model.encoder)}

    def write_feature_file(encoded: EncodedSlide, directory: Path) -> None:
        path = directory / f"{files.make_file_stem(encoded.source.slide_id)}.h5"
        with encoded.source.open() as slide:
            write_features(path, encoded.features[0], encoded.grid, slide, **attributes, precision=precision)

    def compute_results(pending: Sequence[SlideSource]) -> Iterator[SlideResult]:
        for encoded in encode_slides(pending, lambda _, slide: lay_grid(slide, tiling), [Engine(model, precision)]):
            if encoded.error:
                yield SlideResult({"status": encoded.error, "n_tiles": 0, "unreadable_tiles": encoded.unreadable})
            else:
                row = {"status": "ok", "n_tiles": len(encoded.grid), "unreadable_tiles": encoded.unreadable}
                yield SlideResult(row, partial(write_feature_file, encoded))

    def check_legacy_files(legacy_paths: Sequence[Path]) -> None:
        expected = attributes | {"tile_um": tiling.tile_um, "tile_px": tiling.tile_px}
        for path in legacy_paths:
            if mismatch := describe_mismatch(read_feature_source(path), expected):
                raise InputError(
                    f"{path} was extracted with {mismatch}. Use another --out, or give its slide too to replace it."
                )

    model_digest = files.compute_digest(attributes["weights_digest"], tiling)
    job = SlideJob("Embedding", EMBED_LAYOUT, model_digest, precision, compute_results, check_legacy_files)
    return run_slide_job(job, sources, Path(out))


def _compute_weights_digest(encoder: Encoder) -> str:
    """Independent of the encoder's name and of the order in which its library registers parameters."""
    hashes = sorted(hashlib.sha256(weight.detach().numpy().tobytes()).hexdigest() for weight in encoder.parameters())
    return files.compute_digest(hashes, encoder.spec.mean, encoder.spec.std)[:12]
