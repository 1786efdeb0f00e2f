"""Launches kernels/haralick/pair_counts.cu."""

from functools import lru_cache
from typing import Any

import cupy
import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import get_device_limits, launch_kernel, load_kernel
from gputex.backends.cuda.haralick.pair_layout import MAX_SHARED_MATRIX_LEVELS, PairLayout
from gputex.backends.protocols.pair_config import PairConfig


def count_pairs(planes: QuantizedPlanes, pairs: PairConfig, is_matrix: bool) -> Array:
    plane_count, row_count, column_count = planes.pixels.shape
    limits = get_device_limits()
    kernel, layout = _load_kernel_and_layout(
        pairs, is_matrix, row_count, column_count, limits.shared_bytes
    )
    blocks_per_plane = layout.get_blocks_per_plane(plane_count, limits.multiprocessor_count)
    is_accumulated = blocks_per_plane > 1 or is_matrix != layout.has_matrix
    shape = (plane_count, pairs.table_count, *pairs.get_table_shape(is_matrix))
    out = (cupy.zeros if is_accumulated else cupy.empty)(shape, np.int32)
    arguments = (*layout.get_kernel_arguments(planes), blocks_per_plane, out)
    launch_kernel(
        kernel,
        plane_count * blocks_per_plane,
        layout.block_size,
        *arguments,
        shared_bytes=layout.shared_bytes,
    )
    return out


@lru_cache(maxsize=256)
def _load_kernel_and_layout(
    pairs: PairConfig, is_matrix: bool, row_count: int, column_count: int, available_bytes: int
) -> tuple[Any, PairLayout]:
    has_shared_matrix = is_matrix and pairs.level_count <= MAX_SHARED_MATRIX_LEVELS
    layout = PairLayout(
        pairs,
        row_count,
        column_count,
        available_bytes,
        requires_matrix=is_matrix,
        has_sums=not is_matrix,
        has_differences=not is_matrix,
        has_matrix=has_shared_matrix,
    )
    return load_kernel("pair_counts", "count_pairs", layout.macros), layout
