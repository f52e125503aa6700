"""Tiles and their values as GeoJSON for QuPath."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pdl1lib.errors import InputError
from pdl1lib.files import write_text
from pdl1lib.slides.grid import TileGrid
from pdl1lib.slides.slide import Slide

FORMAT = 1


def write_tile_geojson(
    path: Path,
    slide: Slide,
    grid: TileGrid,
    values: Mapping[str, ArrayLike],
    classes: Sequence[str] | None = None,
) -> None:
    """Write one square a tile, with `values` as its measurements and, if given, its entry of `classes`.

    QuPath crops a slide to its bounds, so coordinates are level-0 pixels from the bounds' corner.
    """
    if not grid.has_coords:
        raise InputError(f"The tiles of {slide.path.name} have no coordinates. GeoJSON needs the whole slide.")
    columns = {name: np.asarray(column, float).tolist() for name, column in values.items()}
    if any(len(column) != len(grid) for column in [*columns.values(), *([] if classes is None else [classes])]):
        raise ValueError(f"Expected one value and one class for each of {len(grid)} tiles.")

    features = []
    for index, (left, top) in enumerate((grid.coords - slide.bounds[:2]).tolist()):
        right, bottom = left + grid.size_level0, top + grid.size_level0
        ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
        known = {name: column[index] for name, column in columns.items() if math.isfinite(column[index])}
        properties: dict[str, Any] = {"objectType": "tile", "measurements": known}
        if classes is not None:
            properties["classification"] = {"name": str(classes[index])}
        features.append(
            {
                "type": "Feature",
                "geometry": {"type": "Polygon", "coordinates": [ring]},
                "properties": properties,
            }
        )
    collection = {"type": "FeatureCollection", "pdl1lib_format": FORMAT, "features": features}
    write_text(path, json.dumps(collection, separators=(",", ":")))
