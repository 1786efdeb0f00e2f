"""Launches kernels/classifiers/neighbors.cu."""

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, load_kernel


def find_nearest_neighbors(queries: Array, samples: Array, neighbor_count: int) -> Array:
    set_count, query_count, _ = queries.shape
    out = cupy.empty((set_count, query_count, neighbor_count), np.int32)
    distances = cupy.empty(out.shape, np.float64)
    transposed_queries = cupy.ascontiguousarray(queries.swapaxes(1, 2))  # for coalesced reads
    inputs = (transposed_queries, query_count, samples, *samples.shape[1:], neighbor_count)
    kernel = load_kernel("neighbors", "find_nearest_neighbors")
    launch_for_each(kernel, set_count * query_count, *inputs, distances, out)
    return out
