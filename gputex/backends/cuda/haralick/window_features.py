"""Launches window_means.cu, or window_counts.cu if a feature requires a histogram."""

from functools import cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import (
    format_initializer_list,
    get_device_limits,
    launch_kernel,
    load_kernel,
    upload_constant,
)
from gputex.backends.cuda.haralick.pair_layout import create_feature_macros
from gputex.backends.cuda.sliding_window import (
    SLIDING_WINDOW_MACROS,
    create_strip_launch,
    launch_box_sums,
)
from gputex.backends.protocols import sliding_window
from gputex.backends.protocols.pair_config import FeaturePlan, RequiredSums
from gputex.backends.protocols.sliding_window import (
    WindowGrid,
    count_max_pairs,
    create_n_log_n_table,
    pack_terms,
)

_WORKSPACE_FRACTION = 1 / 32  # of the free device memory, for tables too large for shared memory


class _LaunchConfig(NamedTuple):
    kernel: Any
    constants: tuple[Array, ...]
    block_size: int = 0  # 0 for compute_moment_maps
    shared_bytes: int = 0
    workspace_word_count: int = 0  # per block


def compute_haralick_maps(planes: QuantizedPlanes, plan: FeaturePlan, windows: WindowGrid) -> Array:
    plane_count, device = len(planes.pixels), cupy.cuda.runtime.getDevice()
    out = cupy.empty(
        (plane_count, plan.column_count, windows.row_count, windows.column_count), np.float32
    )
    config = _create_launch_config(
        device, plan, windows.height, windows.width, get_device_limits().shared_bytes
    )
    layer_count = plane_count * plan.pairs.table_count // plan.tables_per_output
    constants = config.constants
    if not config.block_size:
        launch_box_sums(
            config.kernel, planes, windows, layer_count, len(constants[1]), *constants, out
        )
        return out

    strip_launch = create_strip_launch(
        planes, windows, layer_count, config.block_size // plan.tables_per_output
    )
    blocks_per_launch, workspace = strip_launch.block_count, None
    if config.workspace_word_count:
        available_bytes = int(cupy.cuda.runtime.memGetInfo()[0] * _WORKSPACE_FRACTION)
        blocks_per_launch = max(
            1,
            min(
                blocks_per_launch,
                8 * get_device_limits().multiprocessor_count,
                available_bytes // 4 // config.workspace_word_count,
            ),
        )
        workspace = cupy.empty((blocks_per_launch, config.workspace_word_count), np.uint32)
    for first_block in range(0, strip_launch.block_count, blocks_per_launch):
        arguments = (*strip_launch.arguments, *constants, workspace, first_block, out)
        block_count = min(blocks_per_launch, strip_launch.block_count - first_block)
        launch_kernel(
            config.kernel,
            block_count,
            config.block_size,
            *arguments,
            shared_bytes=config.shared_bytes,
        )
    return out


@cache
def _create_launch_config(
    device: int, plan: FeaturePlan, height: int, width: int, available_bytes: int
) -> _LaunchConfig:
    pairs, terms = plan.pairs, pack_terms(plan, height, width)
    macros: tuple[tuple[str, Any], ...] = (
        *SLIDING_WINDOW_MACROS,
        *create_feature_macros(plan),
        ("LEVEL_COUNT", pairs.level_count),
        ("TABLE_COUNT", pairs.table_count),
        ("OFFSETS_PER_TABLE", pairs.offsets_per_table),
        ("WORD_COUNT", len(terms.words)),
        ("SUM_WORD_COUNT", terms.sum_word_count),
        ("FIELD_LIST", format_initializer_list(terms.fields)),
        ("WEIGHT_BITS", sliding_window.WEIGHT_BITS),
    )
    constants = (
        upload_constant(pairs.offsets),
        upload_constant(tuple(map(tuple, terms.words)), np.uint64),
    )
    max_count = count_max_pairs(plan, height, width)
    offset_macros, cell_count = _compute_table_layout(plan, max_count)
    if not cell_count:
        return _LaunchConfig(load_kernel("window_means", "compute_moment_maps", macros), constants)

    max_count *= 2 if RequiredSums.MARGINAL in plan.computed_sums else 1
    count_bits = next(bits for bits in (8, 16, 32) if max_count < 1 << bits)
    word_count, feature_count = divide_up(cell_count * count_bits, 32), len(plan.features)
    # Maximize the resident threads per multiprocessor, which reserves 1 KB per block.
    block_sizes = [size for size in (128, 96, 64, 32) if size >= plan.tables_per_output]
    resident_thread_counts = {
        size: (available_bytes + 1024) // (4 * (word_count + feature_count) * size + 1024) * size
        for size in block_sizes
    }
    block_size = max(block_sizes, key=lambda size: min(resident_thread_counts[size], 1024))
    uses_shared_tables = resident_thread_counts[block_size] > 0
    macros += (
        *offset_macros,
        ("WINDOW_WIDTH", width),
        ("BLOCK_SIZE", block_size),
        ("MIN_BOX_WIDTH", width - max(abs(column_offset) for _, column_offset in pairs.offsets)),
        ("COUNT_TYPE", f"u{count_bits}"),
        ("SQUARE_SUM_TYPE", "int" if 2 * max_count**2 < 2**31 else "i64"),
        ("LOG_BITS", sliding_window.LOG_BITS),
        ("USES_SHARED_TABLES", int(uses_shared_tables)),
        ("WORDS_PER_TABLE", word_count),
    )
    n_log_n = create_n_log_n_table(max_count)
    constants += tuple(
        upload_constant(tuple(table.tolist()), np.int64)
        for table in (n_log_n, np.diff(n_log_n, prepend=0))
    )
    shared_bytes = 4 * block_size * (feature_count + (word_count if uses_shared_tables else 0))
    workspace_word_count = 0 if uses_shared_tables else word_count * block_size
    kernel = load_kernel("window_counts", "compute_histogram_maps", macros)
    return _LaunchConfig(kernel, constants, block_size, shared_bytes, workspace_word_count)


def _compute_table_layout(plan: FeaturePlan, max_count: int) -> tuple[list[tuple[str, int]], int]:
    """Return the offset macro of each section of a thread's table, and the total cell count."""
    level_count, offset_macros, cell_count = plan.pairs.level_count, [], 0
    for macro, required_sum, size in (
        ("SUMS_OFFSET", RequiredSums.SUM_HISTOGRAM, 2 * level_count - 1),
        ("ABSOLUTE_DIFFERENCES_OFFSET", RequiredSums.ABSOLUTE_DIFFERENCE_HISTOGRAM, level_count),
        ("DIFFERENCES_OFFSET", RequiredSums.DIFFERENCE_HISTOGRAM, 2 * level_count - 1),
        ("MATRIX_OFFSET", RequiredSums.MATRIX, level_count * (level_count + 1) // 2),
        ("MARGINAL_OFFSET", RequiredSums.MARGINAL, level_count),
        ("COUNT_HISTOGRAM_OFFSET", RequiredSums.MAX_COUNT, 2 * max_count + 1),
    ):
        offset_macros.append((macro, cell_count if required_sum in plan.computed_sums else -1))
        cell_count += size if required_sum in plan.computed_sums else 0
    return offset_macros, cell_count
