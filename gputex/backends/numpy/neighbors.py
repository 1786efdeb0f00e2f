"""Nearest neighbor search by direct differences, which preserves ties.

CUDA implementation: kernels/classifiers/neighbors.cu.
"""

import numpy as np

from gputex.backends.base import Array
from gputex.backends.numpy.compiler import as_read_only, compile_kernel

_SAMPLES_PER_BLOCK = 256


def find_nearest_neighbors(queries: Array, samples: Array, neighbor_count: int) -> Array:
    out = np.zeros((*queries.shape[:2], neighbor_count), np.int32)
    for set_arrays in zip(as_read_only(queries), as_read_only(samples), out, strict=True):
        _search_neighbors(*set_arrays)
    return out


@compile_kernel
def _search_neighbors(queries: Array, samples: Array, out: Array) -> None:
    feature_count, sample_count = samples.shape
    best_distances, last_rank = np.full(out.shape, np.inf), out.shape[1] - 1
    block = np.empty((feature_count, _SAMPLES_PER_BLOCK))
    distance_buffer = np.empty(_SAMPLES_PER_BLOCK)
    for start in range(0, sample_count, _SAMPLES_PER_BLOCK):
        distances = distance_buffer[: min(_SAMPLES_PER_BLOCK, sample_count - start)]
        for feature in range(feature_count):
            for i in range(len(distances)):
                block[feature, i] = samples[feature, start + i]
        for query in range(len(queries)):
            distances[:] = 0
            for feature in range(feature_count):
                query_value = queries[query, feature]
                for i in range(len(distances)):
                    distances[i] += (block[feature, i] - query_value) ** 2
            max_distance = best_distances[query, last_rank]
            for i in range(len(distances)):
                if distances[i] < max_distance:
                    rank = last_rank
                    while rank and distances[i] < best_distances[query, rank - 1]:
                        best_distances[query, rank] = best_distances[query, rank - 1]
                        out[query, rank] = out[query, rank - 1]
                        rank -= 1
                    best_distances[query, rank], out[query, rank] = distances[i], start + i
                    max_distance = best_distances[query, last_rank]
