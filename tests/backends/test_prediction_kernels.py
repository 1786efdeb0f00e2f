"""The kernels that compute predictions from a feature table, compared with their formulas."""

from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.spatial.distance import cdist
from scipy.special import softmax

from gputex import KernelClassifier, config_context
from gputex.backends import load_kernels, to_numpy
from gputex.backends.protocols.classifiers import (
    NO_SCALING,
    ClassifierKernels,
    FeatureScaling,
    NoveltyParameters,
    PredictionFormat,
    TileValidity,
)
from gputex.classifiers import CLASSIFIERS
from gputex.classifiers.estimators import convert_to_estimator
from gputex.classifiers.rbf_parameters import create_rbf_parameters
from gputex.execution.context import open_execution_context


@pytest.fixture
def active_backend(backend):
    with open_execution_context() as context:
        yield context.backend


@pytest.fixture
def kernels(active_backend):
    return load_kernels(active_backend, ClassifierKernels)


def create_rbf_arrays(rng, feature_count, axis_count, landmark_count, class_count):
    axes = np.linalg.qr(rng.normal(size=(feature_count, feature_count)))[0][:, :axis_count]
    return (
        rng.normal(0, 0.1, feature_count),
        rng.uniform(0.5, 1, feature_count) / feature_count**0.5,
        axes * rng.uniform(0.3, 0.9, axis_count),
        rng.normal(size=(landmark_count, feature_count)) / feature_count**0.5,
        rng.normal(size=(landmark_count, class_count)),
        rng.normal(size=class_count),
    )


def get_fitted_arrays(classifier):
    return list(classifier.serialize_arrays().values())


def compute_expected_scores(table, center, gains, axes, landmarks, weights, intercepts):
    points = np.nan_to_num((table - center) * gains)
    points = points - points @ axes @ axes.T
    return np.exp(-cdist(points, landmarks, "sqeuclidean")) @ weights + intercepts


@pytest.mark.parametrize("allows_float32, tolerance", [(True, 5e-6), (False, 1e-12)])
@pytest.mark.parametrize("shape", [(1, 0, 2, 2), (16, 3, 123, 10), (115, 40, 150, 27)])
def test_rbf_scores_match_formula_in_any_batch(
    active_backend, kernels, rng, shape, allows_float32, tolerance
):
    arrays = create_rbf_arrays(rng, *shape)
    table = rng.normal(size=(131, shape[0])).astype(np.float32)
    table[3, 0], table[4], table[5] = np.nan, 3e38, -50
    parameters = create_rbf_parameters(*arrays)._replace(allows_float32=allows_float32)
    compute_scores = kernels.create_rbf_scorer(NO_SCALING, parameters)
    actual = to_numpy(compute_scores(active_backend.xp.asarray(table)))
    assert_allclose(actual, compute_expected_scores(table, *arrays), rtol=0, atol=tolerance)
    uses_blas = active_backend.name == "numpy"
    assert_same = partial(assert_allclose, atol=1e-13) if uses_blas else assert_array_equal
    for row_slice in (slice(130, 131), slice(1, 20)):
        assert_same(
            to_numpy(compute_scores(active_backend.xp.asarray(table[row_slice]))), actual[row_slice]
        )


def test_scaling_applies_logarithm_standardization_and_imputation(active_backend, kernels, rng):
    arrays = create_rbf_arrays(rng, 40, 5, 30, 3)
    table = rng.normal(0, 3, (9, 40)).astype(np.float32)
    table[1, :7] = np.nan
    is_logarithmic, mean, std = rng.random(40) < 0.5, rng.normal(size=40), rng.uniform(1, 3, 40)
    logarithms = np.where(is_logarithmic, np.log(np.abs(table) + 0.25), table)
    for scaling, scaled_table in [
        (FeatureScaling(is_logarithmic, 0.25), logarithms),
        (FeatureScaling(is_logarithmic, 0.25, mean, std), np.nan_to_num((logarithms - mean) / std)),
        (
            FeatureScaling(is_logarithmic, 0.25, mean, std, is_compressed=True),
            np.tanh(np.nan_to_num((logarithms - mean) / std) / 2),
        ),
    ]:
        compute_scores = kernels.create_rbf_scorer(scaling, create_rbf_parameters(*arrays))
        actual = to_numpy(compute_scores(active_backend.xp.asarray(table)))
        assert_allclose(actual, compute_expected_scores(scaled_table, *arrays), atol=5e-6)


@pytest.mark.parametrize(
    "feature_count, options, allows_float32",
    [(100, {}, True), (3, {"ridge": 1e-9}, False), (3, {"gamma": 1e4}, False)],
)
def test_float32_is_selected_only_for_well_conditioned_models(
    active_backend, rng, feature_count, options, allows_float32
):
    labels = np.arange(200) % 3
    table = rng.normal(labels[:, None] / feature_count**0.5, 1, (200, feature_count))
    queries = np.concatenate([table[:30] + 1e-3, 3 * table[30:40]])
    classifier = KernelClassifier(**options).fit(table, labels)
    arrays = get_fitted_arrays(classifier)
    assert create_rbf_parameters(*arrays).allows_float32 == allows_float32
    expected = softmax(compute_expected_scores(queries, *arrays), axis=1)
    assert_allclose(classifier.predict_proba(queries), expected, rtol=0, atol=2e-5)


@pytest.mark.parametrize("class_count", [2, 33, 300])
def test_predictions_are_first_argmax_and_softmax(active_backend, kernels, rng, class_count):
    scores = rng.integers(-2, 2, (7, class_count)) * 1.5 + 1000
    scores[1, 0], scores[2] = -np.inf, np.nan
    indices, probabilities = scores.argmax(axis=1), softmax(scores, axis=1)
    indices[2] = -1
    for output_format, expected in [
        (PredictionFormat.INDICES, indices),
        (PredictionFormat.PROBABILITIES, np.float32(probabilities)),
        (PredictionFormat.FLOAT64_PROBABILITIES, probabilities),
        (PredictionFormat.INDEX_AND_PROBABILITIES, np.float32(np.c_[indices, probabilities])),
    ]:
        actual = kernels.compute_predictions(active_backend.xp.asarray(scores), output_format, None)
        tolerance = 1e-7 if expected.dtype == np.float32 else 1e-12
        assert_allclose(to_numpy(actual), expected, tolerance, strict=True)


@pytest.mark.parametrize("shape", [(1, 1, 1), (37, 21, 3), (150, 150, 40), (1100, 1024, 2)])
def test_novelty_is_the_distance_to_the_nearest_whitened_mean(active_backend, kernels, rng, shape):
    feature_count, column_count, class_count = shape
    mean, std = rng.normal(size=feature_count), rng.uniform(1, 2, feature_count)
    columns = rng.permutation(feature_count)[:column_count]
    whitening = np.triu(rng.normal(size=(column_count, column_count)))
    means = rng.normal(0, 5, (class_count, column_count))
    table = rng.normal(size=(35, feature_count)).astype(np.float32)
    table[1, columns[0]], table[2] = np.nan, 3e38
    compute_novelty = kernels.create_novelty_scorer(
        FeatureScaling(mean=mean, std=std), NoveltyParameters(columns, whitening, means)
    )
    actual = to_numpy(compute_novelty(active_backend.xp.asarray(table)))
    points = np.nan_to_num((table - mean) / std)[:, columns] @ whitening
    expected = cdist(points, means).min(axis=1)
    expected[2] = np.inf
    assert_allclose(actual, expected.astype(np.float32), 1e-5, 1e-5, strict=True)
    last_rows = active_backend.xp.asarray(table[-2:])
    assert_array_equal(to_numpy(compute_novelty(last_rows)), actual[-2:])


def test_row_within_constant_limits_has_outlier_novelty(active_backend, kernels):
    table, limits = np.full((4, 70), 3, np.float32), np.full(70, 3, np.float32)
    table[1, 69], table[2, 5], table[3, 0] = 3.5, np.nan, 4
    parameters = NoveltyParameters(np.array([0]), np.eye(1), np.ones((1, 1)), limits, 100)
    compute_novelty = kernels.create_novelty_scorer(NO_SCALING, parameters)
    actual = to_numpy(compute_novelty(active_backend.xp.asarray(table)))
    assert_array_equal(actual, [100, 2, 100, 3])


def test_row_outside_bounds_has_outlier_novelty(active_backend, kernels):
    table, bounds = np.full((4, 70), 3, np.float32), np.float32([[2], [4]]).repeat(70, axis=1)
    table[1, 69], table[2, 5], table[3, 40] = 4.5, np.nan, 1
    parameters = NoveltyParameters(np.array([0]), np.eye(1), np.ones((1, 1)), None, 100, bounds)
    compute_novelty = kernels.create_novelty_scorer(NO_SCALING, parameters)
    actual = to_numpy(compute_novelty(active_backend.xp.asarray(table)))
    assert_array_equal(actual, [2, 100, 2, 100])


def test_novelty_is_the_last_prediction_column(active_backend, kernels):
    scores = active_backend.xp.asarray([[0.0, 0.0], [np.nan, np.nan], [-np.inf, 1.0]])
    novelty = active_backend.xp.asarray(np.float32([2, 3, 4]))
    output_format = PredictionFormat.INDEX_AND_PROBABILITIES
    actual = to_numpy(kernels.compute_predictions(scores, output_format, None, novelty))
    assert_array_equal(actual, [[0, 0.5, 0.5, 2], [-1, np.nan, np.nan, np.nan], [1, 0, 1, 4]])


def test_pairwise_votes_follow_upper_triangle_order(active_backend, kernels, rng):
    values, thresholds = rng.integers(0, 3, (2, 20, 21)).astype(np.float64)
    winners = np.where(values >= thresholds[0], *np.triu_indices(7, 1))
    expected = [np.bincount(row, minlength=7) for row in winners]
    scores = kernels.create_pairwise_voter(thresholds[0], 7)(active_backend.xp.asarray(values))
    assert_allclose(np.exp(to_numpy(scores)), expected, atol=1e-12)


@pytest.mark.parametrize("side", [1, 3, 17, 151])
@pytest.mark.parametrize("has_area_array", [False, True])
def test_tile_validity_requires_min_valid_pixels_and_one_feature(
    active_backend, kernels, rng, side, has_area_array
):
    xp, area = active_backend.xp, side * side
    mask = np.ones((5, 3, area), bool)
    for tile_index, valid_count in enumerate([area, area - 1, 2 * area, 2 * area, area]):
        mask[tile_index, ::2] = rng.permutation(2 * area).reshape(2, area) < valid_count
    table = rng.random((5, 70), np.float32)
    table[2], table[3, :-1] = np.nan, np.nan
    areas = xp.asarray([area] * 4 + [area + 1]) if has_area_array else area
    expected = np.array([True, False, False, True, not has_area_array])
    mask = xp.asarray(mask.reshape(5, 3, side, side))
    validity = TileValidity(xp.asarray(table), mask, areas, (2, 0), 0.5)
    scores = xp.asarray([[0.0, 1.0]] * 5)
    indices = kernels.compute_predictions(scores, PredictionFormat.INDICES, validity)
    assert_array_equal(to_numpy(indices), np.where(expected, 1, -1))
    rows = to_numpy(kernels.append_validity_column(validity))
    assert_array_equal(rows[:, :-1], table, strict=True)
    assert_array_equal(rows[:, -1] != 0, expected)


@pytest.mark.shim
@pytest.mark.parametrize("classifier_name", CLASSIFIERS)
def test_prediction_uses_few_launches_and_no_array_operations(
    shim, monkeypatch, rng, classifier_name
):
    table = rng.integers(0, 9, (40, 63), np.int32)
    classifier = convert_to_estimator(CLASSIFIERS[classifier_name]())
    classifier.fit(table, np.arange(40) % 2)
    table = table if classifier_name == "histogram" else table.astype(np.float32)
    with config_context(backend="cuda"), open_execution_context() as context:
        xp, kernels = context.backend.xp, load_kernels(context.backend, ClassifierKernels)
        device_table = xp.asarray(table)
        compute_scores = classifier.create_scorer(context.backend, NO_SCALING)
        validity = TileValidity(device_table, None, 64, (0,), 0.5)
        stream = xp.cuda.Stream(non_blocking=True)
        shim.launches.clear()
        with stream, monkeypatch.context() as patch:
            patch.setattr(xp.ndarray, "__array_ufunc__", None)
            patch.setattr(xp, "asarray", None)
            scores = compute_scores(device_table)
            indices = kernels.compute_predictions(scores, PredictionFormat.INDICES, validity)
        assert len(shim.launches) <= 4
        assert stream.synchronization_count == 0, "the stream was synchronized"
        stream.synchronize()
    assert_array_equal(indices.get(), classifier.predict(table))
