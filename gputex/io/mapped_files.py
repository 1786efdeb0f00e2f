"""Reads parts of arrays that are stored in files, with limited resident memory."""

import math
import mmap
from itertools import product
from operator import mul
from typing import Any

import numpy as np

# On a page fault, the kernel also maps adjacent pages, up to the size of a huge page.
_FAULT_AROUND_BYTES = 2 << 20


def copy_from_memory_map(pixels: Any) -> Any:
    """Return `pixels`. If it is memory-mapped, return a copy and release the mapped pages."""
    if _find_memory_map(pixels) is None:
        return pixels
    copy = pixels.copy(order="K")
    release_mapped_pages(pixels)
    return copy


def release_mapped_pages(pixels: Any) -> None:
    """Unmap the resident pages of `pixels`. A later read maps them again from the page cache."""
    if (memory_map := _find_memory_map(pixels)) is not None:
        base_address = np.frombuffer(memory_map, np.uint8).ctypes.data
        start, end = (address - base_address for address in np.lib.array_utils.byte_bounds(pixels))
        start = max(0, start - _FAULT_AROUND_BYTES - start % mmap.PAGESIZE)
        memory_map.madvise(mmap.MADV_DONTNEED, start, end + _FAULT_AROUND_BYTES - start)


def _find_memory_map(array: Any) -> mmap.mmap | None:
    """Return the read-only map that backs `array`. Releasing a writable map could lose changes."""
    while isinstance(array, np.ndarray):
        array = array.base
    if isinstance(array, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        with memoryview(array) as view:
            return array if view.readonly else None
    return None


def read_array_slice(
    file: Any, offset: int, shape: tuple[int, ...], dtype: np.dtype, slices: tuple[slice, ...]
) -> np.ndarray:
    """Read ``array[slices]``, where `array` is stored in C order at `offset` in `file`.

    A truncated file raises `EOFError`, whereas a memory map would terminate the process.
    """
    ranges = [range(side)[axis_slice] for side, axis_slice in zip(shape, slices, strict=True)]
    result = np.empty([len(indices) for indices in ranges], dtype)
    if not result.size:
        return result.astype(dtype.newbyteorder("="))
    # One read covers the last axis that is not complete, and all later axes.
    run_axis = max(axis for axis, side in enumerate(shape) if not axis or result.shape[axis] < side)
    strides = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(run_axis + 1)]
    offset += ranges[run_axis].start * strides[run_axis]
    runs = result.reshape(math.prod(result.shape[:run_axis]), -1).view(np.uint8)
    for run, indices in zip(runs, product(*ranges[:run_axis]), strict=True):
        file.seek(offset + sum(map(mul, indices, strides)))
        if file.readinto(run) < len(run):
            raise EOFError("the pixel data is incomplete")
    return result.astype(dtype.newbyteorder("="), copy=False)
