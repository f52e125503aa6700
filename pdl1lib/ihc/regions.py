"""Merging annotated regions into one geometry per class, within limits that keep the time near linear."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from shapely import Geometry, STRtree

MAX_REGIONS = 100_000
MAX_VERTICES = 3_000_000
MAX_CROSSINGS = 100_000
# Polygon overlay compares everything whose bounding boxes overlap: quadratic, unless these bound it.
MAX_MEAN_OVERLAPS = 50
OVERLAP_ALLOWANCE = 500_000


class Region(NamedTuple):
    name: str
    shape: Geometry  # as drawn, so it may be invalid
    layer: int = 0
    negative: bool = False  # subtracted from the other regions of its layer


def merge_regions(regions: Sequence[Region]) -> dict[str, Geometry]:
    """The area under each name. Raises ValueError past a limit."""
    shapes = np.array([region.shape for region in regions], object)
    _check_complexity(shapes)
    # Outlines drawn by hand cross themselves. What they enclose is kept, even where they go round twice.
    shapes = shapely.make_valid(shapes, method="structure", keep_collapsed=False)
    has_area = shapely.area(shapes) > 0
    negative = np.array([region.negative for region in regions], bool)
    layers = np.array([region.layer for region in regions], int)
    positives, negatives = np.flatnonzero(has_area & ~negative), np.flatnonzero(has_area & negative)

    shapely.prepare(shapes[negatives])
    hole_indices, region_indices = STRtree(shapes[positives]).query(shapes[negatives])
    pairs = np.column_stack([negatives[hole_indices], positives[region_indices]])
    pairs = pairs[layers[pairs[:, 0]] == layers[pairs[:, 1]]]
    enclosing: dict[int, set[int]] = defaultdict(set)
    cutting: dict[int, set[int]] = defaultdict(set)
    for (hole, index), is_island in zip(pairs.tolist(), shapely.covers(*shapes[pairs.T]), strict=True):
        (enclosing if is_island else cutting)[index].add(hole)

    # A region inside a negative region is an island and stays. Regions with the same enclosures share one overlay.
    groups = defaultdict(list)
    for index in positives.tolist():
        groups[regions[index].name.strip(), regions[index].layer, frozenset(enclosing[index])].append(index)
    holes = [sorted(set().union(*(cutting[index] for index in members))) for members in groups.values()]
    vertex_counts = shapely.get_num_coordinates(shapes)
    _check_overlap_count(sum(int(vertex_counts[indices].sum()) for indices in holes), int(vertex_counts.sum()))

    parts = defaultdict(list)
    for ((name, *_), members), indices in zip(groups.items(), holes, strict=True):
        shape = shapely.union_all(shapes[members])
        shape = shape.difference(shapely.union_all(shapes[indices])) if indices else shape
        if shape.area > 0:
            parts[name].append(shape)
    return {name: pieces[0] if len(pieces) == 1 else shapely.union_all(pieces) for name, pieces in parts.items()}


def _check_complexity(shapes: np.ndarray) -> None:
    if shapely.get_num_coordinates(shapes).sum() > MAX_VERTICES:
        raise ValueError(f"the limit is {MAX_VERTICES:,} vertices")
    parts = shapely.get_parts(shapes)
    while (shapely.get_type_id(parts) >= shapely.GeometryType.MULTIPOINT).any():
        parts = shapely.get_parts(parts)
    rings = shapely.get_rings(parts)
    if len(rings) > MAX_REGIONS:
        raise ValueError(f"the limit is {MAX_REGIONS:,} regions and holes")
    points, ring_indices = shapely.get_coordinates(rings, return_index=True)
    if not np.isfinite(points).all():
        raise ValueError("a coordinate is not a finite number")
    for _ in _find_overlapping_pairs(rings):
        pass

    is_edge = (ring_indices[:-1] == ring_indices[1:]) & (points[:-1] != points[1:]).any(axis=1)
    edges = shapely.linestrings(np.stack([points[:-1], points[1:]], axis=1)[is_edge])
    crossing_count = 0
    for first, second in _find_overlapping_pairs(edges):
        apart = second > first + 1  # consecutive edges only touch
        crossing_count += shapely.crosses(edges[first[apart]], edges[second[apart]]).sum()
        if crossing_count > MAX_CROSSINGS:
            raise ValueError(f"the limit is {MAX_CROSSINGS:,} crossings of outlines")


def _find_overlapping_pairs(geometries: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Index pairs whose bounding boxes overlap, in batches small enough to stop early at the limit."""
    tree, pair_count = STRtree(geometries), 0
    batch_size = max(16, 2**19 // max(len(geometries), 1))
    for start in range(0, len(geometries), batch_size):
        first, second = tree.query(geometries[start : start + batch_size])
        pair_count += len(first)
        _check_overlap_count(pair_count, len(geometries))
        yield first + start, second


def _check_overlap_count(overlap_count: int, item_count: int) -> None:
    if overlap_count > OVERLAP_ALLOWANCE + MAX_MEAN_OVERLAPS * item_count:
        raise ValueError(f"the limit is a mean of {MAX_MEAN_OVERLAPS} overlapping neighbours per region or edge")
