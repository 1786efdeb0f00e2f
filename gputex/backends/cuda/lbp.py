"""Launches kernels/lbp/lbp.cu."""

from functools import cache
from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, QuantizedPlanes
from gputex.backends.cuda.compiler import (
    format_initializer_list,
    get_device_limits,
    launch_for_each,
    launch_kernel,
    load_kernel,
    upload_constant,
)
from gputex.backends.cuda.kernel_constants import WARP_SIZE
from gputex.backends.cuda.sliding_window import SLIDING_WINDOW_MACROS, launch_box_sums
from gputex.backends.protocols.lbp import WINDOW_COUNT_BITS, LbpConfig
from gputex.backends.protocols.sliding_window import WindowGrid

_MAX_BLOCK_SIZE = 256
_PIXELS_PER_THREAD = 32
_MIN_PIXELS_PER_PARTITION = 1 << 13
_BLOCKS_PER_MULTIPROCESSOR = 8
_WORD_COUNT = 3  # running sums per window: the default's ten bins and their total fit in one group
_BINS_PER_GROUP = _WORD_COUNT * 64 // WINDOW_COUNT_BITS - 1


def compute_lbp_bins(planes: QuantizedPlanes, config: LbpConfig) -> Array:
    out = cupy.empty(planes.pixels.shape, np.int32)
    kernel = _load_lbp_kernel("compute_lbp_bins", config)
    launch_for_each(kernel, out.size, *_get_plane_arguments(planes, config), out)
    return out


def compute_lbp_features(planes: QuantizedPlanes, config: LbpConfig) -> Array:
    (plane_count, row_count, column_count), bin_count = planes.pixels.shape, len(config.codes)
    top, bottom, left, right = config.margins
    area = max(row_count - top - bottom, 0) * max(column_count - left - right, 0)
    if not area:
        return cupy.full((plane_count, bin_count), np.nan, np.float32)
    block_size = min(WARP_SIZE * divide_up(area, WARP_SIZE * _PIXELS_PER_THREAD), _MAX_BLOCK_SIZE)
    resident_block_count = _BLOCKS_PER_MULTIPROCESSOR * get_device_limits().multiprocessor_count
    blocks_per_plane = max(
        1, min(resident_block_count // plane_count, area // _MIN_PIXELS_PER_PARTITION)
    )
    counts = cupy.zeros((plane_count, bin_count + 1), np.uint32) if blocks_per_plane > 1 else None
    out = cupy.empty((plane_count, bin_count), np.float32)
    arguments = (*_get_plane_arguments(planes, config), blocks_per_plane, counts, out)
    kernel = _load_lbp_kernel("count_lbp_codes", config)
    launch_kernel(kernel, plane_count * blocks_per_plane, block_size, *arguments)
    if counts is not None:
        kernel = _load_lbp_kernel("normalize_lbp_counts", config)
        launch_kernel(kernel, plane_count, block_size, counts, area, out)
    return out


def compute_lbp_maps(planes: QuantizedPlanes, config: LbpConfig, windows: WindowGrid) -> Array:
    plane_count, bin_count = len(planes.pixels), len(config.codes)
    out = cupy.empty((plane_count, bin_count, windows.row_count, windows.column_count), np.float32)
    layer_count = plane_count * divide_up(bin_count, _BINS_PER_GROUP)
    kernel = _load_lbp_kernel("compute_lbp_maps", config)
    rotation_bins = _get_rotation_bins(cupy.cuda.runtime.getDevice(), config)
    launch_box_sums(kernel, planes, windows, layer_count, _WORD_COUNT, rotation_bins, out)
    return out


def _get_plane_arguments(planes: QuantizedPlanes, config: LbpConfig) -> tuple[Any, ...]:
    rotation_bins = _get_rotation_bins(cupy.cuda.runtime.getDevice(), config)
    return planes.pixels, planes.valid, *planes.pixels.shape[1:], rotation_bins


@cache
def _get_rotation_bins(device: int, config: LbpConfig) -> Array | None:
    return upload_constant(tuple(config.rotation_bins.tolist())) if config.method == "ror" else None


@cache
def _load_lbp_kernel(kernel_name: str, config: LbpConfig) -> Any:
    margin_names = ("MARGIN_TOP", "MARGIN_BOTTOM", "MARGIN_LEFT", "MARGIN_RIGHT")
    macros = (
        *SLIDING_WINDOW_MACROS,
        *zip(margin_names, config.margins, strict=True),
        ("METHOD", config.method.upper()),
        ("POINT_COUNT", config.point_count),
        ("BIN_COUNT", len(config.codes)),
        ("TAP_LIST", format_initializer_list(config.taps.reshape(-1, 3))),
        ("WORD_COUNT", _WORD_COUNT),
        ("WINDOW_COUNT_BITS", WINDOW_COUNT_BITS),
    )
    return load_kernel("lbp", kernel_name, macros)
