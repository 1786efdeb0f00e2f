"""Feature subset search: the most accurate single features, pairs and triples (Kjell & Dyer)."""

from collections.abc import Sequence
from itertools import combinations
from math import comb
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import clone
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold, check_cv

from gputex.classifiers import CLASSIFIERS
from gputex.classifiers.estimators import convert_to_estimator
from gputex.errors import InputError
from gputex.execution.context import open_execution_context
from gputex.validation import as_tuple, validate_choice, validate_integer

SEARCHABLE_CLASSIFIERS = ("fisher", "gaussian", "neighbors")
MAX_SET_SIZE = 8


class FeatureSet(NamedTuple):
    """A feature subset: its accuracy, and the indices and names of its columns."""

    accuracy: float
    columns: tuple[int, ...]
    names: tuple[str, ...]


def score_feature_sets(
    X: Any,
    y: Any,
    sets: Sequence[Sequence[int]],
    classifier: Any = "fisher",
    *,
    cv: Any = 5,
    groups: Any = None,
) -> np.ndarray:
    """Compute the accuracy of a classifier on each subset of the feature columns.

    The subsets are fitted and tested in batches, on the backend.

    Parameters
    ----------
    X : (row_count, column_count) array
        Feature table.
    y : (row_count,) array
        Class labels.
    sets : sequence of sequences of int
        Column indices of each subset. All subsets must have the same size.
    classifier : {"fisher", "gaussian", "neighbors"} or estimator, default "fisher"
        A :class:`FisherClassifier`, :class:`GaussianClassifier` or :class:`NeighborsClassifier`,
        or its name.
    cv : int, scikit-learn splitter or None, default 5
        An integer is the number of seeded, stratified folds. None tests on the training set, as
        Kjell & Dyer do.
    groups : (row_count,) array, optional
        Group IDs. Rows of the same group are assigned to the same fold.

    Returns
    -------
    accuracies : (set_count,) float64 array
        The fraction of correctly classified test rows for each subset.

    Examples
    --------
    >>> score_feature_sets([[0, 0], [1, 1], [0, 8], [1, 9]], list("aabb"), [[0], [1]], cv=None)
    array([0.5, 1. ])
    """
    estimator = _create_search_estimator(classifier)
    table, class_indices = estimator.validate_training_data(X, y)
    feature_sets = _validate_feature_sets(sets, table.shape[1])
    splits = _create_splits(cv, class_indices, groups)
    correct_counts, test_count = np.zeros(len(feature_sets)), 0
    with open_execution_context() as context:
        backend, class_count = context.backend, len(estimator.classes_)
        for train_rows, test_rows in splits:
            present_classes, train_classes = np.unique(
                class_indices[train_rows], return_inverse=True
            )
            if len(present_classes) < 2:
                raise InputError("A training fold contains only one class. Reduce cv, or add rows.")
            predict_sets = clone(estimator).create_set_predictor(
                backend, table[train_rows], train_classes, table[test_rows]
            )
            present_classes, expected_classes = (
                backend.xp.asarray(present_classes),
                backend.xp.asarray(class_indices[test_rows]),
            )
            available_bytes = min(context.get_usable_bytes(), 16 * backend.chunk_bytes)
            sets_per_batch = max(
                1,
                int(
                    available_bytes
                    // (8 * len(table) * class_count * (class_count + 2 * feature_sets.shape[1]))
                ),
            )
            for start in range(0, len(feature_sets), sets_per_batch):
                set_slice = slice(start, start + sets_per_batch)
                correct_counts[set_slice] += backend.to_host(
                    (
                        present_classes[predict_sets(feature_sets[set_slice])] == expected_classes
                    ).sum(axis=1)
                )
            test_count += len(test_rows)
    return correct_counts / test_count


def best_feature_sets(
    X: Any,
    y: Any,
    classifier: Any = "fisher",
    *,
    max_size: int = 3,
    names: Sequence[str] | None = None,
    keep: int = 5,
    max_sets: int = 5000,
    cv: Any = 5,
    groups: Any = None,
) -> dict[int, list[FeatureSet]]:
    """Find the most accurate feature subsets of each size.

    The search is exhaustive for a size with at most `max_sets` subsets. Otherwise, the best subsets
    of the previous size are extended by every other column, for approximately `max_sets`
    candidates. The maximum over many candidates overestimates accuracy, even if cross-validated.

    Parameters
    ----------
    X : (row_count, column_count) array
        Feature table.
    y : (row_count,) array
        Class labels.
    classifier : {"fisher", "gaussian", "neighbors"} or estimator, default "fisher"
        See :func:`score_feature_sets`.
    max_size : int, default 3
        Largest subset size, 1 to 8.
    names : sequence of str, optional
        Column names. The default is ``X.columns`` if it exists, otherwise the column indices.
    keep : int, default 5
        Number of subsets to return per size.
    max_sets : int, default 5000
        Approximate maximum number of candidates per size.
    cv : int, scikit-learn splitter or None, default 5
        See :func:`score_feature_sets`.
    groups : (row_count,) array, optional
        Group IDs. Rows of the same group are assigned to the same fold.

    Returns
    -------
    best_sets : dict
        For each size, a list of named tuples ``(accuracy, columns, names)`` by descending accuracy.

    Examples
    --------
    >>> X = [[0, 0], [1, 1], [0, 8], [1, 9]]
    >>> best_feature_sets(X, list("aabb"), names=["mean", "contrast"], cv=None)[1][0]
    FeatureSet(accuracy=1.0, columns=(1,), names=('contrast',))
    """
    if len(np.shape(X)) != 2:
        raise InputError(
            f"X must be a 2-D feature table, such as FeatureTable.values, got shape {np.shape(X)}."
        )
    column_count, cv = np.shape(X)[1], _create_splits(cv, y, groups)
    names = list(map(str, getattr(X, "columns", range(column_count)) if names is None else names))
    if len(names) != column_count:
        raise InputError(
            f"names must have one entry per column of X ({column_count}), got {len(names)}."
        )
    validate_integer("keep", keep, 1)
    validate_integer("max_sets", max_sets, 1)
    best_sets: dict[int, list[FeatureSet]] = {}
    ranked_sets: list[tuple[int, ...]] = [()]
    for set_size in range(
        1, min(validate_integer("max_size", max_size, 1, MAX_SET_SIZE), column_count) + 1
    ):
        if comb(column_count, set_size) <= max_sets:
            sets = list(combinations(range(column_count), set_size))
        else:
            base_sets = ranked_sets[: max(1, max_sets // column_count)]
            sets = sorted(
                {
                    tuple(sorted((*base_set, added_column)))
                    for base_set in base_sets
                    for added_column in range(column_count)
                    if added_column not in base_set
                }
            )
        accuracies = score_feature_sets(X, y, sets, classifier, cv=cv)
        order = np.argsort(-accuracies, kind="stable")
        ranked_sets = [sets[index] for index in order]
        best_sets[set_size] = [
            FeatureSet(
                float(accuracies[index]),
                sets[index],
                tuple(names[column] for column in sets[index]),
            )
            for index in order[:keep]
        ]
    return best_sets


def _create_splits(cv: Any, y: Any, groups: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    row_indices = np.arange(len(y))
    if cv is None:
        return [(row_indices, row_indices)]
    if isinstance(cv, Integral):
        splitter_type = StratifiedKFold if groups is None else StratifiedGroupKFold
        cv = splitter_type(validate_integer("cv", cv, 2), shuffle=True, random_state=0)
    return list(check_cv(cv).split(row_indices, y, groups))


def _create_search_estimator(classifier: Any) -> Any:
    if isinstance(classifier, str):
        return convert_to_estimator(
            CLASSIFIERS[validate_choice("classifier", classifier, SEARCHABLE_CLASSIFIERS)]()
        )
    if not isinstance(classifier, tuple(CLASSIFIERS[kind] for kind in SEARCHABLE_CLASSIFIERS)):
        raise InputError(
            f"classifier must be one of {', '.join(SEARCHABLE_CLASSIFIERS)} for a feature search, "
            f"got {classifier!r}."
        )
    return clone(classifier)


def _validate_feature_sets(sets: Any, column_count: int) -> np.ndarray:
    index_tuples = [as_tuple(feature_set) for feature_set in sets]
    feature_sets = (
        np.array(index_tuples) if len({len(row) for row in index_tuples}) == 1 else np.empty(0)
    )
    if (
        feature_sets.dtype.kind not in "iu"
        or feature_sets.min() < 0
        or feature_sets.max() >= column_count
    ):
        raise InputError(
            "sets must contain sequences of equal length, of column indices between 0 and "
            f"{column_count - 1}."
        )
    return feature_sets
