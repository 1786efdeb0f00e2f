"""Launches kernels/edges/edge_statistics.cu."""

from collections.abc import Sequence

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, launch_kernel, load_kernel
from gputex.backends.cuda.kernel_constants import BITS_PER_STATISTIC
from gputex.backends.protocols.moments import STATISTICS

_MAX_ENTRY_COUNT = 64


def compute_orientation_statistics(counts: Array, statistics: Sequence[str]) -> Array:
    out = cupy.empty((len(counts), len(statistics)), np.float32)
    kernel = load_kernel("edge_statistics", "compute_orientation_statistics")
    launch_for_each(kernel, len(counts), counts, _pack_statistics(statistics), len(statistics), out)
    return out


def compute_separation_statistics(
    power_sums: Array, statistics: Sequence[str], rotation_invariant: bool, scale_invariant: bool
) -> Array:
    tile_count, orientation_count, _, sum_count = power_sums.shape
    columns_per_statistic = orientation_count if rotation_invariant else orientation_count**2
    out = cupy.empty((tile_count, len(statistics) * columns_per_statistic), np.float32)
    launch_kernel(
        load_kernel("edge_statistics", "compute_separation_statistics"),
        tile_count,
        _MAX_ENTRY_COUNT,
        power_sums,
        orientation_count,
        sum_count - 1,
        _pack_statistics(statistics),
        len(statistics),
        int(rotation_invariant),
        int(scale_invariant),
        out,
    )
    return out


def _pack_statistics(statistics: Sequence[str]) -> int:
    return sum(
        STATISTICS.index(name) << BITS_PER_STATISTIC * index
        for index, name in enumerate(statistics)
    )
