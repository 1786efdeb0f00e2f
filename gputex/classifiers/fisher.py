"""Kjell & Dyer's linear classifier."""

from typing import Any

import numpy as np

from gputex.backends import load_kernels
from gputex.backends.base import Array, Backend
from gputex.backends.protocols.classifiers import (
    ROW_PADDING_BYTES,
    ClassifierKernels,
    FeatureScaling,
    TableFunction,
)
from gputex.classifiers.base import ArrayReader, SetPredictor, TableClassifier
from gputex.classifiers.moments import (
    compute_class_moments,
    compute_mean_and_std,
    create_standardizing_transform,
    iter_row_blocks,
    select_submatrices,
    standardize_table,
)
from gputex.errors import InputError
from gputex.validation import validate_float

MAX_CLASSES = 256
_TIE_TOLERANCE = 1e-12  # a sample at the threshold gets the first class on every backend


class BaseFisherClassifier(TableClassifier):
    """The implementation of :class:`gputex.FisherClassifier`, which documents the parameters."""

    def __init__(self, ridge: float = 1e-6) -> None:
        self.ridge = ridge

    def check_parameters(self) -> None:
        validate_float("ridge", self.ridge, 1e-12)

    def serialize_arrays(self) -> dict[str, Any]:
        return {
            "center_": self.center_,
            "scale_": self.scale_,
            "directions_": self.directions_,
            "cuts_": self.thresholds_,
        }

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        feature_count, pair_count = self.n_features_in_, len(self._list_class_pairs()[0])
        self.center_ = read_array("center_", (feature_count,))
        self.scale_ = read_array("scale_", (feature_count,))
        self.directions_ = read_array("directions_", (pair_count, feature_count))
        self.thresholds_ = read_array("cuts_", (pair_count,))

    def estimate_workspace_bytes(self) -> int:
        return 16 * (len(self.thresholds_) + self.n_features_in_) + ROW_PADDING_BYTES

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        kernels = load_kernels(backend, ClassifierKernels)
        transform = create_standardizing_transform(self.center_, self.scale_)
        project_table = kernels.create_projection(scaling, transform, self.directions_.T)
        count_votes = kernels.create_pairwise_voter(
            self.thresholds_ - _TIE_TOLERANCE, len(self.classes_)
        )
        return lambda table: count_votes(project_table(table))

    def create_set_predictor(
        self, backend: Backend, table: np.ndarray, class_indices: np.ndarray, queries: np.ndarray
    ) -> SetPredictor:
        xp, self.classes_ = backend.xp, np.unique(class_indices)
        class_counts, means, scatters = self._fit_moments(table, class_indices)
        pair_count = len(self._list_class_pairs()[0])
        count_votes = load_kernels(backend, ClassifierKernels).create_pairwise_voter(
            np.full(pair_count, -_TIE_TOLERANCE), len(self.classes_)
        )
        query_columns = xp.asarray(standardize_table(np, queries, self.center_, self.scale_).T)

        def predict_sets(feature_sets: np.ndarray) -> Array:
            directions, thresholds = self._compute_discriminants(
                class_counts, means[:, feature_sets], select_submatrices(scatters, feature_sets)
            )
            margins = query_columns[xp.asarray(feature_sets)].swapaxes(1, 2) @ xp.asarray(
                directions.transpose(1, 2, 0)
            )
            margins -= xp.asarray(thresholds.T[:, None])
            scores = count_votes(xp.ascontiguousarray(margins).reshape(-1, pair_count))
            return scores.argmax(axis=1).reshape(len(feature_sets), -1)

        return predict_sets

    def _list_class_pairs(self) -> tuple[np.ndarray, ...]:
        return np.triu_indices(len(self.classes_), 1)

    def _fit_encoded(self, table: np.ndarray, class_indices: np.ndarray) -> None:
        self.directions_, self.thresholds_ = self._compute_discriminants(
            *self._fit_moments(table, class_indices)
        )

    def _fit_moments(
        self, table: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        if len(self.classes_) > MAX_CLASSES:
            raise InputError(
                f"FisherClassifier supports at most {MAX_CLASSES} classes, because it fits one "
                f"discriminant per pair; got {len(self.classes_):,}. "
                "Use GaussianClassifier(pooling=1)."
            )
        self.center_, self.scale_ = compute_mean_and_std(table)
        return compute_class_moments(table, class_indices, self.center_, self.scale_)

    def _compute_discriminants(
        self, class_counts: np.ndarray, means: np.ndarray, scatters: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the unit direction and the threshold of each class pair.

        `means` has shape (class_count, ..., feature_count).
        """
        ridge, (first_classes, second_classes) = (
            self.ridge * np.eye(means.shape[-1]),
            self._list_class_pairs(),
        )

        broadcast_counts = class_counts.reshape(-1, *[1] * (scatters.ndim - 1))

        def solve_directions(pair_slice: slice) -> np.ndarray:
            first, second = first_classes[pair_slice], second_classes[pair_slice]
            within_covariance = (scatters[first] + scatters[second]) / (
                broadcast_counts[first] + broadcast_counts[second]
            ) + ridge
            return np.linalg.solve(within_covariance, (means[first] - means[second])[..., None])[
                ..., 0
            ]

        directions = np.concatenate(
            list(map(solve_directions, iter_row_blocks(len(first_classes), scatters[0].size)))
        )
        norms = np.linalg.norm(directions, axis=-1, keepdims=True)
        directions /= np.where(norms > 0, norms, 1)
        return directions, (directions * (means[first_classes] + means[second_classes]) / 2).sum(
            axis=-1
        )
