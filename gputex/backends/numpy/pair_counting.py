"""The pair counting loop. CUDA implementation: kernels/haralick/pair_counting.cuh.

Each block of rows is processed in two passes. The first computes the bin of each pair, and is
vectorized by the compiler; the second increments one count per pair.
"""

from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import as_read_only, compile_inline

SUM, DIFFERENCE, DIRECTED, FOLDED, ABSOLUTE_DIFFERENCE, FIRST_LEVEL, SECOND_LEVEL = np.arange(7)

# Adjacent pairs often have the same bin, which makes each increment depend on the previous store.
# Small tables are therefore counted in four replicas.
_MAX_REPLICATED_BINS = 1024
_MAX_UNREPLICATED_PIXELS = 150  # up to this size, merging the replicas costs more than it saves
_BLOCK_SIZE = 2048


class PairWorkspace(NamedTuple):
    """One flattened plane, and the buffers for counting its pairs."""

    levels: Array
    valid: Array  # empty if all pixels are valid
    row_count: int
    column_count: int
    rows_per_block: int
    bins: Array
    is_new_cell: Array  # whether each entry of `bins` was the first to increment its cell
    replicas: Array


def create_pair_workspace(planes: QuantizedPlanes) -> PairWorkspace:
    _, row_count, column_count = planes.pixels.shape
    return PairWorkspace(
        np.empty(row_count * column_count, np.uint8),
        np.empty(0 if planes.valid is None else row_count * column_count, np.bool_),
        row_count,
        column_count,
        max(1, _BLOCK_SIZE // column_count),
        np.empty(max(_BLOCK_SIZE, column_count), np.uint32),
        np.empty(max(_BLOCK_SIZE, column_count), np.uint32),
        np.zeros((4, _MAX_REPLICATED_BINS + 16), np.uint32),
    )


def flatten_planes(planes: QuantizedPlanes) -> tuple[Array, Array]:
    plane_count = len(planes.pixels)
    valid = np.empty((plane_count, 0), np.bool_) if planes.valid is None else planes.valid
    return as_read_only(planes.pixels.reshape(plane_count, -1)), as_read_only(
        valid.reshape(plane_count, -1)
    )


@compile_inline
def load_plane(
    workspace: PairWorkspace, pixels: Array, valid: Array, scale: int, min_level: int
) -> None:
    levels, target_valid = workspace.levels, workspace.valid
    factor = np.uint16(scale)
    for i in range(len(pixels)):
        levels[i] = (np.uint16(pixels[i] * factor) >> 8) - np.uint8(min_level)
    for i in range(len(valid)):
        target_valid[i] = valid[i]


@compile_inline
def count_offsets(
    workspace: PairWorkspace, offsets: Array, bin_type: int, level_count: int, counts: Array
) -> None:
    """Set `counts` to the number of pairs in each bin, for levels less than `level_count`."""
    bin_count = len(counts)
    is_replicated = (
        bin_count <= _MAX_REPLICATED_BINS and len(workspace.levels) > _MAX_UNREPLICATED_PIXELS
    )
    if not is_replicated:
        for i in range(bin_count):
            counts[i] = 0
    replica0 = workspace.replicas[0]
    replica1 = workspace.replicas[1]
    replica2 = workspace.replicas[2]
    replica3 = workspace.replicas[3]
    for index in range(len(offsets)):
        for row in range(0, workspace.row_count, workspace.rows_per_block):
            bins = workspace.bins[
                : _bin_block(workspace, offsets[index], row, bin_type, level_count, bin_count)
            ]
            if not is_replicated:
                for i in range(len(bins)):
                    if bins[i] < bin_count:
                        counts[bins[i]] += 1
                continue
            quarter_size = len(bins) // 4
            bins0 = bins
            bins1 = bins[quarter_size:]
            bins2 = bins[2 * quarter_size :]
            bins3 = bins[3 * quarter_size :]
            for i in range(quarter_size):
                replica0[bins0[i]] += 1
                replica1[bins1[i]] += 1
                replica2[bins2[i]] += 1
                replica3[bins3[i]] += 1
            for i in range(quarter_size, len(bins3)):
                replica3[bins3[i]] += 1
    if is_replicated:
        for i in range(bin_count):
            counts[i] = replica0[i] + replica1[i] + replica2[i] + replica3[i]
        for i in range(bin_count + 1):
            replica0[i] = replica1[i] = replica2[i] = replica3[i] = 0


@compile_inline
def count_cells(
    workspace: PairWorkspace, offsets: Array, level_count: int, cells: Array, nonzero_cells: Array
) -> int:
    """Count the pairs into the zeroed folded matrix `cells`; return its nonzero cell count.

    The indices of those cells are written to `nonzero_cells`, which avoids scanning a sparse
    matrix.
    """
    discard_bin = len(cells) - 1
    cells[discard_bin] = 1  # nonzero, so that it is never listed as a new cell
    nonzero_count, is_new_cell = np.uint64(0), workspace.is_new_cell
    for index in range(len(offsets)):
        for row in range(0, workspace.row_count, workspace.rows_per_block):
            bins = workspace.bins[
                : _bin_block(workspace, offsets[index], row, FOLDED, level_count, discard_bin)
            ]
            for i in range(len(bins)):
                cell = bins[i]
                previous_count = cells[cell]
                cells[cell] = previous_count + 1
                is_new_cell[i] = previous_count == 0
            # In a fused loop, each increment would depend on the previous store to the list.
            for i in range(len(bins)):
                nonzero_cells[nonzero_count] = bins[i]
                nonzero_count += is_new_cell[i]
    return int(nonzero_count)


@compile_inline
def get_folded_shift(level_count: int) -> int:
    """Return the folded matrix's shift: pair {a, b} is cell ``|a - b| << shift | min(a, b)``."""
    shift = 0
    while 1 << shift < level_count:
        shift += 1
    return shift


@compile_inline
def _bin_block(
    workspace: PairWorkspace,
    offset: Array,
    row: int,
    bin_type: int,
    level_count: int,
    discard_bin: int,
) -> int:
    """Fill `workspace.bins` for the block of rows at `row`, and return the number of entries.

    Invalid pairs are assigned `discard_bin`.
    """
    row_offset, column_offset, column_count = offset[0], offset[1], workspace.column_count
    top = max(row, -row_offset)
    row_count = (
        min(row + workspace.rows_per_block, workspace.row_count, workspace.row_count - row_offset)
        - top
    )
    width = column_count - abs(column_offset)
    if row_count <= 0 or width <= 0:
        return 0
    first_start = top * column_count + max(0, -column_offset)
    second_start = first_start + row_offset * column_count + column_offset
    bins = workspace.bins[: (row_count - 1) * column_count + width]
    fill_bins(
        workspace.levels[first_start:], workspace.levels[second_start:], bin_type, level_count, bins
    )
    if len(workspace.valid):
        first = workspace.valid[first_start:]
        second = workspace.valid[second_start:]
        discard_value = np.uint32(discard_bin)
        for i in range(len(bins)):
            bins[i] = bins[i] if first[i] & second[i] else discard_value
    for column in range(width, column_count):  # pairs that wrap around to another row
        for i in range(row_count - 1):
            bins[np.uint64(i * column_count + column)] = discard_bin
    return len(bins)


@compile_inline
def fill_bins(first: Array, second: Array, bin_type: int, level_count: int, bins: Array) -> None:
    if bin_type == SUM:
        for i in range(len(bins)):
            bins[i] = first[i] + second[i]
    elif bin_type == DIFFERENCE:
        for i in range(len(bins)):
            bins[i] = first[i] + np.uint32(level_count - 1) - second[i]
    elif bin_type == DIRECTED:
        for i in range(len(bins)):
            bins[i] = first[i] * np.uint32(level_count) + second[i]
    elif bin_type == ABSOLUTE_DIFFERENCE:
        for i in range(len(bins)):
            bins[i] = max(first[i], second[i]) - min(first[i], second[i])
    elif bin_type != FOLDED:
        source = first if bin_type == FIRST_LEVEL else second
        for i in range(len(bins)):
            bins[i] = source[i]
    else:
        stride = np.uint32(1 << get_folded_shift(level_count))
        for i in range(len(bins)):
            low = min(first[i], second[i])
            bins[i] = np.uint8(max(first[i], second[i]) - low) * stride + low
