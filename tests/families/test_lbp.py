"""Local binary patterns against scikit-image and an exact reference."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import lbp as reference

import gputex
from gputex import InputError, LocalBinaryPattern

PARAMETERS = [
    (8, 1, "uniform"),
    (8, 2, "default"),
    (16, 1.5, "ror"),
    (5, 2.3, "nri_uniform"),
    (32, 3, "nri_uniform"),
]


def compute_histogram(codes, family):
    counts = [np.count_nonzero(codes == int(column.suffix[1:])) for column in family.columns]
    assert sum(counts) == np.count_nonzero(codes >= 0)
    return np.array(counts) / (sum(counts) or np.nan)


@pytest.mark.parametrize("parameters", PARAMETERS)
def test_codes_equal_scikit_image(backend, sample_images, parameters):
    image = sample_images[1, :50, :61]
    actual = gputex.local_binary_pattern(image, *parameters)
    # scikit-image resolves exact ties by rounding error. Lowering a center resolves them as set.
    expected, period = np.empty(image.shape), 2 * int(np.ceil(parameters[1])) + 1
    for row, column in np.ndindex(period, period):
        shifted, centers = image.astype(float), np.s_[row::period, column::period]
        shifted[centers] -= 5e-11
        with pytest.warns(UserWarning, match="floating-point"):
            codes = pytest.importorskip("skimage.feature").local_binary_pattern(
                shifted, *parameters
            )
        expected[centers] = codes[centers]
    interior = np.s_[period // 2 : -(period // 2), period // 2 : -(period // 2)]
    assert actual.dtype == np.int32
    assert_array_equal(actual[interior], expected[interior])


@pytest.mark.parametrize("parameters", PARAMETERS)
def test_masked_codes_and_histograms_equal_exact_reference(backend, rng, parameters):
    ramp = np.add.outer(np.arange(13), np.arange(15)) * 7
    tiles = np.stack([ramp, rng.integers(100, 103, ramp.shape), rng.choice([0, 255], ramp.shape)])
    tiles, mask = tiles.astype(np.uint8), rng.random(tiles.shape) > 0.02
    family = LocalBinaryPattern(*parameters)
    codes = [reference.compute_codes(*pair, *parameters) for pair in zip(tiles, mask, strict=True)]
    assert_array_equal(gputex.local_binary_pattern(tiles, *parameters, mask=mask), codes)
    expected = [compute_histogram(tile_codes, family) for tile_codes in codes]
    assert np.isfinite(expected).all()
    assert_allclose(gputex.tile_features(tiles, family, mask=mask).values, expected, rtol=1e-6)


def test_every_neighbor_of_a_constant_image_is_set(backend):
    tiles = np.arange(256, dtype=np.uint8).repeat(9).reshape(256, 3, 3)
    codes = gputex.local_binary_pattern(tiles[:, None], channel_axis=1)
    assert_array_equal(codes[:, 0, 1, 1], 8)


@pytest.mark.parametrize("shape", [(1, 1), (2, 9), (9, 2)])
def test_tile_without_a_neighborhood_has_no_codes(backend, shape):
    tile = np.ones(shape, np.uint8)
    assert_array_equal(gputex.local_binary_pattern(tile), np.full(shape, -1))
    assert np.isnan(gputex.tile_features(tile, LocalBinaryPattern()).values).all()


def test_histogram_of_a_large_image_counts_its_codes(backend, sample_images):
    image, family = sample_images[0, :131, :150], LocalBinaryPattern()
    expected = compute_histogram(gputex.local_binary_pattern(image, mask=image > 90), family)
    actual = gputex.tile_features(image, family, mask=image > 90).values[0]
    assert_allclose(actual, expected, rtol=1e-6)


@pytest.mark.parametrize("window, step", [(7, 1), (11, 3), (7, 9)])
@pytest.mark.parametrize("parameters", [PARAMETERS[0], PARAMETERS[3]])
def test_map_equals_tiles_of_its_windows(backend, rng, sample_images, parameters, window, step):
    image, family = sample_images[1, :14, :19], LocalBinaryPattern(*parameters)
    mask = rng.random(image.shape) > 0.03
    actual = gputex.texture_map(image, family, window, step, mask=mask).values
    centers = np.s_[step // 2 :: step, step // 2 :: step]
    tiles, masks = (
        np.lib.stride_tricks.sliding_window_view(np.pad(array, window // 2), (window, window))[
            centers
        ].reshape(-1, window, window)
        for array in (image, mask)
    )
    with gputex.config_context(backend="numpy"):
        expected = gputex.tile_features(tiles, family, mask=masks).values
    expected[~mask[centers].ravel()] = np.nan
    assert np.isfinite(expected).any()
    assert_array_equal(actual, expected.T.reshape(actual.shape))


def test_counts_of_the_largest_window_do_not_overflow(backend):
    image = np.zeros((255, 255), np.uint8)
    actual = gputex.texture_map(image, LocalBinaryPattern(), 255, step=255).values
    assert_array_equal(actual.ravel(), np.eye(10)[8])


def test_volume_pools_the_codes_of_its_slices(sample_images):
    volume, family = sample_images[:, :12, :12], LocalBinaryPattern(8, 2)
    actual = gputex.region_features(volume, np.ones_like(volume), family, volume="in-plane")
    expected = compute_histogram(gputex.local_binary_pattern(volume, 8, 2), family)
    assert_allclose(actual.values[0], expected, rtol=1e-6)


def test_saved_model_keeps_the_parameters(texture_tiles):
    family = LocalBinaryPattern(12, 1.5, "uniform")
    model = gputex.TextureClassifier(family, gputex.GaussianClassifier()).fit(*texture_tiles[:2])
    model.save("model.npz")
    actual = gputex.load_model("model.npz").predict_proba(texture_tiles[2])
    assert_array_equal(actual, model.predict_proba(texture_tiles[2]))


@pytest.mark.parametrize(
    "parameters, message",
    [
        ({"points": 33}, "points must be"),
        ({"points": 16, "method": "default"}, "at most 12 when method='default', got 16"),
        ({"radius": 0}, "radius must be"),
        ({"method": "var"}, "method"),
    ],
)
def test_invalid_parameters_raise_input_error(parameters, message):
    with pytest.raises(InputError, match=message):
        LocalBinaryPattern(**parameters)
