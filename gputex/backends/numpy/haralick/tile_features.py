"""Haralick features of planes. CUDA implementation: kernels/haralick/pair_features.cu."""

from collections import namedtuple
from functools import lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import compile_inline, compile_reduction
from gputex.backends.numpy.haralick import pair_statistics
from gputex.backends.numpy.haralick.pair_statistics import BUFFER_WIDTH, SumRow, compute_n_log_n
from gputex.backends.numpy.pair_counting import (
    DIFFERENCE,
    FOLDED,
    SUM,
    PairWorkspace,
    count_cells,
    count_offsets,
    create_pair_workspace,
    flatten_planes,
    get_folded_shift,
    load_plane,
)
from gputex.backends.protocols.pair_config import (
    DIFFERENCE_HISTOGRAM_SUMS,
    DIFFERENCE_SUMS,
    SUM_HISTOGRAM_SUMS,
    FeaturePlan,
    RequiredSums,
    compute_difference_weights,
)

_WEIGHT_NAMES = [str(flag.name).lower() for flag in DIFFERENCE_SUMS]
WeightColumn: Any = cast(Any, namedtuple)("WeightColumn", _WEIGHT_NAMES)(*range(len(_WEIGHT_NAMES)))
"""The column of each sum in `difference_weights`, as constants that Numba can fold."""


class KernelArguments(NamedTuple):
    """A FeaturePlan converted to types that Numba supports."""

    offsets: Array  # (table_count, offsets_per_table, 2)
    outputs: Array
    difference_weights: Array
    computed_sums: int
    tables_per_output: int


class CountTables(NamedTuple):
    """The counts of one table of one plane, with levels relative to the plane's minimum."""

    sums: Array
    differences: Array
    absolute_differences: Array  # |a - b|
    marginal: Array
    cells: Array  # the folded matrix; all zeros between uses
    nonzero_cells: Array


def compute_haralick_features(planes: QuantizedPlanes, plan: FeaturePlan) -> Array:
    plane_count, level_count = len(planes.pixels), plan.pairs.level_count
    cell_count = (
        level_count << (level_count - 1).bit_length()
        if plan.computed_sums & RequiredSums.MATRIX
        else 0
    )
    tables = CountTables(
        np.empty(2 * level_count, np.int32),
        np.empty(2 * level_count, np.int32),
        np.empty(level_count, np.int32),
        np.empty(level_count, np.uint32),
        np.zeros(cell_count + 1, np.int32),
        np.empty(cell_count + 1, np.uint16),
    )
    sum_buffers = pair_statistics.create_sum_buffers(plan.pairs.table_count)
    workspace = create_pair_workspace(planes)
    out = np.empty((plane_count, plan.column_count), np.float32)
    _compute_plane_features(
        *flatten_planes(planes),
        planes.scale,
        _create_kernel_arguments(plan),
        workspace,
        tables,
        sum_buffers,
        out,
    )
    return out


@lru_cache(maxsize=64)
def _create_kernel_arguments(plan: FeaturePlan) -> KernelArguments:
    return KernelArguments(
        np.array(plan.pairs.offsets).reshape(
            plan.pairs.table_count, plan.pairs.offsets_per_table, 2
        ),
        pair_statistics.get_output_rows(plan),
        compute_difference_weights(plan.pairs.level_count).T.copy(),
        int(plan.computed_sums),
        plan.tables_per_output,
    )


@compile_inline
def _compute_plane_features(
    pixels: Array,
    valid: Array,
    scale: int,
    arguments: KernelArguments,
    workspace: PairWorkspace,
    tables: CountTables,
    sum_buffers: Array,
    out: Array,
) -> None:
    for start in range(0, len(pixels), BUFFER_WIDTH):
        plane_count = min(BUFFER_WIDTH, len(pixels) - start)
        for index in range(plane_count):
            # Typical tiles use few levels, so the tables cover only the range that occurs.
            min_level, max_level = _find_level_range(pixels[start + index], scale)
            load_plane(workspace, pixels[start + index], valid[start + index], scale, min_level)
            for table in range(len(sum_buffers)):
                level_count, column = max_level - min_level + 1, sum_buffers[table, index:]
                _compute_table_sums(
                    workspace,
                    arguments.offsets[table],
                    min_level,
                    level_count,
                    arguments,
                    tables,
                    column,
                )
        for table in range(0, len(sum_buffers), arguments.tables_per_output):
            group_buffers = sum_buffers[table : table + arguments.tables_per_output]
            pair_statistics.compute_features(group_buffers, plane_count, arguments.computed_sums)
            for output in range(len(arguments.outputs)):
                pair_statistics.combine_directions(
                    group_buffers, plane_count, arguments.outputs[output]
                )
                column = table // arguments.tables_per_output * len(arguments.outputs) + output
                for index in range(plane_count):
                    out[start + index, column] = group_buffers[0, SumRow.combined + index]


@compile_inline
def _find_level_range(pixels: Array, scale: int) -> tuple[int, int]:
    low = high = pixels[0]
    for i in range(len(pixels)):
        low, high = min(low, pixels[i]), max(high, pixels[i])
    return np.int64(low) * scale >> 8, np.int64(high) * scale >> 8


@compile_inline
def _compute_table_sums(
    workspace: PairWorkspace,
    offsets: Array,
    min_level: int,
    level_count: int,
    arguments: KernelArguments,
    tables: CountTables,
    out: Array,
) -> None:
    """Count the pairs at `offsets`, and write their sums to `out`, a column of a sum buffer."""
    computed_sums = arguments.computed_sums
    uses_matrix = computed_sums & RequiredSums.MATRIX.value
    uses_signed_differences = computed_sums & RequiredSums.DIFFERENCE_HISTOGRAM.value
    # A histogram that is not required has length 0.
    sums = tables.sums[
        : 2 * level_count - 1 if uses_matrix or computed_sums & SUM_HISTOGRAM_SUMS else 0
    ]
    absolute_differences = tables.absolute_differences[
        : level_count if uses_matrix or computed_sums & DIFFERENCE_HISTOGRAM_SUMS else 0
    ]
    differences = tables.differences[
        : 2 * level_count - 1 if uses_signed_differences or not uses_matrix else 0
    ]

    if len(differences) and len(absolute_differences):
        count_offsets(workspace, offsets, DIFFERENCE, level_count, differences)
        for d in range(level_count):
            absolute_differences[d] = differences[level_count - 1 + d] + (
                differences[level_count - 1 - d] if d else 0
            )
    if uses_matrix:
        _count_matrix(workspace, offsets, level_count, computed_sums, tables, out)
    elif len(sums):
        count_offsets(workspace, offsets, SUM, level_count, sums)

    out[SumRow.pair_count] = pair_count = _sum_counts(
        absolute_differences if len(absolute_differences) else sums
    )
    _reduce_sum_histogram(sums, 2 * min_level, pair_count, out)
    _reduce_difference_histogram(absolute_differences, arguments.difference_weights, out)
    if computed_sums & RequiredSums.SUM_HISTOGRAM.value:
        out[SumRow.sum_information], out[SumRow.sum_squares] = _reduce_histogram(sums, pair_count)
    if computed_sums & RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM.value:
        out[SumRow.absolute_information] = _reduce_histogram(absolute_differences, pair_count)[0]
    if uses_signed_differences:
        out[SumRow.signed_information], out[SumRow.signed_squares] = _reduce_histogram(
            differences, pair_count
        )
    if uses_matrix:
        out[SumRow.cell_information] += compute_n_log_n(pair_count)
    if computed_sums & RequiredSums.MARGINAL.value:
        out[SumRow.marginal_information] = _reduce_histogram(
            tables.marginal[:level_count], 2 * pair_count
        )[0]


@compile_inline
def _count_matrix(
    workspace: PairWorkspace,
    offsets: Array,
    level_count: int,
    computed_sums: int,
    tables: CountTables,
    out: Array,
) -> None:
    """Count the folded matrix, and derive the sum, |a - b| and marginal histograms from it."""
    cells, nonzero_cells, shift = tables.cells, tables.nonzero_cells, get_folded_shift(level_count)
    for level in range(level_count):
        tables.sums[2 * level] = tables.sums[2 * level + 1] = 0
        tables.absolute_differences[level] = tables.marginal[level] = 0
    totals = 0.0, 0, 0
    if level_count * level_count <= 2 * len(workspace.levels) * len(
        offsets
    ):  # no more cells than pairs
        count_offsets(workspace, offsets, FOLDED, level_count, cells[: level_count << shift])
        for difference in range(level_count):
            for low in range(level_count - difference):
                totals = _consume_cell(tables, difference, low, shift, computed_sums, totals)
    else:
        for i in range(count_cells(workspace, offsets, level_count, cells, nonzero_cells)):
            difference = np.int64(nonzero_cells[i]) >> shift
            low = np.int64(nonzero_cells[i]) & ((1 << shift) - 1)
            totals = _consume_cell(tables, difference, low, shift, computed_sums, totals)
    out[SumRow.cell_information] = -totals[0]
    out[SumRow.cell_squares], out[SumRow.max_count] = totals[1], totals[2]


@compile_inline
def _consume_cell(
    tables: CountTables,
    difference: int,
    low: int,
    shift: int,
    computed_sums: int,
    totals: tuple[float, int, int],
) -> tuple[float, int, int]:
    """Add a cell to the histograms and zero it. Return the updated `totals`.

    `totals` contains the sum of n * log2(n), the sum of squares, and the maximum count.
    """
    cell = np.uint64(difference << shift | low)
    count = np.int64(tables.cells[cell])
    tables.cells[cell] = 0
    tables.sums[np.uint64(2 * low + difference)] += count
    tables.absolute_differences[np.uint64(difference)] += count
    if computed_sums & RequiredSums.MARGINAL.value:
        tables.marginal[np.uint64(low)] += count
        tables.marginal[np.uint64(low + difference)] += count
    weighted_count = count if difference else 2 * count
    return (
        totals[0] + compute_n_log_n(count),
        totals[1] + count * weighted_count,
        max(totals[2], weighted_count),
    )


@compile_inline
def _sum_counts(counts: Array) -> int:
    result = 0
    for i in range(len(counts)):
        result += counts[i]
    return result


@compile_inline
def _reduce_histogram(counts: Array, total: int) -> tuple[float, float]:
    """Return `total` times the entropy of `counts` in bits, and the sum of the squared counts."""
    n_log_n_sum, square_sum = 0.0, 0.0
    for i in range(len(counts)):
        n_log_n_sum += compute_n_log_n(np.int64(counts[i]))
        square_sum += float(counts[i]) * counts[i]
    return compute_n_log_n(total) - n_log_n_sum, square_sum


@compile_reduction
def _reduce_sum_histogram(sums: Array, min_sum: int, pair_count: int, out: Array) -> None:
    """Write the central power sums of the histogram `sums`, whose bin 0 is the sum `min_sum`."""
    weighted_sum = 0
    for s in range(len(sums)):
        weighted_sum += s * sums[s]
    mean = weighted_sum / pair_count
    s2 = s3 = s4 = 0.0
    for s in range(len(sums)):
        deviation = s - mean
        term = sums[s] * deviation * deviation
        s2 += term
        s3 += term * deviation
        s4 += term * deviation * deviation
    out[SumRow.pivot], out[SumRow.first] = min_sum + mean, 0
    out[SumRow.second], out[SumRow.third], out[SumRow.fourth] = s2, s3, s4


@compile_inline
def _reduce_difference_histogram(absolute_differences: Array, weights: Array, out: Array) -> None:
    absolute = square = inverse_square = homogeneous = inverse = normalized = normalized_square = (
        0.0
    )
    for d in range(len(absolute_differences)):
        count = absolute_differences[d]
        absolute += count * weights[d, WeightColumn.absolute_differences]
        square += count * weights[d, WeightColumn.squared_differences]
        inverse_square += count * weights[d, WeightColumn.inverse_squares]
        homogeneous += count * weights[d, WeightColumn.homogeneous]
        inverse += count * weights[d, WeightColumn.inverses]
        normalized += count * weights[d, WeightColumn.normalized]
        normalized_square += count * weights[d, WeightColumn.normalized_squares]
    out[SumRow.absolute_differences], out[SumRow.squared_differences] = absolute, square
    out[SumRow.inverse_squares] = inverse_square
    out[SumRow.homogeneous], out[SumRow.inverses] = homogeneous, inverse
    out[SumRow.normalized], out[SumRow.normalized_squares] = normalized, normalized_square
    out[SumRow.equal] = absolute_differences[0] if len(absolute_differences) else 0
