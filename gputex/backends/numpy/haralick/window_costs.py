"""Per-class costs of the pairs in sliding windows.

CUDA implementation: kernels/classifiers/window_costs.cu.
"""

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy import sliding_window
from gputex.backends.numpy.compiler import compile_kernel
from gputex.backends.numpy.pair_counting import DIFFERENCE, DIRECTED, SUM
from gputex.backends.numpy.sliding_window import SlidingWindowState
from gputex.backends.protocols.pair_config import PairConfig
from gputex.backends.protocols.sliding_window import WindowGrid


def compute_cost_maps(
    planes: QuantizedPlanes, pairs: PairConfig, is_matrix: bool, costs: Array, windows: WindowGrid
) -> Array:
    state = sliding_window.create_window_state(windows)
    bin_types = np.array([DIRECTED] if is_matrix else [SUM, DIFFERENCE])
    deltas = np.zeros((len(costs), windows.row_count, windows.column_count), np.int64)
    for plane in range(len(planes.pixels)):
        levels = sliding_window.pad_levels(planes, plane, state).ravel()
        for index, offset in enumerate(np.array(pairs.offsets)):
            offset_costs = costs[:, plane, index].reshape(len(costs), len(bin_types), -1)
            terms = np.zeros((*offset_costs.shape[:2], offset_costs.shape[2] + 1), np.int64)
            terms[..., :-1] = offset_costs
            _accumulate_row_deltas(
                levels, state, offset, bin_types, pairs.level_count, terms, deltas
            )
    return np.cumsum(deltas, axis=1, out=deltas)


@compile_kernel
def _accumulate_row_deltas(
    levels: Array,
    state: SlidingWindowState,
    offset: Array,
    bin_types: Array,
    level_count: int,
    terms: Array,
    out: Array,
) -> None:
    """Add to `out` the cost difference between each row of windows and the previous row."""
    bins = np.empty(len(levels), np.uint32)
    height, width = state.windows.height - abs(offset[0]), state.windows.width - abs(offset[1])
    for type_index in range(len(bin_types)):
        sliding_window.bin_pairs(
            levels,
            state.pitch,
            offset,
            bin_types[type_index],
            level_count,
            terms.shape[2] - 1,
            bins,
        )
        for class_index in range(len(out)):
            for row in range(out.shape[1]):
                class_terms = terms[class_index, type_index]
                sliding_window.advance_sums(
                    state, row, bins, height, width, class_terms, out[class_index, row]
                )
