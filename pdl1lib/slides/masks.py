"""Operations on boolean masks, with distances in microns."""

import cv2
import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]


def apply_binary_dilation(mask: Mask, radius_um: float, mpp: float) -> Mask:
    return _morph(cv2.MORPH_DILATE, mask, radius_um / mpp)


def apply_binary_opening(mask: Mask, width_um: float, mpp: float) -> Mask:
    return _morph(cv2.MORPH_OPEN, mask, width_um / 2 / mpp)


def apply_binary_closing(mask: Mask, width_um: float, mpp: float) -> Mask:
    margin = round(width_um / 2 / mpp) + 1  # or OpenCV would bridge to the image's edge too
    return _morph(cv2.MORPH_CLOSE, np.pad(mask, margin), margin - 1)[margin:-margin, margin:-margin]


def apply_geodesic_dilation(seeds: Mask, through: Mask, reach_um: float, mpp: float) -> Mask:
    """The seeds, and what can be reached from them in `reach_um` without leaving `through`."""
    if not seeds.any():
        return seeds
    allowed = seeds | through
    for _ in range(round(reach_um / mpp)):
        seeds = _morph(cv2.MORPH_DILATE, seeds, 1) & allowed
    return seeds


def select_seeded_components(seeds: Mask, mask: Mask) -> Mask:
    """The pieces of `mask` that hold a seed."""
    count, labels = cv2.connectedComponents(mask.view(np.uint8))
    pieces = np.asarray(labels, np.int32)
    seeded = np.zeros(count, bool)
    seeded[pieces[seeds & mask]] = True
    return seeded.take(pieces)


def _morph(operation: int, mask: Mask, radius_px: float) -> Mask:
    side = 2 * round(radius_px) + 1
    if side == 1 or not mask.any():
        return mask
    disc = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))
    return cv2.morphologyEx(mask.view(np.uint8), operation, disc).view(bool)
