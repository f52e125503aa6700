"""An open slide, whatever its format."""

import math
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import openslide
import simplejpeg

from pdl1lib.display import render_jpeg, render_table
from pdl1lib.errors import SlideError
from pdl1lib.names import is_feature_file
from pdl1lib.slides.dicom import open_dicom
from pdl1lib.slides.images import open_image, open_tile_directory
from pdl1lib.slides.plane import Plane
from pdl1lib.slides.scale import FIX, resolve_mpp
from pdl1lib.slides.scanner_files import open_scanner_file
from pdl1lib.slides.source import WHITE, Box, Level, Pixels, Pyramid, UnreadableBlockError, get_thread_count

MAX_SIDE_PX = 2_000_000
MAX_SIDE_MM = 300
# Regions are assembled in pieces of at most this side, so that memory follows the output's size.
PATCH_PX, PATCH_BLOCKS = 2048, 8


@dataclass(frozen=True)
class Thumbnail:
    pixels: Pixels
    origin: tuple[int, int]
    """Level-0 x, y of the top-left corner."""
    downsample: float
    """Level-0 pixels per thumbnail pixel."""
    mpp: float
    damaged: tuple[Box, ...] = ()
    """Level-0 rectangles that could not be decoded, and are white here."""

    def _repr_html_(self) -> str:
        return render_jpeg(simplejpeg.encode_jpeg(self.pixels, 90), min(self.pixels.shape[1], 800))


class Slide:
    """Made by `open_slide`. Reading is thread-safe."""

    def __init__(self, path: Path, source: Pyramid, mpp: float) -> None:
        self.path = path
        self.source = source
        self.mpp = mpp
        """Microns per level-0 pixel; NaN for a directory of tiles."""
        self.dimensions = source.levels[0].size
        self.bounds: Box = source.bounds or (0, 0, *self.dimensions)
        """The scanned part of the canvas."""
        self.has_coords = source.tile_directory is None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Slide({self.path.name!r}, dimensions={self.dimensions}, mpp={self.mpp:.4g})"

    def _repr_html_(self) -> str:
        width, height = (side * self.mpp / 1000 for side in self.bounds[2:])
        scale = {"scale": f"{self.mpp:.4g} µm/px", "size": f"{width:.1f} × {height:.1f} mm"} if self.has_coords else {}
        summary = scale | {"pixels": "{:,} × {:,}".format(*self.dimensions), "levels": len(self.source.levels)}
        return render_table(self.path.name, summary) + self.thumbnail(512)._repr_html_()

    def close(self) -> None:
        self.source.close()

    def thumbnail(self, max_px: int = 2048, mpp: float | None = None) -> Thumbnail:
        """The bounds at `mpp`, or coarser if a side would pass `max_px`. Never finer than level 0."""
        x, y, width, height = self.bounds
        requested = mpp / self.mpp if mpp and self.has_coords else 1.0
        downsample = max(1.0, requested, max(width, height) / max_px)
        size = math.ceil(width / downsample - 1e-6), math.ceil(height / downsample - 1e-6)
        pixels, damaged = self.render(x, y, (downsample, downsample), size)
        return Thumbnail(pixels, (x, y), downsample, downsample * self.mpp, damaged)

    def read_region(
        self, x: float, y: float, width: float, height: float, size: tuple[int, int] | None = None
    ) -> Pixels:
        """A rectangle in level-0 pixels, resized to `size` (width, height). White beyond the image."""
        size = size or (round(width), round(height))
        pixels, damaged = self.render(x, y, (width / size[0], height / size[1]), size)
        if damaged:
            raise SlideError(f"{self.path.name} is damaged at x, y = {damaged[0][:2]}. Copy or scan it again.")
        return pixels

    def render(
        self, x: float, y: float, scale: tuple[float, float], size: tuple[int, int]
    ) -> tuple[Pixels, tuple[Box, ...]]:
        """`size` pixels of `scale` level-0 pixels each from x, y on, and the damage among them."""
        pixels = np.empty((size[1], size[0], 3), np.uint8)
        damaged: set[Box] = set()

        def fill(levels: list[Level], column: int, row: int, out: Pixels) -> None:
            plane = Plane.choose(levels, min(scale))

            def block_or_white(column: int, row: int) -> Pixels:
                try:
                    return plane.decode(column, row)
                except UnreadableBlockError:
                    if plane.level is not levels[0]:
                        raise
                    width, height = plane.level.block
                    damaged.add((column * width, row * height, width, height))
                    return np.full((plane.block[1], plane.block[0], 3), WHITE, np.uint8)

            corner = x + column * scale[0], y + row * scale[1]
            window = plane.window(*corner, out.shape[1] * scale[0], out.shape[0] * scale[1])
            try:
                plane.render(window, out, block_or_white)
            except UnreadableBlockError:  # one coarse block spans millimetres, which a finer level still has
                fill(levels[: levels.index(plane.level)], column, row, out)

        best = Plane.choose(self.source.levels, min(scale))
        block = max(best.block)
        side = max(1, int(block * min(PATCH_BLOCKS, max(1, PATCH_PX // block)) * best.downsample / max(scale)))
        patches = [
            (self.source.levels, column, row, pixels[row : row + side, column : column + side])
            for row in range(0, size[1], side)
            for column in range(0, size[0], side)
        ]
        with ThreadPoolExecutor(get_thread_count()) as pool:
            list((pool.map if len(patches) > 1 else map)(lambda patch: fill(*patch), patches))
        return pixels, tuple(sorted(damaged))


def open_slide(path: Path | str, mpp: float | None = None) -> Slide:
    """Open a slide file, a plain image, a DICOM directory or a directory of ready-cut tiles.

    `mpp` is the true microns per pixel, and overrules the file. Raises SlideError.
    """
    path = Path(path).expanduser()
    source = open_source(path)
    try:
        slide = Slide(path, source, math.nan if source.tile_directory else resolve_mpp(path, source, mpp))
        _check_size(slide)
    except SlideError:
        source.close()
        raise
    return slide


def open_source(path: Path) -> Pyramid:
    if not path.exists():
        raise SlideError(f"{path} does not exist. Check the path.")
    if is_feature_file(path):
        raise SlideError(f"{path.name} is a feature file, and pixels are required here. Give the slide itself.")
    try:
        if path.is_dir():
            files = [file for file in path.iterdir() if not file.name.startswith(".") and file.is_file()]
            if any(file.suffix.lower() == ".dcm" for file in files):
                return open_dicom(path)
            return open_tile_directory(path, files)
        vendor = openslide.OpenSlide.detect_format(path)
        if vendor == "dicom":
            try:
                return open_scanner_file(path)
            except openslide.OpenSlideError:  # it refuses some colour spaces that wsidicom reads
                return open_dicom(path)
        return open_scanner_file(path) if vendor else open_image(path)
    except SlideError:
        raise
    except Exception as error:  # each format's library fails in ways of its own on a damaged file
        raise SlideError(
            f"{path.name} cannot be read as a slide or an image ({error}). "
            "Check that the file is complete and that OpenSlide supports its format."
        ) from error


def _check_size(slide: Slide) -> None:
    side = max(slide.bounds[2:])
    if side > MAX_SIDE_PX:
        raise SlideError(f"{slide.path.name} is {side:,} pixels long, and the limit is {MAX_SIDE_PX:,}. Crop it.")
    if (length := side * slide.mpp / 1000) > MAX_SIDE_MM:
        raise SlideError(
            f"At {slide.mpp:g} µm/px, {slide.path.name} is {length:,.0f} mm long, "
            f"and the limit is {MAX_SIDE_MM} mm. {FIX}"
        )
