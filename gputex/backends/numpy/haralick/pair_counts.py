"""Histograms and co-occurrence matrices. CUDA implementation: kernels/haralick/pair_counts.cu."""

import numpy as np

from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.numpy.compiler import compile_inline
from gputex.backends.numpy.pair_counting import (
    DIFFERENCE,
    DIRECTED,
    SUM,
    PairWorkspace,
    count_offsets,
    create_pair_workspace,
    flatten_planes,
    load_plane,
)
from gputex.backends.protocols.pair_config import PairConfig


def count_pairs(planes: QuantizedPlanes, pairs: PairConfig, is_matrix: bool) -> Array:
    out = np.empty(
        (len(planes.pixels), pairs.table_count, *pairs.get_table_shape(is_matrix)), np.int32
    )
    bin_types = np.array([DIRECTED] if is_matrix else [SUM, DIFFERENCE])
    offsets = np.array(pairs.offsets).reshape(pairs.table_count, pairs.offsets_per_table, 2)
    tables = out.reshape(len(out), pairs.table_count, len(bin_types), -1)
    workspace = create_pair_workspace(planes)
    _count_plane_pairs(
        *flatten_planes(planes),
        planes.scale,
        pairs.level_count,
        offsets,
        bin_types,
        workspace,
        tables,
    )
    return out


@compile_inline
def _count_plane_pairs(
    pixels: Array,
    valid: Array,
    scale: int,
    level_count: int,
    offsets: Array,
    bin_types: Array,
    workspace: PairWorkspace,
    out: Array,
) -> None:
    for plane in range(len(pixels)):
        load_plane(workspace, pixels[plane], valid[plane], scale, np.int64(0))
        for table in range(len(offsets)):
            for type_index in range(len(bin_types)):
                count_offsets(
                    workspace,
                    offsets[table],
                    bin_types[type_index],
                    level_count,
                    out[plane, table, type_index],
                )
