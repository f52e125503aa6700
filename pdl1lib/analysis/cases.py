"""Held-out patients in pictures, for a pathologist to go through in the report."""

from collections.abc import Callable
from pathlib import Path

import matplotlib as mpl
import numpy as np
import pandas as pd
from PIL import Image

from pdl1lib import files
from pdl1lib.analysis.tile_views import TileViews
from pdl1lib.figures.maps import COLOR_SCALES, convert_to_greyscale
from pdl1lib.inference.slide_model import SlideModel
from pdl1lib.slides import rasterize_values

TOP_TILES, TILE_PX = 4, 160


def build_cases(
    views: TileViews, model: SlideModel, predictions: pd.DataFrame, image_count: int, get_path: Callable[[str], Path]
) -> pd.DataFrame:
    """The test patients, confident errors first. Images of the first `image_count` are written to `get_path(name)`."""
    patients = predictions.query("split == 'test'")
    slides = views.slides
    flags = slides.groupby("patient_id")["flags"].agg(lambda each: "; ".join(sorted(set(each) - {""})))
    largest = slides.sort_values("n_tiles").groupby("patient_id")["slide_id"].last()
    thresholds = np.array([calibrator.threshold for calibrator in model.calibrators])
    margin = patients["score"] - (thresholds[patients["fold"]] if patients["fold"].nunique() > 1 else model.threshold)
    cases = patients[["patient_id", "label", "score", "prediction"]].assign(
        slide_id=patients["patient_id"].map(largest),
        flags=patients["patient_id"].map(flags),
        wrong=patients["label"] != patients["prediction"],
        miss=margin.where(patients["label"] == 0, -margin),
    )
    cases = cases.sort_values(["wrong", "miss"], ascending=False, ignore_index=True).drop(columns=["wrong", "miss"])
    for number, slide_id in enumerate(cases["slide_id"][: image_count if views.bags.has_pixels else 0]):
        for column, pixels in _render_images(views, slide_id).items():
            name = f"cases/{number}-{column}.jpg"
            with files.replace_atomically(get_path(name)) as temporary:
                Image.fromarray(pixels).save(temporary, quality=85)
            cases.loc[number, column] = name
    return cases.assign(shows=views.scores.name)


def _render_images(views: TileViews, slide_id: str) -> dict[str, np.ndarray]:
    source, values = views.sources[slide_id], views.scores.get_ranking(slide_id)
    preview = views.store.load_preview(source)
    heat = rasterize_values(views.store.load_grid(source), values, preview)
    colours = mpl.colormaps[COLOR_SCALES["probability" if views.scores.probabilities else "attention_percentile"][1]]
    grey = convert_to_greyscale(preview.pixels)
    blended = (0.3 * grey + 0.7 * colours(heat, bytes=True)[..., :3]).astype(np.uint8)
    top = views.store.read_pixels(source, np.argsort(-values)[:TOP_TILES], TILE_PX)
    return {
        "he": preview.pixels,
        "heatmap": np.where(np.isnan(heat)[..., None], grey, blended),
        "tiles": np.hstack(list(top)),
    }
