import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from optional_packages import import_or_skip
from reference import pairs as reference
from scipy import stats

import gputex

SHORT_OFFSETS = [(0, 1), (-1, 1), (2, -3), (0, -8), (-16, 9)]
LONG_OFFSETS = [(0, 1), (17, -20), (0, 500)]


@pytest.mark.parametrize("levels", [2, 37, 256])
@pytest.mark.parametrize("offsets", [SHORT_OFFSETS, LONG_OFFSETS], ids=["short", "long"])
def test_counts_equal_reference_at_any_size(backend, rng, levels, offsets):
    for shape in [(2, 2), (1, 9), (17, 23), (64, 64), (70, 141)]:
        tiles = rng.integers(0, 256, (2, *shape), np.uint8)
        for mask in (None, rng.random(tiles.shape) < 0.8):
            quantized_tiles = np.where(
                True if mask is None else mask, tiles.astype(int) * levels // 256, -1
            )
            expected = [
                [reference.compute_matrix(tile, levels, offset) for offset in offsets]
                for tile in quantized_tiles
            ]
            assert_array_equal(gputex.cooccurrence(tiles, levels, offsets, mask=mask), expected)
            actual = gputex.sum_difference_histograms(tiles, levels, offsets, mask=mask)
            histograms = [
                [reference.compute_histograms(counts) for counts in tile] for tile in expected
            ]
            assert_array_equal(np.stack(actual, axis=2), histograms)


@pytest.mark.parametrize("levels", [32, 256])
def test_counts_equal_scikit_image_on_full_images(backend, sample_images, levels):
    graycomatrix = import_or_skip("skimage.feature").graycomatrix
    # Positive angles in scikit-image have positive row offsets.
    angles = -np.arange(4) * np.pi / 4
    expected = [
        graycomatrix(image // (256 // levels), [1], angles, levels)[:, :, 0]
        for image in sample_images
    ]
    assert_array_equal(gputex.cooccurrence(sample_images, levels), np.moveaxis(expected, -1, 1))


def test_histograms_of_multichannel_tiles_have_channel_axis(backend, rng):
    tiles = rng.integers(0, 256, (2, 9, 9, 3), np.uint8)
    sums, _ = gputex.sum_difference_histograms(tiles)
    assert sums.shape == (2, 3, 4, 63)
    assert_array_equal(sums[:, 1], gputex.sum_difference_histograms(tiles[..., 1])[0])


@pytest.mark.parametrize("offset", SHORT_OFFSETS + LONG_OFFSETS)
def test_histograms_of_sum_and_difference_images_equal_reference(backend, rng, offset):
    image = rng.integers(0, 256, (20, 25), np.uint8)
    mask = rng.random(image.shape) < 0.9
    sums, differences = gputex.sum_difference_images(image, 8, offset, mask=mask)
    expected = reference.compute_histograms(
        reference.compute_matrix(np.where(mask, image.astype(int) // 32, -1), 8, offset)
    )
    assert_array_equal(np.histogram(sums, 15, (0, 15))[0], expected[0])
    assert_array_equal(np.histogram(differences, 15, (-7, 8))[0], expected[1])


def test_histogram_statistics_equal_statistics_of_sum_and_difference_images(sample_images):
    images = gputex.sum_difference_images(sample_images[1], 32, (0, 1))
    histograms = gputex.sum_difference_histograms(sample_images[1], 32, [(0, 1)])
    for histogram_type, image, histogram in zip(
        ("sum", "difference"), images, histograms, strict=True
    ):
        values = image[:, :-1].ravel().astype(float)
        actual = gputex.histogram_statistics(histogram[0, 0], histogram_type, orders=[3, 5])
        assert_allclose([actual.mean, actual.variance], [values.mean(), values.var()])
        assert_allclose([actual.moments[3], actual.moments[5]], stats.moment(values, [3, 5]))
        assert_allclose(actual.entropy, stats.entropy(histogram[0, 0], base=2))


def test_entropy_of_empty_histogram_is_nan():
    assert np.isnan(gputex.histogram_statistics([0, 0, 0], "sum").entropy)


def test_interdependence_equals_reference_divergence(backend, sample_images):
    tiles = sample_images[:, :30, :30]
    expected = [
        [
            reference.compute_interdependence(reference.compute_matrix(tile // 8, 32, offset))
            for offset in reference.DIRECTIONS
        ]
        for tile in tiles
    ]
    assert_allclose(gputex.interdependence(tiles), expected, rtol=1e-6)
    assert np.isnan(gputex.interdependence(tiles, mask=np.zeros((30, 30), bool))).all()


def test_matrix_shape_depends_on_levels_not_pixel_values(backend):
    image = np.array([[0, 37530]], np.uint16)
    assert gputex.cooccurrence(image, 4, [(0, 1)], value_range="auto").shape == (1, 1, 4, 4)
