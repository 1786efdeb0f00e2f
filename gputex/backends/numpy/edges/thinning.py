"""Thinning of magnitude maps to edges, and gap filling.

CUDA implementation: kernels/edges/edge_thinning.cuh.
"""

import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import find_lowest_set_bit, pack_bits
from gputex.backends.protocols.edge_config import BORDER_WIDTH, WORD_BITS

_SCAN_STEPS = np.array([(1, 0), (1, 1), (0, 1), (1, -1)])
_TANGENT_STEPS = np.array([(0, 1), (-1, 1), (1, 0), (1, 1)])
_ONE, _LAST_BIT_INDEX = np.uint64(1), np.uint64(WORD_BITS - 1)
_EVEN_BITS = np.uint64(0x5555555555555555)


def thin_edges(maps: Array, scan_line_count: int) -> Array:
    tile_count, orientation_count, row_count, column_count = maps.shape
    words_per_row = divide_up(column_count - 2 * BORDER_WIDTH, WORD_BITS)
    out = np.zeros(
        (tile_count, orientation_count, row_count - 2 * BORDER_WIDTH, words_per_row), np.uint64
    )
    _mark_run_centers(
        maps.reshape(tile_count, orientation_count, -1), column_count, scan_line_count > 1, out
    )
    return out


def fill_gaps(edges: Array) -> Array:
    out = np.empty(edges.shape, np.uint64)
    # Short planes of a tile are concatenated, separated by zero rows, to lengthen the inner loops.
    planes_per_group = edges.shape[1] if edges.shape[2] <= WORD_BITS else 1
    _fill_plane_gaps(
        *(planes.reshape(-1, planes_per_group, *edges.shape[2:]) for planes in (edges, out))
    )
    return out


@compile_kernel
def _mark_run_centers(maps: Array, pitch: int, uses_adjacent_lines: bool, out: Array) -> None:
    _, orientation_count, row_count, words_per_row = out.shape
    run_start_flags = np.zeros(maps.shape[2] + words_per_row * WORD_BITS, np.uint8)
    row_flags = np.zeros(words_per_row * WORD_BITS, np.uint8)
    flag_words = row_flags.view(np.uint64)
    start = BORDER_WIDTH * (pitch + 1)
    for tile in range(len(maps)):
        for orientation in range(orientation_count):
            magnitudes = maps[tile, orientation]
            direction = orientation * (8 // orientation_count) % 4
            row_step, column_step = _SCAN_STEPS[direction]
            step = row_step * pitch + column_step
            tangent_step = _TANGENT_STEPS[direction, 0] * pitch + _TANGENT_STEPS[direction, 1]
            current, previous = magnitudes[start:-start], magnitudes[start - step :]
            for i in range(len(current)):
                run_start_flags[i] = (current[i] != 0) & (previous[i] == 0)
            for row in range(row_count):
                source = run_start_flags[row * pitch :]
                for column in range(pitch - 2 * BORDER_WIDTH):
                    row_flags[column] = source[column]
                # Diagonal scan lines visit only the pixels with an even row + column.
                scan_mask = _EVEN_BITS << np.uint64(row & 1) if direction % 2 else ~np.uint64(0)
                for word in range(words_per_row):
                    start_bits = pack_bits(flag_words[8 * word :]) & scan_mask
                    while start_bits:
                        column = word * WORD_BITS + find_lowest_set_bit(start_bits)
                        start_bits &= start_bits - _ONE
                        step_count = _find_run_center(
                            magnitudes,
                            start + row * pitch + column,
                            step,
                            tangent_step,
                            uses_adjacent_lines,
                        )
                        column += step_count * column_step
                        out[tile, orientation, row + step_count * row_step, column >> 6] |= (
                            _ONE << np.uint64(column & 63)
                        )


@compile_inline
def _find_run_center(
    magnitudes: Array, index: int, step: int, tangent_step: int, uses_adjacent_lines: bool
) -> int:
    """Return the step count from `index` to the weighted mean of its run, rounded half up."""
    length = mass = moment = 0
    while magnitudes[np.uint64(index)]:
        weight = np.int64(magnitudes[np.uint64(index)])
        if uses_adjacent_lines:
            weight += np.int64(
                magnitudes[np.uint64(index + tangent_step)]
                + magnitudes[np.uint64(index - tangent_step)]
            )
        mass, moment = mass + weight, moment + length * weight
        length, index = length + 1, index + step
    return np.int64(np.uint64(2 * moment + mass) // np.uint64(2 * mass))


@compile_kernel
def _fill_plane_gaps(edges: Array, out: Array) -> None:
    _, planes_per_group, row_count, words_per_row = edges.shape
    # Flattened planes with a zero word between rows, and a zero row above and below.
    pitch = words_per_row + 1
    word_count, start = planes_per_group * (row_count + 2) * pitch, pitch + 1
    planes = np.zeros((5, word_count + 2 * start), np.uint64)
    padded_input, padded_endpoints, padded_candidates = planes[0], planes[1], planes[2]
    padded_branches, padded_result = planes[3], planes[4]
    input_bits, endpoints = padded_input[start:], padded_endpoints[start:]
    candidates = padded_candidates[start:]
    branches, result = padded_branches[start:], padded_result[start:]
    neighbors = np.empty((8, word_count), np.uint64)
    east, northeast, north, northwest = neighbors[0], neighbors[1], neighbors[2], neighbors[3]
    west, southwest, south, southeast = neighbors[4], neighbors[5], neighbors[6], neighbors[7]
    at_least_one = np.empty(word_count, np.uint64)
    at_least_two = np.empty(word_count, np.uint64)
    at_least_three = np.empty(word_count, np.uint64)
    for group in range(len(edges)):
        for plane in range(planes_per_group):
            for row in range(row_count):
                for word in range(words_per_row):
                    input_bits[np.uint64((plane * (row_count + 2) + row) * pitch + word)] = edges[
                        group, plane, row, word
                    ]
        _count_neighbors(padded_input, pitch, neighbors, at_least_one, at_least_two, at_least_three)
        for i in range(word_count):
            endpoints[i] = input_bits[i] & ~at_least_two[i]
        _shift_neighbors(padded_endpoints, pitch, neighbors)
        for i in range(word_count):
            straight_gaps = (
                east[i] & west[i] | northeast[i] & southwest[i] | northwest[i] & southeast[i]
            )
            vertical_gaps = north[i] & (south[i] | southwest[i] | southeast[i])
            gaps = straight_gaps | vertical_gaps | west[i] & (northeast[i] | southeast[i])
            candidates[i] = input_bits[i] | gaps & ~at_least_three[i]
        _count_neighbors(
            padded_candidates, pitch, neighbors, at_least_one, at_least_two, at_least_three
        )
        for i in range(word_count):
            branches[i] = candidates[i] & at_least_three[i]
        _count_neighbors(
            padded_branches, pitch, neighbors, at_least_one, at_least_two, at_least_three
        )
        for i in range(word_count):
            result[i] = input_bits[i] | candidates[i] & ~(branches[i] | at_least_one[i])
        _count_neighbors(
            padded_result, pitch, neighbors, at_least_one, at_least_two, at_least_three
        )
        for plane in range(planes_per_group):
            for row in range(row_count):
                for word in range(words_per_row):
                    index = np.uint64((plane * (row_count + 2) + row) * pitch + word)
                    out[group, plane, row, word] = result[index] & at_least_one[index]


@compile_inline
def _shift_neighbors(plane: Array, pitch: int, neighbors: Array) -> None:
    """Write the eight neighbor planes of `plane` to `neighbors`, counterclockwise from east."""
    for row, (west_index, center_index, east_index) in enumerate(
        ((3, 2, 1), (4, -1, 0), (5, 6, 7))
    ):
        source, west, east = plane[row * pitch :], neighbors[west_index], neighbors[east_index]
        for i in range(len(west)):
            west[i] = source[i + 1] << _ONE | source[i] >> _LAST_BIT_INDEX
            east[i] = source[i + 1] >> _ONE | source[i + 2] << _LAST_BIT_INDEX
        if center_index >= 0:
            center = neighbors[center_index]
            for i in range(len(center)):
                center[i] = source[i + 1]


@compile_inline
def _count_neighbors(
    plane: Array,
    pitch: int,
    neighbors: Array,
    at_least_one: Array,
    at_least_two: Array,
    at_least_three: Array,
) -> None:
    """Compute the masks of the pixels with at least one, two and three set neighbors."""
    _shift_neighbors(plane, pitch, neighbors)
    for i in range(len(at_least_one)):
        one_or_more = two_or_more = three_or_more = np.uint64(0)
        for side in range(8):
            neighbor = neighbors[side, i]
            one_or_more, two_or_more, three_or_more = (
                one_or_more | neighbor,
                two_or_more | one_or_more & neighbor,
                three_or_more | two_or_more & neighbor,
            )
        at_least_one[i], at_least_two[i], at_least_three[i] = (
            one_or_more,
            two_or_more,
            three_or_more,
        )
