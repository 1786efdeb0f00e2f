"""Input padding and launch configuration of the sliding-window kernels."""

from typing import Any, NamedTuple

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import get_device_limits, launch_kernel, load_kernel
from gputex.backends.cuda.kernel_constants import WARP_SIZE
from gputex.backends.protocols.sliding_window import INVALID_LEVEL, WindowGrid

SLIDING_WINDOW_MACROS = (("INVALID_LEVEL", INVALID_LEVEL),)
_COLUMNS_PER_BLOCK = 2048  # of the pad_levels kernel
_BLOCKS_PER_MULTIPROCESSOR = 16


class StripLaunch(NamedTuple):
    block_count: int
    arguments: tuple[Any, ...]  # the leading arguments of every window kernel


def create_strip_launch(
    planes: QuantizedPlanes, windows: WindowGrid, layer_count: int, strip_width: int
) -> StripLaunch:
    """Pad `planes`, and partition `windows` into strips of `strip_width` columns.

    Taller strips initialize their sums less often, but the block count must saturate the device.
    """
    blocks_per_strip_row = layer_count * divide_up(windows.column_count, strip_width)
    vertical_strip_count = divide_up(
        _BLOCKS_PER_MULTIPROCESSOR * get_device_limits().multiprocessor_count, blocks_per_strip_row
    )
    strip_height = max(
        divide_up(windows.row_count, vertical_strip_count),
        divide_up(2 * windows.height, windows.step),
    )
    grid = (
        windows.height,
        windows.width,
        windows.step,
        windows.row_count,
        windows.column_count,
        *windows.span,
        strip_height,
        strip_width,
    )
    levels = _pad_levels(planes, windows)
    return StripLaunch(
        blocks_per_strip_row * divide_up(windows.row_count, strip_height), (levels, *grid)
    )


def launch_box_sums(
    kernel: Any,
    planes: QuantizedPlanes,
    windows: WindowGrid,
    layer_count: int,
    word_count: int,
    *arguments: Any,
) -> None:
    """Launch a `kernel` that uses BoxSums with `word_count` running sums per window."""
    bytes_per_thread = 16 * word_count
    max_warp_count = get_device_limits().shared_bytes // (bytes_per_thread * WARP_SIZE)
    block_size = min(256 if windows.width <= 64 else 512, max_warp_count * WARP_SIZE)
    strip_launch = create_strip_launch(
        planes, windows, layer_count, (block_size - windows.width) // windows.step + 1
    )
    arguments = (*strip_launch.arguments, *arguments)
    launch_kernel(
        kernel,
        strip_launch.block_count,
        block_size,
        *arguments,
        shared_bytes=bytes_per_thread * block_size,
    )


def _pad_levels(planes: QuantizedPlanes, windows: WindowGrid) -> Array:
    (plane_count, row_count, column_count), (span_height, pitch) = planes.pixels.shape, windows.span
    out = cupy.empty((plane_count, span_height, pitch), np.uint16)
    blocks_per_row = divide_up(pitch, _COLUMNS_PER_BLOCK)
    source = (
        planes.pixels,
        planes.valid,
        row_count,
        column_count,
        planes.scale,
        windows.top,
        windows.left,
    )
    kernel = load_kernel("window_levels", "pad_levels", SLIDING_WINDOW_MACROS)
    launch_kernel(
        kernel,
        plane_count * span_height * blocks_per_row,
        256,
        *source,
        span_height,
        pitch,
        blocks_per_row,
        out,
    )
    return out
