"""The encoder and tile scale that feature files state, and whether two files' features are comparable."""

import math
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import h5py

from pdl1lib.errors import InputError
from pdl1lib.names import is_feature_file
from pdl1lib.slides.scale import MPP_AT_1X

TILE_UM_TOLERANCE = 0.1  # tools that tile by nominal magnification differ by a few percent

FeatureSource = dict[str, Any]
"""Those of `encoder`, `weights_digest`, `tile_um` and `tile_px` that are known."""


def read_feature_source(path: Path) -> FeatureSource:
    """From the attributes that `pdl1 embed`, Trident and STAMP write. Empty for a file that cannot be read."""
    try:
        with h5py.File(path) as file:
            nodes = [file, *(file[name] for name in ("coords", "feats", "features") if name in file)]
            return _parse_attributes({key: value for node in nodes for key, value in node.attrs.items()})
    except (OSError, TypeError, ValueError, ZeroDivisionError):
        return {}  # `read_features` reports the cause


def describe_mismatch(found: FeatureSource, expected: FeatureSource) -> str:
    """How `found` differs from `expected`, or an empty string. Only values that both state are compared."""
    shared = found.keys() & expected.keys()
    if "weights_digest" in shared:
        if found["weights_digest"] != expected["weights_digest"]:
            actual, required = (f"{source['encoder']} ({source['weights_digest']})" for source in (found, expected))
            return f"encoder {actual}, not {required}"
    elif "encoder" in shared and _normalize_name(found["encoder"]) != _normalize_name(expected["encoder"]):
        return f"encoder {found['encoder']}, not {expected['encoder']}"
    if "tile_um" in shared and not math.isclose(found["tile_um"], expected["tile_um"], rel_tol=TILE_UM_TOLERANCE):
        return f"tile_um {found['tile_um']:g}, not {expected['tile_um']:g}"
    if "tile_px" in shared and found["tile_px"] != expected["tile_px"]:
        return f"tile_px {found['tile_px']}, not {expected['tile_px']}"
    return ""


def resolve_feature_source(paths: Iterable[Path | str], expected: FeatureSource | None = None) -> FeatureSource:
    """What the feature files among `paths` state. Raises InputError if they disagree, or differ from `expected`."""
    resolved = dict(expected or {})
    origin = "the model's training files" if resolved else ""
    for path in map(Path, filter(is_feature_file, paths)):
        found = read_feature_source(path)
        if mismatch := describe_mismatch(found, resolved):
            raise InputError(
                f"{path.name} was extracted with {mismatch} as in {origin}. "
                "Extract all features with one encoder and one tile size."
            )
        if found and not origin:
            origin = path.name
        resolved = found | resolved
    return resolved


def get_stated_tile_um(attributes: Mapping[str, Any]) -> Any:
    """The tile side that STAMP states, or None. Its coordinates are then in microns too."""
    return attributes.get("tile_size_um", attributes.get("tile_size") if attributes.get("unit") == "um" else None)


def get_stated_mpp(attributes: Mapping[str, Any]) -> float:
    """Microns per level-0 pixel in Trident's layout, or NaN."""
    return float(attributes.get("mpp", MPP_AT_1X / attributes.get("level0_magnification", math.nan)))


def _parse_attributes(attributes: Mapping[str, Any]) -> FeatureSource:
    texts: dict[str, Any] = {
        key: value.decode() if isinstance(value, bytes) else value for key, value in attributes.items()
    }
    source: FeatureSource = {}
    if encoder := texts.get("encoder", texts.get("extractor")):
        source["encoder"] = str(encoder)
        if "weights_digest" in texts:
            source["weights_digest"] = str(texts["weights_digest"])
        # CLAM, which names no encoder, gives `patch_size` in pixels of the scan and not of the encoder's input.
        if tile_px := texts.get("tile_size_px", texts.get("patch_size")):
            source["tile_px"] = int(tile_px)
    tile_um = get_stated_tile_um(texts) or texts.get("patch_size_level0", math.nan) * get_stated_mpp(texts)
    if math.isfinite(tile_um):
        source["tile_um"] = round(float(tile_um), 1)
    return source


def _normalize_name(encoder: str) -> str:
    """A hub id equals the name of its local copy. Some versions of STAMP append a hash of their own code."""
    return re.sub(r"-[0-9a-f]{8}$", "", encoder.casefold().rstrip("/").rpartition("/")[2])
