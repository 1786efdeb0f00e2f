"""Edge separation on the GPU: one fused kernel for small tiles, otherwise a kernel per stage."""

# ruff: noqa: F401 (the imported stages implement the protocol)
import sys
from typing import Any, cast

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_kernel, load_kernel, upload_constant
from gputex.backends.cuda.edges.cooccurrence import (
    count_cooccurrences,
    create_count_table,
    upload_structuring_elements,
)
from gputex.backends.cuda.edges.growth import compute_power_sums, grow_segments
from gputex.backends.cuda.edges.line_search import grow_along_normals, grow_euclidean
from gputex.backends.cuda.edges.maps import (
    apply_5x2_templates,
    compute_gradients,
    count_orientations,
    equalize_histogram,
    fill_gaps,
    smooth_gradients,
    thin_edges,
)
from gputex.backends.cuda.edges.segments import label_segments
from gputex.backends.cuda.edges.statistics import (
    compute_orientation_statistics,
    compute_separation_statistics,
)
from gputex.backends.protocols.edge_config import (
    AXIAL_PATTERNS,
    GROWTH_DIRECTIONS,
    MAX_BITSET_SIDE,
    EdgeMethod,
)
from gputex.backends.protocols.edges import (
    EdgeKernels,
    compute_sums_by_stages,
    count_cooccurrences_by_stages,
)

_BLOCK_SIZE = 256

_KERNELS = cast(EdgeKernels, sys.modules[__name__])


def count_tile_orientations(pixels: Array) -> Array:
    tile_count, row_count, column_count = pixels.shape
    if max(row_count, column_count) > MAX_BITSET_SIDE:
        return count_orientations(equalize_histogram(pixels))
    out = cupy.zeros((tile_count, 4), np.int32)
    kernel = load_kernel("edge_orientations", "count_small_tile_orientations")
    launch_kernel(kernel, tile_count, _BLOCK_SIZE, pixels, row_count, column_count, out)
    return out


def compute_separation_sums(pixels: Array, method: EdgeMethod, power_count: int) -> Array:
    tile_count, row_count, column_count = pixels.shape
    if max(row_count, column_count) > MAX_BITSET_SIDE:
        return compute_sums_by_stages(_KERNELS, pixels, method, power_count)
    out = cupy.empty(
        (tile_count, method.orientation_count, method.orientation_count, power_count + 1),
        np.float64,
    )
    arguments = (tile_count, _BLOCK_SIZE, pixels, row_count, column_count)
    if method.neighbors in AXIAL_PATTERNS:
        macros = (
            *_get_macros(method, GROWTH_DIRECTIONS[method.neighbors]),
            ("POWER_COUNT", power_count),
        )
        launch_kernel(load_kernel("edge_sums", "compute_separation_sums", macros), *arguments, out)
    else:
        line_steps = None if method.neighbors == "euclidean" else upload_constant(method.line_steps)
        kernel = load_kernel("edge_patterns", "compute_pattern_sums", _get_macros(method))
        launch_kernel(kernel, *arguments, line_steps, power_count, out)
    return out


def count_tile_cooccurrences(
    pixels: Array, method: EdgeMethod, generations: tuple[int, ...]
) -> Array:
    tile_count, row_count, column_count = pixels.shape
    if max(row_count, column_count) > MAX_BITSET_SIDE:
        return count_cooccurrences_by_stages(_KERNELS, pixels, method, generations)
    out = create_count_table(tile_count, method, generations)
    launch_kernel(
        load_kernel("edge_patterns", "count_small_tile_cooccurrences", _get_macros(method)),
        tile_count,
        _BLOCK_SIZE,
        pixels,
        row_count,
        column_count,
        *upload_structuring_elements(method, generations),
        out,
    )
    return out


def _get_macros(method: EdgeMethod, growth_directions: Any = ()) -> tuple[tuple[str, int], ...]:
    """Return the macros of edge_detection.cuh and edge_bitsets.cuh."""
    return (
        ("ORIENTATION_COUNT", method.orientation_count),
        ("MASK_WIDTH", method.mask_width),
        ("SCAN_LINE_COUNT", method.scan_line_count),
        ("GROW_HORIZONTALLY", int((0, 1) in growth_directions)),
        ("GROW_VERTICALLY", int((1, 0) in growth_directions)),
        ("GROW_DIAGONALLY", int((1, 1) in growth_directions)),
    )
