"""Guesses at where one section lies on the other. Each is a 3 × 3 map from level-0 H&E to IHC positions."""

from collections.abc import Iterable
from itertools import product

import cv2
import numpy as np
from scipy import fft

from pdl1lib.ihc.section import Section, compute_scale, transform_points

SEARCH_SIZE, LONGEST_SEARCH_SIDE = 56, 128  # pixels
POSES_KEPT = 24
ANGLES = range(0, 360, 6)


def search_poses(he: Section, ihc: Section, scales: Iterable[float]) -> list[np.ndarray]:
    """The best distinct poses among all angles, mirrorings and shifts, at `scales` IHC pixels per H&E pixel."""
    he = he.resized(min(SEARCH_SIZE / he.size, LONGEST_SEARCH_SIDE / max(he.density.shape)))
    poses = [pose for scale in scales for pose in _poses_at(he, ihc, scale)]
    tissue = transform_points(np.linalg.inv(he.from_slide), np.argwhere(he.tissue > 0.5)[::7, ::-1])
    near = 0.15 * he.size / compute_scale(he.from_slide)
    kept: list[np.ndarray] = []
    for _, pose in sorted(poses, key=lambda scored: -scored[0]):
        apart = (np.linalg.norm(transform_points(pose - other, tissue), axis=1).mean() for other in kept)
        if all(distance > near * compute_scale(pose) for distance in apart):
            kept.append(pose)
        if len(kept) == POSES_KEPT:
            break
    return kept


def match_keypoints(he: Section, ihc: Section) -> list[np.ndarray]:
    """Poses from SIFT and RANSAC. They need close sections, but no idea of the scale or the overlap."""
    he_xy, he_descriptors = _keypoints(he.density)
    poses = []
    for mirror in (np.eye(3), np.array([[-1, 0, ihc.density.shape[1] - 1], [0, 1, 0], [0, 0, 1]])):
        ihc_xy, ihc_descriptors = _keypoints(ihc.density[:, :: int(mirror[0, 0])])
        if min(len(he_xy), len(ihc_xy)) < 10:
            continue
        matches = cv2.BFMatcher(crossCheck=True).match(he_descriptors, ihc_descriptors)
        if len(matches) < 10:
            continue
        found, inliers = cv2.estimateAffinePartial2D(
            he_xy[[match.queryIdx for match in matches]],
            ihc_xy[[match.trainIdx for match in matches]],
            ransacReprojThreshold=ihc.size / 60,
            maxIters=20000,
        )
        if found is not None and inliers.sum() >= 10 and 0.1 < compute_scale(found) < 10:
            poses.append(np.linalg.inv(ihc.from_slide) @ mirror @ np.vstack([found, [0, 0, 1]]) @ he.from_slide)
    return poses


def _poses_at(he: Section, ihc: Section, scale: float) -> list[tuple[float, np.ndarray]]:
    """The best shift and its score for each angle and mirroring, by cross-correlation."""
    factor = compute_scale(he.from_slide) / compute_scale(ihc.from_slide) / scale
    shrink = min(1, 2 * LONGEST_SEARCH_SIDE / (factor * np.hypot(*ihc.density.shape)))  # bounds the work
    if shrink * min(he.size, factor * ihc.size) < 6:
        return []
    he, ihc = he.resized(shrink), ihc.resized(shrink * factor)
    fixed, moving = he.pattern(), ihc.pattern()
    centre = (np.array(moving.shape[::-1]) - 1) / 2
    side = int(2 * np.linalg.norm(np.argwhere(ihc.tissue > 0)[:, ::-1] - centre, axis=1).max(initial=0)) + 6
    shape = [fft.next_fast_len(length + side, real=True) for length in fixed.shape]
    spectra = fft.rfft2([fixed, fixed**2], shape).conj()
    floor = 0.05 * min((fixed**2).sum(), (moving**2).sum())  # keeps slivers of overlap from scoring
    poses = []
    for angle, mirror in product(np.radians(ANGLES), (1, -1)):
        turn = np.eye(3)
        turn[:2, :2] = np.array([[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]) * [
            mirror,
            1,
        ]
        turn[:2, 2] = side / 2 - turn[:2, :2] @ centre
        turned = cv2.warpAffine(moving, turn[:2], (side, side))
        products, spread = fft.irfft2(spectra * fft.rfft2([turned, turned**2], shape), shape)
        scores = products / np.sqrt(np.abs(spread) + floor + 1e-6)
        peak = np.array(np.unravel_index(scores.argmax(), shape))
        turn[:2, 2] -= np.where(peak < side, peak, peak - shape)[::-1]
        poses.append((float(scores.max()), np.linalg.inv(turn @ ihc.from_slide) @ he.from_slide))
    return poses


def _keypoints(density: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    grey = cv2.normalize(density, None, 0, 255, cv2.NORM_MINMAX, cv2.CV_8U)
    points, descriptors = cv2.SIFT.create(2500, contrastThreshold=0.02).detectAndCompute(grey, None)
    return np.array([point.pt for point in points], np.float32), descriptors
