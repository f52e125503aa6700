"""PD-L1 IHC: DAB on the membranes of tumour cells, and in immune cells that must not be counted."""

import cv2
import numpy as np
from numpy.random import Generator

from pdl1lib.simulate.anatomy import TissueClass, generate_blob_mask, sample_map
from pdl1lib.simulate.cells import Cells, CellType
from pdl1lib.simulate.paint import (
    FIXED_POINT_BITS,
    apply_texture,
    convert_to_rgb,
    generate_ellipses,
    jitter_stain,
    render_stain_planes,
    upsample_map,
)

MPP = 0.5
# RGB absorbance of the blue counterstain, of unstained cytoplasm and collagen, and of DAB.
ABSORBANCE = np.array([(0.5, 0.47, 0.22), (0.2, 0.19, 0.15), (0.42, 0.75, 1.05)])
CYTOPLASM_DAB = 0.14  # of the membrane's
IMMUNE_CELLS = {
    CellType.MACROPHAGE: (0.85, 7.0),
    CellType.LYMPHOCYTE: (0.3, 4.0),
}  # probability of staining, radius in µm


def sample_positive_cells(
    rng: Generator, tissue_map: np.ndarray, cells: Cells, tumour_rate: np.ndarray, inflamed_fraction: float
) -> np.ndarray:
    """Mask of positive cells: tumour cells by `tumour_rate`, immune cells in `inflamed_fraction` of the tissue."""
    probability = np.where(cells.is_tumour, sample_map(tumour_rate, cells.xy), 0.0)
    inflamed = sample_map(
        generate_blob_mask(rng, tissue_map != TissueClass.BACKGROUND, inflamed_fraction, 250), cells.xy
    )
    for cell, (rate, _) in IMMUNE_CELLS.items():
        probability[inflamed & (cells.type == cell)] = rate
    return rng.random(len(probability)) < probability


def render_ihc(rng: Generator, tissue_map: np.ndarray, cells: Cells, positive: np.ndarray) -> np.ndarray:
    """uint8 (h, w, 3) at `MPP`, with per-slide stain jitter."""
    amounts = positive * rng.uniform(80, 200, len(positive))
    dab = _draw_membranes(tissue_map, cells.xy[cells.is_tumour], amounts[cells.is_tumour])
    for cell, (_, radius) in IMMUNE_CELLS.items():
        selected = positive & (cells.type == cell)
        radii = radius * rng.uniform(0.75, 1.25, (selected.sum(), 2))
        shapes = generate_ellipses(rng, cells.xy[selected], radii, cells.angle[selected], MPP)
        for shape, amount in zip(shapes, (0.7 * amounts[selected]).tolist(), strict=True):
            cv2.fillConvexPoly(dab, shape, amount, cv2.LINE_8, FIXED_POINT_BITS)
    counterstain, background = render_stain_planes(rng, tissue_map, cells, MPP)
    dab[counterstain > 85] //= 4  # nuclei stay blue
    planes = (counterstain, background, apply_texture(rng, dab, 0.28, MPP))
    return convert_to_rgb(planes, jitter_stain(rng, ABSORBANCE, strength=0.16, hue=0.03))


def _draw_membranes(tissue_map: np.ndarray, xy_um: np.ndarray, amounts: np.ndarray) -> np.ndarray:
    """The DAB plane of tumour cells. Cell bodies are the Voronoi regions of the nuclei within the epithelium."""
    epithelium = upsample_map(np.isin(tissue_map, (TissueClass.GLAND, TissueClass.SOLID)) * np.uint8(255), MPP) > 127
    if not amounts.any():
        return np.zeros(epithelium.shape, np.uint8)
    x, y = np.clip(xy_um / MPP, 0, np.array(epithelium.shape[::-1]) - 1).astype(int).T
    seeds = np.ones(epithelium.shape, np.uint8)
    seeds[y, x] = 0
    distance, cell_index = cv2.distanceTransformWithLabels(seeds, cv2.DIST_L2, 5, labelType=cv2.DIST_LABEL_PIXEL)
    amount_by_cell = np.zeros(len(x) + 1, np.uint8)
    amount_by_cell[cell_index[y, x]] = amounts
    cell_index *= epithelium & (distance < 16 / MPP)
    body = amount_by_cell.take(np.asarray(cell_index, np.int32))
    border = cv2.morphologyEx(cell_index.astype(np.uint16), cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8))
    membrane = cv2.dilate(body, np.ones((2, 2), np.uint8))
    return np.where(border > 0, membrane, cv2.convertScaleAbs(body, alpha=CYTOPLASM_DAB))
