"""Labels the 8-connected segments of edge planes with union-find.

CUDA implementation: kernels/edges/edge_segments.cu.
"""

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import find_lowest_set_bit
from gputex.backends.protocols.edge_config import WORD_BITS, Segments


def label_segments(edges: Array) -> Segments:
    planes = edges.reshape(-1, *edges.shape[2:])
    pixel_count = int(np.bitwise_count(edges).sum())
    segments = Segments(
        np.empty(pixel_count, np.int64),
        np.empty(pixel_count, np.int32),
        np.zeros(len(planes) + 1, np.int64),
    )
    _label_components(planes, segments.positions, segments.segment_indices, segments.plane_offsets)
    return segments


@compile_kernel
def _label_components(
    planes: Array, positions: Array, segment_indices: Array, plane_offsets: Array
) -> None:
    _, row_count, words_per_row = planes.shape
    # A parent precedes its children, so segment indices can overwrite the parents in order.
    parents = segment_indices
    # For two rows, the last edge pixel in each column. Entries from earlier rows are stale.
    last_pixels = np.full((2, words_per_row * WORD_BITS + 2), -1, np.int32)
    pixel = 0
    for plane in range(len(planes)):
        plane_start = previous_row_start = pixel
        for row in range(row_count):
            current_row = last_pixels[row & 1]
            previous_row = last_pixels[~row & 1]
            row_start = pixel
            for word in range(words_per_row):
                bits = planes[plane, row, word]
                while bits:
                    column = word * WORD_BITS + find_lowest_set_bit(bits)
                    bits &= bits - np.uint64(1)
                    positions[pixel] = (
                        plane * row_count + row
                    ) * words_per_row * WORD_BITS + column
                    parents[pixel] = (
                        current_row[column] if current_row[column] >= row_start else pixel
                    )
                    current_row[column + 1] = pixel
                    for neighbor in range(column, column + 3):
                        if previous_row[neighbor] >= previous_row_start:
                            _merge_sets(parents, previous_row[neighbor], pixel)
                    pixel += 1
            previous_row_start = row_start
        segment_count = plane_offsets[plane]
        for member in range(plane_start, pixel):
            is_root = parents[member] == member
            segment_indices[member] = segment_count if is_root else segment_indices[parents[member]]
            segment_count += is_root
        plane_offsets[plane + 1] = segment_count


@compile_inline
def _merge_sets(parents: Array, first: int, second: int) -> None:
    first, second = _find_root(parents, np.int64(first)), _find_root(parents, second)
    parents[max(first, second)] = min(first, second)


@compile_inline
def _find_root(parents: Array, pixel: int) -> int:
    while parents[pixel] != pixel:
        parents[pixel] = parents[parents[pixel]]
        pixel = parents[pixel]
    return pixel


def locate_pixels(edges: Array, segments: Segments) -> tuple[Array, Array, Array]:
    """Return each edge pixel's int32 row and column, and each plane's first pixel index."""
    row_count, bits_per_row = edges.shape[2], edges.shape[3] * WORD_BITS
    plane_starts = np.arange(len(segments.plane_offsets)) * (row_count * bits_per_row)
    rows, columns = np.empty((2, len(segments.positions)), np.int32)
    _split_positions(segments.positions, row_count, bits_per_row, rows, columns)
    return rows, columns, segments.positions.searchsorted(plane_starts)


@compile_inline
def _split_positions(
    positions: Array, row_count: int, bits_per_row: int, rows: Array, columns: Array
) -> None:
    row = row_start = 0
    for pixel in range(len(positions)):
        while positions[pixel] >= row_start + bits_per_row:
            row, row_start = row + 1 if row + 1 < row_count else 0, row_start + bits_per_row
        rows[pixel], columns[pixel] = row, positions[pixel] - row_start
