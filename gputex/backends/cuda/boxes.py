"""Launches kernels/boxes/boxes.cu."""

import math
from typing import Any

import cupy
import numpy as np

from gputex.arithmetic import divide_up
from gputex.backends.base import Array, GatherSource
from gputex.backends.cuda.compiler import (
    C_TYPES,
    launch_for_each,
    launch_kernel,
    load_kernel,
)
from gputex.backends.cuda.kernel_constants import WARP_SIZE
from gputex.backends.protocols.box_hashing import HASH_MULTIPLIER, find_boxes_by_hashing

_PIXELS_PER_BLOCK, _COLUMNS_PER_WARP = 4096, 512


def gather_boxes(
    source: GatherSource, boxes: Array, shape: tuple[int, int, int]
) -> tuple[Array, ...]:
    stack_shape, area = (len(boxes), len(source.pixels), *shape), math.prod(shape)
    pixels, valid = cupy.empty(stack_shape, source.pixels.dtype), cupy.empty(stack_shape, np.bool_)
    blocks_per_plane, boxes = divide_up(area, _PIXELS_PER_BLOCK), cupy.ascontiguousarray(boxes)
    kernel = _load_box_kernel("gather_boxes", source.pixels, source.labels)
    arguments = (*source, *source.pixels.shape, boxes, *shape, blocks_per_plane, pixels, valid)
    launch_kernel(
        kernel,
        stack_shape[0] * stack_shape[1] * blocks_per_plane,
        256 if area > 1024 else 64,
        *arguments,
    )
    return pixels, valid


def find_boxes(labels: Array) -> Array:
    return find_boxes_by_hashing(cupy, labels, _hash_runs)


def _hash_runs(labels: Array, keys: Array, *table_arrays: Array) -> None:
    slice_count, row_count, column_count = labels.shape
    thread_count = slice_count * row_count * divide_up(column_count, _COLUMNS_PER_WARP) * WARP_SIZE
    arguments = (
        labels,
        row_count,
        column_count,
        _COLUMNS_PER_WARP,
        keys,
        *table_arrays,
        np.int64(len(keys)),
    )
    launch_for_each(_load_box_kernel("hash_runs", None, labels), thread_count, *arguments)


def _load_box_kernel(kernel_name: str, pixels: Array, labels: Array) -> Any:
    pixel_type, label_type = (
        C_TYPES[f"uint{8 if array is None else 8 * array.itemsize}"] for array in (pixels, labels)
    )
    macros = (
        ("PIXEL", pixel_type),
        ("LABEL", label_type),
        ("HASH_MULTIPLIER", f"{HASH_MULTIPLIER}ull"),
    )
    return load_kernel("boxes", kernel_name, macros)
