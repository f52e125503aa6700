"""What every file format is reduced to: a pyramid of levels, each decoded block by block."""

import os
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

Pixels = NDArray[np.uint8]
"""RGB, of shape (height, width, 3)."""
Box = tuple[int, int, int, int]
"""x, y, width, height."""
WHITE = 255


class UnreadableBlockError(Exception):
    """A damaged part of a file."""


@dataclass(frozen=True)
class Level:
    size: tuple[int, int]
    downsample: float
    block: tuple[int, int]
    decode: Callable[[int, int, int], Pixels]
    """(column, row, reduction) to that block, `reduction` times smaller a side. Thread-safe.

    The reduction is a power of two that divides both sides of `block`. Blocks at the right and bottom
    edges may come cut or padded. Raises UnreadableBlock.
    """


@dataclass(frozen=True)
class Pyramid:
    levels: list[Level]
    """Finest first."""
    close: Callable[[], None] = lambda: None
    bounds: Box | None = None
    stated_mpp: tuple[float, float] | None = None
    objective_power: float | None = None
    tile_directory: "TileDirectory | None" = None


@dataclass(frozen=True)
class TileDirectory:
    """Ready-cut tiles, whose positions on the slide are unknown. Their one level is a mosaic of them."""

    coords: NDArray[np.int64]
    read: Callable[[int, int, int], Pixels]
    """(x, y, side) to the tile at that place in the mosaic, resized to `side` pixels."""


def compute_exact_downsample(full: tuple[int, int], size: tuple[int, int]) -> float:
    """A level's downsample. One of 4.00015 is 4: the level's size was rounded, not its scale."""
    ratio = (full[0] / size[0] + full[1] / size[1]) / 2
    for whole in (2 ** round(np.log2(ratio)), round(ratio)):
        if all(abs(side / whole - reduced) <= 1 for side, reduced in zip(full, size, strict=True)):
            return float(whole)
    return ratio


def downsample_pixels(pixels: Pixels, reduction: int) -> Pixels:
    """Average squares of `reduction` pixels a side."""
    if reduction == 1:
        return pixels
    below, right = -pixels.shape[0] % reduction, -pixels.shape[1] % reduction
    if below or right:
        pixels = np.pad(pixels, ((0, below), (0, right), (0, 0)), mode="edge")
    return np.asarray(cv2.resize(pixels, None, fx=1 / reduction, fy=1 / reduction, interpolation=cv2.INTER_AREA))


def get_thread_count() -> int:
    """The cores that this process may use."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
