"""Contact generations of segments, from a distance transform of each plane.

CUDA implementation: kernels/edges/edge_sweeps.cu.

Each pixel of a distance field contains ``distance << shift | segment`` for its nearest segment.
Segments of other planes look up their distances in the field. Distances within the plane are
minimal across the boundaries of the Voronoi cells, so the cost is independent of the generation
count.
"""

from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import find_lowest_set_bit, pack_bits
from gputex.backends.protocols.edge_config import (
    UNREACHABLE,
    WORD_BITS,
    Segments,
    get_distance_field_format,
)

_BLOCK_SIZE = 4096


def grow_segments(
    edges: Array, column_count: int, segments: Segments, growth_directions: Any
) -> Array:
    _, orientation_count, row_count, words_per_row = edges.shape
    dtype, shift = get_distance_field_format(row_count, column_count, segments.plane_offsets)
    out = np.full((segments.plane_offsets[-1], orientation_count), UNREACHABLE, np.int32)
    pixel_offsets = segments.positions.searchsorted(
        np.arange(len(segments.plane_offsets)) * row_count * words_per_row * WORD_BITS
    )
    field, distance_unit = np.empty(row_count * column_count, dtype), dtype.type(1 << shift)
    sentinel = dtype.type(np.iinfo(dtype).max + 1 - (2 << shift))
    _compute_generations(
        segments.positions,
        segments.segment_indices,
        segments.plane_offsets,
        pixel_offsets,
        column_count,
        words_per_row * WORD_BITS,
        np.array(growth_directions),
        field,
        shift,
        distance_unit,
        sentinel,
        out,
    )
    return out


def compute_power_sums(generations: Array, plane_offsets: Array, power_count: int) -> Array:
    out = np.zeros((len(plane_offsets) - 1, generations.shape[1], power_count + 1))
    _accumulate_power_sums(generations, plane_offsets, out)
    return out


@compile_kernel
def _compute_generations(
    positions: Array,
    segment_indices: Array,
    plane_offsets: Array,
    pixel_offsets: Array,
    column_count: int,
    bits_per_row: int,
    growth_directions: Array,
    field: Array,
    shift: int,
    distance_unit: Any,
    sentinel: Any,
    out: Array,
) -> None:
    orientation_count, row_count = out.shape[1], len(field) // column_count
    flags, min_distances = np.empty(_BLOCK_SIZE, np.uint8), np.empty(max(1, 1 << shift), np.int32)
    flag_buffers = flags, flags.view(np.uint64)
    for first_plane in range(0, len(plane_offsets) - 1, orientation_count):
        start, end = pixel_offsets[first_plane], pixel_offsets[first_plane + orientation_count]
        field_indices = np.empty(end - start, np.uint32)
        for plane in range(first_plane, first_plane + orientation_count):
            for pixel in range(pixel_offsets[plane], pixel_offsets[plane + 1]):
                bit = np.uint32(positions[pixel] - plane * row_count * bits_per_row)
                field_indices[pixel - start] = bit - bit // np.uint32(bits_per_row) * (
                    bits_per_row - column_count
                )
        for plane in range(first_plane, first_plane + orientation_count):
            first_segment = plane_offsets[plane]
            segment_count = plane_offsets[plane + 1] - plane_offsets[plane]
            if not segment_count:
                continue
            plane_slice = slice(pixel_offsets[plane] - start, pixel_offsets[plane + 1] - start)
            pixel_segments = segment_indices[start:end]
            _initialize_distances(
                field_indices[plane_slice],
                pixel_segments[plane_slice],
                first_segment,
                growth_directions[0, 0] == 0,
                column_count,
                distance_unit,
                sentinel,
                field,
            )
            for direction_index in range(len(growth_directions)):
                if growth_directions[direction_index, 0]:
                    propagate_distances(
                        field, column_count, growth_directions[direction_index, 1], distance_unit
                    )

            generations = out[:, plane - first_plane]
            for other_slice in (slice(0, plane_slice.start), slice(plane_slice.stop, end - start)):
                _gather_distances(
                    field,
                    field_indices[other_slice],
                    pixel_segments[other_slice],
                    shift,
                    sentinel,
                    generations,
                )
            min_distances[:segment_count] = UNREACHABLE
            for direction_index in range(len(growth_directions) if segment_count > 1 else 0):
                _find_boundary_distances(
                    field,
                    column_count,
                    growth_directions[direction_index],
                    shift,
                    distance_unit,
                    flag_buffers,
                    min_distances,
                )
            for segment in range(segment_count):
                distance = min_distances[segment]
                generations[first_segment + segment] = (
                    UNREACHABLE if distance == UNREACHABLE else (distance + 1) // 2
                )


@compile_inline
def _initialize_distances(
    field_indices: Array,
    pixel_segments: Array,
    first_segment: int,
    is_horizontal: bool,
    column_count: int,
    distance_unit: Any,
    sentinel: Any,
    field: Array,
) -> None:
    """Initialize `field` at the edge pixels and, if `is_horizontal`, at the rest of their rows."""
    for i in range(len(field)):
        field[i] = sentinel
    row_end = start = 0
    for pixel in range(len(field_indices)):
        field_index = np.int64(field_indices[pixel])
        segment = np.uint32(pixel_segments[pixel] - first_segment)
        if not is_horizontal:
            field[field_index] = segment
            continue
        if field_index >= row_end:
            start = field_index - field_index % column_count
            row_end = start + column_count
        next_index = (
            np.int64(field_indices[pixel + 1]) if pixel + 1 < len(field_indices) else row_end
        )
        end = (field_index + next_index + 1) // 2 if next_index < row_end else row_end
        interval, start_offset = field[start:end], np.int32(start - field_index)
        for i in range(len(interval)):
            interval[i] = np.uint32(abs(np.int32(start_offset + i))) * distance_unit + segment
        start = end


@compile_inline
def propagate_distances(
    field: Array, column_count: int, column_step: int, distance_unit: Any
) -> None:
    """Propagate distances down and then up `field`, along the direction (1, `column_step`)."""
    row_count, width = len(field) // column_count, column_count - abs(column_step)
    for iteration in range(2 * (row_count - 1)):
        row = iteration if iteration < row_count - 1 else 2 * row_count - 3 - iteration
        upper = field[row * column_count + max(0, -column_step) :]
        lower = field[(row + 1) * column_count + max(0, column_step) :]
        source, target = (upper, lower) if iteration < row_count - 1 else (lower, upper)
        for i in range(width):
            target[i] = min(target[i], field.dtype.type(source[i] + distance_unit))


@compile_inline
def _gather_distances(
    field: Array,
    field_indices: Array,
    pixel_segments: Array,
    shift: int,
    sentinel: Any,
    generations: Array,
) -> None:
    for pixel in range(len(field_indices)):
        nearest, segment = field[field_indices[pixel]], np.uint32(pixel_segments[pixel])
        distance = np.int64(nearest >> np.uint64(shift))
        generations[segment] = min(
            generations[segment], max(1, (distance + 1) >> 1) if nearest < sentinel else UNREACHABLE
        )


@compile_inline
def _find_boundary_distances(
    field: Array,
    column_count: int,
    direction: Array,
    shift: int,
    distance_unit: Any,
    flag_buffers: Any,
    min_distances: Array,
) -> None:
    """Update `min_distances`, each segment's distance to its nearest segment, along `direction`."""
    row_step = direction[0]
    column_step = direction[1]
    segment_mask = field.dtype.type(distance_unit - np.uint8(1))
    (flags, flag_words), step = flag_buffers, row_step * column_count + column_step
    for start in range(0, len(field) - step, _BLOCK_SIZE):
        values = field[start : min(start + _BLOCK_SIZE, len(field) - step)]
        neighbors = field[start + step :]
        for i in range(len(values)):
            flags[i] = (values[i] ^ neighbors[i]) & segment_mask != 0
        for i in range(len(values), len(values) + -len(values) % WORD_BITS):
            flags[i] = 0
        if column_step:  # a horizontal step must not wrap around to another row
            for i in range(
                ((column_count - 1) * (column_step > 0) - start) % column_count,
                len(values),
                column_count,
            ):
                flags[i] = 0
        for word_start in range(0, len(values), WORD_BITS):
            boundary_bits = pack_bits(flag_words[word_start // 8 :])
            while boundary_bits:
                index = np.uint64(word_start + find_lowest_set_bit(boundary_bits))
                boundary_bits &= boundary_bits - np.uint64(1)
                a, b = values[index], neighbors[index]
                distance = np.int64((a >> np.uint64(shift)) + (b >> np.uint64(shift))) + 1
                min_distances[a & segment_mask] = min(min_distances[a & segment_mask], distance)
                min_distances[b & segment_mask] = min(min_distances[b & segment_mask], distance)


@compile_inline
def _accumulate_power_sums(generations: Array, plane_offsets: Array, out: Array) -> None:
    for plane in range(len(out)):
        for target in range(out.shape[1]):
            target_generations = generations[
                plane_offsets[plane] : plane_offsets[plane + 1], target
            ]
            sums = out[plane, target]
            for generation in target_generations:
                if generation == UNREACHABLE:
                    continue
                if not sums[0]:
                    sums[-1] = generation
                term = 1.0
                for power in range(len(sums) - 1):
                    sums[power] += term
                    term *= generation - sums[-1]
