"""Quantization of pixels to planes of gray levels.

CUDA implementation: kernels/quantization/quantization.cu and validity.cu.

The loops write a (tiles, planes per tile, area) array `out`, of which they fill the first
`source.offsets.shape[1]` planes of each tile.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes, ThresholdTable
from gputex.backends.numpy.box_filter import apply_box_filter as apply_box_filter
from gputex.backends.numpy.compiler import as_read_only, compile_inline
from gputex.backends.numpy.plane_ranges import fit_uniform_bins as fit_uniform_bins
from gputex.backends.protocols.equalization import compute_thresholds_by_sorting
from gputex.backends.protocols.quantization import QuantizationParameters, flatten_pixels

_BLOCK_SIZE = 1024


class _PlaneSource(NamedTuple):
    """Pixel i of plane (tile, index) is ``pixels[offsets[tile, index] + i * stride]``."""

    pixels: Array
    offsets: Array
    stride: int


def quantize_planes(
    pixels: Array,
    valid: Array | None,
    quantizer: QuantizationParameters,
    channels: tuple[int, ...] | None,
    opponent_flags: Collection[bool],
) -> dict[bool, QuantizedPlanes]:
    tile_count, channel_count, row_count, column_count = pixels.shape
    area, flat_pixels = row_count * column_count, flatten_pixels(np, pixels)
    stride = flat_pixels.shape[2]
    channel_offsets = np.array(channels or range(channel_count)) * (area if stride == 1 else 1)
    offsets = np.arange(0, pixels.size, channel_count * area)[:, None] + channel_offsets
    source = _PlaneSource(as_read_only(flat_pixels.ravel()), offsets, stride)
    if channels and valid is not None:
        valid = valid.take(channels, axis=1)
    selected_count = len(channel_offsets)
    planes_per_tile = 2 * selected_count - 1 if True in opponent_flags else selected_count
    levels = np.empty((tile_count, planes_per_tile, area), np.uint8)
    if quantizer.threshold_table is not None:
        _quantize_by_thresholds(source, quantizer.threshold_table, levels)
    elif quantizer.ranges is not None:
        buffer = np.empty(_BLOCK_SIZE, pixels.dtype)
        _quantize_uniform(source, quantizer.ranges, quantizer.level_count, buffer, levels)
    else:
        _scale_bytes(source, quantizer.level_count, levels)

    shape, results = (-1, row_count, column_count), {}
    if False in opponent_flags:
        plain_levels = np.ascontiguousarray(levels[:, :selected_count]).reshape(shape)
        results[False] = QuantizedPlanes(
            plain_levels, None if valid is None else valid.reshape(shape)
        )
    if True in opponent_flags:
        _fill_opponent_planes(levels, quantizer.level_count)
        if valid is not None:
            valid = np.concatenate([valid, valid[:, :-1] & valid[:, 1:]], axis=1).reshape(shape)
        results[True] = QuantizedPlanes(levels.reshape(shape), valid)
    return results


def compute_equalizing_thresholds(
    planes: Array, valid: Array | None, level_count: int
) -> ThresholdTable:
    return compute_thresholds_by_sorting(np, planes, valid, level_count)


def compute_validity(pixels: Array, mask: Array | None) -> Array | None:
    valid = np.isfinite(pixels) if pixels.dtype.kind == "f" else None
    if mask is not None:
        valid = mask != 0 if valid is None else valid & (mask != 0)
    if valid is None or valid.all():
        return None
    return np.ascontiguousarray(np.broadcast_to(valid, pixels.shape))


def _quantize_by_thresholds(
    source: _PlaneSource, threshold_table: ThresholdTable, out: Array
) -> None:
    dtype, row_count = source.pixels.dtype, len(threshold_table.min_levels)
    buffers = np.empty(_BLOCK_SIZE, dtype), np.empty(_BLOCK_SIZE, np.uint32)
    search_arguments = (
        _pad_thresholds(threshold_table.thresholds),
        as_read_only(threshold_table.min_levels),
        *buffers,
    )
    value_count = 1 << 8 * dtype.itemsize
    if 4 * value_count * row_count > source.offsets.size * out.shape[2]:
        _search_thresholds(source, *search_arguments, out)
        return
    # The dtype has fewer values than there are pixels, so a lookup table is faster.
    unsigned_dtype = np.dtype(f"u{dtype.itemsize}")
    all_values = as_read_only(np.arange(value_count, dtype=unsigned_dtype).view(dtype))
    tables = np.empty((1, row_count, value_count), np.uint8)
    table_source = _PlaneSource(all_values, np.zeros((1, row_count), np.int64), 1)
    _search_thresholds(table_source, *search_arguments, tables)
    _look_up_levels(source._replace(pixels=source.pixels.view(unsigned_dtype)), tables[0], out)


def _pad_thresholds(thresholds: np.ndarray) -> np.ndarray:
    """Pad each row to a power of two with the maximum of the dtype."""
    row_count, threshold_count = thresholds.shape
    maximum = np.inf if thresholds.dtype.kind == "f" else np.iinfo(thresholds.dtype).max
    padded = np.full((row_count, 1 << threshold_count.bit_length()), maximum, thresholds.dtype)
    padded[:, :threshold_count] = thresholds
    return padded


@compile_inline
def _copy_strided(values: Array, stride: int, out: Array) -> None:
    # LLVM vectorizes only constant strides.
    if stride == 1:
        for i in range(len(out)):
            out[i] = values[i]
    elif stride == 3:
        for i in range(len(out)):
            out[i] = values[np.uint64(3 * i)]
    else:
        for i in range(len(out)):
            out[i] = values[np.uint64(stride * i)]


@compile_inline
def _scale_bytes(source: _PlaneSource, level_count: int, out: Array) -> None:
    pixels, offsets, stride = source
    for tile in range(len(offsets)):
        for index in range(offsets.shape[1]):
            target = out[tile, index]
            _copy_strided(pixels[offsets[tile, index] :], stride, target)
            if level_count < 256:
                for i in range(len(target)):
                    target[i] = np.uint16(target[i] * np.uint8(level_count)) >> 8


@compile_inline
def _quantize_uniform(
    source: _PlaneSource, ranges: Array, level_count: int, buffer: Array, out: Array
) -> None:
    pixels, offsets, stride = source
    for plane in range(offsets.size):
        tile, index = divmod(plane, offsets.shape[1])
        low, high = ranges[plane % len(ranges), 0], ranges[plane % len(ranges), 1]
        width = high - low if high > low else np.inf
        for start in range(0, out.shape[2], _BLOCK_SIZE):
            target = out[tile, index, start : start + _BLOCK_SIZE]
            values = pixels[offsets[tile, index] + start * stride :]
            if stride > 1:
                _copy_strided(values, stride, buffer[: len(target)])
                values = buffer
            for i in range(len(target)):
                level = (np.float64(values[i]) - low) * level_count / width
                target[i] = np.int32(min(level, level_count - 1.0) if level > 0 else 0.0)


@compile_inline
def _search_thresholds(
    source: _PlaneSource,
    thresholds: Array,
    minimum_levels: Array,
    value_buffer: Array,
    level_buffer: Array,
    out: Array,
) -> None:
    pixels, offsets, stride = source
    for plane in range(offsets.size):
        (tile, index), row = divmod(plane, offsets.shape[1]), plane % len(thresholds)
        minimum_level = minimum_levels[row]
        for start in range(0, out.shape[2], _BLOCK_SIZE):
            target = out[tile, index, start : start + _BLOCK_SIZE]
            values = value_buffer[: len(target)]
            _copy_strided(pixels[offsets[tile, index] + start * stride :], stride, values)
            _bisect_values(values, thresholds[row], level_buffer)
            for i in range(len(target)):
                target[i] = max(level_buffer[i], minimum_level)


@compile_inline
def _bisect_values(values: Array, thresholds: Array, levels: Array) -> None:
    """Run a branchless binary search for all `values` in lockstep, so that their loads overlap."""
    for i in range(len(values)):
        levels[i] = 0
    step = len(thresholds) // 2
    while step:
        candidates = thresholds[step - 1 :]
        for i in range(len(values)):
            levels[i] += step * (candidates[levels[i]] < values[i])
        step //= 2


@compile_inline
def _look_up_levels(source: _PlaneSource, tables: Array, out: Array) -> None:
    pixels, offsets, stride = source
    for plane in range(offsets.size):
        tile, index = divmod(plane, offsets.shape[1])
        values, target = pixels[offsets[tile, index] :], out[tile, index]
        table = tables[plane % len(tables)]
        for i in range(len(target)):
            target[i] = table[values[np.uint64(i * stride)]]


@compile_inline
def _fill_opponent_planes(levels: Array, level_count: int) -> None:
    """Compute the last n - 1 of the 2 * n - 1 planes of each tile from the first n."""
    channel_count = (levels.shape[1] + 1) // 2
    middle, minimum, maximum = np.int16(level_count // 2), np.int16(0), np.int16(level_count - 1)
    for tile in range(len(levels)):
        for index in range(channel_count - 1):
            first, second = levels[tile, index], levels[tile, index + 1]
            target = levels[tile, channel_count + index]
            for i in range(len(target)):
                difference = np.int16(np.int16(first[i]) - np.int16(second[i]) + middle)
                target[i] = min(max(difference, minimum), maximum)
