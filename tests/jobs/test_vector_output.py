"""Polygons, map coordinates, class areas and overlays of classified tiles."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyogrio
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine, warp
from rasterio.control import GroundControlPoint

import gputex
from gputex.io.writers import qupath
from gputex.jobs.plotting.previews import create_class_colors
from gputex.jobs.tables import coordinates, vector_output

TILE = 16
CLASS_NAMES = ['Stroma "$x$"', "Tumor: High"]
REJECTED = 2
CLASS_GRID = np.array([[0, 0, 1], [1, REJECTED, 0]])
TRANSFORM = Affine(10, 0, 5e5, 0, -10, 4e6)
CUSTOM_CRS = "+proj=laea +lat_0=36 +lon_0=15 +datum=WGS84"
CLASSIFY = "classify", "model.npz", "--tile", TILE


def create_tiles(class_indices, seed):
    rng, pattern = np.random.default_rng(seed), np.indices((TILE, TILE)) % 2
    means = [60 + 40 * pattern[0], 140 + 40 * pattern[1], 250 * (pattern[0] ^ pattern[1])]
    noise = rng.normal(0, 8, (len(class_indices), TILE, TILE))
    return (np.array(means)[class_indices] + noise).clip(1, 255).astype(np.uint8)


IMAGE = np.block(list(map(list, create_tiles(CLASS_GRID.ravel(), 1).reshape(2, 3, TILE, TILE))))


@pytest.fixture(scope="module")
def classifier():
    class_indices = np.arange(200) % 2
    return gputex.TextureClassifier(gputex.Haralick(["contrast", "sum_average"])).fit(
        create_tiles(class_indices, 0), np.array(CLASS_NAMES)[class_indices]
    )


@pytest.fixture(autouse=True)
def _save_model(classifier, _reset_settings, monkeypatch):
    monkeypatch.setenv("GPUTEX_THREADS", "1")  # each decode process takes time to start
    classifier.save("model.npz")


def write_scene(path, image=IMAGE, **profile):
    profile = {"crs": "EPSG:32633", "transform": TRANSFORM} | profile
    with rasterio.open(path, "w", "GTiff", *image.shape[::-1], 1, dtype="uint8", **profile) as file:
        file.write(image, 1)


def write_slide(path, factor):
    """Write a pyramid whose level 1 is IMAGE, and whose level 0 has 0.5 micrometers per pixel."""
    metadata = {"axes": "YX", "PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    with tifffile.TiffWriter(path, ome=True) as file:
        full_image = IMAGE.repeat(factor, 0).repeat(factor, 1)
        file.write(full_image, subifds=1, tile=(16, 16), metadata=metadata)
        file.write(IMAGE, subfiletype=1, tile=(16, 16))


def read_layer(path):
    """Return the CRS, the fields, and the (left, bottom, right, top) bounds that GDAL reads."""
    metadata, table = pyogrio.read_arrow(path)
    return metadata["crs"], table.to_pandas(), pyogrio.read_bounds(path)[1].T


def read_features(path):
    return json.loads(Path(path).read_text(), parse_constant=pytest.fail)["features"]


def test_geojson_has_qupath_tiles_in_level_zero_pixels(run_command):
    write_slide("slide.tif", 4)
    arguments = *CLASSIFY, "slide.tif", "--level", 1, "--probabilities"
    run_command(*arguments, "-o", "tiles.geojson", "--json", "summary.json")
    run_command(*arguments, "-o", "tiles.csv")
    table, colors = pd.read_csv("tiles.csv"), [*create_class_colors(2).tolist(), [0, 0, 0]]
    assert "x" not in table
    features = read_features("tiles.geojson")
    for index, (feature, (row, column)) in enumerate(zip(features, np.ndindex(2, 3), strict=True)):
        ring = 64 * np.add([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]], (column, row))
        assert feature["geometry"] == {"type": "Polygon", "coordinates": [ring.tolist()]}
        class_index = CLASS_GRID[row, column]
        scores = table.select_dtypes(float).iloc[index].dropna().to_dict()
        assert feature["properties"] == {
            "objectType": "tile",
            "classification": {
                "name": [*CLASS_NAMES, "Rejected*"][class_index],
                "color": colors[class_index],
            },
            "measurements": pytest.approx(scores, rel=1e-5),
        }
    (slide,) = json.loads(Path("summary.json").read_text())["slides"]
    assert slide == {
        "path": "slide.tif",
        "area_unit": "um2",
        "classes": [
            {
                "name": name,
                "tile_count": count,
                "area": pytest.approx(count * 32**2),
                "fraction": pytest.approx(count / 6),
            }
            for name, count in zip(CLASS_NAMES, (3, 2), strict=True)
        ],
        "rejected_count": 1,
        "rejected_area": pytest.approx(32**2),
    }


def test_resampled_tiles_cover_the_slide_in_level_zero_pixels(run_command):
    write_slide("slide.tif", 4)
    outputs = "-o", "tiles.geojson", "--json", "summary.json", "--preview", "overlay.png"
    arguments = "--pixel-size", 2, "--tile", 20, "--cover-edges"
    run_command("classify", "model.npz", "slide.tif", *arguments, *outputs)
    rings = np.array([item["geometry"]["coordinates"][0] for item in read_features(outputs[1])])
    expected = [[left, top] for top in (0, 48) for left in (0, 80, 112)]
    assert sorted(rings[:, 0].tolist()) == sorted(expected)
    assert_array_equal(rings[:, 2] - rings[:, 0], 80)
    (slide,) = json.loads(Path("summary.json").read_text())["slides"]
    area = slide["rejected_area"] + sum(item["area"] for item in slide["classes"])
    assert area == pytest.approx(128 * 192 * 0.5**2)


def test_qupath_output_has_valid_names_and_numbers():
    classification = qupath.format_classification(" a\nb::c ", (1, 2, 3))
    measurements = {"novelty": np.float32([np.inf]), "confidence": np.float32([np.nan])}
    tiles = qupath.TileObjects(np.zeros((1, 4)), [classification], measurements)
    qupath.write_tile_objects(Path("tiles.geojson"), [tiles, tiles])
    properties = read_features("tiles.geojson")[1]["properties"]
    assert properties["classification"]["name"] == "a b: c"
    assert properties["measurements"] == {"novelty": "Infinity"}


def test_geojson_omits_invalid_tiles_and_names_corrupt_tiles(run_command):
    image = IMAGE.copy()
    image[:TILE, :TILE] = 0
    tifffile.imwrite("slide.tif", image, tile=(TILE, TILE), compression="zlib")
    with tifffile.TiffFile("slide.tif") as file:
        offset = file.pages[0].dataoffsets[1]
    with open("slide.tif", "r+b") as file:
        file.seek(offset)
        file.write(bytes(32))
    outputs = "-o", "tiles.geojson", "--preview", "overlay.png"
    run_command(*CLASSIFY, "slide.tif", "--nodata", 0, *outputs, status=3)
    corrupt_tile, *other_tiles = read_features("tiles.geojson")
    assert corrupt_tile["geometry"]["coordinates"][0][0] == [TILE, 0] and len(other_tiles) == 4
    assert corrupt_tile["properties"]["name"].startswith("Unreadable: the file is")


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson"])
@pytest.mark.parametrize("crs", ["EPSG:32633", CUSTOM_CRS])
def test_polygons_lie_on_a_rotated_scene(run_command, monkeypatch, suffix, crs):
    monkeypatch.setattr(coordinates, "_MAX_ROWS", 4)
    transform = TRANSFORM @ Affine.rotation(30)
    write_scene("scene.tif", crs=crs, transform=transform)
    run_command(*CLASSIFY, "scene.tif", "-o", f"tiles{suffix}")
    layer_crs, table, bounds = read_layer(f"tiles{suffix}")
    for index, (row, column) in enumerate(np.ndindex(2, 3)):
        pixels = TILE * np.add([[0, 0], [1, 0], [1, 1], [0, 1], [0.5, 0.5]], (column, row))
        points = np.array(warp.transform(crs, layer_crs, *(transform @ pixels.T)))
        assert_allclose(bounds[index], [*points.min(axis=1), *points.max(axis=1)], rtol=1e-10)
        assert_allclose(table.loc[index, ["x", "y"]].astype(float), points[:, 4], rtol=1e-10)
    assert table.label.fillna("").tolist() == [[*CLASS_NAMES, ""][i] for i in CLASS_GRID.flat]
    assert_array_equal(table.rejected, CLASS_GRID.ravel() == REJECTED)


def test_scenes_in_different_crs_share_one_layer(run_command):
    write_scene("a.tif")
    write_scene("b.tif", crs="EPSG:32634")
    Path("c.tif").write_bytes(b"corrupt")
    for output in ("tiles.gpkg", "tiles.csv"):
        run_command(*CLASSIFY, "a.tif", "b.tif", "c.tif", "-o", output, status=3)
    crs, layer, bounds = read_layer("tiles.gpkg")
    expected = np.ravel(warp.transform("EPSG:32634", crs, [500_080], [3_999_920]))
    assert crs == "EPSG:32633" and np.isnan(bounds[12]).all() and "corrupt" in layer.error[12]
    assert_allclose([layer.x[6], layer.y[6]], expected, rtol=1e-12)
    table = pd.read_csv("tiles.csv")
    assert table.loc[6, ["x", "y", "crs"]].tolist() == [500_080, 3_999_920, "EPSG:32634"]


@pytest.mark.parametrize("command", [CLASSIFY, ("features", "--tile", TILE)])
@pytest.mark.parametrize("has_control_points", [False, True])
def test_tables_have_the_map_coordinates_of_tile_centers(run_command, command, has_control_points):
    pixels = (0, 0), (48, 0), (0, 32)
    points = [
        GroundControlPoint(row, column, *(TRANSFORM @ (column, row))) for column, row in pixels
    ]
    write_scene("scene.tif", **({"transform": None, "gcps": points} if has_control_points else {}))
    run_command(*command, "scene.tif", "-o", "tiles.parquet")
    table = pd.read_parquet("tiles.parquet")
    assert_allclose(table.x, 5e5 + 10 * (table.col + 8), rtol=1e-12)
    assert_allclose(table.y, 4e6 - 10 * (table.row + 8), rtol=1e-12)
    assert "crs" not in table


@pytest.mark.filterwarnings("default::gputex.errors.GputexWarning")
def test_table_is_written_without_rasterio(run_command, monkeypatch):
    write_scene("scene.tif")
    for module in (gputex.io.formats.gdal, vector_output):
        monkeypatch.setattr(module, "is_rasterio_installed", lambda: False)
    assert "'geo' extra" in run_command(*CLASSIFY, "scene.tif", "-o", "tiles.geojson", status=1)
    assert "no map coordinates" in run_command(*CLASSIFY, "scene.tif", stream="err")
    assert pd.read_csv("labels.csv").x.isna().tolist() == [True] * 6


def test_untiled_scene_is_one_polygon(run_command):
    write_scene("scene.tif", IMAGE[:TILE, :TILE])
    run_command("classify", "model.npz", "scene.tif", "-o", "tiles.gpkg")
    assert_array_equal(read_layer("tiles.gpkg")[2], [[5e5, 4e6 - 160, 5e5 + 160, 4e6]])


def test_class_areas_count_overlapping_tiles_once(run_command):
    write_scene("scene.tif")
    Image.fromarray(IMAGE).save("slide.png")
    run_command(*CLASSIFY, "scene.tif", "slide.png", "--stride", 8, "--json", "summary.json")
    areas = [
        (
            slide["area_unit"],
            slide["rejected_area"] + sum(item["area"] for item in slide["classes"]),
        )
        for slide in json.loads(Path("summary.json").read_text())["slides"]
    ]
    assert areas == [("m2", 15 * 80**2), ("px", 15 * 8**2)]


@pytest.mark.parametrize("suffix", [".gpkg", ".geojson"])
def test_interrupted_output_keeps_the_old_file_and_resumes(run_command, monkeypatch, suffix):
    write_scene("scene.tif")
    output = Path(f"tiles{suffix}")
    output.write_text("old")
    arguments = *CLASSIFY, "scene.tif", "-o", output, "--preview", "overlay.png", "--overwrite"

    def interrupt(corners):
        raise KeyboardInterrupt

    with monkeypatch.context() as patches:
        patches.setattr(vector_output.vectors, "encode_quadrilaterals", interrupt)
        run_command(*arguments, status=130)
    assert output.read_text() == "old" and not Path("overlay.png").exists()
    assert "completed 6 rows" in run_command(*arguments)
    assert len(read_layer(output)[1]) == 6
    names = {path.name for path in Path().iterdir()}
    assert names == {"model.npz", "scene.tif", output.name, "overlay.png"}


def test_preview_shows_each_class_at_its_tile(run_command, monkeypatch):
    figures = []
    monkeypatch.setattr(
        "gputex.jobs.tables.classification.write_figure", lambda _, figure: figures.append(figure)
    )
    write_slide("slide.tif", 2)
    run_command(*CLASSIFY, "slide.tif", "--level", 1, "--preview", "overlay.png")
    thumbnail, overlay = figures[0].axes[1].images
    assert thumbnail.get_extent() == overlay.get_extent() == [0, 96, 64, 0]
    colors = np.r_[create_class_colors(2) / 255, [[0, 0, 0]]]
    assert_allclose(overlay.get_array()[155::300, 150::300, :3], colors[CLASS_GRID])
    assert [text.get_text() for text in figures[0].legends[0].texts] == [*CLASS_NAMES, "rejected"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--tile", TILE, "a.png", "b.png", "-o", "tiles.geojson"], "one image per command"),
        (["stack.npy", "-o", "tiles.gpkg"], "one image per command"),
        (["--tile", TILE, "a.png", "-o", "open.gpkg"], "open in another program"),
        (["a.png", "-o", "tiles.shp"], ".csv, .parquet, .gpkg or .geojson"),
        (["a.png", "--preview", "overlay.png"], "Pass --tile"),
        (["--tile", TILE, "a.png", "--preview", "overlay.jpg"], "must end in .png"),
        (["--tile", TILE, "a.png", "--preview", "b.png"], "pass --overwrite"),
        (["--tile", TILE, "a.png", "--preview", "a.png", "--overwrite"], "also an input"),
    ],
)
def test_invalid_outputs_are_rejected(run_command, arguments, message):
    for name in ("a.png", "b.png"):
        Image.fromarray(IMAGE).save(name)
    np.save("stack.npy", create_tiles([0, 1], 2))
    Path("open.gpkg-wal").touch()
    assert message in run_command("classify", "model.npz", *arguments, status=1)
