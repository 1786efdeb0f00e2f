"""Pixel sizes, resampled rasters and masks of lower resolution."""

from contextlib import ExitStack
from fractions import Fraction

import numpy as np
import pytest
import rasterio
import tifffile
from numpy.testing import assert_allclose, assert_array_equal

from gputex.errors import InputError
from gputex.io.blocks import Block
from gputex.io.entries import InputEntry
from gputex.io.formats import open_rasters
from gputex.io.formats.base import ReadOptions
from gputex.io.formats.tiff_segments import PageReader
from gputex.io.image_metadata import ImageMetadata
from gputex.io.masked_image import MaskedImage
from gputex.io.pixel_sizes import TargetSize, parse_pixel_size, select_scale
from gputex.io.rasters import ArrayRaster, MaskedRaster, UnreadableFileError
from gputex.io.resampling import align_raster, resample_raster


@pytest.fixture
def open_file():
    with ExitStack() as resources:
        yield lambda path, size=None: open_rasters(
            InputEntry(path), ReadOptions(pixel_size=parse_pixel_size(size)), resources
        )[0]


def resample_array(pixels, factors, valid=None):
    raster = ArrayRaster(MaskedImage(pixels, valid))
    raster.metadata = ImageMetadata(pixel_size=(1e-6, 1e-6))
    return resample_raster(raster, TargetSize(*factors))


def compute_area_means(pixels, factor):
    """Repeat each pixel until the output pixels have integer edges, and average."""
    numerator, denominator = Fraction(str(factor)).as_integer_ratio()
    for axis in (0, 1):
        pixels = np.moveaxis(pixels.repeat(denominator, axis), axis, 0)
        pixels = pixels[: len(pixels) // numerator * numerator]
        pixels = np.moveaxis(pixels.reshape(-1, numerator, *pixels.shape[1:]).mean(axis=1), 0, axis)
    return pixels


@pytest.mark.parametrize(
    "arguments, expected",
    [
        ({"description": "Aperio Image Library\r\n8x8|AppMag = 20|MPP = 0.4990"}, (0.499, 0.499)),
        ({"description": "Aperio Image Library\r\n8x8|MPP = 0,25|Left = 1"}, (0.25, 0.25)),
        ({"resolution": (40000, 20000), "resolutionunit": "centimeter"}, (0.5, 0.25)),
        ({"resolution": (2540, 2540), "resolutionunit": "inch"}, (10, 10)),
        ({"resolution": (72, 72), "resolutionunit": "inch"}, None),
        ({"resolution": (300, 300), "resolutionunit": "inch"}, None),
        ({"resolution": (40000, 40000), "resolutionunit": "none"}, None),
        ({"resolution": (4, 4), "imagej": True, "metadata": {"unit": "um"}}, (0.25, 0.25)),
        ({"ome": True, "metadata": {"PhysicalSizeX": 0.5, "PhysicalSizeY": 2}}, (2, 0.5)),
        ({}, None),
    ],
)
def test_tiff_pixel_size(open_file, arguments, expected):
    tifffile.imwrite("image.tif", np.zeros((8, 8), np.uint8), **{"metadata": None} | arguments)
    actual = open_file("image.tif").metadata.pixel_size
    assert actual == (expected and pytest.approx(np.multiply(expected, 1e-6), rel=1e-9))


@pytest.mark.parametrize("driver, path", [("GTiff", "scene.tif"), ("HFA", "scene.img")])
@pytest.mark.parametrize(
    "crs, angle, length, unit",
    [
        ("EPSG:32633", 0, 1, "m"),
        ("EPSG:32633", 30, 1, "m"),
        ("EPSG:4326", 0, 1, "deg"),
        ("EPSG:2263", 0, 1200 / 3937, "ft"),
    ],
)
def test_scene_is_resampled_in_crs_units(open_file, driver, path, crs, angle, length, unit):
    transform = rasterio.Affine.rotation(angle) @ rasterio.Affine.scale(2, -3)
    with rasterio.open(path, "w", driver, 12, 12, 1, crs, transform, "uint8") as file:
        file.write(np.ones((1, 12, 12), np.uint8))
    metadata = open_file(path).metadata
    assert metadata.pixel_size == pytest.approx((3 * length, 2 * length))
    assert metadata.pixel_unit == unit
    raster = open_file(path, 6)
    assert raster.shape == (6, 4)
    assert raster.read(Block(0, 0, 0, 0)).pixels.shape == (0, 0, 1)
    assert open_file(path, "6m" if unit == "deg" else "6deg").shape == (12, 12)


@pytest.mark.parametrize("value", ["0", "-1", "nan", "inf", "1 yard", "m", "", "1\n2"])
def test_invalid_pixel_size_is_rejected(value):
    with pytest.raises(InputError, match="--pixel-size must be a positive number"):
        parse_pixel_size(value)


@pytest.mark.parametrize(
    "size, expected", [(0.46, 1), (0.549, 1), (0.252, 2), (0.2273, 2.2), (1, 0.5), (1.2, None)]
)
def test_scale_for_half_a_micrometer(size, expected):
    arguments = ImageMetadata(pixel_size=(size * 1e-6,) * 2), TargetSize(0.5, 0.5)
    if expected:
        assert list(map(float, select_scale(*arguments))) == [expected] * 2
    else:
        with pytest.raises(UnreadableFileError, match="over twice the working size of 0.5 um"):
            select_scale(*arguments)


@pytest.mark.parametrize("factor", [2, 3, 1.5, 2.2])
@pytest.mark.parametrize("dtype, channel_count", [("uint8", 3), ("int32", 1), ("float32", 6)])
def test_downsampling_averages_areas(rng, factor, dtype, channel_count):
    pixels = rng.integers(0, 256, (47, 58, channel_count)).astype(dtype)
    valid = rng.random(pixels.shape) > 0.01
    actual = resample_array(pixels, (factor, factor), valid).read_all()
    assert actual.pixels.dtype == dtype
    tolerance = 1e-3 if dtype == "float32" else 0.501
    assert_allclose(actual.pixels, compute_area_means(pixels, factor), 0, tolerance)
    assert_array_equal(actual.valid, compute_area_means(valid, factor) == 1)


def test_upsampling_preserves_pixel_centers_and_excludes_invalid_values():
    ramp = np.tile(np.arange(20, dtype=np.float32)[None, :, None], (12, 1, 1))
    ramp[5, 5] = -9999
    pixels, valid = resample_array(ramp, (0.5, 0.5), ramp >= 0).read_all()
    errors = abs(pixels[..., 0] - ((np.arange(40) + 0.5) / 2 - 0.5))
    assert errors[:, 3:-3][valid[:, 3:-3, 0]].max() < 0.05  # the error of the cubic kernel
    assert np.count_nonzero(~valid) == 8 * 8


@pytest.mark.parametrize("factors", [(2, 2), (2.2, 1.3), (0.7, 0.55), (0.6, 3)])
def test_pixels_do_not_depend_on_the_block(rng, monkeypatch, factors):
    raster = resample_array(rng.integers(0, 256, (90, 700, 3), np.uint8), factors)
    expected = raster.read_all().pixels
    monkeypatch.setattr("gputex.io.resampling._MAX_SOURCE_SIDE", 50)
    for _ in range(10):
        (top, bottom), (left, right) = (
            sorted(rng.choice(side + 1, 2, replace=False).tolist()) for side in raster.shape
        )
        block = Block(top, left, bottom, right)
        assert_array_equal(raster.read(block).pixels, expected[block.get_slices()])


@pytest.mark.parametrize("has_sub_ifds", [False, True])
@pytest.mark.parametrize(
    "size, level, scale", [(0.25, 0, 1), (0.5, 0, 2), (0.95, 1, 4), (2, 1, 8), (4, 2, 16)]
)
def test_nearest_finer_level_is_read(open_file, has_sub_ifds, size, level, scale):
    with tifffile.TiffWriter("slide.tif") as file:
        for index in range(3):
            file.write(
                np.full((131 >> 2 * index, 195 >> 2 * index), index, np.uint8),
                resolution=(40000, 40000),
                resolutionunit="centimeter",
                subfiletype=int(index > 0),
                subifds=2 if has_sub_ifds and not index else None,
                metadata=None,
            )
    raster = open_file("slide.tif", size)
    assert raster.scale == (scale, scale)
    assert raster.metadata.pixel_size == pytest.approx((0.25e-6 * scale,) * 2)
    assert_array_equal(raster.read_all().pixels, np.full((131 // scale, 195 // scale, 1), level))


@pytest.mark.parametrize("factor", [2, 4, 6, 16])
@pytest.mark.parametrize("has_color, is_strict", [(False, True), (True, True), (True, False)])
def test_dct_scaling_equals_area_means(
    open_file, sample_images, monkeypatch, factor, has_color, is_strict
):
    pixels = (
        sample_images[:, :203, :129].transpose(1, 2, 0)
        if has_color
        else sample_images[0, :203, :129]
    )
    options = {"tile": (64, 32), "compression": "jpeg", "metadata": None}
    if has_color:
        options["subsampling"] = 1, 1
    tifffile.imwrite("slide.svs", pixels // 2 + 64, description="Aperio |MPP = 1", **options)
    if not is_strict:
        monkeypatch.setattr(PageReader, "_decode_jpeg", lambda *_: None)
    expected = compute_area_means(np.atleast_3d(tifffile.imread("slide.svs")), factor)
    raster = open_file("slide.svs", factor)
    assert raster.scale == (factor, factor)
    # Rounding Y, Cb and Cr before or after averaging changes a blue value by up to 3.
    assert_allclose(raster.read_all().pixels, expected, 0, 3)


@pytest.mark.parametrize("size, factor", [(None, 1), (0.5, 2)])
def test_segments_outside_the_mask_are_not_decoded(open_file, rng, monkeypatch, size, factor):
    pixels = rng.integers(0, 256, (512, 768), np.uint8)
    resolution = {"resolution": (40000, 40000), "resolutionunit": "centimeter"}
    tifffile.imwrite("slide.tif", pixels, tile=(256, 256), compression="zlib", **resolution)
    mask = np.zeros((8, 12, 1), bool)
    mask[1, 2] = mask[7, 11] = True
    slide = open_file("slide.tif", size)
    expected = slide.read_all().pixels
    raster = MaskedRaster(slide, align_raster(ArrayRaster(MaskedImage(mask, None)), slide))
    decoded_indices, read_segment = [], PageReader._read_segment

    def record_segment(reader, index):
        decoded_indices.append(index)
        return read_segment(reader, index)

    monkeypatch.setattr(PageReader, "_read_segment", record_segment)
    assert not raster.read(Block(130, 0, 200, 100)).valid.any()
    actual = raster.read_all()
    assert decoded_indices == [0, 5]
    assert_array_equal(actual.valid, mask.repeat(64 // factor, 0).repeat(64 // factor, 1))
    assert_array_equal(actual.pixels[actual.valid], expected[actual.valid])
