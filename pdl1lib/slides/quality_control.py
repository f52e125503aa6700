"""Flags for input that a model was not trained for: another stain, non-tissue, blur, or unfamiliar features."""

from collections.abc import Iterable, Iterator, Mapping

import cv2
import numpy as np
import pandas as pd

from pdl1lib.slides import TileBatch
from pdl1lib.slides.stains import compute_eosin_fraction, measure_colors

SAMPLED_TILES = 24
APPEARANCE_COLUMNS = ["n_tiles", "eosin", "sharpness", "non_he_fraction", "gradient_ratio"]
# A slide is flagged below this fraction of the value in the model's card.
RELATIVE_LIMITS = {
    "eosin": (0.25, "not stained like the H&E training slides"),
    "sharpness": (0.4, "blurred"),
    "n_tiles": (0.5, "too little tissue"),
}
MIN_HE_EOSIN = 0.3  # a model whose training slides have less was not trained on H&E
MAX_NON_HE_FRACTION = 0.4
MAX_GRADIENT_RATIO, GRADIENT_RATIO_MARGIN = 0.775, 0.02
NOISE_FLAG = "texture of noise, not tissue"
# Measure, accepted interval, and the flag outside it.
IHC_LIMITS = [
    ("chroma", 6, np.inf, "greyscale"),
    ("blue_fraction", 0.01, 1, "no haematoxylin counterstain"),
    ("eosin", 0, 0.1, "colours unlike DAB IHC"),
    ("green_fraction", 0, 0.04, "colours unlike DAB IHC"),
    ("black_fraction", 0, 0.05, "too dark for brightfield"),
    ("background_density", 0, 0.4, "too dark for brightfield"),
    ("contrast", 4, np.inf, "no texture"),
    ("gradient_ratio", 0, MAX_GRADIENT_RATIO, NOISE_FLAG),
]


class TileSampler:
    """Notes which tiles arrive as they stream past, and keeps an even sample of them."""

    def __init__(self, tiles: int) -> None:
        self._step = max(1, tiles // SAMPLED_TILES)
        self._sample: list[np.ndarray] = []
        self.indices: list[int] = []

    def watch(self, batches: Iterable[TileBatch]) -> Iterator[TileBatch]:
        for batch in batches:
            first = -len(self.indices) % self._step
            self._sample.append(batch.pixels[first :: self._step].copy())
            self.indices += batch.indices.tolist()
            yield batch

    def appearance(self) -> dict[str, float]:
        """The values of APPEARANCE_COLUMNS."""
        measures = measure_tiles(np.concatenate(self._sample)) | {"n_tiles": len(self.indices)}
        return {name: measures[name] for name in APPEARANCE_COLUMNS}


def measure_tiles(tiles: np.ndarray) -> dict[str, float]:
    """Colour and texture statistics of uint8 tiles (n, px, px, 3)."""
    stride = max(1, tiles.shape[1] // 32)
    pixels = tiles[:, ::stride, ::stride]
    textures = np.median([_measure_texture(tile) for tile in tiles], axis=0).tolist()
    texture = dict(zip(("contrast", "sharpness", "gradient_ratio"), textures, strict=True))
    return {"eosin": compute_eosin_fraction(pixels)} | measure_colors(pixels) | texture


def summarize_appearance(slides: pd.DataFrame) -> dict[str, float]:
    """For a model's card: an extreme quantile of each measure over the training slides."""
    quantiles = {"eosin": 0.05, "sharpness": 0.05, "gradient_ratio": 0.95}
    measured = slides.reindex(columns=list(quantiles)).dropna(axis=1, how="all")
    summary = {name: float(measured[name].quantile(quantiles[name])) for name in measured}
    # Tile counts have a long lower tail, of which a small cohort shows little.
    return summary | {"n_tiles": float(slides["n_tiles"].quantile(0.05)) / 2}


def flag_appearance(appearance: Mapping[str, float], training: Mapping[str, float]) -> list[str]:
    """`training` is the card's `summarize_appearance`. A measure that `appearance` lacks raises no flag."""
    reasons = [
        reason
        for name, (fraction, reason) in RELATIVE_LIMITS.items()
        if appearance.get(name, np.nan) < fraction * training.get(name, 0)
    ]
    if training.get("eosin", 1) >= MIN_HE_EOSIN and appearance.get("non_he_fraction", 0) > MAX_NON_HE_FRACTION:
        reasons.append(RELATIVE_LIMITS["eosin"][1])
    # Tiles of very few pixels make tissue itself resemble noise.
    max_gradient_ratio = max(MAX_GRADIENT_RATIO, training.get("gradient_ratio", 0) + GRADIENT_RATIO_MARGIN)
    if appearance.get("gradient_ratio", 0) > max_gradient_ratio:
        reasons.append(NOISE_FLAG)
    return list(dict.fromkeys(reasons))


def flag_ihc_patches(patches: np.ndarray) -> list[str]:
    """Why uint8 patches (n, px, px, 3) do not look like DAB IHC. A negative slide has no DAB, so none is required."""
    measures = measure_tiles(patches)
    return list(dict.fromkeys(reason for name, low, high, reason in IHC_LIMITS if not low <= measures[name] <= high))


def is_constant(features: np.ndarray) -> bool:
    """Whether all tiles (n, feature_dim) are equal, or most of them hold a single value."""
    tile_count, feature_dim = features.shape
    has_equal_tiles = tile_count > 1 and not np.ptp(features, axis=0).any()
    return has_equal_tiles or (feature_dim > 1 and bool(np.median(np.ptp(features, axis=1)) == 0))


def _measure_texture(tile: np.ndarray) -> tuple[float, float, float]:
    """Contrast, sharpness and gradient ratio.

    Sharpness is fine detail relative to contrast, so that a pale stain does not read as blur. The gradient ratio is
    Geary's: mean absolute gradient over its root mean square. It is 0.80 for Gaussian noise of any spectrum, and lower
    for tissue, whose edges are sparse.
    """
    grey = cv2.cvtColor(tile, cv2.COLOR_RGB2GRAY)
    detail, contrast = (cv2.meanStdDev(image)[1].item() for image in (cv2.Laplacian(grey, cv2.CV_16S), grey))
    mean, deviation = (value.item() for value in cv2.meanStdDev(cv2.absdiff(grey[1:], grey[:-1])))
    return contrast, detail / max(contrast, 1), mean / max(np.hypot(mean, deviation), 1e-6)
