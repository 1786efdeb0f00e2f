"""Unser's classifier of global features (eq. 39 to 42)."""

from collections.abc import Sequence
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
    select_submatrices,
    standardize_table,
)
from gputex.errors import InputError
from gputex.validation import as_tuple, validate_float

_SINGULARITY_TOLERANCE = 1e-13  # an eigenvalue ratio below this is rounding error


class BaseGaussianClassifier(TableClassifier):
    """The implementation of :class:`gputex.GaussianClassifier`, which documents the parameters."""

    def __init__(
        self, ridge: float = 1e-4, pooling: float = 0.0, priors: Sequence[float] | None = None
    ) -> None:
        self.ridge = ridge
        self.pooling = pooling
        self.priors = priors

    def check_parameters(self) -> None:
        validate_float("ridge", self.ridge, 0)
        validate_float("pooling", self.pooling, 0, 1)
        for prior in () if self.priors is None else as_tuple(self.priors):
            validate_float("priors", prior, 1e-300)

    def serialize_arrays(self) -> dict[str, Any]:
        return {
            "center_": self.center_,
            "scale_": self.scale_,
            "means_": self.means_,
            "whiteners_": self.whiteners_,
            "intercepts_": self.intercepts_,
        }

    def deserialize_arrays(self, read_array: ArrayReader) -> None:
        class_count, feature_count = len(self.classes_), self.n_features_in_
        self.center_ = read_array("center_", (feature_count,))
        self.scale_ = read_array("scale_", (feature_count,))
        self.means_ = read_array("means_", (class_count, feature_count))
        self.whiteners_ = read_array("whiteners_", (class_count, feature_count, feature_count))
        self.intercepts_ = read_array("intercepts_", (class_count,))

    def estimate_workspace_bytes(self) -> int:
        return 8 * self.n_features_in_ * (len(self.classes_) + 3) + ROW_PADDING_BYTES

    def create_scorer(self, backend: Backend, scaling: FeatureScaling) -> TableFunction:
        kernels = load_kernels(backend, ClassifierKernels)
        # The whiteners are concatenated, so that one product whitens a row for every class.
        whiteners = self.whiteners_.transpose(1, 0, 2).reshape(self.n_features_in_, -1)
        transform = create_standardizing_transform(self.center_, self.scale_)
        whiten_table = kernels.create_projection(scaling, transform, whiteners)
        whitened_means = np.einsum("kf,kfg->kg", self.means_, self.whiteners_)
        compute_scores = kernels.create_distance_scorer(whitened_means, self.intercepts_)
        return lambda table: compute_scores(whiten_table(table))

    def _predict_leave_one_out(self, table: np.ndarray, class_indices: np.ndarray) -> np.ndarray:
        class_counts, scatters = self._fit_moments(table, class_indices)
        self._fit_discriminants(class_counts, scatters)
        if class_counts.min() < 2:
            class_name = str(self.classes_[class_counts.argmin()])
            raise InputError(
                f"leave_one_out requires at least two samples per class; {class_name!r} has one."
            )

        standardized = standardize_table(np, table, self.center_, self.scale_)
        residuals = standardized - self.means_[class_indices]
        # Removing a row subtracts factor * outer(residual, residual) from its class's scatter.
        downdate_factors = (class_counts / (class_counts - 1))[class_indices]
        pooled_covariance = scatters.sum(axis=0) / (len(table) - 1)
        scores = np.empty((len(table), len(class_counts)))
        for class_index, scatter in enumerate(scatters):
            for is_same_class in (False, True):
                row_mask, remaining_count = (
                    (class_indices == class_index) == is_same_class,
                    class_counts[class_index] - is_same_class,
                )
                whitener, log_determinant = self._compute_whitener(
                    scatter / remaining_count, pooled_covariance, class_index
                )
                scatter_weight = is_same_class * (
                    1 - self.pooling
                ) / remaining_count + self.pooling / (len(table) - 1)
                # Removing a row moves its class mean away from it by the same factor.
                deviations = (standardized[row_mask] - self.means_[class_index]) * (
                    downdate_factors[row_mask, None] if is_same_class else 1
                )
                deviations, whitened_residuals, downdate_weights = (
                    deviations @ whitener,
                    residuals[row_mask] @ whitener,
                    scatter_weight * downdate_factors[row_mask],
                )
                determinant_ratios = np.maximum(
                    1 - downdate_weights * (whitened_residuals**2).sum(axis=1),
                    _SINGULARITY_TOLERANCE,
                )
                squared_distances = (deviations**2).sum(axis=1) + downdate_weights * (
                    deviations * whitened_residuals
                ).sum(axis=1) ** 2 / determinant_ratios
                scores[row_mask, class_index] = (
                    -(squared_distances + log_determinant + np.log(determinant_ratios)) / 2
                )
        return self.classes_[(scores + self._compute_log_priors()).argmax(axis=1)]

    def _fit_encoded(self, table: np.ndarray, class_indices: np.ndarray) -> None:
        self._fit_discriminants(*self._fit_moments(table, class_indices))

    def _fit_moments(
        self, table: np.ndarray, class_indices: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Set the scaling and the class means. Return each class's row count and scatter matrix."""
        self.center_, self.scale_ = compute_mean_and_std(table)
        class_counts, self.means_, scatters = compute_class_moments(
            table, class_indices, self.center_, self.scale_
        )
        return class_counts, scatters

    def create_set_predictor(
        self, backend: Backend, table: np.ndarray, class_indices: np.ndarray, queries: np.ndarray
    ) -> SetPredictor:
        xp, self.classes_ = backend.xp, np.unique(class_indices)
        class_counts, scatters = self._fit_moments(table, class_indices)
        query_columns = xp.asarray(standardize_table(np, queries, self.center_, self.scale_).T)

        def predict_sets(feature_sets: np.ndarray) -> Array:
            whiteners, intercepts = map(
                xp.asarray,
                self._compute_discriminants(
                    class_counts, select_submatrices(scatters, feature_sets)
                ),
            )
            deviations = query_columns[xp.asarray(feature_sets)] - xp.asarray(
                self.means_[:, feature_sets, None]
            )
            whitened = whiteners.swapaxes(-1, -2) @ deviations
            return (intercepts[..., None] - (whitened * whitened).sum(axis=2) / 2).argmax(axis=0)

        return predict_sets

    def _fit_discriminants(self, class_counts: np.ndarray, scatters: np.ndarray) -> None:
        self.whiteners_, self.intercepts_ = self._compute_discriminants(class_counts, scatters)

    def _compute_discriminants(
        self, class_counts: np.ndarray, scatters: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the whitening matrix and the intercept of each class.

        `scatters` has shape (class_count, ..., feature_count, feature_count).
        """
        pooled_covariance = scatters.sum(axis=0) / class_counts.sum()
        whitening_results = [
            self._compute_whitener(
                scatter / class_counts[class_index], pooled_covariance, class_index
            )
            for class_index, scatter in enumerate(scatters)
        ]
        intercepts = [
            log_prior - log_determinant / 2
            for log_prior, (_, log_determinant) in zip(
                self._compute_log_priors(), whitening_results, strict=True
            )
        ]
        return np.stack([whitener for whitener, _ in whitening_results]), np.array(intercepts)

    def _compute_whitener(
        self, covariance: np.ndarray, pooled_covariance: np.ndarray, class_index: int
    ) -> tuple[np.ndarray, Any]:
        """Return W with ``W @ W.T == inv(C)``, and log det C, for the regularized covariance C."""
        variances, eigenvectors = np.linalg.eigh(
            (1 - self.pooling) * covariance + self.pooling * pooled_covariance
        )
        variances = variances.clip(0) + self.ridge
        if (variances[..., 0] <= _SINGULARITY_TOLERANCE * variances[..., -1]).any():
            raise InputError(
                f"The covariance of class {str(self.classes_[class_index])!r} is singular: the "
                "class has too few samples, or constant or duplicate features. "
                f"Increase ridge from {self.ridge}."
            )
        return eigenvectors / np.sqrt(variances)[..., None, :], np.log(variances).sum(axis=-1)

    def _compute_log_priors(self) -> np.ndarray:
        class_count = len(self.classes_)
        priors = (
            np.ones(class_count) if self.priors is None else np.array(as_tuple(self.priors), float)
        )
        if len(priors) != class_count:
            raise InputError(
                f"priors must have one entry per class ({class_count}), got {len(priors)}."
            )
        return np.log(priors / priors.sum())
