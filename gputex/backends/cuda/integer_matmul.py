"""Launches kernels/classifiers/integer_matmul.cu."""

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_kernel, load_kernel
from gputex.backends.cuda.kernel_constants import WARP_SIZE

_WARPS_PER_BLOCK = 4


def multiply_integer_matrices(counts: Array, weights: Array) -> Array:
    row_count, bin_count = counts.shape
    out = cupy.empty((row_count, len(weights)), np.int64)
    arguments = (counts, weights, np.int64(row_count), bin_count, len(weights), out)
    kernel = load_kernel("integer_matmul", "multiply_integer_matrices")
    block_count = divide_up(row_count, _WARPS_PER_BLOCK)
    launch_kernel(kernel, block_count, WARP_SIZE * _WARPS_PER_BLOCK, *arguments)
    return out
