"""The tissue class map of a section, from which both stains are rendered."""

from enum import IntEnum

import cv2
import numpy as np
from numpy.random import Generator

MAP_UM = 2.0  # width of a map pixel
GLAND_WALL_UM = 19


class TissueClass(IntEnum):
    BACKGROUND = 0
    STROMA = 1
    GLAND = 2
    LUMEN = 3
    LYMPHOID = 4
    SOLID = 5
    """Sheets of pleomorphic tumour with infiltrating lymphocytes: the PD-L1-high morphology."""


def generate_smooth_noise(rng: Generator, shape: tuple[int, ...], feature_px: float) -> np.ndarray:
    """float32 noise of about unit variance, whose blobs are about `feature_px` across."""
    step = feature_px / 3
    coarse = rng.standard_normal((int(shape[0] / step) + 12, int(shape[1] / step) + 12), dtype=np.float32)
    coarse = cv2.GaussianBlur(coarse, (0, 0), 1.2)[4:-4, 4:-4] * 4.25
    return cv2.resize(coarse, None, fx=step, fy=step, interpolation=cv2.INTER_CUBIC)[: shape[0], : shape[1]]


def generate_blob_mask(rng: Generator, within: np.ndarray, fraction: float, size_um: float) -> np.ndarray:
    """A mask of irregular regions about `size_um` across, which cover `fraction` of the mask `within`."""
    field = generate_smooth_noise(rng, within.shape, size_um / MAP_UM)
    field += 0.12 * generate_smooth_noise(rng, within.shape, size_um / MAP_UM / 5)
    return _select_top_fraction(field, within, fraction)


def generate_tissue_map(rng: Generator, area_um2: float, lymphoid: float, glandular: float) -> np.ndarray:
    """A uint8 `TissueClass` map: stroma on background, with tissue fractions `lymphoid` and `glandular`."""
    tissue = _generate_tissue_mask(rng, area_um2)
    tissue_map = tissue.astype(np.uint8)
    glands = generate_blob_mask(rng, tissue, glandular, 350) & (
        generate_smooth_noise(rng, tissue.shape, 36 / MAP_UM) > -0.1
    )
    glands = cv2.morphologyEx(glands.astype(np.uint8), cv2.MORPH_OPEN, _create_disk_kernel(24)) > 0
    tissue_map[glands] = TissueClass.GLAND
    tissue_map[compute_distance_um(glands) > GLAND_WALL_UM] = TissueClass.LUMEN
    tissue_map[generate_blob_mask(rng, tissue, lymphoid, 170)] = TissueClass.LYMPHOID
    return tissue_map


def add_solid_tumor(rng: Generator, tissue_map: np.ndarray, fraction: float) -> np.ndarray:
    """A copy of the map in which `fraction` of the tissue has become solid tumour."""
    return np.where(
        generate_blob_mask(rng, tissue_map != TissueClass.BACKGROUND, fraction, 330),
        np.uint8(TissueClass.SOLID),
        tissue_map,
    )


def compute_distance_um(mask: np.ndarray) -> np.ndarray:
    """The distance transform of `mask`, in µm."""
    return cv2.distanceTransform(mask.astype(np.uint8), cv2.DIST_L2, 5) * MAP_UM


def sample_map(values: np.ndarray, xy_um: np.ndarray) -> np.ndarray:
    """The map's values at `xy_um` (n, 2), with coordinates clipped to its bounds."""
    x, y = np.clip(xy_um / MAP_UM, 0, np.array(values.shape[::-1]) - 1).astype(int).T
    return values[y, x]


def _generate_tissue_mask(rng: Generator, area_um2: float) -> np.ndarray:
    """A lobed fragment of about `area_um2`, with tears in it."""
    radius = np.sqrt(area_um2 / np.pi) / MAP_UM
    aspect = rng.uniform(0.85, 1.18)
    # Dimensions are multiples of 16, so that every pyramid level divides exactly.
    height, width = (16 * int(2.75 * radius * factor / 16 + 1) for factor in (1 / aspect, aspect))
    y, x = (np.linspace(-1, 1, size_px, dtype=np.float32) for size_px in (height, width))
    radial_distance = np.hypot(x, y[:, None])
    field = -radial_distance - 4 * np.maximum(radial_distance - 0.88, 0)
    for size, weight in ((0.55, 0.13), (0.15, 0.025), (0.04, 0.006)):
        field += weight * generate_smooth_noise(rng, field.shape, max(size * radius, 4))
    fragment = _select_top_fraction(field, np.ones(field.shape, bool), 1.03 * np.pi * radius**2 / field.size)
    return fragment & ~generate_blob_mask(rng, fragment, 0.03, 0.2 * radius * MAP_UM)


def _select_top_fraction(field: np.ndarray, within: np.ndarray, fraction: float) -> np.ndarray:
    if fraction <= 0 or not within.any():
        return np.zeros_like(within)
    return within & (field >= np.quantile(field[within][::7], 1 - min(fraction, 1)))


def _create_disk_kernel(diameter_um: float) -> np.ndarray:
    size_px = int(diameter_um / MAP_UM) | 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (size_px, size_px))
