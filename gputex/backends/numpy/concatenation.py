"""Concatenation of feature tables. CUDA implementation: kernels/common/concatenation.cu."""

from collections.abc import Sequence

import numpy as np

from gputex.backends.base import Array


def concatenate_columns(tables: Sequence[Array]) -> Array:
    return np.concatenate(tables, axis=1, dtype=np.float32)
