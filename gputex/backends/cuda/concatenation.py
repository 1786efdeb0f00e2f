"""Launches kernels/common/concatenation.cu."""

from collections.abc import Sequence

import cupy
import numpy as np

from gputex.backends.base import Array
from gputex.backends.cuda.compiler import launch_for_each, load_kernel

_TABLES_PER_LAUNCH = 8


def concatenate_columns(tables: Sequence[Array]) -> Array:
    while len(tables) > _TABLES_PER_LAUNCH:
        tables = [concatenate_columns(tables[:_TABLES_PER_LAUNCH]), *tables[_TABLES_PER_LAUNCH:]]
    out = cupy.empty((len(tables[0]), sum(table.shape[1] for table in tables)), np.float32)
    arguments = []
    for table in tables:
        arguments += [cupy.ascontiguousarray(table, np.float32), table.shape[1]]
    arguments += [None, 0] * (_TABLES_PER_LAUNCH - len(tables))
    kernel = load_kernel("concatenation", "concatenate_columns")
    launch_for_each(kernel, out.size, out, out.shape[1], *arguments)
    return out
