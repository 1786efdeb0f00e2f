"""The maximal correlation coefficient.

CUDA implementation: kernels/haralick/maximal_correlation.cu.
"""

import numpy as np

from gputex.backends.base import Array


def compute_maximal_correlation(counts: Array) -> Array:
    matrix = counts + counts.swapaxes(-1, -2).astype(np.float64)
    marginal = matrix.sum(axis=-1)
    used_level_count = (marginal > 0).sum(axis=-1)
    # An unused level would only add an eigenvalue of 0, and the cost is cubic in the matrix size.
    level_indices = (
        (marginal == 0)
        .astype(np.uint8)
        .argsort(axis=-1)[..., : max(2, int(used_level_count.max()))]
    )
    matrix = np.take_along_axis(matrix, level_indices[..., None], axis=-2)
    matrix = np.take_along_axis(matrix, level_indices[..., None, :], axis=-1)
    marginal_sqrt = np.sqrt(np.maximum(matrix.sum(axis=-1), 1))
    eigenvalues = np.linalg.eigvalsh(
        matrix / marginal_sqrt[..., None] / marginal_sqrt[..., None, :]
    )
    second_eigenvalue = np.sort(np.abs(eigenvalues), axis=-1)[..., -2]
    return np.where(used_level_count > 1, np.minimum(second_eigenvalue, 1), 1)
