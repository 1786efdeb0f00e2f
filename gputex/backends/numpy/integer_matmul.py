"""Exact integer matrix product. CUDA implementation: kernels/classifiers/integer_matmul.cu."""

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import as_read_only, compile_inline


def multiply_integer_matrices(counts: Array, weights: Array) -> Array:
    out = np.empty((len(counts), len(weights)), np.int64)
    _multiply_matrices(as_read_only(counts), as_read_only(weights), out)
    return out


@compile_inline
def _multiply_matrices(counts: Array, weights: Array, out: Array) -> None:
    for row in range(len(counts)):
        for column in range(len(weights)):
            total = 0
            for i in range(counts.shape[1]):
                total += np.int64(counts[row, i]) * weights[column, i]
            out[row, column] = total
