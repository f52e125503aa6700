"""What a thumbnail's colours say: background, stain or pen."""

import cv2
import numpy as np

from pdl1lib.slides import masks
from pdl1lib.slides.masks import Mask
from pdl1lib.slides.source import WHITE, Pixels

DEFAULT_BACKGROUND = 245
WIDEST_STROKE_UM = 2500
LEAST_RED_INK_UM2 = 20_000


class ColorChannels:
    """Per-pixel measures from 0 to 255, after scaling the channels so that the slide's background is white."""

    def __init__(self, pixels: Pixels) -> None:
        balanced = cv2.transform(pixels, np.diag(WHITE / _estimate_background(pixels)))
        self._hue, self.saturation, self.value = cv2.split(cv2.cvtColor(balanced, cv2.COLOR_RGB2HSV))
        self.darkness = WHITE - cv2.cvtColor(balanced, cv2.COLOR_RGB2GRAY)
        self.chroma = cv2.multiply(self.saturation, self.value, scale=1 / WHITE)
        """The brightest channel less the darkest."""

    def hue(self, start: int, stop: int) -> Mask:
        """Hues from `start` up to `stop`, in degrees, through red at 360 if `stop` is the smaller."""
        after, before = self._hue >= start // 2, self._hue < stop // 2
        return after & before if start < stop else after | before

    def brown(self) -> Mask:
        """DAB or pigment. Thin black ink is brownish too, but greyer for its darkness."""
        return self.hue(8, 42) & (self.chroma > 14) & ((self.chroma > self.darkness // 4) | (self.saturation > 110))


def find_pen(colors: ColorChannels, mpp: float, black_below: int) -> Mask:
    """Ink is known by a solid core of a colour that no stain has, and followed out to its faint rim."""
    chroma, saturation, value = colors.chroma, colors.saturation, colors.value

    green = colors.hue(70, 196) & (chroma > 30)
    green_on_tissue = colors.hue(196, 216) & (chroma > 20) & (value < 140)
    azure = colors.hue(196, 218) & (saturation > 135) & (chroma > 60)
    navy = colors.hue(218, 234) & ((saturation > 195) & (chroma > 60) | (chroma > 130))  # beyond haematoxylin
    cool_core = masks.apply_binary_opening(green | green_on_tissue | azure | navy, 40, mpp)
    cool = masks.apply_geodesic_dilation(cool_core, colors.hue(70, 256) & (chroma > 8), 400, mpp)

    dab = colors.brown() & (chroma > 24)
    black_core = masks.apply_binary_opening((value < black_below) & (chroma < 36) & ~dab, 70, mpp)
    black = masks.apply_geodesic_dilation(black_core, (value < 140) & (chroma < 60) & ~dab, 250, mpp)
    black = masks.apply_geodesic_dilation(black, (colors.darkness > 20) & (chroma < 24), 150, mpp)

    return masks.apply_binary_dilation(cool | black | _find_red_pen(colors, mpp), 32, mpp)


def _find_red_pen(colors: ColorChannels, mpp: float) -> Mask:
    """Blood has almost the hue of red ink, so red counts only on a slide with a stroke of pure red."""
    core = masks.apply_binary_opening(colors.hue(350, 8) & (colors.saturation > 220) & (colors.value > 150), 70, mpp)
    if np.count_nonzero(core) * mpp**2 < LEAST_RED_INK_UM2:
        return np.zeros_like(core)
    red = colors.hue(346, 12) & (colors.chroma > 12)
    depth_um = cv2.distanceTransform(red.view(np.uint8), cv2.DIST_L2, 3) * mpp
    pools = masks.select_seeded_components(depth_um > WIDEST_STROKE_UM / 2, red)
    if not (core & ~pools).any():
        return np.zeros_like(core)
    strokes = masks.apply_binary_opening(masks.apply_binary_closing(red & ~pools, 60, mpp), 60, mpp)
    rim = colors.hue(342, 12) | colors.hue(334, 12) & (colors.saturation > 120)
    return masks.apply_geodesic_dilation(strokes, rim & (colors.chroma > 8), 300, mpp)


def _estimate_background(pixels: Pixels) -> np.ndarray:
    """The median colour of what is bright, flat and unstained. Pure white is a scanner's padding."""
    step = max(1, max(pixels.shape) // 256)
    sample = np.ascontiguousarray(pixels[::step, ::step])
    red, green, blue = np.moveaxis(sample.astype(np.int16), 2, 0)
    lowest, highest = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    flat = cv2.morphologyEx(green, cv2.MORPH_GRADIENT, np.ones((3, 3), np.uint8)) <= 4
    blank = flat & (lowest > 190) & (highest - lowest < 20) & (red - green < 10) & (blue - green < 10)
    for candidates in (blank & (lowest < WHITE), blank):
        if candidates.mean() > 0.01:
            return np.median(sample[candidates], axis=0)
    return np.full(3, DEFAULT_BACKGROUND)
