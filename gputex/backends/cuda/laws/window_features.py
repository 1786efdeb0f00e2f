"""Launches kernels/laws/window_laws.cu."""

import cupy
import numpy as np

from gputex.backends.base import Array, QuantizedPlanes, Vectors
from gputex.backends.cuda.compiler import load_kernel, upload_constant
from gputex.backends.cuda.sliding_window import SLIDING_WINDOW_MACROS, launch_box_sums
from gputex.backends.protocols.sliding_window import (
    COARSE_BITS,
    COUNT_BITS,
    WindowGrid,
    count_laws_words,
)


def compute_laws_maps(
    planes: QuantizedPlanes, vectors: Vectors, statistics: tuple[int, ...], windows: WindowGrid
) -> Array:
    plane_count, mask_count = len(planes.pixels), len(vectors) ** 2
    word_count = count_laws_words(statistics)
    out = cupy.empty(
        (plane_count, mask_count * len(statistics), windows.row_count, windows.column_count),
        np.float32,
    )
    macros = (
        *SLIDING_WINDOW_MACROS,
        ("MASK_SIZE", len(vectors)),
        ("STATISTIC_LIST", ",".join(map(str, statistics))),
        ("WORD_COUNT", word_count),
        ("COUNT_BITS", COUNT_BITS),
        ("COARSE_BITS", COARSE_BITS),
    )
    kernel = load_kernel("window_laws", "compute_laws_maps", macros)
    launch_box_sums(
        kernel, planes, windows, plane_count * mask_count, word_count, upload_constant(vectors), out
    )
    return out
