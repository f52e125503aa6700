"""An H&E section and the IHC section next to it, under a known warp."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from pdl1lib.simulate.anatomy import MAP_UM, TissueClass, add_solid_tumor, generate_tissue_map
from pdl1lib.simulate.cells import generate_cells
from pdl1lib.simulate.he import TILE_UM, render_he, write_he
from pdl1lib.simulate.ihc import MPP, render_ihc, sample_positive_cells
from pdl1lib.simulate.pyramid import write_pyramid

POSITIVE_IN_HIGH, POSITIVE_ELSEWHERE = 0.85, 0.02  # fractions of tumour cells
WARP_AMPLITUDE = 0.012  # amplitude of each wave of the non-rigid part, as a fraction of the canvas


@dataclass(frozen=True)
class Warp:
    """A similarity transform, and sinusoidal displacements along x and y of the IHC section. Lengths are in µm."""

    linear: np.ndarray
    he_centre: np.ndarray
    ihc_centre: np.ndarray
    amplitude: float
    wavenumbers: np.ndarray
    phases: np.ndarray

    def to_he(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """H&E points (..., 2) of IHC coordinates, which broadcast against each other."""
        displaced = np.stack(np.broadcast_arrays(x, y), axis=-1) + self._compute_displacement(x, y)
        return (displaced - self.ihc_centre) @ np.linalg.inv(self.linear).T + self.he_centre

    def to_ihc(self, xy: np.ndarray) -> np.ndarray:
        """The inverse of `to_he`, by iteration. The waves' slope is below 0.2, so it converges."""
        ihc = affine = (xy - self.he_centre) @ self.linear.T + self.ihc_centre
        for _ in range(15):
            ihc = affine - self._compute_displacement(ihc[..., 0], ihc[..., 1])
        return ihc

    def _compute_displacement(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        waves = (
            np.sin(k[0] * x + phase[0]) + np.sin(k[1] * y + phase[1])
            for k, phase in zip(self.wavenumbers, self.phases, strict=True)
        )
        return self.amplitude * np.stack(list(waves), axis=-1)


@dataclass(frozen=True)
class SimulatedPair:
    he: Path
    ihc: Path
    warp: Warp

    def map_points(self, xy: np.ndarray) -> np.ndarray:
        """The true IHC positions (n, 2) of H&E points (n, 2), both in level-0 pixels."""
        return self.warp.to_ihc(np.asarray(xy, float) * MPP) / MPP


def simulate_pair(
    directory: Path, seed: int, independent: bool = False, tiles: int = 300, name: str = "pair"
) -> SimulatedPair:
    """Write `name`-he.svs and `name`-ihc.svs, unless they exist in `directory`.

    The sections share their tissue's layout but not their cells. DAB follows the H&E's planted regions.
    With `independent` the IHC's solid tumour, and so its DAB, lies elsewhere in the same fragment.
    """
    layout_rng, he_rng, ihc_rng = np.random.default_rng(seed).spawn(3)
    tissue = generate_tissue_map(layout_rng, tiles * TILE_UM**2, lymphoid=0.07, glandular=0.7)
    fraction = layout_rng.uniform(0.3, 0.5)
    tissue_map = add_solid_tumor(layout_rng, tissue, fraction)
    warp, size = _sample_warp(layout_rng, tissue)
    pair = SimulatedPair(directory / f"{name}-he.svs", directory / f"{name}-ihc.svs", warp)
    if not pair.he.exists():
        write_he(pair.he, render_he(he_rng, tissue_map, MPP), tissue_map, MPP)
    if not pair.ihc.exists():
        warped = _warp_tissue_map(add_solid_tumor(ihc_rng, tissue, fraction) if independent else tissue_map, warp, size)
        cells = generate_cells(ihc_rng, warped)
        rate = np.where(warped == TissueClass.SOLID, POSITIVE_IN_HIGH, POSITIVE_ELSEWHERE)
        positive = sample_positive_cells(ihc_rng, warped, cells, rate, inflamed_fraction=0.25)
        write_pyramid(pair.ihc, render_ihc(ihc_rng, warped, cells, positive), MPP)
    return pair


def _sample_warp(rng: Generator, tissue_map: np.ndarray) -> tuple[Warp, np.ndarray]:
    """A warp, and the width and height in map pixels of a canvas that holds the warped tissue."""
    angle, mirror = rng.uniform(0, 2 * np.pi), rng.choice((1, -1), p=(0.7, 0.3))
    rotation = np.array([(np.cos(angle), -np.sin(angle)), (np.sin(angle), np.cos(angle))])
    linear = rng.uniform(0.96, 1.04) * rotation * (mirror, 1)
    extent = np.array(tissue_map.shape[::-1]) * MAP_UM
    length = float(extent.mean())
    rotated = (np.argwhere(tissue_map[::4, ::4])[:, ::-1] * 4 * MAP_UM - extent / 2) @ linear.T
    margin_before, margin_after = length * rng.uniform(0.04, 0.14, (2, 2))
    warp = Warp(
        linear=linear,
        he_centre=extent / 2,
        ihc_centre=margin_before - rotated.min(axis=0),
        amplitude=WARP_AMPLITUDE * length,
        wavenumbers=2 * np.pi / (length * rng.uniform(0.8, 1.5, (2, 2))),
        phases=rng.uniform(0, 2 * np.pi, (2, 2)),
    )
    return warp, 16 * np.ceil((np.ptp(rotated, axis=0) + margin_before + margin_after) / MAP_UM / 16).astype(int)


def _warp_tissue_map(tissue_map: np.ndarray, warp: Warp, size: np.ndarray) -> np.ndarray:
    x, y = ((np.arange(length) + 0.5) * MAP_UM for length in size)
    source = (warp.to_he(x, y[:, None]) / MAP_UM - 0.5).astype(np.float32)
    return cv2.remap(
        tissue_map, source[..., 0], source[..., 1], cv2.INTER_NEAREST, borderValue=int(TissueClass.BACKGROUND)
    )
