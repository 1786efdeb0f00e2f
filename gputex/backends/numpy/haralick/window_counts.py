"""Count tables that are updated incrementally along a row of windows.

CUDA implementation: kernels/haralick/window_counts.cu.

A table is never scanned or cleared: each update of a count changes the table's sums by a delta that
is looked up by that count. The cost is two updates per row of the box.
"""

from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline
from gputex.backends.numpy.sliding_window import SlidingWindowState
from gputex.backends.protocols.sliding_window import create_n_log_n_table


class CountDeltaTables(NamedTuple):
    """Lookup tables indexed by count.

    Diagonal cells count from `section_size`, and the discard cell from ``2 * section_size``, so
    that they index separate sections without a branch.
    """

    section_size: int
    n_log_n: Array
    log_deltas: Array  # from count n to n + 1
    square_deltas: Array
    weighted_counts: Array  # the values from which the maximum count is taken


def create_count_delta_tables(max_count: int) -> CountDeltaTables:
    table = create_n_log_n_table(max_count + 1)
    counts, log_deltas = np.arange(max_count + 1), np.diff(table)
    square_deltas, zeros = 2 * counts + 1, np.zeros_like(counts)
    return CountDeltaTables(
        max_count + 1,
        table,
        np.r_[log_deltas, log_deltas, zeros],
        np.r_[square_deltas, 2 * square_deltas, zeros],
        np.r_[counts, 2 * counts, zeros].astype(np.uint32),
    )


def create_count_tables(
    cell_count: int, diagonal_count: int, deltas: CountDeltaTables
) -> np.ndarray:
    """Return empty counts: `diagonal_count` cells have weight 2, and a final discard cell 0."""
    counts = np.zeros(cell_count + 1, np.uint32)
    counts[:diagonal_count], counts[cell_count] = deltas.section_size, 2 * deltas.section_size
    return counts


@compile_inline
def update_window_counts(
    state: SlidingWindowState,
    row: int,
    layers: Array,
    boxes: Array,
    deltas: CountDeltaTables,
    counts: Array,
    count_histogram: Array,
    out: Array,
) -> None:
    """Write each window's sum of n log n, sum of squares and maximum count to `out`.

    The maximum requires a nonempty `count_histogram`. All `layers` of bins, each with its row of
    `boxes`, are counted into `counts`, which is empty again on return.
    """
    step, window_width = state.windows.step, state.windows.width
    row_start, last_left = row * step * state.pitch, (out.shape[1] - 1) * step
    uses_fast_path = len(layers) == 1 and not len(count_histogram)
    log_sum = square_sum = max_count = 0
    left = 1 - window_width
    while left <= last_left + window_width:
        for layer in range(len(layers)):
            bins, height, width = layers[layer], boxes[layer, 0], boxes[layer, 1]
            is_leaving = 0 < left <= last_left + width
            is_entering = left + width > 0 and left <= last_left
            for sign in (-1, 1):
                index = np.uint64(row_start + left - 1 + width * (sign > 0))
                for _ in range(height if (is_entering if sign > 0 else is_leaving) else 0):
                    old_count = np.uint64(counts[bins[index]])
                    new_count = old_count + np.uint64(sign)
                    counts[bins[index]], index = new_count, index + np.uint64(state.pitch)
                    log_sum += sign * deltas.log_deltas[min(old_count, new_count)]
                    square_sum += sign * deltas.square_deltas[min(old_count, new_count)]
                    if len(count_histogram):  # the number of cells per weighted count
                        count_histogram[deltas.weighted_counts[old_count]] -= 1
                        count_histogram[deltas.weighted_counts[new_count]] += 1
                        max_count = max(max_count, np.int64(deltas.weighted_counts[new_count]))
        while max_count and not count_histogram[max_count]:
            max_count -= 1
        if 0 <= left <= last_left and left % step == 0:
            out[0, left // step] = log_sum
            out[1, left // step] = square_sum
            out[2, left // step] = max_count
        if uses_fast_path and left == 0:
            log_sum, square_sum = _slide_single_layer(
                state, layers[0, row_start:], boxes[0], deltas, counts, out
            )
            left = last_left
        left += 1


@compile_inline
def _slide_single_layer(
    state: SlidingWindowState,
    bins: Array,
    box: Array,
    deltas: CountDeltaTables,
    counts: Array,
    out: Array,
) -> tuple[int, int]:
    """Process the rest of a row of windows, for one layer and no `count_histogram`."""
    pitch, height, width = np.uint64(state.pitch), box[0], np.uint64(box[1])
    log_deltas, square_deltas, step = deltas.log_deltas, deltas.square_deltas, state.windows.step
    log_sum = out[0, 0]
    square_sum = out[1, 0]
    output_index = np.uint64(1)
    next_output_left = step - 1
    for left in range((out.shape[1] - 1) * step):
        index = np.uint64(left)
        for _ in range(height):
            leaving_bin, entering_bin = bins[index], bins[index + width]
            counts[leaving_bin] = decremented_count = np.uint32(counts[leaving_bin] - 1)
            old_count = counts[entering_bin]
            counts[entering_bin] = old_count + 1
            log_sum += log_deltas[old_count] - log_deltas[decremented_count]
            square_sum += square_deltas[old_count] - square_deltas[decremented_count]
            index += pitch
        if left == next_output_left:
            out[0, output_index], out[1, output_index] = log_sum, square_sum
            output_index, next_output_left = output_index + np.uint64(1), next_output_left + step
    return log_sum, square_sum
