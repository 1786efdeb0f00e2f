"""Launches kernels/haralick/pair_features.cu, with a configuration for the plane size."""

from functools import lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import get_device_limits, launch_kernel, load_kernel
from gputex.backends.cuda.haralick.pair_counts import count_pairs
from gputex.backends.cuda.haralick.pair_layout import (
    MAX_SHARED_MATRIX_LEVELS,
    PairLayout,
    create_feature_macros,
)
from gputex.backends.protocols.pair_config import (
    DIFFERENCE_HISTOGRAM_SUMS,
    SUM_HISTOGRAM_SUMS,
    FeaturePlan,
    RequiredSums,
)
from gputex.backends.protocols.sliding_window import count_max_pairs

_MAX_SPARSE_PAIR_COUNT = 2**16 - 1  # the triangle's counts have 16 bits
_MAX_FUSED_PARTITION_COUNT = 4
_SPARSE_SUM_BYTES_PER_TABLE = 32
_MIN_TRIANGLE_BYTES = 8 << 10
_MAX_COUNT_BUFFER_BYTES = 256 << 20


class _LaunchConfig(NamedTuple):
    kernel: Any
    layout: PairLayout
    block_size: int
    shared_bytes: int
    triangle_capacity: int
    can_overflow: bool  # whether a count of the triangle can exceed 16 bits


def compute_haralick_features(planes: QuantizedPlanes, plan: FeaturePlan) -> Array:
    plane_count, row_count, column_count = planes.pixels.shape
    limits, pairs = get_device_limits(), plan.pairs
    requires_matrix = bool(plan.computed_sums & RequiredSums.MATRIX)
    out = cupy.empty((plane_count, plan.column_count), np.float32)
    config = _create_launch_config(
        plan, row_count, column_count, limits.shared_bytes, is_precounted=False
    )
    if (
        not config.can_overflow
        and config.layout.get_blocks_per_plane(plane_count, limits.multiprocessor_count)
        <= _MAX_FUSED_PARTITION_COUNT
    ):
        _launch_feature_kernel(config, planes, None, out)
        return out

    config = _create_launch_config(
        plan, row_count, column_count, limits.shared_bytes, is_precounted=True
    )
    height, width = pairs.get_table_shape(requires_matrix)
    batch_size = max(1, _MAX_COUNT_BUFFER_BYTES // (4 * pairs.table_count * height * width))
    for start in range(0, plane_count, batch_size):
        plane_slice = slice(start, start + batch_size)
        counts = count_pairs(planes[plane_slice], pairs, requires_matrix)
        _launch_feature_kernel(config, planes[plane_slice], counts, out[plane_slice])
    return out


def _launch_feature_kernel(
    config: _LaunchConfig, planes: QuantizedPlanes, counts: Array, out: Array
) -> None:
    arguments = (*config.layout.get_kernel_arguments(planes), config.triangle_capacity, counts, out)
    launch_kernel(
        config.kernel, len(out), config.block_size, *arguments, shared_bytes=config.shared_bytes
    )


@lru_cache(maxsize=256)
def _create_launch_config(
    plan: FeaturePlan, row_count: int, column_count: int, available_bytes: int, is_precounted: bool
) -> _LaunchConfig:
    pairs, level_count = plan.pairs, plan.pairs.level_count
    requires_matrix = bool(plan.computed_sums & RequiredSums.MATRIX)
    # A dense reduction is faster if the matrix is small, or has at most one cell per pixel.
    is_dense = level_count <= 32 or (
        level_count <= MAX_SHARED_MATRIX_LEVELS and level_count**2 <= row_count * column_count
    )
    is_sparse = requires_matrix and not is_dense and not is_precounted
    has_histograms = not is_precounted and (is_sparse or not requires_matrix)
    has_sums = has_histograms and bool(plan.computed_sums & SUM_HISTOGRAM_SUMS)
    has_differences = has_histograms and (
        bool(plan.computed_sums & DIFFERENCE_HISTOGRAM_SUMS) or not has_sums
    )

    value_bytes = 16 * divide_up(pairs.table_count * len(plan.features), 4)
    reserved_bytes = value_bytes + (_MIN_TRIANGLE_BYTES if is_sparse else 0)
    has_shared_matrix = not is_precounted and not has_histograms
    layout = PairLayout(
        pairs,
        row_count,
        column_count,
        available_bytes - reserved_bytes,
        requires_matrix,
        has_sums,
        has_differences,
        has_shared_matrix,
    )
    used_bytes = layout.shared_bytes + value_bytes
    block_size, triangle_capacity = layout.block_size, 0
    if is_sparse:
        used_bytes += _SPARSE_SUM_BYTES_PER_TABLE * layout.tables_per_pass
        triangle_capacity = 8 * min(
            divide_up(level_count * (level_count + 1) // 2, 8), (available_bytes - used_bytes) // 16
        )
        block_size = min(4 * block_size, 512)  # the triangle limits occupancy

    macros = (*layout.macros, *create_feature_macros(plan), ("IS_PRECOUNTED", int(is_precounted)))
    kernel = load_kernel("pair_features", "compute_haralick_features", macros)
    can_overflow = (
        is_sparse and count_max_pairs(plan, row_count, column_count) > _MAX_SPARSE_PAIR_COUNT
    )
    return _LaunchConfig(
        kernel,
        layout,
        block_size,
        used_bytes + 2 * triangle_capacity,
        triangle_capacity,
        can_overflow,
    )
