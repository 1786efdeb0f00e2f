"""Launches kernels/edges/edge_cooccurrence.cu."""

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_kernel, load_kernel, upload_constant
from gputex.backends.protocols.edge_config import EdgeMethod, Segments, create_structuring_elements

_BLOCK_SIZE = 256
_PIXELS_PER_BLOCK = 4096


def count_cooccurrences(
    edges: Array,
    column_count: int,
    segments: Segments,
    method: EdgeMethod,
    generations: tuple[int, ...],
) -> Array:
    tile_count, orientation_count, row_count, _ = edges.shape
    out = create_count_table(tile_count, method, generations)
    if not len(segments.positions):
        return out
    blocks_per_tile = divide_up(row_count * column_count, _PIXELS_PER_BLOCK)
    macros = (("ORIENTATION_COUNT", orientation_count),)
    launch_kernel(
        load_kernel("edge_cooccurrence", "count_cooccurrences", macros),
        tile_count * len(generations) * blocks_per_tile,
        _BLOCK_SIZE,
        edges,
        segments.cumulative_pixel_counts,
        segments.segment_indices,
        row_count,
        column_count,
        blocks_per_tile,
        *upload_structuring_elements(method, generations),
        out,
    )
    return out


def create_count_table(tile_count: int, method: EdgeMethod, generations: tuple[int, ...]) -> Array:
    return cupy.zeros((tile_count, len(generations), method.pair_count), np.int32)


def upload_structuring_elements(
    method: EdgeMethod, generations: tuple[int, ...]
) -> tuple[Array, int, int]:
    """Return the kernel arguments `elements`, `generation_count` and `radius`."""
    elements = upload_constant(create_structuring_elements(method, generations))
    return elements, len(generations), max(generations)
