"""Haralick features from sums over pairs, for tiles and windows.

CUDA implementation: kernels/haralick/pair_statistics.cuh.

A sum buffer has one column for each of BUFFER_WIDTH tiles or windows, and one row for each sum and
each feature. The row stride is constant, so every loop in this module is vectorized.
"""

import math
from collections import namedtuple
from typing import Any, cast

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline
from gputex.backends.protocols.pair_config import (
    FEATURES,
    FRACTIONAL_SUMS,
    LINEAR_SUMS,
    FeaturePlan,
    RequiredSums,
)

_VALUES_PER_CACHE_LINE = 8  # float64 values in a cache line
BUFFER_WIDTH = 128
BUFFER_PITCH = (
    BUFFER_WIDTH + _VALUES_PER_CACHE_LINE
)  # a power of two would cause cache set conflicts

_ROW_NAMES = (
    "pair_count",
    *(str(flag.name).lower() for flag in LINEAR_SUMS),  # powers are those of a + b - pivot
    "pivot",
    # For counts n with total N, information is N log N - sum(n log n) and squares is sum(n * n).
    *("sum_information", "sum_squares", "absolute_information", "absolute_squares"),
    *("signed_information", "signed_squares"),
    # The folded matrix's cell {a, b} counts both (a, b) and (b, a). Its diagonal counts twice in
    # the squares and in max_count.
    *("cell_information", "cell_squares", "marginal_information", "marginal_squares", "max_count"),
    *FEATURES,
    *("inverse_count", "inverse_direction_count", "combined", "minimum"),
)
SumRow: Any = cast(Any, namedtuple)("SumRow", _ROW_NAMES)(
    *range(0, len(_ROW_NAMES) * BUFFER_PITCH, BUFFER_PITCH)
)
"""The offset of each row in a sum buffer, as constants that Numba can fold."""

_N_LOG_N = np.arange(4096) * np.log2(np.arange(4096).clip(1))


def create_sum_buffers(table_count: int) -> np.ndarray:
    size = table_count * len(_ROW_NAMES) * BUFFER_PITCH
    memory = np.zeros(size + _VALUES_PER_CACHE_LINE)
    # Align the buffers, so that no vector load crosses a cache line.
    start = -memory.ctypes.data // memory.itemsize % _VALUES_PER_CACHE_LINE
    return memory[start : start + size].reshape(table_count, -1)


def get_output_rows(plan: FeaturePlan) -> np.ndarray:
    """Return the row offset of each output of `plan`, and whether the output is a range."""
    return np.array([(getattr(SumRow, name), is_range) for name, is_range in plan.outputs])


@compile_inline
def compute_n_log_n(n: int) -> float:
    return _N_LOG_N[np.uint64(n)] if n < len(_N_LOG_N) else n * math.log2(n)


@compile_inline
def compute_features(sum_buffers: Array, item_count: int, computed_sums: int) -> None:
    """Compute the features of one group of directions. They are undefined for an empty table."""
    first_buffer = sum_buffers[0]
    for i in range(item_count):
        first_buffer[SumRow.inverse_direction_count + i] = 0
    for table in range(len(sum_buffers)):
        buffer = sum_buffers[table]
        for i in range(item_count):
            buffer[SumRow.inverse_count + i] = 1 / buffer[SumRow.pair_count + i]
        for i in range(item_count):
            first_buffer[SumRow.inverse_direction_count + i] += buffer[SumRow.pair_count + i] > 0
        _compute_moment_features(buffer, item_count)
        if computed_sums & RequiredSums.THIRD.value:
            _compute_shape_features(buffer, item_count)
        if computed_sums & FRACTIONAL_SUMS:
            _compute_weighted_features(buffer, item_count)
        if computed_sums & (
            RequiredSums.SUM_HISTOGRAM.value | RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM.value
        ):
            _compute_histogram_features(buffer, item_count)
        if computed_sums & RequiredSums.MATRIX.value:
            _compute_matrix_features(buffer, item_count)
        if computed_sums & RequiredSums.MARGINAL.value:
            _compute_information_features(buffer, item_count)
    for i in range(item_count):
        direction_count = first_buffer[SumRow.inverse_direction_count + i]
        first_buffer[SumRow.inverse_direction_count + i] = (
            1 / direction_count if direction_count else np.nan
        )


@compile_inline
def combine_directions(sum_buffers: Array, item_count: int, output: Array) -> None:
    """Write the mean or range of `output` over nonempty tables to the first buffer's `combined`."""
    first_buffer, is_range = sum_buffers[0], output[1]
    for i in range(item_count):
        first_buffer[SumRow.combined + i] = -np.inf if is_range else 0.0
    for i in range(item_count if is_range else 0):
        first_buffer[SumRow.minimum + i] = np.inf
    for table in range(len(sum_buffers)):
        values = sum_buffers[table, output[0] :]
        pair_counts = sum_buffers[table, SumRow.pair_count :]
        if is_range:
            for i in range(item_count):
                if pair_counts[i]:
                    first_buffer[SumRow.combined + i] = max(
                        first_buffer[SumRow.combined + i], values[i]
                    )
                    first_buffer[SumRow.minimum + i] = min(
                        first_buffer[SumRow.minimum + i], values[i]
                    )
        else:
            for i in range(item_count):
                value = values[i]
                first_buffer[SumRow.combined + i] += value if pair_counts[i] else 0.0
    for i in range(item_count):
        combined = first_buffer[SumRow.combined + i]
        inverse_count = first_buffer[SumRow.inverse_direction_count + i]
        value_range = combined - first_buffer[SumRow.minimum + i] if inverse_count > 0 else np.nan
        first_buffer[SumRow.combined + i] = value_range if is_range else combined * inverse_count


@compile_inline
def _compute_moment_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        inverse_count = buffer[SumRow.inverse_count + i]
        absolute_sum = buffer[SumRow.absolute_differences + i]
        square_sum = buffer[SumRow.squared_differences + i]
        m1 = buffer[SumRow.first + i] * inverse_count
        mean = (buffer[SumRow.pivot + i] + m1) / 2
        sum_variance = max(0.0, buffer[SumRow.second + i] * inverse_count - m1 * m1)
        variance = (sum_variance + square_sum * inverse_count) / 4
        covariance = (sum_variance - square_sum * inverse_count) / 4
        buffer[SumRow.mean + i] = mean
        buffer[SumRow.sum_average + i] = 2 * mean
        buffer[SumRow.sum_variance + i] = sum_variance
        buffer[SumRow.variance + i], buffer[SumRow.covariance + i] = variance, covariance
        buffer[SumRow.correlation + i] = covariance / variance if variance else 1.0
        buffer[SumRow.autocorrelation + i] = covariance + mean * mean
        buffer[SumRow.contrast + i] = square_sum * inverse_count
        buffer[SumRow.dissimilarity + i] = absolute_sum * inverse_count
        deviations = square_sum * buffer[SumRow.pair_count + i] - absolute_sum * absolute_sum
        buffer[SumRow.difference_variance + i] = (
            max(0.0, deviations) * inverse_count * inverse_count
        )


@compile_inline
def _compute_shape_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        inverse_count = buffer[SumRow.inverse_count + i]
        sum_variance = buffer[SumRow.sum_variance + i]
        m1 = buffer[SumRow.first + i] * inverse_count
        m2 = buffer[SumRow.second + i] * inverse_count
        m3 = buffer[SumRow.third + i] * inverse_count
        shade = m3 - m1 * (3 * m2 - 2 * m1 * m1)
        prominence = buffer[SumRow.fourth + i] * inverse_count - m1 * (
            4 * m3 - m1 * (6 * m2 - 3 * m1 * m1)
        )
        inverse_variance = 1 / sum_variance if sum_variance else 0.0
        buffer[SumRow.cluster_shade + i], buffer[SumRow.cluster_prominence + i] = shade, prominence
        buffer[SumRow.sum_skewness + i] = shade * inverse_variance * math.sqrt(inverse_variance)
        buffer[SumRow.sum_kurtosis + i] = prominence * inverse_variance * inverse_variance


@compile_inline
def _compute_weighted_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        inverse_count = buffer[SumRow.inverse_count + i]
        buffer[SumRow.inverse_variance + i] = buffer[SumRow.inverse_squares + i] * inverse_count
        buffer[SumRow.homogeneity + i] = buffer[SumRow.homogeneous + i] * inverse_count
        buffer[SumRow.inverse_difference + i] = buffer[SumRow.inverses + i] * inverse_count
        buffer[SumRow.idn + i] = buffer[SumRow.normalized + i] * inverse_count
        buffer[SumRow.idmn + i] = buffer[SumRow.normalized_squares + i] * inverse_count


@compile_inline
def _compute_histogram_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        inverse_count = buffer[SumRow.inverse_count + i]
        sum_information = max(0.0, buffer[SumRow.sum_information + i])
        buffer[SumRow.sum_entropy + i] = sum_information * inverse_count
        buffer[SumRow.difference_entropy + i] = (
            max(0.0, buffer[SumRow.absolute_information + i]) * inverse_count
        )
        buffer[SumRow.sdh_entropy + i] = (
            sum_information + max(0.0, buffer[SumRow.signed_information + i])
        ) * inverse_count
        buffer[SumRow.sdh_asm + i] = (
            buffer[SumRow.sum_squares + i] * buffer[SumRow.signed_squares + i] * inverse_count**4
        )


@compile_inline
def _compute_matrix_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        # An off-diagonal cell represents two cells of half its count, which adds 1 bit per pair.
        inverse_count = buffer[SumRow.inverse_count + i]
        unequal_count = buffer[SumRow.pair_count + i] - buffer[SumRow.equal + i]
        buffer[SumRow.entropy + i] = (
            max(0.0, buffer[SumRow.cell_information + i]) + unequal_count
        ) * inverse_count
        buffer[SumRow.asm + i] = asm = (
            buffer[SumRow.cell_squares + i] * inverse_count * inverse_count / 2
        )
        buffer[SumRow.energy + i] = math.sqrt(np.float32(asm))
        buffer[SumRow.max_probability + i] = buffer[SumRow.max_count + i] * inverse_count / 2


@compile_inline
def _compute_information_features(buffer: Array, item_count: int) -> None:
    for i in range(item_count):
        marginal_entropy = (
            max(0.0, buffer[SumRow.marginal_information + i]) * buffer[SumRow.inverse_count + i] / 2
        )
        mutual_information = max(0.0, 2 * marginal_entropy - buffer[SumRow.entropy + i])
        buffer[SumRow.imc1 + i] = (
            -mutual_information / marginal_entropy if mutual_information else 0.0
        )
        buffer[SumRow.imc2 + i] = math.sqrt(-math.expm1(-2 * mutual_information))
