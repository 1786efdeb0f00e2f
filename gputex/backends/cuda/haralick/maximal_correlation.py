"""Launches kernels/haralick/maximal_correlation.cu."""

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, launch_kernel, load_kernel
from gputex.backends.cuda.kernel_constants import WARP_SIZE


def compute_maximal_correlation(counts: Array) -> Array:
    level_count, out = counts.shape[-1], cupy.empty(counts.shape[:2], np.float64)
    matrices = cupy.empty((out.size, level_count, level_count), np.float64)
    used_level_counts = cupy.empty(out.size, np.int32)
    launch_kernel(
        load_kernel("maximal_correlation", "normalize_matrices"),
        out.size,
        WARP_SIZE * divide_up(level_count, WARP_SIZE),
        *(counts, level_count, matrices, used_level_counts),
    )
    size = max(2, int(used_level_counts.get().max()))  # waits for the device
    eigenvalues = cupy.ascontiguousarray(cupy.linalg.eigvalsh(matrices[:, :size, :size]))
    kernel = load_kernel("maximal_correlation", "select_second_eigenvalues")
    launch_for_each(kernel, out.size, eigenvalues, size, used_level_counts, out)
    return out
