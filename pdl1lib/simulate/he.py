"""H&E slides, and their ground-truth files."""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.random import Generator

from pdl1lib.errors import InputError
from pdl1lib.files import check_format, replace_atomically
from pdl1lib.simulate.anatomy import MAP_UM, TissueClass, add_solid_tumor, generate_tissue_map
from pdl1lib.simulate.cells import generate_cells
from pdl1lib.simulate.mosaic import build_mosaic
from pdl1lib.simulate.paint import convert_to_rgb, jitter_stain, render_stain_planes
from pdl1lib.simulate.pyramid import write_pyramid

FORMAT_VERSION = 1
TILE_UM = 128
ABSORBANCE = np.array([(0.62, 0.84, 0.38), (0.15, 0.74, 0.31)])  # haematoxylin and eosin, as RGB
TRUTH_STEP = 2  # downsample of the stored ground truth, relative to the tissue map


@dataclass(frozen=True)
class SlidePlan:
    path: Path
    seed: int
    tiles: float
    high_fraction: float
    lymphoid_fraction: float
    mpp: float
    absorbance: np.ndarray


def simulate_he(plan: SlidePlan, real_tiles: dict[TissueClass, list[Path]] | None = None) -> None:
    """Write one slide and its ground truth: rendered, or a mosaic of `real_tiles`."""
    rng = np.random.default_rng(plan.seed)
    tissue = generate_tissue_map(rng, plan.tiles * TILE_UM**2, plan.lymphoid_fraction, glandular=rng.uniform(0.5, 0.95))
    tissue_map = add_solid_tumor(rng, tissue, plan.high_fraction)
    if real_tiles:
        pixels, tissue_map = build_mosaic(rng, tissue_map, real_tiles, plan.mpp)
    else:
        pixels = render_he(rng, tissue_map, plan.mpp, plan.absorbance)
    write_he(plan.path, pixels, tissue_map, plan.mpp)


def render_he(rng: Generator, tissue_map: np.ndarray, mpp: float, absorbance: np.ndarray = ABSORBANCE) -> np.ndarray:
    """uint8 (h, w, 3), with per-slide stain jitter around `absorbance`."""
    planes = render_stain_planes(rng, tissue_map, generate_cells(rng, tissue_map), mpp)
    return convert_to_rgb(planes, jitter_stain(rng, absorbance, strength=0.13, hue=0.04))


def write_he(path: Path, pixels: np.ndarray, tissue_map: np.ndarray, mpp: float) -> None:
    """The ground truth is written first, so a slide that exists is complete."""
    with replace_atomically(_get_truth_path(path)) as temporary:
        np.savez_compressed(
            temporary,
            format=FORMAT_VERSION,
            kinds=tissue_map[::TRUTH_STEP, ::TRUTH_STEP],
            downsample=TRUTH_STEP * MAP_UM / mpp,
        )
    write_pyramid(path, pixels, mpp)


def planted_share(slide_path: Path | str, coords: np.ndarray, size_level0: float) -> np.ndarray:
    """The fraction (n,) of each tile's tissue that was planted PD-L1 high; 0 for a background tile.

    `coords` (n, 2) are the tiles' top-left corners, and `size_level0` their width, in level-0 pixels.
    """
    tissue_map, downsample = _read_truth(Path(slide_path))
    corners = np.asarray(coords).reshape(-1, 2)
    (left, top), (right, bottom) = (
        np.clip(np.round(corner / downsample), 0, tissue_map.shape[::-1]).astype(int).T
        for corner in (corners, corners + size_level0)
    )
    high, tissue = (
        sums[bottom, right] - sums[top, right] - sums[bottom, left] + sums[top, left]
        for sums in (
            cv2.integral(mask.astype(np.uint8))
            for mask in (tissue_map == TissueClass.SOLID, tissue_map != TissueClass.BACKGROUND)
        )
    )
    return high / np.maximum(tissue, 1)


def compute_tissue_fractions(slide_path: Path) -> np.ndarray:
    """The fraction of the slide's tissue in each `TissueClass`, indexed by class."""
    tissue_map, _ = _read_truth(slide_path)
    tissue = tissue_map[tissue_map != TissueClass.BACKGROUND]
    return np.bincount(tissue, minlength=len(TissueClass)) / max(len(tissue), 1)


def _read_truth(slide_path: Path) -> tuple[np.ndarray, float]:
    path = _get_truth_path(slide_path)
    if not path.is_file():
        raise InputError(f"{slide_path} has no {path.name} beside it. Only simulated H&E slides have ground truth.")
    with np.load(path) as truth:
        check_format(path, int(truth["format"]), FORMAT_VERSION)
        return truth["kinds"], float(truth["downsample"])


def _get_truth_path(slide_path: Path) -> Path:
    return slide_path.with_suffix(".truth.npz")
