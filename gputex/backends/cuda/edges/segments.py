"""Launches kernels/edges/edge_segments.cu."""

from typing import Any

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, load_kernel
from gputex.backends.protocols.edge_config import WORD_BITS, Segments


def label_segments(edges: Array) -> Segments:
    tile_count, orientation_count, row_count, words_per_row = edges.shape
    cumulative_counts = _compute_cumulative_counts(edges)
    pixel_count = int(cumulative_counts[-1].get())  # synchronizes, to get the output size
    positions, roots = cupy.empty(pixel_count, np.int64), cupy.empty(pixel_count, np.int32)
    if not pixel_count:
        return Segments(positions, roots, cupy.zeros(tile_count * orientation_count + 1, np.int64))
    parents = cupy.arange(pixel_count, dtype=np.int32)
    _launch_segment_kernel("list_pixels", edges.size, edges, cumulative_counts, positions)
    _launch_segment_kernel(
        "merge_neighbors",
        pixel_count,
        edges,
        cumulative_counts,
        positions,
        row_count,
        words_per_row,
        parents,
    )
    _launch_segment_kernel("find_roots", pixel_count, parents, roots)

    # A root is its segment's first pixel, so the number of preceding roots is the segment index.
    preceding_root_counts = cupy.zeros(pixel_count + 1, np.int32)
    preceding_root_counts[1:] = cupy.cumsum(
        roots == cupy.arange(pixel_count, dtype=np.int32), dtype=np.int32
    )
    plane_starts = cupy.arange(tile_count * orientation_count + 1) * (
        row_count * words_per_row * WORD_BITS
    )
    plane_offsets = preceding_root_counts[cupy.searchsorted(positions, plane_starts)].astype(
        np.int64
    )
    return Segments(positions, preceding_root_counts[roots], plane_offsets, cumulative_counts)


def _compute_cumulative_counts(edges: Array) -> Array:
    """Return the inclusive prefix sum of the edge pixel counts of the words in `edges`."""
    counts = cupy.empty(edges.size, np.int32)
    _launch_segment_kernel("count_pixels", edges.size, edges, counts)
    return cupy.cumsum(counts, dtype=np.int32)


def _launch_segment_kernel(kernel_name: str, thread_count: int, *arguments: Any) -> None:
    launch_for_each(load_kernel("edge_segments", kernel_name), thread_count, *arguments)
