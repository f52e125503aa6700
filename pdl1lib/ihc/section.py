"""A section reduced to what its two stains have in common: an outline and a pattern of dense and loose tissue."""

from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np
from scipy import ndimage

from pdl1lib.errors import SlideError
from pdl1lib.slides import Slide, Thumbnail
from pdl1lib.slides.stains import compute_optical_density, estimate_background_color

TISSUE_DENSITY = 0.025  # above the background; low, for IHC with a pale counterstain
MIN_COMPONENT_FRACTION = 0.005  # of the tissue; smaller pieces are dust
WORKING_SIZE = 384
LONGEST_SIDE = 1280


@dataclass(frozen=True)
class Section:
    """Images of one size, float32 (H, W)."""

    density: np.ndarray
    scanned: np.ndarray
    """1 where the slide was seen, and 0 beyond its canvas."""
    tissue: np.ndarray
    """1 inside the outline of the tissue, holes included."""
    from_slide: np.ndarray
    """The 3 × 3 matrix from level-0 positions to those of these images, where pixel centres are whole."""

    @property
    def size(self) -> float:
        """The side of a square as large as the tissue, in pixels."""
        return float(np.sqrt(self.tissue.sum()))

    def resized(self, factor: float) -> "Section":
        height, width = self.density.shape
        shape = max(round(width * factor), 4), max(round(height * factor), 4)
        method = cv2.INTER_AREA if factor < 1 else cv2.INTER_LINEAR
        x, y = shape[0] / width, shape[1] / height
        scaling = np.array([[x, 0, (x - 1) / 2], [0, y, (y - 1) / 2], [0, 0, 1]])
        density, scanned, tissue = (cv2.resize(image, shape, interpolation=method) for image in self._images)
        return Section(density, scanned, tissue, scaling @ self.from_slide)

    def onto(self, other: "Section", affine: np.ndarray) -> "Section":
        """This section in the frame of `other`, given the 3 × 3 map from its level 0 to ours."""
        shrink = 1 / compute_scale(self.from_slide @ affine @ np.linalg.inv(other.from_slide))
        source = self.resized(shrink) if shrink < 0.8 else self
        matrix = other.from_slide @ np.linalg.inv(source.from_slide @ affine)
        shape = other.density.shape[::-1]
        density, scanned, tissue = (cv2.warpAffine(image, matrix[:2], shape) for image in source._images)
        return Section(density, scanned, tissue, matrix @ source.from_slide)

    def displaced(self, field: np.ndarray) -> "Section":
        """Each pixel replaced by the one that lies `field` (H, W, 2) away from it in x and y."""
        source = (pixel_positions(field.shape[:2]) + field).astype(np.float32)
        density, scanned, tissue = (cv2.remap(image, source, None, cv2.INTER_LINEAR) for image in self._images)
        return Section(density, scanned, tissue, self.from_slide)

    def pattern(self, inner: bool = False) -> np.ndarray:
        """Detail a few pixels across, at even contrast so that no pen mark or strong stain dominates.

        The `inner` pattern holds no trace of the outline, which unrelated sections can share.
        """
        weight = self.interior() if inner else (self.scanned > 0.99).astype(np.float32)
        detail = weight * (local_mean(self.density, weight, 0.8) - local_mean(self.density, weight, 3.2))
        energy = local_mean(detail**2, weight, 4)
        typical = (energy * self.tissue).sum() / max((weight * self.tissue).sum(), 1)
        return detail / np.sqrt(energy + typical + 1e-8)

    def interior(self) -> np.ndarray:
        inside = ((self.tissue > 0.99) & (self.scanned > 0.99)).astype(np.float32)
        return cv2.erode(inside, np.ones((3, 3), np.uint8))

    @property
    def _images(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return self.density, self.scanned, self.tissue


class View(NamedTuple):
    """The part of a slide that holds tissue: in colour, and as a section of the same size."""

    colour: Thumbnail
    section: Section


def read_view(slide: Slide) -> View:
    if not slide.has_coords:
        raise SlideError(f"{slide.path.name} is a directory of tiles with no positions. Give the whole slide.")
    whole = slide.thumbnail(1024)
    background_color = estimate_background_color(whole.pixels)
    rough = _section_of(whole, background_color, slide.path.name)
    tissue = np.argwhere(rough.tissue)[:, ::-1]
    start = np.maximum(tissue.min(axis=0) - 0.06 * rough.size, 0)
    extent = np.minimum(tissue.max(axis=0) + 1 + 0.06 * rough.size, rough.tissue.shape[::-1]) - start
    downsample = whole.downsample * max(rough.size / WORKING_SIZE, extent.max() / LONGEST_SIDE)
    x, y = (whole.origin + start * whole.downsample).astype(int).tolist()
    width, height = np.maximum(extent * whole.downsample // downsample, 8).astype(int).tolist()
    pixels = slide.read_region(x, y, width * downsample, height * downsample, size=(width, height))
    view = Thumbnail(pixels, (x, y), downsample, downsample * slide.mpp)
    return View(view, _section_of(view, background_color, slide.path.name))


def _section_of(view: Thumbnail, background_color: np.ndarray, name: str) -> Section:
    # A turned image often has black corners.
    blank = ndimage.binary_opening(view.pixels.max(axis=2) < 12, np.ones((3, 3)))
    scanned = ~ndimage.binary_dilation(blank, iterations=3)
    density = np.maximum(compute_optical_density(view.pixels, background_color), 0) * scanned[..., None]
    stained = cv2.GaussianBlur(density.mean(axis=2), (0, 0), 1) > TISSUE_DENSITY
    gap = np.ones((1 + 2 * round(np.sqrt(stained.sum()) / 100),) * 2, np.uint8)
    closed = cv2.morphologyEx(stained.astype(np.uint8), cv2.MORPH_CLOSE, gap)
    pieces, _ = ndimage.label(ndimage.binary_fill_holes(closed))
    areas = np.bincount(pieces.ravel())
    tissue = (pieces > 0) & (areas >= MIN_COMPONENT_FRACTION * areas[1:].sum())[pieces] & scanned
    if tissue.sum() < 64:
        raise SlideError(f"No tissue found on {name}. Check the slide, or crop it to the tissue.")
    # Haematoxylin, which both sections hold, absorbs red light; eosin and DAB do so far less.
    common = np.sqrt(density[..., 0] + TISSUE_DENSITY)
    from_slide = np.diag([1 / view.downsample, 1 / view.downsample, 1])
    from_slide[:2, 2] = -np.array(view.origin) / view.downsample - 0.5
    return Section(common, scanned.astype(np.float32), tissue.astype(np.float32), from_slide)


def local_mean(image: np.ndarray, weight: np.ndarray, sigma: float) -> np.ndarray:
    total, weights = (
        cv2.GaussianBlur(values, (0, 0), sigma, borderType=cv2.BORDER_CONSTANT) for values in (image * weight, weight)
    )
    return total / np.maximum(weights, 1e-6)


def pixel_positions(shape: tuple[int, ...]) -> np.ndarray:
    """The x and y of every pixel, (H, W, 2)."""
    return np.dstack(list(np.indices(shape)[::-1]))


def transform_points(matrix: np.ndarray, xy: np.ndarray) -> np.ndarray:
    return xy @ matrix[:2, :2].T + matrix[:2, 2]


def compute_scale(matrix: np.ndarray) -> float:
    return float(np.sqrt(abs(np.linalg.det(matrix[:2, :2]))))
