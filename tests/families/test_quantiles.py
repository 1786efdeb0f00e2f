import numpy as np
import pytest
from numpy.testing import assert_allclose
from reference import quantiles as reference

import gputex
from gputex import InputError, Quantiles, tile_features


@pytest.mark.parametrize("seed", range(8))
def test_random_tiles_equal_reference(backend, seed):
    rng = np.random.default_rng(seed)
    probabilities = sorted({0.5, *rng.uniform(0, 1, seed)})
    shapes = [(1, 1), (8, 8), rng.integers(2, 40, 2), rng.integers(100, 400, 2)]
    levels = rng.choice(256, (1, 2, 10, 256)[seed // 2], replace=False).astype(np.uint8)
    tiles = [rng.choice(levels, shape) for shape in shapes]
    masks = [rng.random(shape) < (0.7 if seed % 2 else 1) for shape in shapes]
    actual = tile_features(tiles, Quantiles(probabilities), mask=masks if seed % 2 else None).values
    for row, tile, mask in zip(actual, tiles, masks, strict=True):
        expected = reference.compute_features(np.where(mask, tile.astype(int), -1), probabilities)
        assert_allclose(row, expected, 1e-5, 5e-4)


def test_quantiles_are_within_one_level_of_numpy(backend, sample_images):
    family, tile = Quantiles(), sample_images[1, :64, :64]
    expected = np.quantile(tile, family.probabilities, method="inverted_cdf")
    assert_allclose(tile_features(tile, family).values[0, :7], expected, atol=0.5001)


def test_constant_tile_has_its_level_as_median(backend):
    result = tile_features(np.full((8, 8), 255, np.uint8), Quantiles([0.75, 0.5]))
    assert result.names == ["quantile_p50", "quantile_p75", "quantile_log_gap_p50_p75"]
    assert_allclose(result.values[0], [255, 255.25, np.log(0.35)], 1e-6)


def test_tile_without_valid_pixels_is_nan(backend):
    tile = np.full((8, 8), np.nan, np.float32)
    assert np.isnan(tile_features(tile, Quantiles(value_range=(0, 1))).values).all()


def test_opponent_planes_equal_reference(backend, rng):
    tile = rng.integers(0, 256, (2, 20, 20))
    planes = [*tile, (tile[0] - tile[1] + 128).clip(0, 255)]
    family = Quantiles(value_range=(0, 4096), opponents=True)
    actual = tile_features(16 * tile[None].astype(np.uint16), family, channel_axis=1).values[0]
    expected = np.concatenate([reference.compute_features(plane) for plane in planes])
    assert_allclose(actual, expected, 1e-5, 5e-4)


@pytest.mark.parametrize("volume", [True, "in-plane"])
def test_volume_objects_equal_reference(backend, rng, volume):
    image, labels = rng.integers(0, 256, (4, 9, 9), np.uint8), rng.integers(0, 3, (4, 9, 9))
    actual = gputex.region_features(image, labels, Quantiles(), volume=volume).values
    expected = [reference.compute_features(image[labels == label]) for label in (1, 2)]
    assert_allclose(actual, expected, 1e-5, 5e-4)


@pytest.mark.parametrize(
    "probabilities, message",
    [
        ([], "probabilities is empty"),
        ([0.5, 0.5], "contains 0.5 twice"),
        ([0, 0.5], "above 0 and below 1"),
        ([50], "between 0 and 1, got 50"),
    ],
)
def test_invalid_probabilities_raise_input_error(probabilities, message):
    with pytest.raises(InputError, match=message):
        Quantiles(probabilities)
