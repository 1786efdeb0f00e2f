"""Segment growth by bitset dilation, for tiles with one word per row.

CUDA implementation: kernels/edges/edge_bitsets.cuh.

Each plane is dilated once, and its first generations are cached for intersection with the segments
of the other planes. A segment is dilated individually only to reach its source plane or a distant
plane.
"""

from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import find_lowest_set_bit
from gputex.backends.protocols.edge_config import MAX_BITSET_SIDE

_CACHED_GENERATION_COUNT = 8
_ONE, _ALL_BITS = np.uint64(1), ~np.uint64(0)


def compute_tile_power_sums(edges: Array, growth_directions: Any, power_count: int) -> Array:
    tile_count, orientation_count, row_count, _ = edges.shape
    # The origin of the power sums, in the last column, stays 0.
    out = np.zeros((tile_count, orientation_count, orientation_count, power_count + 1))
    direction_masks = np.array(
        [_ALL_BITS * (direction in growth_directions) for direction in ((0, 1), (1, 0), (1, 1))],
        np.uint64,
    )
    _accumulate_power_sums(
        edges.reshape(tile_count, orientation_count, row_count), direction_masks, out
    )
    return out


@compile_kernel
def _accumulate_power_sums(edges: Array, direction_masks: Array, out: Array) -> None:
    _, orientation_count, row_count = edges.shape
    # Planes have a row of zeros above and below.
    planes = np.zeros((8, row_count + 2), np.uint64)
    buffers = np.zeros((5, row_count + 2), np.uint64)
    remaining, segment, target_edges = buffers[0], buffers[1], buffers[2]
    dilated, intermediate = buffers[3], buffers[4]
    dilations = np.zeros((row_count + 2, 8 * _CACHED_GENERATION_COUNT), np.uint64)
    overlaps = np.empty(dilations.shape[1], np.uint64)
    stack = np.empty(MAX_BITSET_SIDE**2, np.int64)
    for tile in range(len(edges)):
        for orientation in range(orientation_count):
            for row in range(row_count):
                planes[orientation, row + 1] = edges[tile, orientation, row]
            _copy_plane(planes[orientation], dilated)
            for generation in range(_CACHED_GENERATION_COUNT):
                _advance_generation(dilated, intermediate, direction_masks)
                for row in range(1, row_count + 1):
                    dilations[row, 8 * generation + orientation] = dilated[row]
        for orientation in range(orientation_count):
            _copy_plane(planes[orientation], remaining)
            for top in range(1, row_count + 1):
                while remaining[top]:
                    bottom = _extract_segment(remaining, top, segment, stack)
                    _compute_overlaps(segment, top, bottom, dilations, overlaps)
                    for target in range(orientation_count):
                        contact_generation = 1
                        for generation in range(_CACHED_GENERATION_COUNT):
                            contact_generation += overlaps[8 * generation + target] == 0
                        if target == orientation or contact_generation > _CACHED_GENERATION_COUNT:
                            _copy_plane(planes[target], target_edges)
                            for row in range(top, bottom + 1 if target == orientation else top):
                                target_edges[row] &= ~segment[row]
                            _copy_plane(segment, dilated)
                            contact_generation = _grow_segment(
                                dilated, intermediate, target_edges, direction_masks
                            )
                        term = 1.0 if contact_generation else 0.0
                        for power in range(out.shape[3] - 1):
                            out[tile, orientation, target, power] += term
                            term *= contact_generation


@compile_inline
def _copy_plane(source: Array, target: Array) -> None:
    for row in range(len(source)):
        target[row] = source[row]


@compile_inline
def _dilate_plane(source: Array, target: Array, direction_masks: Array) -> None:
    horizontal_mask = direction_masks[0]
    vertical_mask = direction_masks[1]
    diagonal_mask = direction_masks[2]
    for row in range(len(source) - 2):
        center, vertical = source[row + 1], (source[row] | source[row + 2]) & vertical_mask
        shift_source = center | vertical & diagonal_mask
        target[row + 1] = (
            center | vertical | (shift_source << _ONE | shift_source >> _ONE) & horizontal_mask
        )


@compile_inline
def _advance_generation(plane: Array, intermediate: Array, direction_masks: Array) -> None:
    """Dilate `plane` twice, which is equivalent to both segments growing by one pixel."""
    _dilate_plane(plane, intermediate, direction_masks)
    _dilate_plane(intermediate, plane, direction_masks)


@compile_inline
def _extract_segment(remaining: Array, top: int, segment: Array, stack: Array) -> int:
    """Move the segment of the first pixel in row `top` to `segment`, and return its last row."""
    for row in range(len(segment)):
        segment[row] = 0
    stack[0], stack_size, bottom = top << 6 | find_lowest_set_bit(remaining[top]), 1, top
    segment[top] = remaining[top] & ~(remaining[top] - _ONE)
    remaining[top] &= ~segment[top]
    while stack_size:
        stack_size -= 1
        row, column = stack[stack_size] >> 6, stack[stack_size] & 63
        bit, bottom = _ONE << np.uint64(column), max(bottom, row)
        for neighbor_row in range(row - 1, row + 2):
            neighbor_bits = remaining[neighbor_row] & (bit | bit << _ONE | bit >> _ONE)
            remaining[neighbor_row] ^= neighbor_bits
            segment[neighbor_row] |= neighbor_bits
            while neighbor_bits:
                stack[stack_size] = neighbor_row << 6 | find_lowest_set_bit(neighbor_bits)
                stack_size, neighbor_bits = stack_size + 1, neighbor_bits & (neighbor_bits - _ONE)
    return bottom


@compile_inline
def _compute_overlaps(
    segment: Array, top: int, bottom: int, dilations: Array, overlaps: Array
) -> None:
    """Set `overlaps` to the intersection of `segment` with each cached generation of each plane."""
    for i in range(8 * _CACHED_GENERATION_COUNT):
        overlaps[i] = 0
    for row in range(top, bottom + 1):
        bits, row_dilations = segment[row], dilations[row]
        for i in range(8 * _CACHED_GENERATION_COUNT):
            overlaps[i] |= bits & row_dilations[i]


@compile_inline
def _has_overlap(first: Array, second: Array) -> bool:
    intersection = np.uint64(0)
    for row in range(len(first) - 2):
        intersection |= first[row + 1] & second[row + 1]
    return intersection != 0


@compile_inline
def _is_reachable(segment: Array, target_edges: Array, direction_masks: Array) -> bool:
    """Return whether contact is possible. Growth along one axis needs a common row or column."""
    segment_columns = target_columns = np.uint64(0)
    has_common_row = False
    for row in range(len(segment)):
        segment_columns = segment_columns | segment[row]
        target_columns = target_columns | target_edges[row]
        has_common_row |= (segment[row] != 0) & (target_edges[row] != 0)
    if not direction_masks[1]:
        return has_common_row
    return (target_columns & (segment_columns | direction_masks[0])) != 0


@compile_inline
def _grow_segment(
    segment: Array, intermediate: Array, target_edges: Array, direction_masks: Array
) -> int:
    """Return the generation in which `segment` contacts `target_edges`, or 0 if it never does."""
    if not _is_reachable(segment, target_edges, direction_masks):
        return 0
    for generation in range(1, MAX_BITSET_SIDE):
        _advance_generation(segment, intermediate, direction_masks)
        if _has_overlap(segment, target_edges):
            return generation
    return 0
