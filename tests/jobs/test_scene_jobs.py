"""`gputex map` and `gputex segment`, with their outputs verified by GDAL."""

import os
import re
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal
from rasterio import Affine
from rasterio.control import GroundControlPoint

import gputex
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats import gdal
from gputex.io.masked_image import MaskedImage
from gputex.io.writers import rasters
from gputex.jobs.plotting.previews import Thumbnail
from gputex.jobs.reading.scene_reader import open_scene
from gputex.jobs.scenes import scene_job

ROTATED_TRANSFORM = Affine.translation(5e5, 4e6) @ Affine.rotation(20) @ Affine.scale(10, -10)


def write_scene(path, bands, mask=None, **profile):
    profile = {"crs": "EPSG:32630", "transform": ROTATED_TRANSFORM, "driver": "GTiff"} | profile
    band_count, height, width = bands.shape
    with rasterio.open(
        path, "w", count=band_count, height=height, width=width, dtype=bands.dtype, **profile
    ) as file:
        file.write(bands)
        if mask is not None:
            file.write_mask(mask)


@pytest.fixture
def bands(sample_images):
    values = sample_images[:2, :300, :280] * np.uint16(20) + 1
    values[0, 50:90, 100:] = 0
    return values


@pytest.mark.parametrize("step", [1, 4, 5, 45])
def test_map_matches_texture_map_and_source_georeference(run_command, bands, monkeypatch, step):
    write_scene("scene.tif", bands, nodata=0, compress="deflate", tiled=True)
    monkeypatch.setenv("GPUTEX_MEMORY_MB", "1" if step > 5 else "8")
    run_command("map", "scene.tif", "--step", step, "--preview", "preview.png")
    expected = gputex.texture_map(bands, step=step, mask=bands != 0, channel_axis=0)
    with rasterio.open("texture.tif") as dataset, rasterio.open("scene.tif") as source:
        assert_array_equal(dataset.read(), expected.values)
        assert dataset.descriptions[:9:8] == ("b1_mean", "b2_mean")
        assert dataset.crs == source.crs and np.isnan(dataset.nodata)
        assert dataset.profile["tiled"] and dataset.compression is None
        assert_allclose(
            dataset.xy(2, 3), source.xy(2 * step + step // 2, 3 * step + step // 2), 1e-12
        )
    assert cv2.imread("preview.png").std() > 20
    assert sorted(os.listdir()) == ["preview.png", "scene.tif", "texture.tif"]


def test_control_points_are_scaled_by_step(run_command, bands):
    points = [
        GroundControlPoint(row + 0.5, column + 0.5, column, -row)
        for row, column in [(1, 1), (1, 31), (61, 1)]
    ]
    write_scene("scene.tif", bands[:1], transform=None, gcps=points)
    run_command("map", "scene.tif", "--step", 3)
    with rasterio.open("texture.tif") as dataset:
        assert [(point.row, point.col) for point in dataset.gcps[0]] == [
            (0.5, 0.5),
            (0.5, 10.5),
            (20.5, 0.5),
        ]
        assert dataset.gcps[1] == "EPSG:32630"
    write_scene("mask.tif", bands[:1], transform=None, gcps=points[::-1])
    assert "a different grid" in run_command(
        "map", "scene.tif", "--mask", "mask.tif", "-o", "x.tif", status=1
    )


@pytest.mark.parametrize("mask_source", ["internal", "sidecar", "alpha", "option", "other format"])
def test_map_and_features_apply_every_mask_source(run_command, sample_images, mask_source):
    image, valid_mask = sample_images[:1, :40, :40], np.tri(40, dtype=bool)
    path, options = "scene.img" if mask_source == "other format" else "scene.tif", []
    if mask_source == "alpha":
        write_scene(path, np.stack([image[0], valid_mask * np.uint8(255)]), alpha="YES")
    elif mask_source == "other format":
        write_scene(path, image * valid_mask, nodata=0, driver="HFA")
    elif mask_source == "option":
        write_scene(path, image), write_scene("mask.tif", valid_mask[None].astype(np.uint8))
        options = ["--mask", "mask.tif"]
    else:
        with rasterio.Env(GDAL_TIFF_INTERNAL_MASK=mask_source == "internal"):
            write_scene(path, image, valid_mask)
    run_command("map", path, "-o", "map.npy", *options), run_command("features", path, *options)
    assert_array_equal(np.load("map.npy"), gputex.texture_map(image[0], mask=valid_mask).values)
    expected = gputex.tile_features(image, mask=valid_mask).values
    assert_allclose(pd.read_csv("features.csv").iloc[:, 1:], expected, rtol=1e-6)


@pytest.mark.parametrize(
    "dtype, profile",
    [
        ("f4", {"nodata": np.nan, "compress": "lerc"}),
        ("f4", {"nodata": float(np.finfo("f4").min), "sparse_ok": True, "tiled": True}),
        ("u1", {"compress": "jpeg", "photometric": "minisblack"}),
        ("u1", {"compress": "jpeg", "interleave": "band"}),
        ("u1", {"nodata": 0, "driver": "PNG", "crs": None, "transform": None}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*geotransform")
def test_decoded_pixels_and_mask_match_gdal(sample_images, dtype, profile):
    path = "a.png" if "driver" in profile else "a.tif"
    values = sample_images[: 3 if "nodata" not in profile else 1].astype(dtype)
    values[:, :256] = profile.get("nodata", 0)
    write_scene(path, values, **profile)
    Path("a.png.aux.xml").unlink(missing_ok=True)
    with rasterio.open(path) as file, ExitStack() as exit_stack:
        expected, raster = (
            np.moveaxis(file.read(masked=True), 0, 2),
            open_scene(InputEntry(path), exit_stack),
        )
        for block in (Block(0, 0, 512, 512), Block(200, 9, 300, 99)):
            actual, expected_block = raster.read(block), expected[block.get_slices()]
            assert_array_equal(actual.get_valid_mask(), ~np.ma.getmaskarray(expected_block))
            assert_array_equal(actual.pixels[actual.get_valid_mask()], expected_block.compressed())


def test_map_of_selected_all_nodata_band_is_nan(run_command, bands):
    bands[1] = 0
    write_scene("scene.tif", bands, nodata=0)
    run_command("map", "scene.tif", "--bands", 2, "--features", "contrast")
    with rasterio.open("texture.tif") as dataset:
        assert dataset.descriptions == ("b2_contrast",) and np.isnan(dataset.read()).all()


def test_only_georeferenced_files_require_rasterio(run_command, bands, monkeypatch):
    write_scene("scene.tif", bands)
    cv2.imwrite("plain.png", bands[1]), np.save("plain.npy", bands[1])
    tifffile.imwrite("plain.tif", bands[1])
    monkeypatch.setattr(gdal, "find_spec", lambda name: None)
    for name in ("plain.png", "plain.npy", "plain.tif"):
        run_command("map", name, "--overwrite")
        actual = np.moveaxis(tifffile.imread("texture.tif"), 2, 0)
        assert_array_equal(actual, gputex.texture_map(bands[1]).values)
    Path("plain.pgw").write_text("1\n0\n0\n-1\n0\n0\n")
    for name in ("scene.tif", "plain.png"):
        assert "'geo' extra" in run_command("map", name, "-o", "x.tif", status=1)


def test_large_output_is_bigtiff(run_command, bands, monkeypatch):
    write_scene("scene.tif", bands)
    monkeypatch.setattr(rasters, "_MAX_CLASSIC_TIFF_BYTES", 1000)
    run_command("map", "scene.tif")
    with tifffile.TiffFile("texture.tif") as file:
        assert file.is_bigtiff and file.is_geotiff


def test_interrupted_map_preserves_previous_output_and_removes_temporary_files(
    run_command, bands, monkeypatch
):
    write_scene("scene.tif", bands)
    Path("texture.tif").write_text("old")
    monkeypatch.setenv("GPUTEX_MEMORY_MB", "8")
    run_blocks = scene_job.run_blocks

    def interrupt_after_first_row(operation, scene, block):
        if block.top:
            raise KeyboardInterrupt
        return run_blocks(operation, scene, block)

    monkeypatch.setattr(scene_job, "run_blocks", interrupt_after_first_row)
    run_command("map", "scene.tif", "--overwrite", status=130)
    assert sorted(os.listdir()) == ["scene.tif", "texture.tif"]
    assert Path("texture.tif").read_text() == "old"


def test_train_and_segment_produce_class_raster_from_sparse_labels(
    backend, run_command, sample_images
):
    scene, labels = np.hstack(sample_images[:, :60, :60]), np.full((60, 180), -1, np.int16)
    labels[::9, ::9] = np.arange(0, 180, 9) // 60 * 7
    scene[:5] = 0
    write_scene("scene.tif", scene[None], nodata=0), write_scene("labels.tif", labels[None])
    assert re.search(
        "^14 +36",
        run_command(
            "train", "scene.tif", "--labels", "labels.tif", "--recipe", "fast", "--unlabelled", -1
        ),
        re.M,
    )
    run_command("segment", "model.npz", "scene.tif", "--preview", "preview.png")
    expected_model = gputex.TextureClassifier(recipe="fast").fit_scene(
        scene, labels, unlabelled=-1, mask=scene > 0
    )
    with rasterio.open("classes.tif") as dataset:
        assert_array_equal(
            dataset.read(1), expected_model.segment(scene, mask=scene > 0).astype(np.uint8)
        )
        assert (dataset.nodata, dataset.transform) == (255, ROTATED_TRANSFORM)
        assert len({dataset.colormap(1)[value] for value in (0, 7, 14)}) == 3


def test_class_names_with_markup_are_stored_verbatim(run_command, sample_images):
    class_names = ["<b>&amp;", "forêt", "$^$"]
    gputex.HistogramClassifier().fit(sample_images[:, :32, :32], class_names).save("model.npz")
    write_scene("scene.tif", sample_images[1:2, :40, :40])
    run_command("segment", "model.npz", "scene.tif", "--preview", "preview.png")
    with rasterio.open("classes.tif") as dataset:
        assert [dataset.tags()[f"CLASS_{value}"] for value in (1, 2, 3)] == sorted(class_names)


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("map scene.tif --window 6", "must be odd"),
        ("map scene.tif --distances 7", "window must be at least 8"),
        ("map scene.tif --bands 3", "between 1 and 2"),
        ("map scene.tif --mask moved.tif", "moved.tif: it has a different grid"),
        ("map scene.tif -o scene.tif --overwrite", "also an input"),
        ("map scene.tif -o out.png", r"\.tif or \.npy"),
        ("map pages.tif", "contains 2 images"),
        ("map absent.tif", "absent.tif"),
        ("train scene.tif --labels small.tif -o new.npz", "9 x 9, expected 300 x 280"),
        ("segment model.npz scene.tif", "scene.tif: The images are uint16"),
    ],
)
def test_invalid_scene_input_prints_one_line_error_and_writes_no_file(
    run_command, saved_model, bands, arguments, message
):
    write_scene("scene.tif", bands), write_scene("small.tif", bands[:1, :9, :9])
    write_scene("moved.tif", bands[:1], transform=ROTATED_TRANSFORM @ Affine.translation(0.5, 0))
    tifffile.imwrite("pages.tif", bands)
    initial_files = sorted(os.listdir())
    assert re.fullmatch(f"Error: .*{message}.*\n", run_command(*arguments.split(), status=1))
    assert sorted(os.listdir()) == initial_files


@pytest.mark.parametrize("compression", ["deflate", "ZSTD", "none"])
def test_map_values_are_independent_of_compression(run_command, sample_images, compression):
    tifffile.imwrite("in.tif", sample_images[0, :40, :50])
    run_command("map", "in.tif", "--compression", compression)
    with tifffile.TiffFile("texture.tif") as file:
        assert compression.upper() in file.pages[0].compression.name
        actual = np.moveaxis(file.asarray(), 2, 0)
    assert_array_equal(actual, gputex.texture_map(sample_images[0, :40, :50]).values)


def test_features_applies_nodata_from_png_sidecar(run_command, sample_images):
    image = np.where(sample_images[0, :30, :30] > 100, sample_images[0, :30, :30], 0)
    cv2.imwrite("a.png", image)
    band_xml = '<PAMRasterBand band="1"><NoDataValue>0</NoDataValue></PAMRasterBand>'
    Path("a.png.aux.xml").write_text(f"<PAMDataset>{band_xml}</PAMDataset>")
    run_command("features", "a.png")
    expected = gputex.tile_features(image, mask=image > 0)
    assert_allclose(pd.read_csv("features.csv")[expected.names], expected.values, rtol=1e-6)


@pytest.mark.parametrize("name", ["classes.tif", "classes.npy"])
def test_multithreaded_segment_counts_each_pixel_once(
    run_command, sample_images, monkeypatch, name
):
    model = gputex.HistogramClassifier().fit(sample_images[:, :9, :9], [3, 5, 300])
    model.save("model.npz")
    scene = np.hstack(sample_images[:, :300, :200])
    scene[100:280, 30:400] = 0
    write_scene("scene.tif", scene[None], nodata=0)
    monkeypatch.setattr(rasters, "_TASK_BYTES", 4096)
    output = run_command("segment", "model.npz", "scene.tif", "-o", name, "--threads", 8)
    expected = model.segment(scene, mask=scene > 0).astype(np.uint16)
    if name == "classes.tif":
        with rasterio.open(name) as dataset:
            assert dataset.profile["compress"] == "deflate"
    actual = np.load(name) if name == "classes.npy" else tifffile.imread(name)
    assert_array_equal(actual, expected, strict=True)
    for value in (3, 5, 300, 65535):
        assert re.search(rf" {value} +{np.count_nonzero(expected == value):,} *$", output, re.M)


def test_output_tile_size_decreases_with_band_count(run_command, rng):
    scene = rng.integers(0, 256, (20, 20, 40), np.uint8)
    np.save("scene.npy", scene)
    run_command("map", "scene.npy", "--channel-axis", -1)
    with tifffile.TiffFile("texture.tif") as file:
        assert file.pages.first.chunks == (112, 112, 320)  # the largest tile under 16 MiB
        actual = np.moveaxis(file.asarray(), 2, 0)
    assert_array_equal(actual, gputex.texture_map(scene, channel_axis=-1).values)


def test_thumbnail_equals_a_strided_slice_of_the_scene(rng):
    pixels = rng.integers(0, 256, (2000, 50, 3), np.uint8)
    valid_mask = rng.random(pixels.shape) < 0.9
    thumbnail = Thumbnail(pixels.shape[:2])
    for block in Block.from_shape(pixels.shape).split(256, 16):
        thumbnail.add_image(
            block, MaskedImage(pixels[block.get_slices()], valid_mask[block.get_slices()])
        )
    expected = np.where(valid_mask, pixels, np.nan)[::3, ::3]
    assert_array_equal(np.moveaxis(thumbnail.bands, 0, 2), expected)
