"""Band order, scale, offset and pixel size: recorded by `train`, and applied by each command."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import rasterio
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from rasterio import Affine
from rasterio.enums import ColorInterp

import gputex
from gputex.io.band_order import find_band_indices
from gputex.io.image_metadata import ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_conversion import MetadataChecks, MetadataConverter
from gputex.io.rasters import UnreadableFileError

RGB = ("red", "green", "blue")
NAMES = {"descriptions": ("B4", "B3", "B2")}
REFLECTANCE = {"scales": [1e-4] * 3, "offsets": [0.0] * 3}
SHIFTED_REFLECTANCE = {"scales": [1e-4] * 3, "offsets": [-0.1] * 3}
TRAINING_OPTIONS = ("--recipe", "fast", "--tile", 8, "--no-augment")
pytestmark = pytest.mark.filterwarnings("ignore::rasterio.errors.NotGeoreferencedWarning")


def write_scene(path, bands, pixel_size=10, **attributes):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    profile = dict(zip(("count", "height", "width"), bands.shape, strict=True))
    profile |= {"crs": "EPSG:32633", "transform": Affine.scale(pixel_size, -pixel_size)}
    with rasterio.open(path, "w", dtype=bands.dtype, photometric="MINISBLACK", **profile) as file:
        for name, value in attributes.items():
            setattr(file, name, value)
        file.write(bands)


def declare_colors(*colors):
    return {"colorinterp": [ColorInterp[color] for color in colors]}


@pytest.fixture
def scene(rng):
    """Three bands of 16 x 32 pixels. Reversing the bands exchanges the left and right halves."""
    bands = rng.integers(0, 60, (3, 16, 32), np.uint16)
    bands[0, :, :16] += 150
    bands[2, :, 16:] += 150
    return bands


@pytest.fixture
def train_model(run_command):
    def train_on_scene(bands, **attributes):
        write_scene("training.tif", bands, **attributes)
        write_scene("labels.tif", np.tile(np.repeat(np.uint8([1, 2]), 16), (1, 16, 1)))
        run_command(
            "train", "training.tif", "--labels", "labels.tif", "--samples", 60, *TRAINING_OPTIONS
        )

    return train_on_scene


@pytest.fixture
def predict(run_command):
    """Return a function that segments one file, and requires both classes in the result."""

    def segment_file(path, *options):
        run_command("segment", "model.npz", path, "--overwrite", "-o", "output.npy", *options)
        classes = np.load("output.npy")
        assert {1, 2} <= set(classes.flat)
        return classes.tolist()

    return segment_file


def read_recorded_metadata():
    with np.load("model.npz") as archive:
        return json.loads(str(archive["input"]))["files"]


@pytest.mark.parametrize(
    "training_attributes, attributes",
    [
        (NAMES, {"descriptions": ("b2", "b4", "b3")}),
        (declare_colors(*RGB), declare_colors("blue", "red", "green")),
        (declare_colors(*RGB), {"descriptions": ("Blue", "Red", "Green")} | declare_colors(*RGB)),
    ],
)
def test_prediction_reorders_bands(train_model, predict, scene, training_attributes, attributes):
    train_model(scene, **training_attributes)
    write_scene("other.tif", scene[[2, 0, 1]], **attributes)
    assert predict("other.tif") == predict("training.tif")


def test_png_is_reordered_for_a_bgr_model(train_model, predict, scene):
    train_model(scene[::-1].astype(np.uint8), descriptions=RGB[::-1])
    Image.fromarray(np.moveaxis(scene, 0, 2).astype(np.uint8)).save("other.png")
    assert predict("other.png") == predict("training.tif")


def test_prediction_converts_scale_offset_and_dtype(train_model, predict, scene):
    train_model(scene, **REFLECTANCE, **NAMES)
    expected = predict("training.tif")
    write_scene("shifted.tif", scene + 1000, **SHIFTED_REFLECTANCE)
    assert predict("shifted.tif") == expected
    factors = np.int16([-2, 1, 4])
    attributes = {"scales": (1e-4 / factors).tolist(), "descriptions": ("B2", "B3", "B4")}
    write_scene("int16.tif", scene[::-1].astype(np.int16) * factors[:, None, None], **attributes)
    assert predict("int16.tif") == expected
    write_scene("undeclared.tif", scene)
    assert predict("undeclared.tif") == expected


@pytest.mark.parametrize(
    "training_attributes, attributes, message",
    [
        (NAMES, {"descriptions": ("B8", "B4", "B3")}, "(B8, B4, B3), expected (B4, B3, B2)"),
        (NAMES, {"descriptions": ("HH", "HV", "VV")}, "(HH, HV, VV), expected (B4, B3, B2)"),
        ({}, SHIFTED_REFLECTANCE, "declares scale 0.0001 and offset -0.1"),
        ({"scales": [0.5] * 3}, {}, "declares no scale or offset"),
    ],
)
def test_prediction_rejects_incompatible_metadata(
    run_command, train_model, predict, scene, training_attributes, attributes, message
):
    train_model(scene, **training_attributes)
    write_scene("other.tif", scene, **attributes)
    error = run_command("segment", "model.npz", "other.tif", status=1)
    assert "other.tif" in error and message in error and "--allow-shift" in error
    assert predict("other.tif", "--allow-shift") == predict("training.tif")


def test_classify_converts_or_rejects_each_file(run_command, train_model, scene):
    train_model(scene, descriptions=RGB, **REFLECTANCE)
    write_scene("tiles/a.tif", scene[::-1] + 1000, descriptions=RGB[::-1], **SHIFTED_REFLECTANCE)
    write_scene("tiles/b.tif", scene, 30)
    arguments = ("model.npz", "training.tif", "tiles", "--tile", 8, "-o", "output.csv")
    run_command("classify", *arguments, status=3)
    table = pd.read_csv("output.csv", index_col="path")
    assert "pixel size" in table.pop("error")["tiles/b.tif"]
    assert_array_equal(table.loc["tiles/a.tif"], table.loc["training.tif"])


def test_model_of_arrays_uses_stored_values(predict, scene):
    labels = np.tile(np.repeat([1, 2], 16), (16, 1))
    model = gputex.HistogramClassifier(channel_axis=0).fit_scene(scene, labels, window=8)
    model.save("model.npz")
    write_scene("plain.tif", scene)
    write_scene("other.tif", scene, **SHIFTED_REFLECTANCE, **NAMES)
    assert predict("other.tif") == predict("plain.tif")


def test_recorded_metadata_survives_load_and_save(train_model, scene):
    train_model(scene, **SHIFTED_REFLECTANCE, **NAMES)
    gputex.load_model("model.npz").save("model.npz")
    expected = {"band_names": ["B4", "B3", "B2"], "band_colors": [], "pixel_size": [10, 10]}
    expected["pixel_unit"] = "m"
    assert read_recorded_metadata() == expected | SHIFTED_REFLECTANCE


def test_training_converts_files_to_one_order_and_scale(run_command, scene):
    reversed_attributes = {"descriptions": ("B2", "B3", "B4")} | SHIFTED_REFLECTANCE
    for index, tile in enumerate(np.split(np.concatenate([scene, scene + 3], axis=2), 4, axis=2)):
        name = f"{index % 2}/{index}.tif"
        write_scene(f"uniform/{name}", tile, **NAMES, **REFLECTANCE)
        if index:
            write_scene(f"mixed/{name}", tile[::-1] + 1000, **reversed_attributes)
        else:
            write_scene(f"mixed/{name}", tile, **NAMES, **REFLECTANCE)
    run_command("train", "uniform", "-o", "expected.npz", *TRAINING_OPTIONS)
    run_command("train", "mixed", *TRAINING_OPTIONS)
    with np.load("model.npz") as actual, np.load("expected.npz") as expected:
        for key in expected:
            assert_array_equal(actual[key], expected[key])
    assert read_recorded_metadata()["band_names"] == ["B4", "B3", "B2"]


def test_model_omits_names_that_vary(run_command, scene):
    for index, tile in enumerate(np.split(scene, 2, axis=2)):
        names = [f"date{index}_{band}" for band in "abc"]
        write_scene(f"tiles/{index}/a.tif", tile, descriptions=names)
    run_command("train", "tiles", "--one-class", *TRAINING_OPTIONS, "--stride", 2)
    assert read_recorded_metadata()["band_names"] == []


def test_training_rejects_conflict_between_files_that_were_not_probed(
    run_command, scene, monkeypatch
):
    monkeypatch.setattr("gputex.jobs.reading.dataset_reader._FILES_PER_PROBE", 1)
    write_scene("tiles/0/a.tif", scene)
    write_scene("tiles/1/a.tif", scene, descriptions=RGB)
    write_scene("tiles/1/b.tif", scene[::-1], descriptions=RGB[::-1])
    assert "another band order" in run_command("train", "tiles", *TRAINING_OPTIONS, status=1)


@pytest.mark.filterwarnings("always::gputex.GputexWarning")
def test_features_reorders_bands_and_keeps_stored_values(run_command, scene):
    write_scene("tiles/a.tif", scene, **NAMES, **REFLECTANCE)
    write_scene("tiles/b.tif", scene[::-1], descriptions=("B2", "B3", "B4"), **SHIFTED_REFLECTANCE)
    arguments = ("features", "tiles", "--range", "0,256", "-o", "output.csv")
    assert "b.tif declares scale 0.0001 and offset -0.1" in run_command(*arguments, stream="err")
    expected = gputex.tile_features(
        scene[None], gputex.Haralick(value_range=(0, 256)), channel_axis=1
    )
    actual = pd.read_csv("output.csv")[expected.names]
    assert_allclose(actual, expected.values.repeat(2, axis=0), rtol=1e-6)


@pytest.mark.parametrize(
    "actual, expected, band_indices",
    [
        (("Band 1", "Band 2"), ("VV", "VH"), None),
        (("Band 2", "Band 1"), ("Band 1", "Band 2"), (1, 0)),
        (("VV", None), ("VV", "VH"), None),
        ((None, "VV"), ("VV", None), (1, 0)),
        (("a", "a"), ("a", "a"), None),
        (("G", "R"), ("red", "green"), (1, 0)),
    ],
)
def test_band_indices_ignore_default_and_missing_names(actual, expected, band_indices):
    assert find_band_indices(ImageMetadata(actual), ImageMetadata(expected), False) == band_indices


def test_conversion_clips_to_the_dtype_and_retains_invalid_pixels():
    expected = ImageMetadata(scales=(2.0,), offsets=(10.0,))
    converter = MetadataConverter(expected, "uint8", 1, MetadataChecks.PREDICTION)
    pixels = np.float32([[0, 8.2, np.nan, -3e38, 1000]])[..., None]
    image, metadata = MaskedImage(pixels, pixels != pixels[0, 3]), expected._replace(offsets=(0,))
    actual = converter(image, metadata)
    assert actual.valid.ravel().tolist() == [True, True, False, False, True]
    assert_array_equal(actual.pixels[actual.valid], np.uint8([0, 3, 255]), strict=True)
    with pytest.raises(UnreadableFileError, match="exceed the range of uint8"):
        replace(converter, checks=MetadataChecks.TRAINING)(image, metadata)
