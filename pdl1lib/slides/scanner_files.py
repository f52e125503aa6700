"""Whatever OpenSlide opens. JPEG and JPEG 2000 tiles of TIFF files are decoded directly."""

import os
import struct
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import openslide
import tifffile

from pdl1lib.slides.images import to_rgb
from pdl1lib.slides.jpeg import decode_jpeg, jpeg_header
from pdl1lib.slides.jpeg2000 import decode_jpeg2000
from pdl1lib.slides.source import (
    Level,
    Pixels,
    Pyramid,
    UnreadableBlockError,
    compute_exact_downsample,
    downsample_pixels,
)

BLOCK = 512
DIRECT_VENDORS = ("aperio", "generic-tiff")  # in others, tiles may overlap or levels be offset
JPEG, JPEG2000_YCBCR, JPEG2000_RGB = 7, 33003, 33005


class _Handle:
    """An OpenSlide handle that is replaced after an error, because one error breaks it for good."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.slide = openslide.OpenSlide(path)
        self.downsamples = self.slide.level_downsamples

    def close(self) -> None:
        del self.slide  # closes it once no thread is still reading; closing it outright would crash one

    def decode(self, level: int, block: tuple[int, int], column: int, row: int, reduction: int) -> Pixels:
        downsample = self.downsamples[level]
        corner = round(column * block[0] * downsample), round(row * block[1] * downsample)
        try:
            image = self.slide.read_region(corner, level, block)
        except openslide.OpenSlideError:
            # Another thread's block may be the damaged one, so try again on a handle of our own.
            try:
                fresh = openslide.OpenSlide(self.path)
                image = fresh.read_region(corner, level, block)
            except openslide.OpenSlideError as error:
                raise UnreadableBlockError(str(error)) from error
            self.slide = fresh
        return downsample_pixels(to_rgb(image), reduction)


def open_scanner_file(path: Path) -> Pyramid:
    with ExitStack() as stack:
        handle = _Handle(path)
        stack.callback(handle.close)
        properties, sizes = handle.slide.properties, handle.slide.level_dimensions
        pages = {}
        if properties["openslide.vendor"] in DIRECT_VENDORS:
            tiff = stack.enter_context(tifffile.TiffFile(path))
            tiled = [page for page in tiff.pages if isinstance(page, tifffile.TiffPage) and page.is_tiled]
            pages = {(page.imagewidth, page.imagelength): page for page in reversed(tiled)}

        levels = []
        for index, size in enumerate(sizes):
            page = pages.get(size)
            block = (page.tilewidth, page.tilelength) if page else (BLOCK, BLOCK)
            downsample = compute_exact_downsample(sizes[0], size) if page else handle.downsamples[index]
            level = Level(size, downsample, block, partial(handle.decode, index, block))
            levels.append(_use_direct_decoder(level, page) if page else level)

        def number(name: str) -> float:
            return float(properties.get(f"openslide.{name}", 0))

        x, y = int(number("bounds-x")), int(number("bounds-y"))
        width, height = int(number("bounds-width")), int(number("bounds-height"))
        mpp = number("mpp-x"), number("mpp-y")
        return Pyramid(
            levels,
            bounds=(x, y, width, height) if width and height else None,
            stated_mpp=mpp if all(mpp) else None,
            objective_power=number("objective-power") or None,
            close=stack.pop_all().close,
        )


def _use_direct_decoder(level: Level, page: tifffile.TiffPage) -> Level:
    """The level with a decoder that bypasses OpenSlide, if its tiles are of a kind that we decode."""
    codec = _select_codec(page)
    if codec is None:
        return level
    file, offsets, lengths = page.parent.filehandle, page.dataoffsets, page.databytecounts
    columns = -(-level.size[0] // level.block[0])
    # OpenJPEG's YCbCr conversion is up to one grey level off OpenSlide's, which full-size pixels must equal.
    rounds_differently = page.compression == JPEG2000_YCBCR and level.downsample == 1

    def decode(column: int, row: int, reduction: int) -> Pixels:
        if reduction == 1 and rounds_differently:
            return level.decode(column, row, reduction)
        index = row * columns + column
        try:
            pixels = codec(os.pread(file.fileno(), lengths[index], offsets[index]), reduction)
            if pixels.shape == (level.block[1] // reduction, level.block[0] // reduction, 3):
                return pixels
        except (ValueError, RuntimeError, IndexError, OSError, struct.error):
            pass
        return level.decode(column, row, reduction)  # OpenSlide tells an absent tile from a damaged one

    return replace(level, decode=decode)


def _select_codec(page: tifffile.TiffPage) -> Callable[[bytes, int], Pixels] | None:
    if page.samplesperpixel != 3 or page.dtype != np.uint8 or page.planarconfig != tifffile.PLANARCONFIG.CONTIG:
        return None
    if page.compression == JPEG:
        header = jpeg_header(page.jpegtables, page.photometric == tifffile.PHOTOMETRIC.YCBCR)
        size = page.tilewidth, page.tilelength
        return lambda data, reduction: decode_jpeg(header, data, size, reduction)
    if page.compression in (JPEG2000_RGB, JPEG2000_YCBCR):
        return partial(decode_jpeg2000, ycbcr=page.compression == JPEG2000_YCBCR)
    return None
