"""Reading, repair and rasterization of polygon files."""

import gzip
import json
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pytest
import rasterio.features
import shapely
from affine import Affine
from shapely import box

from gputex.io.blocks import Block
from gputex.io.polygons.files import read_features
from gputex.io.polygons.raster import PolygonRaster
from gputex.io.polygons.repair import load_polygons
from gputex.io.rasters import UnreadableFileError


def create_feature(geometry, **properties):
    geometry = geometry and shapely.geometry.mapping(geometry)
    return {"type": "Feature", "geometry": geometry, "properties": properties}


def load_document(document, **options):
    Path("polygons.geojson").write_text(json.dumps(document))
    return load_polygons("polygons.geojson", (100, 200), None, **options)


def load_pairs(*pairs, **options):
    features = [create_feature(geometry, label=label) for geometry, label in pairs]
    return load_document({"type": "FeatureCollection", "features": features}, **options)


@pytest.mark.parametrize("scale", [(1, 1), (2, 2), (0.7, 1.6)])
def test_blocks_match_gdal(rng, scale):
    geometries = [
        shapely.make_valid(
            shapely.Polygon(rng.uniform((left - 10, -10), (left + 60, 60), (12, 2)))
        ).buffer(1)
        for left in (0, 75, 150)
    ]
    assert shapely.get_num_interior_rings(shapely.get_parts(geometries)).any()
    values, shape = np.array([1, 300, 1]), (50, 120)
    expected = rasterio.features.rasterize(
        zip(geometries, values, strict=True), shape, transform=Affine.scale(*scale[::-1])
    )
    raster = PolygonRaster(np.array(geometries), values, shape, scale)
    for block in [Block.from_shape(shape), Block(0, 0, 0, 0), *Block(0, 0, *shape).split(17, 31)]:
        actual = raster.read(block).pixels[..., 0]
        np.testing.assert_array_equal(actual, expected[block.get_slices()])


def test_qupath_annotations_are_used_without_detections_and_regions():
    def create_object(geometry, object_type, **classification):
        return create_feature(geometry, objectType=object_type, classification=classification)

    features = [
        create_object(box(0, 0, 200, 100), "annotation", name="Region*"),
        create_object(box(0, 0, 50, 50), "annotation", names=["Tumor", "Positive"]),
        create_object(box(10, 10, 20, 20), "cell", name="Immune cells"),
        create_object(box(60, 0, 90, 50), "annotation", name="Stroma"),
    ]
    Path("objects.geojson.gz").write_bytes(gzip.compress(json.dumps(features).encode()))
    polygons = load_polygons("objects.geojson.gz", (100, 200), None)
    assert polygons.labels.tolist() == ["Tumor: Positive", "Stroma"]
    assert polygons.numbers.tolist() == [2, 4]


def test_nested_and_untyped_qupath_annotations_are_read():
    def create_object(geometry, name, **properties):
        return create_feature(geometry, classification={"name": name}, **properties)

    children = [
        create_object(box(0, 0, 50, 50), "Tumor", objectType="annotation"),
        create_object(box(60, 0, 70, 10), "Cell") | {"id": "PathCellObject"},
    ]
    features = [
        create_object(
            box(0, 0, 100, 100), "Stroma", objectType="annotation", childObjects=children
        ),
        create_object(box(100, 0, 150, 50), "Fat"),
        create_object(box(150, 0, 200, 50), "Rejected*"),
    ]
    polygons = load_document(features)
    assert polygons.labels.tolist() == ["Stroma", "Tumor", "Fat"]
    assert shapely.area(polygons.geometries).tolist() == [7500, 2500, 2500]


def test_objects_of_several_planes_are_rejected():
    features = [create_feature(box(left, 0, left + 9, 9), label="a") for left in (0, 20)]
    features[0]["geometry"]["plane"] = {"c": -1, "z": 3, "t": 0}
    assert len(load_document(features[:1]).labels) == 1
    with pytest.raises(UnreadableFileError, match="objects on 2 z-slices or time points"):
        load_document(features)


def test_gis_attribute_named_object_type_does_not_select_pixel_coordinates():
    feature = create_feature(box(10, 50, 11, 51), object_type="building")
    Path("polygons.geojson").write_text(json.dumps(feature))
    assert not read_features("polygons.geojson", None).is_qupath


def test_unambiguous_faults_are_repaired_and_named():
    polygons = load_pairs(
        (shapely.Polygon([(0, 0), (20, 20), (20, 0), (0, 20)]), "a"),
        (None, "a"),
        (shapely.Point(5, 5), "a"),
        (box(30, 0, 70, 40), "a"),
        (box(40, 10, 50, 20), "b"),
        (box(69, 0, 109, 40), "b"),
        (box(190, 90, 300, 300), 3.0),
        (box(0, 0, 200, 100), None),
    )
    assert shapely.area(polygons.geometries).tolist() == [200, 1460, 100, 1560, 100]
    assert polygons.labels.tolist() == ["a", "a", "b", "b", "3"]
    assert polygons.repairs == [
        "skipped features without a class: feature 8",
        "skipped points, lines and empty polygons: features 2, 3",
        "repaired self-intersecting polygons: feature 1",
        "subtracted nested polygons from the polygons around them: feature 5",
        "excluded small overlaps between classes: feature 4",
    ]


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        (box(5, 0, 15, 10), r"feature 1 \(a\) and feature 2 \(b\) by 50%"),
        (box(0, 0, 10, 10), r"feature 1 \(a\) and feature 2 \(b\) by 100%"),
        (box(300, 0, 400, 10), r"outside the image \(feature 2\).*200 columns and 100 rows"),
        (box(0, 20, np.inf, 30), "feature 2: a coordinate is not finite"),
    ],
)
def test_ambiguous_polygons_are_named(geometry, message):
    with pytest.raises(UnreadableFileError, match=message):
        load_pairs((box(0, 0, 10, 10), "a"), (geometry, "b"))


def test_degrees_are_not_read_as_pixels():
    with pytest.raises(UnreadableFileError, match="less than one pixel"):
        load_pairs((box(15, 45, 15.1, 45.1), "a"), is_mask=True)


def test_polygon_mask_of_a_scene_in_an_archive_is_rejected(run_command):
    profile = {"crs": "EPSG:4326", "transform": Affine(0.5, 0, 10, 0, -0.5, 20), "dtype": "uint8"}
    with rasterio.open("scene.tif", "w", width=32, height=32, count=1, **profile) as scene:
        scene.write(np.zeros((1, 32, 32), np.uint8))
    with ZipFile("scenes.zip", "w") as archive:
        archive.write("scene.tif")
    Path("mask.geojson").write_text(json.dumps(create_feature(box(10, 4, 26, 20))))
    options = "--tile", 16, "--mask", "mask.geojson", "--recipe", "haralick"
    assert "extract the image" in run_command("features", "scenes.zip", *options, status=1)


def test_negative_rows_of_qgis_are_flipped():
    assert load_pairs((box(0, -30, 10, -20), "a")).geometries[0].bounds == (0, 20, 10, 30)


def test_label_field_is_required_if_ambiguous():
    feature = create_feature(box(0, 0, 9, 9), crop="rye", owner="x")
    with pytest.raises(UnreadableFileError, match="--label-field with one of crop, owner"):
        load_document(feature)
    assert load_document(feature, label_field="CROP").labels.tolist() == ["rye"]


@pytest.mark.parametrize(
    ("crs", "message"),
    [("urn:ogc:def:crs:EPSG::4326", "no affine georeference"), ("crs.wkt", "no EPSG code")],
)
def test_unusable_crs_is_named(crs, message):
    features = [create_feature(box(0, 0, 9, 9), label="a")]
    with pytest.raises(UnreadableFileError, match=message):
        load_document({"features": features, "crs": {"properties": {"name": crs}}})
