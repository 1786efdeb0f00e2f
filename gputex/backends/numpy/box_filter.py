"""Sums over square windows. CUDA implementation: kernels/common/box_filter.cu."""

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import as_read_only, compile_kernel


def apply_box_filter(planes: Array, window: int) -> Array:
    out = np.zeros(planes.shape)
    _sum_windows(as_read_only(planes), window // 2, out)
    return out


@compile_kernel
def _sum_windows(planes: Array, radius: int, out: Array) -> None:
    # Running sums would leave rounding errors in constant regions, so each sum is recomputed.
    plane_count, row_count, column_count = planes.shape
    padded = np.zeros(column_count + 2 * radius)
    column_sums = padded[radius : radius + column_count]
    for plane in range(plane_count):
        for row in range(row_count):
            column_sums[:] = 0
            for source_row in range(max(0, row - radius), min(row_count, row + radius + 1)):
                source = planes[plane, source_row]
                for column in range(column_count):
                    column_sums[column] += source[column]
            target = out[plane, row]
            for shift in range(2 * radius + 1):
                shifted = padded[shift:]
                for column in range(column_count):
                    target[column] += shifted[column]
