"""The nearest-neighbor classifier, with Kjell & Dyer's k = 3."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.classifiers import (
    ClassifierKernels,
    FeatureScaling,
    InputTransform,
    TableFunction,
)
from gputex.classifiers.base import ANY_LENGTH, ArrayReader, SetPredictor, TableClassifier
from gputex.classifiers.moments import compute_mean_and_std
from gputex.errors import InputError
from gputex.validation import validate_integer

MAX_NEIGHBORS = 1000
_TIE_BREAK_WEIGHT = 1e-10  # relative to one vote


class BaseNeighborsClassifier(TableClassifier):
    """The implementation of :class:`gputex.NeighborsClassifier`, which documents the parameters."""

    def __init__(self, n_neighbors: int = 3) -> None:
        self.n_neighbors = n_neighbors

    def check_parameters(self) -> None:
        validate_integer("n_neighbors", self.n_neighbors, 1, MAX_NEIGHBORS)

    def serialize_arrays(self) -> dict[str, Any]:
        return {"center_": self.center_, "samples_": self.samples_, "codes_": self.class_indices_}

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        self.center_ = read_array("center_", (self.n_features_in_,))
        self.samples_ = read_array("samples_", (self.n_features_in_, ANY_LENGTH))
        self.class_indices_ = read_array("codes_", (self.samples_.shape[1],))

    def estimate_workspace_bytes(self) -> int:
        return 24 * self.n_features_in_ + self.n_neighbors * (16 + 9 * len(self.classes_))

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        kernels, count_votes = load_kernels(backend, ClassifierKernels), self._create_voter(backend)
        zeros = np.zeros(self.n_features_in_)
        impute_table = kernels.create_transform(
            scaling, InputTransform(zeros, zeros + 1, self.center_)
        )
        (samples,) = kernels.upload_parameters(np.ascontiguousarray(self.samples_, np.float64))
        return lambda table: count_votes(impute_table(table)[None], samples[None])

    def create_set_predictor(
        self, backend: Backend, table: np.ndarray, class_indices: np.ndarray, queries: np.ndarray
    ) -> SetPredictor:
        xp, self.classes_ = backend.xp, np.unique(class_indices)
        self._fit_encoded(table, class_indices)
        query_columns, samples = (
            xp.asarray(_impute_nan(np, queries, self.center_).T),
            xp.asarray(self.samples_),
        )
        count_votes = self._create_voter(backend)

        def predict_sets(feature_sets: np.ndarray) -> Array:
            column_indices = xp.asarray(feature_sets)
            scores = count_votes(
                query_columns[column_indices].swapaxes(1, 2), samples[column_indices]
            )
            return scores.argmax(axis=1).reshape(len(feature_sets), -1)

        return predict_sets

    def _create_voter(self, backend: Backend) -> Callable[[Array, Array], Array]:
        """Return a function from the arrays of `find_nearest_neighbors` to rows of scores."""
        neighbor_count = min(int(self.n_neighbors), len(self.class_indices_))
        # The weight decreases with distance, so a tie is resolved by the nearest sample.
        tie_break_weights = _TIE_BREAK_WEIGHT * (1 - np.arange(neighbor_count) / neighbor_count)
        kernels = load_kernels(backend, ClassifierKernels)
        compute_scores = kernels.create_neighbor_voter(
            self.class_indices_, tie_break_weights, len(self.classes_)
        )

        def count_votes(queries: Array, samples: Array) -> Array:
            queries, samples = (
                backend.xp.ascontiguousarray(array, np.float64) for array in (queries, samples)
            )
            sample_indices = kernels.find_nearest_neighbors(queries, samples, neighbor_count)
            return compute_scores(sample_indices.reshape(-1, neighbor_count))

        return count_votes

    def _fit_encoded(self, table: np.ndarray, class_indices: np.ndarray) -> None:
        if len(table) < self.n_neighbors:
            raise InputError(
                f"n_neighbors must not exceed the number of training samples ({len(table)}), "
                f"got {self.n_neighbors}."
            )
        self.center_, _ = compute_mean_and_std(table)
        self.samples_ = np.ascontiguousarray(_impute_nan(np, table, self.center_).T, np.float64)
        self.class_indices_ = class_indices


def _impute_nan(xp: Any, table: Array, center: Array) -> Array:
    return xp.where(xp.isnan(table), center, table)
