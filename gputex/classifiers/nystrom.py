"""The Nyström feature map and the ridge regression solver of the kernel classifier."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np

from gputex.backends.base import Array, Backend
from gputex.classifiers.moments import compute_mean_and_std, iter_row_blocks, standardize_table

_MAX_BLOCK_SIZE = 1 << 23
_METRIC_ROW_COUNT = 8192
_JITTER = 1e-6  # added to the landmark kernel matrix, which duplicates would make singular
_MIN_WITHIN_VARIANCE, _MIN_BETWEEN_VARIANCE, _DAMPING_EXPONENT = 0.05, 0.01, 0.25


def interleave_classes(class_indices: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return shuffled row indices in round-robin class order, so that every prefix is balanced."""
    shuffled_rows = rng.permutation(len(class_indices))
    rows_by_class = shuffled_rows[np.argsort(class_indices[shuffled_rows], kind="stable")]
    class_counts = np.bincount(class_indices)
    ranks_in_class = np.arange(len(class_indices)) - np.repeat(
        np.cumsum(class_counts) - class_counts, class_counts
    )
    return rows_by_class[np.argsort(ranks_in_class, kind="stable")]


class NystromFeatureMap(NamedTuple):
    """The embedding in which the kernel is exp(-|x - y|^2), and the landmarks.

    To embed a row, subtract `center`, multiply by `gains`, and contract along `axes`.
    """

    center: np.ndarray
    gains: np.ndarray
    axes: np.ndarray  # (feature_count, axis_count); squared norm = fraction removed along the axis
    landmarks: np.ndarray  # embedded

    @classmethod
    def fit(
        cls,
        table: np.ndarray,
        class_indices: np.ndarray,
        row_indices: np.ndarray,
        landmark_count: int,
        gamma: float,
        axis_count: int,
    ) -> "NystromFeatureMap":
        """Fit to a prefix of `row_indices`, which must be in round-robin class order.

        If `axis_count` is 0, the metric is Euclidean.
        """
        row_indices = row_indices[: max(_METRIC_ROW_COUNT, landmark_count)]
        sample = table[row_indices]
        center, scale = compute_mean_and_std(sample)
        standardized = standardize_table(np, sample, center, scale).astype(np.float32)
        relevance, damping_axes = (
            np.ones(len(center), np.float32),
            np.zeros((len(center), 0), np.float32),
        )
        if axis_count:
            relevance, damping_axes = _fit_metric(
                standardized, class_indices[row_indices], axis_count
            )
        embedded = _contract_along_axes(standardized * relevance, damping_axes)
        # Normalizing by the total variance makes the scale independent of constant features.
        kernel_scale = np.sqrt(
            gamma / (np.square(embedded).sum(dtype=np.float64) / len(embedded) or 1)
        )
        return cls(
            center,
            kernel_scale * relevance / scale,
            damping_axes,
            (embedded[:landmark_count] * kernel_scale).astype(np.float32),
        )


def _fit_metric(
    standardized: np.ndarray, class_indices: np.ndarray, axis_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each feature's relevance, and the axes of largest within-class variance."""
    # Imported here because prediction imports this module and must not load scikit-learn.
    from sklearn.utils.extmath import randomized_svd
    from threadpoolctl import threadpool_limits

    class_sums = np.zeros((class_indices.max() + 1, standardized.shape[1]), np.float32)
    np.add.at(class_sums, class_indices, standardized)
    deviations = (
        standardized
        - class_sums[class_indices]
        / np.bincount(class_indices).astype(np.float32)[class_indices, None]
    )
    total_variance, within_variance = (
        np.square(standardized).mean(axis=0),
        np.square(deviations).mean(axis=0),
    )
    between_variance = np.maximum(total_variance - within_variance, 0) + _MIN_BETWEEN_VARIANCE
    relevance = np.sqrt(between_variance / (within_variance + _MIN_WITHIN_VARIANCE)) * (
        total_variance > 0
    )
    relevance /= np.sqrt(np.mean(relevance**2 * total_variance)) or 1
    rank = min(axis_count, len(standardized))
    with threadpool_limits(1):  # the SVD alternates two BLAS libraries, whose threads would contend
        _, singular_values, directions = randomized_svd(
            deviations * relevance, rank, n_iter=1, random_state=0
        )
    retained_fractions = (
        1 + singular_values**2 / len(standardized) / _MIN_WITHIN_VARIANCE
    ) ** -_DAMPING_EXPONENT
    return relevance, np.pad(
        directions.T * np.sqrt(1 - retained_fractions), [(0, 0), (0, axis_count - rank)]
    )


def _contract_along_axes(points: Array, axes: Array) -> Array:
    return points - points @ axes @ axes.T if axes.shape[1] else points


def _create_table_kernel(xp: Any, feature_map: NystromFeatureMap) -> Callable[[Array], Array]:
    """Return a function from a feature table to its (row_count, landmark_count) kernel values."""
    center, gains, axes, landmarks = (xp.asarray(array).astype(np.float64) for array in feature_map)
    compute_kernel = _create_rbf_kernel(xp, landmarks)
    return lambda table: compute_kernel(
        _contract_along_axes(standardize_table(xp, table, center, 1) * gains, axes)
    )


def _create_rbf_kernel(xp: Any, landmarks: Array) -> Callable[[Array], Array]:
    def augment_points(points: Array, has_ones_first: bool) -> Array:
        extra_columns = [xp.ones((len(points), 1)), -(points * points).sum(axis=1, keepdims=True)]
        return xp.concatenate(
            [points, *(extra_columns if has_ones_first else extra_columns[::-1])], axis=1
        )

    # With two extra columns, one matrix product computes the exponent 2 x.y - |x|^2 - |y|^2.
    augmented_landmarks = augment_points(landmarks, True)
    augmented_landmarks[:, :-2] *= 2

    def compute_kernel(points: Array) -> Array:
        exponents = augment_points(points, False) @ augmented_landmarks.T
        return xp.exp(exponents, out=exponents)

    return compute_kernel


class KernelRidgeSolver:
    """The normal equations of weighted ridge regression, accumulated on the backend."""

    def __init__(
        self,
        backend: Backend,
        feature_map: NystromFeatureMap,
        table: np.ndarray,
        class_indices: np.ndarray,
        row_weights: np.ndarray,
        ridge: float,
    ) -> None:
        xp = backend.xp
        self.feature_map, self._backend, self._table, self._class_indices = (
            feature_map,
            backend,
            table,
            class_indices,
        )
        self._compute_kernel, self._sqrt_weights = (
            _create_table_kernel(xp, feature_map),
            np.sqrt(row_weights),
        )
        class_totals = np.bincount(class_indices, row_weights)
        self._intercepts = class_totals / class_totals.sum()
        self._ridge, self._gram = ridge, self._compute_penalty(ridge)
        self._right_hand_side = xp.zeros((len(self._gram), len(class_totals)))

    def set_ridge(self, ridge: float) -> Self:
        if ridge != self._ridge:
            self._gram += self._compute_penalty(ridge - self._ridge)
            self._ridge = ridge
        return self

    def add_rows(self, row_indices: np.ndarray) -> Self:
        xp, targets = self._backend.xp, np.eye(len(self._intercepts)) - self._intercepts
        for block in self._split_rows(row_indices):
            block_classes = self._class_indices[block]
            kernel_values = self._compute_kernel(xp.asarray(self._table[block]))
            kernel_values *= xp.asarray(self._sqrt_weights[block, None])
            self._gram += kernel_values.T @ kernel_values
            self._right_hand_side += kernel_values.T @ xp.asarray(
                targets[block_classes] * self._sqrt_weights[block, None]
            )
        return self

    def solve(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the (landmark_count, class_count) weights and the intercepts."""
        return self._backend.to_host(self._solve_weights()), self._intercepts

    def compute_scores(self, row_indices: np.ndarray) -> np.ndarray:
        backend, weights, intercepts = self._backend, self._solve_weights(), self._intercepts
        block_scores = (
            self._compute_kernel(backend.xp.asarray(self._table[block])) @ weights
            for block in self._split_rows(row_indices)
        )
        return (
            np.concatenate([np.empty((0, len(intercepts))), *map(backend.to_host, block_scores)])
            + intercepts
        )

    def _compute_penalty(self, ridge: float) -> Array:
        xp = self._backend.xp
        landmarks = xp.asarray(self.feature_map.landmarks).astype(np.float64)
        penalty = _create_rbf_kernel(xp, landmarks)(landmarks)
        diagonal = xp.arange(len(penalty))
        penalty[diagonal, diagonal] += _JITTER
        penalty *= ridge
        return penalty

    def _solve_weights(self) -> Array:
        return self._backend.xp.linalg.solve(self._gram, self._right_hand_side)

    def _split_rows(self, row_indices: np.ndarray) -> list[np.ndarray]:
        row_length = max(self.feature_map.landmarks.shape)
        return [
            row_indices[row_slice]
            for row_slice in iter_row_blocks(len(row_indices), row_length, _MAX_BLOCK_SIZE)
        ]
