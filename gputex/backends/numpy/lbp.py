"""Local binary patterns. CUDA implementation: kernels/lbp/lbp.cu.

A flattened plane is processed in blocks, with one vectorized pass over the block for each point.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy import sliding_window
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.pair_counting import flatten_planes
from gputex.backends.numpy.sliding_window import SlidingWindowState
from gputex.backends.protocols.lbp import METHODS, WINDOW_COUNT_BITS, LbpConfig
from gputex.backends.protocols.sliding_window import INVALID_LEVEL, WindowGrid

_DEFAULT, _ROR, _UNIFORM, _NRI_UNIFORM = range(len(METHODS))
_BLOCK_SIZE = 2048
_REPLICA_COUNT = 4  # consecutive pixels use separate histograms, so equal bins do not stall
_LOW_BITS = 17  # a weight is split at this bit, so that both partial sums fit in int32
_BINS_PER_WORD = 64 // WINDOW_COUNT_BITS - 1  # the lowest field is the total

type _TapValues = tuple[np.int32, np.int32, np.int32, np.int32]


class _KernelArguments(NamedTuple):
    """An LbpConfig for planes of one width, in types that Numba supports."""

    tap_offsets: Array  # (point_count, 4), in a flattened plane
    weights: Array  # (point_count, 4)
    margins: tuple[int, int, int, int]
    column_count: int
    method: int
    rotation_bins: Array
    bin_count: int


def compute_lbp_bins(planes: QuantizedPlanes, config: LbpConfig) -> Array:
    pixels, valid = flatten_planes(planes)
    arguments = _create_kernel_arguments(config, planes.pixels.shape[2])
    out = np.empty(pixels.shape, np.uint32)
    for plane, bins in enumerate(out):
        _bin_plane(pixels[plane], valid[plane], arguments, bins)
    return out.view(np.int32).reshape(planes.pixels.shape)


def compute_lbp_features(planes: QuantizedPlanes, config: LbpConfig) -> Array:
    arguments = _create_kernel_arguments(config, planes.pixels.shape[2])
    out = np.empty((len(planes.pixels), arguments.bin_count), np.float32)
    _compute_histograms(*flatten_planes(planes), arguments, out)
    return out


def compute_lbp_maps(planes: QuantizedPlanes, config: LbpConfig, windows: WindowGrid) -> Array:
    state, (top, bottom, left, right) = sliding_window.create_window_state(windows), config.margins
    height, width = windows.height - top - bottom, windows.width - left - right
    shape = (len(planes.pixels), len(config.codes), windows.row_count, windows.column_count)
    out = np.empty(shape, np.float32)
    for plane, maps in enumerate(out):
        levels = sliding_window.pad_levels(planes, plane, state)
        padded = QuantizedPlanes(levels.astype(np.uint8)[None], levels[None] != INVALID_LEVEL)
        bins = compute_lbp_bins(padded, config).view(np.uint32).ravel()
        _compute_window_histograms(bins[top * state.pitch + left :], state, height, width, maps)
        sliding_window.mask_invalid_centers(levels, windows, maps)
    return out


@lru_cache(maxsize=64)
def _create_kernel_arguments(config: LbpConfig, column_count: int) -> _KernelArguments:
    return _KernelArguments(
        config.taps[..., 0] * column_count + config.taps[..., 1],
        config.taps[..., 2].copy(),
        config.margins,
        column_count,
        METHODS.index(config.method),
        config.rotation_bins,
        len(config.codes),
    )


@compile_kernel
def _compute_histograms(
    pixels: Array, valid: Array, arguments: _KernelArguments, out: Array
) -> None:
    area, bin_count = pixels.shape[1], arguments.bin_count
    bins = np.full(area + -area % _REPLICA_COUNT, bin_count, np.uint32)
    counts = np.empty((_REPLICA_COUNT, bin_count + 1), np.uint32)
    for plane in range(len(pixels)):
        _bin_plane(pixels[plane], valid[plane], arguments, bins[:area])
        counts[:] = 0
        for i in range(len(bins) // _REPLICA_COUNT):
            for replica in range(_REPLICA_COUNT):
                counts[replica, bins[_REPLICA_COUNT * i + replica]] += 1
        for replica in range(1, _REPLICA_COUNT):
            for index in range(bin_count + 1):
                counts[0, index] += counts[replica, index]
        code_count = np.float32(len(bins) - counts[0, bin_count])
        for index in range(bin_count):
            out[plane, index] = np.float32(counts[0, index]) / code_count


@compile_kernel
def _bin_plane(pixels: Array, valid: Array, arguments: _KernelArguments, bins: Array) -> None:
    """Write the bin of each pixel to `bins`, or `bin_count` if the pixel has no code."""
    (top, bottom, left, right), column_count = arguments.margins, arguments.column_count
    discard_bin = np.uint32(arguments.bin_count)
    first, end = top * column_count + left, len(pixels) - bottom * column_count - right
    if first >= end or left + right >= column_count:
        bins[:] = discard_bin
        return
    for start in range(first, end, _BLOCK_SIZE):
        block = bins[start : min(start + _BLOCK_SIZE, end)]
        for i in range(len(block)):
            block[i] = 0
        for point in range(len(arguments.weights)):
            offsets, weights = arguments.tap_offsets[point], arguments.weights[point]
            _set_point_bits(pixels, start, offsets, weights, np.uint32(1 << point), block)
        _convert_patterns_to_bins(arguments, block)
        if len(valid):
            _discard_invalid_pixels(valid, start, arguments.tap_offsets, discard_bin, block)
    bins[:first] = bins[end:] = discard_bin
    for column in range(-right, left):  # pixels whose taps wrap around to another row
        for index in range(column % column_count, len(bins), column_count):
            bins[np.uint64(index)] = discard_bin


@compile_inline
def _set_point_bits(
    pixels: Array, start: int, offsets: Array, weights: Array, bit: int, patterns: Array
) -> None:
    centers, taps0, taps1 = (
        pixels[start:],
        pixels[start + offsets[0] :],
        pixels[start + offsets[1] :],
    )
    taps2, taps3 = pixels[start + offsets[2] :], pixels[start + offsets[3] :]
    if weights[1] == weights[2] == 0:
        for i in range(len(patterns)):
            patterns[i] |= bit if taps0[i] >= centers[i] else np.uint32(0)
        return
    high_weights, low_weights = _split_weights(weights)
    for i in range(len(patterns)):
        center = np.int32(centers[i])
        differences = (
            np.subtract(np.int32(taps0[i]), center),
            np.subtract(np.int32(taps1[i]), center),
            np.subtract(np.int32(taps2[i]), center),
            np.subtract(np.int32(taps3[i]), center),
        )
        carry = np.right_shift(_sum_products(low_weights, differences), np.int32(_LOW_BITS))
        total = np.add(_sum_products(high_weights, differences), carry)
        patterns[i] |= bit if total >= 0 else np.uint32(0)


@compile_inline
def _split_weights(weights: Array) -> tuple[_TapValues, _TapValues]:
    """Return the bits of the four `weights` above and below _LOW_BITS."""
    high0, low0 = divmod(weights[0], 1 << _LOW_BITS)
    high1, low1 = divmod(weights[1], 1 << _LOW_BITS)
    high2, low2 = divmod(weights[2], 1 << _LOW_BITS)
    high3, low3 = divmod(weights[3], 1 << _LOW_BITS)
    return (
        (np.int32(high0), np.int32(high1), np.int32(high2), np.int32(high3)),
        (np.int32(low0), np.int32(low1), np.int32(low2), np.int32(low3)),
    )


@compile_inline
def _sum_products(weights: _TapValues, values: _TapValues) -> np.int32:
    """Return the dot product. Ufuncs vectorize in 32-bit lanes; Numba widens operators to int64."""
    return np.add(
        np.add(np.multiply(weights[0], values[0]), np.multiply(weights[1], values[1])),
        np.add(np.multiply(weights[2], values[2]), np.multiply(weights[3], values[3])),
    )


@compile_inline
def _convert_patterns_to_bins(arguments: _KernelArguments, patterns: Array) -> None:
    point_count, last_bin = len(arguments.weights), np.uint32(arguments.bin_count - 1)
    if arguments.method == _ROR:
        for i in range(len(patterns)):
            patterns[i] = arguments.rotation_bins[patterns[i]]
    elif arguments.method == _UNIFORM:
        for i in range(len(patterns)):
            starts, set_count = _find_run_starts(patterns[i], point_count), _count_bits(patterns[i])
            patterns[i] = last_bin if np.uint32(starts & starts - 1) else set_count
    elif arguments.method == _NRI_UNIFORM:
        for i in range(len(patterns)):
            starts, set_count = _find_run_starts(patterns[i], point_count), _count_bits(patterns[i])
            rotation = point_count - _count_bits(np.uint32(starts - 1)) if starts > 1 else 0
            code = np.uint32(1 + (set_count - 1) * point_count + rotation if set_count else 0)
            patterns[i] = last_bin if np.uint32(starts & starts - 1) else code


@compile_inline
def _find_run_starts(pattern: int, point_count: int) -> np.uint32:
    """Return the first bit of each circular run of set bits. A uniform pattern has at most one."""
    wrapped_bit = np.uint32(np.uint32(pattern & np.uint32(1 << point_count - 1)) != 0)
    return np.uint32(pattern & ~(pattern << 1 | wrapped_bit))


@compile_inline
def _count_bits(word: int) -> np.uint32:
    """Return the population count of a uint32, with operations that vectorize in 32-bit lanes."""
    pairs = np.uint32(word - (word >> 1 & 0x55555555))
    nibbles = np.uint32((pairs & 0x33333333) + (pairs >> 2 & 0x33333333))
    return np.uint32(np.uint32((nibbles + (nibbles >> 4) & 0x0F0F0F0F) * 0x01010101) >> 24)


@compile_inline
def _discard_invalid_pixels(
    valid: Array, start: int, tap_offsets: Array, discard_bin: int, bins: Array
) -> None:
    for offsets in tap_offsets:
        centers, taps0, taps1 = (
            valid[start:],
            valid[start + offsets[0] :],
            valid[start + offsets[1] :],
        )
        taps2, taps3 = valid[start + offsets[2] :], valid[start + offsets[3] :]
        for i in range(len(bins)):
            is_valid = centers[i] & taps0[i] & taps1[i] & taps2[i] & taps3[i]
            bins[i] = max(bins[i], np.uint32(0) if is_valid else discard_bin)


@compile_kernel
def _compute_window_histograms(
    bins: Array, state: SlidingWindowState, height: int, width: int, out: Array
) -> None:
    bin_count, row_count, column_count = out.shape
    terms, totals = np.zeros(bin_count + 1, np.int64), np.empty(column_count, np.int64)
    count_mask = (1 << WINDOW_COUNT_BITS) - 1
    for first_bin in range(0, bin_count, _BINS_PER_WORD):
        field_count = min(_BINS_PER_WORD, bin_count - first_bin)
        terms[:bin_count], totals[:] = 1, 0
        for field in range(field_count):
            terms[first_bin + field] += 1 << (field + 1) * WINDOW_COUNT_BITS
        for row in range(row_count):
            sliding_window.advance_sums(state, row, bins, height, width, terms, totals)
            for field in range(field_count):
                target, shift = out[first_bin + field, row], (field + 1) * WINDOW_COUNT_BITS
                for column in range(column_count):
                    count = np.float32(np.int32(totals[column] >> shift & count_mask))
                    target[column] = count / np.float32(np.int32(totals[column] & count_mask))
