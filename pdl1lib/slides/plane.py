"""Reading rectangles from one level at one reduction, and resampling them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np
from PIL import Image

from pdl1lib.slides.source import WHITE, Level, Pixels

MAX_ENLARGEMENT = 1.04  # lets a 40x slide at up to 0.26 µm/px be decoded at half size
MAX_PLAIN_CUBIC = 1.2  # shrinking by more than this needs a wider kernel against aliasing


def choose_reduction(downsample: float) -> int:
    """The power of two by which to reduce while decoding, on the way to `downsample`."""
    return 2 ** max(0, math.floor(math.log2(downsample * MAX_ENLARGEMENT)))


@dataclass(frozen=True)
class Plane:
    """A level as it looks when its blocks are decoded `reduction` times smaller."""

    level: Level
    reduction: int

    @classmethod
    def choose(cls, levels: list[Level], downsample: float, headroom: float = 1) -> "Plane":
        """The cheapest plane for `downsample`, from a level that is at least `headroom` times finer."""
        fine_enough = [level for level in levels if level.downsample * headroom <= downsample * 1.001]
        level = fine_enough[-1] if fine_enough else levels[0]
        return cls(level, math.gcd(choose_reduction(downsample / level.downsample), *level.block))

    @cached_property
    def downsample(self) -> float:
        return self.level.downsample * self.reduction

    @cached_property
    def block(self) -> tuple[int, int]:
        return self.level.block[0] // self.reduction, self.level.block[1] // self.reduction

    @cached_property
    def size(self) -> tuple[int, int]:
        return -(-self.level.size[0] // self.reduction), -(-self.level.size[1] // self.reduction)

    def decode(self, column: int, row: int) -> Pixels:
        return self.level.decode(column, row, self.reduction)

    def window(self, x: float, y: float, width: float, height: float) -> "Window":
        """The pixels and blocks under a rectangle given in level-0 pixels."""
        scale, (block_width, block_height) = self.downsample, self.block
        edges = x / scale, y / scale, (x + width) / scale, (y + height) / scale
        left, top, right, bottom = (
            math.floor(edges[0]),
            math.floor(edges[1]),
            math.ceil(edges[2]),
            math.ceil(edges[3]),
        )
        x0, y0, x1, y1 = max(left, 0), max(top, 0), min(right, self.size[0]), min(bottom, self.size[1])
        columns = range(x0 // block_width, -(-x1 // block_width) if x1 > x0 else 0)
        rows = range(y0 // block_height, -(-y1 // block_height) if y1 > y0 else 0)
        return Window(edges, (left, top, right, bottom), (x0, y0, x1, y1), columns, rows)

    def render(self, window: "Window", out: Pixels, blocks: Callable[[int, int], Pixels]) -> None:
        """Fill `out` with the window, white beyond the image. `blocks` is `decode`, or a cache of it."""
        left, top, right, bottom = window.whole
        shape = bottom - top, right - left, 3
        aligned = window.edges == window.whole
        canvas = out if aligned and shape == out.shape else np.empty(shape, np.uint8)
        if window.inside != window.whole:
            canvas.fill(WHITE)
        block_width, block_height = self.block
        x0, y0, x1, y1 = window.inside
        for row in window.rows:
            y = row * block_height
            ya, yb = max(y0, y), min(y1, y + block_height)
            for column in window.columns:
                x = column * block_width
                xa, xb = max(x0, x), min(x1, x + block_width)
                block = blocks(column, row)
                canvas[ya - top : yb - top, xa - left : xb - left] = block[ya - y : yb - y, xa - x : xb - x]
        if canvas is out:
            return
        size = out.shape[1], out.shape[0]
        if aligned and max(shape[1] / size[0], shape[0] / size[1]) <= MAX_PLAIN_CUBIC:
            cv2.resize(canvas, size, out, interpolation=cv2.INTER_CUBIC)
        else:
            edges = window.edges
            box = edges[0] - left, edges[1] - top, edges[2] - left, edges[3] - top
            out[:] = np.asarray(Image.fromarray(canvas).resize(size, Image.Resampling.BICUBIC, box))


@dataclass(slots=True)
class Window:
    """Left, top, right and bottom, in a plane's pixels."""

    edges: tuple[float, float, float, float]
    whole: tuple[int, int, int, int]
    """The edges, rounded outwards."""
    inside: tuple[int, int, int, int]
    """The part of that which the image covers."""
    columns: range
    rows: range
