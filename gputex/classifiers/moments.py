"""Means, standard deviations and scatter matrices of a table with NaN, computed in row blocks."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.protocols.classifiers import InputTransform

_MAX_BLOCK_SIZE = 1 << 20
_MIN_RELATIVE_STD = 1e-12


def iter_row_blocks(
    row_count: int, column_count: int, max_block_size: int = _MAX_BLOCK_SIZE
) -> Iterator[slice]:
    rows_per_block = max(1, max_block_size // column_count)
    return (slice(start, start + rows_per_block) for start in range(0, row_count, rows_per_block))


def compute_mean_and_std(
    table: np.ndarray, transform_block: Callable[[Array], Array] = np.asarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's mean and standard deviation, ignoring NaN. A constant's std is 1."""

    def iter_blocks() -> Iterator[np.ndarray]:
        return (transform_block(table[row_slice]) for row_slice in iter_row_blocks(*table.shape))

    valid_counts, sums = np.zeros((2, table.shape[1]))
    for block in iter_blocks():
        valid_counts += (~np.isnan(block)).sum(axis=0)
        sums += np.nansum(block, axis=0, dtype=np.float64)
    valid_counts = np.maximum(valid_counts, 1)
    mean = sums / valid_counts
    std = np.sqrt(
        sum(np.nansum((block - mean) ** 2, axis=0) for block in iter_blocks()) / valid_counts
    )
    return mean, np.where(std > _MIN_RELATIVE_STD * np.abs(mean), std, 1)


def standardize_table(xp: Any, table: Array, center: Array, scale: Array) -> Array:
    """Return ``(table - center) / scale`` as float64, with NaN imputed by the training mean."""
    standardized = (table - center) / scale
    return xp.where(xp.isnan(standardized), 0, standardized)


def create_standardizing_transform(center: np.ndarray, scale: np.ndarray) -> InputTransform:
    """Return the InputTransform that is equivalent to `standardize_table`."""
    return InputTransform(center, 1 / scale, np.zeros(len(center)))


def compute_class_moments(
    table: np.ndarray, class_indices: np.ndarray, center: np.ndarray, scale: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the row count, mean and scatter matrix of each class, on standardized features."""
    class_counts, feature_count = np.bincount(class_indices), table.shape[1]
    means, scatters = (
        np.zeros((len(class_counts), feature_count)),
        np.zeros((len(class_counts), feature_count, feature_count)),
    )
    for class_index, (mean, scatter) in enumerate(zip(means, scatters, strict=True)):
        class_rows = np.flatnonzero(class_indices == class_index)
        row_blocks = [
            class_rows[row_slice] for row_slice in iter_row_blocks(len(class_rows), feature_count)
        ]
        for row_indices in row_blocks:
            mean += standardize_table(np, table[row_indices], center, scale).sum(axis=0)
        mean /= max(len(class_rows), 1)
        for row_indices in row_blocks:
            deviations = standardize_table(np, table[row_indices], center, scale) - mean
            scatter += deviations.T @ deviations
    return class_counts, means, scatters


def select_submatrices(scatters: np.ndarray, feature_sets: np.ndarray) -> np.ndarray:
    """Return the (class_count, set_count, set_size, set_size) scatters of `feature_sets`."""
    return scatters[:, feature_sets[:, :, None], feature_sets[:, None, :]]
