"""Decoding a TIFF's JPEG tiles at reduced size."""

import simplejpeg

from pdl1lib.slides.source import Pixels, downsample_pixels

_ADOBE_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00"


def jpeg_header(tables: bytes | None, ycbcr: bool) -> bytes:
    """What a TIFF's tiles need in front to be JPEG files: their colour space and the shared tables."""
    return b"\xff\xd8" + _ADOBE_MARKER + bytes([ycbcr]) + (_segments(tables)[:-2] if tables else b"")


def decode_jpeg(header: bytes, data: bytes, size: tuple[int, int], reduction: int) -> Pixels:
    in_codec = min(reduction, 8)
    pixels = simplejpeg.decode_jpeg(
        header + _segments(data), min_width=size[0] // in_codec, min_height=size[1] // in_codec
    )
    return downsample_pixels(pixels, reduction // in_codec)


def _segments(jpeg: bytes) -> bytes:
    """Drop the start marker and any JFIF segment, which would overrule the TIFF's colour space."""
    return jpeg[4 + int.from_bytes(jpeg[4:6]) :] if jpeg[2:4] == b"\xff\xe0" else jpeg[2:]
