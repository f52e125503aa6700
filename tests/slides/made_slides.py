"""Small slide files with known content."""

import cv2
import imagecodecs
import numpy as np
import openslide
import tifffile
from PIL import Image

from pdl1lib.slides import TileGrid, read_tiles

GLASS = 243
PINK = (215, 140, 185)
CODECS = {
    "jpeg": {"compression": "jpeg", "compressionargs": {"level": 90}},
    "jpeg_rgb": {"compression": "jpeg", "compressionargs": {"level": 90, "outcolorspace": "rgb"}},
    "jpeg2000": {"compression": 33005, "compressionargs": {"codecformat": "j2k", "level": 45}},
    "jpeg2000_ycbcr": {"compression": 33003},
    "deflate": {"compression": "deflate"},
}


def tissue(height, width, colour=PINK, grain=6, seed=0):
    """Mottled stain, with blotches about `grain` pixels wide."""
    noise = np.random.default_rng(seed).uniform(0.6, 1.4, (height // grain + 2, width // grain + 2))
    density = cv2.resize(noise.astype(np.float32), (width, height), interpolation=cv2.INTER_CUBIC)
    return (GLASS * (np.array(colour, np.float32) / GLASS) ** density[..., None]).astype(np.uint8)


def glass(height, width):
    return np.full((height, width, 3), GLASS, np.uint8)


def write_png(path, pixels):
    Image.fromarray(pixels).save(path, compress_level=0)
    return path


def write_svs(path, pixels, header="AppMag = 20|MPP = 0.5", codec="jpeg", block=240, downsamples=()):
    with tifffile.TiffWriter(path) as tiff:
        for downsample in (1, *downsamples):
            height, width = (side // downsample for side in pixels.shape[:2])
            whole = pixels[: height * downsample, : width * downsample]
            level = cv2.resize(whole, (width, height), interpolation=cv2.INTER_AREA)
            tiff.write(
                _ycbcr_tiles(level, block) if codec == "jpeg2000_ycbcr" else level,
                shape=level.shape,
                dtype=np.uint8,
                photometric="rgb",
                tile=(block, block),
                description=f"Aperio Image Library\r\n{width}x{height}|{header}",
                metadata=None,
                **CODECS[codec],
            )
    return path


def _ycbcr_tiles(pixels, block):
    ycbcr = np.asarray(Image.fromarray(pixels).convert("YCbCr"))
    padded = np.pad(ycbcr, ((0, block), (0, block), (0, 0)), mode="edge")
    for y in range(0, len(pixels), block):
        for x in range(0, pixels.shape[1], block):
            tile = padded[y : y + block, x : x + block].copy()
            yield imagecodecs.jpeg2k_encode(tile, 50, codecformat="j2k", mct=False)


def write_scn(path, pixels, offset, canvas):
    """A Leica file at 0.5 µm/px: a scan at `offset` on a transparent square canvas."""
    height, width = pixels.shape[:2]
    nm = 500
    description = f"""<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
        <collection sizeX="{canvas * nm}" sizeY="{canvas * nm}"><image>
        <pixels><dimension sizeX="{width}" sizeY="{height}" r="0" ifd="0"/></pixels>
        <view sizeX="{width * nm}" sizeY="{height * nm}"
            offsetX="{offset[0] * nm}" offsetY="{offset[1] * nm}"/>
        <scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
        <illuminationSettings><illuminationSource>brightfield</illuminationSource></illuminationSettings>
        </scanSettings></image></collection></scn>"""
    resolution = {"resolution": (20_000, 20_000), "resolutionunit": "centimeter"}
    tifffile.imwrite(path, pixels, tile=(256, 256), description=description, metadata=None, **resolution)
    return path


def damage(path, blocks, page=0):
    """Overwrite these blocks of a level with zeros."""
    with tifffile.TiffFile(path) as tiff:
        offsets, lengths = tiff.pages[page].dataoffsets, tiff.pages[page].databytecounts
    with path.open("r+b") as file:
        for block in blocks:
            file.seek(offsets[block])
            file.write(bytes(lengths[block]))


def all_tiles(slide, grid, batch_size=64):
    return np.concatenate([batch.pixels for batch in read_tiles(slide, grid, batch_size)])


def reference_tiles(path, grid, resample=Image.Resampling.BICUBIC):
    """Level 0 through OpenSlide, with an antialiased resize."""
    with openslide.OpenSlide(path) as slide:
        regions = [slide.read_region(xy, 0, (grid.size_level0,) * 2) for xy in grid.coords.tolist()]
    return np.stack([region.convert("RGB").resize((grid.tile_px,) * 2, resample) for region in regions])


def grid_at(coords, size=256, tile_px=256, mpp=0.5):
    return TileGrid(np.array(coords, np.int64).reshape(-1, 2), size, size, tile_px, mpp)


def difference(first, second):
    return np.abs(np.asarray(first, float) - second).mean()
