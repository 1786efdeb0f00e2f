"""Segmentation computes the same features per window as training computes per tile."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from numpy.testing import assert_array_equal

import gputex
from gputex import HistogramClassifier, InputError, TextureClassifier


@pytest.fixture
def mosaic(sample_images):
    """Return three concatenated textures, from rows outside the training set of `texture_tiles`."""
    return np.hstack(sample_images[:, 300:340, :30])


@pytest.mark.parametrize(
    "options",
    [{}, {"histograms": "difference", "distances": (1, 3)}, {"histograms": "cooccurrence"}],
)
def test_histogram_segmentation_matches_prediction_of_each_window(
    backend, texture_tiles, mosaic, rng, options
):
    model = HistogramClassifier(**options).fit(*texture_tiles[:2])
    mask = rng.random(mosaic.shape) < 0.8
    mask[:, 70:] &= rng.random((40, 20)) < 0.4
    windows = [
        np.s_[max(0, row - 12) : row + 12, max(0, column - 12) : column + 12]
        for row, column in np.ndindex(40, 90)
    ]
    with gputex.config_context(backend="numpy"):
        expected = model.predict(
            [mosaic[window] for window in windows], mask=[mask[window] for window in windows]
        )
    expected = np.where(mask, expected.reshape(mask.shape), "")
    assert len(set(expected[mask])) == 4
    assert_array_equal(model.segment(mosaic, mask=mask), expected)


def test_histogram_segmentation_supports_color_and_opponent_channels(backend, sample_images):
    color_images = np.stack(
        [np.roll(np.moveaxis(sample_images, 0, 2), shift, 2) for shift in range(3)]
    )
    model = HistogramClassifier(16, opponents=True).fit(color_images[:, :9, :9], [3, 4, 5])
    scene = np.hstack(color_images[:, 100:114, :12])
    tiles = np.moveaxis(sliding_window_view(scene, (9, 9), (0, 1)), 2, 4).reshape(-1, 9, 9, 3)
    assert_array_equal(model.segment(scene)[4:-4, 4:-4].ravel(), model.predict(tiles))


@pytest.mark.parametrize(
    "model", [TextureClassifier(recipe="fast"), HistogramClassifier(binning="equalize")]
)
def test_strided_segmentation_matches_prediction_of_unclipped_windows(
    backend, texture_tiles, mosaic, model
):
    model.fit(*texture_tiles[:2])
    tops, lefts = ((np.arange(3, side + 3, 6) - 12).clip(0, side - 24) for side in mosaic.shape)
    tiles = [mosaic[top : top + 24, left : left + 24] for top in tops for left in lefts]
    expected = model.predict(tiles).reshape(len(tops), -1).repeat(6, 0).repeat(6, 1)[:40, :90]
    assert_array_equal(model.segment(mosaic), expected)
    with gputex.config_context(memory_mb=1):
        assert_array_equal(model.segment(mosaic), expected)


def test_segment_returns_device_array_for_device_input(cupy, texture_tiles, mosaic):
    model = HistogramClassifier().fit(
        texture_tiles[0], np.unique(texture_tiles[1], return_inverse=True)[1]
    )
    assert_array_equal(model.segment(cupy.asarray(mosaic)).get(), model.segment(mosaic))


def test_fit_scene_generalizes_from_sparse_labels(sample_images):
    scene, true_labels = np.hstack(sample_images[:, :200, :200]), np.arange(600) // 200 + 1
    labels = np.zeros(scene.shape, np.uint8)
    labels[:100:5, ::5] = true_labels[::5]
    model = TextureClassifier().fit_scene(scene, labels, samples=300)
    assert model.classes_.tolist() == [1, 2, 3]
    assert np.mean(model.segment(scene)[120:] == true_labels) > 0.9


def test_fit_scene_derives_classes_from_valid_label_values(sample_images):
    scene, labels = sample_images[0, :30, :30], np.arange(900).reshape(30, 30) % 3

    def fit_classes(labels, **options):
        return HistogramClassifier().fit_scene(scene, labels, 9, **options).classes_.tolist()

    assert fit_classes(labels) == [1, 2]
    with pytest.warns(gputex.GputexWarning, match="0 is treated as a class"):
        assert (
            fit_classes(labels - 1) == fit_classes(np.where(labels == 2, np.nan, labels)) == [0, 1]
        )
    assert fit_classes(labels, unlabelled=-1, mask=labels != 1) == [0, 2]
    assert fit_classes(labels, unlabelled=-1) == [0, 1, 2]
    for invalid_labels, message in [
        (labels[1:], "same shape as image"),
        (labels / 2, "only integers"),
        (labels > 0, "unlabelled=-1"),
    ]:
        with pytest.raises(InputError, match=message):
            fit_classes(invalid_labels)
