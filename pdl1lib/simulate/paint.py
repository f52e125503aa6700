"""Rendering: tissue and cells to stain planes, and stain planes to RGB.

A stain plane is uint8 (h, w), in hundredths of a unit of optical density (natural logarithm).
"""

from collections.abc import Sequence

import cv2
import numpy as np
from numpy.random import Generator

from pdl1lib.simulate.anatomy import MAP_UM, TissueClass, generate_smooth_noise, sample_map
from pdl1lib.simulate.cells import NUCLEUS_SHAPES, Cells, CellType, sample_lattice_points

# Stain outside nuclei, by TissueClass. Solid tumour is set to have the mean colour of the other tissue.
HAEMATOXYLIN = np.array([0, 16, 44, 2, 16, 11], np.uint8)
EOSIN = np.array([0, 74, 80, 5, 42, 64], np.uint8)
CHROMATIN = np.array([135, 140, 92, 105, 195])  # haematoxylin in a nucleus, by CellType
BACKGROUND_INTENSITY = 244
FIXED_POINT_BITS = 4  # OpenCV draws at 1 / 2**FIXED_POINT_BITS of a pixel
TEXTURE_PX = 601  # prime, so that the texture does not repeat from tile to tile


def render_stain_planes(
    rng: Generator, tissue_map: np.ndarray, cells: Cells, mpp: float
) -> tuple[np.ndarray, np.ndarray]:
    """The haematoxylin and eosin planes of a section, at `mpp`."""
    variation = 1 + 0.09 * generate_smooth_noise(rng, tissue_map.shape, 12 / MAP_UM)
    haematoxylin, eosin = (upsample_map(table[tissue_map] * variation, mpp) for table in (HAEMATOXYLIN, EOSIN))
    _draw_fibres(rng, eosin, tissue_map, cells.fiber_angle, mpp)
    _draw_nuclei(rng, haematoxylin, eosin, cells, mpp)
    return apply_texture(rng, haematoxylin, 0.17, mpp), apply_texture(rng, eosin, 0.13, mpp)


def upsample_map(values: np.ndarray, mpp: float) -> np.ndarray:
    """A map of values from 0 to 255, as a smooth uint8 plane at `mpp`."""
    smooth = cv2.GaussianBlur(cv2.convertScaleAbs(values), (0, 0), 0.7)
    return cv2.resize(smooth, None, fx=MAP_UM / mpp, fy=MAP_UM / mpp, interpolation=cv2.INTER_LINEAR)


def apply_texture(rng: Generator, plane: np.ndarray, strength: float, mpp: float) -> np.ndarray:
    """Apply optical blur, and multiplicative noise as the texture of chromatin and cytoplasm."""
    noise = generate_smooth_noise(rng, (TEXTURE_PX, TEXTURE_PX), 1.1 / mpp)
    texture = np.clip(128 * (1 + strength * noise), 0, 255).astype(np.uint8)
    height, width = plane.shape
    texture = np.tile(texture, (height // TEXTURE_PX + 1, width // TEXTURE_PX + 1))[:height, :width]
    return cv2.multiply(cv2.GaussianBlur(plane, (0, 0), 0.35 / mpp), texture, scale=1 / 128)


def convert_to_rgb(planes: Sequence[np.ndarray], absorbance: np.ndarray) -> np.ndarray:
    """uint8 (h, w, 3) by the Beer-Lambert law. `absorbance` has one RGB row for each plane."""
    density = cv2.transform(cv2.merge(list(planes)), absorbance.T * 0.6)  # sixtieths fit in a byte
    return cv2.LUT(density, np.round(BACKGROUND_INTENSITY * np.exp(-np.arange(256) / 60)).astype(np.uint8))


def jitter_stain(rng: Generator, absorbance: np.ndarray, strength: float, hue: float) -> np.ndarray:
    """Log-normal jitter, with standard deviation `strength` per stain and `hue` per stain and channel."""
    return absorbance * np.exp(rng.normal(0, strength, (len(absorbance), 1)) + rng.normal(0, hue, absorbance.shape))


def generate_ellipses(rng: Generator, xy: np.ndarray, radii: np.ndarray, angle: np.ndarray, mpp: float) -> np.ndarray:
    """Uneven ellipses (n, 12, 2) in OpenCV's fixed point, from centres and half axes (n, 2) in µm."""
    theta = np.linspace(0, 2 * np.pi, 12, endpoint=False)
    shape = (radii[:, :1] * np.cos(theta) + 1j * radii[:, 1:] * np.sin(theta)) * np.exp(1j * angle[:, None])
    shape *= 1 + rng.normal(0, 0.06, shape.shape)
    return _convert_to_fixed_point(xy[:, None] + np.stack([shape.real, shape.imag], axis=-1), mpp)


def _draw_fibres(
    rng: Generator, eosin: np.ndarray, tissue_map: np.ndarray, fiber_angle: np.ndarray, mpp: float
) -> None:
    """Wavy collagen and the clefts between it, along `fiber_angle`. A fibre ends where the stroma does."""
    stroma = tissue_map == TissueClass.STROMA
    for amount, width_um, spacing_um in ((108, 2, 14), (48, 1.5, 15), (125, 1, 21), (14, 1, 23)):
        points = [sample_lattice_points(rng, stroma, spacing_um, jitter=0.5)]
        for _ in range(7):
            angle = sample_map(fiber_angle, points[-1]) + rng.normal(0, 0.22, len(points[-1]))
            next_points = points[-1] + 5 * np.column_stack([np.cos(angle), np.sin(angle)])
            points.append(np.where(sample_map(stroma, next_points)[:, None], next_points, points[-1]))
        fibres = list(_convert_to_fixed_point(np.stack(points, axis=1), mpp))
        cv2.polylines(eosin, fibres, False, amount, max(1, round(width_um / mpp) - 1), cv2.LINE_8, FIXED_POINT_BITS)


def _draw_nuclei(rng: Generator, haematoxylin: np.ndarray, eosin: np.ndarray, cells: Cells, mpp: float) -> None:
    count = len(cells.xy)
    radii = NUCLEUS_SHAPES[cells.type, :2] * np.exp(
        NUCLEUS_SHAPES[cells.type, 2:] * (rng.normal(0, 1, (count, 1)) + rng.normal(0, 0.5, (count, 2)))
    )
    shapes = generate_ellipses(rng, cells.xy, radii, cells.angle, mpp)
    nucleoli = _convert_to_fixed_point(cells.xy + rng.normal(0, 1, (count, 2)), mpp).tolist()
    amounts = (CHROMATIN[cells.type] * rng.uniform(0.8, 1.2, count)).tolist()
    for shape, nucleolus, amount, cell in zip(shapes, nucleoli, amounts, cells.type.tolist(), strict=True):
        cv2.fillConvexPoly(haematoxylin, shape, amount, cv2.LINE_8, FIXED_POINT_BITS)
        cv2.fillConvexPoly(eosin, shape, 40, cv2.LINE_8, FIXED_POINT_BITS)
        if cell == CellType.PLEOMORPHIC:  # vesicular: a dark rim and a large nucleolus
            cv2.polylines(haematoxylin, [shape], True, 1.7 * amount, round(0.5 / mpp), cv2.LINE_8, FIXED_POINT_BITS)
            cv2.circle(
                haematoxylin, nucleolus, round(1.1 / mpp * 2**FIXED_POINT_BITS), 200, -1, cv2.LINE_8, FIXED_POINT_BITS
            )


def _convert_to_fixed_point(xy_um: np.ndarray, mpp: float) -> np.ndarray:
    return np.round((xy_um / mpp - 0.5) * 2**FIXED_POINT_BITS).astype(np.int32)
