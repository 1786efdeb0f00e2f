"""An automatic value range that a repeated extreme value dominates."""

import re

import numpy as np
import pytest

import gputex

FAMILY = gputex.Haralick(["contrast"], value_range="auto")


def estimate_range(image, **options):
    return gputex.tile_features(image[None], FAMILY, **options).value_ranges[0][0]


@pytest.mark.parametrize("row_count", [1, 50, 99])
@pytest.mark.parametrize(
    "dtype, fill_value",
    [("uint16", "65535"), ("int16", "-32768"), ("float32", "-9999.0"), ("f4", "-3.4028235e+38")],
)
def test_fill_value_is_named_unless_masked(rng, dtype, fill_value, row_count):
    image = rng.integers(1000, 1256, (100, 100)).astype(dtype)
    image[:row_count] = float(fill_value)
    with pytest.raises(
        gputex.InputError, match=f" {row_count}% .*--nodata {re.escape(fill_value)} "
    ):
        estimate_range(image)
    low, high = estimate_range(image, mask=(image != image[0, 0])[None])
    assert 1000 <= low < high <= 1256


def test_fill_values_at_both_ends_are_detected(rng):
    image = rng.integers(0, 256, (100, 100)).astype(np.int16)
    image[0], image[1] = -9999, 9999
    with pytest.raises(gputex.InputError, match="--nodata -9999 "):
        estimate_range(image)


def test_error_names_the_channel(rng):
    image = rng.integers(0, 256, (40, 40, 3)).astype(np.uint16)
    image[:2, :, 1] = 65535
    with pytest.raises(gputex.InputError, match=r"65535 .* of channel 1,"):
        gputex.texture_map(image, gputex.Haralick(["contrast"]), channel_axis=-1)


def test_limit_is_ten_times_the_range_of_the_other_values():
    image = np.tile(np.arange(100, dtype=np.uint16), (100, 1))
    image[0] = 999
    assert estimate_range(image) == (0, 1000)
    image[0] = 1000
    with pytest.raises(gputex.InputError, match="--nodata 1000 "):
        estimate_range(image)


def test_binary_image_and_single_outlier_are_accepted():
    assert estimate_range(np.eye(20, dtype=np.uint16) * 65535) == (0, 65536)
    image = np.arange(400, dtype=np.uint16).reshape(20, 20)
    image[-1, -1] = 60000
    assert estimate_range(image) == (0, 60001)


@pytest.mark.parametrize("bright_count", [99, 101, 102, 150, 199, 400])
def test_sparse_bright_objects_are_not_a_fill_value(rng, bright_count):
    image = rng.integers(100, 200, (100, 1000)).astype(np.uint16)
    image[0, :bright_count] = 5000 + np.arange(bright_count) // 2
    assert estimate_range(image)[1] == int(np.sort(image, axis=None)[-101]) + 1


@pytest.mark.parametrize("value_range", [(0, 10**400), (0.5, 10**400), (10**400, 10**400)])
def test_range_beyond_float64_is_rejected(value_range):
    with pytest.raises(gputex.InputError, match="value_range must be a finite"):
        gputex.quantize([[0, 1]], value_range=value_range)
