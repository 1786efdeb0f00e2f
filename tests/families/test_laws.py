import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import edges
from reference import laws as reference

import gputex
from gputex import Haralick, Laws, tile_features


@pytest.mark.parametrize("size", [3, 5])
def test_laws_features_equal_reference(backend, rng, sample_images, size):
    outlier_image = np.full((64, 64), 255, np.uint8)
    outlier_image[0, 0] = 0  # affects the first response, on which the power sums are centered
    ramp = np.add.outer(np.arange(50) * 3, np.arange(40) * 2).astype(np.uint8)
    images = [
        *(
            sample_images[0, :64, :64],
            sample_images[1, :17, :23],
            sample_images[2, :100, :141],
            sample_images[1, :5, :5],
        ),
        *(
            sample_images[1, :2, :9],
            sample_images[1, :7].reshape(7, -1).repeat(9, axis=1),
            outlier_image,
            ramp,
        ),
        *(
            rng.integers(0, 256, (40, 33), np.uint8),
            sample_images[1, :90, :70],
            sample_images[1, :9, :9],
        ),
    ]
    sparse_mask = rng.random((90, 70)) < 0.97
    sparse_mask[:65] = False
    masks = [None] * (len(images) - 2) + [sparse_mask, np.zeros((9, 9), bool)]
    actual = tile_features(images, Laws(size), mask=masks).values
    for row, image, mask in zip(actual, images, masks, strict=True):
        expected = reference.compute_features(
            np.where(True if mask is None else mask, image.astype(int), -1), size
        )
        assert_allclose(row, expected.ravel(), 1e-4, 1e-4)


def test_masks_are_correlated_in_published_orientation(backend):
    horizontal_ramp = np.tile(np.arange(5, dtype=np.uint8) * 10, (5, 1))
    result = tile_features(horizontal_ramp, Laws(3, ["mean"])).to_pandas()
    assert (result.laws_mean_l3e3[0], result.laws_mean_e3l3[0]) == (80, 0)


def test_flatten_computes_features_of_equalized_tile(backend, sample_images):
    tile = sample_images[2, :30, :30]
    expected = reference.compute_features(edges.equalize_smoothed(tile), 3)[:, [3, 1]]
    assert_allclose(
        tile_features(tile, Laws(3, ["kurtosis", "std"], flatten=True)).values[0],
        expected.ravel(),
        1e-4,
    )


def test_uint16_tile_with_value_range_equals_uint8_tile(backend, sample_images):
    tile = sample_images[2, :30, :30]
    actual = tile_features(tile * np.uint16(16), Laws(value_range=(0, 4096)))
    assert_array_equal(actual.values, tile_features(tile, Laws()).values)


def test_uint16_tile_without_value_range_raises_input_error(backend, sample_images):
    tile = sample_images[2, :30, :30]
    with pytest.raises(gputex.InputError, match="value_range"):
        tile_features(tile * np.uint16(16), Laws())


@pytest.mark.parametrize("levels", [32, 256])
@pytest.mark.parametrize("dtype, gain", [("u1", 1), ("u2", 16)])
def test_opponent_channels_are_differences_of_levels(backend, rng, levels, dtype, gain):
    tiles = rng.integers(0, 256, (2, 4, 12, 12))
    mask = rng.random(tiles.shape) < 0.9
    channel_levels = tiles * levels // 256
    planes = np.concatenate(
        [
            channel_levels,
            (channel_levels[:, :-1] - channel_levels[:, 1:] + levels // 2).clip(0, levels - 1),
        ],
        axis=1,
    )
    plane_mask = np.concatenate([mask, mask[:, :-1] & mask[:, 1:]], axis=1)
    family = Haralick(levels=levels, opponents=True, value_range=(0, 256 * gain))
    actual = tile_features((tiles * gain).astype(dtype), family, mask=mask, channel_axis=1)
    expected = tile_features(
        planes, Haralick(levels=levels, value_range=(0, levels)), mask=plane_mask, channel_axis=1
    )
    assert_array_equal(actual.values, expected.values)
    assert actual.names[31:34] == ["ch3_entropy", "ch0-1_mean", "ch0-1_variance"]


def test_grayscale_image_has_no_opponent_channels(sample_images):
    assert (
        tile_features(sample_images[0], Laws(opponents=True)).names
        == tile_features(sample_images[0], Laws()).names
    )


def test_shrink_downsamples_by_block_mean(backend, rng):
    images = [rng.integers(0, 256, shape, np.uint8) for shape in [(20, 22), (19, 23), (2, 30)]]
    masks = [rng.random(image.shape) < 0.98 for image in images]
    actual = tile_features(images, Laws(shrink=3), mask=masks)
    for row, image, mask in zip(actual.values[:2], images, masks, strict=False):
        blocks, mask_blocks = (array[:18, :21].reshape(6, 3, 7, 3) for array in (image, mask))
        downsampled = np.where(
            mask_blocks.all(axis=(1, 3)), np.floor(blocks.mean(axis=(1, 3)) + 0.5), -1
        )
        assert_allclose(row, reference.compute_features(downsampled, 3).ravel(), 1e-4, 1e-4)
    assert np.isnan(actual.values[2]).all()
    assert actual.names[0] == "laws_mean_l3l3_shrink3"
