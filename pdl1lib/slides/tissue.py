"""Telling tissue from background, pen, coverslip edges and blur."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from pdl1lib.params.tiling import Tiling
from pdl1lib.slides import masks
from pdl1lib.slides.colors import ColorChannels, find_pen
from pdl1lib.slides.masks import Mask
from pdl1lib.slides.slide import Slide, Thumbnail

MASK_MPP = {"hysteresis": 16, "rgb_canny": 16, "ihc": 8}
BLACK_INK = {"hysteresis": 80, "rgb_canny": 80, "ihc": 50}  # dense DAB over haematoxylin is nearly black
MAX_MASK_PX = 4096
FAINT, CLEAR = 5, 20  # the hysteresis thresholds, in grey levels below the background
FAT_CELL_UM = 100
SPECK_UM = 64
COVERSLIP_EDGE_UM = 200
FOCUS_MPP = 2
FOCUS_WINDOW_UM = 128
CANNY_THRESHOLDS = 30, 60
MIN_EDGE_FRACTION = 0.02


@dataclass(frozen=True)
class Tissue:
    thumbnail: Thumbnail
    mask: Mask
    """True on tissue; as large as the thumbnail."""
    area_mm2: float
    """NaN for a directory of tiles, all of which count as tissue."""


def find_tissue(slide: Slide, tiling: Tiling) -> Tissue:
    """Run the detector that `tiling.tissue` names. A blank slide gives an empty mask."""
    if not slide.has_coords:
        thumbnail = slide.thumbnail(512)
        return Tissue(thumbnail, np.ones(thumbnail.pixels.shape[:2], bool), math.nan)

    # A power of two is decoded without resampling, and is the same scale on a 20x and a 40x scan.
    requested = min(MASK_MPP[tiling.tissue], tiling.tile_um / 4) / slide.mpp
    power = max(round(math.log2(requested)), math.ceil(math.log2(max(slide.bounds[2:]) / MAX_MASK_PX)))
    thumbnail = slide.thumbnail(MAX_MASK_PX, slide.mpp * 2**power)
    colors, mpp = ColorChannels(thumbnail.pixels), thumbnail.mpp

    pen = find_pen(colors, mpp, BLACK_INK[tiling.tissue])
    faint, clear = _threshold_ihc(colors, mpp) if tiling.tissue == "ihc" else _threshold_he(colors, mpp)
    if tiling.tissue == "rgb_canny":
        mask = masks.apply_binary_closing(clear & ~pen, SPECK_UM, mpp) & ~pen
        mask &= _compute_focus_mask(slide, thumbnail, mask)
    else:
        seeds = masks.apply_binary_opening(masks.apply_binary_closing(clear & ~pen, SPECK_UM, mpp), SPECK_UM, mpp)
        mask = masks.select_seeded_components(seeds, masks.apply_binary_closing(faint & ~pen, FAT_CELL_UM, mpp) & ~pen)

    # Tiles are laid on damage too, so that reading them counts the loss.
    for x, y, width, height in thumbnail.damaged:
        corners = (np.array([[x, y], [x + width, y + height]]) - thumbnail.origin) / thumbnail.downsample
        (left, top), (right, bottom) = corners.round().clip(0).astype(int)
        mask[top:bottom, left:right] = True
    return Tissue(thumbnail, mask, int(np.count_nonzero(mask)) * (mpp / 1000) ** 2)


def _threshold_he(colors: ColorChannels, mpp: float) -> tuple[Mask, Mask]:
    """Faintly and clearly stained pixels. Coverslip edges, shadows and dust are dark but grey or tan."""
    chroma, darkness = colors.chroma, colors.darkness
    purple_to_red = colors.hue(228, 8) & (chroma > 3) & (chroma > darkness // 5)
    brown = colors.brown() & (chroma > 30)
    blue = colors.hue(200, 228) & (chroma > 16)
    stained = purple_to_red | brown
    if np.count_nonzero(blue) > np.count_nonzero(colors.hue(280, 8) & (chroma > 16)):
        stained |= blue  # haematoxylin without eosin; on an H&E slide this blue is ink
    return stained & (darkness > FAINT), stained & (darkness > CLEAR) & (chroma > 12)


def _threshold_ihc(colors: ColorChannels, mpp: float) -> tuple[Mask, Mask]:
    """The same for IHC, where blue and brown mix to grey: grey counts beside colour, or broad and grainy."""
    chroma, darkness = colors.chroma, colors.darkness
    coloured = colors.hue(196, 8) & (chroma > 6) & (chroma > darkness // 6) | colors.brown()
    grainy = cv2.absdiff(darkness, cv2.medianBlur(darkness, 5)) > 3  # a shadow's slope equals its median
    mixed = masks.apply_binary_closing(grainy & (darkness > 2 * CLEAR), SPECK_UM, mpp)
    clear = coloured & (darkness > CLEAR / 2) | masks.apply_binary_opening(mixed, COVERSLIP_EDGE_UM, mpp)
    return masks.apply_geodesic_dilation(clear, darkness > FAINT, 100, mpp), clear


def _compute_focus_mask(slide: Slide, thumbnail: Thumbnail, mask: Mask) -> Mask:
    """Where Canny finds edges at the scale of nuclei. Only the parts with tissue are read."""
    if slide.mpp > 2 * FOCUS_MPP:
        return mask
    zoom = 2 ** max(0, round(math.log2(thumbnail.mpp / max(FOCUS_MPP, slide.mpp))))
    side, scale = max(1, 2048 // zoom), thumbnail.downsample
    edges = np.zeros(mask.shape, np.float32)
    for top in range(0, mask.shape[0], side):
        for left in range(0, mask.shape[1], side):
            part = mask[top : top + side, left : left + side]
            if part.any():
                height, width = part.shape
                x, y = thumbnail.origin[0] + left * scale, thumbnail.origin[1] + top * scale
                pixels, _ = slide.render(x, y, (scale / zoom, scale / zoom), (width * zoom, height * zoom))
                grey = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
                # Only the finest detail: a dark structure keeps a steep outline even when it is blurred.
                detail = cv2.addWeighted(grey, 1, cv2.GaussianBlur(grey, (3, 3), 0), -1, 128)
                found = cv2.Canny(detail, *CANNY_THRESHOLDS)
                edge_fraction = cv2.resize(found, (width, height), interpolation=cv2.INTER_AREA) / 255
                edges[top : top + side, left : left + side] = edge_fraction
    window = 2 * round(FOCUS_WINDOW_UM / 2 / thumbnail.mpp) + 1
    return cv2.blur(edges, (window, window)) >= MIN_EDGE_FRACTION
