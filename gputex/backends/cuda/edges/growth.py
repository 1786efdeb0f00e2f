"""Launches kernels/edges/edge_sweeps.cu and kernels/edges/power_sums.cu."""

from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import C_TYPES, launch_for_each, launch_kernel, load_kernel
from gputex.backends.protocols.edge_config import UNREACHABLE, Segments, get_distance_field_format

_BLOCK_SIZE = 256
_PIXELS_PER_BLOCK = 2048


def grow_segments(
    edges: Array, column_count: int, segments: Segments, growth_directions: Any
) -> Array:
    tile_count, orientation_count, row_count, _ = edges.shape
    positions, segment_indices, plane_offsets, cumulative_counts = segments
    host_plane_offsets = plane_offsets.get()  # synchronizes, to get the output size
    out = cupy.full((int(host_plane_offsets[-1]), orientation_count), UNREACHABLE, np.int32)
    if not len(out):
        return out
    dtype, shift = get_distance_field_format(row_count, column_count, host_plane_offsets)
    field = cupy.empty((tile_count * orientation_count, row_count, column_count), dtype)
    blocks_per_plane = divide_up(row_count * column_count, _PIXELS_PER_BLOCK)

    def load_sweep_kernel(kernel_name: str) -> Any:
        return load_kernel("edge_sweeps", kernel_name, (("FIELD", f"u{8 * dtype.itemsize}"),))

    field_arguments = (field, row_count, column_count, shift)
    segment_arguments = (
        edges,
        cumulative_counts,
        positions,
        segment_indices,
        np.int64(len(positions)),
        plane_offsets,
    )
    grows_horizontally = int((0, 1) in growth_directions)
    launch_kernel(
        load_sweep_kernel("initialize_distances"),
        len(field) * blocks_per_plane,
        _BLOCK_SIZE,
        *field_arguments,
        blocks_per_plane,
        *segment_arguments,
        grows_horizontally,
    )
    for dy, dx in growth_directions:
        if dy:
            launch_for_each(
                load_sweep_kernel("propagate_distances"),
                len(field) * column_count,
                *field_arguments,
                dx,
            )
    thread_count = len(positions) * orientation_count
    launch_for_each(
        load_sweep_kernel("gather_distances"),
        thread_count,
        *field_arguments,
        positions,
        segment_indices,
        orientation_count,
        out,
    )
    direction_mask = sum(1 << 3 * dy + dx + 1 for dy, dx in growth_directions)
    boundary_arguments = (blocks_per_plane, direction_mask, plane_offsets, orientation_count, out)
    launch_kernel(
        load_sweep_kernel("find_boundary_contacts"),
        len(field) * blocks_per_plane,
        _BLOCK_SIZE,
        *field_arguments,
        *boundary_arguments,
    )
    return out


def compute_power_sums(generations: Array, plane_offsets: Array, power_count: int) -> Array:
    plane_count, orientation_count = len(plane_offsets) - 1, generations.shape[1]
    out = cupy.empty((plane_count, orientation_count, power_count + 1), np.float64)
    block_size = 512 if len(generations) > 512 * plane_count else 32
    kernel = load_kernel(
        "power_sums", "compute_power_sums", (("GENERATION", C_TYPES[generations.dtype.name]),)
    )
    launch_kernel(
        kernel,
        plane_count,
        block_size,
        generations,
        plane_offsets,
        orientation_count,
        power_count,
        out,
    )
    return out
