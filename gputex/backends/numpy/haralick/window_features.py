"""Haralick features of sliding windows.

CUDA implementation: kernels/haralick/window_means.cu and window_counts.cu.
"""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy import pair_counting, sliding_window
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.haralick import pair_statistics
from gputex.backends.numpy.haralick.pair_statistics import BUFFER_PITCH, BUFFER_WIDTH, SumRow
from gputex.backends.numpy.haralick.window_counts import (
    CountDeltaTables,
    create_count_delta_tables,
    create_count_tables,
    update_window_counts,
)
from gputex.backends.numpy.sliding_window import SlidingWindowState
from gputex.backends.protocols.pair_config import LINEAR_SUMS, FeaturePlan, RequiredSums
from gputex.backends.protocols.sliding_window import (
    LOG_BITS,
    WEIGHT_BITS,
    WindowGrid,
    count_max_pairs,
    pack_terms,
)

# For each count table: its flag, its row in a sum buffer, and the bin types that a pair increments.
_COUNT_TABLE_SPECS = (
    (RequiredSums.SUM_HISTOGRAM, SumRow.sum_information, (pair_counting.SUM,)),
    (
        RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM,
        SumRow.absolute_information,
        (pair_counting.ABSOLUTE_DIFFERENCE,),
    ),
    (RequiredSums.DIFFERENCE_HISTOGRAM, SumRow.signed_information, (pair_counting.DIFFERENCE,)),
    (RequiredSums.MATRIX, SumRow.cell_information, (pair_counting.FOLDED,)),
    (
        RequiredSums.MARGINAL,
        SumRow.marginal_information,
        (pair_counting.FIRST_LEVEL, pair_counting.SECOND_LEVEL),
    ),
)

# For each field of `pack_terms`: its sum buffer row, and the value of its least significant bit.
# The unit 0 marks the pair count and the powers of a + b, which stay integers until centered.
_FIELD_ROWS = np.array(
    [SumRow.pair_count, *(getattr(SumRow, str(flag.name).lower()) for flag in LINEAR_SUMS)]
)
_FIELD_UNITS = np.array(
    [0.0]
    + [
        0.0
        if flag in RequiredSums.UP_TO_FOURTH
        else 2.0**-WEIGHT_BITS
        if spec.is_fractional
        else 1.0
        for flag, spec in LINEAR_SUMS.items()
    ]
)


class KernelArguments(NamedTuple):
    """A FeaturePlan converted to types that Numba supports."""

    level_count: int
    computed_sums: int
    outputs: Array
    bin_types: Array  # starting with SUM and ABSOLUTE_DIFFERENCE
    words: Array
    sum_word_count: int
    fields: Array
    count_tables: Array  # (sum buffer row, start index in `bin_types`, bin type count)
    deltas: CountDeltaTables


def compute_haralick_maps(planes: QuantizedPlanes, plan: FeaturePlan, windows: WindowGrid) -> Array:
    arguments = _create_kernel_arguments(plan, windows.height, windows.width)
    state, level_count = sliding_window.create_window_state(windows), plan.pairs.level_count
    groups = np.array(plan.pairs.offsets).reshape(
        -1, plan.tables_per_output, plan.pairs.offsets_per_table, 2
    )
    shape = (windows.row_count, windows.column_count)
    out = np.empty((len(planes.pixels), len(groups), len(plan.outputs), *shape), np.float32)
    histogram = create_count_tables(2 * level_count - 1, 0, arguments.deltas)
    matrix = create_count_tables(
        level_count << (level_count - 1).bit_length(), level_count, arguments.deltas
    )
    sum_buffers = pair_statistics.create_sum_buffers(plan.tables_per_output)
    for plane, maps in enumerate(out):
        padded = sliding_window.pad_levels(planes, plane, state)
        for offsets, group_maps in zip(groups, maps, strict=True):
            _compute_group_maps(
                padded.ravel(),
                state,
                offsets,
                arguments,
                histogram,
                matrix,
                sum_buffers,
                group_maps,
            )
        sliding_window.mask_invalid_centers(padded, windows, maps)
    return out.reshape(len(out), -1, *shape)


@lru_cache(maxsize=16)
def _create_kernel_arguments(plan: FeaturePlan, height: int, width: int) -> KernelArguments:
    bin_types, count_tables = [pair_counting.SUM, pair_counting.ABSOLUTE_DIFFERENCE], []
    for flag, row, table_bin_types in _COUNT_TABLE_SPECS:
        if flag in plan.computed_sums:
            bin_types += [bin_type for bin_type in table_bin_types if bin_type not in bin_types]
            count_tables.append((row, bin_types.index(table_bin_types[0]), len(table_bin_types)))
    words, sum_word_count, fields = pack_terms(plan, height, width)
    return KernelArguments(
        plan.pairs.level_count,
        int(plan.computed_sums),
        pair_statistics.get_output_rows(plan),
        np.array(bin_types),
        words.view(np.int64),
        sum_word_count,
        fields,
        np.array(count_tables, np.int64).reshape(-1, 3),
        create_count_delta_tables(
            count_max_pairs(plan, height, width)
            * (2 if RequiredSums.MARGINAL in plan.computed_sums else 1)
        ),
    )


@compile_kernel
def _compute_group_maps(
    levels: Array,
    state: SlidingWindowState,
    offsets: Array,
    arguments: KernelArguments,
    histogram: Array,
    matrix: Array,
    sum_buffers: Array,
    out: Array,
) -> None:
    """Compute the maps of one group of directions for one plane of `levels`."""
    (table_count, offsets_per_table, _), (_, row_count, column_count) = offsets.shape, out.shape
    bin_type_count = len(arguments.bin_types)
    bins = np.empty((table_count, bin_type_count * offsets_per_table, len(levels)), np.uint32)
    boxes = np.empty((table_count, bin_type_count * offsets_per_table, 2), np.int64)
    for table in range(table_count):
        for layer in range(bin_type_count * offsets_per_table):
            offset = offsets[table, layer % offsets_per_table]
            bin_type = arguments.bin_types[layer // offsets_per_table]
            discard_bin = len(matrix if bin_type == pair_counting.FOLDED else histogram) - 1
            sliding_window.bin_pairs(
                levels,
                state.pitch,
                offset,
                bin_type,
                arguments.level_count,
                discard_bin,
                bins[table, layer],
            )
            boxes[table, layer, 0] = state.windows.height - abs(offset[0])
            boxes[table, layer, 1] = state.windows.width - abs(offset[1])
    totals = np.zeros((table_count, len(arguments.words), column_count), np.int64)
    histogram_sums = np.zeros((table_count, len(arguments.count_tables), 3, column_count), np.int64)
    count_histogram = np.zeros(
        2 * arguments.deltas.section_size
        if arguments.computed_sums & RequiredSums.MAX_COUNT.value
        else 0,
        np.int32,
    )
    for row in range(row_count):
        for table in range(table_count):
            table_bins, table_boxes = bins[table], boxes[table]
            _advance_words(
                state, row, table_bins, table_boxes[:offsets_per_table], arguments, totals[table]
            )
            for index in range(len(arguments.count_tables)):
                start = arguments.count_tables[index, 1] * offsets_per_table
                layer_slice = slice(
                    start, start + arguments.count_tables[index, 2] * offsets_per_table
                )
                is_folded = arguments.count_tables[index, 0] == SumRow.cell_information
                counts, table_count_histogram = (
                    (matrix, count_histogram[:]) if is_folded else (histogram, count_histogram[:0])
                )
                table_sums = histogram_sums[table, index]
                update_window_counts(
                    state,
                    row,
                    table_bins[layer_slice],
                    table_boxes[layer_slice],
                    arguments.deltas,
                    counts,
                    table_count_histogram,
                    table_sums,
                )
        _compute_row_features(arguments, totals, histogram_sums, sum_buffers, out, row)


@compile_inline
def _advance_words(
    state: SlidingWindowState,
    row: int,
    bins: Array,
    boxes: Array,
    arguments: KernelArguments,
    totals: Array,
) -> None:
    for word in range(len(totals)):
        for layer in range(len(boxes)):
            layer_bins = bins[layer if word < arguments.sum_word_count else len(boxes) + layer]
            height, width = boxes[layer, 0], boxes[layer, 1]
            sliding_window.advance_sums(
                state, row, layer_bins, height, width, arguments.words[word], totals[word]
            )


@compile_inline
def _compute_row_features(
    arguments: KernelArguments,
    totals: Array,
    histogram_sums: Array,
    sum_buffers: Array,
    out: Array,
    row: int,
) -> None:
    for start in range(0, out.shape[2], BUFFER_WIDTH):
        window_count = min(BUFFER_WIDTH, out.shape[2] - start)
        for table in range(len(sum_buffers)):
            _unpack_sums(arguments, totals[table], start, window_count, sum_buffers[table])
            _copy_histogram_sums(
                arguments, histogram_sums[table], start, window_count, sum_buffers[table]
            )
        pair_statistics.compute_features(sum_buffers, window_count, arguments.computed_sums)
        for output in range(len(out)):
            pair_statistics.combine_directions(sum_buffers, window_count, arguments.outputs[output])
            target, values = out[output, row, start:], sum_buffers[0, SumRow.combined :]
            for i in range(window_count):
                target[i] = values[i]


@compile_inline
def _unpack_sums(
    arguments: KernelArguments, totals: Array, start: int, window_count: int, sum_buffer: Array
) -> None:
    # The sums of powers are still integers here, and are converted to float64 in place.
    integer_view = sum_buffer.view(np.int64)
    for term in range(len(arguments.fields)):
        word = arguments.fields[term, 0]
        shift = arguments.fields[term, 1]
        bit_count = arguments.fields[term, 2]
        packed, mask = totals[word, start:], (1 << bit_count) - 1
        row_offset, unit = _FIELD_ROWS[term], _FIELD_UNITS[term]
        if not unit:
            integers = integer_view[row_offset:]
            for i in range(window_count):
                integers[i] = packed[i] >> shift & mask
        elif bit_count:
            target = sum_buffer[row_offset:]
            for i in range(window_count):
                target[i] = (packed[i] >> shift & mask) * unit
    for i in range(window_count):
        n = integer_view[SumRow.pair_count + i]
        s1 = integer_view[SumRow.first + i]
        s2 = integer_view[SumRow.second + i]
        pivot = np.int32(np.float32(s1) / np.float32(max(n, 1)) + np.float32(0.5))
        c1, c2, c3, c4 = sliding_window.center_power_sums(
            n, s1, s2, integer_view[SumRow.third + i], integer_view[SumRow.fourth + i], pivot
        )
        integer_view[SumRow.pair_count + i] = _encode_float64(n)
        integer_view[SumRow.pivot + i] = _encode_float64(pivot)
        integer_view[SumRow.first + i] = _encode_float64(c1)
        integer_view[SumRow.second + i] = _encode_float64(c2)
        integer_view[SumRow.third + i] = _encode_float64(c3)
        integer_view[SumRow.fourth + i] = _encode_float64(c4)


@compile_inline
def _encode_float64(value: int) -> int:
    """Return the bits of `value` as a float64. Using one array view keeps the loop vectorized."""
    return np.float64(value).view(np.int64)


@compile_inline
def _copy_histogram_sums(
    arguments: KernelArguments,
    histogram_sums: Array,
    start: int,
    window_count: int,
    sum_buffer: Array,
) -> None:
    for index in range(len(histogram_sums)):
        target = sum_buffer[arguments.count_tables[index, 0] :]
        entries_per_pair = arguments.count_tables[index, 2]
        log_sums, square_sums = histogram_sums[index, 0, start:], histogram_sums[index, 1, start:]
        for i in range(window_count):
            total = arguments.deltas.n_log_n[
                np.uint64(sum_buffer[SumRow.pair_count + i] * entries_per_pair)
            ]
            target[i] = (total - log_sums[i]) * (1 / (1 << LOG_BITS))
            target[BUFFER_PITCH + i] = square_sums[i]
        if (
            arguments.count_tables[index, 0] == SumRow.cell_information
            and arguments.computed_sums & RequiredSums.MAX_COUNT.value
        ):
            for i in range(window_count):
                sum_buffer[SumRow.max_count + i] = histogram_sums[index, 2, start + i]
