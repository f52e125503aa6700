"""The cells of a section, placed on its tissue class map."""

from dataclasses import dataclass
from enum import IntEnum

import cv2
import numpy as np
from numpy.random import Generator

from pdl1lib.simulate.anatomy import MAP_UM, TissueClass, compute_distance_um, generate_smooth_noise, sample_map


class CellType(IntEnum):
    FIBROBLAST = 0
    COLUMNAR = 1
    PLEOMORPHIC = 2
    MACROPHAGE = 3
    LYMPHOCYTE = 4


# A nucleus's half length and half width in µm, and the standard deviation of its log size.
NUCLEUS_SHAPES = np.array([(5.5, 1.2, 0.2), (4.8, 2.1, 0.12), (5.8, 4.5, 0.2), (3.2, 2.3, 0.12), (2.7, 2.5, 0.08)])
# Cell type, tissue class, and the distance between neighbours in µm.
CELL_SPACINGS = [
    (CellType.FIBROBLAST, TissueClass.STROMA, 25),
    (CellType.PLEOMORPHIC, TissueClass.SOLID, 17),
    (CellType.MACROPHAGE, TissueClass.LYMPHOID, 24),
    (CellType.MACROPHAGE, TissueClass.STROMA, 90),
    (CellType.LYMPHOCYTE, TissueClass.LYMPHOID, 8),
    (CellType.LYMPHOCYTE, TissueClass.STROMA, 55),
]
INFILTRATE_SPACING_UM = 27


@dataclass(frozen=True)
class Cells:
    xy: np.ndarray
    """(n, 2) centres in µm."""
    type: np.ndarray
    """(n,) of `CellType`."""
    angle: np.ndarray
    """(n,) direction of the nucleus's long axis, in radians."""
    fiber_angle: np.ndarray
    """Map of the direction in which the stroma's fibres run."""

    @property
    def is_tumour(self) -> np.ndarray:
        return np.isin(self.type, (CellType.COLUMNAR, CellType.PLEOMORPHIC))

    @property
    def is_immune(self) -> np.ndarray:
        return np.isin(self.type, (CellType.MACROPHAGE, CellType.LYMPHOCYTE))


def generate_cells(rng: Generator, tissue_map: np.ndarray) -> Cells:
    fiber_angle = rng.uniform(0, np.pi) + 0.7 * generate_smooth_noise(rng, tissue_map.shape, 130 / MAP_UM)
    lining, lining_angles = _generate_gland_cells(rng, tissue_map)
    groups = [(CellType.COLUMNAR, lining, lining_angles)]
    for cell, tissue_class, spacing in CELL_SPACINGS:
        xy = sample_lattice_points(rng, tissue_map == tissue_class, spacing, jitter=0.45 if spacing > 20 else 0.17)
        groups.append(
            (cell, xy, sample_map(fiber_angle, xy) + rng.normal(0, 0.15 if cell == CellType.FIBROBLAST else 2, len(xy)))
        )
    infiltrate = sample_lattice_points(rng, tissue_map == TissueClass.SOLID, INFILTRATE_SPACING_UM, jitter=0.6)
    groups.append((CellType.LYMPHOCYTE, infiltrate, rng.uniform(0, np.pi, len(infiltrate))))
    return Cells(
        xy=np.concatenate([xy for _, xy, _ in groups]),
        type=np.concatenate([np.full(len(xy), cell) for cell, xy, _ in groups]),
        angle=np.concatenate([angle for _, _, angle in groups]),
        fiber_angle=fiber_angle,
    )


def sample_lattice_points(rng: Generator, mask: np.ndarray, spacing_um: float, jitter: float) -> np.ndarray:
    """Points (n, 2) in µm inside the mask: a hexagonal lattice, with Gaussian noise of `jitter * spacing_um`."""
    height, width = np.array(mask.shape) * MAP_UM
    x, y = np.meshgrid(np.arange(0, width, spacing_um), np.arange(0, height, spacing_um * 0.866))
    x[::2] += spacing_um / 2
    xy = np.column_stack([x.ravel(), y.ravel()]) + rng.normal(0, jitter * spacing_um, (x.size, 2))
    return xy[sample_map(mask, xy) & (xy >= 0).all(axis=1) & (xy < (width, height)).all(axis=1)]


def _generate_gland_cells(rng: Generator, tissue_map: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A palisade of nuclei near the base of each gland's wall, pointing at its lumen."""
    depth = cv2.GaussianBlur(
        compute_distance_um(np.isin(tissue_map, (TissueClass.GLAND, TissueClass.LUMEN))), (0, 0), 1.5
    )
    contours, _ = cv2.findContours((depth > 6).astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    xy = (np.concatenate([np.empty((0, 2)), *(contour[::3, 0] for contour in contours)]) + 0.5) * MAP_UM
    gradient_y, gradient_x = np.gradient(depth)
    angle = np.arctan2(sample_map(gradient_y, xy), sample_map(gradient_x, xy)) + rng.normal(0, 0.12, len(xy))
    xy += rng.normal(0, 1.3, (len(xy), 1)) * np.column_stack([np.cos(angle), np.sin(angle)])
    in_wall = sample_map(tissue_map, xy) == TissueClass.GLAND
    return xy[in_wall], angle[in_wall]
