"""Computes one gradient magnitude map per orientation.

CUDA implementation: kernels/edges/edge_maps.cuh.

Planes are padded and flattened, so that each stage is one long loop that the compiler vectorizes.
The results in the padding are discarded.
"""

from functools import cache

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import as_read_only, compile_inline, compile_kernel
from gputex.backends.protocols.edge_config import BORDER_WIDTH

_KEY_COUNT = 16 * 255 + 1
_LEVEL_COUNT = 64
_MAX_PAIRWISE_PIXELS = 150  # up to this size, pairwise comparison is faster than a histogram
_BLOCK_SIZE = 2048
_RECIPROCAL_BITS = 22  # exact for sums up to 20 * 252 and divisors up to 80


def equalize_histogram(pixels: Array) -> Array:
    out = np.empty(pixels.shape, np.uint8)
    _equalize_tiles(as_read_only(pixels), out)
    return out


def compute_gradients(levels: Array) -> Array:
    out = np.empty(levels.shape, np.uint16)
    _apply_gradient_templates(levels, out)
    return out


def count_orientations(levels: Array) -> Array:
    out = np.empty((len(levels), 4), np.int32)
    _count_orientations(compute_gradients(levels).reshape(len(levels), -1), out)
    return out


def smooth_gradients(gradients: Array, mask_width: int) -> Array:
    out = _allocate_maps(gradients, 8, np.uint8)
    _apply_smoothing_masks(gradients, _create_smoothing_masks(mask_width), out)
    return out


def apply_5x2_templates(levels: Array) -> Array:
    out = _allocate_maps(levels, 4, np.uint16)
    _correlate_5x2_templates(levels, out)
    return out


def _allocate_maps(planes: Array, orientation_count: int, dtype: type) -> Array:
    tile_count, row_count, column_count = planes.shape
    return np.empty(
        (
            tile_count,
            orientation_count,
            row_count + 2 * BORDER_WIDTH,
            column_count + 2 * BORDER_WIDTH,
        ),
        dtype,
    )


@cache
def _create_smoothing_masks(width: int) -> np.ndarray:
    """Return masks for 0, 45, 90 and 135 degrees: 2 on the edge and, at `width` 3, 1 next to it."""
    row_offsets, column_offsets = np.mgrid[-2:3, -2:3]
    distances = np.abs(
        [row_offsets, row_offsets + column_offsets, column_offsets, row_offsets - column_offsets]
    )
    return np.where(distances <= width // 2, 2 - distances, 0).astype(np.uint32)


@compile_inline
def _pad_plane(plane: Array, padded: Array, should_replicate: bool) -> None:
    row_count, column_count = plane.shape
    for row in range(row_count + 2 * BORDER_WIDTH):
        source, target = plane[min(max(row - BORDER_WIDTH, 0), row_count - 1)], padded[row]
        interior = target[BORDER_WIDTH:]
        should_copy = should_replicate or BORDER_WIDTH <= row < row_count + BORDER_WIDTH
        for column in range(column_count):
            interior[column] = source[column] if should_copy else 0
        for column in range(BORDER_WIDTH):
            target[column] = source[0] if should_replicate else 0
            interior[column_count + column] = source[column_count - 1] if should_replicate else 0


@compile_inline
def _clear_border(padded: Array) -> None:
    row_count, column_count = padded.shape
    for side in range(BORDER_WIDTH):
        for row in range(row_count):
            padded[row, side] = padded[row, column_count - 1 - side] = 0
        for column in range(column_count):
            padded[side, column] = padded[row_count - 1 - side, column] = 0


@compile_kernel
def _equalize_tiles(pixels: Array, out: Array) -> None:
    _, row_count, column_count = pixels.shape
    pitch = column_count + 2 * BORDER_WIDTH
    padded = np.empty((row_count + 2 * BORDER_WIDTH, pitch), np.uint8)
    keys = np.empty((row_count, pitch), np.uint16)
    flat_padded, flat_keys = padded.ravel()[pitch + 1 :], keys.ravel()
    above, middle, below = flat_padded, flat_padded[pitch:], flat_padded[2 * pitch :]
    table = np.empty(_KEY_COUNT, np.uint32)
    unpadded_keys = np.empty(row_count * column_count, np.uint16)
    ranks = np.empty(_MAX_PAIRWISE_PIXELS, np.uint16)
    for tile in range(len(pixels)):
        _pad_plane(pixels[tile], padded, True)
        for i in range(len(flat_keys)):
            outer_sum = (
                above[i] + above[i + 1] + above[i + 2] + below[i] + below[i + 1] + below[i + 2]
            )
            flat_keys[i] = outer_sum + middle[i] + np.uint16(8) * middle[i + 1] + middle[i + 2]
        for row in range(row_count):
            for column in range(column_count):
                unpadded_keys[row * column_count + column] = keys[row, column]
        if len(unpadded_keys) <= _MAX_PAIRWISE_PIXELS:
            _rank_keys_pairwise(unpadded_keys, ranks, out[tile].ravel())
        else:
            _rank_keys_by_histogram(unpadded_keys, table, out[tile].ravel())


@compile_inline
def _rank_keys_pairwise(keys: Array, ranks: Array, out: Array) -> None:
    for i in range(len(keys)):
        ranks[i] = 0
    for key in keys:
        for i in range(len(keys)):
            ranks[i] += np.uint16(key < keys[i]) + np.uint16(key <= keys[i])
    for i in range(len(keys)):
        out[i] = np.float32(ranks[i] * (_LEVEL_COUNT // 2)) / np.float32(len(keys))


@compile_inline
def _rank_keys_by_histogram(keys: Array, table: Array, out: Array) -> None:
    low = high = keys[0]
    for i in range(len(keys)):
        low, high = min(low, keys[i]), max(high, keys[i])
    histogram = table[low : high + 1]
    histogram[:] = 0
    for i in range(len(keys)):
        table[keys[i]] += 1
    cumulative_count = np.uint32(0)
    for key in range(len(histogram)):  # twice the midrank
        histogram[key], cumulative_count = (
            2 * cumulative_count + histogram[key],
            np.uint32(cumulative_count + histogram[key]),
        )
    for key in range(len(histogram)):
        histogram[key] = np.int32(
            np.float64(np.int32(histogram[key])) * (_LEVEL_COUNT // 2) / len(keys)
        )
    for i in range(len(keys)):
        out[i] = table[keys[i]]


@compile_kernel
def _apply_gradient_templates(levels: Array, out: Array) -> None:
    _, row_count, column_count = levels.shape
    pitch = column_count + 2 * BORDER_WIDTH
    padded = np.empty((row_count + 2 * BORDER_WIDTH, pitch), np.uint8)
    maxima = np.empty((row_count, pitch), np.uint16)
    flat_padded, flat_maxima = padded.ravel()[pitch + 1 :], maxima.ravel()
    above, middle, below = flat_padded, flat_padded[pitch:], flat_padded[2 * pitch :]
    for tile in range(len(levels)):
        _pad_plane(levels[tile], padded, True)
        for i in range(len(flat_maxima)):
            # Each template is a weighted sum of three of the four differences across the pixel.
            east = np.int16(middle[i + 2]) - middle[i]
            northeast = np.int16(above[i + 2]) - below[i]
            north = np.int16(above[i + 1]) - below[i + 1]
            northwest = np.int16(above[i]) - below[i + 2]
            flat_maxima[i] = max(
                _pack_max_response(northeast + 2 * north + northwest, 0),
                _pack_max_response(north + 2 * northwest - east, 1),
                _pack_max_response(northwest - 2 * east - northeast, 2),
                _pack_max_response(-east - 2 * northeast - north, 3),
            )
        for row in range(row_count):
            for column in range(column_count):
                out[tile, row, column] = maxima[row, column]


@compile_inline
def _pack_max_response(response: int, orientation: int) -> np.int16:
    """Return the packed maximum of template `orientation` and its negation, `orientation` + 4."""
    return max(np.int16(8 * response + 7 - orientation), np.int16(3 - orientation - 8 * response))


@compile_inline
def _count_orientations(gradients: Array, out: Array) -> None:
    for tile in range(len(gradients)):
        plane = gradients[tile]
        for orientation in range(4):
            count, orientation_code = np.int32(0), np.uint16(3 - orientation)
            for i in range(len(plane)):
                count = np.int32(count + ((plane[i] > 7) & (plane[i] & 3 == orientation_code)))
            out[tile, orientation] = count


@compile_kernel
def _apply_smoothing_masks(gradients: Array, masks: Array, out: Array) -> None:
    _, row_count, column_count = gradients.shape
    pitch = column_count + 2 * BORDER_WIDTH
    padded = np.empty((row_count + 2 * BORDER_WIDTH, pitch), np.uint16)
    # Opposite orientations share a mask, so they are smoothed in the two halves of one word.
    flat_padded = padded.ravel()
    packed_pairs = np.empty(padded.size, np.uint32)
    sums = np.empty(_BLOCK_SIZE, np.uint32)
    interior_start = BORDER_WIDTH * (pitch + 1)
    interior_end = padded.size - BORDER_WIDTH * (pitch + 1)
    for tile in range(len(gradients)):
        _pad_plane(gradients[tile], padded, False)
        for orientation in range(4):
            forward_code, backward_code = np.uint16(7 - orientation), np.uint16(3 - orientation)
            for i in range(len(flat_padded)):
                magnitude, code = np.uint32(flat_padded[i] >> 3), np.uint16(flat_padded[i] & 7)
                packed_pairs[i] = magnitude * (code == forward_code) + (magnitude << 16) * (
                    code == backward_code
                )
            reciprocal = np.uint32(
                (1 << _RECIPROCAL_BITS) // (4 * np.int64(masks[orientation].sum())) + 1
            )
            for start in range(interior_start, interior_end, _BLOCK_SIZE):
                block_sums = sums[: min(_BLOCK_SIZE, interior_end - start)]
                _correlate_mask(
                    packed_pairs[start - interior_start :], pitch, masks[orientation], block_sums
                )
                _divide_sums(block_sums, 0, reciprocal, out[tile, orientation].ravel()[start:])
                _divide_sums(block_sums, 16, reciprocal, out[tile, orientation + 4].ravel()[start:])
            _clear_border(out[tile, orientation])
            _clear_border(out[tile, orientation + 4])


@compile_inline
def _correlate_mask(values: Array, pitch: int, mask: Array, sums: Array) -> None:
    for i in range(len(sums)):
        sums[i] = 0
    for row in range(5):
        weights, source = mask[row], values[row * pitch :]
        a, b, c, d, e = weights[0], weights[1], weights[2], weights[3], weights[4]
        if a | b | c | d | e:
            for i in range(len(sums)):
                partial_sum = a * source[i] + b * source[i + 1] + c * source[i + 2]
                sums[i] += partial_sum + d * source[i + 3] + e * source[i + 4]


@compile_inline
def _divide_sums(sums: Array, shift: int, reciprocal: int, out: Array) -> None:
    for i in range(len(sums)):
        half_word = np.uint16(sums[i] >> 16 if shift else sums[i])
        out[i] = np.uint32(half_word * reciprocal) >> _RECIPROCAL_BITS


@compile_kernel
def _correlate_5x2_templates(levels: Array, out: Array) -> None:
    _, row_count, column_count = levels.shape
    pitch = column_count + 2 * BORDER_WIDTH
    padded = np.empty((row_count + 2 * BORDER_WIDTH, pitch), np.uint8)
    line_sums = np.zeros(out[0, 0].size, np.int16)
    flat_padded, interior_start = padded.ravel(), BORDER_WIDTH * (pitch + 1)
    for tile in range(len(levels)):
        _pad_plane(levels[tile], padded, True)
        for orientation, (tangent_step, normal_step) in enumerate(
            ((1, pitch), (pitch, 1), (1, -pitch), (pitch, -1))
        ):
            sums = line_sums[2 * tangent_step : len(line_sums) - 2 * tangent_step]
            a = flat_padded[tangent_step:]
            b = flat_padded[2 * tangent_step :]
            c = flat_padded[3 * tangent_step :]
            d = flat_padded[4 * tangent_step :]
            for i in range(len(sums)):
                sums[i] = flat_padded[i] + a[i] + b[i] + c[i] + d[i]
            center_sums = line_sums[interior_start:-interior_start]
            adjacent_sums = line_sums[interior_start + normal_step :]
            target = out[tile, orientation].ravel()[interior_start:]
            for i in range(len(center_sums)):
                target[i] = max(center_sums[i] - adjacent_sums[i], 0)
            _clear_border(out[tile, orientation])
