"""Counts the pixels that two dilated segments cover, with bitsets.

CUDA implementation: kernels/edges/edge_patterns.cu and kernels/edges/edge_cooccurrence.cu.

Each plane has two bitsets: the pixels covered by at least one segment, and by at least two. They
are indexed by (word, row), so that the rows of a structuring element are contiguous. They are
padded by one word on the left and right, and by the largest generation above and below.
"""

from functools import lru_cache

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import count_set_bits
from gputex.backends.numpy.edges.segments import locate_pixels
from gputex.backends.protocols.edge_config import (
    WORD_BITS,
    EdgeMethod,
    Segments,
    create_structuring_elements,
)


def count_cooccurrences(
    edges: Array,
    column_count: int,
    segments: Segments,
    method: EdgeMethod,
    generations: tuple[int, ...],
) -> Array:
    tile_count, orientation_count, row_count, words_per_row = edges.shape
    out = np.zeros((tile_count, len(generations), method.pair_count), np.int32)
    padded_shape = (orientation_count, words_per_row + 2, row_count + 2 * max(generations))
    rows, columns, _ = locate_pixels(edges, segments)
    _count_overlaps(
        rows,
        columns,
        segments.segment_indices,
        segments.plane_offsets,
        _create_element_masks(method, generations),
        np.array(generations),
        column_count,
        np.empty(padded_shape, np.uint64),
        np.empty(padded_shape, np.uint64),
        out,
    )
    return out


@lru_cache(maxsize=16)
def _create_element_masks(method: EdgeMethod, generations: tuple[int, ...]) -> Array:
    """Return the (generations, orientations, 64, 2, rows) words of each element at each shift.

    At shift s, the column offset -generation is at bit s of the first of the two words.
    """
    intervals = np.array(create_structuring_elements(method, generations))
    intervals += np.array(generations)[:, None, None, None]
    # The bits from `first` to `last` are those below `last` + 1 but not below `first`.
    bit_indices = np.arange(2 * WORD_BITS + 1)
    prefix_bits = bit_indices[:-1] < bit_indices[:, None]
    prefix_masks = np.packbits(prefix_bits, axis=-1, bitorder="little").view(np.uint64)
    first, last = np.moveaxis(intervals, -1, 0)[..., None, :] + np.arange(WORD_BITS)[:, None]
    words = prefix_masks[last + 1] & ~prefix_masks[first]
    return np.ascontiguousarray(words.swapaxes(-1, -2))


@compile_kernel
def _count_overlaps(
    rows: Array,
    columns: Array,
    segment_indices: Array,
    plane_offsets: Array,
    element_masks: Array,
    generations: Array,
    column_count: int,
    covered_once: Array,
    covered_twice: Array,
    out: Array,
) -> None:
    orientation_count, radius = len(covered_once), element_masks.shape[4] // 2
    sorted_rows, sorted_columns, segment_offsets = _sort_by_segment(
        rows, columns, segment_indices, plane_offsets[-1]
    )
    for tile in range(len(out)):
        for index in range(len(generations)):
            covered_once.fill(0)
            covered_twice.fill(0)
            for k in range(orientation_count):
                plane = tile * orientation_count + k
                _dilate_segments(
                    sorted_rows,
                    sorted_columns,
                    segment_offsets[plane_offsets[plane] : plane_offsets[plane + 1] + 1],
                    element_masks[index, k],
                    generations[index],
                    covered_once[k],
                    covered_twice[k],
                )
            pair = 0
            for k in range(orientation_count):
                for j in range(k, orientation_count):
                    other = covered_twice[k] if j == k else covered_once[j]
                    out[tile, index, pair] = _count_common_pixels(
                        covered_once[k], other, column_count, radius
                    )
                    pair += 1


@compile_kernel
def _sort_by_segment(
    rows: Array, columns: Array, segment_indices: Array, segment_count: int
) -> tuple[Array, Array, Array]:
    """Return `rows` and `columns` in order of segment, and each segment's first index in them."""
    offsets = np.zeros(segment_count + 2, np.int64)
    for segment in segment_indices:
        offsets[segment + 2] += 1
    for index in range(2, len(offsets)):
        offsets[index] += offsets[index - 1]
    sorted_rows, sorted_columns = np.empty_like(rows), np.empty_like(columns)
    for pixel in range(len(rows)):
        index = offsets[segment_indices[pixel] + 1]
        offsets[segment_indices[pixel] + 1] += 1
        sorted_rows[index], sorted_columns[index] = rows[pixel], columns[pixel]
    return sorted_rows, sorted_columns, offsets


@compile_inline
def _dilate_segments(
    rows: Array,
    columns: Array,
    segment_offsets: Array,
    masks: Array,
    generation: int,
    covered_once: Array,
    covered_twice: Array,
) -> None:
    # Unsigned indices avoid Numba's test for negative indices.
    radius = masks.shape[2] // 2
    first_row, end_row = np.uint64(radius - generation), np.uint64(radius + generation + 1)
    for segment in range(len(segment_offsets) - 1):
        # The first pass reads `covered_once` before the second pass adds this segment to it.
        for pass_index in range(2):
            for pixel in range(segment_offsets[segment], segment_offsets[segment + 1]):
                first_bit = columns[pixel] + WORD_BITS - generation
                shift, top = np.uint64(first_bit & 63), np.uint64(rows[pixel])
                for half in range(1 + ((first_bit & 63) + 2 * generation >= WORD_BITS)):
                    word, row_masks = np.uint64((first_bit >> 6) + half), masks[shift, half]
                    once, twice = covered_once[word], covered_twice[word]
                    if pass_index:
                        for row in range(first_row, end_row):
                            once[top + row] |= row_masks[row]
                    else:
                        for row in range(first_row, end_row):
                            twice[top + row] |= row_masks[row] & once[top + row]


@compile_inline
def _count_common_pixels(first: Array, second: Array, column_count: int, radius: int) -> int:
    """Return the number of pixels in both bitsets, excluding the padding."""
    count = 0
    for word in range(1, len(first) - 1):
        column_mask = ~np.uint64(0) >> np.uint64(max(0, word * WORD_BITS - column_count))
        first_rows, second_rows = first[word, radius:-radius], second[word, radius:]
        for row in range(len(first_rows)):
            count += count_set_bits(first_rows[row] & second_rows[row] & column_mask)
    return count
