"""One-dimensional distance transforms along the rows, columns or diagonals of a flattened plane.

A field contains each pixel's number of steps to the nearest edge pixel along one line direction.
`transform_lines` is the second phase of Meijster, Roerdink and Hesselink (2000), "A general
algorithm for computing distance transforms in linear time".
"""

from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.growth import propagate_distances
from gputex.backends.protocols.edge_config import NO_LINE_DISTANCE, UNREACHABLE


@compile_inline
def count_steps_inside(row: int, column: int, shape: Any, row_step: int, column_step: int) -> int:
    """Return the largest number of steps from (`row`, `column`) that stays within `shape`."""
    row_limit = shape[0] - 1 - row if row_step > 0 else row
    column_limit = shape[1] - 1 - column if column_step > 0 else column
    return min(
        row_limit if row_step else NO_LINE_DISTANCE,
        column_limit if column_step else NO_LINE_DISTANCE,
    )


@compile_inline
def compute_cost(step_count: int, distance: int, is_euclidean: bool) -> int:
    """Return the squared distance or generation of a contact at a pixel `step_count` steps away.

    `distance` is that pixel's value in the field.
    """
    if is_euclidean:
        return step_count * step_count + distance * distance
    return max(abs(step_count), distance, 1) if distance < NO_LINE_DISTANCE else UNREACHABLE


@compile_inline
def compute_field(rows: Array, columns: Array, shape: Any, step: Any, field: Array) -> None:
    """Set `field` to the distance along `step` to the edge pixels at `rows` and `columns`."""
    row_count, column_count = shape
    for index in range(len(field)):
        field[index] = NO_LINE_DISTANCE
    for pixel in range(len(rows)):
        field[rows[pixel] * column_count + columns[pixel]] = 0
    if step[0]:
        propagate_distances(field, column_count, step[1], np.uint16(1))
        return
    for row in range(row_count):
        line = field[row * column_count : (row + 1) * column_count]
        from_left = from_right = NO_LINE_DISTANCE
        for left in range(column_count):
            right = np.uint64(column_count - 1 - left)
            line[left] = from_left = min(line[left], from_left + 1)
            line[right] = from_right = min(line[right], from_right + 1)


@compile_kernel
def transform_lines(field: Array, shape: Any, step: Any, is_euclidean: bool, out: Array) -> None:
    """Set each pixel of `out` to the minimum of `compute_cost` over its line along `step`."""
    row_count, column_count = shape
    envelope = np.empty((max(shape), 3), np.int64)
    stride = step[0] * column_count + step[1]
    for row in range(row_count):
        # Below the first row, a line can start only in the first or last column.
        for column in range(0, column_count, max(1, column_count - 1) if row else 1):
            if not count_steps_inside(row, column, shape, -step[0], -step[1]):
                length = count_steps_inside(row, column, shape, step[0], step[1]) + 1
                start = row * column_count + column
                _transform_line(field[start:], stride, length, is_euclidean, envelope, out[start:])


@compile_inline
def _transform_line(
    line: Array, stride: int, length: int, is_euclidean: bool, envelope: Array, out: Array
) -> None:
    # The lower envelope is a stack of (index, distance, first index at which it is minimal).
    top = -1
    for index in range(length):
        distance = np.int64(line[np.uint64(index * stride)])
        if distance == NO_LINE_DISTANCE:
            continue
        start = 0
        while top >= 0:
            top_index, top_distance = envelope[top, 0], envelope[top, 1]
            start = 1 + _find_intersection(top_index, top_distance, index, distance, is_euclidean)
            if start > envelope[top, 2]:
                break
            top, start = top - 1, 0
        if start < length:
            top += 1
            envelope[top, 0], envelope[top, 1], envelope[top, 2] = index, distance, start
    for index in range(length - 1, -1, -1):
        cost = UNREACHABLE
        if top >= 0:
            cost = compute_cost(index - envelope[top, 0], envelope[top, 1], is_euclidean)
            top -= index == envelope[top, 2]
        out[np.uint64(index * stride)] = cost


@compile_inline
def _find_intersection(
    left: int, left_distance: int, right: int, right_distance: int, is_euclidean: bool
) -> int:
    """Return an index up to which `left` has the lower or equal cost, and after which `right`."""
    if is_euclidean:
        return (right**2 - left**2 + right_distance**2 - left_distance**2) // (2 * (right - left))
    if left_distance <= right_distance:
        return max(left + right_distance, (left + right) // 2)
    return min(right - left_distance, (left + right) // 2)
