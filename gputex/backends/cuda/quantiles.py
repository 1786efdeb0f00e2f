"""Launches kernels/quantiles/quantiles.cu."""

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import (
    get_device_limits,
    launch_kernel,
    load_kernel,
    upload_constant,
)
from gputex.backends.cuda.kernel_constants import WARP_SIZE

_BIN_COUNT = 256
_MAX_BLOCK_SIZE = 256
_PIXELS_PER_THREAD = 64
_MIN_PIXELS_PER_PARTITION = 1 << 16
_BLOCKS_PER_MULTIPROCESSOR = 4


def compute_quantile_features(planes: QuantizedPlanes, probabilities: tuple[float, ...]) -> Array:
    plane_count, row_count, column_count = planes.pixels.shape
    area = row_count * column_count
    block_size = min(WARP_SIZE * divide_up(area, WARP_SIZE * _PIXELS_PER_THREAD), _MAX_BLOCK_SIZE)
    resident_block_count = _BLOCKS_PER_MULTIPROCESSOR * get_device_limits().multiprocessor_count
    blocks_per_plane = min(resident_block_count // plane_count, area // _MIN_PIXELS_PER_PARTITION)
    arguments = (planes.pixels, planes.valid, np.int64(area), blocks_per_plane)
    histograms = None
    if blocks_per_plane > 1:
        histograms = cupy.empty((plane_count * blocks_per_plane, _BIN_COUNT), np.uint32)
        count_kernel = load_kernel("quantiles", "count_partial_histograms")
        launch_kernel(count_kernel, len(histograms), block_size, *arguments, histograms)
    out = cupy.empty((plane_count, 2 * len(probabilities) - 1), np.float32)
    launch_kernel(
        load_kernel("quantiles", "compute_quantile_features"),
        plane_count,
        block_size,
        *(*arguments, histograms),
        *(upload_constant(probabilities, np.float64), len(probabilities), out),
    )
    return out
