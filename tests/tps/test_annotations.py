import json
import math

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st

from pdl1lib.errors import InputError
from pdl1lib.ihc.annotations import read_annotations
from pdl1lib.ihc.regions import Region, merge_regions


def square(left, top, side):
    return [[left, top], [left + side, top], [left + side, top + side], [left, top + side], [left, top]]


def feature(kind, coordinates, **properties):
    return {
        "type": "Feature",
        "geometry": {"type": kind, "coordinates": coordinates},
        "properties": properties,
    }


def region(points, **attributes):
    vertices = "".join(f'<Vertex X="{x}" Y="{y}"/>' for x, y in points)
    stated = " ".join(f'{key}="{value}"' for key, value in attributes.items())
    return f"<Region {stated}><Vertices>{vertices}</Vertices></Region>"


def areas(path):
    return {name: shape.area for name, shape in read_annotations(path).items()}


def test_qupath_holes_parts_names_and_bounds(tmp_path):
    tumour = {"classification": {"name": "Tumor"}}
    features = [
        feature("Polygon", [square(0, 0, 10), square(2, 2, 3)], name="overruled", **tumour),
        feature("MultiPolygon", [[square(20, 0, 2)], [square(30, 0, 3)]], **tumour),
        feature("Polygon", [square(50, 0, 9)], objectType="cell", **tumour),
        feature("LineString", [[0, 0], [5, 5]], name="ruler"),
        feature("Polygon", [square(0, 20, 2)], classification={"names": ["Tumor", "Positive"]}),
        feature("Polygon", [[[0, 0], [4, 4], [4, 0], [0, 4], [0, 0]]], name="bow tie"),
        feature("Polygon", [square(0, 40, 1)]),
    ]
    path = tmp_path / "a.geojson"
    for content in (features, {"type": "FeatureCollection", "features": features}):
        path.write_text(json.dumps(content))
        assert areas(path) == {"Tumor": 104, "Tumor: Positive": 4, "bow tie": 8, "unclassified": 1}
    path.write_text(json.dumps(features[0]))
    assert read_annotations(path, bounds_origin=(100, 200))["Tumor"].bounds == (100, 200, 110, 210)


def test_aperio_negative_regions_cut_only_their_own_layer(tmp_path):
    first = region(square(0, 0, 10)) + region(square(2, 2, 6), NegativeROA="1") + region(square(4, 4, 2))
    second = region(square(0, 0, 10), Text="TN") + region([(0, 0), (9, 9)], Type="4", Text="ruler")
    third = region([(0, 0), (20, 10)], Type="2")
    layers = f'<Annotation Name="TP">{first}</Annotation><Annotation Id="2">{second}{third}</Annotation>'
    (tmp_path / "a.xml").write_text(f"<Annotations>{layers}</Annotations>")
    assert areas(tmp_path / "a.xml") == pytest.approx({"TP": 68, "TN": 100, "Layer 2": 50 * math.pi}, rel=1e-3)


def test_asap_points_follow_their_order_and_may_have_decimal_commas(tmp_path):
    corners = {0: ("0", "0"), 2: ("2,5", "4"), 1: ("2,5", "0"), 3: ("0", "4")}
    points = "".join(f'<Coordinate Order="{n}" X="{x}" Y="{y}"/>' for n, (x, y) in corners.items())
    shapes = "".join(
        f'<Annotation Type="{kind}" PartOfGroup="{kind}">{points}</Annotation>' for kind in ("Polygon", "PointSet")
    )
    (tmp_path / "a.xml").write_text(f"<ASAP_Annotations>{shapes}</ASAP_Annotations>")
    assert areas(tmp_path / "a.xml") == {"Polygon": 10}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.xml", "<Annotations><Annotation>"),
        ("a.xml", "<html/>"),
        ("a.xml", '<Annotations><Annotation><Region><V X="1" Y="1"/></Region></Annotation></Annotations>'),
        ("a.json", '{"features": [{"geometry"'),
        ("a.json", '{"shapes": []}'),
        ("a.json", "[1]"),
        ("absent.json", None),
    ],
)
def test_other_files_are_refused_by_name(tmp_path, name, text):
    if text:
        (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name} cannot be read as annotations"):
        read_annotations(tmp_path / name)


def test_one_slide_drawn_in_two_formats_reads_the_same(real_data):
    aperio = read_annotations(real_data / "formats" / "aperio_TCGA-EJ-5519-01Z-00-DX1.xml")
    qupath = read_annotations(real_data / "formats" / "qupath_legacy_TCGA-EJ-5519-01Z-00-DX1.json")
    same = {"CaP": "Tumor", "Layer 3": "Negative", "Layer 4": "Other"}
    assert (set(aperio), set(qupath)) == (set(same), set(same.values()))
    for layer, name in same.items():
        assert aperio[layer].symmetric_difference(qupath[name]).area < 1e-4 * qupath[name].area
    # The areas that ImageScope wrote into the file.
    assert (aperio["CaP"].area, aperio["Layer 3"].area) == pytest.approx((3050322256.4, 1064952.4))


@pytest.mark.parametrize(
    ("name", "parts"),
    [("asap_CMU-1_segmentation.xml", {"malignant": 2, "benign": 2}), ("qupath05.geojson", {"UT": 1, "I": 2})],
)
def test_real_files_give_each_region_under_its_name(real_data, name, parts):
    regions = read_annotations(real_data / "formats" / name)
    assert {label: shapely.get_num_geometries(shape) for label, shape in regions.items()} == parts


def write_aperio(path, regions):
    path.write_text(f'<Annotations><Annotation Name="TP">{"".join(regions)}</Annotation></Annotations>')
    return path


def test_each_of_many_regions_loses_only_its_own_hole(tmp_path):
    corners = [(20 * (index % 40), 20 * (index // 40)) for index in range(1600)]
    regions = [region(square(x, y, 10)) + region(square(x + 2, y + 2, 3), NegativeROA="1") for x, y in corners]
    assert areas(write_aperio(tmp_path / "a.xml", regions)) == {"TP": 1600 * 91}


@given(st.lists(st.tuples(st.integers(0, 12), st.integers(0, 12), st.integers(1, 12), st.booleans()), max_size=10))
def test_merging_equals_cutting_each_region_by_every_hole_that_does_not_enclose_it(squares):
    regions = [Region("TP", shapely.Polygon(square(*bounds)), 0, negative) for *bounds, negative in squares]
    holes = [item.shape for item in regions if item.negative]
    expected = shapely.union_all(
        [
            item.shape.difference(shapely.union_all([hole for hole in holes if not hole.covers(item.shape)]))
            for item in regions
            if not item.negative
        ]
    )
    assert merge_regions(regions).get("TP", shapely.Polygon()).symmetric_difference(expected).area == 0


SCRIBBLE = np.random.default_rng(0).random((1200, 2)).tolist()


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.xml", '<!DOCTYPE a [<!ENTITY a "aa"><!ENTITY b "&a;&a;">]><Annotations>&b;</Annotations>', "DOCTYPE"),
        ("a.xml", "<Annotations>" + "<Annotation>" * 5000, "nested inside itself"),
        ("a.xml", "".join(f"<t{index}>" for index in range(40)), "limit of 32 levels"),
        ("a.xml", "<" * 3_000_001, "3,000,000 vertices"),
        ("a.json", "[" * 200_000, "nested too deeply"),
        ("a.json", json.dumps(feature("Polygon", [SCRIBBLE])), "100,000 crossings"),
        ("a.json", json.dumps([feature("Polygon", [square(-n, -n, 2 * n)]) for n in range(1, 999)]), "overlapping"),
        ("a.json", json.dumps(feature("Polygon", [[[0, 0], [1, math.inf], [2, 0]]])), "not a finite number"),
    ],
    ids=lambda value: value[:20],
)
@pytest.mark.filterwarnings("ignore:invalid value")
def test_a_file_past_a_limit_is_refused(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_annotations(tmp_path / name)
