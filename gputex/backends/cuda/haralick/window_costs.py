"""Launches kernels/classifiers/window_costs.cu."""

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import load_kernel, upload_constant
from gputex.backends.cuda.sliding_window import SLIDING_WINDOW_MACROS, launch_box_sums
from gputex.backends.protocols.pair_config import PairConfig
from gputex.backends.protocols.sliding_window import WindowGrid

_CLASSES_PER_BLOCK = 4


def compute_cost_maps(
    planes: QuantizedPlanes, pairs: PairConfig, is_matrix: bool, costs: Array, windows: WindowGrid
) -> Array:
    out = cupy.empty((len(costs), windows.row_count, windows.column_count), np.int64)
    macros = (*SLIDING_WINDOW_MACROS, ("CLASSES_PER_BLOCK", _CLASSES_PER_BLOCK))
    kernel = load_kernel("window_costs", "compute_cost_maps", macros)
    arguments = (
        upload_constant(pairs.offsets),
        costs,
        *costs.shape,
        pairs.level_count,
        int(is_matrix),
        out,
    )
    layer_count = divide_up(len(out), _CLASSES_PER_BLOCK)
    launch_box_sums(kernel, planes, windows, layer_count, _CLASSES_PER_BLOCK, *arguments)
    return out
