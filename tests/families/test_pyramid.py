"""RegionCovariance and StructureTensor."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import pyramid as reference

import gputex
from gputex import Haralick, InputError, RegionCovariance, StructureTensor, tile_features

REFERENCE_FUNCTIONS = {
    RegionCovariance: reference.compute_covariance_features,
    StructureTensor: reference.compute_tensor_features,
}
FAMILIES = [RegionCovariance(), StructureTensor()]
TOLERANCES = {"rtol": 1e-4, "atol": 2e-4}

each_family = pytest.mark.parametrize("family", FAMILIES, ids=["covariance", "tensor"])


def compute_expected(family, tile, mask=True):
    levels = np.where(mask, tile.astype(int), -1)
    return REFERENCE_FUNCTIONS[type(family)](levels, family.pyramid_levels)


def compute_values(tiles, families, **options):
    return tile_features(tiles, families, channel_axis=-3, **options).values


def create_tile(rng, channel_count, shape):
    """Return correlated channels: a shared random walk, and independent noise."""
    random_walk = rng.normal(size=shape).cumsum(axis=0).cumsum(axis=1)
    noise = rng.normal(size=(channel_count, *shape)) * rng.uniform(0, 20, (channel_count, 1, 1))
    return (128 + rng.uniform(0, 4) * random_walk + noise).clip(0, 255).astype(np.uint8)


def create_mask(rng, shape):
    """Return a random box, with isolated invalid pixels that differ between channels."""
    mask = rng.random(shape) > 0.02 / shape[0]
    top, left, bottom, right = rng.integers(0, 6, 4)
    mask[:, :top] = mask[:, :, :left] = False
    mask[:, shape[1] - bottom :] = mask[:, :, shape[2] - right :] = False
    return mask


def create_stripes(degrees):
    """Return a sinusoid whose gradient is at `degrees` counterclockwise from the x axis."""
    y, x = np.mgrid[:48, :48]
    phase = x * np.cos(np.radians(degrees)) - y * np.sin(np.radians(degrees))
    return np.rint(128 + 100 * np.sin(phase / 2)).astype(np.uint8)


@pytest.mark.parametrize("family_type", REFERENCE_FUNCTIONS)
@pytest.mark.parametrize("seed", range(12))
def test_random_tiles_equal_reference(backend, family_type, seed):
    rng = np.random.default_rng(seed)
    family, channel_count = family_type(1 + seed % 4), (1, 2, 3, 3, 4, 7)[seed // 2]
    tiles = [create_tile(rng, channel_count, rng.integers(8, 48, 2)) for _ in range(2)]
    masks = [create_mask(rng, tile.shape) if seed % 2 else None for tile in tiles]
    actual = compute_values(tiles, family, mask=masks)
    for row, tile, mask in zip(actual, tiles, masks, strict=True):
        expected = compute_expected(family, tile, True if mask is None else mask)
        assert_allclose(row, expected, **TOLERANCES)


@each_family
@pytest.mark.parametrize(
    "shape", [(1, 1), (2, 30), (3, 3), (8, 8), (9, 9), (64, 64), (7, 700), (400, 9), (131, 150)]
)
def test_tile_shapes_equal_reference(backend, rng, family, shape):
    tile = create_tile(rng, 3 if shape == (64, 64) else 1, shape)
    actual = compute_values(tile[None], family)[0]
    assert_allclose(actual, compute_expected(family, tile), **TOLERANCES)


@each_family
@pytest.mark.parametrize(
    "case", ["black", "constant", "outlier", "ramp", "step", "gray", "one_channel", "checkerboard"]
)
def test_degenerate_tiles_are_finite_and_equal_reference(backend, rng, family, case):
    y, x = np.mgrid[:32, :32]
    noise = rng.integers(0, 256, (32, 32))
    channels = {
        "black": [0 * x] * 3,
        "constant": [0 * x + level for level in (255, 254, 7)],
        "outlier": [255 * (abs(x - 1) + abs(y - 1) > 0)] * 3,
        "ramp": [7 * x, 3 * x + 4 * y, 255 - 8 * y],
        "step": [255 * (x > 10), 254 * (x > 10), 255 * (x <= 10)],
        "gray": [noise] * 3,
        "one_channel": [noise, 0 * x, 0 * x],
        "checkerboard": [(x + y) % 2 * 255] * 3,
    }[case]
    tile = np.array(channels, np.uint8)
    actual = compute_values(tile[None], family)[0]
    assert np.isfinite(actual).all()
    # Collinear responses have a condition number of 100, which amplifies float32 rounding errors.
    assert_allclose(actual, compute_expected(family, tile), atol=2e-3)


@each_family
def test_levels_without_neighborhood_are_nan(backend, rng, family):
    tiles = np.stack([create_tile(rng, 1, (8, 8))] * 2)
    mask = np.stack([np.ones((1, 8, 8), bool), np.zeros((1, 8, 8), bool)])
    result = tile_features(tiles, family, mask=mask, channel_axis=1)
    assert_array_equal(
        np.isnan(result.values[0]), [name.endswith("level2") for name in result.names]
    )
    assert np.isnan(result.values[1]).all()


@pytest.mark.parametrize("padding", [((0, 5), (0, 11)), ((3, 2), (1, 0))])
def test_padding_does_not_change_features(backend, rng, padding):
    tile = create_tile(rng, 3, (29, 34))
    padded_tile = np.pad(tile, ((0, 0), *padding), constant_values=200)
    mask = np.pad(np.ones(tile.shape, bool), ((0, 0), *padding))
    actual = compute_values(padded_tile[None], FAMILIES, mask=mask[None])
    tolerance = 0 if gputex.get_config()["backend"] == "numpy" else 2e-5
    assert_allclose(actual, compute_values(tile[None], FAMILIES), tolerance, tolerance)


def test_features_do_not_depend_on_batch(backend, rng):
    tiles = np.stack([create_tile(rng, 3, (21, 26)) for _ in range(5)])
    expected = np.concatenate([compute_values(tile[None], FAMILIES) for tile in tiles])
    assert_array_equal(compute_values(tiles, FAMILIES), expected)


def test_features_do_not_depend_on_thread_count_or_padding_in_lists(rng):
    tiles = [create_tile(rng, 3, rng.integers(8, 70, 2)) for _ in range(120)]
    with gputex.config_context(backend="numpy", threads=1):
        expected = np.concatenate([compute_values(tile[None], FAMILIES) for tile in tiles])
    with gputex.config_context(backend="numpy", threads=3):
        assert_array_equal(compute_values(tiles, FAMILIES), expected)


def test_opponent_planes_of_another_family_do_not_change_features(backend, rng):
    tiles = np.stack([create_tile(rng, 4, (16, 16)) for _ in range(2)])
    mask = rng.random(tiles.shape) < 0.998
    expected = compute_values(tiles, FAMILIES, mask=mask)
    actual = compute_values(tiles, [*FAMILIES, Haralick("mean", 256, opponents=True)], mask=mask)
    assert_array_equal(actual[:, : expected.shape[1]], expected)


@pytest.mark.parametrize("family_type", REFERENCE_FUNCTIONS)
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_other_dtypes_equal_uint8(backend, rng, family_type, dtype):
    tiles = create_tile(rng, 2, (16, 16))[None]
    actual = compute_values(tiles.astype(dtype) * 16, family_type(value_range=(0, 4096)))
    assert_array_equal(actual, compute_values(tiles, family_type()))


def test_feature_count_is_linear_in_channel_count(rng):
    tiles = create_tile(rng, 200, (8, 8))[None]
    result = tile_features(tiles, FAMILIES, channel_axis=1)
    assert result.values.shape == (1, len(set(result.names))) == (1, 67 * (420 + 108))
    is_last_group = [name.startswith("ch197-198-199_") for name in result.names]
    assert_array_equal(result.values[:, is_last_group], compute_values(tiles[:, 197:], FAMILIES))


@pytest.mark.parametrize("degrees", [0, 30, 90, 135])
def test_signed_harmonics_give_gradient_orientation(backend, degrees):
    features = tile_features(create_stripes(degrees), StructureTensor(1)).to_pandas().iloc[0]
    actual = [features[f"tensor_{name}_level0"] for name in ("cos2", "sin2", "cos4", "sin4")]
    angle = np.radians(degrees)
    expected = [np.cos(2 * angle), np.sin(2 * angle), np.cos(4 * angle), np.sin(4 * angle)]
    assert_allclose(actual, expected, atol=0.02)
    assert features["tensor_coherence_mean_level0"] > 0.99


def test_covariance_names_identify_components(backend, rng):
    tile = create_tile(rng, 3, (20, 20))
    result = tile_features(tile[None], RegionCovariance(1), channel_axis=1).to_pandas().iloc[0]
    red, green, blue = tile[:, 1:-1, 1:-1].astype(float)
    components = {"": (red + green + blue) / 3, "_diff1": red - green, "_diff2": green - blue}
    for suffix, component in components.items():
        actual = result[f"ch0-1-2_covariance_log_std{suffix}_value_level0"]
        assert_allclose(actual, np.log(component.var() + 1e-3) / 2, atol=1e-5)


@each_family
def test_map_is_nan_where_any_channel_of_group_is_invalid(backend, rng, family):
    image, mask = create_tile(rng, 4, (30, 30)), np.ones((4, 30, 30), bool)
    mask[3, 5, 5] = False
    actual = gputex.texture_map(image, family, 15, 10, mask=mask, channel_axis=0).values
    first_group, second_group = np.split(actual[:, 0, 0], 2)
    assert_allclose(first_group, compute_expected(family, image[:3, :13, :13]), **TOLERANCES)
    assert np.isnan(second_group).all()


@pytest.mark.parametrize("pyramid_levels", [0, 7, 2.5])
def test_invalid_pyramid_levels_raise_input_error(pyramid_levels):
    with pytest.raises(InputError, match="pyramid_levels must be an integer between 1 and 6"):
        RegionCovariance(pyramid_levels)
