"""Launches kernels/edges/edge_stages.cu: the edge detection stages for tiles of any size."""

from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, launch_kernel, load_kernel
from gputex.backends.cuda.kernel_constants import EDGE_KEY_COUNT, GAP_PASS_COUNT
from gputex.backends.protocols.edge_config import BORDER_WIDTH, WORD_BITS

_BLOCK_SIZE = 256
_PIXELS_PER_BLOCK = 16384


def equalize_histogram(pixels: Array) -> Array:
    histograms = cupy.zeros((len(pixels), EDGE_KEY_COUNT), np.uint32)
    out = cupy.empty(pixels.shape, np.uint8)
    _launch_per_tile("count_smoothed_values", pixels.shape, pixels, histograms)
    _launch_per_tile("equalize_histogram", pixels.shape, pixels, histograms, out)
    return out


def compute_gradients(levels: Array) -> Array:
    out = cupy.empty(levels.shape, np.uint16)
    _launch_per_tile("compute_gradients", levels.shape, levels, out)
    return out


def count_orientations(levels: Array) -> Array:
    out = cupy.zeros((len(levels), 4), np.int32)
    _launch_per_tile("count_orientations", levels.shape, levels, out)
    return out


def smooth_gradients(gradients: Array, mask_width: int) -> Array:
    out = _create_zeroed_maps(gradients, 8, np.uint8)
    _launch_per_tile("smooth_gradients", gradients.shape, gradients, mask_width, out)
    return out


def apply_5x2_templates(levels: Array) -> Array:
    out = _create_zeroed_maps(levels, 4, np.uint16)
    _launch_per_tile("apply_5x2_templates", levels.shape, levels, out)
    return out


def thin_edges(maps: Array, scan_line_count: int) -> Array:
    tile_count, orientation_count, row_count, column_count = maps.shape
    row_count, column_count = row_count - 2 * BORDER_WIDTH, column_count - 2 * BORDER_WIDTH
    out = cupy.zeros(
        (tile_count, orientation_count, row_count, divide_up(column_count, WORD_BITS)), np.uint64
    )
    _launch_per_tile(
        "thin_edges",
        (tile_count, row_count, column_count),
        maps,
        orientation_count,
        scan_line_count,
        out,
    )
    return out


def fill_gaps(edges: Array) -> Array:
    first_buffer, second_buffer = (
        cupy.empty(edges.shape, np.uint64),
        cupy.empty(edges.shape, np.uint64),
    )
    kernel = load_kernel("edge_stages", "fill_gaps")
    for pass_index in range(GAP_PASS_COUNT):
        launch_for_each(
            kernel, edges.size, pass_index, *edges.shape[2:], edges, first_buffer, second_buffer
        )
    return first_buffer


def _create_zeroed_maps(planes: Array, orientation_count: int, dtype: type) -> Array:
    tile_count, row_count, column_count = planes.shape
    return cupy.zeros(
        (
            tile_count,
            orientation_count,
            row_count + 2 * BORDER_WIDTH,
            column_count + 2 * BORDER_WIDTH,
        ),
        dtype,
    )


def _launch_per_tile(kernel_name: str, shape: tuple[int, ...], *arguments: Any) -> None:
    tile_count, row_count, column_count = shape
    blocks_per_tile = divide_up(row_count * column_count, _PIXELS_PER_BLOCK)
    launch_kernel(
        load_kernel("edge_stages", kernel_name),
        tile_count * blocks_per_tile,
        _BLOCK_SIZE,
        row_count,
        column_count,
        blocks_per_tile,
        *arguments,
    )
