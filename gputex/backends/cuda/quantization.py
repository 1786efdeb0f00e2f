"""Launches the kernels in kernels/quantization/."""

from collections.abc import Collection
from functools import cache
from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes, ThresholdTable
from gputex.backends.cuda.box_filter import apply_box_filter as apply_box_filter
from gputex.backends.cuda.compiler import C_TYPES, launch_kernel, load_kernel
from gputex.backends.cuda.constant_cache import DeviceConstant, get_device_constant
from gputex.backends.cuda.kernel_constants import QUANTIZATION_GROUP_SIZE, WARP_SIZE
from gputex.backends.protocols.equalization import compute_thresholds_by_sorting
from gputex.backends.protocols.quantization import QuantizationParameters, flatten_pixels

_MAX_BLOCK_SIZE = 256
_MAX_FITTING_BLOCK_SIZE = 512
_FITTING_PIXELS_PER_THREAD = 32
_SORT_AREA_PER_PLANE = 1 << 19  # planes above this area times their count are sorted


def quantize_planes(
    pixels: Array,
    valid: Array | None,
    quantizer: QuantizationParameters,
    channels: tuple[int, ...] | None,
    opponent_flags: Collection[bool],
) -> dict[bool, QuantizedPlanes]:
    tile_count, channel_count, row_count, column_count = pixels.shape
    area, selected_count = row_count * column_count, len(channels or range(channel_count))
    results: dict[bool, QuantizedPlanes] = {}
    outputs: dict[bool, tuple[Any, Any]] = {False: (None, None), True: (None, None)}
    for has_opponents in opponent_flags:
        planes_per_tile = 2 * selected_count - 1 if has_opponents else selected_count
        shape = (tile_count * planes_per_tile, row_count, column_count)
        levels = cupy.empty(shape, np.uint8)
        if valid is not None and (has_opponents or channels):
            outputs[has_opponents] = levels, cupy.empty(shape, np.bool_)
            results[has_opponents] = QuantizedPlanes(*outputs[has_opponents])
        else:
            outputs[has_opponents] = levels, None
            results[has_opponents] = QuantizedPlanes(
                levels, None if valid is None else valid.reshape(shape)
            )

    if quantizer.threshold_table is not None:
        method, table_row_count = "THRESHOLD_SEARCH", len(quantizer.threshold_table.min_levels)
    elif quantizer.ranges is not None:
        method, table_row_count = "UNIFORM_FORMULA", len(quantizer.ranges)
    else:
        method, table_row_count = "BYTE_SCALING", 1
    flat_pixels = flatten_pixels(cupy, pixels)
    blocks_per_tile, block_size = _compute_launch_shape(area)
    _launch_with_constants(
        _load_quantization_kernel(pixels.dtype, method),
        tile_count * blocks_per_tile,
        block_size,
        *(flat_pixels, flat_pixels.shape[2], valid, area, channel_count, blocks_per_tile),
        *(np.array(channels, np.int32) if channels else None, selected_count),
        *(quantizer.threshold_table or (None, None)),
        *(quantizer.ranges, table_row_count, quantizer.level_count),
        *outputs[False],
        *outputs[True],
    )
    return results


def compute_equalizing_thresholds(
    planes: Array, valid: Array | None, level_count: int
) -> ThresholdTable:
    (plane_count, area), dtype = planes.shape, planes.dtype
    if area > plane_count * _SORT_AREA_PER_PLANE:  # one block per plane would leave the GPU idle
        return compute_thresholds_by_sorting(cupy, planes, valid, level_count)
    table = _allocate_threshold_table(planes, level_count)
    macros = (
        ("PIXEL", C_TYPES[dtype.name]),
        ("KEY", C_TYPES[f"uint{8 * dtype.itemsize}"]),
        ("PIXEL_IS_FLOAT", int(dtype.kind == "f")),
        ("PIXEL_IS_SIGNED", int(dtype.kind != "u")),
    )
    thread_count = min(area // _FITTING_PIXELS_PER_THREAD, _MAX_FITTING_BLOCK_SIZE)
    launch_kernel(
        load_kernel("equalization", "compute_equalizing_thresholds", macros),
        plane_count,
        WARP_SIZE * divide_up(max(thread_count, level_count), WARP_SIZE),
        *(planes, valid, area, level_count, *table),
    )
    return table


def fit_uniform_bins(
    planes: Array, valid: Array | None, level_count: int
) -> QuantizationParameters:
    (plane_count, area), is_float = planes.shape, planes.dtype.kind == "f"
    table = None if is_float else _allocate_threshold_table(planes, level_count)
    ranges = cupy.empty((plane_count, 2), np.float64) if is_float else None
    macros = (("PIXEL", C_TYPES[planes.dtype.name]), ("PIXEL_IS_FLOAT", int(is_float)))
    warp_count = divide_up(area, WARP_SIZE * _FITTING_PIXELS_PER_THREAD)
    launch_kernel(
        load_kernel("plane_ranges", "fit_uniform_bins", macros),
        plane_count,
        min(WARP_SIZE * warp_count, _MAX_FITTING_BLOCK_SIZE),
        *(planes, valid, np.int64(area), level_count, *(table or (None, None)), ranges),
    )
    return QuantizationParameters(level_count, table, ranges)


def compute_validity(pixels: Array, mask: Array | None) -> Array:
    tile_count, channel_count, row_count, column_count = pixels.shape
    pixel_type = "float"
    pixel_arguments: tuple[Any, ...] = (None, 1)
    mask_arguments: tuple[Any, ...] = (None, 1, 1, 1)
    if pixels.dtype.kind == "f":
        flat_pixels = flatten_pixels(cupy, pixels)
        pixel_type = C_TYPES[pixels.dtype.name]
        pixel_arguments = (flat_pixels, flat_pixels.shape[2])
    if mask is not None:
        flat_mask = flatten_pixels(cupy, mask)
        mask_arguments = (flat_mask, flat_mask.shape[2], *mask.shape[:2])
    area, valid = row_count * column_count, cupy.empty(pixels.shape, np.bool_)
    blocks_per_tile, block_size = _compute_launch_shape(area)
    kernel = load_kernel("validity", "compute_validity", (("PIXEL", pixel_type),))
    arguments = (*pixel_arguments, *mask_arguments, area, channel_count, blocks_per_tile, valid)
    launch_kernel(kernel, tile_count * blocks_per_tile, block_size, *arguments)
    return valid


def _allocate_threshold_table(planes: Array, level_count: int) -> ThresholdTable:
    return ThresholdTable(
        cupy.empty((len(planes), level_count - 1), planes.dtype), cupy.empty(len(planes), np.uint8)
    )


@cache
def _load_quantization_kernel(dtype: np.dtype, method: str) -> Any:
    macros = (("PIXEL", C_TYPES[dtype.name]), ("METHOD", method))
    return load_kernel("quantization", "quantize_planes", macros)


def _compute_launch_shape(area: int) -> tuple[int, int]:
    """Return the blocks per tile and the threads per block for planes of `area` pixels."""
    block_count = divide_up(area, QUANTIZATION_GROUP_SIZE * _MAX_BLOCK_SIZE)
    return block_count, WARP_SIZE * divide_up(
        area, block_count * QUANTIZATION_GROUP_SIZE * WARP_SIZE
    )


def _launch_with_constants(kernel: Any, block_count: int, block_size: int, *arguments: Any) -> None:
    """Launch `kernel`, replacing each host array in `arguments` with its cached device copy."""
    owners = [
        get_device_constant(value) if isinstance(value, np.ndarray) else value
        for value in arguments
    ]
    values = (owner.array if isinstance(owner, DeviceConstant) else owner for owner in owners)
    launch_kernel(kernel, block_count, block_size, *values)
