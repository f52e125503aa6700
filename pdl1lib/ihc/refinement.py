"""From a rough pose to a close fit, and a measure of whether the fit is more than chance."""

import cv2
import numpy as np
from scipy import fft, ndimage

from pdl1lib.ihc.section import Section, compute_scale, local_mean, pixel_positions, transform_points

AFFINE_SIZES = (44, 72, 120)  # each is the `Section.size` of one level of a pyramid
POLISH_SIZES, NUDGE = (72, 120, 190), 0.08
WARP_SIZES = (48, 80, 130, 220, 384)
EVIDENCE_SIZES = (110, 190)
SQUARES_ACROSS = 6
STRAY_FRACTION = 0.4
MAX_ANISOTROPY = 1.5  # of one direction against the other; cutting compresses a section far less
STIFFNESS = 5  # the displacement is smoothed over this many pixels of each level


def refine_affine(
    he: Section, ihc: Section, affine: np.ndarray, sizes: tuple[int, ...] = AFFINE_SIZES
) -> tuple[float, np.ndarray]:
    """The nearby affine map that correlates best, by OpenCV's ECC, and a score for ranking such maps."""
    stop = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4)
    for size in sizes:
        fixed = he.resized(size / he.size)
        images = fixed.pattern(), ihc.onto(fixed, affine).pattern()
        try:
            _, step = cv2.findTransformECC(*images, np.eye(2, 3, dtype=np.float32), cv2.MOTION_AFFINE, stop)
        except cv2.error:  # how it says that it did not converge
            continue
        better = affine @ np.linalg.inv(fixed.from_slide) @ np.vstack([step, [0, 0, 1]]) @ fixed.from_slide
        if np.linalg.cond(better[:2, :2]) < MAX_ANISOTROPY and 0.75 < compute_scale(step) < 1.33:
            affine = better
    return _z_score(fixed.pattern(), ihc.onto(fixed, affine).pattern()), affine


def polish_affine(he: Section, ihc: Section, affine: np.ndarray) -> np.ndarray:
    """The best of the fits that start from `affine` slightly stretched or sheared, in each direction.

    Between sections that differ much, a fit can settle on one part of the tissue and miss the rest.
    """
    centre = transform_points(np.linalg.inv(he.from_slide), np.argwhere(he.tissue).mean(axis=0)[::-1])
    starts = [affine]
    for strain in (*np.eye(4), *-np.eye(4)):
        nudge = np.eye(3)
        nudge[:2, :2] += NUDGE * strain.reshape(2, 2)
        nudge[:2, 2] = centre - nudge[:2, :2] @ centre
        starts.append(affine @ nudge)
    return max((refine_affine(he, ihc, start, POLISH_SIZES) for start in starts), key=lambda fit: fit[0])[1]


def fit_warp(
    he: Section, ihc: Section, sizes: tuple[int, ...] = WARP_SIZES, visible: np.ndarray | None = None
) -> np.ndarray:
    """The smooth displacement (H, W, 2) from `he` to `ihc`, which share a frame, by SimpleITK's demons.

    Only the pixels where `visible` (H, W) is 1 pull on it.
    """
    import SimpleITK as sitk  # slow to load, and stain separation has no use for it

    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetNumberOfIterations(50)
    demons.SetMaximumRMSError(0)
    demons.SetStandardDeviations(STIFFNESS)
    field = np.zeros((*he.density.shape, 2), np.float32)
    for size in sizes:
        fixed, moving = he.resized(size / he.size), ihc.displaced(field).resized(size / he.size)
        weight = fixed.scanned * moving.scanned
        if visible is not None:
            weight = weight * cv2.resize(visible, weight.shape[::-1], interpolation=cv2.INTER_AREA)
        images = (sitk.GetImageFromArray(section.pattern() * weight) for section in (fixed, moving))
        step = _resized_field(sitk.GetArrayFromImage(demons.Execute(*images)), field.shape)
        reached = (pixel_positions(field.shape[:2]) + step).astype(np.float32)
        field = step + cv2.remap(field, reached, None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    return field


def cross_validate_warp(he: Section, ihc: Section) -> Section:
    """`ihc` warped so that each square of a chessboard is moved by a fit to the other colour's squares.

    A warp can make any two patterns alike, but not in places that it has not seen.
    """
    black = (pixel_positions(he.density.shape) // (he.size / SQUARES_ACROSS)).sum(axis=-1) % 2 == 0
    from_white, from_black = (
        fit_warp(he, ihc, WARP_SIZES[:3], visible.astype(np.float32)) for visible in (~black, black)
    )
    return ihc.displaced(np.where(black[..., None], from_white, from_black))


def evidence(he: Section, ihc: Section) -> float:
    """How alike two sections in one frame are inside their outlines, as a z-score."""
    return float(np.mean([_z_score(*_inner_patterns(he, ihc, size)) for size in EVIDENCE_SIZES]))


def local_agreement(he: Section, ihc: Section) -> np.ndarray:
    """The correlation of the two patterns around each pixel, (H, W); NaN unless both have tissue there."""
    a, b = _inner_patterns(he, ihc, EVIDENCE_SIZES[0])
    shared = ((a != 0) & (b != 0)).astype(np.float32)
    ab, aa, bb = (local_mean(image, shared, EVIDENCE_SIZES[0] / 14) for image in (a * b, a * a, b * b))
    correlation = cv2.resize(ab / np.sqrt(aa * bb + 1e-12), he.density.shape[::-1])
    return np.where(he.tissue * ihc.tissue > 0.5, correlation, np.nan)


def find_stray_fragments(he: Section, agreement: np.ndarray) -> np.ndarray:
    """(H, W) bool: on and around the pieces of tissue that agree far less than the one that led the fit.

    Fragments can drift apart on the water bath, and one smooth map then fits only some of them.
    """
    pieces, count = ndimage.label(he.tissue > 0.5)
    values = [agreement[(pieces == piece) & np.isfinite(agreement)] for piece in range(1, count + 1)]
    means = np.array([piece.mean() if piece.size else 0 for piece in values])
    leader = np.argmax([piece.sum() for piece in values])
    nearest = ndimage.distance_transform_edt(pieces == 0, return_distances=False, return_indices=True)
    stray = (means < STRAY_FRACTION * means[leader]) & (np.arange(count) != leader)
    return stray[pieces[tuple(nearest)] - 1]


def _inner_patterns(he: Section, ihc: Section, size: int) -> list[np.ndarray]:
    return [section.resized(size / he.size).pattern(inner=True) for section in (he, ihc)]


def _z_score(a: np.ndarray, b: np.ndarray) -> float:
    """The sum of products of two patterns, in standard deviations of what independent ones would give."""
    shared = (a != 0) & (b != 0)
    if shared.sum() < 100:
        return 0.0
    # Bartlett's formula, over the lags within which a pattern resembles itself.
    lags = [fft.irfft2(np.abs(fft.rfft2(image * shared)) ** 2, a.shape) for image in (a, b)]
    near = np.roll(lags[0] * lags[1], (8, 8), axis=(0, 1))[:17, :17]
    inflation = max(near.sum() / (lags[0][0, 0] * lags[1][0, 0] + 1e-12), 1)
    return float((a * b).sum() / np.sqrt(inflation * ((a * b) ** 2).sum() + 1e-12))


def _resized_field(field: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    stretch = np.divide(shape[1::-1], field.shape[1::-1])
    return (cv2.resize(field, shape[1::-1]) * stretch).astype(np.float32)
