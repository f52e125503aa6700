"""Region annotations: QuPath's GeoJSON, old and new, Aperio ImageScope's XML and ASAP's XML."""

import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import shapely
from shapely import Geometry, affinity
from shapely.errors import ShapelyError

from pdl1lib.errors import InputError
from pdl1lib.ihc.regions import MAX_REGIONS, MAX_VERTICES, Region, merge_regions

MAX_BYTES = 256 * 2**20
MAX_XML_DEPTH = 32
UNNAMED = "unclassified"
APERIO_ELLIPSE, APERIO_LINES = "2", ("3", "4")  # region types; the lines are arrows and rulers
ASAP_AREAS = ("Polygon", "Spline", "Rectangle")
MALFORMED = (OSError, ValueError, LookupError, TypeError, AttributeError, SyntaxError, OverflowError, ShapelyError)


def read_annotations(path: Path, bounds_origin: tuple[int, int] = (0, 0)) -> dict[str, Geometry]:
    """The area under each class name, in level-0 pixels. Points and lines are left out.

    QuPath crops a slide to its scanned part, so its coordinates are moved by `bounds_origin`.
    """
    try:
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"the limit is {MAX_BYTES // 2**20} MiB; export annotations without detections")
        content, is_xml = path.read_bytes(), path.suffix.lower() == ".xml"
        if sum(map(content.count, [b"<"] if is_xml else [b"[", b"{"])) > MAX_VERTICES:
            raise ValueError(f"the limit is {MAX_VERTICES:,} vertices and other elements; leave out detections")
        regions = list(islice(_xml(content) if is_xml else _qupath(content, bounds_origin), MAX_REGIONS + 1))
        if len(regions) > MAX_REGIONS:
            raise ValueError(f"the limit is {MAX_REGIONS:,} regions")
        return merge_regions(regions)
    except (*MALFORMED, RecursionError) as error:
        cause = "it is nested too deeply" if isinstance(error, RecursionError) else str(error)[:200]
        raise InputError(
            f"{path} cannot be read as annotations ({cause}). "
            "Give GeoJSON from QuPath, or an .xml file from Aperio ImageScope or ASAP."
        ) from None


class _LimitedTreeBuilder(ElementTree.TreeBuilder):
    """Refuses what neither program writes, and what would expand the document or make it be read repeatedly."""

    def __init__(self) -> None:
        super().__init__()
        self._open_tags: list[str] = []

    def doctype(self, *_: object) -> None:
        raise ValueError("a DOCTYPE, which can define entities, is not accepted")

    def start(self, tag: str, attributes: dict[str, str], /) -> ElementTree.Element:
        if tag in self._open_tags or len(self._open_tags) >= MAX_XML_DEPTH:
            raise ValueError(f"<{tag}> is nested inside itself, or past the limit of {MAX_XML_DEPTH} levels")
        self._open_tags.append(tag)
        return super().start(tag, attributes)

    def end(self, tag: str, /) -> ElementTree.Element:
        self._open_tags.pop()
        return super().end(tag)


def _qupath(text: bytes, origin: tuple[int, int]) -> Iterator[Region]:
    content = json.loads(text)
    features: Any = content if isinstance(content, list) else content.get("features", [content])
    for feature in features:
        properties = feature["properties"] or {}
        # Before version 0.3 the id held the kind of object. Cells and tiles are not regions.
        kind = properties.get("objectType") or properties.get("object_type") or str(feature.get("id"))
        if any(word in kind.lower() for word in ("detection", "cell", "tile", "tma", "root")):
            continue
        classification = properties.get("classification") or {}
        name = classification.get("name") or ": ".join(classification.get("names", []))
        shape = affinity.translate(shapely.geometry.shape(feature["geometry"]), *origin)
        yield Region(name or properties.get("name") or UNNAMED, shape)


def _xml(text: bytes) -> Iterator[Region]:
    parser = ElementTree.XMLParser(target=_LimitedTreeBuilder())
    for start in range(0, len(text), 2**20):  # the parser reports a refusal only at the end of a chunk
        parser.feed(text[start : start + 2**20])
    root = parser.close()
    if root.tag not in ("Annotations", "ASAP_Annotations"):
        raise ValueError(f"its root is <{root.tag}>")
    return _aperio(root) if root.tag == "Annotations" else _asap(root)


def _aperio(root: ElementTree.Element) -> Iterator[Region]:
    """A region is named by its layer, else by its own text. Negative regions are cut from their layer."""
    for layer_index, layer in enumerate(root.iter("Annotation")):
        attributes = (item.get("Name") for item in layer.iterfind("Attributes/Attribute"))
        attribute = next((name for name in attributes if name != "Description"), None)
        for region in layer.iter("Region"):
            if region.get("Type") in APERIO_LINES:
                continue
            points = _points(list(region.iter("Vertex")))
            if not len(points):
                raise ValueError("a <Region> has no <Vertex>")
            shape = _ellipse(points) if region.get("Type") == APERIO_ELLIPSE else _polygon(points)
            name = layer.get("Name") or region.get("Text") or attribute or f"Layer {layer.get('Id')}"
            yield Region(name, shape, layer_index, region.get("NegativeROA") == "1")


def _asap(root: ElementTree.Element) -> Iterator[Region]:
    """A spline is taken as the polygon through its control points."""
    for annotation in root.iter("Annotation"):
        if annotation.get("Type") in ASAP_AREAS:
            corners = sorted(annotation.iter("Coordinate"), key=lambda corner: int(corner.attrib["Order"]))
            group = annotation.get("PartOfGroup", "None")
            yield Region(UNNAMED if group == "None" else group, _polygon(_points(corners)))


def _points(elements: list[ElementTree.Element]) -> np.ndarray:
    """(n, 2). Both programs write decimal commas in some locales."""
    return np.array([[float(point.attrib[axis].replace(",", ".")) for axis in "XY"] for point in elements])


def _polygon(points: np.ndarray) -> Geometry:
    return shapely.Polygon(points if len(points) > 2 else None)


def _ellipse(corners: np.ndarray) -> Geometry:
    circle = shapely.Point((corners.min(axis=0) + corners.max(axis=0)) / 2).buffer(1, quad_segs=32)
    return affinity.scale(circle, *np.ptp(corners, axis=0) / 2)
