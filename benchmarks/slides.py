"""Aperio-style slides made of real tiles, for timing.

Each slide is a disc of tissue on background, laid out from a small pool of tiles that are encoded once.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import imagecodecs
import numpy as np
import tifffile
from PIL import Image

from pdl1lib.errors import InputError
from pdl1lib.files import replace_atomically
from pdl1lib.names import IMAGE_SUFFIXES
from pdl1lib.simulate.anatomy import generate_tissue_map
from pdl1lib.simulate.he import render_he

POOL = 96
TILE_UM = 128
BACKGROUND = 243
JPEG_QUALITY = {"JPEG/RGB": 30, "JPEG/YCC": 70}  # 30 is the setting in the header of CMU-1, a real scan
JPEG2000_PSNR = 42
JPEG, JPEG2000_RGB = 7, 33005


@dataclass(frozen=True)
class SlideConfig:
    mpp: float
    tiles: int
    """Roughly how many tiles of 128 µm are tissue."""
    block: int = 240
    """Side of the file's own tiles. Aperio's scanners use 240 or 256."""
    codec: str = "JPEG/RGB"


SLIDE_CONFIGS = {
    "20x_jpeg": SlideConfig(0.5, 2_000),
    "40x_jpeg": SlideConfig(0.25, 2_000),
    "0.23um_jpeg": SlideConfig(0.23, 2_000, block=256),
    "40x_jpeg2000": SlideConfig(0.25, 2_000, block=256, codec="J2K/KDU"),
    "biopsy": SlideConfig(0.5, 100),
    "resection": SlideConfig(0.5, 40_000, block=256, codec="JPEG/YCC"),
}


def build_slides(tile_directory: Path, out: Path) -> dict[str, Path]:
    """Write each slide of `SLIDE_CONFIGS` that `out` lacks, from images anywhere under `tile_directory`."""
    paths = {name: out / f"{name}.svs" for name in SLIDE_CONFIGS}
    for name, path in paths.items():
        if not path.exists():
            write_slide(path, load_tile_pool(tile_directory), SLIDE_CONFIGS[name])
    return paths


def write_slide(path: Path, pool: list[np.ndarray], config: SlideConfig) -> None:
    """Level 0 and levels 4 and 16 times smaller. Each image of the pool fills a cell of about 128 µm."""
    block = config.block
    split = round(0.5 / config.mpp)  # blocks along a cell's side
    cell = block * split
    layout = _build_layout(config.tiles * (TILE_UM / config.mpp / cell) ** 2, len(pool))
    side = len(layout) * cell
    cells = [cv2.resize(image, (cell, cell), interpolation=cv2.INTER_CUBIC) for image in pool]
    cells.append(np.full((cell, cell, 3), BACKGROUND, np.uint8))

    def full_size() -> Iterator[bytes]:
        corners = range(0, cell, block)
        encoded = [
            [[_encode_block(c[y:, x:][:block, :block], config) for x in corners] for y in corners] for c in cells
        ]
        for row in layout:
            for y in range(split):
                for index in row:
                    yield from encoded[index][y]

    def reduced(downsample: int) -> Iterator[bytes]:
        small, per_block = _resize_cells(cells, cell // downsample), downsample // split
        padded = np.pad(layout, (0, -len(layout) % per_block), constant_values=len(pool))
        for y in range(0, len(padded), per_block):
            for x in range(0, len(padded), per_block):
                yield _encode_block(_build_mosaic(small, padded[y : y + per_block, x : x + per_block]), config)

    description = (
        f"Aperio Image Library (pdl1lib benchmark)\r\n{side}x{side} ({block}x{block}) {config.codec}"
        f"|AppMag = {20 * split}|MPP = {config.mpp}"
    )
    page: dict[str, Any] = {"description": description, "metadata": None, "photometric": "rgb"}
    tiled: dict[str, Any] = page | {"dtype": np.uint8, "tile": (block, block), "compression": JPEG}
    if config.codec == "J2K/KDU":
        tiled["compression"] = JPEG2000_RGB
    elif config.codec == "JPEG/RGB":
        tiled["compressionargs"] = {"outcolorspace": "rgb"}
    with replace_atomically(path) as temporary, tifffile.TiffWriter(temporary) as tiff:
        tiff.write(full_size(), shape=(side, side, 3), **tiled)
        tiff.write(_build_mosaic(_resize_cells(cells, 4), layout), **page)  # Aperio's second page is a thumbnail
        for downsample in (4, 16):
            tiff.write(reduced(downsample), shape=(side // downsample, side // downsample, 3), **tiled)


def simulate_tile_pool() -> list[np.ndarray]:
    generator = np.random.default_rng(0)
    pixels = render_he(generator, generate_tissue_map(generator, POOL * TILE_UM**2, 0.1, glandular=0.7), 0.5)
    tiles = [
        pixels[y : y + 256, x : x + 256] for y, x in product(*(range(0, side - 255, 256) for side in pixels.shape[:2]))
    ]
    return sorted(tiles, key=np.mean)[: POOL // 2]  # those with no background


def load_tile_pool(directory: Path) -> list[np.ndarray]:
    files = sorted(file for file in directory.rglob("*") if file.suffix.lower() in IMAGE_SUFFIXES)
    if not files:
        raise InputError(f"{directory} holds no images. Give a directory of H&E tiles at about 0.5 µm/px.")
    return [np.asarray(Image.open(file).convert("RGB")) for file in files[:: max(1, len(files) // POOL)][:POOL]]


def _build_layout(tissue_cells: float, pool: int) -> np.ndarray:
    """Each cell's index in the pool, or `pool` for background."""
    radius = math.sqrt(tissue_cells / math.pi)
    offsets = np.arange(-math.ceil(radius) - 2, math.ceil(radius) + 3)
    inside = np.hypot(offsets, offsets[:, None]) <= radius
    return np.where(inside, np.random.default_rng(0).integers(pool, size=inside.shape), pool)


def _resize_cells(cells: list[np.ndarray], size_px: int) -> np.ndarray:
    return np.stack([cv2.resize(cell, (size_px, size_px), interpolation=cv2.INTER_AREA) for cell in cells])


def _build_mosaic(cells: np.ndarray, layout: np.ndarray) -> np.ndarray:
    return cells[layout].swapaxes(1, 2).reshape(len(layout) * cells.shape[1], -1, 3)


def _encode_block(pixels: np.ndarray, config: SlideConfig) -> Any:
    pixels = np.ascontiguousarray(pixels)
    if config.codec == "J2K/KDU":
        return imagecodecs.jpeg2k_encode(pixels, JPEG2000_PSNR, codecformat="j2k", reversible=False, mct=True)
    space = "rgb" if config.codec == "JPEG/RGB" else "ycbcr"
    return imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY[config.codec], colorspace="rgb", outcolorspace=space)
