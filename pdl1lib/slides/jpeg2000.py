"""Decoding JPEG 2000 tiles at reduced size.

imagecodecs cannot be asked for a lower resolution, and Pillow holds the GIL while it decodes one. But
where a codestream stores coarse detail first, its start is the codestream of a smaller image: only
the header has to say so, and the decoder stops early.
"""

import struct
from functools import cache

import cv2
import imagecodecs
import numpy as np

from pdl1lib.slides.source import Pixels, downsample_pixels

START, SIZ, COD, QCD, COM, SOT, SOD = (bytes([255, code]) for code in (0x4F, 0x51, 0x52, 0x5C, 0x64, 0x90, 0x93))
GEOMETRY = struct.Struct(">8I")  # image size and offset, then tile size and offset
GEOMETRY_AT, CHROMA_STEP_AT = 8, 46
LAYER_FIRST, RESOLUTION_FIRST = 0, (1, 2)  # progression orders


def decode_jpeg2000(data: bytes, reduction: int, ycbcr: bool = False) -> Pixels:
    smaller, in_codec = _drop_levels(data, reduction.bit_length() - 1) if reduction > 1 else (data, 1)
    pixels = imagecodecs.jpeg2k_decode(smaller)
    if ycbcr and data[CHROMA_STEP_AT] == 1:  # imagecodecs converts only subsampled YCbCr
        pixels = cv2.cvtColor(pixels[..., [0, 2, 1]], cv2.COLOR_YCrCb2RGB)
    if in_codec > 1:
        kernel = _centring_kernel(in_codec)
        pixels = cv2.sepFilter2D(pixels, -1, kernel, kernel, anchor=(1, 1), borderType=cv2.BORDER_REPLICATE)
    return downsample_pixels(pixels, reduction // in_codec)


def _drop_levels(data: bytes, requested: int) -> tuple[bytes, int]:
    """The codestream less up to `requested` wavelet levels, and how many times smaller its image is."""
    if data[:4] != START + SIZ:
        return data, 1
    segments, at = {}, 2
    while (marker := data[at : at + 2]) in (SIZ, COD, QCD, COM):
        end = at + 2 + int.from_bytes(data[at + 2 : at + 4])
        segments[marker], at = bytearray(data[at:end]), end
    if marker != SOT or data[at + 12 : at + 14] != SOD or not {COD, QCD} <= segments.keys():
        return data, 1

    width, height, x, y, tile_width, tile_height, *_ = GEOMETRY.unpack_from(data, GEOMETRY_AT)
    coding = segments[COD]
    order, layers, levels = coding[5], int.from_bytes(coding[6:8]), coding[9]
    coarse_first = order in RESOLUTION_FIRST or (order == LAYER_FIRST and layers == 1)
    if not coarse_first or x or y or tile_width < width or tile_height < height:
        return data, 1

    dropped = min(requested, levels)
    size = width >> dropped, height >> dropped
    GEOMETRY.pack_into(segments[SIZ], GEOMETRY_AT - len(START), *size, 0, 0, *size, 0, 0)
    coding[9] = levels - dropped
    if coding[4] & 1:  # a precinct size for each level
        del coding[len(coding) - dropped :]
        coding[2:4] = (len(coding) - 2).to_bytes(2)
    return b"".join([START, segments[SIZ], coding, segments[QCD], data[at:]]), 2**dropped


@cache
def _centring_kernel(reduction: int) -> np.ndarray:
    """Cubic weights that move a wavelet's samples from the first pixel of each square to its centre."""
    distance = np.abs(np.arange(-1, 3) - (1 - 1 / reduction) / 2)
    near = 1.25 * distance**3 - 2.25 * distance**2 + 1
    far = -0.75 * (distance - 1) * (distance - 2) ** 2
    return np.where(distance < 1, near, far).astype(np.float32)
