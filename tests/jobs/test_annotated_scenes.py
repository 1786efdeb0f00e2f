"""Training, evaluation and masks with polygons, through the commands."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio.raw
import pytest
import rasterio.features
import rasterio.warp
import shapely
import tifffile
from affine import Affine
from shapely import box

from gputex.io.formats.tiff_raster import TiffRaster
from gputex.jobs.training import polygon_samples

OPTIONS = "--recipe", "haralick", "--tile", 16, "--samples", 60
TRANSFORM, CRS = Affine(10, 0, 500_000, 0, -10, 5_000_000), "EPSG:32633"
POLYGONS = [
    (box(3.2, 4.2, 60.2, 58.2).difference(box(26.2, 26.2, 36.2, 36.2)), 1),
    (shapely.MultiPolygon([box(2.2, 66.2, 28.2, 125.2), box(33.2, 66.2, 61.2, 125.2)]), 1),
    (shapely.Point(96.1, 32.3).buffer(27), 2),
    (shapely.Polygon([(67.3, 66.1), (126.2, 70.4), (90.3, 126.1)]), 2),
]


@pytest.fixture
def scene_pixels(sample_images):
    pixels = np.hstack([sample_images[1, :128, :64], sample_images[0, :128, :64]])
    profile = {"count": 1, "dtype": "uint8", "crs": CRS, "transform": TRANSFORM}
    labels = rasterio.features.rasterize(POLYGONS, pixels.shape, dtype="uint8")
    for path, values in [("scene.tif", pixels), ("labels.tif", labels)]:
        with rasterio.open(path, "w", width=128, height=128, **profile) as dataset:
            dataset.write(values, 1)
    return pixels


def write_layer(path, crs):
    def convert_points(points):
        return np.transpose(rasterio.warp.transform(CRS, crs, *TRANSFORM @ tuple(points.T)))

    geometries, values = map(np.array, zip(*POLYGONS, strict=True))
    wkb = shapely.to_wkb(shapely.transform(geometries, convert_points))
    pyogrio.raw.write(path, wkb, [values], ["crop"], geometry_type="MultiPolygon", crs=crs)


def write_qupath(path, polygons=POLYGONS, scale=1):
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shapely.transform(polygon, lambda xy: xy * scale)),
            "properties": {"objectType": "annotation", "classification": {"name": f"c{value}"}},
        }
        for polygon, value in polygons
    ]
    Path(path).write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def write_slide(path, pixels, pixel_size=0.5):
    resolution = (1e4 / pixel_size,) * 2
    tifffile.imwrite(
        path, pixels, tile=(16, 16), compression="zlib", resolution=resolution, resolutionunit=3
    )


def assert_folds_do_not_overlap(predictions, window):
    corners, folds = predictions[["row", "col"]].to_numpy(), predictions.fold.to_numpy()
    overlaps = abs(corners[:, None] - corners).max(axis=2) < window
    assert len(set(folds)) > 1
    assert not (overlaps & (folds[:, None] != folds)).any()


@pytest.mark.parametrize(
    ("path", "crs"),
    [("a.gpkg", "EPSG:4326"), ("a.shp", "EPSG:3857"), ("a.geojson", "EPSG:4326")],
)
def test_polygons_in_another_crs_train_the_model_of_the_raster(
    run_command, scene_pixels, path, crs
):
    write_layer(path, crs)
    run_command("train", "scene.tif", "--labels", "labels.tif", "-o", "raster.npz", *OPTIONS)
    run_command("train", "scene.tif", "--labels", path, "--label-field", "crop", *OPTIONS)
    with np.load("model.npz") as actual, np.load("raster.npz") as expected:
        np.testing.assert_equal(dict(actual), dict(expected))


@pytest.mark.parametrize("max_label_pixels", [1 << 28, 4096])
def test_windows_lie_inside_polygons(run_command, scene_pixels, monkeypatch, max_label_pixels):
    monkeypatch.setattr(polygon_samples, "_MAX_LABEL_PIXELS", max_label_pixels)
    write_qupath("a.geojson")
    run_command("evaluate", "scene.tif", "--labels", "a.geojson", "-o", "report", *OPTIONS)
    predictions, labels = pd.read_csv("report/predictions.csv"), tifffile.imread("labels.tif")
    assert len(predictions) == 120
    for row, column, label in predictions[["row", "col", "label"]].to_numpy():
        assert (labels[row : row + 16, column : column + 16] == int(label[1])).all()
    assert (predictions.groupby([predictions.row > 60, "label"]).fold.nunique() == 1).all()


def test_blocks_of_a_label_raster_do_not_overlap(run_command, scene_pixels):
    np.save("dense.npy", np.repeat([[1, 2]], 64, axis=1).repeat(128, axis=0))
    output = run_command(
        "evaluate", "scene.tif", "--labels", "dense.npy", "-o", "report", "--robustness", *OPTIONS
    )
    assert "overlap a tile of another fold" in " ".join(output.split())
    assert_folds_do_not_overlap(pd.read_csv("report/predictions.csv"), 16)


def test_single_polygon_of_a_class_is_split_without_overlap(run_command, scene_pixels):
    write_qupath("a.geojson", [*POLYGONS[:2], (box(66, 0, 128, 128), 2)])
    output = run_command("evaluate", "scene.tif", "--labels", "a.geojson", "-o", "report", *OPTIONS)
    assert "optimistic: c2" in " ".join(output.split())
    assert_folds_do_not_overlap(pd.read_csv("report/predictions.csv"), 16)
    write_qupath("a.geojson", [*POLYGONS[:2], (box(70, 0, 90, 20), 2)])
    message = run_command("evaluate", "scene.tif", "--labels", "a.geojson", *OPTIONS, status=1)
    assert "Class 'c2' has no windows" in message


def test_manifest_of_slides_with_mixed_pixel_sizes(run_command, scene_pixels, sample_images):
    Path("data").mkdir()
    write_slide("data/a.tif", scene_pixels)
    write_qupath("data/a.geojson")
    other_pixels = np.hstack([sample_images[1, -128:, :64], sample_images[0, -128:, :64]])
    write_slide("data/b.tif", other_pixels.repeat(2, 0).repeat(2, 1), 0.25)
    write_qupath("data/b.geojson", scale=2)
    rows = "a.tif,a.geojson,train\nb.tif,b.geojson,test\n"
    Path("data/slides.csv").write_text(f"path,annotations,split\n{rows}")
    run_command("train", "data/slides.csv", "--no-splits", "--json", "train.json", *OPTIONS)
    groups = json.loads(Path("train.json").read_text())["groups"]
    assert groups == [{"name": name, "tile_count": 60} for name in ("a.tif", "b.tif")]
    run_command("evaluate", "data/slides.csv", "--no-splits", "-o", "report", *OPTIONS)
    predictions = pd.read_csv("report/predictions.csv")
    assert predictions.groupby("path").fold.nunique().tolist() == [1, 1]
    assert predictions.groupby("path").col.max().gt(128).tolist() == [False, True]
    assert "of the test split" in " ".join(
        run_command("evaluate", "data/slides.csv", *OPTIONS).split()
    )
    arguments = "--labels", "data/b.geojson", "--samples", 30, "--json", "scores.json"
    run_command("evaluate", "data/b.tif", "--model", "model.npz", *arguments)
    assert json.loads(Path("scores.json").read_text())["accuracy"] > 0.9


@pytest.mark.parametrize("command", [("features", "--tile", 16), ("map",)])
def test_polygon_mask_equals_raster_mask(run_command, scene_pixels, command):
    write_layer("a.gpkg", "EPSG:4326")
    suffix, read_output = (".csv", pd.read_csv) if command[1:] else (".tif", tifffile.imread)
    for mask, output in [("a.gpkg", "actual"), ("labels.tif", "expected")]:
        run_command(*command, "scene.tif", "--mask", mask, "-o", output + suffix)
    actual, expected = (
        pd.Series(np.ravel(read_output(name + suffix))) for name in ("actual", "expected")
    )
    assert expected.isna().any()
    pd.testing.assert_series_equal(actual, expected)


def test_training_reads_no_pixels_far_from_polygons(run_command, scene_pixels, monkeypatch):
    write_slide("slide.tif", np.tile(scene_pixels, (1, 8)))
    write_qupath("a.geojson", [POLYGONS[0], (box(962, 0, 1024, 60), 2)])
    is_read, read_block = np.zeros((128, 1024), bool), TiffRaster.read

    def record_block(raster, block):
        is_read[block.get_slices()] = True
        return read_block(raster, block)

    monkeypatch.setattr(TiffRaster, "read", record_block)
    run_command("train", "slide.tif", "--labels", "a.geojson", *OPTIONS)
    assert is_read[:60, 962:].all()
    assert not is_read[60:].any() and not is_read[:, 61:962].any()


def test_scene_tutorial(run_command):
    page = (Path(__file__).parents[2] / "docs/tutorial-scenes.md").read_text("utf-8")
    exec(re.search("```python\n(.*?)```", page, re.S)[1], {})
    for command in re.findall(r"^gputex (.*)", page, re.M):
        run_command(*shlex.split(command))
    with rasterio.open("classes.tif") as dataset:
        classes = dataset.read(1)
    assert (classes == np.load("truth.npy") + 1).mean() > 0.95
