"""Laws' statistics of tiles. CUDA implementation: kernels/laws/laws.cu.

Each block of rows is filtered vertically once per vector, and each result horizontally once per
vector, while it is still in the cache.
"""

import math

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes, Vectors
from gputex.backends.numpy.compiler import compile_inline, compile_kernel, compile_reduction
from gputex.backends.numpy.pair_counting import flatten_planes
from gputex.backends.protocols.laws_statistics import LAWS_STATISTIC_COUNT, LawsStatistic

_BLOCK_SIZE = 4096


def compute_laws_features(
    planes: QuantizedPlanes, vectors: Vectors, statistics: tuple[int, ...]
) -> Array:
    plane_count, row_count, column_count = planes.pixels.shape
    out = np.full((plane_count, len(vectors) ** 2, LAWS_STATISTIC_COUNT), np.nan, np.float32)
    if min(row_count, column_count) >= len(vectors):
        _compute_plane_statistics(
            *flatten_planes(planes), row_count, column_count, np.array(vectors, np.float32), out
        )
    return out.take(statistics, axis=2)


@compile_kernel
def _compute_plane_statistics(
    pixels: Array, valid: Array, row_count: int, column_count: int, vectors: Array, out: Array
) -> None:
    mask_size, rows_per_block = len(vectors), max(1, _BLOCK_SIZE // column_count)
    # Integers up to 2 ** 24 are exact in float32.
    buffers = np.zeros((4, rows_per_block * column_count + mask_size), np.float32)
    filtered, responses, in_bounds, weights = buffers[0], buffers[1], buffers[2], buffers[3]
    for i in range(rows_per_block * column_count):
        weights[i] = in_bounds[i] = i % column_count <= column_count - mask_size
    pivots, sums = np.empty(mask_size * mask_size), np.empty((mask_size * mask_size, 5))
    for plane in range(len(pixels)):
        sums[:], response_count = 0, 0.0
        for top in range(0, row_count - mask_size + 1, rows_per_block):
            length = min(rows_per_block, row_count - mask_size + 1 - top) * column_count
            if valid.shape[1]:
                _mark_valid_responses(
                    valid[plane, top * column_count :],
                    column_count,
                    mask_size,
                    in_bounds[:length],
                    filtered,
                    weights,
                )
            block_response_count, first_valid = _sum_values(weights[:length]), 0
            while block_response_count and not weights[first_valid]:
                first_valid += 1
            for vertical_index in range(mask_size if block_response_count else 0):
                _correlate_vector(
                    pixels[plane, top * column_count :],
                    column_count,
                    vectors[vertical_index],
                    filtered[:length],
                )
                for horizontal_index in range(mask_size):
                    _correlate_vector(
                        filtered, np.int64(1), vectors[horizontal_index], responses[:length]
                    )
                    mask_index = vertical_index * mask_size + horizontal_index
                    if not response_count:  # centering on one response limits cancellation
                        pivots[mask_index] = responses[first_valid]
                    _accumulate_powers(
                        responses[:length], weights, pivots[mask_index], sums[mask_index]
                    )
            response_count += block_response_count
        for mask_index in range(mask_size * mask_size if response_count else 0):
            compute_statistics(
                sums[mask_index], pivots[mask_index], response_count, out[plane, mask_index]
            )


@compile_inline
def _mark_valid_responses(
    valid: Array,
    column_count: int,
    mask_size: int,
    in_bounds: Array,
    column_valid: Array,
    weights: Array,
) -> None:
    """Set `weights` to 1 where the mask covers only valid pixels, and to 0 elsewhere."""
    for i in range(len(in_bounds)):
        column_valid[i], weights[i] = 1, in_bounds[i]
    for shift in range(mask_size):
        source = valid[shift * column_count :]
        for i in range(len(in_bounds)):
            column_valid[i] *= np.float32(source[i])
    for shift in range(mask_size):
        shifted = column_valid[shift:]
        for i in range(len(in_bounds)):
            weights[i] *= shifted[i]


@compile_inline
def _correlate_vector(source: Array, stride: int, vector: Array, out: Array) -> None:
    a, b, c = source, source[stride:], source[2 * stride :]
    u, v, w = vector[0], vector[1], vector[2]
    for i in range(len(out)):
        out[i] = u * np.float32(a[i]) + v * np.float32(b[i]) + w * np.float32(c[i])
    if len(vector) == 5:
        a, b, u, v = source[3 * stride :], source[4 * stride :], vector[3], vector[4]
        for i in range(len(out)):
            out[i] += u * np.float32(a[i]) + v * np.float32(b[i])


@compile_reduction
def _sum_values(values: Array) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i]
    return total


@compile_reduction
def _accumulate_powers(responses: Array, weights: Array, pivot: float, sums: Array) -> None:
    s1 = s2 = s3 = s4 = absolute_sum = 0.0
    float32_pivot = np.float32(pivot)
    for i in range(len(responses)):
        x = np.float64((responses[i] - float32_pivot) * weights[i])
        square = x * x
        s1, s2 = s1 + x, s2 + square
        s3, s4 = s3 + square * x, s4 + square * square
        absolute_sum += abs(responses[i]) * weights[i]
    for index, total in enumerate((s1, s2, s3, s4, absolute_sum)):
        sums[index] += total


@compile_inline
def compute_statistics(sums: Array, pivot: float, response_count: float, out: Array) -> None:
    m1 = sums[0] / response_count
    m2 = sums[1] / response_count
    m3 = sums[2] / response_count
    m4 = sums[3] / response_count
    variance = max(0.0, m2 - m1 * m1)
    third_moment = m3 - m1 * (3 * m2 - 2 * m1 * m1)
    fourth_moment = m4 - m1 * (4 * m3 - m1 * (6 * m2 - 3 * m1 * m1))
    out[LawsStatistic.MEAN.value] = pivot + m1
    out[LawsStatistic.STD.value] = math.sqrt(variance)
    out[LawsStatistic.MEAN_ABS.value] = sums[4] / response_count
    out[LawsStatistic.SKEWNESS.value] = (
        third_moment / variance / math.sqrt(variance) if variance else 0.0
    )
    out[LawsStatistic.KURTOSIS.value] = fourth_moment / variance / variance if variance else 0.0
