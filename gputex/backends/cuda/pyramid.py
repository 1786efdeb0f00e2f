"""Launches the kernels in kernels/pyramid/, and lays out their workspace."""

from functools import cache, lru_cache
from typing import Any, NamedTuple

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import get_device_limits, launch_kernel, load_kernel
from gputex.backends.cuda.constant_cache import get_device_constant
from gputex.backends.cuda.kernel_constants import WARP_SIZE
from gputex.backends.protocols.pyramid_config import (
    CELL_SIZE,
    RESPONSE_COUNT,
    TENSOR_FEATURE_COUNT,
    ChannelLayout,
    count_covariance_features,
)

_VECTOR_SIZE = 4  # pixels per PixelQuad, and words per 16-byte vector or Bounds
_BLOCKS_PER_MULTIPROCESSOR = 2  # as in the kernels' launch bounds
_RESERVED_SHARED_BYTES = 1024  # per block, by the driver
_PART_SIZE, _MAX_PART_COUNT = 2048, 1024  # neighborhoods per part, and parts per level
_PIXELS_PER_BLOCK = 1 << 14
_MAX_FUSED_PARTITION_COUNT = 4


class _KernelSpec(NamedTuple):
    """The properties of a family's kernel for one group size."""

    file_stem: str
    component_count: int
    feature_count: int  # per group and pyramid level
    pass_count: int
    max_warp_count: int  # per block
    min_part_size: int  # neighborhoods; amortizes the warp reduction of a part
    part_word_count: int
    cell_word_count: int


class _WorkspaceLayout(NamedTuple):
    levels: np.ndarray  # one LevelLayout of pyramid.cuh per row
    word_count: int
    warp_count: int  # per block
    max_blocks_per_group: int


def compute_covariance_features(
    planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
) -> Array:
    matrix_size = RESPONSE_COUNT * layout.group_size
    sum_count = (matrix_size + 1) * (matrix_size + 2) // 2
    spec = _KernelSpec(
        "region_covariance",
        layout.group_size,
        count_covariance_features(layout.group_size),
        pass_count=1,
        max_warp_count=4,
        min_part_size=320,
        part_word_count=_round_up(sum_count, WARP_SIZE) + matrix_size,
        cell_word_count=0,
    )
    return _compute_features(spec, planes, layout, pyramid_levels)


def compute_tensor_features(
    planes: QuantizedPlanes, layout: ChannelLayout, pyramid_levels: int
) -> Array:
    spec = _KernelSpec(
        "structure_tensor",
        layout.group_size,
        TENSOR_FEATURE_COUNT * layout.group_size,
        pass_count=2,
        max_warp_count=8,
        min_part_size=WARP_SIZE * CELL_SIZE**2,
        part_word_count=3 * WARP_SIZE,
        cell_word_count=3 * layout.group_size + 1,
    )
    features = _compute_features(spec, planes, layout, pyramid_levels)
    return features.reshape(*features.shape[:3], layout.group_size, TENSOR_FEATURE_COUNT)


def _compute_features(
    spec: _KernelSpec, planes: QuantizedPlanes, layout: ChannelLayout, level_count: int
) -> Array:
    plane_count, row_count, column_count = planes.pixels.shape
    tile_count, groups_per_tile = plane_count // layout.planes_per_tile, len(layout.group_starts)
    group_count, limits = tile_count * groups_per_tile, get_device_limits()
    out = cupy.empty((tile_count, groups_per_tile, level_count, spec.feature_count), np.float32)
    workspace = _create_workspace_layout(spec, row_count, column_count, level_count)
    uses_shared_workspace = (
        _BLOCKS_PER_MULTIPROCESSOR * (4 * workspace.word_count + _RESERVED_SHARED_BYTES)
        <= limits.shared_bytes + _RESERVED_SHARED_BYTES
    )
    workspaces = None
    if not uses_shared_workspace:
        workspaces = cupy.empty((group_count, workspace.word_count), np.float32)

    # Stage 0 finds the bounding box. It is followed by the levels, the passes and the features.
    has_mask = planes.valid is not None
    stages = range(0 if has_mask else 1, level_count + spec.pass_count + 2)
    blocks_per_group = min(
        workspace.max_blocks_per_group,
        divide_up(4 * _BLOCKS_PER_MULTIPROCESSOR * limits.multiprocessor_count, group_count),
    )
    if blocks_per_group <= _MAX_FUSED_PARTITION_COUNT:
        blocks_per_group, stages_per_launch = 1, len(stages)
    else:
        stages_per_launch = 1
    level_layouts = get_device_constant(workspace.levels)
    for first_stage in stages[::stages_per_launch]:
        launch_kernel(
            _load_pyramid_kernel(spec, has_mask, uses_shared_workspace),
            group_count * blocks_per_group,
            workspace.warp_count * WARP_SIZE,
            *(planes.pixels, planes.valid, row_count, column_count),
            *(layout.planes_per_tile, layout.channel_count, level_count, level_layouts.array),
            *(blocks_per_group, first_stage, first_stage + stages_per_launch),
            *(workspaces, np.int64(workspace.word_count), out),
            shared_bytes=4 * workspace.word_count if uses_shared_workspace else 0,
        )
    return out


@lru_cache(maxsize=64)
def _create_workspace_layout(
    spec: _KernelSpec, row_count: int, column_count: int, level_count: int
) -> _WorkspaceLayout:
    """Lay out the bounding box of each warp, then the pixels, cells and parts of each level."""
    warp_count = min(_count_parts(spec, row_count, column_count), spec.max_warp_count)
    max_blocks_per_group = min(
        divide_up(row_count * column_count, _PIXELS_PER_BLOCK), _MAX_PART_COUNT // warp_count
    )
    word_count, levels = _VECTOR_SIZE * warp_count * max_blocks_per_group, []
    for level_index in range(level_count):
        height, width = (divide_up(side, 1 << level_index) for side in (row_count, column_count))
        part_count, offsets = _count_parts(spec, height, width), []
        for section_word_count in (
            height * _round_up(width, _VECTOR_SIZE) * spec.component_count,
            divide_up(height, CELL_SIZE) * divide_up(width, CELL_SIZE) * spec.cell_word_count,
            part_count * spec.part_word_count,
        ):
            offsets.append(word_count)
            word_count += _round_up(section_word_count, _VECTOR_SIZE)
        levels.append((*offsets, part_count))
    return _WorkspaceLayout(
        np.array(levels, np.int64), word_count, warp_count, max_blocks_per_group
    )


def _count_parts(spec: _KernelSpec, height: int, width: int) -> int:
    """Return the part count of a level. It must not depend on the batch or on the device."""
    neighborhood_count = max(height - 2, 1) * max(width - 2, 1)
    return min(
        divide_up(neighborhood_count, spec.min_part_size),
        _round_up(divide_up(neighborhood_count, _PART_SIZE), spec.max_warp_count),
        _MAX_PART_COUNT,
    )


def _round_up(value: int, multiple: int) -> int:
    return divide_up(value, multiple) * multiple


@cache
def _load_pyramid_kernel(spec: _KernelSpec, has_mask: bool, uses_shared_workspace: bool) -> Any:
    macros = (
        ("COMPONENT_COUNT", spec.component_count),
        ("HAS_MASK", int(has_mask)),
        ("USES_SHARED_WORKSPACE", int(uses_shared_workspace)),
        ("BLOCK_SIZE", spec.max_warp_count * WARP_SIZE),
        ("PART_WORD_COUNT", spec.part_word_count),
        ("CELL_WORD_COUNT", spec.cell_word_count),
    )
    return load_kernel(spec.file_stem, f"compute_{spec.file_stem}", macros)
