"""Per-tile novelty, rejection, the input shift test and one-class models, in the estimators."""

import pickle
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import cdist
from sklearn.base import clone, is_outlier_detector

import gputex
from gputex import InputError, TextureAnomalyDetector, TextureClassifier
from gputex.backends import to_numpy
from gputex.backends.protocols.classifiers import NO_SCALING
from gputex.classifiers.novelty import OUTLIER_NOVELTY, estimate_threshold, fit_novelty
from gputex.jobs.sample_images import create_labeled_tiles
from gputex.models import estimator_base


def colorize(tiles):
    return np.stack([tiles, tiles // 2 + 40, tiles // 4], axis=-1)


@pytest.fixture(scope="module")
def color_tiles(sample_images):
    """Return training tiles and labels, then test tiles and labels."""
    splits = [create_labeled_tiles(half, 32, 48) for half in np.split(sample_images, 2, axis=1)]
    return [array for tiles, labels in splits for array in (colorize(tiles), labels)]


@pytest.fixture(scope="module")
def fitted_classifier(color_tiles):
    with gputex.config_context(backend="numpy"):
        return TextureClassifier(channel_axis=-1).fit(*color_tiles[:2])


@pytest.fixture
def classifier(fitted_classifier):
    """A copy that has not yet run the input shift test."""
    return pickle.loads(pickle.dumps(fitted_classifier))


def create_noise(tile_count):
    return np.random.default_rng(0).integers(0, 256, (tile_count, 32, 32, 3), np.uint8)


def test_novelty_is_proportional_to_the_regularized_mahalanobis_distance(rng):
    class_indices = np.arange(300) % 3
    table = rng.normal(size=(300, 5)) @ rng.normal(size=(5, 5)) + class_indices[:, None]
    novelty = fit_novelty(table, class_indices, NO_SCALING)
    points = (table - table.mean(axis=0)) / table.std(axis=0)
    means = np.stack([points[class_indices == index].mean(axis=0) for index in range(3)])
    covariance = np.cov((points - means[class_indices]).T, ddof=3) + 0.05 * np.eye(5)
    expected = cdist(points, means, "mahalanobis", VI=np.linalg.inv(covariance)).min(axis=1)
    actual = cdist(points @ np.triu(novelty.whitening), novelty.means).min(axis=1)
    assert_allclose(actual / actual[0], expected / expected[0], 1e-4)


@pytest.mark.parametrize(("sample_size", "max_rate"), [(30, 0.02), (100, 0.02), (5000, 0.005)])
def test_threshold_bounds_the_rejection_rate_of_an_exponential_tail(rng, sample_size, max_rate):
    thresholds = [estimate_threshold(rng.exponential(size=sample_size)) for _ in range(200)]
    assert max_rate / 10 < np.mean(np.exp(np.negative(thresholds))) < max_rate


def test_threshold_is_fitted_on_held_out_groups_and_tiles(rng):
    groups, class_indices = np.arange(200) // 20, np.arange(200) % 2
    table = rng.normal(size=(10, 40))[groups] + rng.normal(0, 0.1, (200, 40))
    new_group = rng.normal(size=(50, 40))

    def compute_rejection_rate(novelty):
        points = novelty.scaling.scale_table(new_group) @ novelty.whitening
        return np.mean(cdist(points, novelty.means).min(axis=1) > 1)

    assert compute_rejection_rate(fit_novelty(table, class_indices, NO_SCALING)) == 1
    assert compute_rejection_rate(fit_novelty(table, class_indices, NO_SCALING, None, groups)) < 0.1
    # An exact copy in another fold would lower the held-out distances.
    rows = np.tile(np.arange(30), 2)
    table = rng.normal(size=(30, 40))[rows]
    assert compute_rejection_rate(fit_novelty(table, rows % 2, NO_SCALING, rows)) < 0.1


def test_reject_threshold_removes_only_the_labels_of_novel_tiles(backend, classifier, color_tiles):
    tiles = np.concatenate([color_tiles[2][::30], create_noise(2), 0 * create_noise(2)])
    mask = np.arange(len(tiles))[:, None, None] + np.zeros((32, 32)) < len(tiles) - 1
    novelty, labels = (
        method(tiles, mask=mask) for method in (classifier.compute_novelty, classifier.predict)
    )
    assert (novelty[:-4] < 1).all()
    assert (novelty[-4:-2] > 1).all()
    assert_array_equal(novelty[-2:], [OUTLIER_NOVELTY, np.nan])
    assert (labels[:-1] >= 0).all()
    classifier.set_params(reject_threshold=1.0)
    assert_array_equal(classifier.predict(tiles, mask=mask), np.where(novelty < 1, labels, -1))
    assert np.isfinite(classifier.predict_proba(tiles)).all()


def test_device_input_gives_the_same_novelty(cupy, classifier, color_tiles):
    tiles = np.concatenate([color_tiles[2][:2], create_noise(1)])
    with gputex.config_context(backend="numpy"):
        expected = classifier.compute_novelty(tiles)
    assert_allclose(to_numpy(classifier.compute_novelty(cupy.asarray(tiles))), expected, 1e-3)
    classifier.set_params(reject_threshold=1)
    assert_array_equal(to_numpy(classifier.predict(cupy.asarray(tiles))), [0, 0, -1])


def test_constant_tiles_are_accepted_if_training_has_them(color_tiles):
    constant_tiles = np.full((8, 32, 32, 3), 240, np.uint8)
    tiles, labels = np.r_[color_tiles[0][::5], constant_tiles], [*color_tiles[1][::5], *[3] * 8]
    model = TextureClassifier(reject_threshold=1, channel_axis=-1).fit(tiles, labels)
    assert model.predict([constant_tiles[0], 0 * constant_tiles[0]]).tolist() == [3, -1]


@pytest.mark.parametrize("value_interval", [(0, 3), (252, 256), (0, 256)])
def test_gray_model_rejects_dark_bright_and_noise_tiles(texture_tiles, rng, value_interval):
    training_tiles, labels, clean_tiles, _ = texture_tiles
    model = TextureClassifier().fit(training_tiles, labels)
    tiles = rng.integers(*value_interval, (10, *clean_tiles.shape[1:]), np.uint8)
    assert_array_equal(model.compute_novelty(tiles), OUTLIER_NOVELTY)
    assert (model.compute_novelty(clean_tiles) != OUTLIER_NOVELTY).all()


def test_shift_test_runs_again_after_blank_input(classifier, color_tiles):
    classifier.predict(0 * create_noise(12))
    with pytest.raises(InputError, match="channel order"):
        classifier.predict(color_tiles[2][:64, ..., ::-1])


def test_segment_accepts_clean_windows_smaller_than_training_tiles(classifier, sample_images):
    classifier.set_params(reject_threshold=1.0)
    with pytest.warns(gputex.GputexWarning, match="trained on 32 x 32"):
        labels = classifier.segment(colorize(sample_images[1, :96, :96]), window=14, step=14)
    assert (labels >= 0).mean() > 0.95


def test_saved_model_has_format_2_and_the_same_novelty(classifier, color_tiles):
    tiles = np.concatenate([color_tiles[2][:3], 0 * create_noise(1)])
    classifier.save("model.npz")
    assert np.load("model.npz")["gputex_format"] == 2
    actual = gputex.load_model("model.npz").compute_novelty(tiles)
    assert_array_equal(actual, classifier.compute_novelty(tiles))


def test_format_1_model_rejects_nothing(rng):
    model = gputex.load_model(Path(__file__).parents[1] / "stored" / "format1-kernel.npz")
    noise = rng.integers(0, 2000, (20, 24, 24), np.uint16)
    assert "" not in model.set_params(reject_threshold=0).predict(noise)
    with pytest.raises(InputError, match="no novelty statistics"):
        model.compute_novelty(noise)


@pytest.mark.parametrize("threshold", [-1, np.nan, "1", True])
def test_invalid_reject_threshold_raises(classifier, color_tiles, threshold):
    with pytest.raises(InputError, match="reject_threshold"):
        classifier.set_params(reject_threshold=threshold).predict(color_tiles[2][:1])


@pytest.mark.parametrize(
    ("shift_tiles", "remedy"),
    [
        (lambda tiles: tiles[..., ::-1], "Reverse the channels"),
        (lambda tiles: 255 - tiles, "Subtract the values from 255"),
        (lambda tiles: tiles // 4, "Multiply the values by 4"),
    ],
)
def test_shift_test_names_the_correction(classifier, color_tiles, shift_tiles, remedy):
    tiles = shift_tiles(color_tiles[2])
    with pytest.raises(InputError, match=f"{remedy}.*allow_shift"):
        classifier.predict(tiles)
    assert np.median(classifier.compute_novelty(tiles)) > 1
    assert len(classifier.set_params(allow_shift=True).predict(tiles)) == len(tiles)


def test_shift_test_detects_half_resolution(rng):
    def create_tiles(sigma):
        """Return two classes of contrast, with a correlation length of `sigma`."""
        noise = gaussian_filter(rng.normal(size=(60, 64, 64)), (0, sigma, sigma), mode="wrap")
        contrasts = np.tile([15, 40], 30)[:, None, None]
        return (128 + contrasts * noise / noise.std()).clip(0, 255).astype(np.uint8)

    model = TextureClassifier().fit(create_tiles(2), np.arange(60) % 2)
    with pytest.raises(InputError, match="Resize the images by a factor of 2"):
        model.predict(create_tiles(1))


def test_shift_test_ignores_blank_and_masked_tiles(classifier, color_tiles):
    tiles = np.concatenate([np.full((900, 32, 32, 3), 240, np.uint8), color_tiles[2][::3]])
    mask = np.broadcast_to(~np.eye(32, dtype=bool), tiles.shape[:3])
    with pytest.raises(InputError, match="channel order"):
        classifier.predict(tiles[..., ::-1], mask=mask)
    assert len(classifier.predict(tiles, mask=mask)) == len(tiles)


@pytest.mark.parametrize("class_index", range(3))
def test_shift_test_passes_a_single_class(classifier, color_tiles, class_index):
    labels = classifier.predict(color_tiles[2][color_tiles[3] == class_index])
    assert np.mean(labels == class_index) > 0.9


def test_shift_test_skips_small_repeated_calls(classifier, color_tiles, monkeypatch):
    test_calls = []

    def record_passed_test(*_, **__):
        test_calls.append(None)
        return True

    monkeypatch.setattr(estimator_base, "run_shift_test", record_passed_test)
    call_counts = []
    for tile_count in (1, 20, 20, 256):
        classifier.predict(np.resize(color_tiles[2], (tile_count, 32, 32, 3)))
        call_counts.append(len(test_calls))
    assert call_counts == [0, 1, 1, 2]


def test_anomaly_detector_has_the_outlier_detector_interface(backend, color_tiles):
    training_tiles, labels, tiles, test_labels = color_tiles
    with gputex.config_context(backend="numpy"):
        detector = clone(TextureAnomalyDetector(channel_axis=-1)).fit(training_tiles[labels == 1])
    assert is_outlier_detector(detector)
    tiles = np.r_[tiles[test_labels == 1][:3], tiles[test_labels == 0][:3]]
    novelty = detector.compute_novelty(tiles)
    assert detector.predict(tiles).tolist() == [1, 1, 1, -1, -1, -1]
    assert_array_equal(detector.score_samples(tiles), -novelty)
    assert_array_equal(detector.decision_function(tiles), 1 - novelty)
    detector.save("model.npz")
    loaded_detector = gputex.load_model("model.npz")
    assert type(loaded_detector) is TextureAnomalyDetector
    assert_array_equal(loaded_detector.compute_novelty(tiles), novelty)


def test_anomaly_map_equals_the_novelty_of_its_windows(backend, color_tiles):
    with gputex.config_context(backend="numpy"):
        detector = TextureAnomalyDetector(channel_axis=-1).fit(color_tiles[0][:40])
    tiles = np.stack([color_tiles[2][0], create_noise(1)[0]])
    mask = np.arange(32 * 64).reshape(32, 64) > 0
    actual = detector.segment(np.hstack(tiles), step=32, mask=mask)
    expected = detector.compute_novelty(tiles, mask=np.stack(np.hsplit(mask, 2))).repeat(32)
    assert_allclose(actual, np.where(mask, expected, np.nan), 1e-4)


def test_anomaly_detector_requires_several_tiles():
    with pytest.raises(InputError, match="at least 4 tiles"):
        TextureAnomalyDetector(channel_axis=-1).fit(create_noise(3))
