"""Content fingerprints, by which a copy of a slide is recognised whatever its name.

A fingerprint is the set of hashes of up to SKETCH_SIZE parts of a slide: feature rows, tiles or blocks of bytes. Two
slides match if they share more than half, so one common blank tile is no match and one edited header hides none.
Model cards store fingerprints: a change to these hashes needs a new format version in `leakage`.
"""

import hashlib
import heapq
import zlib
from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

from pdl1lib import files
from pdl1lib.cache import compute_content_digest, get_cache_path
from pdl1lib.errors import SlideError
from pdl1lib.names import IMAGE_SUFFIXES, is_feature_file
from pdl1lib.slides import read_features

Fingerprint = frozenset[str]

SKETCH_SIZE = 7
BLOCK_COUNT, BLOCK_BYTES = 256, 2**15  # at most 8 MiB of a file is read
MIN_HALF_PRECISION_DIM = 8  # shorter rows could coincide after rounding to float16
V1_SAMPLE_BYTES = 2**16
V1_MIN_COMPRESSED_BYTES = 128  # a constant sample compresses to less


def compute_slide_fingerprint(path: Path) -> Fingerprint:
    """The fingerprint of a slide file, tile or DICOM directory, or feature file. Empty if it cannot be read."""
    try:
        if path.is_dir():
            return _fingerprint_directory(path)
        return _fingerprint_features(path) if is_feature_file(path) else _fingerprint_file(path)
    except (OSError, SlideError):
        return frozenset()


def load_slide_fingerprints(paths: Iterable[str], cache_directory: Path) -> list[Fingerprint]:
    """The fingerprint of each path, computed once for each version of the file. An empty path has an empty one."""

    def load_fingerprint(path: Path) -> Fingerprint:
        content = compute_content_digest(path, cache_directory)
        cache_file = get_cache_path(cache_directory, "fingerprints", content).with_suffix(".json")
        if cache_file.exists():
            return frozenset(files.read_json(cache_file))
        if fingerprint := compute_slide_fingerprint(path):
            files.write_json(cache_file, sorted(fingerprint))
        return fingerprint

    return [load_fingerprint(Path(path)) if path else frozenset() for path in paths]


class FingerprintIndex:
    """An inverted index from hash to fingerprint, which avoids comparing every pair of slides."""

    def __init__(self, fingerprints: Iterable[Fingerprint]) -> None:
        self._by_hash: dict[str, list[Fingerprint]] = defaultdict(list)
        for fingerprint in dict.fromkeys(fingerprints):
            for part_hash in fingerprint:
                self._by_hash[part_hash].append(fingerprint)

    def find_matches(self, query: Fingerprint) -> list[Fingerprint]:
        shared = Counter(other for part_hash in query for other in self._by_hash.get(part_hash, []))
        return [other for other, count in shared.items() if 2 * count > max(len(query), len(other))]


def compute_v1_fingerprint(path: Path) -> tuple[str, bool]:
    """The value in a version 1 card, and whether it identifies the slide. ("", False) if the path cannot be read.

    It is the size of the largest file and a hash of its middle. Where those bytes are constant, such as the zero
    padding of a small HDF5 file, every file of that size has the same value.
    """
    try:
        candidates = [file for file in path.glob("[!.]*") if file.is_file()] if path.is_dir() else []
        largest = max(sorted(candidates), key=lambda file: file.stat().st_size, default=path)
        size = largest.stat().st_size
        (sample,) = _read_blocks(largest, [size // 2], V1_SAMPLE_BYTES)
    except OSError:
        return "", False
    return f"{size}-{_hash_bytes(sample)}", len(zlib.compress(sample)) >= V1_MIN_COMPRESSED_BYTES


def _fingerprint_features(path: Path) -> Fingerprint:
    """The smallest row hashes, which do not depend on the file's layout, row order or floating-point type."""
    features = read_features(path)[0]
    magnitude = max(features.max(), -features.min())
    use_half = features.shape[1] >= MIN_HALF_PRECISION_DIM and 1e-2 < magnitude < np.finfo(np.float16).max
    rows = features.astype("<f2" if use_half else "<f4")
    return frozenset(heapq.nsmallest(SKETCH_SIZE, {_hash_bytes(row.tobytes()) for row in rows}))


def _fingerprint_directory(directory: Path) -> Fingerprint:
    """The hashes of the largest tiles, which hold the most detail; or the fingerprint of the largest DICOM file."""
    sizes = {
        file: file.stat().st_size
        for file in sorted(directory.glob("[!.]*"))
        if file.suffix.lower() in {*IMAGE_SUFFIXES, ".dcm"} and file.is_file()
    }
    if dicom_files := [file for file in sizes if file.suffix.lower() == ".dcm"]:
        return _fingerprint_file(max(dicom_files, key=sizes.__getitem__))
    min_size = min(heapq.nlargest(SKETCH_SIZE, sizes.values()), default=0)
    tiles = {(size, _hash_bytes(*_sample_blocks(file))) for file, size in sizes.items() if size >= min_size}
    return frozenset(tile_hash for _, tile_hash in heapq.nlargest(SKETCH_SIZE, tiles))


def _fingerprint_file(path: Path) -> Fingerprint:
    """The smallest hashes of high-entropy blocks, which are compressed pixels; else one hash of all sampled blocks."""
    blocks, size = _sample_blocks(path), b"%d:" % path.stat().st_size
    hashed = sorted({_hash_bytes(size, block): block for block in blocks}.items())
    high_entropy = (block_hash for block_hash, block in hashed if len(zlib.compress(block, 1)) > BLOCK_BYTES / 2)
    sketch = frozenset(islice(high_entropy, SKETCH_SIZE))
    return sketch if len(sketch) == SKETCH_SIZE else frozenset([_hash_bytes(size, *blocks)])


def _sample_blocks(path: Path) -> list[bytes]:
    """Evenly spaced blocks. They cover a file of up to BLOCK_COUNT * BLOCK_BYTES completely."""
    size = path.stat().st_size
    return _read_blocks(path, range(0, size, max(BLOCK_BYTES, size // BLOCK_COUNT)), BLOCK_BYTES)


def _read_blocks(path: Path, offsets: Iterable[int], block_bytes: int) -> list[bytes]:
    blocks = []
    with path.open("rb") as file:
        for offset in offsets:
            file.seek(offset)
            blocks.append(file.read(block_bytes))
    return blocks


def _hash_bytes(*parts: bytes) -> str:
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]
