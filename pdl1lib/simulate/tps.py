"""IHC slides whose TPS is counted from their cells, and the region annotations that go with them."""

from pathlib import Path
from typing import Any

import cv2
import numpy as np
import pandas as pd
import shapely
from numpy.random import Generator

from pdl1lib.files import check_format, read_json, write_json
from pdl1lib.params.simulation import Simulation
from pdl1lib.simulate.anatomy import (
    MAP_UM,
    TissueClass,
    add_solid_tumor,
    generate_blob_mask,
    generate_smooth_noise,
    generate_tissue_map,
)
from pdl1lib.simulate.cells import Cells, generate_cells
from pdl1lib.simulate.ihc import MPP, render_ihc, sample_positive_cells
from pdl1lib.simulate.pyramid import write_pyramid

FORMAT_VERSION = 1
PATCH_UM = 64
ANNOTATION_UM = 8  # width of the squares that regions are made of
MIN_TUMOUR_CELLS = 6  # per patch, for a tumour class
MIN_IMMUNE_CELLS = 2  # positive ones per patch, for class IP
# Quantiles of the intended TPS: 35% of slides at 0, 5% below 1, 35% from 1 to 50 and 25% above.
TPS_QUANTILES = {0: 0, 0.35: 0, 0.4: 1, 0.5: 6, 0.6: 17, 0.75: 50, 1: 100}


def plan_tps_slides(settings: Simulation) -> pd.DataFrame:
    """One row per slide: its id, seed, intended TPS and whether it is annotated.

    The two groups draw from separate streams, so the size of one does not change the other.
    """
    groups = []
    for stream, (prefix, count) in enumerate({"ANN": settings.tps_annotated, "TPS": settings.tps_scored}.items()):
        rng = np.random.default_rng([settings.seed, 2 + stream])
        rank = (rng.permutation(count) + rng.uniform(size=count)) / max(count, 1)
        if prefix == "ANN":  # slides chosen for annotation are mostly positive ones
            rank = 0.25 + 0.75 * rank
        columns = {
            "slide_id": [f"{prefix}-{number + 1:04d}" for number in range(count)],
            "seed": rng.integers(2**63, size=count),
            "intended": np.interp(rank, list(TPS_QUANTILES), list(TPS_QUANTILES.values())),
            "annotated": prefix == "ANN",
        }
        groups.append(pd.DataFrame(columns))
    return pd.concat([group for group in groups if len(group)], ignore_index=True)


def simulate_tps_slide(path: Path, seed: int, intended: float, patches: int, annotated: bool) -> float:
    """Write the slide, unless it exists, with its counts and any .geojson beside it. Returns the true TPS."""
    truth = path.with_suffix(".truth.json")
    if not path.exists():
        rng = np.random.default_rng(seed)
        tissue = generate_tissue_map(rng, patches * PATCH_UM**2, lymphoid=rng.uniform(0.15, 0.35), glandular=0.5)
        tissue_map = add_solid_tumor(rng, tissue, rng.uniform(0.4, 0.7))
        cells = generate_cells(rng, tissue_map)
        rates = _generate_positive_rates(rng, tissue_map, intended / 100)
        positive = sample_positive_cells(rng, tissue_map, cells, rates, inflamed_fraction=rng.uniform(0.2, 0.8))
        tumour = positive[cells.is_tumour]
        write_json(truth, {"format": FORMAT_VERSION, "tumour_cells": len(tumour), "positive": tumour.sum()})
        if annotated:
            write_json(path.with_suffix(".geojson"), _build_annotations(tissue_map, cells, positive))
        write_pyramid(path, render_ihc(rng, tissue_map, cells, positive), MPP)
    counts = read_json(truth)
    check_format(truth, counts["format"], FORMAT_VERSION)
    return 100 * counts["positive"] / counts["tumour_cells"]


def _generate_positive_rates(rng: Generator, tissue_map: np.ndarray, fraction: float) -> np.ndarray:
    """A map of the probability that a tumour cell is positive: foci of mixed positive and negative cells."""
    typical = rng.uniform(max(fraction, 0.3), 1)
    foci = generate_blob_mask(rng, np.isin(tissue_map, (TissueClass.GLAND, TissueClass.SOLID)), fraction / typical, 220)
    deviation = 0.6 * min(typical, 1 - typical)
    return foci * np.clip(typical + deviation * generate_smooth_noise(rng, tissue_map.shape, 150 / MAP_UM), 0.1, 1)


def _build_annotations(tissue_map: np.ndarray, cells: Cells, positive: np.ndarray) -> dict[str, Any]:
    """QuPath GeoJSON in which each point has the class of the cells in a patch centred on it."""
    step, window = round(ANNOTATION_UM / MAP_UM), round(PATCH_UM / ANNOTATION_UM) + 1
    tissue = cv2.dilate(tissue_map[::step, ::step], np.ones((window, window), np.uint8)) != TissueClass.BACKGROUND
    edges = [np.arange(size + 1) * ANNOTATION_UM for size in tissue.shape]
    kernel = np.array([0.5, *[1] * (window - 2), 0.5])  # an odd number of squares, one patch wide

    def count_per_patch(selected: np.ndarray) -> np.ndarray:
        counts = np.histogram2d(cells.xy[selected, 1], cells.xy[selected, 0], edges)[0]
        return cv2.sepFilter2D(counts, -1, kernel, kernel, borderType=cv2.BORDER_CONSTANT)

    tumour = count_per_patch(cells.is_tumour)
    # The nearest of the classes' positive fractions: 0, 0.25, 0.5 and 1.
    grade = np.digitize(count_per_patch(cells.is_tumour & positive) / np.maximum(tumour, 1), (0.125, 0.375, 0.75))
    immune = count_per_patch(cells.is_immune & positive) >= MIN_IMMUNE_CELLS
    names = np.where(
        tumour >= MIN_TUMOUR_CELLS, np.array(["TN", "TP3", "TP2", "TP1"])[grade], np.where(immune, "IP", "OT")
    )
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(_convert_mask_to_geometry(tissue & (names == name))),
            "properties": {"objectType": "annotation", "classification": {"name": name}},
        }
        for name in np.unique(names[tissue]).tolist()
    ]
    return {"type": "FeatureCollection", "features": features}


def _convert_mask_to_geometry(mask: np.ndarray) -> shapely.Geometry:
    """The mask's squares as one shape in level-0 pixels, joined from its horizontal runs."""
    rows, columns = np.nonzero(np.diff(mask, axis=1, prepend=False, append=False))
    runs = np.array([columns[::2], rows[::2], columns[1::2], rows[::2] + 1]) * ANNOTATION_UM / MPP
    return shapely.union_all(shapely.box(*runs)).simplify(0)
