"""The sliding window loop. CUDA implementation: kernels/common/sliding_window.cuh.

A pair or mask response is stored at the top-left corner of the pixels that it covers. The entries
of a window then form a box, slightly smaller than the window, in a flattened image of bin indices.
"""

from typing import NamedTuple

import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import compile_inline
from gputex.backends.numpy.pair_counting import fill_bins
from gputex.backends.protocols.sliding_window import INVALID_LEVEL, WindowGrid


class SlidingWindowState(NamedTuple):
    windows: WindowGrid
    pitch: int  # row stride of the flattened images
    deltas: Array  # of each column's sum, from one row of windows to the next


def create_window_state(windows: WindowGrid) -> SlidingWindowState:
    # An odd number of cache lines keeps the rows of a column from evicting each other.
    pitch = 16 * (divide_up(windows.span[1], 16) | 1)
    return SlidingWindowState(windows, pitch, np.zeros(pitch + 1, np.int64))


def pad_levels(planes: QuantizedPlanes, plane: int, state: SlidingWindowState) -> np.ndarray:
    """Return the (rows, pitch) uint16 levels of `plane` over the span of the windows.

    Invalid and out-of-bounds pixels are INVALID_LEVEL.
    """
    top, left = state.windows.top, state.windows.left
    levels = np.full((state.windows.span[0], state.pitch), INVALID_LEVEL, np.uint16)
    region = np.s_[plane, max(top, 0) : top + len(levels), max(left, 0) : left + state.pitch]
    pixels = planes.pixels[region]
    target = levels[max(-top, 0) :, max(-left, 0) :][: len(pixels), : pixels.shape[1]]
    np.right_shift(pixels * np.uint16(planes.scale), 8, out=target)
    if planes.valid is not None:
        np.maximum(target, ~planes.valid[region] * np.uint16(INVALID_LEVEL), out=target)
    return levels


def mask_invalid_centers(levels: np.ndarray, windows: WindowGrid, out: np.ndarray) -> None:
    centers = levels[windows.height // 2 :: windows.step, windows.width // 2 :: windows.step]
    if (is_invalid := centers[: windows.row_count, : windows.column_count] == INVALID_LEVEL).any():
        np.copyto(out, np.nan, where=is_invalid)


@compile_inline
def bin_pairs(
    levels: Array,
    pitch: int,
    offset: Array,
    bin_type: int,
    level_count: int,
    discard_bin: int,
    bins: Array,
) -> None:
    """Write the bin of each pair at `offset` to `bins`, or `discard_bin` for an invalid pair."""
    row_offset, column_offset = offset[0], offset[1]
    first = levels[max(0, -row_offset) * pitch + max(0, -column_offset) :]
    second = levels[max(0, row_offset) * pitch + max(0, column_offset) :]
    target = bins[: len(levels) - abs(row_offset) * pitch - abs(column_offset)]
    discard_value = np.uint32(discard_bin)
    fill_bins(first, second, bin_type, level_count, target)
    for i in range(len(target)):
        target[i] = discard_value if (first[i] | second[i]) & INVALID_LEVEL else target[i]


@compile_inline
def advance_sums(
    state: SlidingWindowState,
    row: int,
    bins: Array,
    height: int,
    width: int,
    terms: Array,
    totals: Array,
) -> None:
    """Update `totals`, the sums of ``terms[bin]`` per box, from window row `row` - 1 to `row`.

    The cost is independent of the box size. Prefix sums may overflow, as their differences do not.
    """
    step, pitch = state.windows.step, state.pitch
    prefix_sums = state.deltas[: (len(totals) - 1) * step + width + 1]
    deltas, top = prefix_sums[1:], row * step
    new_row_count = min(step, height) if row else height
    if new_row_count == 1 and row:
        entering, leaving = bins[(top + height - 1) * pitch :], bins[(top - step) * pitch :]
        total = 0
        for column in range(len(deltas)):
            total += terms[entering[column]] - terms[leaving[column]]
            deltas[column] = total
    else:
        deltas[:] = 0
        for k in range(new_row_count):
            entering = bins[(top + height - new_row_count + k) * pitch :]
            leaving = bins[(top - step + k) * pitch :]
            for column in range(len(deltas)):
                deltas[column] += terms[entering[column]] - (terms[leaving[column]] if row else 0)
        for column in range(len(deltas)):
            deltas[column] += prefix_sums[column]
    end_sums = prefix_sums[width:]
    if step == 1:
        for column in range(len(totals)):
            totals[column] += end_sums[column] - prefix_sums[column]
    else:
        for column in range(len(totals)):
            totals[column] += end_sums[column * step] - prefix_sums[column * step]


@compile_inline
def center_power_sums(
    n: int, s1: int, s2: int, s3: int, s4: int, pivot: int
) -> tuple[int, int, int, int]:
    """Return the power sums centered on the integer `pivot`; exact if the results fit in int64."""
    c1 = s1 - pivot * n
    c2 = s2 - pivot * (s1 + c1)
    c3 = s3 - pivot * (3 * s2 - pivot * (3 * s1 - pivot * n))
    return c1, c2, c3, s4 - pivot * (4 * s3 - pivot * (6 * s2 - pivot * (4 * s1 - pivot * n)))
