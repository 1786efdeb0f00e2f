"""Laws' statistics of sliding windows.

CUDA implementation: kernels/laws/window_laws.cu, which documents the running sums.
"""

from functools import cache

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes, Vectors
from gputex.backends.numpy import sliding_window
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.laws.tile_features import compute_statistics
from gputex.backends.numpy.sliding_window import SlidingWindowState
from gputex.backends.protocols.laws_statistics import LAWS_STATISTIC_COUNT
from gputex.backends.protocols.sliding_window import (
    COARSE_BITS,
    COUNT_BITS,
    INVALID_LEVEL,
    WindowGrid,
    count_laws_words,
)

_LEVEL_OFFSET = 128  # subtracted from every level, so that |response| < _MAX_RESPONSE
_MAX_RESPONSE = 1 << 15
_DISCARD_BIN = 2 * _MAX_RESPONSE


def compute_laws_maps(
    planes: QuantizedPlanes, vectors: Vectors, statistics: tuple[int, ...], windows: WindowGrid
) -> Array:
    state = sliding_window.create_window_state(windows)
    shape = (windows.row_count, windows.column_count)
    out = np.empty((len(planes.pixels), len(vectors) ** 2, len(statistics), *shape), np.float32)
    masks = [
        np.array([vertical, horizontal], np.int32) for vertical in vectors for horizontal in vectors
    ]
    for plane, maps in enumerate(out):
        levels = sliding_window.pad_levels(planes, plane, state)
        for mask, mask_maps in zip(masks, maps, strict=True):
            bias = _LEVEL_OFFSET * int(mask.sum(axis=1).prod())
            terms = _create_term_tables(bias)[: count_laws_words(statistics)]
            _compute_mask_maps(
                levels.ravel(), state, mask, bias, terms, np.array(statistics), mask_maps
            )
        sliding_window.mask_invalid_centers(levels, windows, maps)
    return out.reshape(len(out), -1, *shape)


@cache
def _create_term_tables(bias: int) -> np.ndarray:
    x = np.arange(-_MAX_RESPONSE, _MAX_RESPONSE)
    words = [1 + (abs(x + bias) << COUNT_BITS), x, x**2, x**3, x**4, x**4 >> COARSE_BITS]
    return np.pad(words, [(0, 0), (0, 1)])


@compile_kernel
def _compute_mask_maps(
    levels: Array,
    state: SlidingWindowState,
    mask: Array,
    bias: int,
    terms: Array,
    statistics: Array,
    out: Array,
) -> None:
    mask_size, (_, row_count, column_count) = mask.shape[1], out.shape
    column_responses, responses = np.zeros(len(levels), np.int32), np.zeros(len(levels), np.int32)
    column_flags, bins = np.zeros(len(levels), np.uint16), np.zeros(len(levels), np.uint32)
    for k in range(mask_size):
        source, weight = levels[k * state.pitch :], mask[0, k]
        for i in range(len(source)):
            column_responses[i] += weight * np.int32(source[i])
            column_flags[i] |= source[i]
    for k in range(mask_size):
        filtered, flags, weight = column_responses[k:], column_flags[k:], mask[1, k]
        for i in range(len(filtered)):
            responses[i] += weight * filtered[i]
            bins[i] |= flags[i]
    for i in range(len(bins)):
        bins[i] = _DISCARD_BIN if bins[i] & INVALID_LEVEL else responses[i] - bias + _MAX_RESPONSE

    totals, sums = np.zeros((6, column_count), np.int64), np.empty(5)
    all_statistics = np.empty(LAWS_STATISTIC_COUNT, np.float32)
    height, width = state.windows.height - mask_size + 1, state.windows.width - mask_size + 1
    for row in range(row_count):
        for word in range(len(terms)):
            sliding_window.advance_sums(state, row, bins, height, width, terms[word], totals[word])
        _compute_row_statistics(totals, bias, statistics, sums, all_statistics, out, row)


@compile_inline
def _compute_row_statistics(
    totals: Array,
    bias: int,
    statistics: Array,
    sums: Array,
    all_statistics: Array,
    out: Array,
    row: int,
) -> None:
    for column in range(totals.shape[1]):
        n = totals[0, column] & ((1 << COUNT_BITS) - 1)
        absolute_sum = totals[0, column] >> COUNT_BITS
        s1, s2, s3 = totals[1, column], totals[2, column], totals[3, column]
        pivot = np.int64(np.rint(s1 / max(n, 1)))
        sums[0], sums[1], sums[2], sums[3] = sliding_window.center_power_sums(
            n, s1, s2, s3, totals[4, column], pivot
        )
        float_pivot = float(pivot)
        coarse_s4 = totals[5, column] * float(1 << COARSE_BITS)
        coarse_s4 -= float_pivot * (
            4.0 * s3 - float_pivot * (6.0 * s2 - float_pivot * (4.0 * s1 - float_pivot * n))
        )
        sums[3], sums[4] = coarse_s4 if coarse_s4 > 2.0**62 else sums[3], absolute_sum
        compute_statistics(sums, float_pivot + bias, float(n), all_statistics)
        for index in range(len(statistics)):
            out[index, row, column] = all_statistics[statistics[index]] if n else np.nan
