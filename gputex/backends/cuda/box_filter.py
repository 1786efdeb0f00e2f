"""Launches kernels/common/box_filter.cu."""

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, load_kernel


def apply_box_filter(planes: Array, window: int) -> Array:
    _, row_count, column_count = planes.shape
    for length, stride in ((row_count, column_count), (column_count, 1)):
        out = cupy.empty(planes.shape, np.float64)
        launch_for_each(
            load_kernel("box_filter", "apply_box_filter"),
            planes.size,
            planes,
            length,
            stride,
            window // 2,
            out,
        )
        planes = out
    return planes
