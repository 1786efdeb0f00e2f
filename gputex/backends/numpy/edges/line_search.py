"""Contact generations for normal and Euclidean growth.

CUDA implementation: kernels/edges/edge_line_search.cu and kernels/edges/edge_patterns.cu.

A field contains each pixel's number of steps to the nearest edge pixel of one plane, along one
line direction. The edge pixels of the other planes search it along a second direction, and stop at
their segment's current minimum. If the distances are so long that the searches exceed a step limit,
the whole field is transformed instead, which keeps the time linear in the pixel count.
"""

from typing import Any

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import compile_inline, compile_kernel
from gputex.backends.numpy.edges.bits import count_set_bits
from gputex.backends.numpy.edges.line_transform import (
    compute_cost,
    compute_field,
    count_steps_inside,
    transform_lines,
)
from gputex.backends.numpy.edges.segments import locate_pixels
from gputex.backends.protocols.edge_config import (
    NO_LINE_DISTANCE,
    UNREACHABLE,
    WORD_BITS,
    Segments,
    convert_squared_distances,
)

_MAX_STEPS_PER_PIXEL = 1.0  # for one pair of planes; `transform_lines` costs about as much


def grow_along_normals(
    edges: Array, column_count: int, segments: Segments, line_steps: Any
) -> Array:
    return _run_search(edges, column_count, segments, line_steps, is_euclidean=False)


def grow_euclidean(edges: Array, column_count: int, segments: Segments) -> Array:
    search_steps = ((0, 1),) * edges.shape[1]
    squared_distances = _run_search(edges, column_count, segments, search_steps, is_euclidean=True)
    return convert_squared_distances(np, squared_distances)


def _run_search(
    edges: Array, column_count: int, segments: Segments, search_steps: Any, is_euclidean: bool
) -> Array:
    _, orientation_count, row_count, words_per_row = edges.shape
    out = np.full((segments.plane_offsets[-1], orientation_count), UNREACHABLE, np.int32)
    rows, columns, pixel_offsets = locate_pixels(edges, segments)
    cumulative_counts = np.cumsum(np.bitwise_count(edges), dtype=np.int32)
    _search_planes(
        edges.reshape(-1, row_count, words_per_row),
        cumulative_counts.reshape(-1, row_count, words_per_row),
        (rows, columns, segments.segment_indices),
        pixel_offsets,
        (row_count, column_count),
        np.array(search_steps),
        is_euclidean,
        int(_MAX_STEPS_PER_PIXEL * row_count * column_count),
        out,
    )
    return out


@compile_kernel
def _search_planes(
    planes: Array,
    cumulative_counts: Array,
    pixels: Any,
    pixel_offsets: Array,
    shape: Any,
    search_steps: Array,
    is_euclidean: bool,
    max_step_count: int,
    out: Array,
) -> None:
    orientation_count, area = out.shape[1], shape[0] * shape[1]
    field, costs = np.empty(area, np.uint16), np.empty(area, np.int32)
    for plane in range(len(planes)):
        if pixel_offsets[plane] == pixel_offsets[plane + 1]:
            continue
        target, first_pixel = plane % orientation_count, pixel_offsets[plane]
        targets, minima = _slice_pixels(pixels, pixel_offsets, plane), out[:, target]
        field_step = (1, 0) if is_euclidean else (search_steps[target, 0], search_steps[target, 1])
        compute_field(targets[0], targets[1], shape, field_step, field)
        bitset = (planes[plane], cumulative_counts[plane])
        if is_euclidean:
            _search_rows(targets, first_pixel, bitset, minima)
        else:
            _find_next_segments(targets, first_pixel, bitset, shape, field_step, field, minima)
        transformed_step = (0, 0)
        for index in range(orientation_count):
            # Opposite orientations are consecutive, so that they can share a transform.
            source = index // 2 + index % 2 * (orientation_count // 2)
            if source == target:
                continue
            step = (search_steps[source, 0], search_steps[source, 1])
            sources = _slice_pixels(pixels, pixel_offsets, plane - target + source)
            if step == field_step:
                _gather_parallel_contacts(sources, shape, field, minima)
                continue
            if step != transformed_step:
                if _search_lines(sources, shape, step, field, is_euclidean, max_step_count, minima):
                    continue
                transform_lines(field, shape, step, is_euclidean, costs)
                transformed_step = step
            _gather_costs(sources, shape, costs, minima)


@compile_kernel  # a function that returns arrays requires reference counting
def _slice_pixels(pixels: Any, pixel_offsets: Array, plane: int) -> Any:
    """Return the rows, columns and segment indices of the edge pixels of `plane`."""
    start, end = pixel_offsets[plane], pixel_offsets[plane + 1]
    return pixels[0][start:end], pixels[1][start:end], pixels[2][start:end]


@compile_inline
def _count_preceding_pixels(bitset: Any, row: int, column: int) -> int:
    """Return the index in the pixel list of the first edge pixel at or after (`row`, `column`)."""
    words, cumulative_counts = bitset
    index = (np.uint64(row), np.uint64(column) // np.uint64(WORD_BITS))
    return cumulative_counts[index] - count_set_bits(words[index] >> np.uint64(column & 63))


@compile_inline
def _find_next_segments(
    sources: Any,
    first_pixel: int,
    bitset: Any,
    shape: Any,
    step: Any,
    field: Array,
    generations: Array,
) -> None:
    """Record the contacts within a plane, which are between consecutive edge pixels on a line."""
    rows, columns, segment_indices = sources
    stride = step[0] * shape[1] + step[1]
    for pixel in range(len(rows)):
        row, column, segment = rows[pixel], columns[pixel], segment_indices[pixel]
        limit = count_steps_inside(row, column, shape, step[0], step[1])
        index, step_count = row * shape[1] + column, 1
        while step_count <= limit:
            distance = np.int64(field[np.uint64(index + step_count * stride)])
            if not distance:
                break
            step_count += distance
        if step_count > limit:
            continue
        row, column = row + step_count * step[0], column + step_count * step[1]
        other = segment_indices[_count_preceding_pixels(bitset, row, column) - first_pixel]
        if other != segment:
            generations[segment] = min(generations[segment], (step_count + 1) // 2)
            generations[other] = min(generations[other], (step_count + 1) // 2)


@compile_inline
def _gather_parallel_contacts(sources: Any, shape: Any, field: Array, generations: Array) -> None:
    """Record the contacts with a plane that grows along the same lines as `sources`."""
    rows, columns, segment_indices = sources
    for pixel in range(len(rows)):
        distance = np.int64(field[np.uint64(rows[pixel] * shape[1] + columns[pixel])])
        generation = max(1, (distance + 1) >> 1) if distance < NO_LINE_DISTANCE else UNREACHABLE
        segment = np.uint32(segment_indices[pixel])
        generations[segment] = min(generations[segment], generation)


@compile_inline
def _gather_costs(sources: Any, shape: Any, costs: Array, minima: Array) -> None:
    rows, columns, segment_indices = sources
    for pixel in range(len(rows)):
        segment = np.uint32(segment_indices[pixel])
        minima[segment] = min(minima[segment], costs[rows[pixel] * shape[1] + columns[pixel]])


@compile_inline
def _search_lines(
    sources: Any,
    shape: Any,
    step: Any,
    field: Array,
    is_euclidean: bool,
    max_step_count: int,
    minima: Array,
) -> bool:
    """Minimize `compute_cost` along `step` from `sources`. Return False after `max_step_count`."""
    rows, columns, segment_indices = sources
    stride = step[0] * shape[1] + step[1]
    for pixel in range(len(rows)):
        row, column, segment = rows[pixel], columns[pixel], np.uint32(segment_indices[pixel])
        forward_limit = count_steps_inside(row, column, shape, step[0], step[1])
        backward_limit = count_steps_inside(row, column, shape, -step[0], -step[1])
        index, limit = row * shape[1] + column, max(forward_limit, backward_limit)
        minimum, step_count = np.int64(minima[segment]), 0
        while step_count <= limit and compute_cost(step_count, 0, is_euclidean) < minimum:
            # Clamping repeats a pixel with a larger step count, which cannot lower the minimum.
            forward = field[np.uint64(index + min(step_count, forward_limit) * stride)]
            backward = field[np.uint64(index - min(step_count, backward_limit) * stride)]
            distance = np.int64(min(forward, backward))
            minimum = min(minimum, compute_cost(step_count, distance, is_euclidean))
            step_count += 1
        minima[segment] = minimum
        max_step_count -= step_count
        if max_step_count < 0:
            return False
    return True


@compile_inline
def _search_rows(sources: Any, first_pixel: int, bitset: Any, squared_distances: Array) -> None:
    """Minimize the squared distance to the other segments of the plane of `sources`.

    The candidates in a row are the nearest edge pixels on the left and right. If one belongs to the
    searching segment, it is itself closer to every pixel beyond it, so those need no test.
    """
    rows, columns, segment_indices = sources
    row_count = len(bitset[0])
    for pixel in range(len(rows)):
        row, column, segment = rows[pixel], columns[pixel], segment_indices[pixel]
        minimum, dy = np.int64(squared_distances[segment]), 0
        while dy * dy < minimum and abs(dy) <= max(row, row_count - 1 - row):
            if 0 <= row + dy < row_count:
                following = _count_preceding_pixels(bitset, row + dy, column) - first_pixel
                for candidate in (following - 1, following + (dy == 0)):
                    # A clamped candidate, or one in another row, is still a pixel of this plane.
                    other = np.uint64(min(max(candidate, 0), len(rows) - 1))
                    distance = np.int64(rows[other] - row) ** 2 + (columns[other] - column) ** 2
                    minimum = min(
                        minimum, distance if segment_indices[other] != segment else minimum
                    )
            dy = (dy <= 0) - dy
        squared_distances[segment] = minimum
