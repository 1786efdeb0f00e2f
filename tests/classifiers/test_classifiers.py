import tracemalloc
from itertools import combinations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from reference import classifiers as reference
from reference.pairs import DIRECTIONS
from scipy.special import softmax
from sklearn.base import clone
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GroupKFold, KFold, cross_val_predict
from sklearn.utils.estimator_checks import parametrize_with_checks

import gputex
from gputex import (
    FisherClassifier,
    GaussianClassifier,
    HistogramClassifier,
    InputError,
    KernelClassifier,
    NeighborsClassifier,
)
from gputex.classifiers import kernel, nystrom
from gputex.jobs.sample_images import create_labeled_tiles


@pytest.fixture
def overlapping_classes(rng):
    labels = np.repeat([0, 1, 2], [12, 20, 30])
    table = rng.normal(labels[:, None] / 2, 1 + labels[:, None] / 2, (len(labels), 4))
    return (table - table.mean(axis=0)) / table.std(axis=0), labels


@pytest.mark.parametrize("ridge, pooling", [(0, 0), (0.1, 0.4), (0, 1)])
def test_gaussian_classifier_matches_equation_42(backend, rng, overlapping_classes, ridge, pooling):
    table, labels = overlapping_classes
    queries, feature_scales = rng.normal(size=(50, 4)), np.array([1e-6, 1, 50, 1e6])
    distances = reference.compute_gaussian_distances(table, labels, queries, ridge, pooling)
    model = GaussianClassifier(ridge, pooling).fit(table * feature_scales, labels)
    assert_array_equal(model.predict(queries * feature_scales), distances.argmin(axis=1))
    assert_allclose(
        model.predict_proba(queries * feature_scales), softmax(-distances / 2, axis=1), atol=1e-9
    )


@pytest.mark.parametrize("ridge, pooling", [(0, 0), (0.1, 0.4), (0, 1)])
def test_leave_one_out_equals_refitting(overlapping_classes, ridge, pooling):
    table, labels = overlapping_classes
    expected = [
        reference.compute_gaussian_distances(
            np.delete(table, i, 0), np.delete(labels, i), table[[i]], ridge, pooling
        ).argmin()
        for i in range(len(table))
    ]
    model = GaussianClassifier(ridge, pooling)
    assert_array_equal(model.leave_one_out(table, labels), expected)
    assert (model.predict(table) != expected).any()


def test_gaussian_classifier_handles_constant_duplicate_and_nan_features(
    backend, overlapping_classes
):
    table, labels = overlapping_classes
    padded_table = np.c_[table, table[:, 0], np.full(len(table), 0.1), np.full(len(table), np.nan)]
    model = GaussianClassifier().fit(padded_table, labels)
    assert_array_equal(
        model.predict(padded_table), GaussianClassifier().fit(table, labels).predict(table)
    )
    nan_table, imputed_table = padded_table.copy(), padded_table.copy()
    nan_table[:, 1], imputed_table[:, 1] = np.nan, padded_table[:, 1].mean()
    assert_allclose(model.predict_proba(nan_table), model.predict_proba(imputed_table))
    with pytest.raises(InputError, match="singular.*ridge"):
        GaussianClassifier(ridge=0).fit(padded_table, labels)


def test_gaussian_classifier_defaults_to_equal_priors_and_first_class_on_tie(backend):
    table, labels = [[0], [2]] * 4, ["b", "b", "b", "b", "b", "b", "a", "a"]
    assert GaussianClassifier().fit(table, labels).predict([[1]]) == ["a"]
    assert GaussianClassifier(priors=[1, 2]).fit(table, labels).predict([[1]]) == ["b"]


def test_fisher_classifier_matches_reference_pairwise_votes(backend, rng, overlapping_classes):
    table, labels = overlapping_classes
    queries = rng.normal(size=(200, 4))
    votes = reference.count_fisher_votes(table, labels, queries)
    padded_tables = [np.c_[rows, rows[:, 0], np.ones(len(rows))] for rows in (table, queries)]
    model = FisherClassifier().fit(padded_tables[0], labels)
    assert_array_equal(model.predict(padded_tables[1]), votes.argmax(axis=1))
    assert_allclose(model.predict_proba(padded_tables[1]), votes / 3, atol=1e-12)
    assert (votes == 1).all(axis=1).any(), "no tie was tested"
    assert FisherClassifier().fit([[0], [2], [4], [6]], list("bbaa")).predict([[3]]) == ["a"]


@pytest.mark.parametrize("neighbor_count", [1, 3, 4, 20])
def test_neighbors_classifier_matches_reference_tie_breaking(backend, rng, neighbor_count):
    table, labels = rng.integers(0, 6, (300, 3)) / 4, rng.integers(0, 4, 300)
    queries = rng.integers(0, 6, (60, 3)) / 4 + [0, 0, 0.125]
    expected = [
        reference.predict_nearest_label(table, labels, query, neighbor_count) for query in queries
    ]
    assert_array_equal(
        NeighborsClassifier(neighbor_count).fit(table, labels).predict(queries), expected
    )


def test_neighbors_classifier_imputes_nan_with_training_mean(backend):
    model = NeighborsClassifier(1).fit([[0.0], [5], [np.nan], [10]], list("abcd"))
    assert model.predict([[np.nan], [9]]).tolist() == ["b", "d"]


def test_neighbors_classifier_does_not_allocate_full_distance_matrix(rng):
    table, queries = rng.random((2000, 2)), rng.random((50_000, 2))
    model = NeighborsClassifier().fit(table, table[:, 0] > 0.5)
    model.predict(queries[:1])
    tracemalloc.start()
    assert model.score(queries, queries[:, 0] > 0.5) > 0.98
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < len(table) * len(queries) / 4


@pytest.mark.parametrize("priors", ["equal", "observed"])
def test_kernel_classifier_matches_sklearn_kernel_ridge(
    backend, rng, overlapping_classes, priors, monkeypatch
):
    monkeypatch.setattr(kernel, "fit_calibration", lambda *_: (0.3, 0, 0))
    table, labels = overlapping_classes
    queries, targets = rng.normal(size=(50, 4)), np.eye(3)[labels]
    weights = len(labels) / 3 / np.bincount(labels)[labels] if priors == "equal" else None
    target_means = np.average(targets, axis=0, weights=weights)
    reference_model = KernelRidge(alpha=0.1, kernel="rbf", gamma=0.5 / 4).fit(
        table, targets - target_means, weights
    )
    model = KernelClassifier(ridge=0.1, priors=priors, metric="euclidean").fit(
        np.c_[table * 7, np.ones(len(table))], labels
    )
    expected = softmax((reference_model.predict(queries) + target_means) / 0.3, axis=1)
    assert_allclose(model.predict_proba(np.c_[queries * 7, np.ones(50)]), expected, atol=1e-3)


def generate_rings(rng, class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    angles, radii = rng.uniform(0, 7, len(labels)), rng.normal(2 + labels, 0.4)
    return np.c_[
        radii * np.cos(angles), radii * np.sin(angles), rng.normal(size=len(labels))
    ], labels


@pytest.mark.parametrize("class_size", [150, 1500])
@pytest.mark.parametrize("metric", ["euclidean", "learned"])
def test_kernel_classifier_confidence_matches_accuracy_above_each_threshold(
    rng, class_size, metric
):
    model = KernelClassifier(landmarks=200, metric=metric).fit(
        *generate_rings(rng, [class_size] * 3)
    )
    queries, true_labels = generate_rings(rng, [3000] * 3)
    probabilities = model.predict_proba(queries)
    confidence, is_correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == true_labels
    for threshold in (0, 0.6, 0.8):
        is_confident = confidence >= threshold
        assert is_correct[is_confident].mean() == pytest.approx(
            confidence[is_confident].mean(), abs=0.06
        )


def test_equal_priors_preserve_minority_class_recall(backend, rng):
    table, labels = generate_rings(rng, [3000, 30])
    minority_queries = generate_rings(rng, [0, 500])[0]
    assert KernelClassifier(landmarks=100).fit(table, labels).predict(minority_queries).mean() > 0.6
    assert (
        KernelClassifier(landmarks=100, priors="observed")
        .fit(table, labels)
        .predict(minority_queries)
        .mean()
        < 0.5
    )


def generate_blobs(rng, class_sizes, feature_count=200):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    centers = np.random.default_rng(0).normal(0, 0.3, (len(class_sizes), feature_count))
    return centers[labels] + rng.normal(size=(len(labels), feature_count)), labels


def test_equal_priors_preserve_minority_class_recall_in_high_dimensions(rng):
    training_set, minority_queries = (
        generate_blobs(rng, [150, 150, 150, 6]),
        generate_blobs(rng, [0, 0, 0, 300])[0],
    )
    recalls = [
        np.mean(KernelClassifier(priors=priors).fit(*training_set).predict(minority_queries) == 3)
        for priors in ("equal", "observed")
    ]
    assert recalls[0] > 0.6 > 0.3 > recalls[1]


def test_learned_metric_outperforms_euclidean_under_correlated_noise(rng):
    def generate_dataset(class_size):
        table, labels = generate_blobs(rng, [class_size, class_size], 40)
        return np.c_[
            table + rng.normal(0, 6, (2 * class_size, 3)) @ mixing_matrix,
            rng.normal(size=(2 * class_size, 60)),
        ], labels

    mixing_matrix = rng.normal(size=(3, 40))
    training_set, test_set = generate_dataset(150), generate_dataset(1000)
    learned_accuracy, euclidean_accuracy = (
        KernelClassifier(metric=metric).fit(*training_set).score(*test_set)
        for metric in ("learned", "euclidean")
    )
    assert learned_accuracy > euclidean_accuracy + 0.05


def test_groups_prevent_overconfidence_from_near_duplicates(rng):
    groups, calibration_errors = np.repeat(np.arange(60), 8), []
    queries, true_labels = generate_blobs(rng, [999, 999], 10)
    for _ in range(8):  # the error of one draw of 60 groups has a standard deviation of 0.07
        table, labels = generate_blobs(rng, [30, 30], 10)
        near_duplicates = table[groups] + rng.normal(0, 0.05, (480, 10))
        model = KernelClassifier().fit(near_duplicates, labels[groups], groups)
        confidence = model.predict_proba(queries).max(axis=1).mean()
        calibration_errors.append(confidence - model.score(queries, true_labels))
    assert abs(np.mean(calibration_errors)) < 0.06
    ungrouped_model = KernelClassifier().fit(near_duplicates, labels[groups])
    assert ungrouped_model.predict_proba(queries).max(axis=1).mean() > 0.85


def test_feature_search_respects_groups_and_accepts_fold_iterator(rng):
    groups = np.repeat(np.arange(40), 5)
    table, labels = rng.normal(size=(40, 3))[groups], groups % 2
    for cv in (np.int64(5), GroupKFold(5).split(table, labels, groups)):
        sets_by_size = gputex.best_feature_sets(table, labels, "neighbors", cv=cv, groups=groups)
        assert 0.2 < sets_by_size[3][0].accuracy < 0.8


def test_kernel_classifier_fit_does_not_allocate_full_kernel_matrix(rng, monkeypatch):
    monkeypatch.setattr(nystrom, "_MAX_BLOCK_SIZE", 1 << 17)
    table, labels = generate_rings(rng, [30_000] * 2)
    tracemalloc.start()
    KernelClassifier(landmarks=256).fit(table, labels)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 8 * len(table) * 256 / 8


@pytest.mark.parametrize(
    "model", [FisherClassifier(), GaussianClassifier(pooling=0.3), NeighborsClassifier(4)], ids=str
)
@pytest.mark.parametrize("set_size", [1, 3])
def test_score_feature_sets_matches_fitting_each_set_separately(
    backend, overlapping_classes, model, set_size
):
    table, labels = overlapping_classes
    table[3, 1] = np.nan
    feature_sets, folds = (
        list(combinations(range(4), set_size)),
        KFold(3, shuffle=True, random_state=1),
    )
    validation_scores = [
        np.mean(cross_val_predict(model, table[:, columns], labels, cv=folds) == labels)
        for columns in feature_sets
    ]
    assert_allclose(
        gputex.score_feature_sets(table, labels, feature_sets, model, cv=folds), validation_scores
    )
    training_scores = [
        clone(model).fit(table[:, columns], labels).score(table[:, columns], labels)
        for columns in feature_sets
    ]
    assert_allclose(
        gputex.score_feature_sets(table, labels, feature_sets, model, cv=None), training_scores
    )


@pytest.mark.parametrize("max_sets", [5000, 40])
def test_feature_search_selects_informative_features(rng, max_sets):
    table = rng.normal(size=(400, 12))
    labels = 3 * table[:, 7] + 2 * table[:, 2] + table[:, 9] > 0
    sets_by_size = gputex.best_feature_sets(
        table, labels, names=list("abcdefghijkl"), max_sets=max_sets
    )
    assert [feature_sets[0].names for feature_sets in sets_by_size.values()] == [
        ("h",),
        ("c", "h"),
        ("c", "h", "j"),
    ]
    assert sets_by_size[3][0].accuracy > 0.95 > sets_by_size[3][1].accuracy


@parametrize_with_checks(
    [
        GaussianClassifier(),
        FisherClassifier(),
        NeighborsClassifier(),
        KernelClassifier(),
        KernelClassifier(metric="euclidean"),
    ]
)
def test_estimator_passes_sklearn_checks(estimator, check):
    check(estimator)


@pytest.mark.parametrize("histograms", ["both", "sum", "difference", "cooccurrence"])
def test_histogram_classifier_matches_equation_36(backend, texture_tiles, histograms):
    training_tiles, labels, tiles, _ = texture_tiles
    model = HistogramClassifier(histograms=histograms).fit(training_tiles, labels)
    levels = [batch.astype(int) // 8 for batch in (training_tiles, tiles[::3])]
    costs = reference.compute_lookup_costs(levels[0], labels, levels[1], 32, DIRECTIONS, histograms)
    assert_array_equal(model.predict(tiles[::3]), model.classes_[costs.argmin(axis=1)])
    pair_count = (2 * 23 * 24 + 2 * 23 * 23) * (2 if histograms == "both" else 1)
    expected = softmax(-costs / pair_count / model.model_.classifier.temperature_, axis=1)
    assert_allclose(model.predict_proba(tiles[::3]), expected, atol=1e-4)


def test_histogram_classifier_confidence_matches_accuracy(sample_images):
    tiles, labels = create_labeled_tiles(sample_images[1:], 8, 8)
    model = HistogramClassifier().fit(tiles[::2], labels[::2])
    accuracy = model.score(tiles[1::2], labels[1::2])
    assert 0.6 < accuracy < 0.95
    assert model.predict_proba(tiles[1::2]).max(axis=1).mean() == pytest.approx(accuracy, abs=0.05)


def test_histogram_classifier_trains_on_one_image_per_class(sample_images, texture_tiles):
    model = HistogramClassifier().fit(sample_images[:, :256], np.unique(texture_tiles[1]))
    assert model.score(*texture_tiles[2:]) > 0.8
    assert np.isfinite(model.predict_proba(texture_tiles[2])).all()


def test_single_class_error_names_the_class():
    with pytest.raises(InputError, match="one class, 'a'"):
        gputex.GaussianClassifier().fit([[0], [1]], ["a", "a"])
