"""Finding, for each place on an H&E section, the same place on the IHC section cut next to it."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from pdl1lib.errors import Pdl1Error, SlideError
from pdl1lib.ihc.landmarks import compute_held_out_errors, fit_spline, validate_landmarks
from pdl1lib.ihc.placement import match_keypoints, search_poses
from pdl1lib.ihc.refinement import (
    cross_validate_warp,
    evidence,
    find_stray_fragments,
    fit_warp,
    local_agreement,
    polish_affine,
    refine_affine,
)
from pdl1lib.ihc.section import Section, View, compute_scale, pixel_positions, read_view, transform_points
from pdl1lib.slides import Slide, Thumbnail, open_slide

LEAST_EVIDENCE = 6.5  # the best of all poses of unrelated sections can come close to 6
CLEAR_EVIDENCE = 12.0  # no need to try further scales
LANDMARK_SLACK, STRAY_LANDMARK = 0.05, 0.2  # median and largest error, as fractions of the tissue's size
SCALE_STEP = 1.1
NEAR_STEPS, FAR_STEPS = range(-2, 3), (*range(-7, -2), *range(3, 8))
NOMINAL_MPP = 0.5  # lets an image without a scale be opened; no result depends on it


@dataclass(frozen=True)
class Quality:
    evidence: float
    """How alike the two sections are inside their outlines, as a z-score."""
    overlap: float
    """The fraction of the H&E tissue that lands on IHC tissue, without stray fragments."""
    rotation_degrees: float
    """Clockwise, after any mirroring of left and right."""
    mirrored: bool
    scale: float
    """IHC pixels per H&E pixel."""
    landmark_error_px: float
    """The median distance of a landmark from where the others put it; NaN without landmarks."""


@dataclass(frozen=True)
class Registration:
    he: Thumbnail
    """The H&E tissue. The arrays below share its frame."""
    ihc_pixels: np.ndarray
    """uint8 (H, W, 3): the IHC section moved onto it."""
    local_agreement: np.ndarray
    """(H, W): the correlation of the two patterns around each pixel; NaN off the shared tissue."""
    stray: np.ndarray
    """(H, W) bool: fragments that found no match although the rest did. The map is wrong there."""
    quality: Quality
    affine: np.ndarray
    """(3, 3), from level-0 H&E to level-0 IHC positions."""
    displacement: np.ndarray
    """(H, W, 2): x and y, in pixels of `he`, added to a position before `affine`."""

    def map_points(self, xy: ArrayLike) -> np.ndarray:
        """The level-0 IHC positions (..., 2) of level-0 H&E positions (..., 2), each x then y."""
        points = np.asarray(xy, float)
        if points.shape[-1:] != (2,):
            raise ValueError(f"Expected x and y along the last axis, not shape {points.shape}.")
        positions = (points.reshape(-1, 2) - self.he.origin) / self.he.downsample - 0.5
        shifts = [
            ndimage.map_coordinates(self.displacement[..., axis], positions.T[::-1], order=1, mode="nearest")
            for axis in (0, 1)
        ]
        return transform_points(self.affine, points + np.transpose(shifts).reshape(points.shape) * self.he.downsample)


class RegistrationError(Pdl1Error):
    """Two sections that could not be matched. `attempt` is the best fit, to be looked at and never used."""

    def __init__(self, message: str, attempt: Registration | None = None) -> None:
        super().__init__(message)
        self.attempt = attempt


def register(
    he_slide: Slide | Path | str, ihc_slide: Slide | Path | str, landmarks: ArrayLike | None = None
) -> Registration:
    """Register two sections at any rotation, mirroring and scale. Raises RegistrationError if they differ.

    `landmarks` (n, 4) holds he_x, he_y, ihc_x, ihc_y in level-0 pixels, and replaces the automatic search.
    """
    with _opened(he_slide) as he_slide, _opened(ihc_slide) as ihc_slide:
        if landmarks is not None:
            landmarks = validate_landmarks(landmarks, he_slide.dimensions, ihc_slide.dimensions)
        try:
            he, ihc = read_view(he_slide), read_view(ihc_slide)
        except SlideError as error:
            raise RegistrationError(str(error)) from error
    if landmarks is None:
        return _register_automatically(he, ihc, he_slide.mpp / ihc_slide.mpp)
    return _register_by_landmarks(he, ihc, landmarks)


def _opened(slide: Slide | Path | str) -> AbstractContextManager[Slide]:
    if isinstance(slide, Slide):
        return nullcontext(slide)
    try:
        return open_slide(slide)
    except SlideError:
        return open_slide(slide, NOMINAL_MPP)


def _register_automatically(he_view: View, ihc_view: View, stated_scale: float) -> Registration:
    he, ihc = he_view.section, ihc_view.section
    equal_areas = (ihc.size / compute_scale(ihc.from_slide)) / (he.size / compute_scale(he.from_slide))
    near, far = ([equal_areas * SCALE_STEP**step for step in steps] for steps in (NEAR_STEPS, FAR_STEPS))
    fits = [refine_affine(he, ihc, pose) for pose in match_keypoints(he, ihc)]
    for scales in ([stated_scale, *near], far):
        fits += [refine_affine(he, ihc, pose) for pose in search_poses(he, ihc, scales)]
        if not fits:
            raise RegistrationError("The tissue is too small for its canvas. Crop the slides, or give landmarks.")
        affine = polish_affine(he, ihc, max(fits, key=lambda fit: fit[0])[1])
        placed = ihc.onto(he, affine)
        judged = max(placed, cross_validate_warp(he, placed), key=lambda section: evidence(he, section))
        if evidence(he, judged) >= CLEAR_EVIDENCE:
            break
    result = _build_registration(he_view, ihc_view.colour, judged, affine, fit_warp(he, placed), np.nan)
    if not result.quality.evidence >= LEAST_EVIDENCE:
        raise RegistrationError(
            f"The sections do not match: the best fit has evidence {result.quality.evidence:.1f}, and "
            f"{LEAST_EVIDENCE:g} is needed. Check that they are from one block; if so, give landmarks.",
            result,
        )
    return result


def _register_by_landmarks(he_view: View, ihc_view: View, points: np.ndarray) -> Registration:
    he, ihc = he_view.section, ihc_view.section
    affine = np.eye(3)
    affine[:2] = np.linalg.lstsq(np.c_[points[:, :2], np.ones(len(points))], points[:, 2:])[0].T
    positions = pixel_positions(he.density.shape)
    targets = fit_spline(points, transform_points(np.linalg.inv(he.from_slide), positions.reshape(-1, 2)))
    field = transform_points(he.from_slide @ np.linalg.inv(affine), targets).reshape(positions.shape) - positions
    errors = compute_held_out_errors(points)
    judged = ihc.onto(he, affine).displaced(field)
    result = _build_registration(he_view, ihc_view.colour, judged, affine, field, float(np.median(errors)))
    size = ihc.size / compute_scale(ihc.from_slide)
    if np.median(errors) > LANDMARK_SLACK * size or errors.max() > STRAY_LANDMARK * size:
        raise RegistrationError(
            f"The landmarks disagree: number {errors.argmax() + 1} is {errors.max():.0f} px from where the "
            f"others put it, and the median is {np.median(errors):.0f} px. Check them, or add more.",
            result,
        )
    return result


def _build_registration(
    he_view: View,
    ihc: Thumbnail,
    judged: Section,
    affine: np.ndarray,
    field: np.ndarray,
    landmark_error: float,
) -> Registration:
    """`judged` is the IHC section in the H&E's frame, placed without a close fit to its own pattern."""
    thumbnail, he = he_view
    targets = transform_points(affine @ np.linalg.inv(he.from_slide), pixel_positions(field.shape[:2]) + field)
    source = ((targets - ihc.origin) / ihc.downsample - 0.5).astype(np.float32)
    moved = cv2.remap(ihc.pixels, source, None, cv2.INTER_LINEAR, borderValue=(255, 255, 255))
    local = local_agreement(he, judged)
    stray = find_stray_fragments(he, local) if np.isnan(landmark_error) else np.zeros(local.shape, bool)
    quality = Quality(
        evidence=evidence(he, judged),
        overlap=float(np.sum(np.isfinite(local) & ~stray) / he.tissue.sum()),
        rotation_degrees=float(np.degrees(np.arctan2(-affine[0, 1], affine[1, 1])) % 360),
        mirrored=bool(np.linalg.det(affine) < 0),
        scale=compute_scale(affine),
        landmark_error_px=landmark_error,
    )
    return Registration(thumbnail, moved, local, stray, quality, affine, field)
