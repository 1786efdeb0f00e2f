"""Each pixel of a feature map equals the tile features of its window."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gputex
from gputex import Haralick, InputError, Laws
from gputex.backends.protocols.pair_config import FEATURES, RequiredSums, add_dependencies
from gputex.families import replace_parameters

HISTOGRAM_SUMS = (
    RequiredSums.SUM_HISTOGRAM | RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM | RequiredSums.MATRIX
)
MOMENT_FEATURES = [
    name for name in FEATURES if not add_dependencies(FEATURES[name].required_sums) & HISTOGRAM_SUMS
]


def assert_map_equals_tile_features(image, family, window, step=1, mask=None, channel_axis=None):
    actual = gputex.texture_map(image, family, window, step, mask=mask, channel_axis=channel_axis)
    if image.dtype != np.uint8:
        (family,) = replace_parameters([family], {"value_range": actual.value_ranges[0]})
    valid_mask = np.ones(image.shape[:2], bool) if mask is None else mask
    center_rows, center_columns = (range(step // 2, side, step) for side in valid_mask.shape)
    radius = window // 2
    boxes = [
        np.s_[
            max(0, row - radius) : row + radius + 1, max(0, column - radius) : column + radius + 1
        ]
        for row in center_rows
        for column in center_columns
    ]
    with gputex.config_context(backend="numpy"):
        tile_result = gputex.tile_features(
            [image[box] for box in boxes],
            family,
            mask=[valid_mask[box] for box in boxes],
            channel_axis=channel_axis,
        )
    expected = tile_result.values.T.reshape(-1, len(center_rows), len(center_columns))
    expected[:, ~valid_mask[step // 2 :: step, step // 2 :: step]] = np.nan
    assert actual.names == tile_result.names and actual.values.dtype == np.float32
    for name, values, expected_values in zip(actual.names, actual.values, expected, strict=True):
        # For features with cancellation, the tolerance scales with the largest magnitude.
        has_cancellation = "shade" in name or "range" in name
        extra_tolerance = (
            1e-5 * np.nanmax(abs(expected_values), initial=0) if has_cancellation else 0
        )
        assert_allclose(
            values, expected_values, rtol=1e-4, atol=1e-4 + extra_tolerance, err_msg=name
        )


@pytest.fixture
def scene(sample_images, rng):
    """Return an image with a constant patch, and a mask with isolated and contiguous holes."""
    image, mask = sample_images[1, :19, :45].copy(), rng.random((19, 45)) < 0.9
    image[:9, :9], mask[8:, 30:40] = 255, False
    return image, mask


@pytest.mark.parametrize(
    "family, window, step",
    [
        (Haralick(), 7, 1),
        (Haralick(list(FEATURES), 5, directions="each"), 3, 1),
        (Haralick(list(FEATURES), 256, (1, 3), "merged"), 9, 2),
        (Haralick(MOMENT_FEATURES, 256, with_range=["contrast"]), 13, 1),
        (
            Haralick(MOMENT_FEATURES, 2, offsets=[(0, 2), (-4, 3), (1, -1)], directions="merged"),
            5,
            7,
        ),
        (Haralick(["entropy", "sum_entropy"], offsets=[(n, 1) for n in range(5)]), 21, 4),
        (Haralick(["std", "entropy"], convention="skimage", distances=2), 5, 1),
        (Haralick("contrast", shrink=2), 7, 3),
        (Laws(3), 5, 1),
        (Laws(5, ["kurtosis", "mean"]), 9, 3),
        (gputex.EdgeOrientation(), 9, 4),
    ],
)
def test_map_pixels_equal_tile_features(backend, scene, family, window, step):
    image, mask = scene
    assert_map_equals_tile_features(image, family, window, step, mask)
    assert_map_equals_tile_features(image, family, window, step)


@pytest.mark.parametrize("seed", range(25))
def test_map_equals_tile_features_for_random_parameters(seed):
    rng = np.random.default_rng(seed)
    window, shape = 2 * int(rng.integers(1, 9)) + 1, rng.integers(4, 30, 2)
    offsets = {tuple(offset) for offset in rng.integers(1 - window, window, (4, 2)).tolist()} - {
        (0, 0)
    }
    family = Haralick(
        rng.choice(list(FEATURES), 5, replace=False).tolist(),
        int(rng.integers(2, 257)),
        offsets=sorted(offsets),
        directions=rng.choice(["mean", "range", "each", "merged"]),
    )
    image = rng.integers(0, 4000, shape).astype(rng.choice(["u2", "i4", "f4"]))
    mask = rng.random(shape) < rng.choice([0.5, 0.95, 1])
    assert_map_equals_tile_features(image, family, window, int(rng.integers(1, 6)), mask)


@pytest.mark.parametrize("family", [Haralick(), Haralick(MOMENT_FEATURES), Laws(3, ["std"])])
def test_large_windows_spanning_several_strips_equal_tile_features(backend, sample_images, family):
    assert_map_equals_tile_features(np.tile(sample_images[0, :110], 2)[:, :700], family, 101, 37)


def test_maximum_laws_responses_do_not_overflow(backend, rng):
    image = np.kron(rng.integers(0, 2, (9, 9)), np.full((5, 5), 255)).astype(np.uint8)
    assert_map_equals_tile_features(image, Laws(5, ["kurtosis", "mean"]), 41, 11)


def test_multichannel_map_of_several_families_equals_separate_maps(backend, sample_images):
    image = np.moveaxis(sample_images[:, :12, :14], 0, 2)
    families = [Haralick(opponents=True), gputex.EdgeSeparation(), Laws(3)]
    combined_map = gputex.texture_map(np.moveaxis(image, 2, 0), families, 9, 5, channel_axis=0)
    separate_maps = [gputex.texture_map(image, family, 9, 5).values for family in families]
    assert_array_equal(combined_map.values, np.concatenate(separate_maps))
    for family in families:
        assert_map_equals_tile_features(image, family, 9, 5)


@pytest.mark.parametrize("step", [1, 3])
def test_map_is_independent_of_memory_limit_and_thread_count(backend, sample_images, step):
    image = sample_images[2, :50, :90].astype(np.float32)
    image[20:30, 40:] = np.nan
    families = [Haralick(), Laws(3)]
    with gputex.config_context(threads=1):
        expected = gputex.texture_map(image, families, 7, step).values
    with gputex.config_context(memory_mb=1, threads=16):
        assert_array_equal(gputex.texture_map(image, families, 7, step).values, expected)


def test_map_of_device_input_is_device_array(cupy, scene):
    expected = gputex.texture_map(scene[0][::-1], mask=scene[1]).values
    actual = gputex.texture_map(cupy.asarray(scene[0])[::-1], mask=scene[1]).values
    assert_array_equal(actual.get(), expected)


def test_map_equals_tile_features_with_64_kb_of_shared_memory(limit_shared_memory, scene):
    limit_shared_memory()
    assert_map_equals_tile_features(scene[0], Haralick(levels=64), 17, 2)


def test_wide_window_of_all_moment_features_fits_in_64_kb(limit_shared_memory, sample_images):
    limit_shared_memory()
    family = Haralick(MOMENT_FEATURES, offsets=[(0, 1)])
    assert_map_equals_tile_features(sample_images[0, :20], family, 255, 20)


def test_all_nan_scene_produces_nan_map(backend):
    assert np.isnan(gputex.texture_map(np.full((5, 5), np.nan)).values).all()


def test_correlation_of_nearly_constant_scene_is_within_unit_range(backend):
    image = np.full((5, 5), 255, np.uint8)
    image[2, 2] = 254
    assert (abs(gputex.texture_map(image, Haralick("correlation", 256), 3).values) <= 1).all()


def test_default_range_excludes_outlier_pixel(backend, rng):
    image = rng.integers(0, 3001, (40, 40), np.uint16)
    image[3, 3] = 65535
    assert 2990 < gputex.texture_map(image).value_ranges[0][0][1] <= 3001


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"window": 8}, "must be odd"),
        ({"window": 257}, "between 3 and 255"),
        ({"families": Haralick(distances=7)}, "at least 8 to contain the offsets"),
        ({"families": Laws(5), "window": 3}, "at least 5 to contain"),
        ({"families": Haralick("mcc")}, "mcc"),
        ({"families": Haralick(value_range="each")}, "'auto'.*'quantile'"),
        ({"families": Haralick(binning="equalize")}, "'auto'.*'quantile'"),
        ({"mask": np.ones((9, 8), bool)}, "mask has shape"),
        ({"step": 40}, "selects no pixel"),
    ],
)
def test_invalid_map_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        gputex.texture_map(np.zeros((9, 9), np.uint8), **arguments)


@pytest.mark.gpu
def test_map_with_more_than_2_31_elements_matches_cpu(gpu, sample_images):
    import cupy

    image = np.tile(sample_images[1], (22, 22))[:10980, :10980]
    with gputex.config_context(backend="cuda"):
        actual = gputex.texture_map(cupy.asarray(image), Haralick(list(FEATURES)[:18])).values
    expected = gputex.texture_map(image[-20:], Haralick(list(FEATURES)[:18])).values
    assert_allclose(actual[-1, -1].get(), expected[-1, -1], rtol=1e-4)
