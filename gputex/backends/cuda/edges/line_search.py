"""Launches kernels/edges/edge_line_search.cu."""

from typing import Any

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, load_kernel, upload_constant
from gputex.backends.protocols.edge_config import UNREACHABLE, Segments, convert_squared_distances


def grow_along_normals(
    edges: Array, column_count: int, segments: Segments, line_steps: Any
) -> Array:
    tile_count, orientation_count, row_count, _ = edges.shape
    fields = cupy.empty((tile_count * orientation_count, row_count, column_count), np.uint16)
    device_steps = upload_constant(line_steps)
    launch_for_each(
        load_kernel("edge_line_search", "compute_line_distances"),
        len(fields) * max(row_count, column_count),
        edges,
        row_count,
        column_count,
        orientation_count,
        device_steps,
        fields,
    )
    return _run_search(
        "search_normal_contacts", edges, column_count, segments, device_steps, fields
    )


def grow_euclidean(edges: Array, column_count: int, segments: Segments) -> Array:
    squared_distances = _run_search("search_squared_distances", edges, column_count, segments)
    return convert_squared_distances(cupy, squared_distances)


def _run_search(
    kernel_name: str, edges: Array, column_count: int, segments: Segments, *arguments: Any
) -> Array:
    _, orientation_count, row_count, _ = edges.shape
    segment_count = int(segments.plane_offsets[-1].get())  # synchronizes, to get the output size
    out = cupy.full((segment_count, orientation_count), UNREACHABLE, np.int32)
    launch_for_each(
        load_kernel("edge_line_search", kernel_name),
        len(segments.positions) * orientation_count,
        edges,
        segments.cumulative_pixel_counts,
        segments.positions,
        segments.segment_indices,
        row_count,
        column_count,
        orientation_count,
        segments.plane_offsets,
        *arguments,
        out,
    )
    return out
