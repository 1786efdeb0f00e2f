"""Launches kernels/laws/laws.cu."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes, Vectors
from gputex.backends.cuda.compiler import (
    format_initializer_list,
    launch_for_each,
    load_kernel,
)
from gputex.backends.cuda.kernel_constants import BITS_PER_STATISTIC, LAWS_STRIP_HEIGHT, WARP_SIZE


def compute_laws_features(
    planes: QuantizedPlanes, vectors: Vectors, statistics: tuple[int, ...]
) -> Array:
    (plane_count, row_count, column_count), mask_size = planes.pixels.shape, len(vectors)
    shape = (plane_count, mask_size**2, len(statistics))
    if min(row_count, column_count) < mask_size:
        return cupy.full(shape, np.nan, np.float32)
    power_sum_kernel, statistics_kernel = _load_laws_kernels(vectors)
    strip_count = divide_up(row_count - mask_size + 1, LAWS_STRIP_HEIGHT) * (
        column_count - mask_size + 1
    )
    warps_per_plane = divide_up(strip_count, WARP_SIZE)
    power_sums = cupy.empty((plane_count, warps_per_plane, mask_size**2, 7), np.float32)
    arguments = (planes.pixels, planes.valid, row_count, column_count, warps_per_plane, power_sums)
    launch_for_each(power_sum_kernel, plane_count * warps_per_plane * WARP_SIZE, *arguments)

    out = cupy.empty(shape, np.float32)
    packed_statistics = sum(
        statistic << BITS_PER_STATISTIC * column for column, statistic in enumerate(statistics)
    )
    output_arguments = (power_sums, warps_per_plane, packed_statistics, len(statistics), out)
    launch_for_each(statistics_kernel, plane_count * mask_size**2, *output_arguments)
    return out


@cache
def _load_laws_kernels(vectors: Vectors) -> tuple[Any, Any]:
    macros = (("MASK_SIZE", len(vectors)), ("VECTOR_LIST", format_initializer_list(vectors)))
    return (
        load_kernel("laws", "compute_laws_power_sums", macros),
        load_kernel("laws", "compute_laws_statistics", macros),
    )
