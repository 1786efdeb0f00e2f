"""Equalizing thresholds by sorting, for the CPU and for a few large planes on a GPU.

CUDA implementation for other planes: kernels/quantization/equalization.cu.
"""

from typing import Any

import numpy as np

from gputex.backends.base import Array, ThresholdTable
from gputex.backends.protocols.quantization import get_dtype_limits


def compute_thresholds_by_sorting(
    xp: Any, planes: Array, valid: Array | None, level_count: int
) -> ThresholdTable:
    """Return the result of `QuantizationKernels.compute_equalizing_thresholds`."""
    plane_count, area = planes.shape
    valid_counts = xp.full((plane_count, 1), area) if valid is None else valid.sum(axis=1)[:, None]
    valid_counts = xp.maximum(valid_counts, 1)
    if valid is not None:
        planes = xp.where(valid, planes, get_dtype_limits(planes.dtype)[1])
    # NumPy has no vectorized sort for 8-bit dtypes.
    sorted_values = xp.sort(planes.astype(np.int16) if planes.itemsize == 1 else planes, axis=1)

    # Level i starts at the value of quantile i / level_count, or at the next greater value.
    level_indices = xp.arange(level_count)
    pivots = xp.take_along_axis(sorted_values, level_indices * valid_counts // level_count, axis=1)
    less_counts = _find_partition_points(
        xp, sorted_values, valid_counts, lambda values: values < pivots
    )
    less_equal_counts = _find_partition_points(
        xp, sorted_values, valid_counts, lambda values: values <= pivots
    )
    pivot_levels = level_count * (less_counts + less_equal_counts) // (2 * valid_counts)
    predecessors = xp.take_along_axis(sorted_values, xp.maximum(less_counts - 1, 0), axis=1)
    thresholds = xp.where(pivot_levels >= level_indices, predecessors, pivots)
    thresholds = thresholds[:, 1:].astype(planes.dtype)
    return ThresholdTable(xp.ascontiguousarray(thresholds), pivot_levels[:, 0].astype(np.uint8))


def _find_partition_points(
    xp: Any, sorted_values: Array, valid_counts: Array, predicate: Any
) -> Array:
    """Count the values that satisfy `predicate` among the first `valid_counts` of each row.

    `predicate` must be true only for a prefix of each row of `sorted_values`.
    """
    counts = xp.zeros((len(sorted_values), 1), np.int64)
    for power in reversed(range(sorted_values.shape[1].bit_length())):
        candidate_counts = xp.minimum(counts + (1 << power), valid_counts)
        counts = xp.where(
            predicate(xp.take_along_axis(sorted_values, candidate_counts - 1, axis=1)),
            candidate_counts,
            counts,
        )
    return counts
